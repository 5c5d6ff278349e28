"""Requests, keys and files go only where they were meant to."""

import hashlib
import json
import sqlite3
import subprocess
import sys

import pytest

from tests.harness import Error, Proxy, Raw, Reply, Server
from tests.plain import asking, call
from transom.config.schema import Config
from transom.config.sources import Settings
from transom.errors import SetupError
from transom.server.guards import check_exposure
from transom.upstream.http import Nowhere
from transom.upstream.router import Router

KEY, UPSTREAM_KEY = "tk-narrow-5d41402abc4b2a76", "sk-operator-7d793037a0760186"


@pytest.fixture(scope="module")
def cloud():
    with Server() as cloud:
        yield cloud


@pytest.fixture(scope="module")
def team(server, cloud, tmp_path_factory):
    config = {
        "upstream": {"api_key_env": "UPSTREAM_KEY"},
        "upstreams": {"cloud": {"url": cloud.url}},
        "models": {"ears": {"upstream": "cloud", "model": "whisper-1"}},
        "keys": {
            "narrow": {"key_env": "KEY", "models": ["scripted"]},
            "wide": {"sha256": hashlib.sha256(b"w").hexdigest()},
        },
        "server": {"passthrough_routes": ["audio", "embeddings"]},
        "rollout": {"limit_tokens": 1000},
    }
    with Proxy(
        server.url, tmp_path_factory.mktemp("team"), config, env={"KEY": KEY, "UPSTREAM_KEY": UPSTREAM_KEY}
    ) as proxy:
        yield proxy


@pytest.fixture
def model(server):
    return server.model(key=UPSTREAM_KEY)


@pytest.mark.parametrize("path", ["/v1/chat/completions?model=other", "/v1/embeddings?Model=other"])
def test_a_query_cannot_name_another_model(team, model, path):
    assert call(team, path, asking("chat"), KEY).status == 403
    assert not model.requests


def test_a_clients_account_does_not_go_with_the_operators_key(team, model):
    assert call(team, "chat", asking("chat"), KEY, {"openai-project": "proj_1"}).status == 200
    assert "openai-project" not in model.requests[0].headers


def test_a_key_is_hidden_in_an_error_inside_a_200_but_not_in_a_reply(team, model):
    model.queue(Raw([f'data: {{"error": {{"message": "Bad key {UPSTREAM_KEY}"}}}}\n\n']), f"KEY={UPSTREAM_KEY}")
    assert b"Bad key ***" in call(team, "chat", asking("chat", stream=True), KEY).body
    assert UPSTREAM_KEY.encode() in call(team, "chat", asking("chat"), KEY).body


def test_a_redirect_is_neither_followed_nor_passed_on(team, model, cloud):
    model.queue(Error(308, "Moved.", {"location": f"{cloud.url}/chat/completions"}))
    answer = call(team, "chat", asking("chat"), KEY)
    assert (answer.status, answer.headers["location"], cloud.default.requests) == (502, None, [])


def test_a_form_goes_to_its_models_upstream(team, cloud):
    form = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nears\r\n--b--\r\n'
    call(team, "/v1/audio/transcriptions", form, "w", {"content-type": "multipart/form-data; boundary=b"})
    assert cloud.other_requests[-1][3] == form.replace(b"ears", b"whisper-1")


def test_unmanaged_requests_share_a_rollout_only_by_a_header(team, model):
    model.script = lambda request: Reply("Hello.", usage=(600, 5))

    def statuses(**headers):
        return [call(team, "chat", asking("chat"), KEY, {"x-transom": "off", **headers}).status for _ in range(3)]

    assert statuses() == [200, 200, 200]
    assert statuses(**{"x-transom-rollout": "job"}) == [200, 200, 429]


def test_what_cannot_be_read_gets_around_no_limit_of_a_key(team, model, server):
    unread, seen = {"messages": [{"content": "No role."}, 5]}, len(server.other_requests)
    for body in (asking("chat", "other") | unread, asking("chat", ["other"]), asking("chat", "other", tools=5)):
        assert call(team, "chat", body, KEY).status == 403
    not_json = json.dumps(asking("chat", "other", temperature=float("nan"))).encode()
    assert [call(team, "chat", not_json, key).status for key in (KEY, "w")] == [400, 400]
    assert not model.requests and len(server.other_requests) == seen

    model.script = lambda request: Reply("Hello.", usage=(600, 5))
    odd, headers = asking("chat", store=[]), {"x-transom-rollout": "odd"}
    assert [call(team, "chat", odd, KEY, headers).status for _ in range(3)] == [200, 200, 429]


def test_another_tenants_response_is_not_found(team, model):
    theirs = call(team, "responses", asking("responses"), KEY).json()["id"]
    body = asking("responses", previous_response_id=theirs)
    for odd in ({}, {"input": [5]}, {"tools": 5}, {"truncation": "auto"}, {"previous_response_id": [theirs]}):
        for headers in ({}, {"x-transom": "off"}):
            answer = call(team, "responses", body | odd, "w", headers)
            assert (answer.status, answer.json()["error"]["code"]) == (404, "previous_response_not_found")
    assert len(model.requests) == 1
    assert call(team, "responses", body, KEY).status == 200


def test_a_broken_round_spends_from_its_rollout(team, model):
    model.queue(*[Raw(['data: {"choices": [{"index": 0, "delta": {"content": "He"}}]}\n\n'], abort=True)] * 3)
    body = asking("chat", text="word " * 300, stream=True)
    assert [call(team, "chat", body, KEY, {"x-transom-rollout": "broken"}).status for _ in range(3)] == [200, 200, 429]


@pytest.mark.parametrize(
    "config", [{"upstreams": {"local": {"url": "http://127.0.0.1:9"}}}, {"models": {"c": {"litellm": "anthropic/c"}}}]
)
def test_openai_is_no_default_beside_another_provider(config):
    assert isinstance(Router(Settings(Config.model_validate(config), None, {}), {}).target("typo").backend, Nowhere)


@pytest.mark.parametrize(
    "config",
    [
        {"models": {"t": {"litellm": True, "litellm_options": {"api_key": "k"}}}},
        {"upstream": {"url": "http://127.0.0.1:9/v1?key=k"}},
    ],
)
def test_a_key_held_in_any_form_forbids_an_open_relay(config):
    with pytest.raises(SetupError, match=r"\[keys\]"):
        check_exposure(Config.model_validate({**config, "server": {"host": "0.0.0.0"}}))


def test_another_programs_database_is_left_as_it_was(tmp_path):
    path = tmp_path / "other.db"
    sqlite3.connect(path).executescript("CREATE TABLE recipes (name)").connection.close()
    before = path.read_bytes(), path.stat().st_mode
    done = subprocess.run([sys.executable, "-m", "transom", "show", "--store", path], capture_output=True, text=True)
    assert (done.returncode, "another program's database" in done.stderr) == (2, True)
    assert (path.read_bytes(), path.stat().st_mode) == before


@pytest.mark.parametrize("route", [True, "anthropic/c"])
def test_a_translated_route_does_not_start_on_an_old_litellm(monkeypatch, route):
    def router(installed, **models):
        monkeypatch.setattr("transom.upstream.litellm.library.version", lambda _: installed)
        return Router(Settings(Config.model_validate({"models": models}), None, {}), {})

    assert router("1.108.22", plain={}) and router("1.115.0", c={"litellm": route})
    with pytest.raises(SetupError, match=r"models.\"c\".litellm: .* 1\.99\.3 .* pip install 'litellm>=1\.115'"):
        router("1.99.3", c={"litellm": route})
