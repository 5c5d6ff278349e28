"""What recall puts in view, and what it costs, through a real server: `python -m bench.evidence --help`.

The model is scripted: it gives the recorded replies, calls none of Transom's tools and writes empty handoffs.
The data is other people's, and is not supplied. bench/recall.py credits its authors.
"""

import json
import random
import re
import statistics
import time
from bisect import bisect_left
from contextlib import ExitStack
from itertools import accumulate, cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import httpx2

from bench.contenders import ROOT
from bench.recall import CHINESE, ENGLISH, Bm25, beam, conversation, data_options, load, locomo, read_options, realmem
from tests.harness import Call, Proxy, Reply, Server, count
from transom.cost import Rates
from transom.history.items import Role
from transom.tokens import load_tokenizer

CODING = ["pi-refactor", "cc-log-viewer", "cc-sound-recorder", "openhands-ponyc-4588"]
WINDOWS = {"LoCoMo": 8192, "RealMem": 16_384, "BEAM": 16_384, "coding": 32_768, "speed": 65_536}
PROBED = f"{ROOT}/bench/probe:{ROOT}/proxy"
REPORTS = [*WINDOWS, "sliding"]


def config(embeddings, embedding_model):
    models = {
        f"{name}-{recall}": {"context_window": window, "recall": recall}
        for name, window in WINDOWS.items()
        for recall in (False, True)
    }
    if not embeddings:
        return {"models": models}
    for name, window in WINDOWS.items():
        models[f"{name}-meaning"] = {"context_window": window, "embedding_model": embedding_model}
    models[embedding_model] = {"upstream": "embeddings"}
    return {"models": models, "upstreams": {"embeddings": {"url": embeddings}}}


class View(NamedTuple):
    """The messages that a model sees, whole or in part."""

    start: int
    recalled: set[int]
    quoted: set[int]

    def holds(self, first, last, quotes_count=True):
        return last >= self.start or any(
            first <= at <= last for at in self.recalled | (self.quoted if quotes_count else set())
        )


class Run(NamedTuple):
    cost: float
    views: list[View]
    largest: int = 0
    """The tokens of its largest request."""
    by_words: int = 0
    """The requests for which the embedding model failed or was too slow."""


class Chat:
    """A new tenant's conversation, and the cost of its input with a prompt cache that never expires."""

    def __init__(self, rig, name, **fields):
        self.server, self.http = rig
        self.model, self.fields = self.server.model(), {"model": name, **fields}
        self.model.handoff = ""
        self.history, self.cached, self.cost, self.largest = [], set(), 0, 0
        self.by_words = 0

    def add(self, message):
        self.history.append(json.dumps(message))

    def send(self, reply, *more):
        """Returns the request that the model answered."""
        self.model.script = reply
        body = f'{json.dumps(self.fields)[:-1]}, "messages": [{",".join([*self.history, *map(json.dumps, more)])}]}}'
        headers = {"authorization": f"Bearer {self.model.key}", "content-type": "application/json"}
        response = self.http.post("/v1/chat/completions", content=body, headers=headers).raise_for_status()
        self.by_words += "embedding-failed" in response.headers.get("x-transom-events", "")
        requests = [self.model.requests.pop(0) for _ in range(len(self.model.requests))]
        for request in requests:
            keys = list(accumulate(map(repr, request.messages), lambda *pair: hash(pair), initial=tuple(request.tools)))
            new = sum(one.tokens for one, key in zip(request.messages, keys[1:], strict=True) if key not in self.cached)
            self.cost += Rates().read * (request.tokens - new) + Rates().write * new
            self.cached.update(keys)
        answered = next(request for request in reversed(requests) if not request.asks_for_handoff)
        self.largest = max(self.largest, answered.tokens)
        return answered


def view_of(request, texts):
    start = len(texts)
    for message in reversed(request.messages):
        if not start or texts[start - 1].strip() not in message.text or message.text == request.opening:
            break
        start -= 1
    recalled = re.findall(r"(?m)^#(\d+) \w+: ", "\n".join(request.fragments("context_recall")))
    quoted = map(int, re.findall(r'<\w+_message id="(\d+)"', request.opening or ""))
    return View(start, {*map(int, recalled)}, {at for at in quoted if texts[at].strip() in request.opening})


