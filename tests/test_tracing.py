"""Spans, as an OTLP collector on loopback gets them."""

import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from secrets import token_hex
from types import SimpleNamespace

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

import transom
from tests.embedded import embedded
from tests.harness import Error, Raw, Reply, calls, profile
from tests.harness.moves import proceed
from tests.plain import asking, call, eventually
from transom.errors import SetupError
from transom.server.observer import open_tracing

SMALL = profile(context_window=4000)
PARENT = "00f067aa0ba902b7"


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Receiver)
        self.url, self.bodies, self.spans = f"http://127.0.0.1:{self.server_address[1]}", [], []

    def of(self, trace_id, requests=1):
        """The requests' spans and the calls' spans of one trace, each in the order in which they began."""

        def found(kind):
            spans = [span for span in self.spans if span.trace == trace_id and span.kind == kind]
            return sorted(spans, key=lambda span: span.began)

        eventually(lambda: len(found(Span.SPAN_KIND_SERVER)) == requests)
        # A key's first request also asks for the list of models.
        made = [span for span in found(Span.SPAN_KIND_CLIENT) if span.name != "GET" or span.failed]
        return found(Span.SPAN_KIND_SERVER), made


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        assert (self.path, self.headers["content-type"]) == ("/v1/traces", "application/x-protobuf")
        self.server.bodies.append(body)
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            service = attributes(batch.resource)["service.name"]
            self.server.spans += [plain(span, service) for scope in batch.scope_spans for span in scope.spans]
        self.send_response_only(200)
        self.end_headers()


def value_of(value):
    kind = value.WhichOneof("value")
    return [value_of(one) for one in value.array_value.values] if kind == "array_value" else getattr(value, kind)


def attributes(holder):
    return {one.key: value_of(one.value) for one in holder.attributes}


def plain(span, service):
    return SimpleNamespace(
        trace=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex(),
        name=span.name,
        kind=span.kind,
        began=span.start_time_unix_nano,
        failed=span.status.code == Status.STATUS_CODE_ERROR,
        has=attributes(span),
        service=service,
    )


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, args=(0.01,), daemon=True).start()
        yield collector
        collector.shutdown()


@pytest.fixture(scope="module")
def traced(server, collector, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "5")
        with embedded(server, tmp_path_factory.mktemp("traced"), server={"otlp_endpoint": collector.url}) as proxy:
            patch.undo()
            yield proxy


@pytest.fixture
def trace_id(no_traceback):
    return token_hex(16)


@pytest.fixture
def parent(trace_id):
    return {"traceparent": f"00-{trace_id}-{PARENT}-01"}


def test_a_request_and_its_rounds(start, traced, collector, trace_id, parent, api, stream):
    talk = start(SMALL, api, stream, proxy=traced, system="zebra", headers=parent, user="zebra")
    talk.model.queue(calls("context_notes", action="write", name="zebra", text="zebra"), Reply("zebra", cached=300))
    turn = talk.say("zebra")
    [request], rounds = collector.of(trace_id)
    assert (request.parent, request.service, request.failed) == (PARENT, "transom", False)
    assert request.name == f"POST {turn.response.url.path}" and request.has["http.response.status_code"] == 200
    assert request.has["gen_ai.conversation.id"] == turn.headers["x-transom-conversation"]
    assert [one.has["transom.purpose"] for one in rounds] == ["hidden-round", "reply"]
    for span, sent in zip(rounds, turn.requests, strict=True):
        assert (span.name, span.parent) == (f"chat {SMALL.name}", request.id)
        assert sent.headers["traceparent"] == f"00-{trace_id}-{span.id}-01"
        assert {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "anthropic" if api == "messages" else "openai",
            "gen_ai.request.model": SMALL.name,
            "gen_ai.usage.input_tokens": sent.answer.usage[0],
            "gen_ai.usage.output_tokens": sent.answer.usage[1],
            "gen_ai.usage.cache_read.input_tokens": sent.answer.cached,
            "server.address": "127.0.0.1",
        }.items() <= span.has.items()
        assert span.has.get("gen_ai.request.stream", False) == stream and "transom.repair" not in span.has
    assert [one.has["gen_ai.response.finish_reasons"] for one in rounds] == [["tool_call"], ["stop"]]
    assert not any(text.encode() in body for body in collector.bodies for text in ("zebra", talk.model.key))


def test_a_repair(start, traced, collector, trace_id, parent):
    start(SMALL, proxy=traced, headers=parent, rules=["no-tools"]).say("Hello")
    [request], [refused, repaired] = collector.of(trace_id)
    assert refused.failed and refused.has["error.type"] == "400" and "transom.repair" not in refused.has
    assert repaired.has["transom.repair"] and not repaired.failed
    assert request.has["transom.repairs"] == ["tools"] and not request.failed


