"""What an upstream refuses is repaired, within bounds, and the rest reaches the client as it was."""

import random
from itertools import groupby

import anthropic
import openai
import pytest

from tests.harness import (
    Call,
    Error,
    Raw,
    Reply,
    calls,
    check_invisible,
    check_prefix,
    check_promises,
    check_task,
    profile,
    sse,
    words,
)
from tests.harness.checks import OWN_TOOLS
from tests.harness.moves import begin_work, chat_until, proceed, use, work_until

SMALL = profile(context_window=4000)
LARGE = profile(context_window=200_000)
UNKNOWN = profile("never-heard-of-it")
LISTED = profile("listed-by-the-server")
DEVELOPER = profile(context_window=4000, carrier="developer")
API_ERRORS = (openai.APIError, anthropic.APIError)
THINKING = {"max_tokens": 300, "thinking": {"type": "adaptive"}}


def refusals(talk):
    return [request.refused for request in talk.model.requests if request.refused]


def check_repaired(talk):
    """The promises, but for the requests that were refused on the way. A repair may change the prefix."""
    for _, between_refusals in groupby(talk.model.requests, lambda request: request.refused):
        check_prefix(between_refusals)
    for turn in talk.turns:
        check_invisible(turn)
        check_task(turn.sent, turn.requests)


# Overflow


@pytest.mark.parametrize("settings", [UNKNOWN, LARGE], ids=["unknown", "set too high"])
def test_an_overflow_leads_to_a_rollover_and_a_retry(start, api, stream, settings):
    talk = start(settings, api, stream, window=4000)
    for n in range(16):
        turn = talk.say(f"Question {n}: {words(600, seed=n)}")
        assert turn.text == turn.request.answer.text
    assert turn.window >= 3
    assert refusals(talk)[0] == "overflow"
    assert len(refusals(talk)) <= (3 if api == "responses" else 1)  # Responses names no limit
    check_repaired(talk)


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_a_named_limit_holds_for_the_conversation_alone(start, api):
    talk = start(UNKNOWN, api, window=4000)
    chat_until(talk, 2, size=900)
    assert proceed(talk).left < 4000
    assert start(UNKNOWN, api, model=talk.model).say("Another conversation.").left == "unknown"


def test_an_unnamed_limit_holds_for_the_conversation_alone(start):
    talk = start(UNKNOWN, "responses", window=4000)
    chat_until(talk, 2, size=900)
    assert proceed(talk).left < 4500
    assert start(UNKNOWN, "responses", model=talk.model).say("Another conversation.").left == "unknown"


def failure(message, **more):
    return {"error": {"message": message, **more}}


