"""Requests to the Responses API."""

import re
from typing import Any

from transom.history.items import Call, Item, Role
from transom.history.steps import Quirk
from transom.window.inputs import Params
from transom.window.prompts import Schema
from transom.window.view import View
from transom.wire import content
from transom.wire.api import DROP, MOST_CLIENT_TOOLS, Api, also_allowing, in_call_order
from transom.wire.codec import Json, as_object, as_text, objects
from transom.wire.request import Request
from transom.wire.responses.items import read_item, rewrite_item
from transom.wire.responses.joiner import ResponsesJoiner

_ENCRYPTED = "reasoning.encrypted_content"


class Responses(Api):
    name = "responses"
    path = "/responses"
    history_field = "input"
    takes_plain_text = True
    text_type = "input_text"
    # Without it Codex adds the reasoning of closed windows to the usage, and compacts its history.
    reply_headers = (("x-reasoning-included", "true"),)
    client_tool_types = re.compile("function|custom|namespace|computer|computer_use_preview|local_shell|apply_patch")

    def item(self, message: Json) -> Item:
        return read_item(message)

    def params(self, request: Request) -> Params:
        tools = request.tools()
        names = tools.names.union(*(request.tools_in(index).names for index in range(request.history.head)))
        shape = (request.value("text", dict[str, Any]) or {}).get("format")
        structured = isinstance(shape, dict) and shape.get("type", "text") != "text"
        # Tools in the request would replace those of a stored prompt.
        bare = not (tools.number or names) and (
            structured or request.value("top_logprobs", Any) or request.value("prompt", Any)
        )
        choice = request.value("tool_choice", Any)
        mode = as_object(choice).get("mode")
        return Params(
            model=request.value("model", str) or "",
            stream=bool(request.value("stream", bool)),
            max_tokens=request.tokens("max_output_tokens"),
            user=request.value("safety_identifier", str) or request.value("user", str) or "",
            system=request.constant("instructions", str, as_text),
            tools=tools.text + (as_text(shape) if structured else ""),
            tool_names=names,
            takes_tools=not (bare or tools.number > MOST_CLIENT_TOOLS),
            steers_tools=choice == "none" or (isinstance(choice, dict) and not mode),
            forces_tool=isinstance(choice, dict) and choice.get("type") != "allowed_tools",
            requires_call=(mode or choice) == "required",
            structured=structured,
            only_warms=bool(_cache_options(request).get("prewarm")),
        )

    def has_hosted_tools(self, request: Request) -> bool:
        """An item may add some, and a stored prompt may have some that the request does not show."""
        history = request.history
        items = map(request.message, history.backwards(Role.STANDING, len(history)))
        added = [tool for item in items for tool in _tools_added_by(item)]
        is_stored = bool(request.value("prompt", Any))
        return is_stored or any(map(self.is_hosted, added)) or super().has_hosted_tools(request)

    def is_self_managed(self, request: Request) -> bool:
        return request.value("truncation", str) == "auto" or super().is_self_managed(request)

    def reaches_stored(self, request: Request) -> bool:
        names = "conversation", "background", "previous_response_id"
        return any(request.value(name, Any) for name in names)

    def joiner(self, request: Request) -> ResponsesJoiner:
        return ResponsesJoiner(request)

    def tool(self, name: str, schema: Schema) -> Json:
        # Left to itself the API makes a schema strict, and with it every argument required.
        return {
            "type": "function",
            "name": name,
            "description": schema.description,
            "parameters": schema.parameters,
            "strict": False,
        }

    def preamble_field(self, request: Request) -> str | None:
        return None if request.history.head or request.value("prompt", Any) else "instructions"

    def options(self, request: Request, view: View) -> Json:
        changes: Json = {}
        if view.tools and request.value("store", bool) is False and Quirk.NO_INCLUDE not in view.quirks:
            changes["include"] = list(dict.fromkeys([*(request.value("include", list[str]) or ()), _ENCRYPTED]))
        if (choice := as_object(request.value("tool_choice", Any))).get("type") == "allowed_tools":
            own = [{"type": "function", "name": name} for name in view.tools]
            changes["tool_choice"] = also_allowing(choice, own, view)
        if attempt := view.handoff:
            if (text := request.value("text", dict[str, Any])) and text.pop("format", None):
                changes["text"] = text or DROP
            if request.params.only_warms:
                changes["prompt_cache_options"] = {**_cache_options(request), "prewarm": False}
            if attempt.less_reasoning:
                changes["reasoning"] = {**as_object(request.value("reasoning", Any)), "effort": "low"}
        if view.forbid_calls:
            changes["tool_choice"] = "none"
        if view.max_tokens and not (view.handoff and view.handoff.length):
            changes["max_output_tokens"] = view.max_tokens
        return changes

    def results(self, calls: tuple[Call, ...], results: tuple[str | None, ...], theirs: list[Json]) -> list[Json]:
        own = [
            None
            if text is None
            else {"type": f"{call.kind or 'function_call'}_output", "call_id": call.id, "output": text}
            for call, text in zip(calls, results, strict=True)
        ]
        return in_call_order(calls, own, theirs, "call_id")

    def rewrite(self, message: Json, old: Item, new: Item) -> None:
        rewrite_item(message, old, new)

    def append(self, message: Json, suffix: str) -> Json | None:
        if "role" not in message:
            return self.say("user", suffix.lstrip())
        message["content"] = content.with_block(message.get("content"), suffix.lstrip(), self.text_type)
        return None

    def unsign(self, message: Json) -> None:
        if message.get("type") != "item_reference" and read_item(message).role == Role.ASIDE:
            message.clear()
        elif message.get("type") in ("message", "function_call", "custom_tool_call"):
            # By its id the server would look for the reasoning that came before it.
            message.pop("id", None)


def _tools_added_by(item: Json) -> list[Json]:
    """`additional_tools` lists them. In a `configuration_update`, each entry defines one or refers to a known one."""
    update = as_object(item.get("tools"))
    entries = objects(update.get("add")) + objects(update.get("replace"))
    return objects(item.get("tools")) + [as_object(entry.get("definition")) for entry in entries]


def _cache_options(request: Request) -> Json:
    return as_object(request.value("prompt_cache_options", Any))
