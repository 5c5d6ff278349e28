"""The window that a request starts from: a new one, or its parent's as it stands on today's history."""

from msgspec.structs import replace

from transom.budget import fragments
from transom.budget.opening import Allowances, write_opening
from transom.budget.scene import Scene
from transom.budget.situation import Situation
from transom.budget.tools import reader_name, tool_names
from transom.conversation.history import SIGNED
from transom.conversation.proofs import Match
from transom.conversation.realign import realign
from transom.conversation.steps import Quirk, Window

_THREAD_CHARACTERS = 400


def wants_developer(situation: Situation) -> bool:
    carrier = situation.budget.carrier
    wanted = fragments.is_openai_hosted(situation.model) if carrier == "auto" else carrier == "developer"
    return wanted and situation.demand.allows_developer and Quirk.INLINE not in situation.known_quirks


def empty(situation: Situation, thread: str, number: int, engaged: bool, scale: float) -> Window:
    if not engaged:
        return Window(thread, number, scale=scale)
    budget = situation.budget
    tools = tool_names(budget.history_notes, situation.demand.tool_names)
    preamble = fragments.preamble(budget, tools, thread, number, situation.agent)
    return Window(thread, number, preamble=preamble, guidance=budget.guidance_message, tools=tools, scale=scale)


def first(situation: Situation, can_take_tools: bool) -> Window:
    history, demand = situation.history, situation.demand
    start = demand.system[:_THREAD_CHARACTERS]
    if not situation.session:
        for index in range(min(len(history), history.head + 1)):
            start += history[index].text[: _THREAD_CHARACTERS - len(start)]
    reply, signed = history.reply_before(len(history)), SIGNED in history.outline.signed
    # A prefill must stay last, and the signed reasoning that an open exchange needs would not survive a new prefix.
    must_stay = history.is_reply(len(history) - 1) or bool(signed and reply and history.has_calls(reply))
    engaged = can_take_tools and situation.budget.engage == "always" and not demand.steers_tools and not must_stay
    window = empty(situation, fragments.label(situation.session or start), 1, engaged, 1.0)
    return replace(window, signed_from=len(history)) if engaged and signed else window


def inherit(situation: Situation, match: Match, inherited: Window) -> tuple[Window, bool]:
    """Also whether the client has compacted its history."""
    window, compacted, history = inherited, False, situation.history
    if not match.exact:
        window, compacted = realign(window, history, match)
        opening, moved = window.opening, window.start - inherited.start
        if opening and (moved or opening.basis != history.chain[window.start]):
            scene = Scene(history, situation.meter, reader_name(window.tools), None)
            horizon, allowances = min(len(history), opening.horizon + moved), Allowances(*opening.allowances)
            seed = fragments.seed(situation.budget, window.tools)
            opening = write_opening(scene, window.start, horizon, allowances, opening.record, seed)
            window = replace(window, opening=opening)
    if not (taken := situation.demand.tool_names).isdisjoint(window.tools):
        window = replace(window, tools=tool_names(bool(reader_name(window.tools)), taken))
    return window, compacted
