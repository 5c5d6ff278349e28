"""What the model had in view at one request, message by message, and whether some words were part of that."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from msgspec import Struct

from transom.history.archive import Quote
from transom.history.items import Item, Role
from transom.history.outline import SYSTEM_PROMPT, OutlineEntry
from transom.history.steps import Step, Window, fold
from transom.overview.archived import Texts
from transom.overview.fates import Fate, Sent, fates_of
from transom.overview.story import hidden_calls, quotes_in, recalled_in, time_of
from transom.overview.texts import comparable
from transom.window.cutting import cut_item

_AT_ONCE = 50
_LONGEST_TEXT = 6000
_OMISSION = "\n[…]\n"


class Wanted(NamedTuple):
    """Which of the messages a person asks for."""

    words: str = ""
    fate: str = ""
    before: int | None = None
    """Only messages with a lower id are listed."""


class Message(Struct, frozen=True):
    id: int
    role: str
    fate: Fate
    text: str | None
    """None if it is not stored. Of a long one, this is the start, or the part around the words that were sought."""
    shown: str | None
    """What the model got of it, if that was only a part."""
    seen: bool
    """The words that were sought are in what the model got of it."""


class Added(Struct, frozen=True):
    """A text that the model got from Transom."""

    name: str
    text: str


class Sight(Struct, frozen=True):
    number: int
    time: int
    window: int
    untouched: bool
    counts: dict[Fate, int]
    without_text: int
    """The messages that the archive does not have, apart from the system prompt and what a person has edited."""
    sought: bool
    found: int
    """The messages that have the words that were sought."""
    seen: bool | None
    """Whether the words that were sought were in view. None if a text that is not stored may have had them."""
    added: list[Added]
    messages: list[Message]
    """The newest come first."""
    more: bool


def window_at(line: Sequence[Step]) -> Window | None:
    """The window as the line's last request had it, or None if that request went untouched."""
    return None if "untouched" in line[-1].reading.events else fold(list(line))


def sight_of(line: Sequence[Step], sent: Sent, window: Window | None, texts: Texts, wanted: Wanted) -> Sight:
    """For the line's last request."""
    step = line[-1]
    words = comparable(wanted.words)
    viewer = _Messages(sent.compared_with(texts.digests), window, texts, words)
    fates = viewer.fates
    added = [one for one in _added_by(window, texts) if words in comparable(one.text)]
    newest_first = sorted(fates, reverse=True)
    found = viewer.with_words(newest_first) if words else newest_first
    seen = bool(words) and (bool(added) or any(viewer.message(one).seen for one in found))
    without_text = {one for one in fates if one not in texts.items and sent.first[one].digest != SYSTEM_PROMPT}
    is_unsure = any(fates[one] is Fate.CHANGED for one in found) or any(map(viewer.was_shown, without_text))
    listed = (one for one in found if wanted.fate in ("", fates[one]))
    page = list(islice((one for one in listed if wanted.before is None or one < wanted.before), _AT_ONCE + 1))
    return Sight(
        number=len(line),
        time=time_of(step),
        window=step.reading.window,
        untouched=window is None,
        counts=dict(Counter(fates.values())),
        without_text=len(without_text - texts.withdrawn),
        sought=bool(words),
        found=len(found),
        seen=None if is_unsure and not seen else seen,
        added=[] if wanted.fate else [Added(one.name, _around(one.text, words)) for one in added[-_AT_ONCE:]],
        messages=list(map(viewer.message, page[:_AT_ONCE])),
        more=len(page) > _AT_ONCE,
    )


class _Messages:
    def __init__(self, sent: Sent, window: Window | None, texts: Texts, words: str) -> None:
        self._entries = sent.first
        self._items = texts.items
        self._withdrawn = texts.withdrawn
        self._words = words
        self._cuts = {cut.index: cut for cut in window.cuts} if window else {}
        self._quotes = quotes_in(window.opening.text) if window and window.opening else {}
        self._passages: dict[int, list[str]] = {}
        for turn in window.turns if window else ():
            for passage, conversation, message_id in recalled_in(turn):
                if not conversation:
                    self._passages.setdefault(message_id, []).append(texts.passages.get(passage, ""))
        self.fates = fates_of(sent, window, self._passages)

    def with_words(self, ids: Sequence[int]) -> list[int]:
        stored = (one for one in ids if one in self._items)
        return [one for one in stored if self._words in comparable(self._items[one].transcript())]

    def was_shown(self, message_id: int) -> bool:
        """Whether the model got some of it that only its own text can show. The opening's quotes are stored."""
        is_outside = self.fates[message_id] in (Fate.LEFT_OUT, Fate.DROPPED, Fate.QUOTED)
        return not is_outside or message_id in self._passages

    def message(self, message_id: int) -> Message:
        item, fate, words = self._items.get(message_id), self.fates[message_id], self._words
        role = _role_of(self._entries[message_id], item)
        if item is None:
            role += ", edited or deleted since" if message_id in self._withdrawn else ""
            return Message(message_id, role, fate, None, None, seen=False)
        text = item.transcript()
        got = self._got(message_id, item)
        shown = _around(got, words) if got and got != text else None
        return Message(message_id, role, fate, _around(text, words), shown, bool(words) and words in comparable(got))

    def _got(self, message_id: int, item: Item) -> str:
        match self.fates[message_id]:
            case Fate.IN_VIEW:
                return item.transcript()
            case Fate.CUT:
                return cut_item(item, self._cuts[message_id], message_id).transcript()
            case _:
                return _OMISSION.join((*self._quotes.get(message_id, ()), *self._passages.get(message_id, ())))


def _added_by(window: Window | None, texts: Texts) -> Iterator[Added]:
    if window is None:
        return
    if window.opening:
        yield Added("The opening, with its handoff and notes", window.opening.text)
    for turn in window.turns:
        for call, result in hidden_calls(turn):
            yield Added(f"A hidden call of {call.name}", f"{call.arguments}\n\n{result}")
    for passage, text in texts.passages.items():
        if isinstance(passage, Quote) and passage.conversation:
            yield Added(f"From conversation {passage.conversation[:8]}", text)


def _role_of(entry: OutlineEntry, item: Item | None) -> str:
    if entry.digest == SYSTEM_PROMPT:
        return "system prompt, which is never stored"
    return "tool" if item and item.results else Role(entry.role).name.lower()


def _around(text: str, words: str) -> str:
    """At most `_LONGEST_TEXT` characters of it, with the words near their start."""
    if len(text) <= _LONGEST_TEXT:
        return text
    text = " ".join(text.split()) if words else text
    start = max(0, text.lower().find(words) - _LONGEST_TEXT // 20)
    stop = start + _LONGEST_TEXT
    return "[…] " * (start > 0) + text[start:stop] + " […]" * (stop < len(text))
