"""The scripted upstream refuses, and the checks fail, when they should. No proxy takes part."""

import logging

import anthropic
import openai
import pytest

from tests.harness import (
    Conversation,
    calls,
    check_invisible,
    check_no_traceback,
    check_prefix,
    check_promises,
    check_task,
    words,
)
from transom.server.observer import JsonLines

API_ERRORS = (openai.APIError, anthropic.APIError)


@pytest.fixture
def direct(server):
    def direct(api, stream=False, rules=(), **rest):
        talk = Conversation(server.url.removesuffix("/v1"), server.model(1000, rules), "m", api, stream, **rest)
        talk.model.queue(*[calls("read", path="a")] * bool(talk.tools))
        talk.say("Read a.")
        return talk

    return direct


def refusal(talk):
    with pytest.raises(API_ERRORS):
        talk.send()
    return talk.model.requests[-1].refused


def test_a_short_conversation_passes_and_a_long_one_overflows(direct, api, stream):
    talk = direct(api, stream, tools=["read"])
    talk.give("The text of a.")
    check_promises(talk)
    talk.add("user", words(1000))
    assert refusal(talk) == "overflow"


def test_a_call_without_its_result_is_refused(direct, api):
    talk = direct(api, tools=["read"])
    talk.add("user", "Never mind.")
    assert refusal(talk) == "pairing"


@pytest.mark.parametrize(
    ("family", "role", "rule"),
    [("gemma", "assistant", "alternation"), ("qwen", "system", "system_first"), ("mistral", "system", "mistral_order")],
)
def test_roles_out_of_order_are_refused(direct, family, role, rule):
    talk = direct("chat", rules=[family])
    talk.add(role, "Out of place.")
    assert refusal(talk) == rule


def test_missing_reasoning_state_is_refused(direct):
    gemini, deepseek = (direct("chat", rules=[family], tools=["read"]) for family in ("gemini", "deepseek"))
    del gemini.history[-1]["tool_calls"][0]["extra_content"], deepseek.history[-1]["reasoning_content"]
    gemini.add_results("Done.")
    deepseek.add_results("Done.")
    assert (refusal(gemini), refusal(deepseek)) == ("thought_signatures", "reasoning_content")


def test_thinking_is_bound_to_its_prefix_and_drops_from_the_front_only(direct):
    talk = direct("messages", rules=["claude"], tools=["read"])
    opened = talk.fork()
    talk.give("Done.")
    talk.say("More.")
    talk.add("user", "And more.")
    opened.add_results("Done.")
    front, middle, edited = talk.fork(), talk.fork(), talk.fork()
    del front.history[1]["content"][0], middle.history[3]["content"][0], opened.history[1]["content"][0]
    edited.edit("Read a.", "Read b.")
    assert front.send().text
    assert [refusal(each) for each in (middle, edited, opened)] == ["bound_thinking"] * 3


def test_the_checks_fail_on_a_broken_promise(direct, api):
    talk = direct(api)
    talk.edit("Read a.", "Read b.")
    talk.model.queue("<context_reminder>Soon.</context_reminder>")
    turn = talk.say("More.")
    with pytest.raises(AssertionError, match="changed item 0"):
        check_prefix(talk.model.requests)
    with pytest.raises(AssertionError, match="lost the user message"):
        check_task(talk.turns[0].sent, turn.requests)
    with pytest.raises(AssertionError, match="context_reminder"):
        check_invisible(turn)


def test_a_prepared_ask_must_extend_the_whole_of_its_request(direct, api):
    talk = direct(api)
    talk.edit("Read a.", "Read b.")
    first, ask = talk.turns[0].request, talk.say("<handoff_request>Now.</handoff_request>").request
    ask.extends = first
    with pytest.raises(AssertionError, match="changed item 0"):
        check_prefix([ask])


@pytest.mark.parametrize("formatter", [JsonLines(), logging.Formatter()], ids=["json", "plain"])
def test_the_log_check_fails_on_a_logged_exception(caplog, formatter):
    caplog.handler.setFormatter(formatter)
    logging.getLogger("transom").error("The store failed.")
    check_no_traceback(caplog.text)
    try:
        raise KeyError("lost")
    except KeyError:
        logging.getLogger("transom").exception("A request failed.")
    with pytest.raises(AssertionError, match="a traceback was logged"):
        check_no_traceback(caplog.text)
