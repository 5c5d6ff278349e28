"""The little that the store needs of a database."""

import re
from collections.abc import Callable, Sequence
from enum import Enum, auto
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any, Protocol

from transom.errors import SetupError

Row = Sequence[Any]
Statement = tuple[str, Sequence[Row]]
"""A statement is SQL with `$1` placeholders, and the rows to run it for."""


class StoreFailure(Exception):
    """The database did not do what it was asked. The message holds no credentials."""


class NoStoreYet(SetupError):
    def __init__(self, name: str) -> None:
        super().__init__(f"There is no store at {name} yet. Give the --store or --config that the server has.")
        self.name = name


class Access(Enum):
    """Why a store is opened. Only serving creates or migrates one, since older servers may still be using it."""

    READ = auto()
    DELETE = auto()
    SERVE = auto()


class Fetch(Protocol):
    async def __call__(self, sql: str, *values: Any) -> Sequence[Row]: ...


class Database(Protocol):
    name: str
    """Messages call the store by this name, which holds no credentials."""
    shared: bool
    """Other machines may be serving the same conversations."""

    async def open(self, access: Access) -> None:
        """Connects. To serve, it also applies the migrations that are due."""

    async def version(self) -> int:
        """The store's format, or 0 if the database is empty."""

    async def fetch(self, sql: str, *values: Any) -> Sequence[Row]: ...

    async def browse(self, sql: str, *values: Any) -> Sequence[Row]:
        """A `fetch` for people. It may read a whole table, so it takes no connection that requests use."""

    async def write(self, statements: Sequence[Statement]) -> None:
        """Runs the statements in one transaction."""

    async def scrub(self) -> None:
        """Removes the traces of deleted rows, where the database leaves that to its user. It may take long."""

    async def close(self) -> None: ...


META = "CREATE TABLE IF NOT EXISTS meta (name TEXT PRIMARY KEY, value TEXT NOT NULL)"
VERSION = "SELECT value FROM meta WHERE name = 'version'"
OLDEST_READABLE = 2
"""Commands that read or delete need only the tables and columns of this format."""
_AT_ONCE = 500


async def among(fetch: Fetch, sql: str, values: Sequence[str]) -> list[Row]:
    """Runs `sql` with the values in place of its braces. Other queries can run between its batches."""
    rows: list[Row] = []
    for start in range(0, len(values), _AT_ONCE):
        some = values[start : start + _AT_ONCE]
        rows += await fetch(sql.format(placeholders(len(some))), *some)
    return rows


def placeholders(number: int) -> str:
    return ", ".join(f"${n + 1}" for n in range(number))


def newest_format() -> int:
    return len(_scripts())


def why_unreadable(version: int) -> str:
    """Says what a user must do before a command can read a store of this format. It is empty if nothing is needed."""
    if version > newest_format():
        return f"has format {version}, from a newer Transom. Upgrade, or use another store."
    if version < OLDEST_READABLE:
        return f"has format {version}, from an older Transom. Start a server of this version once, which upgrades it."
    return ""


def _scripts() -> list[Traversable]:
    return sorted((files("transom.store") / "migrations").iterdir(), key=lambda script: script.name)


def pending_migrations(name: str, version: int, dialect: Callable[[str], str]) -> list[str]:
    """The statements that bring a store from `version` to the newest."""
    scripts = _scripts()
    if version > len(scripts):
        raise SetupError(f"The store {name} {why_unreadable(version)}")
    sql = "".join(script.read_text("utf-8") for script in scripts[version:])
    sql = re.sub("--.*", "", sql)
    sql = re.sub(r"\{(\w+)\}", lambda word: dialect(word[1]), sql)
    statements = [statement for statement in sql.split(";") if statement.strip()]
    if statements:
        statements.append(
            f"INSERT INTO meta VALUES ('version', '{len(scripts)}') "
            "ON CONFLICT (name) DO UPDATE SET value = excluded.value"
        )
    return statements
