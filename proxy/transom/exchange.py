"""The one loop: recognise, plan, call, answer hidden tools, record."""

import secrets
import time
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from transom.budget.handoff import handoff_view, read_handoff, wants_handoff
from transom.budget.plan import Plan
from transom.budget.record import make_step, reading
from transom.budget.refusal import Cause
from transom.budget.repairs import MAX_REPAIRS, repair
from transom.budget.rounds import next_view, observe
from transom.budget.situation import Reply, Situation
from transom.budget.tools import reader_name
from transom.budget.turnover import roll_over, rollover_due
from transom.budget.view import View
from transom.conversation.canonical import digest
from transom.conversation.proofs import Claimant
from transom.conversation.search import Hit
from transom.conversation.steps import Reading, Usage
from transom.engine.caller import Caller, Outlet
from transom.engine.calls import Failure, hear
from transom.engine.recognise import recognise
from transom.engine.rollouts import Account
from transom.engine.services import HEAVY_TOKENS, Services, maybe_in_thread
from transom.errors import Problem
from transom.store.tables import Entry
from transom.upstream.backend import Headers
from transom.upstream.pool import Target
from transom.upstream.refusals import read_refusal
from transom.upstream.windows import TABLE
from transom.wire.joiner import Joiner
from transom.wire.render import own_tools, render
from transom.wire.request import Request
from transom.wire.responses.joiner import ResponsesJoiner


