"""Real SDK -> `transom serve` -> litellm -> local servers that speak each provider's own format."""

import json

import anthropic
import httpx2
import openai
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.harness import APIS, Conversation, Proxy, check_no_traceback, parse_sse
from tests.providers import AWS_KEY_ID, GOOGLE_ACCOUNT, KEY, Providers, Refusal, Reply

pytestmark = pytest.mark.slow

AWS_SECRET = "aws-secret-0123456789"
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
THINKING = {
    "chat": {"reasoning_effort": "low"},
    "responses": {"reasoning": {"effort": "low"}, "store": False},
    "messages": {"thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 2000},
}
ROUTES = [(name, api) for name in ("anthropic", "gemini", "bedrock") for api in APIS]
ROUTES += [("vertex-gemini", "chat"), ("vertex-claude", "chat"), ("vertex-claude", "messages")]
ROUTES += [("bedrock-converse", "messages"), ("chat-only", "responses"), ("chat-only", "messages")]
EACH_PATH = [
    ("anthropic", "chat"),
    ("anthropic", "messages"),
    ("gemini", "chat"),
    ("gemini", "messages"),
    ("bedrock", "responses"),
    ("bedrock", "messages"),
    ("chat-only", "responses"),
]
ERRORS = (openai.APIError, anthropic.APIError)

READ = ("read", {"path": "a.txt"})
REMAINING = ("get_context_remaining", {})


@pytest.fixture(scope="module")
def serving():
    with Providers().serving() as providers:
        yield providers


@pytest.fixture(scope="module")
def gateway(serving, tmp_path_factory):
    folder, url = tmp_path_factory.mktemp("translated"), serving.url
    pem = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "client_email": GOOGLE_ACCOUNT, "token_uri": f"{url}/token"}
    (folder / "account.json").write_text(json.dumps(account | {"project_id": "p", "private_key": pem.decode()}))
    place = {"vertex_project": "p", "vertex_location": "us-east5"}
    google = place | {"vertex_credentials": str(folder / "account.json")}
    aws = {"aws_region_name": "us-east-1", "aws_access_key_id": AWS_KEY_ID, "aws_secret_access_key": AWS_SECRET}
    claude = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
    models = {
        "anthropic": ("anthropic/claude-sonnet-4-5", "keyed-v1", {}),
        "gemini": ("gemini/gemini-3-pro-preview", "keyed", {}),
        "bedrock": (f"bedrock/{claude}", "open", aws),
        "bedrock-converse": (f"bedrock/converse/{claude}", "open", aws),
        "vertex-gemini": ("vertex_ai/gemini-3-pro-preview", "open", google),
        "vertex-claude": ("vertex_ai/claude-sonnet-4-5", "open", google),
        "vertex-unset": ("vertex_ai/gemini-3-pro-preview", "open", place),
        "chat-only": (True, "keyed", {}),
        "chat-only-open": (True, "open", {}),
        "anthropic-open": ("anthropic/claude-sonnet-4-5", "open", {}),
        "gemini-open": ("gemini/gemini-3-pro-preview", "open", {}),
    }
    config = {
        "budget": {"context_window": 100_000},
        "upstreams": {
            "open": {"url": url},
            "keyed": {"url": url, "api_key_env": "PROVIDER_KEY"},
            "keyed-v1": {"url": f"{url}/v1/", "api_key_env": "PROVIDER_KEY"},
        },
        "models": {
            name: {"litellm": model, "upstream": upstream} | ({"litellm_options": options} if options else {})
            for name, (model, upstream, options) in models.items()
        },
    }
    # Whatever is meant for another host comes to the local server instead, which notes it as a stray.
    detour = {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": "127.0.0.1", "GCE_METADATA_HOST": url[7:]}
    keys = {"PROVIDER_KEY": KEY, "GEMINI_API_KEY": KEY, "OPENAI_API_KEY": "for-openai-alone"}
    with pytest.MonkeyPatch.context() as patch:
        for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "GOOGLE_API_KEY", "GOOGLE_APPLICATION_CREDENTIALS"):
            patch.delenv(name, raising=False)
        proxy = Proxy(url, folder, config, env=detour | keys | {"AWS_EC2_METADATA_DISABLED": "true"})
    with proxy:
        yield proxy


@pytest.fixture
def provider(serving, gateway):
    serving.reset()
    start = len(gateway.log)
    yield serving
    logged = gateway.log[start:]
    print(logged[-4000:])
    assert serving.strays == []
    check_no_traceback(logged)
    assert not any(text in logged for text in (KEY, AWS_SECRET, serving.key, "LiteLLM"))


@pytest.fixture
def talk_to(provider, gateway):
    def talk_to(name, api, stream=False):
        return Conversation(gateway.url, provider, name, api, stream, "Be brief.", ["read"], **THINKING[api])

    return talk_to


