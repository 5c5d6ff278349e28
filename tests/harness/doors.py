"""The two doors beside the server. Like a Proxy, each has a `url` with no /v1, a `store` and a `restart`."""

import socket
import threading
import time
from contextlib import asynccontextmanager, contextmanager

import aiohttp
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import StreamingResponse
from starlette.routing import Route

import transom

from .background import WATCHED
from .proxy import PROFILES
from .reading import PATHS

DOORS = ("server", "middleware", "wrap")
_ONE_HOP = ("host", "content-length", "transfer-encoding", "connection")


@contextmanager
def serving(app, **options):
    """Runs an ASGI app under stock uvicorn, in a thread, and gives its URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=10, **options))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while not server.started:
            assert thread.is_alive(), "uvicorn did not start"
            time.sleep(0.005)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def model_app(upstream_url, prefix="", routes=(), middleware=()):
    """An app that serves the scripted models at `prefix`, over a session that its lifespan opens."""

    @asynccontextmanager
    async def lifespan(app):
        async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as session:
            yield {"session": session}

    async def relay(request):
        path = request.path_params.get("path")
        url = f"{upstream_url.removesuffix('/v1')}/api/chat" if path is None else f"{upstream_url}/{path}"
        sent = _end_to_end(request.headers)
        answer = await request.state.session.request(
            request.method, url, params=request.url.query, headers=sent, data=await request.body()
        )

        async def body():
            async with answer:
                async for chunk in answer.content.iter_any():
                    yield chunk

        return StreamingResponse(body(), answer.status, _end_to_end(answer.headers))

    routes = [*routes, Route(prefix + "/v1/{path:path}", relay, methods=["GET", "POST", "DELETE"])]
    routes.append(Route(prefix + "/api/chat", relay, methods=["POST"]))
    return Starlette(routes=routes, middleware=middleware, lifespan=lifespan)


def _end_to_end(headers):
    return {name: value for name, value in headers.items() if name.lower() not in (*_ONE_HOP, "date", "server")}


class _Library:
    def __init__(self, folder):
        self.store = folder / "store.db"
        self._reports = []
        self.transom = transom.Transom(
            transom.Config(models=PROFILES), store=self.store, on_report=self._reports.append
        )

    def mark(self):
        return len(self._reports)

    def reports(self, mark):
        return [(one.conversation, one.prepares_handoff) for one in self._reports[mark:] if one.status == 200]

    def has_prepared(self, mark, conversation):
        return not self.transom.services.handoffs.busy

    def restart(self):
        """Closing drops every cache, so the next request has only the store. Unlike a kill, it loses no write."""
        self.transom.close()


class Wrapped(_Library):
    """Clients go straight to the scripted upstream, through `transom.wrap`."""

    def __init__(self, upstream_url, folder):
        super().__init__(folder)
        self.url = upstream_url.removesuffix("/v1")

    def wrap(self, client):
        return transom.wrap(client, self.transom)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.transom.close()


class Gateway(_Library):
    """`TransomMiddleware` in an app that serves the scripted models under a path prefix."""

    def __init__(self, upstream_url, folder):
        super().__init__(folder)
        paths = [f"/llm{path}" for path in PATHS.values()]
        middleware = [Middleware(transom.TransomMiddleware, transom=self.transom, paths=paths)]
        self._serving = serving(model_app(upstream_url, "/llm", middleware=middleware))

    def __enter__(self):
        self.url = self._serving.__enter__() + "/llm"
        WATCHED[self.url] = self
        return self

    def __exit__(self, *_):
        del WATCHED[self.url]
        self._serving.__exit__(None, None, None)
        self.transom.close()
