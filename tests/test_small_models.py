"""A small model gets the client's own request, and a local server keeps its system prompt and its cache."""

import json

import pytest

from tests.cli import transom, wait_for
from tests.harness import Conversation, Model, Proxy, Reply, ScriptedOllama, calls, check_promises, words
from tests.harness.moves import chat_until
from tests.inprocess import Site
from transom.window.small import small_because

BILLION = 10**9


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    config = {"models": {"tiny:latest": {"context_window": 4096}}}
    with ScriptedOllama() as ollama, Proxy(ollama.root, tmp_path_factory.mktemp("small"), config) as proxy:
        yield ollama, proxy


@pytest.fixture
def local(pair):
    """Each model has a key of its own, so Transom asks the server about it anew."""
    ollama, proxy = pair

    def local(parameters, api="ollama", name="tiny", persona="", model=None, **rest):
        ollama.parameters, ollama.system = parameters, persona
        return Conversation(proxy.url, model or ollama.model(4096), name, api, **rest)

    return local


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    models = {
        "chat-3b": {"context_window": 2048},
        "chat-70b": {"context_window": 6000},
        "able-3b": {"context_window": 6000, "tools": True},
    }
    with Site(tmp_path_factory.mktemp("named"), models) as site:
        yield site


@pytest.mark.parametrize(
    "name", ["qwen3:8b", "gemma3n:e4b", "SmolLM2-135M-Instruct", "Qwen2.5-7B-Instruct-1M", "llama-3.2-1b_q4_k_m.gguf"]
)
def test_a_name_that_says_small(name):
    assert small_because(name, None, None).startswith("its name says")


@pytest.mark.parametrize(
    "name",
    [
        "qwen3:14b",
        "Qwen3-30B-A3B",
        "mixtral:8x7b",
        "gpt-4o-mini",
        "moonshot-v1-8k",
        "glm-4-1m",
        "model-8b0ce25b",
        "4bit",
    ],
)
def test_a_name_that_does_not(name):
    assert small_because(name, None, None) == ""


def test_the_servers_word_comes_before_the_name():
    assert small_because("distill-8b", "Ollama", 70 * BILLION) == ""
    assert small_because("big-70b", "Ollama", 3 * BILLION) == "Ollama reports 3 billion parameters"
    assert small_because("big-70b", "llama.cpp", None) == ""


@pytest.mark.parametrize("api", ["ollama", "chat"])
@pytest.mark.parametrize("name", ["tiny", "tiny:latest"], ids=["window asked", "window set"])
@pytest.mark.parametrize("parameters", [3 * BILLION, None])
def test_a_small_models_first_window_is_the_clients_own(local, api, name, parameters):
    turn = local(parameters, api, name, tools=["read"]).say("Tell me a joke.")
    assert (turn.request.items, turn.request.tools) == (turn.sent.items, turn.sent.tools)


def test_a_small_model_rolls_over_and_recalls_without_a_word_of_tools(local, pair):
    talk = local(3 * BILLION, system="You are Marta.")
    talk.say("Hello")
    talk.say(f"{words(100)}. The ferry is called Juniper. {words(100, 1)}")
    chat_until(talk, 3)
    assert "Juniper" in talk.say("What is the ferry called?").request.last.text
    for request in talk.model.requests:
        assert request.messages[0].text == "You are Marta." and not request.tools
        assert not any(word in request.text for word in ("new_context_window", "context_history", "context_reminder"))
    check_promises(talk)
    reason = "the model is treated as small, since Ollama reports 3 billion parameters"
    wait_for(lambda: f'"quiet_because":"{reason}"' in pair[1].log)


def test_the_doctor_says_why_a_model_is_small(local, pair):
    local(3 * BILLION)
    output = transom("doctor", "--upstream", pair[0].root, "--model", "tiny").stdout
    assert "treated as small, since Ollama reports 3 billion parameters" in " ".join(output.split())


@pytest.mark.parametrize(("name", "has_tools"), [("chat-3b", False), ("chat-70b", True), ("able-3b", True)])
def test_elsewhere_the_name_or_the_setting_decides(site, api, name, has_tools):
    assert bool(site.talk(Model(6000), name, api).say("Hello").request.tools) == has_tools


def test_a_long_character_card_in_a_tiny_window_still_rolls_over(site):
    talk = site.talk(Model(2048), "chat-3b", system=words(700), max_tokens=300)
    chat_until(talk, 4, size=60)
    assert not any(request.refused for request in talk.model.requests)


def test_a_model_that_overshoots_in_a_tiny_window_gets_more_space_for_its_handoff(site):
    model = Model(2048)
    model.handoff = lambda ask: Reply(
        words(min(380, ask.max_tokens)), finish="length" if ask.max_tokens < 380 else None
    )
    talk = site.talk(model, "chat-3b", max_tokens=32)
    chat_until(talk, 4, size=170)
    assert not any("handoff-failed" in turn.events for turn in talk.turns)


@pytest.mark.parametrize("api", ["ollama", "chat"])
def test_guidance_does_not_displace_the_servers_system_prompt(local, api):
    talk = local(70 * BILLION, api, persona="You are a gardener.")
    chat_until(talk, 2)
    for request in talk.model.requests:
        assert request.messages[0].role == "user" and request.fragments("context_guidance")
    check_promises(talk)


@pytest.mark.parametrize("api", ["ollama", "chat"])
def test_two_chats_on_a_local_server_differ_only_after_the_system_prompt_and_the_tools(local, api):
    one, other = (local(70 * BILLION, api, system="Be brief.").say(text).request for text in ("Hello", "Good day"))
    assert json.dumps([one.items[0], one.tools]) == json.dumps([other.items[0], other.tools])
    assert one.tools and one.identity["Thread id"] != other.identity["Thread id"]


def test_a_new_window_is_refused_in_reply_to_the_first_message(site, api):
    talk = site.talk(Model(6000), "able-3b", api)
    talk.model.queue(calls("new_context_window"), calls("new_context_window"), "A joke.")
    turn = talk.say("Tell me a joke.")
    assert (turn.text, turn.window) == ("A joke.", 1)
    assert turn.request.results[-1].text.startswith("Refused")
