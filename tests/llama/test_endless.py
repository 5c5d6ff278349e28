"""The official SDKs talk to a real model on llama.cpp for four times its window."""

import re
from random import Random
from types import SimpleNamespace

import anthropic
import openai
import pytest

from tests.harness import Conversation
from tests.harness.checks import OWN_TEXT, OWN_TOOLS, STREAM_CHECKS

from .conftest import WINDOW
from .prose import prose
from .server import count_tokens, tokens_read


def chat(url, api):
    account = SimpleNamespace(key="none", requests=[])
    return Conversation(url, account, "local", api, stream=True, system="Be brief.", max_tokens=32, temperature=0)


def check_one_plain_reply(turn):
    STREAM_CHECKS[turn.sent.api](turn.chunks)
    assert turn.text.strip(), f"no answer: {turn.body}"
    assert not OWN_TEXT.search(turn.text + turn.response.text), turn.text
    assert not turn.calls
    assert "<tool_call>" not in turn.text
    assert not re.search(rf'"name": ?"({"|".join(OWN_TOOLS)})"', turn.response.text)


def bill(turn):
    """Prompt tokens of all of a turn's upstream calls, how many of them were cached, and the number of calls."""
    usage = turn.body["usage"]
    if turn.sent.api == "messages":
        # The SDK's final message keeps only the usage fields that it knows.
        usage = usage | turn.chunks[-2]["usage"]
    if total := usage.get("transom"):
        return total["prompt_tokens"], total["cached_tokens"], total["rounds"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return turn.prompt_tokens, details["cached_tokens"] if details else usage["cache_read_input_tokens"], 1


def hold_chat(upstream, proxy, api, windows, record_property):
    """Every turn is answered. Gives the chat and the cached share of its prompts."""
    talk, random, length = chat(proxy, api), Random(1), 0
    while length < windows * WINDOW:
        message = f"{prose(random, 8)} What should we do next?"
        turn = talk.say(message)
        check_one_plain_reply(turn)
        length += count_tokens(upstream, message + turn.text)

    prompt, cached, calls = map(sum, zip(*map(bill, talk.turns), strict=True))
    record_property(
        "figures",
        f"{length} tokens in {len(talk.turns)} turns, {turn.window} windows and {calls} upstream calls; "
        f"{cached} of {prompt} prompt tokens cached ({cached / prompt:.1%})",
    )
    assert turn.window > windows
    assert prompt - cached == pytest.approx(tokens_read(upstream), rel=0.02)
    return talk, cached / prompt


def test_a_chat_outlasts_the_window(serve, api, record_property):
    upstream, proxy = serve("LLAMA_MODEL", tools=False)
    talk, cached_share = hold_chat(upstream, proxy, api, 4, record_property)
    assert cached_share >= 0.7

    direct = chat(upstream, api)
    direct.history = talk.history
    with pytest.raises((openai.APIError, anthropic.APIError), match="exceeds the available context size"):
        direct.say("And now?")


def test_a_model_that_calls_tools_at_random_is_kept_in_bounds(serve, api, record_property):
    hold_chat(*serve("LLAMA_MODEL", tools=True), api, 2, record_property)
