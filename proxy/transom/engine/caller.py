"""Who a request is from."""

import time
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar

from transom.engine.trace import Trace
from transom.history.clients import all_clients
from transom.upstream.backend import FRAMING, Headers

T = TypeVar("T")


class KnownBy(Enum):
    """What a tenant was made from, and so how likely the same person's next request is to have another."""

    NAME = auto()
    """Transom or the app knows who it is."""
    KEY = auto()
    """A key that Transom does not know, which may be a token that rotates."""


@dataclass(slots=True)
class Caller:
    tenant: str
    """The name of a key, or a digest of one."""
    headers: Headers
    """The headers that go upstream."""
    query: str = ""
    session: str = ""
    parent_session: str = ""
    rollout: str = ""
    agent: str = ""
    memory: str = ""
    """The `x-transom-memory` header."""
    project: str = ""
    """The folder of `transom run`, if that has a memory."""
    command: str = ""
    """The `x-transom` header."""
    sub_agent: str = ""
    """The id of an agent that shares its session with the agent that started it."""
    affinity: str = ""
    """The session, if only a header that is meant to choose a server gave it."""
    checked_model: bool = False
    """Its model was checked against a list, so the upstream must not find a second `model` in the body."""
    may_reach_stored: bool = True
    """It may use the conversations that the provider stores under the upstream's key."""
    known_by: KnownBy = KnownBy.KEY
    cookies: tuple[str, ...] = ()
    """A salted digest of each random cookie, if its conversations may go on when another cookie changes."""
    trace: Trace | None = None
    began: float = field(default_factory=time.perf_counter)

    def traced(self, backend: T) -> T:
        return self.trace.watching(backend) if self.trace else backend


def make_caller(tenant: str, headers: Mapping[str, str], query: bytes, withheld: Set[str] = FRAMING) -> Caller:
    known = all_clients()

    def first_of(names: Iterable[str]) -> str:
        return next(filter(None, map(headers.get, names)), "")

    session = first_of(known.session_headers)
    affinity = "" if session else first_of(known.affinity_headers)
    return Caller(
        tenant,
        [header for header in headers.items() if header[0] not in withheld and not header[0].startswith("x-transom")],
        query=f"?{query.decode('latin-1')}" if query else "",
        session=session or affinity,
        parent_session=first_of(known.parent_headers),
        rollout=headers.get("x-transom-rollout", ""),
        agent=headers.get("x-transom-agent", ""),
        memory=headers.get("x-transom-memory", "").strip(),
        command=headers.get("x-transom", "").strip().lower(),
        sub_agent=first_of(known.agent_headers),
        affinity=affinity,
    )
