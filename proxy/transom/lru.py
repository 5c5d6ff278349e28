"""Bounded caches that the event loop and its worker threads may share."""

from collections.abc import Hashable
from operator import itemgetter
from threading import Lock
from typing import Generic, TypeVar

from cachetools import LRUCache

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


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
