"""What the model is shown of the messages that a client no longer sends."""

import sqlite3
import uuid
from contextlib import closing

import pytest

import transom
from tests.archived import FACTS, chat_on, fact, id_in, look_up, question, recalled, say_trimmed, wordy
from tests.harness import Model, Reply, calls, check_fits, check_prefix, profile, words
from tests.harness.moves import roll
from tests.inprocess import Site
from transom.store.database import StoreFailure

LARGE = profile(context_window=32_000)
MODELS = {"large": {"context_window": 32_000}, "quiet": {"context_window": 32_000, "tools": False}}
SUMMARY = "This session is being continued from a previous conversation. We were reading files."


@pytest.fixture
def site(tmp_path, no_traceback):
    with Site(tmp_path, MODELS, archive=True) as site:
        yield site


def begin(site, api="chat", name="large", session=False, **rest):
    headers = {"x-transom-session": str(uuid.uuid4())} if session else {}
    return wordy(site.talk(Model(32_000), name, api, headers=headers, **rest))


def trimmed_after(talk, *things):
    talk.say("Hello there.")
    talk.say("I have some things to tell you.")
    for thing in things:
        talk.say(fact(thing))
    assert not any(FACTS[thing] in chat_on(talk).request.text for thing in things[:1])
    return talk


@pytest.mark.slow
def test_a_client_that_keeps_20_messages_has_ten_early_facts_recalled_across_a_kill(start, launch):
    proxy = launch(args=["--archive"])
    talk = wordy(start(LARGE, proxy=proxy, system="Be brief."))
    for thing in FACTS:
        say_trimmed(talk, fact(thing))
    chat_on(talk)
    for number, thing in enumerate(FACTS):
        if number in (0, 5):
            proxy.restart()
        turn = say_trimmed(talk, question(thing))
        assert FACTS[thing] not in turn.sent.text
        assert f"#{2 * number + 1} user: {fact(thing)}" in turn.request.text
    assert len({turn.headers["x-transom-conversation"] for turn in talk.turns}) == 1
    assert {turn.window for turn in talk.turns} == {1}
    assert "can no longer be searched" not in proxy.log


def test_without_the_archive_no_message_is_stored(tmp_path):
    with Site(tmp_path, MODELS) as site:
        turn = say_trimmed(trimmed_after(begin(site), "gate"), question("gate"))
    assert FACTS["gate"] not in turn.request.text
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert b"name of my gate" not in stored and b"Go on" not in stored


def test_each_text_is_stored_once_without_reasoning_or_media(tmp_path, api):
    image = "data:image/png;base64," + "QUJD" * 50
    parts = {
        "chat": [{"type": "text", "text": fact("gate")}, {"type": "image_url", "image_url": {"url": image}}],
        "responses": [{"type": "input_text", "text": fact("gate")}, {"type": "input_image", "image_url": image}],
        "messages": [
            {"type": "text", "text": fact("gate")},
            {"type": "image", "source": {"type": "url", "url": image}},
        ],
    }
    with Site(tmp_path, MODELS, archive=True) as site:
        talk = begin(site, api)
        talk.say("Hello there.")
        talk.say(parts[api])
        talk.model.queue(Reply("A lighthouse.", reasoning="Pondering."))
        talk.retry()
        chat_on(talk)
        assert f"user, image left out: {fact('gate')}" in recalled(say_trimmed(talk, question("gate")))
    with closing(sqlite3.connect(tmp_path / "store.db")) as store:
        texts = b"".join(data for (data,) in store.execute("SELECT data FROM archive_texts"))
    assert texts.count(fact("gate").encode()) == texts.count(b"A lighthouse.") == 1
    assert b"Pondering" not in texts and b"QUJD" not in texts


def test_the_model_searches_and_reads_what_was_trimmed(site, api):
    talk = trimmed_after(begin(site, api), "ferry", "gate")
    found = look_up(talk, query="ferry")
    assert look_up(talk, id=id_in(found, "Juniper")).endswith(f"of {len(fact('ferry'))}:\n{fact('ferry')}")


