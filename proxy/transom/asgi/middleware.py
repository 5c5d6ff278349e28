"""Transom as middleware: its upstream is the app inside it."""

import asyncio
import inspect
import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Unpack

from starlette.requests import ClientDisconnect, HTTPConnection, cookie_parser
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from transom.asgi.admission import Admission, Allowance, Overloaded, TooSlow
from transom.asgi.incoming import has_left, read_body, read_headers
from transom.asgi.inner import Detached, Inner, Task
from transom.asgi.paths import USUAL_PATHS, Paths
from transom.asgi.streaming import Streaming
from transom.config.keywords import Options
from transom.engine import causes
from transom.engine.caller import Caller, KnownBy, make_caller
from transom.engine.chains import deleted_response
from transom.engine.downstream import Downstream
from transom.engine.transom import Transom, engine_for
from transom.engine.unmanaged import why_no_model_call
from transom.errors import Problem, host_errors
from transom.history.keys import is_random
from transom.upstream.backend import Target
from transom.wire.apis import RESPONSES, Place, api_at, is_model_call
from transom.wire.request import Request

_SDK_HEADERS = ("anthropic-version", "x-stainless-lang")
_UNLISTED = "Its path is not among the middleware's paths."
_MOST_COOKIES = 8
_ONLY_COOKIES = (
    "A user is known only by their cookies, so their conversations may lose their notes, handoffs and memory when a "
    "cookie changes. If people have a cookie in common, such as a load balancer's, a shared chat may give away its "
    "notes. Pass tenant= to TransomMiddleware, with a function that returns the user's id."
)


class TransomMiddleware:
    """Manages the app's model calls. It takes settings by name, or a shared `transom`.

    `paths` are those at which the app serves a model API, and `*` in one stands for any text. `tenant` says whose
    request this is, where its key or its cookies do not.
    """

    def __init__(
        self,
        app: ASGIApp,
        transom: Transom | None = None,
        *,
        paths: Sequence[str] = USUAL_PATHS,
        tenant: Callable[[HTTPConnection], str | None] | None = None,
        **options: Unpack[Options],
    ) -> None:
        if tenant is not None and (not callable(tenant) or inspect.iscoroutinefunction(tenant)):
            raise TypeError("tenant must be a plain function that takes the request and returns a name.")
        self.app = app
        self._paths = Paths(paths)
        self._tenant = tenant
        self._has_warned_of_cookies = False
        self.transom = engine_for(transom, dict(options))
        self._admission = Admission()
        self._detached = Detached()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_once_written(message: Message) -> None:
            # A server that ends on a signal runs no exit handlers.
            if message["type"].startswith("lifespan.shutdown"):
                await self.transom.services.store.written()
            await send(message)

        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send_once_written)
        if scope["type"] == "http" and (response := deleted_response(scope["method"], scope["path"])):
            return await self._delete(scope, receive, send, response)
        if scope["type"] != "http" or scope["method"] != "POST" or not (place := api_at(scope["path"])):
            return await self.app(scope, receive, send)
        headers = read_headers(scope)
        if scope not in self._paths:
            is_from_sdk = any(name in headers for name in _SDK_HEADERS)
            return await self._pass(scope, receive, send, _UNLISTED if is_from_sdk else "")
        allowance = Allowance(self._admission, self.transom.config.server)
        try:
            return await self._read(scope, receive, send, place, headers, allowance)
        finally:
            allowance.release()

    async def _delete(self, scope: Scope, receive: Receive, send: Send, response: str) -> None:
        """Transom's copy of a response goes first, and then the app gets the request."""
        if {**scope, "path": scope["path"].rstrip("/").rpartition("/")[0]} in self._paths:
            try:
                await self.transom.forget_response(lambda: self._caller(scope, read_headers(scope)).tenant, response)
            except Problem as problem:
                return await Downstream(send).refuse(problem, RESPONSES)
        return await self.app(scope, receive, send)

    async def _read(
        self, scope: Scope, receive: Receive, send: Send, place: Place, headers: Mapping[str, str], allowance: Allowance
    ) -> None:
        recorder = _Recorder(receive)
        settings = self.transom.config.server
        request = None
        try:
            request = await self.transom.read(
                place.api, *await read_body(recorder.record, headers, settings, allowance)
            )
            cause = why_no_model_call(request)
        except (Overloaded, TooSlow) as problem:
            # Unmanaged, a long history would reach the model whole.
            return await Downstream(send).refuse(problem, place.api)
        except Problem as problem:
            cause = causes.of_problem(problem.status, problem.code)
        except ClientDisconnect:
            cause = ""
        if request is None or not is_model_call(request):
            allowance.release()
            # It may be a route of the app's own, and the app's authentication comes before any error.
            return await self._pass(scope, recorder.replay, send, cause)
        if allowance.has_waited and await has_left(receive):
            return None
        recorder.messages.clear()
        allowance.holds(request)
        return await self._manage(scope, receive, send, place, request, self._caller(scope, headers))

    async def _pass(self, scope: Scope, receive: Receive, send: Send, cause: str) -> None:
        """Gives the request to the app as it came. `cause` is empty if it was not meant for a model."""
        if not cause:
            return await self.app(scope, receive, send)
        header = tuple(part.encode() for part in self.transom.unmanaged.announce(cause))

        async def send_marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), header]}
            await send(message)

        return await self.app(scope, receive, send_marked)

    def _caller(self, scope: Scope, headers: Mapping[str, str]) -> Caller:
        name = self._tenant(HTTPConnection(scope)) if self._tenant else None
        caller = make_caller(str(name) if name else self.transom.tenant_of(headers), headers, scope["query_string"])
        if name:
            caller.known_by = KnownBy.NAME
        elif self.transom.goes_by_cookies(headers):
            caller.cookies = self._random_cookies(headers["cookie"])
            if not self._has_warned_of_cookies:
                self._has_warned_of_cookies = True
                logging.getLogger("transom").warning(_ONLY_COOKIES)
        return caller

    def _random_cookies(self, header: str) -> tuple[str, ...]:
        """There are none with a memory, since notes may then hold more than the history shows."""
        if self.transom.config.store.remember != "off":
            return ()
        pairs = [f"{name}={value}" for name, value in sorted(cookie_parser(header).items()) if is_random(value)]
        return tuple(self.transom.tenant_of({"cookie": pair}) for pair in pairs[:_MOST_COOKIES])

    async def _manage(
        self, scope: Scope, receive: Receive, send: Send, place: Place, request: Request, caller: Caller
    ) -> None:
        settings = self.transom.config.server
        tasks: list[Task] = []
        inner = partial(Inner, self.app, scope, place.prefix, caller.headers, settings.client_timeout)
        own = inner(tasks.append)
        target = Target(self.transom.route(request.params.model), own, own, detached=inner(self._detached.keep))
        try:
            with host_errors(), Streaming(receive, send, settings) as downstream:
                await self.transom.handle(request, target, caller, downstream, place.count_only)
        finally:
            await _wait_for(tasks)


async def _wait_for(tasks: list[Task]) -> None:
    """As without Transom, the request lasts until the app's work for it has ended, and raises what that raised."""
    for outcome in reversed(await asyncio.gather(*tasks, return_exceptions=True)):
        if isinstance(outcome, Exception):
            raise outcome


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
