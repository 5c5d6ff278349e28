"""`embedding_model`, with a scripted embedder that knows one subject: dogs."""

import asyncio
import re
import sqlite3
import threading
from contextlib import closing
from secrets import token_hex

import pytest
from aiohttp import web

from tests.archived import chat_on, wordy
from tests.harness import Gateway, Proxy, Server, Wrapped, calls, check_no_traceback, profile
from tests.plain import eventually
from tests.test_recall import ASK_GATE, BARE, GATE, has, tell
from tests.test_tracing import Collector

BY_MEANING = profile(**BARE, embedding_model="embedder")
BY_WORDS = profile(**BARE)
BEAGLE, ASK_DOG = "Our beagle is Waffles.", "What name did we give to the dog?"
TOKENS_PER_TEXT = 1000


def vectors(texts):
    rows = [[1, 0] if re.search("beagle|dog", text) else [0, 1] for text in texts]
    data = [{"index": n, "embedding": row} for n, row in enumerate(rows)]
    return web.json_response({"data": data[::-1], "usage": {"prompt_tokens": TOKENS_PER_TEXT * len(texts)}})


class EmbeddingServer(Server):
    """Each model's key also reaches an embedder, which answers from `model.embed` once `model.awake` is set."""

    def model(self):
        model = super().model(BARE["context_window"])
        model.embed = vectors
        model.embedded = []
        model.awake = threading.Event()
        model.awake.set()
        return model

    async def _handle(self, http):
        if http.path != "/v1/embeddings":
            return await super()._handle(http)
        model = self.models[http.headers.get("x-api-key") or http.headers["authorization"].removeprefix("Bearer ")]
        body = await http.json()
        assert body["model"] == "embedder"
        await asyncio.to_thread(model.awake.wait, 60)
        model.embedded += body["input"]
        return model.embed(body["input"])


@pytest.fixture(scope="module")
def upstream():
    with EmbeddingServer() as upstream:
        yield upstream


@pytest.fixture(scope="module", params=[Proxy, Gateway, Wrapped], ids=["server", "middleware", "wrap"])
def entrance(request, upstream, tmp_path_factory):
    with request.param(upstream.url, tmp_path_factory.mktemp("meaning")) as entrance:
        yield entrance
        check_no_traceback(getattr(entrance, "log", ""))


@pytest.fixture
def talk(start, upstream, entrance, no_traceback):
    return start(BY_MEANING, proxy=entrance, model=upstream.model(), tools=["read"])


def ask(talk, question):
    """On a busy machine, even a scripted embedder can be too slow for one try."""
    tries = (talk.fork().say(question) for _ in range(10))
    return next(turn for turn in tries if "embedding-failed" not in turn.events)


def test_a_paraphrase_is_found_only_with_the_setting(start, upstream, entrance, api):
    by_meaning, by_words = (start(one, api, proxy=entrance, model=upstream.model()) for one in (BY_MEANING, BY_WORDS))
    assert has(ask(tell(by_meaning, GATE, BEAGLE), ASK_DOG), BEAGLE)
    assert not has(tell(by_words, GATE, BEAGLE).say(ASK_DOG), BEAGLE)
    assert not by_words.model.embedded


@pytest.mark.slow
def test_a_paraphrase_is_found_in_what_the_client_has_trimmed(start, upstream, tmp_path):
    with Proxy(upstream.url, tmp_path, args=["--archive"]) as proxy:
        talk = wordy(start(BY_MEANING, proxy=proxy, model=upstream.model()))
        for text in ("Hello there.", GATE, BEAGLE):
            talk.say(text)
        assert BEAGLE not in chat_on(talk).request.text
        assert has(ask(talk, ASK_DOG), BEAGLE)


# Under `wrap`, the harness closes its client after each turn, which ends the calls in the background.
@pytest.mark.parametrize("entrance", [Proxy, Gateway], ids=["server", "middleware"], indirect=True)
def test_only_what_was_said_is_embedded_and_only_once(talk):
    talk.model.queue(calls("read", path="kennel.txt"), "I have read it.")
    talk.say("<system-reminder>A program wrote this.</system-reminder>\nRead the file.")
    talk.give("A tool gave this.")
    assert not talk.model.embedded
    tell(talk, BEAGLE).say("Thanks for that.")
    eventually(lambda: "Thanks for that." in talk.model.embedded)
    talk.say("That is all.")
    eventually(lambda: "That is all." in talk.model.embedded)
    assert [talk.model.embedded.count(text) for text in ("Read the file.", "I have read it.", BEAGLE)] == [1, 1, 1]
    assert not re.search("program|tool|kennel", "\n".join(talk.model.embedded))


