"""Forms that real providers send and take, which the scripted upstream does not model."""

import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import httpx2
import openai
import pytest

from tests.harness import Proxy, words

MODELS = {"small": {"context_window": 6000}, "large": {"context_window": 200_000}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        wire = self.server.wire
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        wire.seen.append(body)
        wire.headers.append(self.headers)
        answer = wire.script(body) if is_handoff(body) or not wire.queue else wire.queue.pop(0)
        status, kind, data = answer if isinstance(answer, tuple) else (200, None, answer)
        if isinstance(data, list):
            text = "".join(
                (f"event: {e['type']}\n" if "type" in e else "") + f"data: {json.dumps(e)}\n\n" for e in data
            )
        else:
            text = json.dumps(data)
        self.send_response(status)
        self.send_header(
            "content-type", kind or ("text/event-stream" if isinstance(data, list) else "application/json")
        )
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Wire:
    def __init__(self, url):
        self.url, self.key, self.seen, self.headers, self.queue = url, uuid.uuid4().hex, [], [], []
        self.script = lambda body: response([said("Fine.")]) if "input" in body else message([text("Fine.")])
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=self.key, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key=self.key, max_retries=0)

    def post(self, path, headers=None, **body):
        headers = {"authorization": f"Bearer {self.key}", **(headers or {})}
        return httpx2.post(
            f"{self.url}/v1{path}", json=body, headers=headers, trust_env=False, verify=False, timeout=60
        )

    def messages(self, history, model="small", **fields):
        reply = self.post("/messages", model=model, max_tokens=500, messages=history, **fields)
        assert reply.status_code == 200, reply.text
        history.append({"role": "assistant", "content": reply.json()["content"]})
        return reply

    def responses(self, history, model="small", **fields):
        reply = self.post("/responses", model=model, input=history, **fields)
        assert reply.status_code == 200, reply.text
        history += reply.json()["output"]
        return reply


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with Proxy(f"http://127.0.0.1:{server.server_port}/v1", tmp_path_factory.mktemp("p"), {"models": MODELS}) as proxy:
        yield server, proxy
    server.shutdown()


@pytest.fixture
def wire(rig):
    rig[0].wire = Wire(rig[1].url)
    return rig[0].wire


def is_handoff(body):
    return "<handoff_request>" in json.dumps(body)


def new(prefix):
    return f"{prefix}_{uuid.uuid4().hex}"


def user(content):
    return {"role": "user", "content": content}


def text(value, **more):
    return {"type": "text", "text": value, **more}


def use(name, **more):
    return {"type": "tool_use", "id": new("toolu"), "name": name, "input": {}, **more}


def result(call, content):
    return user([{"type": "tool_result", "tool_use_id": call["id"], "content": content}])


def message(blocks, prompt=0, usage=None, **more):
    stop = "tool_use" if blocks and blocks[-1]["type"] == "tool_use" else "end_turn"
    usage = {"input_tokens": prompt, "output_tokens": 20, **(usage or {})}
    return {"id": new("msg"), "type": "message", "role": "assistant", "model": "m", "content": blocks,
            "stop_reason": stop, "usage": usage, **more}  # fmt: skip


def said(value):
    part = {"type": "output_text", "text": value, "annotations": []}
    return {"type": "message", "id": new("msg"), "role": "assistant", "status": "completed", "content": [part]}


def call(name):
    return {"type": "function_call", "id": new("fc"), "call_id": new("call"), "name": name, "arguments": "{}"}


def thought():
    return {"type": "reasoning", "id": new("rs"), "summary": []}


def response(output, prompt=0, **more):
    return {"id": new("resp"), "object": "response", "status": "completed", "output": output,
            "usage": {"input_tokens": prompt, "output_tokens": 20}, **more}  # fmt: skip


def chunk(delta, finish=None, **more):
    choice = {"index": 0, "delta": delta, "finish_reason": finish, **more}
    return {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}


def hosted_shell():
    call_id, outcome = new("call"), {"type": "exit", "exit_code": 0}
    return [
        {"type": "shell_call", "id": new("sh"), "call_id": call_id, "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "id": new("sho"), "call_id": call_id,
         "output": [{"stdout": "a.txt", "stderr": "", "outcome": outcome}]},
    ]  # fmt: skip


