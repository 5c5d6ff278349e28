"""A history in passages, in SQLite's full-text index. It is the same however it came to hold its messages."""

import re
import sqlite3
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import Any

from msgspec import Struct, json

from transom.history.items import Role
from transom.search.words import Term, indexable

_PASSAGE_BYTES = 300
"""This is about 70 tokens in any script: enough to state a fact, and little enough that many fit."""
_BREAKS = [re.compile(rf"(?s).*{end}") for end in (r"(?:[.!?]\s|[\n。！？])", r"[\s，、]", r"\W")]
_SPACE = re.compile(r"\s*")
_PASSAGES_AT_ONCE = 100
_MOST_MATCHES = 25_000
"""Ranking takes about a microsecond for each match, and words that match this often say little."""
_BYTES_PER_PASSAGE, _BYTES_PER_MESSAGE = 8, 50

# SQLite works without the interpreter's lock, but a busy process is slow to give that back after each row. So rows
# go in and come out as one JSON value.
_CREATE = """
CREATE VIRTUAL TABLE passages
USING fts5(text, content='', tokenize="porter unicode61 remove_diacritics 0 categories 'L* N* M*'")
"""
_INSERT = "INSERT INTO passages(rowid, text) SELECT ? + key, value FROM json_each(?)"
_DELETE = "INSERT INTO passages(passages, rowid, text) SELECT 'delete', ? + key, value FROM json_each(?)"
_COUNTS = """
SELECT json_group_array((SELECT count(*) FROM passages WHERE passages MATCH value AND rowid < ?)) FROM json_each(?)
"""
_BEST = """
SELECT json_group_array(json_array(number, score)) FROM (
    SELECT rowid AS number, -bm25(passages) AS score FROM passages WHERE passages MATCH ? AND rowid < ?
    ORDER BY score DESC, number DESC LIMIT ?
)
"""
_NEWEST = "SELECT (SELECT rowid FROM passages WHERE passages MATCH ? AND rowid < ? ORDER BY rowid DESC LIMIT 1)"
_SIZE = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"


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
    stop: int
    """Where the passage starts and ends in the message's text."""


