"""Random requests, sent direct and through Transom: whatever works direct works, with as much input and reply."""

import random
from collections import Counter

import pytest

from tests.harness import APIS, Call, Model, Reply, calls, check_invisible, read, words
from tests.inprocess import Refused, Site, seeds

SIZES = (4000, 8192, 12_000, 20_000)
# LiteLLM's table gives these names about 128,000 and 4,096 tokens.
GUESSED_HIGH, GUESSED_LOW = "gpt-4o", "llama-2-70b-chat-hf"
MODELS = {f"configured-{size}": {"context_window": size} for size in SIZES}
MODELS |= {f"budgeted-{size}": {"context_window": size, "work_budget": 4096} for size in SIZES}
LISTED = {f"listed-{size}": size for size in SIZES}
KINDS = ("configured", "budgeted", "listed", "guessed-high", "guessed-low", "unknown")
SCHEMA = {"type": "object", "properties": {"answer": {"type": "string"}}}
STRUCTURED = {
    "chat": {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}},
    "responses": {"text": {"format": {"type": "json_schema", "name": "answer", "schema": SCHEMA}}},
    "messages": {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
}
ODD_FIELDS = [{"user": 123}, {"temperature": "0.5"}, {"stop": 7}, {"seed": 1.0}, {"tools": None}]
MOST_CALLS = 12
# Many of these requests are made to end within a few tokens of the window, where only a refusal can tell.
MOST_REFUSED_PERCENT = 20
# What a new window needs besides the parts that must be kept: tools, guidance, the opening's frame, the last reply.
WINDOW_OVERHEAD = 1500


