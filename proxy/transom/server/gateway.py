"""Everything but Transom's own pages."""

import logging
import time
from collections.abc import Mapping

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from transom.asgi.admission import Admission, Allowance
from transom.asgi.incoming import arriving, has_left, read_body
from transom.asgi.streaming import Streaming
from transom.engine.caller import Caller, make_caller
from transom.engine.chains import deleted_response
from transom.engine.report import Report
from transom.engine.transom import Transom
from transom.errors import OutOfMemory, Problem
from transom.server import deleting
from transom.server.connection import DECLINED_UPGRADE
from transom.server.guards import Client, Guards
from transom.server.observer import Observer
from transom.server.passthrough import UNMANAGED_GENERATE, generating_model, is_upload, pass_other_route, pass_upload
from transom.server.paths import Address, ModelCall, address_of, model_call_at
from transom.upstream.backend import FRAMING, KEY_HEADERS, Target, key_headers, offered_keys
from transom.upstream.defaults import provider_for
from transom.upstream.router import Router
from transom.wire.api import Api
from transom.wire.apis import CHAT, COUNT_TOKENS, RESPONSES, api_of_errors, is_model_call
from transom.wire.request import Request

log = logging.getLogger("transom")

_NOT_FORWARDED = FRAMING | {"host", "cookie", "origin", "http2-settings"}
_REFUSED_BY_A_GUARD = (401, 403)


