"""One request's handoffs: the one that its rollover needs, and the one that it prepares for a later request.

Every handoff is billed in the same way, whether it was prepared, waited for, left behind or never used:
- The dashboard's costs get it from the request that asked for it, through `book_costs`. No step counts it.
- The client's bill gets it with the conversation's next reply, through `Handoffs.take_unbilled`.
"""

import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial

from msgspec.structs import replace

from transom.engine.background import is_long, maybe_in_thread
from transom.engine.bookkeeper import Bookkeeper
from transom.engine.calls import Calls
from transom.engine.handoffs import Handoffs, Job, Outcome
from transom.history.canonical import digest
from transom.history.keys import Sender
from transom.history.places import place_of, renumbered_handoff
from transom.history.sources import SYSTEM, in_messages, in_system_prompt, trace, words_in
from transom.history.steps import Handoff, Prepared, PreparedHandoff, Source
from transom.history.words import words_of, words_of_dates
from transom.threads import in_thread
from transom.upstream.backend import Target
from transom.window.inputs import Reply
from transom.window.rollover.handoff import Asker
from transom.window.rollover.next_window import can_carry_since, steady_start
from transom.window.state import WindowState
from transom.window.view import in_view

log = logging.getLogger("transom")

Wanted = Callable[[Calls], Awaitable[bool]]
"""Says whether an ask that was planned earlier is still to be made, with these calls."""


