"""The bound on open bodies, in the server and the middleware. `tests/faults/test_open_bodies.py` has a memory cap."""

import asyncio
import gzip
import io
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace

import httpx2
import pytest
from starlette.responses import JSONResponse

import transom
from tests.embedded import embedded
from tests.harness import Raw, Reply, model_app, serving, sse
from tests.plain import asking, call, eventually

MIB = 2**20
BUDGET = {"context_window": 9000}
GZIP = {"content-encoding": "gzip"}
LIMITS = {"max_open_bytes": 3 * MIB, "queue_seconds": 0.05}


def padded(api="chat", size=2 * MIB, **fields):
    return json.dumps(asking(api, **fields)).encode().ljust(size)


def chunked(body):
    return (body[at : at + 100_000] for at in range(0, len(body), 100_000))


@contextmanager
def opened(door, server, folder, limits):
    if door == "server":
        with embedded(server, folder, server=limits, budget=BUDGET) as proxy:
            yield SimpleNamespace(url=proxy.url, port=proxy.port, admission=proxy.app._admission)
        return
    with transom.Transom(transom.Config(server=limits), store=folder / "db", **BUDGET) as engine:
        app = transom.TransomMiddleware(model_app(server.url), engine)
        with serving(app) as url:
            yield SimpleNamespace(url=url, port=int(url.rpartition(":")[2]), admission=app._admission)


@pytest.fixture(scope="module", params=["server", "middleware"])
def hasty(request, server, tmp_path_factory):
    with opened(request.param, server, tmp_path_factory.mktemp("hasty"), LIMITS) as proxy:
        yield proxy


@pytest.fixture(scope="module", params=["server", "middleware"])
def patient(request, server, tmp_path_factory):
    with opened(request.param, server, tmp_path_factory.mktemp("patient"), LIMITS | {"queue_seconds": 60}) as proxy:
        yield proxy


@pytest.fixture
def model(server, no_traceback):
    return server.model()


@contextmanager
def open_stream(proxy, model, size=2 * MIB):
    """A large request whose reply never ends. Its client leaves after the block."""
    model.queue(lambda request: Raw([*map(sse, model.events(request, Reply("One two."))[:2]), 600.0]))
    with closing(HTTPConnection("127.0.0.1", proxy.port, timeout=60)) as connection:
        connection.request("POST", "/v1/chat/completions", padded(size=size, stream=True), {"x-api-key": model.key})
        with connection.getresponse() as response:
            assert response.status == 200
            yield


@contextmanager
def half_sent(proxy, model, body):
    with closing(HTTPConnection("127.0.0.1", proxy.port, timeout=60)) as connection:
        eventually(lambda: not proxy.admission.allowances)
        headers = {"x-api-key": model.key, "content-length": len(body)}
        connection.request("POST", "/v1/chat/completions", body[: MIB + 1], headers)
        eventually(lambda: proxy.admission.allowances)
        yield connection


def forms(body):
    return (body, {}), (chunked(body), {}), (gzip.compress(body, 1), GZIP)


def each_form(proxy, model, api="chat", size=2 * MIB):
    return [call(proxy, api, data, model.key, headers) for data, headers in forms(padded(api, size))]


def test_large_requests_are_refused_in_any_form_and_small_ones_go_on(hasty, model):
    with open_stream(hasty, model):
        for api in "chat", "messages":
            for answer in each_form(hasty, model, api):
                assert (answer.status, answer.headers["retry-after"]) == (503, "5")
                assert "max_open_bytes" in answer.error(api)
        assert len(model.requests) == 1
        assert [answer.status for answer in each_form(hasty, model, size=MIB)] == [200] * 3
    eventually(lambda: not hasty.admission.allowances)
    assert call(hasty, "chat", padded(), model.key).status == 200


def test_running_out_of_memory_is_a_503_too(hasty, model, monkeypatch):
    monkeypatch.setattr("transom.engine.transom.situation_of", lambda *_: bytearray(2**62))
    answer = call(hasty, "messages", asking("messages"), model.key)
    assert (answer.status, answer.headers["retry-after"]) == (503, "5") and "memory" in answer.error("messages")


TEXT = "word " * 250_000
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * len(TEXT)}}
# Each has the contents of its messages, and how many of ten are admitted.
LARGE = {
    "history": (["😀" + TEXT[:2500]] * 497, 10),
    "image": ([[{"type": "text", "text": "Look 😀"}, IMAGE]], 10),
    "file": ([TEXT], 10),
    "file with a curly quote": (["”" + TEXT], 10),
    "file with an emoji": (["😀" + TEXT], 5),
    "five files with an emoji": (["😀" + TEXT[:250_000]] * 5, 5),
}


