"""`transom ui` when no server has the store. test_dashboard.py has it before a server that does."""

import asyncio
import json
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx2
import psutil
import pytest

from tests.cli import TRANSOM, environment, transom
from tests.harness import check_no_traceback, free_port, words
from tests.stores import FORMATS, contents, restore
from tests.test_cli_run import CHAT


@contextmanager
def viewing(*flags, **env):
    """Yields a client that has opened the printed address, and the process. It stops it as it is told to."""
    command = [TRANSOM, "ui", *map(str, flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}

    def take_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, env=environment(**env), text=True, preexec_fn=take_ctrl_c, **pipes) as process:
        try:
            address = process.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:"), process.stderr.read()
            options = {"verify": False, "trust_env": False, "timeout": 60}
            with httpx2.Client(base_url=address.partition("/ui")[0], **options) as http:
                assert "<html" in http.get(address, follow_redirects=True).text
                yield http, process
            process.send_signal(signal.SIGINT)
            said = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 0 and "Press Ctrl-C to stop it." in said
    check_no_traceback(said)


@pytest.fixture
def older_store(tmp_path):
    asyncio.run(restore(str(tmp_path / "old.db"), json.loads((FORMATS / "2.json").read_text())))
    return tmp_path / "old.db"


def test_after_a_run_its_last_line_and_show_and_the_dashboard_agree(server, tmp_path):
    model, store = server.model(), tmp_path / "my store.db"
    script = f"""{CHAT.replace("scripted", "gpt-4o")}
history = []
for n in range(24):
    history.append({{"role": "user", "content": f"Question {{n}}: {words(2000)}"}})
    history.append(chat(history))
"""
    flags = ["--upstream", server.url, "--store", store, "--work-budget", "12k"]
    said = transom("run", *flags, sys.executable, "-c", script, env={"KEY": model.key}).stderr
    windows = len({request.window for request in model.requests})
    last_line = said.splitlines()[-1]
    assert windows > 2 and f"has had {windows} context windows" in last_line

    named = shlex.split(said.partition("For the details: transom ")[2].splitlines()[0])
    assert f"window {windows}" in transom(*named).stdout.lower()
    before = store.read_bytes()
    with viewing("--store", store, "--port", free_port()) as (http, _):
        (listed,) = http.get("/ui/api/conversations").json()["conversations"]
        assert (listed["id"], listed["windows"]) == (named[1], windows)
        assert "Question" in http.get(f"/ui/api/conversations/{named[1]}/windows/2").json()["opening"]
        costs = http.get("/ui/api/totals").json()["costs"]
        assert f"saved ${costs['dollars']['saved']:.2f} ({costs['saving']:.0%} of" in last_line
    assert store.read_bytes() == before


def test_it_only_reads_and_only_for_the_token_on_loopback(older_store, tmp_path):
    config = f"""
    server = {{ host = "0.0.0.0", port = {free_port()}, allowed_hosts = ["named.test"] }}
    store = {{ retention_days = 0.0001 }}
    keys.operator = {{ key_env = "ADMIN_KEY", admin = true }}
    """
    (tmp_path / "transom.toml").write_text(config)
    before = asyncio.run(contents(str(older_store)))
    with viewing("--store", older_store, "--config", tmp_path / "transom.toml") as (http, process):
        sockets = psutil.Process(process.pid).net_connections()
        assert [one.laddr.ip for one in sockets if one.status == "LISTEN"] == ["127.0.0.1"]
        first = http.get("/ui/api/conversations").json()["conversations"][0]["id"]
        pages = ["totals", "incidents", "conversations?q=red", f"conversations/{first}/windows/1"]
        assert [http.get(f"/ui/api/{page}").status_code for page in pages] == [200] * 4
        assert http.get("/ui/api/totals", headers={"host": "named.test"}).status_code == 403
        assert http.post("/v1/chat/completions", json={}).status_code == 404
        http.cookies.clear()
        assert [http.get(f"/ui/api/{page}").status_code for page in pages] == [403] * 4
    assert asyncio.run(contents(str(older_store))) == before


def test_a_server_of_another_store_is_not_taken_for_this_ones(proxy, older_store):
    with viewing("--store", older_store, TRANSOM_PORT=str(proxy.port)) as (http, _):
        assert http.base_url.port != proxy.port


def test_another_program_on_the_port_never_gets_the_token(server, older_store):
    seen = len(server.other_requests)
    refusal = transom("ui", "--store", older_store, "--port", httpx2.URL(server.url).port, status=2)
    assert "is in use" in refusal.stderr and not refusal.stdout
    ((_, path, headers, _),) = server.other_requests[seen:]
    assert path == "/ui/store" and not {"authorization", "cookie"} & headers.keys()


def test_it_creates_no_store(tmp_path):
    refusal = transom("ui", "--store", tmp_path / "none/store.db", "--port", free_port(), status=2)
    assert "There is no store at" in refusal.stderr and not (tmp_path / "none").exists()