class Case:
    """One conversation, with an upstream of its own."""

    def __init__(self, site, seed, tally):
        self.rng = rng = random.Random(seed)
        self.tally, self.serial, self.rolled = tally, 0, False
        self.kind, self.size, api = rng.choice(KINDS), rng.choice(SIZES), rng.choice(list(APIS))
        name = {"guessed-high": GUESSED_HIGH, "guessed-low": GUESSED_LOW}.get(self.kind, f"{self.kind}-{self.size}")
        self.model = Model(self.size, script=self.answer, scale=rng.choice([0.75, 0.9, 1, 1, 1.15, 1.4, 2]))
        self.model.handoff = "The user sends texts and asks about them. Nothing is open."
        most = rng.choice([None, 16, 200, 200, self.size // 8, self.size // 4, self.size // 2, self.size * 3 // 4])
        fields = {"max_tokens": most or (1000 if api == "messages" else None)}
        fields |= (STRUCTURED[api] if rng.random() < 0.15 else {}) | (
            rng.choice(ODD_FIELDS) if rng.random() < 0.2 else {}
        )
        system = rng.choice([None, "Be brief.", "Be brief.", self.text(self.size // rng.choice([3, 10]))])
        tools = fields.pop("tools", rng.choice([[], ["read"]])) or []
        self.talk = site.talk(self.model, name, api, rng.random() < 0.5, system=system, tools=tools, **fields)
        self.label = f"{seed}: {name} of {self.size} x{self.model.scale}, {api}, stream {self.talk.stream}, {fields}"

    def text(self, tokens):
        """`tokens` is by the upstream's count."""
        self.serial += 1
        return f"Part {self.serial} {words(max(1, int(tokens / self.model.scale) - 4), self.rng.random())} end."

    def answer(self, request):
        if "get_context_remaining" in request.tools and self.rng.random() < 0.08:
            return calls("get_context_remaining")
        if "read" in request.tools and request.last.role != "assistant" and self.rng.random() < 0.5:
            return Reply(calls=[Call("read", {"path": f"file_{len(self.model.requests)}"})])
        return self.text(min(request.max_tokens or 150, self.rng.choice([8, 40, 150])) - 4)

    def input_size(self):
        """Short, large, or within a few tokens of all that the window has left."""
        sent = read(self.talk.api, self.talk.body())
        left = self.size - self.model.size(sent) - (sent.max_tokens or 0)
        large = [left - self.rng.choice([12, 30, 100, 300, 700]), self.rng.uniform(0.2, 1.1) * left]
        choices = [*large, self.rng.uniform(0.1, 1.2) * self.size, self.size / 12, 10]
        return max(8, self.rng.choices(choices, [2, 2, 1, 4, 5] if self.talk.turns else [4, 4, 1, 2, 2])[0])

    def run(self):
        rng, talk = self.rng, self.talk
        for _ in range(rng.choice([0, 0, 0, 1, 3])):
            talk.add("user", self.text(rng.choice([10, 150])))
            talk.add("assistant", self.text(rng.choice([5, 40])))
        answered = 0
        for _ in range(rng.choice([1, 3, 8, 16])):
            if talk.turns and talk.turns[-1].calls:
                talk.add_results(self.text(self.input_size()))
            else:
                talk.add("user", self.text(self.input_size()))
                if rng.random() < 0.12:
                    talk.add("assistant", self.text(6))
            if not self.compare(answered):
                break
            answered = len(read(talk.api, talk.body()).messages)

    def compare(self, answered):
        """`answered` is the number of messages up to the last reply. Returns whether the conversation can go on."""
        talk, tally = self.talk, self.tally
        sent = read(talk.api, talk.body(), raw=b"")
        direct = Model(self.size, scale=self.model.scale)
        direct.answer(sent)
        works, where = not sent.refused, f"{self.label}, request {len(talk.turns)}"
        try:
            turn = talk.send()
        except Refused as refusal:
            assert not works, f"refused only through Transom. {where}\n{self.trace(refusal.requests)}"
            assert len(refusal.requests) <= MOST_CALLS, f"unbounded. {where}"
            assert not talk.turns or self.is_hopeless(sent), f"stuck. {where}\n{self.trace(refusal.requests)}"
            return False
        where += f"\n{self.trace(turn.requests)}"
        check_invisible(turn)
        assert len(turn.requests) <= MOST_CALLS, f"unbounded. {where}"
        assert all(request.refused in (None, "overflow") for request in turn.requests), f"malformed. {where}"
        new = sent.messages[answered:]
        first, *_, last = [one for one in turn.requests if not (one.asks_for_handoff or one.refused)] * 2
        is_whole = all(message.text in last.text for message in new)
        if works:
            assert is_whole, f"input was cut. {where}"
            assert last.max_tokens == sent.max_tokens, f"less space for the reply. {where}"
            assert all(one.text in last.text for one in talk.turns[0].sent.messages if one.role == "user"), (
                f"task was cut. {where}"
            )
            assert sent.last.role != "assistant" or first.last == sent.last, f"prefill was lost. {where}"
        elif self.has_space_for(sent, new):
            assert is_whole, f"input that a window can hold was cut. {where}"
        is_short = sum(message.tokens for message in new) < 30 and not any(r.refused for r in turn.requests)
        assert not (self.rolled and is_short and "rollover" in turn.events), f"rollover loop. {where}"
        # Input that is kept whole may fill its window, which then cannot last.
        self.rolled = "rollover" in turn.events and self.model.scale * sum(one.tokens for one in new) < self.size / 4
        tally.update(works=works, requests=1, rollovers="rollover" in turn.events)
        caused = works and any(request.refused for request in turn.requests)
        spare = self.size - self.model.size(sent) - (sent.max_tokens or 0)
        assert not (caused and spare > WINDOW_OVERHEAD * self.model.scale), f"refused with space to spare. {where}"
        tally.update(caused=caused)
        return True

    def has_space_for(self, sent, new):
        system = [message for message in sent.messages if message.role == "system"]
        needed = (sum(message.tokens for message in system + new) + WINDOW_OVERHEAD) * self.model.scale
        return needed + min(sent.max_tokens or self.size, self.size // 8) <= self.size * 0.9

    def is_hopeless(self, sent):
        """The system prompt and max tokens alone leave next to nothing."""
        system = sum(message.tokens for message in sent.messages if message.role == "system")
        return (system + WINDOW_OVERHEAD) * self.model.scale + (sent.max_tokens or 0) > self.size

    def trace(self, requests):
        return "\n".join(
            f"  {self.model.size(one)} + {one.max_tokens}, {len(one.tools)} tools{', opening' * bool(one.opening)}"
            f"{', ask' * one.asks_for_handoff}{', refused' * bool(one.refused)}"
            for one in requests
        )


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("differential"), MODELS, LISTED) as site:
        yield site


def test_whatever_works_direct_works_through_transom(site, no_traceback):
    tally = Counter()
    for seed in seeds(40):
        Case(site, seed, tally).run()
    print(dict(tally))
    assert tally["works"] > tally["requests"] // 5 and tally["rollovers"]
    assert tally["caused"] * 100 <= tally["works"] * MOST_REFUSED_PERCENT
