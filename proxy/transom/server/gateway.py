"""Everything but Transom's own pages."""

import logging
import time

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from transom.asgi.incoming import read_body
from transom.asgi.streaming import Streaming
from transom.engine.caller import make_caller
from transom.engine.report import Report
from transom.engine.transom import Transom
from transom.errors import Problem
from transom.server.connection import DECLINED_UPGRADE
from transom.server.guards import Client, Guards
from transom.server.observer import Observer
from transom.server.passthrough import pass_other_route
from transom.server.paths import ModelCall, address_of, model_call_at
from transom.upstream.backend import FRAMING, KEY_HEADERS, key_headers
from transom.upstream.defaults import provider_for
from transom.upstream.pool import Pool
from transom.wire.api import Api
from transom.wire.apis import CHAT, COUNT_TOKENS, MESSAGES, is_model_call
from transom.wire.request import Request

log = logging.getLogger("transom")

_NOT_FORWARDED = FRAMING | {"host", "cookie", "origin", "http2-settings"}


class Gateway:
    def __init__(self, transom: Transom, guards: Guards, pool: Pool, observer: Observer) -> None:
        self._transom, self._guards, self._pool, self._observer = transom, guards, pool, observer
        self._key_headers = frozenset(key_headers(pool.config))
        # With `[keys]` the client's key is Transom's own, and no upstream may see it.
        self._withheld = _NOT_FORWARDED.union(KEY_HEADERS if guards.has_keys else ())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        transom, guards, headers = self._transom, self._guards, scope["state"]["headers"]
        method, call = scope["method"], model_call_at(scope["path"])
        api = call.api if call and call.is_certain else None
        downstream = Streaming(receive, send, transom.config.server, scope["state"]["cors"])
        began, tenant, problem, reported = time.perf_counter(), "", None, False
        try:
            client = guards.identify(headers)
            if "websocket" in (headers.get(DECLINED_UPGRADE) or headers.get("upgrade", "")).lower():
                raise Problem(426, "websocket_not_supported", "Transom does not take WebSockets. Use HTTP.")
            guards.check_path(scope["path"])
            client.check_query(scope["query_string"].decode("latin-1"))
            body = await read_body(receive, headers, transom.config.server)
            tenant = client.tenant or transom.tenant_of(
                {name: headers[name] for name in self._key_headers & headers.keys()}
            )
            caller = make_caller(tenant, headers, scope["query_string"], self._withheld)
            began, caller.checked_model = caller.began, client.key.models is not None
            with downstream:
                if call and method == "POST" and (request := await self._read(call, body)):
                    api, address = call.api, call.address
                    if request.unread and not request.fields and self._must_see_fields(client, api):
                        raise request.unread
                    model, prefix = client.check_models(request.fields, address.model), guards.allowed_prefix(address)
                    target = self._pool.target(model, provider_for(address.path, caller.headers), prefix)
                    caller.checked_model |= bool(address.model and request.fields)
                    caller.may_reach_stored, reported = guards.passes(api.path[1:]), True
                    await transom.handle(request, target, caller, downstream, address.path == COUNT_TOKENS)
                else:
                    guards.check_route(method, address := address_of(scope["path"]))
                    address = address._replace(prefix=guards.allowed_prefix(address), raw=scope.get("raw_path", b""))
                    await pass_other_route(self._pool, client, caller, method, address, body, downstream)
        except ClientDisconnect:
            pass
        except Problem as error:
            problem = error.with_traceback(None)
        except Exception:
            log.exception("A request failed inside Transom.")
            problem = Problem(500, "internal_error", "The request failed inside Transom. Its log has the details.")
        if problem:
            await downstream.refuse(problem, api or (MESSAGES if "anthropic-version" in headers else CHAT))
        if not reported:
            seconds, code = time.perf_counter() - began, problem.code if problem else ""
            self._observer.request(Report(api.name if api else "other", tenant, downstream.status, seconds, code))

    async def _read(self, call: ModelCall, body: bytes) -> Request | None:
        request = await self._transom.read(call.api, body)
        return request if call.is_certain or is_model_call(request) else None

    def _must_see_fields(self, client: Client, api: Api) -> bool:
        """A body that is not JSON to Transom may still name a model, or a stored conversation, to the upstream."""
        guards_stored = api is not CHAT and not self._guards.passes(api.path[1:])
        return guards_stored or client.key.models is not None or not self._pool.has_one_upstream
