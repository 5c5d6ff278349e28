"""What a request would have cost had the client sent it straight to the upstream.

That direct request is counted as the upstream counts. It gets the cache hits that the upstream really gave:
where the cache had expired, or the client sets no cache markers, sending everything would have missed too.
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from transom.cost import Prices, sent_whole, weighed
from transom.engine.background import HEAVY_TOKENS
from transom.history.steps import Baseline, Step, Usage
from transom.window.form import Form
from transom.window.state import WindowState
from transom.wire.bill import Charge, has_cache_figures

# A report this near to the estimate differs by the framing of Transom's additions, and not by the tokenizer.
_SAME_TOKENIZER = 0.02
# Caches hold whole blocks, so this much of a new window may miss though it was sent before.
_CACHE_BLOCK = 256


class Answered(Struct, frozen=True):
    """One upstream call whose reply went into the window."""

    usage: Usage
    estimate: int
    """Transom's count of its prompt."""


def baseline_of(
    state: WindowState,
    answers: Sequence[Answered],
    own: Sequence[Charge],
    billed: Sequence[Charge],
    prices: Prices,
) -> Baseline:
    """`own` are the request's own calls. `billed` also has those for handoffs, which show whether the cache works."""
    parent = state.parent
    before = parent.reading.baseline if parent and parent.model == state.inputs.model else None
    whole, warm = _whole(state, before, answers, billed)
    spent = _spent(own, state.progress.sent)
    return Baseline(
        spent=sum(spent[1:], spent[0]),
        whole=whole,
        prompt=state.progress.sent,
        warm=warm,
        has_cache_figures=has_cache_figures(own[-1]),
        too_large=whole.prompt > (state.capacity.context_window or whole.prompt),
        system_changed=state.inputs.system_changed,
        weighed=weighed(spent, whole, prices),
    )


def _spent(own: Sequence[Charge], estimate: int) -> list[Usage]:
    """The last call's output is left out, since the client asked for it. `estimate` stands in for missing usage."""
    calls = []
    for charge in own:
        prompt = charge.usage.prompt or estimate
        calls.append(Usage(prompt, min(prompt, charge.usage.cached), charge.usage.completion))
    return [*calls[:-1], replace(calls[-1], completion=0)]


def _whole(
    state: WindowState, before: Baseline | None, answers: Sequence[Answered], charges: Sequence[Charge]
) -> tuple[Usage, bool]:
    """The usage of sending everything, and whether the upstream's cache is at work."""
    first, prompt = answers[0].usage, state.progress.sent
    is_cut = state.window.cuts and state.progress.form is not Form.AS_SENT
    if len(answers) == 1 and not (state.has_additions or is_cut or state.progress.outlasted_cache):
        return sent_whole(prompt, first.cached), first.cached > 0
    ratio = prompt / max(1, answers[-1].estimate)
    if abs(ratio - 1) < _SAME_TOKENIZER:
        ratio = 1
    size, new = _size(state, before, ratio, len(answers))
    warm, unchanged = _cached(state, before, first.cached, size - new, charges)
    if state.progress.outlasted_cache:
        # Only the ask in the pause has kept the conversation in the cache. Other requests may have kept its base.
        return sent_whole(size, min(first.cached, int(state.client_base * ratio))), warm
    # If the model asked for the rollover, the first call was still in the old window, which is the larger.
    began_in_new_window = state.progress.rollovers and first.prompt <= prompt
    if first.cached and first.prompt - first.cached <= (_CACHE_BLOCK if began_in_new_window else 0):
        # The same request was sent before, as for a reply that is asked for again.
        unchanged = size
    return sent_whole(size, max(0, unchanged)), warm


def _size(state: WindowState, before: Baseline | None, ratio: float, rounds: int) -> tuple[int, int]:
    """The tokens of the whole request, and those of them that the request before did not have."""
    match = state.match
    if not (match and before):
        size = round((state.client_base + _tokens_from(state, state.history.head)) * ratio)
        return size, round(_tokens_from(state, match.echo.start) * ratio) if match else size
    is_appended = match.exact and not state.inputs.system_changed
    if (
        is_appended
        and rounds == 1
        and not (state.draft.rewritten or match.step.turn)
        and state.window is state.draft.settled
    ):
        # Transom has added nothing since, so the upstream's own counts say how much the history has grown.
        growth = state.progress.sent - before.prompt
        return max(1, before.whole.prompt + growth), max(0, growth)
    new = round(_tokens_from(state, match.echo.start) * ratio)
    if is_appended:
        return before.whole.prompt + new, new
    return round((state.client_base + _tokens_from(state, state.history.head)) * ratio), new


def _cached(
    state: WindowState, before: Baseline | None, cached: int, old: int, charges: Sequence[Charge]
) -> tuple[bool, int]:
    """Whether the cache is at work, and how many tokens it would have held. `old` is the previous request's size."""
    base = int(state.base * state.window.scale)
    of_the_base = cached - int((state.base - state.client_base) * state.window.scale)
    if not (before and state.parent):
        mostly_cached = cached > base + (state.progress.sent - base) // 2
        return cached > 0, old if state.parent and mostly_cached else of_the_base
    # A hit on the base alone does not show that the cache held the conversation.
    least_hit = min(before.prompt, base + max(0, before.prompt - base) // 10 + 1)
    # Beyond the request before, a cache may hold an earlier try at this one, or the upstream's own reply. After an
    # ask for a handoff it holds the reply because of that ask.
    beyond = 0 if state.progress.rollovers or _was_asked(state.parent) else max(0, cached - before.prompt)
    if state.progress.rollovers or _may_have_caused_a_miss(state):
        warm = before.warm or any(charge.usage.cached >= least_hit for charge in charges)
        # A first request finds nothing in any cache, so its miss does not show that the next would have missed.
        is_untried = not state.parent.parent and before.has_cache_figures
        would_hit = (warm or is_untried) and not state.inputs.system_changed
        return warm, old + beyond if would_hit else of_the_base
    if cached >= least_hit:
        return True, old + beyond - max(0, before.prompt - cached)
    # One miss, as after a pause or an edit, fills the cache again. A second in a row shows that it holds nothing.
    return before.warm and before.whole.cached > before.whole.prompt // 2, of_the_base


def _may_have_caused_a_miss(state: WindowState) -> bool:
    """Whether the client has only appended while Transom has done more, so that going direct would not have missed."""
    if not (state.match and state.match.exact) or state.inputs.system_changed:
        return False
    step = state.match.step
    return state.draft.rewritten or _was_asked(step) or step.turn is not None or state.carried.quirks != step.quirks


def _was_asked(step: Step) -> bool:
    """Whether a handoff was prepared right after this step's reply."""
    return step.prepared is not None and step.prepared.at == step.lineage.past.next_id


def _tokens_from(state: WindowState, start: int) -> int:
    """The tokens of the messages from `start` on. A long run is estimated, as a report is not worth tokenizing it."""
    history, meter = state.history, state.meter
    if history.weight(start, len(history)) > HEAVY_TOKENS:
        return meter.roughly(history, start)
    return meter.messages(history, range(start, len(history)), ())
