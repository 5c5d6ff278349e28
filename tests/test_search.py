import asyncio
import json
import random
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import pytest
import Stemmer
from hypothesis import given, settings
from hypothesis import strategies as st

from bench import recall as bench
from tests.plain import eventually
from transom.engine.indexes import Indexes
from transom.history.history import History
from transom.history.items import Call, Item, Role
from transom.lru import Lru
from transom.search import hits
from transom.search.index import Index, Passage
from transom.search.recall import InView
from transom.search.words import languages, terms_of
from transom.window.recall import Question
from transom.wire.apis import CHAT
from transom.wire.reader import Reader

FILLER = [f"Step {n}: the build ran and the tests in the file passed." for n in range(40)]
PADDING = "Nothing of note happened here. " * 100
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
shared = pytest.mark.skipif(not bench.CONVERSATIONS.is_dir(), reason="needs the shared conversations")


def indexed(texts):
    return bench.indexed((text, Role.USER) for text in texts)


def search(texts, query, **options):
    return hits.search(indexed(texts), query, **options)


def ids(texts, query, **options):
    return [hit.id for hit in search(texts, query, **options)]


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("call parse_retry_after(header)", "parse_retry_after"),
        ("new ToolExecutionComponent()", "ExecutionComp"),
        ("new ToolExecutionComponent()", "where do we use toolexecution in the build?"),
        ("open src/net/retry-policy.ts now", "et/retry-pol"),
        ("TypeError: x is not\n      a function", "typeerror: x is not a function"),
        ("commit 9f3c2ab71de0", "9f3c2ab"),
        ("if (a ?? b) return", "??"),
        ("the flag is --no-verify", '"--no-verify"'),
        ('print("one")\nprint("two")', r"print(\"one\")\nprint"),
        ("I booked two flights to Lisbon.", "Which flight was I booking?"),
        ("We met at the Café Zoë.", "cafe zoe"),
        ("İİİİ" * 100 + " Straße gesperrt", "STRASSE GESPERRT"),
        ("Сервер перезапустился ночью", "запустил"),
        ("Die Rechnungen liegen im Keller.", "Wo ist die Rechnung?"),
        ("Nous avons réservé deux chambres.", "Quand est-ce que je dois réserver ?"),
        ("Ayer cantamos en Sevilla.", "¿Dónde fue que cantaron?"),
        ("Мы купили новую машину.", "Какая у нас машина?"),
        ("shipped 🚀 today", "🚀"),
        ("我下周要去杭州出差。", "杭州"),
        ("我家的猫叫团子。", "猫"),
        ("我最喜欢的电影是千与千寻。", "我喜欢什么电影？"),
        ("请用Python写脚本", "python"),
        ("東京タワーに行きました", "タワー"),
        ("Αγόρασα ένα αυτοκίνητο.", "του αυτοκινήτου"),
        ("मेरी किताबें मेज़ पर हैं", "किताब कहाँ है"),
        ("ฉันชอบกินข้าวผัดมาก", "ข้าว"),
        ("내일 서울에서 만나요", "서울"),
    ],
)
def test_finds_and_shows(text, query):
    texts = [*FILLER[:5], f"{PADDING}\n{text}\n{PADDING}", *FILLER]
    hit = search(texts, query)[0]
    assert hit.id == 5
    assert " ".join(text.split())[-40:] in hit.passage
    assert 200 <= len(hit.passage) <= 300
    assert " ".join(texts[5][hit.offset :].split()).startswith(hit.passage)


@seeded
@given(
    st.lists(st.text("abAB1 _.\n\0é\u0301İß™中文，ข้🚀\ud83d", max_size=30) | st.text(), min_size=1, max_size=5),
    st.data(),
)
def test_any_substring_is_found(texts, data):
    message = data.draw(st.integers(0, len(texts) - 1))
    string = texts[message][data.draw(st.slices(30).map(lambda cut: slice(cut.start, cut.stop)))].strip()
    passages = {hit.id: hit.passage for hit in search(texts, string)}
    assert " ".join(string.split()) in passages[message] if string else not passages