def hosted_tool_search():
    both = {"call_id": None, "execution": "server", "status": "completed"}
    return [
        {"type": "tool_search_call", "id": new("tsc"), "arguments": {"paths": ["crm"]}, **both},
        {"type": "tool_search_output", "id": new("tso"), "tools": [], **both},
    ]


def server_search():
    search = {"type": "server_tool_use", "id": new("srvtoolu"), "name": "web_search", "input": {"query": "x"}}
    return search, {"type": "web_search_tool_result", "tool_use_id": search["id"], "content": []}


READ = [{"name": "read", "input_schema": {"type": "object"}}]


@pytest.mark.parametrize("iterations", [True, False])
def test_usage_summed_over_a_server_tool_loop_is_not_the_size_of_the_window(wire, iterations):
    history = [user(words(30_000))]
    turns = [{"type": "message", "input_tokens": 31_000, "output_tokens": 4}] * 6
    blocks = [block for _ in range(5) for block in server_search()]
    usage = {"server_tool_use": {"web_search_requests": 5}, **({"iterations": turns} if iterations else {})}
    wire.queue = [message([*blocks, text("Found.")], 186_000, usage)]
    wire.messages(history, "large")
    history.append(user("Thanks. And then?"))
    reply = wire.messages(history, "large")
    assert (reply.headers["x-transom-window"], reply.headers.get("x-transom-events")) == ("1", None)


def test_the_handoff_round_has_a_cache_marker_in_its_messages(wire):
    history = []
    for turn in range(12):
        marked = user([text(words(700, turn), cache_control={"type": "ephemeral"})])
        reply = wire.post("/messages", model="small", max_tokens=500, messages=[*history, marked])
        history += [user(words(700, turn)), {"role": "assistant", "content": reply.json()["content"]}]
    handoff = next(filter(is_handoff, wire.seen))
    assert "cache_control" in json.dumps(handoff["messages"])


@pytest.mark.parametrize("hosted", [hosted_shell, hosted_tool_search])
@pytest.mark.parametrize("chained", [False, True])
def test_a_reply_with_a_hosted_tools_output_is_recognised(wire, hosted, chained):
    history = [user("List the files.")]
    wire.queue = [response([call("get_context_remaining")]), response([*hosted(), said("One file.")])]
    first = wire.responses(history)
    if chained:
        second = wire.responses([user("Thanks.")], previous_response_id=first.json()["id"])
    else:
        second = wire.responses([*history, user("Thanks.")])
    assert second.headers["x-transom-conversation"] == first.headers["x-transom-conversation"]
    assert wire.seen[-1]["input"][: len(wire.seen[-2]["input"])] == wire.seen[-2]["input"]


def test_a_hidden_call_after_a_hosted_call_is_answered(wire):
    wire.queue = [response([*hosted_shell(), call("get_context_remaining")]), response([said("One file.")])]
    assert wire.responses([user("List the files.")]).json()["output"][-1]["type"] == "message"


def test_an_approval_request_beside_a_hidden_call_goes_to_the_client(wire):
    ask = {"type": "mcp_approval_request", "id": new("mcpr"), "name": "pay", "server_label": "s", "arguments": "{}"}
    wire.queue = [response([call("get_context_remaining"), ask])]
    wire.responses([user("Pay.")])
    assert len(wire.seen) == 1, "the approval request went upstream unanswered"


@pytest.mark.parametrize(
    "item",
    [
        {"type": "compaction_trigger"},
        {"type": "configuration_update", "reasoning": {"effort": "high"}},
        {"type": "item_reference", "id": "msg_elsewhere"},
        {"type": "something_new"},
    ],
    ids=lambda item: item["type"],
)
def test_the_clients_own_item_after_a_joined_reply_is_passed_on(wire, item):
    history = [user("Hi")]
    wire.queue = [response([call("get_context_remaining")])]
    wire.responses(history)
    wire.responses([*history, item, *([] if item["type"] == "compaction_trigger" else [user("Go on.")])])
    assert item in wire.seen[-1]["input"]


