"""What happens next in a request. Every function here reads the state and changes nothing."""

from msgspec import Struct

from transom.history.history import SIGNED
from transom.history.items import Role
from transom.history.steps import Quirk
from transom.window import fragments
from transom.window.inputs import Reply
from transom.window.limits import reply_space
from transom.window.prompts import prompts
from transom.window.state import (
    ROOM_WHEN_UNKNOWN,
    TELLING_SIZE,
    Remedy,
    RolloverCause,
    Send,
    WindowState,
    reasoning_tokens,
)
from transom.window.tools import Search, Toolbox, ToolResults
from transom.window.view import View

_MOST_RESULT_TOKENS = 20_000
_MOST_MISSED_REPLIES = 3


class RollOver(Struct, frozen=True):
    cause: RolloverCause
    ask_for_handoff: bool


def next_action(state: WindowState, rollout_left: int | None = None) -> RollOver | Send:
    """`rollout_left` is given once the rollout is near its limit."""
    if cause := rollover_due(state):
        seen_by_model = cause is not RolloverCause.COMPACTED and not is_unseen(state) and not state.just_opened
        return RollOver(cause, state.budget.ask_for_handoff and seen_by_model and not state.window.saved)
    # Nothing may follow a prefill.
    if not state.tools or state.history.is_reply(len(state.history) - 1):
        return Send()
    budget, window, remaining = state.budget, state.window, state.remaining
    reminder = fallback = notice = ""
    if state.limits and remaining is not None and remaining <= state.limits.threshold and not window.reminded:
        reminder = fragments.reminder(budget, state.tools, remaining)
    if remaining == 0 and budget.fallback_prompt and not window.fell_back:
        fallback = fragments.fallback(budget, state.tools)
    if rollout_left is not None and not state.rollout_warned:
        notice = fragments.rollout_notice(rollout_left)
    return Send(reminder, fallback, notice)


def rollover_due(state: WindowState) -> RolloverCause | None:
    limits, params = state.limits, state.params
    if state.pending or state.just_opened or limits is None or not can_roll_over(state):
        return state.pending
    if limits.is_spent(state.used, buffered=bool(state.tools and (state.parent or state.rounds))):
        return RolloverCause.LIMIT
    if limits.window and 0 < params.thinking < (params.max_tokens or 0):
        afterwards = reply_space(limits.window, limits.base + limits.room * 6 // 10)
        if reply_space(limits.window, state.used) <= params.thinking < afterwards:
            return RolloverCause.MAX_TOKENS
    return None


def can_roll_over(state: WindowState) -> bool:
    return bool(state.last_reply or state.turn.rounds)


def is_unseen(state: WindowState) -> bool:
    """The model has not seen this window up to its last reply: no step leads here, or only an old one does."""
    if state.rounds or state.last_reply is None:
        return False
    if state.match is None:
        return True
    history, stop = state.history, state.last_reply.stop
    start = min(state.match.echo.stop, stop)
    missed = history.roles.count(Role.ASSISTANT, start, stop)
    return missed > _MOST_MISSED_REPLIES or history.weight(start, stop) > state.room


def in_signed_exchange(state: WindowState) -> bool:
    """A tool exchange is open, and rests on signed reasoning that a change of prefix would void."""
    history, reply = state.history, state.last_reply
    if reply is None or not history.has_calls(reply):
        return False
    hidden = (one for turn in state.settled.turns for one in (*turn.rounds, turn.reply))
    return history.outline.signed.find(SIGNED, state.window.start) >= 0 or any(one and one.signed for one in hidden)


def next_view(state: WindowState) -> View:
    return state.view(state.layout(len(state.history)), _lowered_max_tokens(state))


def spoilt_by_tools(state: WindowState, reply: Reply) -> Remedy | None:
    """If Transom's tools have left the client no usable reply, how to keep the model from them in another round."""
    if state.is_last_round and reply.spells_out_a_call(state.tools):
        return Remedy(Quirk.NO_TOOLS_TO_FORBID_CALLS, forbid_calls=True, hide_tools=True)
    spent_on_a_hidden_call = reply.dropped and not (reply.calls or reply.text.strip())
    if spent_on_a_hidden_call and not (state.is_last_round or state.params.tool_names):
        return Remedy(forbid_calls=True, hide_tools=Quirk.NO_TOOLS_TO_FORBID_CALLS in state.quirks)
    return None


def truncated_at(state: WindowState, reply: Reply) -> int | None:
    """The window of a server that truncates: its count stalls under a power of two while the estimate goes on."""
    match, history = state.match, state.history
    if not (state.inputs.window_is_guessed and match and match.exact and match.step.model == state.inputs.model):
        return None
    reported, before, expected = reply.measured.prompt if reply.measured else 0, state.gauge.used, state.used
    window = 1 << (max(reported, before * 9 // 10) - 1).bit_length()
    stalled = state.gauge.estimate and window // 2 < reported <= window < expected and reported < expected * 9 // 10
    if not stalled or window < TELLING_SIZE or reported - before > (expected - before) // 2 or not state.last_reply:
        return None
    # Servers drop old reasoning by themselves, and bill media in their own ways.
    newest = map(history.__getitem__, range(state.last_reply.start, len(history)))
    return None if reasoning_tokens(reply, state.meter) or any(one.reasoning or one.media for one in newest) else window


def answer_calls(state: WindowState, reply: Reply, search: Search) -> ToolResults:
    if state.rounds >= state.budget.max_hidden_rounds:
        exhausted = prompts().results.exhausted
        return ToolResults(tuple(exhausted if call.name in state.tools else None for call in reply.calls))
    allowance, refusal = min(state.room // 5, _MOST_RESULT_TOKENS), _rollover_refusal(state)
    toolbox = Toolbox(
        state.history, state.meter, state.window, state.tools, search, state.remaining, allowance, refusal
    )
    return toolbox.answer(reply.calls)


def _lowered_max_tokens(state: WindowState) -> int | None:
    params, window = state.params, state.context_window
    if not params.max_tokens or window is None:
        return None
    most = state.max_tokens_bound or reply_space(window, state.used)
    works_as_it_is = not state.tools and not state.max_tokens_bound and state.used + params.max_tokens <= window
    return None if works_as_it_is or not params.may_lower_to(most) else most


def _rollover_refusal(state: WindowState) -> str | None:
    """What `new_context_window` answers in place of rolling over."""
    history, window, results = state.history, state.window, prompts().results
    room = state.limits.room if state.limits else ROOM_WHEN_UNKNOWN
    if RolloverCause.ASKED in state.rollovers:
        return results.rolled_already
    if window.number > 1 and state.used - window.opened_at < room // 10:
        return results.too_soon
    # The new window would hold the same first request, or have to cut it.
    asked = range(history.head, len(history))
    if state.last_reply is None and state.meter.messages(history, asked, ()) > room * 7 // 10:
        return results.too_soon
    return None
