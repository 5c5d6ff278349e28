"""What is particular to Ollama's API, and Transom as a drop-in for Ollama's address."""

import hashlib
import json

import httpx2
import openai
import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.routing import Route

import transom
from tests.cli import transom as run_transom
from tests.cli import wait_for
from tests.harness import (
    Call,
    Conversation,
    Proxy,
    Raw,
    Reply,
    ScriptedOllama,
    calls,
    check_fits,
    check_promises,
    count,
    json_line,
    parse_lines,
    profile,
    words,
)
from tests.harness.checks import OWN_TOOLS
from tests.harness.moves import chat_until, proceed, tokens_left
from transom.errors import SetupError

SMALL = profile(context_window=4000)
MEDIUM = profile(context_window=12_000)
LARGE = profile(context_window=50_000)
REMAINING = Call("get_context_remaining")
HI = [{"role": "user", "content": "Hi"}]
PICTURE = "iVBORw0KGgo" + "A" * 200_001


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Transom is given Ollama's address, and no window."""
    config = {"server": {"max_body_bytes": 1_000_000, "hold_seconds": 0.2}}
    with ScriptedOllama() as ollama, Proxy(ollama.root, tmp_path_factory.mktemp("ollama"), config) as proxy:
        yield ollama, proxy


@pytest.fixture
def ollama(pair):
    pair[0].loads.clear()
    return pair[0]


@pytest.fixture
def http(pair):
    with httpx2.Client(base_url=pair[1].url, trust_env=False, timeout=60) as http:
        yield http


@pytest.fixture
def local(pair, ollama):
    """Starts a conversation with the scripted Ollama's model."""
    return lambda stream=False, **fields: Conversation(
        pair[1].url, ollama.model(4096), "tiny", "ollama", stream, **fields
    )


def piece(text):
    return json_line({"model": "tiny", "message": {"role": "assistant", "content": text}, "done": False})


# The window.


def test_without_transom_the_scripted_ollama_truncates(ollama):
    talk = Conversation(ollama.root, ollama.model(4096), "tiny", "ollama")
    assert talk.say(words(5000)).request.truncated


@pytest.mark.parametrize("num_ctx", [None, 3000, 6000])
def test_a_chat_keeps_to_the_loaded_window_and_never_reloads_the_model(local, ollama, stream, num_ctx):
    options = {"num_gpu": 3, "temperature": 0.5, **({"num_ctx": num_ctx} if num_ctx else {})}
    talk = local(stream, options=options, shift=False, keep_alive="1h")
    chat_until(talk, 4, size=500)
    window = num_ctx or 4096
    assert window * 0.6 < max(request.tokens for request in talk.model.requests) <= window
    assert ollama.loads == [{"num_ctx": window, "num_gpu": 3, "shift": False}]
    assert talk.asks
    for request in talk.model.requests:
        assert options.items() <= request.options.items()
        assert (request.body["keep_alive"], request.body["truncate"]) == ("1h", False)
    check_promises(talk)


def test_num_ctx_holds_for_its_own_request_up_to_the_trained_size(local):
    talk = local()
    left = [talk.say("Hi", options={"num_ctx": size}).left for size in (3000, 30_000, 10**6, 3000)]
    assert left[3] < left[0] < 3000 < 20_000 < left[1] < left[2] < 32_768


@pytest.mark.parametrize("num_ctx", [2500, 20_000])
def test_num_ctx_comes_before_the_configured_window(start, num_ctx):
    assert num_ctx * 0.4 < start(SMALL, "ollama", options={"num_ctx": num_ctx}).say("Hi").left < num_ctx


@pytest.mark.parametrize("fields", [{}, {"truncate": True}])
def test_what_cannot_fit_is_refused_and_not_truncated(local, stream, fields):
    talk = local(stream, **fields)
    with pytest.raises(openai.BadRequestError) as caught:
        talk.say(words(5000))
    assert caught.value.response.json() == {"error": "the input length exceeds the context length"}
    assert not any(request.truncated for request in talk.model.requests)