def test_replies_echoed_as_item_references_roll_over(wire):
    """Vercel's AI SDK does so unless `store` is false."""
    history = []
    for turn in range(12):
        history.append(user(words(700, turn)))
        reply = wire.post("/responses", model="small", input=history)
        history += [{"type": "item_reference", "id": item["id"]} for item in reply.json()["output"]]
    assert len(json.dumps(wire.seen[-1]["input"]).split()) < 6000


def test_a_stored_prompt_keeps_its_tools(wire):
    wire.responses([user("Hi")], prompt={"id": "pmpt_1"})
    assert "tools" not in wire.seen[0]


@pytest.mark.parametrize(
    "fields",
    [{"thread": {"type": "create"}}, {"thread": {"type": "continue", "previous_message_id": "msg_1"}},
     {"compaction": {"type": "summarize"}}],
    ids=["create", "continue", "compaction"],
)  # fmt: skip
def test_a_history_that_anthropic_holds_or_compacts_is_not_managed_twice(wire, fields):
    wire.messages([user("Hi")], **fields)
    assert "tools" not in wire.seen[0]


@pytest.mark.parametrize(
    ("path", "words_"),
    [("/responses", "Vector store with id 'vs_1' not found."), ("/responses", "Prompt with id 'pmpt_1' not found."),
     ("/responses", "The API deployment for this resource does not exist."), ("/messages", "File not found: file_1")],
)  # fmt: skip
def test_a_404_about_something_else_reaches_the_client_as_it_was(wire, path, words_):
    error = {"error": {"message": words_, "type": "invalid_request_error"}}
    wire.queue = [(404, None, error)]
    field = "input" if path == "/responses" else "messages"
    assert wire.post(path, model="small", max_tokens=9, **{field: [user("Hi")]}).json() == error


def test_a_rollover_keeps_a_server_tools_call_with_its_result(wire):
    """Called beside a client's tool, a server tool runs on the next request, and its result opens the next reply."""
    (search, found), read = server_search(), use("read")
    history = [user("Search.")]
    wire.queue = [message([text(words(3500)), search, read]), message([found, text("Found.")])]
    wire.messages(history, tools=READ)
    history.append(result(read, words(1000)))
    wire.messages(history, tools=READ)
    history.append(user(words(600)))
    assert wire.messages(history, tools=READ).headers["x-transom-window"] == "2"
    assert json.dumps(wire.seen[-1]).count(search["id"]) in (0, 2)


def test_a_hidden_round_stays_in_its_container(wire):
    container = {"id": "container_1", "expires_at": "2027-01-03T00:00:00Z"}
    run = {"type": "server_tool_use", "id": new("srvtoolu"), "name": "bash_code_execution", "input": {}}
    done = {"type": "bash_code_execution_tool_result", "tool_use_id": run["id"], "content": {}}
    wire.queue = [message([run, done, use("get_context_remaining")], container=container)]
    wire.messages([user("Write a file, then read it.")])
    assert wire.seen[1].get("container") == "container_1"


def test_a_reminder_is_not_mixed_with_tool_references(wire):
    history, search = [user("Write.")], use("read")
    wire.queue = [message([text(words(3000))]), message([search], 4300)]
    wire.messages(history, tools=READ)
    history.append(user("Search."))
    wire.messages(history, tools=READ)
    history.append(result(search, [{"type": "tool_reference", "tool_name": "read"}]))
    assert "reminder" in wire.messages(history, tools=READ).headers["x-transom-events"]
    assert {block["type"] for block in wire.seen[-1]["messages"][4]["content"][0]["content"]} == {"tool_reference"}


def test_a_block_that_is_left_out_gives_up_its_index(wire):
    def block(index, start, delta=None, **stop):
        deltas = [{"type": "content_block_delta", "index": index, "delta": delta}] if delta else []
        opening = {"type": "content_block_start", "index": index, "content_block": start}
        return [opening, *deltas, {"type": "content_block_stop", "index": index, **stop}]

    wire.queue = [[
        {"type": "message_start", "message": message([], 500)},
        *block(0, use("read"), {"type": "input_json_delta", "partial_json": '{"pa'}, incomplete=True),
        *block(0, {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}),
        *block(1, text(""), {"type": "text_delta", "text": "Hello."}),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 5}},
        {"type": "message_stop"},
    ]] * 2  # fmt: skip
    for headers in ({"x-transom": "off"}, {}):
        options = {"model": "small", "max_tokens": 99, "messages": [user("Hi")], "extra_headers": headers}
        with wire.anthropic.beta.messages.stream(**options) as stream:
            assert stream.get_final_message().content[-1].text == "Hello."