def post(talk, **fields):
    """A request that an SDK would not send, or a reply as it is on the wire."""
    headers = {"authorization": f"Bearer {talk.model.key}"}
    body = json.dumps(talk.body(stream=talk.stream, **fields))
    return httpx2.post(
        talk.url + PATHS[talk.api], content=body, headers=headers, verify=False, trust_env=False, timeout=60
    )


def signed(request):
    return [bool(message.signature) for message in request.messages if message.calls]


@pytest.mark.parametrize(("name", "api"), ROUTES)
def test_hidden_rounds_mixed_calls_and_a_rollover(provider, talk_to, name, api, stream):
    talk, signs = talk_to(name, api, stream), name != "chat-only"

    provider.script += [Reply("Looking. ", [REMAINING]), Reply("Reading.", [REMAINING, READ])]
    turn = talk.say("Sum up a.txt")
    assert "Looking." in turn.text and turn.text.endswith("Reading.")
    assert ([call.name for call in turn.calls], turn.finish) == (["read"], "calls")
    assert "tokens left" in turn.request.messages[-1].results[0]
    assert turn.prompt_tokens == turn.request.tokens

    provider.script += [Reply(calls=[READ])]
    request = talk.give("first half").request
    assert request.messages[-2].calls == ["get_context_remaining", "read"]
    assert "tokens left" in request.messages[-1].results[0] and "first half" in request.messages[-1].results[1]

    provider.script += [Reply(calls=[("new_context_window", {"handoff": "Both halves are read."})]), Reply("Done.")]
    turn = talk.give("second half")
    assert turn.requests[0].thinking and signed(turn.requests[0]) == [signs] * 3
    assert "Both halves are read." in turn.request.text and "Sum up a.txt" in turn.request.text
    assert (turn.text, turn.finish) == ("Done.", "stop")

    turn = talk.say("Thanks")
    assert (turn.text, turn.window) == ("Noted.", 2)
    assert provider.refused == []
    assert not any(b"get_context_remaining" in turn.response.content for turn in talk.turns)
    assert provider.key not in str([request.headers for request in provider.requests])


@pytest.mark.parametrize(("name", "api"), EACH_PATH)
def test_an_overflow_is_repaired(provider, talk_to, name, api, stream):
    talk = talk_to(name, api, stream)
    provider.window = 9000
    talk.say("Remember the word quince.")
    for _ in range(4):
        provider.script.append(Reply("Here it is. " * 1200))
        turn = talk.say("Write more.")
        assert turn.text.startswith(("Here it is.", "Noted."))
    assert provider.refused and all("too long" in text or "maximum" in text for text in provider.refused)
    assert turn.window > 1 and "quince" in turn.request.text


@pytest.mark.parametrize("name", ["anthropic", "bedrock", "gemini"])
@pytest.mark.parametrize("hidden_rounds", [0, 1])
def test_a_client_may_echo_only_standard_fields(provider, talk_to, name, hidden_rounds):
    talk = talk_to(name, "chat")
    provider.script += [Reply(calls=[REMAINING])] * hidden_rounds + [Reply(calls=[READ])]
    [call] = talk.say("Read a.txt").items[0]["tool_calls"]
    talk.history[-1] = {"role": "assistant", "tool_calls": [{key: call[key] for key in ("id", "type", "function")}]}
    turn = talk.give("text")
    assert turn.text == "Noted." and provider.refused == []
    # Gemini's signature is in the call's id. Claude's is kept only in a reply that Transom restores.
    kept = name == "gemini" or hidden_rounds > 0
    assert signed(turn.request)[-1] == turn.request.thinking == kept


@pytest.mark.parametrize(("name", "api"), [("anthropic", "chat"), ("bedrock", "chat"), ("gemini", "messages")])
def test_the_providers_refuse_a_wrong_signature(provider, talk_to, name, api):
    talk = talk_to(name, api)
    talk.headers["x-transom"] = "off"
    provider.script.append(Reply(calls=[READ]))
    echoed = json.dumps(talk.say("Read a.txt").items)
    talk.edit(echoed.partition('"signature": "')[2][:16], "A" * 16)
    with pytest.raises(ERRORS, match="signature"):
        talk.give("text")


def test_streamed_response_items_carry_their_reasoning_and_come_in_order(provider, talk_to):
    provider.script.append(Reply("Reading.", [READ]))
    turn = talk_to("anthropic", "responses", stream=True).say("Read a.txt")
    done = [event["item"] for event in turn.chunks if event["type"] == "response.output_item.done"]
    assert [item["type"] for item in done] == ["reasoning", "message", "function_call"]
    assert done == turn.chunks[-1]["response"]["output"]
    assert "signature" in done[0]["encrypted_content"] and done[0]["summary"][0]["text"].startswith("Thought")
    assert [event["sequence_number"] for event in turn.chunks] == list(range(len(turn.chunks)))


