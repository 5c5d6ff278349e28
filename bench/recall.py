"""How well and how fast search and recall find things: `python -m bench.recall --help`.

The data is other people's, and is not supplied:
- LoCoMo, by Maharana, Lee, Tulyakov, Bansal, Barbieri and Fang (github.com/snap-research/locomo).
- BEAM, by Tavakoli and others (github.com/mohammadtavakoli78/BEAM), the 100K chats.
- RealMem, by the authors of github.com/AvatarMemory/RealMemBench, as `realmem-lin` among the public conversations.

The ranking was chosen on every other conversation of LoCoMo and BEAM, and on every other question of RealMem.
"""

import argparse
import json
import math
import random
import re
import statistics
import time
from collections import Counter, defaultdict
from itertools import cycle
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile

from Stemmer import Stemmer

from transom.history.items import Call, Item, Role
from transom.search.hits import search
from transom.search.index import Index
from transom.search.recall import InView, recall
from transom.tokens import load_tokenizer

CONVERSATIONS = Path(__file__).resolve().parents[2] / "shared" / "conversations"
ENGLISH = ["pi-refactor", "cc-log-viewer", "cc-sound-recorder", "openhands-ponyc-4588", "tau-retail-day", "realmem-lin"]
CHINESE = ["zh-kimi-staged", "zh-memorybank"]
VISIBLE_SHARE = 0.1


class Question(NamedTuple):
    at: int
    """How many messages come before it."""
    text: str
    evidence: list[tuple[int, int]]
    """The first and the last message of each range that the set's authors labelled."""
    held_out: bool


def load(folder, name):
    return json.loads((folder / f"{name}.json").read_bytes())


def conversation(folder, name):
    """Each message's transcript and role."""
    messages = []
    for message in load(folder, name)["messages"]:
        content = message.get("content") or ""
        text = content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        calls = tuple(Call("", function["name"], function["arguments"]) for function in functions)
        messages.append((Item(Role.USER, text, calls).transcript(), Role[message["role"].upper()]))
    return messages


def realmem(folder):
    asked = enumerate(load(folder, "realmem-lin")["questions"])
    questions = [Question(each["message"], each["question"], each["evidence"], n % 2 == 1) for n, each in asked]
    yield conversation(folder, "realmem-lin"), sorted(questions)


def locomo(archive):
    """Only categories 1, 2 and 4 ask for what a conversation states."""
    with ZipFile(archive) as files:
        chats = [json.loads(files.read(name)) for name in sorted(files.namelist()) if name.endswith(".json")]
    for number, chat in enumerate(chats):
        messages, places = [], {}
        for session in (key for key in chat if re.fullmatch(r"session_\d+", key)):
            for position, turn in enumerate(chat[session]):
                date = "" if position else f"[{chat[f'{session}_date_time']}] "
                photo = f" [photo: {turn['blip_caption']}]" if turn.get("blip_caption") else ""
                role = Role.USER if turn["speaker"] == chat["speaker_a"] else Role.ASSISTANT
                places[turn["dia_id"]] = len(messages)
                messages.append((f"{date}{turn['speaker']}: {turn['text']}{photo}", role))
        asked = [
            (each["question"], re.findall(r"D\d+:\d+", str(each["evidence"])))
            for each in chat["qa"]
            if each["category"] in (1, 2, 4)
        ]
        yield messages, asked_at_the_end(asked, places, len(messages), number)


def beam(folder):
    for number, chat in enumerate(sorted(folder.glob("*/chat.json"), key=lambda path: int(path.parent.name))):
        turns = [each for batch in json.loads(chat.read_bytes()) for turn in batch["turns"] for each in turn]
        messages = [(re.sub(r"\s*->->.*$", "", each["content"]), Role[each["role"].upper()]) for each in turns]
        places = {str(each["id"]): at for at, each in enumerate(turns)}
        kinds = json.loads((chat.parent / "probing_questions" / "probing_questions.json").read_bytes())
        asked = [
            (each["question"], re.findall(r"\b\d+\b", str(each.get("source_chat_ids"))))
            for kind in kinds.values()
            for each in kind
        ]
        yield messages, asked_at_the_end(asked, places, len(messages), number)


def asked_at_the_end(asked, places, end, number):
    labelled = [(text, [(places[each], places[each]) for each in ids if each in places]) for text, ids in asked]
    return [Question(end, text, evidence, number % 2 == 1) for text, evidence in labelled if evidence]


def indexed(messages):
    index = Index()
    index.extend(messages)
    return index


class Bm25:
    """The baseline: stemmed BM25 over whole texts."""

    def __init__(self):
        self.stem, self.lengths, self.postings = Stemmer("english").stemWords, [], defaultdict(dict)

    def extend(self, messages):
        for text, _ in messages:
            self.add(text)

    def add(self, text):
        words = self.stem(re.findall(r"\w+", text.lower()))
        for word, count in Counter(words).items():
            self.postings[word][len(self.lengths)] = count
        self.lengths.append(len(words))

    def __len__(self):
        return len(self.lengths)

    def rank(self, query):
        scores, mean = Counter(), sum(self.lengths) / len(self)
        for word in dict.fromkeys(self.stem(re.findall(r"\w+", query.lower()))):
            uses = self.postings[word]
            rarity = math.log(1 + (len(self) - len(uses) + 0.5) / (len(uses) + 0.5))
            for at, count in uses.items():
                scores[at] += rarity * count / (count + 1.2 * (0.25 + 0.75 * self.lengths[at] / mean))
        return [at for at, _ in scores.most_common()]


