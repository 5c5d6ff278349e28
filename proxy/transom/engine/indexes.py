"""Search indexes, which follow their histories: only the messages from the first that changed are indexed again."""

import time
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from threading import Lock, RLock, Thread
from typing import TypeVar

from transom.history.history import History
from transom.history.items import Role
from transom.lru import Lru
from transom.search.hits import search
from transom.search.index import Hit, Index, Passage
from transom.search.recall import recall
from transom.threads import in_thread
from transom.window.recall import Question, passage_tokens

T = TypeVar("T")
_Key = tuple[int, int]

_HITS = 5
_TYPICAL_INDEX = 256 * 1024
_FORKS_PER_OWNER = 4
# Clients rewrite their newest messages. An index that would have to forget more than these belongs to another fork.
_MOST_FORGOTTEN = 32
_BYTES_AT_ONCE = 8000
_QUICK_TOKENS, _BYTES_PER_TOKEN = 4000, 4


@dataclass
class _Indexed:
    index: Index = field(default_factory=Index)
    head: int = 0
    fingerprints: "array[int]" = field(default_factory=lambda: array("Q"))
    """A digest ignores changes of spacing, which move offsets."""
    lock: RLock = field(default_factory=RLock)

    def backlog(self, history: History) -> int:
        """About how many tokens would have to be indexed or forgotten."""
        index, same = self.index, self.unchanged(history)
        stale = len(index.text) - index.span(same).start if same < len(index) else 0
        return history.weight(max(same, history.head), len(history)) + stale // _BYTES_PER_TOKEN

    def unchanged(self, history: History) -> int:
        """How many messages still stand. System prompts are not indexed, so one that changes costs nothing."""
        old, new, head = self.fingerprints, history.facts.fingerprints, history.head
        if head != self.head:
            return 0
        shared = min(len(old), len(new))
        if old[head:shared] == new[head:shared]:
            return shared
        return bisect_left(range(shared), True, head, key=lambda last: old[head : last + 1] != new[head : last + 1])


class Indexes:
    """`search`, `recall` and `prepare` block: they wait for any other thread on that history, and index what is new.

    An `owner` stands for a conversation.
    """

    def __init__(self, cache_bytes: int) -> None:
        self._cache_bytes = cache_bytes
        self._cache: Lru[_Key, _Indexed] = Lru(cache_bytes, _TYPICAL_INDEX)
        self._oversized: Lru[_Key, _Indexed] = Lru(1)
        """The newest index that the cache cannot hold, which would otherwise be made again for every message."""
        self._lock = Lock()

    def clear(self) -> None:
        self._cache.clear()
        self._oversized.clear()

    async def run(self, owner: int, history: History, work: Callable[[], T]) -> T:
        """Runs work that needs the index: at once if little has changed and no thread has it, or else in a thread."""
        indexed = self._entry(self._key(owner, history))
        if indexed.lock.acquire(blocking=False):
            try:
                if indexed.backlog(history) <= _QUICK_TOKENS:
                    return work()
            finally:
                indexed.lock.release()
        return await in_thread(work)

    def prepare_ahead(self, owner: int, history: History) -> None:
        """Indexes in a thread, so that the next question does not wait for it."""
        Thread(target=self.prepare, args=(owner, history), daemon=True).start()

    def prepare(self, owner: int, history: History) -> None:
        with self._index(owner, history):
            pass

    def search(self, owner: int, history: History, window_start: int, query: str) -> list[Hit]:
        # What the model can still see ranks low. In a first window, that is said only of the newest request.
        visible = window_start or max(0, history.roles.rfind(Role.USER))
        with self._index(owner, history) as index:
            return search(index, query, cache(lambda at: history.load(at).transcript()), _HITS, visible or None)

    def recall(self, owner: int, history: History, asked: Question, count: Callable[[str], int]) -> tuple[Passage, ...]:
        @cache
        def tokens_of(passage: Passage) -> int:
            return passage_tokens(history, count, passage.index, passage.start, passage.stop)

        with self._index(owner, history) as index:
            return recall(index, asked.at, asked.text, asked.in_view, asked.most_tokens, tokens_of)

    def _key(self, owner: int, history: History) -> _Key:
        """The owner's index that this history goes on from. Failing that a free one, or else the shortest."""
        keys = [(owner, fork) for fork in range(_FORKS_PER_OWNER)]
        held = {key: indexed for key in keys if (indexed := self._oversized.get(key) or self._cache.get(key))}
        same = {key: indexed.unchanged(history) for key, indexed in held.items()}
        if followed := [key for key in held if len(held[key].fingerprints) - same[key] <= _MOST_FORGOTTEN]:
            return max(followed, key=same.__getitem__)
        return min(keys, key=lambda key: len(held[key].fingerprints) if key in held else -1)

    def _entry(self, key: _Key) -> _Indexed:
        with self._lock:
            if (indexed := self._oversized.get(key) or self._cache.get(key)) is None:
                self._cache.put(key, indexed := _Indexed())
            return indexed

    @contextmanager
    def _index(self, owner: int, history: History) -> Iterator[Index]:
        indexed = self._entry(key := self._key(owner, history))
        with indexed.lock:
            index, same = indexed.index, indexed.unchanged(history)
            # If loading a message fails, the next call must not take the rest for indexed.
            indexed.head, indexed.fingerprints = history.head, indexed.fingerprints[:same]
            index.truncate(same)
            pause_at = len(index.text) + _BYTES_AT_ONCE
            for at in range(same, len(history)):
                index.add(history.load(at).transcript() if at >= history.head else "", Role(history.roles[at]))
                if len(index.text) > pause_at:
                    pause_at = len(index.text) + _BYTES_AT_ONCE
                    time.sleep(0)  # This hands the interpreter to the event loop, if it is waiting.
            indexed.fingerprints = history.facts.fingerprints
            self._oversized.put(key, indexed) if index.size > self._cache_bytes else self._oversized.pop(key)
            self._cache.put(key, indexed, index.size)
            yield index
