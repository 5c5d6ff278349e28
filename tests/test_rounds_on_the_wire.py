"""Hidden rounds before servers that write a reply in a way of their own."""

import json

import pytest

from tests.harness import Call, Error, Raw, Reply, check_invisible, parse_sse, profile, sse
from tests.plain import asking, call

MODEL = profile(context_window=8000)
LOOKING = Reply("Let me look. ", [Call("get_context_remaining")])


def in_one_piece(model, reply):
    def answer(request):
        whole = model.whole(request, model.complete(request, reply))
        return Raw([json.dumps(whole)], "application/json")

    return answer


def test_what_groq_writes_and_refuses_is_not_sent_back(start):
    def with_channel(request):
        events = talk.model.events(request, Reply(calls=LOOKING.calls))
        events[0]["choices"][0]["delta"] |= {"reasoning": "Let me check.", "channel": "analysis"}
        return Raw(list(map(sse, events)))

    def strict(request):
        if any("channel" in message for message in request.items):
            return Error(400, "'messages.2' : property 'channel' is unsupported")
        return "Fine."

    talk = start(MODEL, "chat", True)
    talk.model.queue(with_channel, strict)
    turn = talk.say("Hi")
    assert turn.text == "Fine." and len(turn.requests) == 2
    assert turn.request.items[-2]["reasoning"] == "Let me check."


@pytest.mark.parametrize(
    "refusal",
    [
        "'messages.2' : for 'role:assistant' the following must be satisfied"
        "[('messages.2' : property 'mood' is unsupported)]",
        {
            "detail": [
                {
                    "type": "extra_forbidden",
                    "loc": ["body", "messages", 2, "mood"],
                    "msg": "Extra inputs are not permitted",
                }
            ]
        },
    ],
)
def test_any_other_field_that_is_written_and_refused_is_left_out_from_then_on(start, refusal):
    def strict(request):
        if any("mood" in message for message in request.items):
            return Error(400, refusal)
        if request.results:
            return "Fine."
        events = talk.model.events(request, Reply(calls=LOOKING.calls))
        events[0]["choices"][0]["delta"]["mood"] = "curious"
        return Raw(list(map(sse, events)))

    talk = start(MODEL, "chat", True)
    talk.model.script = strict
    turns = talk.say("Hi"), talk.say("Again"), start(MODEL, "chat", True, model=talk.model).say("Another")
    assert [(turn.text, len(turn.requests)) for turn in turns] == [("Fine.", 3), ("Fine.", 2), ("Fine.", 2)]


@pytest.mark.parametrize("whole", [(False, True), (True, False), (True, True)])
def test_a_round_that_comes_in_one_piece_joins_the_stream(start, api, whole):
    talk = start(MODEL, api, True, tools=["read"])
    replies = LOOKING, Reply("Reading it.", [Call("read", {"path": "a.py"})], reasoning="It is short.")
    talk.model.queue(*(in_one_piece(talk.model, one) if so else one for one, so in zip(replies, whole, strict=True)))
    turn = talk.say("Hi")
    check_invisible(turn)
    assert turn.text.replace("\n", "") == "Let me look. Reading it."
    assert "It is short." in json.dumps(turn.items)
    assert [json.loads(one.json) for one in turn.calls] == [{"path": "a.py"}] and turn.prompt_tokens
    assert "tokens left" in talk.give("print(1)").request.text


def test_an_error_in_one_piece_ends_an_open_stream_with_an_event(proxy, server, api):
    model = server.model()
    model.queue(LOOKING, Raw([json.dumps({"error": {"message": "Out of capacity."}})], "application/json"))
    events = parse_sse(call(proxy, api, asking(api, MODEL.name, stream=True), model.key).body)
    assert any("Out of capacity." in str(event.get("error")) for event in events[-2:])
