"""How well and how fast history search finds things in the shared conversations: `python -m bench.recall`."""

import json
import random
import re
import sqlite3
import statistics
import sys
import time
from itertools import cycle
from pathlib import Path

from transom.history.items import Call, Item, Role
from transom.search.index import Index
from transom.tokens import load_tokenizer

CONVERSATIONS = Path(__file__).resolve().parents[2] / "shared" / "conversations"
ENGLISH = ["pi-refactor", "cc-log-viewer", "cc-sound-recorder", "openhands-ponyc-4588", "tau-retail-day", "realmem-lin"]
CHINESE = ["zh-kimi-staged", "zh-memorybank"]
VISIBLE_SHARE = 0.1


def load(name):
    return json.loads((CONVERSATIONS / f"{name}.json").read_bytes())


def transcripts(name):
    texts = []
    for message in load(name)["messages"]:
        content = message.get("content") or ""
        text = content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        calls = tuple(Call("", function["name"], function["arguments"]) for function in functions)
        texts.append(Item(Role.USER, text, calls).transcript())
    return texts


def indexed(texts):
    index = Index()
    index.extend(texts)
    return index


def matching(pattern):
    return lambda rng, text: rng.choice(re.findall(pattern, text) or [""])


def sliced(shortest, longest, pattern=r"(?s).+"):
    def draw(rng, text):
        run, length = matching(pattern)(rng, text), rng.randint(shortest, longest)
        start = rng.randint(0, max(0, len(run) - length))
        return run[start : start + length].strip() if len(run) >= shortest else ""

    return draw


IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]{7,}"
HAN = "[\u4e00-\u9fff]+"
QUESTION = "what did we find about {} earlier?"
DRAWS = [
    ("word or identifier", ENGLISH, matching(IDENTIFIER), "{}"),
    ("path or dotted name", ENGLISH, matching(r"[\w-]+(?:[./][\w-]+)+"), "{}"),
    ("whole line", ENGLISH, matching(r"(?m)^\s*(\S.{18,118}\S)$"), "{}"),
    ("3 words in a row", ENGLISH, matching(r"\S+ \S+ \S+"), "{}"),
    ("part of an identifier", ENGLISH, sliced(6, 14, IDENTIFIER), "{}"),
    ("any 8-40 characters", ENGLISH, sliced(8, 40), "{}"),
    ("Chinese, 2 characters", CHINESE, sliced(2, 2, HAN), "{}"),
    ("Chinese, 3-8 characters", CHINESE, sliced(3, 8, HAN), "{}"),
    ("Chinese, any 4-20 characters", CHINESE, sliced(4, 20), "{}"),
    ("identifier inside a question", ENGLISH, matching(r"\b[A-Za-z]+(?:_|[a-z][A-Z])\w+"), QUESTION),
    ("any word inside a question", ENGLISH, matching(IDENTIFIER), QUESTION),
    ("Chinese inside a question", CHINESE, sliced(4, 8, HAN), "我之前说过的{}是什么？"),
]


def rare_strings(names, draw, wording, count):
    """Of strings that one dropped message alone holds: how many are in the top three, and show in the passage."""
    rng = random.Random(0)
    histories = [(texts, indexed(texts)) for texts in map(transcripts, names)]
    drawn, found, shown = set(), 0, 0
    while len(drawn) < count:
        texts, index = rng.choice(histories)
        before = int(len(texts) * (1 - VISIBLE_SHARE))
        message = rng.randrange(before)
        string = draw(rng, texts[message])
        if not string or string in drawn or any(string in text for at, text in enumerate(texts) if at != message):
            continue
        drawn.add(string)
        for hit in index.search(wording.format(string), texts.__getitem__, before=before)[:3]:
            if hit.id == message:
                found += 1
                shown += " ".join(string.split()) in hit.passage and string in texts[message][hit.offset :]
    return found, shown


def bare_index(texts):
    db = sqlite3.connect(":memory:")
    db.execute("CREATE VIRTUAL TABLE texts USING fts5(text)")
    with db:
        db.executemany("INSERT INTO texts(rowid, text) VALUES (?, ?)", enumerate(texts))
    return db


