import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench import recall
from transom.history.items import Call, Item, Role
from transom.search.index import Index

FILLER = [f"Step {n}: the build ran and the tests in the file passed." for n in range(40)]
PADDING = "Nothing of note happened here. " * 100
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
shared = pytest.mark.skipif(not recall.CONVERSATIONS.is_dir(), reason="needs the shared conversations")


def search(texts, query, **options):
    index = Index()
    index.extend(texts)
    return index.search(query, texts.__getitem__, **options)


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
        ("shipped 🚀 today", "🚀"),
        ("我下周要去杭州出差。", "杭州"),
        ("我家的猫叫团子。", "猫"),
        ("我最喜欢的电影是千与千寻。", "我喜欢什么电影？"),
        ("请用Python写脚本", "python"),
        ("東京タワーに行きました", "タワー"),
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
    index = Index()
    index.extend(["", "other", "long " * 50])
    index.truncate(2)
    for query in "secret", "?!":
        assert index.search(query, ["secret?!", "other"].__getitem__) == []


def test_a_fork_forgets_its_other_branch():
    texts = [*FILLER, "took the leftBranch"]
    index = Index()
    index.extend(texts)
    assert index.search("Branch", texts.__getitem__)[0].id == 40
    index.truncate(40)
    index.truncate(99)
    texts[40:] = ["waited", "took the rightBranch"]
    index.extend(texts[40:])
    assert len(index) == 42
    assert index.search("leftBranch", texts.__getitem__) == []
    assert [hit.id for hit in index.search("Branch", texts.__getitem__)] == [41]


def test_size_follows_the_live_messages():
    text = " ".join(f"w{n}" for n in range(20_000))
    index, sizes = Index(), []
    empty = index.size
    for _ in range(12):
        index.truncate(0)
        index.extend([text])
        assert index.search("w19999", lambda _: text)[0].id == 0
        sizes.append(index.size)
    assert empty + len(text) < min(sizes) <= max(sizes) < 3 * min(sizes)


def test_a_search_reads_few_messages():
    texts, read = [*FILLER * 50, "one rareName"], set()
    index = Index()
    index.extend(texts)
    for query in "rareName", "areNam", "absent", "build", "Did the tests pass?":
        index.search(query, lambda message: read.add(message) or texts[message])
    assert len(read) <= 11


def test_another_thread_may_search():
    index = Index()
    index.extend(FILLER)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(index.search, "Step 7:", FILLER.__getitem__).result()[0].id == 7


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
    found, shown = recall.rare_strings([name], recall.sliced(4, 40), "{}", 200)
    assert found >= shown >= 198


@shared
def test_questions_find_their_evidence():
    texts, index, found = recall.transcripts("realmem-lin"), Index(), []
    for question in sorted(recall.load("realmem-lin")["questions"], key=lambda question: question["message"]):
        index.extend(texts[len(index) : question["message"]])
        hits = index.search(question["question"], texts.__getitem__)
        found.append(any(first <= hit.id <= last for hit in hits for first, last in question["evidence"]))
    assert sum(found) / len(found) >= 0.75
