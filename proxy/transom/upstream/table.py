"""The windows and prices in LiteLLM's table, read from its wheel: importing litellm takes seconds and calls out."""

import re
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from transom.upstream.discovery import LEAST_PRICE_TIER, Found
from transom.wire.codec import as_count, objects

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


class _Entry(msgspec.Struct):
    input_cost_per_token: object = None
    input_cost_per_token_above_128k_tokens: object = None
    input_cost_per_token_above_200k_tokens: object = None
    input_cost_per_token_above_256k_tokens: object = None
    input_cost_per_token_above_272k_tokens: object = None
    input_cost_per_token_above_512k_tokens: object = None
    output_cost_per_token: object = None
    tiered_pricing: object = None
    max_input_tokens: object = None
    mode: object = None
    litellm_provider: object = None

    def price(self) -> "Price | None":
        read, written = self.input_cost_per_token, self.output_cost_per_token
        return Price(read, written) if isinstance(read, float) and isinstance(written, float) and read > 0 else None

    def price_tier(self) -> int | None:
        sizes = (128, 200, 256, 272, 512)
        prices = [(0, self.input_cost_per_token)]
        prices += [(size * 1000, getattr(self, f"input_cost_per_token_above_{size}k_tokens")) for size in sizes]
        for tier in objects(self.tiered_pricing):
            if isinstance(span := tier.get("range"), list) and span:
                prices.append((as_count(span[0]), tier.get("input_cost_per_token")))
        steps = pairwise(sorted((size, price) for size, price in prices if isinstance(price, float)))
        return next((size for (_, low), (size, high) in steps if size >= LEAST_PRICE_TIER and high > low), None)


class Price(NamedTuple):
    """In US dollars a token."""

    input: float
    output: float


class _Listing(NamedTuple):
    window: int
    price_tier: int | None
    price: Price | None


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
    hosts = _hosts(model)
    return next((hosts[name].price_tier for name in (provider, *_MAKERS) if name in hosts), None)


def listed_price(model: str, provider: str | None) -> Price | None:
    hosts = _hosts(model)
    return next((hosts[name].price for name in (provider, *_MAKERS) if name in hosts), None)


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
    input_only = found is None or any(name in found.source for name in _INPUT_ONLY_SOURCES)
    return not (input_only or _INPUT_ONLY_FAMILY.search(model))


@cache
def _listings() -> dict[str, dict[object, _Listing]]:
    """For each bare name, the largest window that each provider gives it."""
    listings: dict[str, dict[object, _Listing]] = {}
    for key, entry in msgspec.json.decode(litellm_file(_TABLE).read_bytes(), type=dict[str, _Entry]).items():
        name, tokens = key.lower().rpartition("/")[2], entry.max_input_tokens
        if isinstance(tokens, int) and tokens > 0 and entry.mode in _CONVERSING_MODES:
            tokens = _INPUT_SHARE.get(tokens, tokens) if _SPLIT_WINDOW_FAMILY.search(name) else tokens
            hosts, provider = listings.setdefault(name, {}), str(entry.litellm_provider)
            if provider not in hosts or hosts[provider].window < tokens:
                tier = entry.price_tier() if tokens > LEAST_PRICE_TIER else None
                hosts[provider] = _Listing(tokens, tier, entry.price())
    return listings
