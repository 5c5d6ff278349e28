"""The loop of one managed request: it calls the upstream until there is a reply for the client."""

import secrets
import time
from collections.abc import Callable
from functools import partial
from itertools import filterfalse
from typing import ParamSpec, TypeVar

from msgspec.structs import replace

from transom.engine import causes
from transom.engine.background import is_long, maybe_in_thread
from transom.engine.baseline import Answered, baseline_of
from transom.engine.bookkeeper import Bookkeeper
from transom.engine.calls import Calls, Failure
from transom.engine.downstream import Downstream
from transom.engine.embeddings import Embedder
from transom.engine.finder import Finder
from transom.engine.handover import Handover
from transom.engine.pauses import Pauses
from transom.engine.recording import record_steps
from transom.engine.report import Report, report_headers
from transom.engine.situation import Situation
from transom.errors import EmptyAnswer
from transom.history.canonical import measure
from transom.history.history import History
from transom.history.items import Role
from transom.history.match import Proof
from transom.history.sources import trace
from transom.history.steps import Prepared, Quirk, Usage
from transom.search.ranking import Scores
from transom.upstream.backend import JSON, Headers, Target
from transom.upstream.discovery import warn_of_shift
from transom.upstream.refusals import may_blame_additions, read_refusal, refuses_any_tool
from transom.window import policy
from transom.window.actions import CutResults, Remedy, RollOver, Send
from transom.window.inputs import Cause, Refusal, Reply
from transom.window.overflow import means_overflow, stall
from transom.window.recall import Question
from transom.window.repairs import MAX_REPAIRS, last_try, remedy_for
from transom.window.rollover.ahead import count_at_rollover, will_roll_over
from transom.window.rollover.next_window import next_window
from transom.window.rollover.outlook import weigh
from transom.window.tools import Tool, ToolResults
from transom.window.view import Keep, View, in_view
from transom.wire.apis import COUNT_TOKENS
from transom.wire.bill import total_of, with_costs
from transom.wire.joiner import Joiner
from transom.wire.render import render

P = ParamSpec("P")
T = TypeVar("T")

# A last try may be refused just because it lacks the window, which says nothing of the first refusal's cause.
_FOR_LACK_OF_THE_WINDOW = (Cause.OVERFLOW, Cause.REASONING_INVALID, Cause.REASONING_MISSING)


