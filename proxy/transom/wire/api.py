"""What an API must tell the shared code about its JSON. Messages here are decoded, and may be changed in place."""

import re
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

from transom.errors import Problem
from transom.history.items import Call, Item
from transom.window.inputs import Params
from transom.window.prompts import Schema
from transom.window.tools import Tool
from transom.window.view import View
from transom.wire import content
from transom.wire.codec import Json, encode, objects
from transom.wire.framing import SSE, Framing

if TYPE_CHECKING:
    from transom.wire.joiner import Joiner
    from transom.wire.request import Request

MOST_CLIENT_TOOLS = 128 - len(Tool)

_NO_ROUTE = re.compile(
    rb'^\s*$|<html|(?:^|")\s*(?:404:? )?(?:page |file )?not found\W*(?:$|")|/v1/|\b(?:route|endpoint|url)\b',
    re.IGNORECASE,
)

DROP: Any = object()
"""As the new value of a field, removes it."""


class Loading(NamedTuple):
    """How a request has the server load its model."""

    window: int | None
    fields: Json
    """A call that lacks these makes the server load the model again."""


class Api(ABC):
    name: str
    path: str
    at_root = False
    """Its path follows the server's root, and not `/v1`."""
    error_routes: re.Pattern[str] | None = None
    """It matches the paths on which errors have this API's shape, where that is not OpenAI's."""
    framing: Framing = SSE
    can_forbid_calls = True
    """A request can show the model tools that it may not call."""
    history_field = "messages"
    takes_plain_text = False
    """The history may be one string."""
    text_type = "text"
    reply_headers: tuple[tuple[str, str], ...] = ()
    client_tool_types = re.compile("function|custom")
    """It matches the types of the tools that the client runs. The provider runs any other."""
    hosting_fields: tuple[str, ...] = ()
    """The fields besides `tools` that give the model tools which the provider runs."""

    @property
    def route(self) -> str:
        """Its whole path on a server."""
        return self.path if self.at_root else f"/v1{self.path}"

    @abstractmethod
    def item(self, message: Json) -> Item:
        """Raises ValueError with what is wrong."""

    @abstractmethod
    def params(self, request: "Request") -> Params: ...

    @abstractmethod
    def joiner(self, request: "Request") -> "Joiner": ...

    @abstractmethod
    def tool(self, name: str, schema: Schema) -> Json: ...

    @abstractmethod
    def options(self, request: "Request", view: View) -> Json:
        """New values for fields other than the history and the tools."""

    @abstractmethod
    def results(self, calls: tuple[Call, ...], results: tuple[str | None, ...], theirs: list[Json]) -> list[Json]:
        """The messages that answer a round, Transom's results and the client's in call order."""

    @abstractmethod
    def rewrite(self, message: Json, old: Item, new: Item) -> None:
        """Puts in the texts of `new`, and drops the media if it has none."""

    @abstractmethod
    def append(self, message: Json, suffix: str) -> Json | None:
        """Returns a message to follow it, if it cannot hold text itself."""

    @abstractmethod
    def unsign(self, message: Json) -> None:
        """Drops its reasoning. A message that is nothing else is left empty."""

    def fill_reasoning(self, message: Json, signature: bool) -> None:  # noqa: B027
        """Gives an assistant message the reasoning text, or the signature, that some servers demand."""

    def plain(self, message: Json) -> Json:
        """A reply without the fields that only some servers write."""
        return message

    def loading(self, request: "Request") -> Loading | None:
        """None in an API whose requests have no say in that."""
        return None

    def is_hosted(self, tool: Json) -> bool:
        """Whether the provider runs this tool itself."""
        kind = content.kind_of(tool)
        return bool(kind) and tool.get("execution") != "client" and not self.client_tool_types.fullmatch(kind)

    def has_hosted_tools(self, request: "Request") -> bool:
        tools = objects(request.value("tools", Any))
        return any(map(self.is_hosted, tools)) or any(request.value(name, Any) for name in self.hosting_fields)

    def is_self_managed(self, request: "Request") -> bool:
        """Whether the provider has been asked to manage the history."""
        return bool(request.value("context_management", Any))

    def reaches_stored(self, request: "Request") -> bool:
        """Whether it leaves its history to the provider."""
        return False

    def preamble_field(self, request: "Request") -> str | None:
        """The field that inline guidance extends. None: the leading system message."""
        return None

    def say(self, role: str, text: str, media: list[Any] | None = None) -> Json:
        """`media` is what `media_in` gave for other messages."""
        return {"role": role, "content": [{"type": self.text_type, "text": text}, *media] if media else text}

    def media_in(self, message: Json) -> list[Any]:
        return content.media_parts(message.get("content"))

    def extended(self, prompt: Any, preamble: str) -> Any:
        """A system message's content with Transom's text after it."""
        return content.extended_prompt(prompt, preamble, self.text_type)

    def prepended(self, body: Any, text: str) -> Any:
        """A user message's content with a block in front of its text, and so after any tool results."""
        parts = content.parts_of(body, self.text_type)
        results = sum(content.kind_of(part) == "tool_result" for part in parts)
        return [*parts[:results], {"type": self.text_type, "text": text}, *parts[results:]]

    def marker(self, message: Json) -> Any:
        return message.get("cache_control") or content.marker_in(message.get("content"))

    def mark(self, message: Json, marker: Any) -> None:
        if message.get("content"):
            message["content"] = content.marked(message["content"], marker)

    def unmark(self, message: Json) -> None:
        content.unmark(message)

    def make_markable(self, message: Json) -> None:
        """Gives a message the form that it would have with a cache marker."""
        message["content"] = content.parts_of(message["content"], self.text_type)

    def explain(self, status: int, body: bytes) -> bytes:
        """The upstream's error as it was, unless it only says that the upstream has no such route."""
        missing = status in (405, 501) or (status == 404 and _NO_ROUTE.search(body[:2000]))
        if not missing or self.path == "/chat/completions":
            return body
        message = (
            f"The upstream does not serve {self.route}. If it speaks only chat completions, set litellm = true "
            "in this model's [models] table, and Transom will translate."
        )
        return encode(self.error(Problem(status, "api_not_supported", message)))

    def is_error(self, body: Json) -> bool:
        """Whether it is an error in this API's shape."""
        return isinstance(body.get("error"), dict)

    def error(self, problem: Problem) -> Json:
        kind = _OPENAI_TYPES.get(problem.status, "invalid_request_error" if problem.status < 500 else "server_error")
        return {"error": {"message": problem.message, "type": kind, "param": problem.param, "code": problem.code}}


_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "insufficient_quota"}


def function_tool(name: str, schema: Schema) -> Json:
    function = {"name": name, "description": schema.description, "parameters": schema.parameters}
    return {"type": "function", "function": function}


def also_allowing(allowed: Json, own: list[Json], view: View) -> Json:
    """An `allowed_tools` choice with Transom's tools in it. An ask for a handoff must leave the model free to write."""
    return {**allowed, "tools": [*objects(allowed.get("tools")), *own], **({"mode": "auto"} if view.handoff else {})}


def in_call_order(calls: tuple[Call, ...], own: list[Json | None], theirs: list[Json], id_field: str) -> list[Json]:
    """Ids may be empty or repeated, so each of the client's results is used once."""
    waiting, ordered = list(theirs), []
    for call, result in zip(calls, own, strict=True):
        if result is None:
            position = next((n for n, entry in enumerate(waiting) if entry.get(id_field) == call.id), None)
            result = None if position is None else waiting.pop(position)
        if result is not None:
            ordered.append(result)
    return ordered + waiting