def plain_bm25(texts, asking, question):
    expression = " OR ".join(f'"{word}"' for word in dict.fromkeys(re.findall(r"\w+", question.lower())))
    rows = bare_index(texts[:asking]).execute("SELECT rowid FROM texts(?) ORDER BY rank LIMIT 5", (expression,))
    return [row for (row,) in rows]


def earlier_history(texts, asking, question):
    return [hit.id for hit in indexed(texts[:asking]).search(question, texts.__getitem__)]


def just_after_rollover(texts, asking, question):
    """The question is in the history too, and the window holds it and the reply before it."""
    return [hit.id for hit in indexed(texts[: asking + 1]).search(question, texts.__getitem__, before=asking - 1)]


def evidence_found(search):
    """For each question, whether a top-five hit lies in the evidence that RealMem's authors labelled."""
    texts = transcripts("realmem-lin")
    found = []
    for question in load("realmem-lin")["questions"]:
        hits = search(texts, question["message"], question["question"])
        found.append(any(first <= hit <= last for hit in hits for first, last in question["evidence"]))
    return found


def milliseconds(work, *arguments):
    start = time.process_time()
    work(*arguments)
    return (time.process_time() - start) * 1000


def speed(names, questions):
    """CPU ms: a bare FTS5 index, a first search, and later searches that each follow two new messages."""
    source = cycle([text for name in names for text in transcripts(name)])
    texts, size, count = [], 0, load_tokenizer()
    while size < 1_000_000:
        texts.append(next(source))
        size += count(texts[-1])
    rng = random.Random(0)
    draws = [draw for _, languages, draw, _ in DRAWS if names[0] in languages]
    strings = [string for _ in range(200) if (string := rng.choice(draws)(rng, rng.choice(texts)))]
    queries = [*strings, *questions, *(f"absent{n}name" for n in range(10))]

    bare = min(milliseconds(bare_index, texts) for _ in range(5))
    first = min(milliseconds(lambda: indexed(texts).search(queries[-1], texts.__getitem__)) for _ in range(5))
    index = indexed(texts)
    index.search(queries[-1], texts.__getitem__)

    def later(query):
        texts.extend([next(source), next(source)])
        index.extend(texts[-2:])
        index.search(query, texts.__getitem__)

    return bare, first, sorted(milliseconds(later, query) for query in queries), index.size


def share(found):
    return f"{sum(found) / len(found):.1%}"


def report_strings():
    print("Rare strings: 500 a row, each in one message of the first 90% of a conversation")
    print(f"  {'':32}{'top three':>10}{'in passage':>12}")
    for label, names, draw, wording in DRAWS:
        found, shown = rare_strings(names, draw, wording, 500)
        print(f"  {label:32}{found / 500:>10.1%}{shown / 500:>12.1%}")


def report_questions():
    print("realmem-lin: labelled evidence in the top five. The ranking was chosen on every other question")
    print(f"  {'':32}{'all':>10}{'chosen on':>12}{'held out':>12}")
    for search in plain_bm25, earlier_history, just_after_rollover:
        found = evidence_found(search)
        print(f"  {search.__name__.replace('_', ' '):32}{share(found):>10}", end="")
        print(f"{share(found[::2]):>12}{share(found[1::2]):>12}")


def report_speed():
    print("1M tokens of history: CPU ms, and as a multiple of a bare FTS5 index")
    english = [question["question"] for question in load("realmem-lin")["questions"]]
    chinese = [message["content"] for message in load("zh-memorybank")["messages"] if message["role"] == "user"]
    for label, names, questions in (
        ("English", ENGLISH, english[::2]),
        ("code", ENGLISH[:1], english[::2]),
        ("Chinese", CHINESE, chinese[::9]),
    ):
        bare, first, later, size = speed(names, questions)
        times = {"first": first, "later: median": statistics.median(later), "p95": later[len(later) * 95 // 100]}
        figures = ", ".join(f"{name} {ms:.1f} ({ms / bare:.2f}x)" for name, ms in times.items())
        print(f"  {label:8} bare {bare:.0f}, {figures}, worst {later[-1]:.1f}; {size / 1e6:.1f} MB")


if __name__ == "__main__":
    if not CONVERSATIONS.is_dir():
        sys.exit(f"This needs the conversations in {CONVERSATIONS}.")
    report_strings()
    report_questions()
    report_speed()
