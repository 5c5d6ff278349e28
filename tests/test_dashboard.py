"""The dashboard's routes. tests/browser has the page itself."""

import json
import re
import signal
import sqlite3
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib.resources import files

import httpx2
import openai
import pytest

from tests.cli import transom
from tests.harness import Error, Raw, Reply, calls, profile, words
from tests.harness.moves import chat_until, roll, use
from tests.plain import asking, call, eventually
from tests.stores import ask
from transom import Config, Transom
from transom.cost import cost
from transom.history.steps import Usage
from transom.overview import documents
from transom.replay.costs import compare
from transom.replay.player import Player
from transom.replay.recording import Recording
from transom.replay.story import DemoScript
from transom.wire.apis import CHAT

SMALL = profile(context_window=6000)
PRICED = profile("priced/claude-sonnet-4-5", context_window=7000)
KEYS = {"keys": {"operator": {"key_env": "ADMIN_KEY", "admin": True}, "ci": {"key_env": "PLAIN_KEY"}}}
SECRETS = {"ADMIN_KEY": "key-of-the-operator", "PLAIN_KEY": "key-of-the-build"}
ASSETS = [
    "/ui",
    *(f"/ui/{file.name}" for file in (files("transom.server") / "ui").iterdir() if file.name != "index.html"),
]
ROUTES = [
    *(f"/ui/api/{path}" for path in ("deletion", "totals", "incidents", "conversations")),
    *(f"/ui/api/conversations/a{rest}" for rest in ("", "/windows/1", "/requests/1")),
]


def address(proxy):
    return transom("ui", "--store", proxy.store, "--port", proxy.port).stdout.strip()


@pytest.fixture(scope="module")
def signed(shared_proxy):
    return address(shared_proxy)


@pytest.fixture(scope="module")
def http(signed):
    with httpx2.Client(verify=False, trust_env=False) as client:
        client.get(signed)
        yield client


def test_without_keys_it_takes_the_token_of_the_store(proxy, signed, launch):
    token = signed.partition("?token=")[2]
    with httpx2.Client(verify=False, trust_env=False) as http:
        for path in [*ASSETS, *ROUTES]:
            for wrong in ({}, {"params": {"token": ""}}, {"params": {"token": f"{token[1:]}é"}}, {"auth": ("", "")}):
                refused = http.get(proxy.url + path, **wrong)
                assert refused.status_code == 403 and "transom ui" in refused.text
        assert http.get(f"{launch().url}/ui", params={"token": token}).status_code == 403
        listing = f"{proxy.url}/ui/api/conversations"
        assert http.get(listing, headers={"authorization": f"Bearer {token}"}).status_code == 200

        page = http.get(signed, follow_redirects=True)
        assert (page.status_code, page.url) == (200, f"{proxy.url}/ui")
        assert "HttpOnly" in page.history[0].headers["set-cookie"]
        assert http.get(listing).status_code == 200
    assert token not in proxy.log


def test_the_metrics_need_no_token_and_name_nobody(proxy, start):
    name = start(SMALL).say("Hello.").headers["x-transom-conversation"]
    shown = httpx2.get(f"{proxy.url}/metrics", verify=False, trust_env=False).text
    assert set(re.findall(r'(\w+)="', shown)) - {"cause"} == {"api", "status", "le"} and name not in shown


@contextmanager
def table_taken_away(proxy):
    with closing(sqlite3.connect(proxy.store, timeout=30, isolation_level=None)) as store:
        store.execute("ALTER TABLE conversations RENAME TO elsewhere")
        try:
            yield
        finally:
            store.execute("ALTER TABLE elsewhere RENAME TO conversations")


def test_the_page_needs_nothing_from_elsewhere(http, proxy):
    for path in ASSETS:
        response = http.get(proxy.url + path)
        assert response.status_code == 200
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        assert set(re.findall(r"https?://[^\s\"]+", response.text)) <= {"http://www.w3.org/2000/svg"}
    assert http.get(f"{proxy.url}/ui/", follow_redirects=True).url.path == "/ui"


@pytest.fixture
def get(http, proxy):
    return lambda path, **query: http.get(f"{proxy.url}/ui/api/{path}", params=query).json()


@pytest.fixture
def detail(get):
    return lambda talk, rest="": get(f"conversations/{name_of(talk)}{rest}")


def name_of(talk):
    return talk.turns[0].headers["x-transom-conversation"]


def fail(talk, *answers):
    for answer in answers:
        talk.model.queue(answer, answer)  # The second is for a last try.
        with pytest.raises(openai.APIError):
            talk.fork().say("Is the cake in the attic?")
        talk.model.waiting.clear()


