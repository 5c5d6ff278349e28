"""A model that says what its script says, counts tokens as Transom does, and has a prompt cache."""

import math
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from transom.history.steps import Usage
from transom.replay.clock import ReplayClock
from transom.upstream.backend import Body, Headers
from transom.window.counting import Meter
from transom.wire.api import Api
from transom.wire.codec import Json, encode, objects
from transom.wire.reader import Reader
from transom.wire.request import Request

Script = Callable[[Request], list[Json]]
"""Gives the messages of the reply to an upstream request."""

_READER_BYTES = 32 * 1024**2


class Counted(NamedTuple):
    """One upstream request, as the model counted it."""

    usage: Usage
    handoff: bool


@dataclass
class _Answer:
    body: bytes
    status: int = 200
    streamed: bool = False
    headers: Headers = field(default_factory=list)

    async def chunks(self) -> AsyncIterator[bytes]:
        yield self.body

    def close(self) -> None:
        pass


class ScriptedModel:
    """Its cache holds the last request, and serves the tools and whole messages with which the next one begins."""

    def __init__(self, api: Api, meter: Meter) -> None:
        self.last_body = b""
        """The newest request that was no ask for a handoff."""
        self.clock = ReplayClock()
        self.cache_seconds = math.inf
        self.last_call = 0.0
        self._api, self._meter = api, meter
        self._reader = Reader(_READER_BYTES)
        self._cache: list[tuple[int, int]] = []
        self._answers = 0
        self.cue(lambda _: [])

    def cue(self, script: Script, report: Usage | None = None) -> None:
        """Begins a turn. A `report` takes the place of the model's own counts in its answers."""
        self._script, self._report = script, report
        self.counted: list[Counted] = []

    async def send(self, method: str, path: str, headers: Headers, body: Body) -> _Answer:
        return _Answer(self.answer(b"".join(body)))

    def answer(self, body: bytes) -> bytes:
        request = self._reader.read(self._api, body)
        prompt, messages = self.pieces(request), self._script(request)
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(prompt, self._cache, strict=False))
        usage = Usage(
            prompt=sum(tokens for _, tokens in prompt),
            cached=sum(tokens for (_, tokens), _ in shared),
            completion=sum(self._meter.item(self._api.item(message)) for message in messages),
        )
        usage = self.billed(usage)
        self.last_call = self.clock.now()
        self.counted.append(Counted(usage, asks_for_handoff(request)))
        self._cache, self._answers = prompt, self._answers + 1
        self.last_body = self.last_body if self.counted[-1].handoff else body
        answer = _ENVELOPES[self._api.name](messages, self._report or usage)
        return encode({"id": f"scripted-{self._answers}", "model": request.params.model, **answer})

    def pieces(self, request: Request) -> list[tuple[int, int]]:
        return pieces_of(request, self._meter)

    def billed(self, usage: Usage) -> Usage:
        """`usage` is what a cache that never expires would give."""
        has_expired = self.clock.now() - self.last_call > self.cache_seconds
        return Usage(usage.prompt, 0, usage.completion) if has_expired else usage


def pieces_of(request: Request, meter: Meter) -> list[tuple[int, int]]:
    """A digest and the tokens of the tools, of the system field and of each message."""
    history, params = request.history, request.params
    fields = [(hash(text), meter.constant(text)) for text in (params.tools, params.system)]
    return fields + [(digest, meter.message(history, index)) for index, digest in enumerate(history.digests)]


def newest_text(request: Request) -> str:
    return request.history[len(request.history) - 1].transcript()


def asks_for_handoff(request: Request) -> bool:
    return newest_text(request).endswith("</handoff_request>")


def _chat(messages: list[Json], usage: Usage) -> Json:
    finish = "tool_calls" if messages[0].get("tool_calls") else "stop"
    return {
        "object": "chat.completion",
        "choices": [{"index": 0, "message": messages[0], "finish_reason": finish}],
        "usage": {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        },
    }


def _responses(messages: list[Json], usage: Usage) -> Json:
    return {
        "object": "response",
        "status": "completed",
        "output": [{"type": "message", **_in_parts(message, "output_text")} for message in messages],
        "usage": {
            "input_tokens": usage.prompt,
            "output_tokens": usage.completion,
            "input_tokens_details": {"cached_tokens": usage.cached},
        },
    }


def _messages(messages: list[Json], usage: Usage) -> Json:
    blocks = objects(_in_parts(messages[0], "text").get("content"))
    return {
        "type": "message",
        "role": "assistant",
        "content": blocks,
        "stop_reason": "tool_use" if any(block.get("type") == "tool_use" for block in blocks) else "end_turn",
        "usage": {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "output_tokens": usage.completion,
        },
    }


def _in_parts(message: Json, kind: str) -> Json:
    text = message.get("content")
    return {**message, "content": [{"type": kind, "text": text}]} if isinstance(text, str) else message


_ENVELOPES = {"chat": _chat, "responses": _responses, "messages": _messages}
