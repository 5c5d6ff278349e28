"""`TransomMiddleware`, in Starlette apps under stock uvicorn."""

import asyncio
import hashlib
import json
import socket
import sqlite3
import threading
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.testclient import TestClient

from tests.cli import wait_for
from tests.harness import Conversation, Raw, Reply, calls, check_promises, model_app, serving, sse, words
from tests.harness.moves import chat_until
from transom import Config, Transom, TransomMiddleware

LIMIT = 100_000
CHAT = {"model": "small", "messages": [{"role": "user", "content": "Hi"}]}
# The last two look like a model's, so their bodies are read before the app gets them.
OWN_PATHS = ("/rooms/1/messages", "/forms/1/responses", "/rooms/v1/messages", "/forms/v1/responses")


class Host:
    """An app with routes of its own, a key check, and a meter that runs after each response."""

    def __init__(self, server, transom):
        self.server, self.metered, self.failing = server, [], set()
        own = [Route(path, self.echo, methods=["POST"]) for path in OWN_PATHS]
        inside = [Middleware(GZipMiddleware, minimum_size=1), Middleware(BaseHTTPMiddleware, dispatch=self.guard)]
        self.app = model_app(server.url, routes=[*own, WebSocketRoute("/v1/responses", self.greet)], middleware=inside)
        self.app.add_middleware(TransomMiddleware, transom=transom)
        self.app.add_exception_handler(500, lambda _, error: JSONResponse({"own": repr(error)}, 500))

    async def guard(self, request, call_next):
        key = request.headers.get("x-api-key") or request.headers.get("authorization", "").removeprefix("Bearer ")
        if key not in self.server.models:
            return JSONResponse({"own": "Who are you?"}, 401)
        if "x-fail" in request.headers:
            raise LookupError("in the app")
        response = await call_next(request)
        response.background = BackgroundTask(self.meter, key, request.url.path)
        return response

    async def meter(self, key, path):
        await asyncio.sleep(0.01)
        if key in self.failing:
            self.failing.remove(key)
            raise LookupError("in the meter")
        self.metered.append((key, path))

    async def echo(self, request):
        return JSONResponse(hashlib.sha256(await request.body()).hexdigest())

    async def greet(self, websocket):
        await websocket.accept()
        await websocket.send_text(f"Hello, {await websocket.receive_text()}.")
        await websocket.close()


@pytest.fixture(scope="module")
def transom(tmp_path_factory):
    config = Config(server={"max_body_bytes": LIMIT}, models={"small": {"context_window": 4000}})
    with Transom(config, store=tmp_path_factory.mktemp("middleware") / "store.db") as transom:
        yield transom


@pytest.fixture(scope="module")
def host(server, transom):
    host = Host(server, transom)
    with serving(host.app) as host.url:
        yield host


@pytest.fixture
def model(server):
    return server.model(4000)


@pytest.fixture
def reports(transom, monkeypatch):
    monkeypatch.setattr(transom, "on_report", (reports := []).append)
    return reports


@pytest.fixture
def http(host, model):
    headers = {"authorization": f"Bearer {model.key}"}
    with httpx2.Client(base_url=host.url, headers=headers, verify=False, trust_env=False, timeout=30) as http:
        yield http


def test_the_app_meters_every_round_behind_its_own_middleware(host, transom, model, reports, api, stream, no_traceback):
    talk = Conversation(host.url, model, "small", api, stream)
    model.queue(calls("get_context_remaining"))
    chat_until(talk, 2, size=700)
    # A handoff that the rollover did not use may still be under way, and is billed with the reply after it.
    wait_for(lambda: len(reports) == len(talk.turns) and not transom.services.handoffs.busy, 20)
    talk.say("Thanks.")
    wait_for(lambda: len(reports) == len(talk.turns), 20)
    check_promises(talk)
    assert any(request.asks_for_handoff for request in model.requests)
    wait_for(lambda: sum(key == model.key for key, _ in host.metered) == len(model.requests), 20)
    assert sum(report.billed.prompt for report in reports) == sum(request.tokens for request in model.requests)


def test_a_handoff_that_is_prepared_after_the_last_report_is_billed_with_the_next_reply(host, transom, model, reports):
    talk = Conversation(host.url, model, "small", "chat")

    def unbilled():
        wait_for(lambda: len(reports) == len(talk.turns) and not transom.services.handoffs.busy, 20)
        return sum(request.tokens for request in model.requests) - sum(report.billed.prompt for report in reports)

    while not (reports and reports[-1].prepares_handoff):
        assert len(talk.turns) < 60, "no handoff was prepared"
        talk.say(f"Question {len(talk.turns)}: {words(150)}")
        wait_for(lambda: len(reports) == len(talk.turns), 20)
    wait_for(lambda: model.asks, 20)
    assert unbilled() == model.asks[0].tokens
    talk.say("Thanks.")
    assert unbilled() == 0


