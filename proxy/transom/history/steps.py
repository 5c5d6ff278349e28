"""What Transom remembers. These structures, as MessagePack, are the store's format: fields may be added, never changed.

A step is the immutable record of one delivered reply. It holds either its whole window or one turn to add to the
window of its `link`, so a window is the fold of a few steps, and a step that adds nothing holds neither.

In the store, these structures refer to messages by their ids. During a request, `places.py` turns those into positions.
"""

from enum import StrEnum

from msgspec import Struct, field
from msgspec.structs import replace

from transom.history.archive import Extent, Quote
from transom.history.items import Call
from transom.history.lineage import Lineage

MIN_SCALE, MAX_SCALE = 0.7, 4.0
MAX_OVERHEAD = 250


class Record(Struct, frozen=True, omit_defaults=True, gc=False):
    pass


class Quirk(StrEnum):
    """A form of request that works where this conversation's upstream refused the usual one."""

    INLINE = "inline"
    NO_TOOLS = "no-tools"
    NO_TOOL_CHOICE = "no-tool-choice"
    NO_STREAM_USAGE = "no-stream-usage"
    NO_INCLUDE = "no-include"
    NO_TOOLS_TO_FORBID_CALLS = "no-tools-to-forbid-calls"
    FILL_REASONING = "fill-reasoning"
    FILL_SIGNATURE = "fill-signature"
    PLAIN_REPLIES = "plain-replies"
    """What the upstream said in a round goes back with only the fields that are known to be taken."""
    QUOTE_EXCHANGE = "quote-exchange"
    OUTPUT_SHARES = "output-shares"
    """The prompt and max tokens together must fit the window."""
    TRUNCATES = "truncates"
    """The upstream cuts what is over the step's `ceiling`, and refuses nothing."""
    NO_OPENING = "no-opening"
    """The upstream refuses a window that has an opening, so requests go as the client sent them."""


class Cut(Record, frozen=True):
    """How many characters of a message's texts are kept. None keeps all."""

    index: int
    digest: int
    results: int | None = None
    text: int | None = None
    """For its own text, and for the arguments of its calls."""
    media: bool = True
    reader: str = ""
    """The tool that the marker points to."""
    spared: tuple[int, ...] = ()
    """The positions of results that stay whole."""


class Round(Record, frozen=True):
    """One answer of the upstream, as it gave it, and Transom's results for its calls."""

    messages: tuple[bytes, ...]
    tokens: int
    calls: tuple[Call, ...] = ()
    results: tuple[str | None, ...] = ()
    """None where the call is the client's."""
    fragments: tuple[str, ...] = ()
    spoke: bool = False
    signed: bool = False
    quotes: tuple[Quote, ...] = ()
    """The archived messages that its results show."""


class Note(Record, frozen=True):
    name: str
    text: str
    append: bool = False


class Handoff(Record, frozen=True):
    text: str
    window: int
    through: int = 0
    """The number of messages that the model had seen."""


class Prepared(Record, frozen=True):
    """A handoff that was asked for ahead, after one reply of this window. Its text is stored under `key`."""

    key: int
    at: int
    """The id with which that reply begins."""
    reply: int
    """The digest of the reply's last message."""


class Pause(Record, frozen=True):
    """What holds if no request follows a reply for a while. The times are in seconds since 1970."""

    prepared: Prepared
    """The handoff that is asked for in the pause, if that is worth its price."""
    asks: float
    lapses: float
    """The time at which the provider's cache expires by itself."""
    expires: float
    """The time at which it expires once the ask has renewed it."""


class Source(Record, frozen=True):
    """A message of the client's that holds some words of the hidden text."""

    words: str
    at: int
    """The message's id, or -1 for the system prompt."""


class Edited(Record, frozen=True):
    """A message that the client edited or deleted after a handoff or a note was written from it."""

    id: int
    digest: int
    """What the message was before, so that undoing the edit is noticed."""
    notes: tuple[str, ...] = ()
    """The names of the notes that are older than the edit."""


class PreparedHandoff(Record, frozen=True):
    handoff: Handoff
    sources: tuple[Source, ...]


class Recalled(Record, frozen=True, array_like=True):
    """A passage, by its offsets in a message's transcript."""

    at: int
    start: int
    stop: int
    digest: int
    day: int = 0
    """The date that it was shown with, or 0. It is kept so that the prompt stays the same on a later day."""


class Recall(Record, frozen=True):
    passages: tuple[Recalled, ...]
    behind: int
    """How far before the end of the request's history the message stands that they go in front of."""
    tokens: int
    quotes: tuple[Quote, ...] = ()
    """The passages that come from the archive."""


