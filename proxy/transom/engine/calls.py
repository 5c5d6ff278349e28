"""The upstream calls of one request, and what they cost."""

import asyncio
import time
from collections.abc import Awaitable
from typing import NamedTuple, TypeVar

from transom.engine.caller import Caller
from transom.engine.downstream import Downstream
from transom.engine.rollouts import Account, Rollouts
from transom.engine.trace import Purpose
from transom.errors import EmptyAnswer, Problem
from transom.history.steps import Usage
from transom.upstream.backend import MAX_ANSWER_BYTES, Headers, Response, Target, read_body, too_large
from transom.window.inputs import Reply
from transom.window.state import WindowState
from transom.window.view import View
from transom.wire.bill import Bill, Charge
from transom.wire.copies import Copies
from transom.wire.joiner import Joiner
from transom.wire.render import render
from transom.wire.request import Request

T = TypeVar("T")

# After its last event a server ends the body, and only then can the connection be used again.
_GRACE_SECONDS = 0.25


class Failure(NamedTuple):
    """An error of the upstream's own. Its status is 200 if it came inside an answer."""

    status: int
    body: bytes


class Calls:
    def __init__(
        self, request: Request, target: Target, caller: Caller, state: WindowState, rollouts: Rollouts
    ) -> None:
        self._request = request
        self._target = target
        self._caller = caller
        self._state = state
        self._rollouts = rollouts
        self.made = 0
        self.charges: list[Charge] = []
        """The calls of its own that were answered."""
        self.billed: list[Charge] = []
        """What the client is billed for: the calls for handoffs that it has taken on, and then its own."""
        self.seconds = 0.0
        self.headers: Headers = []
        """The headers of the newest response."""
        self.account: Account | None = None
        self._suffix = ""

    def bill(self) -> Bill | None:
        """None if the reply's own usage says it all."""
        return Bill(self.billed, self._state.budget.usage == "billed") if len(self.billed) > 1 else None

    def add_handoffs(self, charges: list[Charge]) -> None:
        self.billed[:0] = charges

    def round(self, view: View, joiner: Joiner, downstream: Downstream) -> Awaitable[Reply | Failure]:
        return self._traced(Purpose.REPLY, self._round(view, joiner, downstream))

    def hidden_round(self, view: View) -> Awaitable[Reply | Failure]:
        """A round of which nothing reaches the client."""
        purpose = Purpose.PREPARED_HANDOFF if self._state.progress.prepares_handoff else Purpose.HANDOFF
        return self._traced(purpose, self._hidden_round(view))

    def _traced(self, purpose: Purpose, work: Awaitable[T]) -> Awaitable[T]:
        return trace.round(purpose, self._target, self._request, work) if (trace := self._caller.trace) else work

    async def _round(self, view: View, joiner: Joiner, downstream: Downstream) -> Reply | Failure:
        last = self._state.is_last_round
        joiner.begin(view.tools, Copies.of(self._request, view))
        if view.tools and (last or self._request.params.structured):
            # Whether this round's text may reach the client is known only once it has ended.
            listener = self._listener(view)
            tape: list[bytes] = []
            failure = await self._call(view, listener, None, tape)
            reply = None if failure else listener.close(last)[0]
            if reply and (reply.goes_on or (last and reply.spells_out_a_call(view.tools))):
                return await self._paid(reply, listener)
            if not failure or failure.status == 200:
                if tape:
                    await downstream.send(joiner.feed(b"".join(tape)))
                else:
                    joiner.take(listener.body)
        else:
            failure = await self._call(view, joiner, downstream, None)
        if failure:
            return failure
        reply, output = joiner.close(last)
        await self._paid(reply, joiner)
        await downstream.send(output)
        return reply

    async def _hidden_round(self, view: View) -> Reply | Failure:
        listener = self._listener(view)
        if failure := await self._call(view, listener, None, None):
            return failure
        reply, _ = listener.close(last=False)
        return await self._paid(reply, listener)

    def beside(self, name: str, target: Target | None) -> "Calls":
        """A `Calls` for a handoff, which may outlive this request. It spends from the same rollout."""
        target = target or self._target
        target = target._replace(backend=target.detached or target.backend)
        calls = Calls(self._request, target, self._caller, self._state, self._rollouts)
        calls.account = self.account
        calls._suffix = f"-{name}"
        return calls

    async def timed(self, waiting: Awaitable[T]) -> T:
        began = time.perf_counter()
        try:
            return await waiting
        finally:
            self.seconds += time.perf_counter() - began

    @property
    def model_key(self) -> tuple[str, ...]:
        return self._caller.tenant, self._request.api.name, self._target.route.upstream, self._target.route.model

    async def pass_on(self, failure: Failure, joiner: Joiner, downstream: Downstream) -> None:
        if failure.status == 200:
            return await downstream.end(200, joiner.refused(), joiner.streaming)
        body = self._request.api.explain(failure.status, failure.body)
        return await downstream.end(
            failure.status, joiner.failure(body) if downstream.started else body, downstream.started
        )

    async def _call(
        self, view: View, joiner: Joiner, downstream: Downstream | None, tape: list[bytes] | None
    ) -> Failure | None:
        request, headers = self._request, self._caller.headers
        body = render(request, view, self._target.route.model)
        if self.made or self._suffix:
            # The same key would get the first call's answer again.
            headers = [
                (name, f"{value}{self._suffix}-{self.made}" if name == "idempotency-key" else value)
                for name, value in headers
            ]
        self.made += 1
        began = time.perf_counter()
        status = 0
        try:
            response = await self._target.backend.send("POST", request.api.path + self._caller.query, headers, body)
            self.headers, status = response.headers, response.status
            return await _read_answer(response, joiner, downstream, tape)
        finally:
            self.seconds += time.perf_counter() - began
            if self.account and status == 200 and not (joiner.complete or joiner.error):
                # The provider bills a call that broke off or was left.
                await self._rollouts.spend(self.account, self._state.used)

    def _listener(self, view: View) -> Joiner:
        listener = self._request.api.joiner(self._request)
        listener.begin(view.tools)
        return listener

    async def _paid(self, reply: Reply, joiner: Joiner) -> Reply:
        usage = reply.usage or Usage()
        charge = Charge(usage, joiner.usage, self.headers)
        self.charges.append(charge)
        self.billed.append(charge)
        if self.account:
            await self._rollouts.spend(self.account, usage.prompt + usage.completion or self._state.used)
        return reply


