"""Streams as servers really send them, streams that break, and clients that leave."""

import http.client
import json
import time

import anthropic
import openai
import pytest

from tests.harness import APIS, Call, Raw, Reply, calls, check_invisible, check_promises, parse_sse, profile, sse
from tests.harness.moves import proceed, tokens_left

LARGE = profile("streams", context_window=10_000, output_reserve=0)
HEAD = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
HIDDEN, OWN = "context_notes", "read"
HIDDEN_ARGUMENTS = ['{"action": "write", ', '"name": "n", "text": "kept"}']
OWN_ARGUMENTS = ['{"path": ', '"a.py"}']
FOREVER = 120


def chunk(delta=None, finish=None, **fields):
    return {**HEAD, "choices": [{"index": 0, "delta": delta or {}, "finish_reason": finish}], **fields}


def usage(prompt, completion):
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def streamed(*chunks):
    return Raw([sse(each) for each in (*chunks, "[DONE]")])


def piece(index=None, call_id=None, name=None, arguments=None, **fields):
    function = {key: value for key, value in {"name": name, "arguments": arguments}.items() if value is not None}
    entry = {"index": index, "id": call_id, "type": call_id and "function", "function": function, **fields}
    return {key: value for key, value in entry.items() if value is not None}


def in_turn(first, second):
    return [
        piece(first, "call_h", HIDDEN, HIDDEN_ARGUMENTS[0]),
        piece(first, arguments=HIDDEN_ARGUMENTS[1]),
        piece(second, "call_o", OWN, OWN_ARGUMENTS[0]),
        piece(second, arguments=OWN_ARGUMENTS[1]),
    ]


TIDY = in_turn(0, 1)
TOOL_DELTAS = {
    "no index": in_turn(None, None),
    "all at index 0": in_turn(0, 0),
    "first index 1": in_turn(1, 2),
    "interleaved": [TIDY[0], TIDY[2], TIDY[1], TIDY[3]],
    "a new id on each fragment": [TIDY[0], {**TIDY[1], "id": "call_x"}, TIDY[2], {**TIDY[3], "id": "call_y"}],
    "name split": [
        piece(0, "call_h", "context", ""),
        piece(0, name="_notes"),
        *(piece(0, arguments=text) for text in HIDDEN_ARGUMENTS),
        piece(1, "call_o", "re", ""),
        piece(1, name="ad"),
        *(piece(1, arguments=text) for text in OWN_ARGUMENTS),
    ],
    "name repeated": [
        *(piece(0, "call_h", HIDDEN, text) for text in HIDDEN_ARGUMENTS),
        *(piece(1, "call_o", OWN, text) for text in OWN_ARGUMENTS),
    ],
}


@pytest.mark.parametrize("finish", ["tool_calls", "stop"])
@pytest.mark.parametrize("style", TOOL_DELTAS)
def test_untidy_tool_deltas(start, style, finish):
    talk = start(LARGE, "chat", True, tools=[OWN])
    deltas = [chunk({"tool_calls": [each]}) for each in TOOL_DELTAS[style]]
    talk.model.queue(streamed(chunk({"role": "assistant"}), *deltas, chunk(finish=finish)))
    turn = talk.say("Hi")
    assert [(call.id, call.name, call.json) for call in turn.calls] == [("call_o", OWN, "".join(OWN_ARGUMENTS))]
    assert HIDDEN not in turn.response.text
    talk.model.queue(calls(HIDDEN, action="read", name="n"))
    first, second = talk.give("print(1)").requests
    restored = [(call.id, call.name, call.json) for call in first.messages[-3].calls]
    assert restored == [("call_h", HIDDEN, "".join(HIDDEN_ARGUMENTS)), ("call_o", OWN, "".join(OWN_ARGUMENTS))]
    assert "kept" in second.last.text


def test_a_hidden_call_that_ends_with_stop_is_still_answered(start):
    talk = start(LARGE, "chat", True)
    call = piece(None, "call_h", "get_context_remaining", "{}")
    talk.model.queue(streamed(chunk({"role": "assistant", "tool_calls": [call]}, "stop")), "Plenty.")
    turn = talk.say("Hi")
    assert turn.text == "Plenty."
    check_invisible(turn)


def test_a_signature_in_a_delta_of_its_own_comes_back(start):
    talk = start(LARGE, "chat", True)
    signed = {"index": 0, "extra_content": {"google": {"thought_signature": "sealed"}}}
    call = piece(0, "call_h", "get_context_remaining", "{}")
    talk.model.queue(streamed(chunk({"tool_calls": [call]}), chunk({"tool_calls": [signed]}), chunk(finish="stop")))
    assert talk.say("Hi").request.messages[-2].calls[0].signature == "sealed"


def test_reasoning_details_are_assembled_by_index(start):
    details = [
        {"index": 0, "type": "reasoning.text", "text": "How "},
        {"index": 0, "type": "reasoning.text", "text": "much?"},
        {"index": 0, "type": "reasoning.text", "signature": "sealed"},
        {"index": 1, "type": "reasoning.encrypted", "data": "opaque"},
    ]
    talk = start(LARGE, "chat", True)
    call = chunk({"tool_calls": [piece(0, "call_h", "get_context_remaining", "{}")]}, "tool_calls")
    talk.model.queue(streamed(*(chunk({"reasoning_details": [detail]}) for detail in details), call))
    assert talk.say("Hi").request.items[-2]["reasoning_details"] == [
        {"index": 0, "type": "reasoning.text", "text": "How much?", "signature": "sealed"},
        details[3],
    ]


