"""The store as the engine uses it: remembered in memory, written in batches, and survived when it fails."""

import asyncio
import logging
import random
import time
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import partial
from threading import Lock
from typing import Any, Protocol, TypeVar

from transom.cost import Tally, total
from transom.history.outline import Outline, StoredOutline, rebuilt
from transom.history.steps import Step, Window, fold
from transom.lru import Lru
from transom.store import forgetting, tombstones
from transom.store.database import StoreFailure
from transom.store.error_messages import ErrorMessages
from transom.store.excerpts import Excerpts
from transom.store.rows import Incident
from transom.store.scrubber import Scrubber
from transom.store.tables import MOST_INCIDENTS, STEPS_PER_KEY, Entry, Tables, TallyKey

T = TypeVar("T")
log = logging.getLogger("transom")

_WRITE_DELAY = 0.2
_CHECK_SECONDS = 1
_EXPIRY_SECONDS = 600
_LONG_REQUEST_MILLISECONDS = 3_600_000
_MOST_SPENT = 10_000
_STEP_BYTES = 1200
_ID_NOISE_BITS = 11
_OUTLINE_BYTES = 300
# Where replicas take turns, this process has the outline of a recent ancestor. Otherwise the whole walk is needed.
_OUTLINES_READ = (8, 2**31 - 1)


class Holder(Protocol):
    """A cache of users' text that knows whose it holds, so that it keeps the rest when conversations are deleted."""

    def held(self) -> Iterable[str]: ...

    def drop(self, conversations: Iterable[str]) -> None: ...


