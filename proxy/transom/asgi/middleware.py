"""Transom as middleware: its upstream is the app inside it."""

import asyncio
from collections import deque
from typing import Any
from urllib.parse import quote, unquote

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from transom.asgi.admission import Admission, Allowance, Overloaded, TooSlow
from transom.asgi.incoming import has_left, read_body, read_headers
from transom.asgi.piped import Piped
from transom.asgi.streaming import Streaming
from transom.engine.caller import make_caller
from transom.engine.downstream import Downstream
from transom.engine.transom import Transom, engine_for
from transom.errors import Problem, SetupError, host_errors
from transom.upstream.backend import Body, Headers, Target, merged
from transom.wire.apis import Place, api_at, is_model_call

_ORIGIN = "asgi://app"


class TransomMiddleware:
    """Manages the app's model calls. It takes `store`, `config` and the `[budget]` keys, or a shared `transom`.

    Many apps have an `/api/chat` of their own, whose requests look like Ollama's. So Ollama's API is managed only at
    `ollama_path`, if that is given.
    """

    def __init__(
        self, app: ASGIApp, transom: Transom | None = None, *, ollama_path: str | None = None, **options: Any
    ) -> None:
        if ollama_path is not None and not ((place := api_at(ollama_path)) and place.api.at_root):
            raise SetupError("ollama_path: give the whole path at which the app serves Ollama's /api/chat.")
        self._ollama_path = ollama_path
        self.app = app
        self.transom = engine_for(transom, options)
        self._admission = Admission()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_once_written(message: Message) -> None:
            # A server that ends on a signal runs no exit handlers.
            if message["type"].startswith("lifespan.shutdown"):
                await self.transom.services.store.written()
            await send(message)

        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send_once_written)
        if scope["type"] != "http" or scope["method"] != "POST" or not (place := self._place_of(scope["path"])):
            return await self.app(scope, receive, send)
        allowance = Allowance(self._admission, self.transom.config.server)
        try:
            return await self._manage(scope, receive, send, place, allowance)
        finally:
            allowance.release()

    def _place_of(self, path: str) -> Place | None:
        place = api_at(path)
        return None if place and place.api.at_root and path != self._ollama_path else place

    async def _manage(self, scope: Scope, receive: Receive, send: Send, place: Place, allowance: Allowance) -> None:
        transom, headers, (api, prefix, count_only) = self.transom, read_headers(scope), place
        recorder, request = _Recorder(receive), None
        try:
            request = await transom.read(
                api, *await read_body(recorder.record, headers, transom.config.server, allowance)
            )
            request = request if is_model_call(request) else None
        except (Overloaded, TooSlow) as problem:
            # Unmanaged, a long history would reach the model whole.
            return await Downstream(send).refuse(problem, api)
        except (Problem, ClientDisconnect):
            request = None
        if request is None:
            allowance.release()
            # It may be a route of the app's own, and the app's authentication comes before any error.
            return await self.app(scope, recorder.replay, send)
        if allowance.has_waited and await has_left(receive):
            return None
        recorder.messages.clear()
        caller = make_caller(transom.tenant_of(headers), headers, scope["query_string"])
        inner = _Inner(self.app, scope, prefix, caller.headers, transom.config.server.client_timeout)
        target = Target(transom.route(request.params.model), inner, inner)
        try:
            with host_errors(), Streaming(receive, send, transom.config.server) as downstream:
                await transom.handle(request, target, caller, downstream, count_only)
        finally:
            await inner.wait()
        return None


class _Recorder:
    """Keeps what was read of a body, for the app to read again if the request is not a model call."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self.messages: deque[Message] = deque()

    async def record(self) -> Message:
        self.messages.append(message := await self._receive())
        return message

    async def replay(self) -> Message:
        return self.messages.popleft() if self.messages else await self._receive()


class _Inner:
    """The app as an upstream. Each call is a request of its own, with the client's connection and credentials."""

    def __init__(self, app: ASGIApp, scope: Scope, prefix: str, headers: Headers, linger: float) -> None:
        self.base_url = _ORIGIN + quote(prefix)
        self._app, self._scope, self._headers, self._linger = app, scope, headers, linger
        self._tasks: list[asyncio.Future[object]] = []

    async def send(self, method: str, path: str, headers: Headers, body: Body) -> Piped:
        response = self._open(method, self.base_url + path, headers, body)
        # A failure of recall by meaning is not the request's.
        if not path.partition("?")[0].endswith("/embeddings"):
            self._tasks.append(response.task)
        return await response.opened()

    async def call(self, method: str, url: str, headers: Headers, body: Body) -> Piped:
        return await self._open(method, url, merged(self._headers, headers), body).opened()

    async def wait(self) -> None:
        """As without Transom, the request lasts until the app's work for it has ended, and raises what that raised."""
        for outcome in reversed(await asyncio.gather(*self._tasks, return_exceptions=True)):
            if isinstance(outcome, Exception):
                raise outcome

    def _open(self, method: str, url: str, headers: Headers, body: Body) -> Piped:
        path, _, query = url.removeprefix(_ORIGIN).partition("?")
        data = b"".join(body)
        unread: list[Message] = [{"type": "http.request", "body": data, "more_body": False}]
        scope = {
            **self._scope,
            "method": method,
            "path": unquote(path),
            "raw_path": path.encode(),
            "query_string": query.encode("latin-1"),
            "headers": [
                (name.encode(), value.encode()) for name, value in (*headers, ("content-length", str(len(data))))
            ],
            "state": dict(self._scope.get("state", {})),
            "extensions": {name: value for name, value in self._scope.get("extensions", {}).items() if name == "tls"},
        }

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await response.finished.wait()
            return {"type": "http.disconnect"}

        response = Piped(lambda send: self._app(scope, receive, send), self._linger)
        return response
