"""The ASGI application."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from copy import copy
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from transom.asgi.admission import Admission
from transom.asgi.incoming import read_headers
from transom.config.sources import Settings
from transom.engine.report import Report
from transom.engine.transom import Transom
from transom.errors import Problem
from transom.server.connection import clock_of
from transom.server.dashboard import dashboard_routes
from transom.server.gateway import Gateway
from transom.server.guards import Guards, key_digest
from transom.server.observer import Observer
from transom.server.reload import announce, prepare_reload
from transom.server.token import dashboard_token
from transom.upstream.backend import offered_keys
from transom.upstream.router import Router
from transom.wire.apis import api_of_errors

_OWN = frozenset({"healthz", "readyz", "metrics", "ui"})
_RETIRE_SECONDS = 1
_EXPOSED = "x-transom-conversation, x-transom-window, x-transom-tokens-left, x-transom-events, x-transom-unmanaged"


class App:
    """Every request passes the browser guards here. Only Transom's own pages go through Starlette's router."""

    def __init__(self, settings: Settings, environment: Mapping[str, str], metrics_folder: Path | None = None) -> None:
        self._environment, self._admission = environment, Admission()
        guards, router = Guards(settings.config, environment), Router(settings, environment)
        self._observer = Observer(settings.config, metrics_folder)
        self.transom = Transom(settings, on_report=self._observer.request)
        # A server that cannot open its store does not start, so that its supervisor and its operator notice.
        with self.transom:
            self.transom.open()
        self.transom.on_store_failure = self._observer.metrics.store_failure
        self._gateway = Gateway(self.transom, guards, router, self._observer, self._admission)
        self._tasks: set[asyncio.Task[None]] = set()
        self._reloading = asyncio.Lock()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(asyncio.to_thread, self.transom.close)
            self.transom.open()
            services = self.transom.services
            self._store = services.store
            self._pages = Starlette(
                routes=[
                    Route("/healthz", self._health),
                    Route("/readyz", self._ready),
                    Route("/metrics", self._metrics),
                    *dashboard_routes(self._store),
                ],
                exception_handlers={Problem: problem_page, HTTPException: problem_page},
            )
            services.handoffs.on_outcome = self._observer.metrics.handoff
            self._start(self._observer.metrics.share_forever())
            try:
                yield
            finally:
                await services.handoffs.cancel()
                await services.embeddings.cancel()
                for task in self._tasks:
                    task.cancel()
                await asyncio.gather(*self._tasks, return_exceptions=True)
                await self._gateway.router.close()
                if self._observer.tracing:
                    self._observer.tracing.close()

    @asynccontextmanager
    async def before(self, settings: Settings) -> AsyncIterator["App"]:
        """The same engine and guards, before the upstreams of other settings."""
        other, router = copy(self), Router(settings, self._environment)
        guards = self._gateway.guards.before_named_upstream()
        other._gateway = Gateway(self.transom, guards, router, self._observer, self._admission)
        try:
            yield other
        finally:
            await router.close()

    def reload(self, read: Callable[[], Settings]) -> None:
        """Later requests get the settings that `read` gives, if they are sound. Open ones finish as they began."""
        self._start(self._reload(read))

    async def _reload(self, read: Callable[[], Settings]) -> None:
        async with self._reloading:
            new = await asyncio.to_thread(prepare_reload, self.transom.config, read, self._environment)
            if new is None:
                return
            old, config = self._gateway, new.settings.config
            self.transom.reload(new.settings)
            self._gateway = old.successor = Gateway(
                self.transom, new.guards, new.router, self._observer, self._admission
            )
            self._observer.metrics.configured = config.models
            announce(new)
        try:
            while old.open_requests:
                await asyncio.sleep(_RETIRE_SECONDS)
            await self.transom.services.handoffs.idle()
        finally:
            await old.router.close()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await Starlette(lifespan=lambda _: self.opened())(scope, receive, send)
        with clock_of(scope["client"], scope["server"]):
            return await self._route(scope)(scope, receive, send)

    def _route(self, scope: Scope) -> ASGIApp:
        headers, path, guards = read_headers(scope), scope["path"], self._gateway.guards
        is_own_page = path[1:].partition("/")[0] in _OWN
        try:
            origin = guards.check_browser(headers, goes_upstream=not is_own_page)
        except Problem as problem:
            if not is_own_page:
                self.transom.note(Report("other", "", problem.status, 0, problem.code))
            return problem_page(Request(scope), problem)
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
                return Response(status_code=204, headers={**dict(cors), **allowed})
        scope["state"] = {"headers": headers, "cors": cors, "guards": guards}
        # Anthropic's SDKs add their own `/v1` to a base URL that may have one.
        if path.startswith("/v1/v1/"):
            scope["path"] = path[3:]
        return self._pages if is_own_page else self._gateway

    async def _health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _ready(self, _: Request) -> Response:
        """It needs no key, so the log has the cause and this does not."""
        status = "store failing" if self._store.failure else "ok"
        return JSONResponse({"status": status}, 200 if status == "ok" else 503)

    async def _metrics(self, request: Request) -> Response:
        """Without keys it is open, and then only the dashboard's token shows the names of models."""
        guards, headers, token = request.state.guards, request.state.headers, dashboard_token(self._store.tables)
        if guards.has_keys:
            guards.check_admin(headers, or_metrics=True)
        by_model = guards.has_keys or key_digest(token) in map(key_digest, offered_keys(headers))
        return Response(self._observer.metrics.exposition(by_model), media_type="text/plain; version=0.0.4")


def problem_page(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Problem(error.status_code, "no_such_route", f"{error.detail}.")
    assert isinstance(error, Problem)
    api = api_of_errors(request.scope["path"], request.headers)
    challenge = {"www-authenticate": 'Basic realm="Transom: any name, and an admin key as the password"'}
    return JSONResponse(api.error(error), error.status, challenge if error.status == 401 else None)
