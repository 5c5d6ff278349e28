"""The window that a request starts from: a new one, or its parent's as it stands on today's history."""

from msgspec.structs import replace

from transom.history.history import SIGNED
from transom.history.proofs import Match
from transom.history.realign import realign
from transom.history.steps import Quirk, Window
from transom.window import fragments
from transom.window.cutter import Cutter
from transom.window.inputs import Inputs
from transom.window.rollover.opening import Allowances, write_opening
from transom.window.tools import Tool, tool_names

_THREAD_CHARACTERS = 400


def wants_developer(inputs: Inputs) -> bool:
    carrier = inputs.budget.carrier
    wanted = fragments.is_openai_hosted(inputs.model) if carrier == "auto" else carrier == "developer"
    return wanted and inputs.params.allows_developer and Quirk.INLINE not in inputs.known_quirks


def empty_window(inputs: Inputs, thread: str, number: int, engaged: bool, scale: float) -> Window:
    if not engaged:
        return Window(thread, number, scale=scale)
    budget = inputs.budget
    tools = tool_names(budget.history_notes, inputs.params.tool_names)
    preamble = fragments.preamble(budget, tools, thread, number, inputs.agent)
    return Window(thread, number, preamble=preamble, guidance=budget.guidance_message, tools=tools, scale=scale)


def first_window(inputs: Inputs, can_take_tools: bool) -> Window:
    history, params = inputs.history, inputs.params
    start = params.system[:_THREAD_CHARACTERS]
    if not inputs.session:
        for index in range(min(len(history), history.head + 1)):
            start += history[index].text[: _THREAD_CHARACTERS - len(start)]
    reply, signed = history.reply_before(len(history)), SIGNED in history.outline.signed
    # A prefill must stay last, and the signed reasoning that an open exchange needs would not survive a new prefix.
    must_stay = history.is_reply(len(history) - 1) or bool(signed and reply and history.has_calls(reply))
    engaged = can_take_tools and inputs.budget.engage == "always" and not params.steers_tools and not must_stay
    window = empty_window(inputs, fragments.label(inputs.session or start), 1, engaged, 1.0)
    return replace(window, signed_from=len(history)) if engaged and signed else window


def inherited_window(inputs: Inputs, match: Match, stored: Window) -> tuple[Window, bool]:
    """Returns the window, and whether the client has compacted its history."""
    window, compacted, history = stored, False, inputs.history
    if not match.exact:
        window, compacted = realign(window, history, match)
        opening, moved = window.opening, window.start - stored.start
        if opening and (moved or opening.basis != history.chain[window.start]):
            cutter = Cutter(history, inputs.meter, Tool.HISTORY.name_in(window.tools), None)
            horizon, allowances = min(len(history), opening.horizon + moved), Allowances(*opening.allowances)
            seed = fragments.seed(inputs.budget, window.tools)
            opening = write_opening(cutter, window.start, horizon, allowances, opening.record, seed)
            window = replace(window, opening=opening)
    if not (taken := inputs.params.tool_names).isdisjoint(window.tools):
        window = replace(window, tools=tool_names(bool(Tool.HISTORY.name_in(window.tools)), taken))
    return window, compacted
