"""The wait for a request's headers, which uvicorn does not bound."""

import asyncio
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol


class _Timed(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """uvicorn's protocol, extended only through the methods of `asyncio.Protocol`."""

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self.header_clock = HeaderClock(transport, self.header_timeout)

    def data_received(self, data: bytes) -> None:
        self.header_clock.start()
        super().data_received(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.header_clock.end()
        super().connection_lost(error)


def timed_protocol(timeout: float, **options: Any) -> asyncio.Protocol:
    protocol = _Timed(**options)
    protocol.header_timeout = timeout
    return protocol


class HeaderClock:
    """Closes a connection that has no request open, once the headers of its next one are overdue."""

    by_client: dict[Any, "HeaderClock"] = {}

    def __init__(self, transport: asyncio.Transport, timeout: float) -> None:
        self._transport, self._timeout, self.requests = transport, timeout, 0
        self._timer: asyncio.TimerHandle | None = None
        self._address = _address(transport.get_extra_info("peername"), transport.get_extra_info("sockname"))
        self.by_client[self._address] = self
        if sys.platform == "linux":
            # Closing a connection waits for what is unsent, so only the kernel can end one that is never read.
            milliseconds = min(int(timeout * 1000), 2**31 - 1)
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        self.start()

    def start(self) -> None:
        if not (self._timer or self.requests):
            self._timer = asyncio.get_running_loop().call_later(self._timeout, self._transport.close)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def end(self) -> None:
        self.stop()
        if self.by_client.get(self._address) is self:
            del self.by_client[self._address]


@contextmanager
def request_open(client: Any, server: Any) -> Iterator[None]:
    if (clock := HeaderClock.by_client.get(_address(client, server))) is None:
        yield
        return
    clock.stop()
    clock.requests += 1
    try:
        yield
    finally:
        clock.requests -= 1


def _address(client: Any, server: Any) -> tuple[Any, ...]:
    return (*(client or ())[:2], *(server or ())[:2])
