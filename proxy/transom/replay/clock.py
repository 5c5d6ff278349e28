"""Time that passes as a saved conversation says."""

from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count

from transom.engine.timers import Cancel, Clock


class ReplayClock(Clock):
    def __init__(self) -> None:
        self.time = 0.0
        self._timers: dict[tuple[float, int], Callable[[], None]] = {}
        self._numbers = count()

    def now(self) -> float:
        return self.time

    def call_at(self, when: float, callback: Callable[[], None]) -> Cancel:
        key = when, next(self._numbers)
        self._timers[key] = callback
        return partial(self._cancel, key)

    async def pass_until(self, time: float, settle: Callable[[], Awaitable[None]]) -> None:
        """Runs each timer that falls due on the way. `settle` waits for the work that it began."""
        while self._timers and (first := min(self._timers))[0] <= time:
            self.time = max(self.time, first[0])
            self._timers.pop(first)()
            await settle()
        self.time = max(self.time, time)

    def _cancel(self, key: tuple[float, int]) -> None:
        self._timers.pop(key, None)