class Exchange:
    def __init__(self, situation: Situation, writer: Target | None, embedding_target: Target | None) -> None:
        """The targets are those of `handoff_model` and `embedding_model`."""
        self._situation = situation
        self._services = services = situation.services
        self._request = request = situation.request
        self._caller = caller = situation.caller
        self._state = state = situation.state
        self._conversation = conversation = situation.conversation
        self._embedding_target = embedding_target
        self._finder = Finder(services.indexes, situation.index_owner, state, situation.archivist)
        self._calls = Calls(request, situation.target, caller, state, services.rollouts)
        self._bookkeeper = Bookkeeper(
            services.store, caller, state.params.model, conversation, situation.known.listed_as, situation.prices
        )
        self._handover = Handover(
            services.handoffs, state, self._calls, situation.recognised.sender, writer, self._bookkeeper
        )
        if JSON not in caller.headers:
            caller.headers = [*(header for header in caller.headers if header[0] != "content-type"), JSON]
        self._repairs: tuple[Cause, ...] = ()
        self._takes_no_tools = False
        self._answers: list[Answered] = []
        self.refused: Failure | None = None
        self._recorded: Report | None = None
        self._embedder: Embedder | None = None
        self._pauses: Pauses | None = None

    @property
    def is_crowded_out(self) -> bool:
        return self._situation.is_crowded_out

    async def run(self, downstream: Downstream) -> None:
        try:
            await self._answer(downstream)
        finally:
            self._handover.book_costs()

    async def _answer(self, downstream: Downstream) -> None:
        state, calls, request = self._state, self._calls, self._request
        downstream.headers = self._headers
        downstream.joiner = joiner = request.api.joiner(request)
        account = calls.account = await self._services.rollouts.account(self._caller, self._conversation)
        if self._embedding_target and state.budget.recall:
            self._embedder = Embedder(
                self._services.embeddings, self._embedding_target, request, self._caller,
                self._situation.index_owner, self._conversation, account,
            )  # fmt: skip
        before_last_try: tuple[Failure, Joiner] | None = None
        if state.budget.idle_rollover:
            self._pauses = Pauses(
                self._services, state, self._handover, self._caller, self._conversation, self._situation.prices
            )
            await self._pauses.resume(self._situation.origin().departs)
        while True:
            if account:
                account.check()
            view = await self._next_view(downstream)
            if calls.made and not joiner.spoken:
                downstream.joiner = joiner = request.api.joiner(request)
            try:
                outcome = await calls.round(view, joiner, downstream)
            except EmptyAnswer:
                if means_overflow(state, None) and await self._repair(Refusal(Cause.OVERFLOW)):
                    continue
                raise
            if isinstance(outcome, Failure):
                refusal = read_refusal(*outcome)
                may_retry = not joiner.spoke_this_round
                if may_retry and await self._repair(refusal):
                    self._takes_no_tools |= Quirk.NO_TOOLS in state.carried.quirks and refuses_any_tool(*outcome)
                elif may_retry and await self._last_try(outcome, refusal):
                    before_last_try = outcome, joiner
                else:
                    if may_retry and before_last_try and refusal.cause in _FOR_LACK_OF_THE_WINDOW:
                        outcome, joiner = before_last_try
                    self.refused = outcome
                    return await calls.pass_on(outcome, joiner, downstream)
            elif not joiner.spoken and means_overflow(state, outcome) and await self._repair(Refusal(Cause.OVERFLOW)):
                continue
            elif remedy := policy.spoilt_by_tools(state, outcome):
                state.apply(remedy)
            else:
                await self._take_in(outcome, joiner.emptied)
                if not outcome.goes_on:
                    break
        calls.add_handoffs(self._services.handoffs.take_unbilled(self._conversation))
        prepared = await self._plan_ahead(joiner)
        if self._pauses and self._pauses.wants_handoff(outcome):
            self._pauses.plan(prepared or self._handoff_after(joiner))
        is_indexed_ahead = state.progress.rollovers and state.budget.recall
        is_embedded_ahead = self._embedder and (state.window.opening or prepared or state.inputs.archive_has_more)
        searched = await self._finder.searched() if is_indexed_ahead or is_embedded_ahead else state.history
        await self._record(joiner)
        try:
            return await downstream.end(200, joiner.finish(calls.bill()), joiner.streaming)
        finally:
            if is_indexed_ahead:
                self._services.indexes.prepare_ahead(self._situation.index_owner, searched, len(request.body))
            if self._embedder and is_embedded_ahead:
                self._embedder.catch_up(searched)
            # A client may hang up as soon as it has the last event.
            if prepared:
                self._handover.prepare(prepared, outcome)
            elif self._pauses:
                self._pauses.wait(outcome, len(request.body))

    async def count_tokens(self, downstream: Downstream) -> None:
        """Answers with the upstream's count of the window, or with Transom's own where the upstream has none."""
        caller, target = self._caller, self._situation.target
        state = self._state
        view = await self._next_view(None)
        # Clients also count parts of a request, such as its tools beside a dummy message, and add the counts up.
        is_part = state.match is None and not state.progress.rollovers
        if is_part:
            view = View([Keep(state.history.head, len(state.history))])
        body = render(self._request, view, target.route.model)
        response = await target.backend.send("POST", COUNT_TOKENS + caller.query, caller.headers, body)
        if response.status not in (404, 405, 501):
            return await downstream.pass_on(response)
        response.close()
        return await downstream.answer(
            200, {"input_tokens": state.gauge.read(state.client_base + state.size) if is_part else state.used}
        )

    def give_up(self) -> None:
        """The request has ended with no step, and its calls are paid for all the same."""
        self._bookkeeper.add_cost(self._calls.charges)

    def report(self, status: int, error: str = "") -> Report:
        state, calls = self._state, self._calls
        seconds = time.perf_counter() - self._caller.began
        if report := self._recorded:
            return replace(report, status=status, seconds=seconds, error=error, added_seconds=seconds - calls.seconds)
        proof = Proof.UNKNOWN if state.last_reply else Proof.NEW
        progress = state.progress
        return Report(
            api=self._request.api.name,
            tenant=self._caller.tenant,
            status=status,
            seconds=seconds,
            error=error,
            conversation=self._conversation,
            model=state.params.model,
            added_seconds=seconds - calls.seconds,
            proof=state.match.proof if state.match else proof,
            window=state.window.number,
            context_window=state.capacity.context_window,
            found=self._situation.found,
            base=state.base,
            limits=state.limits,
            used=state.used,
            remaining=state.remaining,
            received=self._situation.tokens_received(),
            billed=total_of(calls.billed),
            calls=len(calls.billed),
            tools=state.tools,
            events=progress.events,
            rollovers=progress.rollovers,
            repairs=self._repairs,
            quirks=state.carried.quirks,
            untouched_because=progress.untouched_because,
            quiet_because=state.inputs.quiet_because,
            compacted=state.inputs.compacted,
            waited_for_handoff=self._handover.waited,
            prepares_handoff=progress.prepares_handoff,
            cause=causes.of_upstream(self.refused) if self.refused else "",
        )

    async def _next_view(self, downstream: Downstream | None) -> View:
        """With no `downstream` the request is only counted, and nothing is asked of the model."""
        state, account = self._state, self._calls.account
        while True:
            rollout_left = account.left_if_near(state.used) if account else None
            action = policy.next_action(state, rollout_left)
            if isinstance(action, policy.Weigh):
                action = policy.next_action(state, rollout_left, await self._over_history(weigh, state))
            match action:
                case Send():
                    state.add_fragments(action)
                    view = policy.next_view(state)
                    state.sending(view)
                    return view
                case Remedy():
                    state.apply(action)
                case Question():
                    state.add_recall(action, *await self._finder.recall(action, self._nearest))
                case CutResults():
                    state.cut_results(action.cuts)
                case RollOver():
                    await self._roll_over(action, downstream)

    async def _roll_over(self, action: RollOver, downstream: Downstream | None) -> None:
        """If the ask for a handoff fails, the window stays, and the policy decides again."""
        state = self._state
        handoff = None
        if downstream and action.ask_for_handoff:
            with downstream.patient():
                handoff = await self._handover.get()
            if handoff is None:
                state.handoff_failed()
                return
        sources = self._handover.sources if handoff else None
        state.roll_over(await self._over_history(next_window, state, action.cause, handoff, sources))

    async def _over_history(self, work: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
        """Runs work that grows with the history, in a thread if the history is long."""
        return await maybe_in_thread(is_long(self._request.history), partial(work, *arguments, **options))

    async def _nearest(self, question: Question, history: History) -> Scores:
        by_meaning = await self._calls.timed(self._embedder.nearest(question, history)) if self._embedder else {}
        if by_meaning is None:
            self._state.embedding_failed()
        return by_meaning or {}

    async def _repair(self, refusal: Refusal) -> bool:
        """Returns whether the request is worth sending again."""
        state = self._state
        if state.progress.last_try:
            return False
        if refusal.limit:
            self._services.models.doubt_window(self._situation.known)
        if refusal.cause is Cause.OVERFLOW:
            state.overflowed(refusal)
        if len(self._repairs) >= MAX_REPAIRS:
            return False
        return self._apply(await self._over_history(remedy_for, state, refusal), refusal)

    async def _last_try(self, failure: Failure, refusal: Refusal) -> bool:
        """Returns whether the request is worth sending without Transom's additions."""
        if not may_blame_additions(*failure, self._state.tools_are_new):
            return False
        return self._apply(await self._over_history(last_try, self._state), refusal)

    def _apply(self, remedy: Remedy | None, refusal: Refusal) -> bool:
        if remedy:
            self._state.apply(remedy)
            self._repairs += (refusal.cause,)
        return remedy is not None

    async def _take_in(self, reply: Reply, emptied: bool) -> None:
        state = self._state
        self._answers.append(Answered(reply.measured or Usage(), state.base + state.size))
        warn_of_shift(self._situation.found, reply.measured)
        spoken = state.count_reply(reply, stall(state, reply))
        if reply.overflowed and not reply.goes_on:
            # The client has this reply already, so only the next request can make use of what it shows.
            state.apply(Remedy(ceiling=state.used))
        if emptied or state.progress.rounds or any(call.name in state.tools for call in reply.calls):
            results = await self._answer_calls(reply)
            words = policy.new_words(state, reply, results)
            seen = [*results.shown, *in_view(state.history, state.window)]
            sources = await self._over_history(trace, state.history, state.params.system, words, seen) if words else ()
            state.add_round(reply, spoken, results, sources)

    async def _answer_calls(self, reply: Reply) -> ToolResults:
        state = self._state
        searches = reply.calls_tool(Tool.HISTORY.name_in(state.tools))
        search, beyond = await self._finder.for_tools(searches)
        weighs = reply.calls_tool(Tool.NEW_WINDOW.name_in(state.tools)) and is_long(state.history)
        return await maybe_in_thread(searches or weighs, partial(policy.answer_calls, state, reply, search, beyond))

    async def _plan_ahead(self, joiner: Joiner) -> Prepared | None:
        """Decides whether a handoff is asked for after this reply."""
        state, account = self._state, self._calls.account
        count = count_at_rollover(state)
        if count is None or (account and account.spent >= account.limit):
            return None
        if not will_roll_over(state, count, await self._over_history(weigh, state)):
            return None
        prepared = self._handoff_after(joiner)
        if prepared is None or not await self._handover.claim_preparing():
            return None
        state.preparing(prepared)
        return prepared

    def _handoff_after(self, joiner: Joiner) -> Prepared | None:
        """Names a handoff that follows this reply. None if there are several replies, or if the reply is empty."""
        history, echoes = self._state.history, joiner.echoes()
        said = [item for item in echoes[0] if item.role == Role.ASSISTANT]
        if len(echoes) > 1 or not said:
            return None
        return Prepared(secrets.randbits(63), history.id_of(len(history)), measure(said[-1])[0])

    async def _record(self, joiner: Joiner) -> None:
        services, state, request = self._services, self._state, self._request
        if state.unseen:
            self._situation.known.unknown.keep(state.history.chain[-1], True)
        if self._repairs:
            services.models.learn_quirks(self._situation.known, state.carried.quirks)
        if self._takes_no_tools and not request.params.tool_names:
            services.models.learn_no_tools(self._situation.known, request)
        if state.progress.seems_truncated:
            services.models.doubt_window(self._situation.known)
        self._recorded = replace(self.report(200), delivered=True)
        if not services.store.takes_steps_of(self._conversation):
            return
        baseline = baseline_of(state, self._answers, self._calls.charges, self._calls.billed, self._situation.prices)
        await record_steps(self._situation, joiner, self._recorded.reading(baseline), self._handover.keys, self._pauses)

    def _headers(self) -> Headers:
        state = self._state
        theirs = with_costs(self._calls.headers, self._calls.billed)
        return [
            *theirs,
            *filterfalse(theirs.__contains__, self._request.api.reply_headers),
            *report_headers(self._conversation, state.window.number, state.remaining, state.progress.events),
        ]
