"""The engine that every door enters through."""

import asyncio
import atexit
import hashlib
import inspect
import logging
import os
import time
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from threading import Lock
from typing import Any, Self, Unpack

from msgspec.structs import replace

from transom.config.keywords import Keywords
from transom.config.routes import route_for
from transom.config.schema import Config
from transom.config.sources import Settings, library_settings
from transom.engine import causes, tool_runner
from transom.engine.caller import Caller, KnownBy
from transom.engine.calls import Failure
from transom.engine.conversations import Conversations
from transom.engine.downstream import Downstream
from transom.engine.exchange import Exchange
from transom.engine.opener import Opener
from transom.engine.passthrough import pass_through, refuse_stored
from transom.engine.report import Report
from transom.engine.services import Services
from transom.engine.situation import situation_of
from transom.engine.unmanaged import Unmanaged
from transom.errors import HostError, OutOfMemory, Problem, SetupError, invalid
from transom.history.match import Proof
from transom.store.rows import Incident
from transom.tokens import load_tokenizer
from transom.upstream.backend import Target, key_headers, offered_keys
from transom.upstream.message import keys_in, short_message
from transom.window.counting import Meter
from transom.wire.api import Api
from transom.wire.apis import RESPONSES
from transom.wire.request import Request, model_in
from transom.wire.rope import Rope
from transom.wire.unreadable import unread_request

_MODEL_SHOWN = 200