class Handover:
    def __init__(
        self,
        handoffs: Handoffs,
        state: WindowState,
        calls: Calls,
        sender: Sender,
        writer: Target | None,
        bookkeeper: Bookkeeper,
    ) -> None:
        """`writer` is the target of `handoff_model`."""
        self._handoffs = handoffs
        self._state = state
        self._calls = calls
        self._sender = sender
        self._writer = writer
        self._bookkeeper = bookkeeper
        self._conversation = bookkeeper.conversation
        self._started: list[Job] = []
        self.keys: list[int] = []
        """Further keys for this request's step."""
        self.waited = False
        self.sources: tuple[Source, ...] | None = None
        """Those of the handoff that `get` gave, if it was prepared."""

    async def get(self) -> Handoff | None:
        state, heavy = self._state, is_long(self._state.history)
        cut = self.sources = None
        if state.unseen and not state.progress.rounds and state.last_reply:
            cut = await maybe_in_thread(heavy, partial(steady_start, state)) or state.last_reply.start
        key = self._key(cut)
        job = self._handoffs.live_job(key)
        handoff = None if job else await self._stored(key) or await self.take(state.carried.prepared)
        if handoff is None:
            # Another request may have begun to ask while this one looked.
            job = self._handoffs.live_job(key) or self._start(key, self._writer, cut=cut)
            handoff = await self._wait(job)
        self.keys = [key] if handoff else []
        return handoff and replace(handoff, window=state.window.number)

    async def claim_preparing(self) -> bool:
        """Of all the forks and retries from one step, only the first may prepare a handoff.

        The others cannot use that one, since it has seen another fork. Most of them end here, and need none.
        """
        parent = self._state.parent
        key = digest("prepares", self._conversation, parent.id if parent else 0)
        if not await self._handoffs.claim(key):
            return False
        self.keys.append(key)
        return True

    def prepare(self, prepared: Prepared, delivered: Reply) -> None:
        self._start(prepared.key, self._writer, delivered).outcome.add_done_callback(self._log_prepared)

    def prepare_in_pause(self, prepared: Prepared, delivered: Reply, wanted: Wanted) -> None:
        """The request has long ended. Only the conversation's own model can renew its cache, so it is the one asked."""
        self._state.preparing(prepared)
        self._start(prepared.key, None, delivered, wanted=wanted).when_done(self._bookkeeper.add_cost)

    async def has(self, prepared: Prepared) -> bool:
        """Whether this handoff has been written, by any process."""
        job = await self._handoffs.prepared(prepared.key)
        return job is not None and job.outcome.done() and job.outcome.result() is not None

    def book_costs(self) -> None:
        """Adds each handoff that this request asked for to the conversation's costs, as soon as it is done.

        The request calls this as it ends, since a new conversation is not in the store before that.
        """
        for job in self._started:
            job.when_done(self._bookkeeper.add_cost)

    def _log_prepared(self, done: Future[Handoff | None]) -> None:
        log.info("%s handoff was prepared for %s.", "A" if done.result() else "No", self._conversation)

    def _key(self, cut: int | None) -> int:
        """A digest of all that the model will have seen when it writes the handoff."""
        state, sender, history = self._state, self._sender, self._state.history
        if cut is not None:
            return digest(sender.tenant, sender.system, history.chain[cut], state.window.handoff)
        seen = history.chain[len(history) if state.turn.rounds or not state.last_reply else state.last_reply.stop]
        parent = state.parent.id if state.parent else 0
        return digest(sender.tenant, sender.system, state.window.number, parent, seen, state.turn.rounds)

    def _writers_cut(self) -> int:
        """Where the view of `handoff_model` ends. It has no cache to keep, and cannot take signed reasoning."""
        state = self._state
        return (
            state.last_reply.start if state.last_reply and not state.progress.prepares_handoff else len(state.history)
        )

    def _start(
        self,
        key: int,
        writer: Target | None,
        delivered: Reply | None = None,
        cut: int | None = None,
        wanted: Wanted | None = None,
    ) -> Job:
        state, number = self._state, self._state.window.number
        is_ahead = state.progress.prepares_handoff
        calls = self._calls.beside(f"{key:x}", writer)
        writers_window = writer.route.settings.context_window if writer else None
        asker = Asker(state, delivered, cut or (self._writers_cut() if writer else None), writers_window)
        window = writers_window or state.capacity.context_window

        async def work(job: Job) -> Handoff | None:
            if wanted:
                if not await wanted(calls):
                    return None
                log.info("Asking for a handoff for %s, whose cache is about to expire.", self._conversation)
                job.outcome.add_done_callback(self._log_prepared)
            handoff = await self._handoffs.ask(job, asker, calls, window, number)
            good, bad = (Outcome.PREPARED, Outcome.PREPARING_FAILED) if is_ahead else (Outcome.WRITTEN, Outcome.FAILED)
            self._handoffs.on_outcome(state.params.model, good if handoff else bad)
            if handoff is None:
                self._bookkeeper.note_failed_handoff(job.refusal)
            elif is_ahead:
                # Later requests use it, and their messages may stand elsewhere.
                handoff = renumbered_handoff(handoff, state.history.id_of)
                seen = in_view(state.history, state.window)
                job.sources = await in_thread(trace, state.history, state.params.system, words_of(handoff.text), seen)
                await self._handoffs.keep(key, self._conversation, PreparedHandoff(handoff, job.sources))
            return handoff

        job = self._handoffs.start(key, self._conversation, work)
        self._started.append(job)
        return job

    async def _stored(self, key: int) -> Handoff | None:
        handoff = await self._handoffs.stored(key)
        return handoff and renumbered_handoff(handoff, self._place_of)

    async def take(self, prepared: Prepared | None) -> Handoff | None:
        """A prepared handoff is of use if all exchanges since can stay in the tail, or a new ask would show no more."""
        state, history = self._state, self._state.history
        heavy = is_long(history)
        job = await self._handoffs.prepared(prepared.key) if prepared else None
        if not (prepared and job):
            return None
        reply = history.reply_from(self._place_of(prepared.at))
        if prepared.reply not in history.digests[reply.start : reply.stop]:
            return None
        if not await maybe_in_thread(heavy, partial(self._is_recent_enough, reply.stop)):
            return None
        handoff = await self._wait(job)
        if handoff is None or self._repeats_old_system_prompt(handoff, job.sources):
            return None
        # The ask may have ended before that reply, for want of space.
        through = reply.stop if handoff.through > prepared.at else self._place_of(handoff.through)
        if through < reply.stop and not await maybe_in_thread(heavy, partial(self._is_recent_enough, through)):
            return None
        # The reply was no part of the history when the other sources were found.
        self.sources = job.sources + in_messages(history, words_of(handoff.text) - words_in(job.sources), reply)
        self._handoffs.on_outcome(state.params.model, Outcome.PREPARED_USED)
        return replace(handoff, through=through)

    def _place_of(self, message_id: int) -> int:
        return place_of(self._state.history, self._state.inputs.outline, message_id)

    def _repeats_old_system_prompt(self, handoff: Handoff, sources: tuple[Source, ...]) -> bool:
        words = words_in(source for source in sources if source.at == SYSTEM) - words_of_dates(handoff.text)
        return words != words_in(in_system_prompt(self._state.history, self._state.params.system, words))

    def _is_recent_enough(self, through: int) -> bool:
        state = self._state
        return can_carry_since(state, through) or (
            self._writer is None and Asker(state).reach(state.capacity.context_window) <= through
        )

    async def _wait(self, job: Job) -> Handoff | None:
        self.waited |= not job.outcome.done()
        handoff = await self._calls.timed(job.wait())
        # A stream's cost headers leave with its first output, so the request takes these calls now.
        self._calls.add_handoffs(self._handoffs.take_unbilled(job.conversation))
        return handoff