class Turn(Record, frozen=True):
    """What Transom added between the end of a request's history, `at`, and the reply."""

    at: int
    span: int = 0
    """The number of assistant messages in the reply as the client got it."""
    echo: int = 0
    """The digest of those messages."""
    fragments: tuple[str, ...] = ()
    rounds: tuple[Round, ...] = ()
    reply: Round | None = None
    """The last round as the upstream gave it, if the client got it joined or without its hidden calls."""
    cuts: tuple[Cut, ...] = ()
    notes: tuple[Note, ...] = ()
    handoff: Handoff | None = None
    guidance: str | None = None
    reminded: bool = False
    fell_back: bool = False
    sources: tuple[Source, ...] = ()
    recall: Recall | None = None


class Opening(Record, frozen=True):
    text: str
    basis: int
    """The digest of the history that it stands for."""
    horizon: int
    """The length of the history when it was written."""
    allowances: tuple[int, ...]
    """Its `Shape`, from which it is written again if the client edits what it quotes."""
    record: str = ""
    """What it says of when the handoff was written."""
    media: tuple[int, ...] = ()
    """The messages whose images and files it carries."""
    before: tuple[int, ...] = ()
    """The messages from before the tail that stand in front of it, as they are."""
    after: tuple[int, ...] = ()
    whole: tuple[int, ...] = ()
    """The messages that it quotes with nothing cut."""
    quoted: tuple[int, ...] = ()
    """All the messages that it quotes from."""


class Window(Record, frozen=True):
    thread: str
    number: int = 1
    start: int = 0
    """Where its tail begins; 0 in the first window."""
    earlier_starts: tuple[int, ...] = ()
    opening: Opening | None = None
    preamble: str = ""
    """The guidance with which it opened."""
    identity: str = ""
    """The lines that give its ids."""
    guidance: str = ""
    """The newest guidance that the model has seen."""
    tools: tuple[str, ...] = ()
    """The names of Transom's tools. With none, the window has no fragments either."""
    scale: float = 1.0
    """Turns the base's estimate into the upstream's count. It is set once, so that the limit does not drift."""
    measured: bool = False
    """`scale` comes from a report in this window."""
    held: int = 0
    """The tokens after the base with which it opened. Above half of the room, they stretch the limit."""
    opened_at: int = 0
    """The tokens used when it opened."""
    signed_from: int = 0
    """Signed reasoning before this message was signed against another prefix."""
    reasoning_from: int = 0
    """The upstream has refused some reasoning before this message, signed or not."""
    turns: tuple[Turn, ...] = ()
    cuts: tuple[Cut, ...] = ()
    notes: dict[str, str] = {}
    handoff: Handoff | None = None
    reminded: bool = False
    fell_back: bool = False
    earlier_handoffs: tuple[Handoff, ...] = ()
    seeded_replies: int = 0
    """The assistant messages that came with the first request."""
    sources: tuple[Source, ...] = ()
    noted_at: int = 0
    """The reply in which a note was last written."""
    edits: tuple[Edited, ...] = ()
    removed: tuple[str, ...] = ()
    """The words that its hidden text no longer shows, because the client has edited them out."""
    as_written: dict[str, str] = {}
    """Each text that has lost such a word, with what it was before."""

    @property
    def handoff_is_fresh(self) -> bool:
        return self.handoff is not None and self.handoff.window == self.number

    def without_turns(self, before: int) -> "Window":
        """The reasoning in a joined reply is valid only with the rounds that it came from."""
        joined = any(turn.reply for turn in self.turns)
        return replace(self, turns=(), signed_from=before, reasoning_from=before if joined else self.reasoning_from)

    def after(self, turn: Turn) -> "Window":
        notes = dict(self.notes) if turn.notes else self.notes
        for note in turn.notes:
            old = notes.get(note.name, "") if note.append else ""
            notes[note.name] = f"{old}\n{note.text}" if old else note.text
            if not notes[note.name]:
                del notes[note.name]
        edits = self.edits
        if rewritten := {note.name for note in turn.notes if not note.append}:
            edits = tuple(replace(edit, notes=tuple(sorted({*edit.notes} - rewritten))) for edit in edits)
        turns = self.turns
        if turn.fragments or turn.rounds or turn.reply or turn.recall:
            turns += (Turn(turn.at, turn.span, turn.echo, turn.fragments, turn.rounds, turn.reply, recall=turn.recall),)
        return replace(
            self,
            turns=turns,
            cuts=self.cuts + turn.cuts,
            notes=notes,
            edits=edits,
            noted_at=turn.at if turn.notes else self.noted_at,
            handoff=turn.handoff or self.handoff,
            guidance=self.guidance if turn.guidance is None else turn.guidance,
            reminded=self.reminded or turn.reminded,
            fell_back=self.fell_back or turn.fell_back,
            sources=self.sources + turn.sources,
            earlier_handoffs=(*self.earlier_handoffs, self.handoff)
            if turn.handoff and self.handoff
            else self.earlier_handoffs,
        )