class Transom:
    """Owns the store, the caches and the background work. Any thread and any event loop may use it.

    `config` is a `Config`, or the path of a config file. `store`, `archive`, `remember` and the `[budget]` keys
    override it. `on_report` is
    called with the `Report` of each request. It closes by itself when the process ends.
    """

    def __init__(
        self,
        config: Config | Settings | str | os.PathLike[str] | None = None,
        *,
        store: str | os.PathLike[str] | None = None,
        on_report: Callable[[Report], object] | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        if on_report is not None and (not callable(on_report) or inspect.iscoroutinefunction(on_report)):
            raise TypeError("on_report must be a plain function that takes a Report. It is not awaited.")
        self.on_report = on_report
        self.unmanaged = Unmanaged()
        self.on_store_failure: Callable[[], None] = lambda: None
        self._opener: Opener | None = None
        self._adopt(library_settings(config, store, keywords, os.environ))
        self._opening = Lock()
        if not self.config.store.is_remote:
            # A file that cannot be opened shows now. It does not stay open, as hosts often fork after their set-up.
            Opener(self.config, lambda: None).close()

    def _adopt(self, settings: Settings) -> None:
        load_tokenizers(settings.config)
        self.settings = settings
        self.config = settings.config
        self._key_headers = key_headers(settings.config)
        self.route = lru_cache(1000)(partial(route_for, settings))

    def reload(self, settings: Settings) -> None:
        """Later requests get these settings. The store and the caches stay as they were opened."""
        self._adopt(settings)
        # A waiting timer would use the old settings, and an upstream's connections that are about to close.
        self.services.handoffs.timers.clear()
        self.services.rollouts.settings = settings.config.rollout

    @property
    def services(self) -> Services:
        return self._opened().services

    def _opened(self) -> Opener:
        if (opener := self._opener) and opener.process == os.getpid():
            return opener
        with self._opening:
            if not (self._opener and self._opener.process == os.getpid()):
                self._opener = Opener(self.config, lambda: self.on_store_failure())
                atexit.register(self.close)
            return self._opener

    def open(self) -> None:
        """Opens the store now, and raises SetupError if it cannot. Without this, the first request opens it."""
        opener = self._opened()
        opener.tried.result()
        if opener.failure:
            raise opener.failure

    def _settled(self) -> Services:
        """Blocks until the first try to open the store has ended."""
        self._opened().tried.result()
        return self.services

    @property
    def conversations(self) -> Conversations:
        """Lists, reads and forgets the conversations in the store."""
        return Conversations(self._settled)

    def close(self) -> None:
        """Writes what is still unwritten, and closes the store. A later request opens it again."""
        with self._opening:
            opener, self._opener = self._opener, None
            atexit.unregister(self.close)
        if opener and opener.process == os.getpid():
            opener.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def tenant_of(self, headers: Mapping[str, str]) -> str:
        """A digest of the request's keys, or else of its cookies."""
        if self.config.server.single_tenant:
            return "default"
        keys = sorted(set(offered_keys(headers, self._key_headers)))
        secrets = "\n".join(keys) or headers.get("cookie", "")
        salt = self.services.store.tables.salt
        return hashlib.blake2b(secrets.encode(), key=salt.encode(), digest_size=12).hexdigest()

    def goes_by_cookies(self, headers: Mapping[str, str]) -> bool:
        """Whether `tenant_of` has only cookies to go by."""
        has_only_cookies = "cookie" in headers and not any(offered_keys(headers, self._key_headers))
        return has_only_cookies and not self.config.server.single_tenant

    async def read(self, api: Api, *pieces: bytes) -> Request:
        """Reads in slices on the event loop. A thread would take the interpreter from the loop at each system call."""
        if not (tried := self._opened().tried).done():
            await asyncio.wrap_future(tried)
        body = Rope(pieces)
        reading = self.services.reader.reading(api, body)
        try:
            while (request := next(reading)) is None:
                await asyncio.sleep(0)
        except Problem as problem:
            return unread_request(api, body, problem.with_traceback(None))
        return request

    async def forget_response(self, tenant: Callable[[], str], response: str) -> None:
        """Raises Problem if a copy may have stayed. A tenant's digest needs the store's salt, so it is made late."""
        await asyncio.wrap_future(self._opened().tried)
        await self.services.chains.forget(tenant(), response)

    async def preview(self, request: Request, target: Target, caller: Caller) -> Report:
        """Reports how the request stands before any call. Nothing is recorded."""
        return (await self._exchange(request, target, caller, 0)).report(200)

    async def handle(
        self, request: Request, target: Target, caller: Caller, downstream: Downstream, count_only: bool = False
    ) -> Report:
        """Answers the request, with its errors in the API's shape. Only the host's own exceptions are raised."""
        api = request.api
        exchange = None
        error = ""
        unmanaged = ""
        if session_headers := self.config.server.session_headers:
            caller.session = next((value for name, value in caller.headers if name in session_headers), caller.session)
        caller.project = self.settings.project
        if self.config.has_client_keys:
            caller.known_by = KnownBy.NAME
        thread = ""
        try:
            if caller.command not in ("", "off", "rollover"):
                raise invalid("Invalid 'x-transom' header: it must be off or rollover.", "x-transom")
            unmanaged = causes.why_unmanaged(request, target.route.settings.enabled, caller.command)
            request, step = await self._with_chain(request, caller)
            thread = "" if unmanaged else tool_runner.thread_wanted(request, caller)
            if thread == "create":
                request = await self.read(api, tool_runner.without_thread(request))
            elif thread != "continue" and api.reaches_stored(request):
                unmanaged = unmanaged or causes.STORED_UPSTREAM
                if not caller.may_reach_stored:
                    raise refuse_stored(request)
            if not unmanaged and not len(request.history):
                unmanaged = causes.NO_MESSAGES
            prepared = (
                None if unmanaged or thread == "continue" else await self._exchange(request, target, caller, step)
            )
            if prepared and prepared.is_crowded_out:
                prepared, unmanaged = None, causes.SAVED_IN_MODEL
            if thread == "continue":
                await downstream.answer(404, tool_runner.NO_SUCH_THREAD)
            elif prepared is None:
                downstream.add_header(self.unmanaged.announce(unmanaged))
                await pass_through(self.services.rollouts, request, target, caller, downstream, count_only)
            elif count_only:
                await prepared.count_tokens(downstream)
            else:
                exchange = prepared
                await exchange.run(downstream)
        except MemoryError:
            error = OutOfMemory().code
            await downstream.refuse(OutOfMemory(), api)
        except Exception as failure:
            error = failure.code if isinstance(failure, Problem) else "internal_error"
            if isinstance(failure, HostError) or not isinstance(failure, Problem):
                if not downstream.started:
                    downstream.status = 500
                raise
            await downstream.refuse(failure, api)
        finally:
            downstream.headers = list
            if exchange:
                report = exchange.report(downstream.status, error)
            else:
                report = Report(api.name, caller.tenant, downstream.status, time.perf_counter() - caller.began, error)
            if thread == "continue":
                report = replace(report, cause=tool_runner.ASKED_AGAIN)
            elif not (count_only or report.delivered):
                if exchange:
                    exchange.give_up()
                error_body = exchange.refused.body if exchange and exchange.refused else downstream.error
                message = short_message(error_body, keys_in(caller.headers, caller.query)) if error_body else ""
                report = self.note(report, model_in(request.fields), unmanaged, message)
            try:
                if self.on_report:
                    self.on_report(report)
            except Exception:
                # The reply is paid for, and an SDK would take this for a broken connection and ask again.
                logging.getLogger("transom").exception("on_report failed.")
        return report

    def note(self, report: Report, model: str = "", unmanaged: str = "", message: str = "") -> Report:
        """Lists a request that left no step for the dashboard, and returns its report with the cause."""
        status = report.status
        kind = "failed"
        cause = report.cause
        if report.error:
            cause = causes.of_problem(status, report.error)
        elif unmanaged and status < 400:
            kind = "unmanaged"
            cause = unmanaged
        elif unmanaged and status != 499:
            cause = f"{causes.of_upstream(Failure(status, b''))} It was not managed. {unmanaged}"
        cause = cause or causes.CLIENT_LEFT
        # A conversation that failed at its first request was never stored.
        conversation = "" if report.proof in (Proof.NEW, Proof.UNKNOWN) else report.conversation
        incident = Incident(kind, cause, status, report.tenant, model[:_MODEL_SHOWN], conversation)
        self.services.store.note(incident, message)
        return replace(report, cause=cause)

    async def collect(self, request: Request, target: Target, caller: Caller) -> tuple[Report, bytes]:
        """Handles a request that has no client, with any handoff that it prepares, and returns the reply too."""
        pieces: list[bytes] = []

        async def keep(message: Mapping[str, Any]) -> None:
            pieces.append(message.get("body", b""))

        report = await self.handle(request, target, caller, Downstream(keep))
        await self.services.handoffs.idle()
        return report, b"".join(pieces)

    async def _with_chain(self, request: Request, caller: Caller) -> tuple[Request, int]:
        """Puts the history in place of a `previous_response_id` that Transom knows, and names the step that gave it."""
        previous = request.value("previous_response_id", Any) if request.api is RESPONSES else None
        if request.unread or not isinstance(previous, str):
            return request, 0
        chain = await self.services.chains.resolve(request, caller.tenant, previous) if previous else None
        if not chain:
            return request, 0
        step, body = chain
        request = await self.read(request.api, body)
        request.continues = previous
        return request, step

    async def _exchange(self, request: Request, target: Target, caller: Caller, continues: int) -> Exchange:
        settings = target.route.settings
        writer = None
        resolve = target.resolve or (lambda model: target._replace(route=self.route(model)))
        if (name := settings.handoff_model) and name != request.params.model:
            writer = resolve(name)
        embedding_target = resolve(settings.embedding_model) if settings.embedding_model else None
        meter = meter_for(settings.tokenizer)
        situation = await situation_of(self.services, request, target, caller, meter, continues)
        return Exchange(situation, writer, embedding_target)


@cache
def meter_for(tokenizer: str | None) -> Meter:
    return Meter(load_tokenizer(tokenizer))


def load_tokenizers(config: Config) -> None:
    for table in (config.budget, *config.models.values()):
        meter_for(table.tokenizer)


_BY_SETTINGS: dict[str, Transom] = {}


def engine_for(transom: Transom | None, options: dict[str, Any]) -> Transom:
    """The shared engine that a door was given, or else the one engine of this process that has these settings."""
    if transom is not None:
        if not isinstance(transom, Transom):
            raise TypeError(f"transom must be a Transom, not {type(transom).__name__}. Give settings by name.")
        if options:
            raise SetupError(f"{', '.join(options)}: a shared Transom has its settings. Give this to Transom(...).")
        return transom
    if "on_report" in options:
        raise SetupError("on_report: give it to transom.Transom(...), and pass that as transom=.")
    settings = library_settings(options.pop("config", None), options.pop("store", None), options, os.environ)
    key = f"{settings.config.model_dump(exclude_unset=True, warnings=False)}{settings.overrides}"
    return _BY_SETTINGS.get(key) or _BY_SETTINGS.setdefault(key, Transom(settings))
