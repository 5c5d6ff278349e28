"""A request's headers and body."""

import asyncio
import zlib
from collections.abc import Mapping

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from transom.config.schema import Server
from transom.errors import Problem, invalid


def read_headers(scope: Scope) -> dict[str, str]:
    headers: dict[str, str] = {}
    for raw_name, raw_value in scope["headers"]:
        name, value = raw_name.decode("latin-1"), raw_value.decode(errors="replace")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


async def read_body(receive: Receive, headers: Mapping[str, str], settings: Server) -> bytes:
    limit = settings.max_body_bytes
    if int(headers.get("content-length", 0)) > limit:
        raise _too_large(limit)
    chunks, size, loop = [], 0, asyncio.get_running_loop()
    try:
        async with asyncio.timeout(settings.client_timeout) as deadline:
            while True:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                chunks.append(message.get("body", b""))
                if (size := size + len(message.get("body", b""))) > limit:
                    raise _too_large(limit)
                if not message.get("more_body"):
                    break
                if (deadline.when() or 0) - loop.time() < settings.client_timeout * 0.9:
                    deadline.reschedule(loop.time() + settings.client_timeout)
    except TimeoutError:
        raise Problem(408, "request_timeout", "The request's body stopped arriving.") from None
    body, encoding = b"".join(chunks), headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise Problem(415, "unsupported_encoding", "Send the body with gzip, deflate or no Content-Encoding.")
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        body = await asyncio.to_thread(unpacker.decompress, body, limit + 1)
    except zlib.error:
        raise invalid(f"The request body is not valid {encoding}.") from None
    if len(body) > limit:
        raise _too_large(limit)
    if not unpacker.eof:
        raise invalid(f"The request body's {encoding} is cut off.")
    return body


def _too_large(limit: int) -> Problem:
    return Problem(413, "request_too_large", f"The request body is over {limit:,} bytes ([server] max_body_bytes).")
