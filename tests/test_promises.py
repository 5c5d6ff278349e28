"""The promises from end to end and through each door, and what must pass through unchanged."""

import anthropic
import openai
import pytest

from tests.harness import APIS, PATHS, Call, Error, Proxy, Reply, Wrapped, calls, check_promises, profile, words
from tests.harness.checks import OWN_TOOLS
from tests.harness.moves import begin_work, chat_until, proceed, roll, work_until

SMALL = profile(context_window=4000)
STATUS_ERRORS = (openai.APIStatusError, anthropic.APIStatusError)

pytestmark = pytest.mark.usefixtures("door")


@pytest.fixture(params=PATHS)
def api(request, door):
    if request.param not in apis_of(door):
        pytest.skip("wrap takes only the clients of OpenAI and Anthropic")
    return request.param


def apis_of(door):
    return APIS if isinstance(door, Wrapped) else PATHS


def test_a_chat_goes_on_past_the_window(start, api, stream):
    talk = start(SMALL, api, stream, system="Be brief.")
    chat_until(talk, 4, size=500)
    assert talk.turns[-1].sent.tokens > 4000
    for before, turn in zip(talk.turns, talk.turns[1:], strict=False):
        assert turn.window == before.window + ("rollover" in turn.events)
        assert turn.text == turn.request.answer.text
        assert turn.request.messages[0].text.startswith("Be brief.")
    assert len({turn.headers["x-transom-conversation"] for turn in talk.turns}) == 1
    check_promises(talk)


def test_a_tool_loop_goes_on_past_the_window(start, api, stream):
    talk = start(SMALL, api, stream, tools=["read"])
    begin_work(talk)
    work_until(talk, 4, size=450, parallel=3)
    check_promises(talk)


def test_a_restart_changes_neither_the_tools_nor_the_prefix(start, door):
    """The server is killed. The other doors close their Transom, which opens the same store again."""
    talks = [start(SMALL, api, stream, tools=["read"]) for api in apis_of(door) for stream in (False, True)]
    for talk in talks:
        roll(talk)
        talk.model.queue(calls("get_context_remaining"))
        talk.say(words(2300))
        talk.model.queue(Reply(calls=[Call("get_context_remaining"), Call("read")]))
        proceed(talk)
    door.restart()
    for talk in talks:
        assert len(proceed(talk).request.results) == 2
        proceed(talk)
        assert {tuple(request.tools) for request in talk.model.requests} == {("read", *OWN_TOOLS)}
        check_promises(talk)


def test_unknown_fields_and_headers_pass_both_ways(start, door, api, stream):
    talk = start(SMALL, api, stream, headers={"x-trace": "abc", "anthropic-beta": "b-1"}, top_k=3, vendor={"a": [1.5]})
    sent_back = {"x-request-id": "req_9", "set-cookie": "a=b"}
    talk.model.queue(
        Reply(calls=[Call("get_context_remaining")], extra={"vendor_note": "n"}, headers=sent_back),
        Reply("Hi.", extra={"vendor_note": "n"}, headers=sent_back),
    )
    talk.history.append({"role": "user", "content": "Hi", "vendor_tag": 7})
    turn = talk.send()
    for request in turn.requests:
        assert (request.body["top_k"], request.body["vendor"]) == (3, {"a": [1.5]})
        assert (request.headers["x-trace"], request.headers["anthropic-beta"]) == ("abc", "b-1")
        assert api != "messages" or request.headers["anthropic-version"]
        assert talk.history[0] in request.items
    assert turn.body["vendor_note"] == "n"
    assert turn.headers["x-request-id"] == "req_9"
    # The server's clients may share one upstream account. At the other doors the cookie is the client's own.
    assert turn.headers.get("set-cookie") == (None if isinstance(door, Proxy) else "a=b")


@pytest.mark.parametrize("hidden_rounds", [0, 1])
def test_an_early_error_reaches_the_client_as_it_was(start, api, stream, hidden_rounds):
    talk = start(SMALL, api, stream)
    body = {"error": {"message": "Slow down.", "type": "rate_limit_error", "vendor": 1}}
    talk.model.queue(*[calls("get_context_remaining")] * hidden_rounds, Error(429, body, {"retry-after": "7"}))
    with pytest.raises(STATUS_ERRORS) as caught:
        talk.say("Hi")
    response = caught.value.response
    assert (response.status_code, response.json(), response.headers["retry-after"]) == (429, body, "7")
    assert len(talk.model.requests) == hidden_rounds + 1


