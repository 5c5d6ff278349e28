"""SIGHUP with several workers, under load, and from a terminal that closes."""

import os
import pty
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests import reloading
from tests.cli import TRANSOM, environment, is_up
from tests.harness import free_port
from tests.plain import call, eventually


@pytest.fixture(scope="module")
def running(server, tmp_path_factory):
    with reloading.Reloading(server, tmp_path_factory.mktemp("reload"), 2) as proxy:
        yield proxy


def workers(proxy):
    return {one for one in psutil.Process(proxy.process.pid).children() if "spawn_main" in " ".join(one.cmdline())}


def test_keys_and_settings_change_under_an_open_stream(running):
    before = workers(running)
    reloading.check_keys_and_settings_change_under_an_open_stream(running)
    assert workers(running) == before and len(before) == 2


def test_a_bad_file_changes_nothing(running):
    reloading.check_a_bad_file_changes_nothing(running)


def test_no_request_is_dropped(running, server):
    def client():
        return [running.ask("ann").status for _ in iter(done.is_set, True)]

    server.model(key=reloading.HELD)
    running.reload()
    done = threading.Event()
    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(client) for _ in range(4)]
        try:
            for number in range(6):
                running.reload(keys=reloading.keys("ann", f"new-{number}"))
        finally:
            done.set()
    assert {status for one in clients for status in one.result()} == {200}
    assert "Unclosed" not in running.log


def test_a_new_worker_has_the_last_good_keys_and_no_counter_falls(running, server):
    def refused():
        lines = call(running, "/metrics", key="key-bob").body.decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if 'status="401"' in line)

    server.model(key=reloading.HELD)
    running.reload(keys=reloading.keys("bob"))
    running.reload("[keys")
    assert running.statuses("ann") == {401}
    counted, started = refused(), running.log.count("Listening")
    for worker in workers(running):
        worker.kill()
    eventually(lambda: running.log.count("Listening") == started + 2)
    assert refused() >= counted > 0
    assert (running.statuses("ann"), running.statuses("bob")) == ({401}, {200})


@pytest.mark.parametrize("count", [1, 2])
def test_closing_its_terminal_ends_the_server(server, tmp_path, count):
    (master, terminal), port = pty.openpty(), free_port()
    flags = ["--upstream", server.url, "--port", port, "--store", tmp_path / "db", "--workers", count]
    command = ["setsid", "--ctty", TRANSOM, "serve", *map(str, flags)]
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=environment()) as process:
        os.close(terminal)
        try:
            eventually(lambda: is_up(f"http://127.0.0.1:{port}"))
            os.close(master)
            process.wait(30)
        finally:
            process.kill()
    assert not is_up(f"http://127.0.0.1:{port}")
