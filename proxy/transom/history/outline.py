"""The outline of a request: the role, digest and id of each of its messages. It holds no text.

A step stores its outline as pieces, most of which are copied from its parent's. So an ordinary request stores only its
new messages.
"""

import struct
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from itertools import starmap
from typing import NamedTuple

from transom.history.items import Item, Role

SYSTEM_PROMPT = 2
"""The digest of each leading system message. The diff must not see it change, as it is compared apart."""

# This layout is part of the store's format. The columns below are read from it by their offsets.
_LAYOUT = struct.Struct("<QIIIBB?x")
_CHARACTERS_PER_TOKEN = 4

Piece = tuple[int, int] | bytes
"""A range of the parent's entries, or entries of its own."""


class Author(IntEnum):
    PERSON = 0
    """A user message with text that somebody typed, or with only an image or a file."""
    CLIENT = 1
    """What the program adds: system messages, tool results, its own blocks, and examples of replies."""
    MODEL = 2
    """A reply that Transom delivered."""
    UNKNOWN = 3
    """A reply that came with a conversation which began elsewhere."""


class OutlineEntry(NamedTuple):
    digest: int
    id: int
    core: int
    """A short digest of the message without the blocks that a known client adds."""
    size: int
    """The `size_of` a tool message, and 0 for any other."""
    role: int
    author: int
    is_tool_message: bool
    """It holds calls or results."""

    @property
    def is_compared(self) -> bool:
        """Reasoning items and the system prompt may come and go without changing the history."""
        return self.role != Role.ASIDE and self.digest != SYSTEM_PROMPT

    @property
    def is_real_reply(self) -> bool:
        return self.author in (Author.MODEL, Author.UNKNOWN)


def size_of(item: Item) -> int:
    """The characters of what a message says. Ids and names are left out, since their lengths differ between APIs."""
    size = len(item.text.strip())
    for call in item.calls:
        size += len(call.arguments.strip())
    for result in item.results:
        size += len(result.text.strip())
    for _, tokens in item.media:
        size += _CHARACTERS_PER_TOKEN * tokens
    return min(size, 0xFFFFFFFF)


def packed(entries: Iterable[OutlineEntry]) -> bytes:
    return b"".join(starmap(_LAYOUT.pack, entries))


class Outline:
    """Its entries lie in one run of bytes, so that copying it or reading a column runs in C."""

    __slots__ = ("data",)

    def __init__(self, data: bytes = b"") -> None:
        self.data = data

    def __len__(self) -> int:
        return len(self.data) // _LAYOUT.size

    def __getitem__(self, position: int) -> OutlineEntry:
        return OutlineEntry._make(_LAYOUT.unpack_from(self.data, position * _LAYOUT.size))

    @property
    def digests(self) -> "array[int]":
        return array("Q", self.data)[::3]

    @property
    def ids(self) -> Sequence[int]:
        return array("I", self.data)[2::6]

    @property
    def roles(self) -> bytes:
        return self.data[20 :: _LAYOUT.size]

    def followed_by(self, pieces: Iterable[Piece]) -> "Outline":
        """The outline of a child step that has these pieces."""
        data, size = self.data, _LAYOUT.size
        parts = [piece if isinstance(piece, bytes) else data[piece[0] * size : piece[1] * size] for piece in pieces]
        return Outline(b"".join(parts))

    def seeded_replies(self) -> int:
        """The number of assistant messages that stand before the first real reply, as examples."""
        number = 0
        for position in range(len(self)):
            entry = self[position]
            if entry.is_real_reply:
                break
            number += entry.role == Role.ASSISTANT
        return number


class StoredOutline(NamedTuple):
    base: int
    """The step whose outline the pieces copy from, or 0 if they are the whole outline."""
    pieces: list[Piece]


def rebuilt(step: int, stored: Mapping[int, StoredOutline], known: Callable[[int], Outline | None]) -> Outline | None:
    """A step's outline, from its own and its ancestors' pieces. None if they reach no whole or known outline."""
    newest_first = []
    while (outline := known(step) if step else Outline()) is None:
        if step not in stored:
            return None
        step, pieces = stored[step]
        newest_first.append(pieces)
    for pieces in reversed(newest_first):
        outline = outline.followed_by(pieces)
    return outline
