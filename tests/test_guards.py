"""No key, a wrong key, another tenant and a web page get nothing, and no key is written down."""

import hashlib
import json

import pytest

from tests.harness import APIS, Conversation, Error, Proxy, check_no_traceback, profile
from tests.harness.moves import use
from tests.plain import asking, call, eventually
from transom.config.schema import Config
from transom.errors import SetupError
from transom.server.guards import Guards, check_exposure

MODEL = profile("allowed-model", context_window=8000)
KEYS = {name: f"tk-{name}-{'0f3a' * 8}" for name in ("ann", "bob", "narrow", "admin")}
UPSTREAM_KEY = f"sk-upstream-{'77c1' * 8}"
WRONG = f"tk-ann-{'0f3a' * 7}0f3b"
PAGE = "http://page.test:3000"

MODEL_ROUTES = [
    *((path, asking(api, MODEL.name)) for api, path in APIS.items()),
    ("/v1/messages/count_tokens", asking("messages", MODEL.name)),
    ("/v1/v1/messages", asking("messages", MODEL.name)),
    ("/v1/chat/completions/", asking("chat", MODEL.name)),
    ("/v1/embeddings", {"model": MODEL.name, "input": "Hello"}),
]
API_ROUTES = [*MODEL_ROUTES, ("/v1/models", None), ("/v1/models/scripted", None), ("/v1/files", None)]
ADMIN_ROUTES = [("/metrics", None), ("/ui", None), ("/ui/api/conversations", None)]


def shape(path):
    return "messages" if "/messages" in path else "chat"


@pytest.fixture(scope="module")
def keyed(server, tmp_path_factory):
    keys = {name: {"sha256": hashlib.sha256(key.encode()).hexdigest()} for name, key in KEYS.items()}
    keys["ann"] = {"key_env": "ANN_KEY"}
    keys["narrow"]["models"], keys["admin"]["admin"] = ["allowed-*"], True
    config = {
        "keys": keys,
        "upstream": {"api_key_env": "UPSTREAM_KEY"},
        "server": {"allowed_origins": [PAGE], "allowed_hosts": ["transom.test"], "log_level": "debug"},
    }
    env = {"ANN_KEY": KEYS["ann"], "UPSTREAM_KEY": UPSTREAM_KEY}
    with Proxy(server.url, tmp_path_factory.mktemp("keyed"), config, env=env) as proxy:
        yield proxy


@pytest.fixture
def model(server):
    return server.model(8000, key=UPSTREAM_KEY)


@pytest.fixture
def nothing_goes_upstream(server, model):
    before = len(server.other_requests), len(server.default.requests)
    yield
    assert not model.requests and (len(server.other_requests), len(server.default.requests)) == before


class As:
    """The scripted model, reached with one of Transom's keys."""

    def __init__(self, key, model):
        self.key, self.requests, self.queue = key, model.requests, model.queue


def test_no_key_and_a_wrong_key_get_nothing(keyed, nothing_goes_upstream):
    offers = [{}, {"authorization": "Bearer "}, {"x-transom": "off"}, {"x-api-key": WRONG}]
    digest = hashlib.sha256(KEYS["bob"].encode()).hexdigest()
    offers += [{"authorization": f"Bearer {key}"} for key in (WRONG, KEYS["ann"][:-1], UPSTREAM_KEY, digest, "é")]
    for path, body in API_ROUTES:
        for headers in offers:
            answer = call(keyed, path, body, headers=headers)
            assert answer.status == 401 and "key" in answer.error(shape(path)), (path, headers)


def test_only_an_admin_reads_the_metrics_and_the_dashboard(keyed):
    for path, _ in ADMIN_ROUTES:
        statuses = [call(keyed, path, key=key).status for key in (None, WRONG, KEYS["ann"], KEYS["admin"])]
        assert statuses[:2] == [401, 401] and statuses[2] in (401, 403) and statuses[3] in (200, 307, 308), path


def test_health_needs_no_key(keyed):
    assert [call(keyed, path).json() for path in ("/healthz", "/readyz")] == [{"status": "ok"}] * 2


@pytest.mark.parametrize("header", ["authorization", "x-api-key"])
def test_the_upstream_gets_its_own_key_and_never_the_clients(keyed, server, model, api, header):
    value = f"Bearer {KEYS['bob']}" if header == "authorization" else KEYS["bob"]
    for more in ({}, {"x-transom": "off"}):
        assert call(keyed, api, asking(api, MODEL.name), headers={header: value, **more}).status == 200
    assert call(keyed, "/v1/models", headers={header: value}).status == 200
    for headers in [*(request.headers for request in model.requests), server.other_requests[-1][2]]:
        assert headers["authorization"] == f"Bearer {UPSTREAM_KEY}" and KEYS["bob"] not in str(headers)


