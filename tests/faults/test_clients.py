"""Clients that vanish, stall or read slowly. The `proxy` fixture checks that nothing is left of them."""

import itertools
import json
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.harness import APIS, Profile, Raw, Reply, sse
from tests.plain import asking, call, eventually

FOREVER = 3600.0


def connect(proxy):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
    client.settimeout(30)
    client.connect(("127.0.0.1", proxy.port))
    return client


def request_bytes(api, key, stream=True, headers="", text="Hello"):
    """For a model whose upstream has the default timeouts, so that only the client can end the call."""
    body = json.dumps(asking(api, "patient", text, stream=stream))
    head = f"POST {APIS[api]} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {key}\r\n{headers}"
    return f"{head}connection: close\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()


def flood(model, request, times=None):
    """One delta of 2 kB, repeated."""
    events = [sse(event) for event in model.events(request, Reply("flood " * 1000))]
    at = next(n for n, event in enumerate(events) if "flood" in event)
    repeated = itertools.islice(itertools.cycle([events[at] * 16, 0]), times and 2 * times)
    return Raw(itertools.chain(events[:at], repeated, events[at:]))


def read_all(client):
    return b"".join(iter(lambda: client.recv(2**16), b""))


@pytest.mark.parametrize("resets", [False, True], ids=["closes", "resets"])
@pytest.mark.parametrize("headers", ["", "x-transom: off\r\n"], ids=["managed", "off"])
@pytest.mark.parametrize("started", [False, True], ids=["before-headers", "midway"])
def test_the_upstream_call_ends_when_the_client_leaves(proxy, server, api, stream, started, headers, resets):
    model = server.model()
    model.queue(lambda request: Raw([*map(sse, model.events(request, Reply("Hello."))[: 3 * started]), FOREVER]))
    with connect(proxy) as client:
        client.sendall(request_bytes(api, model.key, stream, headers))
        eventually(lambda: model.requests)
        if started and stream:
            assert client.recv(12) == b"HTTP/1.1 200"
        if resets:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    eventually(lambda: model.requests[0].abandoned)


def test_the_probe_sees_an_open_request(proxy, server):
    model = server.model(script=Raw([FOREVER]))
    with connect(proxy) as client:
        client.sendall(request_bytes("chat", model.key))
        eventually(lambda: model.requests)
        held = proxy.held()
    assert held["tasks"] > proxy.resting_tasks and held["exchanges"] and held["clients"] and held["upstreams"]


def test_a_client_that_stalls_in_its_body_gets_a_408(proxy):
    with connect(proxy) as client:
        client.sendall(request_bytes("chat", "k")[:-5])
        assert read_all(client).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("sent", [b"", b"POST /v1/chat/completions HTTP/1.1\r\nhost: loc"], ids=["nothing", "half"])
def test_a_client_that_stalls_in_its_headers_is_dropped(proxy, sent):
    with connect(proxy) as client:
        client.sendall(sent)
        client.settimeout(10)
        assert read_all(client)[:12] in (b"", b"HTTP/1.1 408")


@pytest.mark.parametrize("headers", ["", "x-transom: off\r\n"], ids=["managed", "off"])
def test_a_client_that_stops_reading_is_dropped_and_nothing_piles_up(proxy, server, api, headers):
    model, process = server.model(), psutil.Process(proxy.process.pid)
    model.queue(lambda request: flood(model, request))
    before = process.memory_info().rss
    with connect(proxy) as client:
        client.sendall(request_bytes(api, model.key, headers=headers))
        eventually(lambda: model.requests and model.requests[0].abandoned)
        assert process.memory_info().rss - before < 40 * 2**20
        proxy.check_at_rest(proxy.resting_tasks)


def test_a_slow_reader_gets_everything(proxy, server):
    model, received = server.model(), bytearray()
    model.queue(lambda request: flood(model, request, times=300))
    with connect(proxy) as client:
        client.sendall(request_bytes("chat", model.key))
        for _ in range(8):
            time.sleep(0.4)
            enough = len(received) + 2**20
            while len(received) < enough:
                received += (piece := client.recv(2**16))
                assert piece
        received += read_all(client)
    assert received.count(b'"content"') >= 300 * 16 and b"[DONE]" in received


def test_a_silent_stream_gets_heartbeats_and_then_its_reply(proxy, start, api):
    talk = start(Profile("patient", {}), api, True)

    def late(request):
        events = list(map(sse, talk.model.events(request, Reply("At last."))))
        return Raw([events[0], 2.0, *events[1:]])

    talk.model.queue("At last.", late)
    prompt, slow = talk.say("One"), talk.say("Two")
    assert slow.text == "At last." and len(slow.chunks) > len(prompt.chunks)


def test_hundreds_of_faults_leave_no_socket_and_no_memory(proxy, server):
    cut, stalled = server.model(script=Raw([b"data: {", 0.001], abort=True)), server.model(script=Raw([FOREVER]))

    def faults(n):
        api, text = list(APIS)[n % 3], f"{n} " + "word " * 500
        assert b"error" in call(proxy, api, asking(api, "patient", text, stream=True), cut.key).body
        assert call(proxy, api, asking(api, "m" * 600, text)).status == 400
        with connect(proxy) as client:
            client.sendall(request_bytes(api, stalled.key)[:-5])
        with connect(proxy) as client:
            client.sendall(request_bytes(api, stalled.key, text=text))
            eventually(lambda: any(request.last.text == text for request in stalled.requests))

    def held_after(numbers):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(faults, numbers))
        proxy.check_at_rest(proxy.resting_tasks)
        return proxy.held()

    warm, later = held_after(range(200)), held_after(range(200, 500))
    assert all(request.abandoned for request in stalled.requests)
    assert later["upstreams"] <= warm["upstreams"] < 20
    # One exchange that stayed would hold some hundred blocks.
    assert later["blocks"] - warm["blocks"] < 300 * 10, (warm, later)
