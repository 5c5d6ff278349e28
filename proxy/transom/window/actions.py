"""The values that ask for a change of the window state, and the events that report one."""

from enum import StrEnum, auto

from msgspec import Struct

from transom.history.steps import Cut, Quirk, Round, Window
from transom.window.form import Form

TOO_LARGE_WITH_ADDITIONS = "what the client sent fits the model's window only without Transom's additions"
REFUSED_WITH_ADDITIONS = "the upstream refused the request with Transom's additions, and took it without them"


class Event(StrEnum):
    """What `x-transom-events` reports."""

    REMINDER = auto()
    FALLBACK = auto()
    ROLLOVER = auto()
    RECALL = auto()
    CUT = auto()
    MAX_TOKENS = "max-tokens"
    UNTOUCHED = auto()
    HANDOFF_FAILED = "handoff-failed"
    EMBEDDING_FAILED = "embedding-failed"
    EDITED = auto()


class RolloverCause(StrEnum):
    LIMIT = auto()
    ASKED = auto()
    """The model called `new_context_window`."""
    CLIENT = auto()
    """The request has `x-transom: rollover`."""
    OVERFLOW = auto()
    """The upstream refused the request as too large."""
    MAX_TOKENS = "max-tokens"
    """The reply would have no more space than its thinking budget."""
    REASONING = auto()
    """The upstream refused signed reasoning that an open exchange needs."""
    COMPACTED = auto()
    """The client compacted its own history."""
    IDLE = auto()
    """A pause has outlasted the provider's prompt cache, and a handoff was prepared in it."""


class Send(Struct, frozen=True):
    """The action of calling the upstream, with the fragments that are due. An empty text is not due."""

    reminder: str = ""
    fallback: str = ""
    rollout_notice: str = ""


class RollOver(Struct, frozen=True):
    """The action of opening the next window."""

    cause: RolloverCause
    ask_for_handoff: bool


class CutResults(Struct, frozen=True):
    """The action of cutting new tool results that no window can hold, in place of a rollover."""

    cuts: tuple[Cut, ...]


class Remedy(Struct, frozen=True):
    """What changes before a request is sent again."""

    quirk: Quirk | None = None
    max_tokens: int | None = None
    form: Form = Form.USUAL
    """This request takes a form that is at least as plain as this one."""
    disengage: str = ""
    """Transom's tools and fragments leave the window for good, for this reason."""
    drop_reasoning: bool = False
    drop_turn_token: bool = False
    ceiling: int | None = None
    """A new value for `Capacity.ceiling`."""
    bound: int | None = None
    """A new value for `Capacity.bound`."""
    rollover: RolloverCause | None = None
    last_try: bool = False
    """The refusal's cause is unknown, so nothing is learnt unless this try works."""


class Stall(Struct, frozen=True):
    """A report that did not grow with its request."""

    window: int | None
    """The size at which the server truncates, once that is clear."""


class NextWindow(Struct, frozen=True):
    cause: RolloverCause
    window: Window
    carried: Round | None
    """This request's last hidden round, if it is sent again in the new window."""
    untouched_because: str
    fails_direct: bool
    """The closing window's reports show that the request is too large as the client sent it."""
