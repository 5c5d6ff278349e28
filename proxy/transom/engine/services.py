"""All that the exchanges of one process share."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from transom.config.schema import Config
from transom.engine.chains import Chains
from transom.engine.handoffs import Handoffs
from transom.engine.indexes import Indexes
from transom.engine.rollouts import Rollouts
from transom.store.keeper import Keeper
from transom.store.tables import Tables
from transom.upstream.windows import Windows
from transom.wire.api import Api
from transom.wire.reader import Reader
from transom.wire.request import Request

T = TypeVar("T")

# Below this, a thread would cost more than the wait that it spares other requests.
HEAVY_TOKENS = 20_000


async def maybe_in_thread(heavy: bool, work: Callable[[], T]) -> T:
    return await asyncio.to_thread(work) if heavy else work()


class Services:
    def __init__(self, config: Config, tables: Tables) -> None:
        share = config.server.cache_bytes // 100
        self.reader = Reader(share * 75)
        self.keeper = Keeper(tables, config.server.workers > 1, config.store.retention_days, share * 10)
        self.indexes = Indexes(share * 8)
        self.chains = Chains(self.keeper, share * 6)
        self.handoffs = Handoffs(self.keeper, share)
        self.windows = Windows(time.monotonic)
        self.rollouts = Rollouts(config.rollout, self.keeper)
        self.keeper.on_deletion = self._forget

    async def read(self, api: Api, body: bytes) -> Request:
        """In slices on the event loop. A thread would take the interpreter from it at each of its system calls."""
        reading = self.reader.reading(api, body, self.reader.known_start(api, body))
        while (request := next(reading)) is None:
            await asyncio.sleep(0)
        return request

    def _forget(self) -> None:
        for cache in (self.reader, self.indexes, self.chains, self.handoffs):
            cache.clear()
