"""A body in the pieces in which it arrived. Joining a long one would cost more than all else that is done with it."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

# Smaller pieces cost more to walk than to join.
_LEAST_MEAN_PIECE = 48 * 1024


class Rope:
    __slots__ = ("_offsets", "pieces")

    def __init__(self, pieces: Sequence[bytes]) -> None:
        if len(pieces) != 1 and sum(map(len, pieces)) <= _LEAST_MEAN_PIECE * len(pieces):
            pieces = [b"".join(pieces)]
        self.pieces = pieces
        self._offsets = [0, *accumulate(map(len, pieces))]

    def __len__(self) -> int:
        return self._offsets[-1]

    def __bytes__(self) -> bytes:
        return b"".join(self.pieces)

    def __contains__(self, part: bytes) -> bool:
        return part in bytes(self)

    def views(self, start: int, stop: int) -> list[memoryview]:
        offsets, views = self._offsets, []
        for number in range(bisect_right(offsets, start) - 1, len(self.pieces)):
            if (offset := offsets[number]) >= stop:
                break
            views.append(memoryview(self.pieces[number])[max(0, start - offset) : stop - offset])
        return views

    def part(self, start: int, stop: int) -> bytes | memoryview:
        number = bisect_right(self._offsets, start) - 1
        offset = self._offsets[number]
        if number < len(self.pieces) and stop <= self._offsets[number + 1]:
            return memoryview(self.pieces[number])[start - offset : stop - offset]
        return b"".join(self.views(start, stop))

    def agrees(self, other: "Rope", start: int, stop: int) -> bool:
        """Whether both have the same bytes from `start` to `stop`."""
        if stop > min(len(self), len(other)):
            return False
        for number in range(bisect_right(self._offsets, start) - 1, len(self.pieces)):
            if start >= stop:
                break
            for view in other.views(start, min(stop, self._offsets[number + 1])):
                # Unlike comparing two views, this runs at the speed of memory.
                if not self.pieces[number].startswith(view, start - self._offsets[number]):
                    return False
                start += len(view)
        return True
