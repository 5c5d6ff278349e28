"""What the model is shown after the client has changed its history: by an edit, to save space, or by compacting."""

import json
import re
import uuid

import pytest

from tests.harness import PATHS, Call, Model, Reply, calls, words
from tests.harness.moves import proceed, roll, use
from tests.inprocess import Site

SUMMARY = "This session is being continued from a previous conversation. Summary: the shed is half painted."


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("edits"), {"m": {"context_window": 6000}}) as site:
        yield site


@pytest.fixture
def begin(shared_site, no_traceback):
    def begin(api="chat", **rest):
        model = Model(6000, script=lambda request: words(110, len(request.raw)))
        return shared_site.talk(model, "m", api, tools=["read"], **rest)

    return begin


def chat(talk, *texts):
    for text in texts:
        talk.say(text)


def buried(text):
    """The message is too long for an opening's trail."""
    return f"{words(250, 1)}. {text} {words(250, 2)}"


def handoff_of(turn):
    [handoff] = turn.request.fragments("handoff")
    return handoff.strip()


@pytest.mark.parametrize(
    ("today", "tomorrow"),
    [
        ("2027-01-31", "2027-02-01"),
        ("Sunday, January 31, 2027", "Monday, February 1, 2027"),
        ("Sun Jan 31 2027, 23:58", "Mon Feb 01 2027, 00:03"),
        ("Sonntag, 31. Januar 2027", "Montag, 1. Februar 2027"),
        ("2027年1月31日", "2027年2月1日"),
    ],
)
def test_a_new_date_in_the_system_prompt_costs_nothing(begin, today, tomorrow):
    talk = begin(system=f"Today is {today}.", headers={"x-session-id": str(uuid.uuid4())})
    talk.say("Hello")
    use(talk, "context_notes", action="write", name="log", text=f"{today}: ordered red paint.")
    roll(talk, f"On {today} we chose red.")
    talk.set_system(f"Today is {tomorrow}.")
    turn = proceed(talk)
    assert f"{today}: ordered red paint." in turn.request.opening
    assert handoff_of(turn) == f"On {today} we chose red."
    assert "edited" not in turn.events


def test_a_word_that_leaves_the_system_prompt_is_removed_until_it_returns(begin, api):
    talk = begin(api, system="The door code is zq4471.", headers={"x-session-id": str(uuid.uuid4())})
    talk.say("Hello")
    roll(talk, "The user was told zq4471 for the door.")
    talk.set_system("The door code is private.")
    turn = proceed(talk)
    assert (handoff_of(turn), turn.events) == ("The user was told [removed] for the door.", {"edited"})
    talk.set_system("The door code is zq4471.")
    assert handoff_of(proceed(talk)) == "The user was told zq4471 for the door."


def test_an_edit_costs_only_its_word_and_undoing_it_restores_that(begin, api):
    talk = begin(api)
    chat(talk, "Hello", "Fix the remaining typos.", "Thanks.")
    written = "Remaining work: chapter four, then the index."
    before = roll(talk, written).request.opening
    talk.edit("the remaining typos", "the other typos")
    turn = proceed(talk)
    assert handoff_of(turn) == "[removed] work: chapter four, then the index."
    assert "edited" in turn.events and "edited" not in proceed(talk).events
    talk.edit("the other typos", "the remaining typos")
    assert proceed(talk).request.opening == before


@pytest.mark.parametrize(
    ("old", "new", "shown"),
    [
        ("The dose is 50 mg.", "The dose is 15 mg.", "The dose is [removed] mg."),
        ("The plan is approved.", "The plan is not approved.", "The plan is approved."),
    ],
)
def test_an_edit_behind_the_window_is_shown_as_newer_than_the_handoff(begin, api, old, new, shown):
    talk = begin(api)
    chat(talk, "Hello", "Listen.", f"{words(40, 1)}. {old}", *[buried(f"Part {n}.") for n in range(2)])
    roll(talk, old)
    talk.edit(old, new)
    turn = proceed(talk)
    after_handoff = turn.request.opening.partition("</handoff>")[2]
    assert handoff_of(turn) == shown and "edited" in turn.events
    assert re.search(rf'newer than.*<user_message id="4">\n[^<]*{new}', after_handoff, re.DOTALL)
    assert proceed(talk).request.opening == turn.request.opening
    talk.say(buried("More."))
    assert "newer than" not in roll(talk, f"Now: {new}").request.opening


