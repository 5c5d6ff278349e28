"""Finding the real window with nothing configured, through a real process."""

from dataclasses import replace

import pytest
from aiohttp import web

from tests.harness import Proxy, Reply, Server, check_promises, profile, words
from tests.harness.proxy import Profile

UNSET = profile("windows-unset")


def truncating(window):
    """A model that drops what does not fit, and says so only in its count."""
    return lambda request: Reply(f"Answer {len(request.items)}.", usage=(min(request.tokens, window - 40), 5))


def test_the_servers_word_beats_the_table(start, server):
    server.listed["gpt-4o"] = 5000
    talk = start(Profile("gpt-4o", {}), window=5000)
    for n in range(12):
        turn = talk.say(words(600, seed=n))
    assert turn.window > 1
    check_promises(talk)


def test_the_table_serves_when_the_server_does_not_say(start):
    assert start(Profile("gpt-4-turbo", {})).say("Hi").left == pytest.approx((128_000 - 4096) * 0.9, abs=500)


def test_a_server_that_truncates_gives_its_window_away(start, api):
    talk = start(UNSET, api)
    talk.model.script = truncating(4096)
    turns = [talk.say(words(500, seed=n)) for n in range(30)]
    assert turns[0].left == "unknown"
    assert turns[-1].window >= 4
    assert sum(turn.request.tokens > 4096 for turn in turns) <= 2


def test_a_server_that_counts_only_uncached_tokens_is_not_taken_for_one(start):
    talk = start(UNSET)
    talk.say(words(3000))
    talk.model.script = lambda request: Reply("Noted.", usage=(request.last.tokens, 5))
    assert {talk.say(words(700, seed=n)).window for n in range(20)} == {1}


class Ollama(Server):
    """It loads a 128k model with 4,096 tokens, and only once it is asked to."""

    loaded = False

    def _other(self, http, raw, model):
        self.loaded = self.loaded or http.path == "/api/generate"
        answers = {
            "/v1/models": {"data": [{"id": "llama3.1:latest", "owned_by": "library"}]},
            "/api/show": {},
            "/api/generate": {"done_reason": "load"},
            "/api/ps": {"models": [{"name": "llama3.1:latest", "context_length": 4096}] * self.loaded},
        }
        return web.json_response(answers[http.path])


def test_ollama_never_gets_more_than_it_has_loaded(start, tmp_path):
    with Ollama() as ollama, Proxy(ollama.url, tmp_path) as proxy:
        talk = start(replace(UNSET, name="llama3.1"), proxy=proxy, model=ollama.model(script=truncating(4096)))
        turns = [talk.say(words(500, seed=n)) for n in range(20)]
    assert turns[-1].window >= 3
    assert max(request.tokens for request in talk.model.requests) < 4096
