"""Providers' own tools, limits on tools, and counting: what a request may use beside messages and functions."""

import base64
import json

import pytest

from tests.harness import Error, Raw, Reply, calls, check_fits, profile, words
from tests.harness.checks import OWN_TOOLS
from tests.harness.moves import chat_until, use
from tests.plain import asking, call

SMALL, LARGE = profile(context_window=8000), profile(context_window=200_000)
BUDGETED = profile(context_window=100_000, auto_compact_limit=6000)
FETCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_fetch", "input": {}}


def with_blocks(model, reply, *blocks, **fields):
    def answer(request):
        whole = model.whole(request, model.complete(request, reply))
        return Raw([json.dumps({**whole, "content": [*whole["content"], *blocks], **fields})], "application/json")

    return answer


def fetched(document):
    return {"type": "web_fetch_tool_result", "tool_use_id": FETCH["id"], "content": document}


def test_a_fetched_pdf_counts_by_its_pages(start):
    pdf = b"%PDF-1.4\n" + b"<< /Type /Page >>\n" * 10 + bytes(400_000)
    source = {"type": "base64", "media_type": "application/pdf", "data": base64.b64encode(pdf).decode()}
    page = {"type": "web_fetch_result", "url": "https://a.test", "content": {"type": "document", "source": source}}
    talk = start(LARGE, "messages")
    talk.model.queue(with_blocks(talk.model, Reply("I have read it."), FETCH, fetched(page)))
    turn = talk.say("Read it.")
    assert 150_000 < turn.left < 160_000


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_allow_transoms_too(start, api, mode):
    def allowed(request):
        choice = request.body["tool_choice"].get("allowed_tools", request.body["tool_choice"])
        return choice["mode"], [tool.get("function", tool)["name"] for tool in choice["tools"]]

    read = {"type": "function", **({"function": {"name": "read"}} if api == "chat" else {"name": "read"})}
    choice = {"mode": mode, "tools": [read]}
    choice = {"type": "allowed_tools", **({"allowed_tools": choice} if api == "chat" else choice)}
    talk = start(SMALL, api, tools=["read", "write"], tool_choice=choice)
    assert "tokens left" in use(talk, "get_context_remaining")
    chat_until(talk, 2, size=700)
    assert any(request.asks_for_handoff for request in talk.model.requests)
    for request in talk.model.requests:
        assert allowed(request) == ("auto" if request.asks_for_handoff else mode, ["read", *OWN_TOOLS])


MCP = {"type": "mcp", "server_label": "shop", "server_url": "https://a.test", "require_approval": "never"}
HOSTED = [
    ("chat", {"tools": ["read", MCP]}),
    ("responses", {"tools": ["read", MCP]}),
    ("responses", {"tools": ["read"], "prompt": {"id": "pmpt_1"}}),
    ("messages", {"tools": ["read", {"type": "code_execution_20250825", "name": "code_execution"}]}),
    ("messages", {"mcp_servers": [{"type": "url", "name": "shop", "url": "https://a.test"}]}),
]


def asks_at_a_rollover(talk):
    talk.say("Hello")
    talk.headers["x-transom"] = "rollover"
    assert "handoff-failed" not in talk.say("Go on.").events
    return talk.asks


@pytest.mark.parametrize(("api", "fields"), HOSTED)
def test_a_hosted_tool_cannot_run_in_the_ask(start, api, fields):
    talk = start(SMALL, api, **fields)
    [ask] = asks_at_a_rollover(talk)
    assert ask.body["tool_choice"] in ("none", {"type": "none"})
    assert all(turn.request.tools == ask.tools and "tool_choice" not in turn.request.body for turn in talk.turns)


def update(how, definition):
    return {"type": "configuration_update", "tools": {how: [{"definition": definition}]}}


def addition(definition):
    block = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}}
    return {"role": "system", "content": [block]}


@pytest.mark.parametrize(
    ("api", "item", "is_hosted"),
    [
        ("responses", update("add", MCP), True),
        ("responses", update("replace", MCP), True),
        ("responses", update("add", {"type": "function", "name": "a"}), False),
        ("messages", addition({"type": "code_execution_20250825", "name": "code_execution"}), True),
        ("messages", addition({"name": "a", "input_schema": {"type": "object"}}), False),
    ],
)
def test_a_hosted_tool_that_was_added_in_mid_conversation_cannot_run_in_the_ask(start, api, item, is_hosted):
    talk = start(SMALL, api, tools=["read"], headers={"anthropic-beta": "mid-conversation-system-2026-04-07"})
    talk.add("user", "You have a new tool.")
    talk.history.append(item)
    talk.send()
    [ask] = asks_at_a_rollover(talk)
    assert item in ask.items
    assert (ask.body.get("tool_choice") in ("none", {"type": "none"})) == is_hosted


