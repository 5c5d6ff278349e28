"""What uvicorn leaves undone: it does not bound the wait for headers, and it drops the body of an upgrade."""

import asyncio
import re
import socket
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import httptools
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from transom.server.packets import JoiningTransport

DECLINED_UPGRADE = "x-transom-declined-upgrade"
"""The name under which the app finds an `Upgrade` header."""
_UPGRADE = re.compile(rb"(?<=\r\n)upgrade(?=:)", re.IGNORECASE)
_LONGEST_HEAD = 65536


class _Timed(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """uvicorn's protocol, extended only through the methods of `asyncio.Protocol`."""

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(JoiningTransport(transport))
        self.header_clock = HeaderClock(transport, self.header_timeout)
        self.upgrades = Upgrades()

    def data_received(self, data: bytes) -> None:
        self.header_clock.start()
        if data := self.upgrades.declined(data):
            super().data_received(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.header_clock.end()
        self.upgrades.close()
        super().connection_lost(error)


def timed_protocol(timeout: float, **options: Any) -> asyncio.Protocol:
    protocol = _Timed(**options)
    protocol.header_timeout = timeout
    return protocol


class Upgrades:
    """Renames the `Upgrade` header, as the parser would take all that follows such a request for another protocol.

    A parser of its own tells a head from a body, which must stay as it is. The `on_` methods are its callbacks.
    """

    def __init__(self) -> None:
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._head = b""
        """A head that is held back until it is whole."""
        self._is_idle, self._is_in_head, self._begun = True, False, 0

    def declined(self, data: bytes) -> bytes:
        """The bytes that can be passed on now."""
        if self._parser is None:
            return data
        if self._is_idle:
            self._begun = 0
        starts_a_request, pending, self._head = self._is_idle or bool(self._head), self._head + data, b""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            end = len(pending) - len(data) + upgrade.args[0]
            head, found = _UPGRADE.subn(DECLINED_UPGRADE.encode(), pending[:end])
            if found and starts_a_request and self._begun == 1:
                self._parser, self._is_idle = httptools.HttpRequestParser(self), True
                return self.declined(head + pending[end:])
            self._parser = None
        except httptools.HttpParserError:
            self._parser = None
        if self._parser and self._is_in_head and starts_a_request and self._begun == 1 and len(pending) < _LONGEST_HEAD:
            self._head, pending = pending, b""
        return pending

    def close(self) -> None:
        """The parser refers back to this object, which would otherwise wait for the garbage collector."""
        self._parser = None

    def on_message_begin(self) -> None:
        self._is_idle, self._is_in_head, self._begun = False, True, self._begun + 1

    def on_headers_complete(self) -> None:
        self._is_in_head = False

    def on_message_complete(self) -> None:
        self._is_idle = True


class HeaderClock:
    """Closes a connection that has no request open, once the headers of its next one are overdue.

    It stands still inside `with`. Its timer is left to run out, since setting one for each request costs more.
    """

    by_client: dict[Any, "HeaderClock"] = {}

    def __init__(self, transport: asyncio.Transport, timeout: float) -> None:
        self._transport, self._timeout, self._requests = transport, timeout, 0
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._due: float | None = None
        self._address = _address(transport.get_extra_info("peername"), transport.get_extra_info("sockname"))
        self.by_client[self._address] = self
        if sys.platform == "linux":
            # Closing a connection waits for what is unsent, so only the kernel can end one that is never read.
            milliseconds = min(int(timeout * 1000), 2**31 - 1)
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        self.start()

    def start(self) -> None:
        if self._due is None and not self._requests:
            self._due = self._loop.time() + self._timeout
            self._timer = self._timer or self._loop.call_at(self._due, self._ring, self._due)

    def __enter__(self) -> None:
        self._due = None
        self._requests += 1

    def __exit__(self, *_: object) -> None:
        self._requests -= 1

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self.by_client.get(self._address) is self:
            del self.by_client[self._address]

    def _ring(self, due: float) -> None:
        self._timer = None
        if self._due == due:
            self._transport.close()
        elif self._due is not None:
            self._timer = self._loop.call_at(self._due, self._ring, self._due)


def clock_of(client: Any, server: Any) -> AbstractContextManager[None]:
    return HeaderClock.by_client.get(_address(client, server)) or nullcontext()


def _address(client: Any, server: Any) -> tuple[Any, ...]:
    return (*(client or ())[:2], *(server or ())[:2])
