"""Memories: which conversations each one has, and their archives and index in this process.

A request that uses a memory first asks the store which conversations it has now. So what has been forgotten or edited
is out at once, whichever process did that.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Lock

from transom.history.archive import ArchivedLine, Quote, item_from
from transom.history.items import Role
from transom.lru import Lru
from transom.search.memory import Found, MemoryIndex, remembered
from transom.store.archive import Head, heads_in, read_line
from transom.store.store import Store
from transom.window.quoting import memory_id

MOST_CONVERSATIONS = 5000
_HITS = 5
_TYPICAL_MEMORY = 256 * 1024
# A memory holds each text in its line and in its index, and SQLite's own part of the index is at most as large again.
_COPIES = 3


@dataclass
class _Held:
    lines: dict[str, ArchivedLine] = field(default_factory=dict)
    index: MemoryIndex = field(default_factory=MemoryIndex)
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)
    """It guards `lines`, on the store's loop."""
    searching: Lock = field(default_factory=Lock)
    """It guards `index`."""

    @property
    def conversations(self) -> list[str]:
        return [*self.lines, *self.index.conversations]


@dataclass(frozen=True)
class Memory:
    """The other conversations of one request's memory, as they stand now. The methods that search block."""

    lines: dict[str, ArchivedLine]
    _hidden: Set[str]
    _held: _Held

    def search(self, query: str) -> list[Found]:
        with self._index() as index:
            return index.search(query, _HITS, self._hidden)

    def recall(
        self, exchange: Sequence[tuple[str, Role]], shown: Iterable[Quote], most: int, tokens_of: Callable[[Found], int]
    ) -> list[Found]:
        with self._index() as index:
            return index.recall(exchange, shown, self._hidden, most, tokens_of)

    def read(self, wanted: int) -> Found | None:
        """The message that has this `memory_id`."""
        for conversation, line in self.lines.items():
            own_id = wanted - memory_id(conversation, 0)
            for message in filter(None, (line.messages.get(own_id), *line.notes)):
                if message.id == own_id:
                    quote = Quote(conversation, own_id, message.key, 0, 0, message.day)
                    return Found(quote, remembered(item_from(line.texts[message.key])))
        return None

    @contextmanager
    def _index(self) -> Iterator[MemoryIndex]:
        held = self._held
        with held.searching:
            if held.index.is_worn:
                held.index = MemoryIndex()
            try:
                held.index.follow(self.lines, self._hidden)
            except BaseException:
                held.index = MemoryIndex()
                raise
            yield held.index


class Memories:
    def __init__(self, store: Store, cache_bytes: int) -> None:
        self._store = store
        self._cache: Lru[str, _Held] = Lru(cache_bytes, _TYPICAL_MEMORY)
        self.most_bytes = cache_bytes // _COPIES
        """The newest conversations of a memory are searched, as far as their sizes add up to no more than this."""

    def held(self) -> list[str]:
        return [name for held in self._cache.snapshot().values() for name in held.conversations]

    def drop(self, conversations: Set[str]) -> None:
        """A memory that held one of them is loaded again when it is next used."""
        for name, held in self._cache.snapshot().items():
            if not conversations.isdisjoint(held.conversations):
                self._cache.pop(name)

    async def open(self, name: str, conversation: str, session: int, only: Set[str] | None = None) -> Memory | None:
        """The memory as one of its conversations may read it, or None while the store is down.

        With `only`, no other conversations are read, and the result is not for searching.
        """
        return await self._store.attempt(lambda: self._open(name, conversation, session, only))

    async def _open(self, name: str, conversation: str, session: int, only: Set[str] | None) -> Memory:
        fetch = self._store.tables.database.fetch
        heads = _newest(_main_lines(await heads_in(fetch, name, MOST_CONVERSATIONS)), self.most_bytes)
        # Another conversation in the same session is an earlier form of this one, whose first message was edited.
        hidden = {one.conversation for one in heads if one.conversation == conversation or one.session == session != 0}
        held = self._cache.get(name) or _Held()
        self._cache.put(name, held, _COPIES * sum(one.size for one in heads))
        wanted = [one for one in heads if one.conversation not in hidden and (only is None or one.conversation in only)]
        lines = {}
        async with held.reading:
            for gone in held.lines.keys() - {one.conversation for one in heads}:
                del held.lines[gone]
            for head in wanted:
                line = held.lines.get(head.conversation)
                if line is None or line.step != head.step:
                    line = await read_line(fetch, head.conversation, head.step, line)
                if line is not None:
                    lines[head.conversation] = held.lines[head.conversation] = line
        return Memory(lines, hidden, held)


def _main_lines(heads: list[Head]) -> list[Head]:
    """A random session is one conversation to its client, so only one of those that Transom saw in it counts."""
    in_order = sorted((one for one in heads if one.session), key=lambda one: (one.claim, one.step))
    main = {one.session: one for one in in_order}
    return [one for one in heads if main.get(one.session, one) is one]


def _newest(heads: list[Head], most_bytes: int) -> list[Head]:
    fitting = []
    for head in heads:
        if head.size <= most_bytes:
            fitting.append(head)
            most_bytes -= head.size
    return fitting
