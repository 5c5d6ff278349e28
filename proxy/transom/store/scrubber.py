"""Removing what deleted rows leave behind in SQLite's file. That rewrites the file, and no write is made meanwhile."""

import asyncio
import logging
import time

from transom.store.database import Database, StoreFailure

log = logging.getLogger("transom")

_REST = 500
"""In the background, a rest this many times as long as a scrub follows it, so that writes are seldom held up."""
_RETRY_SECONDS = 60


class Scrubber:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.is_due = False
        self._rests_until = 0.0

    async def scrub(self) -> None:
        """Raises StoreFailure, and then stays due."""
        self.is_due = False
        began = time.monotonic()
        try:
            await self._database.scrub()
        except StoreFailure as error:
            self.is_due = True
            raise StoreFailure(f"the rows are deleted, but traces of them may remain in the file ({error})") from None
        except asyncio.CancelledError:
            self.is_due = True
            raise
        finally:
            ended = time.monotonic()
            self._rests_until = ended + max(_REST * (ended - began), _RETRY_SECONDS if self.is_due else 0)

    async def catch_up(self, at_once: bool = False) -> None:
        """Scrubs if that is due and the rest is over. A failure here is not the store's, which may work otherwise."""
        if self.is_due and (at_once or time.monotonic() >= self._rests_until):
            try:
                await self.scrub()
            except StoreFailure as error:
                log.warning("The store could not be cleaned: %s.", error)
