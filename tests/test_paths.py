"""Whatever path, encoding or protocol a client comes with, its request is managed and reaches the right place."""

import hashlib
import http.client
import json
import socket
from contextlib import asynccontextmanager, closing

import httpx2
import openai
import pytest

from tests.harness import APIS, Server, calls, profile
from tests.plain import asking, call
from transom.asgi.incoming import zstd
from transom.config.schema import Config, Upstream
from transom.config.sources import Settings, load_settings
from transom.errors import SetupError
from transom.server.app import App
from transom.server.connection import Upgrades
from transom.upstream.http import Http

MODEL = profile(context_window=8000).name
HELD, NARROW = "held-key-0123456789", "tk-narrow-0123456789"
KEYS = {"narrow": {"sha256": hashlib.sha256(NARROW.encode()).hexdigest(), "models": ["allowed-*"]}}
OFFER = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABkAAQAoAAAAAIAAAAA"}


class Anywhere(Server):
    """Serves the APIs under any path, and records the path and the headers of all but the list of models."""

    def __init__(self):
        super().__init__()
        self.seen = []

    async def _handle(self, http):
        if not http.path.endswith("/models"):
            self.seen.append((http.raw_path, {name.lower(): value for name, value in http.headers.items()}))
        usual = [path for path in APIS.values() if http.path.endswith(path[3:]) and "/threads/" not in http.path]
        return await super()._handle(http.clone(rel_url=usual[0]) if usual else http)

    @property
    def paths(self):
        return [path for path, _ in self.seen]


@pytest.fixture
def upstream():
    with Anywhere() as server:
        yield server


@pytest.fixture
def before(upstream, tmp_path, no_traceback):
    """A Transom whose upstream has this path, and a client of it."""

    @asynccontextmanager
    async def before(path, config=None, **more):
        tables = {
            "store": {"url": f"{tmp_path}/db"},
            "budget": {"context_window": 8000},
            "upstream": {"url": upstream.url.removesuffix("/v1") + path, **more},
        }
        app = App(Settings(Config.model_validate(tables | (config or {})), None, {}), {"HELD": HELD})
        transport = httpx2.ASGITransport(app)
        async with app.opened(), httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            yield client

    return before


def azure(client, key="azure-key", **options):
    return openai.AsyncAzureOpenAI(
        azure_endpoint="http://127.0.0.1", api_key=key, api_version="2025-04-01", http_client=client, **options
    )


async def test_the_apis_are_managed_under_any_path(before, upstream, api):
    ending = APIS[api].removeprefix("/v1")
    async with before("/llm/v1") as client:
        for prefix in ("", "/api/v1", "/openai", "/openai/v1", "/backend-api/codex", "/anthropic/v1"):
            answer = await client.post(prefix + ending, json=asking(api))
            assert answer.headers["x-transom-window"] == "1" and upstream.paths[-1] == f"/llm/v1{ending}", prefix


@pytest.mark.parametrize(
    ("base", "asked", "reached"),
    [
        ("", "/chat/completions", "/v1/chat/completions"),
        ("", "/anthropic/v1/messages", "/anthropic/v1/messages"),
        ("/api", "/api/v1/responses", "/api/v1/responses"),
        ("/v1", "/v1/account/gateway/chat/completions", "/v1/account/gateway/chat/completions"),
        ("/backend-api/codex", "/v1/responses", "/backend-api/codex/responses"),
    ],
)
async def test_a_url_with_no_version_leaves_the_path_to_the_client(before, upstream, base, asked, reached):
    async with before(base) as client:
        answer = await client.post(asked, json=asking(next(api for api in APIS if asked.endswith(APIS[api][3:]))))
    assert answer.headers["x-transom-window"] == "1" and upstream.paths == [reached]


@pytest.mark.parametrize(
    ("base", "reached", "header"),
    [
        ("", "/openai/deployments/real/chat/completions?api-version=2025-04-01", "api-key"),
        ("/gateway/openai", "/gateway/openai/deployments/real/chat/completions?api-version=2025-04-01", "api-key"),
        ("/openai/deployments/one?api-version=1", "/openai/deployments/one/chat/completions?api-version=1", "api-key"),
        ("/v1", "/v1/chat/completions", "authorization"),
    ],
)
async def test_azures_client_is_routed_by_its_deployment(before, upstream, base, reached, header):
    upstream.default.queue(calls("get_context_remaining"), "Hello.")
    async with before(base, {"models": {"prod": {"model": "real"}}}) as client:
        reply = await azure(client, azure_deployment="prod").chat.completions.create(**asking("chat", "ignored"))
    assert reply.choices[0].message.content == "Hello." and upstream.paths == [reached] * 2
    assert all(headers[header].endswith("azure-key") for _, headers in upstream.seen)
    assert [request.body["model"] for request in upstream.default.requests] == ["real"] * 2


