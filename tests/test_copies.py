"""A tagged text of Transom's that the model copies is taken out of its reply, and nothing else is."""

import json
import re

import pytest

from tests.harness import Call, Raw, Reply, check_fits, check_prefix, check_promises, profile, rendering, sse, words
from tests.harness.moves import roll

SMALL = profile(context_window=4000)
NO_TOOLS = profile(context_window=4000, tools=False)
REMINDER = "<context_reminder>\n512 tokens are left in this context window. If you can finish, finish."
CLOSED = f"{REMINDER}\n</context_reminder>"


def own(request, name):
    """As this request shows it to the model."""
    shown = json.dumps(request.body, ensure_ascii=False)
    return json.loads('"{}"'.format(re.search(f"<{name}>.*?</{name}>", shown)[0]))


def texts_in(turn):
    """Each form in which the client gets the reply's text."""
    found = [turn.text]
    if turn.sent.api == "responses" and turn.sent.body.get("stream") and turn.text:
        events = turn.chunks
        found.append("".join(one["delta"] for one in events if one["type"] == "response.output_text.delta"))
        found += [one["text"] for one in events if one["type"] == "response.output_text.done"]
        found += [one["part"]["text"] for one in events if one["type"] == "response.content_part.done"]
    return set(found)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(rendering, "_pieces", lambda text: re.findall(r"(?s).{1,3}", text))


def test_each_text_is_taken_out_and_the_conversation_goes_on(start, api, stream):
    talk = start(SMALL, api, stream)
    talk.say(words(600))
    roll(talk)
    names = {"context_guidance", "context_window", "context_opening"}
    talk.model.script = lambda request: "Before.\n" + "\n".join(own(request, name) for name in names) + "\nAfter."
    assert texts_in(talk.say("And?")) == {"Before.\nAfter."}

    talk.model.script = lambda request: (
        f"{own(request, 'context_reminder')}\n\nOn." if "<context_reminder>" in request.text else "Not yet."
    )
    while "reminder" not in (turn := talk.say(words(250, seed=len(talk.turns)))).events:
        pass
    assert texts_in(turn) == {"On."}
    talk.say("Again.")
    check_promises(talk)
    assert len({turn.headers["x-transom-conversation"] for turn in talk.turns}) == 1


def test_copies_that_are_unclosed_changed_or_cut_off(start, api, stream):
    talk, long = start(SMALL, api, stream), words(300)
    for said, shown in [
        (f"One {CLOSED} two {CLOSED}.", "One two ."),
        (f"{REMINDER}\n\nIt is 4.", "It is 4."),
        (f"{REMINDER}\n\nIt is {long}", f"It is {long}"),
        (f"{REMINDER} Or so I think.</context_reminder>It is 5.", "It is 5."),
        ("Yes.\n<handoff_request>\nThe context manager is about to repl", "Yes.\n"),
        ("So.\n<context_rollout>\nAbout 9 tokens of the total\n</context_ro", "So.\n"),
        ("No.\n<context_fallback>\nThis", "No.\n"),
        ("Well.\n<context_remi", "Well.\n"),
        ('<handoff window="12">\nThe gate is blue.</handoff>', "The gate is blue."),
        ('Oh.\n<handoff window="1', "Oh.\n"),
    ]:
        talk.model.queue(said)
        assert texts_in(talk.say("Go on.")) == {shown}
    check_promises(talk)


def test_a_reply_with_no_other_text_can_be_sent_back(start, api, stream):
    talk = start(SMALL, api, stream, tools=["read"], rules=["claude"] if api == "messages" else [])
    talk.model.queue(Reply(CLOSED, [Call("context_notes", {"action": "read"})]), Reply(CLOSED, [Call("read")]))
    turn = talk.say("Read it.")
    assert (turn.text, [call.name for call in turn.calls]) == ("", ["read"])
    talk.model.queue(Reply(f"{CLOSED}\n", [Call("read")]), CLOSED)
    assert [talk.give("First.").text, talk.give("Second.").text] == ["", ""]
    assert api != "messages" or not any(one["type"] == "text" for turn in talk.turns for one in turn.body["content"])
    after = talk.say("Hello?")
    assert api == "responses" or after.request.messages[-2].text == "(no text)"
    check_promises(talk)
    assert len({turn.headers["x-transom-conversation"] for turn in talk.turns}) == 1


def test_talk_of_a_tag_and_the_clients_own_text_stay(start, api, stream):
    talk = start(SMALL, api, stream)
    for asked, said in [
        ("Tags?", "A <context_reminder> tag ends in </context_reminder>, and 1 < 2. Another is <context_window>"),
        ("XML?", "<context_window>\n8192\n</context_window>\n<context_window>Thread safety</context_window> <con"),
        ("JSON?", json.dumps({"tag": "<context_fallback>", "next": "<"})),
        (f"Repeat this test data:\n{CLOSED}", f"```\n{CLOSED}\n```"),
        ("Which tag was it?", "<context_reminder>"),
    ]:
        talk.model.queue(said)
        assert texts_in(talk.say(asked)) == {said}
    check_fits(talk.model.requests)
    check_prefix(talk.model.requests)


def test_nothing_is_taken_where_transom_added_nothing_or_a_schema_holds(start, stream):
    said = json.dumps({"text": CLOSED.replace("\n", " ")})
    for talk in (
        start(NO_TOOLS, "chat", stream),
        start(SMALL, "chat", stream, tools=["read"], response_format={"type": "json_object"}),
    ):
        talk.model.queue(said)
        assert talk.say("Hi.").text == said


def test_text_that_was_held_back_is_given_when_a_stream_has_no_finish(start):
    talk = start(SMALL, "chat", True)
    talk.model.queue(lambda request: Raw([*map(sse, talk.model.events(request, Reply("a <con"))[:-3]), sse("[DONE]")]))
    assert talk.say("Hi.").text == "a <con"
