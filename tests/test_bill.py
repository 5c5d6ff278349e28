"""What a reply says that it has cost, when Transom has made further calls for it."""

import json
from dataclasses import replace
from decimal import Decimal

import openai
import pytest

from tests.harness import Raw, Reply, calls, profile, sse, words
from tests.harness.moves import chat_until, roll
from tests.plain import eventually

LAST, BILLED = profile(context_window=8000), profile(context_window=8000, usage="billed")
COST = "x-litellm-response-cost"


def with_usage(model, reply, **more):
    """An answer whose `usage` has further fields."""

    def answer(request):
        if not request.body.get("stream"):
            whole = model.whole(request, model.complete(request, reply))
            return Raw([json.dumps({**whole, "usage": whole["usage"] | more})], "application/json")
        events = model.events(request, reply)
        for holder in (event.get("response", event) for event in events if isinstance(event, dict)):
            if holder.get("usage"):
                holder["usage"] = holder["usage"] | more
        return Raw(list(map(sse, events)))

    return answer


def upstream_total(model):
    return sum(request.answer.usage[0] for request in model.requests if request.answer)


def test_billed_usage_is_the_sum_of_the_rounds(start, api, stream):
    talk = start(BILLED, api, stream)
    first = replace(calls("context_history", query="fox"), usage=(600, 10), cached=200)
    talk.model.queue(first, Reply("Hello.", usage=(700, 5), cached=600))
    turn = talk.say("Hi")
    usage = turn.body["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    assert (turn.prompt_tokens, usage.get("completion_tokens") or usage["output_tokens"]) == (1300, 15)
    assert details.get("cached_tokens", usage.get("cache_read_input_tokens")) == 800
    assert usage.get("total_tokens", 1315) == 1315
    assert talk.say("Again").left > 5000, "the window is still counted by the last round"


def test_cost_fields_are_always_summed(start, api, stream):
    talk = start(LAST, api, stream)
    talk.model.queue(
        with_usage(talk.model, calls("get_context_remaining"), cost=0.1, cost_details={"a": 1}, cost_in_usd_ticks=7),
        with_usage(talk.model, Reply("Hello.", usage=(700, 5)), cost=0.2, cost_details={"a": 2}, is_byok=False),
    )
    turn = talk.say("Hi")
    last = [event.get("response", event) for event in turn.chunks if "usage" in str(event)][-1] if stream else turn.body
    assert {"cost": 0.3, "cost_details": {"a": 3}, "cost_in_usd_ticks": 7, "is_byok": False}.items() <= last[
        "usage"
    ].items()
    assert turn.prompt_tokens == 700


def test_cost_headers_are_always_summed(start, stream):
    talk, others = start(LAST, "chat", stream), {f"{COST}-margin-percent": "0.1", "x-litellm-key-spend": "5"}
    first = replace(calls("get_context_remaining"), headers={COST: "1.5e-05", **others})
    talk.model.queue(first, Reply("Hello.", headers={COST: "0.002", **others}))
    headers = talk.say("Hi").headers
    assert headers[COST] == "0.002015" and {name: headers[name] for name in others} == others


def test_a_gateway_that_adds_up_the_replies_has_every_call(start):
    talk = start(BILLED)
    talk.model.script = lambda request: Reply(f"Answer {len(talk.model.requests)}.", headers={COST: "0.01"})
    talk.model.handoff = lambda request: Reply(words(60, seed=len(talk.model.requests)), headers={COST: "0.01"})
    for window in (2, 3):
        talk.model.queue(replace(calls("context_history", query="fox"), headers={COST: "0.01"}))
        chat_until(talk, window)
    assert sum(request.asks_for_handoff for request in talk.model.requests) >= 2
    assert sum(turn.prompt_tokens for turn in talk.turns) == upstream_total(talk.model)
    assert sum(Decimal(turn.headers[COST]) for turn in talk.turns) == Decimal("0.01") * len(talk.model.requests)


def test_a_prepared_handoff_that_is_never_used_is_billed_too(start):
    talk = start(BILLED)
    while talk.say(words(350, seed=len(talk.history))).left:
        pass
    eventually(lambda: any(request.asks_for_handoff for request in talk.model.requests))
    roll(talk, handoff=words(60))
    eventually(lambda: talk.say("Go on.") and sum(t.prompt_tokens for t in talk.turns) == upstream_total(talk.model), 5)


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_reasoning_inside_the_completion_is_counted_once(start, api):
    """So OpenAI counts it, and xAI on Responses."""
    talk, details = start(LAST, api), {"chat": "completion_tokens_details", "responses": "output_tokens_details"}[api]
    replies = replace(calls("get_context_remaining"), usage=(600, 500)), Reply("Yes.", usage=(700, 500))
    talk.model.queue(*(with_usage(talk.model, reply, **{details: {"reasoning_tokens": 400}}) for reply in replies))
    assert talk.say("One").body["usage"]["transom"]["completion_tokens"] == 1000


def test_reasoning_beside_the_completion_is_spent(start, launch):
    limited = launch({"rollout": {"limit_tokens": 50_000}})
    forms = {
        "xAI": {"completion_tokens_details": {"reasoning_tokens": 30_000}, "total_tokens": 30_605},
        "Gemini": {"total_tokens": 30_605},
        "no total": {"completion_tokens_details": {"reasoning_tokens": 30_000}, "total_tokens": None},
    }
    for name, usage in forms.items():
        for command in ({}, {"x-transom": "off"}):
            talk = start(LAST, proxy=limited, headers={"x-transom-rollout": name, **command})
            talk.model.script = with_usage(talk.model, Reply("Yes.", usage=(600, 5)), **usage)
            talk.say("One"), talk.say("Two")
            assert command or talk.turns[-1].left > 5000
            with pytest.raises(openai.RateLimitError, match="61,210"):
                talk.say("Three")
