"""Opening one process's `Services`, without making the host wait for a database server."""

import asyncio
import logging
import os
import secrets
from collections.abc import Callable
from concurrent.futures import Future

from transom.config.schema import Config
from transom.engine.background import Background
from transom.engine.services import Services
from transom.errors import SetupError
from transom.store.tables import Tables, open_tables
from transom.store.unreachable import NOT_OPEN, Unreachable

log = logging.getLogger("transom")

_RETRY_SECONDS = 2


class Opener:
    """An SQLite store opens at once or raises SetupError. PostgreSQL is tried in the background until it opens.

    Until then `services` keeps conversations in memory. They are not stored later: their tenants are digests that were
    made without the store's salt, so nobody could find or delete them.
    """

    def __init__(self, config: Config, on_store_failure: Callable[[], None]) -> None:
        self.process = os.getpid()
        self.failure: SetupError | None = None
        """Why the newest try did not open the store."""
        self.tried = Future[None]()
        # A running future cannot be cancelled, so a waiter that leaves does not end it for the others.
        self.tried.set_running_or_notify_cancel()
        self._config = config
        self._on_store_failure = on_store_failure
        self._background = Background()
        self._trying: Future[None] | None = None
        if config.store.is_remote:
            self.services = Services(config, self._background, Tables(Unreachable(), secrets.token_hex(16)))
            self.services.store.failure = NOT_OPEN
            self._trying = self._background.submit(self._keep_trying())
            return
        try:
            self._background.submit(self._open()).result()
        except BaseException:
            self._background.stop()
            raise
        self.tried.set_result(None)

    def close(self) -> None:
        if self._trying:
            self._trying.cancel()
        self._background.submit(self._close()).result()
        self._background.stop()

    async def _open(self) -> None:
        services = Services(self._config, self._background, await open_tables(self._config.store))
        services.start(self._on_store_failure)
        self.services = services
        self.failure = None

    async def _keep_trying(self) -> None:
        try:
            await self._try()
        finally:
            self.tried.set_result(None)
        if self.failure:
            log.error("%s Until it opens, conversations are kept in memory only.", self.failure)
            while self.failure:
                await asyncio.sleep(_RETRY_SECONDS)
                await self._try()
            log.warning("The store has opened.")

    async def _try(self) -> None:
        in_memory = self.services
        try:
            await self._open()
        except SetupError as error:
            self.failure = error
        else:
            await in_memory.close()

    async def _close(self) -> None:
        """It runs on the loop, so that it finds the store that a last try may have opened."""
        await self.services.close()
