"""Search indexes, which follow their histories: only the messages from the first that changed are indexed again."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from threading import Event, Lock, RLock, Thread
from typing import TypeVar

from transom.history.history import History
from transom.history.items import Role
from transom.lru import Lru
from transom.search.hits import search
from transom.search.index import Hit, Index, Passage
from transom.search.meaning import Vectors
from transom.search.ranking import Scores
from transom.search.recall import recall
from transom.threads import in_thread
from transom.window.recall import Question, as_recalled, passage_tokens

T = TypeVar("T")
Owner = str | int
"""A conversation's id, or the digest of a sender whose conversations are never recognised."""
_Key = tuple[Owner, int]

_HITS = 5
_TYPICAL_INDEX = 256 * 1024
_FORKS_PER_OWNER = 4
# Clients rewrite their newest messages. An index that would have to forget more than these belongs to another fork.
_MOST_FORGOTTEN = 32
_QUICK_BYTES, _BYTES_PER_TOKEN = 16_000, 4


@dataclass
class _Indexed:
    index: Index = field(default_factory=Index)
    head: int = 0
    fingerprints: "array[int]" = field(default_factory=lambda: array("Q"))
    """A digest ignores changes of spacing, which move offsets."""
    vectors: Vectors | None = None
    lock: RLock = field(default_factory=RLock)

    @property
    def size(self) -> int:
        return self.index.size + (self.vectors.size if self.vectors else 0)

    def follow(self, history: History) -> None:
        same = self.unchanged(history)
        if self.vectors:
            self.vectors.truncate(self.index, same)
        try:
            self.index.truncate(same)
            self.index.extend(_transcript(history, at) for at in range(same, len(history)))
        except BaseException:
            self.index = Index()
            self.fingerprints = array("Q")
            self.vectors = None
            raise
        self.head, self.fingerprints = history.head, history.facts.fingerprints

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
    """The methods that use an index block: they wait for any other thread on that history, and index what is new."""

    def __init__(self, cache_bytes: int) -> None:
        self._cache_bytes = cache_bytes
        self._cache: Lru[_Key, _Indexed] = Lru(cache_bytes, _TYPICAL_INDEX)
        self._oversized: Lru[_Key, _Indexed] = Lru(1)
        """The newest index that the cache cannot hold, which would otherwise be made again for every message."""
        self._lock = Lock()
        self._waiting: Lru[Owner, History] = Lru(cache_bytes, _TYPICAL_INDEX)
        """The histories to index ahead. One that loses its place here is indexed when a question needs it."""
        self._preparing: set[Owner] = set()
        """The owner whose history is being indexed ahead, unless that owner has been dropped since."""
        self._wake = Event()
        self._is_closed = False
        # The C allocator keeps a pool for each thread, and each pool that indexes pass through grows to hold them all.
        # An executor would not do, since Python finishes all of an executor's work before it exits.
        self._indexer = Thread(target=self._prepare_waiting, name="transom-index", daemon=True)

    def close(self) -> None:
        self._is_closed = True
        self._waiting.clear()
        self._wake.set()

    def held(self) -> set[str]:
        return {owner for owner in self._owners() if isinstance(owner, str)}

    def drop(self, conversations: Iterable[Owner]) -> None:
        for owner in conversations:
            with self._lock:
                self._waiting.pop(owner)
                self._preparing.discard(owner)
            self._drop_indexes(owner)

    def _drop_indexes(self, owner: Owner) -> None:
        for fork in range(_FORKS_PER_OWNER):
            self._cache.pop((owner, fork))
            self._oversized.pop((owner, fork))

    def clear(self) -> None:
        """Drops the indexes that name no conversation. The others wait for `drop`, as their vectors were paid for."""
        self.drop(self._owners() - self.held())

    def _owners(self) -> set[Owner]:
        with self._lock:
            ahead = self._preparing.union(self._waiting.snapshot())
        return ahead.union(owner for owner, _ in (*self._cache.snapshot(), *self._oversized.snapshot()))

    async def run(self, owner: Owner, history: History, work: Callable[[], T]) -> T:
        """Runs work that needs the index: at once if that is small and no thread has it, or else in a thread."""
        indexed = self._entry(self._key(owner, history))
        if indexed.lock.acquire(blocking=False):
            try:
                wanted = history.weight(history.head, len(history)) * _BYTES_PER_TOKEN
                if max(wanted, indexed.index.text_bytes) <= _QUICK_BYTES:
                    return work()
            finally:
                indexed.lock.release()
        return await in_thread(work)

    def prepare_ahead(self, owner: Owner, history: History, body_bytes: int) -> None:
        """Indexes in a thread, so that the next question does not wait for it."""
        # No thread may start once the main thread has ended, and a host's other threads may go on.
        with self._lock, suppress(RuntimeError):
            if self._indexer.ident is None:
                self._indexer.start()
            self._waiting.put(owner, history, min(body_bytes, self._cache_bytes))
            self._wake.set()

    def _prepare_waiting(self) -> None:
        while not self._is_closed:
            if not self._prepare_oldest():
                self._wake.wait()
                self._wake.clear()

    def _prepare_oldest(self) -> bool:
        """Returns whether a history was waiting."""
        with self._lock:
            if (oldest := next(iter(self._waiting.snapshot().items()), None)) is None:
                return False
            owner, history = oldest
            self._waiting.pop(owner)
            self._preparing.add(owner)
        # The question that needs this index will meet the same error, and report it.
        with suppress(Exception):
            self.prepare(owner, history)
        with self._lock:
            if owner not in self._preparing:
                self._drop_indexes(owner)
            self._preparing.clear()
        return True

    def prepare(self, owner: Owner, history: History) -> None:
        with self._index(owner, history):
            pass

    def search(self, owner: Owner, history: History, window_start: int, query: str) -> list[Hit]:
        # What the model can still see ranks low. In a first window, that is said only of the newest request.
        visible = window_start or max(0, history.roles.rfind(Role.USER))
        with self._index(owner, history) as indexed:
            return search(indexed.index, query, _HITS, visible or None)

    def recall(
        self,
        owner: Owner,
        history: History,
        asked: Question,
        count: Callable[[str], int],
        by_meaning: Scores | None = None,
    ) -> tuple[Passage, ...]:
        @cache
        def tokens_of(passage: Passage) -> int:
            return passage_tokens(history, count, as_recalled(history, passage))

        with self._index(owner, history) as indexed:
            return recall(indexed.index, asked.at, asked.text, asked.in_view, asked.most_tokens, tokens_of, by_meaning)

    def vectors(self, owner: Owner, history: History, model: str) -> Vectors:
        """The index's vectors, in which every passage of the history has one or waits for it."""
        with self._index(owner, history) as indexed:
            if indexed.vectors is None or indexed.vectors.model != model:
                indexed.vectors = Vectors(model)
            for at in range(indexed.vectors.messages, len(history)):
                indexed.vectors.read(indexed.index, history.load(at))
            return indexed.vectors

    def _key(self, owner: Owner, history: History) -> _Key:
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
    def _index(self, owner: Owner, history: History) -> Iterator[_Indexed]:
        # A history that still waits is older, and would take the newest messages and their vectors out again.
        self._waiting.pop(owner)
        indexed = self._entry(key := self._key(owner, history))
        with indexed.lock:
            indexed.follow(history)
            size = indexed.size
            if size > self._cache_bytes:
                self._oversized.put(key, indexed)
            else:
                self._oversized.pop(key)
            self._cache.put(key, indexed, size)
            yield indexed


def _transcript(history: History, at: int) -> tuple[str, Role]:
    return history.load(at).transcript() if at >= history.head else "", Role(history.roles[at])