@pytest.mark.parametrize("escaped", [True, False], ids=["escaped", "UTF-8"])
@pytest.mark.parametrize("kind", LARGE)
def test_1_gib_admits_ten_requests_of_5_mb_with_slow_replies(monkeypatch, kind, escaped):
    """The sizes are a quarter of those. One emoji makes Python hold four bytes for each character of a text."""

    async def slow_app(scope, receive, send):
        started.append(scope)
        await finish.wait()
        await JSONResponse({})(scope, receive, send)

    async def all_at_once():
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://app.test") as http:
            sent = []
            for number in range(10):
                sent.append(asyncio.create_task(http.post("/v1/chat/completions", content=body)))
                while len(started) + sum(one.done() for one in sent) <= number:
                    await asyncio.sleep(0.005)
            finish.set()
            return [answer.status_code for answer in await asyncio.gather(*sent)]

    monkeypatch.setattr("transom.config.memory._memory", lambda workers: 256 * MIB)
    contents, admitted = LARGE[kind]
    history = [{"role": "user", "content": content} for content in contents]
    body, started, finish = json.dumps({"model": "m", "messages": history}, ensure_ascii=escaped), [], asyncio.Event()
    with transom.Transom(transom.Config(server={"queue_seconds": 0.05}), store=":memory:", enabled=False) as engine:
        app = transom.TransomMiddleware(slow_app, engine)
        assert asyncio.run(all_at_once()) == [200] * admitted + [503] * (10 - admitted)


def test_a_body_of_unknown_size_need_not_be_alone(patient, model):
    with open_stream(patient, model, 5 * MIB // 4):
        assert [answer.status for answer in each_form(patient, model, size=5 * MIB // 4)] == [200] * 3
        assert call(patient, "chat", chunked(padded()), model.key).status == 503


def test_a_body_of_unknown_size_is_not_refused_if_it_fits(hasty, model):
    eventually(lambda: not hasty.admission.allowances)
    with open_stream(hasty, model, 7 * MIB // 4):
        for data, headers in forms(padded(size=9 * MIB // 8)):
            eventually(lambda: len(hasty.admission.allowances) == 1)
            assert call(hasty, "chat", data, model.key, headers).status == 200
    eventually(lambda: not hasty.admission.allowances)


def test_a_client_that_leaves_while_it_waits_costs_no_call(patient, model, monkeypatch):
    with open_stream(patient, model), closing(HTTPConnection("127.0.0.1", patient.port, timeout=60)) as leaving:
        monkeypatch.setattr("transom.asgi.incoming._LEAVING_SECONDS", 30)
        leaving.request("POST", "/v1/chat/completions", gzip.compress(padded()), {"x-api-key": model.key} | GZIP)
        eventually(lambda: patient.admission.waiting)
        leaving.close()
    eventually(lambda: not (patient.admission.waiting or patient.admission.allowances))
    assert len(model.requests) == 1


def test_a_body_beyond_the_bound_is_served_alone(patient, model):
    assert [answer.status for answer in each_form(patient, model, size=4 * MIB)] == [200] * 3


def test_a_request_waits_for_its_turn_unless_too_many_do(patient, model, monkeypatch):
    monkeypatch.setattr("transom.asgi.admission._MOST_WAITING", 1)
    with ThreadPoolExecutor() as threads:
        with open_stream(patient, model):
            waiting = threads.submit(call, patient, "chat", padded(), model.key)
            eventually(lambda: patient.admission.waiting)
            assert call(patient, "chat", padded(), model.key).status == 503
            assert len(model.requests) == 1
        assert waiting.result().status == 200


def test_a_slow_sender_holds_only_what_it_has_sent(patient, model, monkeypatch):
    monkeypatch.setattr("transom.asgi.admission._PROMISE_SECONDS", 0.05)
    body = padded(size=3 * MIB)
    with half_sent(patient, model, body) as slow:
        assert call(patient, "chat", padded(size=3 * MIB // 2), model.key).status == 200
        eventually(lambda: len(patient.admission.allowances) == 1)
        slow.send(body[MIB + 1 :])
        assert slow.getresponse().status == 200


def test_a_sender_that_trickles_while_others_wait_is_ended(patient, model):
    with ThreadPoolExecutor() as threads, half_sent(patient, model, padded()) as slow:
        waiting = threads.submit(call, patient, "chat", padded(size=3 * MIB), model.key)
        eventually(lambda: patient.admission.waiting)
        [share] = patient.admission.allowances
        share._since -= 121
        slow.send(b" ")
        assert (slow.getresponse().status, waiting.result().status) == (408, 200)


@pytest.mark.parametrize("patient", ["server"], indirect=True)
def test_a_client_that_leaves_or_is_refused_gives_its_share_back(patient, model):
    with half_sent(patient, model, padded()):
        pass
    assert call(patient, "chat", padded(), model.key, GZIP).status == 400
    assert call(patient, "chat", padded(), model.key).status == 200
    nothing = io.BytesIO()
    gzip.GzipFile("n" * 2 * MIB, "wb", fileobj=nothing).close()
    assert call(patient, "/v1/files", nothing.getvalue(), model.key, GZIP).status == 404
    eventually(lambda: not patient.admission.allowances)
