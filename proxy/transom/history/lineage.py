"""The part of a step by which it is recognised. It is stored as an array: fields may only be added at its end."""

from msgspec import Struct


class Lineage(Struct, frozen=True, array_like=True, gc=False):
    """What a later request must show in order to continue a step."""

    at: int
    span: int
    echo: int
    history: int
    """The digest of the history with the reply."""
    system: int
    head: int
    """The digest of the leading system messages alone."""
    session: int
    first: int
    """The digest of the first message after the system prompt."""
    recent: tuple[int, ...]
    """Short digests of the assistant messages before the reply, newest first."""
    depth: int
    delivered: int
    """The characters of all the replies on this line."""
