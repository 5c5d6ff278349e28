"""Requests that work direct, and conversations that an upstream's limit could stop for good."""

import json
from dataclasses import replace

import pytest

from tests.harness import APIS, Call, Error, Model, Raw, Reply, calls, check_fits, check_prefix, words
from tests.harness.moves import begin_work, chat_until, proceed, roll, tokens_left, use
from tests.harness.rendering import error_body
from tests.inprocess import Site

MODELS = {
    "large": {"context_window": 128_000},
    "large-no-reserve": {"context_window": 128_000, "output_reserve": 0},
    "huge": {"context_window": 1_000_000, "work_budget": 60_000, "output_reserve": 0},
    "budgeted": {"context_window": 128_000, "work_budget": 10_000},
    "small": {"context_window": 8000},
}
PICTURE = "data:image/png;base64,"


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("no-harm"), MODELS, {"gpt-5-listed": 272_000}) as site:
        yield site


@pytest.fixture
def site(shared_site, no_traceback):
    return shared_site


def shown(turn):
    """The request from which the model wrote its reply."""
    return next(one for one in reversed(turn.requests) if not one.asks_for_handoff)


def sent(talk):
    return [request for turn in talk.turns for request in turn.requests]


def rollovers(talk):
    return sum("rollover" in turn.events for turn in talk.turns)


