"""Bounded caches that the event loop and its worker threads may share."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from threading import Lock
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
T = TypeVar("T")

_MOST_ENTRIES, _FEWEST_ENTRIES = 20_000, 100
_ABSENT = None, 0


class Lru(Generic[K, V]):
    """Forgets the least recently used values once their sizes add up to more than `capacity`, or they are too many.

    Small values cost more than their sizes say, and are quickly made again. So a cache holds only as many as it would
    of the `typical` size, and a stream of short conversations does not fill what is meant for long ones.
    """

    def __init__(self, capacity: int, typical: int = 0) -> None:
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._capacity, self._size = capacity, 0
        self._most = max(capacity // typical, _FEWEST_ENTRIES) if typical else _MOST_ENTRIES
        self._lock = Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
        return entry[0]

    def put(self, key: K, value: V, size: int = 1) -> None:
        """A value that is larger than the whole cache is not kept."""
        if size > self._capacity:
            self.pop(key)
            return
        with self._lock:
            entries = self._entries
            self._size += size - entries.pop(key, _ABSENT)[1]
            entries[key] = value, size
            while self._size > self._capacity or len(entries) > self._most:
                self._size -= entries.popitem(last=False)[1][1]

    def put_bucket(self: "Lru[K, tuple[T, ...]]", key: K, values: Iterable[T], size_of: Callable[[T], int]) -> None:
        """Keeps those that fit, in their order, so that one that is too large does not take the others with it."""
        kept, total = [], 0
        for value in values:
            if total + (size := size_of(value)) <= self._capacity:
                kept.append(value)
                total += size
        if kept:
            self.put(key, tuple(kept), total)
        else:
            self.pop(key)

    def pop(self, key: K) -> V | None:
        if key not in self._entries:
            return None
        with self._lock:
            value, size = self._entries.pop(key, _ABSENT)
            self._size -= size
            return value

    def snapshot(self) -> dict[K, V]:
        """It counts as no use of them."""
        with self._lock:
            return {key: value for key, (value, _) in self._entries.items()}

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._size = 0


class Memo(dict[K, V]):
    """For small values on hot paths: a plain dict to read, which starts over when it is full."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    def keep(self, key: K, value: V) -> V:
        if len(self) >= self.capacity:
            self.clear()
        self[key] = value
        return value
