"""What happens next in a request. Every function here reads the state and changes nothing.

The limit and the cap are soft, and so is a context window that is only guessed. Where the request may work as the
client sent it, an estimate never costs it input or space for its reply: it is tried, and a refusal is repaired.
`rollover/outlook.py` says when a rollover that is due waits.
"""

from msgspec import Struct

from transom.history.items import unescaped
from transom.history.sources import words_in
from transom.history.steps import Quirk
from transom.history.words import words_of
from transom.window import fragments
from transom.window.actions import TOO_LARGE_WITH_ADDITIONS, CutResults, Event, Remedy, RollOver, RolloverCause, Send
from transom.window.capacity import ROOM_WHEN_UNKNOWN
from transom.window.direct import may_fit_direct, may_work_direct
from transom.window.form import Form
from transom.window.inputs import Reply
from transom.window.limits import Limits, reply_space
from transom.window.prompts import prompts
from transom.window.recall import MOST_RECALL_TOKENS, Question, question, recall_tokens
from transom.window.rollover.outlook import Outlook, weigh
from transom.window.state import WindowState
from transom.window.tools import Beyond, Search, Tool, Toolbox, ToolResults
from transom.window.view import View

_MOST_RESULT_TOKENS = 20_000


class Weigh(Struct, frozen=True):
    """The next action depends on the `Outlook`. The caller works that out, and asks again."""


Action = Weigh | RollOver | CutResults | Question | Remedy | Send


def next_action(state: WindowState, rollout_left: int | None = None, outlook: Outlook | None = None) -> Action:
    """`rollout_left` is given once the rollout is near its limit, and `outlook` after the answer `Weigh`."""
    progress = state.progress
    if state.carried.pending:
        return _roll_over(state, state.carried.pending)
    if cause := rollover_due(state):
        if outlook is None:
            return Weigh()
        if outlook.cuts_instead:
            return CutResults(outlook.cuts_instead)
        if outlook.wait is None:
            return _roll_over(state, cause)
    if _additions_overflow(state):
        return without_additions(state)
    # The window that has just opened must not cost this request input that it could keep by going direct.
    if progress.just_opened and state.has_additions and may_work_direct(state):
        if outlook is None:
            return Weigh()
        if outlook.would_cut_what_may_fit:
            return without_additions(state)
    if asked := _question(state):
        return asked
    if not state.tools:
        return Send()
    # `tool_choice: none` would give plain text to a client that requires a call.
    if state.is_last_round and state.params.requires_call:
        return Remedy(form=Form.NO_TOOLS)
    return _send(state, rollout_left, outlook)


def rollover_due(state: WindowState) -> RolloverCause | None:
    """Why the count calls for a rollover, which may yet wait."""
    limits, progress = state.limits, state.progress
    if limits is None or progress.just_opened or progress.form is Form.AS_SENT or not can_roll_over(state):
        return None
    # The buffer is for a model that has had the fallback, and has the tools to act on it.
    buffered = bool(state.tools and (state.parent or progress.rounds))
    if limits.is_spent(state.used, buffered):
        return RolloverCause.LIMIT
    if _additions_overflow(state) or _crowds_out_thinking(state, limits):
        return RolloverCause.MAX_TOKENS
    return None


def can_roll_over(state: WindowState) -> bool:
    return bool(state.last_reply or state.turn.rounds)


def without_additions(state: WindowState) -> Remedy:
    is_new = not (state.parent or state.progress.rounds or state.window.opening)
    return Remedy(form=Form.AS_SENT, disengage=TOO_LARGE_WITH_ADDITIONS if is_new else "")


def next_view(state: WindowState) -> View:
    return state.view(state.layout(len(state.history)), _lowered_max_tokens(state))


def spoilt_by_tools(state: WindowState, reply: Reply) -> Remedy | None:
    """If Transom's tools have left the client no usable reply, how to keep the model from them in another round."""
    if state.is_last_round and reply.spells_out_a_call(state.tools):
        return Remedy(Quirk.NO_TOOLS_TO_FORBID_CALLS, form=Form.NO_TOOLS)
    spent_on_a_hidden_call = reply.dropped and not (reply.calls or reply.text.strip())
    if spent_on_a_hidden_call and state.tools and not (state.is_last_round or state.params.tool_names):
        must_hide = Quirk.NO_TOOLS_TO_FORBID_CALLS in state.carried.quirks
        return Remedy(form=Form.NO_TOOLS if must_hide else Form.NO_CALLS)
    return None


