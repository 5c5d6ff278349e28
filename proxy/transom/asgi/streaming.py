"""A client on an ASGI connection: heartbeats, and noticing that it has left or stopped reading."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from starlette.types import Receive, Send

from transom.config.schema import Server
from transom.engine.downstream import Downstream
from transom.upstream.backend import Headers

# Watching for a disconnect takes a task, which a request that ends sooner than this is spared.
_UNWATCHED_SECONDS = 0.05
# With the default hold, this stays under the 60 seconds for which many fronts wait for headers.
_HANDOFF_SECONDS = 40


class Streaming(Downstream):
    """Used with `with`, it cancels the request's task when the client leaves or stops reading, and swallows that."""

    def __init__(self, receive: Receive, send: Send, settings: Server, fixed_headers: Headers | None = None) -> None:
        super().__init__(send, fixed_headers)
        self._receive, self._settings = receive, settings
        self._loop = asyncio.get_running_loop()
        self._last_sent = self._loop.time()
        self._sending = self._gone = self._ending = False
        self._watcher: asyncio.Task[None] | None = None
        self._beat: asyncio.Task[None] | None = None

    def __enter__(self) -> Self:
        self._task = asyncio.current_task()
        self._timer = self._loop.call_later(min(_UNWATCHED_SECONDS, self._settings.hold_seconds), self._tick)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        self._timer.cancel()
        for pending in filter(None, (self._watcher, self._beat)):
            pending.cancel()
        return kind is asyncio.CancelledError and self._gone and self._task is not None and not self._task.uncancel()

    @contextmanager
    def patient(self) -> Iterator[None]:
        if not self.started:
            self._last_sent = self._loop.time() + _HANDOFF_SECONDS
        try:
            yield
        finally:
            self._last_sent = self._last_sent if self.started else self._loop.time()

    async def _write(self, data: bytes, more: bool) -> None:
        self._sending, self._ending, self._last_sent = True, not more, self._loop.time()
        await self._send({"type": "http.response.body", "body": data, "more_body": more})
        self._sending = False

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        # A server also reports a disconnect once the response is complete.
        if not self._ending:
            self._leave()

    def _leave(self) -> None:
        if self._task and not self._gone:
            self._gone = True
            self._task.cancel()

    def _tick(self) -> None:
        self._watcher = self._watcher or self._loop.create_task(self._watch())
        hold, silent = self._settings.hold_seconds, self._loop.time() - self._last_sent
        if self._sending:
            if silent >= self._settings.client_timeout:
                self._leave()
        elif silent >= hold - 0.01:
            self._beat = self._loop.create_task(self._send_heartbeat())
        wait = hold - silent if silent < hold - 0.01 else hold
        self._timer = self._loop.call_later(min(wait, hold, self._settings.client_timeout), self._tick)

    async def _send_heartbeat(self) -> None:
        if self.joiner and self.joiner.request.params.stream and not self._sending:
            await self.send(self.joiner.heartbeat())
