"""What happens next in a request. Every function here reads the state and changes nothing.

The limit and the cap are soft, and so is a context window that is only guessed. Where the request may work as the
client sent it, an estimate never costs it input or space for its reply: it is tried, and a refusal is repaired.
"""

from msgspec import Struct

from transom.history.items import Role, unescaped
from transom.history.sources import words_of
from transom.history.steps import Prepared, Quirk
from transom.window import fragments
from transom.window.inputs import Reply
from transom.window.limits import reply_space
from transom.window.prompts import prompts
from transom.window.recall import MOST_RECALL_TOKENS, Question, question, recall_tokens
from transom.window.rollover.required import Required, quotes_open_exchange, required
from transom.window.rollover.sections import LEAST_FREE, MOST_SINCE, SCANT_OPTIONAL, percent
from transom.window.state import (
    ROOM_WHEN_UNKNOWN,
    TOO_LARGE_WITH_ADDITIONS,
    Event,
    Remedy,
    RolloverCause,
    Send,
    WindowState,
)
from transom.window.tools import Search, Tool, Toolbox, ToolResults
from transom.window.view import View

_MOST_RESULT_TOKENS = 20_000
_REQUESTS_BEFORE_PREPARING = 3
# Turns vary in size, so a handoff is prepared this many ahead. All that follows it stays in the next window and is
# paid for again, so beyond the next turn that is bounded by a percentage of the room.
_TURNS_AHEAD, _MOST_AHEAD = 3, 12


class RollOver(Struct, frozen=True):
    cause: RolloverCause
    ask_for_handoff: bool
    can_wait: bool = False
    """If no handoff can be had, it is put off for this request."""


def next_action(state: WindowState, rollout_left: int | None = None) -> RollOver | Question | Remedy | Send:
    """`rollout_left` is given once the rollout is near its limit."""
    if cause := rollover_due(state):
        has_one = state.just_opened or state.window.handoff_is_fresh or cause is RolloverCause.COMPACTED
        asks = state.budget.ask_for_handoff and not has_one and Event.HANDOFF_FAILED not in state.events
        return RollOver(cause, asks, cause is RolloverCause.LIMIT and not state.rollover_put_off and _still_fits(state))
    if _additions_overflow(state) or (state.just_opened and _has_cut_what_may_fit(state)):
        return without_additions(state)
    if not state.as_sent and (asked := _question(state)):
        return asked
    if not state.tools:
        return Send()
    # `tool_choice: none` would give plain text to a client that requires a call.
    if state.is_last_round and state.params.requires_call:
        return Remedy(hide_tools=True)
    # Nothing may follow a prefill.
    if state.history.is_reply(len(state.history) - 1) and not state.turn.rounds:
        return Send()
    budget, window, remaining, reminder, fallback = state.budget, state.window, state.remaining, "", ""
    if remaining == 0 and budget.fallback_prompt:
        fallback = "" if window.fell_back else fragments.fallback(budget, state.tools)
    elif state.limits and remaining is not None and remaining <= state.limits.threshold and not window.reminded:
        reminder = fragments.reminder(budget, state.tools, remaining)
    if (reminder or fallback) and (is_put_off(state) or state.history.waits_at(len(state.history))):
        reminder = fallback = ""
    warn = rollout_left is not None and not state.rollout_warned
    return Send(reminder, fallback, fragments.rollout_notice(rollout_left or 0) if warn else "")


