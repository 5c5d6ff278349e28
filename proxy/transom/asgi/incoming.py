"""A request's headers and body."""

import asyncio
import sys
import zlib
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from transom.asgi.admission import LARGE_BYTES, Allowance
from transom.config.schema import Server
from transom.errors import Problem, invalid
from transom.threads import in_thread

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_UNPACKERS: dict[str, Callable[[], Any]] = {
    "gzip": partial(zlib.decompressobj, zlib.MAX_WBITS | 32),
    "deflate": partial(zlib.decompressobj, zlib.MAX_WBITS | 32),
    "zstd": zstd.ZstdDecompressor,
}
# An unpacker copies all that follows its frame, so a body of many small frames is given to it in slices.
_SLICE_BYTES = 65536
_MOST_FRAMES = 10_000
# The end of a connection shows only after all that was sent on it has been read.
_LEAVING_SECONDS = 0.02


def read_headers(scope: Scope) -> dict[str, str]:
    headers: dict[str, str] = {}
    for raw_name, raw_value in scope["headers"]:
        name, value = raw_name.decode("latin-1"), raw_value.decode("utf-8", "replace")
        if name in headers:
            # HTTP/2 may send each cookie in a header of its own, and a comma would make them all one cookie.
            value = headers[name] + ("; " if name == "cookie" else ", ") + value
        headers[name] = value
    return headers


async def read_body(
    receive: Receive, headers: Mapping[str, str], settings: Server, allowance: Allowance
) -> list[bytes]:
    """The body in pieces. A large one takes its `allowance` of the bound on open bodies, once it has shown its size."""
    limit, declared = settings.max_body_bytes, int(headers.get("content-length", 0))
    if declared > limit:
        raise _too_large(limit)
    encoding = headers.get("content-encoding", "identity").lower()
    body = await _received(receive, settings, allowance, declared, not declared or encoding != "identity")
    if encoding != "identity":
        body = [await _decoded(b"".join(body), encoding, limit, allowance)]
    if allowance.size:
        allowance.settle(sum(map(len, body)))
    return body


async def arriving(receive: Receive, settings: Server) -> AsyncIterator[bytes]:
    """The body piece by piece. None is kept, so its size has no limit."""
    while True:
        async with asyncio.timeout(settings.client_timeout):
            message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        yield message.get("body", b"")
        if not message.get("more_body"):
            return


async def has_left(receive: Receive) -> bool:
    """For after the body. A client that gave up while it waited must not cost a call of the model."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_LEAVING_SECONDS):
            return bool((await receive())["type"] == "http.disconnect")
    return False


async def _received(
    receive: Receive, settings: Server, allowance: Allowance, declared: int, may_grow: bool
) -> list[bytes]:
    chunks, size, loop = [], 0, asyncio.get_running_loop()
    try:
        async with asyncio.timeout(settings.client_timeout) as deadline:
            while True:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                chunks.append(message.get("body", b""))
                if (size := size + len(chunks[-1])) > settings.max_body_bytes:
                    raise _too_large(settings.max_body_bytes)
                if allowance.size:
                    allowance.fill(size)
                elif size > LARGE_BYTES:
                    deadline.reschedule(None)
                    await allowance.reserve(max(declared, size), size, may_grow)
                if not message.get("more_body"):
                    return chunks
                if allowance.size:
                    allowance.check_pace()
                if (deadline.when() or 0) - loop.time() < settings.client_timeout * 0.9:
                    deadline.reschedule(loop.time() + settings.client_timeout)
    except TimeoutError:
        raise Problem(408, "request_timeout", "The request's body stopped arriving.") from None


async def _decoded(body: bytes, encoding: str, limit: int, allowance: Allowance) -> bytes:
    """It is unpacked no further than it has space, and from the start again once it has more."""
    if encoding not in _UNPACKERS:
        raise Problem(415, "unsupported_encoding", "Send the body with gzip, deflate, zstd or no Content-Encoding.")
    space = min(max(allowance.size, LARGE_BYTES), limit)
    while True:
        if allowance.size:
            allowance.fill(space)
        try:
            if (unpacked := await in_thread(_unpacked, body, encoding, space)) is not None:
                return unpacked
        except (zlib.error, zstd.ZstdError):
            raise invalid(f"The request body is not valid {encoding}.") from None
        if space == limit:
            raise _too_large(limit)
        if not allowance.size:
            await allowance.reserve(space, 0, may_grow=True)
        space = min(allowance.size if allowance.size > space else 2 * space, limit)


def _unpacked(body: bytes, encoding: str, space: int) -> bytes | None:
    pieces, at = list[bytes](), 0
    for _ in range(_MOST_FRAMES):
        unpacker = _UNPACKERS[encoding]()
        while not unpacker.eof:
            if not (packed := body[at : at + _SLICE_BYTES]):
                raise invalid(f"The request body's {encoding} is cut off.")
            pieces.append(unpacker.decompress(packed, space + 1))
            if (space := space - len(pieces[-1])) < 0:
                return None
            at += len(packed) - len(unpacker.unused_data)
        if at == len(body):
            return b"".join(pieces)
    raise invalid(f"The request body's {encoding} has over {_MOST_FRAMES:,} frames.")


def _too_large(limit: int) -> Problem:
    return Problem(413, "request_too_large", f"The request body is over {limit:,} bytes ([server] max_body_bytes).")