TOO_LONG = "The conversation is longer than this model's context window."
CHUNK = {"id": "c", "object": "chat.completion.chunk"}
OVERFLOWS = {
    "no limit": Error(400, failure(TOO_LONG)),
    "by code": Error(400, failure("Bad request.", code="context_length_exceeded")),
    "in fields": Error(400, failure("No room.", type="exceed_context_size_error", n_ctx=4096, n_prompt_tokens=5000)),
    "a bare string": Error(400, {"error": "Input of 5210 tokens exceeds the maximum context length of 4096 tokens"}),
    "too many bytes": Error(413, failure("The request body exceeds the maximum size of 32 MB.")),
    "a 500": Error(500, failure(TOO_LONG)),
    "an error event": Raw([f"event: error\n{sse(failure(TOO_LONG))}"]),
    "an error chunk": Raw(
        [
            ": waiting\n\n",
            sse({**CHUNK, "choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]}),
            sse({**CHUNK, **failure(TOO_LONG, code=400), "choices": [{"index": 0, "finish_reason": "error"}]}),
        ]
    ),
}


@pytest.mark.parametrize("form", OVERFLOWS)
def test_an_overflow_is_read_in_any_form(start, form):
    talk = start(UNKNOWN, "chat", True)
    for n in range(4):
        talk.say(words(1000, seed=n))
    talk.model.queue(OVERFLOWS[form], "Answered.")
    turn = talk.say("One more.")
    assert (turn.text, turn.window) == ("Answered.", 2)
    assert turn.request.tokens < turn.requests[0].tokens
    check_invisible(turn)


def test_an_overflow_between_hidden_rounds_is_repaired(start, api, stream):
    talk = start(UNKNOWN, api, stream, window=5000)
    talk.say(words(2000))
    talk.say(words(1800, seed=1))
    talk.model.queue(Reply(words(800), [Call("get_context_remaining")]), "The end.")
    turn = talk.say("Go on.")
    assert turn.text.endswith("The end.")
    assert turn.text.count(words(800)) == 1
    assert refusals(talk)
    assert proceed(talk).window == 2
    check_repaired(talk)


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_max_tokens_that_overflow_are_lowered_without_a_rollover(start, api):
    talk = start(UNKNOWN, api, window=10_000, max_tokens=8000)
    talk.say("Hi")
    turn = talk.say(words(2500))
    assert (turn.window, refusals(talk)) == (1, ["overflow"])
    assert turn.request.max_tokens < 7500


def test_an_overflow_that_never_ends_reaches_the_client(start, api, stream):
    talk = start(LARGE, api, stream)
    for n in range(3):
        talk.say(words(1500, seed=n))
    seen = len(talk.model.requests)
    talk.model.script = talk.model.handoff = Error(400, failure(TOO_LONG, code="context_length_exceeded"))
    with pytest.raises(API_ERRORS, match="longer than this model"):
        talk.say("One more.")
    assert 2 <= len(talk.model.requests) - seen <= 10


@pytest.mark.parametrize(
    "error",
    [
        Error(429, failure("You have exceeded the limit of 30000 tokens per minute.")),
        Error(400, failure("max_tokens is too large: 90000. This model supports at most 16384 completion tokens.")),
        Error(400, failure("temperature must be at most 2.")),
        Error(401, failure("Incorrect API key.")),
        Error(503, failure("Overloaded.")),
    ],
    ids=lambda error: error.body["error"]["message"][:24],
)
def test_other_errors_are_not_repaired(start, error):
    talk = start(LARGE)
    talk.say(words(2000))
    talk.model.script = error
    with pytest.raises(openai.APIStatusError) as caught:
        talk.say("Go on.")
    assert (caught.value.status_code, caught.value.response.json()) == (error.status, error.body)
    assert len(talk.model.requests) == (3 if error.status == 400 else 2)  # A refusal gets a last try.


def test_the_servers_own_window_is_found(start, server, launch):
    server.listed[LISTED.name] = 4000
    talk = start(LISTED, proxy=launch(), window=4000)
    chat_until(talk, 3, size=600)
    check_promises(talk)


# Refused forms


def test_refused_tools_are_left_out_from_then_on(start, api, stream):
    talk = start(SMALL, api, stream, rules=["no-tools"])
    chat_until(talk, 3, size=600)
    assert refusals(talk) == ["no_tools"]
    assert not any(name.encode() in request.raw for request in talk.model.requests[1:] for name in OWN_TOOLS)
    check_repaired(talk)


def test_a_refusal_of_the_clients_own_tools_reaches_it(start, api):
    talk = start(SMALL, api, rules=["no-tools"], tools=["read"])
    with pytest.raises(API_ERRORS, match="does not support tools"):
        talk.say("Hi")
    assert len(talk.model.requests) <= 2


@pytest.mark.parametrize("rule", ["no-developer", "qwen"])
@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_refused_role_leads_to_the_inline_carrier(start, api, rule):
    talk = start(DEVELOPER, api, rules=[rule], system="Be brief.")
    chat_until(talk, 3, size=250)
    assert len(refusals(talk)) == 1
    assert all(turn.request.identity for turn in talk.turns)
    assert any(turn.request.fragments("context_reminder") for turn in talk.turns)
    check_repaired(talk)


def test_refused_stream_options_are_left_out_from_then_on(start):
    talk = start(SMALL, "chat", True, rules=["no-stream-options"], stream_options=None)
    chat_until(talk, 3, size=400)
    assert refusals(talk) == ["no_stream_options"]
    check_repaired(talk)


def test_a_client_that_drops_reasoning_still_works_once_tools_are_added(start, stream):
    talk = start(SMALL, "chat", stream, rules=["deepseek"])
    for n in range(10):
        talk.model.queue(*[calls("get_context_remaining")] * (n % 2))
        talk.say(f"Question {n}: {words(500, seed=n)}")
        del talk.history[-1]["reasoning_content"]
    assert talk.turns[-1].window > 1
    assert len(refusals(talk)) <= 1
    check_repaired(talk)


def test_the_signature_of_a_hidden_first_call_comes_back(start, stream):
    talk = start(SMALL, "chat", stream, rules=["gemini"], tools=["read"])
    talk.model.queue(Reply(calls=[Call("get_context_remaining"), Call("read")]))
    talk.say("Hi")
    work_until(talk, 2, size=700)
    check_promises(talk)


# Whole conversations under each family's rules


def busy_model(rng, has_tools):
    """Mixes plain replies, parallel calls, hidden calls and both kinds at once."""

    def answer(request):
        text = f"Step {rng.random()}."
        own = [name for name in ("get_context_remaining", "context_history") if name in request.tools]
        made = [Call(name) for name in own if rng.random() < 0.2]
        made += [Call("read", {"path": f"{rng.random()}"}) for _ in range(rng.choice([0, 1, 1, 2]) * has_tools)]
        if "new_context_window" in request.tools and rng.random() < 0.06:
            made.insert(0, Call("new_context_window", {"handoff": text}))
        return Reply(text, made)

    return answer


@pytest.mark.parametrize(
    "settings", [SMALL, pytest.param(DEVELOPER, marks=pytest.mark.slow)], ids=["auto", "developer"]
)
@pytest.mark.parametrize("family", ["gemma", "qwen", "mistral", "gemini", "deepseek", "claude"])
def test_each_family_takes_a_long_conversation(start, family, settings, stream):
    api, fields = ("messages", THINKING) if family == "claude" else ("chat", {"stream_options": None})
    tools = [] if family == "gemma" else ["read"]
    talk = start(settings, api, stream, rules=[family], system="Be brief.", tools=tools, **fields)
    talk.model.script = busy_model(random.Random(f"{family}{stream}"), bool(tools))
    turn = talk.say("Audit the repository.")
    for n in range(30):
        turn = talk.give(words(200, seed=n)) if turn.calls else talk.say(f"Question {n}: {words(300, seed=n)}")
    assert turn.window >= 3
    assert len(refusals(talk)) <= 2, refusals(talk)
    assert family != "claude" or not refusals(talk)
    check_repaired(talk)


# Thinking that is signed against its prefix


def start_claude(start, stream=False):
    return start(SMALL, "messages", stream, rules=["claude"], system="Be brief.", tools=["read"], **THINKING)


def test_signed_thinking_survives_reminders_hidden_rounds_kills_and_rollovers(start, proxy):
    talks = [start_claude(start, stream) for stream in (False, True)]
    for talk in talks:
        begin_work(talk)
        talk.model.queue(calls("get_context_remaining"), Reply(calls=[Call("context_history"), Call("read")]))
        talk.give(words(600))
        talk.give(words(600, seed=1))
        while not talk.turns[-1].request.fragments("context_reminder"):
            talk.say(words(150, seed=len(talk.history)))
    proxy.restart()
    for talk in talks:
        request = begin_work(talk, "Now the tests.").request
        assert all(message.signature for message in request.messages if message.role == "assistant")
        work_until(talk, 3)
        assert use(talk, "get_context_remaining")
        chat_until(talk, 4)
        check_promises(talk)


def test_an_open_exchange_with_signed_thinking_is_quoted_in_the_opening(start):
    talk = start_claude(start)
    begin_work(talk)
    talk.model.queue(calls("new_context_window", handoff="Read the README."))
    request = talk.give("The README says: run make.").request
    assert "The README says: run make." in request.opening
    assert "README.md" in request.opening
    assert not request.results
    proceed(talk)
    check_promises(talk)


@pytest.mark.parametrize("open_exchange", [False, True], ids=["after a reply", "in a tool loop"])
def test_joining_a_running_conversation_breaks_no_signature(start, server, stream, open_exchange):
    talk = start_claude(start, stream)
    through_transom, talk.url = talk.url, server.url.removesuffix("/v1")
    talk.say("Hi")
    begin_work(talk)
    if not open_exchange:
        talk.give("The README says: run make.")
    talk.url, talk.turns, last = through_transom, [], talk.turns[-1]
    turn = talk.give("The README says: run make.") if last.calls else talk.say("Go on.")
    assert "The README says: run make." in turn.request.text
    begin_work(talk, "Now the tests.")
    work_until(talk, turn.window + 1)
    check_promises(talk)


def test_a_client_may_drop_its_thinking_and_change_its_system_prompt(start):
    talk = start_claude(start)
    talk.model.queue(calls("get_context_remaining"), calls("read"))
    talk.say("Hi")
    talk.give("Done.")
    talk.history = [
        {**item, "content": [block for block in item["content"] if block["type"] != "thinking"]}
        if item["role"] == "assistant"
        else item
        for item in talk.history
    ]
    talk.set_system("Be thorough.")
    assert proceed(talk).text


def test_reasoning_items_keep_the_item_that_followed_them(start, stream):
    rng = random.Random(stream)

    def answer(request):
        made = [Call(name) for name in ("get_context_remaining", "read") if rng.random() < 0.5]
        return Reply("" if made else f"Step {rng.random()}.", made, reasoning=f"Thought {rng.random()}.")

    talk = start(SMALL, "responses", stream, tools=["read"], store=False, include=["reasoning.encrypted_content"])
    talk.model.script = answer
    turn = talk.say("Audit the repository.")
    for n in range(20):
        turn = talk.give(words(400, seed=n)) if turn.calls else talk.say(words(400, seed=n))
    assert turn.window >= 3
    check_promises(talk)


def test_the_reasoning_of_a_hidden_round_is_not_left_an_orphan(start, stream):
    talk = start(SMALL, "responses", stream)
    talk.model.queue(
        Reply(calls=[Call("get_context_remaining")], reasoning="Room?"), Reply("Yes.", reasoning="Enough.")
    )
    talk.say("Is there room?")
    talk.edit("Is there room?", "Is there space?")
    assert talk.say("Go on.").text
