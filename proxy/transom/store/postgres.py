"""PostgreSQL as the store's database, for replicas."""

import asyncio
import re
import ssl
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar

import asyncpg

from transom.store.database import META, VERSION, Access, Row, Statement, StoreFailure, pending_migrations
from transom.store.postgres_url import for_asyncpg

T = TypeVar("T")
_User = Literal["requests", "people"]

DIALECT = {"ROW_ID": "BIGINT", "BYTES": "BYTEA", "KEY_ONLY": ""}
_CONNECTIONS: dict[_User, int] = {"requests": 8, "people": 2}
_MIGRATION_LOCK = 0x7472616E736F6D
# This pattern does not match where a password with unescaped characters could be taken for the address.
_ADDRESS = re.compile(r"\w+://(?:[^/?#]*@)?([^?#@]*)(?:\?[^@]*)?")
_PASSING = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.TransactionRollbackError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)


class Postgres:
    shared = True

    def __init__(self, url: str, timeout: float) -> None:
        address = _ADDRESS.fullmatch(url)
        self.name = f"postgresql://{address[1] if address else '…'}"
        self._url = url
        self._timeout = timeout
        self._pools: dict[_User, asyncpg.Pool[asyncpg.Record]] = {}

    async def open(self, access: Access) -> None:
        connecting = for_asyncpg(self._url)
        for user, most in _CONNECTIONS.items():
            self._pools[user] = await asyncpg.create_pool(
                connecting.url,
                ssl=connecting.ssl,
                min_size=0,
                max_size=most,
                connect=_connect,
                reset=_nothing_to_reset,
                timeout=connecting.seconds or self._timeout,
                # A pooler such as PgBouncer may run the next transaction where a prepared statement is unknown.
                statement_cache_size=0,
            )
        if access is Access.SERVE:
            await self._run(self._migrate)

    async def version(self) -> int:
        [(has_meta,)] = await self.fetch("SELECT to_regclass('meta') IS NOT NULL")
        rows = await self.fetch(VERSION) if has_meta else []
        return int(rows[0][0]) if rows else 0

    async def fetch(self, sql: str, *values: Any) -> Sequence[Row]:
        return await self._fetch("requests", sql, values)

    async def browse(self, sql: str, *values: Any) -> Sequence[Row]:
        return await self._fetch("people", sql, values)

    async def write(self, statements: Sequence[Statement]) -> None:
        async def transact(connection: Any) -> None:
            await connection.execute("BEGIN")
            for sql, rows in statements:
                if rows:
                    await connection.executemany(sql, rows)
            await connection.execute("COMMIT")

        await self._run(transact)

    async def scrub(self) -> None:
        """PostgreSQL leaves deleted rows to its own vacuum."""

    async def close(self) -> None:
        for pool in self._pools.values():
            pool.terminate()

    async def _fetch(self, user: _User, sql: str, values: Row) -> Sequence[Row]:
        records = await self._run(lambda connection: connection.fetch(sql, *values), user)
        return [tuple(record) for record in records]

    async def _migrate(self, connection: Any) -> None:
        await connection.execute(f"BEGIN; SELECT pg_advisory_xact_lock({_MIGRATION_LOCK}); {META}")
        version = int(await connection.fetchval(VERSION) or 0)
        statements = pending_migrations(self.name, version, DIALECT.__getitem__)
        await connection.execute(";".join([*statements, "COMMIT"]))

    async def _run(self, work: Callable[[Any], Awaitable[T]], user: _User = "requests") -> T:
        """Waits out a restart of the server, since a replica that went on without it would lose the prefix."""
        failure = "no answer"
        try:
            async with asyncio.timeout(self._timeout):
                while True:
                    try:
                        async with self._pools[user].acquire() as connection:
                            return await _or_hang_up(connection, work)
                    except _PASSING as error:
                        failure = str(error) or type(error).__name__
                        await asyncio.sleep(0.1)
        except TimeoutError:
            raise StoreFailure(failure) from None
        except asyncpg.PostgresError as error:
            raise StoreFailure(str(error).partition("\n")[0]) from None


async def _connect(*arguments: Any, **options: Any) -> Any:
    try:
        return await asyncpg.connect(*arguments, **options)
    except ssl.SSLCertVerificationError as error:
        raise StoreFailure(
            f"its certificate is not trusted ({error.verify_message}). "
            "Name the file of its certificate authority with sslrootcert= in the URL"
        ) from None
    except ValueError:
        # asyncpg's own message may quote a part of the password.
        raise StoreFailure("its URL is not valid") from None


async def _or_hang_up(connection: Any, work: Callable[[Any], Awaitable[T]]) -> T:
    """Hanging up rolls back. A ROLLBACK would wait, past any timeout, for a server that has stopped answering."""
    try:
        return await work(connection)
    except BaseException:
        # The pool has taken back a connection that the server closed.
        with suppress(asyncpg.InterfaceError):
            connection.terminate()
        raise


async def _nothing_to_reset(_connection: Any) -> None:
    """The store sets no session state, which saves a round trip on every use of a connection."""
