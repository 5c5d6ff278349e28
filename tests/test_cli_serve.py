"""`transom serve` as a daemon, and its way to the upstreams."""

import os
import plistlib
import re
import shutil
import signal
import socket
import subprocess

import httpx2
import psutil
import pytest

from tests.cli import ROOT, TRANSOM, environment, is_up, transom, wait_for
from tests.harness import Raw, Reply, Server, check_no_traceback, free_port, sse
from tests.relays import Relay, make_certificate

HELLO = [{"role": "user", "content": "Hello."}]


@pytest.fixture
def http():
    with httpx2.Client(trust_env=False, verify=False, timeout=60) as client:
        yield client


def chat(http, proxy, model, key="none"):
    body = {"model": model, "messages": HELLO}
    return http.post(f"{proxy.url}/v1/chat/completions", json=body, headers={"authorization": f"Bearer {key}"})


def test_what_stops_start_up_is_named_with_its_fix(server, tmp_path):
    serve = "serve", "--upstream", server.url, "--store", tmp_path / "store.db"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert re.match(f"transom: Port {port} .* in use.*--port", transom(*serve, "--port", port, status=2).stderr)
    unset = {"TRANSOM_UPSTREAM_API_KEY_ENV": "NO_SUCH_VARIABLE"}
    assert "upstream.api_key_env" in transom(*serve, "--port", 0, env=unset, status=2).stderr


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_sigterm_lets_a_stream_finish(launch, server, http, workers):
    proxy, model = launch(args=["--workers", workers]), server.model()
    wait_for(lambda: proxy.log.count("Listening") == workers)
    children = psutil.Process(proxy.process.pid).children()
    for _ in range(6):
        http.post(f"{proxy.url}/v1/chat/completions", json={"model": "m" * 600}, headers={"connection": "close"})
    wait_for(lambda: 'transom_requests_total{api="chat",status="400"} 6.0' in http.get(f"{proxy.url}/metrics").text)

    def slowly(request):
        events = [sse(event) for event in model.events(request, Reply("One two three four five six."))]
        return Raw([*events[:3], 1.0, *events[3:]])

    model.queue(slowly)
    body, headers = {"model": "m", "messages": HELLO, "stream": True}, {"authorization": f"Bearer {model.key}"}
    with http.stream("POST", f"{proxy.url}/v1/chat/completions", json=body, headers=headers) as response:
        # To every process, as a signal to the group or a service manager's would go.
        for process in (*children, proxy.process):
            process.send_signal(signal.SIGTERM)
        text = response.read().decode()
    assert "".join(re.findall(r'"content": ?"(.*?)"', text)) == "One two three four five six."
    assert text.endswith("data: [DONE]\n\n")
    assert proxy.process.wait(30) == 0
    assert not is_up(proxy.url)
    wait_for(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
    check_no_traceback(proxy.log)


def test_models_are_routed_to_their_upstreams_and_listed_together(launch, server, http):
    with Server() as cloud:
        cloud.listed = {"big-1": 50_000, "big-2": 60_000, "not-routed": 1}
        paid = cloud.model()
        config = {
            "upstreams": {
                "cloud": {"url": cloud.url.removesuffix("v1"), "api_key_env": "CLOUD_KEY"},
                "down": {"url": f"http://127.0.0.1:{free_port()}"},
            },
            "models": {"big-*": {"upstream": "cloud"}, "smart": {"upstream": "cloud", "model": "big-2"}},
        }
        proxy, local = launch(config, env={"CLOUD_KEY": paid.key}), server.model()
        replies = [chat(http, proxy, name, local.key) for name in ("scripted", "big-1", "smart")]
        listed = {entry["id"]: entry for entry in http.get(f"{proxy.url}/v1/models").json()["data"]}

    assert [request.body["model"] for request in local.requests] == ["scripted"]
    assert [request.body["model"] for request in paid.requests] == ["big-1", "big-2"]
    assert all(local.key not in str(request.headers) for request in paid.requests)
    assert 49_000 < int(replies[2].headers["x-transom-tokens-left"]) < 60_000
    assert {"scripted", "big-1", "big-2", "smart"} <= set(listed)
    assert not {"not-routed", "big-*"} & set(listed)
    assert listed["smart"]["max_model_len"] == 60_000


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_proxy_and_certificate_variables_are_honoured(launch, server, http, tmp_path, variable):
    """`models.test` has no address: only the test's proxy can take a request for it anywhere."""
    port = httpx2.URL(server.url).port
    trusted, unknown = make_certificate(tmp_path / "trusted"), make_certificate(tmp_path / "unknown")
    with Relay(port, trusted) as tls, Relay(port, unknown) as stranger, Relay(tls.port, tunnels=True) as tunnel:
        urls = {
            "direct": f"https://127.0.0.1:{tls.port}",
            "stranger": f"https://127.0.0.1:{stranger.port}",
            "tunnelled": "https://models.test/v1",
        }
        config = {
            "upstreams": {name: {"url": url} for name, url in urls.items()},
            "models": {name: {"upstream": name, "context_window": 9000} for name in urls},
        }
        env = {variable: str(trusted), "HTTPS_PROXY": f"http://user:secret@127.0.0.1:{tunnel.port}"}
        proxy = launch(config, env=env)
        replies = {name: chat(http, proxy, name) for name in urls}

    assert [reply.status_code for reply in replies.values()] == [200, 502, 200]
    assert "SSL_CERT_FILE" in replies["stranger"].text
    [asked] = tunnel.heads
    assert asked.startswith("CONNECT models.test:443 ")
    assert "Basic dXNlcjpzZWNyZXQ=" in asked
    assert "secret" not in proxy.log


@pytest.fixture
def home(tmp_path):
    (tmp_path / ".local/bin").mkdir(parents=True)
    (tmp_path / ".local/bin/transom").symlink_to(TRANSOM)
    return tmp_path


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(home):
    command = ["systemd-analyze", "--user", "verify", ROOT / "config/transom.service"]
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "XDG_RUNTIME_DIR": str(home)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "transom.service" not in done.stderr


def test_the_launchd_agents_command_serves(home, server):
    port, folder = free_port(), home / ".config/transom"
    for needed in (folder, home / "Library/Logs"):
        needed.mkdir(parents=True)
    (folder / "transom.toml").write_text(f'[upstream]\nurl = "{server.url}"\n[store]\nurl = "~/store.db"')
    (folder / "env").write_text(f"TRANSOM_PORT={port}\n")
    agent = plistlib.loads((ROOT / "config/transom.plist").read_bytes())
    with subprocess.Popen(agent["ProgramArguments"], env=environment(HOME=str(home))) as process:
        try:
            wait_for(lambda: process.poll() is not None or is_up(f"http://127.0.0.1:{port}"))
        finally:
            process.terminate()
    assert process.returncode == 0
    assert f"Listening on http://127.0.0.1:{port}" in (home / "Library/Logs/transom.log").read_text()