def chat(talk, tokens, each=2000):
    return [talk.say(f"Question {len(talk.history)}: {words(each, len(talk.history))}") for _ in range(tokens // each)]


def refusing(condition, answer):
    """A model that gives `answer` to every request for which the condition holds, asks for handoffs too."""
    model = Model()
    model.script = lambda request: answer if condition(request) else f"Answer {len(model.requests)}."
    model.handoff = lambda request: answer if condition(request) else "The user asks questions. Nothing is open."
    return model


@pytest.mark.parametrize("form", ["prefill", "example", "second question"])
def test_a_document_that_fits_beside_its_max_tokens_goes_whole(site, api, form):
    talk, document = site.talk(Model(128_000), "large", api, max_tokens=32_000), words(93_000)
    if form == "example":
        talk.add("user", "A cat sat on a mat.")
        talk.add("assistant", "It is about a cat.")
    talk.add("user", document)
    if form == "prefill":
        talk.add("assistant", "It is about")
    turn = talk.send()
    turn = talk.say("And who wrote it?") if form == "second question" else turn
    assert document in shown(turn).text and shown(turn).max_tokens == 32_000
    assert [request.refused for request in turn.requests] == [None]


def test_a_large_result_goes_whole(site, api):
    talk, output = site.talk(Model(128_000), "large", api, tools=["read"]), words(50_000)
    begin_work(talk)
    assert shown(talk.give(output)).last.text == output


@pytest.mark.parametrize("name", ["large", "large-no-reserve"])
def test_a_large_paste_after_a_chat_goes_whole_and_is_there_for_the_next_question(site, api, name):
    talk, paste = site.talk(Model(128_000), name, api), words(102_000)
    chat(talk, 20_000, each=5000)
    assert paste in shown(talk.say(paste)).text
    assert paste in shown(talk.say("What is its last word?")).text
    check_fits(sent(talk))


def test_a_large_first_message_stays_whole_through_short_turns(site, api):
    talk, document = site.talk(Model(128_000), "large", api, max_tokens=32_000), words(93_000)
    talk.say(document)
    assert all(document in shown(turn).text for turn in chat(talk, 20_000, each=1000))
    assert rollovers(talk) <= 1


def test_a_large_first_message_stays_whole_while_budgeted_windows_roll_over(site):
    talk, document = site.talk(Model(1_000_000), "huge"), words(50_000)
    talk.say(document)
    assert all(document in shown(turn).text for turn in chat(talk, 200_000, each=8000))
    assert 3 <= rollovers(talk) <= 8
    assert max(request.tokens for request in sent(talk)) < 130_000


@pytest.mark.parametrize("name", ["meta-llama/Llama-3.3-70B-Instruct", "llama-2-70b-chat-hf"])
def test_a_guessed_window_cuts_nothing(site, api, name):
    talk, texts = site.talk(Model(131_072), name, api), [words(30_000, seed) for seed in range(2)]
    talk.say(texts[0])
    assert texts[0] in shown(talk.say("What is it about?")).text
    turn = talk.say(texts[1])
    assert all(text in shown(turn).text for text in texts)


@pytest.mark.parametrize("name", ["gpt-5", "gpt-5-listed"])
def test_max_tokens_stay_where_the_limit_is_on_input_alone(site, name):
    talk = site.talk(Model(400_000), name, max_tokens=32_000)
    assert shown(talk.say(words(257_000))).max_tokens == 32_000
    assert shown(talk.say("And in short?")).max_tokens == 32_000


def test_a_request_that_is_billed_twice_over_shortens_no_other(site, api):
    model, document = Model(128_000), words(62_000)
    model.queue(lambda request: Reply("Seen.", usage=(request.tokens * 2, 2)))
    site.talk(model, "large", api).say(words(5000))
    talk = site.talk(model, "large", api, max_tokens=32_000)
    for turn in talk.say(document), talk.say("And in short?"):
        assert document in shown(turn).text and shown(turn).max_tokens == 32_000


def test_a_limit_that_one_conversation_meets_shortens_no_other(site, api):
    model = Model(128_000)
    healthy, other = (site.talk(model, "large", api, max_tokens=8000) for _ in range(2))
    texts = [words(20_000, seed) for seed in range(3)]
    healthy.say(texts[0])
    healthy.say(texts[1])
    chat(other, 4000)
    model.queue(Error(400, "prompt is too long: 33000 tokens > 32000 maximum"))
    assert "rollover" in other.say(words(28_000)).events
    turn = healthy.say("And in short?")
    assert all(text in shown(turn).text for text in texts[:2]) and shown(turn).max_tokens == 8000
    later = site.talk(model, "large", api, max_tokens=8000)
    later.say("Hello")
    later.say(texts[2])
    turn = later.say(texts[0])
    assert texts[0] in shown(turn).text and texts[2] in shown(turn).text and shown(turn).max_tokens == 8000


@pytest.mark.parametrize("second", APIS)
def test_a_history_with_hidden_rounds_goes_on_in_another_api(site, api, second):
    talk = site.talk(Model(8000), "small", api)
    talk.model.queue(calls("context_notes", action="write", name="plan", text="Ask first."), words(120))
    talk.say("Please keep a plan.")
    moved = site.talk(talk.model, "small", second)
    moved.add("user", "Please keep a plan.")
    moved.add("assistant", talk.turns[0].text)
    turn = moved.say("Go on.")
    assert turn.headers["x-transom-conversation"] == talk.turns[0].headers["x-transom-conversation"]
    assert [request.refused for request in turn.requests] == [None]
    foreign = {"chat": b'"tool_calls"', "responses": b'"call_id"', "messages": b'"tool_use"'}[api]
    assert (foreign in turn.request.raw) == (api == second)


@pytest.mark.parametrize("scale", [0.8, 1.4])
def test_an_error_in_the_bases_estimate_does_not_come_out_of_the_work_budget(site, api, scale):
    talk = site.talk(Model(128_000, scale=scale), "budgeted", api, system=words(3000))
    assert 9800 <= tokens_left(use(talk, "get_context_remaining")) <= 10_000


def test_a_client_that_requires_a_call_gets_one_from_a_model_that_loops_on_hidden_tools(site, api, stream):
    def script(request):
        if request.body["tool_choice"] in ("none", {"type": "none"}):
            return "I may call nothing."
        return calls("get_context_remaining") if "get_context_remaining" in request.tools else calls("read", path="a")

    choice = {"type": "any"} if api == "messages" else "required"
    talk = site.talk(Model(8000, script=script), "small", api, stream, tools=["read"], tool_choice=choice)
    assert [call.name for call in talk.say("Read it.").calls] == ["read"]
    assert [call.name for call in talk.give("Done.").calls] == ["read"]


def test_input_that_fits_only_as_the_client_sent_it_goes_so_in_a_later_window(site, api):
    talk = site.talk(Model(8000), "small", api, max_tokens=100)
    talk.say("Hello")
    roll(talk)
    paste = words(7780)
    assert paste in shown(talk.say(paste)).text
    assert "Hello" in shown(talk.say(words(300))).text


def test_a_rollover_that_is_asked_for_does_not_cost_a_request_its_input(site, api):
    talk, output = site.talk(Model(8000), "small", api, tools=["read"], max_tokens=100), words(7700)
    talk.model.queue(Reply(calls=[Call("read"), Call("new_context_window", {"handoff": "The file is being read."})]))
    talk.say("Read the file.")
    assert output in shown(talk.give(output)).text


@pytest.mark.parametrize(
    "message",
    [
        "Multiple tools are supported only when they are all search tools.",
        "You can only either use guided decoding or tools, not both.",
        "Schema is too complex for compilation.",
        "Request contains an invalid argument.",
    ],
)
def test_a_feature_that_cannot_stand_beside_transoms_tools_still_works(site, api, message):
    talk = site.talk(refusing(lambda request: "context_notes" in request.tools, Error(400, message)), "small", api)
    assert talk.say("Hello").text.startswith("Answer")


def picture(api, size):
    data = "A" * size
    if api == "messages":
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    if api == "chat":
        return {"type": "image_url", "image_url": {"url": PICTURE + data}}
    return {"type": "input_image", "image_url": PICTURE + data}


TOO_MUCH = {
    "bytes": (lambda request: len(request.raw) > 200_000, Error(413, "Request exceeds the maximum size")),
    "bytes at a gateway": (lambda request: len(request.raw) > 200_000, Error(413, {"message": "Entity Too Large"})),
    "images": (
        lambda request: sum(message.images for message in request.messages) > 10,
        Error(400, "too much media: 0 document pages + 11 images > 10"),
    ),
    "images, counted": (
        lambda request: sum(message.images for message in request.messages) > 10,
        Error(400, "request contains 11 images, exceeding the maximum of 10 allowed per request"),
    ),
    "large images": (
        lambda request: sum(message.images for message in request.messages) > 10,
        Error(400, "At least one of the image dimensions exceed max allowed size for many-image requests: 2000 pixels"),
    ),
    "messages": (
        lambda request: len(request.messages) > 24,
        Error(400, "Invalid 'messages': array too long. Expected an array with maximum length 24, but got 25 instead."),
    ),
}


@pytest.mark.parametrize("limit", TOO_MUCH)
@pytest.mark.parametrize("name", ["large", "unknown"])
def test_a_limit_on_bytes_images_or_messages_leads_to_a_rollover(site, api, limit, name):
    talk, kind = site.talk(refusing(*TOO_MUCH[limit]), name, api), "input_text" if api == "responses" else "text"
    for n in range(30):
        turn = talk.say([{"type": kind, "text": f"Screenshot {n}."}, picture(api, 20_000)])
        assert shown(turn).last.images == 1 and f"Screenshot {n}." in shown(turn).last.text
    assert 2 <= rollovers(talk) <= 10
    assert sum(isinstance(request.answer, Error) for request in sent(talk)) <= 3
    assert "Nothing is open" in shown(turn).opening


@pytest.mark.parametrize("status", [413, 429])
def test_a_limit_on_a_minutes_tokens_is_learnt(site, api, status):
    message = "Request too large for gpt-4o in organization org-1 on tokens per min (TPM): Limit 6000, Requested 6301."
    error = Error(status, error_body(api, message, "rate_limit_exceeded"))
    talk = site.talk(refusing(lambda request: request.tokens + (request.max_tokens or 0) > 6000, error), "large", api)
    chat(talk, 16_000, each=400)
    assert 2 <= rollovers(talk) <= 8
    assert sum(request.answer is error for request in sent(talk)) <= 2
    assert "Nothing is open" in shown(talk.turns[-1]).opening


SILENT_OVERFLOWS = {
    "an empty reply": Reply("", usage=(0, 0)),
    "an empty body": Raw([""], "application/json"),
    "a finish reason": Reply("", finish="model_context_window_exceeded"),
}


@pytest.mark.parametrize("form", SILENT_OVERFLOWS)
@pytest.mark.parametrize("api", ["chat", "messages"])
def test_an_overflow_inside_a_200_leads_to_a_rollover(site, api, stream, form):
    talk = site.talk(refusing(lambda request: request.tokens > 6000, SILENT_OVERFLOWS[form]), "unknown", api, stream)
    assert all(turn.text.startswith("Answer") for turn in chat(talk, 14_000, each=500))
    assert 2 <= rollovers(talk) <= 8
    assert sum(request.tokens > 6000 for request in sent(talk)) <= 2


@pytest.mark.parametrize("keeps", [8192, 4096], ids=["all that fits", "half"])
@pytest.mark.parametrize("each", [100, 700])
def test_a_server_that_drops_the_middle_is_noticed_within_a_few_requests(site, each, keeps):
    def script(request):
        return Reply("The work goes on as planned.", usage=(request.tokens if request.tokens <= 8192 else keeps, 7))

    talk = site.talk(Model(script=script), "unknown")
    talk.model.handoff = script
    talk.say(words(3000))
    chat(talk, 12_000, each)
    assert rollovers(talk) >= 2
    assert sum(request.tokens > 8192 for request in sent(talk)) <= 3


@pytest.mark.parametrize("scale", [1, 1.2])
@pytest.mark.parametrize(("window", "each"), [(4096, 350), (4096, 900), (8192, 1700), (12_000, 700)])
def test_a_server_that_always_reports_half_its_window_is_noticed_within_three_requests(site, window, each, scale):
    def script(request):
        size = int(request.tokens * scale)
        return Reply("The work goes on as planned.", usage=(size if size <= window else window // 2 + 2, 7))

    talk = site.talk(Model(script=script), "unknown")
    talk.model.handoff = script
    chat(talk, 40 * each, each)
    assert rollovers(talk) >= 2
    assert sum(request.tokens * scale > window for request in sent(talk)) <= 3


def test_a_server_that_counts_only_new_messages_of_one_size_is_not_taken_to_truncate(site):
    talk = site.talk(Model(script=lambda request: Reply("Noted.", usage=(request.last.tokens, 3))), "unknown")
    for _ in range(8):
        talk.say(words(2500))
    assert rollovers(talk) == 0


def test_results_that_no_window_can_hold_share_windows_once_they_are_cut(site, api):
    talk = site.talk(Model(8000), "small", api, tools=["read"])
    begin_work(talk)
    for n in range(20):
        talk.model.queue(calls("read", path=f"file_{n}"))
        turn = talk.give(f"FIRST-{n} {words(12_000, seed=n)} LAST-{n}")
        assert f"FIRST-{n} " in shown(turn).text and f" LAST-{n}" in shown(turn).text
    assert rollovers(talk) <= 10 and len(talk.model.asks) <= 11
    check_fits(sent(talk))
    check_prefix(sent(talk))


def test_the_output_of_an_async_call_finds_its_call_windows_later(site):
    talk = site.talk(LateModel(8000), "small", "responses", tools=["read"])
    talk.say("Hello")
    [call] = begin_work(talk, "Start the build.").calls
    talk.history[-1]["async"] = True
    chat_until(talk, 3)
    talk.history.append({"type": "function_call_output", "call_id": call.id, "output": "The build passed."})
    request = shown(talk.send())
    assert request.last.text.startswith("The build passed.")
    assert [one.get("type") for one in request.items if one.get("call_id") == call.id] == [
        "function_call",
        "function_call_output",
    ]
    assert call.id not in json.dumps(shown(chat_until(talk, 6)).items[2:])


def test_the_result_that_completes_a_running_call_finds_it_windows_later(site):
    talk = site.talk(LateModel(8000), "small", "messages", tools=["read"])
    talk.say("Hello")
    [call] = begin_work(talk, "Start the build.").calls
    result = {"type": "tool_result", "tool_use_id": call.id}
    talk.say([result | {"status": "running", "content": "It has begun."}])
    chat_until(talk, 3)
    request = shown(talk.say([result | {"content": "The build passed."}]))
    assert [made.id for message in request.messages for made in message.calls] == [call.id]
    assert [one.text for one in request.messages if one.call_id] == ["It has begun.", "The build passed."]
    proceed(talk)


class LateModel(Model):
    """It takes a result at any distance from its call, and refuses one that has no call."""

    def answer(self, request):
        called = set()
        for message in request.messages:
            called.update(call.id for call in message.calls)
            assert message.call_id in (None, *called), "a result has lost its call"
        messages = [replace(one, role="user") if one.call_id else replace(one, calls=[]) for one in request.messages]
        answer = super().answer(replace(request, messages=messages))
        self.requests[-1] = request
        return answer