def test_a_deleted_message_is_named_and_the_others_keep_their_ids(begin, api):
    talk = begin(api)
    chat(talk, "Hello", "Listen.", "The code is zq4471.", "The shed is red.", "Thanks.")
    roll(talk, "The shed is red, and the code is zq4471.")
    del talk.history[4:6]
    turn = proceed(talk)
    assert handoff_of(turn) == "The shed is red, and the [removed] is [removed]."
    assert "deleted: #4, #5" in turn.request.opening
    assert '<user_message id="6">\nThe shed is red.' in turn.request.opening
    assert use(talk, "context_history", id=6).endswith("The shed is red.")
    assert use(talk, "context_history", query="shed").startswith("#6 user")
    assert "no longer" in use(talk, "context_history", id=4)


def test_an_edit_that_no_hidden_text_was_written_after_is_no_event(begin):
    talk = begin()
    talk.say("Hello")
    roll(talk)
    chat(talk, "Use red.", "Thanks.", "Go on.")
    before = talk.turns[-1].request.opening
    talk.edit("Use red.", "Use blue.")
    turn = proceed(talk)
    assert (turn.request.opening, turn.events) == (before, set())


def saves_only_text(talk):
    talk.history = [one for one in talk.history if one["role"] != "tool" and one.get("content")]
    for one in talk.history:
        one.pop("tool_calls", None)


def keeps_the_first_exchange_and_the_newest_six(talk):
    del talk.history[2:-12]


def summarises_a_result(talk):
    talk.edit(buried("The port is 8443."), "The file has settings.")


def blanks_a_short_result(talk):
    talk.edit("berth 5512", "[Old tool result content cleared]")


@pytest.mark.parametrize(
    "save_space",
    [saves_only_text, keeps_the_first_exchange_and_the_newest_six, summarises_a_result, blanks_a_short_result],
)
def test_saving_space_costs_no_fact_and_is_no_event(begin, save_space):
    talk = begin()
    chat(talk, "Hello", "We sail from Tromsø.")
    talk.model.queue(Reply("Let me look.", [Call("read", {"path": "harbour.toml"}), Call("read", {"path": "b"})]))
    talk.say("Read the settings.")
    talk.give(buried("The port is 8443."), "berth 5512")
    facts = "We sail from Tromsø. In harbour.toml the port is 8443, at berth 5512."
    use(talk, "context_notes", action="write", name="facts", text=facts)
    roll(talk, facts)
    chat(talk, *(f"Question {n}." for n in range(6)))
    save_space(talk)
    turn = proceed(talk)
    assert handoff_of(turn) == facts and turn.request.opening.count(facts) == 2
    assert "edited" not in turn.events


@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize(
    ("size", "left", "is_edit"), [(101, 0, False), (101, 50, False), (101, 51, True), (100, 0, True), (100, 5, True)]
)
def test_only_its_text_says_whether_a_result_was_cut_to_save_space(begin, api, size, left, is_edit):
    result = "berth number 55120781 ".ljust(size, "-")
    talk = begin(api)
    chat(talk, "Hello", "Listen.")
    talk.model.queue(calls("read", path="harbour.toml"))
    talk.say("Read the settings.")
    talk.give(result)
    roll(talk, "We lie at 55120781.")
    chat(talk, "Go on.")
    talk.edit(result, "-" * left)
    turn = proceed(talk)
    assert handoff_of(turn) == ("We lie at [removed]." if is_edit else "We lie at 55120781.")
    assert ("edited" in turn.events) == is_edit


def test_retrieved_text_that_is_stripped_from_a_question_stays_in_the_note(begin, api):
    talk = begin(api)
    chat(talk, "Hello", "Listen.")
    talk.model.queue(calls("context_notes", action="write", name="ferry", text="It leaves Tromsø at 06:40."))
    talk.say("<context>The ferry leaves Tromsø at 06:40.</context> When does it go?")
    talk.edit("<context>The ferry leaves Tromsø at 06:40.</context> ", "")
    assert use(talk, "context_notes", action="read", name="ferry") == "It leaves Tromsø at 06:40."
    assert "edited" not in talk.turns[-1].events


def test_a_trimmed_chat_keeps_its_ids_across_a_restart(begin, shared_site, api):
    talk = begin(api)
    for n in range(60):
        del talk.history[:-12]
        talk.say(f"Question number{n}.")
        if n % 25 == 24:
            shared_site.transom.close()
    assert len({turn.headers["x-transom-conversation"] for turn in talk.turns}) == 1
    assert use(talk, "context_history", id=2 * 57).endswith("Question number57.")


def with_notes_and_a_handoff(talk):
    talk.say("Paint the shed.")
    use(talk, "context_notes", action="write", name="plan", text="Use red.")
    roll(talk, "The ladder is by the fence.")
    title = talk.fork()
    title.history = []
    title.say("Write a title.")
    return talk.say("Summarise this conversation.")


