"""A back end for upstreams that do not speak the client's API. The litellm library translates each call."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from typing import Any

from transom.errors import Problem, invalid
from transom.threads import in_thread
from transom.upstream.backend import Body, Headers, Response
from transom.upstream.litellm import library
from transom.upstream.litellm.answers import Json, events, plain
from transom.upstream.litellm.apis import APIS, CHAT, MESSAGES, LitellmApi
from transom.upstream.litellm.failures import read_failure
from transom.upstream.litellm.providers import LitellmRoute

# litellm sends these before the provider has said anything, so an error that follows them can still have its status.
OPENING_EVENTS = ("message_start", "ping", "response.created", "response.in_progress")

READ_AHEAD = 64


class Translated:
    def __init__(
        self,
        model: str,
        api_base: str | None,
        api_key: str | None,
        options: Mapping[str, Any],
        timeout: float,
        chat_only: bool,
    ) -> None:
        self._route = LitellmRoute(model, api_base, api_key, options, timeout, chat_only)

    async def send(self, method: str, path: str, headers: Headers, body: Body) -> Response:
        path = path.partition("?")[0]
        if method != "POST" or path not in APIS:
            problem = Problem(404, "not_found", f"A translated route does not serve {method} /v1{path}.")
            return Whole(404, (MESSAGES if path.startswith("/messages") else CHAT).error(problem))
        api = APIS[path]
        litellm = await in_thread(library.load)
        arguments: Json = {}
        try:
            arguments = api.arguments(_parse(body)) | self._route.arguments(litellm, headers)
            answer = await getattr(litellm, api.function)(**arguments)
            if arguments.get("stream"):
                return await Stream(api, answer, arguments).opened()
            return Whole(200, api.whole(plain(answer)))
        except Exception as error:  # noqa: BLE001  litellm's errors have no common base
            problem = read_failure(error, arguments)
            return Whole(problem.status, api.error(problem))


def _parse(body: Body) -> Json:
    try:
        request = json.loads(b"".join(body))
    except ValueError:
        request = None
    if not isinstance(request, dict):
        raise invalid("The body must be a JSON object.")
    # litellm cannot send the half of a surrogate pair that JavaScript clients leave after slicing a string.
    return dict(json.loads(json.dumps(request, ensure_ascii=False).encode(errors="replace")))


class Whole:
    streamed = False

    def __init__(self, status: int, value: Json) -> None:
        self.status = status
        self.headers: Headers = [("content-type", "application/json")]
        self._body = json.dumps(value).encode()

    async def chunks(self) -> AsyncIterator[bytes]:
        yield self._body

    def close(self) -> None:
        pass


class Stream:
    """One task reads litellm's stream and closes it, so that `close` works whoever is waiting for a chunk."""

    streamed = True
    status = 200

    def __init__(self, api: LitellmApi, source: Any, arguments: Json) -> None:
        self.headers: Headers = [("content-type", "text/event-stream")]
        self._api = api
        self._opening: list[Json] = []
        self._queue: asyncio.Queue[Json | Problem | None] = asyncio.Queue(READ_AHEAD)
        self._reader = asyncio.create_task(self._read(source, arguments))

    async def opened(self) -> "Stream":
        """Waits for the first output, and raises an error that comes before it."""
        try:
            while isinstance(event := await self._queue.get(), dict):
                self._opening.append(event)
                if event.get("type") not in OPENING_EVENTS:
                    return self
        except asyncio.CancelledError:
            self.close()
            raise
        raise event or Problem(502, "upstream_error", "The upstream's stream ended before any output.")

    async def chunks(self) -> AsyncIterator[bytes]:
        yield b"".join(map(_frame, self._opening))
        while isinstance(event := await self._queue.get(), dict):
            yield _frame(event)
        yield _frame(self._api.error_event(event)) if event else self._api.end

    def close(self) -> None:
        if self._reader.cancel():
            # Cancelled once, litellm goes on reading Claude's Messages stream from Bedrock, to learn what it cost.
            self._reader.get_loop().call_later(0.2, self._reader.cancel)
            while self._queue.full():
                self._queue.get_nowait()
            self._queue.put_nowait(None)

    async def _read(self, source: Any, arguments: Json) -> None:
        failure = None
        try:
            async with aclosing(source):
                async for event in self._api.stream(events(source)):
                    await self._queue.put(event)
        except Exception as error:  # noqa: BLE001  litellm's errors have no common base
            failure = read_failure(error, arguments)
        await self._queue.put(failure)


def _frame(event: Json) -> bytes:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()
