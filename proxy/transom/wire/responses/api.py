"""Requests to the Responses API."""

from typing import Any

from transom.budget.prompts import Schema
from transom.budget.situation import Demand
from transom.budget.view import View
from transom.conversation.canonical import digest
from transom.conversation.items import Call, Item, Result, Role
from transom.conversation.steps import Quirk
from transom.wire import content
from transom.wire.api import DROP, MAX_TOOLS, Api, in_call_order
from transom.wire.codec import Json, as_text, objects
from transom.wire.request import Request
from transom.wire.responses.joiner import ResponsesJoiner

_ROLES = {"system": Role.SYSTEM, "developer": Role.SYSTEM, "assistant": Role.ASSISTANT}
_ARGUMENTS = ("arguments", "input", "action", "actions", "operation")
_ENCRYPTED = "reasoning.encrypted_content"


class Responses(Api):
    name = "responses"
    path = "/responses"
    history_field = "input"
    takes_plain_text = True
    text_type = "input_text"

    def item(self, message: Json) -> Item:
        kind = as_text(message.get("type")) or (
            "message" if "role" in message or "id" not in message else "item_reference"
        )
        if kind == "message":
            if not isinstance(message.get("role"), str):
                raise ValueError("its role must be a string")
            role = _ROLES.get(message["role"], Role.USER)
            text, media = content.read(message.get("content"), "" if role == Role.ASSISTANT else "\n")
            if role == Role.ASSISTANT and text.startswith("<think>") and text.rstrip().endswith("</think>"):
                return Item(Role.ASIDE, text)
            return Item(role, text, media=media)
        if kind == "additional_tools":
            return Item(Role.SYSTEM, as_text(message.get("tools")))
        call_id = as_text(message.get("call_id"))
        if kind.endswith("_output"):
            text, media = content.read(
                message["output"] if _is_content(message.get("output")) else as_text(message.get("output"))
            )
            return Item(Role.TOOL, results=(Result(call_id or as_text(message.get("id")), text),), media=media)
        if call_id or kind == "function_call":
            arguments = next((as_text(message[name]) for name in _ARGUMENTS if message.get(name) is not None), "")
            return Item(Role.ASSISTANT, calls=(Call(call_id, as_text(message.get("name")) or kind, arguments),))
        if kind == "agent_message":
            # From another of Codex's agents. An encrypted one cannot be quoted, only kept.
            text, media = content.read(message.get("content"))
            whole = as_text(message.get("content"))
            return Item(Role.PINNED, media=((digest(whole), len(whole) // 4),)) if media else Item(Role.USER, text)
        if kind == "compaction":
            return Item(Role.PINNED, media=((digest(as_text(message.get("encrypted_content"))), 1000),))
        if kind.endswith("_response"):
            return Item(Role.TOOL, media=((digest(kind, as_text(message.get("approval_request_id"))), 10),))
        reasoning = "".join(as_text(part.get("text")) for part in objects(message.get("content")))
        # LiteLLM carries Claude's thinking blocks here, as JSON. OpenAI's own reasoning is not bound to a prefix.
        return Item(Role.ASIDE, reasoning=reasoning, signed=as_text(message.get("encrypted_content")).startswith("["))

    def demand(self, request: Request) -> Demand:
        tools = request.tools()
        names = tools.names.union(*(request.tools_in(index).names for index in range(request.history.head)))
        shape = (request.value("text", dict[str, Any]) or {}).get("format")
        structured = isinstance(shape, dict) and shape.get("type", "text") != "text"
        bare = not (tools.number or names) and (structured or request.value("top_logprobs", Any))
        choice = request.value("tool_choice", Any)
        return Demand(
            model=request.value("model", str) or "",
            stream=bool(request.value("stream", bool)),
            max_tokens=request.tokens("max_output_tokens"),
            user=request.value("safety_identifier", str) or request.value("user", str) or "",
            system=request.constant("instructions", str, as_text),
            tools=tools.text + (as_text(shape) if structured else ""),
            tool_names=names,
            takes_tools=not (bare or tools.number > MAX_TOOLS - 4),
            steers_tools=choice == "none" or isinstance(choice, dict),
            structured=structured,
        )

    def is_self_managed(self, request: Request) -> bool:
        held_there = request.value("conversation", Any) or request.value("background", bool)
        return bool(held_there or request.value("truncation", str) == "auto" or super().is_self_managed(request))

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
        if view.handoff:
            if (text := request.value("text", dict[str, Any])) and text.pop("format", None):
                changes["text"] = text or DROP
            if request.value("tool_choice", Any) not in ("auto", "none"):
                changes["tool_choice"] = DROP
        if view.forbid_calls:
            changes["tool_choice"] = "none"
        if view.max_tokens:
            changes["max_output_tokens"] = view.max_tokens
        return changes

    def results(self, calls: tuple[Call, ...], results: tuple[str | None, ...], theirs: list[Json]) -> list[Json]:
        own = [
            None if text is None else {"type": "function_call_output", "call_id": call.id, "output": text}
            for call, text in zip(calls, results, strict=True)
        ]
        return in_call_order(calls, own, theirs, "call_id")

    def rewrite(self, message: Json, old: Item, new: Item) -> None:
        if new.results:
            if isinstance(message.get("output"), str | list) and _is_content(message["output"]):
                message["output"] = content.replaced(
                    message["output"], new.results[0].text, bool(new.media), self.text_type
                )
            elif message.get("type") == "shell_call_output":
                message["output"] = [{**objects(message["output"])[-1], "stdout": new.results[0].text, "stderr": ""}]
        elif new.calls:
            message.update(
                (name, new.calls[0].arguments) for name in _ARGUMENTS[:2] if isinstance(message.get(name), str)
            )
        elif old.reasoning != new.reasoning:
            message["content"] = [{"type": "reasoning_text", "text": new.reasoning}]
        elif "role" in message or new.role == Role.USER:
            text_type = "output_text" if new.role == Role.ASSISTANT else self.text_type
            message["content"] = content.replaced(message.get("content"), new.text, bool(new.media), text_type)

    def append(self, message: Json, suffix: str) -> Json | None:
        field = "content" if "role" in message else "output"
        if field == "output" and message.get("type") not in ("function_call_output", "custom_tool_call_output"):
            return self.say("user", suffix.lstrip())
        message[field] = content.appended(message.get(field), suffix, self.text_type)
        return None

    def unsign(self, message: Json) -> None:
        if message.get("type") == "reasoning":
            message.clear()
        elif message.get("type") in ("message", "function_call", "custom_tool_call"):
            # By its id the server would look for the reasoning that came before it.
            message.pop("id", None)


def _is_content(output: Any) -> bool:
    parts = output if isinstance(output, list) else [output]
    return isinstance(output, str) or all(isinstance(part, dict) and "type" in part for part in parts)
