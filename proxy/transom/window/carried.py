"""What a request takes over from its parent step, besides the window and its sizes, and passes on to the next."""

from msgspec import Struct

from transom.history.steps import Pause, Prepared, Quirk, Step
from transom.window.actions import RolloverCause
from transom.window.inputs import Inputs
from transom.window.start import wants_developer


class Carried(Struct):
    # These start again when the conversation changes its model.
    quirks: tuple[Quirk, ...]
    developer: bool
    """Fragments travel as developer messages."""

    # These start again with each window.
    requests: int = 0
    """The number of replies in the window before this request's."""
    prepared: Prepared | None = None
    pause: Pause | None = None
    """The parent's. No step inherits it."""
    pending: RolloverCause | None = None
    """A rollover that is due whatever the count. Only one that the model asked for outlives the request."""
    rollover_put_off: bool = False
    """An earlier request put the rollover off because it got no handoff."""

    # These last as long as the conversation.
    growth: int = 0
    """The most tokens that one request has added, less a tenth for each later one."""
    rollout_warned: bool = False

    @staticmethod
    def after(parent: Step | None, inputs: Inputs) -> "Carried":
        if parent and parent.model == inputs.model:
            carried = Carried(parent.quirks, parent.developer)
        else:
            carried = Carried(inputs.known_quirks, wants_developer(inputs))
        if parent:
            carried.requests = parent.requests
            carried.prepared = parent.prepared
            carried.pause = parent.pause
            carried.pending = RolloverCause.ASKED if parent.rollover_asked else None
            carried.rollover_put_off = parent.rollover_put_off
            carried.growth = parent.growth
            carried.rollout_warned = parent.rollout_warned
        return carried

    def learn(self, quirk: Quirk) -> None:
        if quirk not in self.quirks:
            self.quirks += (quirk,)
        if quirk is Quirk.INLINE:
            self.developer = False

    def unlearn(self, quirk: Quirk) -> None:
        self.quirks = tuple(known for known in self.quirks if known is not quirk)

    def window_opened(self) -> None:
        self.requests = 0
        self.prepared = None
        self.pending = None
        self.rollover_put_off = False
