"""The seam between the exchange and whatever answers it."""

from collections.abc import AsyncIterator, Sequence
from typing import Protocol

from transom.errors import Problem

MAX_ANSWER_BYTES = 128 * 1024**2

Headers = list[tuple[str, str]]
"""Names are in lower case."""

Body = Sequence[bytes | memoryview]
"""In pieces, so that a long history is sent without being copied."""


class Response(Protocol):
    """An upstream's answer in the API's own wire format, from the moment its headers are known."""

    status: int
    headers: Headers
    streamed: bool
    """The body is server-sent events."""

    def chunks(self) -> AsyncIterator[bytes]:
        """The body as it arrives, split anywhere. Raises `transom.errors.Problem` if it breaks off."""

    def close(self) -> None:
        """Ends the call, finished or not, and with it any wait for a chunk."""


class Backend(Protocol):
    async def send(self, method: str, path: str, headers: Headers, body: Body) -> Response:
        """`path` follows `/v1`, query included. Raises `transom.errors.Problem` if no answer comes."""


async def read_body(response: Response) -> bytes:
    pieces, size = [], 0
    async for chunk in response.chunks():
        pieces.append(chunk)
        if (size := size + len(chunk)) > MAX_ANSWER_BYTES:
            raise too_large()
    return b"".join(pieces)


def too_large() -> Problem:
    return Problem(502, "bad_upstream_response", f"The upstream's answer is over {MAX_ANSWER_BYTES >> 20} MiB.")
