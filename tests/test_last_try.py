"""A refusal that says nothing of its cause gets a last try, as the client sent it."""

import json

import openai
import pytest

from tests.harness import Error, Raw, calls, check_invisible, profile, sse, words
from tests.harness.checks import OWN_TOOLS
from tests.harness.moves import chat_until

SMALL = profile(context_window=4000)
BUDGETED = profile(context_window=100_000, auto_compact_limit=4000)
QUIET = profile(context_window=4000, tools=False)

BAD_REQUEST = Error(400, "Bad Request")
OPAQUE = {
    "bad request": BAD_REQUEST,
    "a gateway's": Error(400, {"error": {"message": "Provider returned error", "code": 400}}),
    "a bare 500": Error(500, "Internal Server Error"),
    "a subscription's": Error(400, "Third-party apps now draw from your extra usage. We've added a $20 credit."),
}


def refusing(talk, error, refuses=lambda request: "context_notes" in request.tools):
    talk.model.script = lambda request: error if refuses(request) else f"Reply {len(talk.model.requests)}."


def refused(talk):
    return sum(isinstance(request.answer, Error | Raw) for request in talk.model.requests)


@pytest.mark.parametrize("form", OPAQUE)
def test_the_request_goes_as_the_client_sent_it(start, api, stream, form):
    talk = start(SMALL, api, stream, system="Be brief.", tools=["read"], stream_options=None)
    refusing(talk, OPAQUE[form])
    turn = talk.say("Hi there")
    assert turn.request.body == turn.sent.body
    assert "untouched" in turn.events
    check_invisible(turn)
    assert len(talk.say("And again").requests) == 1


def test_an_error_inside_a_stream_gets_the_last_try_too(start):
    talk = start(SMALL, "chat", True)
    talk.say("Hi there")
    refusing(talk, Raw([sse({"error": {"message": "Provider returned error", "code": 400}})]))
    turn = talk.say("Go on")
    assert turn.request.body == turn.sent.body


def test_the_log_says_why(start, proxy):
    talk = start(SMALL)
    refusing(talk, BAD_REQUEST)
    name = talk.say("Hi there").headers["x-transom-conversation"]
    talk.say("And again")
    line = json.loads(next(line for line in proxy.log.splitlines() if name in line))
    assert "refused the request with Transom's additions" in line["untouched_because"]


def test_the_conversation_is_endless_at_one_refusal_a_window(start, api):
    talk = start(SMALL, api)
    refusing(talk, BAD_REQUEST)
    chat_until(talk, 3, size=600)
    assert refused(talk) == 3
    assert "<handoff" in talk.turns[-1].request.opening


def test_after_a_passing_refusal_the_next_window_has_the_tools_again(start):
    talk = start(SMALL)
    talk.model.queue(BAD_REQUEST)
    assert not talk.say("Hi there").request.tools
    chat_until(talk, 2, size=600)
    assert talk.turns[-1].request.tools == OWN_TOOLS


def test_signed_thinking_and_a_hidden_round_do_not_spoil_it(start):
    talk = start(SMALL, "messages", rules=["claude"], max_tokens=300, thinking={"type": "adaptive"})
    talk.say("Hi there")
    talk.model.queue(calls("get_context_remaining"))
    refusing(talk, BAD_REQUEST)
    assert not talk.say("Go on").request.results
    assert len(talk.say("And again").requests) == 1


def test_a_later_window_goes_without_its_tools_and_then_as_the_whole_history(start):
    talk = start(BUDGETED)
    chat_until(talk, 2, size=600)
    refusing(talk, BAD_REQUEST, lambda request: request.opening)
    turn = talk.say("Go on")
    assert [(bool(one.tools), bool(one.opening)) for one in turn.requests] == [(1, 1), (0, 1), (0, 0)]
    assert turn.request.body == turn.sent.body


def test_a_history_that_cannot_fit_is_not_tried(start):
    talk = start(SMALL)
    chat_until(talk, 3, size=600)
    talk.model.script = BAD_REQUEST
    with pytest.raises(openai.BadRequestError, match="Bad Request"):
        talk.say("Go on")
    assert refused(talk) == 2


def test_asking_for_usage_is_an_addition_too(start):
    talk = start(QUIET, "chat", True, stream_options=None)
    refusing(talk, BAD_REQUEST, lambda request: "stream_options" in request.body)
    assert [len(talk.say(words(5, seed=n)).requests) for n in range(3)] == [2, 1, 1]


def test_a_request_with_no_additions_is_not_sent_twice(start, stream):
    talk = start(QUIET, "chat", stream)
    talk.model.script = BAD_REQUEST
    with pytest.raises(openai.BadRequestError):
        talk.say("Hi there")
    assert len(talk.model.requests) == 1


@pytest.mark.parametrize(
    ("second", "told"),
    [(Error(400, "Invalid temperature."), "temperature"), (Error(400, "The prompt is too long."), "Bad Request")],
)
def test_a_last_try_that_fails_ends_the_request_and_teaches_nothing(start, second, told):
    talk = start(SMALL)
    talk.say("Hi there")
    talk.model.queue(BAD_REQUEST, second)
    with pytest.raises(openai.BadRequestError, match=told):
        talk.say("Go on")
    assert talk.send().request.tools == OWN_TOOLS


@pytest.mark.parametrize(
    "error",
    [
        Error(401, "Unauthorized"),
        Error(429, "Slow down."),
        Error(400, "Your credit balance is too low."),
        Error(400, "API key not valid."),
        Error(503, "Service Unavailable"),
    ],
    ids=lambda error: error.body,
)
def test_keys_rate_credit_and_outages_get_no_last_try(start, error):
    talk = start(SMALL)
    talk.model.queue(error)
    with pytest.raises(openai.APIStatusError, match=error.body):
        talk.say("Hi there")


def test_a_500_is_passed_on_once_the_tools_have_worked(start):
    talk = start(SMALL)
    talk.say("Hi there")
    talk.model.queue(OPAQUE["a bare 500"])
    with pytest.raises(openai.InternalServerError):
        talk.say("Go on")
