"""The part of a step by which a later request is recognised. Both are stored as arrays: add fields only at the end."""

from msgspec import Struct

from transom.history.days import Days

REPLIES_AFTER_TRIMMING = 3
"""A request that lacks some of the user's messages must share this many replies."""


class Past(Struct, frozen=True, array_like=True, gc=False):
    """What has happened on a line, up to one step's request."""

    next_id: int
    """The id that the step's reply gets when the client sends it back."""
    first_new_id: int = 0
    """The messages from this id on were sent for the first time in the step's request."""
    first_user: int = 0
    """The `core` of the line's first user message."""
    second_exchange: int = 0
    """The id of the user message that ended the line's first exchange, or 0 while that lasts."""
    altered: bool = False
    """A message or the system prompt has changed, moved or gone."""
    missing_user_digest: int = 0
    """A digest of the user messages that have gone or been reworded, or 0 if none has."""
    trimmed: bool = False
    """The client has dropped its oldest messages."""
    renumbered: bool = False
    """The ids of its messages are no longer their positions."""
    summary: int = 0
    """The digest of the summary with which the client last compacted its history."""
    steps_since_whole: int = 0
    """How many steps lie between this one and the last that stored its outline whole."""
    days: Days = ()


class Lineage(Struct, frozen=True, array_like=True, gc=False):
    at: int
    """The number of messages in the step's request, and so the position of its reply."""
    span: int
    """The number of assistant messages in the reply."""
    reply_digest: int
    """The digest of those messages."""
    history_digest: int
    """The digest of the history with the reply, less the system prompt."""
    system: int
    head: int
    """The digest of the leading system messages alone."""
    session: int
    tenant: int
    depth: int
    """The number of steps in the line."""
    past: Past
    provisional: int | None = None
    """This is set on a step that was made while the store was down, so that a later request looks for a better parent.

    It is the id of the last step before the failure that was found in memory, or 0 if none was.
    """
    has_outline: bool = True
    """The steps of older store formats have none."""
    lines: bytes = b""
    """The `packed_lines` of the step's request, while the line has too few replies to be recognised by those."""
