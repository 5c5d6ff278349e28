"""One request of a wrapped client."""

import asyncio
import re
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, NamedTuple, TypeVar

from starlette.types import Message, Send

from transom.asgi.piped import Piped, decode_headers
from transom.engine import causes
from transom.engine.caller import make_caller
from transom.engine.chains import deleted_response
from transom.engine.downstream import Downstream
from transom.engine.transom import Transom
from transom.engine.unmanaged import why_no_model_call
from transom.errors import HostError, Problem, host_errors
from transom.sdk.signing import signer_of, unsigned
from transom.upstream.backend import Body, Headers, Target, is_event_stream, merged
from transom.wire.apis import RESPONSES, Place, is_model_call

T = TypeVar("T")
_Handler = Callable[[Send], Awaitable[object]]

# The engine's own deadline cannot interrupt a sync client's thread.
_DISCOVERY_SECONDS = 5
# These are where Gemini, Vertex, Bedrock, Cohere and the older APIs of OpenAI and Ollama take a conversation.
_OTHER_APIS = re.compile(
    r"(?:generateContent|rawPredict|/converse|/converse-stream|/invoke|/invoke-with-response-stream"
    r"|/v[12]/chat|/completions|/api/generate)$",
    re.IGNORECASE,
)
_OTHER_API = "It uses an API that the library does not manage. Use `transom serve` with a litellm route."
_SIGNED = "It has a signature that Transom cannot renew. Wrap the SDK's client, not its HTTP client."
_STREAMED = "Its body was given as a stream."


class Link(NamedTuple):
    """What a wrapped client's calls go through."""

    httpx: Any
    """The module, which is httpx or httpx2."""
    http: Any
    """The program's own HTTP client."""
    transom: Transom
    prepare: Callable[[Any], Any] | None = None
    """The SDK's last step before it sends a request, in which it may sign it. None if no SDK's client was wrapped."""


class _Call:
    """It is the engine's upstream, and the body of the response that the client gets.

    An SDK may iterate over that body again, to drain it, and must then get only the rest.
    """

    def __init__(self, link: Link, request: Any, options: dict[str, Any]) -> None:
        self._httpx, self._http, self._transom, self._prepare = link
        self._request = request
        self._options = options
        self._began = time.perf_counter()
        self._signer = signer_of(request.headers)
        self._unmanaged = ""
        self._deleted = deleted_response(request.method, request.url.path)

    async def send(self, method: str, path: str, headers: Headers, body: Body) -> "_Answer":
        return await self._open(method, self.base_url + path, headers, body)

    async def call(self, method: str, url: str, headers: Headers, body: Body) -> "_Answer":
        return await self._open(method, url, merged(self._headers, headers), body)

    async def _open(self, method: str, url: str, headers: Headers, body: Body) -> "_Answer":
        headers = [*headers, ("accept-encoding", self._request.headers.get("accept-encoding", "identity"))]
        extensions = self._request.extensions
        if method == "GET":
            extensions = {**extensions, "timeout": self._httpx.Timeout(_DISCOVERY_SECONDS).as_dict()}
        request = self._httpx.Request(method, url, headers=headers, content=b"".join(body), extensions=extensions)
        return await self._upstream(request, self._options | {"stream": True})

    async def _upstream(self, request: Any, options: dict[str, Any]) -> "_Answer":
        raise NotImplementedError

    def _detached(self) -> "_Call | None":
        return None

    def _may_manage(self, place: Place | None) -> bool:
        """The checks that need no body."""
        if self._request.method != "POST":
            return False
        if place is None:
            self._unmanaged = _OTHER_API if _OTHER_APIS.search(self._request.url.path) else ""
            return False
        if self._signer and not self._prepare:
            self._unmanaged = _SIGNED
            return False
        return True

    async def _handler(self, place: Place) -> _Handler | None:
        """None if the request is not one that Transom can read."""
        transom, url, headers = self._transom, self._request.url, dict(self._request.headers)
        try:
            request = await transom.read(place.api, self._request.content)
        except Problem as problem:
            self._unmanaged = causes.of_problem(problem.status, problem.code)
            return None
        except self._httpx.RequestNotRead:
            self._unmanaged = _STREAMED
            return None
        if not is_model_call(request):
            self._unmanaged = why_no_model_call(request)
            return None
        caller = make_caller(self._tenant(), headers, url.query)
        if self._signer:
            caller.headers = unsigned(caller.headers)
        self.base_url, self._headers = f"{url.scheme}://{url.netloc.decode()}{place.prefix}", caller.headers
        target = Target(transom.route(request.params.model), self, self, detached=self._detached())
        return lambda send: transom.handle(request, target, caller, Downstream(send), place.count_only)

    def _tenant(self) -> str:
        return self._transom.tenant_of({"authorization": self._signer} if self._signer else dict(self._request.headers))

    async def _forget(self) -> Any:
        """Deletes the copy of a response. Returns the answer for the client if that fails, and otherwise None."""
        try:
            await self._transom.forget_response(self._tenant, self._deleted)
        except Problem as problem:
            refusal = self._httpx.Response(problem.status, json=RESPONSES.error(problem), request=self._request)
            refusal.elapsed = timedelta(seconds=time.perf_counter() - self._began)
            return refusal
        return None

    def _marked(self, response: Any) -> Any:
        """For a response that went past Transom. It says so if its request was one to a model."""
        if self._unmanaged:
            response.headers.update([self._transom.unmanaged.announce(self._unmanaged)])
        return response

    def _response(self, status: int, headers: object, on_drop: Callable[[], None]) -> Any:
        response = self._httpx.Response(status, headers=headers, stream=self, request=self._request)
        response.elapsed = timedelta(seconds=time.perf_counter() - self._began)
        weakref.finalize(response, on_drop).atexit = False
        return response


