"""Opening the store for a command that only reads or deletes."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from transom.config import schema
from transom.errors import SetupError
from transom.store.database import StoreFailure
from transom.store.tables import Tables, open_tables

T = TypeVar("T")


def with_store(settings: schema.Store, work: Callable[[Tables], Awaitable[T]]) -> T:
    async def main() -> T:
        tables = await open_tables(settings)
        try:
            return await work(tables)
        except StoreFailure as error:
            raise SetupError(f"The store {tables.database.name} failed: {error}.") from None
        finally:
            await tables.database.close()

    if "://" not in settings.url and not Path(settings.url).exists():
        raise SetupError(f"There is no store at {settings.url} yet. Give the --store or --config that the server has.")
    return asyncio.run(main())