async def _read_answer(
    response: Response, joiner: Joiner, downstream: Downstream | None, tape: list[bytes] | None
) -> Failure | None:
    """What the joiner lets through goes to the client. What the upstream sent goes on the `tape`."""
    try:
        if not 200 <= response.status < 300:
            return Failure(response.status, await read_body(response))
        if response.streamed or (joiner.request.params.stream and not _is_json(response)):
            await _read_stream(response, joiner, downstream, tape)
        else:
            joiner.take(await read_body(response))
    finally:
        response.close()
    if joiner.error:
        return Failure(200, joiner.error)
    if not (joiner.complete or joiner.spoke_this_round):
        raise EmptyAnswer
    if not joiner.complete:
        raise Problem(502, "upstream_unavailable", "The upstream's stream ended before its reply was finished.")
    return None


def _is_json(response: Response) -> bool:
    return any(name == "content-type" and "json" in value for name, value in response.headers)


async def _read_stream(
    response: Response, joiner: Joiner, downstream: Downstream | None, tape: list[bytes] | None
) -> None:
    size = 0
    grace = None
    try:
        async for chunk in response.chunks():
            if (size := size + len(chunk)) > MAX_ANSWER_BYTES:
                raise too_large()
            if tape is not None:
                tape.append(chunk)
            if (output := joiner.feed(chunk)) and downstream:
                await downstream.send(output)
            if joiner.done and grace is None:
                grace = asyncio.get_running_loop().call_later(_GRACE_SECONDS, response.close)
    except Problem:
        if not (joiner.done or joiner.error):
            raise
    finally:
        if grace:
            grace.cancel()
