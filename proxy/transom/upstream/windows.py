"""What is known of each model at each upstream: its window, and what its answers have taught."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from transom.config.routes import Route
from transom.conversation.steps import Quirk
from transom.errors import Problem
from transom.lru import Lru
from transom.upstream.backend import Headers, read_body
from transom.upstream.discovery import Found, discover
from transom.upstream.http import KEY_HEADERS, Http
from transom.upstream.table import listed_window
from transom.wire.codec import decode

TABLE = "LiteLLM's model table"
LESSON_SECONDS = 3600
_FOUND_SECONDS = 300
_NOT_FOUND_SECONDS = 30
_TIMEOUTS = {"GET": 5, "POST": 300}


@dataclass(slots=True)
class Knowledge:
    """Kept for each tenant, since one tenant's key may have other limits than another's."""

    found: Found | None = None
    found_until: float = 0
    named: int | None = None
    """A limit that an overflow error named."""
    named_until: float = 0
    scale: float = 1.0
    quirks: tuple[Quirk, ...] = ()
    quirks_until: float = 0
    asking: asyncio.Lock = field(default_factory=asyncio.Lock)


class Windows:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._known: Lru[tuple[str, str, str], Knowledge] = Lru(10_000)

    def knowledge(self, tenant: str, route: Route) -> Knowledge:
        key = tenant, route.upstream, route.model
        known = self._known.get(key)
        if known is None:
            self._known.put(key, known := Knowledge())
        if known.quirks and known.quirks_until < self._clock():
            known.quirks = ()
        return known

    async def window(self, known: Knowledge, route: Route, server: Http | None, headers: Headers) -> Found | None:
        """The setting, else the server's word, else LiteLLM's table; but never more than an error has named."""
        if tokens := route.settings.context_window:
            found: Found | None = Found(tokens, route.sources["context_window"])
        else:
            if known.found_until < self._clock():
                async with known.asking:
                    if known.found_until < self._clock():
                        await self._ask(known, route, server, headers)
            found = known.found
        if known.named and known.named_until > self._clock() and (found is None or known.named < found.tokens):
            return Found(known.named, "an overflow error")
        return found

    def learn_limit(self, known: Knowledge, limit: int) -> None:
        known.named, known.named_until, known.found_until = limit, self._clock() + LESSON_SECONDS, 0

    def learn_quirks(self, known: Knowledge, quirks: tuple[Quirk, ...]) -> None:
        """Only those that do not depend on the request."""
        general = tuple(quirk for quirk in quirks if quirk in (Quirk.INLINE, Quirk.NO_STREAM_USAGE, Quirk.NO_INCLUDE))
        known.quirks, known.quirks_until = general, self._clock() + LESSON_SECONDS

    async def _ask(self, known: Knowledge, route: Route, server: Http | None, headers: Headers) -> None:
        own = [header for header in headers if header[0] in (*KEY_HEADERS, "anthropic-version", "user-agent")]

        async def fetch(method: str, url: str, body: bytes | None) -> Any:
            assert server
            try:
                async with asyncio.timeout(_TIMEOUTS[method]):
                    response = await server.call(
                        method, url, [*own, ("content-type", "application/json")], [body or b""]
                    )
                    try:
                        return decode(await read_body(response)) if response.status == 200 else None
                    finally:
                        response.close()
            except (Problem, TimeoutError, ValueError, RecursionError):
                return None

        found = await discover(fetch, server.base_url, route.model) if server else None
        lasts = _NOT_FOUND_SECONDS if found is None else 0 if found.provisional else _FOUND_SECONDS
        # A server that fails to answer once has not changed its window.
        if found is None and known.found and known.found.source != TABLE:
            found = known.found
        if found is None:
            name = route.settings.litellm if isinstance(route.settings.litellm, str) else route.model
            listed = await asyncio.to_thread(listed_window, name)
            found = Found(listed, TABLE) if listed else None
        known.found, known.found_until = found, self._clock() + lasts
