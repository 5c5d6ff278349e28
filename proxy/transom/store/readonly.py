"""An SQLite store for a reader that runs many times a minute: it takes no write lock and migrates nothing."""

import sqlite3
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any, TypeVar

from transom.store.database import Row, StoreFailure

T = TypeVar("T")

_TIMEOUT_SECONDS = 1


class ReadOnly:
    def __init__(self, path: Path) -> None:
        try:
            self._connection = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", _TIMEOUT_SECONDS, uri=True)
        except sqlite3.Error as error:
            raise StoreFailure(str(error)) from None

    async def fetch(self, sql: str, *values: Any) -> Sequence[Row]:
        try:
            return self._connection.execute(sql.replace("$", "?"), values).fetchall()
        except sqlite3.Error as error:
            raise StoreFailure(str(error)) from None

    def close(self) -> None:
        self._connection.close()


def finished(work: Coroutine[Any, Any, T]) -> T:
    """Runs work that awaits only a `ReadOnly`. That never suspends, so it needs no event loop."""
    try:
        work.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise RuntimeError("It awaited something else.")
