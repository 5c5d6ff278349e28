"""With no upstream named, each API goes to its own provider, and no key to another. Nothing here leaves loopback."""

import re
from contextlib import asynccontextmanager

import httpx2
import pytest

from tests.harness import APIS
from tests.plain import asking
from transom.cli.checks import examine
from transom.config.schema import Config
from transom.config.sources import Settings
from transom.errors import SetupError
from transom.server.app import App
from transom.upstream.http import Http
from transom.upstream.litellm.backend import Translated
from transom.upstream.router import Router

OPENAI, ANTHROPIC = "api.openai.com", "api.anthropic.com"
KEYS = {OPENAI: "sk-proj-dummy-0123456789", ANTHROPIC: "sk-ant-api03-dummy-0123456789"}
VERSION = {"anthropic-version": "2023-06-01"}


@pytest.fixture(autouse=True)
def sent(monkeypatch, server):
    """The host, path and key of each call. The scripted upstream gets it in that host's place."""
    calls, real = [], Http.call

    async def call(self, method, url, headers, body):
        host, path = re.fullmatch(r"https://([^/]+)(.*)", url).groups()
        given = dict(headers)
        calls.append((host, path, self.key or given.get("x-api-key") or given.get("authorization", "")[7:]))
        self._proxy = None
        return await real(self, method, server.url.removesuffix("/v1") + path, headers, body)

    async def translate(*_):
        pytest.fail("It was handed to LiteLLM.")

    monkeypatch.setattr(Http, "call", call)
    monkeypatch.setattr(Translated, "send", translate)
    return calls


@pytest.fixture
def settings(tmp_path):
    return lambda **config: Settings(Config.model_validate({"store": {"url": f"{tmp_path}/db"}, **config}), None, {})


@asynccontextmanager
async def serving(settings, **environment):
    app = App(settings, environment)
    async with (
        app.opened(),
        httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://127.0.0.1") as client,
    ):
        yield client


def bearer(key):
    return {"authorization": f"Bearer {key}"}


async def test_each_api_goes_to_its_provider_with_discovery_and_lists(settings, sent, api):
    host = ANTHROPIC if api == "messages" else OPENAI
    headers = {"x-api-key": KEYS[host], **VERSION} if api == "messages" else bearer(KEYS[host])
    for config in ({}, {"models": {"alias": {"model": "scripted"}}}):
        async with serving(settings(**config)) as client:
            assert (await client.post(APIS[api], json=asking(api), headers=headers)).status_code == 200
            assert any(path.startswith("/v1/models") for _, path, _ in sent)
            assert (await client.get("/v1/models", headers=headers)).json()["data"][0]["id"] == "scripted"
            if api == "messages":
                await client.post("/v1/messages/count_tokens", json=asking(api), headers=bearer(KEYS[host]))
    assert {(to, key) for to, _, key in sent} == {(host, KEYS[host])}


async def test_another_providers_key_goes_nowhere(settings, sent):
    models = {"alias": {"model": "scripted"}, "translated": {"litellm": True}}
    async with serving(settings(models=models)) as client:
        for path, body, key in [
            (APIS["chat"], asking("chat"), KEYS[ANTHROPIC]),
            (APIS["chat"], {"messages": 5}, KEYS[ANTHROPIC]),
            (APIS["responses"], asking("responses"), "sk-or-v1-dummy"),
            (APIS["messages"], asking("messages"), KEYS[OPENAI]),
            (APIS["messages"], asking("messages", "translated"), KEYS[ANTHROPIC]),
            ("/v1/embeddings", {"model": "e"}, "gsk_dummy"),
            ("/v1/models", None, KEYS[ANTHROPIC]),
        ]:
            answer = await client.request("POST" if body else "GET", path, json=body, headers=bearer(key))
            assert answer.status_code == 400 and "--upstream" in answer.text and key not in answer.text
    assert not sent


@pytest.mark.parametrize(
    ("variable", "key", "owner"), [("KEY", KEYS[ANTHROPIC], ANTHROPIC), ("OPENAI_API_KEY", "of-no-known-form", OPENAI)]
)
async def test_a_held_key_goes_only_to_its_provider(settings, sent, variable, key, owner):
    async with serving(settings(upstream={"api_key_env": variable}), **{variable: key}) as client:
        for api in APIS:
            await client.post(APIS[api], json=asking(api), headers=bearer("the-clients"))
    assert {(to, used) for to, _, used in sent} == {(host, key if host == owner else "the-clients") for host in KEYS}


@pytest.mark.parametrize(("variable", "key"), [("MISTRAL_API_KEY", "dummy"), ("OPENAI_API_KEY", "sk-or-v1-dummy")])
def test_a_held_key_of_another_provider_needs_a_url(settings, variable, key):
    with pytest.raises(SetupError, match="--upstream"):
        Router(settings(upstream={"api_key_env": variable}), {variable: key})


async def test_doctor_gives_each_provider_its_own_key(settings, sent, api):
    host = ANTHROPIC if api == "messages" else OPENAI
    environment = {"OPENAI_API_KEY": KEYS[OPENAI], "ANTHROPIC_API_KEY": KEYS[ANTHROPIC]}
    elsewhere = dict.fromkeys(("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"), "https://models.test/v1")
    for more, key in ({}, KEYS[host]), (elsewhere, ""):
        sent.clear()
        assert [finding async for finding in examine(settings(), environment | more, "scripted", api, None)]
        assert {(to, used) for to, _, used in sent} == {(host, key)} and sent[-1][1] == APIS[api]
