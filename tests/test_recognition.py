"""Which step a request continues: retries, forks, edits, and strangers on the same key."""

import json
import re
import uuid
from itertools import pairwise

import anthropic
import openai
import pytest

from tests.harness import (
    Call,
    Error,
    Reply,
    calls,
    check_fits,
    check_prefix,
    check_promises,
    check_task,
    profile,
    words,
)
from tests.harness.moves import chat_until, proceed, roll, use
from tests.plain import call, eventually

SMALL = profile(context_window=4000)
LARGE = profile(context_window=200_000)
SECRET = "the vault code is 4711"
SUMMARY = "The conversation history before this point was compacted."
SAVE = calls("context_notes", action="write", name="vault", text=SECRET)


def confide(talk, reply="Noted.", opening="Keep my papers safe."):
    """Gives the conversation hidden state."""
    talk.model.queue(SAVE, reply)
    return talk.say(opening)


def is_recognised(talk):
    """Sends the history as it stands, and tells whether any of the hidden state came with it."""
    talk.model.queue(calls("context_notes", action="read", name="vault"))
    turn = talk.send()
    check_fits(turn.requests)
    recalled = SECRET in turn.request.last.text
    assert recalled or not any(SECRET.encode() in request.raw for request in turn.requests)
    return recalled


def test_a_retry_sends_the_same_bytes(start, api, stream):
    talk = start(SMALL, api, stream)
    first = talk.say("Hi")
    assert talk.retry().request.raw == first.request.raw
    while "reminder" not in (turn := talk.say(words(250, seed=len(talk.history)))).events:
        assert turn.window == 1
    again = talk.retry()
    assert again.request.raw == turn.request.raw
    assert "reminder" in again.events
    assert len(proceed(talk).request.fragments("context_reminder")) == 1


def test_a_retry_forgets_what_the_discarded_reply_did(start, api):
    talk = start(LARGE, api)
    talk.say("Hi")
    confide(talk)
    talk.retry()
    talk.add("user", "And now?")
    assert not is_recognised(talk)


def test_a_failed_request_spends_no_reminder(start, api):
    talk = start(SMALL, api)
    talk.model.queue(words(1600))
    talk.say("Write at length.")
    talk.model.queue(Error(500, "The server fell over."))
    with pytest.raises((openai.InternalServerError, anthropic.InternalServerError)):
        talk.say(words(950))
    failed = talk.model.requests[-1]
    assert len(failed.fragments("context_reminder")) == 1
    turn = talk.send()
    assert turn.request.raw == failed.raw
    assert "reminder" in turn.events


def test_forks_and_side_requests_leave_the_main_line_as_it_was(start, api, stream):
    talk = start(SMALL, api, stream, headers={"x-session-id": "s1"})
    title = talk.fork()
    title.say("Write a title for this chat.")
    early = talk.say("Hi")
    talk.say(words(500))
    side, old = talk.fork(), talk.fork(after=early)
    confide(side)
    roll(side)
    chat_until(old, 2, size=700)
    title.say("Shorter, please.")
    talk.add("user", "Back to the main line.")
    assert not is_recognised(talk)
    assert talk.turns[-1].window == 1
    check_promises(talk)
    check_prefix([early.request, *old.turns[0].requests])


def test_two_agents_with_the_same_task_stay_apart(start, api):
    one = start(LARGE, api)
    other = one.fork()
    confide(one, "I will take the left half.", opening="hi")
    other.model.queue("I will take the right half.")
    other.say("hi")
    for talk in (one, other):
        talk.add("user", "Go on.")
    assert (is_recognised(other), is_recognised(one)) == (False, True)


def test_the_same_reply_alone_proves_nothing(start, api):
    one = start(LARGE, api)
    other = one.fork()
    confide(one, "Hello!", opening="hi, I am Ada")
    other.add("user", "hi, I am Bo")
    other.history += one.turns[0].items
    other.add("user", "Go on.")
    assert not is_recognised(other)


def test_another_key_inherits_nothing(start, api):
    talk = start(LARGE, api, tools=["read"], headers={"x-transom-session": "s1"})
    confide(talk, calls("read"))
    talk.add_results("Done.")
    stranger = start(LARGE, api, tools=["read"], headers={"x-transom-session": "s1"})
    stranger.history = list(talk.history)
    assert (is_recognised(stranger), is_recognised(talk)) == (False, True)


