"""What the dashboard's routes make of the archive, and of errors' messages. tests/browser has the page itself."""

import json

import httpx2
import pytest

from tests.cli import transom
from tests.harness import Error, Proxy, calls, words
from tests.harness.moves import chat_until, use
from tests.plain import asking, call, eventually
from tests.stores import ask
from tests.test_dashboard import SMALL, address, fail, name_of
from transom.overview import search
from transom.overview.texts import terms_of
from transom.upstream.message import short_message


@pytest.fixture(scope="module")
def archiving(server, tmp_path_factory):
    with Proxy(server.url, tmp_path_factory.mktemp("archiving"), {"store": {"archive": True}}) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def get(archiving):
    with httpx2.Client(verify=False, trust_env=False, timeout=60) as http:
        http.get(address(archiving))
        yield lambda path, **query: http.get(f"{archiving.url}/ui/api/{path}", params=query).json()


@pytest.mark.parametrize(("api", "kept"), [("chat", None), ("messages", None), ("chat", 12)])
def test_a_sentence_is_said_to_be_in_view_exactly_when_the_upstream_got_it(get, archiving, start, api, kept):
    talk = start(SMALL, api, proxy=archiving, tools=["read"], headers={"x-transom-session": f"seen-{api}-{kept}"})
    marks = ["amber 1101", "basil 2202", "cedar 3303", "dill 4404"]
    talk.model.queue(calls("read", path="a"), f"{words(80)} The shelf holds {marks[1]}. {words(80, 1)}")
    talk.say(f"Paint the shed {marks[0]}.")
    talk.give(f"The lid says {marks[2]}. {words(4000, 2)} The jar says {marks[3]}. {words(4000, 3)}")
    for _ in range(24):
        talk.history[:] = talk.history[-kept:] if kept and len(talk.history) > kept + 2 else talk.history
        talk.say(words(350, len(talk.turns)))
    talk.say("What does the shelf hold, basil?")
    talk.say("What does the jar say, dill?")

    fates = set()
    for number in {1, 2, 3, *range(len(talk.turns), 0, -4), len(talk.turns) - 1}:
        for mark in marks:
            sight = get(f"conversations/{name_of(talk)}/requests/{number}", q=mark)
            assert sight["seen"] == (mark in json.dumps(talk.turns[number - 1].request.body)), (number, mark)
            fates.update(message["fate"] for message in sight["messages"])
    assert fates >= {"in_view", "cut", "recalled", *(["dropped"] if kept else ["quoted", "left_out"])}


def test_what_was_edited_out_is_not_shown_or_found(get, archiving, start):
    talk = start(SMALL, proxy=archiving, headers={"x-transom-session": "edited"})
    talk.say("My locker is quince 9931.")
    chat_until(talk, 2, size=900)
    assert [row["title"] for row in get("conversations", q="9931")["conversations"]] == ["My locker is quince 9931."]
    other = start(SMALL, proxy=archiving, headers={"x-transom-session": "edited-early"})
    for text in ("My safe is medlar 5512.", "Go on.", "And on."):
        other.say(text)
    assert get(f"conversations/{name_of(other)}")["conversation"]["title"] == "My safe is medlar 5512."
    other.edit("medlar 5512", "shut")
    other.say("Once more.")

    assert get("conversations", q="medlar")["conversations"] == []
    assert get(f"conversations/{name_of(other)}")["conversation"]["title"] == "My safe is shut."
    before, after = (get(f"conversations/{name_of(other)}/requests/{number}") for number in (3, 4))
    assert "medlar" not in str(before) and before["without_text"] == 0
    assert (after["messages"][-1]["text"], after["messages"][-1]["fate"]) == ("My safe is shut.", "in_view")


def test_what_the_model_read_in_another_conversation_was_in_view(launch, start):
    proxy = launch({"store": {"remember": "tenant"}, "budget": {"recall": False}})
    earlier = start(SMALL, proxy=proxy)
    earlier.say("The gate's code is zebrafish 4417.")
    later = start(SMALL, proxy=proxy, model=earlier.model)
    assert "4417" in use(later, "context_history", action="search", query="zebrafish")
    path = f"/ui/api/conversations/{name_of(later)}/requests/1?q="
    token = address(proxy).partition("=")[2]
    assert call(proxy, f"{path}4417", key=token).json()["seen"]
    assert f"[text of conversation {name_of(earlier)[:8]}]" in call(proxy, path, key=token).body.decode()

    call(proxy, f"/ui/api/conversations/{name_of(earlier)}", key=token, method="DELETE")
    assert b"4417" not in call(proxy, path, key=token).body


def test_a_search_says_when_it_has_not_read_everything(archiving, start, monkeypatch):
    old, new = start(SMALL, proxy=archiving), start(SMALL, proxy=archiving)
    for talk in (old, new):
        talk.say(f"Water the tamarind. {words(300)}")

    def searched():
        found = ask(str(archiving.store), lambda tables: search.search(tables, ["tamarind"], {}, 10))
        return [one.id for one in found.conversations], found.unsearched

    eventually(lambda: searched() == ([name_of(new), name_of(old)], False))
    monkeypatch.setattr(search, "_BYTES_AT_ONCE", 1)
    monkeypatch.setattr(search, "MOST_ARCHIVED_BYTES", 1000)
    assert searched() == ([name_of(new)], True)


def test_messages_of_unmanaged_requests_and_handoffs_are_kept_until_their_user_is_forgotten(get, archiving, start):
    talk = start(SMALL, proxy=archiving, user="ann")
    fail(talk, Error(400, "No first persimmon."))
    talk.say("Hello.")
    talk.model.handoff, talk.headers["x-transom"] = Error(403, "No handoff persimmon."), "rollover"
    talk.say("Go on.")
    talk.model.queue(Error(500, "No unmanaged persimmon."))
    call(archiving, "chat", asking("chat", SMALL.name, user="ann"), talk.model.key, {"x-transom": "off"})

    def messages():
        return {text for one in get("incidents")["incidents"] for text in one["messages"] if "persimmon" in text}

    eventually(lambda: messages() == {f"No {kind} persimmon." for kind in ("first", "handoff", "unmanaged")})
    transom("forget", "--user", "ann", "--store", archiving.store)
    eventually(lambda: not messages())
    assert not any(b"persimmon" in file.read_bytes() for file in archiving.store.parent.glob("store.db*"))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"error": {"message": "Bad key: sk-proj-ab12********wxyz. See the docs."}}, "Bad key: [key] See the docs."),
        ({"error": "my-own-secret\nis\0 wrong"}, "[key] is wrong"),
        ({"detail": [{"msg": "x is no axis", "input": "private"}]}, "[key] is no axis"),
        ({"error": {"message": "Provider error", "metadata": {"raw": '{"error": {"message": "Busy"}}'}}}, "Busy"),
        (
            [{"error": {"message": f"Token {'a1' * 16} of claude-sonnet-4-5-20250929"}}],
            "Token [key] of claude-sonnet-4-5-20250929",
        ),
        ({"message": "half \ud800 " + "long " * 100}, f"half {'long ' * 59}…"),
        ({"input": "private"}, ""),
    ],
)
def test_an_errors_message_is_one_short_line_with_no_key(body, expected):
    assert short_message(json.dumps(body).encode(), ["my-own-secret", "x", ""]) == expected


def test_a_query_has_words_and_phrases():
    assert terms_of('Red "barn  DOOR" red „zu Hause“ "" "half a') == ["red", "barn door", "zu hause", "half a"]
