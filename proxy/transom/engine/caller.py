"""Who a request is from, and where its reply goes."""

from dataclasses import dataclass
from typing import Protocol

from transom.upstream.backend import Headers


@dataclass(slots=True)
class Caller:
    tenant: str
    """The name of a key, or a digest of one."""
    headers: Headers
    """Those that go upstream."""
    query: str = ""
    session: str = ""
    parent_session: str = ""
    rollout: str = ""
    agent: str = ""


class Outlet(Protocol):
    """The client's side of an exchange. Its status and headers go out with the first bytes."""

    started: bool

    async def send(self, data: bytes) -> None:
        """Events of a stream."""

    async def end(self, status: int, data: bytes, streamed: bool) -> None: ...