@pytest.mark.parametrize(("api", "field"), [("chat", "user"), ("responses", "safety_identifier")])
def test_a_user_field_narrows_the_tenant(start, api, field):
    talk = start(LARGE, api, **{field: "ada"})
    confide(talk)
    talk.add("user", "Go on.")
    other = talk.fork()
    other.fields[field] = "bo"
    assert (is_recognised(other), is_recognised(talk)) == (False, True)


@pytest.mark.parametrize(
    ("call_id", "proves"),
    [
        ("call_Zq81LmN4vB7xK2pW", True),
        ("550e8400-e29b-41d4-a716-446655440000", True),
        ("call_Zq81LmN4vB7xK2p", False),
        ("functions.searchKnowledgeBase:0", False),
        ("searchKnowledgeBase12", False),
        ("call_0000000000000000000000a1", False),
        ("call1735689600123456", False),
    ],
)
def test_a_random_call_id_is_proof_after_an_edit(start, api, call_id, proves):
    talk = start(LARGE, api, tools=["searchKnowledgeBase"])
    talk.model.queue("Welcome aboard.")
    talk.say("Hi")
    confide(talk, Reply(calls=[Call("searchKnowledgeBase", id=call_id)]))
    talk.add_results("Done.")
    talk.edit("aboard", "ashore")
    assert is_recognised(talk) == proves
    assert "ashore" in talk.turns[-1].request.text
    assert "aboard" not in talk.turns[-1].request.text


def test_a_call_id_that_a_cache_may_have_repeated_for_a_reworded_question_is_no_proof(start, api):
    talk = start(LARGE, api, tools=["searchKnowledgeBase"])
    talk.say("Hi")
    confide(talk, Reply(calls=[Call("searchKnowledgeBase", id="call_Zq81LmN4vB7xK2pW")]))
    talk.add_results("Done.")
    talk.edit("my papers", "the deeds")
    assert not is_recognised(talk)


def test_a_call_id_issued_twice_is_no_proof(start, api):
    reply = Reply(calls=[Call("read", id="call_Zq81LmN4vB7xK2pW")])
    one = start(LARGE, api, tools=["read"])
    other = one.fork()
    other.model.queue(reply)
    other.say("Something else.")
    confide(one, reply)
    other.add_results("Done.")
    other.edit("Something else.", "Something new.")
    assert not is_recognised(other)


def check_session_proof(talk, header):
    talk.say("Hi")
    confide(talk, opening="Keep my papers safe. [retrieved: page 3]")
    talk.edit(" [retrieved: page 3]", "")
    talk.add("user", "Go on. [retrieved: page 9]")
    elsewhere, unanswered, stranger = talk.fork(), talk.fork(), talk.fork()
    elsewhere.headers[header] = "s2"
    unanswered.edit("Noted.", "Something that was never said.")
    stranger.edit('"Hi"', '"Good day"')
    assert [is_recognised(each) for each in (elsewhere, unanswered, stranger, talk)] == [False, False, False, True]


@pytest.mark.parametrize(
    "header", ["x-transom-session", "x-session-id", "session_id", "x-session-affinity", "X-OpenWebUI-Chat-Id"]
)
def test_a_session_header_the_first_request_and_the_reply_are_proof(start, header):
    check_session_proof(start(LARGE, headers={header: "s1"}), header)


def test_more_session_headers_can_be_configured(start, launch):
    proxy = launch({"server": {"session_headers": ["X-Ticket"]}})
    check_session_proof(start(LARGE, proxy=proxy, headers={"x-ticket": "s1"}), "x-ticket")


def test_a_seeded_reply_under_a_reused_header_inherits_nothing(start, api):
    one = start(LARGE, api, headers={"x-session-affinity": "node-1"})
    other = one.fork()
    confide(one, "OK.")
    other.add("user", "Answer in French.")
    other.add("assistant", "OK.")
    other.add("user", "Go on.")
    assert not is_recognised(other)


def converse(talk, turns, size=30):
    for _ in range(turns):
        n = len(talk.history)
        talk.model.queue(f"Reply {n}: {words(size, seed=n)}")
        talk.say(f"Question {n}.")


def test_a_seeded_reply_that_the_model_once_gave_does_not_lead_back(start):
    talk = start(LARGE, headers={"x-session-id": "s1"})
    talk.model.queue("Ok.")
    talk.say("Hi")
    converse(talk, 2)
    confide(talk, words(30))
    talk.add("user", "I committed the changes with git hash 1a2b3c4.")
    talk.add("assistant", "Ok.")
    talk.add("user", "Go on.")
    assert is_recognised(talk)


