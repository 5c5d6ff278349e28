"""Upstreams that misbehave. Each request ends in an answer or an honest error, and its conversation goes on."""

import http.client
import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import APIS, Raw, Reply, calls, check_promises, parse_sse, profile, sse
from tests.harness.moves import chat_until, use
from tests.plain import asking, call, eventually, history_field

SMALL = profile(context_window=4000)
FOREVER = 3600.0
TEXT = "Grüße 😀 and more, until the very end."
FINISH = re.compile(rb'"finish_reason": ?"|response\.completed|message_stop|"stop_reason": ?"')
WAYS = list(itertools.product(APIS, (False, True)))


def check_error(answer, api, status):
    """The status or, where the 200 had to be sent, an error event, and no finish."""
    if answer.status == 200:
        events = [event for event in parse_sse(answer.body) if event != "[DONE]"]
        assert "error" in events[-1] or events[-1]["type"] == "response.failed", events[-1]
        assert not FINISH.search(answer.body)
    else:
        assert answer.status == status and answer.error(api), answer.body


def wire(model, request):
    """The bytes of a good answer, and their type."""
    if request.body.get("stream"):
        text, kind = "".join(map(sse, model.events(request, Reply(TEXT)))), "text/event-stream"
    else:
        text, kind = json.dumps(model.whole(request, model.complete(request, Reply(TEXT)))), "application/json"
    return text.replace("\\ud83d\\ude00", "😀").encode(), kind


def up_to(model, request, marker, extra=0):
    data, kind = wire(model, request)
    return data[: data.index(marker.encode()) + extra], kind


def stalls_at_once(model, request):
    return Raw([FOREVER])


def stalls_midway(model, request):
    start, kind = up_to(model, request, "end.")
    return Raw([start, FOREVER], kind)


def never_ends(model, request):
    start, kind = up_to(model, request, "end.")
    return Raw(itertools.chain([start], itertools.cycle([b"and on ", 0.2])), kind)


def only_pings(model, request):
    return Raw(itertools.cycle([b": ping\n\n", 0.2]))


@pytest.mark.parametrize("fault", [stalls_at_once, stalls_midway, never_ends, only_pings])
def test_an_upstream_that_takes_forever_times_out(proxy, server, fault):
    def ask(way):
        model = server.model()
        model.queue(lambda request: fault(model, request))
        answer = call(proxy, way[0], asking(way[0], SMALL.name, stream=way[1]), model.key)
        check_error(answer, way[0], 504)
        assert b"timed out" in answer.body
        eventually(lambda: model.requests[0].abandoned)

    with ThreadPoolExecutor(len(WAYS)) as pool:
        list(pool.map(ask, WAYS))


@pytest.mark.parametrize("abort", [False, True], ids=["ended", "dropped"])
@pytest.mark.parametrize(("marker", "extra"), [("{", 1), ("😀", 2), ("end.", 0)], ids=["start", "character", "event"])
def test_a_cut_answer_is_an_error_and_the_retry_continues(proxy, start, api, stream, marker, extra, abort):
    talk = start(SMALL, api, stream)
    use(talk, "context_notes", action="write", name="plan", text="Use red.")
    talk.add("user", "Go on.")

    def cut(request):
        data, kind = up_to(talk.model, request, marker, extra)
        return Raw([data, 0.02], kind, abort)

    talk.model.queue(cut)
    check_error(call(proxy, api, talk.body(stream=stream), talk.model.key), api, 502)
    broken = talk.model.requests[-1]
    assert talk.send().request.items == broken.items
    check_promises(talk)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("text/html", b"<html>Log in to this network</html>"),
        ("application/json", b""),
        ("application/json", b"[1]"),
        ("application/json", b"{}"),
        ("application/json", b'{"choices": 1, "output": 1, "content": 1}'),
        ("application/json", b"[" * 100_000),
        ("text/event-stream", b""),
        ("text/event-stream", b"data: [DONE]\n\n"),
        ("text/event-stream", b"data: \xff\xfe\x00\n\n"),
        ("text/event-stream", bytes(range(256)) * 50),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_garbage_is_an_error(proxy, server, api, stream, kind, body):
    model = server.model(script=Raw([body], kind))
    check_error(call(proxy, api, asking(api, SMALL.name, stream=stream), model.key), api, 502)


@pytest.mark.parametrize(
    ("answer", "resets"),
    [
        (b"", False),
        (b"", True),
        (b"SSH-2.0-OpenSSH\r\n", False),
        (b"HTTP/1.1 200 OK\r\ncontent-le", True),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 900\r\n\r\n{", True),
        (b"HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\ncontent-length: 5\r\n\r\nplain", False),
        (b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\nzz\r\n", False),
        (b"HTTP/1.1 200 OK\r\nx: " + b"x" * 100_000 + b"\r\n\r\n", False),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_resets_and_broken_http_are_errors(proxy, rude, api, stream, answer, resets):
    rude.answer, rude.resets = answer, resets
    check_error(call(proxy, api, asking(api, "rude", stream=stream)), api, 502)


def test_an_answer_without_end_is_cut_off_by_size(proxy, server, stream):
    kind = "text/event-stream" if stream else "application/json"
    model = server.model(script=Raw(itertools.repeat(b"x" * 2**20), kind))
    answer = call(proxy, "chat", asking("chat", "patient", stream=stream), model.key)
    check_error(answer, "chat", 502)
    assert b"MiB" in answer.body


def test_a_passed_through_answer_breaks_as_the_upstreams_did(proxy, server):
    model = server.model(script=Raw([b"data: {}\n\n", 0.05], abort=True))
    with pytest.raises(http.client.IncompleteRead):
        call(proxy, "chat", asking("chat", stream=True), model.key, {"x-transom": "off"})


def test_without_usage_windows_still_roll_over_in_time(proxy, start, api, stream):
    talk = start(SMALL, api, stream)

    def bare(request):
        data, kind = wire(talk.model, request)
        return Raw([data.replace(b'"usage"', b'"unused"')], kind)

    talk.model.script = bare
    body = talk.body(stream=stream)
    for n in range(20):
        body[history_field(api)] += [{"role": "user", "content": f"{n} " + "word " * 400}]
        answer = call(proxy, api, body, talk.model.key)
        assert answer.status == 200 and b"end." in answer.body
        body[history_field(api)] += [{"role": "assistant", "content": TEXT}]
    assert int(answer.headers["x-transom-window"]) >= 3
    assert not any(request.refused for request in talk.model.requests)


@pytest.mark.parametrize(
    "fault", [Raw([FOREVER]), Raw([b"{", 0.02], "application/json", abort=True)], ids=["stall", "cut"]
)
def test_a_rollover_outlives_its_handoff_round(proxy, start, fault):
    talk = start(SMALL)
    talk.model.handoff = fault
    chat_until(talk, 2)
    assert any(request.asks_for_handoff for request in talk.model.requests)
    check_promises(talk)


def test_a_hidden_round_whose_reply_never_arrived_leaves_no_note(proxy, start, api, stream):
    talk = start(SMALL, api, stream)
    talk.say("Hello")
    side = talk.fork()
    side.add("user", "Write it down.")
    talk.model.queue(calls("context_notes", action="write", name="plan", text="Lost."), Raw([b" ", 0.02], abort=True))
    check_error(call(proxy, api, side.body(stream=stream), talk.model.key), api, 502)
    assert "Lost." not in use(talk, "context_notes", action="read", name="plan")
