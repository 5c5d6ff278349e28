"""Under `transom run`, the start of a request's path says which provider it is for."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Receive, Scope, Send

from transom.config.schema import Upstream
from transom.config.sources import Settings
from transom.server.app import App


class Way(NamedTuple):
    """Where the requests under one `/via/` path go."""

    url: str | None
    """The client's base URL for the provider. None stands for Transom's own upstream."""
    by_header: tuple[tuple[str, str], ...] = ()
    """Pairs of a header's name and the URL that a request with that header goes to instead."""


@asynccontextmanager
async def switch(settings: Settings, ways: Mapping[str, Way], app: App) -> AsyncIterator[ASGIApp]:
    apps: dict[str, App] = {}

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        prefix = next((prefix for prefix in ways if f"{scope['path']}/".startswith(f"{prefix}/")), None)
        if prefix is None:
            return await app(scope, receive, send)
        way, sent = ways[prefix], {name.decode("latin-1") for name, _ in scope["headers"]}
        url = next((url for header, url in way.by_header if header in sent), way.url)
        # Some clients add `/v1` to their base URL, and others expect it to be there.
        version = "/v1" if scope["path"].startswith(f"{prefix}/v1/") else ""
        path = scope["path"].removeprefix(prefix + version)
        scope = {**scope, "path": f"/v1{path}", "raw_path": b"/v1" + scope["raw_path"][len(prefix + version) :]}
        if url is None:
            return await app(scope, receive, send)
        if (base := _base(url, version)) not in apps:
            apps[base] = await stack.enter_async_context(app.before(_with_upstream(settings, base)))
        return await apps[base](scope, receive, send)

    async with AsyncExitStack() as stack:
        yield route


def _base(url: str, version: str) -> str:
    parts = urlsplit(url)
    # LiteLLM takes a base URL with or without the API's own path.
    path = re.sub(r"/(?:v1/messages|chat/completions)$", "", parts.path.rstrip("/"))
    return parts._replace(path=path + version).geturl()


def _with_upstream(settings: Settings, url: str) -> Settings:
    """Only the timeouts carry over: a key that Transom holds is for its own upstream."""
    timeouts = {name: value for name, value in settings.config.upstream if name.endswith("_timeout")}
    upstream = Upstream(url=url, exact_url=True, **timeouts)
    return replace(settings, config=settings.config.model_copy(update={"upstream": upstream}))