@pytest.mark.parametrize("size", [25, 120], ids=["too short to be a proof", "a proof"])
def test_real_replies_do_not_take_the_place_of_examples_that_moved(start, size):
    talk = start(SMALL)
    talk.add("user", "Greet me.")
    talk.add("assistant", "Ahoy, as an example.")
    for n in range(4):
        at = len(talk.history)
        talk.add("user", "Here are the files.")
        talk.add("assistant", "Ok.")
        talk.model.queue(f"Real reply {n}: {words(size, seed=n)}")
        talk.say(f"Question {n}.")
        del talk.history[at : at + 2]
    converse(talk, 8)
    roll(talk, "The shed is red.")
    request = proceed(talk).request
    assert "Question 0." in request.opening
    assert [text.strip() for text in request.fragments("assistant_message")] == ["Ahoy, as an example."]


def test_an_example_that_reads_like_the_first_reply_is_still_kept(start):
    talk = start(SMALL)
    for question, example in (("Be brief.", "Ok."), ("Greet me.", "Ahoy, as an example.")):
        talk.add("user", question)
        talk.add("assistant", example)
    talk.model.queue("Ok.")
    talk.say("Hi")
    converse(talk, 4)
    talk.edit("Question 6.", "Question six.")
    roll(talk, "The shed is red.")
    assert "Ahoy, as an example." in proceed(talk).request.opening


def test_fixing_an_early_typo_changes_nothing_else(start, api):
    talk = start(SMALL, api)
    converse(talk, 12)
    roll(talk, "The shed is red.")
    confide(talk)
    converse(talk, 10)
    before = talk.turns[-1].request
    talk.edit("Question 2.", "Question two.")
    turn = proceed(talk)
    assert turn.window == 2 and "The shed is red." in turn.request.opening
    assert turn.request.messages[2 : len(before.messages)] == before.messages[2:]


@pytest.mark.parametrize(("missing", "proves"), [([2], True), ([1, 3], True), ([0], True), ([0, 1, 2], False)])
def test_with_user_messages_gone_three_replies_must_be_left(start, api, missing, proves):
    talk = start(LARGE, api)
    converse(talk, 4, size=60)
    confide(talk, words(60))
    for turn in reversed(missing):
        del talk.history[2 * turn : 2 * turn + 2]
    talk.add("user", "Go on.")
    assert is_recognised(talk) == proves


@pytest.mark.parametrize(("fields", "size", "proves"), [({}, 3, False), ({"user": "ada"}, 3, True), ({}, 30, True)])
def test_a_small_part_of_a_chat_also_needs_an_end_user_or_much_typed_text(start, fields, size, proves):
    talk = start(LARGE, **fields)
    confide(talk)
    for n in range(10):
        talk.model.queue(words(60, seed=n))
        talk.say(words(size, seed=-n))
    del talk.history[:-6]
    talk.add("user", "Go on.")
    assert is_recognised(talk) == proves


def test_replies_from_before_a_conversation_was_recognised_count(start):
    talk, ids = start(LARGE), []
    for n in range(6):
        talk.model.queue(f"Reply {n}: {words(30, seed=n)}")
        ids.append(talk.say(f"[page {n}] Question {n}.").headers["x-transom-conversation"])
        talk.edit(f"[page {n}] ", "")
    assert len(set(ids)) == 3 and len(set(ids[2:])) == 1


def test_the_hidden_rounds_of_a_deleted_exchange_go_and_the_others_stay_in_place(start, api):
    talk = start(LARGE, api)
    for n in range(5):
        talk.model.queue(calls("context_history", query=f"topic{n}"), f"Reply {n}: {words(60, seed=n)}")
        talk.say(f"Question {n}.")
    del talk.history[4:6]
    messages = proceed(talk).request.messages
    asked = [(then.text, now.calls[0].json) for then, now in pairwise(messages) if now.calls]
    assert asked == [(f"Question {n}.", f'{{"query": "topic{n}"}}') for n in (0, 1, 3, 4)]


@pytest.mark.parametrize(
    ("kept", "change", "session", "proves"),
    [
        (3, None, None, True),
        (2, None, None, False),
        (3, "Question", None, False),
        (3, "Monday", None, False),
        (3, "Monday", "s1", True),
    ],
)
def test_without_its_front_a_history_needs_three_replies_in_the_same_setting(start, kept, change, session, proves):
    talk = start(LARGE, system="It is Monday.", headers={"x-session-id": session} if session else {})
    confide(talk)
    converse(talk, 5, size=60)
    del talk.history[1 : -2 * kept]
    if change:
        talk.edit(change, "Otherwise")
    talk.add("user", "Go on.")
    assert is_recognised(talk) == proves