class Store:
    """Any event loop may call it. The database is reached only from `loop`, on which the tables were opened.

    While `failure` is set, requests leave the database alone and a watcher retries it.
    """

    def __init__(
        self, tables: Tables, loop: asyncio.AbstractEventLoop, shared: bool, retention_days: float, cache_bytes: int
    ) -> None:
        self.tables = tables
        self._loop = loop
        self.shared = shared or tables.database.shared
        """Another process may serve the next request, so memory alone is never enough."""
        self.failure: str | None = None
        self._retention = retention_days * 86400
        self._by_key: Lru[int, tuple[Step, ...]] = Lru(cache_bytes * 3 // 10)
        self._windows: Lru[int, Window] = Lru(cache_bytes * 3 // 10)
        self._outlines: Lru[int, Outline] = Lru(cache_bytes // 5)
        self.excerpts = Excerpts(cache_bytes // 5)
        self.holders: list[Holder] = [self.excerpts]
        self.error_messages = ErrorMessages()
        # A store that is only looked at is never started, and may still be asked to forget.
        self._on_failure = self._on_deletion = _nothing
        self._scrubber = Scrubber(tables.database)
        self._last_deletion: str | None = None
        self._forgotten: set[str] = set()
        """These were forgotten so lately that a request of theirs may still be under way."""
        self._active: set[str] = set()
        """A request has ended in these since the watcher last looked."""
        # Incidents and spent tokens wait here for `write_reports`.
        self._incidents = Counter[Incident]()
        self._spent: dict[TallyKey, Tally] = {}
        self._unwritten: deque[tuple[Entry, int]] = deque()
        """Entries stay here, with their sizes, until they are committed."""
        self._unwritten_bytes = 0
        self._most_unwritten = cache_bytes
        self._waiting: list[asyncio.Future[None]] = []
        self._wake = asyncio.Event()
        self._write_is_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._last_id = 0
        self._lock = Lock()

    def start(self, on_failure: Callable[[], None], on_deletion: Callable[[], None]) -> None:
        def start_tasks() -> None:
            self._tasks = [self._loop.create_task(self._write_forever()), self._loop.create_task(self._watch())]

        self._on_failure = on_failure
        self._on_deletion = on_deletion
        self._loop.call_soon_threadsafe(start_tasks)

    async def close(self) -> None:
        """The caller must be on the store's own loop."""
        # The tasks that `start` has scheduled may not exist yet.
        await asyncio.sleep(0)
        await self._wait_for_writer()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.attempt(self.write_reports)
        await self._scrubber.catch_up(at_once=True)
        await self.tables.database.close()

    def new_id(self) -> int:
        """The time in microseconds, followed by random bits that tell replicas apart."""
        now = time.time_ns() // 1000 << _ID_NOISE_BITS | random.getrandbits(_ID_NOISE_BITS)
        with self._lock:
            self._last_id = max(self._last_id + 1, now)
            return self._last_id

    def remembered(self, key: int) -> tuple[Step, ...]:
        return self._by_key.get(key) or ()

    async def find(self, keys: Sequence[int]) -> dict[int, list[Step]]:
        stored = await self.attempt(lambda: self.tables.find(keys))
        found = {key: list(steps) for key in keys if (steps := self.remembered(key))}
        for key, step in stored or ():
            if all(step.id != known.id for known in found.setdefault(key, [])):
                found[key].append(step)
        return found

    async def hold(self, step: int) -> bool:
        """Keeps an old step's conversation from expiring under the request that continues it.

        Returns False if the conversation has expired already.
        """
        now = time.time()
        if now - (step >> _ID_NOISE_BITS) / 1e6 < self._retention / 2:
            return True
        await self.written()
        return await self.attempt(lambda: self.tables.renew(step, int(now))) is not False

    async def window_after(self, step: Step) -> Window | None:
        if not await self.hold(step.id):
            return None
        holder = step.id if step.holds_something else step.link
        window = self._windows.get(holder)
        if window is None:
            if step.link and (before := self._windows.get(step.link)) and step.turn:
                window = before.after(step.turn)
            else:
                await self.written()
                links = await self.attempt(lambda: self.tables.line(step.link)) if step.link else None
                window = fold([*(links or ()), step])
            if window:
                self._windows.put(holder, window, _size(window))
        return window

    async def outline_of(self, step: Step) -> Outline | None:
        """None if the step has no outline, or if a part of it is lost."""
        outline = self._outlines.get(step.id)
        if outline is not None or not step.lineage.has_outline:
            return outline
        await self.written()
        for most in _OUTLINES_READ:
            stored: dict[int, StoredOutline] = await self.attempt(partial(self.tables.outlines, step.id, most)) or {}
            if (outline := rebuilt(step.id, stored, self._outlines.get)) is not None:
                self._remember_outline(step.id, outline)
                break
        return outline

    def _remember_outline(self, step: int, outline: Outline) -> None:
        self._outlines.put(step, outline, _OUTLINE_BYTES + len(outline.data))

    async def add(self, entry: Entry, window: Window, outline: Outline) -> None:
        """Returns once the step is safe to deliver. `window` and `outline` are what later requests read of it."""
        step = entry.step
        self._remember_outline(step.id, outline)
        holds_something = step.holds_something
        size = _STEP_BYTES + (_size(window) if holds_something else 0)
        for key in entry.keys:
            steps = (step, *(self._by_key.get(key) or ())[: STEPS_PER_KEY - 1])
            self._by_key.put(key, steps, size * len(steps))
        if holds_something:
            self._windows.put(step.id, window, size)
        size += len(entry.link.items) if entry.link else 0
        size += sum(map(len, entry.archived.texts.values())) if entry.archived else 0
        if self.failure and self._unwritten_bytes + size > self._most_unwritten:
            return
        with self._lock:
            self._unwritten.append((entry, size))
            self._unwritten_bytes += size
        is_urgent = entry.archived is not None and entry.archived.is_urgent
        if self.shared or is_urgent or holds_something or step.rollover_asked or entry.link:
            await self.written()
        elif not (self._write_is_due or self.failure):
            self._write_is_due = True
            self._loop.call_soon_threadsafe(self._write_later)

    def note(self, incident: Incident, message: str = "") -> None:
        """The incident is written within about a second, and nothing waits for that."""
        with self._lock:
            if incident in self._incidents or len(self._incidents) < MOST_INCIDENTS:
                self._incidents[incident] += 1
                self.error_messages.note(incident, message)

    def spend(self, key: TallyKey, tally: Tally) -> None:
        """Counts calls that are in no step. The tally is written as an incident is."""
        with self._lock:
            if key in self._spent or len(self._spent) < _MOST_SPENT:
                self._spent[key] = total([self._spent.get(key, Tally()), tally])

    async def write_reports(self) -> None:
        """The caller must be on the store's loop. What cannot be written is lost, as no request depends on it."""
        with self._lock:
            incidents, self._incidents = self._incidents, Counter()
            spent, self._spent = self._spent, {}
        if incidents or spent:
            await self.written()
            await self.tables.add_reports(incidents, spent, int(time.time()))
            await self.error_messages.write(self.tables.database, list(incidents))
            self._active.update([one.conversation for one in incidents], [key[0] for key in spent])

    async def forget(self, selection: forgetting.Selection, scrub_now: bool = True) -> list[str]:
        """Returns the ids of the deleted conversations. Raises AmbiguousId and StoreFailure.

        Scrubbing holds up every write, so what a tenant asks for is scrubbed in the background, at a bounded rate.
        """
        return await self.run(self._delete(partial(forgetting.forget, self.tables, selection), scrub_now))

    async def forget_response(self, name: str) -> bool:
        """Returns whether there was a copy of it. Raises StoreFailure."""
        return await self.run(self._delete(partial(forgetting.forget_response, self.tables, name), scrub_now=False))

    def takes_steps_of(self, conversation: str) -> bool:
        """False if it has been forgotten under a request, whose copies in memory are then dropped too."""
        if conversation not in self._forgotten:
            return True
        self._loop.call_soon_threadsafe(lambda: self._active.add(conversation))
        return False

    async def _delete(self, work: Callable[[], Coroutine[Any, Any, T]], scrub_now: bool) -> T:
        await self.written()
        await self.write_reports()
        before = await self.tables.last_deletion()
        try:
            deleted = await work()
        except StoreFailure:
            # A part may have been deleted. The watcher sees to the copies of that.
            self._scrubber.is_due = True
            raise
        if (after := await self.tables.last_deletion()) != before:
            self._scrubber.is_due = True
            # A store that was never started has served no request, and so holds no copies.
            if self._tasks:
                await self._drop_copies()
                self._last_deletion = after
        if scrub_now:
            await self._scrubber.scrub()
        return deleted

    async def _notice_deletions(self) -> None:
        """Another process may have forgotten something, or a request may have filled the caches with it again."""
        active, self._active = self._active, set()
        forgotten = await self.tables.forgotten_among(list(active))
        deletion = await self.tables.last_deletion()
        if forgotten or self._last_deletion not in (None, deletion):
            await self._drop_copies(forgotten)
        self._last_deletion = deletion

    async def _drop_copies(self, forgotten: Iterable[str] = ()) -> None:
        await self.written()
        lately = await self.tables.forgotten_since(tombstones.now() - _LONG_REQUEST_MILLISECONDS)
        self._forgotten = lately.union(forgotten)
        self._by_key.clear()
        self._windows.clear()
        self._outlines.clear()
        self.error_messages.clear()
        self._on_deletion()
        for holder in self.holders:
            await self._drop_gone(holder)

    async def _drop_gone(self, holder: Holder) -> bool:
        """Returns whether it held a conversation that is gone, whichever process deleted that."""
        held = set(holder.held())
        await self.written()
        gone = held - await self.tables.existing(list(held))
        holder.drop(gone)
        return bool(gone)

    async def _expire(self) -> None:
        """A busy process has long since evicted what expires, so it keeps its caches unless an excerpt remains."""
        before = int(time.time() - self._retention)
        # This is noted first, as the store may be closed while the rows are being deleted.
        if await self.tables.has_idle(before):
            self._scrubber.is_due = True
        await self.tables.expire(before)
        for holder in self.holders:
            if await self._drop_gone(holder) and holder is self.excerpts:
                return await self._drop_copies()
        return None

    def _write_later(self) -> None:
        self._timer = self._timer or self._loop.call_later(_WRITE_DELAY, self._wake.set)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs a query of `tables` on the store's loop. Like the methods that forget, it raises StoreFailure."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def attempt(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T | None:
        if self.failure:
            return None
        try:
            return await self.run(work())
        except StoreFailure as error:
            self._failed(error)
            return None

    async def written(self) -> None:
        if self._unwritten and not self.failure:
            await self.run(self._wait_for_writer())

    async def _wait_for_writer(self) -> None:
        if self._unwritten and not self.failure:
            waiter = self._loop.create_future()
            self._waiting.append(waiter)
            self._wake.set()
            await waiter

    async def _write_forever(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            if self._timer:
                # A timer left running would cut the next batch short, and so on for as long as requests come.
                self._timer.cancel()
                self._timer = None
            waiting, self._waiting = self._waiting, []
            self._write_is_due = False
            with self._lock:
                batch = [entry for entry, _ in self._unwritten]
            try:
                if batch:
                    await self.tables.add(batch)
                    self._active.update(entry.step.conversation for entry in batch)
                    self._recovered()
            except StoreFailure as error:
                # The batch stays unwritten for a later try, and no request waits for that.
                batch = []
                waiting += self._waiting
                self._waiting = []
                self._failed(error)
            except Exception as error:
                # Requests wait for this task, so it must outlive a step that cannot be written.
                log.exception("Steps could not be written, and are kept in memory only.")
                self._failed(StoreFailure(type(error).__name__))
            with self._lock:
                self._unwritten_bytes -= sum(self._unwritten.popleft()[1] for _ in batch)
            for waiter in waiting:
                if not waiter.done():
                    waiter.set_result(None)

    async def _watch(self) -> None:
        next_expiry = 0.0
        while True:
            try:
                await self._notice_deletions()
                if self._unwritten:
                    self._wake.set()
                elif self.failure:
                    # A store that can be read may still be full or locked.
                    await self.tables.database.write([("UPDATE meta SET value = value WHERE name = $1", [("salt",)])])
                    self._recovered()
                if time.monotonic() >= next_expiry and not self.failure:
                    next_expiry = time.monotonic() + min(_EXPIRY_SECONDS, self._retention / 4)
                    await self._expire()
                if not self.failure:
                    await self.write_reports()
                    await self._scrubber.catch_up()
            except StoreFailure as error:
                self._failed(error)
            await asyncio.sleep(_CHECK_SECONDS)

    def _failed(self, error: StoreFailure) -> None:
        self._on_failure()
        if not self.failure:
            log.error("The store has failed, and requests are served from memory: %s", error)
        self.failure = str(error) or "unknown failure"

    def _recovered(self) -> None:
        if self.failure:
            log.warning("The store works again.")
        self.failure = None


def _nothing() -> None:
    pass


def _size(window: Window) -> int:
    """Windows of one conversation share their texts, so this overstates them."""
    rounds = [one for turn in window.turns for one in (*turn.rounds, turn.reply) if one]
    hidden = sum(300 + sum(map(len, one.messages)) + sum(len(text or "") for text in one.results) for one in rounds)
    texts = len(window.opening.text) * 2 if window.opening else 0
    notes = sum(map(len, window.notes.values()))
    overhead = 1500 + 300 * (len(window.turns) + len(window.cuts))
    return overhead + texts + hidden + notes
