"""Transom inside an OpenAI or Anthropic client: its upstream is the client's own HTTP client."""

import asyncio
import sys
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from datetime import timedelta
from functools import cache, partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar, cast

from starlette.types import Message, Send

from transom.asgi.piped import Piped, decode_headers
from transom.engine.caller import make_caller
from transom.engine.downstream import Downstream
from transom.engine.transom import Transom, engine_for
from transom.errors import HostError, Problem, host_errors
from transom.upstream.backend import Body, Headers, Target, is_event_stream, merged
from transom.wire.apis import api_at, is_model_call

T = TypeVar("T")

# The engine's own deadline cannot interrupt a sync client's thread.
_DISCOVERY_SECONDS = 5
_CLIENTS = {
    ("openai", "OpenAI"),
    ("openai", "AsyncOpenAI"),
    ("anthropic", "Anthropic"),
    ("anthropic", "AsyncAnthropic"),
}


def wrap(client: T, transom: Transom | None = None, **options: Any) -> T:
    """A copy of `client` whose conversations are endless. The two share their connections.

    It takes `store`, `config` and the `[budget]` keys, or a shared `transom`.
    """
    if _CLIENTS.isdisjoint(map(_origin, type(client).__mro__)):
        raise TypeError(
            f"wrap takes an OpenAI, AsyncOpenAI, Anthropic or AsyncAnthropic client, not {type(client).__name__}. "
            "For any other, run `transom serve` and point the client's base URL at it."
        )
    http = cast(Any, client)._client
    http = getattr(http, "unwrapped", http)
    # The SDKs run on httpx or on httpx2, and check which one a client is from.
    base = next(kind for kind in type(http).__mro__ if _origin(kind)[0] in ("httpx", "httpx2"))
    wrapper = _wrapper_class(base)(http, engine_for(transom, options))
    return cast(T, cast(Any, client).copy(http_client=wrapper))


def _origin(kind: type) -> tuple[str, str]:
    return kind.__module__.partition(".")[0], kind.__name__


@cache
def _wrapper_class(base: Any) -> Any:
    httpx: Any = sys.modules[_origin(base)[0]]
    call = _AsyncCall if issubclass(base, httpx.AsyncClient) else _SyncCall
    stream = type("Stream", (call, httpx.AsyncByteStream if call is _AsyncCall else httpx.SyncByteStream), {})

    class Wrapper(base):  # type: ignore[misc]
        """It has no connections of its own. It is a subclass only because the SDKs check for one."""

        def __init__(self, http: Any, transom: Transom) -> None:
            super().__init__(transport=httpx.BaseTransport(), timeout=http.timeout, trust_env=False)
            self.unwrapped, self._transom, self.build_request = http, transom, http.build_request
            self.__dict__.update({name: getattr(http, name) for name in ("close", "aclose") if hasattr(http, name)})

        @property
        def is_closed(self) -> bool:
            return bool(self.unwrapped.is_closed)

        def send(self, request: Any, **options: Any) -> Any:
            # These SDKs do not speak Ollama's API, so a path that ends like it is the server's own.
            if request.method != "POST" or not (place := api_at(request.url.path)) or place.api.at_root:
                return self.unwrapped.send(request, **options)
            return stream(httpx, self.unwrapped, self._transom, request, options).respond()

    return Wrapper


class _Call:
    """One request of the SDK. It is the engine's upstream, and the body of the response that the SDK gets.

    An SDK may iterate over that body again, to drain it, and must then get only the rest.
    """

    def __init__(self, httpx: Any, http: Any, transom: Transom, request: Any, options: dict[str, Any]) -> None:
        self._httpx, self._http, self._transom, self._request, self._options = httpx, http, transom, request, options
        self._began = time.perf_counter()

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
        return await self._upstream(partial(self._http.send, request, **self._options | {"stream": True}))

    async def _upstream(self, send: Callable[[], Any]) -> "_Answer":
        raise NotImplementedError

    def _detached(self) -> "_Call | None":
        return None

    async def _handler(self) -> Callable[[Send], Awaitable[object]] | None:
        """None if the request is not one that Transom can read."""
        transom, url, headers = self._transom, self._request.url, dict(self._request.headers)
        place = api_at(url.raw_path.partition(b"?")[0].decode())
        try:
            if not (place and is_model_call(request := await transom.read(place.api, self._request.content))):
                return None
        except (Problem, self._httpx.RequestNotRead):
            return None
        caller = make_caller(transom.tenant_of(headers), headers, url.query)
        self.base_url, self._headers = f"{url.scheme}://{url.netloc.decode()}{place.prefix}", caller.headers
        target = Target(transom.route(request.params.model), self, self, detached=self._detached())
        return lambda send: transom.handle(request, target, caller, Downstream(send), place.count_only)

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


class _AsyncCall(_Call):
    async def respond(self) -> Any:
        if not (handle := await self._handler()):
            return await self._http.send(self._request, **self._options)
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

    async def _upstream(self, send: Callable[[], Any]) -> _Answer:
        def close() -> None:
            if not response.is_closed:
                self._closing.append(asyncio.ensure_future(response.aclose()))

        response = await _hosted(send())
        return _Answer(response, partial(anext, response.aiter_bytes(), None), close)


class _SyncCall(_Call):
    """The exchange runs on the engine's own loop, and hands each blocking call to the thread that waits for it.

    So Ctrl-C, context variables and hooks behave as they do in a client that is not wrapped. The reply shares a queue
    with those calls, so that the caller has all output before it blocks on the next read.
    """

    def respond(self) -> Any:
        self._queue: SimpleQueue[Message | Callable[[], None] | None] = SimpleQueue()
        self._responses: list[Any] = []
        self._run_job: Callable[[Callable[[], None]], None] = self._queue.put
        self._closed = False
        self._exchange = self._transom.services.background.submit(self._run())
        self._exchange.add_done_callback(lambda _: self._queue.put(None))
        self._messages = self._receive()
        if not (start := next(self._messages, None)):
            return self._http.send(self._request, **self._options)
        response = self._response(start["status"], start["headers"], self.close)
        if not self._options.get("stream"):
            response.read()
        return response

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

    async def _run(self) -> None:
        async def deliver(message: Message) -> None:
            if message["type"] == "http.response.body" and not message["more_body"]:
                # An SDK returns at the last event, and `on_report` must have run by then.
                last.append(message)
            else:
                self._queue.put(message)

        last: list[Message] = []
        if handle := await self._handler():
            await handle(deliver)
        for message in last:
            self._queue.put(message)

    def _detached(self) -> "_SyncCall":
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

    async def _upstream(self, send: Callable[[], Any]) -> _Answer:
        def send_and_keep() -> Any:
            self._responses.append(opened := send())
            return opened

        response = await _hosted(self._in_callers_thread(send_and_keep))
        read = partial(self._in_callers_thread, partial(next, response.iter_bytes(), None))
        return _Answer(response, read, lambda: self._run_job(response.close))
