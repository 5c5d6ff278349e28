"""The clock, and the timers that wait in conversations' pauses."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from threading import Lock
from typing import NamedTuple

Cancel = Callable[[], None]


class Clock:
    """`transom replay` has another, which follows the times in a file."""

    def now(self) -> float:
        """It is the time of day, since other processes compare it, and since it goes on while a laptop sleeps."""
        return time.time()

    def call_at(self, when: float, callback: Callable[[], None]) -> Cancel:
        """The callback runs on the caller's event loop. Any thread may cancel it."""
        loop = asyncio.get_running_loop()
        timer = loop.call_later(when - self.now(), callback)

        def cancel() -> None:
            # A loop that has closed has no timers left.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(timer.cancel)

        return cancel


class _Timer(NamedTuple):
    action: Callable[[], None]
    size: int
    cancel: Cancel


class Timers:
    """At most one for each conversation. An action holds a whole request, so past `capacity` bytes the oldest go."""

    def __init__(self, capacity: int) -> None:
        self.clock = Clock()
        self._capacity = capacity
        self._size = 0
        self._waiting: dict[str, _Timer] = {}
        self._lock = Lock()

    def set(self, conversation: str, when: float, action: Callable[[], None], size: int) -> None:
        def fire() -> None:
            with self._lock:
                timer = self._waiting.get(conversation)
                # Another thread may have replaced this timer since it fell due.
                if timer is None or timer.action is not action:
                    return
                self._drop(conversation)
            action()

        with self._lock:
            self._drop(conversation)
            if size > self._capacity:
                return
            while self._size + size > self._capacity:
                self._drop(next(iter(self._waiting)))
            self._waiting[conversation] = _Timer(action, size, self.clock.call_at(when, fire))
            self._size += size

    def held(self) -> list[str]:
        with self._lock:
            return list(self._waiting)

    def drop(self, conversations: Iterable[str]) -> None:
        with self._lock:
            for conversation in conversations:
                self._drop(conversation)

    def clear(self) -> None:
        self.drop(self.held())

    def _drop(self, conversation: str) -> None:
        if timer := self._waiting.pop(conversation, None):
            self._size -= timer.size
            timer.cancel()