def test_an_exception_in_a_call_for_a_handoff_is_logged_and_is_not_the_requests(host, model, reports, caplog):
    def fail_in_the_meter(request):
        host.failing.add(model.key)
        return "The user has said hello, and is waiting for an answer to that."

    talk = Conversation(host.url, model, "small", "chat")
    talk.say("Hi")
    wait_for(lambda: (model.key, "/v1/chat/completions") in host.metered, 20)
    model.handoff, talk.headers = fail_in_the_meter, {"x-transom": "rollover"}
    assert "rollover" in talk.say("More.").events
    assert logged(caplog) == ["LookupError('in the meter')"]
    assert [record.name for record in caplog.records if record.exc_info] == ["transom"]
    wait_for(lambda: len(reports) == 2, 20)
    assert [report.delivered for report in reports] == [True, True]


def test_the_window_is_found_through_the_apps_model_list(host, server, model, reports, monkeypatch):
    monkeypatch.setitem(server.listed, "listed-inside", 3500)
    Conversation(host.url, model, "listed-inside", "chat").say("Hi")
    assert wait_for(lambda: reports)[0].context_window == 3500
    wait_for(lambda: (model.key, "/v1/models") in host.metered, 20)


@pytest.mark.parametrize("body", [CHAT, CHAT | {"stream": True}, {"model": "small", "messages": 7}])
def test_the_apps_authentication_comes_first(http, server, body):
    seen = len(server.default.requests)
    response = http.post("/v1/chat/completions", json=body, headers={"authorization": "Bearer wrong"})
    assert (response.status_code, response.json()) == (401, {"own": "Who are you?"})
    assert len(server.default.requests) == seen


@pytest.mark.parametrize("path", OWN_PATHS)
@pytest.mark.parametrize(
    "body",
    [
        b'{"text": "Hi"}',
        b'{"messages": [{"role": "user", "content": "Hi"}], "input": "Hi"}',
        b"a=1&b=\xff",
        b"",
        b"x" * 3 * LIMIT,
    ],
    ids=["json", "no model", "form", "empty", "over the limit"],
)
def test_the_apps_own_routes_get_their_bodies(http, reports, path, body, no_traceback):
    pieces = [body[at : at + 30_000] for at in range(0, len(body), 30_000)]
    for content in (body, iter(pieces)):
        response = http.post(path, content=content)
        assert response.json() == hashlib.sha256(body).hexdigest()
        assert response.headers["content-encoding"] == "gzip"
    assert not reports


@pytest.mark.parametrize("path", OWN_PATHS)
def test_a_body_that_only_names_a_model_reaches_the_app_as_it_was(http, path):
    body = b'{"model": "Golf",  "year": 1998}'
    assert http.post(path, content=body).json() == hashlib.sha256(body).hexdigest()