@pytest.mark.parametrize("last", [words(200), calls("read", path="a")], ids=["text", "call"])
def test_a_shared_chat_takes_nothing_to_another_system_prompt_and_session(start, api, last):
    talk = start(SMALL, api, system="Ada earns 91,000.", tools=["read"], headers={"x-session-id": "ada"})
    confide(talk, words(200))
    roll(talk, "Ada earns 91,000.")
    talk.model.queue(last)
    proceed(talk)
    talk.add_results("Done.") if talk.turns[-1].calls else talk.add("user", "Go on.")
    other = talk.fork()
    other.set_system("Be brief.")
    other.headers = {"x-session-id": "bo"}
    assert not is_recognised(other)
    assert not any(b"91,000" in request.raw for request in other.turns[-1].requests)
    assert is_recognised(talk)


@pytest.mark.parametrize("private", ["system prompt", "first request", "session"])
def test_each_of_many_twins_keeps_to_its_own_notes(start, proxy, private):
    model = start(LARGE).model

    def ask(user, history):
        mine = {private: f"user-{user}."}
        messages = [
            {"role": "system", "content": f"Serve {mine.get('system prompt')}"},
            {"role": "user", "content": f"Greet {mine.get('first request')}"},
            *history,
        ]
        headers = {"x-session-id": mine["session"]} if private == "session" else {}
        assert call(proxy, "chat", {"model": LARGE.name, "messages": messages}, model.key, headers).status == 200
        return set(re.findall(r"note-\d+", model.requests[-1].raw.decode()))

    history = []
    for turn in range(3):
        for user in range(24):
            saves = [] if turn else [calls("context_notes", action="write", name="mine", text=f"note-{user}")]
            model.queue(*saves, words(150, seed=turn))
            assert ask(user, history) == {f"note-{user}"}
        history += [{"role": "assistant", "content": words(150, seed=turn)}, {"role": "user", "content": "More."}]
    assert ask(99, history) == set()


@pytest.mark.parametrize(("session", "size", "proves"), [("s1", 200, True), ("s1", 5, False), (None, 200, False)])
def test_a_rotated_key_needs_the_session_header_and_the_replies(start, server, api, session, size, proves):
    talk = start(SMALL, api, headers={"x-session-id": f"{session}-{api}"} if session else {})
    confide(talk, words(size))
    roll(talk, "The shed is red.")
    for _ in range(3 if proves else 1):
        talk.model = server.model()
        talk.add("user", "Go on.")
        assert is_recognised(talk) == proves
        assert ("The shed is red." in talk.turns[-1].request.text) == proves


def test_the_thread_id_follows_the_session_header(start):
    talk = start(LARGE)

    def thread(opening, session):
        fork = talk.fork()
        fork.headers = {"x-session-id": session} if session else {}
        return fork.say(opening).request.identity["Thread id"]

    assert thread("One.", "private-a") == thread("Two.", "private-a") != thread("One.", "private-b")
    assert "private" not in thread("One.", "private-a")
    assert thread(words(500) + " one", None) == thread(words(500) + " two", None) != thread("Three.", None)


@pytest.mark.parametrize(
    ("replies", "size", "proves"), [(3, 300, True), (3, 200, False), (1, 900, True), (14, 65, True)]
)
def test_the_system_prompt_may_change_once_enough_replies_match(start, api, replies, size, proves):
    talk = start(LARGE, api, system="Today is Monday.")
    confide(talk, words(size))
    for n in range(1, replies):
        talk.model.queue(words(size, seed=n))
        proceed(talk)
    talk.set_system("Today is Tuesday.")
    talk.add("user", "And today?")
    assert is_recognised(talk) == proves
    assert talk.turns[-1].request.messages[0].text.startswith("Today is Tuesday.")


def test_chinese_replies_prove_as_much_in_a_third_of_the_characters(start):
    talk = start(LARGE, system="今天是星期一。")
    confide(talk, "小船经过古老的石桥，雨落在山上。" * 90)
    talk.set_system("今天是星期二。")
    talk.add("user", "今天呢？")
    assert is_recognised(talk)


