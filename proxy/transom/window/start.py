"""A window with nothing in it yet: a conversation's first, or the start of a later one."""

from typing import NamedTuple

from msgspec.structs import replace

from transom.history.entries import ends_in_prefill
from transom.history.history import SIGNED
from transom.history.steps import Quirk, Window
from transom.window import fragments
from transom.window.inputs import Inputs
from transom.window.prompts import prompts
from transom.window.tools import tool_names

_THREAD_CHARACTERS = 400


class FirstWindow(NamedTuple):
    window: Window
    untouched_because: str


def wants_developer(inputs: Inputs) -> bool:
    carrier = inputs.budget.carrier
    wanted = fragments.is_openai_hosted(inputs.model) if carrier == "auto" else carrier == "developer"
    return wanted and inputs.params.allows_developer and Quirk.INLINE not in inputs.known_quirks


def empty_window(inputs: Inputs, size: int | None, thread: str, number: int, engaged: bool, scale: float) -> Window:
    """`size` is the model's context window."""
    window, budget = Window(thread, number, scale=scale), inputs.budget
    if not engaged:
        return window
    tools = tool_names(budget.history_notes, inputs.params.tool_names)
    limits = inputs.limits(size, inputs.client_base())
    guidance = budget.guidance_message
    if guidance and inputs.reads_memory and budget.history_notes:
        guidance += f" {prompts().memory}"
    preamble = fragments.guidance(guidance, tools, limits.room if limits else None)
    identity = fragments.identity(budget, thread, number, inputs.agent)
    return replace(window, preamble=preamble, identity=identity, guidance=budget.guidance_message, tools=tools)


def first_window(inputs: Inputs, size: int | None, can_take_tools: bool) -> FirstWindow:
    history, params = inputs.history, inputs.params
    start = params.system[:_THREAD_CHARACTERS]
    if not inputs.session:
        for index in range(min(len(history), history.head + 1)):
            start += history[index].text[: _THREAD_CHARACTERS - len(start)]
    reply, signed, because = history.reply_before(len(history)), SIGNED in history.facts.signed, ""
    if ends_in_prefill(history):
        because = "its first request ends in a prefill"
    elif signed and reply and history.has_calls(reply):
        because = "its first request has signed reasoning that a new prefix would void"
    engaged = can_take_tools and inputs.budget.engage == "always" and not params.steers_tools and not because
    window = empty_window(inputs, size, fragments.label(inputs.session or start), 1, engaged, 1.0)
    seeded = max(0, inputs.outline.seeded_replies() - ends_in_prefill(history))
    window = replace(window, signed_from=len(history) if engaged and signed else 0, seeded_replies=seeded)
    return FirstWindow(window, because)
