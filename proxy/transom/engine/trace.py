"""What the engine tells whoever traces a request."""

from collections.abc import Awaitable
from enum import StrEnum, auto
from typing import Protocol, TypeVar

from transom.upstream.backend import Target
from transom.wire.request import Request

T = TypeVar("T")


class Purpose(StrEnum):
    """Why the model was called."""

    REPLY = auto()
    HIDDEN_ROUND = "hidden-round"
    """It was called for a reply, and Transom answered what it gave."""
    HANDOFF = auto()
    PREPARED_HANDOFF = "prepared-handoff"
    EMBEDDINGS = auto()
    UNMANAGED = auto()


class Trace(Protocol):
    async def round(self, purpose: Purpose, target: Target, request: Request, work: Awaitable[T]) -> T:
        """Awaits `work`, which makes one upstream call and gives a `Reply`, a `Failure` or an `Embedded`."""

    def watching(self, backend: T) -> T:
        """A `Backend` or `ModelServer` whose calls are traced."""
