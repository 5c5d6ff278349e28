"""A proxy with short timeouts, which after every test must hold nothing and have failed at nothing."""

import json
import signal
import socket
import socketserver
import struct
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.harness import Proxy, check_no_traceback
from tests.plain import eventually

TIMEOUTS = {"idle_timeout": 2, "total_timeout": 6}


class Watched(Proxy):
    def __init__(self, upstream_url, folder, config):
        self._probe = folder / "probe.json"
        env = {"PYTHONPATH": str(Path(__file__).with_name("probe")), "PROBE_FILE": str(self._probe)}
        super().__init__(upstream_url, folder, config, env=env)

    def held(self):
        self._probe.unlink(missing_ok=True)
        self.process.send_signal(signal.SIGUSR1)
        eventually(self._probe.exists)
        sockets = [one for one in psutil.Process(self.process.pid).net_connections() if one.raddr]
        clients = sum(one.laddr.port == self.port for one in sockets)
        return {**json.loads(self._probe.read_text()), "clients": clients, "upstreams": len(sockets) - clients}

    def check_at_rest(self, tasks):
        def busy():
            held = self.held()
            return held if held["tasks"] > tasks or held["exchanges"] or held["clients"] else None

        with suppress(AssertionError):
            eventually(lambda: not busy(), 15)
        assert not busy()


class Rude(socketserver.ThreadingTCPServer):
    """An upstream below HTTP: it reads a request, sends `answer` and closes, with a reset if `resets`."""

    daemon_threads, request_queue_size, answer, resets = True, 64, b"", False

    def process_request_thread(self, connection, _):
        with connection, connection.makefile("rb") as stream, suppress(OSError):
            headers = dict(line.lower().partition(b":")[::2] for line in iter(lambda: stream.readline().strip(), b""))
            stream.read(int(headers.get(b"content-length", 0)))
            if self.resets:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.sendall(self.answer)


@pytest.fixture(scope="session")
def rude():
    with Rude(("127.0.0.1", 0), None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def watched(server, rude, tmp_path_factory):
    config = {
        "server": {"hold_seconds": 0.5, "client_timeout": 2, "cache_bytes": 2**20},
        "upstream": TIMEOUTS,
        "upstreams": {
            "rude": {"url": f"http://127.0.0.1:{rude.server_address[1]}", **TIMEOUTS},
            "patient": {"url": server.url},
        },
        "models": {name: {"upstream": name, "context_window": 100_000} for name in ("rude", "patient")},
    }
    with Watched(server.url, tmp_path_factory.mktemp("watched"), config) as proxy:
        # The health check that showed it ready may still have its task at first.
        proxy.resting_tasks = min(proxy.held()["tasks"] for _ in range(5))
        yield proxy


@pytest.fixture
def proxy(watched):
    seen = len(watched.log)
    yield watched
    watched.check_at_rest(watched.resting_tasks)
    check_no_traceback(watched.log[seen:])
