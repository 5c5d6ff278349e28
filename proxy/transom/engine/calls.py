"""The upstream calls of one request, and what they cost."""

import time

from transom.budget.plan import Plan
from transom.budget.situation import Reply
from transom.budget.view import View
from transom.conversation.steps import Usage
from transom.engine.caller import Caller, Outlet
from transom.engine.hearing import Failure, hear
from transom.engine.rollouts import Account, Rollouts
from transom.errors import Problem
from transom.upstream.backend import Headers
from transom.upstream.pool import Target
from transom.wire.codec import Json
from transom.wire.joiner import Joiner
from transom.wire.render import render
from transom.wire.request import Request


class Calls:
    def __init__(self, request: Request, target: Target, caller: Caller, plan: Plan, rollouts: Rollouts) -> None:
        self._request, self._target, self._caller, self._plan, self._rollouts = request, target, caller, plan, rollouts
        self.made = self.answered = 0
        self.billed = Usage()
        self.seconds = 0.0
        self.headers: Headers = []
        """Those of the newest response."""
        self.account: Account | None = None

    def bill(self) -> Json | None:
        """For `usage.transom`."""
        if self.answered <= 1:
            return None
        prompt, cached, completion = self.billed.prompt, self.billed.cached, self.billed.completion
        return dict(rounds=self.answered, prompt_tokens=prompt, cached_tokens=cached, completion_tokens=completion)  # noqa: C408

    async def round(self, view: View, joiner: Joiner, outlet: Outlet) -> Reply | Failure:
        last = self._plan.last_round
        joiner.begin(view.tools)
        if view.tools and (last or self._request.demand.structured):
            # Whether this round's text may reach the client is known only once it has ended.
            listener, tape = self._listener(view), list[bytes]()
            failure = await self._call(view, listener, None, tape)
            reply = None if failure else listener.close(last)[0]
            if reply and (reply.goes_on or (last and reply.spells_out_a_call(view.tools))):
                return await self._paid(reply)
            if not failure or failure.status == 200:
                await outlet.send(joiner.feed(b"".join(tape))) if tape else joiner.take(listener.body)
        else:
            failure = await self._call(view, joiner, outlet, None)
        if failure:
            return failure
        reply, output = joiner.close(last)
        await self._paid(reply)
        await outlet.send(output)
        return reply

    async def unheard(self, view: View) -> Reply | None:
        """A round of which nothing reaches the client, not even its failure."""
        listener = self._listener(view)
        try:
            failure = await self._call(view, listener, None, None)
            return None if failure else await self._paid(listener.close(last=False)[0])
        except Problem:
            return None

    async def _call(
        self, view: View, joiner: Joiner, outlet: Outlet | None, tape: list[bytes] | None
    ) -> Failure | None:
        request, headers = self._request, self._caller.headers
        body = render(request, view, self._target.route.model)
        if self.made:
            # The same key would get the first call's answer again.
            headers = [
                (name, f"{value}-{self.made}" if name == "idempotency-key" else value) for name, value in headers
            ]
        self.made += 1
        began, status = time.perf_counter(), 0
        try:
            response = await self._target.backend.send("POST", request.api.path + self._caller.query, headers, body)
            self.headers, status = response.headers, response.status
            return await hear(response, joiner, outlet.send if outlet else None, tape)
        finally:
            self.seconds += time.perf_counter() - began
            if self.account and status == 200 and not (joiner.complete or joiner.error):
                # The provider bills a call that broke off or was left.
                await self._rollouts.spend(self.account, self._plan.used)

    def _listener(self, view: View) -> Joiner:
        listener = self._request.api.joiner(self._request)
        listener.begin(view.tools)
        return listener

    async def _paid(self, reply: Reply) -> Reply:
        usage = reply.usage or Usage()
        self.answered += 1
        self.billed += usage
        if self.account:
            await self._rollouts.spend(self.account, usage.prompt + usage.completion or self._plan.used)
        return reply
