"""Tombstones, which keep a request that was under way from writing back what has been forgotten. They hold no text.

A conversation's tombstone is its id. A request that begins a conversation has no known id yet, so a tenant, an end user
or a session gets one too, which stops only the requests that began before it.
"""

import time
from collections.abc import Iterable
from typing import NamedTuple

from transom.store.database import Statement
from transom.store.queries import salted

_KEPT_MILLISECONDS = 7 * 86400 * 1000

_ADD = "INSERT INTO tombstones VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET time = excluded.time"
_INHERIT = """
INSERT INTO tombstones SELECT CAST($1 AS TEXT), time FROM tombstones WHERE time >= $2 AND name IN ($3, $4, $5, $6)
ON CONFLICT DO NOTHING"""
_UNDO = "DELETE FROM {table} WHERE {column} = $1 AND EXISTS (SELECT 1 FROM tombstones WHERE name = $1)"


class Owner(NamedTuple):
    """Whose conversations are meant. `user` and `session` are salted digests, and an empty field stands for any."""

    tenant: str = ""
    user: str = ""
    session: str = ""

    def tombstone(self, salt: str) -> str:
        return "of " + salted(salt, "\n".join(self))


def now() -> int:
    """Tombstones count in milliseconds since 1970."""
    return time.time_ns() // 1_000_000


def add(names: Iterable[str]) -> Statement:
    return _ADD, [(name, now()) for name in sorted(names)]


def inherit(salt: str, new: Iterable[tuple[str, int, Owner]]) -> Statement:
    """Marks each new conversation whose owner was forgotten after the time at which its request began."""
    rows = []
    for conversation, began, (tenant, user, session) in new:
        owners = Owner(tenant), Owner(tenant, user), Owner(user=user), Owner(tenant, session=session)
        rows.append((conversation, began, *(owner.tombstone(salt) for owner in owners)))
    return _INHERIT, rows


def undo(table: str, column: str, conversations: Iterable[str]) -> Statement:
    """Deletes again what its transaction has written for a forgotten conversation.

    It must come last. In PostgreSQL, an earlier check could miss a deletion for whose lock the write then waits.
    """
    return _UNDO.format(table=table, column=column), [(name,) for name in sorted(set(conversations)) if name]


def expire() -> Statement:
    return "DELETE FROM tombstones WHERE time < $1", [(now() - _KEPT_MILLISECONDS,)]
