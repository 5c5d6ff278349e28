"""An ASGI response, read as it is written."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Self

from starlette.types import Message, Send

from transom.errors import HostError, Problem
from transom.upstream.backend import is_event_stream

_READ_AHEAD = 8


class Piped:
    """Runs whatever writes the response in a task of its own."""

    def __init__(self, write: Callable[[Send], Awaitable[object]]) -> None:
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
        self.headers = [
            (name.decode("latin-1").lower(), value.decode("latin-1")) for name, value in start.get("headers", ())
        ]
        self.streamed = is_event_stream(self.headers)
        return self

    async def chunks(self) -> AsyncIterator[bytes]:
        while True:
            message = await self._next()
            yield bytes(message.get("body", b""))
            if not message.get("more_body"):
                return

    def close(self) -> None:
        """A writer that has finished its response runs on: apps meter and log after it."""
        if not self.finished.is_set():
            self.finished.set()
            self.task.cancel()

    async def _take(self, message: Message) -> None:
        self._messages.put_nowait(message)
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self.finished.set()
        elif self._messages.qsize() > _READ_AHEAD:
            await self._messages.join()

    async def _next(self) -> Message:
        message = await self._messages.get()
        self._messages.task_done()
        if message is not None:
            return message
        if error := None if self.task.cancelled() else self.task.exception():
            raise HostError from (error.__cause__ if isinstance(error, HostError) else error)
        raise Problem(502, "upstream_unavailable", "The answer broke off.")
