"""The store's default database: one file that only its owner can read."""

import asyncio
import sqlite3
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiosqlite

from transom.store.database import META, VERSION, Row, Statement, StoreFailure, pending_migrations

DIALECT = {"ROW_ID": "INTEGER", "BYTES": "BLOB", "KEY_ONLY": "WITHOUT ROWID"}
# In WAL mode a NORMAL commit outlives the process. A power cut may lose the newest ones, but never corrupts the file.
_PRAGMAS = ("journal_mode = WAL", "synchronous = NORMAL", "foreign_keys = ON", "secure_delete = ON")


class Sqlite:
    shared = False

    def __init__(self, path: str, timeout: float) -> None:
        self.name = path
        self._timeout = timeout
        self._connections: list[aiosqlite.Connection] = []
        self._writing = asyncio.Lock()

    async def open(self) -> None:
        try:
            path = Path(self.name)
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not path.exists():
                path.touch(mode=0o600)
            elif not path.is_file():
                raise StoreFailure("it is not a file")
            # Readers have a connection of their own, so that they never wait for a writer's lock.
            for _ in range(2):
                self._connections.append(await aiosqlite.connect(path, timeout=self._timeout, isolation_level=None))
            tables = {row[0] for row in await self._connections[0].execute_fetchall("SELECT name FROM sqlite_master")}
            if tables and not {"meta", "steps"} <= tables:
                raise StoreFailure("it is another program's database")
            for file in (path, Path(f"{path}-wal"), Path(f"{path}-shm")):
                with suppress(FileNotFoundError):
                    if file.stat().st_mode & 0o077:
                        file.chmod(0o600)
            await self._migrate(self._connections[0])
        except (OSError, sqlite3.Error) as error:
            raise StoreFailure(str(error)) from None

    async def fetch(self, sql: str, *values: Any) -> Sequence[Row]:
        try:
            return list(await self._connections[1].execute_fetchall(sql.replace("$", "?"), values))
        except sqlite3.Error as error:
            raise StoreFailure(str(error)) from None

    async def write(self, statements: Sequence[Statement]) -> None:
        async with self._writer() as connection:
            try:
                await connection.execute("BEGIN IMMEDIATE")
                for sql, rows in statements:
                    if rows:
                        await connection.executemany(sql.replace("$", "?"), rows)
                await connection.commit()
            except BaseException:
                await connection.rollback()
                raise

    async def scrub(self) -> None:
        async with self._writer() as connection:
            await connection.execute_fetchall("PRAGMA wal_checkpoint(TRUNCATE)")

    async def close(self) -> None:
        while self._connections:
            await self._connections.pop().close()

    @asynccontextmanager
    async def _writer(self) -> AsyncIterator[aiosqlite.Connection]:
        """Those who queue behind a locked file give up together, rather than a timeout after one another."""
        try:
            async with asyncio.timeout(self._timeout):
                await self._writing.acquire()
        except TimeoutError:
            raise StoreFailure("database is locked") from None
        try:
            yield self._connections[0]
        except sqlite3.Error as error:
            raise StoreFailure(str(error)) from None
        finally:
            self._writing.release()

    async def _set(self, connection: aiosqlite.Connection, pragma: str) -> None:
        """SQLite does not wait for a lock when it turns WAL on, which another process may be doing too."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                await connection.execute_fetchall(f"PRAGMA {pragma}")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.01)

    async def _migrate(self, connection: aiosqlite.Connection) -> None:
        for pragma in _PRAGMAS:
            await self._set(connection, pragma)
        await connection.execute("BEGIN IMMEDIATE")
        await connection.execute(META)
        version = next((int(row[0]) for row in await connection.execute_fetchall(VERSION)), 0)
        for statement in pending_migrations(self.name, version, DIALECT.__getitem__):
            await connection.execute(statement)
        await connection.commit()
