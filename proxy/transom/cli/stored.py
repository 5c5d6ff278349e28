"""Opening the store for a command that only reads or deletes."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from transom.config import schema
from transom.errors import SetupError
from transom.store.database import Access, NoStoreYet, StoreFailure
from transom.store.tables import Tables, open_tables

T = TypeVar("T")


def with_store(settings: schema.Store, work: Callable[[Tables], Awaitable[T]], access: Access = Access.READ) -> T:
    async def main() -> T:
        tables = await open_tables(settings, access)
        try:
            return await work(tables)
        except StoreFailure as error:
            raise SetupError(f"The store {tables.database.name} failed: {error}.") from None
        finally:
            await tables.database.close()

    return asyncio.run(main())


async def describe_store(settings: schema.Store) -> str:
    """Says that the store is sound, or raises SetupError. A store that no server has created yet is sound."""
    try:
        tables = await open_tables(settings, Access.READ)
    except NoStoreYet as missing:
        if "://" not in settings.url:
            _check_creatable(Path(settings.url))
        return f"{missing.name} holds no store yet. The first server creates it."
    await tables.database.close()
    return f"{tables.database.name} can be read."


def _check_creatable(path: Path) -> None:
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise SetupError(f"The store {path} cannot be created in {folder}. Fix that, or set another store (--store).")
