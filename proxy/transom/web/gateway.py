"""Everything under `/v1`."""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from transom.budget.rounds import next_view
from transom.config.schema import Config
from transom.engine.caller import Caller
from transom.engine.services import Services
from transom.errors import Problem
from transom.exchange import Exchange
from transom.upstream.backend import Headers
from transom.upstream.pool import Pool
from transom.web.guards import Client, Guards
from transom.web.incoming import make_caller, read_body
from transom.web.observer import Observer
from transom.web.outgoing import Outgoing, relayed
from transom.web.passthrough import aim, merged_models, pass_body, pass_on, relay
from transom.wire.api import Api
from transom.wire.apis import APIS, CHAT, MESSAGES, RESPONSES
from transom.wire.codec import encode
from transom.wire.render import render
from transom.wire.request import Request

log = logging.getLogger("transom")

_JSON = ("content-type", "application/json")
_COUNT_TOKENS = "/messages/count_tokens"


@dataclass(slots=True)
class _Visit:
    method: str
    path: str
    """After `/v1`."""
    headers: Mapping[str, str]
    outgoing: Outgoing
    client: Client
    caller: Caller
    body: bytes
    exchange: Exchange | None = None


class Gateway:
    def __init__(self, config: Config, guards: Guards, pool: Pool, services: Services, observer: Observer) -> None:
        self._config, self._guards, self._pool, self._services, self._observer = (
            config,
            guards,
            pool,
            services,
            observer,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, headers, settings = time.perf_counter(), scope["state"]["headers"], self._config.server
        path = scope["path"].removeprefix("/v1").rstrip("/")
        api = MESSAGES if path == _COUNT_TOKENS else APIS.get(path)
        shape = api or (MESSAGES if "anthropic-version" in headers else CHAT)
        outgoing, visit, problem = Outgoing(scope, send, settings, scope["state"]["cors"]), None, None
        try:
            client = self._guards.identify(headers, self._services.keeper.tables.salt)
            if "websocket" in headers.get("upgrade", "").lower():
                raise Problem(426, "websocket_not_supported", "Transom does not take WebSockets. Use HTTP.")
            caller = make_caller(scope, headers, client.tenant, self._guards.has_keys)
            client.check_query(caller.query[1:])
            body = await read_body(receive, headers, settings)
            began = time.perf_counter()
            visit = _Visit(scope["method"], path, headers, outgoing, client, caller, body)
            with outgoing:
                await (self._managed(api, visit) if api and visit.method == "POST" else self._other(visit))
        except ClientDisconnect:
            pass
        except Problem as error:
            problem = error.with_traceback(None)
        except Exception:
            log.exception("A request failed inside Transom.")
            problem = Problem(500, "internal_error", "The request failed inside Transom. Its log has the details.")
        exchange = visit.exchange if visit else None
        if problem:
            await _refuse(problem, shape, outgoing, exchange)
        tenant = visit.client.tenant if visit else ""
        code = problem.code if problem else ""
        self._observer.request(api.name if api else "other", tenant, outgoing.status, code, began, exchange)

    async def _managed(self, api: Api, visit: _Visit) -> None:
        services, caller, outgoing = self._services, visit.caller, visit.outgoing
        request = await services.read(api, visit.body)
        target = self._pool.target(visit.client.check_models(request.fields))
        managed = target.route.settings.enabled and visit.headers.get("x-transom", "").lower() != "off"
        managed = managed and not api.is_self_managed(request)
        step, previous = 0, request.value("previous_response_id", str) if api is RESPONSES else None
        if previous and (chain := await services.chains.resolve(request, caller.tenant, previous)):
            step, visit.body = chain
            request = await services.read(api, visit.body)
            request.continues = previous
        if api.reaches_stored(request):
            # The upstream's key would open what it holds for everyone.
            if not self._guards.passes(api.path[1:]):
                raise _not_stored_here(unknown_id=bool(previous and not step))
            managed = False
        if not managed or not len(request.history):
            return await self._unmanaged(request, visit)

        caller.headers = [*(header for header in caller.headers if header[0] != "content-type"), _JSON]
        exchange = Exchange(services, target, request, caller, step)
        await exchange.prepare()
        if visit.path == _COUNT_TOKENS:
            return await _count_tokens(exchange, outgoing)
        visit.exchange = exchange
        outgoing.headers = lambda: _reply_headers(exchange)
        if request.demand.stream:
            outgoing.heartbeat = lambda: exchange.joiner.heartbeat()
        return await exchange.run(outgoing)

    async def _unmanaged(self, request: Request, visit: _Visit) -> None:
        """It still spends from its rollout, or a header would lift the limit."""
        caller, rollouts = visit.caller, self._services.rollouts
        target, body = aim(self._pool, visit.client, visit.body, is_json=True)
        backend = target.backend
        account = await rollouts.account(caller, "") if visit.path != _COUNT_TOKENS else None
        if account is None:
            return await relay(backend, "POST", visit.path, caller, body, visit.outgoing)
        account.check()
        response, tape = await backend.send("POST", visit.path + caller.query, caller.headers, [body]), list[bytes]()
        try:
            await pass_body(response, visit.outgoing, tape)
        finally:
            if response.status == 200:
                await rollouts.spend(account, _spent(request, b"".join(tape), response.streamed))
        return await visit.outgoing.end(response.status, b"", response.streamed)

    async def _other(self, visit: _Visit) -> None:
        config, client, path = self._config, visit.client, visit.path
        self._guards.check_route(path[1:])
        model = path.removeprefix("/models/") if path.startswith("/models/") else ""
        if self._guards.has_keys and model and visit.method not in ("GET", "HEAD"):
            raise Problem(403, "route_not_allowed", "Transom's keys may read models, not change them.")
        is_routed = config.upstreams or any(table.model or table.litellm for table in config.models.values())
        if visit.method == "GET" and (model or path == "/models") and (is_routed or client.key.models is not None):
            listing = await merged_models(config, self._pool, client, visit.caller)
            answer = next((entry for entry in listing["data"] if entry["id"] == model), None) if model else listing
            if answer is None:
                raise Problem(404, "model_not_found", "There is no such model for this key.", "model")
            visit.outgoing.headers = lambda: [_JSON]
            return await visit.outgoing.end(200, encode(answer), streamed=False)
        is_json = "multipart" not in visit.headers.get("content-type", "").lower()
        target, body = aim(self._pool, client, visit.body, is_json)
        backend = target.server or target.backend
        return await relay(backend, visit.method, quote(path, safe="/:@"), visit.caller, body, visit.outgoing)


def _not_stored_here(unknown_id: bool) -> Problem:
    if unknown_id:
        message = "That previous_response_id is unknown or has expired. Send the whole history instead."
        return Problem(400, "previous_response_not_found", message, "previous_response_id")
    message = "With Transom's keys the provider cannot hold the history: leave out conversation, background and thread."
    return Problem(403, "route_not_allowed", message)


def _spent(request: Request, answer: bytes, streamed: bool) -> int:
    with suppress(Problem):
        listener = request.api.joiner(request)
        listener.feed(answer) if streamed else listener.take(answer)
        if (usage := listener.close(last=True)[0].usage) and usage.prompt:
            return usage.prompt + usage.completion
    return request.history.weight(0, len(request.history))


async def _count_tokens(exchange: Exchange, outgoing: Outgoing) -> None:
    """The upstream's count of the window, or Transom's own where the upstream has none."""
    await exchange.roll_over_if_due(ask=False)
    caller, target = exchange.caller, exchange.target
    body = render(exchange.request, next_view(exchange.plan), target.route.model)
    response = await target.backend.send("POST", _COUNT_TOKENS + caller.query, caller.headers, body)
    if response.status in (404, 405, 501):
        response.close()
        outgoing.headers = lambda: [_JSON]
        return await outgoing.end(200, encode({"input_tokens": exchange.plan.used}), streamed=False)
    return await pass_on(response, outgoing)


def _reply_headers(exchange: Exchange) -> Headers:
    plan = exchange.plan
    headers = relayed(exchange.calls.headers)
    headers += [header for header in exchange.request.api.reply_headers if header not in headers]
    headers += (
        ("x-transom-conversation", exchange.conversation),
        ("x-transom-window", str(plan.window.number)),
        ("x-transom-tokens-left", "unknown" if plan.remaining is None else str(plan.remaining)),
    )
    return [*headers, ("x-transom-events", ", ".join(plan.events))] if plan.events else headers


async def _refuse(problem: Problem, api: Api, outgoing: Outgoing, exchange: Exchange | None) -> None:
    body = encode(api.error(problem))
    if not outgoing.started:
        extra = {429: [("x-should-retry", "false")], 401: [("www-authenticate", "Bearer")]}.get(problem.status, [])
        outgoing.headers = lambda: [_JSON, *extra]
        await outgoing.end(problem.status, body, streamed=False)
    elif exchange:
        await outgoing.end(problem.status, exchange.joiner.failure(body), streamed=True)
    # A passed-through answer is left unfinished, which closes the connection as the upstream did.
