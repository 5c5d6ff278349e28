"""Cost against sending everything, in weighted tokens and in money."""

from msgspec import Struct

from transom.cost import total
from transom.store.queries import Tallies
from transom.upstream.table import listed_prices


class Dollars(Struct, frozen=True):
    """At list prices, for the requests to models that have one."""

    requests: int
    transom: float
    everything: float
    written: float
    """For the output of handoffs and hidden rounds. It is not part of `transom`."""
    saved: float
    """With that output counted. A loss is negative."""


class Costs(Struct, frozen=True):
    requests: int
    not_recorded: int
    """Further requests, from a store of format 1. They are in no figure here."""
    transom: int
    everything: int
    saving: float | None
    input: int
    cached: int | None
    """None if the upstream reported no cache figures."""
    everything_input: int
    everything_cached: int
    without_cache_figures: int
    too_large: int
    written: int
    dollars: Dollars | None


def costs_of(tallies: Tallies, requests: int) -> Costs | None:
    """None if nothing is recorded. The first call reads LiteLLM's table."""
    if not (sums := total(list(tallies.values()))).requests:
        return None
    return Costs(
        requests=sums.requests,
        not_recorded=max(0, requests - sums.requests),
        transom=sums.through_transom,
        everything=sums.sending_everything,
        saving=sums.saving,
        input=sums.prompt,
        cached=sums.cached if sums.with_cache_figures else None,
        everything_input=sums.whole,
        everything_cached=sums.whole_cached,
        without_cache_figures=sums.requests - sums.with_cache_figures,
        too_large=sums.too_large,
        written=sums.written,
        dollars=_dollars(tallies),
    )


def _dollars(tallies: Tallies) -> Dollars | None:
    priced = [(tally, price) for names, tally in tallies.items() if (price := listed_prices(*names).dollars)]
    if not priced:
        return None
    transom = sum(tally.through_transom * price for tally, price in priced)
    everything = sum(tally.sending_everything * price for tally, price in priced)
    written = sum(tally.own_output * price for tally, price in priced)
    amounts = (round(amount, 8) for amount in (transom, everything, written, everything - transom - written))
    return Dollars(sum(tally.requests for tally, _ in priced), *amounts)
