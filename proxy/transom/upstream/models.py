"""What is known of each model at each upstream: its window, and what its answers have taught."""

import asyncio
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from transom.cost import Prices
from transom.errors import Problem
from transom.history.steps import Quirk
from transom.lru import Lru, Memo
from transom.threads import in_thread
from transom.upstream.backend import JSON, KEY_HEADERS, Headers, Target, fetch_json
from transom.upstream.discovery import LEAST_PRICE_TIER, Found, discover
from transom.upstream.table import PROVIDERS, TABLE, listed_price_tier, listed_prices, listed_window, under_input_cap
from transom.window.small import small_because
from transom.wire.api import Loading
from transom.wire.lifetime import asked_lifetime
from transom.wire.request import Request

LESSON_SECONDS = 3600
_FOUND_SECONDS = 300
_NOT_FOUND_SECONDS = 30
# Fields beside which a server may refuse tools, as OpenAI's chat completions do beside reasoning from GPT-5.4 on.
_BEAR_ON_TOOLS = ("reasoning_effort", "reasoning", "thinking", "logprobs", "web_search_options")
_GENERAL_QUIRKS = (Quirk.INLINE, Quirk.NO_STREAM_USAGE, Quirk.NO_INCLUDE, Quirk.PLAIN_REPLIES)
_CACHE_BYTES = 12 * 2**20
_FACTS_BYTES = 1200
_DIGEST_BYTES = 80
_TIMEOUTS = {"GET": 5, "POST": 300}


@dataclass(slots=True)
class ModelFacts:
    """Kept for each tenant, since one tenant's key may have other limits than another's."""

    listed_as: tuple[str, str] = ("", "")
    """Its name and provider in LiteLLM's table."""
    found: Found | None = None
    found_until: float = 0
    small_because: str = ""
    price_tier: int | None = None
    """The prompt size above which LiteLLM's table has higher prices. It is 0 if the table has none."""
    prices: Prices | None = None
    unknown: Memo[int, bool] = field(default_factory=lambda: Memo(1000))
    """The digests of the newest histories that were not recognised."""
    quirks: tuple[Quirk, ...] = ()
    quirks_until: float = 0
    no_tools_until: Memo[Hashable, float] = field(default_factory=lambda: Memo(100))
    """For each form of request in which tools were refused, the time until which they are left out."""
    asking: dict[asyncio.AbstractEventLoop, asyncio.Lock] = field(default_factory=dict)