def evidence_ranks(chats, baseline=False):
    """Each question, with the rank of the first of twenty hits that lies in its evidence."""
    for messages, questions in chats:
        index = Bm25() if baseline else Index()
        for question in questions:
            index.extend(messages[len(index) : question.at])
            hits = index.rank(question.text)[:20] if baseline else [hit.id for hit in search(index, question.text, 20)]
            ranks = (rank for rank, hit in enumerate(hits, 1) if any(a <= hit <= b for a, b in question.evidence))
            yield question, next(ranks, math.inf)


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


def rare_strings(conversations, draw, wording, count):
    """Of strings that one dropped message alone holds: how many are in the top three, and show in the passage."""
    rng = random.Random(0)
    histories = [([text for text, _ in messages], indexed(messages)) for messages in conversations]
    drawn, found, shown = set(), 0, 0
    while len(drawn) < count:
        texts, index = rng.choice(histories)
        before = int(len(texts) * (1 - VISIBLE_SHARE))
        message = rng.randrange(before)
        string = draw(rng, texts[message])
        if not string or string in drawn or any(string in text for at, text in enumerate(texts) if at != message):
            continue
        drawn.add(string)
        for hit in search(index, wording.format(string), before=before)[:3]:
            if hit.id == message:
                found += 1
                shown += " ".join(string.split()) in hit.passage and string in texts[message][hit.offset :]
    return found, shown


def milliseconds(work, *arguments):
    start = time.process_time()
    work(*arguments)
    return (time.process_time() - start) * 1000


def speed(conversations, draws):
    """CPU ms to index 1M tokens, and for searches and recalls that each follow two new messages; and the bytes held."""
    source = cycle([message for messages in conversations for message in messages])
    messages, size, count, rng = [], 0, load_tokenizer(), random.Random(0)
    while size < 1_000_000:
        messages.append(next(source))
        size += count(messages[-1][0])
    typed = rng.choices([text for text, role in messages if role == Role.USER], k=100)
    strings = [string for _ in range(100) if (string := rng.choice(draws)(rng, rng.choice(messages)[0]))]
    start = time.process_time()
    index = indexed(messages)
    cold = (time.process_time() - start) * 1000

    def grow():
        messages.extend([next(source), next(source)])
        index.extend(messages[-2:])

    def searching(query):
        grow()
        search(index, query, before=len(index) - 50)

    def recalling(text):
        grow()
        view = InView(len(index) - 50)
        recall(index, len(index), text, view, 3000, lambda at: count(messages[at.index][0][at.start : at.stop]))

    work = {"string": (searching, strings), "search": (searching, typed), "recall": (recalling, typed)}
    return (
        cold,
        {name: sorted(milliseconds(run, each) for each in texts) for name, (run, texts) in work.items()},
        index.size,
    )


def report_questions(sets):
    print("Labelled evidence among the hits: the part that the ranking was chosen on, then the part held out")
    print(f"  {'':24}{'top 5':>16}{'top 20':>16}")
    for name, chats in sets.items():
        for baseline in False, True:
            ranks = list(evidence_ranks(chats, baseline))
            parts = [[rank for question, rank in ranks if question.held_out == held] for held in (False, True)]
            shares = [sum(rank <= top for rank in part) / len(part) for top in (5, 20) for part in parts]
            print(f"  {name:12}{'BM25' if baseline else 'Transom':12}" + "".join(f"{each:8.1%}" for each in shares))


def report_strings(folder):
    print("Rare strings: 500 a row, each in one message of the first 90% of a conversation")
    print(f"  {'':32}{'top three':>10}{'in passage':>12}")
    for label, names, draw, wording in DRAWS:
        found, shown = rare_strings([conversation(folder, name) for name in names], draw, wording, 500)
        print(f"  {label:32}{found / 500:>10.1%}{shown / 500:>12.1%}")


def report_speed(folder):
    print("1M tokens of history: CPU ms, as median and p95")
    for label, names in ("English", ENGLISH), ("code", ENGLISH[:1]), ("Chinese", CHINESE):
        draws = [draw for _, languages, draw, _ in DRAWS if names[0] in languages]
        cold, times, size = speed([conversation(folder, name) for name in names], draws)
        figures = (f"{name} {statistics.median(ms):.1f}, {ms[len(ms) * 95 // 100]:.1f}" for name, ms in times.items())
        print(f"  {label:8} indexing {cold:.0f}; {'; '.join(figures)}; {size / 1e6:.1f} MB")


def data_options(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--conversations", type=Path, default=CONVERSATIONS, help="the public conversations' folder")
    parser.add_argument("--locomo", type=Path, help="LoCoMo's data/locomo10.zip")
    parser.add_argument("--beam", type=Path, help="BEAM's folder chats/100K")
    return parser


def read_options(parser):
    given = parser.parse_args()
    if not given.conversations.is_dir():
        parser.error(f"there are no conversations in {given.conversations}")
    return given


def main():
    parser = data_options(__doc__)
    parser.add_argument("--only", choices=["questions", "strings", "speed"], help="one report of the three")
    given = read_options(parser)
    if given.only in (None, "questions"):
        sets = ("RealMem", realmem, given.conversations), ("LoCoMo", locomo, given.locomo), ("BEAM", beam, given.beam)
        report_questions({name: list(read(path)) for name, read, path in sets if path})
    if given.only in (None, "strings"):
        report_strings(given.conversations)
    if given.only in (None, "speed"):
        report_speed(given.conversations)


if __name__ == "__main__":
    main()
