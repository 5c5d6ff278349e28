"""Work that does not belong on the caller's event loop."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from threading import Thread, current_thread
from typing import Any, TypeVar

from transom.history.history import History
from transom.threads import in_thread

T = TypeVar("T")

# Below this size, a thread would cost more than the wait that it spares other requests.
HEAVY_TOKENS = 20_000


def is_long(history: History) -> bool:
    return history.weight(0, len(history)) > HEAVY_TOKENS


async def maybe_in_thread(heavy: bool, work: Callable[[], T]) -> T:
    return await in_thread(work) if heavy else work()


class Background:
    """An event loop in a thread of its own. The store lives on it, so callers may come from any loop, or have none.

    The thread is a daemon, and so are the threads that are started from it, such as aiosqlite's. Python waits for all
    other threads before it runs the exit handler that closes the store, so a host that never closes it would hang.
    """

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._run, name="transom", daemon=True)
        self._thread.start()

    @property
    def is_current(self) -> bool:
        return current_thread() is self._thread

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def stop(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    def _run(self) -> None:
        self.loop.run_forever()
        # Another thread may be waiting for each task that is left.
        if tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks))