class Models:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._known: Lru[tuple[str, str, str, int | None], ModelFacts] = Lru(_CACHE_BYTES)

    def facts(self, tenant: str, target: Target, loading: Loading | None = None) -> ModelFacts:
        """A model that is loaded with another window has facts of its own."""
        server = f"{target.route.upstream} {target.server and target.server.base_url}"
        key = tenant, server, target.route.model, loading.window if loading else None
        known = self._known.get(key)
        if known is None or known.unknown:
            if known is None:
                known = ModelFacts((_listed_name(target), _provider(target) or ""))
                known.small_because = small_because(_listed_name(target), None, None)
            self._known.put(key, known, _FACTS_BYTES + _DIGEST_BYTES * len(known.unknown))
        if known.quirks and known.quirks_until < self._clock():
            known.quirks = ()
        return known

    async def window(
        self, known: ModelFacts, target: Target, headers: Headers, loading: Loading | None = None
    ) -> Found | None:
        """The request's own window, else the setting, else the server's word, else LiteLLM's table."""
        configured = None if loading and loading.window else target.route.settings.context_window
        if known.found_until < self._clock() and (not configured or _may_be_local(target)):
            # Requests on one event loop share the asking. A lock cannot be shared between loops.
            async with known.asking.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
                if known.found_until < self._clock():
                    await self._ask(known, target, headers, loading)
            known.asking.clear()
        found = Found(configured, target.route.sources["context_window"]) if configured else known.found
        if found is None or found.price_tier or found.tokens <= LEAST_PRICE_TIER:
            return found
        if known.price_tier is None:
            known.price_tier = await in_thread(listed_price_tier, _listed_name(target), _provider(target)) or 0
        return replace(found, price_tier=known.price_tier) if known.price_tier else found

    async def prices(self, known: ModelFacts, request: Request) -> Prices:
        """The model's prices, for the way in which this request uses the cache."""
        if known.prices is None:
            known.prices = await in_thread(listed_prices, *known.listed_as)
        lifetime = asked_lifetime(request)
        return known.prices if lifetime is None else known.prices._replace(lifetime=lifetime)

    def doubt_window(self, known: ModelFacts) -> None:
        """Makes the next request ask the server for its window again."""
        known.found_until = 0

    def learn_quirks(self, known: ModelFacts, quirks: tuple[Quirk, ...]) -> None:
        """Remembers the quirks that do not depend on the request."""
        general = tuple(quirk for quirk in quirks if quirk in _GENERAL_QUIRKS)
        known.quirks, known.quirks_until = general, self._clock() + LESSON_SECONDS

    def learn_no_tools(self, known: ModelFacts, request: Request) -> None:
        known.no_tools_until.keep(_form(request), self._clock() + LESSON_SECONDS)

    def quirks(self, known: ModelFacts, request: Request) -> tuple[Quirk, ...]:
        """The quirks that a new conversation starts with."""
        refused = known.no_tools_until and known.no_tools_until.get(_form(request), 0) > self._clock()
        return (*known.quirks, Quirk.NO_TOOLS) if refused else known.quirks

    async def _ask(self, known: ModelFacts, target: Target, headers: Headers, loading: Loading | None) -> None:
        route, server = target.route, target.server
        needed = (*KEY_HEADERS, target.key_header, "anthropic-version", "user-agent")
        own = [header for header in headers if header[0] in needed]

        async def fetch(method: str, url: str, body: bytes | None) -> Any:
            assert server
            try:
                status, value = await fetch_json(
                    server.call(method, url, [*own, JSON], [body or b""]), _TIMEOUTS[method]
                )
                return value if status == 200 else None
            except (Problem, TimeoutError):
                return None

        needs_window = not route.settings.context_window
        found = await discover(fetch, server.base_url, route.model, loading, needs_window) if server else None
        found = found and under_input_cap(found, route.model)
        lasts = _seconds_valid(found)
        # A server that fails to answer once has not changed its window.
        if found is None and known.found and known.found.source != TABLE:
            found = known.found
        if found is None and not needs_window:
            lasts = _FOUND_SECONDS
        elif found is None:
            found = await in_thread(listed_window, _listed_name(target), _provider(target))
        if found:
            known.small_because = small_because(_listed_name(target), found.server, found.parameters)
        known.found, known.found_until = found, self._clock() + lasts


def _may_be_local(target: Target) -> bool:
    """Such a server is asked even if its window is set, for the model's size and its own system prompt."""
    is_self_hosted = target.server is not None and target.server.base_url.startswith("http://")
    return is_self_hosted and target.route.settings.tools is not False


def _seconds_valid(found: Found | None) -> int:
    if found is None:
        return _NOT_FOUND_SECONDS
    return 0 if found.provisional else _FOUND_SECONDS


def _form(request: Request) -> Hashable:
    params, fields = request.params, (request.fields.get(name, b"")[:100] for name in _BEAR_ON_TOOLS)
    return request.api.name, params.stream, params.structured, bool(params.tool_names), *fields


def _listed_name(target: Target) -> str:
    litellm = target.route.settings.litellm
    return litellm if isinstance(litellm, str) else target.route.model


def _provider(target: Target) -> str | None:
    """LiteLLM's name for the provider, if the request goes to that provider's own host."""
    settings = target.route.settings
    if isinstance(settings.litellm, str):
        return None if settings.upstream else settings.litellm.partition("/")[0]
    return PROVIDERS.get(urlsplit(target.server.base_url).hostname or "") if target.server else None
