"""The one loop: recognise, plan, call, answer hidden tools, record."""

import secrets
import time
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from transom.budget.handoff import wants_handoff
from transom.budget.plan import Plan
from transom.budget.record import make_step, reading
from transom.budget.refusal import Cause
from transom.budget.repairs import MAX_REPAIRS, repair
from transom.budget.rounds import is_no_answer, next_view, observe
from transom.budget.situation import Situation
from transom.budget.tools import reader_name
from transom.budget.turnover import roll_over, rollover_due
from transom.conversation.canonical import digest
from transom.conversation.proofs import Claimant
from transom.conversation.search import Hit
from transom.conversation.steps import Reading
from transom.engine.caller import Caller, Outlet
from transom.engine.calls import Calls
from transom.engine.handoffs import handoff_key
from transom.engine.hearing import Failure
from transom.engine.recognise import recognise
from transom.engine.services import HEAVY_TOKENS, Services, maybe_in_thread
from transom.store.tables import Entry
from transom.upstream.pool import Target
from transom.upstream.refusals import read_refusal
from transom.upstream.windows import TABLE
from transom.wire.render import own_tools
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

    repairs: list[Cause] = field(default_factory=list)
    handoff_keys: list[int] = field(default_factory=list)
    reading: Reading | None = None
    """Set once the reply is recorded."""

    async def prepare(self) -> None:
        services, request, caller, route = self.services, self.request, self.caller, self.target.route
        history, demand = request.history, request.demand
        session = digest(caller.session) if caller.session else 0
        self.who = Claimant(
            digest(caller.tenant, demand.user),
            session,
            digest(demand.system.strip(), history.head_digest),
            self.continues,
        )
        self.known = services.windows.knowledge(caller.tenant, route)
        self.found = await services.windows.window(self.known, route, self.target.server, caller.headers)
        match, window, self.forerunner = await recognise(services.keeper, self.who, history)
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
        self.calls = Calls(request, self.target, caller, self.plan, services.rollouts)

    async def run(self, outlet: Outlet) -> None:
        plan, calls = self.plan, self.calls
        account = calls.account = await self.services.rollouts.account(self.caller, self.conversation)
        while True:
            if account:
                account.check()
            await self.roll_over_if_due(ask=True)
            plan.situation.rollout_left = account.left_if_near(plan.used) if account else None
            if calls.made and not self.joiner.spoken:
                self.joiner = self.request.api.joiner(self.request)
            outcome = await calls.round(next_view(plan), self.joiner, outlet)
            if isinstance(outcome, Failure):
                if not self._repair(outcome):
                    return await self._pass_on(outcome, outlet)
            elif not is_no_answer(plan, outcome):
                searches = any(call.name == reader_name(plan.tools) for call in outcome.calls)
                await maybe_in_thread(searches, partial(observe, plan, outcome, self._search))
                if not outcome.goes_on:
                    break
        await self._record()
        return await outlet.end(200, self.joiner.finish(calls.bill()), self.joiner.streaming)

    async def roll_over_if_due(self, ask: bool) -> None:
        plan, handoff = self.plan, ""
        if cause := rollover_due(plan):
            if ask and wants_handoff(plan, cause):
                self.handoff_keys.append(key := handoff_key(plan, self.conversation))
                handoff = await self.services.handoffs.get(key, plan, self.calls)
            await maybe_in_thread(plan.room > HEAVY_TOKENS, partial(roll_over, plan, cause, handoff))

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

    async def _record(self) -> None:
        services, plan, request = self.services, self.plan, self.request
        joiner, tenant = self.joiner, self.caller.tenant
        self.known.scale = plan.seed_scale or self.known.scale
        if self.repairs:
            services.windows.learn_quirks(self.known, plan.quirks)
        if plan.seems_truncated:
            self.known.found_until = 0
        how = self.reading = reading(plan, self.calls.billed, self.calls.answered)
        for echo in joiner.echoes():
            step, keys, window = make_step(
                plan, self.who, self.forerunner, echo, services.keeper.new_id(), self.conversation, how
            )
            keys += self.handoff_keys[-1:]
            link = None
            if isinstance(joiner, ResponsesJoiner) and joiner.id and request.value("store", bool) is not False:
                link = await services.chains.link(request, tenant, plan.match, step.id, joiner.id, joiner.as_history())
            await services.keeper.add(Entry(step, keys, tenant, request.api.name, int(time.time()), link), window)
            how = replace(how, calls=0)