def alternating(messages, questions):
    """With a few words put in wherever one speaker has two turns in a row."""
    turns, places = [], []
    for text, role in messages:
        if (role == Role.USER) != (len(turns) % 2 == 0):
            turns.append("I see." if len(turns) % 2 else "Go on.")
        places.append(len(turns))
        turns.append(text)
    turns += ["I see."] * (len(turns) % 2)
    places.append(len(turns))
    return turns, [
        one._replace(at=places[one.at], evidence=[(places[first], places[last]) for first, last in one.evidence])
        for one in questions
    ]


def through_transom(rig, name, texts, questions):
    """A question that is not part of the chat is a fork at its end, and is left out of the cost."""
    chat, views, asked = Chat(rig, name), {}, {question.at for question in questions}
    for at in range(0, len(texts), 2):
        chat.add({"role": "user", "content": texts[at]})
        request = chat.send(texts[at + 1])
        chat.add({"role": "assistant", "content": texts[at + 1]})
        if at in asked:
            views[at] = view_of(request, texts[: at + 1])
    cost, seen = chat.cost, []
    for at, text, *_ in questions:
        seen.append(views.get(at) or view_of(chat.send("I see.", {"role": "user", "content": text}), [*texts, text]))
    return Run(cost, seen, chat.largest, chat.by_words)


def sliding(texts, questions, size, for_bm25=0):
    """The newest messages that fit `size`, of which `for_bm25` goes to the older ones that BM25 ranks best."""
    sizes = [4 + count(text) for text in texts]
    before, index, cost, last, views = list(accumulate(sizes, initial=0)), Bm25(), 0, (0, 0), {}

    def view(stop, query):
        start, found, left = bisect_left(before, before[stop] - size + for_bm25), set(), for_bm25
        for text in texts[len(index) : stop] if for_bm25 else ():
            index.add(text)
        for at in [at for at in index.rank(query) if at < start][:30] if start and for_bm25 else ():
            if sizes[at] <= left:
                found.add(at)
                left -= sizes[at]
        return View(start, found, set())

    for at in range(0, len(texts), 2):
        start, found, _ = views[at] = view(at + 1, texts[at])
        tokens, cached = before[at + 1] - before[start], last[1] * (start == last[0])
        cost += Rates().read * cached + Rates().write * (tokens - cached + sum(sizes[each] for each in found))
        last = start, tokens
    return Run(cost, [views.get(one.at) or view(len(texts), one.text) for one in questions])


