"""The messages of the errors that incidents stand for.

An error may quote the request. So its message is stored only with the archive, and is otherwise held in memory alone.
"""

from transom.history.canonical import digest
from transom.lru import Lru
from transom.store.archive_queries import has_archive_tables
from transom.store.database import Database
from transom.store.rows import Incident

_PER_INCIDENT = 3
_MOST_HELD = 900
# The incident may have been forgotten meanwhile.
_ADD = """
INSERT INTO error_messages SELECT digest, $2 FROM incidents WHERE digest = $1
ON CONFLICT (incident) DO UPDATE SET lines = excluded.lines"""


class ErrorMessages:
    def __init__(self) -> None:
        self.are_stored = False
        self._held = Lru[int, tuple[str, ...]](_MOST_HELD)

    def note(self, incident: Incident, message: str) -> None:
        """The message must be one line. An incident keeps its newest few that differ."""
        if message:
            key = digest(*incident)
            older = (one for one in self._held.get(key) or () if one != message)
            self._held.put(key, (message, *older)[:_PER_INCIDENT])

    def clear(self) -> None:
        self._held.clear()

    async def write(self, database: Database, incidents: list[Incident]) -> None:
        """The incidents' own rows must have been written."""
        keys = sorted(digest(*incident) for incident in incidents) if self.are_stored else []
        if rows := [(key, "\n".join(messages)) for key in keys if (messages := self._held.get(key))]:
            await database.write([(_ADD, rows)])

    async def of(self, database: Database, incidents: list[Incident]) -> list[tuple[str, ...]]:
        """The messages of each incident, newest first."""
        has_table = incidents and await has_archive_tables(database)
        rows = await database.browse("SELECT incident, lines FROM error_messages") if has_table else ()
        stored = {key: tuple(lines.split("\n")) for key, lines in rows}
        keys = (digest(*incident) for incident in incidents)
        return [self._held.get(key) or stored.get(key, ()) for key in keys]
