"""The messages that a client sent, seen through facts that are worked out once for each."""

import struct
from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate, islice, product
from typing import Any, NewType, TypeVar

from transom.history.canonical import extend
from transom.history.days import Days, earlier_day
from transom.history.items import Item, Role
from transom.lru import Lru

T = TypeVar("T")

SIGNED, REFERS_BACK = 1, 2
_MOST_STANDING = 16
_REPLYING = bytes([Role.ASSISTANT, Role.ASIDE])
_TWO_REPLYING = frozenset(map(bytes, product(_REPLYING, repeat=2)))
# `HistoryFacts.plus` reads its columns from this layout by their offsets.
_LAYOUT = struct.Struct("=QQQB?B?4x")

MessageFacts = NewType("MessageFacts", bytes)


def message_facts(
    role: Role, digest: int, weight: int, fingerprint: int, calling: bool, signed: int = 0, marked: bool = False
) -> MessageFacts:
    """`fingerprint` is a hash of the message's exact bytes, and `marked` says that it holds a cache marker.

    `signed` is SIGNED, else REFERS_BACK, else 0.
    """
    return MessageFacts(_LAYOUT.pack(digest, weight, fingerprint, role, calling, signed, marked))


class HistoryFacts:
    """The facts of a history in columns, so that growing it is a copy and scanning it runs in C."""

    __slots__ = ("calling", "chain", "digests", "fingerprints", "head", "marked", "roles", "signed", "weights")

    def __init__(self) -> None:
        self.roles = self.calling = self.signed = self.marked = b""
        self.digests = array("Q")
        self.fingerprints = array("Q")
        self.head = 0
        """The number of leading system messages."""
        self.chain = array("Q", [0])
        """`chain[i]` is the digest of the messages from the head up to `i`."""
        self.weights = array("Q", [0])
        """`weights[i]` is the weight of the messages before `i`."""

    def plus(self, facts: list[MessageFacts]) -> "HistoryFacts":
        if not facts:
            return self
        data = b"".join(facts)
        numbers = array("Q", data)
        digests, weights = numbers[0::4], numbers[1::4]
        new = HistoryFacts.__new__(HistoryFacts)
        new.digests = self.digests + digests
        new.fingerprints = self.fingerprints + numbers[2::4]
        new.roles = self.roles + data[24::32]
        new.calling = self.calling + data[25::32]
        new.signed = self.signed + data[26::32]
        new.marked = self.marked + data[27::32]
        new.head = len(new.roles) - len(new.roles.lstrip(bytes([Role.SYSTEM, Role.STANDING])))
        in_head = max(0, new.head - len(self.roles))
        chained = [0] * in_head + digests[in_head:].tolist()
        new.chain = self.chain + array("Q", accumulate(chained, extend, initial=self.chain[-1]))[1:]
        new.weights = self.weights + array("Q", accumulate(weights, initial=self.weights[-1]))[1:]
        return new

    def before(self, stop: int) -> "HistoryFacts":
        new = HistoryFacts.__new__(HistoryFacts)
        new.roles, new.calling = self.roles[:stop], self.calling[:stop]
        new.signed, new.marked = self.signed[:stop], self.marked[:stop]
        new.digests, new.fingerprints = self.digests[:stop], self.fingerprints[:stop]
        new.chain, new.weights = self.chain[: stop + 1], self.weights[: stop + 1]
        new.head = min(self.head, stop)
        return new


