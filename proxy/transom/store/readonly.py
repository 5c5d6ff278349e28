"""An SQLite store for a reader that runs many times a minute: it takes no write lock and migrates nothing."""

import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transom.store.database import Row, StoreFailure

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
