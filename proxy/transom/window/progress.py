"""How far one request has come. All of it starts afresh with the next request."""

from msgspec import Struct

from transom.window.actions import Event, NextWindow, RolloverCause
from transom.window.form import Form


class Progress(Struct):
    form: Form = Form.USUAL
    max_tokens: int | None = None
    """The max tokens that a repair has chosen for the next call."""
    last_try: bool = False
    """The form is a last try after a refusal that had no remedy, and no other repair follows it."""
    turn_token_refused: bool = False

    fails_direct: bool = False
    """The request is known to be too large as the client sent it."""
    window_refused: bool = False
    """The upstream has refused the current window as too large. Either of these two can hold without the other."""

    rounds: int = 0
    """The number of hidden rounds so far."""
    said: tuple[str, ...] = ()
    """The text of each hidden round of this window, which the client already has."""
    round_waits: bool = False
    """A provider's own tool has yet to answer the newest hidden round."""
    just_opened: bool = False
    """This request opened the window, and no hidden round has followed."""
    searched: bool = False
    """Recall has run for this window."""
    handoff_failed: bool = False
    """This request asked for the current window's handoff, and got none."""
    prepares_handoff: bool = False
    """The reply is delivered, and a handoff is being asked for in the background."""
    outlasted_cache: bool = False
    """The pause before this request was so long that, going direct, it would have found the cache empty."""

    sent: int = 0
    """The prompt tokens of the newest upstream call."""
    sent_max_tokens: int = 0
    reasoning: int = 0
    """The tokens of the newest reply's reasoning, which count only if the client sends it back."""

    # The rest is for the request's report.
    events: tuple[Event, ...] = ()
    rollovers: tuple[RolloverCause, ...] = ()
    untouched_because: str = ""
    seems_truncated: bool = False

    def note(self, event: Event) -> None:
        if event not in self.events:
            self.events += (event,)

    def note_untouched(self, because: str) -> None:
        self.untouched_because = because or self.untouched_because

    def window_opened(self, fresh: NextWindow) -> None:
        self.max_tokens = None
        self.fails_direct = fresh.fails_direct
        self.window_refused = False
        self.said = self.said[-1:] if fresh.carried else ()
        self.just_opened = True
        self.searched = False
        self.handoff_failed = False
        self.rollovers += (fresh.cause,)
        self.note_untouched(fresh.untouched_because)
        self.note(Event.ROLLOVER)

    def round_answered(self, said: str, waits: bool) -> None:
        self.round_waits = waits
        self.max_tokens = None
        self.rounds += 1
        self.said += (said,)
        self.just_opened = False
