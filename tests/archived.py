"""Moves that the tests of the archive and of memories share."""

import re

from tests.harness import calls, words

FACTS = {
    "gate": "Quillon",
    "ferry": "Juniper",
    "beagle": "Waffles",
    "landlord": "Okonkwo",
    "locker": "Obsidian",
    "choir": "Vespertine",
    "bakery": "Marzipan",
    "bicycle": "Peugeot",
    "dentist": "Lindqvist",
    "allotment": "Thistledown",
}


def fact(thing):
    return f"The name of my {thing} is {FACTS[thing]}."


def question(thing):
    return f"What is the name of my {thing}?"


def wordy(talk):
    """Replies of a usual length, by which a chat that is trimmed and has no session is recognised."""
    talk.model.script = lambda request: words(60, seed=len(talk.model.requests))
    return talk


def say_trimmed(talk, text, keep=20):
    """Like an app that sends only its system prompt and its last messages."""
    talk.add("user", text)
    head = talk.history[:1] if talk.history[0].get("role") == "system" else []
    rest = talk.history[len(head) :][-keep:]
    talk.history = head + rest[next(at for at, one in enumerate(rest) if one.get("role") == "user") :]
    return talk.send()


def chat_on(talk, exchanges=12, keep=20):
    for _ in range(exchanges):
        turn = say_trimmed(talk, f"Go on: {words(12, seed=len(talk.turns))}.", keep)
    return turn


def recalled(turn):
    """The passages in front of the newest input."""
    new = "\n".join(message.text for message in turn.request.unanswered)
    return "\n".join(
        re.findall(r"^#\d+ .*", "".join(re.findall(r"(?s)<context_recall>.*?</context_recall>", new)), re.M)
    )


def look_up(talk, **arguments):
    """Has the model call the history tool, and returns the result that it got."""
    talk.model.queue(calls("context_history", **arguments))
    return talk.say("Thanks.").request.results[-1].text


def id_in(result, text):
    return int(re.search(rf"^#(\d+) .*{text}", result, re.M)[1])