@dataclass
class Exchange:
    services: Services
    target: Target
    request: Request
    caller: Caller
    continues: int = 0
    """The step that a `previous_response_id` names."""

    billed: Usage = field(default_factory=Usage)
    calls: int = 0
    repairs: list[Cause] = field(default_factory=list)
    upstream_headers: Headers = field(default_factory=list)
    upstream_seconds: float = 0
    account: Account | None = None
    reading: Reading | None = None
    """Set once the reply is recorded."""

    async def prepare(self) -> None:
        services, request, caller, route = self.services, self.request, self.caller, self.target.route
        history, demand = request.history, request.demand
        head = history.digest_of(range(history.head))
        session = digest(caller.session) if caller.session else 0
        self.who = Claimant(
            digest(caller.tenant, demand.user), session, digest(demand.system.strip(), head), self.continues
        )
        self.known = services.windows.knowledge(caller.tenant, route)
        self.found = await services.windows.window(self.known, route, self.target.server, caller.headers)
        match, window = await recognise(services.keeper, self.who, history)
        self.conversation = match.step.conversation if match else secrets.token_hex(8)
        situation = Situation(
            history, demand, route.settings, self.target.meter, route.model, self.found.tokens if self.found else None,
            partial(own_tools, request.api), session, caller.agent, self.known.scale, self.known.quirks,
            window_is_guessed=self.found is None or self.found.source == TABLE,
        )  # fmt: skip
        counted = match.echo.stop if match and match.exact else min(window.start, len(history)) if window else 0
        unseen = history.weight(counted, len(history))
        self.plan = await maybe_in_thread(unseen > HEAVY_TOKENS, lambda: Plan(situation, match, window))
        self.joiner = request.api.joiner(request)

    async def run(self, outlet: Outlet) -> None:
        plan = self.plan
        self.account = await self.services.rollouts.account(self.caller, self.conversation)
        while True:
            if self.account:
                self.account.check()
            await self.roll_over_if_due(ask=True)
            plan.situation.rollout_left = self.account.left_if_near(plan.used) if self.account else None
            if self.calls + len(self.repairs) and not self.joiner.spoken:
                self.joiner = self.request.api.joiner(self.request)
            outcome = await self._round(next_view(plan), outlet)
            if isinstance(outcome, Failure):
                if self._repair(outcome):
                    continue
                return await self._pass_on(outcome, outlet)
            searches = any(call.name == reader_name(plan.tools) for call in outcome.calls)
            await maybe_in_thread(searches, lambda: observe(plan, outcome, self._search))  # noqa: B023
            await self._pay(outcome.usage)
            if not outcome.goes_on:
                break
        await self._record()
        bill = {"rounds": self.calls, "prompt_tokens": self.billed.prompt, "cached_tokens": self.billed.cached}
        end = self.joiner.finish({**bill, "completion_tokens": self.billed.completion} if self.calls > 1 else None)
        return await outlet.end(200, end, self.joiner.streaming)

    async def roll_over_if_due(self, ask: bool) -> None:
        plan = self.plan
        if cause := rollover_due(plan):
            handoff = await self._handoff() if ask and wants_handoff(plan, cause) else ""
            await maybe_in_thread(plan.room > HEAVY_TOKENS, lambda: roll_over(plan, cause, handoff))

    async def _round(self, view: View, outlet: Outlet) -> Reply | Failure:
        joiner, last = self.joiner, self.plan.last_round
        joiner.begin(view.tools)
        if view.tools and self.request.demand.structured:
            # Only the last round's text may reach the client, and a round is known to be the last once it has ended.
            listener, tape = self._listener(view), list[bytes]()
            failure = await self._call(view, listener, None, tape)
            if not failure and (reply := listener.close(last)[0]).goes_on:
                return reply
            if not failure or failure.status == 200:
                await outlet.send(joiner.feed(b"".join(tape))) if tape else joiner.take(listener.body)
        else:
            failure = await self._call(view, joiner, outlet, None)
        if failure:
            return failure
        reply, output = joiner.close(last)
        await outlet.send(output)
        return reply

    async def _handoff(self) -> str:
        plan, history = self.plan, self.request.history
        seen = history.chain[len(history) if plan.turn.rounds or not plan.last_reply else plan.last_reply.stop]
        key = digest(self.conversation, plan.window.number, plan.parent and plan.parent.id, seen, plan.turn.rounds)
        handoff = self.services.handoffs.get(key)
        if handoff is None and (view := handoff_view(plan)):
            listener = self._listener(view)
            try:
                if await self._call(view, listener, None, None):
                    return ""
            except Problem:
                return ""
            reply = listener.close(last=False)[0]
            await self._pay(reply.usage)
            handoff = read_handoff(plan, reply)
            self.services.handoffs.put(key, handoff, 200 + len(handoff))
        return handoff or ""

    async def _call(
        self, view: View, joiner: Joiner, outlet: Outlet | None, tape: list[bytes] | None
    ) -> Failure | None:
        body = render(self.request, view, self.target.route.model)
        began, status = time.perf_counter(), 0
        try:
            response = await self.target.backend.send(
                "POST", self.request.api.path + self.caller.query, self.caller.headers, body
            )
            self.upstream_headers, status = response.headers, response.status
            return await hear(response, joiner, outlet.send if outlet else None, tape)
        finally:
            self.upstream_seconds += time.perf_counter() - began
            if self.account and status == 200 and not (joiner.complete or joiner.error):
                # The provider bills a call that broke off or was left.
                await self.services.rollouts.spend(self.account, self.plan.used)

    def _listener(self, view: View) -> Joiner:
        listener = self.request.api.joiner(self.request)
        listener.begin(view.tools)
        return listener

    def _repair(self, failure: Failure) -> bool:
        refusal = read_refusal(*failure)
        if refusal.limit:
            self.services.windows.learn_limit(self.known, refusal.limit)
        if self.joiner.spoke_this_round or len(self.repairs) >= MAX_REPAIRS or not repair(self.plan, refusal):
            return False
        self.repairs.append(refusal.cause)
        return True

    async def _pass_on(self, failure: Failure, outlet: Outlet) -> None:
        if failure.status == 200:
            return await outlet.end(200, self.joiner.refused(), self.joiner.streaming)
        body = self.request.api.explain(failure.status, failure.body)
        return await outlet.end(failure.status, self.joiner.failure(body) if outlet.started else body, outlet.started)

    def _search(self, query: str) -> list[Hit]:
        return self.services.indexes.search(self.who.tenant, self.request.history, self.plan.window.start, query)

    async def _pay(self, usage: Usage | None) -> None:
        self.calls += 1
        self.billed += usage or Usage()
        if self.account:
            spent = usage.prompt + usage.completion if usage else 0
            await self.services.rollouts.spend(self.account, spent or self.plan.used)

    async def _record(self) -> None:
        services, plan, request, joiner, tenant = (
            self.services,
            self.plan,
            self.request,
            self.joiner,
            self.caller.tenant,
        )
        self.known.scale = plan.seed_scale or self.known.scale
        if self.repairs:
            services.windows.learn_quirks(self.known, plan.quirks)
        if plan.seems_truncated:
            self.known.found_until = 0
        how = self.reading = reading(plan, self.billed, self.calls)
        for echo in joiner.echoes():
            step, keys, window = make_step(plan, self.who, echo, services.keeper.new_id(), self.conversation, how)
            link = None
            if isinstance(joiner, ResponsesJoiner) and joiner.id and request.value("store", bool) is not False:
                link = await services.chains.link(request, tenant, plan.match, step.id, joiner.id, joiner.shown)
            await services.keeper.add(Entry(step, keys, tenant, request.api.name, int(time.time()), link), window)
            how = replace(how, calls=0)