async def test_the_window_is_asked_for_with_an_azure_clients_key(before, upstream):
    upstream.listed["prod"] = 5000
    async with before("/v1", {"budget": {}}) as client:
        reply = await azure(client).chat.completions.with_raw_response.create(**asking("chat", "prod"))
    assert int(reply.headers["x-transom-tokens-left"]) < 5000
    assert [headers.get("authorization") for _, _, headers, _ in upstream.other_requests] == ["Bearer azure-key"]


async def test_a_deployment_needs_no_model_in_the_body(before, upstream):
    async with before("/v1") as client:
        for headers in ({}, {"x-transom": "off"}):
            body = {"messages": asking("chat")["messages"]}
            await client.post("/openai/deployments/prod/chat/completions", json=body, headers=headers)
    assert [request.body["model"] for request in upstream.default.requests] == ["prod"] * 2


async def test_other_paths_reach_their_place(before, upstream):
    places = {
        "/api/tags": "/llm/api/tags",
        "/key/info?key=a%20b": "/llm/key/info?key=a%20b",
        "/": "/llm/",
        "/embeddings": "/llm/v1/embeddings",
        "/files/f1": "/llm/v1/files/f1",
        "/v1/threads/t1/messages": "/llm/v1/threads/t1/messages",
        "/openai/deployments/e/embeddings?api-version=1": "/llm/v1/embeddings",
    }
    async with before("/llm/v1") as client:
        for path in places:
            answer = await client.post(path, json={"role": "user", "content": "Hi"})
            assert "No route" in answer.text and "x-transom-window" not in answer.headers
        for path in ("/healthz", "/metrics", "/ui", "/ui/nothing", "/api/%2e%2e/secret"):
            await client.get(path)
    assert upstream.paths == list(places.values())


async def test_ollamas_chat_follows_the_servers_root(before, upstream):
    async with before("/llm/v1") as client:
        for path in ("/api/chat", "/api/chat/", "/ollama/api/chat"):
            await client.post(path, json=asking("chat"))
    async with before("", {"keys": KEYS}, api_key_env="HELD") as client:
        await client.post("/admin/api/chat", json=asking("chat", "allowed-1"), headers={"api-key": NARROW})
    chats = [path for path in upstream.paths if path.endswith("/chat")]
    assert chats == ["/llm/api/chat", "/llm/api/chat", "/llm/ollama/api/chat", "/api/chat"]


async def test_no_other_servers_path_goes_to_a_default_upstream(tmp_path, monkeypatch):
    async def refuse(*_):
        pytest.fail("It was sent.")

    monkeypatch.setattr(Http, "call", refuse)
    app = App(Settings(Config.model_validate({"store": {"url": f"{tmp_path}/db"}}), None, {}), {})
    async with app.opened(), httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://127.0.0.1") as c:
        for path in (
            "/props",
            "/openai/deployments/a/chat/completions",
            "/api/v1/chat/completions",
            "/openai/files",
        ):
            assert (await c.post(path, json=asking("chat"))).json()["error"]["code"] == "upstream_not_named"
        for path in ("/api/chat", "/api/generate", "/api/blobs/sha256:00"):
            assert "--upstream" in (await c.post(path, json=asking("chat"))).json()["error"]


async def test_a_keys_limits_hold_on_every_path(before, upstream):
    allowed, other = asking("chat", "allowed-1"), asking("chat", "other")
    async with before("", {"keys": KEYS}, api_key_env="HELD") as client:
        for path, body, status in [
            ("/openai/deployments/other/chat/completions", allowed, 403),
            ("/gateway/openai/deployments/other/chat/completions", allowed, 403),
            ("/openai/deployments/other/embeddings", {"model": "allowed-1", "input": "x"}, 403),
            ("/openai/deployments/allowed-1/chat/completions", {**allowed, "models": ["other"]}, 403),
            ("/openai/deployments/allowed-1/chat/completions?model=other", allowed, 403),
            ("/openai/deployments/allowed-1/%2e%2e/other/chat/completions", allowed, 400),
            ("/openai/deployments/allowed-1/images/generations", {}, 403),
            ("/openai/responses", asking("responses", "allowed-1", background=True), 403),
            ("/chat/completions", other, 403),
            ("/api/v1/chat/completions", other, 403),
            ("/v1/other/chat/completions", allowed, 403),
            ("/api/chat", other, 403),
            ("/api/generate", allowed, 403),
            ("/api/blobs/sha256:00", allowed, 403),
            ("/key/generate", allowed, 403),
            ("/files", allowed, 403),
        ]:
            assert (await client.post(path, json=body)).status_code == 401, path
            assert (await client.post(path, json=body, headers={"api-key": NARROW})).status_code == status, path
        assert not upstream.seen
        client.headers["api-key"] = NARROW
        page = await client.post("/chat/completions", json=allowed, headers={"origin": "http://page.test"})
        assert page.status_code == 403 and not upstream.seen
        await client.post("/engines/other/chat/completions", json=allowed)
        await client.post("/openai/deployments/allowed-1/chat/completions", json=other)
    assert upstream.paths == ["/v1/chat/completions", "/openai/deployments/allowed-1/chat/completions"]
    assert [request.body["model"] for request in upstream.default.requests] == ["allowed-1"] * 2
    assert NARROW not in str(upstream.seen)