@pytest.mark.parametrize(
    "query",
    ["", " \n", '"', "\0", "\ud83d", "x AND", "NEAR(a b", "text: ^a*", "'; DROP TABLE texts; --", "-", "(" * 5000],
    ids=range(11),
)
def test_a_query_is_never_syntax(query):
    assert ids(["plain", f"<{query}>"], query) == ([1] if query.strip() else [])


def test_every_listed_language_has_a_stemmer():
    assert {*languages().grammar, *languages().scripts.values()} <= {*Stemmer.algorithms()}


def test_huge_queries_and_messages():
    words = " ".join(f"w{n}" for n in range(20_000))
    texts = ["a" * 2_000_000 + "needle" + "a" * 50_000, words, "b " * 200_000, " " * 1_000_000 + "end"]
    assert ids(texts, words) == [1]
    assert ids(texts, "a" * 100_000) == [0]
    assert ids(texts, "b " * 50_000 + "c") == [2]
    assert "needle" in search(texts, "needle")[0].passage
    assert [(hit.passage, hit.offset) for hit in search(texts, "end")] == [("end", 1_000_000)]


def test_a_fragment_of_many_words_is_found():
    texts = [f"id{n}x done" for n in range(600)] + ["id7x failed"]
    assert ids(texts, "x fail")[0] == 600
    assert len(ids(texts, "d")) == 5


def test_exact_strings_outrank_looser_matches():
    texts = ["max_retries = 3", "MAX_RETRIES = 4", "max retries, max retries", "the cat", "The Cat", "concatenate"]
    assert ids(texts, "max_retries") == [0, 1, 2]
    assert ids(texts, "MAX_RETRIES") == [1, 0, 2]
    assert ids(texts, "cat") == [3, 4, 5]


def test_a_fact_next_to_a_better_match_is_not_hidden():
    texts = ["My locker code is 4417.", "Noted your locker code: the code of the locker is saved.", *FILLER]
    assert set(ids(texts, "What is the code for the locker?")[:2]) == {0, 1}


@pytest.mark.parametrize("query", ["What was the locker code?", "the locker code"])
@pytest.mark.parametrize("before", [0, 30])
def test_the_question_is_not_its_own_answer(query, before):
    texts = ["Code of my locker: 4417.", *FILLER, "Sorry, I forgot again. What was the locker code?"]
    assert ids(texts, query, before=before)[0] == 0


def test_visible_messages_are_found_but_give_way():
    texts = [f"the disk {n} is full" for n in range(10)] + [f"{PADDING} disk is full"] * 10
    assert [found >= 10 for found in ids(texts, "disk is full", before=10)] == [False, True, True, False, False]
    assert len(ids(texts, "note happened", before=10)) == 5


def test_an_empty_text_is_never_found():
    index = indexed(["", "other", "long " * 50])
    index.truncate(2)
    for query in "secret", "?!", "long":
        assert hits.search(index, query) == []


def test_a_string_is_found_across_passages():
    texts = [" ".join(f"w{n}" for n in range(1000)), "w1 w2"]
    assert ids(texts, texts[0][1000:2500]) == [0]
    assert [hit.offset > 3000 for hit in search(texts, "where is w900 then")] == [True]


@seeded
@given(
    st.lists(
        st.integers(0, 6) | st.lists(st.sampled_from(["cat", "cats.", "a_b", "中文", "no,", " " * 300])).map(" ".join)
    )
)
def test_an_index_is_the_same_however_it_was_built(steps):
    index, texts = Index(), []
    for step in steps:
        if isinstance(step, int):
            index.truncate(step)
            del texts[step:]
        else:
            index.extend([(step, Role.USER)])
            texts.append(step)
        hits.search(index, "cats")
    fresh, terms = indexed(texts), terms_of("cats a_b 中文")
    assert index.best(terms, 99, 99) == fresh.best(terms, 99, 99)
    assert list(map(index.passage, range(index.firsts[-1]))) == list(map(fresh.passage, range(fresh.firsts[-1])))


