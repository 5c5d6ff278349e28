"""The little that the store needs of a database."""

import re
from collections.abc import Callable, Sequence
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any, Protocol

from transom.errors import SetupError

Row = Sequence[Any]
Statement = tuple[str, Sequence[Row]]
"""SQL with `$1` placeholders, and the rows to run it for."""


class StoreFailure(Exception):
    """The database did not do what it was asked. The message holds no credentials."""


class Fetch(Protocol):
    async def __call__(self, sql: str, *values: Any) -> Sequence[Row]: ...


class Database(Protocol):
    name: str
    """For people."""
    shared: bool
    """Other machines may be serving the same conversations."""

    async def open(self) -> None:
        """Connects, and applies the migrations that are due."""

    async def fetch(self, sql: str, *values: Any) -> Sequence[Row]: ...

    async def browse(self, sql: str, *values: Any) -> Sequence[Row]:
        """A `fetch` for people. It may read a whole table, so it takes no connection that requests use."""

    async def write(self, statements: Sequence[Statement]) -> None:
        """In one transaction."""

    async def scrub(self) -> None:
        """Overwrites the copies of deleted rows, where the database leaves that to its user."""

    async def close(self) -> None: ...


META = "CREATE TABLE IF NOT EXISTS meta (name TEXT PRIMARY KEY, value TEXT NOT NULL)"
VERSION = "SELECT value FROM meta WHERE name = 'version'"
_AT_ONCE = 500


async def among(fetch: Fetch, sql: str, values: Sequence[str]) -> list[Row]:
    """Runs `sql` with the values in place of its braces. Others can read between its parts."""
    rows: list[Row] = []
    for start in range(0, len(values), _AT_ONCE):
        some = values[start : start + _AT_ONCE]
        rows += await fetch(sql.format(", ".join(f"${n + 1}" for n in range(len(some)))), *some)
    return rows


def newest_format() -> int:
    return len(_scripts())


def _scripts() -> list[Traversable]:
    return sorted((files("transom.store") / "migrations").iterdir(), key=lambda script: script.name)


def pending_migrations(name: str, version: int, dialect: Callable[[str], str]) -> list[str]:
    """The statements that bring a store from `version` to the newest."""
    scripts = _scripts()
    if version > len(scripts):
        raise SetupError(f"The store {name} has format {version}, from a newer Transom. Upgrade, or use another store.")
    sql = "".join(script.read_text("utf-8") for script in scripts[version:])
    sql = re.sub(r"\{(\w+)\}", lambda word: dialect(word[1]), re.sub("--.*", "", sql))
    statements = [statement for statement in sql.split(";") if statement.strip()]
    if statements:
        statements.append(
            f"INSERT INTO meta VALUES ('version', '{len(scripts)}') "
            "ON CONFLICT (name) DO UPDATE SET value = excluded.value"
        )
    return statements
