"""A client's connection."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


def connection_class(timeout: float) -> type[asyncio.Protocol]:
    class Connection(HttpToolsProtocol):
        """uvicorn alone would wait for ever for a request's headers."""

        _headers_due: asyncio.TimerHandle | None = None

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

        def _await_headers(self) -> None:
            self._headers_due = self.loop.call_later(timeout, self.transport.close)

        def _stop_waiting(self) -> None:
            if self._headers_due:
                self._headers_due.cancel()
                self._headers_due = None

    return Connection