def test_a_conversation_and_what_is_new_in_it(get, detail, start):
    talk = start(SMALL)
    talk.model.queue(calls("context_notes", action="write", name="plan", text="<b>Roof</b>"), Reply("Noted."))
    talk.say("Hello.")
    first = detail(talk)
    assert first["notes"] == [["plan", "<b>Roof</b>"]]
    assert abs(first["requests"][0]["time"] / 1000 - time.time()) < 600
    assert "requests" not in get(f"conversations/{name_of(talk)}", requests=1)

    talk.model.queue(calls("new_context_window", handoff="Walls next."), Reply("Fresh.", cached=100))
    talk.say("Go on.")
    news = get(f"conversations/{name_of(talk)[:8].upper()}", requests=1)
    assert [request["window"] for request in news["requests"]] == [1, 2] and news["notes"] == first["notes"]
    [row] = get("conversations", q=name_of(talk)[:10])["conversations"]
    assert row == news["conversation"]
    assert (row["title"], row["requests"], row["windows"], row["cached"]) == ("Hello.", 2, 2, 100)
    assert row["forwarded"] == row["costs"]["input"] == sum(request.tokens for request in talk.model.requests)


def test_a_window_has_its_cause_its_opening_what_was_left_out_and_what_was_recalled(detail, start):
    talk = start(SMALL, headers={"x-transom-session": "gate"})
    talk.say("Paint the shed.\n[left out: #90 to #99]")
    talk.model.queue(f"The gate's code is zebrafish 4417. {words(60)}")
    talk.say("What opens the gate?")
    chat_until(talk, 2)
    long = f"First. {words(2500)} Last."
    opening = roll(talk, long).request.opening
    assert "recall" in talk.say("What was the zebrafish code of the gate?").events

    windows = detail(talk)["windows"]
    assert [(one["cause"], one["handoff"]) for one in windows] == [
        ("start", None),
        ("limit", "whole"),
        ("asked", "cut"),
    ]
    assert sum(one["requests"] for one in windows) == len(talk.turns)
    contents = detail(talk, "/windows/3")
    assert contents["opening"] in opening and contents["opening"].startswith("<context_opening>")
    assert contents["handoff_given"] in opening and len(contents["handoff_given"]) < len(contents["handoff"])
    quoted = {int(at) for at in re.findall(r'^<\w+_message id="(\d+)"', opening, re.M)}
    left_out = {at for first, last in contents["left_out"] for at in range(first, last + 1)}
    assert 3 in left_out and left_out == set(range(contents["tail"])) - quoted
    [passage] = [one for one in contents["recalled"] if one["message"] == 3]
    assert passage["text"] == talk.history[3]["content"][passage["start"] : passage["stop"]].strip()
    assert passage["request"] == len(talk.turns)
    assert detail(talk, "/windows/1")["opening"] is None

    talk.edit("zebrafish 4417", "withdrawn")
    talk.say("Go on.")
    assert "4417" not in str(detail(talk, "/windows/3")["recalled"])


def test_failed_and_unmanaged_requests_have_causes_that_quote_nobody(door, start):
    talk = start(SMALL)
    talk.say("Hello.")
    echo = f"The temperature is wrong beside the cake in the attic, for {talk.model.key}"
    fail(talk, Error(400, echo), Error(500, "Broken."), Error(500, "Again."))
    talk.model.handoff = Error(401, echo)
    talk.headers["x-transom"] = "rollover"
    assert "handoff-failed" in talk.say("Go on.").events
    talk.headers["x-transom"] = "off"
    talk.say("Alone.")

    async def read(tables):
        if library := getattr(door, "transom", None):
            await library.services.store.run(library.services.store.write_reports())
        [row] = await tables.queries.conversations(1, name_of(talk))
        rows = [one for one in await tables.queries.incidents() if one.incident.tenant == row.tenant]
        return len(rows) == 4 and {(one.incident.kind, one.incident.cause, one.times) for one in rows}

    assert eventually(lambda: ask(str(door.store), read)) == {
        ("failed", "The upstream answered 400: it refused the request. Its error names temperature.", 1),
        ("failed", "The upstream answered 500: it failed.", 2),
        ("handoff", "The upstream answered 401: it refused the key. Its error names temperature.", 1),
        ("unmanaged", "It has the header x-transom: off.", 1),
    }


def test_odd_names_of_models_are_listed_as_text(get, proxy):
    for model in ("nul\0", "half \ud800", "long" * 120):
        call(proxy, "chat", asking("chat", f"odd-{model}"), "sk-odd", {"x-transom": "off"})

    def listed():
        return {one["model"] for one in get("incidents")["incidents"] if one["model"].startswith("odd-")}

    eventually(lambda: len(listed()) == 3)
    assert "odd-nul" in listed() and max(map(len, listed())) == 200


