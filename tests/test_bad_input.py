"""Odd input is left to the upstream, within Transom's limits, and what Transom does not manage passes unchanged."""

import gzip
import json
import re
import socket
import zlib

import pytest

from tests.harness import APIS, Error, Proxy, Reply, profile, upstream
from tests.plain import asking, call, history_field

MODEL = profile(context_window=8000).name
PLAIN = profile(enabled=False).name
LIMIT = 50_000
ODD_VALUES = [None, True, -1, 1.5, 10**30, "", "x", [], [None], [[]], {}, [{}], {"type": 1}, [{"type": []}]]
FIELDS = """model stream stream_options tools tool_choice max_tokens max_completion_tokens max_output_tokens n user
system instructions thinking metadata response_format text include store previous_response_id functions"""


@pytest.fixture(scope="module")
def stranded(tmp_path_factory):
    """A proxy with a small body limit, before a port on which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url, config = f"http://127.0.0.1:{closed.getsockname()[1]}/v1", {"server": {"max_body_bytes": LIMIT}}
        with Proxy(url, tmp_path_factory.mktemp("stranded"), config) as proxy:
            yield proxy


def test_a_body_that_is_not_json_is_left_to_the_upstream(stranded, api):
    assert call(stranded, api, json.dumps(asking(api, MODEL, temperature=float("nan"))).encode()).status == 502


def test_an_odd_type_with_a_plain_meaning_is_managed(proxy, server, api, monkeypatch):
    monkeypatch.setattr(upstream, "APIS", {})
    length = "max_output_tokens" if api == "responses" else "max_tokens"
    for odd in ({"user": 123}, {"stream": 0}, {length: "100"}, {"n": "1"}, {"store": 1}):
        answer = call(proxy, api, asking(api, MODEL) | odd)
        assert (answer.status, answer.headers["x-transom-window"]) == (404, "1"), odd
        got = json.loads(server.other_requests[-1][3])
        assert got["tools"] and json.dumps({name: got[name] for name in odd}) == json.dumps(odd)


@pytest.mark.parametrize("headers", [{}, {"x-transom": "off"}], ids=["managed", "off"])
def test_what_cannot_be_read_goes_as_it_came(proxy, server, api, headers, monkeypatch):
    """The scripted upstream cannot read these either, so it takes them as it does any other route."""
    monkeypatch.setattr(upstream, "APIS", {})
    name = history_field(api)
    for odd in [
        {name: 5},
        {name: [{"role": "user", "content": "Hi"}, "Hi"]},
        {name: [{"role": 5, "content": "Hi"}]},
        {name: [{"content": "Hi"}, None]},
        {"model": ["m"]},
        {"stream": "maybe"},
        {"stream": True, "stream_options": []},
        {"tools": {"name": "read"}},
        {"store": []},
        {"store": False, "include": "all"},
    ]:
        body = json.dumps(asking(api, MODEL) | odd, indent=1).encode()
        answer = call(proxy, api, body, headers=headers)
        assert (answer.status, answer.error(), server.other_requests[-1][3]) == (404, f"No route {APIS[api]}", body)


def test_limits_hold_for_what_cannot_be_read(stranded, proxy, api):
    odd = asking(api, MODEL) | {history_field(api): [None]}
    assert call(stranded, api, odd).status == 502
    assert call(stranded, api, odd | dict.fromkeys(map(str, range(1000)))).status == 400
    assert call(stranded, api, odd | {"model": "m" * 600}).status == 400
    assert call(proxy, api, odd | {history_field(api): [0] * 250_001}).status == 413


def test_no_value_of_any_field_fails_inside_transom(stranded, api):
    """The 502 of the missing upstream shows that a request was sent on."""
    bodies = [asking(api, MODEL) | {name: odd} for name in [history_field(api), *FIELDS.split()] for odd in ODD_VALUES]
    for role in ("system", "user", "assistant", "tool"):
        for odd in ODD_VALUES:
            message = {"role": role, "content": odd, "tool_calls": odd, "tool_call_id": odd}
            bodies.append(asking(api, MODEL) | {history_field(api): [message, {"role": "user", "content": "Hi"}]})
    for body in bodies:
        answer = call(stranded, api, body)
        assert answer.status == 502 and answer.error(api), body


def test_an_unreachable_upstream_is_named(stranded, api, stream):
    for headers in ({}, {"x-transom": "off"}):
        answer = call(stranded, api, asking(api, MODEL, stream=stream), headers=headers)
        assert answer.status == 502
        assert "http://127.0.0.1:" in answer.error(api) and "refused" in answer.error(api)


def test_a_body_over_the_limit(stranded, api):
    large = json.dumps(asking(api, MODEL, "x" * LIMIT)).encode()
    for body, headers in [
        (b"", {"content-length": str(10**12)}),
        (large, {}),
        (iter([large]), {}),
        (gzip.compress(large), {"content-encoding": "gzip"}),
    ]:
        answer = call(stranded, api, body, headers=headers)
        assert answer.status == 413 and "max_body_bytes" in answer.error(api)


def test_compressed_bodies(proxy, server, api):
    model, body = server.model(), json.dumps(asking(api, MODEL)).encode()
    for encoding, packed in ("gzip", gzip.compress(body)), ("deflate", zlib.compress(body)):
        assert call(proxy, api, packed, model.key, {"content-encoding": encoding}).status == 200
        assert model.requests[-1].last.text == "Hello" and "content-encoding" not in model.requests[-1].headers
    for encoding, packed, status in (
        ("gzip", body, 400),
        ("gzip", gzip.compress(body)[:30], 400),
        ("compress", body, 415),
    ):
        answer = call(proxy, api, packed, model.key, {"content-encoding": encoding})
        assert answer.status == status and answer.error(api)


@pytest.mark.parametrize("depth", [300, 980, 50_000])
def test_deep_nesting(stranded, api, depth):
    nested = "[" * depth + "]" * depth if depth < LIMIT else "[" * (LIMIT - 1000)
    part = {"type": "tool_use", "id": "a", "name": "read", "input": "NESTED"}
    made = {"id": "a", "type": "function", "function": {"name": "read", "arguments": nested}}
    for fields in [
        {"extra": "NESTED"},
        {"tools": [{"name": "read", "parameters": "NESTED"}]},
        {history_field(api): [{"role": "system", "content": "Hi", "extra": "NESTED"}]},
        {history_field(api): [{"role": "user", "content": "NESTED"}]},
        {history_field(api): [{"role": "assistant", "content": [part]}]},
        {history_field(api): [{"role": "assistant", "tool_calls": [made]}]},
    ]:
        answer = call(stranded, api, json.dumps(asking(api, MODEL) | fields).replace('"NESTED"', nested).encode())
        assert answer.status in (400, 502) and answer.error(api), fields.keys()


@pytest.mark.parametrize("history", [[], [{"role": "user", "content": "Hi"}]], ids=["empty", "short"])
def test_a_field_that_looks_like_the_history(proxy, server, api, history):
    model = server.model(script=Error(418, "It arrived."))
    body = {"model": MODEL, "max_tokens": 200, **dict.fromkeys("abcdefghij", 0), "like": history}
    call(proxy, api, {**body, history_field(api): history}, model.key)
    assert model.requests[0].body["like"] == history


def test_bytes_that_are_not_utf8(stranded, api):
    body = json.dumps(asking(api, MODEL, user="Someone", extra="Other")).encode()
    for word in (b"Hello", b"Someone", b"Other", b"extra", MODEL.encode()):
        answer = call(stranded, api, body.replace(word, b"\xff\xc3"))
        assert answer.status == 502 and answer.error(api), word


@pytest.mark.parametrize(
    "text", ["cut \ud83d", "\ude00 <|endoftext|> <|im_start|>", "\0\u2028 '; DROP TABLE steps; --"]
)
def test_odd_text_is_answered_and_its_conversation_goes_on(proxy, server, api, text):
    model = server.model()
    body = asking(api, MODEL, text, user=text) | ({"instructions" if api == "responses" else "system": text})
    model.queue("Fine.")
    first = call(proxy, api, body, model.key)
    assert first.status == 200
    assert model.requests[0].last.text in (text, re.sub("[\ud800-\udfff]", "\ufffd", text))
    body[history_field(api)] += [{"role": "assistant", "content": "Fine."}, {"role": "user", "content": text}]
    second = call(proxy, api, body, model.key)
    assert second.status == 200
    assert second.headers["x-transom-conversation"] == first.headers["x-transom-conversation"]


def test_odd_headers_are_answered(proxy, server, api):
    names = ("x-transom-session", "x-transom-agent", "x-transom-rollout", "x-parent-session-id", "x-other")
    answer = call(proxy, api, asking(api, MODEL), server.model().key, dict.fromkeys(names, b"\xff\xe9 <b>"))
    assert answer.status == 200


@pytest.mark.parametrize(("name", "headers"), [(MODEL, {"x-transom": "off"}), (PLAIN, {})], ids=["off", "disabled"])
def test_an_unmanaged_request_passes_byte_for_byte(proxy, server, api, stream, name, headers):
    model, body = server.model(), json.dumps(asking(api, name, stream=stream), indent=3).encode()
    model.queue("Hi.")
    answer = call(proxy, api, body, model.key, headers)
    assert answer.status == 200 and b"Hi." in answer.body and "x-transom-window" not in answer.headers
    assert answer.headers["content-type"].startswith("text/event-stream" if stream else "application/json")
    assert model.requests[0].raw == body and "x-transom" not in model.requests[0].headers


def test_other_routes_are_passed_through(proxy, server):
    assert call(proxy, "/v1/models").json()["data"][0]["id"] == "scripted"
    for method, path, body, kind in [
        ("POST", "/v1/embeddings?dimensions=3&a=%20b", b'{"model": "e",  "input": "x"}', "application/json"),
        ("POST", "/v1/files", b"--b\r\n\xff\x00\r\n--b--", "multipart/form-data; boundary=b"),
        ("DELETE", "/v1/files/file-1", b"", "application/json"),
        ("GET", "/v1/responses/resp_1", b"", "application/json"),
        ("GET", APIS["chat"], b"", "application/json"),
    ]:
        answer = call(proxy, path, body, "sk-own", {"content-type": kind}, method)
        assert answer.status == 404 and answer.error() == f"No route {path.partition('?')[0]}"
        got_method, got_path, headers, got_body = server.other_requests[-1]
        assert (got_method, got_path, got_body) == (method, path, body)
        assert (headers["authorization"], headers["content-type"]) == ("Bearer sk-own", kind)


def test_unknown_fields_and_headers_pass_both_ways_and_cookies_do_not(proxy, server, api, stream):
    model, body = server.model(), asking(api, MODEL, stream=stream, novel={"big": 10**30, "list": [None]})
    body[history_field(api)][0]["novel"] = 1
    reply = Reply("Hi.", extra={"novelty": 7}, headers={"x-request-id": "r1", "set-cookie": "upstream=1"})
    model.queue(reply, reply)
    for _ in range(2):
        answer = call(proxy, APIS[api] + "?beta=true", body, model.key, {"x-novel": "1", "cookie": "page=1"})
        assert b'"novelty":7' in answer.body.replace(b" ", b"")
        assert answer.headers["x-request-id"] == "r1" and "set-cookie" not in answer.headers
    for got in model.requests:
        assert got.body["novel"] == body["novel"] and got.items[-1]["novel"] == 1
        assert got.headers["x-novel"] == "1" and "cookie" not in got.headers


@pytest.mark.parametrize("status", [400, 401, 429, 503])
def test_an_upstream_error_passes_with_its_status_and_headers(proxy, server, api, stream, status):
    model, error = server.model(), {"error": {"message": "Not now.", "novel": 1}}
    model.script = Error(status, error, {"retry-after": "7"})
    answer = call(proxy, api, asking(api, MODEL, stream=stream), model.key)
    assert (answer.status, answer.json(), answer.headers["retry-after"]) == (status, error, "7")
    assert len(model.requests) == (2 if status == 400 else 1)  # A refusal gets a last try.