class History:
    """A reply is a run of assistant messages and asides. Windows begin only where one does."""

    def __init__(
        self, facts: HistoryFacts, load: Callable[[int], Item], loaded: dict[int, Item], derived: Lru[Hashable, Any]
    ) -> None:
        self.facts = facts
        self.roles = facts.roles
        self.digests = facts.digests
        self.chain = facts.chain
        self.head = facts.head
        self.load = load
        self._loaded = loaded
        self._derived = derived
        self._ids: Sequence[int] | None = None
        self._next_id = len(self.roles)
        self._positions: dict[int, int] = {}
        self.days: Days = ()
        """Like the ids, these are set once the conversation is known."""
        self.quoted: dict[tuple[str, int], Item] = {}
        """The archived messages that its window quotes, each under its `Quote.source`."""

    def __len__(self) -> int:
        return len(self.roles)

    def __getitem__(self, index: int) -> Item:
        item = self._loaded.get(index)
        if item is None:
            item = self._loaded[index] = self.load(index)
        return item

    def peek(self, index: int) -> Item:
        """Like indexing, for a scan: a message that is decoded here is not kept in memory."""
        return self._loaded.get(index) or self.load(index)

    def derived(self, derive: Callable[["History", int], T], index: int, size: int) -> T:
        """What `derive` makes of one message, in about `size` bytes. Later requests with that message reuse it."""
        key = derive, index, self.facts.fingerprints[index]
        known: T | None = self._derived.get(key)
        if known is None:
            known = derive(self, index)
            self._derived.put(key, known, 300 + size)
        return known

    def renumber(self, ids: Sequence[int], next_id: int) -> None:
        """Gives the messages their ids, once the conversation is known. Until then each id is a position."""
        self._ids = ids
        self._next_id = next_id
        self._positions = dict(zip(ids, range(len(ids)), strict=True))

    @property
    def is_renumbered(self) -> bool:
        return self._ids is not None

    def id_of(self, index: int) -> int:
        """Past the end of the history, it is the id that a message will get there."""
        if self._ids is None:
            return index
        return self._ids[index] if index < len(self) else self._next_id + index - len(self)

    def position_of(self, message_id: int) -> int | None:
        if self._ids is None:
            return message_id if 0 <= message_id < len(self) else None
        return self._positions.get(message_id)

    def earlier_day(self, index: int) -> int:
        """The day on which Transom first saw a message, or 0 if that is today or unknown."""
        return earlier_day(self.days, self.id_of(index))

    def is_reply(self, index: int) -> bool:
        return 0 <= index < len(self.roles) and self.roles[index] in _REPLYING

    def backwards(self, role: Role, stop: int, start: int = 0) -> Iterator[int]:
        while (stop := self.roles.rfind(role, start, stop)) >= 0:
            yield stop

    def reply_before(self, stop: int) -> range | None:
        """The newest reply that has an assistant message before `stop`."""
        start = self.roles.rfind(Role.ASSISTANT, 0, stop)
        if start < 0:
            return None
        while self._joins_next(start - 1):
            start -= 1
        return self.reply_from(start)

    def waits_at(self, stop: int) -> bool:
        """Whether the provider would refuse text after this many messages."""
        last = self.roles.rfind(Role.ASSISTANT, 0, stop)
        return last >= 0 and (self[last].waits or self.runs_program_at(stop))

    def runs_program_at(self, stop: int) -> bool:
        """Whether a program of the model's is paused after this many messages."""
        reply = self.reply_before(stop)
        return reply is not None and self.has_calls(reply) and any(self[at].in_program for at in reply)

    def unbroken(self, reply: range) -> range:
        """A reply with all that it continues: a provider's own tool, or a program, may run across several replies."""
        start = reply.start
        while self.waits_at(start) and (earlier := self.reply_before(start)):
            start = earlier.start
        return range(start, reply.stop)

    def unbroken_before(self, stop: int) -> range | None:
        """The newest reply before `stop`, with all that it continues. A window may begin where this does."""
        reply = self.reply_before(stop)
        return reply and self.unbroken(reply)

    def reply_from(self, start: int) -> range:
        last = start
        while self._joins_next(last):
            last += 1
        return range(start, last + 1)

    def pinned_before(self, stop: int) -> list[int]:
        standing = {*islice(self.backwards(Role.STANDING, stop, self.head), _MOST_STANDING)}
        standing |= {self.roles.find(Role.STANDING, self.head, stop), self.roles.rfind(Role.PINNED, 0, stop)}
        return sorted(standing - {-1})

    def has_calls(self, reply: range) -> bool:
        return self.facts.calling.find(1, reply.start, reply.stop) >= 0

    def echo_from(self, start: int, span: int) -> range:
        """Where a reply of `span` assistant messages stands. An aside after the last of them may be the client's."""
        stop = start
        while span and self.is_reply(stop):
            span -= self.roles[stop] == Role.ASSISTANT
            stop += 1
        return range(start, stop)

    def echo_around(self, index: int, span: int) -> range:
        """Where a reply of `span` assistant messages stands, given the index of one of them."""
        start, seen = index, 1
        while self.is_reply(start - 1) and (seen < span or self.roles[start - 1] == Role.ASIDE):
            start -= 1
            seen += self.roles[start] == Role.ASSISTANT
        return self.echo_from(start, span)

    def digest_of(self, indexes: Iterable[int]) -> int:
        chain = 0
        for index in indexes:
            chain = extend(chain, self.digests[index])
        return chain

    @property
    def head_digest(self) -> int:
        return self.digest_of(range(self.head))

    def weight(self, start: int, stop: int) -> int:
        return self.facts.weights[stop] - self.facts.weights[start]

    def _joins_next(self, index: int) -> bool:
        """Two plain messages in a row are two replies, unless they may share a reasoning item."""
        if self.roles[index : index + 2] not in _TWO_REPLYING:
            return False
        return (
            any(self.facts.calling[index : index + 2]) or self.roles.find(Role.ASIDE, max(0, index - 8), index + 2) >= 0
        )
