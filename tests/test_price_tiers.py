"""The limit stays under a model's input cap, and under the size at which its price rises."""

import pytest
from aiohttp import web

from tests.harness import Conversation, Proxy, Reply, Server, profile, words

TIERED = {"pricing": {"overrides": [{"min_prompt_tokens": 32_000}, {"min_prompt_tokens": 200_000}]}}
LISTED = {
    "openai/gpt-5": {"context_length": 400_000},
    "openai/gpt-5.4": {"context_length": 1_050_000},
    "vendor/tiered": {"context_length": 1_000_000, **TIERED},
    "vendor/flat": {"context_length": 400_000},
    "claude-haiku-5-5": {"context_length": 1_000_000},
    "qwen-flash": {"max_model_len": 1_000_000},
    "copilot": {"capabilities": {"limits": {"max_context_window_tokens": 200_000, "max_prompt_tokens": 100_000}}},
}
profile("set-window", model="gpt-5.4", context_window=900_000)
profile("set-limit", model="openai/gpt-5.4", auto_compact_limit=500_000)


class Listing(Server):
    def _other(self, http, raw, model):
        return web.json_response({"data": [{"id": name, **entry} for name, entry in LISTED.items()]})


@pytest.fixture(scope="module")
def talk_to(tmp_path_factory):
    with Listing() as server, Proxy(server.url, tmp_path_factory.mktemp("tiers")) as proxy:
        yield lambda name: Conversation(proxy.url, server.model(), name, "chat")


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("openai/gpt-5", (272_000 - 4096) * 9 // 10),
        ("copilot", (100_000 - 4096) * 9 // 10),
        ("vendor/flat", (400_000 - 4096) * 9 // 10),
        ("openai/gpt-5.4", 244_800),
        ("vendor/tiered", 180_000),
        ("claude-haiku-5-5", 90_000),
        ("set-window", 244_800),
        ("set-limit", 500_000),
        pytest.param("qwen-flash", (1_000_000 - 4096) * 9 // 10, id="another host's price is not this one's"),
    ],
)
def test_the_limit(talk_to, name, limit):
    talk = talk_to(name)
    talk.model.queue(Reply("Hello.", usage=(600, 2)))
    assert talk.say("Hi").left == limit - 602


def test_a_price_tier_cuts_nothing(talk_to):
    talk, document = talk_to("vendor/tiered"), words(1000) * 210
    talk.say("Hi")
    turn = talk.say(document)
    assert document in turn.request.text and "cut" not in turn.events
