"""The windows and prices in LiteLLM's table, read from its wheel: importing litellm takes seconds and calls out."""

import re
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from transom.cost import ASSUMED, Prices, Rates
from transom.upstream.discovery import LEAST_PRICE_TIER, Found
from transom.wire.codec import Json, as_count, objects

TABLE = "LiteLLM's model table"
_TABLE = "model_prices_and_context_window_backup.json"
_CONVERSING_MODES = (None, "chat", "responses", "completion")
_DATE = re.compile(r"[-@]20\d\d-?\d\d-?\d\d$")

PROVIDERS = {
    "api.openai.com": "openai",
    "api.anthropic.com": "anthropic",
    "generativelanguage.googleapis.com": "gemini",
    "api.mistral.ai": "mistral",
    "api.x.ai": "xai",
    "api.deepseek.com": "deepseek",
    "api.moonshot.ai": "moonshot",
    "api.z.ai": "zai",
    "api.minimax.io": "minimax",
    "api.deepinfra.com": "deepinfra",
    "api.fireworks.ai": "fireworks_ai",
    "api.cerebras.ai": "cerebras",
}
_INPUT_ONLY_SOURCES = ("LiteLLM", "max_input_tokens", "max_prompt_tokens")
_INPUT_ONLY_FAMILY = re.compile(r"\bgpt-[5-9]|\bgemini", re.IGNORECASE)

# These OpenAI windows include 128,000 tokens that only output may use. The table gives the input limit for some
# models of the family and the whole window for others.
_SPLIT_WINDOW_FAMILY = re.compile(r"\bgpt-[5-9]")
_INPUT_SHARE = {400_000: 272_000, 1_050_000: 922_000}

# Nobody else hosts these providers' models, so their price tiers hold behind any gateway.
_MAKERS = ("openai", "anthropic", "gemini", "xai")

_RISE = re.compile(r"input_cost_per_token(_above_(\d+)k_tokens)")
_PRICE_FIELDS = {
    "input": "input_cost_per_token",
    "read": "cache_read_input_token_cost",
    "write": "cache_creation_input_token_cost",
    "write_for_an_hour": "cache_creation_input_token_cost_above_1hr",
    "output": "output_cost_per_token",
}
# A model with no price for cache writes charges nothing extra for them.
_UNLESS_LISTED = Rates(write=1, write_for_an_hour=1)


class _Entry(msgspec.Struct):
    max_input_tokens: object = None
    mode: object = None
    litellm_provider: object = None


class _Listing(NamedTuple):
    window: int
    entry: msgspec.Raw
    """It is decoded only for the models that are used."""


def litellm_file(relative: str) -> Path:
    """A file of the installed litellm package."""
    spec = find_spec("litellm")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("Transom needs the litellm package for its data files. Reinstall Transom.")
    return Path(spec.origin).parent / relative


def listed_window(model: str, provider: str | None = None) -> Found | None:
    """The most tokens that a prompt to `model` may hold. Only the figure of the provider that is called is certain."""
    if not (hosts := _hosts(model)):
        return None
    if provider in hosts:
        return Found(hosts[provider].window, TABLE)
    return Found(max(listing.window for listing in hosts.values()), TABLE, guessed=True)


def listed_price_tier(model: str, provider: str | None) -> int | None:
    """The smallest prompt size that is worth staying under."""
    prices = listed_prices(model, provider)
    dearer = (size for size, rates in prices.rises if rates.input > prices.rates_at(size).input)
    return next((size for size in dearer if size >= LEAST_PRICE_TIER), None)


@lru_cache(1000)
def listed_prices(model: str, provider: str | None) -> Prices:
    """The first call reads the table."""
    hosts = _hosts(model)
    listing = next((hosts[name] for name in (provider, *_MAKERS) if name in hosts), None)
    tiers = _tiers(msgspec.json.decode(listing.entry)) if listing else {}
    dollars = tiers.get(0, {}).get("input")
    if not dollars:
        return ASSUMED
    rates, rises = _UNLESS_LISTED, []
    for size, listed in sorted(tiers.items()):
        # A price that a tier does not list keeps its ratio to the input price.
        growth = listed["input"] / dollars / rates.input
        weights = {name: weight * growth for name, weight in rates._asdict().items()}
        weights |= {name: price / dollars for name, price in listed.items()}
        weights["write_for_an_hour"] = max(weights["write_for_an_hour"], weights["write"])
        rates = Rates(**{name: round(weight, 6) for name, weight in weights.items()})
        rises.append((size, rates))
    return Prices(rises[0][1], tuple(rises[1:]), dollars)


def _tiers(entry: Json) -> dict[int, dict[str, float]]:
    """The listed prices in dollars a token, by the prompt size above which they hold."""
    tiers = {0: _prices_in(entry)}
    for rise in filter(None, map(_RISE.fullmatch, entry)):
        tiers[1000 * int(rise[2])] = _prices_in(entry, suffix=rise[1])
    for tier in objects(entry.get("tiered_pricing")):
        if isinstance(span := tier.get("range"), list) and span:
            tiers[as_count(span[0])] = _prices_in(tier)
    return {size: listed for size, listed in tiers.items() if "input" in listed}


def _prices_in(entry: Json, suffix: str = "") -> dict[str, float]:
    """The table has a zero where a provider charges nothing extra, so that counts as not listed."""
    prices = {name: entry.get(field + suffix) for name, field in _PRICE_FIELDS.items()}
    return {name: price for name, price in prices.items() if isinstance(price, float) and price > 0}


def under_input_cap(found: Found, model: str) -> Found:
    """A server's list may give a whole window, of which a prompt can use only a part."""
    if not (_SPLIT_WINDOW_FAMILY.search(model.lower()) and found.tokens in _INPUT_SHARE):
        return found
    return replace(found, tokens=_INPUT_SHARE[found.tokens], source=f"{found.source}, less what only output may use")


def _hosts(model: str) -> dict[object, _Listing]:
    name = model.lower()
    name = (name.split(":")[1] if name.startswith("ft:") else name).rpartition("/")[2]
    return _listings().get(name) or _listings().get(_DATE.sub("", name)) or {}


def bounds_output_too(found: Found | None, model: str) -> bool:
    """The table, and a list's `max_input_tokens`, give a limit on input alone for some models."""
    return found is not None and not _is_input_only(found.source, model)


@lru_cache(100)
def _is_input_only(source: str, model: str) -> bool:
    return any(name in source for name in _INPUT_ONLY_SOURCES) or bool(_INPUT_ONLY_FAMILY.search(model))


@cache
def _listings() -> dict[str, dict[object, _Listing]]:
    """For each bare name, the largest window that each provider gives it."""
    listings: dict[str, dict[object, _Listing]] = {}
    for key, raw in msgspec.json.decode(litellm_file(_TABLE).read_bytes(), type=dict[str, msgspec.Raw]).items():
        entry = msgspec.json.decode(raw, type=_Entry)
        name, tokens = key.lower().rpartition("/")[2], entry.max_input_tokens
        if isinstance(tokens, int) and tokens > 0 and entry.mode in _CONVERSING_MODES:
            tokens = _INPUT_SHARE.get(tokens, tokens) if _SPLIT_WINDOW_FAMILY.search(name) else tokens
            hosts, provider = listings.setdefault(name, {}), str(entry.litellm_provider)
            if provider not in hosts or hosts[provider].window < tokens:
                hosts[provider] = _Listing(tokens, raw)
    return listings
