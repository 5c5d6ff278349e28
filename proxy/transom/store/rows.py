"""What the store is told, and gives back, for people to read."""

from enum import IntEnum
from typing import NamedTuple

import msgspec
from msgspec import Struct


class SessionPart(IntEnum):
    """Of the conversations in one session, the higher is the likelier to be its main line."""

    SUB_AGENT = 0
    PLAIN = 1
    WITH_TOOLS = 2


class Origin(Struct, frozen=True):
    """Whose a request is. `user` and `session` reach the database only as salted digests."""

    user: str = ""
    session: str = ""
    part: SessionPart = SessionPart.PLAIN
    listed_as: tuple[str, str] = ("", "")
    """The model and its provider, as LiteLLM's table names them."""
    departs: bool = False
    """The request has another model or system prompt than the step that it continues."""
    began: int = 0
    """The time at which the request began, in milliseconds since 1970."""
    new_session: str = ""
    """The request's own session, if the step that it continues had another. A sub-agent's `session` is its parent's."""


class Conversation(msgspec.Struct):
    """A row of the table `conversations`. Every statement takes its columns from these fields."""

    id: str
    tenant: str
    model: str
    api: str
    started: int
    seen: int
    requests: int
    windows: int
    used: int
    token_limit: int | None
    received: int
    forwarded: int
    cached: int
    head: int
    depth: int
    end_user: str
    session: str
    part: int = msgspec.field(name="standing")

    @property
    def is_side(self) -> bool:
        """It is a sub-agent or a single request, so it may have been made for another conversation of its session."""
        return self.part == SessionPart.SUB_AGENT or self.depth == 1


CONVERSATION_COLUMNS = Conversation.__struct_encode_fields__


class Incident(NamedTuple):
    """A request that failed or went unmanaged, or a handoff that failed. It holds no text of a user's."""

    kind: str
    """The kind is `failed`, `unmanaged` or `handoff`."""
    cause: str
    status: int
    tenant: str
    model: str
    conversation: str = ""


class Incidents(NamedTuple):
    """Incidents that are alike are counted together."""

    incident: Incident
    seen: int
    times: int
