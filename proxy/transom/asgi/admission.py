"""The bound on the large request bodies that are open at once.

A request waits only while it holds nothing, so requests never wait for each other in a ring.
"""

import asyncio
import re
import time
from operator import sub

from transom.config.memory import open_bytes
from transom.config.schema import Server
from transom.errors import Problem
from transom.wire.request import Request

LARGE_BYTES = 2**20
# What is set aside, if it is free, for a body whose size shows only as it arrives or is unpacked.
_GUESSED_BYTES = 32 * 2**20
# After this, bytes that have not arrived no longer keep another request waiting.
_PROMISE_SECONDS = 3
# Space also comes free by time alone, and a host may call from several event loops. So those that wait poll.
_POLL_SECONDS = 0.05
# Each of them holds the start of its body.
_MOST_WAITING = 128
# The default bound allows for a long text with an emoji. Short messages, media and ASCII take a quarter as much.
_DISCOUNT = 4
_LONG_MESSAGE = 2**16
# They come in UTF-8 or as an escape.
_FOUR_BYTE_CHARACTERS = re.compile(rb"[\xf0-\xf4]"), re.compile(rb"\\u[dD][89abAB]")


class Overloaded(Problem):
    def __init__(self) -> None:
        message = "Too many large requests are open ([server] max_open_bytes). Try again shortly."
        super().__init__(503, "overloaded", message)


class TooSlow(Problem):
    def __init__(self) -> None:
        super().__init__(408, "request_timeout", "The request's body arrives too slowly, and others wait.")


class Admission:
    def __init__(self) -> None:
        self.allowances: set[Allowance] = set()
        self.waiting = 0


class Allowance:
    """One request's part of the bound. It must be released."""

    __slots__ = ("_admission", "_arrived", "_request", "_settings", "_since", "has_waited", "size")

    def __init__(self, admission: Admission, settings: Server) -> None:
        self._admission, self._settings, self.size, self.has_waited = admission, settings, 0, False
        self._request: Request | None = None

    async def reserve(self, size: int, arrived: int, may_grow: bool) -> None:
        """Waits until `size` bytes fit. Whichever request fits first goes on, so a huge one holds up no other."""
        admission, bound, patience = self._admission, open_bytes(self._settings), self._settings.queue_seconds
        guess, began = _GUESSED_BYTES if may_grow else 0, time.monotonic()
        roomy = max(size, min(guess, bound // 2))
        admission.waiting += 1
        try:
            # For half of its time it waits for space to grow in. After that it tries with less, as it may need no more.
            while not self._fits(wanted := roomy if (waited := time.monotonic() - began) < patience / 2 else size):
                if waited > patience or admission.waiting > _MOST_WAITING:
                    raise Overloaded
                self.has_waited = True
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            admission.waiting -= 1
        free = bound - sum(allowance.size for allowance in self._others())
        self.size, self._arrived, self._since = max(wanted, min(guess, free)), arrived, time.monotonic()
        admission.allowances.add(self)

    def fill(self, arrived: int) -> None:
        """Notes how much is in memory now. What is beyond the reservation must fit at once."""
        if arrived > self.size and not self._fits(arrived):
            raise Overloaded
        self.size, self._arrived = max(self.size, arrived), arrived

    def settle(self, size: int) -> None:
        self.size = self._arrived = size

    def holds(self, request: Request) -> None:
        """Once its body has been read, a request may turn out to need less of a default bound."""
        if self.size and not self._settings.max_open_bytes:
            self._request = request

    def check_pace(self) -> None:
        """For a body that is still arriving."""
        if self._admission.waiting and time.monotonic() - self._since > self._settings.client_timeout:
            raise TooSlow

    def release(self) -> None:
        self._admission.allowances.discard(self)
        self._request = None

    def _weigh(self) -> None:
        """It takes a look at every message, so it is done only when another request needs the space."""
        request, self._request = self._request, None
        if request:
            lengths = list(map(sub, request.parsed.ends, request.parsed.starts))
            short = sum(length for length in lengths if length <= _LONG_MESSAGE)
            long = sum(_charge(request, at) for at, length in enumerate(lengths) if length > _LONG_MESSAGE)
            self.settle(self.size - sum(lengths) + short // _DISCOUNT + long)

    def _others(self) -> set["Allowance"]:
        """A copy, since another thread may change the set."""
        return self._admission.allowances - {self}

    def _fits(self, size: int) -> bool:
        """A body that is alone always does."""
        if not (others := self._others()):
            return True
        space, overdue = open_bytes(self._settings) - size, time.monotonic() - _PROMISE_SECONDS
        if sum(allowance.size for allowance in others) > space:
            for allowance in others:
                allowance._weigh()
                if allowance._since < overdue:
                    allowance.size = allowance._arrived
        return sum(allowance.size for allowance in others) <= space


def _charge(request: Request, index: int) -> int:
    """What a long message counts for. Python holds its text several times, at the width of its widest character."""
    message = bytes(request.span(index, index + 1))
    least = len(message) // _DISCOUNT
    if message.isascii() and b"\\u" not in message:
        return least
    # A weight is a quarter of the text's bytes, and next to nothing for an image.
    text = min(len(message), 4 * request.history.weight(index, index + 1))
    has_emoji = any(pattern.search(message) for pattern in _FOUR_BYTE_CHARACTERS)
    return max(least, text if has_emoji else text // 2)