def walk(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from walk(inner)


def reformat_arguments(talk):
    for node in walk(talk.history):
        if "arguments" in node:
            node["arguments"] = json.dumps(json.loads(node["arguments"]), indent=2, sort_keys=True)
        if node.get("type") == "tool_use":
            node["input"] = dict(sorted(node["input"].items()))


def to_parts_with_a_marker(talk):
    part = {"type": "input_text" if talk.api == "responses" else "text", "text": talk.history[0]["content"]}
    talk.history[0]["content"] = [{**part, "cache_control": {"type": "ephemeral"}}]


def strip_text(talk):
    talk.edit("  Padded.  ", "Padded.")


def swap_null_and_empty(talk):
    for node in walk(talk.history):
        if node.get("role") == "assistant" and not node.get("content"):
            node["content"] = "" if node.get("content") is None else None


def drop_reasoning(talk):
    talk.history = [item for item in talk.history if item.get("type") != "reasoning"]
    for node in talk.history:
        node.pop("reasoning_content", None)
        if isinstance(node.get("content"), list):
            node["content"] = [part for part in node["content"] if part["type"] != "thinking"]


def drop_item_ids(talk):
    drop_reasoning(talk)
    for node in talk.history:
        node.pop("id", None)
        node.pop("status", None)


@pytest.mark.parametrize(
    "habit",
    [reformat_arguments, to_parts_with_a_marker, strip_text, swap_null_and_empty, drop_reasoning, drop_item_ids],
)
def test_the_habits_of_clients_do_not_hide_a_history(start, api, habit):
    talk = start(LARGE, api, tools=["read"])
    confide(talk, Reply(calls=[Call("read", {"path": "é", "lines": [1, 2]}, id="c1")], reasoning="Read it."))
    talk.model.queue("  Padded.  ")
    talk.give("Done.")
    habit(talk)
    talk.add("user", "Go on.")
    assert is_recognised(talk)


def test_a_result_that_the_client_blanked_reaches_the_model_blanked(start, api):
    talk = start(LARGE, api, tools=["read"])
    confide(talk, calls("read", path="a"))
    talk.model.queue(calls("read", path="b"))
    talk.give("The bulky text of a.")
    talk.add_results("The text of b.")
    talk.edit("The bulky text of a.", "[cleared]")
    assert is_recognised(talk)
    assert "bulky" not in talk.turns[-1].request.text


def test_a_client_that_compacts_keeps_its_notes(start, proxy, api):
    talk = start(SMALL, api, tools=["read"], headers={"session_id": str(uuid.uuid4())})
    confide(talk)
    chat_until(talk, 2, size=700)
    talk.model.queue(calls("read", path="a"))
    last = proceed(talk)
    talk.history = [{"role": "user", "content": f"{SUMMARY} Summary: papers are kept."}, *last.items]
    talk.add_results("The text of a.")
    seen = len(proxy.log)
    assert is_recognised(talk)
    request = talk.turns[-1].requests[0]
    assert "Summary: papers are kept." in request.text
    assert request.last.text == "The text of a."
    assert "Question" not in request.text
    assert eventually(lambda: "compact" in proxy.log[seen:], 5)  # A request is logged after its reply.
    proceed(talk)
    check_prefix([request for turn in talk.turns[-2:] for request in turn.requests])


def test_an_unknown_history_over_the_limit_is_answered_and_then_known(start, api):
    talk = start(SMALL, api)
    for n in range(40):
        talk.add("user", f"Question {n}: {words(100, seed=n)}")
        talk.add("assistant", f"Reply {n}: {words(100, seed=-n)}")
    turn = talk.say("What was the first question?")
    assert [request.asks_for_handoff for request in turn.requests] == [True, False]
    assert turn.request.fragments("handoff")
    assert re.search(r"^#14\b", use(talk, "context_history", query='"Question 7"'), re.M)
    assert talk.turns[-1].request.window == turn.request.window
    check_promises(talk)


def test_a_client_that_is_never_recognised_still_keeps_its_cache(start, api):
    talk = start(SMALL, api)
    for n in range(45):
        turn = talk.say(f"Question {n}: {words(120, seed=n)}")
        talk.history[len(turn.sent.items) :] = [{"role": "assistant", "content": f"The client's own wording {n}."}]
        check_task(turn.sent, turn.requests)
    check_fits(talk.model.requests)
    requests = [request for request in talk.model.requests if not request.asks_for_handoff]
    assert len(requests) == 45
    # The newest message may differ, as a reminder cannot be put back without a step.
    breaks = [now for then, now in pairwise(requests) if now.items[: len(then.items) - 1] != then.items[:-1]]
    assert 1 <= len(breaks) <= 8
    assert 1 <= len(talk.model.asks) <= len(breaks)
