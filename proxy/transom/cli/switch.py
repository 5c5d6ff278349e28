"""Under `transom run`, the start of a request's path says which provider it is for."""

import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from transom.cli.account import for_own_account
from transom.config.schema import Upstream
from transom.config.sources import Settings
from transom.launcher.providers import Way
from transom.server.app import App
from transom.wire.apis import APIS


@asynccontextmanager
async def switch(
    settings: Settings, ways: Mapping[str, Way], on_request: Callable[[Mapping[str, str]], None], app: App
) -> AsyncIterator[ASGIApp]:
    apps: dict[str, App] = {}

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        on_request(headers)
        prefix = next((prefix for prefix in ways if f"{scope['path']}/".startswith(f"{prefix}/")), None)
        if prefix is None:
            return await app(scope, receive, send)
        way = ways[prefix]
        url = next((url for header, url in way.by_header if header in headers), way.url)
        # Some clients add `/v1` to their base URL, and others expect it to be there.
        version = "/v1" if scope["path"].startswith(f"{prefix}/v1/") else ""
        path = scope["path"].removeprefix(prefix + version)
        # Ollama's own API has no version in its path.
        start = "" if path in APIS and APIS[path].at_root else "/v1"
        raw_path = start.encode() + scope["raw_path"][len(prefix + version) :]
        scope = {**scope, "path": start + path, "raw_path": raw_path}
        if url is None:
            return await app(scope, receive, send)
        if (base := _base(url, version)) not in apps:
            apps[base] = await stack.enter_async_context(app.before(_with_upstream(settings, base)))
        return await apps[base](scope, receive, send)

    async with AsyncExitStack() as stack:
        yield route if settings.config.store.remember == "off" else for_own_account(route)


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
