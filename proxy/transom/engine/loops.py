"""Waiting for work on another event loop. A host may stop a loop at any time, or block it with the call that waits."""

import asyncio
from concurrent.futures import Future
from contextlib import suppress
from threading import Event
from typing import Any

_PATIENCE_SECONDS = 2


async def ends(outcome: Future[Any], loop: asyncio.AbstractEventLoop | None) -> bool:
    """Waits for the work that `loop` runs. Returns False once that loop has stopped, or stands still for a while."""
    while not outcome.done():
        if loop is None or not loop.is_running():
            return outcome.done()
        has_turned = Event()
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(has_turned.set)
        waiter = asyncio.wrap_future(outcome)
        try:
            await asyncio.wait([waiter], timeout=_PATIENCE_SECONDS)
        finally:
            waiter.cancel()
        if not has_turned.is_set():
            return outcome.done()
    return True
