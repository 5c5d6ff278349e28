"""Replicas that share only PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor
from threading import Timer

from tests.harness import APIS, Call, Conversation, Reply, calls, check_promises, profile, words
from tests.harness.moves import proceed, roll, use
from tests.plain import call, eventually
from tests.stores import ask
from tests.test_chains import Chain
from tests.test_rollouts import CONFIG, spend

SMALL = profile(context_window=4000)
TURNS = 36
SCRIPT = [
    [calls("read", path="a")],
    [calls("context_notes", action="append", name="plan", text="More."), calls("read", path="b")],
    [Reply(calls=[Call("get_context_remaining"), Call("read", {"path": "c"})])],
    [calls("context_history", query="fox"), "So far, so good."],
    ["A plain reply."],
]


def replay(server, proxy_for):
    """The bytes that the upstream gets, for one conversation on each API."""
    talks = [
        Conversation("", server.model(4000, key=f"sk-{api}"), SMALL.name, api, api != "responses", tools=["read"])
        for api in APIS
    ]
    for n in range(TURNS):
        proxy = proxy_for(n)
        for talk in talks:
            talk.url = proxy.url
            talk.model.queue(*SCRIPT[n % len(SCRIPT)])
            text = words(3000 if n == 11 else 250, n)
            talk.give(text) if n and talk.turns[-1].calls else talk.say(text)
    for talk in talks:
        check_promises(talk)
        assert talk.turns[-1].window >= 4
    return [request.raw for talk in talks for request in talk.model.requests]


def test_two_replicas_send_the_bytes_that_one_process_sends(postgres, url, launch, server):
    alone = launch()
    replicas = [launch({"store": {"timeout": 60}}, ["--store", url]) for _ in range(2)]

    def take_turns(n):
        if n in (7, 20):
            replicas[n % 2 - 1].restart()
        if n in (13, 26):
            # The next request arrives while it is down.
            postgres.stop("fast" if n == 13 else "immediate")
            Timer(1, postgres.start).start()
        return replicas[n % 2]

    for one, two in zip(replay(server, lambda _: alone), replay(server, take_turns), strict=True):
        assert one == two


def test_a_replica_that_answers_during_an_outage_does_not_hide_the_stored_line(postgres, url, launch, start):
    home, other = replicas = [launch({"store": {"timeout": 1}}, ["--store", url]) for _ in range(2)]
    talk = start(SMALL, proxy=home)
    use(talk, "context_notes", action="write", name="plan", text="Use red.")
    roll(talk, "The shed is half painted.")
    postgres.stop()
    try:
        talk.url = other.url
        assert "half painted" not in proceed(talk).request.text
    finally:
        postgres.start()
    for replica in replicas:
        eventually(lambda replica=replica: call(replica, "/readyz").status == 200)
    for replica in (other, home):
        talk.url = replica.url
        assert "Use red." in use(talk, "context_notes", action="read", name="plan")
        assert "The shed is half painted." in talk.turns[-1].request.opening


def test_a_chain_goes_on_at_any_replica(url, launch, server):
    replicas = [launch(args=["--store", url]) for _ in range(2)]
    chain = Chain(replicas[0], server.model(4000))
    chain.go("Paint the shed.")
    for n in range(16):
        chain.url = replicas[n % 3 % 2].url
        assert "Paint the shed." in chain.go(words(400, n)).request.text
    assert chain.turns[-1].window >= 2


def test_the_rollout_limit_holds_across_replicas(url, launch, server):
    replicas = [launch({"rollout": CONFIG["rollout"]}, ["--store", url]) for _ in range(2)]
    model = server.model()
    assert spend(replicas[0], model, 2000, session="root") == 200

    def sub_agent(n):
        return spend(replicas[n % 2], model, 200, session=f"child{n}", parent_session="root")

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(sub_agent, range(39))) == [200] * 39
    assert ask(url, lambda tables: tables.database.fetch("SELECT max(tokens) FROM rollouts")) == [(9800,)]
    assert spend(replicas[1], model, 200, session="grandchild", parent_session="child0") == 200
    assert [spend(replica, model, 200, session="root") for replica in replicas] == [429, 429]
