"""Forgetting conversations. The command, the library, the HTTP route and the dashboard all come here.

All that belongs to a conversation refers to its row, and goes with it. After that, `Store` drops the copies that
are in memory, and a `Scrubber` the traces in SQLite's file.
"""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from transom.history.clients import lasting_user
from transom.store import tombstones
from transom.store.archive_queries import has_archive_tables
from transom.store.database import Statement
from transom.store.queries import Queries, salted, storable
from transom.store.rows import Conversation, SessionPart
from transom.store.tables import Tables
from transom.store.tombstones import Owner

MOST_CANDIDATES = 20
_AT_ONCE = 100
_ANNOUNCE = "UPDATE meta SET value = $1 WHERE name = 'deletion'"


@dataclass(frozen=True, slots=True)
class Selection:
    """What to forget: one conversation, an end user's or a tenant's. Each field that is given narrows it."""

    conversation: str | None = None
    """An id, or its start."""
    user: str | None = None
    tenant: str | None = None

    def __post_init__(self) -> None:
        given = [value for value in (self.conversation, self.user, self.tenant) if value is not None]
        # An empty value, as from a variable that is not set, must not widen what is deleted.
        if not all(isinstance(value, str) and value for value in given):
            raise ValueError("A conversation's id, an end user and a tenant must each be text that is not empty.")
        if not given:
            raise ValueError("Name a conversation, an end user or a tenant.")


class AmbiguousId(LookupError):
    """Several conversations have an id that begins as given. `candidates` has the ids of the newest of them."""

    def __init__(self, start: str, candidates: Sequence[str]) -> None:
        super().__init__(f"Several ids begin with {start}, such as {', '.join(candidates)}. Give more of the id.")
        self.candidates = list(candidates)


async def one_named(queries: Queries, start: str, user: str | None, tenant: str | None) -> Conversation | None:
    """The conversation whose id begins so. Raises AmbiguousId."""
    start = start.strip().lower()
    if not start:
        return None
    found = await queries.conversations(MOST_CANDIDATES, start, tenant or "", lasting_user(user or ""))
    if len(found) > 1:
        raise AmbiguousId(start, [one.id for one in found])
    return found[0] if found else None


async def forget(tables: Tables, selection: Selection) -> list[str]:
    """Returns the ids of the conversations that it has deleted. Raises AmbiguousId and StoreFailure."""
    tenant = storable(selection.tenant or "")
    if selection.conversation:
        named = await one_named(tables.queries, selection.conversation, selection.user, tenant)
        return await _forget_one(tables, named) if named else []
    if selection.user:
        return await _forget_user(tables, selection.user, tenant)
    return await _forget_tenant(tables, tenant)


async def forget_response(tables: Tables, name: str) -> bool:
    """Deletes the copy of a response, if there is one. Its conversation goes with the last of its responses."""
    fetch = tables.database.browse
    sql = "SELECT DISTINCT conversation FROM responses JOIN steps ON id = step WHERE name = $1"
    conversations = [row[0] for row in await fetch(sql, name)]
    if not conversations:
        return False
    await tables.database.write([("DELETE FROM responses WHERE name = $1", [(name,)]), _announcement()])
    others = "SELECT 1 FROM responses JOIN steps ON id = step WHERE conversation = $1 LIMIT 1"
    await _delete(tables, [one for one in conversations if not await fetch(others, one)])
    return True


async def family_of(tables: Tables, conversation: Conversation) -> list[str]:
    """The ids that are forgotten with a conversation, its own first."""
    return list((await _family(tables, [conversation]))[0])


async def _forget_one(tables: Tables, conversation: Conversation) -> list[str]:
    _, sessions = await _family(tables, [conversation])
    await _stop_requests_of(tables, sessions)
    # A side request may have ended before that took hold.
    return await _delete(tables, await family_of(tables, conversation))


async def _forget_user(tables: Tables, user: str, tenant: str) -> list[str]:
    # Older releases stored the digest of the whole name.
    names = {user, lasting_user(user)}
    await _stop_requests_of(tables, [Owner(tenant, salted(tables.salt, name)) for name in names])
    own = [one for name in names for one in await tables.queries.conversations(None, tenant=tenant, user=name)]
    family, sessions = await _family(tables, own)
    await _stop_requests_of(tables, sessions)
    await _forget_unowned_errors(tables, tenant)
    return await _delete(tables, list(family))