def test_a_last_chunk_with_text_and_a_finish_gives_its_other_fields_once(wire):
    wire.queue = [
        [chunk({"role": "assistant", "content": "A"}, token_ids=[1]), chunk({"content": "B"}, "length", token_ids=[2])]
    ]
    chunks = wire.openai.chat.completions.create(model="small", messages=[user("Hi")], stream=True)
    assert [n for one in chunks for n in getattr(one.choices[0], "token_ids", ())] == [1, 2]


def test_the_logprobs_on_a_finish_with_no_text_arrive(wire):
    def scored(token):
        return {"content": [{"token": token, "logprob": -1.0, "bytes": None, "top_logprobs": []}]}

    wire.queue = [[chunk({"role": "assistant", "content": "A"}, logprobs=scored("A")),
                   chunk({"content": ""}, "stop", logprobs=scored("</s>"))]]  # fmt: skip
    chunks = wire.openai.chat.completions.create(model="small", messages=[user("Hi")], stream=True, logprobs=True)
    assert [t.token for one in chunks if (p := one.choices[0].logprobs) for t in p.content] == ["A", "</s>"]


def test_a_stream_under_another_content_type_is_read(wire):
    wire.queue = [(200, "text/plain", [chunk({"role": "assistant", "content": "A"}), chunk({}, "stop")])] * 2
    for headers in ({"x-transom": "off"}, {}):
        chunks = wire.openai.chat.completions.create(
            model="small", messages=[user("Hi")], stream=True, extra_headers=headers
        )
        assert "".join(one.choices[0].delta.content or "" for one in chunks) == "A"


def test_a_chain_goes_on_after_a_response_that_is_only_reasoning(wire):
    def script(body):
        kinds = [item.get("type") for item in body["input"]]
        if "reasoning" in kinds and kinds[kinds.index("reasoning") + 1] is None:
            words_ = "Item 'rs_1' of type 'reasoning' was provided without its required following item."
            return 400, None, {"error": {"message": words_}}
        return response([said("Fine.")])

    wire.script, wire.queue = script, [response([thought()], status="incomplete")]
    first = wire.responses([user("Think hard.")], max_output_tokens=50)
    wire.responses([user("Go on.")], previous_response_id=first.json()["id"])


@pytest.mark.parametrize("kind", ["apply_patch_call", "mcp_call"])
def test_a_large_item_of_a_built_in_tool_is_cut_in_the_tail(wire, kind):
    def script(body):
        if len(json.dumps(body).split()) > 6000:
            error = {
                "message": "Your input exceeds the context window of this model.",
                "code": "context_length_exceeded",
            }
            return 400, None, {"error": error}
        return response([said("Fine.")])

    if kind == "mcp_call":
        items = [{"type": kind, "id": "mcp_1", "name": "f", "arguments": "{}", "output": words(4500)}, said("Read.")]
        after = [user(words(1500))]
    else:
        operation = {"type": "create_file", "path": "a", "diff": words(4500)}
        items = [{"type": kind, "id": "apc_1", "call_id": new("call"), "status": "completed", "operation": operation}]
        after = [{"type": f"{kind}_output", "call_id": items[0]["call_id"], "status": "completed"}, user(words(1500))]
    history = [user("Go.")]
    wire.script, wire.queue = script, [response(items, 500, usage={"input_tokens": 500, "output_tokens": 4500})]
    wire.responses(history)
    wire.responses(history + after)


def test_dropping_reasoning_leaves_no_hosted_call_that_needs_it(wire):
    history = [user("Search.")]
    search = {"type": "web_search_call", "id": new("ws"), "status": "completed", "action": {"type": "search"}}
    wire.queue = [
        response([call("get_context_remaining")]),
        response([thought(), search, thought(), said("It is red."), call("read")]),
    ]
    wire.responses(history)
    history[-2]["content"][0]["text"] = "It is blue."
    wire.responses([*history, {"type": "function_call_output", "call_id": history[-1]["call_id"], "output": "x"}])
    sent = wire.seen[-1]["input"]
    assert search["id"] not in json.dumps(sent) or any(item.get("type") == "reasoning" for item in sent)