@pytest.mark.parametrize("name", MODELS)
def test_recall_in_a_first_window_keeps_the_prompt_cache(site, api, name):
    talk = trimmed_after(begin(site, api, name), "ferry", "gate")
    turns = [talk.say(question("gate")), talk.say("Thanks.")]
    site.transom.close()
    turns += talk.say(question("ferry")), talk.say(question("gate"))
    assert [FACTS["gate"] in recalled(turn) for turn in turns][::3] == [True, False]
    assert FACTS["ferry"] in turns[2].request.text
    check_fits(talk.model.requests)
    check_prefix([turn.request for turn in turns])


def test_a_quiet_window_adds_only_recall_and_only_once_something_has_gone(site):
    talk = begin(site, name="quiet")
    for text in ("Hello there.", "Listen.", fact("gate"), question("gate")):
        turn = talk.say(text)
        assert turn.request.body == turn.sent.body
    chat_on(talk)
    turn = say_trimmed(talk, question("gate"))
    assert FACTS["gate"] in recalled(turn)
    assert {**turn.request.body, "messages": []} == {**turn.sent.body, "messages": []}
    assert [one.text.rpartition("</context_recall>")[2].strip() for one in turn.request.messages] == [
        one.text for one in turn.sent.messages
    ]


def work(talk):
    talk.model.queue(calls("read", path="deploy.cfg"), calls("read", path="b"), calls("read", path="c"), "Done.")
    talk.say("Check the deployment.")
    talk.give(f"The tunnel port is 48213. {words(80)}")
    talk.give("Nothing here.")
    talk.give("Nor here.")
    return talk


def test_a_result_that_the_client_has_blanked_is_recalled_and_read_whole(site, api):
    talk = work(begin(site, api, tools=["read"]))
    talk.edit(f"The tunnel port is 48213. {words(80)}", "[Old tool result content cleared]")
    assert "48213" not in talk.say("Thanks.").request.text
    assert "tool: The tunnel port is 48213" in recalled(talk.say("What is the tunnel port?"))
    found = look_up(talk, query="tunnel port")
    assert "result of #1 read(" in found
    assert words(80) in look_up(talk, id=id_in(found, "48213"))


def test_after_a_compaction_the_model_reads_an_early_result(site, api):
    talk = work(begin(site, api, session=True, tools=["read"]))
    talk.history = []
    assert "48213" not in talk.say(SUMMARY).request.text
    assert "48213" in look_up(talk, id=2)
    assert "48213" in recalled(talk.say("What is the tunnel port?"))


def test_a_clients_order_to_write_a_summary_is_not_recalled_as_the_users(site, api):
    talk = work(begin(site, api, session=True, tools=["read"]))
    talk.model.queue("The summary of the tunnel, written in haste.")
    talk.say("CRITICAL: Respond with TEXT ONLY. Summarise the work on the tunnel port.")
    talk.history = []
    talk.say(SUMMARY)
    shown = recalled(talk.say("What is the tunnel port?"))
    assert "48213" in shown and "CRITICAL" not in shown and "in haste" not in shown


def test_trimmed_messages_are_found_in_later_windows_too(site):
    talk = trimmed_after(begin(site), "gate")
    roll(talk)
    assert fact("gate") in recalled(say_trimmed(talk, question("gate")))


@pytest.mark.parametrize("resent", [0, 2], ids=["at its first resend", "later"])
def test_an_edited_message_is_found_only_as_it_is_now(site, resent):
    talk = begin(site, session=True)
    for text in ("Hello there.", "Listen.", fact("gate"), *["Go on."] * resent):
        talk.say(text)
    talk.edit("Quillon", "Tarragon")
    chat_on(talk)
    assert "Tarragon" in recalled(say_trimmed(talk, question("gate")))
    assert "Quillon" not in look_up(talk, query="gate") + look_up(talk, id=4) + talk.turns[-1].request.text


def test_a_deleted_exchange_goes_with_its_tool_results(site):
    talk = begin(site, session=True, tools=["read"])
    chat_on(talk, 3)
    before = len(talk.history)
    after = len(work(talk).history)
    chat_on(talk, 2)
    del talk.history[before:after]
    chat_on(talk)
    assert "48213" not in look_up(talk, query="tunnel port") and "deployment" not in look_up(talk, query="deployment")


