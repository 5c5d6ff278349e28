"""Requests to Ollama's `/api/chat`."""

import re
from typing import Any

from transom.errors import Problem
from transom.history.canonical import digest
from transom.history.items import Call, Item, Result, Role
from transom.window.inputs import Params
from transom.window.prompts import Schema
from transom.window.view import LengthField, View
from transom.wire.api import DROP, Api, Loading, function_tool
from transom.wire.codec import Json, as_count, as_object, as_text, objects, parse_object
from transom.wire.framing import NDJSON
from transom.wire.ollama.joiner import OllamaJoiner
from transom.wire.request import Request

_ROLES = {"system": Role.SYSTEM, "assistant": Role.ASSISTANT, "tool": Role.TOOL}
_SHAPES_THE_ANSWER = ("format", "logprobs", "top_logprobs")
# Ollama loads a model again when a request differs from the last in one of these.
_DECIDE_THE_LOADING = ("options", "shift")
# Ollama itself reckons with this much for an image of any size.
_IMAGE_TOKENS = 768


class Ollama(Api):
    name = "ollama"
    path = "/api/chat"
    at_root = True
    error_routes = re.compile(
        r"/api/(?:chat|generate|embed|embeddings|tags|show|ps|version|pull|push|create|copy|delete|blobs/.+)/?"
    )
    framing = NDJSON
    can_forbid_calls = False

    def item(self, message: Json) -> Item:
        """Ids are left out, because most of Ollama's clients drop them. A result answers the call in its position."""
        role = _ROLES.get(_field(message, "role", str).lower(), Role.USER)
        text = _field(message, "content", str)
        media = tuple((digest(as_text(image)), _IMAGE_TOKENS) for image in _field(message, "images", list))
        attachments = ("image",) if media else ()
        if role == Role.TOOL:
            return Item(role, results=(Result("", text),), media=media, attachments=attachments)
        if role != Role.ASSISTANT:
            return Item(role, text, media=media, attachments=attachments)
        calls = tuple(map(_call_of, objects(_field(message, "tool_calls", list))))
        return Item(role, text, calls, media=media, reasoning=_field(message, "thinking", str), attachments=attachments)

    def params(self, request: Request) -> Params:
        tools = request.tools()
        schema = request.value("format", Any)
        # Transom's tools would be the only ones, and a schema leaves the model no way to call them.
        is_bare = not tools.number and (schema or request.value("logprobs", bool))
        return Params(
            model=request.value("model", str) or "",
            stream=request.value("stream", bool) is not False,
            max_tokens=as_count(_options(request).get("num_predict")) or None,
            user="",
            tools=tools.text,
            tool_names=tools.names,
            takes_tools=not is_bare,
            structured=bool(schema),
            allows_developer=False,
        )

    def loading(self, request: Request) -> Loading:
        fields = {name: request.value(name, Any) for name in _DECIDE_THE_LOADING if name in request.fields}
        return Loading(as_count(_options(request).get("num_ctx")) or None, fields)

    def joiner(self, request: Request) -> OllamaJoiner:
        return OllamaJoiner(request)

    def tool(self, name: str, schema: Schema) -> Json:
        return function_tool(name, schema)

    def options(self, request: Request, view: View) -> Json:
        # By default Ollama drops the oldest messages of a prompt that is too long. With this it refuses the prompt.
        changes: Json = {"truncate": False}
        options = _options(request)
        max_tokens = view.max_tokens
        if attempt := view.handoff:
            changes |= dict.fromkeys(_SHAPES_THE_ANSWER, DROP)
            if options.pop("stop", None):
                changes["options"] = options
            if attempt.less_reasoning:
                # A model that takes a level of thinking cannot be told to do without.
                changes["think"] = "low" if isinstance(request.value("think", Any), str) else False
            if view.forbid_calls:
                changes["tools"] = DROP
            if attempt.length is LengthField.NONE:
                max_tokens = None
        if max_tokens:
            changes["options"] = {**options, "num_predict": max_tokens}
        return changes

    def results(self, calls: tuple[Call, ...], results: tuple[str | None, ...], theirs: list[Json]) -> list[Json]:
        waiting = list(theirs)
        ordered = []
        for call, text in zip(calls, results, strict=True):
            if text is not None:
                named = {"tool_call_id": call.id} if call.id else {}
                ordered.append({"role": "tool", "content": text, "tool_name": call.name, **named})
            elif waiting:
                ordered.append(waiting.pop(0))
        return ordered + waiting

    def rewrite(self, message: Json, old: Item, new: Item) -> None:
        message["content"] = new.results[0].text if new.results else new.text
        if not new.media:
            message.pop("images", None)
        for entry, before, call in zip(objects(message.get("tool_calls")), old.calls, new.calls, strict=False):
            if call.arguments != before.arguments:
                entry["function"]["arguments"] = parse_object(call.arguments) or {}
        if old.reasoning != new.reasoning:
            message["thinking"] = new.reasoning

    def append(self, message: Json, suffix: str) -> None:
        message["content"] = as_text(message.get("content")) + suffix

    def prepended(self, body: Any, text: str) -> str:
        return f"{text}\n\n{as_text(body)}"

    def say(self, role: str, text: str, media: list[Any] | None = None) -> Json:
        return {"role": role, "content": text, **({"images": media} if media else {})}

    def media_in(self, message: Json) -> list[Any]:
        return list(message.get("images") or ())

    def marker(self, message: Json) -> None:
        """Ollama has no cache markers."""

    def unsign(self, message: Json) -> None:
        """Ollama's thinking has no signature, so it is valid after any prefix."""

    def has_hosted_tools(self, request: Request) -> bool:
        return False

    def is_self_managed(self, request: Request) -> bool:
        return False

    def explain(self, status: int, body: bytes) -> bytes:
        return body

    def is_error(self, body: Json) -> bool:
        return isinstance(body.get("error"), str)

    def error(self, problem: Problem) -> Json:
        return {"error": problem.message}


def _options(request: Request) -> Json:
    return request.value("options", dict[str, Any]) or {}


def _field(message: Json, name: str, kind: type[str] | type[list[Any]]) -> Any:
    """An empty value of this kind if the field is absent, as Ollama reads it."""
    value = message.get(name)
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise ValueError(f"its {name} must be {'a string' if kind is str else 'an array'}")
    return value


def _call_of(entry: Json) -> Call:
    function = as_object(entry.get("function"))
    return Call("", as_text(function.get("name")), as_text(function.get("arguments") or {}))