@pytest.mark.parametrize(
    "text",
    ["<|endoftext|>", "half an emoji \ud83d", " " * 200_000 + "x", "nul \0 byte"],
    ids=lambda text: ascii(text)[:16],
)
def test_awkward_text_survives_a_rollover(start, api, text):
    talk = start(SMALL, api, window=10**6)
    talk.model.queue("Hello.", calls("new_context_window", handoff="Noted."), "Fine.", "Still fine.")
    for content in ("Start.", text, "Go on."):
        talk.add("user", content)
        response = talk.post(PATHS[api], talk.body())
        assert response.status_code == 200
        reply = response.json()
        if api == "messages":
            talk.add("assistant", reply["content"])
        else:
            talk.history += reply.get("output") or [reply.get("message") or reply["choices"][0]["message"]]
    assert talk.model.requests[-1].opening
    assert len(text) > 1000 or text.removesuffix("\ud83d") in talk.model.requests[-1].text


def test_responses_takes_its_input_as_a_string(start, stream):
    talk = start(SMALL, "responses", stream, system="Be brief.")
    talk.model.queue(calls("get_context_remaining"), "Hello.")
    turn = talk.send(input="Hi")
    assert (turn.text, turn.request.messages[1].text) == ("Hello.", "Hi")
    assert (turn.body["instructions"], turn.body["tools"]) == ("Be brief.", [])


def test_responses_passes_on_hosted_tools_and_unknown_items(start):
    tools = [{"type": "web_search"}, {"type": "custom", "name": "patch"}]
    items = [
        {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search", "query": "q"}},
        {"type": "from_the_future", "payload": [1]},
        {"type": "custom_tool_call", "call_id": "call_1", "name": "patch", "input": "*** free text"},
        {"type": "custom_tool_call_output", "call_id": "call_1", "output": "applied"},
    ]
    talk = start(SMALL, "responses", tools=tools)
    talk.add("user", "Search, then patch.")
    talk.history += items
    request = talk.send().request
    assert request.body["tools"][:2] == tools
    assert request.items[-4:] == items


def test_responses_keeps_the_newest_compaction_item_through_a_rollover(start):
    old, new = ({"type": "compaction", "id": f"cmp_{n}", "encrypted_content": f"sealed{n}"} for n in (1, 2))
    talk = start(SMALL, "responses")
    for item in (old, new):
        talk.history.append(item)
        proceed(talk)
    items = chat_until(talk, 2).request.items
    assert new in items
    assert old not in items


def test_responses_reasoning_comes_back_without_a_store(start, stream):
    talk = start(SMALL, "responses", stream, store=False)
    talk.model.queue(Reply(calls=[Call("get_context_remaining")], reasoning="How much?"))
    turn = talk.say("Hi")
    assert not any(request.refused for request in turn.requests)
    assert turn.request.messages[-2].signature == turn.requests[0].answer.signature


def test_messages_takes_its_system_prompt_as_blocks(start):
    blocks = [
        {"type": "text", "text": "One."},
        {"type": "text", "text": "Two.", "cache_control": {"type": "ephemeral"}},
    ]
    request = proceed(start(SMALL, "messages", system=blocks)).request
    assert request.body["system"][:2] == blocks
    assert request.identity


def test_count_tokens_counts_the_window_and_records_nothing(start):
    talk = start(SMALL, "messages")
    chat_until(talk, 3, size=600)
    talk.add("user", "How large is this?")
    seen = len(talk.model.requests)
    counted = talk.post("/v1/messages/count_tokens", talk.body(max_tokens=None)).json()["input_tokens"]
    assert len(talk.model.requests) == seen
    assert counted == pytest.approx(talk.send().request.tokens, rel=0.2)
    check_promises(talk)


@pytest.mark.parametrize(
    ("api", "managed"),
    [
        ("responses", [{"type": "compaction", "compact_threshold": 3000}]),
        ("messages", {"edits": [{"type": "compact_20260112"}]}),
    ],
)
def test_the_providers_own_context_management_is_not_doubled(start, api, managed):
    talk = start(SMALL, api, window=100_000, context_management=managed)
    for turn in (talk.say(words(3000)), talk.say(words(3000))):
        assert [request.body for request in turn.requests] == [turn.sent.body]