class _Answer:
    """An httpx response as the engine reads it."""

    def __init__(self, response: Any, read: Callable[[], Awaitable[bytes | None]], close: Callable[[], None]) -> None:
        self.status: int = response.status_code
        self.headers = decode_headers(response.headers.raw)
        self.streamed = is_event_stream(self.headers)
        self._read, self.close = read, close

    async def chunks(self) -> AsyncIterator[bytes]:
        while (chunk := await _hosted(self._read())) is not None:
            yield chunk


async def _hosted(work: Awaitable[T]) -> T:
    try:
        return await work
    except Exception as error:
        raise HostError from error


class AsyncCall(_Call):
    async def respond(self, place: Place | None) -> Any:
        if self._deleted and (refusal := await self._forget()):
            return refusal
        if not (self._may_manage(place) and place and (handle := await self._handler(place))):
            return self._marked(await self._http.send(self._request, **self._options))
        self._closing: list[asyncio.Future[object]] = []
        with host_errors():
            self._reply = reply = await Piped(handle).opened()
        self._chunks = reply.chunks()
        response = self._response(reply.status, reply.headers, self._close_from_any_thread)
        if not self._options.get("stream"):
            await response.aread()
        return response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            with host_errors():
                async for chunk in self._chunks:
                    yield chunk
        finally:
            self._reply.close()

    async def aclose(self) -> None:
        self._reply.close()
        await asyncio.wait([self._reply.task])
        await asyncio.gather(*self._closing, return_exceptions=True)

    def _close_from_any_thread(self) -> None:
        with suppress(RuntimeError):
            if not self._reply.finished.is_set():
                self._reply.task.get_loop().call_soon_threadsafe(self._reply.close)

    async def _upstream(self, request: Any, options: dict[str, Any]) -> _Answer:
        def close() -> None:
            if not response.is_closed:
                self._closing.append(asyncio.ensure_future(response.aclose()))

        if self._signer and self._prepare:
            await _hosted(self._prepare(request))
        response = await _hosted(self._http.send(request, **options))
        return _Answer(response, partial(anext, response.aiter_bytes(), None), close)


class SyncCall(_Call):
    """The exchange runs on the engine's own loop, and hands each blocking call to the thread that waits for it.

    So Ctrl-C, context variables and hooks behave as they do in a client that is not wrapped. The reply shares a queue
    with those calls, so that the caller has all output before it blocks on the next read.
    """

    def respond(self, place: Place | None) -> Any:
        if self._deleted and (refusal := self._transom.services.background.submit(self._forget()).result()):
            return refusal
        if not (self._may_manage(place) and place and (start := self._begin(place))):
            return self._marked(self._http.send(self._request, **self._options))
        response = self._response(start["status"], start["headers"], self.close)
        if not self._options.get("stream"):
            response.read()
        return response

    def _begin(self, place: Place) -> Message | None:
        """The reply's status and headers. None if the request is not one that Transom can read."""
        self._queue: SimpleQueue[Message | Callable[[], None] | None] = SimpleQueue()
        self._responses: list[Any] = []
        self._run_job: Callable[[Callable[[], None]], None] = self._queue.put
        self._closed = False
        self._exchange = self._transom.services.background.submit(self._run(place))
        self._exchange.add_done_callback(lambda _: self._queue.put(None))
        self._messages = self._receive()
        return next(self._messages, None)

    def __iter__(self) -> Iterator[bytes]:
        return (bytes(message["body"]) for message in self._messages)

    def close(self) -> None:
        self._closed = True
        self._exchange.cancel()
        for response in self._responses:
            response.close()

    def _receive(self) -> Iterator[Message]:
        try:
            for item in iter(self._queue.get, None):
                if callable(item):
                    item()
                else:
                    yield item
            if not self._exchange.cancelled():
                with host_errors():
                    self._exchange.result()
            elif not self._closed:
                raise self._httpx.ReadError("The Transom was closed during this request.", request=self._request)
        finally:
            self.close()

    async def _run(self, place: Place) -> None:
        async def deliver(message: Message) -> None:
            if message["type"] == "http.response.body" and not message["more_body"]:
                # An SDK returns at the last event, and `on_report` must have run by then.
                last.append(message)
            else:
                self._queue.put(message)

        last: list[Message] = []
        if handle := await self._handler(place):
            await handle(deliver)
        for message in last:
            self._queue.put(message)

    def _detached(self) -> "SyncCall":
        """A handoff may be asked for when no caller waits, so its blocking calls get threads of their own."""
        other = copy(self)
        other._responses, other._run_job = [], lambda job: Thread(target=job, daemon=True).start()
        return other

    def _in_callers_thread(self, work: Callable[[], T]) -> asyncio.Future[T]:
        def job() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(work())
                except Exception as error:  # noqa: BLE001  The engine raises it again.
                    outcome.set_exception(error)

        outcome = Future[T]()
        self._run_job(job)
        return asyncio.wrap_future(outcome)

    async def _upstream(self, request: Any, options: dict[str, Any]) -> _Answer:
        def send_and_keep() -> Any:
            if self._signer and self._prepare:
                self._prepare(request)
            self._responses.append(opened := self._http.send(request, **options))
            return opened

        response = await _hosted(self._in_callers_thread(send_and_keep))
        read = partial(self._in_callers_thread, partial(next, response.iter_bytes(), None))
        return _Answer(response, read, lambda: self._run_job(response.close))