async def _forget_unowned_errors(tables: Tables, tenant: str) -> None:
    """A first request that fails has no conversation, so its error's message may quote any of the end users."""
    unowned = "SELECT digest FROM incidents WHERE conversation = '' AND kind = 'failed' AND $1 IN ('', tenant)"
    if await has_archive_tables(tables.database) and await tables.database.browse(unowned, tenant):
        deletion = f"DELETE FROM error_messages WHERE incident IN ({unowned})", [(tenant,)]
        await tables.database.write([deletion, _announcement()])


async def _forget_tenant(tables: Tables, tenant: str) -> list[str]:
    await _stop_requests_of(tables, [Owner(tenant)])
    ids = await _delete(tables, [one.id for one in await tables.queries.conversations(None, tenant=tenant)])
    rest: list[Statement] = [
        (f"DELETE FROM {name} WHERE tenant = $1", [(tenant,)]) for name in ("rollouts", "incidents")
    ]
    # The message of a failed request may quote it, although it left no conversation.
    if await tables.database.browse("SELECT 1 FROM incidents WHERE tenant = $1 LIMIT 1", tenant):
        rest.append(_announcement())
    await tables.database.write(rest)
    return ids


async def _family(tables: Tables, roots: Sequence[Conversation]) -> tuple[dict[str, Conversation], set[Owner]]:
    """The roots with their side requests and sub-agents at any depth, and the sessions in which those were found.

    Nothing says which of a session's conversations a side request was made for, so it goes with any of them.
    """
    family = {one.id: one for one in roots}
    searched: set[Owner] = set()
    waiting = list(roots)
    while waiting:
        parent = waiting.pop()
        for session in await _sessions_led_by(tables, parent):
            if (owner := Owner(parent.tenant, parent.end_user, session)) in searched:
                continue
            searched.add(owner)
            for one in await tables.queries.in_session(parent.tenant, session):
                # Several people may send the same session header.
                if one.is_side and one.end_user in ("", parent.end_user) and one.id not in family:
                    family[one.id] = one
                    waiting.append(one)
    return family, {owner._replace(user="") for owner in searched}


async def _sessions_led_by(tables: Tables, conversation: Conversation) -> set[str]:
    """A sub-agent is listed in its parent's session, which is not its to delete. Nor is that of a title request."""
    sessions = {conversation.session}
    if await _is_format_3(tables):
        sql = "SELECT session FROM sessions WHERE conversation = $1"
        sessions |= {row[0] for row in await tables.database.browse(sql, conversation.id)}
    if conversation.part == SessionPart.SUB_AGENT or await _is_beside_a_main_line(tables, conversation):
        sessions.discard(conversation.session)
    return sessions - {""}


async def _is_beside_a_main_line(tables: Tables, conversation: Conversation) -> bool:
    if not conversation.is_side:
        return False
    others = await tables.queries.in_session(conversation.tenant, conversation.session)
    return any(not one.is_side for one in others)


async def _stop_requests_of(tables: Tables, owners: Iterable[Owner]) -> None:
    if await _is_format_3(tables):
        await tables.database.write([tombstones.add(owner.tombstone(tables.salt) for owner in owners)])


async def _delete(tables: Tables, ids: list[str]) -> list[str]:
    """Deletes a few at a time, so that requests can write in between. The first go last, so a retry finds the rest."""
    has_tombstones = await _is_format_3(tables)
    for start in reversed(range(0, len(ids), _AT_ONCE)):
        some = sorted(ids[start : start + _AT_ONCE])
        rows = [(name,) for name in some]
        await tables.database.write(
            [
                ("DELETE FROM conversations WHERE id = $1", rows),
                tombstones.add(some if has_tombstones else ()),
                ("DELETE FROM incidents WHERE conversation = $1", rows),
                _announcement(),
            ]
        )
    return ids


async def _is_format_3(tables: Tables) -> bool:
    """A command never migrates a store, and an older one has no tables of tombstones and sessions."""
    return await tables.database.version() >= 3


def _announcement() -> Statement:
    """Every running server watches this value, and drops its copies when it changes."""
    return _ANNOUNCE, [(secrets.token_hex(8),)]
