"""What a conversation's input costs through Transom, sent whole, and in a sliding window."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

from transom.cost import sent_whole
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

    @property
    def transom(self) -> list[Usage]:
        return [counted.usage for turn in self.turns for counted in turn.counted]

    @property
    def handoffs(self) -> list[Usage]:
        return [counted.usage for turn in self.turns for counted in turn.counted if counted.handoff]


def compare(
    recording: Recording, turns: list[Played], meter: Meter, context_window: int | None, limit: int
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

    def requests(most: int) -> Iterator[Usage]:
        last_start, last_size = history.head, 0
        for stop in stops:
            fitting = bisect_left(starts, before[stop] + base - most, key=before.__getitem__)
            start = starts[min(fitting, bisect_left(starts, stop) - 1)]
            size = base + before[stop] - before[start]
            yield Usage(size, last_size if start == last_start else base)
            last_start, last_size = start, size

    everything = [sent_whole(size, last) for last, size in pairwise([0, *(before[stop] for stop in stops)])]
    return Comparison(turns, everything, list(requests(limit)), context_window, limit)
