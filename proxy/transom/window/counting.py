"""Unscaled estimates of tokens, each made once."""

import re
from collections.abc import Callable, Hashable, Sequence
from itertools import compress, repeat
from operator import not_, sub

from transom.history.canonical import MESSAGE_OVERHEAD
from transom.history.history import History
from transom.history.items import Item
from transom.history.steps import Cut, Opening, Round, Turn, Window
from transom.lru import Memo
from transom.window.cutting import cut_item, shorten

CALL_OVERHEAD = 8
_BEFORE_TAG = re.compile("\n(?=<)")


class Meter:
    def __init__(self, count: Callable[[str], int]) -> None:
        self.count = count
        self._known: Memo[Hashable, int] = Memo(50_000)

    def constant(self, text: str | bytes) -> int:
        """Counts a text that comes again on every request, and remembers the count."""
        key = len(text), hash(text)
        known = self._known.get(key)
        if known is None:
            known = self._known.keep(key, self.count(text if isinstance(text, str) else text.decode(errors="replace")))
        return known

    def elements(self, text: str) -> int:
        """Counts a text of tagged elements one by one, since an opening repeats most of those of the last one."""
        return sum(self.constant(f"{element}\n") for element in _BEFORE_TAG.split(text))

    def item(self, item: Item) -> int:
        """Counts a message without its reasoning, which the client may not send back."""
        tokens = MESSAGE_OVERHEAD + self.count(item.text)
        for call in item.calls:
            tokens += CALL_OVERHEAD + self.count(call.arguments)
        for result in item.results:
            tokens += MESSAGE_OVERHEAD + self.count(result.text)
        for _, billed in item.media:
            tokens += billed
        return tokens

    def message(self, history: History, index: int, cut: Cut | None = None) -> int:
        fingerprint = history.facts.fingerprints[index]
        known = self._known.get(key := (fingerprint, cut) if cut else fingerprint)
        if known is None:
            item = cut_item(history[index], cut, history.id_of(index)) if cut else history[index]
            known = self._known.keep(key, self.item(item) + self.count(item.reasoning))
        return known

    def messages(self, history: History, indexes: Sequence[int], cuts: tuple[Cut, ...]) -> int:
        if not cuts and isinstance(indexes, range):
            # This looks up a whole window without a call in Python for each message.
            sizes = list(map(self._known.get, history.facts.fingerprints[indexes.start : indexes.stop]))
            missing = compress(indexes, map(not_, sizes))
            return sum(filter(None, sizes)) + sum(map(self.message, repeat(history), missing))
        cut_at = {cut.index: cut for cut in cuts}
        return sum(self.message(history, index, cut_at.get(index)) for index in indexes)

    def roughly(self, history: History, start: int) -> int:
        """The messages from `start` on, with its weight for each that has not been counted."""
        weights = history.facts.weights
        each = map(sub, weights[start + 1 :], weights[start:])
        return sum(map(self._known.get, history.facts.fingerprints[start:], each))

    def fragments(self, texts: tuple[str | None, ...]) -> int:
        return sum(MESSAGE_OVERHEAD + self.constant(text) for text in texts if text)

    def round(self, hidden: Round) -> int:
        return hidden.tokens + self.fragments(hidden.results + hidden.fragments)

    def turn(self, turn: Turn) -> int:
        """Counts what a turn adds to the client's own messages."""
        tokens = (
            self.fragments(turn.fragments)
            + sum(map(self.round, turn.rounds))
            + (turn.recall.tokens if turn.recall else 0)
        )
        if turn.reply:
            for call, result in zip(turn.reply.calls, turn.reply.results, strict=True):
                if result is not None:
                    tokens += CALL_OVERHEAD + self.count(call.arguments) + self.fragments((result,))
        return tokens

    def opening(self, history: History, opening: Opening) -> int:
        media = sum(billed for index in opening.media for _, billed in history[index].media)
        return MESSAGE_OVERHEAD + self.elements(opening.text) + media

    def additions(self, history: History, window: Window) -> int:
        """All that a window holds besides the client's messages and its base."""
        turns = sum(map(self.turn, window.turns))
        if window.opening is None:
            return turns
        beside = *history.pinned_before(window.start), *window.opening.before, *window.opening.after
        return turns + self.messages(history, beside, window.cuts) + self.opening(history, window.opening)

    def window(self, history: History, window: Window) -> int:
        """All that follows a window's base."""
        tail = range(window.start or history.head, len(history))
        return self.additions(history, window) + self.messages(history, tail, window.cuts)

    def fitting(self, text: str, tokens: int) -> int:
        """How many characters of the text's two ends come to about `tokens` and no more."""
        keep = min(len(text), max(0, tokens) * 8)
        while keep and (size := self.count(text[: keep * 3 // 5] + text[len(text) - keep * 2 // 5 :])) > tokens:
            keep = min(keep * tokens // size, keep * 97 // 100)
        return keep

    def clip(self, text: str, tokens: int, message_id: int, reader: str) -> str:
        """The text of a message, whole if it fits."""
        if len(text) <= tokens * 8 and self.count(text) <= tokens:
            return text
        return shorten(text, self.fitting(text, tokens - 30), message_id, reader)

    def front(self, text: str, tokens: int) -> str:
        """As much of its beginning as fits."""
        text = text[: max(0, tokens) * 8]
        while (size := self.count(text)) > max(0, tokens):
            text = text[: min(len(text) * tokens // size, len(text) * 97 // 100)]
        return text

    def abridged(self, text: str, tokens: int) -> str:
        """A text that has no history id, with its middle taken out if it does not fit."""
        if len(text) <= max(0, tokens) * 8 and self.count(text) <= tokens:
            return text
        keep = self.fitting(text, tokens - 4)
        return f"{text[: keep * 3 // 5]} […] {text[len(text) - keep * 2 // 5 :]}"


def level(sizes: list[int], allowance: int) -> int:
    """The highest bound on each size under which they all fit. Only the largest are above it."""
    for position, size in enumerate(sorted(sizes)):
        share = allowance // (len(sizes) - position)
        if size > share:
            return max(0, share)
        allowance -= size
    return max(sizes, default=0)
