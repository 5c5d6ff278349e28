"""What the model is to see, as edits that `wire/` applies to the client's own JSON."""

from bisect import bisect_left
from enum import IntEnum
from itertools import compress

from msgspec import Struct
from msgspec.structs import replace

from transom.history.archive import Quote
from transom.history.history import History
from transom.history.items import Call, Role
from transom.history.steps import Cut, Quirk, Recalled, Round, Turn, Window
from transom.window.prompts import prompts
from transom.window.recall import place_of


class Keep(Struct, frozen=True):
    start: int
    stop: int


class Edit(Struct, frozen=True, cache_hash=True):
    """One of the client's messages, changed."""

    index: int
    cut: Cut | None = None
    unsigned: bool = False
    suffix: str = ""
    marker: int | None = None
    recalled: tuple[Recalled, ...] = ()
    unmarked: bool = False
    """It gives up its own cache marker."""
    quotes: tuple[Quote, ...] = ()
    """These are recalled too, from the archive."""


class Say(Struct, frozen=True):
    text: str
    developer: bool = False
    media: tuple[int, ...] = ()
    marker: int | None = None
    """A message that is left out, whose cache marker moves here."""


class Replay(Struct, frozen=True):
    """What the upstream said in a round."""

    messages: tuple[bytes, ...]
    unsigned: bool = False
    marker: int | None = None


class Answer(Struct, frozen=True):
    """The results of a round's calls, in call order. Where one is None, it is among `theirs`."""

    calls: tuple[Call, ...]
    results: tuple[str | None, ...]
    theirs: tuple[Edit, ...] = ()
    suffix: str = ""
    marker: int | None = None
    repeated: tuple[int, ...] = ()
    """The client's instructions for this turn, which the results would make lapse, and so follow them again."""


Part = Keep | Edit | Say | Replay | Answer


class LengthField(IntEnum):
    """How an ask for a handoff gives its max tokens."""

    USUAL = 0
    OTHER = 1
    """Under the API's other name for them, where it has two."""
    NONE = 2
    """It leaves the client's own field as it is."""


class Attempt(Struct, frozen=True):
    """The form of one ask for a handoff."""

    length: LengthField = LengthField.USUAL
    forbid_calls: bool = False
    reasons: bool = False
    """The model is known to reason, and needs space for that."""
    less_reasoning: bool = False
    brief: bool = False
    shrink: int = 0
    """The times that it was refused as too large."""


class View(Struct, frozen=True):
    parts: list[Part]
    """All that follows the system prompt and the preamble."""
    preamble: str = ""
    developer: bool = False
    tools: tuple[str, ...] = ()
    max_tokens: int | None = None
    """Set where the client's must be replaced."""
    forbid_calls: bool = False
    handoff: Attempt | None = None
    """Set in an ask for a handoff."""
    quirks: tuple[Quirk, ...] = ()
    has_rounds: bool = False
    """Hidden rounds follow the client's newest message."""
    drops_turn_token: bool = False


def in_view(history: History, window: Window) -> list[int]:
    """The positions of the client's messages that a window shows, whole or in part."""
    start = window.start or history.head
    earlier = {one.at for turn in window.turns if turn.recall for one in turn.recall.passages}
    quoted = (one.id for turn in window.turns if turn.recall for one in turn.recall.quotes if not one.conversation)
    earlier.update(at for at in map(history.position_of, quoted) if at is not None)
    if opening := window.opening:
        earlier.update(opening.quoted, opening.whole, opening.before, opening.after)
    return [*sorted(at for at in earlier if at < start), *range(start, len(history))]


def after_first_message(parts: list[Part], history: History, text: str) -> list[Part]:
    """The parts, with a text at the end of the first user message and before anything else that was added there."""
    for number, part in enumerate(parts):
        changed: list[Part] = []
        match part:
            case Say(developer=False):
                changed = [replace(part, text=f"{part.text}\n\n{text}")]
            case Edit(index) if history.roles[index] == Role.USER:
                changed = [replace(part, suffix=f"\n\n{text}{part.suffix}")]
            case Keep(start, stop) if (index := history.roles.find(Role.USER, start, stop)) >= 0:
                changed = [Keep(start, index), Edit(index, suffix=f"\n\n{text}"), Keep(index + 1, stop)]
        if changed:
            return [*parts[:number], *changed, *parts[number + 1 :]]
    return parts


