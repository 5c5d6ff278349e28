"""What to try next when the upstream refuses a request. No remedy is tried twice, except for rolling over."""

from collections.abc import Callable

from transom.history.steps import Quirk
from transom.window.inputs import Cause, Refusal
from transom.window.limits import short_reply
from transom.window.policy import can_roll_over, is_put_off, rollover_due, without_additions
from transom.window.rollover.required import in_signed_exchange
from transom.window.state import TOO_LARGE_WITH_ADDITIONS, Remedy, RolloverCause, WindowState

MAX_REPAIRS = 6

Rule = Callable[[WindowState, Refusal], Remedy | None]


def remedy_for(state: WindowState, refusal: Refusal) -> Remedy | None:
    """None if another try would be no different."""
    return next(filter(None, (rule(state, refusal) for rule in _RULES.get(refusal.cause, ()))), None)


def _quirk(quirk: Quirk, applies: Callable[[WindowState], object]) -> Rule:
    return lambda state, _: Remedy(quirk) if applies(state) and quirk not in state.quirks else None


def _overflow(state: WindowState, refusal: Refusal) -> Remedy | None:
    is_first = not can_roll_over(state) or (state.last_reply is None and state.just_opened)
    if not state.window_refused:
        return Remedy()
    may_be_smaller = not state.window.opening or state.may_fit_direct(state.sent, 0)
    is_last_chance = is_first or state.just_opened
    if state.has_additions and state.may_work_direct and may_be_smaller and (is_last_chance or is_put_off(state)):
        return without_additions(state)
    if refusal.limit and not state.max_tokens_bound and (is_first or not state.may_work_direct):
        space = state.reply_space(refusal.limit)
        if state.params.may_lower_to(space) and not rollover_due(state):
            return Remedy(max_tokens=space)
    if is_first:
        return _disengage(state, TOO_LARGE_WITH_ADDITIONS)
    if refusal.limit and not state.just_opened:
        return Remedy(rollover=RolloverCause.OVERFLOW) if state.limits else None
    return _guess_smaller(state, refusal)


def _guess_smaller(state: WindowState, refusal: Refusal) -> Remedy | None:
    """The error names no limit, or a fresh window within that limit was refused too."""
    # An error that names no limit does not say whether the prompt or the max tokens were too large.
    wanted, space = state.sent_max_tokens, state.sent_max_tokens // 4
    may_be_the_reply = not refusal.limit and wanted > 2 * short_reply(state.sent, wanted, 0)
    if may_be_the_reply and state.just_opened and state.params.may_lower_to(space):
        return Remedy(Quirk.OUTPUT_SHARES, space, ceiling=state.sent + space)
    # The window is somewhere between the largest size that was accepted and the size that was refused.
    lower = state.sent * 3 // 4
    ceiling = state.accepted if state.sent // 2 <= state.accepted < state.sent and not state.just_opened else lower
    bound = lower if state.just_opened else state.sent + (wanted if may_be_the_reply else state.short_reply)
    if state.fit_of(state.window, state.window_under(ceiling)).limits:
        return Remedy(ceiling=ceiling, bound=bound, rollover=RolloverCause.OVERFLOW)
    if state.just_opened and (remedy := _disengage(state, "the window has no room for Transom's tools")):
        return remedy
    if state.limits is None and state.context_window:
        return None
    return Remedy(bound=bound, rollover=RolloverCause.OVERFLOW)


def _disengage(state: WindowState, because: str) -> Remedy | None:
    return Remedy(disengage=because) if state.tools else None


def _quote_exchange(state: WindowState, _: Refusal) -> Remedy | None:
    """A fresh window has sent an open exchange without its signed reasoning, and this upstream wants that."""
    if state.just_opened and state.params.takes_unsigned and Quirk.QUOTE_EXCHANGE not in state.quirks:
        return Remedy(Quirk.QUOTE_EXCHANGE, rollover=RolloverCause.REASONING)
    return None


def _without_tools(state: WindowState, refusal: Refusal) -> Remedy | None:
    return Remedy(Quirk.NO_TOOLS, disengage=f"the upstream refused {refusal.cause}") if state.tools else None


def _without_calls(state: WindowState, _: Refusal) -> Remedy | None:
    """A server that has taken the tools before has failed on one call of them, not on the tools."""
    accepted = state.rounds or (state.parent and state.parent.model == state.inputs.model and not state.rewritten)
    if not (accepted and state.tools) or state.is_last_round or state.params.tool_names:
        return None
    return Remedy(forbid_calls=True)


def _fill_reasoning(state: WindowState, refusal: Refusal) -> Remedy | None:
    quirk = Quirk.FILL_SIGNATURE if refusal.wants_signature else Quirk.FILL_REASONING
    return Remedy(quirk) if (state.tools or state.window.opening) and quirk not in state.quirks else None


def _drop_reasoning(state: WindowState, _: Refusal) -> Remedy | None:
    if not (state.tools or state.window.opening or state.window.cuts or state.parent is None):
        return None
    if not state.just_opened and (in_signed_exchange(state) or any(hidden.signed for hidden in state.turn.rounds)):
        return Remedy(rollover=RolloverCause.REASONING)
    return (
        Remedy(drop_reasoning=True) if state.window.reasoning_from < len(state.history) and state.last_reply else None
    )


_inline = _quirk(Quirk.INLINE, lambda state: state.developer and state.tools)

_RULES: dict[Cause, tuple[Rule, ...]] = {
    Cause.OVERFLOW: (_overflow,),
    Cause.TOOLS: (_without_calls, _without_tools),
    Cause.TOOL_CHOICE: (_quirk(Quirk.NO_TOOL_CHOICE, lambda state: state.is_last_round), _without_tools),
    Cause.ROLE: (_inline, _without_tools),
    Cause.ROLE_ORDER: (_inline, _without_tools),
    Cause.REASONING_MISSING: (_quote_exchange, _fill_reasoning, _without_tools),
    Cause.REASONING_INVALID: (_drop_reasoning, _without_tools),
    Cause.STREAM_OPTIONS: (_quirk(Quirk.NO_STREAM_USAGE, lambda state: state.params.stream),),
    Cause.MESSAGE_FIELD: (
        _quirk(Quirk.PLAIN_REPLIES, lambda state: any(turn.rounds or turn.reply for turn in state.window.turns)),
        _inline,
    ),
    Cause.INCLUDE: (_quirk(Quirk.NO_INCLUDE, lambda state: state.tools),),
}
