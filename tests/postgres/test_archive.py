"""The archive and a memory, on replicas that share only PostgreSQL."""

import transom
from tests.archived import FACTS, chat_on, fact, look_up, question, say_trimmed, wordy
from tests.harness import profile

LARGE = profile(context_window=32_000)


def test_ten_early_facts_are_recalled_on_another_replica_and_after_a_kill(url, launch, start):
    first, second = (launch(args=["--store", url, "--archive"]) for _ in range(2))
    talk = wordy(start(LARGE, proxy=first))
    for thing in FACTS:
        say_trimmed(talk, fact(thing))
    chat_on(talk)
    for number, thing in enumerate(FACTS):
        if number == 5:
            first.restart()
        talk.url = (second, first)[number % 2].url
        turn = say_trimmed(talk, question(thing))
        assert FACTS[thing] not in turn.sent.text and fact(thing) in turn.request.text
    assert len({turn.headers["x-transom-conversation"] for turn in talk.turns}) == 1


def test_a_memory_follows_another_replicas_edits_and_deletions_at_once(url, launch, start):
    first, second = (launch(args=["--store", url, "--remember", "user"]) for _ in range(2))
    earlier = wordy(start(LARGE, proxy=first, user="ann"))
    for text in ("Hello there.", "Listen.", fact("gate"), fact("ferry"), "That is all."):
        earlier.say(text)
    talk = start(LARGE, proxy=second, model=earlier.model, user="ann")

    def shown(thing):
        return talk.say(question(thing)).request.text + look_up(talk, query=thing)

    assert "Quillon" in shown("gate") and "Juniper" in shown("ferry")
    earlier.edit("Quillon", "Tarragon")
    earlier.say("Go on.")
    text = shown("gate")
    assert "Tarragon" in text and "Quillon" not in text
    with transom.Transom(store=url) as other:
        other.conversations.forget(earlier.turns[-1].headers["x-transom-conversation"])
    text = shown("ferry")
    assert "Juniper" not in text and "Tarragon" not in text