COMPACTED = {
    "Claude Code": ("messages", [{"role": "user", "content": SUMMARY}]),
    "Codex": (
        "responses",
        [
            {"role": "user", "content": "Paint the shed."},
            {"role": "user", "content": "Another language model started to solve this problem. It is half painted."},
        ],
    ),
    "a compaction item": (
        "responses",
        [{"role": "user", "content": "It is half painted."}, {"type": "compaction", "encrypted_content": "gAAAAB"}],
    ),
}


@pytest.mark.parametrize("client", COMPACTED)
def test_notes_outlive_a_compaction_and_the_summary_takes_the_handoffs_place(begin, client):
    api, compacted = COMPACTED[client]
    talk = begin(api, headers={"x-session-id": str(uuid.uuid4())})
    before = with_notes_and_a_handoff(talk)
    for _ in range(2):
        talk.history = list(compacted)
        turn = talk.say("Go on.")
        assert turn.headers["x-transom-conversation"] == before.headers["x-transom-conversation"]
        assert turn.window == before.window + 1 and len(turn.requests) == 1
        assert "Use red." in turn.request.opening and "half painted" in turn.request.text
        assert "ladder" not in turn.request.text and "edited" not in turn.events
    assert "by the fence" in use(talk, "context_history", query="ladder")
    assert talk.turns[-1].window == turn.window


def test_a_summary_that_the_client_sends_as_a_reply_leads_back_to_the_main_line(begin):
    talk = begin(headers={"x-session-id": str(uuid.uuid4())})
    with_notes_and_a_handoff(talk)
    talk.history = []
    summary = talk.say("Summarise this transcript: the shed.").items
    talk.history = [{"role": "user", "content": "What did we do so far?"}, *summary]
    assert "Use red." in talk.say("Go on.").request.opening


@pytest.mark.parametrize("headers", [{}, {"x-session-id": "default"}, {"x-session-affinity": str(uuid.uuid4())}])
def test_a_summary_continues_nothing_without_a_random_session(begin, headers):
    talk = begin(headers=headers)
    with_notes_and_a_handoff(talk)
    talk.history = []
    assert "Use red." not in talk.say(SUMMARY).request.text


def test_a_sub_agent_does_not_continue_its_parent(begin):
    talk = begin("messages", headers={"x-claude-code-session-id": str(uuid.uuid4())})
    with_notes_and_a_handoff(talk)
    talk.history = []
    talk.headers["x-claude-code-agent-id"] = "a1"
    assert "Use red." not in talk.say(SUMMARY).request.text


def test_the_part_of_an_end_user_that_changes_with_the_session_does_not_count(begin):
    def as_claude_code(talk, device):
        session = str(uuid.uuid4())
        name = json.dumps({"device_id": device * 64, "account_uuid": "", "session_id": session}, separators=(",", ":"))
        talk.headers = {"x-claude-code-session-id": session}
        talk.fields = {"metadata": {"user_id": name}}
        return talk

    talk = as_claude_code(begin("messages"), "a")
    with_notes_and_a_handoff(talk)
    assert "Use red." in proceed(as_claude_code(talk.fork(after=talk.turns[-1]), "a")).request.text
    assert "Use red." not in proceed(as_claude_code(talk.fork(after=talk.turns[-1]), "b")).request.text


def test_a_compaction_after_a_rewind_keeps_the_notes_of_the_line_that_was_taken(begin):
    talk = begin(headers={"x-session-id": str(uuid.uuid4())})
    start = talk.say("Hello")
    use(talk, "context_notes", action="write", name="paint", text="Use blue.")
    chat(talk, "One", "Two", "Three", "Four")
    talk = talk.fork(after=start)
    use(talk, "context_notes", action="write", name="paint", text="Use red.")
    talk.history = []
    shown = talk.say(SUMMARY).request.text
    assert "Use red." in shown and "Use blue." not in shown


def test_one_off_requests_do_not_crowd_a_compacted_conversation_out_of_its_session(begin, caplog):
    talk = begin(headers={"x-session-id": str(uuid.uuid4())})
    with_notes_and_a_handoff(talk)
    for number in range(20):
        talk.history = []
        talk.say(f"Name this chat, {number}.")
    talk.history = []
    assert "Use red." in talk.say(SUMMARY).request.opening
    assert "dropped its oldest" not in caplog.text


def test_an_edited_message_that_is_later_trimmed_away_is_not_called_deleted(begin):
    talk = begin(headers={"x-session-id": str(uuid.uuid4())})
    chat(talk, "Hello", "Listen.", "One", "The dose is 50 mg.", "Two", "Three")
    roll(talk, "The dose is 50 mg.")
    talk.edit("is 50 mg", "is 15 mg")
    proceed(talk)
    del talk.history[:8]
    assert "deleted" not in proceed(talk).request.opening