TEXT = [{"role": "assistant", "content": "Hel"}, {"content": "lo."}]
USAGE_STYLES = {
    "last chunk": [*map(chunk, TEXT), chunk(finish="stop"), {**HEAD, "choices": [], "usage": usage(600, 400)}],
    "on the finish": [*map(chunk, TEXT), chunk(finish="stop", usage=usage(600, 400))],
    "on the last text": [chunk(TEXT[0]), chunk(TEXT[1], "stop", usage=usage(600, 400))],
    "running totals": [
        *(chunk(delta, usage=usage(600, 100 * n)) for n, delta in enumerate(TEXT, 1)),
        chunk(finish="stop", usage=usage(600, 400)),
    ],
    "an empty first chunk": [
        {"id": "", "object": "", "created": 0, "model": "", "choices": [], "prompt_filter_results": []},
        *map(chunk, TEXT),
        chunk(finish="stop", usage=usage(600, 400)),
    ],
}


@pytest.mark.parametrize("style", USAGE_STYLES)
def test_usage_is_the_last_reported_wherever_it_comes(start, style):
    talk = start(LARGE, "chat", True)
    talk.model.queue(streamed(*USAGE_STYLES[style]), "Fine.")
    turn = talk.say("Hi")
    assert (turn.text, turn.body["usage"]["total_tokens"]) == ("Hello.", 1000)
    assert 7950 <= proceed(talk).left <= 8000
    check_promises(talk)


FRAMINGS = {
    "crlf": lambda text: [text.replace("\n", "\r\n")],
    "no space": lambda text: [text.replace("data: ", "data:")],
    "comments": lambda text: [text.replace("\n\n", "\n\n: still here\n\n")],
    "split anywhere": lambda text: [
        part for at in range(0, len(text.encode()), 61) for part in (text.encode()[at : at + 61], 0.0005)
    ],
}


@pytest.mark.parametrize("framing", FRAMINGS)
def test_any_legal_framing_is_read(start, api, framing):
    talk = start(LARGE, api, True)
    said = "naïve 杭州 🙂\u2028" * 12

    def framed(request):
        events = talk.model.events(request, Reply(said, [Call("get_context_remaining")]))
        text = "".join(map(sse, events)).replace(json.dumps("naïve 杭州 🙂\u2028")[1:-1], "naïve 杭州 🙂\u2028")
        return Raw(FRAMINGS[framing](text))

    talk.model.queue(framed, "The end.")
    turn = talk.say("Hi")
    assert turn.text.startswith(said)
    assert turn.text.endswith("The end.")
    assert tokens_left(turn.request.last.text) > 0
    check_invisible(turn)


def begun(talk, *then, abort=False):
    """A stream that gets as far as the middle of its text."""

    def answer(request):
        events = [sse(event) for event in talk.model.events(request, Reply("FIRST words, and more words."))]
        first_text = next(at for at, event in enumerate(events) if "FIRST" in event)
        return Raw([*events[: first_text + 1], *then], abort=abort)

    return answer


def connect(talk):
    talk.add("user", "Hi")
    connection = http.client.HTTPConnection(talk.url.removeprefix("http://"), timeout=20)
    headers = {"authorization": f"Bearer {talk.model.key}", "content-type": "application/json"}
    connection.request("POST", APIS[talk.api], json.dumps(talk.body(stream=talk.stream)), headers)
    return connection


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("abort", [False, True], ids=["ends early", "drops"])
def test_a_broken_stream_ends_in_an_error_and_no_finish(start, api, abort):
    talk = start(LARGE, api, True)
    talk.model.queue(begun(talk, 0.05, abort=abort))
    received = connect(talk).getresponse().read()
    events = [event for event in parse_sse(received) if event != "[DONE]"]
    assert b"FIRST" in received
    assert "error" in events[-1] or events[-1]["type"] in ("error", "response.failed")
    assert not any(choice.get("finish_reason") for event in events for choice in event.get("choices", []))
    assert not {event.get("type") for event in events} & {"response.completed", "message_delta", "message_stop"}
    assert len(talk.model.requests) == 1


def test_the_sdks_raise_on_an_error_after_text(start, api):
    talk = start(LARGE, api, True)
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded just now."}}
    talk.model.queue(begun(talk, sse({"error": error["error"]} if api == "chat" else error)))
    with pytest.raises((openai.APIError, anthropic.APIError), match="Overloaded just now"):
        talk.say("Hi")


def test_text_arrives_as_it_comes_and_leaving_cancels_the_upstream_call(start, api):
    talk = start(LARGE, api, True)
    talk.model.queue(begun(talk, FOREVER))
    connection = connect(talk)
    with connection.getresponse() as response:
        assert any(b"FIRST" in line for line in response)
    connection.close()
    eventually(lambda: talk.model.requests[0].abandoned)


def test_leaving_before_the_headers_cancels_the_upstream_call(start, api, stream):
    talk = start(LARGE, api, stream)
    talk.model.queue(Raw([FOREVER]))
    connection = connect(talk)
    eventually(lambda: talk.model.requests)
    connection.close()
    eventually(lambda: talk.model.requests[0].abandoned)


def test_a_reused_connection_that_closes_is_retried_once(start, api, stream):
    talk = start(LARGE, api, stream)
    talk.say("Hi")
    talk.model.queue(Raw([], abort=True), "Back again.")
    turn = talk.say("Still there?")
    assert turn.text == "Back again."
    assert [request.raw for request in turn.requests] == [turn.request.raw] * 2
    talk.model.script = Raw([], abort=True)
    with pytest.raises((openai.InternalServerError, anthropic.InternalServerError)):
        talk.say("And now?")
    assert len(talk.model.requests) <= 5
