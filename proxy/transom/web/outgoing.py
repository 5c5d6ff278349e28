"""The client's side of a request: the held-back 200, heartbeats, and noticing that the client has gone."""

import asyncio
from collections.abc import Callable

from starlette.types import Scope, Send

from transom.config.schema import Server
from transom.upstream.backend import Headers
from transom.web.connection import ON_DISCONNECT
from transom.web.incoming import HOP_BY_HOP

# Clients would send cookies back, and an upstream's word on origins or protocols is not Transom's.
_NOT_RELAYED = HOP_BY_HOP | {"set-cookie", "date", "server", "alt-svc", "strict-transport-security", "etag"}
_NO_BODY = (204, 304)


def relayed(headers: Headers) -> Headers:
    return [
        header for header in headers if header[0] not in _NOT_RELAYED and not header[0].startswith("access-control-")
    ]


class Outgoing:
    """Used with `with`, it cancels the request's task when the client leaves or stops reading, and swallows that."""

    def __init__(self, scope: Scope, send: Send, settings: Server, fixed_headers: Headers) -> None:
        self.started = False
        self.status = 499
        self.headers: Callable[[], Headers] = list
        """Asked at the moment when they are sent."""
        self.heartbeat: Callable[[], bytes] | None = None
        self._scope, self._send, self._settings, self._fixed = scope, send, settings, fixed_headers
        self._loop = asyncio.get_running_loop()
        self._last_sent = self._loop.time()
        self._sending = self._gone = False
        self._beat: asyncio.Task[None] | None = None

    def __enter__(self) -> None:
        self._task = asyncio.current_task()
        self._scope[ON_DISCONNECT] = self._leave
        self._timer = self._loop.call_later(self._settings.hold_seconds, self._tick)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        self._timer.cancel()
        del self._scope[ON_DISCONNECT]
        self.headers, self.heartbeat = list, None
        return kind is asyncio.CancelledError and self._gone and self._task is not None and not self._task.uncancel()

    async def send(self, data: bytes) -> None:
        if data:
            if not self.started:
                await self.start(200, streamed=True)
            self._sending, self._last_sent = True, self._loop.time()
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
            self._sending = False

    async def end(self, status: int, data: bytes, streamed: bool) -> None:
        self.heartbeat = None
        if not self.started:
            await self.start(status, streamed, None if streamed or status in _NO_BODY else len(data))
        self._sending, self._last_sent = True, self._loop.time()
        await self._send({"type": "http.response.body", "body": data})

    async def start(self, status: int, streamed: bool, length: int | None = None) -> None:
        self.started, self.status = True, status
        headers = self.headers() + self._fixed
        if streamed:
            headers = [header for header in headers if header[0] not in ("content-type", "cache-control")]
            headers += ("content-type", "text/event-stream; charset=utf-8"), ("cache-control", "no-cache")
            headers.append(("x-accel-buffering", "no"))
        elif length is not None:
            headers.append(("content-length", str(length)))
        raw = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})

    def _leave(self) -> None:
        if self._task and not self._gone:
            self._gone = True
            self._task.cancel()

    def _tick(self) -> None:
        hold, silent = self._settings.hold_seconds, self._loop.time() - self._last_sent
        if self._sending:
            if silent >= self._settings.client_timeout:
                self._leave()
        elif silent >= hold - 0.01 and self.heartbeat:
            self._beat = self._loop.create_task(self._send_heartbeat())
        wait = hold - silent if silent < hold - 0.01 else hold
        self._timer = self._loop.call_later(min(wait, self._settings.client_timeout), self._tick)

    async def _send_heartbeat(self) -> None:
        if self.heartbeat and not self._sending:
            await self.send(self.heartbeat())
