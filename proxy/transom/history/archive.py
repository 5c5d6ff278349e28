"""The archive of a line: the text of each message that it has had, less what a person has edited or deleted.

Texts are stored under a hash of their content, once for each conversation. Each step stores only its `Changes`, which
give ids to texts or take them away. A line's archive is the sum of its steps' changes, so a fork has its own.
These structures, as MessagePack, are part of the store's format.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import msgspec
from msgspec import Struct

from transom.history.canonical import digest
from transom.history.items import Call, Item, Result, Role


class Extent(IntEnum):
    """How much of a step's line is in the archive."""

    NOTHING = 0
    REQUEST = 1
    """It has what the step's request has, and its reply."""
    MORE = 2
    """It also has text that the client no longer sends."""


class Archived(Struct, frozen=True, array_like=True, gc=False):
    """One message of a line."""

    id: int
    key: int
    """The hash of its text."""
    digest: int
    """The digest that outlines have for it."""
    day: int
    """The date on which Transom first saw it, as an ordinal."""


class Changes(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """What one step does to its parent's archive."""

    added: tuple[Archived, ...] = ()
    withdrawn: tuple[int, ...] = ()
    """The ids that lose their text. `added` may give them another."""
    erased: tuple[int, ...] = ()
    """The digests of edited messages. A client that trims may have sent one twice, so it goes under any id."""
    notes: tuple[Archived, ...] | None = None
    """All of the line's notes and handoffs, if any has changed."""


class Quote(Struct, frozen=True, array_like=True, gc=False):
    """A piece of an archived message that a window shows, by its offsets in the message's transcript."""

    conversation: str
    """This is empty for the line's own archive."""
    id: int
    key: int
    start: int
    stop: int
    day: int
    """The date that it was shown with, or 0."""

    @property
    def source(self) -> tuple[str, int]:
        return self.conversation, self.key


class _Text(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """What is stored of an `Item`. It has no reasoning, and of media only their kinds."""

    role: Role
    blocks: tuple[str, ...]
    calls: tuple[Call, ...] = ()
    results: tuple[Result, ...] = ()
    name: str = ""
    enclosed: str = ""
    attachments: tuple[str, ...] = ()


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Text).decode


def stored_text(item: Item) -> tuple[int, bytes]:
    """The key and the bytes under which a message is stored."""
    blocks = tuple(filter(None, item.blocks))
    if "\n".join(blocks) != item.text:
        blocks = (item.text[item.thought_length :],)
    data = _encode(_Text(item.role, blocks, item.calls, item.results, item.name, item.enclosed, item.attachments))
    return digest(data), data


def item_from(data: bytes) -> Item:
    text = _decode(data)
    return Item(
        text.role,
        "\n".join(text.blocks),
        text.calls,
        text.results,
        blocks=text.blocks if len(text.blocks) > 1 else (),
        name=text.name,
        enclosed=text.enclosed,
        attachments=text.attachments,
    )


class ArchivedLine(NamedTuple):
    """The archive of a line as it stands after one step. It never changes."""

    step: int = 0
    messages: Mapping[int, Archived] = {}
    """The key of this mapping is a message's id."""
    notes: tuple[Archived, ...] = ()
    texts: Mapping[int, bytes] = {}
    """The stored text under each `Archived.key`."""
    text_bytes: int = 0

    def item(self, message_id: int) -> Item | None:
        message = self.messages.get(message_id)
        return item_from(self.texts[message.key]) if message else None

    def find(self, message_id: int, key: int) -> Archived | None:
        """The message or note with this text, if the line still has it. Its id may have changed."""
        if (message := self.messages.get(message_id)) and message.key == key:
            return message
        return next((one for one in (*self.notes, *self.messages.values()) if one.key == key), None)

    def after(self, step: int, steps: Sequence[Changes]) -> "ArchivedLine":
        """The line after these changes, which are oldest first. `with_texts` brings the texts that they name."""
        erased: set[int] = set()
        standing = []
        for changes in reversed(steps):
            standing.append([one for one in changes.added if one.digest not in erased])
            erased.update(changes.erased)
        messages = dict(self.messages)
        if erased:
            messages = {one.id: one for one in messages.values() if one.digest not in erased}
        notes = self.notes
        for changes, added in zip(steps, reversed(standing), strict=True):
            for message_id in changes.withdrawn:
                messages.pop(message_id, None)
            messages.update((one.id, one) for one in added)
            notes = notes if changes.notes is None else changes.notes
        return self._replace(step=step, messages=messages, notes=notes)

    def missing_keys(self) -> set[int]:
        return {one.key for one in (*self.messages.values(), *self.notes)} - self.texts.keys()

    def with_texts(self, texts: Iterable[tuple[int, bytes]]) -> "ArchivedLine":
        new = {key: data for key, data in texts if key not in self.texts}
        return self._replace(texts={**self.texts, **new}, text_bytes=self.text_bytes + sum(map(len, new.values())))