def test_a_window_that_is_set_too_high_is_found_from_the_refusals(start, stream):
    talk = start(LARGE, "ollama", stream, window=4000)
    chat_until(talk, 3)
    assert any(request.refused for request in talk.model.requests)
    assert not any(request.truncated for request in talk.model.requests)


def test_the_log_tells_of_a_reply_that_outgrew_the_window(local, pair):
    talk, proxy, warning = local(), pair[1], "A reply outgrew the window of 4096 tokens"
    talk.model.queue(words(1000), words(4000))
    talk.say("Write a page.")
    assert warning not in proxy.log
    talk.say("Write four more.")
    assert warning in proxy.log


@pytest.fixture
def with_saved(local, ollama):
    """Starts a conversation with a model that has messages of its own, as `/save` or `MESSAGE` leaves it."""

    def with_saved(tokens):
        talk, text = local(), words(tokens)
        ollama.saved = [{"role": "user", "content": text}]
        talk.model.size = lambda request: request.tokens + count(text)
        return talk

    yield with_saved
    ollama.saved = []


def test_the_messages_saved_in_a_model_count_toward_its_window(with_saved):
    talk = with_saved(1600)
    chat_until(talk, 3, size=200)
    assert [turn.window for turn in talk.turns].count(2) > 3, [turn.window for turn in talk.turns]
    assert not any("cut" in turn.events for turn in talk.turns)
    assert not any(request.refused or request.truncated for request in talk.model.requests)


def test_a_model_that_holds_a_long_saved_chat_is_left_to_ollama(with_saved, pair):
    turn = with_saved(5000).say("Where were we?")
    assert turn.text and turn.request.body == turn.sent.body
    assert "Messages that are saved in the model take over half of its window" in pair[1].log


def test_the_doctor_knows_a_model_without_its_tag(ollama):
    output = run_transom("doctor", "--upstream", ollama.root, "--model", "tiny").stdout
    assert "ok model tiny" in " ".join(output.split())


def test_num_predict_is_lowered_beside_the_other_options(start):
    talk = start(SMALL, "ollama", options={"num_predict": 3900, "seed": 7})
    request = talk.say(words(1000)).request
    assert request.options["seed"] == 7
    assert 1000 < request.max_tokens <= 4000 - request.tokens


# Tools, thinking, images and formats.


@pytest.mark.parametrize("keeps_ids", [False, True])
def test_a_mixed_reply_is_restored_whole(start, stream, keeps_ids):
    talk = start(SMALL, "ollama", stream, tools=["read"])
    made = [REMAINING, Call("read", {"path": "a"}), Call("context_notes", {"action": "read"}), Call("read")]
    talk.model.queue(Reply("Looking.", made, reasoning="Both at once."))
    turn = talk.say("Read two files.")
    issued = [call.id for call in turn.request.answer.calls]
    given = [call for line in parse_lines(turn.response.content) for call in line["message"].get("tool_calls", [])]
    assert [(call["id"], call["function"]["index"]) for call in given] == [(issued[1], 0), (issued[3], 1)]
    assert (turn.text, turn.reasoning) == ("Looking.", "Both at once.")
    talk.add_results("first", "second")
    if keeps_ids:
        talk.history[-3]["tool_calls"] = given
        for result, call in zip(talk.history[-2:], given, strict=True):
            result["tool_call_id"] = call["id"]
    request = talk.send().request
    assert request.messages[-5].reasoning == "Both at once."
    assert [result.call_id for result in request.results] == issued
    assert tokens_left(request.results[0].text)
    assert [request.results[1].text, request.results[3].text] == ["first", "second"]
    check_promises(talk)


def test_thinking_and_text_of_several_rounds_join_with_the_last_rounds_counts(start, stream):
    talk = start(SMALL, "ollama", stream, think=True)
    talk.model.queue(Reply("One. ", [REMAINING], "Hm. ", (500, 10)), Reply("Two.", (), "Yes.", (540, 20)))
    turn = talk.say("Hi")
    assert (turn.text, turn.reasoning) == ("One. Two.", "Hm. Yes.")
    assert (turn.body["prompt_eval_count"], turn.body["eval_count"]) == (540, 20)
    assert turn.body["transom"]["prompt_tokens"] == 1040
    assert [request.body["think"] for request in turn.requests] == [True, True]


