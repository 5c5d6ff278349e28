"""OpenTelemetry spans for each request and each upstream call. They hold no message text and no key.

Only a server that has an `otlp_endpoint` imports this. It sets no global provider, so no library's spans join these.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextvars import ContextVar
from functools import partial
from importlib.metadata import version
from threading import Thread
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from requests import Session

from transom.engine.calls import Failure
from transom.engine.report import Report
from transom.engine.trace import Purpose
from transom.errors import Problem, SetupError
from transom.upstream.backend import Body, Headers, Response, Target
from transom.upstream.embeddings import Embedded
from transom.upstream.http import is_loopback
from transom.window.inputs import Reply
from transom.wire.apis import MESSAGES
from transom.wire.request import Request

T = TypeVar("T")

_PATH = "/v1/traces"
_FLUSH_SECONDS = 3
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
# The conventions' names for providers, where they are not LiteLLM's.
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "azure_ai": "azure.ai.inference",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex_ai": "gcp.vertex_ai",
    "xai": "x_ai",
}
_W3C = TraceContextTextMapPropagator()
_request: ContextVar["RequestTrace"] = ContextVar("request")
_round: ContextVar[Span | None] = ContextVar("round", default=None)


class Tracing:
    """A thread exports the spans in batches, and drops them when its queue is full."""

    def __init__(self, endpoint: str) -> None:
        parts, session = urlsplit(endpoint), Session()
        # As with upstreams, no proxy stands before loopback.
        session.trust_env = not is_loopback(parts.hostname or "")
        url = parts._replace(path=parts.path.removesuffix(_PATH) + _PATH).geturl()
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "transom", "service.version": version("transom")}))
        logging.getLogger(OTLPSpanExporter.__module__).addFilter(_without_details)
        logging.getLogger("opentelemetry.util.re").addFilter(_without_the_header)
        try:
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, session=session)))
        except ValueError as error:
            raise SetupError(f"server.otlp_endpoint: an OTEL_* variable has a bad value: {error}") from None
        self._tracer = self._provider.get_tracer("transom", version("transom"))

    def begin(self, method: str, route: str, headers: Mapping[str, str]) -> "RequestTrace":
        """`route` is that of a model API, or empty: any other path is the client's text."""
        attributes = {"http.request.method": _method(method), **({"http.route": route} if route else {})}
        name = f"{method if method in _METHODS else 'HTTP'} {route}".strip()
        span = self._tracer.start_span(name, _W3C.extract(headers), SpanKind.SERVER, attributes)
        _request.set(trace := RequestTrace(self._tracer, span))
        return trace

    def end(self, report: Report) -> None:
        """Ends the span that this task has begun."""
        _request.get().end(report)

    def close(self) -> None:
        """A collector that does not answer must not keep the process from ending."""
        flushing = Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


class RequestTrace:
    def __init__(self, tracer: Tracer, span: Span) -> None:
        self._tracer, self._span = tracer, span
        self._repeats = False
        """A round has ended that was no hidden one, so a further one is a repair."""

    def end(self, report: Report) -> None:
        self._span.set_attributes(_of_request(report))
        if report.status >= 500 or (report.error and report.status < 400):
            _fail(self._span, report.error or str(report.status))
        self._span.end()

    async def round(self, purpose: Purpose, target: Target, request: Request, work: Awaitable[T]) -> T:
        attributes = {**_of_model_call(target, request), "transom.purpose": purpose.value}
        if purpose is Purpose.REPLY and self._repeats:
            attributes["transom.repair"] = True
        if purpose is Purpose.EMBEDDINGS:
            attributes |= {"gen_ai.operation.name": "embeddings", "gen_ai.provider.name": "openai"}
            attributes.pop("gen_ai.request.stream", None)
        span = self.child(f"{attributes['gen_ai.operation.name']} {target.route.model}", attributes)
        token = _round.set(span)
        try:
            outcome = await work
            goes_on = purpose is Purpose.REPLY and isinstance(outcome, Reply) and outcome.goes_on
            span.set_attributes({"transom.purpose": Purpose.HIDDEN_ROUND.value} if goes_on else {})
            if isinstance(outcome, Failure):
                _fail(span, "error_in_answer" if outcome.status == 200 else str(outcome.status))
            elif isinstance(outcome, Reply):
                span.set_attributes(_of_reply(outcome))
            elif isinstance(outcome, Embedded):
                span.set_attribute("gen_ai.usage.input_tokens", outcome.tokens)
            return outcome
        except BaseException as error:
            goes_on = False
            _fail(span, _kind(error))
            raise
        finally:
            self._repeats = not goes_on if purpose is Purpose.REPLY else self._repeats
            _round.reset(token)
            span.end()

    def watching(self, backend: T) -> T:
        return cast(T, _Watched(self, backend, {}))

    def aimed(self, target: Target, request: Request) -> Target:
        """The target, with all its calls traced."""
        resolve = target.resolve
        return target._replace(
            backend=_Watched(self, target.backend, _of_model_call(target, request), request.api.path),
            server=target.server and self.watching(target.server),
            resolve=resolve and (lambda model: self.aimed(resolve(model), request)),
        )

    def child(self, name: str, attributes: Mapping[str, Any]) -> Span:
        return self._tracer.start_span(name, set_span_in_context(self._span), SpanKind.CLIENT, attributes)