def test_a_spoken_reply_after_a_hidden_round_keeps_its_audio_id(wire):
    def completion(**said_):
        return {
            "id": "c",
            "choices": [
                {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": None, **said_}}
            ],
        }

    hidden = {"id": new("call"), "type": "function", "function": {"name": "get_context_remaining", "arguments": "{}"}}
    audio = {"id": "audio_1", "data": "AAAA", "transcript": "Hello.", "expires_at": 1}
    wire.queue = [completion(tool_calls=[hidden]), completion(audio=audio), completion(content="x")]
    fields = {
        "model": "small",
        "audio": {"voice": "alloy", "format": "wav"},
        "tools": [{"type": "function", "function": {"name": "read"}}],
    }
    wire.post("/chat/completions", messages=[user("Hi")], **fields)
    wire.post(
        "/chat/completions",
        messages=[user("Hi"), {"role": "assistant", "audio": {"id": "audio_1"}}, user("And?")],
        **fields,
    )
    assert "audio_1" in json.dumps(wire.seen[-1])


def test_each_round_has_an_idempotency_key_of_its_own(wire):
    wire.queue = [response([call("get_context_remaining")])]
    wire.post("/responses", {"idempotency-key": "k1"}, model="small", input="Hi")
    assert len({headers["idempotency-key"] for headers in wire.headers}) == 2


@pytest.mark.parametrize(
    "item",
    [{"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "late_tool"}]},
     {"type": "configuration_update", "tools": [{"type": "function", "name": "late_tool"}]}],
    ids=lambda item: item["type"],
)  # fmt: skip
def test_tools_added_in_mid_conversation_outlive_a_rollover(wire, item):
    history = []
    for turn in range(10):
        history += [*([item] if turn == 1 else []), user(words(700, turn))]
        reply = wire.responses(history)
    assert reply.headers["x-transom-window"] != "1"
    assert item in wire.seen[-1]["input"]


def test_a_chain_sends_no_output_only_fields_back(wire):
    image = {
        "type": "image_generation_call",
        "id": new("ig"),
        "status": "completed",
        "result": "AAAA",
        "action": "generate",
    }
    wire.queue = [response([image, said("Here.")])]
    first = wire.responses([user("Draw a fox.")])
    wire.responses([user("Now in red.")], previous_response_id=first.json()["id"])
    assert not any("action" in item for item in wire.seen[-1]["input"])


def test_a_cut_reply_keeps_the_fields_of_its_part(wire):
    """`annotations` is required by the SDK's input type, which vLLM validates with."""
    history = [user("Write.")]
    wire.queue = [response([said(words(4500))])]
    wire.responses(history)
    wire.responses([*history, user(words(800))])
    part = next(item for item in wire.seen[-1]["input"] if item.get("role") == "assistant")["content"][0]
    assert "annotations" in part


def test_a_rollover_leaves_no_citation_of_a_search_result_that_is_gone(wire):
    search, found = server_search()
    cite = {"type": "web_search_result_location", "url": "u", "title": "t", "encrypted_index": "e", "cited_text": "c"}
    history = [user("Search.")]
    wire.queue = [message([search, found, text(words(3900))]), message([text("As I found.", citations=[cite])])]
    for more in (600, 600):
        wire.messages(history)
        history.append(user(words(more)))
    assert wire.messages(history).headers["x-transom-window"] == "2"
    sent = json.dumps(wire.seen[-1])
    assert "encrypted_index" not in sent or "web_search_tool_result" in sent


def test_a_field_with_an_empty_name_after_a_known_history(wire):
    history = [user(words(1500))]
    wire.responses(list(history))
    wire.responses(history, **{"": 1})


def test_a_field_given_twice_does_not_reach_a_later_request(wire):
    body = json.dumps({"model": "small", "instructions": "Mine.", "input": [user(words(1500, 77))]})
    for key, sent in (("one", body[:-1] + ', "instructions": "Other."}'), ("two", body)):
        headers = {"authorization": f"Bearer {key}"}
        httpx2.post(f"{wire.url}/v1/responses", content=sent, headers=headers, trust_env=False, verify=False)
    assert wire.seen[-1]["instructions"].startswith("Mine.")
