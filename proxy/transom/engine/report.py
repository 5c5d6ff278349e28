"""What became of a request. Logs, metrics, commands and `on_report` all read this."""

from msgspec import Struct

from transom.history.match import Proof
from transom.history.steps import Baseline, Quirk, Reading, Usage
from transom.upstream.backend import Headers
from transom.upstream.discovery import Found
from transom.window.actions import Event, RolloverCause
from transom.window.inputs import Cause
from transom.window.limits import Limits


class Report(Struct, frozen=True, gc=False):
    """It holds no message text. For a request that was not managed, `conversation` and all up to `cause` are empty."""

    api: str
    tenant: str
    status: int
    """499 if the client left before it had one."""
    seconds: float
    error: str = ""
    """The code of an error of Transom's own."""
    conversation: str = ""
    model: str = ""
    added_seconds: float = 0
    proof: Proof = Proof.NEW
    window: int = 0
    context_window: int | None = None
    found: Found | None = None
    """Where the context window came from."""
    base: int = 0
    limits: Limits | None = None
    used: int = 0
    remaining: int | None = None
    received: int = 0
    """An estimate of the tokens that the client sent."""
    billed: Usage = Usage()
    calls: int = 0
    """The upstream calls that were answered."""
    delivered: bool = False
    tools: tuple[str, ...] = ()
    events: tuple[Event, ...] = ()
    rollovers: tuple[RolloverCause, ...] = ()
    repairs: tuple[Cause, ...] = ()
    quirks: tuple[Quirk, ...] = ()
    untouched_because: str = ""
    quiet_because: str = ""
    """Why `tools = "auto"` makes the window quiet: the model is small, or the request is a subscription's."""
    compacted: bool = False
    waited_for_handoff: bool = False
    prepares_handoff: bool = False
    """A handoff is being asked for in the background, for a later request."""

    cause: str = ""
    """Why it failed or was not managed, as a sentence."""

    def reading(self, baseline: Baseline | None = None) -> Reading:
        limit = self.limits.limit if self.limits else None
        events = (*self.events, *(f"rollover:{cause}" for cause in self.rollovers))
        return Reading(
            window=self.window,
            used=self.used,
            limit=limit,
            received=self.received,
            billed=self.billed,
            calls=self.calls,
            proof=self.proof,
            events=events,
            untouched_because=self.untouched_because,
            quiet_because=self.quiet_because,
            baseline=baseline,
        )


def report_headers(conversation: str, window: int, remaining: int | None, events: tuple[Event, ...]) -> Headers:
    """They leave before the request has ended, and so before it has a `Report`."""
    headers = [
        ("x-transom-conversation", conversation),
        ("x-transom-window", str(window)),
        ("x-transom-tokens-left", "unknown" if remaining is None else str(remaining)),
    ]
    return [*headers, ("x-transom-events", ", ".join(events))] if events else headers
