"""The metrics, and the one log line of each request."""

import sqlite3
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

from tests.embedded import embedded
from tests.harness import Error, Reply, calls, profile
from tests.harness.moves import chat_until, proceed, roll, until_prepared
from tests.plain import asking, call, eventually, log_lines, metrics
from transom.server.token import dashboard_token

SMALL = profile(context_window=4000)


def token_of(proxy):
    with closing(sqlite3.connect(proxy.store)) as store:
        [(salt,)] = store.execute("SELECT value FROM meta WHERE name = 'salt'")
    return dashboard_token(SimpleNamespace(salt=salt))


def watch(proxy, key=None):
    """A function that gives each counter's growth since now."""
    before = Counter(metrics(proxy, key))
    return lambda: {name.removeprefix("transom_"): n for name, n in (Counter(metrics(proxy, key)) - before).items()}


def test_every_name_is_transoms(proxy):
    names = metrics(proxy)
    assert "transom_store_failures_total" in names and all(name.startswith("transom_") for name in names)


def test_tokens_and_hidden_rounds(proxy, start, api, stream):
    talk, growth = start(SMALL, api, stream), watch(proxy)
    talk.model.queue(calls("get_context_remaining"), Reply("Hi.", cached=300))
    turn = talk.say("Hello")
    grown = growth()
    assert grown[f"requests_total {api} 200"] == grown["added_latency_seconds_count"] == 1
    assert grown["tokens_forwarded_total"] == sum(request.tokens for request in turn.requests)
    assert (grown["tokens_cached_total"], grown["hidden_rounds_total"]) == (300, 1)
    assert "unknown_histories_total" not in grown


def test_rollovers_by_cause(proxy, start):
    talk, growth = start(SMALL), watch(proxy)
    talk.say("Hello")
    roll(talk)
    chat_until(talk, 4)
    grown = growth()
    assert (grown["rollovers_total asked"], grown["rollovers_total limit"]) == (1, 2)
    assert grown["hidden_rounds_total"] == len(talk.model.requests) - len(talk.turns)
    assert grown["tokens_received_total"] > grown["tokens_forwarded_total"] - 4000 * grown["hidden_rounds_total"]


def test_repairs_unknown_histories_and_errors(proxy, start):
    talk, growth = start(SMALL, rules=["no-tools"]), watch(proxy)
    talk.add("user", "Hello")
    talk.add("assistant", "Never said.")
    talk.say("Go on.")
    talk.model.queue(Error(503, "Busy."))
    call(proxy, "chat", talk.fork().body(), talk.model.key)
    call(proxy, "messages", asking("messages", "m" * 600))
    call(proxy, "/v1/a-path-of-the-clients-choosing")
    grown = growth()
    assert grown["repairs_total tools"] == grown["unknown_histories_total"] == 1
    requests = {name.partition(" ")[2]: n for name, n in grown.items() if name.startswith("requests_total")}
    assert requests == {"chat 200": 1, "chat 503": 1, "messages 400": 1, "other 404": 1}


def test_by_model(proxy, start):
    talk, growth = start(SMALL), watch(proxy, token_of(proxy))
    talk.say("The code of the gate is 4821.")
    for _ in range(2):
        until_prepared(talk)
    talk.model.handoff = Error(401, "No.")
    chat_until(talk, talk.turns[-1].window + 1, size=150)
    until_prepared(talk)
    talk.headers["x-transom"] = "rollover"
    proceed(talk)
    talk.model.handoff = "The user asked many questions, and each of them has had its answer by now."
    talk.say("What did I say in question 4?")
    grown = growth()
    outcomes = {name.split()[-1] for name in grown if name.startswith(f"model_handoffs_total {SMALL.name} ")}
    assert outcomes == {"prepared", "prepared-used", "preparing-failed", "failed", "written"}
    assert grown[f"model_requests_total {SMALL.name} 200"] == len(talk.turns)
    assert grown[f"model_rollovers_total client {SMALL.name}"] == grown["rollovers_total client"] == 2
    assert grown[f"model_recalls_total {SMALL.name}"] == sum("recall" in turn.events for turn in talk.turns) > 0
    written = sum(request.answer.usage[1] for request in talk.model.requests if isinstance(request.answer, Reply))
    assert grown[f"model_tokens_total completion {SMALL.name}"] == grown["tokens_completion_total"] == written
    assert not any(SMALL.name in name for key in (None, "wrong") for name in metrics(proxy, key))


def test_clients_cannot_make_labels_without_end(server, tmp_path, monkeypatch):
    monkeypatch.setattr("transom.server.metrics._MOST_MODELS", 3)
    model = server.model()
    model.queue(Error(404, "No such model."))
    with embedded(server, tmp_path, budget={"context_window": 4000}) as proxy:
        for name in "refused", "m" * 200, "two\nlines", 'a"b\\', "b", "c", "d", "e", SMALL.name:
            call(proxy, "chat", asking("chat", name), model.key)
        shown = metrics(proxy, token_of(proxy))
    counted = {name.partition(" ")[2]: n for name, n in shown.items() if "model_requests" in name}
    named = {f"{name} 200": 1 for name in ('a"b\\', "b", "c", SMALL.name)}
    assert counted == {"other 404": 1, "other 200": 4, **named}


def test_a_request_logs_one_line_without_its_text(proxy, start, api, stream):
    talk = start(SMALL, api, stream, system="zebra", headers={"x-transom-session": "zebra"}, user="zebra")
    talk.model.queue(calls("context_notes", action="write", name="zebra", text="zebra"), "zebra")
    talk.say("zebra")
    turn = roll(talk, "zebra")
    conversation = turn.headers["x-transom-conversation"]
    eventually(lambda: log_lines(proxy, conversation=conversation, window=2))
    first, second = log_lines(proxy, conversation=conversation)
    assert {"api": api, "status": 200, "model": SMALL.name, "proof": "new", "calls": 2}.items() <= first.items()
    assert second["proof"] in ("session", "call id") and "rollover" in second["events"]
    assert second["forwarded"] == sum(request.tokens for request in turn.requests)
    assert "zebra" not in proxy.log


def test_a_refusal_is_logged_by_its_code_and_a_name_cannot_forge_a_line(proxy):
    call(proxy, "chat", asking("chat", "m" * 600, "okapi"))
    name = 'x"}\n{"message":"forged"}'
    call(proxy, "chat", asking("chat", name))
    eventually(lambda: log_lines(proxy, model=name))
    assert log_lines(proxy, status=400, error="invalid_request")
    assert not log_lines(proxy, message="forged") and "okapi" not in proxy.log
