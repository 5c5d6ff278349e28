"""The one comparison of a request with the outline of an earlier one.

Messages are compared by their digests. Those that occur once on each side hold the two in line, as in a patience diff,
so the time grows with the number of messages and not with its square.
"""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct

from transom.history.history import History
from transom.history.items import Role
from transom.history.outline import SYSTEM_PROMPT, Outline


class Run(NamedTuple):
    """Messages that follow each other on both sides."""

    old: int
    new: int
    length: int


class Pair(NamedTuple):
    old: int
    new: int


class Diff(Struct, frozen=True):
    """`old` is a position in the outline, and `new` one in the request."""

    kept: list[Run]
    moved: list[Pair]
    """These are kept too, but have passed other messages."""
    changed: list[Pair]
    """These have the same role and place, and other content."""
    gone: list[int]
    added: list[int]

    @property
    def kept_count(self) -> int:
        return sum(run.length for run in self.kept) + len(self.moved)


class _Stretch(NamedTuple):
    """The messages of both sides between two runs."""

    old: range
    new: range


def all_kept(length: int) -> Diff:
    return Diff([Run(0, 0, length)], [], [], [], [])


def diff(outline: Outline, history: History, stop: int) -> Diff:
    """Compares an outline with the messages before `stop`, which is where the reply to the outline's request stands."""
    old = outline.digests
    new = array("Q", [SYSTEM_PROMPT]) * history.head + history.digests[history.head :]
    whole = _Stretch(range(len(old)), range(stop))
    kept = _runs(old, new, whole)
    stretches = list(_between(kept, whole))
    old_roles = outline.roles
    unmatched_old = [at for stretch in stretches for at in stretch.old]
    moved = _moves(old, unmatched_old, new, [at for stretch in stretches for at in stretch.new])
    # An instruction that always follows the history has moved from the end of the last request to the end of this one.
    last_input = set(range(old_roles.rfind(Role.ASSISTANT) + 1, len(old))) - {pair.old for pair in moved}
    moved += _moves(old, sorted(last_input.intersection(unmatched_old)), new, range(stop + 1, len(new)))

    moved_from = {pair.old for pair in moved}
    moved_to = {pair.new for pair in moved}
    changed: list[Pair] = []
    gone: list[int] = []
    added: list[int] = []
    for stretch in stretches:
        before = [at for at in stretch.old if at not in moved_from]
        after = [at for at in stretch.new if at not in moved_to]
        pairs = dict(_same_places(before, old_roles, after, history.roles))
        changed += (Pair(*pair) for pair in sorted(pairs.items()))
        gone += (at for at in before if at not in pairs)
        added += sorted(set(after).difference(pairs.values()))
    return Diff(kept, moved, changed, gone, added)


def _runs(old: "array[int]", new: "array[int]", whole: _Stretch) -> list[Run]:
    runs = _at_the_ends(old, new, whole)
    for middle in list(_between(runs, whole)):
        anchors = _anchors(old, new, middle)
        runs += anchors
        for stretch in _between(anchors, middle):
            runs += _at_the_ends(old, new, stretch)
    return _joined(sorted(runs))


def _at_the_ends(old: "array[int]", new: "array[int]", stretch: _Stretch) -> list[Run]:
    """The end is matched first, because a client that trims a repetitive chat has dropped its front."""
    before = old[stretch.old.start : stretch.old.stop]
    after = new[stretch.new.start : stretch.new.stop]
    end = _common_length(before[::-1], after[::-1])
    front = _common_length(before[: len(before) - end], after[: len(after) - end])
    runs = Run(stretch.old.start, stretch.new.start, front), Run(stretch.old.stop - end, stretch.new.stop - end, end)
    return [run for run in runs if run.length]


def _common_length(one: "array[int]", other: "array[int]") -> int:
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])


def _anchors(old: "array[int]", new: "array[int]", stretch: _Stretch) -> list[Run]:
    """The most messages that occur once on each side and have kept their order."""
    before = _single(old, stretch.old)
    after = _single(new, stretch.new)
    new_of = {before[digest]: at for digest, at in after.items() if digest in before}
    olds = _longest_rising(new_of)
    news = [new_of[at] for at in olds]
    firsts = [n for n in range(len(olds)) if not n or olds[n] != olds[n - 1] + 1 or news[n] != news[n - 1] + 1]
    return [Run(olds[first], news[first], stop - first) for first, stop in pairwise([*firsts, len(olds)])]


def _single(digests: "array[int]", span: range) -> dict[int, int]:
    """The position of each digest that occurs once in the span, in their order."""
    part = digests[span.start : span.stop].tolist()
    times = Counter(part)
    return {digest: at for at, digest in zip(span, part, strict=True) if times[digest] == 1}


def _longest_rising(numbers: Iterable[int]) -> list[int]:
    """The longest increasing subsequence. `ends[n]` is the lowest end of one that has n + 1 numbers."""
    ends: list[int] = []
    earlier: dict[int, int | None] = {}
    for number in numbers:
        length = bisect_left(ends, number)
        earlier[number] = ends[length - 1] if length else None
        ends[length : length + 1] = [number]
    rising = []
    last = ends[-1] if ends else None
    while last is not None:
        rising.append(last)
        last = earlier[last]
    return rising[::-1]


def _joined(runs: list[Run]) -> list[Run]:
    joined: list[Run] = []
    for run in runs:
        last = joined[-1] if joined else None
        if last and last.old + last.length == run.old and last.new + last.length == run.new:
            joined[-1] = Run(last.old, last.new, last.length + run.length)
        else:
            joined.append(run)
    return joined


def _between(runs: list[Run], whole: _Stretch) -> Iterator[_Stretch]:
    old, new = whole.old.start, whole.new.start
    for run in (*runs, Run(whole.old.stop, whole.new.stop, 0)):
        if old < run.old or new < run.new:
            yield _Stretch(range(old, run.old), range(new, run.new))
        old, new = run.old + run.length, run.new + run.length


def _moves(old: "array[int]", before: Sequence[int], new: "array[int]", after: Sequence[int]) -> list[Pair]:
    """Pairs equal messages among these positions, in their order."""
    free: dict[int, list[int]] = {}
    for at in reversed(after):
        if new[at] not in (0, SYSTEM_PROMPT):
            free.setdefault(new[at], []).append(at)
    return [Pair(at, free[old[at]].pop()) for at in before if free.get(old[at])]


def _same_places(before: list[int], old_roles: bytes, after: list[int], new_roles: bytes) -> Iterator[Pair]:
    """Pairs the messages of a stretch from its end, for as long as their roles agree."""
    olds = (at for at in reversed(before) if old_roles[at] != Role.ASIDE)
    news = (at for at in reversed(after) if new_roles[at] != Role.ASIDE)
    for old, new in zip(olds, news, strict=False):
        if old_roles[old] != new_roles[new]:
            return
        yield Pair(old, new)
