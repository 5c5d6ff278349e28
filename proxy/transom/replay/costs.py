"""What a conversation costs through Transom, sent whole, and in a sliding window."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

from transom.cost import ASSUMED, Prices, cost, sent_whole
from transom.history.steps import Usage
from transom.replay.model import pieces_of
from transom.replay.player import Played
from transom.replay.recording import Recording
from transom.window.counting import Meter


@dataclass(frozen=True)
class Comparison:
    """Each method is the list of its upstream requests."""

    turns: list[Played]
    everything: list[Usage]
    sliding: list[Usage]
    context_window: int | None
    limit: int
    prices: Prices
    cache_seconds: float
    pauses: int | None
    """The number of pauses that outlast the cache. It is None if the file has no times."""

    @property
    def transom(self) -> list[Usage]:
        return [counted.usage for turn in self.turns for counted in turn.counted]

    @property
    def handoffs(self) -> list[Usage]:
        return [counted.usage for turn in self.turns for counted in turn.counted if counted.handoff]

    @property
    def handoff_output(self) -> int:
        """The cost of what the model wrote for handoffs."""
        return round(sum(map(self.prices.of_output, self.handoffs)))

    def cost_of(self, requests: list[Usage]) -> int:
        return cost(*requests, prices=self.prices)

    @property
    def transom_cost(self) -> int:
        """The replies' output is left out, since every method pays the same for it."""
        return self.cost_of(self.transom) + self.handoff_output


def compare(
    recording: Recording,
    turns: list[Played],
    meter: Meter,
    context_window: int | None,
    limit: int,
    prices: Prices = ASSUMED,
    cache_seconds: float = math.inf,
) -> Comparison:
    sizes = [tokens for _, tokens in pieces_of(recording.whole, meter)]
    before = list(accumulate(sizes, initial=0))[-len(recording.messages) - 1 :]
    history, stops = recording.whole.history, [turn.at for turn in turns]
    base = before[history.head]
    # A window that began with a tool result, or inside a reply, would be refused.
    starts = [history.head] + [
        index
        for index in range(history.head + 1, len(history))
        if not history[index].results and not (history.is_reply(index - 1) and history.is_reply(index))
    ]

    times = recording.times
    cold = {stop for last, stop in pairwise(stops) if times[stop] - times[last] > cache_seconds}

    def requests(most: int) -> Iterator[Usage]:
        last_start, last_size = history.head, 0
        for stop in stops:
            fitting = bisect_left(starts, before[stop] + base - most, key=before.__getitem__)
            start = starts[min(fitting, bisect_left(starts, stop) - 1)]
            size = base + before[stop] - before[start]
            cached = last_size if start == last_start else base
            yield Usage(size, 0 if stop in cold else cached)
            last_start, last_size = start, size

    sizes_before = [0, *(before[stop] for stop in stops)]
    everything = [
        sent_whole(before[stop], 0 if stop in cold else sizes_before[turn]) for turn, stop in enumerate(stops)
    ]
    pauses = len(cold) if any(times.values()) else None
    return Comparison(turns, everything, list(requests(limit)), context_window, limit, prices, cache_seconds, pauses)