class Layout:
    """Lays a window out on a history, up to message `stop`."""

    def __init__(self, history: History, window: Window, stop: int, developer: bool) -> None:
        self.parts: list[Part] = []
        self._history = history
        self._window = window
        self._developer = developer
        self._cuts = {cut.index: cut for cut in window.cuts}
        self._recalled = {place_of(history, turn): turn.recall for turn in window.turns if turn.recall}
        self._changed = sorted({*self._cuts, *self._recalled})
        self._next = window.start or history.head
        if opening := window.opening:
            self._add_pinned()
            marker = self._marker(history.head, window.start)
            self.parts += map(self._carried, opening.before)
            marker = None if marker in (*opening.before, *opening.after) else marker
            self.parts += (Say(opening.text, media=opening.media, marker=marker), *map(self._carried, opening.after))
        for turn in window.turns:
            if self._next <= turn.at <= stop and (turn.fragments or turn.rounds or turn.reply):
                self._copy(turn.at)
                self._add_turn(turn, stop)
        self._copy(stop)

    def add_fragments(self, fragments: tuple[str, ...]) -> None:
        for text in fragments:
            if self._developer:
                self.parts.append(Say(text, developer=True))
            else:
                self.append(text)

    def mark_end(self) -> None:
        """Gives the last part a cache marker of the newest messages, if those are left out."""
        if isinstance(last := self.parts[-1], Edit | Say | Answer) and last.marker is None:
            self.parts[-1] = replace(last, marker=self._marker(self._next, len(self._history)))

    def append(self, text: str) -> None:
        """Puts text at the end of the newest user message or tool result."""
        text = f"\n\n{text}"
        match self.parts.pop() if self.parts else None:
            case Keep(start, stop):
                if start < stop - 1:
                    self.parts.append(Keep(start, stop - 1))
                self.parts.append(Edit(stop - 1, suffix=text))
            case Edit() | Answer() as last:
                self.parts.append(replace(last, suffix=last.suffix + text))
            case Say() as last:
                self.parts.append(replace(last, text=last.text + text))
            case last:
                self.parts += [last, Say(text.lstrip())] if last else [Say(text.lstrip())]

    def _add_pinned(self) -> None:
        history = self._history
        before = history.head - 1
        for index in history.pinned_before(self._window.start):
            if 0 <= before < index - 1 and history[before].stands_apart and history[index].stands_apart:
                self.parts.append(Say(prompts().opening.left_out))
            self.parts.append(Keep(index, index + 1))
            before = index

    def _lapsing_before(self, stop: int) -> tuple[int, ...]:
        """The instructions among the system messages that end there."""
        history, start = self._history, stop
        while start > history.head and history.roles[start - 1] == Role.SYSTEM:
            start -= 1
        return tuple(index for index in range(start, stop) if history[index].lapses)

    def _carried(self, index: int) -> Edit:
        return Edit(index, self._cuts.get(index), unsigned=self._history.is_reply(index))

    def _add_turn(self, turn: Turn, stop: int) -> None:
        history = self._history
        echo = history.echo_from(turn.at, turn.span) if turn.reply else range(0)
        edited = bool(echo) and history.digest_of(echo) != turn.echo
        self.add_fragments(turn.fragments)
        # What the model said in a hidden round is part of the reply, which the client may have edited.
        for hidden in (one for one in turn.rounds if not (edited and one.spoke)):
            self.parts += (
                Replay(hidden.messages, self._unsigned(turn.at, hidden.signed)),
                Answer(hidden.calls, hidden.results, repeated=self._lapsing_before(turn.at)),
            )
            self.add_fragments(hidden.fragments)
        if not (turn.reply and turn.at < echo.stop <= stop):
            return
        if not edited:
            self._restore(turn.reply, echo, stop, self._unsigned(turn.at, turn.reply.signed))
        else:
            # The client has edited a joined reply, whose reasoning belongs to rounds that it never had.
            self.parts += (Edit(index, self._cuts.get(index), unsigned=True) for index in echo)
            self._next = echo.stop

    def _restore(self, reply: Round, echo: range, stop: int, unsigned: bool) -> None:
        history = self._history
        self.parts.append(Replay(reply.messages, unsigned, self._marker(echo.start, echo.stop)))
        self._next = echo.stop
        if any(result is not None for result in reply.results):
            while self._next < stop and history[self._next].results:
                self._next += 1
            theirs = tuple(map(self._edit, range(echo.stop, self._next)))
            self.parts.append(Answer(reply.calls, reply.results, theirs))

    def _copy(self, stop: int) -> None:
        start, window = self._next, self._window
        changed = self._changed[bisect_left(self._changed, start) : bisect_left(self._changed, stop)]
        if start < window.signed_from or start < window.reasoning_from:
            signed, early = self._history.facts.signed, range(start, min(stop, window.signed_from))
            replies = filter(self._history.is_reply, range(start, min(stop, window.reasoning_from)))
            changed = sorted({*changed, *compress(early, signed[early.start : early.stop]), *replies})
        for index in changed:
            if start < index:
                self.parts.append(Keep(start, index))
            self.parts.append(self._edit(index))
            start = index + 1
        if start < stop:
            self.parts.append(Keep(start, stop))
        self._next = max(self._next, stop)

    def _edit(self, index: int) -> Edit:
        unsigned = self._history.is_reply(index) and self._unsigned(index, self._history.facts.signed[index])
        if recall := self._recalled.get(index):
            return Edit(index, self._cuts.get(index), unsigned, recalled=recall.passages, quotes=recall.quotes)
        return Edit(index, self._cuts.get(index), unsigned)

    def _unsigned(self, index: int, signed: int) -> bool:
        return index < self._window.reasoning_from or bool(signed and index < self._window.signed_from)

    def _marker(self, start: int, stop: int) -> int | None:
        index = self._history.facts.marked.rfind(1, start, stop)
        return index if index >= 0 else None
