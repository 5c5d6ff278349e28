"""What tokens cost. The dashboard, `transom run`, `replay` and the rule for pauses all weigh them here.

The unit is the weighted token: the price of one plain input token in a small prompt to the same model.
"""

from collections.abc import Iterable
from typing import NamedTuple

from transom.history.steps import Reading, Usage, Weighed

HOUR = 3600
# Sums are stored as whole thousandths of a weighted token.
_PARTS = 1000


class Rates(NamedTuple):
    """What one token weighs. The defaults are for a model that has no listed price."""

    input: float = 1
    read: float = 0.1
    write: float = 1.25
    write_for_an_hour: float = 2
    output: float = 5


class Prices(NamedTuple):
    """One model's prices."""

    rates: Rates = Rates()
    rises: tuple[tuple[int, Rates], ...] = ()
    """The rates for every token of a call whose prompt is above each size. The smallest size comes first."""
    dollars: float | None = None
    """The price of one weighted token. It is None if the model is not listed."""
    lifetime: int | None = None
    """The seconds for which the request has its prompt cached. None leaves that to the provider."""

    def rates_at(self, prompt: int) -> Rates:
        for size, rates in reversed(self.rises):
            if prompt > size:
                return rates
        return self.rates

    def uncached(self, prompt: int) -> float:
        """What a token weighs that the cache did not hold."""
        rates = self.rates_at(prompt)
        # A request that has nothing cached pays for no write. An unlisted model's weights never vary in this way.
        if self.lifetime == 0 and self.dollars:
            return rates.input
        return rates.write_for_an_hour if (self.lifetime or 0) >= HOUR else rates.write

    def of_input(self, call: Usage) -> float:
        read = self.rates_at(call.prompt).read
        return read * call.cached + self.uncached(call.prompt) * (call.prompt - call.cached)

    def of_output(self, call: Usage) -> float:
        return self.rates_at(call.prompt).output * call.completion


ASSUMED = Prices()


def cost(*calls: Usage, prices: Prices = ASSUMED) -> int:
    """The cost of these calls' input. Each is priced alone, since its size may raise its price."""
    return round(sum(map(prices.of_input, calls)))


def sent_whole(size: int, unchanged: int) -> Usage:
    """A request of "Send everything". Its first `unchanged` tokens are the request before, which the cache holds."""
    return Usage(size, min(size, unchanged))


def weighed(calls: Iterable[Usage], whole: Usage, prices: Prices) -> Weighed:
    """The `calls` have only the output that no client asked for."""
    spent = written = 0.0
    for call in calls:
        spent += prices.of_input(call)
        written += prices.of_output(call)
    return Weighed(round(_PARTS * spent), round(_PARTS * prices.of_input(whole)), round(_PARTS * written))


class Tally(NamedTuple):
    """Sums over requests, of what they took through Transom and of what sending everything would have."""

    requests: int = 0
    prompt: int = 0
    cached: int = 0
    whole: int = 0
    whole_cached: int = 0
    written: int = 0
    """Output that no client asked for: handoffs, and calls of Transom's tools."""
    with_cache_figures: int = 0
    too_large: int = 0
    """The requests that would not have fitted the model's window."""
    prompt_weight: int = 0
    """This and the next two are the sums of a `Weighed`."""
    whole_weight: int = 0
    written_weight: int = 0

    @property
    def through_transom(self) -> int:
        return round(self.prompt_weight / _PARTS)

    @property
    def sending_everything(self) -> int:
        return round(self.whole_weight / _PARTS)

    @property
    def own_output(self) -> int:
        """The cost of `written`. It is not part of `through_transom`."""
        return round(self.written_weight / _PARTS)

    @property
    def saving(self) -> float | None:
        """As a share of sending everything. A loss is negative."""
        return 1 - self.prompt_weight / self.whole_weight if self.whole_weight else None


def tally_of(reading: Reading) -> Tally:
    baseline = reading.baseline
    if baseline is None or not reading.calls:
        return Tally()
    spent, whole = baseline.spent, baseline.whole
    weights = baseline.weighed or weighed([spent], whole, ASSUMED)
    return Tally(
        requests=1,
        prompt=spent.prompt,
        cached=spent.cached,
        whole=whole.prompt,
        whole_cached=whole.cached,
        written=spent.completion,
        with_cache_figures=int(baseline.has_cache_figures),
        too_large=int(baseline.too_large),
        prompt_weight=weights.spent,
        whole_weight=weights.whole,
        written_weight=weights.written,
    )


def tally_of_calls(calls: list[Usage], prices: Prices) -> Tally:
    """For calls that sending everything would not have made."""
    usage, weights = sum(calls, Usage()), weighed(calls, Usage(), prices)
    return Tally(
        prompt=usage.prompt,
        cached=usage.cached,
        written=usage.completion,
        prompt_weight=weights.spent,
        written_weight=weights.written,
    )


def total(tallies: list[Tally]) -> Tally:
    return Tally(*map(sum, zip(*tallies, strict=True)))
