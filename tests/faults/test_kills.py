"""kill -9 at random moments under load. KILLS sets how often."""

import os
import random
import secrets
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event

import anthropic
import httpx2
import openai

from tests.harness import APIS, Call, Reply, calls, check_fits, check_invisible, check_prefix, profile, words
from tests.plain import eventually

KILLS = int(os.environ.get("KILLS", 100))
SMALL = profile(context_window=5000)
CUT_OFF = (openai.APIConnectionError, anthropic.APIConnectionError, httpx2.TransportError)


class User:
    """Sends a request again until it has its whole reply, and checks each against the replies that it got before."""

    def __init__(self, talk, seed):
        self.talk, self.dice = talk, random.Random(seed)
        self.delivered = self.cut_off = 0
        self.last = self.note = None

    def run(self, up, done):
        while not done.is_set():
            text = f"Step {self.delivered}: {words(self.dice.choice([5, 100, 500]), self.delivered)}"
            self.talk.add_results(text) if self.last and self.last.calls else self.talk.add("user", text)
            while not self.attempt() and not done.is_set():
                up.wait(120)

    def attempt(self):
        model, mark = self.talk.model, secrets.token_hex(6)
        read = Call("context_notes", {"action": "read", "name": "mark"})
        write = Call("context_notes", {"action": "write", "name": "mark", "text": mark})
        answers = self.dice.choice(
            [
                [f"Plain {mark}"],
                [calls("read", path=mark)],
                [Reply(calls=[read, write]), f"Noted {mark}"],
                [Reply(calls=[write, Call("read", {"path": mark})])],
            ]
        )
        seen, model.handoff = len(model.requests), f"Handoff {mark} says how things stand."
        model.waiting.clear()
        model.queue(*answers)
        try:
            turn = self.talk.send()
        except CUT_OFF:
            self.cut_off += len(model.requests) > seen
            return False
        self.check(turn, mark, reads=len(answers) == 2)
        self.note = mark if write in getattr(answers[0], "calls", ()) else self.note
        self.last, self.delivered = turn, self.delivered + 1
        self.talk.turns.clear()
        return True

    def check(self, turn, mark, reads):
        check_fits(turn.requests)
        check_invisible(turn)
        if last := self.last:
            assert turn.headers["x-transom-conversation"] == last.headers["x-transom-conversation"]
            assert turn.window == last.window + (turn.request.window != last.request.window)
            check_prefix([last.request, *turn.requests])
        if reads and self.note:
            assert self.note in turn.request.results[0].text
        if any(request.asks_for_handoff for request in turn.requests):
            assert f"Handoff {mark}" in turn.request.opening


def test_every_reply_that_arrived_continues(launch, start):
    proxy, dice, up, done = launch(), random.Random(0), Event(), Event()
    talks = [start(SMALL, api, stream, proxy=proxy, tools=["read"]) for api in APIS for stream in (False, True)]
    users = [User(talk, seed) for seed, talk in enumerate(talks)]
    with ThreadPoolExecutor(len(users)) as pool:
        running = [pool.submit(user.run, up, done) for user in users]
        try:
            for _ in range(KILLS):
                enough = sum(user.delivered for user in users) + dice.randint(3, 12)
                eventually(lambda: sum(u.delivered for u in users) >= enough or any(r.done() for r in running))  # noqa: B023
                if any(run.done() for run in running):
                    break
                time.sleep(dice.random() * 0.1)
                up.clear()
                proxy.restart()
                up.set()
        finally:
            done.set()
            up.set()
    for run in running:
        run.result()
    print([(user.delivered, user.cut_off, user.last.window) for user in users], "(replies, cut off, windows)")
    assert sum(user.cut_off for user in users) >= KILLS // 4, "too few kills hit a request"
    assert sum(user.last.window - 1 for user in users) >= KILLS // 10
    with closing(sqlite3.connect(proxy.store)) as store:
        assert store.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert '"level":"error"' not in proxy.log