def test_a_keys_models_hold_on_every_route(keyed, nothing_goes_upstream):
    for path, body in MODEL_ROUTES:
        unnamed = {name: value for name, value in body.items() if name != "model"}
        twice = json.dumps(body)[:-1].encode() + b', "model": "other"}'
        for bad in ({**body, "model": "other"}, unnamed, twice, {**body, "Model": "other"}, {**body, "models": ["x"]}):
            for headers in ({}, {"x-transom": "off"}):
                answer = call(keyed, path, bad, KEYS["narrow"], headers)
                assert answer.status == 403 and "may not" in answer.error(shape(path)), (path, bad)


def test_the_upstream_sees_only_the_model_that_was_checked(keyed, model, api):
    twice = b'{"model": "other", ' + json.dumps(asking(api, MODEL.name))[1:].encode()
    for headers in ({}, {"x-transom": "off"}):
        assert call(keyed, api, twice, KEYS["narrow"], headers).status == 200
        assert b'"other"' not in model.requests[-1].raw


def test_a_key_lists_only_its_models(keyed):
    assert [entry["id"] for entry in call(keyed, "/v1/models", key=KEYS["narrow"]).json()["data"]] == [MODEL.name]
    assert call(keyed, "/v1/models/scripted", key=KEYS["narrow"]).status == 404


def test_keys_do_not_open_what_the_upstream_holds(keyed, nothing_goes_upstream):
    for method, path, body in [
        ("GET", "/v1/files", None),
        ("GET", "/v1/responses/resp_1", None),
        ("GET", "/v1/chat/completions", None),
        ("GET", "/v1/models/../files", None),
        ("GET", "/v1/models/%2e%2e/files", None),
        ("GET", "/v1/models/%252e%252e/files", None),
        ("DELETE", "/v1/models/scripted", None),
        ("POST", "/v1/responses", asking("responses", conversation="conv_1")),
        ("POST", "/v1/responses", asking("responses", background=True)),
    ]:
        answer = call(keyed, path, body, KEYS["ann"], method=method)
        assert answer.status in (400, 403) and answer.error(), path
    assert call(keyed, "responses", asking("responses", previous_response_id="resp_1"), KEYS["ann"]).status == 404


def test_another_tenant_inherits_nothing(keyed, model, api):
    ann = Conversation(keyed.url, As(KEYS["ann"], model), MODEL.name, api, headers={"x-transom-session": api})
    use(ann, "context_notes", action="write", name="plan", text="Ann's secret")
    bob = ann.fork()
    bob.model = As(KEYS["bob"], model)
    assert "Ann's secret" not in use(bob, "context_notes", action="read", name="plan")
    assert all(b"Ann's secret" not in request.raw for request in bob.turns[0].requests)
    assert bob.turns[0].headers["x-transom-conversation"] != ann.turns[0].headers["x-transom-conversation"]
    assert "Ann's secret" in use(ann, "context_notes", action="read", name="plan")


def test_a_web_page_gets_nothing(keyed, proxy, nothing_goes_upstream):
    pages = [{"origin": origin} for origin in ("https://other.test", "null", "http://localhost.other.test", f"{PAGE}0")]
    pages += [{"host": "other.test"}, {"host": "localhost.other.test", "origin": "http://localhost.other.test"}]
    pages += [{"sec-fetch-site": "cross-site", "sec-fetch-dest": "image"}]
    for target in (keyed, proxy):
        for path, body in [*API_ROUTES, *ADMIN_ROUTES, ("/healthz", None), ("/readyz", None)]:
            for headers in pages:
                for method in (None, "OPTIONS"):
                    answer = call(target, path, body, KEYS["admin"], headers, method)
                    assert answer.status == 403 and b"allowed_" in answer.body, (path, headers)
                    assert "access-control-allow-origin" not in answer.headers


LOCAL_ORIGINS = ["app://obsidian.md", "tauri://localhost", "vscode-webview://1a2b", "file://", "http://localhost:3000"]
LOCAL_APPS = [{"origin": origin} for origin in (*LOCAL_ORIGINS, "http://127.0.0.1:1", "https://[::1]")]
LOCAL_APPS += [{"host": host} for host in ("host.docker.internal:11434", "desk.local", "172.17.0.1:11434")]


def test_local_apps_reach_the_model_while_transom_holds_no_key(proxy, server):
    key = server.model(8000).key
    for headers in LOCAL_APPS:
        for path, body in [("chat", asking("chat")), ("/api/chat", asking("chat")), ("/v1/models", None)]:
            answer = call(proxy, path, body, key, headers)
            assert (answer.status, answer.headers.get("access-control-allow-origin")) == (200, headers.get("origin"))
        if "origin" in headers:
            assert call(proxy, "/api/chat", headers=headers, method="OPTIONS").status == 204