def test_size_counts_the_text_and_its_words():
    text = " ".join(f"w{n}" for n in range(20_000))
    assert 2 * len(text) < indexed([text]).size < 5 * len(text)


def test_a_huge_chinese_message_is_indexed_in_little_memory():
    rng = random.Random(0)
    text = "".join(map(chr, rng.choices(range(0x4E00, 0x5E00), k=300_000)))
    tracemalloc.start()
    index = indexed([text])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert max(peak, index.size) < 4 * len(text.encode())
    assert [text[200_000:200_008] in hit.passage for hit in hits.search(index, text[200_000:200_008])] == [True]


def test_a_quoted_phrase_outranks_its_words():
    texts = ["the red door is open", "a door, red and open, a red thing, an open door", *FILLER]
    assert ids(texts, 'where did I say "red door" was open?')[:2] == [0, 1]


def history_of(texts, system="Be brief.", loaded=None):
    """After the system prompt, the user and the model take turns."""
    turns = [{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), texts)]
    body = {"model": "any", "messages": [{"role": "system", "content": system}, *turns]}
    history = Reader(0).read(CHAT, json.dumps(body).encode()).history
    return (
        history
        if loaded is None
        else History(history.facts, lambda at: loaded.append(at) or history.load(at), {}, Lru(0))
    )


def found(indexes, texts, query, tenant=1):
    return [hit.id for hit in indexes.search(tenant, history_of(texts), len(texts) + 1, query)]


def test_a_string_as_written_is_found_behind_many_in_another_case():
    assert ids(["on the agentsession", *["class AgentSession"] * 300], "entsess")[0] == 0


def test_a_fork_forgets_its_other_branch():
    indexes = Indexes(10**7)
    assert found(indexes, [*FILLER, "took the leftBranch"], "Branch") == [41]
    fork = [*FILLER, "waited", "took the rightBranch"]
    assert found(indexes, fork, "leftBranch") == []
    assert found(indexes, fork, "Branch") == [42]
    assert found(indexes, FILLER, "Branch") == []


def test_only_what_changed_is_indexed():
    indexes, loaded = Indexes(10**7), []
    indexes.prepare(1, history_of([*FILLER, "Context: abc. Question?"]))
    rewritten = history_of([*FILLER, "Question?", "Answer.", "Context: def. Another?"], "Be kind.", loaded)
    indexes.prepare(1, rewritten)
    indexes.prepare(1, rewritten)
    assert loaded == [41, 42, 43]


def test_two_long_forks_that_take_turns_are_each_indexed_once():
    indexes, loaded = Indexes(10**7), []
    forks = [[*FILLER[:4], *(f"{name} {n}" for n in range(100))] for name in ("left", "right")]
    for texts in forks:
        indexes.prepare(1, history_of(texts))
    for texts in forks * 2:
        texts.append("Go on.")
        indexes.prepare(1, history_of(texts, loaded=loaded))
    assert loaded == [105, 105, 106, 106]


def test_an_index_that_is_larger_than_the_cache_is_made_once():
    indexes, loaded = Indexes(1000), []
    indexes.prepare(1, history_of(FILLER))
    indexes.prepare(1, history_of([*FILLER, "Question?"], loaded=loaded))
    assert loaded == [41]


def test_only_a_small_index_is_used_on_the_event_loop():
    def runs_at_once(texts):
        def work():
            indexes.prepare(1, history_of(texts))
            return threading.current_thread()

        return asyncio.run(indexes.run(1, history_of(texts), work)) is threading.current_thread()

    indexes, long = Indexes(10**7), [*FILLER, *[PADDING] * 20]
    assert [runs_at_once(texts) for texts in (FILLER, long, FILLER, FILLER)] == [True, False, False, True]


