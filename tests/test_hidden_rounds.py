"""Transom answers its own tools, and the client sees one ordinary reply."""

import json

import pytest

from tests.harness import Call, Reply, calls, check_fits, check_invisible, check_promises, profile, words
from tests.harness.checks import OWN_TOOLS
from tests.harness.moves import begin_work, proceed, tokens_left, use

LARGE = profile(context_window=200_000)
THREE_ROUNDS = profile(context_window=200_000, max_hidden_rounds=3)
REMAINING = Call("get_context_remaining")


def test_a_hidden_round_is_answered_and_put_back_where_it_happened(start, api, stream):
    talk = start(LARGE, api, stream, tools=["read"])
    talk.model.queue(Reply(calls=[REMAINING]), "Plenty.")
    turn = talk.say("How much room is there?")
    assert (turn.text, turn.calls, turn.finish, len(turn.requests)) == ("Plenty.", [], "stop", 2)
    assert turn.request.tools == ["read", *OWN_TOOLS]
    later = talk.say("Good.").request.messages
    assert [message.role for message in later] == ["system", "user", "assistant", "tool", "assistant", "user"]
    assert later[-2].text == "Plenty."
    check_promises(talk)


def test_text_around_a_hidden_call_joins_into_one_reply(start, api, stream):
    before = words(11_000)
    assert len(before) > 50_000
    talk = start(LARGE, api, stream)
    talk.model.queue(Reply(before, [REMAINING]), "And the end.")
    turn = talk.say("Write a lot.")
    assert turn.text.startswith(before)
    assert turn.text.removeprefix(before).strip() == "And the end."
    replies = [message.text for message in proceed(talk).request.messages if message.role == "assistant"]
    assert replies == [before, "And the end."]
    check_promises(talk)


def test_a_hidden_round_can_lead_to_the_clients_call(start, api, stream):
    talk = start(LARGE, api, stream, tools=["read"])
    talk.model.queue(Reply("Checking.", [REMAINING, REMAINING], reasoning="Room?"), calls("read", path="a.py"))
    assert [call.name for call in talk.say("Read a.py.").calls] == ["read"]
    request = talk.give("print(1)").request
    assert [message.role for message in request.messages[2:]] == ["assistant", "tool", "tool", "assistant", "tool"]
    assert [message.reasoning or None for message in request.messages if message.calls] == ["Room?", None]
    check_promises(talk)


@pytest.mark.parametrize("order", ["in order", "reversed"])
def test_a_mixed_reply_is_restored_whole(start, api, stream, order):
    talk = start(LARGE, api, stream, tools=["read"])
    made = [REMAINING, Call("read", {"path": "a"}), Call("context_notes", {"action": "read"}), Call("read")]
    talk.model.queue(Reply("Looking.", made, reasoning="Both at once."))
    turn = talk.say("Read two files.")
    issued = turn.request.answer.calls
    assert (turn.text, turn.finish, len(turn.requests)) == ("Looking.", "calls", 1)
    assert [call.id for call in turn.calls] == [issued[1].id, issued[3].id]
    talk.add_results("first", "second")
    if order == "reversed":
        results = talk.history[-1]["content"] if api == "messages" else talk.history
        results[-2:] = results[:-3:-1]
    request = talk.send().request
    restored = request.messages[-5]
    assert (restored.text, restored.reasoning) == ("Looking.", "Both at once.")
    assert [call.id for call in restored.calls] == [call.id for call in issued]
    assert [result.call_id for result in request.results] == [call.id for call in issued]
    assert tokens_left(request.results[0].text) > 100_000
    assert [request.results[1].text, request.results[3].text] == ["first", "second"]
    proceed(talk)
    check_promises(talk)


def test_a_rollover_asked_for_in_a_mixed_reply_happens_on_the_next_request(start, api, stream):
    talk = start(LARGE, api, stream, tools=["read"])
    talk.say("Hello")
    talk.model.queue(Reply(calls=[Call("new_context_window", {"handoff": "Only b is left."}), Call("read")]))
    assert talk.say("Read a and b.").window == 1
    turn = talk.give("The text of a.")
    assert turn.window == 2
    assert "Only b is left." in turn.request.opening
    assert "The text of a." in [result.text for result in turn.request.results]
    assert proceed(talk).window == 2
    check_promises(talk)


def test_only_the_whole_name_hides_a_call(start, api, stream):
    names = ["get_context", "get_context_remaining_days"]
    talk = start(LARGE, api, stream, tools=names)
    talk.model.queue(Reply(calls=[Call(name) for name in names]))
    assert [call.name for call in talk.say("Hi").calls] == names


def test_the_clients_tool_keeps_a_clashing_name(start, api, stream):
    talk = start(LARGE, api, stream, tools=["context_notes"])
    talk.model.queue(calls("transom_context_notes", action="read"), calls("context_notes", path="mine"))
    turn = talk.say("Hi")
    assert turn.request.tools[0] == "context_notes"
    assert "transom_context_notes" in turn.request.tools
    assert [call.name for call in turn.calls] == ["context_notes"]
    talk.give("Kept.")
    check_promises(talk)


def test_a_call_cut_off_by_length_is_not_run(start, api, stream):
    talk = start(LARGE, api, stream)
    talk.model.queue(Reply("Let me see.", [Call("new_context_window", "{")], finish="length"))
    turn = talk.say("Hi")
    assert (turn.text, turn.calls, turn.finish, len(turn.requests)) == ("Let me see.", [], "length", 1)
    assert proceed(talk).window == 1
    check_promises(talk)


