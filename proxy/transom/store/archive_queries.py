"""Reading the archive for people. Requests read it through `archive.py`. Each function raises StoreFailure."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec

from transom.history.archive import ArchivedLine, Changes, item_from
from transom.history.items import Item
from transom.store.database import Database, among, placeholders
from transom.store.rows import Conversation

_FIRST_FORMAT = 3
_KEYS_AT_ONCE = 500
_IS_ARCHIVED = "EXISTS (SELECT 1 FROM archive_steps WHERE conversation = conversations.id)"
_decode_changes = msgspec.msgpack.Decoder(Changes).decode


async def has_archive_tables(database: Database) -> bool:
    """A store that is only read may still have an older format."""
    return await database.version() >= _FIRST_FORMAT


async def archived_among(database: Database, ids: Sequence[str]) -> set[str]:
    if not await has_archive_tables(database):
        return set()
    sql = f"SELECT id FROM conversations WHERE id IN ({{}}) AND {_IS_ARCHIVED}"
    return {row[0] for row in await among(database.browse, sql, ids)}


async def newest_archived(database: Database, most: int) -> list[str]:
    if not await has_archive_tables(database):
        return []
    sql = f"SELECT id FROM conversations WHERE {_IS_ARCHIVED} ORDER BY seen DESC, head DESC LIMIT $1"
    return [row[0] for row in await database.browse(sql, most)]


async def count_unarchived(database: Database) -> int:
    where = f" WHERE NOT {_IS_ARCHIVED}" if await has_archive_tables(database) else ""
    number: int = (await database.browse(f"SELECT count(*) FROM conversations{where}"))[0][0]
    return number


async def archived_bytes(database: Database, ids: Sequence[str]) -> dict[str, int]:
    sql = "SELECT conversation, sum(length(data)) FROM archive_texts WHERE conversation IN ({}) GROUP BY conversation"
    return {name: int(size) for name, size in await among(database.browse, sql, ids)}


async def all_texts(database: Database, ids: Sequence[str]) -> list[tuple[str, int, bytes]]:
    """The conversation, the key and the bytes of each text. They include other forks' texts, and edited ones."""
    sql = "SELECT conversation, digest, data FROM archive_texts WHERE conversation IN ({})"
    return [(name, key, data) for name, key, data in await among(database.browse, sql, ids)]


class StoredArchive:
    """One conversation's archive. Texts are read only when they are asked for."""

    def __init__(self, database: Database, conversation: Conversation, steps: dict[int, tuple[int, bytes]]) -> None:
        self._database = database
        self._conversation = conversation.id
        self._steps = steps
        # The head has no archive if that was turned off before it.
        newest = conversation.head if conversation.head in steps else max(steps, default=0)
        self.newest = self.line_at(newest)
        """This is the main line."""
        self.standing = {one.key for one in (*self.newest.messages.values(), *self.newest.notes)}
        """The keys of the texts that may be shown, since nobody has edited or deleted them."""

    @classmethod
    async def read(cls, database: Database, conversation: Conversation) -> "StoredArchive":
        """It is empty if the conversation has none."""
        sql = "SELECT step, base, changes FROM archive_steps WHERE conversation = $1"
        rows = await database.browse(sql, conversation.id) if await has_archive_tables(database) else ()
        return cls(database, conversation, {step: (base, changes) for step, base, changes in rows})

    def line_at(self, step: int) -> ArchivedLine:
        """It is empty if the step is not archived."""
        return ArchivedLine().after(step, list(self._changes_back_from(step))[::-1])

    def ever_archived(self) -> set[int]:
        """The ids of the main line's messages that have had a text."""
        return {one.id for changes in self._changes_back_from(self.newest.step) for one in changes.added}

    async def items(self, keys: Iterable[int]) -> dict[int, Item]:
        """The texts with these keys, as far as they are standing."""
        wanted = list(self.standing.intersection(keys))
        items: dict[int, Item] = {}
        for start in range(0, len(wanted), _KEYS_AT_ONCE):
            some = wanted[start : start + _KEYS_AT_ONCE]
            where = f"digest IN ({placeholders(len(some))}) AND conversation = ${len(some) + 1}"
            sql = f"SELECT digest, data FROM archive_texts WHERE {where}"
            items |= {key: item_from(data) for key, data in await self._database.browse(sql, *some, self._conversation)}
        return items

    def _changes_back_from(self, step: int) -> Iterator[Changes]:
        while step in self._steps:
            step, changes = self._steps[step]
            yield _decode_changes(changes)
