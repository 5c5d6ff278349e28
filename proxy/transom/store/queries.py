"""The queries behind the dashboard, `transom show` and `transom status`. None of them writes."""

from collections.abc import Sequence
from hashlib import blake2b

from transom.cost import Tally
from transom.store.database import VERSION, Fetch, StoreFailure, among
from transom.store.rows import CONVERSATION_COLUMNS, Conversation, Incident, Incidents

Tallies = dict[tuple[str, str], Tally]
"""The key is a model and its provider."""

_MOST_IN_SESSIONS = 5000
_NO_LIMIT = 2**62
_CONVERSATIONS = f"SELECT {', '.join(CONVERSATION_COLUMNS)} FROM conversations"
# A store of format 2 is read as it is, so its tallies are weighed here as its migration would weigh them.
_WEIGHTS_OF_FORMAT_2 = {
    "prompt_weight": "100 * cached + 1250 * (prompt - cached)",
    "whole_weight": "100 * whole_cached + 1250 * (whole - whole_cached)",
    "written_weight": "5000 * written",
}
_NAMES = "model || ' ' || tenant"
_NAMED = f"(id LIKE {{0}} || '%' ESCAPE '!' OR lower({_NAMES}) LIKE '%' || {{0}} || '%' ESCAPE '!')"


def salted(salt: str, name: str) -> str:
    if not name:
        return ""
    return blake2b(name.encode(errors="replace"), key=salt.encode(), digest_size=8, person=b"name").hexdigest()


def storable(name: str) -> str:
    """No database takes half of a surrogate pair, and PostgreSQL takes no NUL."""
    return name.encode(errors="replace").decode().replace("\0", "?")


class Queries:
    """Each method raises StoreFailure."""

    def __init__(self, fetch: Fetch, salt: str) -> None:
        self._fetch = fetch
        self.salt = salt

    @classmethod
    async def of(cls, fetch: Fetch) -> "Queries":
        rows = await fetch("SELECT value FROM meta WHERE name = 'salt'")
        if not rows:
            raise StoreFailure("no server has finished creating it")
        return cls(fetch, rows[0][0])

    async def conversations(
        self,
        limit: int | None,
        prefix: str = "",
        tenant: str = "",
        user: str = "",
        session: str = "",
        words: Sequence[str] = (),
    ) -> list[Conversation]:
        """Returns the most recently seen. Each lower-case word must begin the id, or be in the model or tenant."""
        if prefix and not (prefix.isascii() and prefix.isalnum()):
            return []
        filters = [
            # Ids are hexadecimal, so this range is the prefix in any collation.
            ("id >= {0} AND id <= {0} || 'z' AND id LIKE {0} || '%'", prefix),
            ("tenant = {0}", storable(tenant)),
            ("end_user = {0}", salted(self.salt, user)),
            ("session = {0} AND session <> ''", salted(self.salt, session)),
            *((_NAMED, word.replace("!", "!!").replace("%", "!%").replace("_", "!_")) for word in words),
        ]
        given = [(sql, value) for sql, value in filters if value]
        where = " AND ".join(sql.format(f"${n}") for n, (sql, _) in enumerate(given, 2)) or "1 = 1"
        sql = f"{_CONVERSATIONS} WHERE {where} ORDER BY seen DESC, head DESC LIMIT $1"
        rows = await self._fetch(sql, _NO_LIMIT if limit is None else limit, *(value for _, value in given))
        return [Conversation(*row) for row in rows]

    async def named(self, limit: int, words: Sequence[str]) -> list[Conversation]:
        """This is `conversations` for words in any script. It may find more than `limit`."""
        if all(map(str.isascii, words)):
            return await self.conversations(limit, words=words)
        # SQLite knows letter case only in ASCII.
        names = [row[0] for row in await self._fetch(f"SELECT DISTINCT {_NAMES} FROM conversations")]
        fitting = [name for name in names if all(word in name.lower() for word in words)]
        sql = f"{_CONVERSATIONS} WHERE {_NAMES} IN ({{}}) ORDER BY seen DESC, head DESC LIMIT {limit}"
        return [Conversation(*row) for row in await among(self._fetch, sql, fitting)]

    async def by_id(self, ids: Sequence[str]) -> list[Conversation]:
        rows = await among(self._fetch, _CONVERSATIONS + " WHERE id IN ({})", ids)
        return [Conversation(*row) for row in rows]

    async def in_session(self, tenant: str, session: str) -> list[Conversation]:
        """All of them, however many. `session` is a salted digest."""
        sql = f"{_CONVERSATIONS} WHERE tenant = $1 AND session = $2 AND session <> ''"
        return [Conversation(*row) for row in await self._fetch(sql, tenant, session)]

    async def in_sessions_of(self, conversations: Sequence[Conversation]) -> list[Conversation]:
        sessions = list({one.session for one in conversations if one.session})
        sql = _CONVERSATIONS + " WHERE session IN ({}) AND session <> '' ORDER BY requests DESC, seen DESC"
        return [Conversation(*row) for row in await among(self._fetch, f"{sql} LIMIT {_MOST_IN_SESSIONS}", sessions)]

    async def tallies(self, ids: Sequence[str]) -> dict[str, Tallies]:
        found: dict[str, Tallies] = {name: {} for name in ids}
        sql = f"SELECT conversation, model, provider, {', '.join(await self._tally_columns())} FROM tallies"
        for name, model, provider, *sums in await among(self._fetch, sql + " WHERE conversation IN ({})", ids):
            found[name][model, provider] = Tally(*sums)
        return found

    async def totals(self) -> tuple[int, int, Tallies]:
        """The conversations, their requests, and the tallies of them all."""
        fetch = self._fetch
        [(number, requests)] = await fetch("SELECT count(*), CAST(sum(requests) AS BIGINT) FROM conversations")
        summed = ", ".join(f"CAST(sum({column}) AS BIGINT)" for column in await self._tally_columns())
        rows = await fetch(f"SELECT model, provider, {summed} FROM tallies GROUP BY model, provider")
        tallies = {(model, provider): Tally(*sums) for model, provider, *sums in rows}
        return number, requests or 0, tallies

    async def _tally_columns(self) -> list[str]:
        [(version,)] = await self._fetch(VERSION)
        computed = _WEIGHTS_OF_FORMAT_2 if int(version) == 2 else {}
        return [computed.get(name, name) for name in Tally._fields]

    async def incidents(self, conversation: str = "") -> list[Incidents]:
        """The newest come first."""
        sql = f"SELECT seen, times, {', '.join(Incident._fields)} FROM incidents"
        rows = await self._fetch(f"{sql} WHERE $1 IN ('', conversation) ORDER BY seen DESC, digest", conversation)
        return [Incidents(Incident(*fields), seen, times) for seen, times, *fields in rows]
