"""Every query that serves a request, writes or decodes steps, once for both databases."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import astuple

from transom.config import schema
from transom.cost import Tally, tally_of, total
from transom.errors import SetupError
from transom.history.canonical import digest
from transom.history.outline import StoredOutline
from transom.history.steps import PreparedHandoff, Step
from transom.store import tombstones
from transom.store.archive import Addition, archive_statements
from transom.store.database import (
    Access,
    Database,
    NoStoreYet,
    Row,
    StoreFailure,
    among,
    placeholders,
    why_unreadable,
)
from transom.store.queries import Queries, salted
from transom.store.records import read_handoff, read_pieces, read_step
from transom.store.rows import CONVERSATION_COLUMNS, Conversation, Incident, Origin
from transom.store.sqlite import Sqlite

STEPS_PER_KEY = 16
_MOST_CANDIDATES = 2000
_EXPIRED_AT_ONCE = 100
MOST_INCIDENTS = 300
_BESIDE = ("rollouts", "incidents")
"""Deleting a conversation does not cascade to the rows of these tables."""


TallyKey = tuple[str, str, str]
"""A conversation, a model and its provider."""


class Link(NamedTuple):
    """A response's place in its chain."""

    name: str
    """This is the response's id, within its tenant."""
    parent: int
    items: bytes


class Entry(NamedTuple):
    step: Step
    outline: StoredOutline
    keys: list[int]
    tenant: str
    api: str
    time: int
    link: Link | None = None
    origin: Origin = Origin()
    archived: Addition | None = None


def _upsert(into: str, rows: str, key: str, changes: Sequence[str]) -> str:
    return f"INSERT INTO {into} {rows} ON CONFLICT ({key}) DO UPDATE SET {', '.join(changes)}"


def _added_up(table: str, columns: Sequence[str]) -> list[str]:
    return [f"{name} = {table}.{name} + excluded.{name}" for name in columns]


def _conversation_upsert() -> str:
    """A step becomes the head if its parent is newer than the head, or if it is as deep and does not depart.

    So a title request leaves the row alone, and an edit or another model takes it over with its second request.
    """
    columns = CONVERSATION_COLUMNS
    # `Tables._update_from` gives these two values after those of the columns.
    parent, claimed_depth = f"${len(columns) + 1}", f"${len(columns) + 2}"
    is_head = f"{parent} > conversations.head OR {claimed_depth} >= conversations.depth"
    of_the_head = ("model", "windows", "used", "token_limit", "head", "depth", "end_user", "session", "standing")
    changes = [
        "seen = excluded.seen",
        *(f"{name} = CASE WHEN {is_head} THEN excluded.{name} ELSE conversations.{name} END" for name in of_the_head),
        *_added_up("conversations", ("requests", "received", "forwarded", "cached")),
    ]
    return _upsert(f"conversations ({', '.join(columns)})", f"VALUES ({placeholders(len(columns))})", "id", changes)


_ADD_CONVERSATION = _conversation_upsert()
_TALLY_KEY = "conversation, model, provider"
_TALLY_VALUES = placeholders(3 + len(Tally._fields))
_TALLY_SUMS = _added_up("tallies", Tally._fields)
_ADD_TALLY = _upsert("tallies", f"VALUES ({_TALLY_VALUES})", _TALLY_KEY, _TALLY_SUMS)
# A conversation may have been forgotten meanwhile, or never have had a reply.
_ADD_SPENT = _upsert("tallies", f"SELECT {_TALLY_VALUES} FROM conversations WHERE id = $1", _TALLY_KEY, _TALLY_SUMS)
_ADD_INCIDENT = f"""
INSERT INTO incidents VALUES ({placeholders(9)})
ON CONFLICT (digest) DO UPDATE SET seen = excluded.seen, times = incidents.times + excluded.times"""
# Each kind has a bound of its own, so that a busy unmanaged client does not push the failures out.
_TRIM_INCIDENTS = f"""
DELETE FROM incidents WHERE kind = $1 AND digest NOT IN (
    SELECT digest FROM incidents WHERE kind = $1 ORDER BY seen DESC LIMIT {MOST_INCIDENTS}
)"""
# Each key gives only its newest steps, so that a key that many share ("hi" and "Hello!") does not crowd out the others.
_FIND = f"""
WITH wanted (k) AS (VALUES {{}})
SELECT k, data FROM wanted CROSS JOIN proofs CROSS JOIN steps WHERE digest = k AND id = step AND step > coalesce(
    (SELECT step FROM proofs WHERE digest = k ORDER BY step DESC LIMIT 1 OFFSET {STEPS_PER_KEY}), 0
) ORDER BY step DESC LIMIT {_MOST_CANDIDATES}"""
_ANCESTORS = """
WITH RECURSIVE line (id, up, data) AS (
    SELECT {id}, {up}, {data} FROM {table} WHERE {id} = $1
    UNION ALL SELECT t.{id}, t.{up}, t.{data} FROM {table} t JOIN line ON t.{id} = line.up
) SELECT id, up, data FROM line"""
_SPEND = """
INSERT INTO rollouts VALUES ($1, $2, $3, $4, $5)
ON CONFLICT (tenant, id) DO UPDATE
SET root = excluded.root, tokens = rollouts.tokens + excluded.tokens, seen = excluded.seen"""
_RENEW = "UPDATE conversations SET seen = $2 WHERE id = (SELECT conversation FROM steps WHERE id = $1)"


