"""The database of a store that could not be opened yet."""

from collections.abc import Sequence
from typing import Any, NoReturn

from transom.store.database import Access, Statement, StoreFailure

NOT_OPEN = "it has not been opened yet"


class Unreachable:
    shared = False
    name = "unreachable"

    async def open(self, access: Access) -> NoReturn:
        raise StoreFailure(NOT_OPEN)

    async def version(self) -> NoReturn:
        raise StoreFailure(NOT_OPEN)

    async def fetch(self, sql: str, *values: Any) -> NoReturn:
        raise StoreFailure(NOT_OPEN)

    browse = fetch

    async def write(self, statements: Sequence[Statement]) -> NoReturn:
        raise StoreFailure(NOT_OPEN)

    async def scrub(self) -> NoReturn:
        raise StoreFailure(NOT_OPEN)

    async def close(self) -> None:
        """There is nothing to close."""