def test_conversations_are_found_by_words_in_memory_and_in_the_store(get, proxy, start):
    young, old = start(SMALL), start(PRICED)
    young.say("<system-reminder>Be brief.</system-reminder>\nRepaint the Ärmelkanal lighthouse, 100%.")
    old.say("Tune the harpsichord.")
    use(old, "context_notes", action="write", name="plan", text="Order QUILLS from Zürich, Ангарск and 東京.")
    roll(old, "The soundboard is cracked.")

    def found(query):
        return [row["id"] for row in get("conversations", q=query)["conversations"]]

    tenant = get(f"conversations/{name_of(young)}")["conversation"]["tenant"]
    for query in ("äRMELKANAL", "lighthouse repaint", tenant, f"{SMALL.name} lighthouse"):
        assert found(query) == [name_of(young)], query
    for query in ("harpsichord", "quills", "ZÜRICH", "ангарск", "東京", "soundboard quills", "Sonnet harpsichord"):
        assert found(query) == [name_of(old)], query
    for query in ("lighthouse harpsichord", "sonnet lighthouse", "%_!", "harpsichord context_opening"):
        assert found(query) == [], query
    assert b"lighthouse" not in b"".join(file.read_bytes() for file in proxy.store.parent.glob("store.db*"))

    assert get(f"conversations/{name_of(young)}")["conversation"]["title"].startswith("Repaint the Ärmelkanal")


def weighted(replies, uncached=1.25):
    return sum(0.1 * reply.cached + uncached * (reply.usage[0] - reply.cached) for reply in replies)


@pytest.mark.parametrize(("scale", "marked"), [(1, True), (1.4, False)], ids=["cached", "uncached-other-tokenizer"])
def test_sending_everything_costs_what_the_upstream_bills_for_it(detail, server, start, scale, marked):
    fields = {"system": words(1100), **({"cache_control": {"type": "ephemeral"}} if marked else {})}
    talk = start(PRICED, "messages", model=server.model(scale=scale, caches=True), **fields)
    chat_until(talk, 3, size=700)
    direct, sent = server.model(scale=scale, caches=True), talk.model.requests
    billed = [direct.answer(turn.sent) for turn in talk.turns]

    costs = detail(talk)["conversation"]["costs"]
    # A request with no marker writes nothing to the cache, and pays the plain price.
    uncached = 1.25 if marked else 1
    assert costs["transom"] == round(weighted((request.answer for request in sent), uncached))
    assert costs["everything"] == pytest.approx(weighted(billed, uncached), rel=0.03)
    assert costs["saving"] < 0 and 0 < costs["too_large"] < len(talk.turns)
    written = sum(ask.answer.usage[1] for ask in talk.model.asks)
    saved = (costs["everything"] - costs["transom"]) * 3e-6 - written * 15e-6
    assert costs["dollars"]["saved"] == pytest.approx(saved)


def with_prefix_cache(model, of_replies):
    """It reads from its cache the longest run of messages that it has seen before, or has written `of_replies`."""
    seen = set()

    def answer(request):
        said = [(str(request.body.get("tools")), ""), *((one.role, one.text) for one in request.messages)]
        held = max((n for n in range(1, len(said) + 1) if tuple(said[:n]) in seen), default=0)
        text = f"As to {request.last.text[:30]}: {words(200)}"
        said += [("assistant", text)] * of_replies
        seen.update(tuple(said[: n + 1]) for n in range(len(said)))
        return Reply(text, cached=held and request.tokens - sum(one.tokens for one in request.messages[held - 1 :]))

    model.script = model.handoff = answer
    return model


@pytest.mark.parametrize(("case", "window"), [("regenerated", 2), ("begun elsewhere", 2), ("replies are cached", 1)])
def test_sending_everything_gets_each_hit_that_it_would_have_had(detail, server, start, case, window):
    model, direct = (with_prefix_cache(server.model(), case == "replies are cached") for _ in range(2))
    talk = start(PRICED, model=model)
    for number in range(12 * (case == "begun elsewhere")):
        talk.add(("user", "assistant")[number % 2], words(500, number))
    while len(talk.turns) < 5 or talk.turns[-1].window < window:
        talk.say(words(600, len(talk.history)))
        if case == "regenerated" and talk.turns[1:]:
            talk.retry()
    billed = weighted(direct.answer(turn.sent) for turn in talk.turns)
    assert detail(talk)["conversation"]["costs"]["everything"] == pytest.approx(billed, rel=0.03)


