"""What to try next when the upstream refuses a request. No remedy is tried twice, except for rolling over."""

from collections.abc import Callable

from transom.history.steps import Quirk
from transom.window.actions import TOO_LARGE_WITH_ADDITIONS, Remedy, RolloverCause
from transom.window.direct import may_fit_direct, may_work_direct
from transom.window.form import Form
from transom.window.inputs import Cause, Refusal
from transom.window.limits import short_reply
from transom.window.policy import can_roll_over, rollover_due, without_additions
from transom.window.rollover.outlook import weigh
from transom.window.rollover.required import in_signed_exchange
from transom.window.state import WindowState

MAX_REPAIRS = 6

Rule = Callable[[WindowState, Refusal], Remedy | None]


def remedy_for(state: WindowState, refusal: Refusal) -> Remedy | None:
    """None if another try would be no different."""
    return next(filter(None, (rule(state, refusal) for rule in _RULES.get(refusal.cause, ()))), None)


def last_try(state: WindowState) -> Remedy | None:
    """For a refusal that has no remedy: the request as the client sent it. None if that is what was refused.

    A later window first goes without its tools, since the whole history costs more and may not fit.
    """
    if state.window.opening:
        if state.tools:
            return Remedy(form=Form.NO_TOOLS, last_try=True)
        window = state.capacity.context_window
        if not (may_fit_direct(state, window, 0) if window else may_work_direct(state)):
            return None
    asks_for_usage = state.params.lacks_usage and Quirk.NO_STREAM_USAGE not in state.carried.quirks
    differs = state.has_additions or (asks_for_usage and not state.progress.last_try)
    return Remedy(form=Form.AS_SENT, last_try=True) if differs else None


def _quirk(quirk: Quirk, applies: Callable[[WindowState], object]) -> Rule:
    return lambda state, _: Remedy(quirk) if applies(state) and quirk not in state.carried.quirks else None


def _overflow(state: WindowState, refusal: Refusal) -> Remedy | None:
    progress = state.progress
    if not progress.window_refused:
        # Only the whole history was refused, and the window has not been tried.
        return Remedy()
    outlook = weigh(state)
    may_work = may_work_direct(state)
    is_first = not can_roll_over(state) or (state.last_reply is None and progress.just_opened)
    rollover_is_no_cure = is_first or progress.just_opened or outlook.does_harm
    direct_may_be_smaller = not state.window.opening or may_fit_direct(state, progress.sent, 0)
    if state.has_additions and may_work and direct_may_be_smaller and rollover_is_no_cure:
        return without_additions(state)
    if refusal.limit and not progress.max_tokens and (is_first or not may_work):
        space = state.capacity.reply_space(refusal.limit, state.used)
        rolls_over = state.carried.pending or (rollover_due(state) and not outlook.wait)
        if state.params.may_lower_to(space) and not rolls_over:
            return Remedy(max_tokens=space)
    if is_first:
        return _disengage(state, TOO_LARGE_WITH_ADDITIONS)
    if refusal.limit and not progress.just_opened:
        return Remedy(rollover=RolloverCause.OVERFLOW) if state.limits else None
    return _guess_smaller(state, refusal)


def _guess_smaller(state: WindowState, refusal: Refusal) -> Remedy | None:
    """The error names no limit, or a fresh window within that limit was refused too."""
    capacity, progress = state.capacity, state.progress
    sent, max_tokens = progress.sent, progress.sent_max_tokens
    # An error that names no limit does not say whether the prompt or the max tokens were too large.
    may_be_the_reply = not refusal.limit and max_tokens > 2 * short_reply(sent, max_tokens, 0)
    lowered = max_tokens // 4
    if may_be_the_reply and progress.just_opened and state.params.may_lower_to(lowered):
        return Remedy(Quirk.OUTPUT_SHARES, lowered, ceiling=sent + lowered)
    ceiling = sent * 3 // 4
    if progress.just_opened:
        bound = ceiling
    else:
        bound = sent + (max_tokens if may_be_the_reply else capacity.short_reply)
        # The window is somewhere between the largest size that was accepted and the size that was refused.
        if sent // 2 <= capacity.accepted < sent:
            ceiling = capacity.accepted
    if capacity.fit(state.window, capacity.window_under(ceiling), state.can_take_tools).limits:
        return Remedy(ceiling=ceiling, bound=bound, rollover=RolloverCause.OVERFLOW)
    if progress.just_opened and (remedy := _disengage(state, "the window has no room for Transom's tools")):
        return remedy
    if state.limits is None and capacity.context_window:
        return None
    return Remedy(bound=bound, rollover=RolloverCause.OVERFLOW)


