"""A history in passages, and which of them hold which words. It is the same however it came to hold its messages."""

import re
from array import array
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat

from msgspec import Struct

from transom.history.items import Role
from transom.search.words import fold, is_unspaced, lists, words

CORRECTION = " correction"
"""A word that no text has, under which the passages that may correct something are listed."""
_PASSAGE_BYTES = 400
_TYPED_AT_EACH_END = 4000
_BREAKS = [re.compile(rf"(?s).*{end}") for end in (r"(?:[.!?]\s|[\n。！？])", r"[\s，、]", r"\W")]
_SPACE = re.compile(r"\s*")
_WORD_BYTES, _USE_BYTES, _PLACE_BYTES = 190, 5, 24


class Passage(Struct, frozen=True, array_like=True, order=True):
    index: int
    start: int
    stop: int
    """Offsets into the transcript of the message at `index`."""


class Hit(Struct, frozen=True):
    id: int
    passage: str
    """One line around the best match, verbatim except that each run of whitespace is one space."""
    offset: int
    """Where the passage starts in the message's text."""


class Index:
    """Passages are numbered in time order. Any thread may use an index, one at a time."""

    def __init__(self) -> None:
        self.text = bytearray()
        """All the passages, folded."""
        self.offsets = array("Q", [0])
        """Where each passage begins in `text`."""
        self.firsts = array("I", [0])
        """The number of each message's first passage."""
        self.messages = array("I")
        """The message of each passage."""
        self.roles = bytearray()
        self._stops = array("I")
        self._postings: dict[str, array[int]] = {}
        self._sorted: list[str] = []
        self._uses = 0

    def __len__(self) -> int:
        return len(self.roles)

    @property
    def size(self) -> int:
        """Roughly the bytes of memory that it holds."""
        places = len(self.messages) + len(self)
        return len(self.text) + _WORD_BYTES * len(self._postings) + _USE_BYTES * self._uses + _PLACE_BYTES * places

    def add(self, text: str, role: Role) -> None:
        self.roles.append(role)
        for start, stop in _cut(text):
            number, folded = len(self.messages), fold(text[start:stop])
            self.text += folded.encode()
            self.offsets.append(len(self.text))
            self.messages.append(len(self) - 1)
            self._stops.append(stop)
            held, postings = set(words(folded)), self._postings
            if _may_correct(role, start, len(text) - stop) and lists().corrections.search(folded):
                held.add(CORRECTION)
            for word in held.difference(postings):
                postings[word] = array("I")
                if _is_listed(word):
                    insort(self._sorted, word)
            for word in held:
                postings[word].append(number)
            self._uses += len(held)
        self.firsts.append(len(self.messages))

    def truncate(self, length: int) -> None:
        """Forgets the messages from `length` on."""
        kept = self.firsts[min(length, len(self))]
        for number in range(kept, len(self.messages)):
            for word in set(words(self.folded(number))):
                self._drop_newest_use(word)
        marked = self._postings.get(CORRECTION, ())
        while marked and marked[-1] >= kept:
            self._drop_newest_use(CORRECTION)
        del self.text[self.offsets[kept] :], self.offsets[kept + 1 :], self.messages[kept:], self._stops[kept:]
        del self.firsts[length + 1 :], self.roles[length:]

    def passage(self, number: int) -> Passage:
        message = self.messages[number]
        return Passage(message, self._stops[number - 1] if number > self.firsts[message] else 0, self._stops[number])

    def passages(self, message: int) -> range:
        return range(self.firsts[message], self.firsts[message + 1]) if message < len(self) else range(0)

    def overlapping(self, pieces: Iterable[Passage]) -> Iterator[int]:
        """The passages that share text with some pieces of messages."""
        firsts, stops, length = self.firsts, self._stops, len(self)
        for piece in pieces:
            if piece.index < length:
                end = firsts[piece.index + 1]
                for number in range(bisect_right(stops, piece.start, firsts[piece.index], end), end):
                    yield number
                    if stops[number] >= piece.stop:
                        break

    def span(self, message: int) -> range:
        """Where a message stands in `text`."""
        return range(self.offsets[self.firsts[message]], self.offsets[self.firsts[message + 1]])

    def number_at(self, offset: int) -> int:
        return bisect_right(self.offsets, offset) - 1

    def folded(self, number: int) -> str:
        return self.text[self.offsets[number] : self.offsets[number + 1]].decode()

    def spaces(self, number: int) -> int:
        return self.text.count(32, self.offsets[number], self.offsets[number + 1])

    def uses(self, words: Iterable[str], stop: int) -> Iterator[int]:
        """How many passages before `stop` hold each word."""
        return map(bisect_left, map(self._postings.get, words, repeat(())), repeat(stop))

    def holding(self, word: str, stop: int) -> Sequence[int]:
        numbers = self._postings.get(word, ())
        return numbers[: bisect_left(numbers, stop)]

    def starting(self, prefix: str, most: int) -> list[str]:
        """The first words, in alphabetical order, that begin with a prefix."""
        at = bisect_left(self._sorted, prefix)
        return self._sorted[at : min(at + most, bisect_left(self._sorted, prefix + "\U0010ffff", at))]

    def _drop_newest_use(self, word: str) -> None:
        self._uses -= 1
        self._postings[word].pop()
        if not self._postings[word]:
            del self._postings[word]
            if _is_listed(word):
                del self._sorted[bisect_left(self._sorted, word)]


def _may_correct(role: Role, start: int, rest: int) -> bool:
    """A model that corrects itself says so at once, a tool corrects nobody, and a long message's middle was pasted."""
    return min(start, rest) < _TYPED_AT_EACH_END if role == Role.USER else role == Role.ASSISTANT and not start


def _cut(text: str) -> Iterator[tuple[int, int]]:
    """Passages end at a sentence if they can, and take the whitespace after them."""
    width = _PASSAGE_BYTES * len(text) // max(1, len(text.encode(errors="replace")))
    start = 0
    while start < len(text):
        stop = min(len(text), start + width)
        if stop < len(text):
            ends = (pattern.match(text, start + width // 3, min(stop, len(text) - width // 4)) for pattern in _BREAKS)
            stop = next((end.end() for end in ends if end), stop)
            stop = space.end() if (space := _SPACE.match(text, stop)) else stop
        yield start, stop
        start = stop


def _is_listed(word: str) -> bool:
    """Whether the word may be another's form, and so has to be found by its beginning."""
    return word.isalnum() if word.isascii() else not is_unspaced(word)
