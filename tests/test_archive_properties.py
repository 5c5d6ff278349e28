"""People chat, trim, edit, fork and forget at random. Each secret is shown only where it may be.

Everybody asks about the same few things, and the model searches and reads on its own, so a leak would be found.
"""

import copy
import random
import re
import uuid
from collections import Counter
from dataclasses import dataclass, field

import pytest

from tests.harness import APIS, Model, calls, words
from tests.inprocess import Site, seeds

MODELS = {"large": {"context_window": 16_000}, "quiet": {"context_window": 16_000, "tools": False}}
THINGS = ("gate", "ferry", "locker")
SECRET = re.compile(r"zq\d+x")
MOVES = 120
ANN = "sk-one", "ann", ""
OWNERS = [ANN, ANN, ("sk-two", "ann", ""), ("sk-one", "bob", ""), ("sk-one", None, ""), ("sk-one", "ann", "garden")]
"""Each is a key, an end user and the name of a memory."""


@dataclass
class Branch:
    """One line of a chat, as its app holds it."""

    talk: object
    owner: tuple
    keeps: int
    """The number of exchanges that the app sends."""
    exchanges: list = field(default_factory=list)
    secrets: set = field(default_factory=set)
    """What has been said on this line, and not taken back."""
    conversation: str = ""


class World:
    def __init__(self, seed, site, remember):
        self.random, self.site, self.remember = random.Random(seed), site, remember
        self.branches = []
        self.newest = {}
        """Each conversation's memory, and the secrets of the line that it used last."""
        self.made = 0
        self.seen = Counter()

    def play(self):
        moves = {self.tell: 8, self.ask: 5, self.search: 4, self.note: 1, self.roll: 1, self.edit: 3, self.delete: 2}
        moves |= {self.fork: 2, self.retry: 1, self.title: 1, self.forget: 0.6, self.restart: 0.6}
        for owner in OWNERS:
            self.begin(owner)
        for _ in range(MOVES):
            if len(self.branches) < 3 or self.random.random() < 0.05:
                self.begin(self.random.choice(OWNERS))
            [move] = self.random.choices(list(moves), list(moves.values()))
            move(self.random.choice(self.branches))

    def begin(self, owner):
        pick = self.random.choice
        key, user, memory = owner
        headers = {"x-transom-memory": memory}
        if self.random.random() < 0.5:
            headers["x-transom-session"] = str(uuid.UUID(int=self.random.getrandbits(128)))
        api = pick(list(APIS))
        fields = {"metadata": {"user_id": user}} if api == "messages" else {"user": user}
        model = Model(16_000, key=key, script=lambda request: f"{words(110, self.random.random())} {self.secret()}")
        talk = self.site.talk(model, pick(["large", "large", "quiet"]), api, headers=headers, **fields)
        self.branches.append(branch := Branch(talk, owner, pick([5, 5, 100])))
        for _ in range(4):
            self.tell(branch)

    def secret(self):
        self.made += 1
        return f"zq{self.made}x"

    def memory_of(self, branch):
        key, user, memory = branch.owner
        return {"off": None, "tenant": (key, memory), "user": branch.owner if user else None}[self.remember]

    def send(self, branch, text, *hidden_calls, noted=()):
        talk = branch.talk
        talk.history = copy.deepcopy([item for exchange in branch.exchanges[-branch.keeps :] for item in exchange])
        has_tools = talk.name == "large" and branch.exchanges
        talk.model.queue(*hidden_calls if has_tools else ())
        turn = talk.say(text)
        talk.model.waiting.clear()
        sent = set(SECRET.findall(turn.sent.text))
        conversation = turn.headers["x-transom-conversation"]
        own = sent | set(noted) | (branch.secrets if conversation == branch.conversation else set())
        memory = self.memory_of(branch)
        others = [
            line for name, (its, line) in self.newest.items() if name != conversation and memory and its == memory
        ]
        shown = set(SECRET.findall("".join(request.raw.decode() for request in turn.requests)))
        assert not shown.difference(own, *others), f"{shown.difference(own, *others)} reached {branch.owner}"
        assert not any(request.refused for request in turn.requests)
        self.seen.update(archive=len(shown & own - sent - set(noted)), memory=len(shown - own))
        branch.conversation = conversation
        branch.secrets = own | set(SECRET.findall(turn.text))
        branch.exchanges.append([{"role": "user", "content": text}, *turn.items])
        self.newest[conversation] = memory, set(branch.secrets)

    def tell(self, branch):
        self.send(branch, f"The code of the {self.random.choice(THINGS)} is {self.secret()}.")

    def ask(self, branch):
        self.send(branch, f"What is the code of the {self.random.choice(THINGS)}?")

    def search(self, branch):
        def read_a_neighbour(request):
            ids = re.findall(r"^#(\d+)", request.last.text, re.M) or ["1"]
            return calls("context_history", id=int(self.random.choice(ids)) + self.random.choice([-2, -1, 0, 1, 2]))

        query = self.random.choice([*THINGS, "zq"])
        self.send(branch, f"Look, {self.made}.", calls("context_history", query=query), read_a_neighbour)

    def note(self, branch):
        secret = self.secret()
        note = calls("context_notes", action="append", name="gate", text=f"The code of the gate is {secret}.")
        self.send(branch, f"Note, {self.made}.", note, noted=[secret])

    def roll(self, branch):
        self.send(branch, f"Roll, {self.made}.", calls("new_context_window", handoff="We spoke of the gate's code."))

    def edit(self, branch):
        at = self.editable(branch)
        question = branch.exchanges[at][0]
        branch.secrets -= set(SECRET.findall(question["content"]))
        branch.exchanges[at][0] = {"role": "user", "content": f"The code of the gate is {self.secret()}."}
        self.ask(branch)

    def delete(self, branch):
        if len(branch.exchanges) > 4:
            branch.secrets -= set(SECRET.findall(str(branch.exchanges.pop(self.editable(branch)))))
            self.ask(branch)

    def editable(self, branch):
        """Deleting the oldest exchanges that are sent looks like trimming, and deleting the newest is a fork."""
        sent = min(len(branch.exchanges), branch.keeps)
        return -self.random.randint(2, sent - 2)

    def fork(self, branch):
        other = copy.copy(branch)
        other.talk = branch.talk.fork()
        other.exchanges, other.secrets = copy.deepcopy(branch.exchanges), set(branch.secrets)
        self.branches.append(other)
        self.tell(other)
        self.tell(branch)

    def retry(self, branch):
        before = set(branch.secrets)
        self.tell(branch)
        branch.exchanges.pop()
        branch.secrets = before
        self.ask(branch)

    def title(self, branch):
        talk = branch.talk.fork()
        talk.history = []
        secret = self.secret()
        turn = talk.say(f"### Task:\nGenerate a title. What is the code of the gate? It is {secret}.")
        assert set(SECRET.findall(turn.request.text)) == {secret}

    def forget(self, branch):
        """The app deletes the chat too."""
        for gone in self.site.transom.conversations.forget(branch.conversation):
            self.newest.pop(gone, None)
        self.branches = [one for one in self.branches if one.conversation != branch.conversation]

    def restart(self, _branch):
        self.site.transom.close()


@pytest.mark.parametrize("seed", seeds(3))
def test_no_text_crosses_or_comes_back(seed, tmp_path, no_traceback):
    remember = ["user", "tenant", "off"][seed % 3]
    with Site(tmp_path, MODELS, archive=True, remember=remember) as site:
        world = World(seed, site, remember)
        world.play()
    assert world.seen["archive"] and bool(world.seen["memory"]) == (remember != "off")
