"""Everything under `/v1`."""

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
from transom.server.guards import Client, Guards
from transom.server.observer import Observer
from transom.server.passthrough import pass_other_route
from transom.upstream.backend import FRAMING, KEY_HEADERS
from transom.upstream.defaults import provider_for
from transom.upstream.pool import Pool
from transom.wire.api import Api
from transom.wire.apis import APIS, CHAT, COUNT_TOKENS, MESSAGES

log = logging.getLogger("transom")

_NOT_FORWARDED = FRAMING | {"host", "cookie", "origin", "http2-settings"}


class Gateway:
    def __init__(self, transom: Transom, guards: Guards, pool: Pool, observer: Observer) -> None:
        self._transom, self._guards, self._pool, self._observer = transom, guards, pool, observer
        # With `[keys]` the client's key is Transom's own, and no upstream may see it.
        self._withheld = _NOT_FORWARDED.union(KEY_HEADERS if guards.has_keys else ())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        transom, guards, headers = self._transom, self._guards, scope["state"]["headers"]
        path = scope["path"].removeprefix("/v1").rstrip("/")
        api = MESSAGES if path == COUNT_TOKENS else APIS.get(path)
        downstream = Streaming(receive, send, transom.config.server, scope["state"]["cors"])
        began, tenant, problem, reported = time.perf_counter(), "", None, False
        try:
            client = guards.identify(headers)
            if "websocket" in headers.get("upgrade", "").lower():
                raise Problem(426, "websocket_not_supported", "Transom does not take WebSockets. Use HTTP.")
            client.check_query(scope["query_string"].decode("latin-1"))
            body = await read_body(receive, headers, transom.config.server)
            tenant = client.tenant or transom.tenant_of(
                {name: headers[name] for name in KEY_HEADERS if name in headers}
            )
            caller = make_caller(tenant, headers, scope["query_string"], self._withheld)
            began, caller.checked_model = caller.began, client.key.models is not None
            with downstream:
                if api and scope["method"] == "POST":
                    request = await transom.read(api, body)
                    if request.unread and not request.fields and self._must_see_fields(client, api):
                        raise request.unread
                    target = self._pool.target(client.check_models(request.fields), provider_for(path, caller.headers))
                    caller.may_reach_stored, reported = guards.passes(api.path[1:]), True
                    await transom.handle(request, target, caller, downstream, path == COUNT_TOKENS)
                else:
                    guards.check_route(scope["method"], path[1:])
                    await pass_other_route(self._pool, client, caller, scope["method"], path, body, downstream)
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

    def _must_see_fields(self, client: Client, api: Api) -> bool:
        """A body that is not JSON to Transom may still name a model, or a stored conversation, to the upstream."""
        guards_stored = api is not CHAT and not self._guards.passes(api.path[1:])
        return guards_stored or client.key.models is not None or not self._pool.has_one_upstream