def test_a_reply_that_is_spaced_anew_is_indexed_anew():
    indexes = Indexes(10**7)
    indexes.prepare(1, history_of([*FILLER, "Go.", "The walnut is here."]))
    history = history_of([*FILLER, "Go.", "The" + " " * 500 + "walnut is here."])
    assert indexes.search(1, history, 99, "any walnuts") == Indexes(10**7).search(1, history, 99, "any walnuts") != []


def test_an_index_outlives_a_message_that_fails_to_load():
    indexes, history = Indexes(10**7), history_of([*FILLER, "a walnut"])
    indexes.prepare(1, history)
    other = history_of([*FILLER[:10], "a falcon", "an otter"])
    with pytest.raises(KeyError):
        indexes.prepare(1, History(other.facts, {11: other[11]}.__getitem__, {}, Lru(0)))
    assert [hit.id for hit in indexes.search(1, history, 99, "walnut")] == [41]


def test_threads_share_one_index():
    indexes, loaded = Indexes(10**7), []
    history = history_of(FILLER * 20, loaded=loaded)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(indexes.prepare, [1] * 4, [history] * 4))
    assert loaded == list(range(1, 801))


@contextmanager
def busy(indexes, owner="busy"):
    """The thread that indexes ahead is held up in this owner's history. Afterwards it does all that has waited."""
    began, may_end, history = threading.Event(), threading.Event(), history_of(FILLER)

    def load(at):
        began.set()
        may_end.wait()
        return history.load(at)

    indexes.prepare_ahead(owner, History(history.facts, load, {}, Lru(0)), 0)
    try:
        assert began.wait(30)
        yield
        last = []
        indexes.prepare_ahead("last", history_of(FILLER, loaded=last), 0)
        may_end.set()
        eventually(lambda: last)
    finally:
        may_end.set()
        indexes.close()


def test_a_conversation_that_is_forgotten_before_its_index_is_ready_gets_none():
    indexes = Indexes(10**7)
    with busy(indexes, "under way"):
        for owner in "waiting", "kept", 1:
            indexes.prepare_ahead(owner, history_of(FILLER), 0)
        assert indexes.held() == {"under way", "waiting", "kept"}
        indexes.drop(["under way", "waiting"])
        indexes.clear()
    assert indexes.held() == {"kept", "last"}
    loaded = []
    indexes.prepare(1, history_of(FILLER, loaded=loaded))
    assert len(loaded) == len(FILLER)


def test_the_histories_that_wait_to_be_indexed_are_bounded_by_their_bytes():
    indexes = Indexes(10**7)
    with busy(indexes):
        for owner in "abcde":
            indexes.prepare_ahead(owner, history_of(FILLER), 4 * 10**6)
    assert indexes.held() == {"busy", "d", "e", "last"}


def test_a_history_that_has_waited_does_not_undo_a_newer_index():
    indexes, loaded, newer = Indexes(10**7), [], [*FILLER, "Question?", "Answer."]
    with busy(indexes):
        indexes.prepare_ahead(1, history_of(FILLER), 0)
        indexes.prepare(1, history_of(newer))
    indexes.prepare(1, history_of(newer, loaded=loaded))
    assert loaded == []


def test_indexing_ahead_goes_on_after_an_error_and_ends_when_it_is_closed():
    indexes, others = Indexes(10**7), set(threading.enumerate())
    with busy(indexes):
        indexes.prepare_ahead(1, History(history_of(FILLER).facts, {}.__getitem__, {}, Lru(0)), 0)
        [thread] = [one for one in set(threading.enumerate()) - others if one.name == "transom-index"]
    eventually(lambda: not thread.is_alive())