def test_a_model_that_never_stops_calling_is_stopped(start, api, stream):
    talk = start(THREE_ROUNDS, api, stream)
    talk.model.script = Reply("Again.", [REMAINING])
    turn = talk.say("Hi")
    answered = ["tokens left" in request.last.text for request in turn.requests[1:]]
    assert answered == [True, True, True, False, False]
    choices = [request.body.get("tool_choice") for request in turn.requests]
    assert choices == [None] * 5 + [{"type": "none"} if api == "messages" else "none"]
    assert (turn.calls, turn.finish) == ([], "stop")
    talk.model.script = "Calm now."
    assert tokens_left(use(talk, "get_context_remaining")) > 0
    check_promises(talk)


def test_the_client_sees_the_last_rounds_usage(start, api, stream):
    talk = start(LARGE, api, stream)
    talk.model.queue(
        Reply(calls=[REMAINING], usage=(50_000, 10)),
        Reply(calls=[REMAINING], usage=(50_100, 20), cached=50_000),
        Reply("Done.", usage=(50_200, 30), cached=50_100),
    )
    turn = talk.say(words(49_500))
    usage = turn.body["usage"]
    assert turn.prompt_tokens == 50_200
    assert usage["completion_tokens" if api == "chat" else "output_tokens"] == 30
    if api == "messages" and stream:  # the SDK keeps only the usage fields that it knows
        usage = turn.chunks[-2]["usage"]
    assert usage["transom"] == {
        "rounds": 3,
        "prompt_tokens": 150_300,
        "cached_tokens": 100_100,
        "completion_tokens": 60,
    }
    assert '"transom"' not in proceed(talk).response.text


def test_stream_usage_is_asked_for_but_passed_on_only_if_the_client_asked(start):
    talk = start(LARGE, "chat", True, stream_options=None)
    talk.model.queue(Reply(calls=[REMAINING]))
    turn = talk.say("Hi")
    assert all(request.body["stream_options"]["include_usage"] for request in turn.requests)
    assert all(chunk["choices"] and not chunk.get("usage") for chunk in turn.chunks[:-1])


FORMATS = {
    "chat": {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}}},
    "responses": {"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "object"}}}},
    "messages": {"output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}}},
}


def test_structured_output_gets_only_the_last_rounds_text(start, api, stream):
    talk = start(LARGE, api, stream, tools=["read"], **FORMATS[api])
    talk.model.queue(Reply("Let me check.", [REMAINING]), '{"ok": true}')
    assert json.loads(talk.say("Answer in JSON.").text) == {"ok": True}
    proceed(talk)
    check_promises(talk)


def test_a_required_tool_choice_holds_for_the_next_round(start, api):
    required = {"type": "any"} if api == "messages" else "required"
    talk = start(LARGE, api, tools=["read"], tool_choice=required)
    talk.model.queue(Reply(calls=[REMAINING]))
    assert [request.body["tool_choice"] for request in begin_work(talk).requests] == [required, required]


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (Call("context_notes", {"action": "shred", "name": "a"}), "action"),
        (Call("context_notes", {"action": "write", "name": "a"}), "text"),
        (Call("context_notes", {"action": "write", "name": ["a"], "text": "b"}), "name"),
        (Call("context_history", {"id": 999}), "id"),
        (Call("context_history", {"id": -1}), "id"),
        (Call("context_history", {"id": 0, "offset": "far"}), "offset"),
        (Call("context_history", '{"query": '), "json"),
        (Call("context_notes", "[1, 2]"), "object"),
    ],
    ids=lambda value: value.json if isinstance(value, Call) else "",
)
def test_bad_arguments_get_a_result_that_says_what_to_fix(start, call, named):
    talk = start(LARGE)
    talk.model.queue(Reply(calls=[call]), "Sorry.")
    turn = talk.say("Hi")
    assert named in turn.request.last.text.lower()
    assert turn.text == "Sorry."
    check_fits(turn.requests)


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_empty_arguments_are_no_arguments(start, api, stream):
    talk = start(LARGE, api, stream)
    talk.model.queue(Reply(calls=[Call("get_context_remaining", "")]))
    turn = talk.say("Hi")
    assert tokens_left(turn.request.last.text) > 0
    check_invisible(turn)


@pytest.mark.parametrize("given", ["", "call_0"])
def test_empty_or_repeated_call_ids_are_kept(start, stream, given):
    talk = start(LARGE, "chat", stream, tools=["read"])
    for n in range(2):
        talk.model.queue(Reply(calls=[Call("get_context_remaining", id=given), Call("read", {"path": f"{n}"}, given)]))
    assert [call.id for call in talk.say("Hi").calls] == [given]
    talk.give("one")
    results = [message for message in talk.give("two").request.messages if message.role == "tool"]
    assert [message.call_id for message in results[1::2]] == [given] * 2
    assert all(message.call_id == given or not given for message in results)
    assert [message.text for message in results[1::2]] == ["one", "two"]
    check_promises(talk)


def test_an_answer_that_a_hidden_call_crowded_out_is_asked_for_again(start, api, stream):
    talk = start(LARGE, api, stream)
    talk.model.queue(Reply(calls=[Call("context_history", "{")], finish="length"), "Hello.")
    turn = talk.say("Hi")
    assert turn.text == "Hello."
    assert turn.request.body["tool_choice"] in ("none", {"type": "none"})
    check_promises(talk)


def test_a_call_that_is_written_out_as_text_does_not_reach_the_client(start, api, stream):
    def stubborn(request):
        if not request.tools:
            return "Hello."
        forbidden = request.body.get("tool_choice")
        return '<tool_call>\n{"name": "context_history"}' if forbidden else calls("context_history")

    talk = start(LARGE, api, stream)
    talk.model.script = stubborn
    assert talk.say("Hi").text == "Hello."
    talk.model.queue("Fine.")
    assert talk.say("And now?").request.tools
