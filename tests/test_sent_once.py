"""Only a model call on a reused connection that closes before any response is sent again, and only once."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.harness import APIS, Proxy
from tests.plain import asking, call

OFF = {"x-transom": "off"}


class Handler(BaseHTTPRequestHandler):
    """Each of the server's `drops` is what it writes, in place of an answer, before it closes the connection."""

    protocol_version = "HTTP/1.1"

    def answer(self):
        self.server.bodies.append(self.rfile.read(int(self.headers.get("content-length", 0))))
        self.close_connection = bool(self.server.drops)
        self.wfile.write(
            self.server.drops.pop() if self.server.drops else b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}"
        )

    do_GET = do_POST = do_DELETE = answer


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """Gives the status, and how often the upstream got the request. Each call leaves no idle connection, or one."""

    def ask(method, path, body, *drops):
        upstream.bodies, upstream.drops = [], list(drops)
        status = call(proxy, path, body, headers=OFF, method=method).status
        assert set(upstream.bodies) == {json.dumps(body).encode() if isinstance(body, dict) else body or b""}
        return status, len(upstream.bodies)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as upstream:
        threading.Thread(target=upstream.serve_forever, args=[0.02], daemon=True).start()
        with Proxy(f"http://127.0.0.1:{upstream.server_port}/v1", tmp_path_factory.mktemp("once")) as proxy:
            yield ask
        upstream.shutdown()


def test_a_model_call(ask, api):
    request = "POST", f"{APIS[api]}?beta=true", asking(api)
    assert ask(*request) == (200, 1)
    assert ask(*request, b"") == (200, 2)
    assert ask(*request, b"", b"", b"") == (502, 2)
    assert ask(*request, b"") == (502, 1), "this connection was fresh"
    assert ask(*request) == (200, 1)
    assert ask(*request, b"HTTP/1.1 200 OK\r\nx-begun: ") == (502, 1)


@pytest.mark.parametrize(
    "request_line",
    [
        ("POST", "/v1/batches", {"input_file_id": "f"}),
        ("POST", "/v1/threads/t/messages", {"role": "user"}),
        ("DELETE", "/v1/files/f", None),
        ("GET", "/v1/chat/completions", None),
    ],
    ids=lambda line: line[1],
)
def test_any_other_call(ask, request_line):
    assert ask(*request_line) == (200, 1)
    for _ in ("reused", "fresh"):
        assert ask(*request_line, b"") == (502, 1)


def test_a_body_that_is_not_a_json_object_goes_as_it_came(ask, api):
    whole = json.dumps(asking(api)).encode()
    bodies = [b"", b"{", b"[]", b"null", b"\xff\xfe{}", b"a=1", whole[:-1], whole + b"}", b"\xef\xbb\xbf" + whole]
    for body in [*bodies, whole.replace(b"Hello", b"\n"), whole.replace(b'"Hello"', b"NaN")]:
        assert ask("POST", api, body) == (200, 1), body
