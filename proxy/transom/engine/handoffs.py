"""Getting each handoff once. The engine owns the call: it outlives its request, and other requests share it."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum, auto
from threading import Lock
from typing import Any

from msgspec.structs import replace

from transom.engine.calls import Calls, Failure
from transom.engine.loops import ends
from transom.engine.timers import Timers
from transom.errors import Problem
from transom.history.steps import Handoff, PreparedHandoff, Quirk, Source
from transom.lru import Lru
from transom.store.store import Store
from transom.threads import in_thread
from transom.upstream.refusals import read_refusal
from transom.upstream.wording import own_words
from transom.window.inputs import Cause
from transom.window.rollover.handoff import TRIES, Asker, after_bad_answer, after_refusal
from transom.window.view import LengthField, View
from transom.wire.bill import Charge

log = logging.getLogger("transom")

_PAUSE_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 10
_HOPELESS = (401, 402, 403, 404)
# An ordinary request meets the same refusal, and repairs the window.
_WITHOUT_REMEDY = (Cause.ROLE, Cause.ROLE_ORDER)
_BYTES_PER_JOB = 4000
_MOST_UNBILLED = 1000
_MOST_CLAIMS = 1000


class Outcome(StrEnum):
    """What became of asking for a handoff, at a rollover or ahead of one."""

    WRITTEN = auto()
    FAILED = auto()
    PREPARED = auto()
    PREPARING_FAILED = "preparing-failed"
    PREPARED_USED = "prepared-used"


@dataclass(slots=True)
class Job:
    """One handoff, asked for or had. Its future works from any event loop."""

    outcome: Future[Handoff | None] = field(default_factory=Future)
    sources: tuple[Source, ...] = ()
    conversation: str = ""
    """The conversation that asked for it. It is empty if another process did."""
    charges: Sequence[Charge] = ()
    refusal: Failure | None = None
    """How its newest try ended, if the upstream gave no answer."""
    loop: asyncio.AbstractEventLoop | None = None
    """The loop that asks for it."""

    async def wait(self) -> Handoff | None:
        """None also if its loop no longer runs it."""
        return self.outcome.result() if await ends(self.outcome, self.loop) else None

    @property
    def has_failed(self) -> bool:
        if self.outcome.done():
            return not self.outcome.result()
        return not (self.loop and self.loop.is_running())

    def when_done(self, book: Callable[[Sequence[Charge]], None]) -> None:
        """Gives `book` all the calls of this job, at once if it has ended."""
        self.outcome.add_done_callback(lambda _: book(self.charges))


class Handoffs:
    def __init__(self, store: Store, cache_bytes: int, waiting_bytes: int) -> None:
        self._store = store
        self.timers = Timers(waiting_bytes)
        """Each asks for a handoff in a conversation's pause."""
        self.on_outcome: Callable[[str, Outcome], None] = lambda model, outcome: None
        self._jobs: Lru[int, Job] = Lru(max(cache_bytes, 100 * _BYTES_PER_JOB))
        self._tasks: set[asyncio.Task[Handoff | None]] = set()
        self._unbilled: Lru[str, list[Charge]] = Lru(_MOST_UNBILLED)
        self._billing = Lock()
        self._claims: Lru[int, bool] = Lru(_MOST_CLAIMS)
        self._claiming = Lock()
        self._lengths: Lru[object, LengthField] = Lru(1000)

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def clear(self) -> None:
        self._jobs.clear()
        self._unbilled.clear()

    def take_unbilled(self, conversation: str) -> list[Charge]:
        """The calls of its finished jobs that no request has taken yet, whether or not a rollover has used them."""
        with self._billing:
            return self._unbilled.pop(conversation) or []

    async def claim(self, key: int) -> bool:
        """True for the first request to claim this key. It stores its step under the key, for other processes."""
        with self._claiming:
            if self._claims.get(key):
                return False
            self._claims.put(key, True)
        return key not in await self._store.find([key])

    async def prepared(self, key: int) -> Job | None:
        """The job of this process, or else a finished one with what another process has stored."""
        if job := self._jobs.get(key):
            return job
        if stored := await self._store.attempt(lambda: self._store.tables.handoff(key)):
            job = Job(sources=stored.sources)
            job.outcome.set_result(stored.handoff)
        return job

    async def keep(self, key: int, conversation: str, prepared: PreparedHandoff) -> None:
        await self._store.written()
        await self._store.attempt(lambda: self._store.tables.add_handoff(key, conversation, prepared))

    def live_job(self, key: int) -> Job | None:
        """None if there is no such job, or if it has failed."""
        job = self._jobs.get(key)
        return None if job is None or job.has_failed else job

    async def cancel(self) -> None:
        self.timers.clear()
        for task in tuple(self._tasks):
            task.cancel()
        await self.idle()

    async def idle(self) -> None:
        if mine := [task for task in tuple(self._tasks) if task.get_loop() is asyncio.get_running_loop()]:
            await asyncio.wait(mine)

    async def stored(self, key: int) -> Handoff | None:
        """The step that opens a window is stored under its handoff's key, so a retry opens the same window."""
        steps = (await self._store.find([key])).get(key, ())
        return next((step.window.handoff for step in steps if step.window and step.window.handoff), None)

    def start(self, key: int, conversation: str, work: Callable[[Job], Coroutine[Any, Any, Handoff | None]]) -> Job:
        def finish(task: asyncio.Task[Handoff | None]) -> None:
            self._tasks.discard(task)
            if error := None if task.cancelled() else task.exception():
                log.error("Asking for a handoff failed inside Transom.", exc_info=error)
            handoff = None if error or task.cancelled() else task.result()
            self._jobs.put(key, job, _BYTES_PER_JOB + (4 * len(handoff.text) if handoff else 0))
            with self._billing:
                earlier = self._unbilled.get(conversation) or []
                self._unbilled.put(conversation, [*earlier, *job.charges])
            job.outcome.set_result(handoff)

        job = Job(conversation=conversation, loop=asyncio.get_running_loop())
        # A running future cannot be cancelled, so a waiter that leaves does not end it for the others.
        job.outcome.set_running_or_notify_cancel()
        self._jobs.put(key, job, _BYTES_PER_JOB)
        task = asyncio.create_task(work(job))
        # A task whose loop was closed never ends, and would keep its whole history in memory.
        self._tasks.difference_update([old for old in tuple(self._tasks) if old.get_loop().is_closed()])
        self._tasks.add(task)
        task.add_done_callback(finish)
        return job

    async def ask(self, job: Job, asker: Asker, calls: Calls, window: int | None, number: int) -> Handoff | None:
        """Each try after the first has the remedy for the one before. `number` is the closing window's."""
        attempt = asker.first_attempt(self._lengths.get(calls.model_key) or LengthField.USUAL)
        takes_tool_choice = True
        try:
            for tries_left in reversed(range(TRIES)):
                attempt = attempt if tries_left else replace(attempt, forbid_calls=True)
                if (ask := await in_thread(asker.ask, attempt, window)) is None:
                    break
                view = ask.view if takes_tool_choice else _without_tool_choice(ask.view)
                try:
                    outcome = await calls.hidden_round(view)
                except Problem as problem:
                    outcome = Failure(problem.status, b"")
                job.refusal = outcome if isinstance(outcome, Failure) else None
                if not isinstance(outcome, Failure):
                    if outcome.ended_normally and (text := asker.check(outcome)):
                        self._lengths.put(calls.model_key, attempt.length)
                        return Handoff(text, number, ask.through)
                    if (another := after_bad_answer(attempt, outcome)) is None:
                        break
                    attempt = another
                elif outcome.status in _HOPELESS or (refusal := read_refusal(*outcome)).cause in _WITHOUT_REMEDY:
                    break
                elif (overflow := refusal.cause is Cause.OVERFLOW) or outcome.status in (400, 422):
                    if overflow:
                        window = min(filter(None, (window or ask.size, refusal.limit)))
                    takes_tool_choice &= refusal.cause is not Cause.TOOL_CHOICE
                    attempt = after_refusal(attempt, own_words(outcome.body), overflow)
                elif tries_left:
                    await asyncio.sleep(_pause(dict(calls.headers).get("retry-after", ""), TRIES - tries_left))
            return None
        finally:
            job.charges = calls.charges


def _without_tool_choice(view: View) -> View:
    return replace(view, forbid_calls=False, quirks=(*view.quirks, Quirk.NO_TOOL_CHOICE))


def _pause(retry_after: str, tries: int) -> float:
    with suppress(ValueError):
        if (seconds := float(retry_after)) >= 0:
            return min(seconds, _LONGEST_PAUSE_SECONDS)
    return _PAUSE_SECONDS * tries**2
