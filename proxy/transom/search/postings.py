"""Which messages hold which words: an in-memory FTS5 table that keeps no text.

SQLite before 3.43 cannot delete from such a table. So a row is never reused, and the rows of forgotten messages
stay until their owner builds the table anew.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Sequence
from heapq import nlargest

from transom.search.terms import Phrase, spaced

_SCHEMA = """
CREATE VIRTUAL TABLE texts USING fts5(text, content='', columnsize=0, tokenize='ascii');
CREATE VIRTUAL TABLE words USING fts5vocab(texts, row);
CREATE VIRTUAL TABLE uses USING fts5vocab(texts, instance);
"""
_BLOB = 1024
"""FTS5 cuts very long words short, so a message with a word this long may hold anything."""
_COMMON = 500
_UBIQUITOUS = 2500
_MAX_PHRASE = 8
_MAX_HOSTS = 256
_MAX_HEADS = 24
_CONNECTION_BYTES = 150_000
_MESSAGE_BYTES = 150


class Postings:
    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.executescript(_SCHEMA)
        self.lengths: list[int] = []
        """Each message's length in characters."""
        self.forgotten = 0
        """The characters of forgotten messages that are still in the table."""
        self._next_row = 0
        self._ids: dict[int, int] = {}
        self._blobs: set[int] = set()
        self._common: dict[bytes, int] = {}
        self._vocabulary = bytearray()
        """Every word, between spaces; empty until it is needed."""
        self._vocabulary_bound = 0
        self._table_bytes = 0

    @property
    def size(self) -> int:
        return _CONNECTION_BYTES + self._table_bytes + len(self._vocabulary) + _MESSAGE_BYTES * len(self.lengths)

    def extend(self, texts: Iterable[str]) -> None:
        # Gathered first, so that a source that fails half way leaves rows and ids in step.
        texts = list(texts)
        with self._db:
            self._db.executemany("INSERT INTO texts(rowid, text) VALUES (?, ?)", map(self._admit, texts))
        (self._table_bytes,) = self._db.execute(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        ).fetchone()

    def truncate(self, length: int) -> None:
        while len(self.lengths) > length:
            self.forgotten += self.lengths.pop()
            self._blobs.discard(self._ids.popitem()[1])

    def frequency(self, word: bytes) -> int:
        """About how often a word is used, which is what `uses` costs. Common words are slow to count, so only once."""
        if word in self._common:
            return self._common[word]
        row = self._db.execute("SELECT cnt FROM words WHERE term = ?", (word.decode(),)).fetchone()
        count = row[0] if row else 0
        if count >= _COMMON:
            self._common[word] = count
        return count

    def uses(self, phrase: Phrase) -> dict[int, int]:
        """How often each message uses a word. A longer phrase, or a word that is everywhere, counts once in each."""
        if len(phrase) > 1 or self._common.get(phrase[0], 0) > _UBIQUITOUS:
            return dict.fromkeys(self._matching(_quoted(phrase)), 1)
        rows = Counter(self._db.execute("SELECT doc FROM uses WHERE term = ?", (phrase[0].decode(),)))
        return {self._ids[row]: count for (row,), count in rows.items() if row in self._ids}

    def hosts(self, part: bytes, most: int) -> list[bytes]:
        """Words that hold `part`, which may end in a space to mean their end. It stops at one more than `most`."""
        vocabulary = self._vocabulary or self._read_vocabulary()
        found: dict[bytes, None] = {}
        end = 0
        while len(found) <= most and (at := vocabulary.find(part, end)) >= 0:
            end = vocabulary.index(b" ", at)
            found[bytes(vocabulary[vocabulary.rindex(b" ", 0, at) + 1 : end])] = None
        return list(found)

    def with_words(self, text: str) -> list[int]:
        """The messages that may hold the text, if its words are whole."""
        words = spaced(text).split()
        if len(words) > _MAX_PHRASE:
            return self._with_inner(words)
        return self._matching(_quoted(words)) if words else []

    def with_fragment(self, text: str) -> Iterable[int]:
        """All messages that may hold the text, though it starts or ends inside a word."""
        line = spaced(text)
        words = line.split()
        if not words:
            return range(len(self.lengths))
        if len(words) > _MAX_PHRASE:
            return self._blobs.union(self._with_inner(words))
        head, *rest = words
        open_end = "" if line.endswith(b" ") else "*"
        if line.startswith(b" "):
            choices = [_quoted(words) + open_end]
        elif line == head:
            choices = [_quoted([host]) for host in self.hosts(head, _MAX_HOSTS)]
            if len(choices) > _MAX_HOSTS:
                return range(len(self.lengths))
        else:
            choices = [_quoted([host, *rest]) + open_end for host in self.hosts(head + b" ", _MAX_HEADS)]
            if len(choices) > _MAX_HEADS:
                return self.with_fragment(line[len(head) :].decode())
        return self._blobs.union(self._matching(" OR ".join(choices)) if choices else ())

    def _with_inner(self, words: list[bytes]) -> list[int]:
        """A long phrase is slow to match, and its longest words are enough to narrow the search."""
        longest = nlargest(_MAX_PHRASE, dict.fromkeys(words[1:-1]), key=len)
        return self._matching(" AND ".join(_quoted([word]) for word in longest))

    def _admit(self, text: str) -> tuple[int, bytes]:
        line, row, message = spaced(text), self._next_row, len(self.lengths)
        self._next_row += 1
        self._ids[row] = message
        self.lengths.append(len(text))
        step = _BLOB // 2
        if len(line) >= _BLOB and any(line.find(b" ", at - step, at) < 0 for at in range(step, len(line) + 1, step)):
            self._blobs.add(message)
        if self._vocabulary:
            # Appending repeats words, but spares each search a pass over the whole table.
            self._vocabulary += b" ".join({*line.split()}) + b" "
            if len(self._vocabulary) > self._vocabulary_bound:
                self._vocabulary = bytearray()
        return row, line

    def _read_vocabulary(self) -> bytearray:
        sql = "SELECT CAST(group_concat(term, ' ') AS BLOB) FROM words WHERE length(CAST(term AS BLOB)) < ?"
        (words,) = self._db.execute(sql, (_BLOB,)).fetchone()
        self._vocabulary = bytearray(b" %b " % (words or b""))
        self._vocabulary_bound = 4 * len(self._vocabulary)
        return self._vocabulary

    def _matching(self, expression: str) -> list[int]:
        rows = self._db.execute("SELECT rowid FROM texts WHERE texts MATCH ?", (expression,))
        return [self._ids[row] for (row,) in rows if row in self._ids]


def _quoted(words: Sequence[bytes]) -> str:
    """An FTS5 phrase. Words hold no ASCII but letters and digits, so nothing in them is syntax."""
    return '"' + b" ".join(words).decode() + '"'
