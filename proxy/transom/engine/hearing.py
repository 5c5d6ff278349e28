"""Reading one answer of the upstream into a joiner."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from transom.errors import Problem
from transom.upstream.backend import MAX_ANSWER_BYTES, Response, read_body, too_large
from transom.wire.joiner import Joiner

# After its last event a server ends the body, and only then can the connection be used again.
_GRACE_SECONDS = 0.25


class Failure(NamedTuple):
    """An error of the upstream's own. Its status is 200 if it came inside an answer."""

    status: int
    body: bytes


async def hear(
    response: Response, joiner: Joiner, forward: Callable[[bytes], Awaitable[None]] | None, tape: list[bytes] | None
) -> Failure | None:
    """What the joiner lets through goes to `forward`. What the upstream sent goes on the `tape`."""
    try:
        if not 200 <= response.status < 300:
            return Failure(response.status, await read_body(response))
        if response.streamed or (joiner.request.demand.stream and not _is_json(response)):
            await _hear_stream(response, joiner, forward, tape)
        else:
            joiner.take(await read_body(response))
    finally:
        response.close()
    if joiner.error:
        return Failure(200, joiner.error)
    if not joiner.complete:
        raise Problem(502, "upstream_unavailable", "The upstream's stream ended before its reply was finished.")
    return None


def _is_json(response: Response) -> bool:
    return any(name == "content-type" and "json" in value for name, value in response.headers)


async def _hear_stream(
    response: Response, joiner: Joiner, forward: Callable[[bytes], Awaitable[None]] | None, tape: list[bytes] | None
) -> None:
    size, grace = 0, None
    try:
        async for chunk in response.chunks():
            if (size := size + len(chunk)) > MAX_ANSWER_BYTES:
                raise too_large()
            if tape is not None:
                tape.append(chunk)
            if (output := joiner.feed(chunk)) and forward:
                await forward(output)
            if joiner.done and grace is None:
                grace = asyncio.get_running_loop().call_later(_GRACE_SECONDS, response.close)
    except Problem:
        if not (joiner.done or joiner.error):
            raise
    finally:
        if grace:
            grace.cancel()
