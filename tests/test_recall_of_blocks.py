"""Text in documents and in the work of a provider's own tools is recalled, searched and read back like any other."""

import base64
import json

import pytest

from tests.harness import Call, Raw, Reply
from tests.harness.moves import use
from tests.test_recall import ASK_GATE, GATE, SMALL, has, recalled, tell

TEXT = {"type": "text", "text": GATE}
DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": GATE}}
SEARCH_RESULT = {"type": "search_result", "source": "https://a.test", "title": "Gates", "content": [TEXT]}
PRINTED = {"type": "bash_code_execution_result", "stdout": GATE}
BYTES = base64.b64encode(bytes(range(256))).decode()


def result_of(kind, content):
    use = {"type": "server_tool_use", "id": "srvtoolu_1", "name": kind, "input": {}}
    return [use, {"type": f"{kind}_tool_result", "tool_use_id": use["id"], "content": content}]


IN_A_REPLY = {
    "mcp_tool_result": ("messages", result_of("mcp", [TEXT])),
    "code execution": (
        "messages",
        result_of("bash_code_execution", PRINTED),
    ),
    "web fetch": ("messages", result_of("web_fetch", {"type": "web_fetch_result", "content": DOCUMENT})),
    "mcp_call": ("responses", [{"type": "mcp_call", "id": "mcp_1", "name": "get", "arguments": "{}", "output": GATE}]),
    "file_search_call": ("responses", [{"type": "file_search_call", "id": "fs_1", "results": [{"text": GATE}]}]),
    "code_interpreter_call": (
        "responses",
        [{"type": "code_interpreter_call", "id": "ci_1", "code": "1", "outputs": [{"type": "logs", "logs": GATE}]}],
    ),
    "program_output": (
        "responses",
        [
            {"type": "program", "id": "pr_1", "call_id": "call_1", "code": "text(1)"},
            {"type": "program_output", "id": "po_1", "call_id": "call_1", "result": GATE},
        ],
    ),
}


def reply_after(talk, blocks):
    """Has the model give a reply that begins with these blocks or items."""
    model, field = talk.model, "content" if talk.api == "messages" else "output"

    def answer(request):
        whole = model.whole(request, model.complete(request, Reply("I have looked.")))
        return Raw([json.dumps({**whole, field: [*blocks, *whole[field]]})], "application/json")

    model.queue(answer)
    talk.say("Have a look.")


def check_found(talk, speaker):
    tell(talk)
    [passage] = [one for one in recalled(talk.say(ASK_GATE)) if GATE in one]
    message_id, _, rest = passage.partition(" ")
    assert rest.partition(":")[0].endswith(speaker)
    hits = use(talk, "context_history", query="4821").splitlines()
    assert any(hit.startswith(f"{message_id} ") and GATE in hit for hit in hits)
    assert GATE in use(talk, "context_history", id=message_id)


# The SDK knows some of these blocks only on its beta routes.
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize("kind", IN_A_REPLY)
def test_what_a_providers_tool_found(start, kind):
    api, blocks = IN_A_REPLY[kind]
    talk = start(SMALL, api)
    reply_after(talk, blocks)
    check_found(talk, "tool")


@pytest.mark.parametrize(
    "block",
    [DOCUMENT, {"type": "document", "source": {"type": "content", "content": [TEXT]}}, SEARCH_RESULT],
    ids=["document", "document of blocks", "search_result"],
)
def test_what_the_user_attached(start, block):
    talk = start(SMALL, "messages")
    talk.say("Hello.")
    talk.say([block, {"type": "text", "text": "Keep this."}])
    check_found(talk, "user and attachment")


def test_a_block_in_a_tool_result(start):
    talk = start(SMALL, "messages", tools=["read"])
    talk.model.queue(Reply(calls=[Call("read")]))
    talk.say("Read it.")
    talk.give([SEARCH_RESULT])
    check_found(talk, "tool")


def test_bytes_and_reasoning_are_no_text(start):
    talk = start(SMALL, "responses")
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": GATE}]}
    reply_after(talk, [thought, {"type": "image_generation_call", "id": "ig_1", "result": BYTES}])
    for query in "4821", BYTES[40:60]:
        assert use(talk, "context_history", query=query).startswith("Nothing matches")


def test_tenants_whose_histories_differ_only_in_such_a_block_each_get_their_own(start):
    for code in "4821", "7733":
        talk = start(SMALL, "responses")
        fact = GATE.replace("4821", code)
        reply_after(talk, [{"type": "file_search_call", "id": "fs_1", "results": [{"text": fact}]}])
        assert has(tell(talk).say(ASK_GATE), fact)
