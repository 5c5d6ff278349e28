"""The part of a step by which it is recognised, and where the replies that it lists stand in a later history."""

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from transom.history.history import History
from transom.history.items import Item, Role

TELLING_LENGTH = 400
"""Replies of this many characters together do not come twice by chance."""
LONGEST_SEEDED = 80
"""A reply no longer than this may be a client's own "Ok.", even if the model once said the same."""
_FEWEST_LISTED, _MOST_LISTED = 8, 64
_REACH = 64
_PACKED = struct.Struct("<IIHH")
_LARGEST_SHORT = 0xFFFF


class Lineage(Struct, frozen=True, array_like=True, gc=False):
    """What a later request must show in order to continue a step.

    It is stored as an array, so fields may only be added at its end. The first release wrote none after `delivered`.
    """

    at: int
    span: int
    echo: int
    history: int
    """The digest of the history with the reply."""
    system: int
    head: int
    """The digest of the leading system messages alone."""
    session: int
    first: int
    """The digest of the first message after the system prompt."""
    recent: tuple[int, ...]
    """Short digests of the assistant messages before the reply. Only the first release wrote them."""
    depth: int
    delivered: int
    """The characters of the replies of this line that its history is known to hold, with its own."""
    tenant: int = 0
    first_user: int = 0
    """The digest of the first user message."""
    length: int = 0
    """The characters of the reply."""
    listed: bytes = b""
    """The line's newest replies before this one, as `pack` writes them."""
    origin: int = 0
    """The digest of the line's first reply."""
    origin_at: int = 0
    trimmed: bool = False
    """The client has dropped the front of its history at some point of this line."""
    provisional: int | None = None
    """Set while the store could not be asked for a better parent: the id of the step that was taken, or 0 for none."""


class Listed(NamedTuple):
    """A reply that Transom delivered. Seeded assistant turns are never listed, so they may come, go and move."""

    at: int
    """The index of its last assistant message."""
    digest: int
    following: int
    """A short digest of the user messages between it and the next reply."""
    length: int


class Echoes(NamedTuple):
    """What a history holds of a line's replies."""

    echo: range
    """Where the step's own reply stands."""
    found: list[tuple[Listed, Listed]]
    """Each as it was and as it is now, newest first."""
    gaps: int
    """The listed replies that are missing between two that were found."""
    lost: int
    """The listed replies that are missing before the oldest that was found."""
    origin_at: int | None
    length: int
    """The characters of those that were found, and of the step's own reply."""
    trimmed: bool
    """The client has dropped the front of its history since that step."""

    @property
    def agreeing(self) -> list[bool]:
        """For each reply, whether the same user messages follow it."""
        return [then.following == now.following for then, now in self.found]


def first_digest(history: History) -> int:
    return history.digests[history.head] if history.head < len(history) else 0


def length_of(reply: Iterable[Item]) -> int:
    said = [item for item in reply if item.role == Role.ASSISTANT]
    return sum([len(item.text) for item in said]) + sum([len(call.arguments) for item in said for call in item.calls])


def listing(history: History, at: int, stop: int, length: int) -> Listed:
    """The reply that ends at `at`, where the next one is at `stop`."""
    following = history.digest_of(history.backwards(Role.USER, stop, at)) & _LARGEST_SHORT
    return Listed(at, history.digests[at] >> 32, following, min(length, _LARGEST_SHORT))


def pack(newest: Sequence[Listed], older: bytes = b"") -> bytes:
    """Lists as many replies as are still telling when the longest of them is deleted."""
    packed = b"".join([_PACKED.pack(*reply) for reply in newest]) + older
    total = longest = 0
    for number, (_, _, _, length) in enumerate(_PACKED.iter_unpack(packed), 1):
        total += length
        longest = length if length > longest else longest
        if number == _MOST_LISTED or (number >= _FEWEST_LISTED and total - longest >= TELLING_LENGTH):
            return packed[: number * _PACKED.size]
    return packed


def find_echoes(lineage: Lineage, history: History, echo: range) -> Echoes:
    """Works back from the step's own reply at `echo`, and looks for each listed reply near where it should be."""
    digests, found = history.digests, []
    shift, stop, gaps, lost = echo.start - lineage.at, echo.start, 0, 0
    for then in map(Listed._make, _PACKED.iter_unpack(lineage.listed)):
        at: int | None = (expected := then.at + shift)
        if not (0 <= expected < stop and digests[expected] >> 32 == then.digest):
            nearby = history.backwards(Role.ASSISTANT, stop, max(0, expected - _REACH))
            same = [index for index in nearby if digests[index] >> 32 == then.digest]
            at = min(same, key=lambda index: abs(index - expected), default=None)
        if at is None:
            lost += 1
            continue
        found.append((then, listing(history, at, stop, then.length)))
        shift, stop, gaps, lost = at - then.at, at, gaps + lost, 0
    front = digests[: min(echo.stop, lineage.origin_at + _REACH)]
    origin_at = front.index(lineage.origin) if lineage.origin and lineage.origin in front else None
    front_is_gone = origin_at is None if lineage.origin else first_digest(history) != lineage.first
    length = lineage.length + sum(then.length for then, _ in found)
    return Echoes(echo, found, gaps, lost, origin_at, length, front_is_gone and echo.start < lineage.at)