def rollover_due(state: WindowState) -> RolloverCause | None:
    if state.pending or state.just_opened or state.waits or state.as_sent or not can_roll_over(state):
        return state.pending
    limits, params, used = state.limits, state.params, state.used
    if limits is None:
        return None
    cause = None
    if limits.is_spent(used, buffered=bool(state.tools and (state.parent or state.rounds))):
        cause = RolloverCause.LIMIT
    elif _additions_overflow(state):
        cause = RolloverCause.MAX_TOKENS
    elif (window := state.shared_window) and 0 < params.thinking < (params.max_tokens or 0):
        afterwards = reply_space(window, limits.base + limits.room * 6 // 10)
        cause = RolloverCause.MAX_TOKENS if reply_space(window, used) <= params.thinking < afterwards else None
    return None if cause is None or is_put_off(state) else cause


def is_near_limit(state: WindowState) -> bool:
    """From here on, each request may weigh what the next window would hold."""
    return state.limits is not None and state.limits.remaining(state.used + state.growth) <= state.limits.threshold


def can_roll_over(state: WindowState) -> bool:
    return bool(state.last_reply or state.turn.rounds)


def is_put_off(state: WindowState) -> bool:
    """Whether a forced rollover would now do more harm than going on."""
    if not state.may_work_direct:
        return False
    if state.unseen and not state.inputs.follows_unknown:
        return True
    room, history, least = state.room if state.limits else state.size, state.history, least_window(state)
    held = max(state.size, int((state.used - state.limits.base) / state.gauge.scale) if state.limits else 0)
    if least.is_cut or held - least.size - percent(room, SCANT_OPTIONAL) < percent(room, LEAST_FREE):
        return True
    # The next question is often about a document that was just pasted. Only a budget is a reason to drop it early.
    has_budget = state.budget.work_budget or state.budget.auto_compact_limit
    pasted = history.roles.rfind(Role.USER, state.window.start, least.start)
    if has_budget or state.hard_window is None or pasted < 0 or pasted in least.kept.quotes or history[pasted].results:
        return False
    return state.meter.message(history, pasted) > room // 2


def least_window(state: WindowState) -> Required:
    room = state.room if state.limits else state.size
    return required(state, state.cutter(state.window, state.fit, state.gauge.scale), state.fit, room, 0)


def should_prepare(state: WindowState) -> bool:
    """Whether the next turn or two will reach a rollover, so that its handoff is best asked for now."""
    limits = state.limits
    if limits is None or not state.budget.ask_for_handoff or state.window.handoff_is_fresh:
        return False
    # A client that was recognised only by an older reply will not be recognised by this one either.
    if state.as_sent or state.unseen or state.last_reply != state.history.reply_before(len(state.history)):
        return False
    remaining = limits.remaining(state.used)
    is_full = state.parent is not None and remaining == 0
    if remaining > limits.threshold or (state.requests + 1 < _REQUESTS_BEFORE_PREPARING and not is_full):
        return False
    # A window that quotes the open exchange has no tail, so only the very next request can use a handoff.
    for_next_only = quotes_open_exchange(state)
    if state.prepared and not for_next_only and not (is_full and _is_outgrown(state, state.prepared, limits.room)):
        return False
    due = min(filter(None, (limits.limit + limits.buffer * bool(state.tools), limits.cap)))
    growth = min(state.largest_growth, percent(limits.room, MOST_SINCE))
    ahead = max(growth * 5 // 4, min(_TURNS_AHEAD * growth, percent(limits.room, _MOST_AHEAD)))
    reach = state.used + (state.last_growth if for_next_only else ahead)
    if reach < due:
        return False
    # A rollover that is put off comes at the latest when the model's window is full.
    return not is_put_off(state) or reach + state.short_reply >= (state.hard_window or 2 * reach)


def _is_outgrown(state: WindowState, prepared: Prepared, room: int) -> bool:
    """Whether what has come since would not fit the next window's tail."""
    since = range(min(prepared.at + 1, len(state.history)), len(state.history))
    return state.meter.messages(state.history, since, state.window.cuts) > percent(room, MOST_SINCE)


def without_additions(state: WindowState) -> Remedy:
    is_new = not (state.parent or state.rounds or state.window.opening)
    return Remedy(as_sent=True, disengage=TOO_LARGE_WITH_ADDITIONS if is_new else "")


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


def answer_calls(state: WindowState, reply: Reply, search: Search) -> ToolResults:
    if state.rounds >= state.budget.max_hidden_rounds:
        exhausted = prompts().results.exhausted
        return ToolResults(tuple(exhausted if call.name in state.tools else None for call in reply.calls))
    allowance, refusal = min(state.room // 5, _MOST_RESULT_TOKENS), _rollover_refusal(state)
    toolbox = Toolbox(
        state.history, state.meter, state.window, state.tools, search, state.remaining, allowance, refusal
    )
    return toolbox.answer(reply.calls)


def new_words(state: WindowState, reply: Reply, results: ToolResults) -> set[str]:
    """The words of a hidden round that the client may have given, and whose sources are not known yet."""
    texts = [reply.text if reply.goes_on else "", *(item.reasoning for item in reply.items)]
    for call, result in zip(reply.calls, results.texts, strict=True):
        if result is not None:
            texts += unescaped(call.arguments), result if Tool.named(call.name) is Tool.HISTORY else ""
    return words_of(*texts).difference(*(source.words.split() for source in state.window.sources))


def _question(state: WindowState) -> Question | None:
    window, history = state.window, state.history
    if state.searched or not (window.opening and state.budget.recall) or (window.tools and not state.tools):
        return None
    most = min(state.room // 8, int(MOST_RECALL_TOKENS / state.gauge.scale))
    if (capacity := state.capacity(state.fit)) is not None:
        most = min(most, capacity - state.size)
    most -= recall_tokens(history, state.meter.constant, ())
    return question(history, window, state.last_reply.stop if state.last_reply else 0, most) if most > 0 else None


def _still_fits(state: WindowState) -> bool:
    window = state.hard_window or state.context_window
    return window is None or state.used + max(state.short_reply, state.params.max_tokens or 0) <= window * 99 // 100


def _additions_overflow(state: WindowState) -> bool:
    """Whether Transom's tools and texts are what takes the request past the model's window."""
    window = state.hard_window
    if window is None or not state.has_additions:
        return False
    if state.last_reply is None and not state.window.opening and state.used + state.short_reply > window:
        return True
    past_the_cap = state.limits is None or state.used >= (state.limits.cap or 0)
    reply = (
        state.params.max_tokens if state.shared_window and state.params.max_tokens else state.short_reply * past_the_cap
    )
    return state.used + reply > window and state.may_work_direct


def _has_cut_what_may_fit(state: WindowState) -> bool:
    """A rollover that was asked for is never put off, and yet it must not cost this request its input."""
    return state.has_additions and state.may_work_direct and least_window(state).is_cut


def _lowered_max_tokens(state: WindowState) -> int | None:
    if state.as_sent:
        return None
    params, window = state.params, state.shared_window
    if state.max_tokens_bound or not params.max_tokens or window is None:
        return state.max_tokens_bound
    most = state.reply_space(window)
    if state.fails_direct:
        # It loses nothing by a margin, and a fresh window is only estimated.
        fits = params.max_tokens <= most
    else:
        used = state.used if Quirk.OUTPUT_SHARES in state.quirks else min(state.used, state.base + state.size)
        fits = used + params.max_tokens <= window or state.may_fit_direct(window, params.max_tokens)
    return most if not fits and params.may_lower_to(most) else None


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
    return results.too_soon if state.may_work_direct and least_window(state).is_cut else None
