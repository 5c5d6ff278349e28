"""What input costs, in uncached tokens. `replay`, the dashboard and `transom status` all weigh it here."""

from typing import NamedTuple

from transom.history.steps import Reading, Usage

CACHE_READ, CACHE_WRITE = 0.1, 1.25


def cost(usage: Usage) -> int:
    return round(CACHE_READ * usage.cached + CACHE_WRITE * (usage.prompt - usage.cached))


def sent_whole(size: int, unchanged: int) -> Usage:
    """A request of "Send everything". Its first `unchanged` tokens are the request before, which the cache holds."""
    return Usage(size, min(size, unchanged))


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

    @property
    def through_transom(self) -> int:
        return cost(Usage(self.prompt, self.cached))

    @property
    def sending_everything(self) -> int:
        return cost(Usage(self.whole, self.whole_cached))

    @property
    def saving(self) -> float | None:
        """As a share of sending everything. A loss is negative."""
        return 1 - self.through_transom / self.sending_everything if self.whole else None


def tally_of(reading: Reading) -> Tally:
    baseline = reading.baseline
    if baseline is None or not reading.calls:
        return Tally()
    spent, whole, flags = baseline.spent, baseline.whole, (int(baseline.has_cache_figures), int(baseline.too_large))
    return Tally(1, spent.prompt, spent.cached, whole.prompt, whole.cached, spent.completion, *flags)


def total(tallies: list[Tally]) -> Tally:
    return Tally(*map(sum, zip(*tallies, strict=True)))
