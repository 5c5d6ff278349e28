"""The ASGI application."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from copy import copy

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from transom.asgi.incoming import read_headers
from transom.config.sources import Settings
from transom.engine.transom import Transom
from transom.errors import Problem
from transom.server.connection import request_open
from transom.server.dashboard import dashboard_routes
from transom.server.gateway import Gateway
from transom.server.guards import Guards
from transom.server.observer import Observer
from transom.upstream.pool import Pool
from transom.wire.apis import CHAT, MESSAGES

_OWN = frozenset({"healthz", "readyz", "metrics", "ui"})
_EXPOSED = "x-transom-conversation, x-transom-window, x-transom-tokens-left, x-transom-events"


class App:
    """Every request passes the browser guards here. Only Transom's own pages go through Starlette's router."""

    def __init__(self, settings: Settings, environment: Mapping[str, str]) -> None:
        self.guards, self._environment = Guards(settings.config, environment), environment
        self._pool, self._observer = Pool(settings, environment), Observer()
        self.transom = Transom(settings, on_report=self._observer.request)
        self.transom.on_store_failure = self._observer.store_failures.inc
        self._gateway = Gateway(self.transom, self.guards, self._pool, self._observer)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with self.transom.on_this_loop() as services:
            self._store = services.store
            self._pages = Starlette(
                routes=[
                    Route("/healthz", self._health),
                    Route("/readyz", self._ready),
                    Route("/metrics", self._metrics),
                    *dashboard_routes(self._store),
                ],
                exception_handlers={Problem: _problem_page, HTTPException: _problem_page},
            )
            try:
                yield
            finally:
                await self._pool.close()

    @asynccontextmanager
    async def before(self, settings: Settings) -> AsyncIterator["App"]:
        """The same engine and guards, before the upstreams of other settings."""
        other = copy(self)
        other._pool = Pool(settings, self._environment)
        other._gateway = Gateway(self.transom, self.guards, other._pool, self._observer)
        try:
            yield other
        finally:
            await other._pool.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await Starlette(lifespan=lambda _: self.opened())(scope, receive, send)
        with request_open(scope["client"], scope["server"]):
            return await self._route(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = read_headers(scope), scope["path"]
        try:
            origin = self.guards.check_browser(headers)
        except Problem as problem:
            return await _problem_page(Request(scope), problem)(scope, receive, send)
        cors = []
        if origin:
            cors = [
                ("access-control-allow-origin", origin),
                ("access-control-expose-headers", _EXPOSED),
                ("vary", "origin"),
            ]
            if scope["method"] == "OPTIONS":
                asked = headers.get("access-control-request-headers", "")
                allowed = {"access-control-allow-headers": asked, "access-control-allow-methods": "GET, POST, DELETE"}
                return await Response(status_code=204, headers={**dict(cors), **allowed})(scope, receive, send)
        scope["state"] = {"headers": headers, "cors": cors, "guards": self.guards}
        # Anthropic's SDKs add their own `/v1` to a base URL that may have one.
        if path.startswith("/v1/v1/"):
            scope["path"] = path[3:]
        return await (self._pages if path[1:].partition("/")[0] in _OWN else self._gateway)(scope, receive, send)

    async def _health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _ready(self, _: Request) -> Response:
        """It needs no key, so the log has the cause and this does not."""
        status = "store failing" if self._store.failure else "ok"
        return JSONResponse({"status": status}, 200 if status == "ok" else 503)

    async def _metrics(self, request: Request) -> Response:
        if self.guards.has_keys:
            self.guards.check_admin(request.state.headers)
        return Response(self._observer.exposition(), media_type="text/plain; version=0.0.4")


def _problem_page(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Problem(error.status_code, "no_such_route", f"{error.detail}.")
    assert isinstance(error, Problem)
    api = MESSAGES if "/messages" in request.scope["path"] else CHAT
    challenge = {"www-authenticate": 'Basic realm="Transom: any name, and an admin key as the password"'}
    return JSONResponse(api.error(error), error.status, challenge if error.status == 401 else None)