@pytest.mark.parametrize(("name", "api"), EACH_PATH)
def test_an_error_keeps_its_status_and_words_but_no_key(provider, talk_to, name, api):
    secret = AWS_SECRET if name == "bedrock" else KEY
    provider.script.append(Refusal(429, f"Slow down, {secret}."))
    with pytest.raises((openai.RateLimitError, anthropic.RateLimitError)) as caught:
        talk_to(name, api, stream=True).say("Hi")
    body = caught.value.response.json()
    assert body["error"]["message"] == "Slow down, [key]."
    assert body.get("type") == ("error" if api == "messages" else None)
    assert len(provider.requests) == 1


@pytest.mark.parametrize(("name", "api"), EACH_PATH)
@pytest.mark.parametrize("ending", ["at once", "error", "cut"])
def test_a_broken_stream_is_an_error_and_never_a_finish(provider, talk_to, name, api, ending):
    talk = talk_to(name, api, stream=True)
    talk.add("user", "Hi")
    provider.script.append(Reply("Half a", ending=ending))
    response = post(talk)
    if ending == "at once":
        assert response.status_code >= 500 and "Overloaded." in response.json()["error"]["message"]
    else:
        last = [event for event in parse_sse(response.content) if isinstance(event, dict)][-1]
        assert "error" in last or last["type"] in ("error", "response.failed")


@pytest.mark.parametrize(("name", "api"), EACH_PATH)
def test_the_call_ends_when_the_client_leaves(provider, talk_to, name, api):
    talk = talk_to(name, api, stream=True)
    talk.add("user", "Hi")
    provider.script.append(Reply("Half a", ending="hang"))
    body = talk.body(stream=True)
    with httpx2.stream("POST", talk.url + PATHS[api], json=body, verify=False, trust_env=False, timeout=60) as response:
        assert any("Hal" in line for line in response.iter_lines())
    assert provider.left.wait(20)


def test_a_body_cannot_set_litellms_own_arguments(provider, talk_to, api):
    turn = talk_to("anthropic", api).say(
        "Hi",
        api_base=f"{provider.url}/elsewhere",
        base_url=f"{provider.url}/elsewhere",
        api_key="from-the-body",
        custom_llm_provider="gemini",
        mock_response="from-the-body",
        extra_headers={"x-extra": "from-the-body"},
        extra_body={"extra": "from-the-body"},
        metadata={"tags": "from-the-body"},
    )
    assert turn.text == "Noted." and "from-the-body" not in str(turn.request)


@pytest.mark.parametrize(
    ("api", "tool"),
    [
        ("messages", {"type": "advisor_20260301", "name": "advisor", "model": "gemini/gemini-3-pro-preview"}),
        ("responses", {"type": "file_search", "vector_store_ids": ["vs_1"]}),
        ("responses", {"type": "mcp", "server_label": "all", "server_url": "litellm_proxy"}),
    ],
)
def test_tools_that_litellm_would_run_are_refused(provider, talk_to, api, tool):
    with pytest.raises(ERRORS, match=f"cannot run a hosted `{tool['type']}`"):
        talk_to("gemini", api).say("Hi", tools=[tool])
    assert provider.requests == []


@pytest.mark.parametrize(("name", "words"), [("bedrock", "fetches none"), ("gemini", "download is disabled")])
def test_links_are_not_fetched(provider, talk_to, name, words):
    with pytest.raises(openai.BadRequestError, match=words):
        talk_to(name, "chat").say([{"type": "image_url", "image_url": {"url": f"{provider.url}/cat.png"}}])


@pytest.mark.parametrize(("name", "api"), [("anthropic-open", "chat"), ("chat-only-open", "messages")])
def test_the_clients_key_is_used_when_the_operator_gave_none(provider, talk_to, name, api):
    provider.key = KEY
    assert talk_to(name, api).say("Hi").text == "Noted."
    provider.key = "os.environ/PROVIDER_KEY"
    with pytest.raises((openai.AuthenticationError, anthropic.AuthenticationError)):
        talk_to(name, api).say("Hi")
    assert "for-openai-alone" not in str(provider.requests)


def test_a_key_in_the_providers_own_variable_beats_the_clients(talk_to):
    assert talk_to("gemini-open", "chat").say("Hi").request.headers["x-goog-api-key"] == KEY


def test_vertex_without_credentials_says_what_to_set(talk_to):
    with pytest.raises(openai.AuthenticationError, match="vertex_credentials"):
        talk_to("vertex-unset", "chat").say("Hi")


def test_beta_flags_reach_claude(talk_to):
    talk = talk_to("anthropic", "messages")
    talk.headers["anthropic-beta"] = "interleaved-thinking-2025-05-14"
    assert "interleaved-thinking-2025-05-14" in talk.say("Hi").request.headers["anthropic-beta"]


def test_half_a_surrogate_pair_is_no_error(provider, talk_to):
    talk = talk_to("gemini", "chat")
    talk.add("user", "cut here \ud83d")
    assert post(talk).status_code == 200 and "cut here" in provider.requests[0].text


def test_a_malformed_history_is_a_400(talk_to, api):
    talk = talk_to("gemini", api)
    talk.headers["x-transom"] = "off"
    talk.history.append(3)
    assert post(talk).status_code == 400
