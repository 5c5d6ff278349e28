"""Blocking work, kept off the event loop."""

import asyncio
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


async def in_thread(work: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """Like `asyncio.to_thread`, which fails once the main thread has ended. A host's other threads may go on."""
    call = partial(work, *arguments, **options)
    try:
        running = asyncio.get_running_loop().run_in_executor(None, copy_context().run, call)
    except RuntimeError:
        return call()
    return await running
