"""One managed request: recognise it, call the upstream until there is a reply for the client, and record a step."""

import time
from functools import partial

from msgspec.structs import replace

from transom.engine.background import HEAVY_TOKENS, maybe_in_thread
from transom.engine.caller import Caller
from transom.engine.calls import Calls, Failure
from transom.engine.downstream import Downstream
from transom.engine.handoffs import handoff_key
from transom.engine.recognise import recognise
from transom.engine.report import Report
from transom.engine.services import Services
from transom.history.proofs import Proof
from transom.store.tables import Entry
from transom.upstream.backend import JSON, Headers, Target
from transom.upstream.models import TABLE
from transom.upstream.refusals import read_refusal
from transom.window import policy
from transom.window.counting import Meter
from transom.window.inputs import Cause, Inputs, Reply
from transom.window.repairs import MAX_REPAIRS, remedy_for
from transom.window.rollover.next_window import next_window
from transom.window.state import Send, WindowState
from transom.window.tools import Tool
from transom.window.view import View
from transom.wire.apis import COUNT_TOKENS
from transom.wire.joiner import Joiner
from transom.wire.render import own_tools, render
from transom.wire.request import Request
from transom.wire.responses.joiner import ResponsesJoiner


class Exchange:
    def __init__(self, services: Services, request: Request, target: Target, caller: Caller) -> None:
        self._services, self._request, self._target, self._caller = services, request, target, caller
        caller.headers = [*(header for header in caller.headers if header[0] != "content-type"), JSON]
        self._repairs: tuple[Cause, ...] = ()
        self._handoff_keys: list[int] = []
        self._delivered = False

    async def prepare(self, meter: Meter, continues: int) -> None:
        """`continues` is the step that a `previous_response_id` names."""
        services, request, caller, route = self._services, self._request, self._caller, self._target.route
        history, params = request.history, request.params
        self._known = known = services.models.facts(caller.tenant, self._target)
        self._found = found = await services.models.window(known, self._target, caller.headers)
        self._recognised = recognised = await recognise(services.store, request, caller, continues)
        match, window, self._conversation = recognised.match, recognised.window, recognised.conversation
        inputs = Inputs(
            history, params, route.settings, meter, route.model, found.tokens if found else None,
            partial(own_tools, request.api), recognised.sender.session, caller.agent, known.scale, known.quirks,
            window_is_guessed=found is None or found.source == TABLE,
        )  # fmt: skip
        counted = match.echo.stop if match and match.exact else min(window.start, len(history)) if window else 0
        heavy = history.weight(counted, len(history)) > HEAVY_TOKENS
        self._state = await maybe_in_thread(heavy, partial(WindowState, inputs, match, window))
        self._calls = Calls(request, self._target, caller, self._state, services.rollouts)

    async def run(self, downstream: Downstream) -> None:
        state, calls, request = self._state, self._calls, self._request
        downstream.headers, downstream.joiner = self._headers, (joiner := request.api.joiner(request))
        account = calls.account = await self._services.rollouts.account(self._caller, self._conversation)
        while True:
            if account:
                account.check()
            view = await self._next_view(may_call=True)
            if calls.made and not joiner.spoken:
                downstream.joiner = joiner = request.api.joiner(request)
            outcome = await calls.round(view, joiner, downstream)
            if isinstance(outcome, Failure):
                if joiner.spoke_this_round or not self._repair(outcome):
                    return await calls.pass_on(outcome, joiner, downstream)
            elif remedy := policy.spoilt_by_tools(state, outcome):
                state.apply(remedy)
            else:
                await self._take_in(outcome, joiner.emptied)
                if not outcome.goes_on:
                    break
        await self._record(joiner)
        return await downstream.end(200, joiner.finish(calls.bill()), joiner.streaming)

    async def count_tokens(self, downstream: Downstream) -> None:
        """Answers with the upstream's count of the window, or with Transom's own where the upstream has none."""
        caller, target = self._caller, self._target
        body = render(self._request, await self._next_view(may_call=False), target.route.model)
        response = await target.backend.send("POST", COUNT_TOKENS + caller.query, caller.headers, body)
        if response.status not in (404, 405, 501):
            return await downstream.pass_on(response)
        response.close()
        return await downstream.answer(200, {"input_tokens": self._state.used})

    def report(self, status: int, error: str = "") -> Report:
        state, calls, history = self._state, self._calls, self._request.history
        received = state.sent - int((state.base - state.client_base) * state.gauge.scale)
        if received <= 0 or state.window.opening or state.window.cuts:
            received = int((state.client_base + history.weight(history.head, len(history))) * state.gauge.scale)
        seconds = time.perf_counter() - self._caller.began
        return Report(
            self._request.api.name, self._caller.tenant, status, seconds, error, self._conversation,
            model=state.params.model, added_seconds=seconds - calls.seconds,
            proof=state.match.proof if state.match else Proof.UNKNOWN if state.last_reply else Proof.NEW,
            window=state.window.number, context_window=state.context_window, found=self._found, base=state.base,
            limits=state.limits, used=state.used, remaining=state.remaining, received=received, billed=calls.billed,
            calls=calls.answered, delivered=self._delivered, tools=state.tools, events=state.events,
            rollovers=state.rollovers, repairs=self._repairs, quirks=state.quirks,
            untouched_because=state.untouched_because, compacted=state.compacted,
        )  # fmt: skip

    async def _next_view(self, may_call: bool) -> View:
        state, account = self._state, self._calls.account
        while True:
            action, handoff = policy.next_action(state, account.left_if_near(state.used) if account else None), ""
            if isinstance(action, Send):
                state.add_fragments(action)
                state.sending(view := policy.next_view(state))
                return view
            if may_call and action.ask_for_handoff:
                self._handoff_keys = [handoff_key(state, self._conversation)]
                handoff = await self._services.handoffs.get(self._handoff_keys[0], state, self._calls)
            build = partial(next_window, state, action.cause, handoff)
            state.roll_over(await maybe_in_thread(state.room > HEAVY_TOKENS, build))

    def _repair(self, failure: Failure) -> bool:
        state, refusal = self._state, read_refusal(*failure)
        if refusal.limit:
            self._services.models.learn_limit(self._known, refusal.limit)
        if refusal.cause is Cause.OVERFLOW:
            state.overflowed(refusal)
        if len(self._repairs) >= MAX_REPAIRS or not (remedy := remedy_for(state, refusal)):
            return False
        state.apply(remedy)
        self._repairs += (refusal.cause,)
        return True

    async def _take_in(self, reply: Reply, emptied: bool) -> None:
        state = self._state
        spoken = state.count_reply(reply, policy.truncated_at(state, reply))
        if emptied or state.rounds or any(call.name in state.tools for call in reply.calls):
            search = partial(
                self._services.indexes.search, self._recognised.sender.tenant, state.history, state.window.start
            )
            searches = any(call.name == Tool.HISTORY.name_in(state.tools) for call in reply.calls)
            results = await maybe_in_thread(searches, partial(policy.answer_calls, state, reply, search))
            state.add_round(reply, spoken, results)

    async def _record(self, joiner: Joiner) -> None:
        services, state, request, tenant = self._services, self._state, self._request, self._caller.tenant
        self._known.scale = state.seed_scale or self._known.scale
        if self._repairs:
            services.models.learn_quirks(self._known, state.quirks)
        if state.seems_truncated:
            self._known.found_until = 0
        self._delivered, reading = True, self.report(200).reading()
        for echo in joiner.echoes():
            lineage, keys = self._recognised.trace(state.history, echo)
            step, window = state.step(services.store.new_id(), self._conversation, lineage, reading)
            link = None
            if isinstance(joiner, ResponsesJoiner) and joiner.id and request.value("store", bool) is not False:
                link = await services.chains.link(request, tenant, state.match, step.id, joiner.id, joiner.as_history())
            entry = Entry(step, keys + self._handoff_keys, tenant, request.api.name, int(time.time()), link)
            await services.store.add(entry, window)
            # With several choices, only the first step counts as a request.
            reading = replace(reading, calls=0)

    def _headers(self) -> Headers:
        theirs = self._calls.headers
        return [
            *theirs,
            *(one for one in self._request.api.reply_headers if one not in theirs),
            *self.report(200).headers(),
        ]
