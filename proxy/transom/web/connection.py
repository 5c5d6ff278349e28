"""A client's connection."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

ON_DISCONNECT = "transom.on_disconnect"
"""Where a request may put a callback in its scope. That spares it a task that waits on `receive`."""


class _Gathering:
    """Sends all that a reply writes in one turn of the event loop, such as headers and body, in one system call."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop = transport, loop
        self._pending: list[bytes] = []
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if not self._pending:
            self._loop.call_soon(self.flush)
        self._pending.append(data)

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        if pending and not self._transport.is_closing():
            self._transport.writelines(pending)


def connection_class(timeout: float) -> type[asyncio.Protocol]:
    class Connection(HttpToolsProtocol):
        """Bounds the wait for a request's headers, and tells a request at once that its client has gone."""

        _headers_due: asyncio.TimerHandle | None = None
        _unanswered: tuple[Any, ...] = ()

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._gathering = _Gathering(transport, self.loop)
            self._await_headers()

        def data_received(self, data: bytes) -> None:
            idle = self.cycle is None or self.cycle.response_complete
            before = self.cycle
            super().data_received(data)
            if self.cycle is not before:
                self._stop_waiting()
            elif idle and self._headers_due is None:
                self._await_headers()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_waiting()
            super().connection_lost(exc)
            for scope in self._unanswered:
                if leave := scope.get(ON_DISCONNECT):
                    leave()

        def on_headers_complete(self) -> None:
            super().on_headers_complete()
            if self.cycle:
                self.cycle.transport = cast(asyncio.Transport, self._gathering)

        def on_response_complete(self) -> None:
            self._gathering.flush()
            super().on_response_complete()

        def on_message_complete(self) -> None:
            super().on_message_complete()
            self._unanswered = (*self._unanswered, self.scope) if self.pipeline else (self.scope,)
            # A paused socket would not show that it was closed.
            if not self.pipeline:
                self.flow.resume_reading()

        def _await_headers(self) -> None:
            self._headers_due = self.loop.call_later(timeout, self.transport.close)

        def _stop_waiting(self) -> None:
            if self._headers_due:
                self._headers_due.cancel()
                self._headers_due = None

    return Connection