@pytest.mark.parametrize("others", [[], ["read"]])
def test_an_upstream_that_takes_no_tool_choice_is_asked_without_the_hosted_tools(start, others):
    talk = start(SMALL, "responses", tools=[*others, MCP])
    refusal = Error(400, "Invalid tool_choice: only 'auto' is supported.")
    talk.model.handoff = lambda ask: refusal if "tool_choice" in ask.body else "Half of the work is done."
    assert asks_at_a_rollover(talk)[-1].tools == [*others, *OWN_TOOLS]


def test_tools_that_the_client_runs_leave_the_ask_its_cache(start):
    [ask] = asks_at_a_rollover(start(SMALL, "messages", tools=["read", {"type": "bash_20250124", "name": "bash"}]))
    assert "tool_choice" not in ask.body


def closes_an_open_call(request):
    """Anthropic's rule: after a call of a server tool that has no result yet, a user message holds only results."""
    waiting = set()
    for item in request.items:
        blocks = item["content"] if isinstance(item["content"], list) else [{"type": "text"}]
        if waiting and item["role"] == "user" and any(block["type"] != "tool_result" for block in blocks):
            return True
        waiting |= {block["id"] for block in blocks if block["type"] == "server_tool_use"}
        waiting -= {block.get("tool_use_id") for block in blocks}
    return False


@pytest.mark.parametrize("size", [1100, 2000, 2600], ids=["reminder", "fallback", "rollover"])
@pytest.mark.parametrize("paused", [True, False], ids=["pause_turn", "beside a client's call"])
def test_no_text_follows_an_open_server_call(start, paused, size):
    talk = start(BUDGETED, "messages", tools=["read"])
    for n in range(6):
        talk.say(words(600, seed=n))
    reply = Reply(words(size)) if paused else Reply(words(size), calls("read", path="a").calls)
    talk.model.queue(with_blocks(talk.model, reply, FETCH, **({"stop_reason": "pause_turn"} if paused else {})))
    talk.say("Fetch the page.")
    talk.model.queue(with_blocks(talk.model, Reply("Here it is."), fetched({})))
    turn = talk.send() if paused else talk.give("Done.")
    assert turn.window == 1 + (size == 2600) and "handoff-failed" not in turn.events
    assert FETCH in turn.request.items[-1 if paused else -2]["content"]
    assert not any(map(closes_an_open_call, talk.model.requests))


def test_a_part_of_a_request_is_counted_as_it_is(start, proxy, server):
    talk = start(SMALL, "messages")
    talk.say("Hello")
    for part in ({}, {"system": words(300)}, {"tools": [{"name": "read", "input_schema": {"type": "object"}}]}):
        body = asking("messages", SMALL.name, "foo", **part)
        off, on = (
            call(proxy, "/v1/messages/count_tokens", body, talk.model.key, headers).json()
            for headers in ({"x-transom": "off"}, {})
        )
        assert on == off


def no_tools_with_reasoning(request):
    if request.api == "chat" and request.tools and request.body.get("reasoning_effort") != "none":
        return Error(
            400,
            "Function tools with reasoning_effort are not supported for gpt-5.6 in /v1/chat/completions. "
            "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
        )
    return "Hello."


def test_a_refusal_of_tools_is_paid_once_for_each_form_of_request(start):
    model = start(SMALL).model
    model.script = no_tools_with_reasoning
    turns = [start(SMALL, model=model).say(f"Question {n}") for n in range(3)]
    assert [len(turn.requests) for turn in turns] == [2, 1, 1]
    assert start(SMALL, model=model, reasoning_effort="none").say("Another").request.tools == OWN_TOOLS
    assert start(SMALL, "responses", model=model).say("A third").request.tools == OWN_TOOLS
    assert start(SMALL).say("Another tenant's").request.tools == OWN_TOOLS
    check_fits(model.requests)


def test_a_call_that_the_server_could_not_parse_teaches_nothing(start):
    model = start(SMALL).model
    model.queue(Error(500, "Failed to parse tool call arguments as JSON"))
    assert not start(SMALL, model=model).say("One").request.tools
    assert start(SMALL, model=model).say("Two").request.tools == OWN_TOOLS
