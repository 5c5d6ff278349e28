"""SIGHUP, with one worker. `tests/faults/test_reload.py` has several."""

import json
import socket

import pytest
import tomli_w

from tests import reloading
from tests.cli import ROOT
from tests.plain import asking, call
from transom import Config
from transom.config.sources import Settings, load_settings
from transom.server.reload import prepare_reload


@pytest.fixture(scope="module")
def running(server, tmp_path_factory):
    with reloading.Reloading(server, tmp_path_factory.mktemp("reload"), 1) as proxy:
        yield proxy


def test_keys_and_settings_change_under_an_open_stream(running):
    reloading.check_keys_and_settings_change_under_an_open_stream(running)


def test_a_bad_file_changes_nothing(running):
    reloading.check_a_bad_file_changes_nothing(running)


def test_what_takes_a_restart_is_named_and_the_rest_applies(running, server):
    server.model(key=reloading.HELD)
    fixed = {"server": {"host": "0.0.0.0", "cache_bytes": "1m"}, "store": {"retention_days": 1}}
    logged = running.reload(rollout={"limit_tokens": 0}, **fixed)
    assert "keep their old values: server.host, server.cache_bytes, store.retention_days." in logged
    assert running.ask("ann").status == 429
    assert call(running, "/healthz", headers={"host": "elsewhere.test"}).status == 403


def test_a_key_that_is_revoked_while_its_body_arrives(running, server):
    model, body = server.model(key=reloading.HELD), json.dumps(asking("chat")).encode()
    running.reload()
    head = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nx-api-key: key-ann\r\nexpect: 100-continue\r\n"
    with socket.create_connection(("127.0.0.1", running.port), 60) as client, client.makefile("rb") as answer:
        client.sendall(f"{head}content-length: {len(body)}\r\n\r\n".encode())
        assert b" 100 " in answer.readline() + answer.readline()
        running.reload(keys=reloading.keys("bob"))
        client.sendall(body)
        assert b" 401 " in answer.readline() and not model.requests


def test_a_new_host_in_the_file_does_not_excuse_an_open_relay(server, caplog):
    upstream = {"url": server.url}
    wanted = Settings(Config(upstream=upstream | {"api_key_env": "HELD"}), None, {})
    assert not prepare_reload(Config(upstream=upstream, server={"host": "0.0.0.0"}), lambda: wanted, {"HELD": "key"})
    assert "anyone could spend it" in caplog.text


def test_a_file_that_is_still_empty_does_not_turn_to_the_default_upstream(server, tmp_path, caplog):
    (file := tmp_path / "transom.toml").touch()
    assert not prepare_reload(Config(upstream={"url": server.url}), lambda: load_settings(file, {}, {}), {})
    assert "name no upstream" in caplog.text
    assert prepare_reload(Config(), lambda: load_settings(file, {}, {}), {})


def test_a_file_as_windows_saves_it(running, server):
    server.model(key=reloading.HELD)
    text = tomli_w.dumps(running.config | {"keys": reloading.keys("eve")})
    assert "Reloaded" in running.reload("\ufeff" + text.replace("\n", "\r\n"))
    assert (running.statuses("ann"), running.statuses("eve")) == ({401}, {200})


def test_systemd_can_reload():
    assert "\nExecReload=kill -HUP $MAINPID\n" in (ROOT / "config/transom.service").read_text()
