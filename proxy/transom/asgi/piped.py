"""An ASGI response, read as it is written."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Self

from starlette.types import Message, Send

from transom.errors import HostError, Problem
from transom.upstream.backend import Headers, is_event_stream

_READ_AHEAD = 8


def decode_headers(raw: Iterable[tuple[bytes, bytes]]) -> Headers:
    return [(name.decode("latin-1").lower(), value.decode("latin-1")) for name, value in raw]


class Piped:
    """Runs whatever writes the response in a task of its own.

    Closing cancels a writer that has not finished. But the engine closes a stream while it waits for a chunk only once
    the last event has come, and apps meter after that event. Such a writer runs on unread, for up to `linger` seconds.
    """

    def __init__(self, write: Callable[[Send], Awaitable[object]], linger: float = 0) -> None:
        self._linger = linger
        self._waiting = self._lingering = False
        self._messages: asyncio.Queue[Message | None] = asyncio.Queue()
        self.finished = asyncio.Event()
        self.task = asyncio.ensure_future(write(self._take))
        self.task.add_done_callback(lambda _: self._messages.put_nowait(None))

    async def opened(self) -> Self:
        try:
            start = await self._next()
        except asyncio.CancelledError:
            self.close()
            raise
        self.status: int = start["status"]
        self.headers = decode_headers(start.get("headers", ()))
        self.streamed = is_event_stream(self.headers)
        return self

    async def chunks(self) -> AsyncIterator[bytes]:
        while True:
            message = await self._next()
            yield bytes(message.get("body", b""))
            if not message.get("more_body"):
                return

    def close(self) -> None:
        if self._lingering:
            return
        if not (self._linger and self._waiting):
            self._cancel()
            return
        self._lingering = True
        self._messages.put_nowait({"type": "http.response.body"})
        timer = self.task.get_loop().call_later(self._linger, self._cancel)
        self.task.add_done_callback(lambda _: timer.cancel())

    def _cancel(self) -> None:
        if not self.finished.is_set():
            self.finished.set()
            self.task.cancel()

    async def _take(self, message: Message) -> None:
        if self._lingering:
            # A writer that never waits must not hold the loop.
            await asyncio.sleep(0)
        else:
            self._messages.put_nowait(message)
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self.finished.set()
        elif not self._lingering and self._messages.qsize() > _READ_AHEAD:
            await self._messages.join()

    async def _next(self) -> Message:
        self._waiting = True
        try:
            message = await self._messages.get()
        finally:
            self._waiting = False
        self._messages.task_done()
        if message is not None:
            return message
        if error := None if self.task.cancelled() else self.task.exception():
            raise HostError from (error.__cause__ if isinstance(error, HostError) else error)
        raise Problem(502, "upstream_unavailable", "The answer broke off.")
