"""A request's headers and body."""

import asyncio
import zlib
from collections.abc import Mapping

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from transom.config.schema import Server
from transom.engine.caller import Caller
from transom.errors import Problem, invalid
from transom.upstream.http import KEY_HEADERS

HOP_BY_HOP = frozenset(
    {
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
    | {"content-length", "content-encoding"}
)
_NOT_FORWARDED = HOP_BY_HOP | {"host", "expect", "accept-encoding", "cookie", "origin", "http2-settings", "content-md5"}
_SESSION_HEADERS = (
    "x-transom-session",
    "x-session-id",
    "thread-id",
    "session_id",
    "session-id",
    "x-claude-code-session-id",
    "x-session-affinity",
)
_PARENT_HEADERS = ("x-transom-parent-session", "x-parent-session-id", "x-codex-parent-thread-id")


def read_headers(scope: Scope) -> dict[str, str]:
    headers: dict[str, str] = {}
    for raw_name, raw_value in scope["headers"]:
        name, value = raw_name.decode("latin-1"), raw_value.decode(errors="replace")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def make_caller(scope: Scope, headers: Mapping[str, str], tenant: str, own_keys: bool) -> Caller:
    """With `own_keys`, the client's key is Transom's, and no upstream may see it."""
    dropped = _NOT_FORWARDED.union(KEY_HEADERS) if own_keys else _NOT_FORWARDED
    query = scope["query_string"].decode("latin-1")
    return Caller(
        tenant,
        [header for header in headers.items() if header[0] not in dropped and not header[0].startswith("x-transom")],
        f"?{query}" if query else "",
        next(filter(None, map(headers.get, _SESSION_HEADERS)), ""),
        next(filter(None, map(headers.get, _PARENT_HEADERS)), ""),
        headers.get("x-transom-rollout", ""),
        headers.get("x-transom-agent", ""),
    )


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
                chunks.append(message["body"])
                if (size := size + len(message["body"])) > limit:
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
    try:
        body = await asyncio.to_thread(zlib.decompressobj(zlib.MAX_WBITS | 32).decompress, body, limit + 1)
    except zlib.error:
        raise invalid(f"The request body is not valid {encoding}.") from None
    if len(body) > limit:
        raise _too_large(limit)
    return body


def _too_large(limit: int) -> Problem:
    return Problem(413, "request_too_large", f"The request body is over {limit:,} bytes ([server] max_body_bytes).")
