"""The dashboard alone, for `transom ui` when no server has the store. It has no way to an upstream."""

import asyncio
import socket

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from transom.asgi.incoming import read_headers
from transom.config.schema import Config
from transom.errors import Problem
from transom.server.app import problem_page
from transom.server.dashboard import dashboard_routes
from transom.server.guards import Guards
from transom.store.store import Store
from transom.store.tables import Tables


class Viewer:
    def __init__(self, tables: Tables) -> None:
        # A store that has not been started expires nothing, and writes only when it is asked to.
        store = Store(tables, asyncio.get_running_loop(), shared=True, retention_days=0, cache_bytes=0)
        # The default guards take only a loopback host and the token, whatever a server's config would admit.
        self._guards = Guards(Config(), {})
        self._pages = Starlette(
            routes=dashboard_routes(store), exception_handlers={Problem: problem_page, HTTPException: problem_page}
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = read_headers(scope)
        try:
            self._guards.check_browser(headers)
        except Problem as problem:
            return await problem_page(Request(scope), problem)(scope, receive, send)
        scope["state"] = {"headers": headers, "guards": self._guards}
        return await self._pages(scope, receive, send)

    async def serve(self, listener: socket.socket) -> None:
        """Runs until a signal comes."""
        config = uvicorn.Config(
            self, ws="none", lifespan="off", log_config=None, access_log=False, proxy_headers=False, server_header=False
        )
        await uvicorn.Server(config).serve([listener])
