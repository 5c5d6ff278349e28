"""The store's default database: one file that only its owner can read."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from transom.store.database import META, VERSION, Row, Statement, StoreFailure, pending_migrations

T = TypeVar("T")
_Work = Callable[[sqlite3.Connection], T]

DIALECT = {"ROW_ID": "INTEGER", "BYTES": "BLOB", "KEY_ONLY": "WITHOUT ROWID"}
# In WAL mode a NORMAL commit outlives the process. A power cut may lose the newest ones, but never corrupts the file.
_PRAGMAS = ("journal_mode = WAL", "synchronous = NORMAL", "foreign_keys = ON", "secure_delete = ON")
_WRITER, _READER, _BROWSER = range(3)


class Sqlite:
    shared = False

    def __init__(self, path: str, timeout: float) -> None:
        self.name = path
        self._timeout = timeout
        self._connections: list[_Connection] = []
        self._writing = asyncio.Lock()

    async def open(self) -> None:
        try:
            path = Path(self.name)
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not path.exists():
                path.touch(mode=0o600)
            elif not path.is_file():
                raise StoreFailure("it is not a file")
            # Readers never wait for a writer's lock, and a request never waits for a person's query.
            for _ in (_WRITER, _READER, _BROWSER):
                self._connections.append(_Connection(path, self._timeout))
            tables = {row[0] for row in await self.fetch("SELECT name FROM sqlite_master")}
            if tables and not {"meta", "steps"} <= tables:
                raise StoreFailure("it is another program's database")
            for file in (path, Path(f"{path}-wal"), Path(f"{path}-shm")):
                with suppress(FileNotFoundError):
                    if file.stat().st_mode & 0o077:
                        file.chmod(0o600)
            await self._as_writer(self._migrate)
        except (OSError, sqlite3.Error) as error:
            raise StoreFailure(str(error)) from None

    async def fetch(self, sql: str, *values: Any) -> Sequence[Row]:
        return await self._connections[_READER].fetch(sql, values)

    async def browse(self, sql: str, *values: Any) -> Sequence[Row]:
        return await self._connections[_BROWSER].fetch(sql, values)

    async def write(self, statements: Sequence[Statement]) -> None:
        def transact(connection: sqlite3.Connection) -> None:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                for sql, rows in statements:
                    if rows:
                        connection.executemany(sql.replace("$", "?"), rows)

        await self._as_writer(transact)

    async def scrub(self) -> None:
        await self._as_writer(lambda connection: connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall())

    async def close(self) -> None:
        while self._connections:
            await self._connections.pop().close()

    async def _as_writer(self, work: _Work[object]) -> None:
        """Those who queue behind a locked file give up together, rather than a timeout after one another."""
        try:
            async with asyncio.timeout(self._timeout):
                await self._writing.acquire()
        except TimeoutError:
            raise StoreFailure("database is locked") from None
        try:
            await self._connections[_WRITER].run(work)
        finally:
            self._writing.release()

    def _set(self, connection: sqlite3.Connection, pragma: str) -> None:
        """SQLite does not wait for a lock when it turns WAL on, which another process may be doing too."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                connection.execute(f"PRAGMA {pragma}").fetchall()
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
            time.sleep(0.01)

    def _migrate(self, connection: sqlite3.Connection) -> None:
        for pragma in _PRAGMAS:
            self._set(connection, pragma)
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            connection.execute(META)
            version = next((int(row[0]) for row in connection.execute(VERSION).fetchall()), 0)
            for statement in pending_migrations(self.name, version, DIALECT.__getitem__):
                connection.execute(statement)


class _Connection:
    """A connection in a thread of its own. An executor would refuse the steps that are written as the process ends."""

    def __init__(self, path: Path, timeout: float) -> None:
        self._connection = sqlite3.connect(path, timeout, isolation_level=None, check_same_thread=False)
        self._queue: SimpleQueue[tuple[_Work[Any], Future[Any]]] = SimpleQueue()
        Thread(target=self._serve, name="transom-store", daemon=True).start()

    async def run(self, work: _Work[T]) -> T:
        future: Future[T] = Future()
        # Work that is queued is done even if its caller is cancelled.
        future.set_running_or_notify_cancel()
        self._queue.put((work, future))
        try:
            return await asyncio.wrap_future(future)
        except sqlite3.Error as error:
            raise StoreFailure(str(error)) from None

    async def fetch(self, sql: str, values: Row) -> Sequence[Row]:
        return await self.run(lambda connection: connection.execute(sql.replace("$", "?"), values).fetchall())

    async def close(self) -> None:
        await self.run(sqlite3.Connection.close)

    def _serve(self) -> None:
        work = None
        while work is not sqlite3.Connection.close:
            work, future = self._queue.get()
            try:
                future.set_result(work(self._connection))
            except Exception as error:  # noqa: BLE001 (its caller raises it)
                future.set_exception(error)
