"""Recall from histories that hold thoughts, repeat themselves, or mix a program's text with a person's."""

import re

import pytest

from tests.harness import Model, calls, count, words
from tests.inprocess import Site
from tests.test_recall import ASK_GATE, BARE, FERRY, GATE, has, recalled, tell
from transom.history.items import Item, Role
from transom.history.steps import Cut
from transom.window.cutting import cut_item


@pytest.fixture
def site(tmp_path, no_traceback):
    with Site(tmp_path, {"small": BARE}) as site:
        yield site


def ask(talk, text=ASK_GATE):
    """The turn, without any handoff that was prepared after it."""
    turn = talk.say(text)
    turn.requests = [request for request in turn.requests if not request.asks_for_handoff]
    return turn


@pytest.mark.parametrize("apart", [False, True], ids=["in a reply", "as a message"])
def test_a_thought_is_not_recalled_nor_shown_to_another_tenant(site, apart):
    for code in "1111", "2222":
        talk, thought = site.talk(Model(), "small", "responses"), f"<think>The code of the gate is {code}.</think>"
        talk.say("Hello.")
        talk.add("user", "Choose.")
        for text in [thought, GATE] if apart else [thought + GATE]:
            talk.add("assistant", text)
        turn = ask(tell(talk))
        assert has(turn, GATE) and not re.search("1111|2222", "".join(recalled(turn)))


def test_a_passage_stays_the_same_when_the_client_drops_a_thought(site):
    talk, thought = site.talk(Model(), "small"), f"<think>{words(100)}</think>\n\n"
    talk.say("Hello.")
    talk.model.queue(thought + GATE)
    talk.say("Choose.")
    asked = ask(tell(talk))
    talk.history[3]["content"] = GATE
    assert f"#3 assistant: {GATE}" in recalled(asked)
    assert ask(talk, "Thanks.").request.fragments("context_recall") == asked.request.fragments("context_recall")


def test_the_marker_in_a_cut_reply_counts_from_after_its_thought():
    item = Item(Role.ASSISTANT, f"<think>Hm.</think>\n{words(400)}")
    shown = cut_item(item, Cut(1, 0, text=200, results=None, reader="context_history"), 1).text
    offset = int(re.search(r"offset\D+(\d+)", shown)[1])
    assert shown.startswith(f"<think>Hm.</think>\n{item.transcript()[:offset]}\n")


def test_passages_keep_their_order_when_a_deletion_moves_a_message_that_was_repeated(site):
    talk = tell(site.talk(Model(), "small"), FERRY, GATE, "The code of the gate is 7733.", GATE)
    ask(talk)
    del talk.history[2:4]
    (shown,) = ask(talk, "Thanks.").request.fragments("context_recall")
    assert re.findall(r"#(\d+) user: The code of the gate is (\d+)", shown) == [
        ("4", "4821"),
        ("6", "7733"),
        ("8", "4821"),
    ]


def test_what_a_program_put_in_a_user_message_does_not_speak_as_the_user(site, api):
    talk, kind = site.talk(Model(), "small", api), "input_text" if api == "responses" else "text"
    talk.say("Hello.")
    talk.say(f"<system-reminder>{words(100)}. {GATE} {words(100)}</system-reminder>\nGo on.")
    talk.say([{"type": kind, "text": "The gate is red."}, {"type": kind, "text": "Its code is secret."}])
    passages = recalled(ask(tell(talk)))
    assert [one.partition(":")[0] for one in passages if GATE in one] == ["#2 client"]
    assert "#4 user: The gate is red. Its code is secret." in passages


def test_what_the_user_typed_after_a_result_is_the_users(site):
    talk = site.talk(Model(), "small", "messages", tools=["read"])
    talk.model.queue(calls("read", path="poem.txt"))
    talk.say("Read the file.")
    talk.add_results(words(50))
    talk.history[-1]["content"].append({"type": "text", "text": f"{words(120)}. {GATE}"})
    talk.send()
    passages = recalled(ask(tell(talk)))
    assert [one.partition(":")[0] for one in passages if GATE in one] == ["#2 user"]


def test_escaped_tags_count_towards_the_allowance(site):
    talk = tell(site.talk(Model(), "small"), *(f"The code of gate {n} is {'<note' * 70}" for n in range(8)))
    (shown,) = ask(talk).request.fragments("context_recall")
    assert count(shown) <= BARE["context_window"] // 8


@pytest.mark.parametrize("length", [10, 60, 300])
def test_a_correction_that_follows_at_once_comes_at_any_length(site, length):
    talk, correction = site.talk(Model(), "small"), "Actually, make that 7733."
    for text in "Hello.", GATE, f"{correction} {words(length)}":
        talk.say(text)
    turn = ask(tell(talk))
    assert has(turn, GATE) and correction in turn.request.text


CORRECTED = [
    ("The wifi password is tulip77.", "No it's rose88", "wifi password?"),
    ("The invoice total is 310.", "That should be 130.", "What was the invoice total?"),
    ("Mein Schließfach hat die Nummer 412.", "Nein, es ist die 421.", "Welche Nummer hat mein Schließfach?"),
    ("A senha do portão é girassol.", "Não, é margarida.", "Qual é a senha do portão?"),
    ("Mój pociąg odjeżdża o 7:15.", "Przepraszam, o 8:15.", "Kiedy odjeżdża mój pociąg?"),
    ("Kedimin adı Pamuk.", "Hayır, Boncuk.", "Kedimin adı ne?"),
    ("رقم غرفتي هو 512.", "عفوا، أقصد 521.", "ما هو رقم غرفتي؟"),
    ("我的航班号是CA1234。", "哦，搞错了，应该是MU5678。", "我的航班号是多少"),
    ("我的房間號碼是808。", "不對，是909。", "我的房間號碼是多少？"),
    ("会議は火曜日の三時です。", "すみません、間違えました。水曜日です。", "会議はいつですか"),
    ("제 사물함 번호는 312입니다.", "아니요, 321입니다.", "제 사물함 번호가 뭐였죠?"),
]


@pytest.mark.parametrize(("fact", "correction", "question"), CORRECTED, ids=range(len(CORRECTED)))
def test_a_correction_that_repeats_no_word_comes_in_its_own_language(site, fact, correction, question):
    turn = ask(tell(site.talk(Model(), "small"), fact, correction), question)
    assert has(turn, fact) and has(turn, correction)
