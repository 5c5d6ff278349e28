"""Whether a request would work if it went direct: as the client sent it, without Transom.

Transom must not cut or refuse a request that would work, so every estimate here is a low one. The benefit of the
doubt can cost one refusal, which is repaired.
"""

from transom.history.steps import MIN_SCALE
from transom.window.state import WindowState

# New text is taken to have at least this part of its estimate.
_LEAST_OF_ESTIMATE = 7 / 8
# Providers wrap tools in a prompt of their own, which can be as long as Transom's tools are.
_MOST_OF_TOOLS = 2
_MOST_OF_TEXTS = 9 / 8


def may_work_direct(state: WindowState) -> bool:
    window = state.capacity.hard_window
    if window is None:
        return not state.progress.fails_direct
    max_tokens = state.params.max_tokens if state.capacity.shared_window else None
    return may_fit_direct(state, window, max_tokens or 0)


def may_fit_direct(state: WindowState, window: int, reply: int) -> bool:
    """Whether the client's request and `reply` more tokens may fit a window of this size."""
    history = state.history
    left_behind = range(history.head, max(history.head, state.window.start))
    if state.progress.fails_direct or history.weight(left_behind.start, left_behind.stop) > 2 * window:
        return False
    return _low_estimate(state, left_behind) + reply <= window


def _low_estimate(state: WindowState, left_behind: range) -> float:
    """The fewest tokens that the upstream may count in the client's own request.

    It starts from the upstream's last report in the `Gauge`, adds what has not been reported at its lowest, and takes
    Transom's additions away at their highest. `whole`, `tools` and `texts` are unscaled.
    """
    gauge = state.gauge
    whole = state.base + state.size + _left_out(state, left_behind)
    tools = state.base - state.client_base
    texts = state.meter.additions(state.history, state.window)
    least_scale = min(gauge.scale, 1) * _LEAST_OF_ESTIMATE
    if gauge.unreported:
        # With no report, any tokenizer is possible. A client that is never recognised has had that benefit already.
        return (whole - tools - texts) * (least_scale if state.inputs.follows_unknown else MIN_SCALE)
    if gauge.estimate:
        added = (tools * _MOST_OF_TOOLS + texts * _MOST_OF_TEXTS) * max(gauge.scale, 1)
    else:
        # A fresh window has no report yet, so nothing of Transom's is in what was counted.
        added = gauge.used + (tools + texts) * least_scale
    uncounted = whole - gauge.estimate
    return gauge.used + uncounted * (least_scale if uncounted > 0 else gauge.scale) - added


def _left_out(state: WindowState, left_behind: range) -> int:
    """The unscaled tokens of the client's messages that the window does not show."""
    history, meter, window = state.history, state.meter, state.window
    # The cuts that a setting makes in a first window stay when it is sent without Transom's additions.
    are_wanted = state.budget.tool_output_max_tokens and not window.opening
    cuts = () if are_wanted else tuple(cut for cut in window.cuts if cut.index >= window.start)
    shortened = [cut.index for cut in cuts]
    cut_away = meter.messages(history, shortened, ()) - meter.messages(history, shortened, cuts)
    return meter.messages(history, left_behind, ()) + cut_away