async def test_the_costs_are_those_of_replay(tmp_path):
    recording = Recording(CHAT, {"model": "m"}, DemoScript().messages)
    with Transom(Config(), store=tmp_path / "store.db", context_window=8000) as engine:
        player, store = Player(engine, engine.route("m"), CHAT), engine.services.store
        turns = [await player.play(recording, reply) for reply in recording.replies[:30]]
        await store.written()
        await store.run(store.write_reports())
        costs = (await store.run(documents.totals(store.tables)))["costs"]
    replayed = compare(recording, turns, player.meter, 8000, 8000)
    assert turns[-1].window > 2 and replayed.handoffs
    assert [costs.transom, costs.everything] == [
        cost(sum(one, Usage())) for one in (replayed.transom, replayed.everything)
    ]
    assert costs.too_large == sum(request.prompt > 8000 for request in replayed.everything) > 0
    assert costs.dollars is None


def test_a_cache_miss_is_put_down_to_sending_everything_only_if_transom_cannot_have_caused_it(detail, start):
    talk = start(SMALL)
    talk.model.script = lambda request: Reply("Fine.", cached=talk.turns[-1].request.tokens if talk.turns else 0)

    def cached_if_sent_whole(*answers):
        before = detail(talk)["conversation"]["costs"]["everything_cached"]
        talk.model.queue(*answers)
        talk.say(words(50))
        return detail(talk)["conversation"]["costs"]["everything_cached"] - before

    talk.say(words(500))
    assert cached_if_sent_whole() > 500
    assert cached_if_sent_whole(Reply("The cache has expired.")) == 0
    talk.say("Again.")
    assert cached_if_sent_whole(replace(calls("get_context_remaining"), cached=talk.turns[-1].request.tokens)) > 500
    assert cached_if_sent_whole(Reply("The hidden round has cost the cache.")) > 500


@pytest.mark.parametrize(("misses", "would_hit"), [(1, True), (2, False)])
def test_a_rollover_after_one_expiry_is_not_put_down_to_sending_everything(detail, start, misses, would_hit):
    talk = start(SMALL)
    talk.say(words(900))
    talk.model.queue(Reply("A hit.", cached=talk.turns[0].request.tokens))
    for _ in range(1 + misses):
        talk.say("Go on.")
    before = detail(talk)["conversation"]["costs"]["everything_cached"]
    talk.headers["x-transom"] = "rollover"
    assert "rollover" in talk.say("Go on.").events
    assert (detail(talk)["conversation"]["costs"]["everything_cached"] > before + 900) == would_hit


def saving_less_than_its_output(talk):
    """The model thinks at length over its one handoff."""
    talk.model.handoff = lambda request: Reply("Half done, and the next step is clear.", usage=(request.tokens, 20_000))
    chat_until(talk, 2)
    for _ in range(6):
        talk.say("Go on.")
    return talk


def without_cache_figures(talk):
    def answer(request):
        body = talk.model.whole(request, talk.model.complete(request, Reply("Fine.")))
        del body["usage"]["prompt_tokens_details"]
        return Raw([json.dumps(body)], "application/json")

    talk.model.script = answer
    return talk


def test_a_zero_is_a_cache_figure_and_a_missing_field_is_none(detail, start):
    silent, zero = talks = without_cache_figures(start(SMALL)), start(SMALL)
    for talk in talks:
        talk.say("Hello.")
    assert [detail(talk)["conversation"]["costs"]["cached"] for talk in (silent, zero)] == [None, 0]


def test_the_rounds_of_a_request_that_then_fails_are_in_the_cost(detail, start):
    talk = start(SMALL)
    talk.say("Hello.")
    talk.model.queue(calls("get_context_remaining"))
    fail(talk, Error(500, "Broken."))
    eventually(lambda: detail(talk)["incidents"])
    assert detail(talk)["conversation"]["costs"]["input"] == sum(request.tokens for request in talk.model.requests[:2])


def ask_for_title(talk, after=None):
    fork = talk.fork(after)
    fork.name = PRICED.name
    return fork.say("Give this chat a title.")


def test_a_fork_leaves_the_main_line_alone_until_it_goes_on(detail, start):
    talk = start(SMALL, headers={"x-transom-session": "forked"})
    talk.say("Paint the shed.")
    use(talk, "context_notes", action="write", name="plan", text="Use red.")
    roll(talk)

    def shown():
        now = detail(talk)
        row = now["conversation"]
        return row["model"], row["windows"], row["used"], now["notes"], len(now["requests"])

    before = shown()
    for after in (talk.turns[0], None):
        assert ask_for_title(talk, after).headers["x-transom-conversation"] == name_of(talk)
        assert shown() == before
    edited = talk.fork(talk.turns[0])
    edited.say("No, the barn.")
    assert shown() == before
    assert [side["after"] for side in detail(talk)["side_requests"]] == [1, 3, 1]
    edited.say("Go on.")
    assert shown()[1::2] == (1, [])
    talk.say("Back to the shed.")
    assert shown()[1::2] == (2, [["plan", "Use red."]])


