"""Costs are at each model's own prices. The dollars here are those of LiteLLM's table, for a million tokens."""

import json

import pytest

from tests.harness import Conversation, Reply, profile, words
from tests.plain import eventually
from tests.test_replay_command import chat, figures, transom
from transom.cli.outcome import read_outcome
from transom.config.routes import route_for
from transom.config.schema import Config, Store
from transom.config.sources import Settings
from transom.launcher.prepare import prepare
from transom.window.limits import limits_for

MARKED, FOR_AN_HOUR = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
for name in ("claude-opus-5-5", "claude-haiku-5-5", "gpt-5.4", "unlisted"):
    profile(f"prices/{name}", context_window=200_000, tools=False)


def dollars_of(store, turn):
    found = []

    def is_stored():
        found[:] = [read_outcome(Store(url=str(store)), [turn.headers["x-transom-conversation"]])]
        return found[0] is not None

    eventually(is_stored)
    return found[0].costs


@pytest.mark.parametrize(
    ("name", "api", "marker", "prompt", "read", "other"),
    [
        ("claude-opus-5-5", "messages", MARKED, 50_000, 0.2, 5),
        ("claude-opus-5-5", "messages", FOR_AN_HOUR, 50_000, 0.2, 8),
        ("claude-opus-5-5", "messages", None, 50_000, 0.2, 4),
        ("claude-haiku-5-5", "messages", MARKED, 100_000, 0.01, 0.125),
        ("claude-haiku-5-5", "messages", MARKED, 100_001, 0.05, 0.625),
        ("claude-haiku-5-5", "messages", FOR_AN_HOUR, 100_001, 0.05, 1),
        ("gpt-5.4", "chat", None, 50_000, 0.25, 2.5),
    ],
)
def test_a_request_costs_what_its_model_charges(proxy, server, name, api, marker, prompt, read, other):
    talk = Conversation(proxy.url, server.model(), f"prices/{name}", api)
    talk.model.queue(Reply("Hello.", usage=(prompt, 2), cached=40_000))
    # What a message says about markers is only text.
    block = {"type": "text", "text": json.dumps({"cache_control": FOR_AN_HOUR}) + words(20)}
    turn = talk.say([block | {"cache_control": marker} if marker else block])
    dollars = dollars_of(proxy.store, turn).dollars
    assert (
        dollars.transom == dollars.everything == pytest.approx((40_000 * read + (prompt - 40_000) * other) / 1e6, 1e-4)
    )


def test_a_model_that_is_not_listed_gets_assumed_weights_and_no_dollars(proxy, server):
    talk = Conversation(proxy.url, server.model(), "prices/unlisted", "chat")
    talk.model.queue(Reply("Hello.", usage=(5000, 2), cached=4000))
    costs = dollars_of(proxy.store, talk.say("Hi"))
    assert (costs.transom, costs.dollars) == (400 + 1250, None)


def test_replay_counts_the_models_prices_and_the_output_of_handoffs(tmp_path):
    (file := tmp_path / "saved.json").write_text(json.dumps({"model": "gpt-5.4", "messages": chat(8, 896)}))
    output = " ".join((table := transom("replay", file, "--context-window", "6000")).split())
    assert figures(table, "Send everything")["cost"] == 7900 + 0.1 * sum(900 + 1000 * turn for turn in range(7))
    ours = figures(table, "Transom")
    written = int(output.partition(" tokens that they wrote")[0].split()[-1].replace(",", ""))
    of_input = ours["input"] * (1 - 0.9 * ours["cached"] / 100)
    assert written > 100 and ours["cost"] == pytest.approx(of_input + 6 * written, abs=30)


@pytest.mark.parametrize(
    ("config", "limit"),
    [
        ({}, 90_000),
        ({"budget": {"work_budget": 100_000}}, 120_000),
        ({"budget": {"avoid_price_rise": False}}, 120_000),
        ({"models": {"m": {"work_budget": 95_000}}}, 115_000),
        ({"budget": {"work_budget": 100_000, "avoid_price_rise": True}}, 90_000),
    ],
)
def test_only_the_users_choice_takes_a_run_past_a_price_rise(tmp_path, config, limit):
    environment = {"HOME": str(tmp_path), "PATH": ""}
    launch = prepare(["claude"], environment, Config(**config), "http://127.0.0.1:1", tmp_path)
    budget = route_for(Settings(launch.config, None, {}), "m").settings
    assert limits_for(budget, 1_000_000, 20_000, None, price_tier=100_000).limit == limit
