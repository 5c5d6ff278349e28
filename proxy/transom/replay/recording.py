"""A saved conversation: a messages array, a request body or JSON Lines, in the form of any of the three APIs."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from transom.errors import Problem, SetupError
from transom.wire.api import Api
from transom.wire.apis import CHAT, MESSAGES, RESPONSES
from transom.wire.codec import Json, as_text, objects
from transom.wire.reader import Reader
from transom.wire.request import Request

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
_NOT_SPACE = re.compile(r"\S")
_FORMS = "Give a messages array, a request body, or JSON Lines with one message on each line."


@dataclass(frozen=True)
class Recording:
    api: Api
    fields: Json
    messages: list[Json]

    def body(self, stop: int) -> bytes:
        """The request that a client sends when its history ends before `stop`."""
        start = _encode({**self.fields, self.api.history_field: []}).removesuffix(b"]}")
        return b"%b%b]}" % (start, b",".join(self._encoded[:stop]))

    @cached_property
    def whole(self) -> Request:
        return Reader(0).read(self.api, self.body(len(self.messages)))

    @cached_property
    def replies(self) -> list[range]:
        """One for each turn. The last is empty if the recording ends with a request."""
        history, end = self.whole.history, len(self.messages)
        runs = [list(run) for is_reply, run in groupby(range(end), history.is_reply) if is_reply]
        if self.api is not RESPONSES:
            runs = [[index] for run in runs for index in run]
        replies = [range(run[0], run[-1] + 1) for run in runs if run[0] > history.head]
        return replies if history.is_reply(end - 1) or end == history.head else [*replies, range(end, end)]

    @cached_property
    def _encoded(self) -> list[bytes]:
        return [_encode(message) for message in self.messages]


def read_recording(file: Path, model: str | None = None) -> Recording:
    try:
        body = _as_body(_values(file.read_text(encoding="utf-8-sig")))
        recording = _recording({**body, "model": model} if model else body)
        # Reading the params checks the fields.
        if recording.api.params(recording.whole) and recording.replies:
            return recording
        raise ValueError(f"it has no user message. {_FORMS}")
    except OSError as error:
        fault = f"cannot read it: {error.strerror}."
    except UnicodeDecodeError:
        fault = "the file is not UTF-8. Save it as UTF-8."
    except json.JSONDecodeError as error:
        fault = f"line {error.lineno}, column {error.colno} is not valid JSON: {error.msg}. {_FORMS}"
    except RecursionError:
        fault = "it is nested too deeply."
    except (ValueError, Problem) as error:
        fault = str(error)
    raise SetupError(f"{file}: {fault}")


def _values(text: str) -> list[Any]:
    values, position, decoder = [], 0, json.JSONDecoder(parse_constant=_refuse)
    while start := _NOT_SPACE.search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        values.append(value)
    return values


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not valid JSON. Write null, or a number.")


def _as_body(values: list[Any]) -> Json:
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    if not values or not all(isinstance(value, dict) and _history(value) is not None for value in values):
        return {"messages": values}
    # In a log of requests, each repeats the one before.
    for number, (before, after) in enumerate(pairwise(map(_history, values)), 2):
        if after[: len(before)] != before:
            raise ValueError(f"request {number} does not continue the one before. Save one conversation to a file.")
    last: Json = values[-1]
    return last


def _history(body: Json) -> Any:
    return next((body[name] for name in ("messages", "input") if isinstance(body.get(name), list)), None)


def _recording(body: Json) -> Recording:
    messages = _history(body)
    parts = [part for message in objects(messages) for part in (message, *objects(message.get("content")))]
    kinds = {as_text(part.get("type")) for part in parts}
    api: Api = CHAT
    if messages is body.get("input") or not kinds.isdisjoint(_RESPONSES_KINDS):
        api = RESPONSES
    elif "system" in body or not kinds.isdisjoint(_MESSAGES_BLOCKS):
        api = MESSAGES
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or not ("role" in message or (api is RESPONSES and "type" in message)):
            raise ValueError(f"entry {index + 1} is not a message with a role. {_FORMS}")
        if message.get("role", "user") not in _ROLES:
            raise ValueError(
                f"message {index + 1} has the role {message['role']!r:.40}. Use one of: {', '.join(_ROLES)}."
            )
        if not {"content", "tool_calls", "function_call", "refusal", "type"} & message.keys():
            raise ValueError(f'message {index + 1} has no "content".')
    return Recording(api, {name: body[name] for name in _FIELDS if body.get(name)}, messages)


def _encode(value: Any) -> bytes:
    """Half of a surrogate pair becomes the escape that it was read from."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
