"""TransomMiddleware inside the real LiteLLM proxy."""

from types import SimpleNamespace

import httpx2
import pytest

from tests.cli import wait_for
from tests.harness import Conversation, check_promises, words
from tests.harness.moves import chat_until, roll, tokens_left, use

from .conftest import MASTER_KEY, WINDOW

pytestmark = pytest.mark.usefixtures("litellms_usage_chunk")


def test_litellm_meters_every_call_of_a_chat_through_three_rollovers(gateway, api, stream):
    name = f"{api}-{'streamed' if stream else 'whole'}"
    model = gateway.models[name]
    # The client holds LiteLLM's key, and only LiteLLM holds the upstream's.
    behind_litellm = SimpleNamespace(key=MASTER_KEY, requests=model.requests, queue=model.queue)
    talk = Conversation(gateway.url, behind_litellm, name, api, stream, system=f"You are {name}.")

    talk.say("The parcel's code is QX-7141.")
    assert 0 < tokens_left(use(talk, "get_context_remaining")) < WINDOW
    use(talk, "context_notes", action="write", name="plan", text="Deliver on Tuesday.")
    talk.say(words(1200))  # Transom refuses to close a window that is nearly empty.
    roll(talk)
    assert "QX-7141" in use(talk, "context_history", query="parcel's code")
    last = chat_until(talk, 4)

    assert sum("rollover" in turn.events for turn in talk.turns) == 3
    assert "Deliver on Tuesday." in last.request.opening
    assert any(request.asks_for_handoff for request in model.requests)
    check_promises(talk)

    billed = [request.answer.usage for request in model.requests]
    assert len(billed) > len(talk.turns)
    # LiteLLM calls its loggers after the reply has gone, and in no fixed order.
    wait_for(lambda: len(gateway.metered(name)) >= len(billed), 20)
    assert sorted(gateway.metered(name)) == sorted(billed)


def test_a_wrong_key_gets_litellms_own_refusal(gateway, stream):
    def post(path, **body):
        headers = {"authorization": "Bearer sk-wrong"}
        return httpx2.post(gateway.url + path, json={"model": "chat-whole", **body}, headers=headers, trust_env=False)

    requests = gateway.models["chat-whole"].requests
    seen = len(requests)
    unmanaged = post("/v1/embeddings", input="Hi")
    managed = post("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], stream=stream)

    assert unmanaged.is_client_error
    assert (managed.status_code, managed.json()) == (unmanaged.status_code, unmanaged.json())
    assert len(requests) == seen


def test_litellms_own_routes_still_answer(gateway):
    listed = httpx2.get(f"{gateway.url}/v1/models", headers={"authorization": f"Bearer {MASTER_KEY}"}, trust_env=False)
    assert {model["id"] for model in listed.json()["data"]} == set(gateway.models)
