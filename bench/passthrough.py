"""The floor: a proxy on Transom's own stack that reads a body, forwards it and relays the answer.

`python -m bench.passthrough PORT UPSTREAM [WINDOW]`. With a window, it runs inside `TransomMiddleware`.
"""

import sys
from contextlib import asynccontextmanager

import aiohttp
import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

import transom

_OWN_HEADERS = {"host", "connection", "content-length", "transfer-encoding"}


class Relay:
    """StreamingResponse would add a task group to each request, which the floor has no need of."""

    def __init__(self, answer):
        self._answer = answer

    async def __call__(self, _scope, _receive, send):
        async with self._answer as answer:
            headers = [(name, value) for name, value in answer.raw_headers if name.lower() != b"transfer-encoding"]
            await send({"type": "http.response.start", "status": answer.status, "headers": headers})
            more = True
            while more:
                data = await answer.content.readany()
                more = not answer.content.at_eof()
                await send({"type": "http.response.body", "body": data, "more_body": more})


async def forward(request):
    headers = [(name, value) for name, value in request.headers.items() if name not in _OWN_HEADERS]
    return Relay(await request.state.session.post(request.scope["path"], data=await request.body(), headers=headers))


def main(port, upstream, window=None):
    @asynccontextmanager
    async def lifespan(_app):
        connector, jar = aiohttp.TCPConnector(limit=0), aiohttp.DummyCookieJar()
        async with aiohttp.ClientSession(upstream, connector=connector, cookie_jar=jar) as session:
            yield {"session": session}

    routes = [Route("/v1/{path:path}", forward, methods=["POST"]), Route("/healthz", Response())]
    app = Starlette(routes=routes, lifespan=lifespan)
    uvicorn.run(
        transom.TransomMiddleware(app, store="transom.db", context_window=int(window)) if window else app,
        port=int(port),
        loop="uvloop",
        http="httptools",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=120,
        backlog=4096,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
