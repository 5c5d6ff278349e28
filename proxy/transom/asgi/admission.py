"""The bound on the large request bodies that are open at once.

A request waits only while it holds nothing, so requests never wait for each other in a ring.
"""

import asyncio
import time

from transom.config.memory import open_bytes
from transom.config.schema import Server
from transom.errors import Problem

LARGE_BYTES = 2**20
# What is set aside, if it is free, for a body whose size shows only as it arrives or is unpacked.
_GUESSED_BYTES = 32 * 2**20
# After this, bytes that have not arrived no longer keep another request waiting.
_PROMISE_SECONDS = 3
# Space also comes free by time alone, and a host may call from several event loops. So those that wait poll.
_POLL_SECONDS = 0.05
# Each of them holds the start of its body.
_MOST_WAITING = 128


class Overloaded(Problem):
    def __init__(self) -> None:
        message = "Too many large requests are open ([server] max_open_bytes). Try again shortly."
        super().__init__(503, "overloaded", message)


class Admission:
    def __init__(self) -> None:
        self.shares: set[Share] = set()
        self.waiting = 0


class Share:
    """One request's part of the bound. It must be released."""

    __slots__ = ("_admission", "_arrived", "_settings", "_since", "size")

    def __init__(self, admission: Admission, settings: Server) -> None:
        self._admission, self._settings, self.size = admission, settings, 0

    async def reserve(self, size: int, arrived: int, may_grow: bool) -> None:
        """Waits until `size` bytes fit. Whichever request fits first goes on, so a huge one holds up no other."""
        guess = _GUESSED_BYTES if may_grow else 0
        size = max(size, min(guess, open_bytes(self._settings) // 2))
        admission, deadline = self._admission, time.monotonic() + self._settings.queue_seconds
        admission.waiting += 1
        try:
            while not self._fits(size):
                if time.monotonic() > deadline or admission.waiting > _MOST_WAITING:
                    raise Overloaded
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            admission.waiting -= 1
        free = open_bytes(self._settings) - sum(share.size for share in admission.shares)
        self.size, self._arrived, self._since = max(size, min(guess, free)), arrived, time.monotonic()
        admission.shares.add(self)

    def fill(self, arrived: int) -> None:
        """Notes how much is in memory now. What is beyond the reservation must fit at once."""
        if arrived > self.size and not self._fits(arrived):
            raise Overloaded
        self.size, self._arrived = max(self.size, arrived), arrived

    def settle(self, size: int) -> None:
        self.size = self._arrived = size

    @property
    def is_in_the_way(self) -> bool:
        """For a body that is still arriving."""
        return bool(self._admission.waiting) and time.monotonic() - self._since > self._settings.client_timeout

    def release(self) -> None:
        if self.size:
            self._admission.shares.discard(self)

    def _fits(self, size: int) -> bool:
        """A body that is alone always does."""
        if not (others := [share for share in self._admission.shares if share is not self]):
            return True
        space, overdue = open_bytes(self._settings) - size, time.monotonic() - _PROMISE_SECONDS
        if sum(share.size for share in others) > space:
            for share in others:
                if share._since < overdue:
                    share.size = share._arrived
        return sum(share.size for share in others) <= space
