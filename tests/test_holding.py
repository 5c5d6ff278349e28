"""A stream's 200 is held back until there is output, and a silent stream then gets heartbeats."""

import anthropic
import openai
import pytest

from tests.harness import Error, Proxy, Raw, Reply, calls, check_promises, profile
from tests.harness.rendering import sse

PLAIN = profile("holding", context_window=8000)
HEARTBEATS = {"chat": '"delta":{}', "responses": "response.in_progress", "messages": "event: ping"}


@pytest.fixture(scope="module")
def impatient(server, tmp_path_factory):
    with Proxy(server.url, tmp_path_factory.mktemp("proxy"), {"server": {"hold_seconds": 0.05}}) as proxy:
        yield proxy


def slowly(model, reply, pause_before):
    def answer(request):
        pieces = [sse(event) for event in model.events(request, reply)]
        return Raw([*pieces[:pause_before], 0.4, *pieces[pause_before:]])

    return answer


@pytest.mark.parametrize("pause_before", [0, 1])
def test_heartbeats_join_into_the_one_reply(start, impatient, api, pause_before):
    talk = start(PLAIN, api, True, proxy=impatient)
    rounds = calls("get_context_remaining"), Reply("There is room.")
    talk.model.queue(*(slowly(talk.model, reply, pause_before) for reply in rounds))
    turn = talk.say("Is there room?")
    assert turn.text == "There is room."
    assert turn.response.text.count(HEARTBEATS[api]) >= 3
    talk.say("Good.")
    assert any(message.calls for message in talk.turns[-1].request.messages)
    check_promises(talk)


def test_an_error_after_the_hold_comes_as_an_event(start, impatient, api):
    talk = start(PLAIN, api, True, proxy=impatient)
    talk.model.queue(slowly(talk.model, calls("get_context_remaining"), 1), Error(503, "The model is away."))
    with pytest.raises((openai.APIError, anthropic.APIError), match="The model is away"):
        talk.say("Hi")


def test_an_error_after_a_silent_hidden_round_keeps_its_status(start, api):
    talk = start(PLAIN, api, True)
    talk.model.queue(calls("get_context_remaining"), Error(503, "The model is away."))
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError)) as caught:
        talk.say("Hi")
    assert caught.value.status_code == 503


def test_a_body_that_stays_open_after_its_last_event_does_not_hold_the_reply(start, api):
    talk = start(PLAIN, api, True)
    talk.model.queue(lambda request: Raw([*map(sse, talk.model.events(request, Reply("Hello."))), 3600]))
    assert talk.say("Hi").text == "Hello."
