"""Search indexes, which follow their histories: only the messages from the first that changed are indexed again."""

import time
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from threading import Lock, Thread

from transom.history.history import History
from transom.history.items import Role
from transom.lru import Lru
from transom.search.hits import search
from transom.search.index import Hit, Index, Passage
from transom.search.recall import InView, recall

_HITS = 5
_KEY_MESSAGES = 4
_QUICK_TOKENS = 4000


@dataclass
class _Indexed:
    index: Index = field(default_factory=Index)
    head: int = 0
    fingerprints: "array[int]" = field(default_factory=lambda: array("Q"))
    """A digest ignores changes of spacing, which move offsets."""
    lock: Lock = field(default_factory=Lock)

    def unchanged(self, history: History) -> int:
        """How many messages still stand. System prompts are not indexed, so one that changes costs nothing."""
        old, new, head = self.fingerprints, history.outline.fingerprints, history.head
        if head != self.head:
            return 0
        shared = min(len(old), len(new))
        if old[head:shared] == new[head:shared]:
            return shared
        return bisect_left(range(shared), True, head, key=lambda last: old[head : last + 1] != new[head : last + 1])


class Indexes:
    """All but `backlog` block: they wait for any other thread on that conversation, and index what is new."""

    def __init__(self, cache_bytes: int) -> None:
        self._cache: Lru[tuple[int, int], _Indexed] = Lru(cache_bytes)
        self._lock = Lock()

    def clear(self) -> None:
        self._cache.clear()

    def is_ready(self, tenant: int, history: History) -> bool:
        """Whether a call would be quick enough for the event loop: little is new, and no thread has the index."""
        indexed = self._cache.get(_key(tenant, history))
        backlog = history.weight(indexed.unchanged(history) if indexed else 0, len(history))
        return backlog <= _QUICK_TOKENS and not (indexed and indexed.lock.locked())

    def prepare_ahead(self, tenant: int, history: History) -> None:
        """Indexes in a thread, so that the next question does not wait for it."""
        if not self.is_ready(tenant, history):
            Thread(target=self.prepare, args=(tenant, history), daemon=True).start()

    def prepare(self, tenant: int, history: History) -> None:
        with self._index(tenant, history):
            pass

    def search(self, tenant: int, history: History, window_start: int, query: str) -> list[Hit]:
        # What the model can still see ranks low. In a first window, that is said only of the newest request.
        visible = window_start or max(0, history.roles.rfind(Role.USER))
        with self._index(tenant, history) as index:
            return search(index, query, _transcripts(history), _HITS, visible or None)

    def recall(
        self,
        tenant: int,
        history: History,
        question: int,
        text: str,
        window_start: int,
        in_view: Iterable[int],
        shown: Iterable[Passage],
        most_tokens: int,
        count: Callable[[str], int],
    ) -> tuple[Passage, ...]:
        """The passages to put before the message at `question`, of which a person typed `text`."""
        view, text_of = InView(window_start, in_view, tuple(shown)), _transcripts(history)

        def tokens_of(passage: Passage) -> int:
            return count(text_of(passage.index)[passage.start : passage.stop])

        with self._index(tenant, history) as index:
            return recall(index, question, text, view, most_tokens, tokens_of)

    @contextmanager
    def _index(self, tenant: int, history: History) -> Iterator[Index]:
        key = _key(tenant, history)
        with self._lock:
            if (indexed := self._cache.get(key)) is None:
                self._cache.put(key, indexed := _Indexed())
        with indexed.lock:
            index, same = indexed.index, indexed.unchanged(history)
            # If loading a message fails, the next call must not take the rest for indexed.
            indexed.head, indexed.fingerprints = history.head, indexed.fingerprints[:same]
            index.truncate(same)
            for at in range(same, len(history)):
                index.add(history.load(at).transcript() if at >= history.head else "", Role(history.roles[at]))
                time.sleep(0)  # This hands the interpreter to the event loop, if it is waiting.
            indexed.fingerprints = history.outline.fingerprints
            self._cache.put(key, indexed, index.size)
            yield index


def _key(tenant: int, history: History) -> tuple[int, int]:
    return tenant, history.chain[min(len(history), history.head + _KEY_MESSAGES)]


def _transcripts(history: History) -> Callable[[int], str]:
    return cache(lambda at: history.load(at).transcript())
