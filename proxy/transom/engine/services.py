"""The store and the caches that the exchanges of one process share."""

import re
import time
from collections.abc import Callable

from transom.config.memory import cache_bytes
from transom.config.schema import Config
from transom.engine.archive import Archive
from transom.engine.background import Background
from transom.engine.chains import Chains
from transom.engine.embeddings import Embeddings
from transom.engine.handoffs import Handoffs
from transom.engine.indexes import Indexes
from transom.engine.rollouts import Rollouts
from transom.history.traits import clear_traits
from transom.store.store import Store
from transom.store.tables import Tables
from transom.upstream.models import Models
from transom.wire.reader import Reader


class Services:
    def __init__(self, config: Config, background: Background, tables: Tables) -> None:
        self.background = background
        share = cache_bytes(config.server) // 100
        shared = config.server.workers > 1
        self.store = Store(tables, self.background.loop, shared, config.store.retention_days, share * 10)
        # The archive's shares come out of the reader's, and a memory's also out of that of the indexes.
        for_lines = 8 if config.store.archives else 0
        for_memories = 34 if config.store.remember != "off" else 0
        self.store.error_messages.are_stored = config.store.archives
        self.archive = Archive(self.store, config.store, share * for_lines, share * for_memories) if for_lines else None
        self.reader = Reader(share * (53 - for_lines - for_memories // 2))
        self.indexes = Indexes(share * (30 - for_memories // 2))
        self.chains = Chains(self.store, share * 6)
        self.handoffs = Handoffs(self.store, share, waiting_bytes=share * 25)
        self.models = Models(time.monotonic)
        self.rollouts = Rollouts(config.rollout, self.store)
        self.embeddings = Embeddings(self.indexes, self.store, self.models, self.rollouts)
        self.store.holders.append(self.indexes)
        self.store.holders.append(self.handoffs.timers)
        if self.archive:
            self.store.holders.append(self.archive)

    def start(self, on_store_failure: Callable[[], None]) -> None:
        self.store.start(on_store_failure, self._forget)

    async def close(self) -> None:
        """The caller must be on the background loop."""
        self.handoffs.timers.clear()
        self.indexes.close()
        await self.store.close()

    def _forget(self) -> None:
        for cache in (self.reader, self.indexes, self.chains, self.handoffs):
            cache.clear()
        clear_traits()
        # Search compiles patterns from the words of a query.
        re.purge()