class Gauge(Record, frozen=True):
    """Ties Transom's estimates to what the upstream reported."""

    used: int = 0
    """The tokens that the upstream last reported."""
    estimate: int = 0
    """Transom's own count of the same tokens. Such counts are called unscaled."""
    scale: float = 1.0
    """The upstream's tokens for each unscaled one."""
    unreported: bool = field(default=False, name="seeded")
    """The upstream has not yet reported a count for this conversation and model."""
    stalls: int = 0
    """The reports that did not grow with their requests, since the last one that was the largest yet."""

    @staticmethod
    def of(reported: int, estimate: int) -> "Gauge":
        """The first tokens of an excess are put down to the server's template, which does not grow with the text."""
        scaled = reported - min(max(0, reported - estimate), MAX_OVERHEAD)
        return Gauge(reported, estimate, min(max(round(scaled / max(1, estimate), 3), MIN_SCALE), MAX_SCALE))

    def for_new_window(self) -> "Gauge":
        return Gauge(self.overhead, 0, self.scale, self.unreported)

    @property
    def overhead(self) -> int:
        return min(self.read(0), MAX_OVERHEAD)

    def read(self, estimate: int) -> int:
        return max(0, self.used + int((estimate - self.estimate) * self.scale))


class Usage(Struct, frozen=True, array_like=True, gc=False):
    prompt: int = 0
    cached: int = 0
    completion: int = 0
    reasoning: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.prompt + other.prompt,
            self.cached + other.cached,
            self.completion + other.completion,
            self.reasoning + other.reasoning,
        )


class Weighed(Struct, frozen=True, array_like=True, gc=False):
    """A request's costs at its model's prices, in thousandths of the weighted tokens of `cost.py`."""

    spent: int
    whole: int
    written: int


class Baseline(Struct, frozen=True, array_like=True, gc=False):
    """How a request compares with sending everything."""

    spent: Usage
    """Its upstream calls, without those for handoffs. Output that the client asked for is left out."""
    whole: Usage
    """What sending everything would have taken."""
    prompt: int
    """The size of its last upstream call."""
    warm: bool
    """The upstream's cache is at work, so sending everything would find this request there next time."""
    has_cache_figures: bool
    too_large: bool
    """Sent whole, it would not have fitted the model's window."""
    system_changed: bool
    weighed: Weighed | None = None
    """Steps of store format 2 recorded none."""


class Reading(Struct, frozen=True, array_like=True, gc=False):
    """The part of a request's report that is stored, for `transom show` and the dashboard."""

    window: int
    used: int
    limit: int | None
    received: int
    """An estimate of the whole history."""
    billed: Usage
    calls: int
    proof: str
    events: tuple[str, ...]
    untouched_because: str = ""
    baseline: Baseline | None = None
    """Steps of store format 1 recorded none."""
    quiet_because: str = ""


class Step(Record, frozen=True):
    id: int
    """A later step has a larger id."""
    conversation: str
    model: str
    lineage: Lineage = field(name="line")
    """Older formats stored another structure under this field's own name. `store/records.py` converts that."""
    gauge: Gauge
    size: int
    """The unscaled tokens of its window after the base, the reply included."""
    reading: Reading
    parent: int = 0
    link: int = 0
    """The nearest ancestor that holds a window or a turn."""
    window: Window | None = None
    turn: Turn | None = None
    reasoning: int = 0
    """Tokens that count only if the client sends the reply's reasoning back."""
    developer: bool = False
    """Fragments travel as developer messages."""
    quirks: tuple[Quirk, ...] = ()
    ceiling: int | None = None
    """The context window that an overflow in this conversation has shown."""
    accepted: int = 0
    """The largest prompt that the upstream has accepted in it."""
    api: str = ""
    requests: int = 0
    """The number of replies in its window."""
    growth: int = 0
    """The most tokens that one of those requests has added, less a tenth for each later one."""
    prepared: Prepared | None = None
    pause: Pause | None = None
    rollover_put_off: bool = False
    """A rollover of its window has been put off once, for want of a handoff."""
    rollover_asked: bool = False
    rollout_warned: bool = False
    archive: Extent = Extent.NOTHING

    @property
    def holds_something(self) -> bool:
        return self.window is not None or self.turn is not None

    @property
    def opening(self) -> Opening | None:
        return self.window.opening if self.window else None

    @property
    def holds_text(self) -> bool:
        """An opening, a handoff or a note."""
        return any(part and (part.handoff or part.notes) for part in (self.window, self.turn)) or bool(self.opening)


def fold(steps: list[Step]) -> Window | None:
    """The window after a step and its links, oldest first. None if some of them are gone."""
    window = None
    for step in steps:
        window = step.window or window
        if window and step.turn:
            window = window.after(step.turn)
    return window