@pytest.mark.parametrize(
    ("base", "settings", "expected"),
    [
        ("/openai/deployments/one", {"api_key_env": "HELD"}, {"api-key": HELD}),
        ("/v1", {"api_key_env": "HELD", "api_key_header": "X-Gateway-Key"}, {"x-gateway-key": HELD}),
        ("/v1", {"api_key_header": "api-key"}, {"api-key": "own"}),
    ],
)
async def test_the_key_goes_in_the_header_that_the_upstream_needs(before, upstream, base, settings, expected):
    async with before(base, **settings) as client:
        await client.post(APIS["chat"], json=asking("chat"), headers={"authorization": "Bearer own"})
    assert {name: value for name, value in upstream.seen[0][1].items() if "key" in name or "auth" in name} == expected


async def test_a_clients_own_key_in_that_header_is_a_key_like_any_other(before, upstream):
    with Server() as other:
        config = {"budget": {}, "upstreams": {"other": {"url": other.url}}}
        async with before("/v1", config, api_key_header="x-gateway-key") as client:
            for key in ("one", "two"):
                client.headers.update({"authorization": "Bearer unused", "x-gateway-key": key})
                await client.post(APIS["chat"], json=asking("chat"))
            await client.get("/v1/models")
    # The window is asked for once for each tenant, with its key.
    assert {headers["x-gateway-key"] for _, _, headers, _ in upstream.other_requests} == {"one", "two"}
    assert [headers.get("x-gateway-key") for _, _, headers, _ in other.other_requests] == [None]


async def test_a_passed_route_keeps_its_escapes(before, upstream):
    native = "/bedrock/model/arn%3Aaws%3Abedrock%3Aprofile%2Fone/converse"
    paths = {
        native: native,
        "/v1/models/maker%2Fname": "/v1/models/maker%2Fname",
        "/v1/models/maker/name": "/v1/models/maker/name",
        "/files/a%2Fb%20c/content/": "/v1/files/a%2Fb%20c/content",
        "/v1%2Ffiles/one": "/v1/files/one",
    }
    async with before("/v1") as client:
        for path in paths:
            await client.get(path)
    assert upstream.paths == [*paths.values()]


@pytest.mark.parametrize("path", ["", "/openai", "/openai/v1"])
def test_azures_host_has_its_api_under_openai(path):
    assert Upstream(url=f"https://a.openai.azure.com{path}").base_url == "https://a.openai.azure.com/openai/v1"


def test_codexs_name_in_a_variable_is_refused():
    with pytest.raises(SetupError, match=r"Use TRANSOM_FALLBACK_BUFFER\."):
        load_settings(None, {}, {"TRANSOM_AUTO_COMPACT_FALLBACK_BUFFER_TOKENS": "1"})


async def test_zstd_is_read_under_the_size_limit(before, upstream):
    body, large = (json.dumps(asking("responses", text=text)).encode() for text in ("Hello", "a " * 50_000))
    async with before("/v1", {"server": {"max_body_bytes": 50_000}}) as client:
        for packed, status in [
            (zstd.compress(body), 200),
            (zstd.compress(body[:20]) + zstd.compress(body[20:]), 200),
            (zstd.compress(large), 413),
            (zstd.compress(large[:40_000]) * 2, 413),
            (zstd.compress(body)[:-5], 400),
            (body, 400),
        ]:
            answer = await client.post(APIS["responses"], content=packed, headers={"content-encoding": "zstd"})
            assert answer.status_code == status
    assert [request.last.text for request in upstream.default.requests] == ["Hello"] * 2
    assert "content-encoding" not in upstream.seen[0][1]


def test_an_offer_of_http2_is_declined_and_the_body_is_kept(proxy, server):
    model, body = server.model(), json.dumps(asking("chat", MODEL)).encode()
    with closing(http.client.HTTPConnection("127.0.0.1", proxy.port, timeout=60)) as connection:
        connection.connect()
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for offer, sent in ((OFFER, body), ({}, body), (OFFER, iter([body[:9], body[9:]]))):
            connection.request("POST", APIS["chat"], sent, {"authorization": f"Bearer {model.key}", **offer})
            with connection.getresponse() as answer:
                assert (answer.status, answer.version) == (200, 11) and answer.read()
    assert [request.last.text for request in model.requests] == ["Hello"] * 3
    assert not [name for request in model.requests for name in request.headers if "upgrade" in name or "http2" in name]
    assert call(proxy, "responses", headers={"connection": "upgrade", "upgrade": "websocket"}).status == 426


def test_only_a_head_loses_its_upgrade_wherever_it_is_split():
    body = b"\r\nUpgrade: h2c\r\nConnection: upgrade\r\n\r\n"
    sent = b"POST / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    upgrades = Upgrades()
    for at in range(1, len(sent)):
        passed = upgrades.declined(sent[:at]) + upgrades.declined(sent[at:])
        assert passed == sent.replace(b"\nUpgrade:", b"\nx-transom-declined-upgrade:", 1), at
