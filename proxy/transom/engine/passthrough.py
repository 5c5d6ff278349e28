"""Requests to a model API that Transom does not manage."""

from contextlib import suppress
from typing import Any

from transom.engine.caller import Caller
from transom.engine.downstream import Downstream
from transom.engine.rollouts import Rollouts
from transom.errors import Problem
from transom.upstream.backend import Target
from transom.wire.apis import COUNT_TOKENS
from transom.wire.codec import encode
from transom.wire.reader import split_fields
from transom.wire.request import Request, join_fields, model_in


async def pass_through(
    rollouts: Rollouts, request: Request, target: Target, caller: Caller, downstream: Downstream, count_only: bool
) -> None:
    """It still spends from its rollout, or a header would lift the limit."""
    body, model = request.body.pieces, model_in(request.fields)
    if caller.checked_model or (model and model != target.route.model):
        body = [with_model(bytes(request.body), target.route.model)]
    account = None if count_only else await rollouts.account(caller, "")
    if account:
        account.check()
    path = COUNT_TOKENS if count_only else request.api.path
    response, tape = await target.backend.send("POST", path + caller.query, caller.headers, body), list[bytes]()
    try:
        await downstream.pass_body(response, tape if account else None)
    finally:
        if account and response.status == 200:
            await rollouts.spend(account, _spent(request, b"".join(tape), response.streamed))
    await downstream.end(response.status, b"", response.streamed)


def with_model(body: bytes, model: str) -> bytes:
    """Writing the fields again also leaves only one of each name."""
    fields = {name: bytes(raw) for name, raw in split_fields(body).items()}
    return join_fields(fields | {"model": encode(model)} if model else fields)


def refuse_stored(request: Request) -> Problem:
    """The upstream's key would open what the provider holds for every tenant."""
    if request.value("previous_response_id", Any):
        message = "That previous_response_id is unknown or has expired. Send the whole history instead."
        return Problem(404, "previous_response_not_found", message, "previous_response_id")
    message = "With Transom's keys the provider cannot hold the history: leave out conversation, background and thread."
    return Problem(403, "route_not_allowed", message)


def _spent(request: Request, answer: bytes, streamed: bool) -> int:
    with suppress(Problem):
        listener = request.api.joiner(request)
        listener.feed(answer) if streamed else listener.take(answer)
        if (usage := listener.close(last=True)[0].usage) and usage.prompt:
            return usage.prompt + usage.completion
    return len(request.body) // 4 if request.unread else request.history.weight(0, len(request.history))
