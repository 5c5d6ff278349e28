"""Finding conversations by their words. There is no index: a search reads the newest text, up to these bounds."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import NamedTuple

from transom.history.archive import item_from
from transom.overview.texts import comparable, texts_in
from transom.store.archive_queries import StoredArchive, all_texts, archived_bytes, newest_archived
from transom.store.excerpts import Excerpt
from transom.store.rows import Conversation
from transom.store.tables import Tables

MOST_STEPS = 10_000
"""Of those that hold an opening, a handoff or a note."""
MOST_ARCHIVES = 10_000
MOST_ARCHIVED_BYTES = 200_000_000

_AT_ONCE = 200
_BYTES_AT_ONCE = 4_000_000


class Found(NamedTuple):
    conversations: list[Conversation]
    """The newest come first."""
    unsearched: bool
    """Older text was left unsearched."""


async def search(tables: Tables, terms: Sequence[str], excerpts: Mapping[str, Excerpt], most: int) -> Found:
    """The conversations that have every term. A term may begin the id, or be in the model, the tenant or the text."""
    found = _Search(tables, terms, most)
    for name, excerpt in excerpts.items():
        found.take(name, found.terms_in(excerpt.task))
    has_read_all = [await found.read_steps(), await found.read_archives()]
    return Found(await found.matches(), not all(has_read_all))


class _Search:
    def __init__(self, tables: Tables, terms: Sequence[str], most: int) -> None:
        self._tables = tables
        self._terms = terms
        self._most = most
        self._needles = list(map(_needle, terms))
        self._in_text: dict[str, set[str]] = {}
        """The terms that each conversation's text has been found to have."""

    def terms_in(self, text: str) -> set[str]:
        text = comparable(text)
        return {term for term in self._terms if term in text}

    def take(self, conversation: str, terms: Iterable[str]) -> None:
        for term in terms:
            self._in_text.setdefault(conversation, set()).add(term)

    async def read_steps(self) -> bool:
        """Returns whether it has read them all."""
        before = 2**63 - 1
        complete = set()
        for _ in range(MOST_STEPS // _AT_ONCE):
            steps, before = await self._tables.texts(before, _AT_ONCE, self._may_match)
            for step in steps:
                self.take(step.conversation, self.terms_in("\n".join(texts_in(step))))
                if len(self._in_text.get(step.conversation, ())) == len(self._terms):
                    complete.add(step.conversation)
            if not before or len(complete) >= self._most:
                break
        return not before

    async def read_archives(self) -> bool:
        """Returns whether it has read them all."""
        ids = await newest_archived(self._tables.database, MOST_ARCHIVES + 1)
        read = size = matches = 0
        async for batch in self._batches(ids[:MOST_ARCHIVES]):
            if size >= MOST_ARCHIVED_BYTES or matches >= self._most:
                break
            texts = await all_texts(self._tables.database, batch)
            hits = await asyncio.to_thread(self._hits_in, texts)
            for conversation in await self._tables.queries.by_id(list(hits)):
                matches += await self._take_standing(conversation, hits[conversation.id])
            read += len(batch)
            size += sum(len(data) for _, _, data in texts)
        return read == len(ids)

    async def matches(self) -> list[Conversation]:
        queries = self._tables.queries
        rows = {one.id: one for one in await queries.named(self._most, self._terms)}
        rows |= {one.id: one for one in await queries.by_id(list(self._in_text)) if not self._missing_in(one)}
        return sorted(rows.values(), key=lambda one: (one.seen, one.head), reverse=True)[: self._most]

    async def _batches(self, ids: Sequence[str]) -> AsyncIterator[list[str]]:
        """Runs of conversations whose texts are few enough to hold at once."""
        for start in range(0, len(ids), _AT_ONCE):
            some = ids[start : start + _AT_ONCE]
            sizes = await archived_bytes(self._tables.database, some)
            batch, size = list[str](), 0
            for name in some:
                batch.append(name)
                size += sizes.get(name, 0)
                if size >= _BYTES_AT_ONCE or name == some[-1]:
                    yield batch
                    batch, size = [], 0

    def _hits_in(self, texts: Iterable[tuple[str, int, bytes]]) -> dict[str, dict[int, set[str]]]:
        """For each conversation, the terms that are in each of its texts, by the text's key."""
        hits: dict[str, dict[int, set[str]]] = {}
        for conversation, key, data in texts:
            if self._may_match(data) and (terms := self.terms_in(item_from(data).transcript())):
                hits.setdefault(conversation, {})[key] = terms
        return hits

    async def _take_standing(self, conversation: Conversation, hits: Mapping[int, set[str]]) -> bool:
        """Text that was edited out, or is another fork's, does not count. Returns whether the conversation matches."""
        if self._missing_in(conversation).difference(*hits.values()):
            return False
        archive = await StoredArchive.read(self._tables.database, conversation)
        for key in archive.standing.intersection(hits):
            self.take(conversation.id, hits[key])
        return not self._missing_in(conversation)

    def _missing_in(self, one: Conversation) -> set[str]:
        names = f"{one.model} {one.tenant}".lower()
        unnamed = {term for term in self._terms if term not in names and not one.id.startswith(term)}
        return unnamed.difference(self._in_text.get(one.id, ()))

    def _may_match(self, data: bytes) -> bool:
        """This is much quicker than decoding a record."""
        return any(map(data.lower().__contains__, self._needles))


def _needle(term: str) -> bytes:
    """Its longest part that can be looked for in bytes, which know letter case only in ASCII."""
    parts = "".join(letter if letter.isascii() or letter == letter.upper() else " " for letter in term).split()
    return max(parts, key=len, default="").encode()
