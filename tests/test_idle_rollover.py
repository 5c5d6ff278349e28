"""`idle_rollover`: a handoff in a pause, and a new window once the cache has expired.

The engine gets the clock of `transom replay`, so no test here waits for time to pass, except the one of a real server.
"""

import asyncio
import math
import sqlite3
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime

import httpx2
import pytest

from tests.harness import Conversation, Error, Reply, calls, words
from tests.harness.background import until
from tests.test_replay_command import chat, figures, handoff_rounds, lines, windows
from tests.test_replay_command import transom as command
from transom import Config, Transom, wrap
from transom.engine.timers import Timers
from transom.overview import documents
from transom.replay.clock import ReplayClock

pytestmark = pytest.mark.usefixtures("no_traceback")

# The prices are 0.1 for a read, 1.25 for a write and 5 for output.
BUDGET = {"context_window": 120_000, "idle_rollover": True, "tail_max_tokens": 500, "user_trail_max_tokens": 500}
HANDOFF = "The shed is half painted, and the door comes next."
MARKER = {"type": "ephemeral"}


class World:
    """Wrapped clients, one store and one clock. Each engine stands for a process."""

    def __init__(self, server, folder, stack):
        self.server, self.store, self.stack = server, folder / "store.db", stack
        self.clock = ReplayClock()
        self.engines = []

    def engine(self, config=None, **budget):
        engine = self.stack.enter_context(Transom(config or Config(), store=self.store, **BUDGET | budget))
        engine.services.handoffs.timers.clock = self.clock
        self.engines.append(engine)
        return engine

    def talk(self, engine, api="messages", turns=3, size=20_000, caches=True, **fields):
        """A conversation of long tool-free replies, which no opening keeps."""
        model = self.server.model()
        model.script = lambda request: Reply(
            words(size if len(model.requests) <= turns else 5, len(model.requests)),
            cached=caches * request.tokens * 9 // 10,
        )
        model.handoff = lambda request: Reply(HANDOFF, cached=request.tokens * 9 // 10)
        talk = Conversation(self.server.url.removesuffix("/v1"), model, "m", api, **{"cache_control": MARKER} | fields)
        self.route(talk, engine)
        for number in range(turns + 2):
            talk.say(f"Paint board {number}.")
        return talk

    def route(self, talk, engine):
        """The harness closes its client after each turn, and an app keeps its own, which makes the ask."""

        def kept_open(client):
            http = self.stack.enter_context(httpx2.Client(trust_env=False, verify=False))
            return wrap(client.with_options(http_client=http), engine)

        talk.wrap = kept_open

    def wait(self, seconds):
        """The timers run on the loop on which a blocking client's requests ran."""

        async def settle():
            while any(engine.services.handoffs.busy for engine in self.engines):
                await asyncio.sleep(0.002)

        async def pass_time():
            await settle()
            await self.clock.pass_until(self.clock.time + seconds, settle)

        self.engines[-1].services.background.submit(pass_time()).result()


@pytest.fixture
def world(server, tmp_path):
    with ExitStack() as stack:
        yield World(server, tmp_path, stack)


def test_a_long_pause_costs_one_ask_and_opens_a_small_window(world, api):
    talk = world.talk(engine := world.engine(), api)
    before = talk.turns[-1].request
    world.wait(269)
    assert not talk.model.asks
    world.wait(2)
    [ask] = talk.model.asks
    assert [one.text for one in ask.messages[: len(before.messages)]] == [one.text for one in before.messages]
    world.wait(86_400)
    turn = talk.say("Where were we?")
    assert (turn.window, len(talk.model.asks)) == (2, 1)
    assert HANDOFF in turn.request.opening and "Where were we?" in turn.request.text
    assert turn.request.tokens < before.tokens / 2
    assert turn.body["usage"]["transom"]["rounds"] == 2

    store = engine.services.store
    engine.services.background.submit(store.write_reports()).result()
    costs = engine.services.background.submit(documents.totals(store.tables)).result()["costs"]
    assert costs.input == sum(request.tokens for request in talk.model.requests)
    # Sending everything would have written the whole history again.
    assert costs.everything_input - costs.everything_cached > before.tokens


@pytest.mark.parametrize(("seconds", "asks"), [(200, 0), (280, 1), (560, 1)])
def test_nothing_changes_for_a_request_that_comes_while_the_cache_holds(world, seconds, asks):
    talk = world.talk(world.engine())
    world.wait(seconds)
    turn = talk.say("Go on.")
    assert turn.window == 1 and HANDOFF not in turn.request.text
    world.wait(200)
    assert len(talk.model.asks) == asks


@pytest.mark.parametrize(
    ("api", "fields", "seconds"),
    [
        ("messages", {"cache_control": MARKER | {"ttl": "1h"}}, 3600),
        ("messages", {}, 300),
        ("chat", {"cache_control": None}, 900),
        ("responses", {"cache_control": None, "prompt_cache_retention": "24h"}, 86_400),
    ],
)
def test_the_lifetime_is_the_requests_or_else_the_settings(world, api, fields, seconds):
    talk = world.talk(world.engine(cache_seconds=900), api, **fields)
    world.wait(seconds - 31)
    assert not talk.model.asks
    world.wait(2)
    assert len(talk.model.asks) == 1


@pytest.mark.parametrize(
    ("budget", "talking"),
    [
        pytest.param({"idle_rollover": False}, {}, id="off"),
        pytest.param({"ask_for_handoff": False}, {}, id="no asks"),
        pytest.param({}, {"caches": False}, id="no cache hits"),
        pytest.param({}, {"size": 9000}, id="too little to save"),
        pytest.param(
            {"context_window": 400_000, "tail_max_tokens": 65_000},
            {"turns": 5, "cache_control": MARKER | {"ttl": "1h"}},
            id="not under half",
        ),
        pytest.param({}, {"headers": {"x-transom-parent-session": "a3f9c2e1d4b7"}}, id="sub-agent"),
    ],
)
def test_no_ask_where_it_would_not_pay(world, budget, talking):
    talk = world.talk(world.engine(**budget), **talking)
    world.wait(10_000)
    assert talk.say("Go on.").window == 1 and not talk.model.asks


def test_a_handoff_that_is_prepared_near_the_limit_serves_the_pause_too(world):
    talk = world.talk(world.engine(context_window=70_000, tools=False), size=1000)
    while not talk.model.asks:
        talk.say(words(6000, len(talk.turns)))
        world.wait(0)
    assert talk.turns[-1].window == 1
    world.wait(1000)
    assert HANDOFF in talk.say("Go on.").request.opening and len(talk.model.asks) == 1


def test_a_handoff_follows_a_call_whose_result_takes_long(world, api):
    talk = world.talk(world.engine(), api, tools=["read"])
    talk.model.queue(calls("read"))
    talk.say("Run the tests.")
    world.wait(1000)
    request = talk.give("All twelve have passed.").request
    assert HANDOFF in request.opening and "All twelve have passed." in request.text


def test_a_timer_that_fires_after_the_cache_has_expired_asks_nothing(world):
    talk = world.talk(world.engine())
    # The machine sleeps through the pause.
    world.clock.time += 1000
    world.wait(0)
    assert talk.say("Go on.").window == 1 and not talk.model.asks


def test_a_failed_ask_leaves_the_window_and_is_not_made_again_on_a_cold_cache(world):
    talk = world.talk(world.engine())
    talk.model.handoff = lambda request: Error(401, "The key has expired.")
    world.wait(1000)
    assert talk.say("Go on.").window == 1 and len(talk.model.asks) == 1


def test_closing_drops_the_timer_but_not_a_handoff_that_was_written(world):
    first = world.engine()
    written = world.talk(first)
    world.wait(280)
    waiting = world.talk(first)
    first.close()
    world.engines.clear()
    second = world.engine()
    world.wait(1000)
    for talk in (written, waiting):
        world.route(talk, second)
    assert HANDOFF in written.say("Go on.").request.opening
    assert waiting.say("Go on.").window == 1 and not waiting.model.asks


def test_of_several_processes_only_the_one_with_the_newest_reply_asks(world):
    first, second = (world.engine(Config(server={"workers": 2})) for _ in range(2))
    talk = world.talk(first)
    world.route(talk, second)
    world.wait(100)
    talk.say("Go on.")
    world.wait(200)
    assert not talk.model.asks
    world.wait(1000)
    world.route(talk, first)
    assert talk.say("Go on.").window == 2 and len(talk.model.asks) == 1


def test_forks_buy_one_handoff_and_only_its_own_fork_sees_it(world):
    talk = world.talk(world.engine())
    other = talk.fork()
    other.say("Make it blue.")
    talk.say("Make it green.")
    world.wait(1000)
    [ask] = talk.model.asks
    assert "green" in ask.text and "blue" not in ask.text
    assert HANDOFF not in other.say("Go on.").request.text
    assert HANDOFF in talk.say("Go on.").request.text


def test_a_clients_suggestion_request_does_not_take_the_pause_over(world):
    talk = world.talk(world.engine())
    talk.fork().say("[SUGGESTION MODE: Guess the next message.]")
    world.wait(1000)
    assert "SUGGESTION" not in talk.model.asks[0].text
    assert talk.say("Go on.").window == 2


@pytest.mark.parametrize(
    "ask", ["CRITICAL: Respond with TEXT ONLY", "You are performing a CONTEXT CHECKPOINT COMPACTION"]
)
def test_no_ask_in_a_pause_after_the_client_has_compacted(world, ask):
    talk = world.talk(world.engine())
    talk.fork().say(f"{ask}. Sum it all up.")
    world.wait(1000)
    assert not talk.model.asks


def test_a_handoff_from_before_an_edit_is_not_used(world):
    talk = world.talk(world.engine())
    world.wait(1000)
    talk.edit("Paint board 1.", "Leave the second one bare.")
    assert talk.model.asks and HANDOFF not in talk.say("Go on.").request.text


def test_a_deleted_conversation_is_not_sent_again(world):
    talk = world.talk(engine := world.engine())
    engine.services.background.submit(engine.services.store.written()).result()
    with closing(sqlite3.connect(world.store, timeout=60, isolation_level=None)) as store:
        # This deletion leaves no mark, like one that the engine has not noticed yet.
        store.executescript("PRAGMA foreign_keys = ON; DELETE FROM conversations")
    world.wait(1000)
    assert not talk.model.asks


@pytest.mark.parametrize(("limit", "asks"), [(230_000, 0), (400_000, 1)])
def test_the_ask_must_fit_the_rollout_as_it_stands_then(world, limit, asks):
    talk = world.talk(world.engine(Config(rollout={"id": "job", "limit_tokens": limit})))
    world.wait(1000)
    assert len(talk.model.asks) == asks


async def test_waiting_requests_are_bounded_and_the_oldest_go_first():
    timers, fired = Timers(capacity=100), []
    timers.clock = ReplayClock()
    for name, size in [("a", 40), ("b", 40), ("b", 50), ("c", 40), ("too large", 101)]:
        timers.set(name, 1, lambda one=(name, size): fired.append(one), size)
    await timers.clock.pass_until(math.inf, lambda: asyncio.sleep(0))
    assert fired == [("b", 50), ("c", 40)]


@pytest.mark.slow
def test_a_real_server_asks_by_itself(launch, server):
    budget = {name: value for name, value in BUDGET.items() if name != "idle_rollover"}
    proxy = launch({"budget": budget | {"cache_seconds": 2}}, ["--idle-rollover"])
    talk = Conversation(proxy.url, server.model(), "m", "chat")
    talk.model.script = lambda request: Reply("Done.", cached=request.tokens // 2)
    talk.model.queue(Reply(words(60_000)))
    talk.say("Paint the shed.")

    def has_asked():
        """A busy machine may miss the second in which the ask is due, so each look begins another pause."""
        talk.say("Go on.")
        time.sleep(2)
        return talk.model.asks

    until(has_asked, "the ask in a pause")
    until(lambda: "A handoff was prepared" in proxy.log, "the handoff")
    time.sleep(2)
    assert talk.say("Go on.").window == 2


def session(gaps, ttl):
    """A file of Claude Code's, whose turns are these numbers of seconds apart."""
    entries, now = [], 1_800_000_000
    for number, message in enumerate(chat(len(gaps), 50)):
        if message["role"] == "user":
            now += gaps[number // 2]
        else:
            usage = {"cache_creation": {f"ephemeral_{ttl}_input_tokens": 1}}
            text = message["content"] * (120 if number < 14 else 1)
            message = {**message, "content": text, "id": f"m{number}", "model": "claude-opus-4-5", "usage": usage}
        entry = {"uuid": str(number), "parentUuid": str(number - 1) if number else None, "type": message["role"]}
        entries.append(entry | {"message": message, "timestamp": datetime.fromtimestamp(now, UTC).isoformat()})
    return lines(entries)


def test_replay_lets_the_cache_expire_and_applies_the_same_rule(tmp_path):
    def replay(pause, *flags, ttl="5m"):
        (file := tmp_path / "session.jsonl").write_bytes(session([10] * 9 + [pause, 10], ttl))
        return command("replay", file, "--work-budget", "100k", *flags)

    short, long, idle = replay(10), replay(1000), replay(1000, "--idle-rollover")
    direct = [figures(output, "Send everything") for output in (short, long)]
    assert direct[1]["cost"] - direct[0]["cost"] == pytest.approx(1.15 * direct[0]["largest"], rel=0.02)
    assert (windows(long), windows(idle), handoff_rounds(idle)) == (1, 2, 1)
    assert figures(idle, "Transom")["cost"] < 0.9 * figures(long, "Transom")["cost"]

    # No request follows the one ask, in the pause after the last turn.
    in_vain = replay(1000, "--idle-rollover", ttl="1h")
    assert (windows(in_vain), handoff_rounds(in_vain)) == (1, 1)
    assert "3,600 seconds" in in_vain and "and 2 otherwise" in " ".join(in_vain.split())
