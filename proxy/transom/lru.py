"""Bounded caches that the event loop and its worker threads may share."""

from collections import OrderedDict
from collections.abc import Hashable
from threading import Lock
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Lru(Generic[K, V]):
    """Forgets the least recently used values once their sizes add up to more than `capacity`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._lock = Lock()

    def get(self, key: K) -> V | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return None

    def put(self, key: K, value: V, size: int = 1) -> None:
        with self._lock:
            self.size += size - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = (value, size)
            while self.size > self.capacity:
                self.size -= self._entries.popitem(last=False)[1][1]

    def pop(self, key: K) -> V | None:
        with self._lock:
            value, size = self._entries.pop(key, (None, 0))
            self.size -= size
            return value

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.size = 0


class Memo(dict[K, V]):
    """For small values on hot paths: a plain dict to read, which starts over when it is full."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    def keep(self, key: K, value: V) -> V:
        if len(self) >= self.capacity:
            self.clear()
        self[key] = value
        return value