class _Watched:
    """Tells the upstream of the span. A call outside a round gets one of its own, which lasts until it is closed."""

    def __init__(self, trace: RequestTrace, inner: Any, model_call: Mapping[str, Any], model_path: str = "") -> None:
        self._trace, self._inner, self._model_call, self._model_path = trace, inner, model_call, model_path
        self.base_url: str = getattr(inner, "base_url", "")

    async def send(self, method: str, path: str, headers: Headers, body: Body) -> Response:
        is_model_call = path.partition("?")[0] == self._model_path
        return await self._traced(method, is_model_call, headers, partial(self._inner.send, method, path, body=body))

    async def call(self, method: str, url: str, headers: Headers, body: Body) -> Response:
        return await self._traced(method, False, headers, partial(self._inner.call, method, url, body=body))

    async def _traced(
        self, method: str, is_model_call: bool, headers: Headers, send: Callable[..., Awaitable[Response]]
    ) -> Response:
        if span := _round.get():
            return await _answer(span, headers, send)
        if is_model_call:
            attributes = {**self._model_call, "transom.purpose": Purpose.UNMANAGED.value}
            span = self._trace.child(f"chat {attributes['gen_ai.request.model']}", attributes)
        else:
            attributes = {"http.request.method": _method(method), **_of_server(self.base_url)}
            span = self._trace.child(method if method in _METHODS else "HTTP", attributes)
        try:
            response = await _answer(span, headers, send)
        except BaseException as error:
            _fail(span, _kind(error))
            span.end()
            raise
        if response.status >= 400:
            _fail(span, str(response.status))
        return _Ending(response, span)


class _Ending:
    def __init__(self, response: Response, span: Span) -> None:
        self._response, self._span = response, span
        self.status, self.headers, self.streamed = response.status, response.headers, response.streamed

    async def chunks(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._response.chunks():
                yield chunk
        except Problem as problem:
            _fail(self._span, problem.code)
            raise

    def close(self) -> None:
        self._response.close()
        if self._span.is_recording():
            self._span.end()


async def _answer(span: Span, headers: Headers, send: Callable[..., Awaitable[Response]]) -> Response:
    context: dict[str, str] = {}
    _W3C.inject(context, set_span_in_context(span))
    response = await send(headers=[*(one for one in headers if one[0] not in _W3C.fields), *context.items()])
    span.set_attribute("http.response.status_code", response.status)
    return response


def _of_request(report: Report) -> dict[str, Any]:
    attributes: dict[str, Any] = {"http.response.status_code": report.status, "transom.api": report.api}
    optional = {"transom.tenant": report.tenant, "transom.error": report.error}
    if report.conversation:
        # The tokens are on the calls alone, as back ends add up all spans that have them.
        optional |= {"gen_ai.conversation.id": report.conversation, "gen_ai.request.model": report.model}
        attributes |= {
            "transom.proof": report.proof.value,
            "transom.window": report.window,
            "transom.used": report.used,
            "transom.received": report.received,
            "transom.events": [str(event) for event in report.reading().events],
            "transom.repairs": [cause.value for cause in report.repairs],
        }
    return attributes | {name: value for name, value in optional.items() if value}


def _of_model_call(target: Target, request: Request) -> dict[str, Any]:
    """As the conventions have it, a compatible server goes by the provider whose API it speaks."""
    litellm = target.route.settings.litellm
    provider = "anthropic" if request.api is MESSAGES and not litellm else "openai"
    provider = litellm.partition("/")[0] if isinstance(litellm, str) else provider
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": target.route.model,
        **({"gen_ai.request.stream": True} if request.params.stream else {}),
        **_of_server(target.server.base_url if target.server else ""),
    }


def _of_server(url: str) -> dict[str, Any]:
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return {"server.address": parts.hostname, "server.port": port} if parts.hostname else {}


def _of_reply(reply: Reply) -> dict[str, Any]:
    has_calls = reply.calls or reply.dropped
    attributes: dict[str, Any] = {
        "gen_ai.response.finish_reasons": ["length" if reply.cut_off else "tool_call" if has_calls else "stop"]
    }
    if usage := reply.usage:
        attributes |= {
            "gen_ai.usage.input_tokens": usage.prompt,
            "gen_ai.usage.cache_read.input_tokens": usage.cached,
            "gen_ai.usage.output_tokens": usage.completion,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning,
        }
    return attributes


def _method(method: str) -> str:
    return method if method in _METHODS else "_OTHER"


def _kind(error: BaseException) -> str:
    """An exception's own text may quote a message."""
    return error.code if isinstance(error, Problem) else type(error).__name__


def _fail(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


def _without_details(record: logging.LogRecord) -> bool:
    """The exporter logs each retry, and its errors quote the endpoint's query, which may hold a key."""
    status = next((f" ({one})" for one in record.args or () if isinstance(one, int)), "")
    record.msg, record.args = f"Spans were dropped, as the otlp_endpoint did not take them{status}.", ()
    return record.levelno >= logging.ERROR


def _without_the_header(record: logging.LogRecord) -> bool:
    """The SDK quotes a header that it cannot read, which is most often the collector's key."""
    record.msg, record.args = "A header in an OTEL_*_HEADERS variable is left out. Write name=value,name=value.", ()
    return True
