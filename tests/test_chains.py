"""Chains by `previous_response_id`, and the other things that only Responses or Messages have."""

import sqlite3
from contextlib import closing

import pytest

from tests.harness import Call, Conversation, Error, Reply, calls, check_fits, check_prefix, profile, words
from tests.harness.moves import chat_until
from tests.plain import asking, call

SMALL = profile(context_window=4000)


class Chain(Conversation):
    """Sends only what is new. The scripted upstream, like a stateless server, knows no ids."""

    def __init__(self, proxy, model, stream=False, **rest):
        super().__init__(proxy.url, model, SMALL.name, "responses", stream, **rest)

    def go(self, new, after=None, **fields):
        self.history = [{"role": "user", "content": new}] if isinstance(new, str) else new
        after = after or (self.turns[-1] if self.turns else None)
        return self.send(previous_response_id=after and after.body["id"], **fields)


@pytest.fixture
def chain(proxy, server):
    return Chain(proxy, server.model(4000))


def said(turn):
    return [message.text for message in turn.request.messages if message.role != "system"]


def stored_items(proxy):
    with closing(sqlite3.connect(proxy.store)) as store:
        return b"".join(items for (items,) in store.execute("SELECT items FROM responses"))


def test_a_chain_is_endless_and_outlives_the_process(proxy, server, stream):
    chain = Chain(proxy, server.model(4000), stream, system="Be brief.")
    chain.model.queue(calls("context_notes", action="write", name="plan", text="Paint it red."))
    chain.go(f"The task is to paint the shed, {stream}.")
    for n in range(24):
        if n == 12 and stream:
            proxy.restart()
        before, turn = chain.turns[-1], chain.go(f"Question {n} {stream}: {words(400, n)}")
        assert turn.body["previous_response_id"] == before.body["id"] and "paint the shed" in turn.request.text
    assert turn.window >= 3 and "Paint it red." in turn.request.opening
    assert len({turn.headers["x-transom-conversation"] for turn in chain.turns}) == 1
    assert all("previous_response_id" not in request.body for request in chain.model.requests)
    check_fits(chain.model.requests)
    check_prefix(chain.model.requests)
    chain.model.queue(calls("context_history", id=2))
    assert f"Question 0 {stream}" in chain.go("What did I ask first?").request.results[0].text
    assert stored_items(proxy).count(f"Question 1 {stream}".encode()) == 1


def test_a_mixed_reply_is_restored(chain):
    chain.fields["tools"] = [{"type": "function", "name": "read", "parameters": {}}]
    chain.model.queue(Reply(calls=[Call("get_context_remaining"), Call("read")], reasoning="Hm."))
    [theirs] = chain.go("Read it.").calls
    turn = chain.go([{"type": "function_call_output", "call_id": theirs.id, "output": "Contents."}])
    assert "tokens left" in turn.request.results[0].text and turn.request.results[1].text == "Contents."
    chain.go("Thanks.")
    check_fits(chain.model.requests)
    check_prefix(chain.model.requests)


def test_forks_keep_apart(chain):
    chain.model.queue("A", calls("context_notes", action="write", name="side", text="Left only."), "B", "C", "D", "E")
    root = chain.go("Root")
    left, right = chain.go("Left", root), chain.go("Right", root)
    more = chain.go("More", right)
    assert said(more) == ["Root", "A", "Right", "C", "More"]
    assert b"Left only." in chain.go("More", left).request.raw


def test_instructions_are_not_inherited_and_input_may_be_a_string_or_absent(proxy, chain):
    chain.model.queue("A", "B")
    first = chain.go("One", instructions="Speak French.")
    for more, expected in ({"input": "Two"}, ["One", "A", "Two"]), ({}, ["One", "A"]):
        body = {"model": SMALL.name, "previous_response_id": first.body["id"], **more}
        assert call(proxy, "responses", body, chain.model.key).status == 200
        assert [message.text for message in chain.model.requests[-1].messages if message.role != "system"] == expected
        assert "French" not in chain.model.requests[-1].text