def report_evidence(rig, name, chats, given):
    halves = [(texts, [one for one in asked if one.held_out != given.tuning]) for texts, asked in chats]
    chats = [alternating(texts, asked) for texts, asked in halves if asked]
    plain = [through_transom(rig, f"{name}-False", *chat) for chat in chats]
    size = max(run.largest for run in plain)
    methods = {"recall = false": plain, "Transom": [through_transom(rig, f"{name}-True", *chat) for chat in chats]}
    if given.embeddings:
        methods["with embedding_model"] = [through_transom(rig, f"{name}-meaning", *chat) for chat in chats]
    if "sliding" in given.only:
        methods["sliding window"] = [sliding(*chat, size) for chat in chats]
        methods["the same with BM25"] = [sliding(*chat, size, size // 8) for chat in chats]
    questions = [question for _, asked in chats for question in asked]
    half = "that recall was tuned on" if given.tuning else "held out"
    print(f"{name}, a window of {WINDOWS[name]}: the {len(questions)} questions of the half {half}")
    print(f"  {'':20}{'questions':>10}{'ranges':>10}{'unquoted':>10}{'cost':>8}{'dearest':>8}{'by words':>10}")
    for label, runs in methods.items():
        views = [view for run in runs for view in run.views]
        pairs = [(one.evidence, view) for one, view in zip(questions, views, strict=True)]
        rows = [[any(view.holds(*each) for each in ranges) for ranges, view in pairs]]
        for quotes in True, False:
            rows.append([view.holds(*each, quotes) for ranges, view in pairs for each in ranges])
        cost = sum(run.cost for run in runs) / sum(run.cost for run in plain)
        dearest = max(run.cost / base.cost for run, base in zip(runs, plain, strict=True))
        shares = "".join(f"{statistics.mean(row):10.1%}" for row in rows)
        print(f"  {label:20}{shares}{cost:7.2f}x{dearest:7.2f}x{sum(run.by_words for run in runs):10}", flush=True)


def replayed(rig, name, recorded):
    chat = Chat(rig, name, tools=recorded["tools"])
    for message in recorded["messages"]:
        if message["role"] == "assistant":
            calls = [Call(**call["function"], id=call["id"]) for call in message.get("tool_calls") or ()]
            chat.send(Reply(message.get("content") or "", calls))
        chat.add(message)
    return chat.cost


def report_coding(rig, folder):
    print(f"Coding runs, a window of {WINDOWS['coding']}: cost against recall = false")
    for name in CODING:
        plain, recalling = (replayed(rig, f"coding-{recall}", load(folder, name)) for recall in (False, True))
        print(f"  {name:24}{recalling / plain:.3f}x", flush=True)


def report_speed(rig, proxy, folder):
    clock = ~proxy.process.pid << 3 | 2  # Linux's CPU clock of a process.
    print("1M tokens of history: the server's median CPU ms for a request")
    for label, names in ("English", ENGLISH), ("Chinese", CHINESE):
        said = [(text, role) for name in names for text, role in conversation(folder, name) if text.strip()]
        chats = [Chat(rig, f"speed-{recall}") for recall in (False, True)]
        source, size, tokens = cycle(text for text, _ in said), 0, load_tokenizer()
        while size < 1_000_000:
            for role in "user", "assistant":
                size += tokens(text := next(source))
                for chat in chats:
                    chat.add({"role": role, "content": text})
        times, recalls = [[], []], 0
        for n, text in enumerate(random.Random(0).choices([text for text, role in said if role == Role.USER], k=103)):
            for chat, spent in zip(chats, times, strict=True):
                chat.add({"role": "user", "content": text})
                start = time.clock_gettime(clock)
                recalls += "<context_recall>" in chat.send(f"Answer {n}.").last.text
                spent.append((time.clock_gettime(clock) - start) * 1000)
                chat.add({"role": "assistant", "content": f"Answer {n}."})
        plain, recalling = (statistics.median(spent[3:]) for spent in times)
        added = statistics.median(on - off for off, on in list(zip(*times, strict=True))[3:])
        print(f"  {label:8} {plain:.1f} without recall, {recalling:.1f} with it, {added:.1f} added; {recalls} recalled")
        own = statistics.median(map(float, re.findall(r"recall ms (\S+)", proxy.log)[-100:]))
        print(
            f"  {'':8} {own:.1f} of that is the recall; the rest stores it, and sends it and the window's earlier ones"
        )


def main():
    parser = data_options(__doc__)
    parser.add_argument("--only", nargs="+", choices=REPORTS, default=REPORTS, help="some of the reports")
    parser.add_argument("--tuning", action="store_true", help="ask the halves for tuning, and not those held out")
    parser.add_argument("--embeddings", metavar="URL", help="also recall by meaning, from the server at this /v1")
    parser.add_argument("--embedding-model", default="all-minilm", metavar="NAME", help="its model")
    given = read_options(parser)
    with ExitStack() as stack:
        server = stack.enter_context(Server())
        folder = Path(stack.enter_context(TemporaryDirectory()))
        settings = config(given.embeddings, given.embedding_model)
        proxy = stack.enter_context(Proxy(server.url, folder, settings, env={"PYTHONPATH": PROBED}))
        rig = server, stack.enter_context(httpx2.Client(base_url=proxy.url, trust_env=False, timeout=600))
        sets = ("RealMem", realmem, given.conversations), ("LoCoMo", locomo, given.locomo), ("BEAM", beam, given.beam)
        for name, read, path in sets:
            if path and name in given.only:
                report_evidence(rig, name, read(path), given)
        if "coding" in given.only:
            report_coding(rig, given.conversations)
        if "speed" in given.only:
            report_speed(rig, proxy, given.conversations)


if __name__ == "__main__":
    main()
