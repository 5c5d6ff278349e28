"""A messages array or request bodies, in the form of any of the three APIs."""

from functools import partial
from typing import Any

from transom.replay.files.chat import TOOLS, Chat, Listed, Notes
from transom.replay.recording import Recording
from transom.wire.api import Api
from transom.wire.apis import CHAT, MESSAGES, RESPONSES
from transom.wire.codec import Json, as_object, as_text, objects
from transom.wire.content import parts_of

FORMS = (
    "Give a session of Claude Code, Codex or pi, an export of Open WebUI or ChatGPT, a messages array, a request body, "
    "or JSON Lines of messages or requests."
)

# The fields that bear on the budget. A saved file often has others, which were never part of a request.
_FIELDS = (
    "model",
    "system",
    "instructions",
    "tools",
    "functions",
    "tool_choice",
    "response_format",
    "thinking",
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
)
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_MESSAGES_BLOCKS = ("tool_use", "tool_result", "thinking", "image", "document")
_RESPONSES_KINDS = ("input_text", "output_text", "function_call", "custom_tool_call")
_CALLS = ("tool_use", "function_call", "custom_tool_call")


def chats(values: list[Any]) -> list[Listed]:
    if not values or not all(_history(as_object(value)) is not None for value in values):
        return [Listed(partial(_read, {"messages": values}))]
    # In a log of requests, each repeats the one before. One that does not begins another chat.
    bodies = values[:1]
    for body in values[1:]:
        if _history(body)[: len(_history(bodies[-1]))] == _history(bodies[-1]):
            bodies.pop()
        bodies.append(body)
    return [Listed(partial(_read, body), _first_words(body)) for body in bodies]


def _history(body: Json) -> Any:
    return next((body[name] for name in ("messages", "input") if isinstance(body.get(name), list)), None)


def _first_words(body: Json) -> str:
    first = next((message for message in objects(_history(body)) if message.get("role") == "user"), {})
    return "".join(as_text(part.get("text")) for part in parts_of(first.get("content"))[-1:])


def _read(body: Json) -> Chat:
    messages = _history(body)
    parts = [part for message in objects(messages) for part in (message, *objects(message.get("content")))]
    kinds = {as_text(part.get("type")) for part in parts}
    api: Api = CHAT
    if messages is body.get("input") or not kinds.isdisjoint(_RESPONSES_KINDS):
        api = RESPONSES
    elif "system" in body or not kinds.isdisjoint(_MESSAGES_BLOCKS):
        api = MESSAGES
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not ("role" in message or (api is RESPONSES and "type" in message)):
            keys = f": its keys are {', '.join(message):.120}" if as_object(message) else ""
            raise ValueError(f"entry {number} is not a message with a role{keys}. {FORMS}")
        if message.get("role", "user") not in _ROLES:
            raise ValueError(f"message {number} has the role {message['role']!r:.40}. Use one of: {', '.join(_ROLES)}.")
        if not {"content", "tool_calls", "function_call", "refusal", "type"} & message.keys():
            raise ValueError(f'message {number} has no "content".')
    fields = {name: body[name] for name in _FIELDS if body.get(name)}
    has_calls = not kinds.isdisjoint(_CALLS) or any(message.get("tool_calls") for message in messages)
    has_tools = "tools" in fields or "functions" in fields or "additional_tools" in kinds
    return Chat(Recording(api, fields, messages), Notes(lacks=[TOOLS] if has_calls and not has_tools else []))