def test_an_item_that_follows_the_reply_stays_in_the_chain(chain):
    reference = {"type": "item_reference", "id": "msg_elsewhere"}
    chain.go("One")
    chain.go([reference, {"role": "user", "content": "Two"}])
    assert chain.go("Three").request.items.count(reference) == 1


def test_a_whole_history_can_be_continued_by_id(proxy, start):
    talk = start(SMALL, "responses")
    talk.model.queue("A", "B")
    talk.say("One")
    assert said(Chain(proxy, talk.model).go("Three", talk.say("Two"))) == ["One", "A", "Two", "B", "Three"]


def test_store_false_stores_no_items(proxy, chain):
    chain.go("Kept 4711")
    unstored = chain.go("Private 4711", store=False)
    assert "Kept 4711" in said(unstored)
    assert chain.go("Next").request.body["previous_response_id"] == unstored.body["id"]
    assert b"Kept 4711" in stored_items(proxy) and b"Private 4711" not in stored_items(proxy)


def test_an_unknown_id_goes_upstream_unmanaged(proxy, server):
    model, body = server.model(), asking("responses", SMALL.name, previous_response_id="resp_elsewhere")
    answer = call(proxy, "responses", body, model.key)
    assert answer.status == 200 and "x-transom-window" not in answer.headers and model.requests[0].body == body


def test_another_tenant_cannot_continue_a_chain(proxy, server, chain):
    turn = Chain(proxy, server.model()).go("What was said?", chain.go("A secret."))
    assert said(turn) == ["What was said?"] and turn.request.body["previous_response_id"] == chain.turns[0].body["id"]


def test_a_websocket_is_declined(proxy):
    headers = {"connection": "Upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    answer = call(proxy, "responses", headers={**headers, "sec-websocket-key": "dGhlIHNhbXBsZSBub25jZQ=="})
    assert answer.status == 426 and "HTTP" in answer.error()


def test_count_tokens_counts_the_window_and_records_nothing(proxy, start):
    talk = start(SMALL, "messages")
    chat_until(talk, 3)
    talk.add("user", "And now?")
    requests = len(talk.model.requests)
    counted = call(proxy, "/v1/messages/count_tokens", talk.body(max_tokens=None), talk.model.key).json()
    assert len(talk.model.requests) == requests
    turn = talk.send()
    assert counted == {"input_tokens": turn.request.tokens} and turn.request.tokens < turn.sent.tokens
    check_prefix(talk.model.requests)


def test_count_tokens_spends_no_handoff_and_no_reminder(proxy, start):
    talk = start(SMALL, "messages")
    talk.model.queue(words(1350))
    talk.say("Hello")
    talk.say("Go on.")
    for size in (1400, 9000):
        side = talk.fork()
        side.add("user", words(size))
        assert call(proxy, "/v1/messages/count_tokens", side.body(), talk.model.key).json()["input_tokens"] < 4000
    assert len(talk.model.requests) == 2
    turn = talk.say(words(1400))
    assert turn.window == 1 and "reminder" in turn.events


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("messages", {"context_management": {"edits": [{"type": "compact_20260112"}]}}),
        ("responses", {"context_management": [{"type": "compaction", "compact_threshold": 2000}]}),
        ("responses", {"truncation": "auto"}),
        ("responses", {"conversation": "conv_1"}),
        ("responses", {"background": True}),
    ],
)
def test_what_the_provider_manages_is_left_alone(proxy, server, api, fields):
    model, body = server.model(), asking(api, SMALL.name, **fields)
    assert call(proxy, api, body, model.key).status == 200
    assert model.requests[0].body == body


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_an_upstream_without_the_api_gets_the_setting_named(proxy, server, api, stream):
    model, missing = server.model(), Error(404, "The model `m` does not exist.")
    model.queue(Error(404, {"detail": "Not Found"}), missing)
    answers = [call(proxy, api, asking(api, SMALL.name, stream=stream), model.key) for _ in range(2)]
    assert answers[0].status == 404 and "litellm = true" in answers[0].error(api)
    assert answers[1].error(api) == missing.body