def test_local_apps_reach_no_key_no_memory_and_none_of_transoms_own_pages(keyed, proxy, launch, nothing_goes_upstream):
    holding = launch({"upstream": {"api_key_env": "UPSTREAM_KEY"}}, env={"UPSTREAM_KEY": UPSTREAM_KEY})
    own_pages = [*ADMIN_ROUTES, ("/healthz", None), ("/readyz", None)]
    model_routes = [*API_ROUTES, ("/api/chat", asking("chat"))]
    guarded = [(holding, model_routes), (launch(args=["--remember", "tenant"]), model_routes)]
    for target, routes in (keyed, model_routes + own_pages), *guarded, (proxy, own_pages):
        for path, body in routes:
            for headers in LOCAL_APPS:
                for method in (None, "OPTIONS"):
                    answer = call(target, path, body, KEYS["admin"], headers, method)
                    assert answer.status == 403 and b"allowed_" in answer.body, (path, headers)
                    assert "access-control-allow-origin" not in answer.headers


def test_listed_origins_and_hosts_are_served(keyed, model):
    for headers in ({"origin": keyed.url}, {"host": "transom.test:80"}, {"host": "localhost"}, {"host": "[::1]:1"}):
        assert call(keyed, "chat", asking("chat"), KEYS["ann"], headers).status == 200
    asked = {"origin": PAGE, "access-control-request-headers": "authorization"}
    preflight = call(keyed, "chat", headers=asked, method="OPTIONS")
    assert (preflight.status, preflight.headers["access-control-allow-headers"]) == (204, "authorization")
    for key, status in (KEYS["ann"], 200), (None, 401):
        answer = call(keyed, "chat", asking("chat"), key, {"origin": PAGE})
        assert (answer.status, answer.headers["access-control-allow-origin"]) == (status, PAGE)


def test_no_key_is_written_down(keyed, proxy, server, model):
    own = server.model(8000)
    for target, key, scripted in (keyed, KEYS["ann"], model), (keyed, KEYS["bob"], model), (proxy, own.key, own):
        said = []
        for api in APIS:
            talk = Conversation(target.url, As(key, scripted), MODEL.name, api)
            use(talk, "context_notes", action="write", name="plan", text=f"Note on {api}")
            scripted.queue(Error(500, "Broken."))
            said += [call(target, api, body, key) for body in (asking(api), asking(api, "m" * 600))]
            said.append(call(target, api, asking(api), WRONG))
        said += [call(target, path, key=KEYS["admin"]) for path, _ in ADMIN_ROUTES]
        eventually(lambda: target.log.count('"status":400') >= 3)  # noqa: B023
        stored = b"".join(file.read_bytes() for file in target.store.parent.glob("store.db*"))
        assert b"Note on messages" in stored
        everything = stored + target.log.encode() + b"".join(bytes(answer.headers) + answer.body for answer in said)
        assert [secret for secret in (key, WRONG, UPSTREAM_KEY, KEYS["admin"]) if secret.encode() in everything] == []


def test_an_upstream_that_quotes_its_key_does_not_give_it_away(keyed, model, api):
    for headers in ({}, {"x-transom": "off"}):
        model.queue(Error(401, f"Incorrect API key provided: {UPSTREAM_KEY}"))
        answer = call(keyed, api, asking(api), KEYS["ann"], headers)
        assert "Incorrect API key" in answer.error(api) and UPSTREAM_KEY.encode() not in answer.body


def test_transom_refuses_to_be_an_open_relay(launch):
    with pytest.raises(RuntimeError, match=r"anyone could spend it.*\[keys\]") as refusal:
        launch({"upstream": {"api_key_env": "KEY"}}, ["--host", "0.0.0.0"], {"KEY": UPSTREAM_KEY})
    check_no_traceback(str(refusal.value))
    assert UPSTREAM_KEY not in str(refusal.value)


@pytest.mark.parametrize(
    "holder",
    [
        {"upstream": {"api_key_env": "KEY"}},
        {"upstreams": {"cloud": {"url": "http://127.0.0.1:1", "api_key_env": "KEY"}}},
        {"models": {"m": {"litellm": "anthropic/m"}}},
    ],
)
def test_any_key_that_transom_holds_needs_keys_beyond_loopback(holder):
    beyond = {"server": {"host": "::"}, **holder}
    with pytest.raises(SetupError, match="anyone could spend it"):
        check_exposure(Config.model_validate(beyond))
    check_exposure(Config.model_validate({**beyond, "keys": {"a": {"sha256": "0" * 64}}}))
    check_exposure(Config.model_validate(holder))


def test_a_key_whose_variable_is_empty_stops_start_up():
    with pytest.raises(SetupError, match=r"keys\.a\.key_env"):
        Guards(Config.model_validate({"keys": {"a": {"key_env": "A"}}}), {"A": " "})
