"""Who a request is from."""

import time
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import TypeVar

from transom.engine.trace import Trace
from transom.history.clients import all_clients
from transom.upstream.backend import FRAMING, Headers

T = TypeVar("T")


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
    command: str = ""
    """The `x-transom` header."""
    is_sub_agent: bool = False
    """It shares its session with the agent that started it."""
    checked_model: bool = False
    """Its model was checked against a list, so the upstream must not find a second `model` in the body."""
    may_reach_stored: bool = True
    """It may use the conversations that the provider stores under the upstream's key."""
    key_may_rotate: bool = False
    """Its tenant is the digest of a key that Transom does not know, and the next request may have another."""
    trace: Trace | None = None
    began: float = field(default_factory=time.perf_counter)

    def traced(self, backend: T) -> T:
        return self.trace.watching(backend) if self.trace else backend


def make_caller(tenant: str, headers: Mapping[str, str], query: bytes, withheld: Set[str] = FRAMING) -> Caller:
    known = all_clients()
    return Caller(
        tenant,
        [header for header in headers.items() if header[0] not in withheld and not header[0].startswith("x-transom")],
        f"?{query.decode('latin-1')}" if query else "",
        next(filter(None, map(headers.get, known.session_headers)), ""),
        next(filter(None, map(headers.get, known.parent_headers)), ""),
        headers.get("x-transom-rollout", ""),
        headers.get("x-transom-agent", ""),
        headers.get("x-transom", "").strip().lower(),
        any(map(headers.get, known.agent_headers)),
    )
