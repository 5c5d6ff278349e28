"""Random conversations: parallel and hidden calls, forks, retries, edits, kills, and two users on one key."""

import itertools
import random
import re
from dataclasses import dataclass, field, replace

import pytest

from tests.harness import PATHS, Call, Reply, check_fits, check_invisible, check_prefix, check_task, profile, words

PROFILES = [
    profile("properties-inline", context_window=4000),
    profile("properties-developer", context_window=6000, carrier="developer", max_hidden_rounds=3),
]
MOST_CALLS = 24  # eleven rounds at the most, and an ask for a handoff before any of them
MOVES = 70


@dataclass
class Line:
    """One branch of one user's conversation, and what may be expected of its next request."""

    user: str
    talk: object
    turn: object = None
    secrets: frozenset = frozenset()  # written by hidden calls on this branch
    appended_only: bool = True
    before: "Line | None" = None  # the same branch before its last turn
    kills: int = 0  # as of the turn before its last


@dataclass
class Run:
    rng: random.Random
    lines: list = field(default_factory=list)
    serial: itertools.count = field(default_factory=itertools.count)
    seen: set = field(default_factory=set)
    kills: int = 0

    def text(self, user):
        size = self.rng.choice([5, 40, 200, 200, 450, 450, 700, 5000 if self.rng.random() < 0.3 else 20])
        return f"{user}-{next(self.serial)} {words(size, seed=self.rng.random())}"

    def answer(self, user, secrets, request):
        rng, secret = self.rng, f"secret-{next(self.serial)}"
        hidden = [
            Call("get_context_remaining"),
            Call(
                "context_notes", {"action": rng.choice(["write", "append"]), "name": rng.choice("ab"), "text": secret}
            ),
            Call("context_notes", {"action": "read", "name": rng.choice("ab")}),
            Call("context_history", {"query": rng.choice(["ada", "bo", "fox"])}),
            Call("context_history", {"id": rng.randrange(12)}),
            Call("new_context_window", {"handoff": secret}),
        ]
        made = rng.choices(hidden, [3, 4, 2, 1, 1, 1], k=rng.choice([0, 0, 0, 1, 1, 2]))
        made = [call for call in made if call.name in request.tools]
        made += [Call("read", {"path": f"{user}-{next(self.serial)}"}) for _ in range(rng.choice([0, 0, 1, 1, 3]))]
        rng.shuffle(made)
        secrets.add(secret)
        said = f"{user}-{next(self.serial)} {words(rng.choice([2, 30, 150]), seed=secret)}"
        return Reply("" if made and rng.random() < 0.5 else said, made, reasoning=rng.choice([None, "Thinking."]))

    def send(self, line):
        """Sends the history as it stands, checks the promises, and returns the branch after it."""
        talk, secrets = line.talk, set(line.secrets)
        talk.model.script = lambda request: self.answer(line.user, secrets, request)
        talk.model.handoff = lambda request: f"{line.user}-{next(self.serial)} is under way."
        turn = talk.send()
        earlier = [line.turn.request] if line.turn and line.appended_only else []
        # An edit parts the client's reasoning items from their hidden calls, which may take one repair.
        repaired = not line.appended_only and turn.requests[0].refused == "reasoning_items"
        # A history that may just fit is tried as the client sent it, before any of it is cut.
        first = turn.requests[0]
        tried = first.tools == turn.sent.tools and first.window is None
        tried = tried and first.refused == "overflow" and first.tokens < talk.model.window * 5 // 4
        check_fits(turn.requests[repaired or tried :])
        check_invisible(turn)
        check_prefix([*earlier, *turn.requests])
        check_task(turn.sent, turn.requests)
        # If that try is answered, the window has lost its ids without a rollover.
        fits_only_as_sent = "untouched" in turn.events and first.items == turn.sent.items
        if earlier and first.window != earlier[0].window and not fits_only_as_sent:
            assert "rollover" in turn.events, "the window changed, yet nothing rolled over"
            assert turn.window > line.turn.window
        for request in turn.requests:
            sent = request.raw.decode()
            assert set(re.findall(r"secret-\d+", sent)) <= secrets
            assert set(re.findall(r"\b(ada|bo)-\d", sent)) <= {line.user}
        assert len(turn.requests) <= MOST_CALLS
        self.seen |= turn.events
        return Line(line.user, talk, turn, frozenset(secrets), True, line, self.kills)

    def extend(self, line):
        if line.turn.calls:
            line.talk.add_results(*(self.text(line.user) for _ in line.turn.calls))
        else:
            line.talk.add("user", self.text(line.user))
        return self.send(line)

    def retry(self, line):
        del line.talk.history[len(line.turn.sent.items) :]
        again = self.send(replace(line.before, talk=line.talk))
        if line.before.kills == self.kills:  # a kill may lose the usage that a reminder's number came from
            first, second = (next(r for r in each.turn.requests if not r.asks_for_handoff) for each in (line, again))
            assert second.raw == first.raw
        return again

    def fork(self, line):
        at = line
        while at.before.turn and at.before.appended_only and self.rng.random() < 0.6:
            at = at.before
        self.lines.append(self.extend(replace(at, talk=line.talk.fork(after=at.turn), appended_only=True)))
        return line

    def edit(self, line):
        said = [message.text for message in line.turn.sent.messages[2:] if message.role in ("user", "tool")]
        if not said:
            return line
        label = self.rng.choice(said).split()[0]
        line.talk.edit(f'"{label} ', f'"{label} edited ')
        return self.extend(replace(line, appended_only=False))


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_random_conversations_keep_the_promises(start, proxy, seed):
    runs = []
    for api in PATHS:
        run = Run(random.Random(f"{api}-{seed}"))
        origin = start(PROFILES[seed % 2], api, system="Be brief.", tools=["read"])
        for user, stream in (("ada", False), ("bo", True)):
            talk = origin.fork()
            talk.stream = stream
            talk.add("user", "hi")
            run.lines.append(run.send(Line(user, talk)))
        runs.append(run)
    for move in range(MOVES):
        if move in (MOVES // 3, 2 * MOVES // 3):
            proxy.restart()
            for run in runs:
                run.kills += 1
        for run in runs:
            at = run.rng.choice([0, 1, run.rng.randrange(len(run.lines))])
            [act] = run.rng.choices([run.extend, run.retry, run.fork, run.edit], [16, 2, 2, 1])
            run.lines[at] = act(run.lines[at])
    for run in runs:
        assert run.seen >= {"reminder", "rollover"}
