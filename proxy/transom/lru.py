"""Bounded caches that the event loop and its worker threads may share."""

from collections.abc import Callable, Hashable, Iterable
from operator import itemgetter
from threading import Lock
from typing import Generic, TypeVar

from cachetools import LRUCache

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
T = TypeVar("T")


class Lru(Generic[K, V]):
    """Forgets the least recently used values once their sizes add up to more than `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._entries = LRUCache[K, tuple[V, int]](capacity, itemgetter(1))
        self._lock = Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            return self._entries[key][0] if key in self._entries else None

    def put(self, key: K, value: V, size: int = 1) -> None:
        """A value that is larger than the whole cache is not kept."""
        with self._lock:
            if size <= self._entries.maxsize:
                self._entries[key] = value, size
            else:
                self._entries.pop(key, None)

    def put_bucket(self: "Lru[K, tuple[T, ...]]", key: K, values: Iterable[T], size_of: Callable[[T], int]) -> None:
        """Keeps those that fit, in their order, so that one that is too large does not take the others with it."""
        kept, total = [], 0
        for value in values:
            if total + (size := size_of(value)) <= self._entries.maxsize:
                kept.append(value)
                total += size
        if kept:
            self.put(key, tuple(kept), total)
        else:
            self.pop(key)

    def pop(self, key: K) -> V | None:
        with self._lock:
            return self._entries.pop(key, (None, 0))[0]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()


class Memo(dict[K, V]):
    """For small values on hot paths: a plain dict to read, which starts over when it is full."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    def keep(self, key: K, value: V) -> V:
        if len(self) >= self.capacity:
            self.clear()
        self[key] = value
        return value