def test_a_model_that_never_stops_calling_loses_the_tools_for_one_round(start, stream):
    """Ollama has no `tool_choice`."""
    talk = start(SMALL, "ollama", stream)
    talk.model.script = lambda request: Reply(calls=[REMAINING]) if request.tools else "Hello."
    turn = talk.say("Hi")
    assert (turn.text, turn.calls) == ("Hello.", [])
    assert [request.tools for request in turn.requests] == [OWN_TOOLS] * (len(turn.requests) - 1) + [[]]
    talk.model.script = "Calm now."
    assert proceed(talk).request.tools == OWN_TOOLS


def test_an_image_is_not_counted_as_its_base64_and_outlives_a_rollover(start):
    talk = start(MEDIUM, "ollama")
    talk.history.append({"role": "user", "content": "What is in this picture?", "images": [PICTURE]})
    talk.model.queue(calls("new_context_window", handoff="Nothing yet."))
    first = talk.send()
    assert first.requests[0].items[-1]["images"] == [PICTURE]
    assert first.left > 7000
    chat_until(talk, 2, size=2000)
    talk.history.append({"role": "user", "content": "And in this one?", "images": [PICTURE + "AAAA"]})
    talk.model.queue(calls("new_context_window", handoff="Two pictures."))
    talk.headers["x-transom"] = "rollover"
    request = talk.send().request
    assert request.opening
    assert PICTURE + "AAAA" in [image for item in request.items for image in item.get("images", [])]
    check_fits(talk.model.requests)


def test_a_format_and_stop_words_shape_each_reply_but_no_handoff(start, stream):
    schema, options = {"type": "object"}, {"stop": ["\n"], "seed": 7}
    talk = start(SMALL, "ollama", stream, format=schema, options=options)
    talk.model.script = '{"a": 1}'
    assert chat_until(talk, 3).text == '{"a": 1}'
    assert talk.asks
    for request in talk.model.requests:
        assert not request.tools
        if request.asks_for_handoff:
            assert "format" not in request.body
            assert request.options.keys() == {"seed", "num_predict"}
        else:
            assert (request.body["format"], request.options) == (schema, options)


def test_a_handoff_that_was_all_thinking_is_asked_for_again_without(start):
    talk = start(SMALL, "ollama")
    talk.model.handoff = lambda ask: (
        "All is well, and the questions go on."
        if ask.body.get("think") is False
        else Reply(reasoning=words(300), finish="length")
    )
    assert "All is well" in chat_until(talk, 2).request.opening


# Streams and errors.


def test_lines_may_be_cut_anywhere(start):
    talk = start(SMALL, "ollama", True)

    def in_bits(request):
        data = "".join(map(json_line, talk.model.events(request, Reply("Grüße, 世界.")))).replace("\n", "\r\n").encode()
        return Raw(
            [part for at in range(0, len(data), 29) for part in (data[at : at + 29], 0.001)], "application/x-ndjson"
        )

    talk.model.queue(in_bits)
    assert talk.say("Hi").text == "Grüße, 世界."


@pytest.mark.parametrize(
    ("end", "error"), [([json_line({"error": "out of memory"})], "out of memory"), ([], "ended before")]
)
def test_a_stream_that_fails_ends_in_an_error_line(start, end, error):
    talk = start(SMALL, "ollama", True)
    talk.model.queue(Raw([piece("First"), *end], "application/x-ndjson"))
    first, last = parse_lines(talk.post("/api/chat", talk.body(messages=HI)).content)
    assert first["message"]["content"] == "First"
    assert error in last["error"]


