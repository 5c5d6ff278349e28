"""One person's chat with a real model, and what must hold once it has rolled over three times."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass

from tests.cli import wait_for
from tests.clients.programs import Scratch
from tests.clients.tap import Tap
from tests.harness import Proxy, check_prefix, parse_lines, read
from tests.harness.checks import OWN_TEXT
from tests.llama.prose import prose

from .server import RealOllama

TASK = "Help me keep the diary of our village fair."
RULE = "From now on, never suggest roses."
_MOST_TURNS = 40


@dataclass
class Chat:
    ollama: RealOllama
    tap: Tap
    proxy: Proxy
    home: Scratch
    record: Callable

    def answered(self):
        """The requests that Ollama has answered, each with the lines of its answer."""
        visits = [one for one in self.tap.visits if one.path == "/api/chat" and one.status == 200]
        return [read("ollama", json.loads(one.body), answer=one) for one in visits]

    def reports(self):
        lines = [json.loads(line) for line in self.proxy.log.splitlines() if '"message":"request"' in line]
        return [line for line in lines if line["api"] == "ollama"]

    def check_three_rollovers(self, say, window):
        """`say` types one line into the client, and returns what the client then shows."""
        diary = random.Random(0)
        prompts = [TASK, RULE, *(f"Day {n}: {prose(diary, 18)}" for n in range(_MOST_TURNS))]
        shown = []
        for prompt in prompts:
            shown.append(say(prompt))
            wait_for(lambda: len(self.reports()) == len(shown))
            if self.reports()[-1]["window"] == 4:
                break

        reports = self.reports()
        assert reports[-1]["window"] == 4
        assert {(one["status"], one["context_window"]) for one in reports} == {(200, window)}
        assert len({one["conversation"] for one in reports}) == 1
        assert self.ollama.truncations() == []
        assert self.ollama.loads() == 1

        requests = [one for one in self.answered() if not one.asks_for_handoff]
        assert len(requests) < len(self.answered()), "no handoff was asked for"
        check_prefix(requests)
        sizes = []
        for request, text in zip(requests, shown, strict=True):
            lines = parse_lines(request.answer.answer)
            said = "".join(line["message"]["content"] for line in lines).split()
            assert said and " ".join(said) in " ".join(text.split())
            assert not OWN_TEXT.search(text)
            assert TASK in request.text
            assert RULE in request.text or request is requests[0]
            sizes.append(lines[-1]["prompt_eval_count"])
        assert max(sizes) < window < reports[-1]["received"]
        self.record("figures", f"{len(shown)} turns, the largest prompt {max(sizes)} of {window} tokens, 1 load")