def answer_calls(state: WindowState, reply: Reply, search: Search, beyond: Beyond) -> ToolResults:
    if state.progress.rounds >= state.budget.max_hidden_rounds:
        exhausted = prompts().results.exhausted
        return ToolResults(tuple(exhausted if call.name in state.tools else None for call in reply.calls))
    asks_for_window = reply.calls_tool(Tool.NEW_WINDOW.name_in(state.tools))
    toolbox = Toolbox(
        state.history,
        state.meter,
        state.window,
        state.tools,
        search,
        state.remaining,
        allowance=min(state.room // 5, _MOST_RESULT_TOKENS),
        rollover_refusal=_rollover_refusal(state) if asks_for_window else None,
        beyond=beyond,
    )
    return toolbox.answer(reply.calls)


def new_words(state: WindowState, reply: Reply, results: ToolResults) -> set[str]:
    """The words of a hidden round that the client may have given, and whose sources are not known yet."""
    texts = [reply.text if reply.goes_on else "", *(item.reasoning for item in reply.items)]
    for call, result in zip(reply.calls, results.texts, strict=True):
        if result is not None:
            texts += unescaped(call.arguments), result if Tool.named(call.name) is Tool.HISTORY else ""
    return words_of(*texts) - words_in(state.window.sources)


def _roll_over(state: WindowState, cause: RolloverCause) -> RollOver:
    has_handoff = state.progress.just_opened or state.window.handoff_is_fresh or cause is RolloverCause.COMPACTED
    has_asked = Event.HANDOFF_FAILED in state.progress.events
    return RollOver(cause, ask_for_handoff=state.budget.ask_for_handoff and not has_handoff and not has_asked)


def _send(state: WindowState, rollout_left: int | None, outlook: Outlook | None) -> Send | Weigh:
    history = state.history
    # Nothing may follow a prefill.
    if history.is_reply(len(history) - 1) and not state.turn.rounds:
        return Send()
    notice = ""
    if rollout_left is not None and not state.carried.rollout_warned:
        notice = fragments.rollout_notice(rollout_left)
    reminder, fallback = _warnings(state)
    if (notice or reminder or fallback) and not _can_add(state, notice, reminder, fallback):
        return Send()
    if not (reminder or fallback):
        return Send(rollout_notice=notice)
    if outlook is None:
        return Weigh()
    return Send(rollout_notice=notice) if outlook.does_harm else Send(reminder, fallback, notice)


def _can_add(state: WindowState, *texts: str) -> bool:
    """Whether the provider takes these fragments, and they leave the reply its space."""
    largest = state.capacity.largest_prompt
    cap = state.limits.cap if state.limits else None
    used = state.gauge.read(state.base + state.size + state.meter.fragments(texts))
    return state.takes_text and (largest is None or used <= max(largest, cap or 0))


def _warnings(state: WindowState) -> tuple[str, str]:
    """The reminder and the fallback, each empty unless the count calls for it."""
    limits, budget, window = state.limits, state.budget, state.window
    if limits is None:
        return "", ""
    remaining = limits.remaining(state.used)
    if remaining == 0 and budget.fallback_prompt:
        return "", "" if window.fell_back else fragments.fallback(budget, state.tools)
    if remaining <= limits.threshold and not window.reminded:
        return fragments.reminder(budget, state.tools, remaining), ""
    return "", ""


def _question(state: WindowState) -> Question | None:
    window, history, progress = state.window, state.history, state.progress
    has_unseen_text = window.opening or state.inputs.archive_has_more or state.inputs.reads_memory
    if progress.searched or not (has_unseen_text and state.budget.recall):
        return None
    # A window that goes without its tools shows none of its turns, so it would not show the passages.
    if progress.form is Form.AS_SENT or (window.tools and not state.tools):
        return None
    most = min(state.room // 8, int(MOST_RECALL_TOKENS / state.gauge.scale))
    if (space := state.capacity.space_after_base(state.fit, state.gauge)) is not None:
        most = min(most, space - state.size)
    most -= recall_tokens(history, state.meter.constant, ())
    if most <= 0:
        return None
    return question(history, window, state.last_reply.stop if state.last_reply else 0, most)


def _crowds_out_thinking(state: WindowState, limits: Limits) -> bool:
    """Whether the reply has no more space than its thinking budget, and would have more in a fresh window."""
    thinking = state.params.thinking
    if not 0 < thinking < (state.params.max_tokens or 0) or not (window := state.capacity.shared_window):
        return False
    afterwards = reply_space(window, limits.base + limits.room * 6 // 10)
    return reply_space(window, state.used) <= thinking < afterwards


def _additions_overflow(state: WindowState) -> bool:
    """Whether Transom's tools and texts are what takes the request past the model's window."""
    capacity = state.capacity
    window = capacity.hard_window
    if window is None or not state.has_additions:
        return False
    used = state.used
    is_first_request = state.last_reply is None and not state.window.opening
    if is_first_request and used + capacity.short_reply > window:
        return True
    if state.params.max_tokens and capacity.shared_window:
        reply = state.params.max_tokens
    elif state.limits is None or used >= (state.limits.cap or 0):
        reply = capacity.short_reply
    else:
        reply = 0
    return used + reply > window and may_work_direct(state)


def _lowered_max_tokens(state: WindowState) -> int | None:
    """None if the client's max tokens stand."""
    progress, params = state.progress, state.params
    if progress.form is Form.AS_SENT:
        return None
    if progress.max_tokens:
        return progress.max_tokens
    if not params.max_tokens or not (window := state.capacity.shared_window):
        return None
    most = state.capacity.reply_space(window, state.used)
    if progress.fails_direct:
        # Such a request loses nothing by a margin, and a fresh window is only estimated.
        fits = params.max_tokens <= most
    else:
        used = state.used
        if Quirk.OUTPUT_SHARES not in state.carried.quirks:
            used = min(used, state.base + state.size)
        fits = used + params.max_tokens <= window or may_fit_direct(state, window, params.max_tokens)
    return most if not fits and params.may_lower_to(most) else None


def _rollover_refusal(state: WindowState) -> str | None:
    """What `new_context_window` answers in place of rolling over."""
    window, results = state.window, prompts().results
    room = state.limits.room if state.limits else ROOM_WHEN_UNKNOWN
    if RolloverCause.ASKED in state.progress.rollovers:
        return results.rolled_already
    if window.number > 1 and state.used - window.opened_at < room // 10:
        return results.too_soon
    # The new window would hold the same first request, and nothing else.
    if state.last_reply is None:
        return results.too_soon
    return results.too_soon if weigh(state).would_cut_what_may_fit else None