def _disengage(state: WindowState, because: str) -> Remedy | None:
    return Remedy(disengage=because) if state.tools else None


def _quote_exchange(state: WindowState, _: Refusal) -> Remedy | None:
    """A fresh window has sent an open exchange without its signed reasoning, and this upstream wants that."""
    if state.progress.just_opened and state.params.takes_unsigned and Quirk.QUOTE_EXCHANGE not in state.carried.quirks:
        return Remedy(Quirk.QUOTE_EXCHANGE, rollover=RolloverCause.REASONING)
    return None


def _without_tools(state: WindowState, refusal: Refusal) -> Remedy | None:
    return Remedy(Quirk.NO_TOOLS, disengage=f"the upstream refused {refusal.cause}") if state.tools else None


def _without_calls(state: WindowState, _: Refusal) -> Remedy | None:
    """A server that has taken the tools before has failed on one call of them, not on the tools."""
    if not state.tools or state.tools_are_new or state.is_last_round or state.params.tool_names:
        return None
    return Remedy(form=Form.NO_CALLS)


def _fill_reasoning(state: WindowState, refusal: Refusal) -> Remedy | None:
    quirk = Quirk.FILL_SIGNATURE if refusal.wants_signature else Quirk.FILL_REASONING
    # An earlier reply may have lost its signature with a hidden call, in a window that has since lost its tools.
    may_be_ours = state.tools or state.window.opening or (refusal.wants_signature and state.parent)
    return Remedy(quirk) if may_be_ours and quirk not in state.carried.quirks else None


def _drop_turn_token(state: WindowState, _: Refusal) -> Remedy | None:
    return Remedy(drop_turn_token=True) if state.sends_turn_token and state.has_additions else None


def _drop_reasoning(state: WindowState, _: Refusal) -> Remedy | None:
    if not (state.tools or state.window.opening or state.window.cuts or state.parent is None):
        return None
    if not state.progress.just_opened and (
        in_signed_exchange(state) or any(hidden.signed for hidden in state.turn.rounds)
    ):
        return Remedy(rollover=RolloverCause.REASONING)
    if state.window.reasoning_from < len(state.history) and state.last_reply:
        return Remedy(drop_reasoning=True)
    return None


def _as_sent(state: WindowState, _: Refusal) -> Remedy | None:
    """No window would be taken, so even a history that is too long goes. That refusal makes the client compact."""
    if not state.has_additions:
        return None
    # Where the window has tools, they may be all that was refused, and the next request tries it without them.
    quirk = Quirk.NO_OPENING if state.window.opening and not state.tools else None
    return Remedy(quirk, form=Form.AS_SENT, last_try=True)


_inline = _quirk(Quirk.INLINE, lambda state: state.carried.developer and state.tools)

_RULES: dict[Cause, tuple[Rule, ...]] = {
    Cause.OVERFLOW: (_overflow,),
    Cause.TOOLS: (_without_calls, _without_tools),
    Cause.TOOL_CHOICE: (_quirk(Quirk.NO_TOOL_CHOICE, lambda state: state.is_last_round), _without_tools),
    Cause.ROLE: (_inline, _without_tools),
    Cause.ROLE_ORDER: (_inline, _without_tools),
    Cause.REASONING_MISSING: (_quote_exchange, _fill_reasoning, _without_tools),
    Cause.REASONING_INVALID: (_drop_reasoning, _without_tools),
    Cause.STREAM_OPTIONS: (_quirk(Quirk.NO_STREAM_USAGE, lambda state: state.params.lacks_usage),),
    Cause.MESSAGE_FIELD: (
        _quirk(Quirk.PLAIN_REPLIES, lambda state: any(turn.rounds or turn.reply for turn in state.window.turns)),
        _inline,
    ),
    Cause.TURN_TOKEN: (_drop_turn_token,),
    Cause.SUBSCRIPTION: (_as_sent,),
    Cause.INCLUDE: (_quirk(Quirk.NO_INCLUDE, lambda state: state.tools),),
}