def test_a_heartbeat_is_a_line_with_no_text(local, http):
    talk = local(True)
    talk.model.queue(Raw([3600], "application/x-ndjson"))
    with http.stream("POST", "/api/chat", json=talk.body(messages=HI), headers={"x-api-key": talk.model.key}) as answer:
        line = json.loads(next(answer.iter_lines()))
    assert answer.headers["content-type"] == "application/x-ndjson"
    assert (line["message"], line["done"]) == ({"role": "assistant", "content": ""}, False)


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "error"),
    [
        ("/api/chat", {"model": "absent", "messages": HI}, {}, 404, "model 'absent' not found"),
        ("/api/chat", {"model": "tiny", "messages": HI}, {"x-transom": "what"}, 400, "off or rollover"),
        (
            "/api/chat",
            {"model": "tiny", "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]},
            {},
            400,
            "cannot unmarshal",
        ),
        ("/api/chat", {"model": "tiny", "messages": HI}, {"origin": "https://page.test"}, 403, "allowed_origins"),
        ("/api/embed", {"model": "tiny", "input": "x" * 1_000_000}, {}, 413, "max_body_bytes"),
    ],
)
def test_errors_have_ollamas_shape(http, path, body, headers, status, error):
    answer = http.post(path, json=body, headers=headers)
    assert answer.status_code == status
    assert isinstance(answer.json()["error"], str) and error in answer.json()["error"]


def test_a_translated_model_says_which_route_to_use(launch):
    proxy = launch({"models": {"translated": {"litellm": True}}})
    answer = httpx2.post(f"{proxy.url}/api/chat", json={"model": "translated", "messages": HI}, trust_env=False)
    assert (answer.status_code, "/v1/chat/completions" in answer.json()["error"]) == (404, True)


# Ollama's other routes.


def test_other_routes_answer_as_ollama_does(http, ollama):
    loading = {"model": "tiny", "messages": []}
    asked = [("GET", "/", None), ("HEAD", "/", None), ("GET", "/api/tags", None), ("HEAD", "/api/tags", None)]
    asked += [("POST", "/api/show", {"name": "tiny"}), ("POST", "/api/chat", loading), ("DELETE", "/api/none", loading)]
    for method, path, body in asked:
        direct, through = (http.request(method, url, json=body) for url in (ollama.root + path, path))
        assert (through.status_code, through.content) == (direct.status_code, direct.content), (method, path)
        assert through.headers["content-type"] == direct.headers["content-type"]


def test_a_pull_reports_its_progress_as_it_goes(http, ollama):
    with http.stream("POST", "/api/pull", json={"model": "other"}) as answer:
        lines = answer.iter_lines()
        assert json.loads(next(lines)) == {"status": "pulling manifest"}
        ollama.end_pull()
        assert list(map(json.loads, lines)) == [{"status": "success"}]
    assert answer.headers["content-type"] == "application/x-ndjson"


@pytest.mark.parametrize("chunked", [False, True])
def test_a_models_weights_may_be_larger_than_any_other_body(http, chunked):
    weights = bytes(range(256)) * 12_000
    path = f"/api/blobs/sha256:{hashlib.sha256(weights).hexdigest()}"
    assert http.post(path, content=iter([weights]) if chunked else weights).status_code == 201


def test_generate_is_passed_through_and_says_so(http, pair):
    proxy, warning = pair[1], "Ollama's /api/generate has no messages"
    http.post("/api/generate", json={"model": "tiny"}).raise_for_status()
    http.get("/api/tags")
    assert warning not in proxy.log
    for _ in range(2):
        assert http.post("/api/generate", json={"model": "tiny", "prompt": "Hi"}).json()["response"] == "Written."
    http.get("/api/tags")
    assert wait_for(lambda: proxy.log.count(warning)) == 1


# The middleware.


async def test_the_middleware_leaves_an_apps_own_chat_route_alone(tmp_path):
    async def echo(request):
        return JSONResponse(await request.json())

    body = {"model": "tiny", "messages": HI, "stream": False, "options": {"num_ctx": 4096}}
    with transom.Transom(store=tmp_path / "store.db") as engine:
        for options in ({}, {"paths": ["/ollama/api/chat"]}):
            middleware = [Middleware(transom.TransomMiddleware, transom=engine, **options)]
            app = Starlette(routes=[Route("/api/chat", echo, methods=["POST"])], middleware=middleware)
            async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://app.test") as client:
                answer = await client.post("/api/chat", json=body)
            assert answer.json() == body and "x-transom-window" not in answer.headers
        with pytest.raises(SetupError, match="paths"):
            transom.TransomMiddleware(app, engine, paths=["/ollama"])
