"""The client's side of a request. Every door takes the reply as ASGI's two response messages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from starlette.types import Send

from transom.errors import Problem
from transom.upstream.backend import FRAMING, JSON, Headers, Response, framing_in
from transom.wire.api import Api
from transom.wire.codec import encode
from transom.wire.framing import SSE, Framing
from transom.wire.joiner import Joiner

_NO_BODY = (204, 304)
_MOST_ERROR_BYTES = 100_000
_STREAM_HEADERS = (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")
_REPLACED_IN_A_STREAM = FRAMING | {"content-type", "cache-control", "x-accel-buffering"}
_PROBLEM_HEADERS = {
    401: [("www-authenticate", "Bearer")],
    429: [("x-should-retry", "false")],
    503: [("retry-after", "5")],
}


class Downstream:
    """The status and the headers are held back until there are bytes to send."""

    def __init__(self, send: Send, fixed_headers: Headers | None = None) -> None:
        self.started = False
        self.status = 499
        self.error = b""
        """The start of the body, if the status is that of an error."""
        self.headers: Callable[[], Headers] = list
        """Called at the moment when the headers are sent."""
        self.joiner: Joiner | None = None
        """While a managed reply is open, it writes the heartbeats and the event that ends a broken stream."""
        self._send, self._fixed = send, fixed_headers or []

    @contextmanager
    def patient(self) -> Iterator[None]:
        """Holds the status back for longer, so that an error after a slow handoff still has its own."""
        yield

    def add_header(self, header: tuple[str, str]) -> None:
        """The reply has it, whatever else becomes of the request."""
        self._fixed = [*self._fixed, header]

    async def start(self, status: int, framing: Framing | None, length: int | None = None) -> None:
        """`framing` is None for a body that is not a stream."""
        self.started, self.status = True, status
        replaced = _REPLACED_IN_A_STREAM if framing else FRAMING
        raw = [
            (name.encode("latin-1"), value.encode("latin-1"))
            for name, value in (*self.headers(), *self._fixed)
            if name not in replaced
        ]
        if framing:
            raw += (b"content-type", framing.content_type.encode()), *_STREAM_HEADERS
        elif length is not None:
            raw.append((b"content-length", b"%d" % length))
        await self._send({"type": "http.response.start", "status": status, "headers": raw})

    async def send(self, data: bytes) -> None:
        if data:
            if not self.started:
                await self.start(200, self._framing)
            self._keep_error(data)
            await self._write(data, more=True)

    async def end(self, status: int, data: bytes, streamed: bool) -> None:
        framing = self._framing if streamed else None
        self.joiner = None
        if not self.started:
            await self.start(status, framing, None if status in _NO_BODY else len(data))
        self._keep_error(data)
        await self._write(data, more=False)

    async def answer(self, status: int, value: object) -> None:
        self.headers = lambda: [JSON, *_PROBLEM_HEADERS.get(status, ())]
        await self.end(status, encode(value), streamed=False)

    async def refuse(self, problem: Problem, api: Api) -> None:
        """A passed-through answer that has begun is left unfinished, which breaks it off as the upstream did."""
        if not self.started:
            await self.answer(problem.status, api.error(problem))
        elif self.joiner:
            await self.end(problem.status, self.joiner.failure(encode(api.error(problem))), streamed=True)

    async def pass_on(self, response: Response) -> None:
        await self.pass_body(response, None)
        await self.end(response.status, b"", response.streamed)

    async def pass_body(self, response: Response, tape: list[bytes] | None) -> None:
        try:
            self.headers = lambda: response.headers
            await self.start(response.status, framing_in(response.headers))
            async for chunk in response.chunks():
                if tape is not None:
                    tape.append(chunk)
                await self.send(chunk)
        finally:
            response.close()

    def _keep_error(self, data: bytes) -> None:
        if self.status >= 400 and len(self.error) < _MOST_ERROR_BYTES:
            self.error += data[:_MOST_ERROR_BYTES]

    @property
    def _framing(self) -> Framing:
        return self.joiner.api.framing if self.joiner else SSE

    async def _write(self, data: bytes, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})
