"""The store's default database: one file that only its owner can read."""

import asyncio
import os
import secrets
import sqlite3
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

import aiosqlite

from transom.store.database import META, VERSION, Access, NoStoreYet, Row, Statement, StoreFailure, pending_migrations
from transom.store.location import IN_MEMORY

DIALECT = {"ROW_ID": "INTEGER", "BYTES": "BLOB", "KEY_ONLY": "WITHOUT ROWID"}
# In WAL mode a NORMAL commit outlives the process. A power cut may lose the newest ones, but never corrupts the file.
_WRITER_PRAGMAS = ("synchronous = NORMAL", "foreign_keys = ON", "secure_delete = ON")


class Sqlite:
    """Each connection has a thread, which is a daemon only if the thread that calls `open` is one."""

    shared = False

    def __init__(self, path: str, timeout: float) -> None:
        self.name = path
        self._path = Path(path)
        self._timeout = timeout
        self._connections = AsyncExitStack()
        self._writing = asyncio.Lock()

    async def open(self, access: Access) -> None:
        with _as_store_failure():
            self._uri = self._locate(access)
            # Readers never wait for a writer's lock, and a request never waits for a person's query.
            self._writer = await self._connect()
            self._reader = await self._connect()
            self._browser = await self._connect()
            tables = await self._table_names()
            if tables and not {"meta", "steps"} <= tables:
                raise StoreFailure("it is another program's database")
            for pragma in _WRITER_PRAGMAS:
                await self._writer.execute_fetchall(f"PRAGMA {pragma}")
            if access is Access.SERVE:
                self._make_private()
                await self._turn_wal_on()
                await self._as_writer(self._migrate)

    async def version(self) -> int:
        rows = await self.fetch(VERSION) if await self._table_names() else []
        return int(rows[0][0]) if rows else 0

    async def fetch(self, sql: str, *values: Any) -> Sequence[Row]:
        return await _fetch(self._reader, sql, values)

    async def browse(self, sql: str, *values: Any) -> Sequence[Row]:
        return await _fetch(self._browser, sql, values)

    async def write(self, statements: Sequence[Statement]) -> None:
        connection = self._writer._conn

        def transact() -> None:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                for sql, rows in statements:
                    if rows:
                        connection.executemany(sql.replace("$", "?"), rows)

        # aiosqlite's public methods would take a trip to its thread for each statement, and log the values.
        await self._as_writer(lambda: self._writer._execute(transact))  # type: ignore[no-untyped-call]

    async def scrub(self) -> None:
        async def rewrite() -> None:
            # `secure_delete` overwrites a row where it is, but not the copies that moving it between pages has left.
            await self._writer.execute_fetchall("VACUUM")
            [(is_busy, *_)] = await self._writer.execute_fetchall("PRAGMA wal_checkpoint(TRUNCATE)")
            if is_busy:
                raise StoreFailure("another program is reading it")

        await self._as_writer(rewrite)

    async def close(self) -> None:
        async with self._writing:
            await self._connections.aclose()

    def _locate(self, access: Access) -> str:
        """The URI that each connection opens. To serve, the file is created."""
        if self.name == IN_MEMORY:
            # Connections to one name in SQLite's `memdb` share a database, which ends with the last of them.
            return f"file:/{secrets.token_hex(8)}?vfs=memdb"
        if not self._path.exists():
            if access is not Access.SERVE:
                raise NoStoreYet(self.name)
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.touch(mode=0o600)
        if not self._path.is_file():
            raise StoreFailure("it is not a file")
        if not os.access(self._path, os.R_OK):
            raise StoreFailure("this user may not read it")
        mode = "ro" if access is Access.READ else "rw"
        return f"{self._path.resolve().as_uri()}?mode={mode}"

    async def _connect(self) -> aiosqlite.Connection:
        connection = aiosqlite.connect(self._uri, uri=True, timeout=self._timeout, isolation_level=None)
        return await self._connections.enter_async_context(connection)

    async def _table_names(self) -> set[str]:
        return {row[0] for row in await self.fetch("SELECT name FROM sqlite_master")}

    async def _as_writer(self, work: Callable[[], Awaitable[object]]) -> None:
        """Work that has begun is finished even if its caller is cancelled.

        Callers that queue behind a locked file give up together, rather than a timeout after one another.
        """
        try:
            async with asyncio.timeout(self._timeout):
                await self._writing.acquire()
        except TimeoutError:
            raise StoreFailure("database is locked") from None
        task = asyncio.ensure_future(work())
        task.add_done_callback(lambda _: self._writing.release())
        with _as_store_failure():
            await asyncio.shield(task)

    def _make_private(self) -> None:
        for suffix in ("", "-wal", "-shm"):
            file = Path(f"{self._path}{suffix}")
            with suppress(FileNotFoundError):
                if file.stat().st_mode & 0o077:
                    file.chmod(0o600)

    async def _turn_wal_on(self) -> None:
        """SQLite does not wait for a lock when it turns WAL on, which another process may be doing too."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                await self._writer.execute_fetchall("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                is_busy = error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
                if not is_busy or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.01)

    async def _migrate(self) -> None:
        async with _transaction(self._writer):
            await self._writer.execute_fetchall(META)
            rows = await _fetch(self._writer, VERSION, ())
            version = int(rows[0][0]) if rows else 0
            for statement in pending_migrations(self.name, version, DIALECT.__getitem__):
                await self._writer.execute_fetchall(statement)


async def _fetch(connection: aiosqlite.Connection, sql: str, values: Row) -> Sequence[Row]:
    with _as_store_failure():
        return list(await connection.execute_fetchall(sql.replace("$", "?"), values))


@asynccontextmanager
async def _transaction(connection: aiosqlite.Connection) -> AsyncIterator[None]:
    try:
        await connection.execute_fetchall("BEGIN IMMEDIATE")
        yield
        await connection.commit()
    except BaseException:
        await connection.rollback()
        raise


@contextmanager
def _as_store_failure() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise StoreFailure(str(error)) from None