def test_a_model_call_over_the_size_limit_is_the_apps_to_judge(http, server):
    body, model = CHAT | {"padding": words(LIMIT // 2)}, server.model()
    assert http.post("/v1/chat/completions", json=body, headers={"x-api-key": model.key}).status_code == 200
    assert [request.body for request in model.requests] == [body]


def test_websockets_are_untouched(host):
    with TestClient(host.app).websocket_connect("/v1/responses") as websocket:
        websocket.send_text("Ada")
        assert websocket.receive_text() == "Hello, Ada."


def logged(caplog):
    return wait_for(lambda: [repr(record.exc_info[1]) for record in caplog.records if record.exc_info], 20)


def test_an_exception_reaches_the_apps_handler_and_the_servers_log(http, stream, caplog):
    response = http.post("/v1/chat/completions", json=CHAT | {"stream": stream}, headers={"x-fail": "1"})
    assert (response.status_code, response.json()) == (500, {"own": "LookupError('in the app')"})
    assert logged(caplog) == ["LookupError('in the app')"]


def test_a_background_task_that_fails_in_a_hidden_round_is_logged(http, host, model, caplog):
    host.failing.add(model.key)
    model.queue(calls("get_context_remaining"), "Hello.")
    assert http.post("/v1/chat/completions", json=CHAT).json()["choices"][0]["message"]["content"] == "Hello."
    assert logged(caplog) == ["LookupError('in the meter')"]


def metering_late(server, meter):
    """An app that awaits `meter` after the last event of each stream, before it ends the body."""

    async def relay(request):
        async def body():
            yield answer.content
            await meter()
            for _ in range(20):
                yield b": metered\n\n"
            ended.append(request.url.path)

        async with httpx2.AsyncClient(verify=False, trust_env=False) as http:
            url = f"{server.url}/{request.path_params['path']}"
            answer = await http.post(url, content=await request.body(), headers=request.headers.items())
        return StreamingResponse(body(), media_type="text/event-stream")

    ended = []
    return Starlette(routes=[Route("/v1/{path:path}", relay, methods=["POST"])]), ended


def test_an_app_that_meters_after_its_last_event_finishes_behind_the_reply(server, transom, model, api, no_traceback):
    replied = threading.Event()
    app, ended = metering_late(server, lambda: asyncio.to_thread(replied.wait, 30))
    model.queue(calls("get_context_remaining"), "Hello.")
    with serving(TransomMiddleware(app, transom)) as url:
        assert Conversation(url, model, "small", api, stream=True).say("Hi").text == "Hello."
        assert not ended
        replied.set()
        wait_for(lambda: len(ended) == 2, 20)


def test_an_app_that_never_ends_its_stream_is_cancelled(server, model, tmp_path, no_traceback):
    async def meter():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    cancelled, config = threading.Event(), Config(server={"client_timeout": 1})
    transom = Transom(config, store=tmp_path / "db", context_window=4000)
    with transom, serving(TransomMiddleware(metering_late(server, meter)[0], transom)) as url:
        assert Conversation(url, model, "any", "chat", stream=True).say("Hi").text == "Answer 1."
        assert cancelled.wait(20)


@pytest.mark.parametrize("begun", [False, True], ids=["before the headers", "in the stream"])
def test_a_client_that_leaves_cancels_the_call(host, model, reports, begun, no_traceback):
    body, url = json.dumps(CHAT | {"stream": begun}), urlsplit(host.url)
    model.queue(lambda request: Raw([*map(sse, model.events(request, Reply("Hello"))[: 2 * begun]), 3600.0]))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\nx-api-key: {model.key}\r\ncontent-length: {len(body)}"
    with socket.create_connection((url.hostname, url.port), timeout=30) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_for(lambda: model.requests)
        if begun:
            with connection.makefile("rb") as lines:
                assert any(b"Hel" in line for line in lines)
        assert not model.requests[0].abandoned
    wait_for(lambda: model.requests[0].abandoned and reports, 20)
    assert [(report.status, report.delivered) for report in reports] == [(200 if begun else 499, False)]


@pytest.mark.parametrize("place", ["around a mount", "in a mount", "under a root path"])
def test_a_prefix_is_kept_in_every_inner_call(server, transom, model, reports, place, monkeypatch, no_traceback):
    inner, prefix, options = model_app(server.url), "/team a", {}
    if place == "under a root path":
        app, prefix, options = TransomMiddleware(inner, transom), "", {"root_path": "/behind"}
    else:
        mount = Mount(prefix, TransomMiddleware(inner, transom) if place == "in a mount" else inner)
        app = Starlette(routes=[mount], lifespan=inner.router.lifespan_context)
        app = app if place == "in a mount" else TransomMiddleware(app, transom)
    monkeypatch.setitem(server.listed, "listed-below", 3500)
    model.queue(calls("get_context_remaining"), "Hello.")
    with serving(app, **options) as url:
        assert Conversation(url + prefix, model, "listed-below", "chat").say("Hi").text == "Hello."
    assert [(report.calls, report.context_window) for report in reports] == [(2, 3500)]


def test_the_apps_lifespan_runs_and_the_store_is_written_by_its_end(server, model, tmp_path, monkeypatch):
    monkeypatch.setattr("transom.store.store._WRITE_DELAY", 3600)
    monkeypatch.setattr("transom.store.store._CHECK_SECONDS", 3600)
    sessions = []

    def note(request):
        sessions.append(request.state.session)
        return JSONResponse(request.state.session.closed)

    inner = model_app(server.url, routes=[Route("/session", note)])
    app = TransomMiddleware(inner, context_window=4000, store=tmp_path / "db")
    with ExitStack() as stack:
        stack.enter_context(app.transom)
        with serving(app) as url:
            talk = Conversation(url, model, "any", "chat")
            talk.say("Hi")
            talk.say("More.")
            assert httpx2.get(f"{url}/session", verify=False, trust_env=False).json() is False
        assert sessions[0].closed
        store = stack.enter_context(closing(sqlite3.connect(tmp_path / "db")))
        assert store.execute("SELECT count(*) FROM steps").fetchall() == [(2,)]


def test_a_mistake_names_its_fix(transom):
    with pytest.raises(ValueError, match="Did you mean context_window"):
        TransomMiddleware(Starlette(), context_windw=4000)
    with pytest.raises(ValueError, match=r"store: .* Give this to Transom"):
        TransomMiddleware(Starlette(), transom, store="other.db")