async def open_tables(settings: schema.Store, access: Access = Access.SERVE) -> "Tables":
    database: Database
    if "://" in settings.url:
        from transom.store.postgres import Postgres

        database = Postgres(settings.url, settings.timeout)
    else:
        database = Sqlite(settings.url, settings.timeout)
    try:
        await database.open(access)
        if access is Access.SERVE:
            rows = [("salt", secrets.token_hex(16)), ("deletion", "")]
            await database.write([("INSERT INTO meta VALUES ($1, $2) ON CONFLICT DO NOTHING", rows)])
        else:
            await _check_readable(database)
        queries = await Queries.of(database.fetch)
        return Tables(database, queries.salt)
    except BaseException as error:
        await database.close()
        if isinstance(error, StoreFailure):
            raise SetupError(
                f"The store {database.name} cannot be opened: {error}. Fix that, or set another store (--store)."
            ) from None
        raise


async def _check_readable(database: Database) -> None:
    version = await database.version()
    if not version:
        raise NoStoreYet(database.name)
    if reason := why_unreadable(version):
        raise SetupError(f"The store {database.name} {reason}")


class Tables:
    """Each method raises StoreFailure."""

    def __init__(self, database: Database, salt: str) -> None:
        self.database = database
        self.salt = salt
        self.queries = Queries(database.browse, salt)

    async def add(self, entries: Sequence[Entry]) -> None:
        # Replicas lock their rows in one order.
        in_order = sorted(entries, key=lambda entry: entry.step.conversation)
        updates = [self._update_from(entry) for entry in in_order]
        tallies: dict[TallyKey, list[Tally]] = {}
        for entry in entries:
            if (tally := tally_of(entry.step.reading)).requests:
                model, provider = map(_text, entry.origin.listed_as)
                tallies.setdefault((entry.step.conversation, model, provider), []).append(tally)
        holding = (entry.step for entry in entries if entry.step.holds_something and entry.step.holds_text)
        texts = [(step.id, step.conversation, int(step.opening is not None)) for step in holding]
        steps = list(map(_step_row, entries))
        proofs = [(key, entry.step.id) for entry in entries for key in entry.keys]
        links = [(entry.step.id, *entry.link) for entry in entries if entry.link]
        sessions = [
            (entry.step.conversation, salted(self.salt, entry.origin.new_session))
            for entry in entries
            if entry.origin.new_session
        ]
        first_steps = [self._first_step(entry) for entry in in_order if not entry.step.parent]
        await self.database.write(
            [
                (_ADD_CONVERSATION, updates),
                (_ADD_TALLY, [(*key, *total(tallies[key])) for key in sorted(tallies)]),
                ("INSERT INTO steps VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT DO NOTHING", steps),
                ("INSERT INTO proofs VALUES ($1, $2) ON CONFLICT DO NOTHING", proofs),
                ("INSERT INTO responses VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING", links),
                ("INSERT INTO texts VALUES ($1, $2, $3) ON CONFLICT DO NOTHING", texts),
                *archive_statements([entry.archived for entry in in_order if entry.archived]),
                ("INSERT INTO sessions VALUES ($1, $2) ON CONFLICT DO NOTHING", sessions),
                tombstones.inherit(self.salt, first_steps),
                tombstones.undo("conversations", "id", (entry.step.conversation for entry in entries)),
            ]
        )

    async def add_reports(self, incidents: Mapping[Incident, int], spent: Mapping[TallyKey, Tally], time: int) -> None:
        rows = []
        for incident, times in incidents.items():
            storable = incident._replace(model=_text(incident.model))
            rows.append((digest(*incident), *storable, time, times))
        await self.database.write(
            [
                (_ADD_SPENT, [(*map(_text, key), *spent[key]) for key in sorted(spent)]),
                (_ADD_INCIDENT, sorted(rows)),
                (_TRIM_INCIDENTS, sorted({(one.kind,) for one in incidents})),
                tombstones.undo("incidents", "conversation", (one.conversation for one in incidents)),
            ]
        )

    async def find(self, keys: Sequence[int]) -> list[tuple[int, Step]]:
        marks = ", ".join(f"(CAST(${n + 1} AS BIGINT))" for n in range(len(keys)))
        rows = await self.database.fetch(_FIND.format(marks), *keys)
        return [(key, step) for key, data in rows if (step := read_step(data))]

    async def line(self, step: int) -> list[Step]:
        """A step and its links, oldest first; empty if one of them is gone or damaged."""
        stored = await self._ancestors(step, table="steps", id="id", up="link", data="data")
        line = list(filter(None, map(read_step, stored)))
        return line if len(line) == len(stored) else []

    async def outlines(self, step: int, most: int) -> dict[int, StoredOutline]:
        """The stored outlines of a step and of those that it copies from, nearest first, up to `most` of them."""
        sql = _ANCESTORS.format(table="steps", id="id", up="outline_base", data="outline")
        rows = await self.database.fetch(f"{sql} LIMIT {most}", step)
        return {one: StoredOutline(base, pieces) for one, base, data in rows if data and (pieces := read_pieces(data))}

    async def add_handoff(self, key: int, conversation: str, prepared: PreparedHandoff) -> None:
        """Nothing is added to a conversation that has been forgotten meanwhile."""
        sql = "INSERT INTO handoffs SELECT $1, id, $3 FROM conversations WHERE id = $2 ON CONFLICT DO NOTHING"
        await self.database.write([(sql, [(key, conversation, msgspec.msgpack.encode(prepared))])])

    async def handoff(self, key: int) -> PreparedHandoff | None:
        rows = await self.database.fetch("SELECT data FROM handoffs WHERE digest = $1", key)
        return read_handoff(rows[0][0]) if rows else None

    async def renew(self, step: int, time: int) -> bool:
        """Puts off the expiry of a step's conversation. Returns False if it is gone."""
        await self.database.write([(_RENEW, [(step, time)])])
        return bool(await self.database.fetch("SELECT 1 FROM steps WHERE id = $1", step))

    async def response(self, name: str) -> int | None:
        rows = await self.database.fetch("SELECT max(step) FROM responses WHERE name = $1", name)
        step: int | None = rows[0][0]
        return step

    async def has_response(self, step: int) -> bool:
        return bool(await self.database.fetch("SELECT 1 FROM responses WHERE step = $1", step))

    async def chain(self, step: int) -> list[bytes]:
        return await self._ancestors(step, table="responses", id="step", up="parent", data="items")

    async def rollout(self, tenant: str, member: str) -> tuple[str, int]:
        """The root of the rollout that `member` belongs to, and what that has spent."""
        sql = "SELECT r.id, r.tokens FROM rollouts m JOIN rollouts r ON r.tenant = m.tenant AND r.id = m.root"
        rows = await self.database.fetch(f"{sql} WHERE m.tenant = $1 AND m.id = $2", tenant, member)
        return (rows[0][0], rows[0][1]) if rows else (member, 0)

    async def spend(self, tenant: str, root: str, member: str, tokens: int, time: int) -> None:
        rows = [(tenant, name, root, tokens if name == root else 0, time) for name in sorted({root, member})]
        await self.database.write([(_SPEND, rows)])

    async def existing(self, ids: Sequence[str]) -> set[str]:
        rows = await among(self.database.fetch, "SELECT id FROM conversations WHERE id IN ({})", ids)
        return {row[0] for row in rows}

    async def forgotten_among(self, ids: Sequence[str]) -> set[str]:
        rows = await among(self.database.fetch, "SELECT name FROM tombstones WHERE name IN ({})", ids)
        return {row[0] for row in rows}

    async def forgotten_since(self, milliseconds: int) -> set[str]:
        rows = await self.database.fetch("SELECT name FROM tombstones WHERE time >= $1", milliseconds)
        return {row[0] for row in rows}

    async def all_steps(self, conversation: str) -> list[Step]:
        sql = "SELECT data FROM steps WHERE conversation = $1 ORDER BY id"
        return _steps_in(await self.database.browse(sql, conversation))

    async def texts(self, before: int, most: int, wanted: Callable[[bytes], bool]) -> tuple[list[Step], int]:
        """Reads the newest steps with text before an id. Returns the `wanted` ones, and the id to go on from or 0."""
        newest = "SELECT step FROM texts WHERE step < $1 ORDER BY step DESC LIMIT $2"
        rows = await self.database.browse(f"SELECT id, data FROM steps WHERE id IN ({newest})", before, most)
        steps = [step for _, data in rows if wanted(data) and (step := read_step(data))]
        go_on_from = min(row[0] for row in rows) if len(rows) == most else 0
        return steps, go_on_from

    async def newest_texts(self, conversations: Sequence[str]) -> list[Step]:
        """Returns each conversation's newest step with an opening, or else with a note."""
        newest = "SELECT step FROM texts WHERE conversation = c.id ORDER BY opens DESC, step DESC LIMIT 1"
        sql = f"SELECT data FROM conversations c JOIN steps s ON s.id = ({newest}) WHERE c.id IN ({{}})"
        return _steps_in(await among(self.database.browse, sql, conversations))

    async def has_idle(self, before: int) -> bool:
        return bool(await self.database.fetch("SELECT 1 FROM conversations WHERE seen < $1 LIMIT 1", before))

    async def expire(self, before: int) -> int:
        """Deletes a few conversations at a time, each of them whole, so that requests can write in between."""
        idle = f"seen < $1 AND id IN (SELECT id FROM conversations WHERE seen < $1 LIMIT {_EXPIRED_AT_ONCE})"
        expired = 0
        while number := (await self.database.fetch(f"SELECT count(*) FROM conversations WHERE {idle}", before))[0][0]:
            await self.database.write([(f"DELETE FROM conversations WHERE {idle}", [(before,)])])
            expired += number
        beside = [(f"DELETE FROM {table} WHERE seen < $1", [(before,)]) for table in _BESIDE]
        await self.database.write([*beside, tombstones.expire()])
        return expired

    async def last_deletion(self) -> str:
        """This value changes whenever conversations are forgotten, so that running servers drop them too."""
        return str((await self.database.fetch("SELECT value FROM meta WHERE name = 'deletion'"))[0][0])

    def _first_step(self, entry: Entry) -> tuple[str, int, tombstones.Owner]:
        origin = entry.origin
        owner = tombstones.Owner(entry.tenant, salted(self.salt, origin.user), salted(self.salt, origin.session))
        return entry.step.conversation, origin.began or 1000 * entry.time, owner

    def _update_from(self, entry: Entry) -> Row:
        """What one step brings to its conversation's row, and then the step's parent and the depth that it claims."""
        step = entry.step
        reading = step.reading
        origin = entry.origin
        # A step that made no call is not a request, and adds nothing to the sums.
        requests = 1 if reading.calls else 0
        row = Conversation(
            id=step.conversation,
            tenant=entry.tenant,
            model=_text(step.model),
            api=entry.api,
            started=entry.time,
            seen=entry.time,
            requests=requests,
            windows=reading.window,
            used=reading.used,
            token_limit=reading.limit,
            received=requests * reading.received,
            forwarded=requests * (reading.billed.prompt or reading.used),
            cached=requests * reading.billed.cached,
            head=step.id,
            depth=step.lineage.depth,
            end_user=salted(self.salt, origin.user),
            session=salted(self.salt, origin.session),
            part=int(origin.part),
        )
        return *astuple(row), step.parent, -1 if origin.departs else step.lineage.depth

    async def _ancestors(self, start: int, **names: str) -> list[bytes]:
        """Returns the data of a row and its ancestors, oldest first, or nothing if one of them is gone."""
        rows = {row[0]: row[1:] for row in await self.database.fetch(_ANCESTORS.format(**names), start)}
        line = []
        while start:
            if start not in rows:
                return []
            start, data = rows.pop(start)
            line.append(data)
        return line[::-1]


def _text(name: str) -> str:
    """PostgreSQL takes no NUL."""
    return name.replace("\0", "")


def _step_row(entry: Entry) -> Row:
    step, outline, encode = entry.step, entry.outline, msgspec.msgpack.encode
    return step.id, step.conversation, step.link, encode(step), outline.base, encode(outline.pieces)


def _steps_in(rows: Sequence[Row]) -> list[Step]:
    return [step for row in rows if (step := read_step(row[0]))]