class Gateway:
    """It has one set of guards and upstreams. After a reload, it only finishes the requests that it has."""

    def __init__(
        self, transom: Transom, guards: Guards, router: Router, observer: Observer, admission: Admission
    ) -> None:
        self._transom, self._observer, self._admission = transom, observer, admission
        self.guards, self.router, self.open_requests = guards, router, 0
        self.successor: Gateway | None = None
        self._key_headers = frozenset(key_headers(router.config))
        # The client's key is then Transom's own, and no upstream may see it.
        self._withheld = _NOT_FORWARDED.union(KEY_HEADERS if router.config.has_client_keys else ())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        settings, headers = self.router.config.server, scope["state"]["headers"]
        call = model_call_at(scope["path"])
        api = call.api if call and call.is_certain else None
        downstream, allowance = (
            Streaming(receive, send, settings, scope["state"]["cors"]),
            Allowance(self._admission, settings),
        )
        began, tenant, problem, is_reported, trace = time.perf_counter(), "", None, False, None
        if tracing := self._observer.tracing:
            trace = tracing.begin(scope["method"], call.route if call and api else "", headers)
        self.open_requests += 1
        try:
            client = self._admit(scope, headers)
            uploads = is_upload(scope["method"], scope["path"])
            body = [] if uploads else await read_body(receive, headers, settings, allowance)
            if allowance.has_waited and await has_left(receive):
                raise ClientDisconnect
            self._check_key_again(scope, headers)
            caller = self._caller(client, scope, headers)
            began, tenant, caller.trace = caller.began, caller.tenant, trace
            if uploads:
                # Inside `with downstream`, its watch for a disconnect would take pieces of the body.
                await pass_upload(self.router, caller, self._address(scope), arriving(receive, settings), downstream)
            else:
                with downstream:
                    if scope["path"].startswith(deleting.PREFIX):
                        await self._delete_own(scope, client, caller, downstream)
                    elif call and scope["method"] == "POST" and (request := await self._read(call, body)):
                        allowance.holds(request)
                        api, target = call.api, self._aim(call, request, client, caller)
                        target, is_reported = trace.aimed(target, request) if trace else target, True
                        count_only = call.address.path == COUNT_TOKENS
                        await self._transom.handle(request, target, caller, downstream, count_only)
                    else:
                        await self._pass(scope, client, caller, b"".join(body), downstream)
        except ClientDisconnect:
            pass
        except Problem as error:
            problem = error.with_traceback(None)
        except MemoryError:
            problem = OutOfMemory()
        except Exception:
            log.exception("A request failed inside Transom.")
            problem = Problem(500, "internal_error", "The request failed inside Transom. Its log has the details.")
        finally:
            self.open_requests -= 1
            allowance.release()
        if problem:
            await downstream.refuse(problem, api or api_of_errors(scope["path"], headers))
        if not is_reported:
            seconds, code = time.perf_counter() - began, problem.code if problem else ""
            report = Report(api.name if api else "other", tenant, downstream.status, seconds, code)
            is_listed = problem and (api or problem.status in _REFUSED_BY_A_GUARD)
            self._observer.request(self._transom.note(report) if is_listed else report)

    def _admit(self, scope: Scope, headers: Mapping[str, str]) -> Client:
        """The checks that need no body."""
        client = self.guards.identify(headers, scope["query_string"])
        if "websocket" in (headers.get(DECLINED_UPGRADE) or headers.get("upgrade", "")).lower():
            raise Problem(426, "websocket_not_supported", "Transom does not take WebSockets. Use HTTP.")
        self.guards.check_path(scope["path"])
        if scope["query_string"]:
            client.check_query(scope["query_string"].decode("latin-1"))
        return client

    def _check_key_again(self, scope: Scope, headers: Mapping[str, str]) -> None:
        """It may have been revoked while the body arrived."""
        newest = self
        while newest.successor:
            newest = newest.successor
        if newest is not self:
            newest.guards.identify(headers, scope["query_string"])

    def _caller(self, client: Client, scope: Scope, headers: Mapping[str, str]) -> Caller:
        tenant = client.tenant or self._transom.tenant_of(
            {name: headers[name] for name in self._key_headers if name in headers}
        )
        caller = make_caller(tenant, headers, scope["query_string"], self._withheld)
        caller.checked_model = client.key.models is not None
        return caller

    async def _read(self, call: ModelCall, body: list[bytes]) -> Request | None:
        request = await self._transom.read(call.api, *body)
        return request if call.is_certain or is_model_call(request) else None

    def _aim(self, call: ModelCall, request: Request, client: Client, caller: Caller) -> Target:
        """Where the request goes, if this client may make it."""
        address = call.address
        if request.unread and not request.fields and self._must_see_fields(client, call.api):
            raise request.unread
        model = client.check_models(request.fields, address.model)
        prefix = self.guards.allowed_prefix(address)
        caller.checked_model |= bool(address.model and request.fields)
        caller.may_reach_stored = self.guards.passes(call.api.path[1:])
        target = self.router.target(model, provider_for(address.path, caller.headers), prefix, call.api.at_root)
        if call.api.at_root and target.route.settings.litellm:
            message = f"This model has litellm set, and {call.api.route} is not translated. Use {CHAT.route}."
            raise Problem(404, "api_not_supported", message, "model")
        return target

    def _must_see_fields(self, client: Client, api: Api) -> bool:
        """A body that is not JSON to Transom may still name a model, or a stored conversation, to the upstream."""
        guards_stored = api is not CHAT and not self.guards.passes(api.path[1:])
        return guards_stored or client.key.models is not None or not self.router.has_one_upstream

    async def _delete_own(self, scope: Scope, client: Client, caller: Caller, downstream: Streaming) -> None:
        sends_a_key = any(offered_keys(scope["state"]["headers"], key_headers(self.router.config)))
        has_own_key = bool(client.tenant) or (sends_a_key and not self.router.config.server.single_tenant)
        answer = await deleting.delete_own(self._transom.services.store, scope, caller.tenant, has_own_key)
        await downstream.answer(200, answer)

    def _address(self, scope: Scope, is_its_own: bool = False) -> Address:
        """Where a request is passed through to, if its route is allowed or it is about the tenant's own response."""
        address = address_of(scope["path"])
        if not (is_its_own and address.path.rpartition("/")[0] == RESPONSES.path and not address.is_native):
            self.guards.check_route(scope["method"], address)
        return address._replace(prefix=self.guards.allowed_prefix(address), raw=scope.get("raw_path", b""))

    async def _pass(self, scope: Scope, client: Client, caller: Caller, body: bytes, downstream: Streaming) -> None:
        response = deleted_response(scope["method"], scope["path"])
        is_its_own = bool(response) and await self._transom.services.chains.forget(caller.tenant, response)
        address = self._address(scope, is_its_own)
        if model := generating_model(address, body):
            downstream.add_header(self._transom.unmanaged.announce(UNMANAGED_GENERATE))
        await pass_other_route(self.router, client, caller, scope["method"], address, body, downstream)
        if model and downstream.status == 200:
            report = Report("other", caller.tenant, downstream.status, time.perf_counter() - caller.began)
            self._transom.note(report, model, UNMANAGED_GENERATE)