def test_a_program_exits_without_waiting_for_an_index():
    program = """
import time
from tests.test_search import FILLER, History, Indexes, Lru, history_of
endless = History(history_of(FILLER).facts, lambda at: time.sleep(600), {}, Lru(0))
Indexes(10**7).prepare_ahead(1, endless, 0)
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[1], check=True, timeout=60)


GATE, ASK = "The code of the gate is 4417.", "What is the code of the gate?"


def count(text):
    return len(text) // 4 + 1


def passages(old, question, window=FILLER[:4], in_view=(), shown=(), most=400):
    history = history_of([*old, *window, question])
    asked = Question(len(history) - 1, question, most, InView(len(old) + 1, in_view, tuple(shown)))
    return Indexes(10**7).recall(1, history, asked, count)


def recalled(old, question, **options):
    return [old[each.index - 1][each.start : each.stop] for each in passages(old, question, **options)]


@pytest.mark.parametrize(
    ("fact", "question"),
    [
        (GATE, ASK),
        (GATE, "remind me of the gate code"),
        (GATE, "Open the gate with its code."),
        ("I booked two flights to Lisbon.", "Thanks! Where is that flight going?"),
        ("Die Rechnungen liegen im Keller.", "Wo ist die Rechnung?"),
        ("我家的猫叫团子。", "我家的猫叫什么名字"),
        ("来月の会議は京都で行います。", "会議はどこですか"),
    ],
)
def test_what_is_asked_about_comes_back(fact, question):
    assert fact in recalled([*FILLER[:6], fact, *FILLER[7:]], question)


def test_a_passage_of_a_long_message_comes_back():
    texts = recalled([*FILLER[:6], f"{PADDING}{GATE} {PADDING}", *FILLER[7:]], ASK)
    assert [len(text) < 420 for text in texts if GATE in text] == [True]


def test_an_answer_comes_with_its_question():
    assert "Rex." in recalled([*FILLER[:5], "What is your dog called?", "Rex.", *FILLER[7:]], "What is my dog called?")


@pytest.mark.parametrize(
    "text",
    ["thanks", "Continue.", "ok go on", "Thank you so much, that's perfect!", "Are you still there?", "好的，谢谢！",
     "继续", "Danke, mach weiter", "merci beaucoup", "спасибо, продолжай", "ありがとうございます", "👍", ""],
)  # fmt: skip
def test_small_talk_recalls_nothing(text):
    assert recalled([*FILLER[:6], f"{text} {GATE}", *FILLER[7:]], text) == []


@pytest.mark.parametrize("text", ["Who painted the Sistine Chapel?", "Write a limerick about a penguin and a kettle."])
def test_a_new_subject_recalls_nothing(text):
    assert recalled([GATE, *FILLER[1:]], text) == []


def test_a_statement_recalls_nothing_if_what_is_in_view_matches_better():
    old, statement = [GATE, *FILLER[1:]], "Paint the gate green and oil its hinges."
    assert GATE in recalled(old, statement)
    assert recalled(old, statement, window=[*FILLER[:3], "The gate needs green paint, and its hinges need oil."]) == []


def test_what_is_in_view_does_not_come_again():
    old = [GATE, *FILLER[1:]]
    assert GATE not in recalled(old, ASK, in_view=[1])
    assert recalled(old, ASK, shown=passages(old, ASK)) == []


def test_a_statement_gets_less_than_a_question():
    old = [f"The code of gate {n} is {n * 7919}." if n % 3 == 0 else text for n, text in enumerate(FILLER)]
    assert len(passages(old, "Change the codes of the gates.")) == 1
    assert len(passages(old, "What are the codes of the gates?")) > 10


NOTES = "Context: the build ran in the night, the tests passed, and the file is where it was. " * 3
METADATA = f"Conversation info:\n```json\n{json.dumps({f'field_{n}': 'step of the build' for n in range(40)})}\n```"


@pytest.mark.parametrize(
    "text",
    [f"{NOTES}\n{ASK}", f"{NOTES * 20}{ASK}", f"{ASK} {NOTES * 20}", f"{METADATA}\n\n{ASK}"],
    ids=["after notes", "after long notes", "before long notes", "after metadata"],
)
def test_a_question_at_either_end_is_the_query(text):
    assert GATE in recalled([*FILLER[:6], GATE, *FILLER[7:]], text)


def test_a_very_short_question_is_searched_with_the_exchange_before_it():
    old = [*FILLER[:6], fact := "My sister Odile moved to Porto.", *FILLER[7:]]
    assert fact in recalled(old, "Where does she live?", window=["My sister has a birthday soon.", "How nice."])
    assert recalled(old, "Where does she live?", window=["The vicar has a birthday soon.", "How nice."]) == []


def test_a_question_in_view_is_no_answer():
    assert GATE in recalled([GATE, *FILLER[1:]], ASK, window=[ASK, "I do not know."])


@pytest.mark.parametrize("most", [0, 20, 60, 200])
def test_recall_is_in_time_order_and_within_its_tokens(most):
    old = [f"The code of gate {n} is {n * 7919}." if n % 3 == 0 else text for n, text in enumerate(FILLER)]
    got = passages(old, "What are the codes of the gates?", most=most)
    spent = sum(count(f"#{each.index} user: {old[each.index - 1]}") + 1 for each in got)
    assert most - 25 <= spent <= most
    assert list(got) == sorted(set(got))


def test_no_passage_overlaps_one_that_was_shown():
    old = [f"The gate is green. {PADDING}{GATE}", *FILLER[1:]]
    assert passages(old, ASK)[0].start == 0
    later = passages(old, ASK, shown=[Passage(1, 5, 10)])
    assert later[0].start >= 10
    assert any((each.index, each.stop) == (1, len(old[0])) for each in later)


@pytest.mark.parametrize(
    ("fact", "corrections", "question"),
    [
        ("The dentist is on Thursday.", {8: "Scratch that, Monday."}, "When is the dentist?"),
        ("The dentist is on Thursday.", {30: f"The dentist says Friday. {PADDING[:250]}"}, "When is the dentist?"),
        ("牙医预约在周四。", {30: "牙医预约改到周五了。"}, "牙医预约是什么时候？"),
    ],
)
@pytest.mark.parametrize("in_view", [(), (7,)])
def test_a_correction_comes_too(fact, corrections, question, in_view):
    aside = "Actually, I prefer tea."
    old = [({6: fact, 16: aside} | corrections).get(n, text) for n, text in enumerate(FILLER)]
    texts = recalled(old, question, in_view=in_view)
    assert {fact, aside, *corrections.values()} & {*texts} == {*corrections.values(), *([] if in_view else [fact])}


def test_recall_does_not_depend_on_what_follows_the_question():
    old, indexes = [GATE, *FILLER[1:]], Indexes(10**7)
    history = history_of([*old, *FILLER[:4], ASK, GATE, "Actually the code of the gate is 9."])
    assert indexes.recall(1, history, Question(45, ASK, 400, InView(41)), count) == passages(old, ASK) != ()


def transcript(arguments):
    return Item(Role.ASSISTANT, calls=(Call("1", "write", arguments),)).transcript()


@seeded
@given(st.text('\\"nu05c\n\t中🚀') | st.text())
def test_arguments_read_as_what_they_hold(content):
    assert transcript(json.dumps({"content": content})) == f'write({{"content": "{content}"}})'


@pytest.mark.parametrize("arguments", [r'{"cut": "a\u4e', r'print("a\n")', r'{"bad": "\d"}'])
def test_arguments_that_are_not_json_stay_as_they_are(arguments):
    assert transcript(arguments) == f"write({arguments})"


def test_half_a_surrogate_pair_in_arguments_can_be_encoded():
    assert transcript(r'{"a": "\ud83d"}').encode() == b'write({"a": "?"})'


@shared
@pytest.mark.parametrize("name", ["cc-log-viewer", "zh-kimi-staged"])
def test_rare_strings_of_real_conversations(name):
    found, shown = bench.rare_strings([bench.conversation(bench.CONVERSATIONS, name)], bench.sliced(4, 40), "{}", 200)
    assert found >= shown >= 198


@shared
def test_questions_find_their_evidence_as_often_as_by_plain_bm25():
    def found(baseline):
        ranks = bench.evidence_ranks(bench.realmem(bench.CONVERSATIONS), baseline)
        return sum(rank <= 5 for question, rank in ranks if not question.held_out)

    assert found(baseline=False) >= found(baseline=True) > 0
