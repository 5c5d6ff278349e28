"""The seam between the exchange and whatever answers it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple, Protocol

from transom.config.routes import Route
from transom.config.schema import Config
from transom.errors import Problem
from transom.wire.codec import decode
from transom.wire.framing import Framing, framing_of

MAX_ANSWER_BYTES = 128 * 1024**2
JSON = ("content-type", "application/json")
KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
FRAMING = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "te", "trailer", "transfer-encoding"}
    | {"upgrade", "expect", "content-length", "content-encoding", "accept-encoding", "content-md5", "etag"}
)
"""Headers that describe one hop, or the bytes of one body, and so never pass through."""

Headers = list[tuple[str, str]]
"""Names are in lower case."""

Body = Sequence[bytes | memoryview]
"""In pieces, so that a long history is sent without being copied."""


class Response(Protocol):
    """An upstream's answer in the API's own wire format, from the moment its headers are known."""

    status: int
    headers: Headers
    streamed: bool
    """The body is a stream of events."""

    def chunks(self) -> AsyncIterator[bytes]:
        """The body as it arrives, split anywhere. Raises `transom.errors.Problem` if it breaks off."""

    def close(self) -> None:
        """Ends the call, finished or not, and with it any wait for a chunk."""


class Backend(Protocol):
    async def send(self, method: str, path: str, headers: Headers, body: Body) -> Response:
        """`path` follows the API's base URL, query included. Raises `transom.errors.Problem` if no answer comes."""


class ModelServer(Protocol):
    """A back end that can be asked about its models."""

    base_url: str

    async def call(self, method: str, url: str, headers: Headers, body: Body) -> Response: ...


class Target(NamedTuple):
    """Where a request for one model goes."""

    route: Route
    backend: Backend
    server: ModelServer | None = None
    resolve: "Callable[[str], Target] | None" = None
    """Finds another model's target. Without it, every model has this back end."""
    detached: Backend | None = None
    """Takes the calls that may outlive their request, if `backend` cannot."""
    key_header: str | None = None
    """The upstream's `api_key_header`, in which a client may send its own key."""
    replaces_key: bool = False
    """The upstream gets a key that Transom holds, and not the client's."""


def key_headers(config: Config) -> tuple[str, ...]:
    """The headers that may hold a client's key: the usual ones, and those that an upstream is set to need."""
    named = (upstream.api_key_header for upstream in (config.upstream, *config.upstreams.values()))
    return (*KEY_HEADERS, *filter(None, named))


def offered_keys(headers: Mapping[str, str], names: Sequence[str] = KEY_HEADERS) -> list[str]:
    keys = []
    for name in filter(headers.__contains__, names):
        value = headers[name].strip()
        keys.append(value.split(" ", 1)[-1].strip() if name == "authorization" else value)
    return keys


def merged(headers: Headers, overrides: Headers) -> Headers:
    """A client's headers for a call that it did not make, which must not use up its idempotency key."""
    return [header for header in (dict(headers) | dict(overrides)).items() if header[0] != "idempotency-key"]


def framing_in(headers: Headers) -> Framing | None:
    return framing_of(dict(headers).get("content-type", ""))


def is_event_stream(headers: Headers) -> bool:
    return framing_in(headers) is not None


async def read_body(response: Response) -> bytes:
    pieces, size = [], 0
    async for chunk in response.chunks():
        pieces.append(chunk)
        if (size := size + len(chunk)) > MAX_ANSWER_BYTES:
            raise too_large()
    return b"".join(pieces)


async def fetch_json(call: Awaitable[Response], seconds: float) -> tuple[int, Any]:
    """The status, and the body if it is JSON. Raises Problem or TimeoutError if no answer comes."""
    async with asyncio.timeout(seconds):
        with closing(await call) as response:
            body = await read_body(response)
    try:
        return response.status, decode(body)
    except (ValueError, RecursionError):
        return response.status, None


def too_large() -> Problem:
    return Problem(502, "bad_upstream_response", f"The upstream's answer is over {MAX_ANSWER_BYTES >> 20} MiB.")