class Index:
    """Passages are numbered in time order. Any thread may use an index, one at a time."""

    def __init__(self) -> None:
        self.firsts = array("I", [0])
        """The number of each message's first passage."""
        self.messages = array("I")
        """The message of each passage."""
        self.roles = bytearray()
        self.encoded: list[bytes] = []
        """Each message's text in UTF-8, since one emoji makes a string four times as large."""
        self.text_bytes = 0
        self._stops = array("I")
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._database.close).atexit = False
        self._database.execute(_CREATE)

    def __len__(self) -> int:
        return len(self.roles)

    @property
    def size(self) -> int:
        """Roughly the bytes of memory that it holds."""
        places = _BYTES_PER_PASSAGE * len(self.messages) + _BYTES_PER_MESSAGE * len(self)
        return self.text_bytes + places + int(self._value(_SIZE))

    def extend(self, messages: Iterable[tuple[str, Role]]) -> None:
        """If reading the messages fails, the index is not to be used again."""
        texts = (passage for text, role in messages for passage in self._append(text, role))
        with self._database:
            self._write(_INSERT, len(self.messages), texts)

    def truncate(self, length: int) -> None:
        """Forgets the messages from `length` on."""
        if length >= len(self):
            return
        kept = self.firsts[length]
        # The full-text index keeps no text, so it has to be told what to forget.
        with self._database:
            self._write(_DELETE, kept, (text for at in range(length, len(self)) for text in self._passage_texts(at)))
        self.text_bytes -= sum(map(len, self.encoded[length:]))
        del self.messages[kept:], self._stops[kept:]
        del self.firsts[length + 1 :], self.roles[length:], self.encoded[length:]

    def blank(self, messages: Iterable[int]) -> None:
        """Forgets the text of these messages. They keep their numbers, and their passages match nothing."""
        with self._database:
            for message in messages:
                self._write(_DELETE, self.firsts[message], self._passage_texts(message))
                self.text_bytes -= len(self.encoded[message])
                self.encoded[message] = b""

    def text(self, message: int) -> str:
        return self.encoded[message].decode(errors="surrogatepass")

    def passage(self, number: int) -> Passage:
        message = self.messages[number]
        start = self._stops[number - 1] if number > self.firsts[message] else 0
        return Passage(message, start, self._stops[number])

    def passages(self, message: int) -> range:
        return range(self.firsts[message], self.firsts[message + 1]) if message < len(self) else range(0)

    def overlapping(self, piece: Passage) -> range:
        """The passages that share text with a piece of a message."""
        numbers = self.passages(piece.index)
        first = bisect_right(self._stops, piece.start, numbers.start, numbers.stop)
        last = bisect_right(self._stops, piece.stop - 1, first, numbers.stop)
        return range(first, min(last + 1, numbers.stop))

    def rarest_first(self, terms: Sequence[Term], stop: int) -> list[Term]:
        """Those of the terms that a passage before `stop` holds. In a very large index, the commonest are left out."""
        counts = json.decode(self._value(_COUNTS, stop, _as_json(map(_quoted, terms))))
        held = sorted(pair for pair in zip(counts, terms, strict=True) if pair[0])
        affordable = bisect_right(list(accumulate(count for count, _ in held)), _MOST_MATCHES)
        return [term for _, term in held[: max(1, affordable)]]

    def best(self, terms: Sequence[Term], stop: int, most: int) -> dict[int, float]:
        """The BM25 scores of the best passages before `stop` that hold any of the terms."""
        return dict(json.decode(self._value(_BEST, " OR ".join(map(_quoted, terms)), stop, most))) if terms else {}

    def newest(self, terms: Sequence[Term], stop: int) -> int | None:
        """The last passage before `stop` that holds all of the terms."""
        number: int | None = self._value(_NEWEST, " AND ".join(map(_quoted, terms)), stop)
        return number

    def _append(self, text: str, role: Role) -> Iterator[str]:
        """Records a message, and yields its passages as they are cut."""
        message, encoded = len(self), encode(text)
        self.roles.append(role)
        self.encoded.append(encoded)
        self.text_bytes += len(encoded)
        for start, stop in _cut(text, _PASSAGE_BYTES * len(text) // max(1, len(encoded))):
            self.messages.append(message)
            self._stops.append(stop)
            yield text[start:stop]
        self.firsts.append(len(self.messages))

    def _passage_texts(self, message: int) -> Iterator[str]:
        text = self.text(message)
        return (text[passage.start : passage.stop] for passage in map(self.passage, self.passages(message)))

    def _write(self, statement: str, first: int, texts: Iterator[str]) -> None:
        """Small batches bound both the memory and the time for which Python runs without a pause."""
        while batch := list(islice(texts, _PASSAGES_AT_ONCE)):
            self._database.execute(statement, (first, _as_json(map(indexable, batch))))
            first += len(batch)

    def _value(self, query: str, *arguments: object) -> Any:
        return self._database.execute(query, arguments).fetchone()[0]


def encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _as_json(texts: Iterable[str]) -> str:
    return json.encode(list(texts)).decode()


def _quoted(term: Term) -> str:
    """In quotes, nothing that a query holds is syntax."""
    phrase = indexable(term.text).replace('"', " ")
    return f'"{phrase}"*' if term.is_prefix else f'"{phrase}"'


def _cut(text: str, width: int) -> Iterator[tuple[int, int]]:
    """Passages end at a sentence if they can, and take the whitespace after them. The last is never a scrap."""
    start = 0
    while len(text) - start > width:
        earliest, latest = start + width // 3, min(start + width, len(text) - width // 4)
        ends = (pattern.match(text, earliest, latest) for pattern in _BREAKS)
        stop = next((end.end() for end in ends if end), latest)
        stop = space.end() if (space := _SPACE.match(text, stop)) else stop
        yield start, stop
        start = stop
    if start < len(text):
        yield start, len(text)
