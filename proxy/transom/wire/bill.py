"""What several upstream calls have cost together, in the upstream's own fields."""

import re
from collections.abc import Sequence
from decimal import Decimal
from functools import reduce
from typing import Any, NamedTuple

from msgspec import Struct

from transom.history.steps import Usage
from transom.wire.codec import Json, as_count, as_object

# Prices, as OpenRouter, xAI and DeepInfra give them, and the counts of hosted tools that are paid for by the use.
_COST_FIELD = re.compile(r"cost|^server_tool_use|server_side_tool|^num_sources_used$|^num_search_queries$")
_COST_HEADER = re.compile(r"-cost(?!.*percent)")
_AMOUNT = re.compile(r"\d{1,20}(?:\.\d{1,30})?(?:[eE][-+]?\d{1,2})?")
_DEEPEST = 8


class Charge(Struct, frozen=True):
    """One upstream call that was answered."""

    usage: Usage
    reported: Json
    """Its `usage` object."""
    headers: Sequence[tuple[str, str]]


class Bill(NamedTuple):
    charges: Sequence[Charge]
    sums_tokens: bool
    """The standard fields hold the sum too, and not the last round's tokens."""

    def usage(self, last: Json) -> Json:
        """What the client gets in place of the last round's `usage`."""
        summed = reduce(_added, (charge.reported for charge in self.charges))
        total = total_of(self.charges)
        own = {
            "rounds": len(self.charges),
            "prompt_tokens": total.prompt,
            "cached_tokens": total.cached,
            "completion_tokens": total.completion,
        }
        sums = {name: value for name, value in summed.items() if self.sums_tokens or _COST_FIELD.search(name)}
        return {**last, **sums, "transom": own}


def total_of(charges: Sequence[Charge]) -> Usage:
    return charges[0].usage if len(charges) == 1 else sum((charge.usage for charge in charges), Usage())


def has_cache_figures(charge: Charge) -> bool:
    """Whether the upstream said how much was cached. A zero says so, and a missing field does not."""
    usage = charge.reported
    details = as_object(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    figures = details.get("cached_tokens"), usage.get("cache_read_input_tokens"), usage.get("prompt_cache_hit_tokens")
    return figures != (None, None, None)


def with_costs(headers: Sequence[tuple[str, str]], charges: Sequence[Charge]) -> Sequence[tuple[str, str]]:
    """The newest response's headers, with the cost headers of all other calls added in."""
    if not (others := [charge.headers for charge in charges if charge.headers is not headers]):
        return headers
    costs: dict[str, Decimal] = {}
    for name, value in (header for some in (*others, headers) for header in some):
        if _COST_HEADER.search(name) and _AMOUNT.fullmatch(value):
            costs[name] = costs.get(name, Decimal()) + Decimal(value)
    return [*(one for one in headers if one[0] not in costs), *((name, f"{cost:f}") for name, cost in costs.items())]


def usage_of(prompt: Any, cached: Any, completion: Any, reasoning: Any, total: Any) -> Usage:
    """On chat, xAI and Gemini count reasoning beside the completion, which shows in the total."""
    prompt, cached, completion, reasoning = map(as_count, (prompt, cached, completion, reasoning))
    beside = as_count(total) - prompt - completion if prompt else 0
    # Some gateways add the cached tokens to the total a second time.
    if beside <= 0 or beside == cached != reasoning:
        beside = reasoning if reasoning > completion else 0
    return Usage(prompt, cached, completion + beside, reasoning or beside)


def _added(one: Any, other: Any, depth: int = 0) -> Any:
    if isinstance(one, dict) and isinstance(other, dict) and depth < _DEEPEST:
        return one | {name: _added(one.get(name), value, depth + 1) for name, value in other.items()}
    if type(one) in (int, float) and type(other) in (int, float):
        return round(one + other, 12)
    if isinstance(one, list) and isinstance(other, list):
        return one + other
    return one if other is None else other
