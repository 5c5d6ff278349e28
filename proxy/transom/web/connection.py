"""A client's connection."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

ON_DISCONNECT = "transom.on_disconnect"
"""Where a request may put a callback in its scope. That spares it a task that waits on `receive`."""


def connection_class(timeout: float) -> type[asyncio.Protocol]:
    class Connection(HttpToolsProtocol):
        """Bounds the wait for a request's headers, and tells a request at once that its client has gone."""

        _headers_due: asyncio.TimerHandle | None = None
        _unanswered: tuple[Any, ...] = ()

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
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