def test_handoffs_at_a_rollover_and_ahead_of_one(start, traced, collector, trace_id, parent):
    talk = start(SMALL, proxy=traced, headers=parent)
    talk.say("Hello")
    talk.headers["x-transom"] = "rollover"
    proceed(talk)
    del talk.headers["x-transom"]
    while len(talk.model.asks) < 2:
        talk.say("word " * 150)

    def asks():
        spans = collector.of(trace_id, len(talk.turns))[1]
        return [span for span in spans if "handoff" in span.has["transom.purpose"]]

    eventually(lambda: len(asks()) >= 2)
    requests, (waited_for, ahead) = collector.of(trace_id, len(talk.turns))[0], asks()[:2]
    assert (waited_for.has["transom.purpose"], waited_for.parent) == ("handoff", requests[1].id)
    assert "rollover:client" in requests[1].has["transom.events"]
    assert ahead.has["transom.purpose"] == "prepared-handoff" and ahead.parent in [one.id for one in requests[2:]]
    assert ahead.has["gen_ai.usage.input_tokens"] == talk.model.asks[1].tokens


def test_errors_and_calls_that_are_not_managed(server, traced, collector, trace_id, parent):
    model = server.model(4000)
    model.queue(Error(503, "okapi"))
    call(traced, "chat", asking("chat", SMALL.name), model.key, parent)
    call(traced, "chat", asking("chat", "odd \ud83d name"), model.key, parent | {"x-transom": "off"})
    call(traced, "chat", asking("chat", "m" * 600), model.key, parent)
    call(traced, "/v1/okapi?key=okapi", None, model.key, parent)
    requests, (failed, unmanaged, other) = collector.of(trace_id, 4)
    statuses = [(one.has["http.response.status_code"], one.failed) for one in requests]
    assert statuses == [(503, True), (200, False), (400, False), (404, False)]
    assert failed.has["error.type"] == "503" and unmanaged.has["transom.purpose"] == "unmanaged"
    assert (other.name, other.parent, other.has["error.type"]) == ("GET", requests[3].id, "404")
    assert not any(b"okapi" in body for body in collector.bodies)


def test_a_body_that_cannot_be_read_and_an_upstream_that_is_down(server, traced, collector, trace_id, parent):
    model = server.model(4000)
    call(traced, "chat", asking("chat", SMALL.name, stream="maybe"), model.key, parent)
    model.queue(Raw([], abort=True), Raw([], abort=True))
    assert call(traced, "chat", asking("chat", SMALL.name), model.key, parent).status == 502
    (_, request), (unread, broken) = collector.of(trace_id, 2)
    assert unread.has["transom.purpose"] == "unmanaged"
    assert request.has["error.type"] == broken.has["error.type"] == "upstream_unavailable"


def test_a_bad_traceparent_starts_a_trace_and_an_unsampled_one_sends_nothing(start, traced, collector, trace_id):
    start(SMALL, proxy=traced, headers={"traceparent": f"00-{trace_id}-{PARENT}-00"}).say("Hello")
    turn = start(SMALL, proxy=traced, headers={"traceparent": "nonsense"}).say("Hello")
    [request], _ = collector.of(turn.request.headers["traceparent"].split("-")[1])
    assert request.parent == "" and all(span.trace != trace_id for span in collector.spans)
    assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def test_a_collector_that_never_answers_holds_up_no_request(start, server, tmp_path, monkeypatch):
    for name, value in {"SCHEDULE_DELAY": "5", "MAX_QUEUE_SIZE": "2", "MAX_EXPORT_BATCH_SIZE": "1"}.items():
        monkeypatch.setenv(f"OTEL_BSP_{name}", value)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    monkeypatch.setattr("transom.server.tracing._FLUSH_SECONDS", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(30)
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with embedded(server, tmp_path, server={"otlp_endpoint": endpoint}) as proxy:
            talk = start(SMALL, proxy=proxy)
            talk.say("Hello")
            export, _ = silent.accept()
            assert [proceed(talk).text for _ in range(5)][-1] == "Answer 6."
        with export:
            assert export.recv(15) == b"POST /v1/traces"


def test_bad_variables_are_named_and_no_key_is_quoted(collector, monkeypatch, caplog):
    config = transom.Config(server={"otlp_endpoint": collector.url})
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: Bearer okapi")
    open_tracing(config).close()
    assert "name=value" in caplog.text and "okapi" not in caplog.text
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "0")
    with pytest.raises(SetupError, match=r"OTEL_\* variable.*max_queue_size"):
        open_tracing(config)


def test_without_the_extra_only_a_server_with_an_endpoint_minds(server, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "transom.server.tracing", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.url)
    settings = {"otlp_endpoint": server.url}
    with (
        pytest.raises(SetupError, match=r"otlp_endpoint.*transom\[otel\]"),
        embedded(server, tmp_path, server=settings),
    ):
        pass
    transom.TransomMiddleware(None, config=transom.Config(server=settings), store=tmp_path / "db")
    model, parent = server.model(4000), f"00-{token_hex(16)}-{PARENT}-01"
    with embedded(server, tmp_path) as proxy:
        assert call(proxy, "chat", asking("chat", SMALL.name), model.key, {"traceparent": parent}).status == 200
    assert model.requests[0].headers["traceparent"] == parent and "transom.server.tracing" not in sys.modules
