"""Search of a history."""

import sqlite3
from collections.abc import Callable, Iterable

from msgspec import Struct

from transom.conversation.terms import spaced, terms


class Hit(Struct, frozen=True):
    id: int
    passage: str
    offset: int


class Index:
    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.execute("CREATE VIRTUAL TABLE texts USING fts5(text, tokenize='porter ascii')")
        self._length = 0

    def __len__(self) -> int:
        return self._length

    @property
    def size(self) -> int:
        return int(
            self._db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()[0]
        )

    def extend(self, texts: Iterable[str]) -> None:
        with self._db:
            for text in texts:
                self._db.execute("INSERT INTO texts(rowid, text) VALUES (?, ?)", (self._length, spaced(text)))
                self._length += 1

    def truncate(self, length: int) -> None:
        with self._db:
            self._db.execute("DELETE FROM texts WHERE rowid >= ?", (length,))
        self._length = min(length, self._length)

    def search(self, query: str, text_of: Callable[[int], str], limit: int = 5, before: int | None = None) -> list[Hit]:
        match = " OR ".join('"' + b" ".join(term).decode() + '"' for term in terms(query[:1000]))
        if not match:
            return []
        sql = "SELECT rowid FROM texts(?) ORDER BY rowid >= ?, rank LIMIT ?"
        hits = []
        for (found,) in self._db.execute(sql, (match, len(self) if before is None else before, limit)):
            text = text_of(found)
            offset = max(0, text.find(query) - 80)
            hits.append(Hit(found, " ".join(text[offset : offset + 280].split()), offset))
        return hits