def test_an_edited_message_is_found_by_what_it_now_means(talk):
    assert has(ask(tell(talk, BEAGLE, "Our canary is Pip."), ASK_DOG), BEAGLE)
    talk.edit(BEAGLE, "Our goldfish is Waffles.")
    talk.edit("canary", "beagle")
    turn = ask(talk, ASK_DOG)
    assert has(turn, "Our beagle is Pip.") and not has(turn, "goldfish")


FAULTS = [
    lambda texts: web.json_response({"error": {"message": "No such model."}}, status=404),
    lambda texts: web.Response(text="<html>"),
    lambda texts: web.json_response({"data": []}),
    lambda texts: web.json_response({"data": [{"embedding": [1, 2, 3]} for _ in texts]}),
]


def test_when_the_embedder_fails_recall_goes_by_words(talk):
    ask(tell(talk, GATE, BEAGLE), ASK_DOG)
    for fault in FAULTS:
        talk.model.embed = fault
        turn = talk.fork().say(ASK_GATE)
        assert has(turn, GATE) and turn.events == {"recall", "embedding-failed"}
    talk.model.embed = vectors
    assert has(ask(talk, ASK_DOG), BEAGLE)


def test_when_the_embedder_is_slow_recall_goes_by_words(talk):
    talk.model.awake.clear()
    try:
        turn = tell(talk, GATE, BEAGLE).fork().say(ASK_GATE)
    finally:
        talk.model.awake.set()
    assert has(turn, GATE) and "embedding-failed" in turn.events
    assert has(ask(talk, ASK_DOG), BEAGLE)


def test_calls_are_charged_tallied_and_traced(start, upstream, tmp_path):
    collector, trace_id = Collector(), token_hex(16)
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    env = {"OTEL_BSP_SCHEDULE_DELAY": "20"}
    config = {"rollout": {"limit_tokens": 10**9}, "server": {"otlp_endpoint": collector.url}}
    with collector, Proxy(upstream.url, tmp_path, config, env=env) as proxy:
        headers = {"traceparent": f"00-{trace_id}-{token_hex(8)}-01"}
        talk = tell(start(BY_MEANING, proxy=proxy, model=upstream.model(), headers=headers), BEAGLE)
        talk.say("Thanks for that.")
        eventually(lambda: "Thanks for that." in talk.model.embedded)
        tokens = TOKENS_PER_TEXT * len(talk.model.embedded)
        for_chat = sum(sum(request.answer.usage) for request in talk.model.requests)

        def stored(query):
            with closing(sqlite3.connect(proxy.store)) as store:
                return store.execute(query).fetchone()[0]

        def traced():
            spans = [span for span in collector.spans if span.name == "embeddings embedder"]
            return sum(span.has["gen_ai.usage.input_tokens"] for span in spans if span.trace == trace_id)

        eventually(lambda: stored("SELECT sum(tokens) FROM rollouts") == for_chat + tokens)
        eventually(lambda: stored("SELECT sum(prompt) FROM tallies WHERE model = 'embedder'") == tokens)
        eventually(lambda: traced() == tokens)
        collector.shutdown()


def test_a_chat_on_ollamas_api_is_embedded_under_v1(start, upstream, tmp_path):
    with Proxy(upstream.url, tmp_path) as proxy:
        talk = start(BY_MEANING, "ollama", proxy=proxy, model=upstream.model())
        assert has(ask(tell(talk, BEAGLE), ASK_DOG), BEAGLE)


def test_a_server_that_takes_few_texts_or_refuses_one_still_serves_the_rest(talk):
    def embed(texts):
        is_refused = len(texts) > 3 or any("gate" in text for text in texts)
        return web.json_response({"error": "No."}, status=400) if is_refused else vectors(texts)

    talk.model.embed = embed
    assert has(ask(tell(talk, GATE, BEAGLE), ASK_DOG), BEAGLE)


@pytest.mark.parametrize("tokens", [10**30, 7.0, "7"])
def test_odd_figures_in_an_answer_cost_nothing(talk, tokens):
    def embed(texts):
        rows = [[1e39, 0] if re.search("beagle|dog", text) else [0, 1] for text in texts]
        return web.json_response({"data": [{"embedding": row} for row in rows], "usage": {"prompt_tokens": tokens}})

    talk.model.embed = embed
    assert has(ask(tell(talk, BEAGLE), ASK_DOG), BEAGLE)