def test_titles_and_sub_agents_fold_under_their_session(get, detail, start):
    session = {"x-claude-code-session-id": "folded"}
    title = start(PRICED, headers=session)
    main = start(SMALL, model=title.model, headers=session, tools=["read"])
    agent = start(SMALL, model=title.model, headers={**session, "x-claude-code-agent-id": "a1"}, tools=["read"])
    child = start(SMALL, model=title.model, headers={"x-session-id": "child", "x-parent-session-id": "folded"})
    stranger = start(SMALL, headers=session)
    for number, talk in enumerate((title, main, agent, agent, child, stranger)):
        talk.say(f"Marzipan {number}.")
    rows = get("conversations", q="marzipan")["conversations"]
    assert {row["id"]: {side["id"] for side in row["sides"]} for row in rows} == {
        name_of(main): set(map(name_of, (title, agent, child))),
        name_of(stranger): set(),
    }
    assert detail(agent)["side_of"] == name_of(main)


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/nothing", 404),
        ("/%00", 404),
        ("/%25", 404),
        ("?q=%00'%ff", 200),
        ("/é/windows/x", 404),
        ("/é/requests/-1?before=x", 404),
        ('?q="', 200),
        ("?q=a b c d e f g h i", 400),
        (f"?q={'a' * 201}", 400),
    ],
)
def test_bad_queries(http, proxy, path, status):
    assert http.get(f"{proxy.url}/ui/api/conversations{path}").status_code == status


def test_only_an_admin_key_gets_anything_and_a_failing_store_is_named(http, launch):
    proxy = launch(KEYS, env=SECRETS)
    for path in [*ASSETS, *ROUTES]:
        refused = http.get(proxy.url + path)
        assert refused.status_code == 401 and refused.headers["www-authenticate"].startswith("Basic")
        assert http.get(proxy.url + path, auth=("", "wrong")).status_code == 401
        assert http.get(proxy.url + path, auth=("", SECRETS["PLAIN_KEY"])).status_code == 401
        assert http.get(proxy.url + path, auth=("", SECRETS["ADMIN_KEY"])).status_code in (200, 404)

    with httpx2.Client(base_url=proxy.url, verify=False, trust_env=False, headers={"accept": "text/html"}) as browser:
        form = browser.get("/ui")
        assert form.status_code == 401 and "<form" in form.text and "www-authenticate" not in form.headers
        for key, why in (
            (SECRETS["PLAIN_KEY"], "not an admin key"),
            ("<wrong é>", "does not know"),
            ("", "does not know"),
        ):
            refused = browser.post("/ui", data={"key": key})
            assert refused.status_code == 403 and why in refused.text and not browser.cookies
        assert browser.post("/ui", data={"key": "k" * 10_000}).status_code == 413
        entered = browser.post("/ui", data={"key": f" {SECRETS['ADMIN_KEY']}\r\n"})
        assert entered.status_code == 303 and SECRETS["ADMIN_KEY"] not in entered.headers["set-cookie"]
        assert browser.post("/v1/chat/completions", json={}).status_code == 401
        [refusal] = eventually(lambda: browser.get("/ui/api/incidents").json()["incidents"])
        assert (refusal["status"], refusal["cause"]) == (401, "Its API key is missing or was refused.")
        browser.post("/ui/sign-out")
        assert browser.get("/ui/api/totals").status_code == 401
        browser.post("/ui", data={"key": SECRETS["ADMIN_KEY"]})
        cookies = dict(browser.cookies)
    with table_taken_away(proxy):
        failed = http.get(f"{proxy.url}/ui/api/conversations", auth=("", SECRETS["ADMIN_KEY"]))
    assert (failed.status_code, failed.json()["error"]["code"]) == (503, "store_failing")

    file = proxy.store.with_name("transom.toml")
    file.write_text(file.read_text().replace("admin = true", "admin = false"))
    with httpx2.Client(base_url=proxy.url, verify=False, trust_env=False, cookies=cookies) as browser:
        assert browser.get("/ui").status_code == 200
        proxy.process.send_signal(signal.SIGHUP)
        eventually(lambda: browser.get("/ui").status_code == 401)