def test_a_message_that_came_back_and_was_then_edited_is_gone_under_both_ids(site):
    talk = begin(site, session=True)
    for text in ("Hello there.", "Listen.", fact("gate"), "Go on.", "And on."):
        talk.say(text)
    whole = list(talk.history)
    del talk.history[:6]
    assert "Quillon" in recalled(talk.say(question("gate")))
    talk.history[:0] = whole[2:6]
    chat_on(talk, 2)
    talk.edit("Quillon", "Tarragon")
    assert "Quillon" not in talk.say("Go on.").request.text + look_up(talk, query="gate")


def test_two_forks_give_one_id_to_different_messages(site):
    talk = begin(site, session=True)
    chat_on(talk, 2)
    forks = {"gate": talk, "ferry": talk.fork()}
    for thing, fork in forks.items():
        fork.say(fact(thing))
    for fork in forks.values():
        chat_on(fork)
    for thing, fork in forks.items():
        assert look_up(fork, id=4).endswith(fact(thing))
        assert [FACTS[other] in look_up(fork, query="name") for other in forks] == [other == thing for other in forks]


@pytest.mark.parametrize("user", [None, "ann"])
def test_under_another_system_prompt_only_an_end_user_reads_the_archive(site, user):
    talk = begin(site, system="Be brief.", user=user)
    talk.model.script = lambda request: words(300, seed=len(talk.model.requests))
    for text in ("Hello there.", fact("gate"), *(f"Go on, {n}." for n in range(5))):
        talk.say(text)
    del talk.history[3:5]
    assert "Quillon" in recalled(talk.fork().say(question("gate")))
    talk.set_system("Be long.")
    turns = [talk.say("Thanks."), talk.say(question("gate"))]
    assert len({turn.headers["x-transom-conversation"] for turn in talk.turns}) == 1
    assert ("Quillon" in turns[1].request.text + look_up(talk, id=3)) == bool(user)


def test_the_archive_is_turned_on_and_off_in_a_conversation(tmp_path):
    with Site(tmp_path, MODELS) as talk_site:
        talk = begin(talk_site, session=True)
        for text in ("Hello there.", "Listen.", fact("gate"), fact("ferry")):
            talk.say(text)
    with Site(tmp_path, MODELS, archive=True) as talk.url:
        chat_on(talk)
        assert "Quillon" in recalled(talk.say(question("gate")))
    with Site(tmp_path, MODELS) as talk.url:
        assert "Quillon" not in talk.say(question("gate")).request.text
    with Site(tmp_path, MODELS, archive=True) as talk.url:
        # An edit may have gone unseen while the archive was off.
        assert "Juniper" not in talk.say(question("ferry")).request.text
    assert len({turn.headers["x-transom-conversation"] for turn in talk.turns}) == 1


def test_while_the_store_is_down_requests_are_answered_and_their_text_is_written_later(site, monkeypatch):
    talk = trimmed_after(begin(site, session=True), "gate")
    store = site.transom.services.store

    async def fail(*_):
        raise StoreFailure("down")

    with monkeypatch.context() as patch:
        patch.setattr(store.tables.database, "write", fail)
        patch.setattr(store.tables.database, "fetch", fail)
        site.transom.services.background.submit(store.attempt(fail)).result()
        assert "Quillon" in recalled(say_trimmed(talk, question("gate")))
        say_trimmed(talk, fact("ferry"))
        chat_on(talk)
        site.transom.services.archive.drop(site.transom.services.archive.held())
        assert say_trimmed(talk, question("ferry")).text
    store.failure = None
    site.transom.close()
    assert "Juniper" in recalled(say_trimmed(talk, question("ferry")))


def test_a_client_that_is_never_recognised_does_not_have_its_history_stored_again_and_again(site, tmp_path):
    talk = begin(site)
    for number in range(8):
        talk.say(fact("gate") if number == 0 else f"Go on, {number}.")
        talk.history[-1] = {"role": "assistant", "content": f"Rewritten {number}."}
    site.transom.close()
    with closing(sqlite3.connect(tmp_path / "store.db")) as store:
        assert sum(b"Quillon" in data for (data,) in store.execute("SELECT data FROM archive_texts")) <= 2


def test_the_settings_say_what_is_wrong(tmp_path):
    with pytest.raises(ValueError, match="remember: it should be 'off', 'user' or 'tenant'"):
        transom.Transom(store=tmp_path / "store.db", remember="all")
    with pytest.raises(ValueError, match="archive: remember needs the archive"):
        transom.Transom(store=tmp_path / "store.db", remember="user", archive=False)
