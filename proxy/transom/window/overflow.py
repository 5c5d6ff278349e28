"""The signs of a request that was too large, from a server that does not refuse it."""

from transom.history.items import Role
from transom.history.steps import Step
from transom.window.actions import Stall
from transom.window.inputs import Reply
from transom.window.state import TELLING_SIZE, WindowState, holds_reasoning, reasoning_tokens

# The least growth, in tokens, whose absence from a report is no accident of counting.
_TELLING_GROWTH = 50
# Two counts that are this near are the same but for where the cut fell.
_SAME_COUNT = 8


def means_overflow(state: WindowState, reply: Reply | None) -> bool:
    """Whether a 200 stands for a refusal. None is an answer that holds no reply at all."""
    if reply and reply.overflowed:
        return True
    if reply and (reply.calls or reply.dropped or reply.text.strip() or any(item.reasoning for item in reply.items)):
        return False
    if state.params.only_warms or (reply and _explains_silence(state, reply)):
        return False
    if not state.inputs.window_is_guessed or state.used <= max(state.capacity.accepted, TELLING_SIZE):
        return False
    # A model may also end its turn with nothing to say. Far below a guessed window, that is the likelier cause.
    has_run = reply and reply.usage and reply.usage.prompt and reply.usage.completion
    return not has_run or state.used * 2 >= (state.inputs.context_window or 0)


def _explains_silence(state: WindowState, reply: Reply) -> bool:
    """It was filtered or paused, or it spent all its max tokens."""
    if reply.cut_off:
        return reply.usage is not None and 0 < state.progress.sent_max_tokens <= reply.usage.completion
    return not reply.ended_normally and bool(reply.usage and reply.usage.prompt)


def stall(state: WindowState, reply: Reply) -> Stall | None:
    """A count that has stopped growing, while the request goes on, is that of a server which truncates."""
    match, gauge = state.match, state.gauge
    if not (state.inputs.window_is_guessed and match and match.exact and gauge.estimate):
        return None
    reported = reply.measured.prompt if reply.measured else 0
    expected, accepted = state.used, state.capacity.accepted
    growth = expected - gauge.used
    if reported < TELLING_SIZE or expected - reported < max(_TELLING_GROWTH, growth // 2):
        return None
    # A server that truncates keeps at least half of its window. A lower count leaves out cached tokens.
    if (reported + _TELLING_GROWTH) * 2 < accepted:
        return None
    repeats = _repeats_last_report(state, match.step, reported)
    if expected <= accepted and not repeats:
        return None
    if match.step.reasoning or _may_be_counted_otherwise(state, reply, match.echo.start):
        return None
    most = max(reported, accepted)
    power_of_two = 1 << (most * 31 // 32 - 1).bit_length()
    if most * 8 >= power_of_two * 7 and power_of_two < expected:
        return Stall(power_of_two)
    # At any other size one low count may be a change of tokenizer, as behind a router. A second one is not.
    if reported > accepted:
        return None
    return Stall(most if gauge.stalls or repeats else None)


def _repeats_last_report(state: WindowState, parent: Step, reported: int) -> bool:
    """Whether a longer request got the same count as the last one, and that is not just the count of what is new."""
    before = parent.reading.baseline
    if before is None or state.progress.rounds or abs(reported - before.prompt) > _SAME_COUNT:
        return False
    return _TELLING_GROWTH <= state.last_growth < reported * 3 // 4


def _may_be_counted_otherwise(state: WindowState, reply: Reply, echo_at: int) -> bool:
    """Servers drop old reasoning by themselves, and bill media in their own ways."""
    history = state.history
    asked_at = max(0, history.roles.rfind(Role.USER, 0, echo_at))
    since = (history[at] for at in range(asked_at, len(history)))
    return bool(reasoning_tokens(reply, state.meter)) or any(holds_reasoning(item) or item.media for item in since)
