"""One local server that speaks Anthropic's, Gemini's, Vertex's and Bedrock's own formats, and plain chat completions.

Its model is scripted. It signs its reasoning, and refuses a signature that is wrong, or missing from an open tool
exchange. Claude's signatures are bound to the system prompt, the tools and every earlier message.
"""

import asyncio
import base64
import hashlib
import itertools
import json
import struct
import threading
import zlib
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web

KEY = "operator-key-0123456789"
GOOGLE_TOKEN = "google-access-token"
GOOGLE_ACCOUNT = "transom@project.test"
AWS_KEY_ID = "AKIDUMMY0123456789"


@dataclass
class Reply:
    text: str = ""
    calls: list = field(default_factory=list)
    """Each is a name and its arguments."""
    ending: str = "finish"
    """A stream may instead "hang", be "cut" or end in an "error" after its text, or be an error "at once"."""


@dataclass
class Refusal(Exception):
    status: int
    message: str


@dataclass
class Message:
    role: str
    text: str = ""
    calls: list = field(default_factory=list)
    results: list = field(default_factory=list)
    thought: str = ""
    signature: str | None = None


@dataclass
class Seen:
    """A request, in the same terms for every provider."""

    path: str
    headers: dict
    body: dict
    system: str
    tools: list
    messages: list
    thinking: bool

    @property
    def text(self):
        return "\n".join([self.system, *(part for m in self.messages for part in (m.text, *m.results))])

    @property
    def asks_for_handoff(self):
        return "<handoff_request>" in self.text

    @property
    def tokens(self):
        return len(self.text) // 4 + 50 * len(self.tools) + 1


@dataclass
class Answer:
    text: str
    calls: list
    """Each is an id, a name and its arguments."""
    thought: str
    signature: str
    tokens: int


def sign(*parts):
    return base64.b64encode(hashlib.sha256(json.dumps(parts).encode()).digest()).decode()


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]] if text else []


def sse(value):
    name = f"event: {value['type']}\n" if "type" in value else ""
    return f"{name}data: {json.dumps(value)}\n\n".encode()


def aws_frame(name, value, kind="event"):
    fields = {f":{kind}-type": name, ":content-type": "application/json", ":message-type": kind}
    headers = b"".join(
        bytes([len(key)]) + key.encode() + struct.pack(">BH", 7, len(text)) + text.encode()
        for key, text in fields.items()
    )
    payload = json.dumps(value).encode()
    frame = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


def text_of(content):
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or [])


class Anthropic:
    content_type = "text/event-stream"
    overflow = "prompt is too long: {tokens} tokens > {window} maximum"

    def authorised(self, headers):
        return headers.get("x-api-key") == KEY

    def streams(self, seen):
        return seen.body.get("stream")

    def read(self, body):
        messages = []
        for message in body["messages"]:
            blocks = message["content"] if isinstance(message["content"], list) else []
            thinking = next((block for block in blocks if block["type"] == "thinking"), {})
            calls = [block["name"] for block in blocks if block["type"] == "tool_use"]
            results = [text_of(block["content"]) for block in blocks if block["type"] == "tool_result"]
            said = (text_of(message["content"]), calls, results)
            messages.append(Message(message["role"], *said, thinking.get("thinking", ""), thinking.get("signature")))
        tools = [tool["name"] for tool in body.get("tools", [])]
        return text_of(body.get("system")), tools, messages, "thinking" in body

    def signature(self, seen, index, thought):
        prefix = [(m.role, m.text, m.calls, m.results) for m in seen.messages[:index]]
        return sign(seen.system, seen.tools, prefix, thought)

    def check(self, seen):
        for index, message in enumerate(seen.messages):
            if message.signature not in (None, self.signature(seen, index, message.thought)):
                raise Refusal(400, f"messages.{index}.content.0: Invalid `signature` in `thinking` block")
        if seen.thinking and seen.messages[-1].results and seen.messages[-2].signature is None:
            raise Refusal(
                400,
                f"messages.{len(seen.messages) - 2}.content.0.type: Expected `thinking` or `redacted_thinking`, but "
                "found `tool_use`. When `thinking` is enabled, a final `assistant` message must start with a thinking "
                "block.",
            )

    def error(self, refusal):
        kind = "overloaded_error" if refusal.status == 529 else "invalid_request_error"
        return {"type": "error", "error": {"type": kind, "message": refusal.message}}

    def error_event(self, refusal):
        return sse(self.error(refusal))

    def whole(self, answer):
        content = [{"type": "thinking", "thinking": answer.thought, "signature": answer.signature}] * bool(
            answer.thought
        )
        content += [{"type": "text", "text": answer.text}] * bool(answer.text)
        content += [{"type": "tool_use", "id": f"toolu_{i}", "name": n, "input": a} for i, n, a in answer.calls]
        return {
            "id": f"msg_{answer.tokens}",
            "type": "message",
            "role": "assistant",
            "model": "claude-sonnet-4-5",
            "content": content,
            "stop_reason": "tool_use" if answer.calls else "end_turn",
            "stop_sequence": None,
            "usage": {"input_tokens": answer.tokens, "output_tokens": 7},
        }

    def events(self, answer):
        whole = self.whole(answer)
        usage = {"input_tokens": answer.tokens, "output_tokens": 1}
        yield {"type": "message_start", "message": whole | {"content": [], "stop_reason": None, "usage": usage}}
        for index, block in enumerate(whole["content"]):
            if block["type"] == "thinking":
                empty = {"thinking": "", "signature": ""}
                deltas = [{"type": "thinking_delta", "thinking": half} for half in halves(block["thinking"])]
                deltas.append({"type": "signature_delta", "signature": block["signature"]})
            elif block["type"] == "text":
                empty, deltas = {"text": ""}, [{"type": "text_delta", "text": half} for half in halves(block["text"])]
            else:
                parts = halves(json.dumps(block["input"]))
                empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": half} for half in parts]
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": {"output_tokens": 7}}
        yield {"type": "message_stop"}

    def stream(self, answer):
        """The frames before the finish, and those of the finish."""
        frames = [self.frame(event) for event in self.events(answer)]
        return frames[:-2], frames[-2:]

    def frame(self, event):
        return sse(event)


class VertexClaude(Anthropic):
    def authorised(self, headers):
        """Google takes an access token, or a JWT that the service account made itself."""
        token = headers.get("authorization", "").removeprefix("Bearer ")
        claims = token.split(".")[1] if token.count(".") == 2 else ""
        return token == GOOGLE_TOKEN or GOOGLE_ACCOUNT.encode() in base64.urlsafe_b64decode(claims + "==")


class BedrockInvoke(Anthropic):
    content_type = "application/vnd.amazon.eventstream"
    overflow = "Input is too long for requested model."

    def authorised(self, headers):
        return headers.get("authorization", "").startswith(f"AWS4-HMAC-SHA256 Credential={AWS_KEY_ID}/")

    def streams(self, seen):
        return seen.path.endswith("-stream")

    def error(self, refusal):
        return {"message": refusal.message}

    def error_event(self, refusal):
        return aws_frame("serviceUnavailableException", self.error(refusal), "exception")

    def frame(self, event):
        return aws_frame("chunk", {"bytes": base64.b64encode(json.dumps(event).encode()).decode()})


class BedrockConverse(BedrockInvoke):
    def read(self, body):
        messages = []
        for message in body["messages"]:
            blocks = message["content"]
            thinking = next((b["reasoningContent"]["reasoningText"] for b in blocks if "reasoningContent" in b), {})
            calls = [block["toolUse"]["name"] for block in blocks if "toolUse" in block]
            results = [text_of(block["toolResult"]["content"]) for block in blocks if "toolResult" in block]
            said = (text_of(blocks), calls, results)
            messages.append(Message(message["role"], *said, thinking.get("text", ""), thinking.get("signature")))
        tools = [tool["toolSpec"]["name"] for tool in body.get("toolConfig", {}).get("tools", []) if "toolSpec" in tool]
        return text_of(body.get("system")), tools, messages, "thinking" in body.get("additionalModelRequestFields", {})

    def whole(self, answer):
        reasoning = {"reasoningText": {"text": answer.thought, "signature": answer.signature}}
        content = [{"reasoningContent": reasoning}] * bool(answer.thought) + [{"text": answer.text}] * bool(answer.text)
        content += [{"toolUse": {"toolUseId": f"tooluse_{i}", "name": n, "input": a}} for i, n, a in answer.calls]
        return {
            "output": {"message": {"role": "assistant", "content": content}},
            "stopReason": "tool_use" if answer.calls else "end_turn",
            "usage": {"inputTokens": answer.tokens, "outputTokens": 7, "totalTokens": answer.tokens + 7},
            "metrics": {"latencyMs": 1},
        }

    def events(self, answer):
        whole = self.whole(answer)
        yield "messageStart", {"role": "assistant"}
        for index, block in enumerate(whole["output"]["message"]["content"]):
            at = {"contentBlockIndex": index}
            if "reasoningContent" in block:
                deltas = [{"reasoningContent": {"text": half}} for half in halves(answer.thought)]
                deltas.append({"reasoningContent": {"signature": answer.signature}})
            elif "text" in block:
                deltas = [{"text": half} for half in halves(answer.text)]
            else:
                use = block["toolUse"]
                deltas = [{"toolUse": {"input": half}} for half in halves(json.dumps(use.pop("input")))]
                yield "contentBlockStart", at | {"start": {"toolUse": use}}
            yield from (("contentBlockDelta", at | {"delta": delta}) for delta in deltas)
            yield "contentBlockStop", at
        yield "messageStop", {"stopReason": whole["stopReason"]}
        yield "metadata", {"usage": whole["usage"], "metrics": whole["metrics"]}

    def frame(self, event):
        return aws_frame(*event)


class Gemini:
    content_type = "text/event-stream"
    overflow = "The input token count ({tokens}) exceeds the maximum number of tokens allowed ({window})."

    def authorised(self, headers):
        return headers.get("x-goog-api-key") == KEY

    def streams(self, seen):
        return seen.path.endswith(":streamGenerateContent")

    def read(self, body):
        # Google takes each name in either spelling.
        def each(parts, *names):
            return [part[name] for part in parts for name in names if name in part]

        messages = []
        for content in body["contents"]:
            parts = content["parts"]
            calling = [part for part in parts if each([part], "functionCall", "function_call")]
            calls = [call["name"] for call in each(parts, "functionCall", "function_call")]
            results = [json.dumps(part["response"]) for part in each(parts, "functionResponse", "function_response")]
            text = text_of([part for part in parts if not part.get("thought")])
            role = "assistant" if content.get("role") == "model" else "user"
            signature = calling[0].get("thoughtSignature") if calling else None
            messages.append(Message(role, text, calls, results, signature=signature))
        system = "".join(text_of(part["parts"]) for part in each([body], "systemInstruction", "system_instruction"))
        declared = each(body.get("tools", []), "functionDeclarations", "function_declarations")
        return system, [tool["name"] for tools in declared for tool in tools], messages, True

    def signature(self, seen, index, thought):
        return base64.b64encode(f"{thought}:{sign(thought)}".encode()).decode()

    def check(self, seen):
        turn = max(index for index, m in enumerate(seen.messages) if m.role == "user" and not m.results)
        for message in seen.messages[turn:]:
            if message.calls and message.signature is None:
                raise Refusal(400, "Function call is missing a thought_signature in functionCall parts.")
            if message.calls:
                thought = base64.b64decode(message.signature).decode(errors="replace").partition(":")[0]
                if message.signature != self.signature(seen, 0, thought):
                    raise Refusal(400, "Corrupted thought signature.")

    def error(self, refusal):
        return {"error": {"code": refusal.status, "message": refusal.message, "status": "INVALID_ARGUMENT"}}

    def error_event(self, refusal):
        return sse(self.error(refusal))

    def chunk(self, answer, parts, **finish):
        return {
            "candidates": [{"content": {"role": "model", "parts": parts}, "index": 0, **finish}],
            "usageMetadata": {
                "promptTokenCount": answer.tokens,
                "candidatesTokenCount": 7,
                "totalTokenCount": answer.tokens + 7,
            },
            "responseId": f"r{answer.tokens}",
        }

    def call_parts(self, answer):
        parts = [{"functionCall": {"name": name, "args": arguments}} for _, name, arguments in answer.calls]
        return [part | {"thoughtSignature": answer.signature} for part in parts[:1]] + parts[1:]

    def whole(self, answer):
        parts = [{"text": answer.text}] * bool(answer.text) + self.call_parts(answer)
        return self.chunk(answer, parts, finishReason="STOP")

    def stream(self, answer):
        parts = [{"text": half} for half in halves(answer.text)] + self.call_parts(answer)
        finish = self.chunk(answer, [{"text": ""}], finishReason="STOP")
        return [sse(self.chunk(answer, [part])) for part in parts], [sse(finish)]


class VertexGemini(Gemini):
    authorised = VertexClaude.authorised


class Chat:
    content_type = "text/event-stream"
    overflow = "This model's maximum context length is {window} tokens. However, your messages hold {tokens} tokens."

    def authorised(self, headers):
        return headers.get("authorization") == f"Bearer {KEY}"

    streams = Anthropic.streams

    def read(self, body):
        system, messages = "", []
        for message in body["messages"]:
            text = text_of(message.get("content"))
            if message["role"] in ("system", "developer"):
                system += text
            elif message["role"] != "tool":
                calls = [call["function"]["name"] for call in message.get("tool_calls") or []]
                messages.append(Message(message["role"], text, calls, thought=message.get("reasoning_content", "")))
            elif messages[-1].results:
                messages[-1].results.append(text)
            else:
                messages.append(Message("user", results=[text]))
        return system, [tool["function"]["name"] for tool in body.get("tools", [])], messages, True

    def signature(self, seen, index, thought):
        return ""

    def check(self, seen):
        pass

    def error(self, refusal):
        return {"error": {"message": refusal.message, "type": "invalid_request_error", "code": refusal.status}}

    error_event = Gemini.error_event

    def whole(self, answer):
        calls = [
            {"id": f"call_{i}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for i, name, arguments in answer.calls
        ]
        message = {"role": "assistant", "content": answer.text or None, "reasoning_content": answer.thought}
        choice = {"index": 0, "message": message | ({"tool_calls": calls} if calls else {})}
        return {
            "id": f"chatcmpl-{answer.tokens}",
            "object": "chat.completion",
            "created": 1,
            "model": "plain",
            "choices": [choice | {"finish_reason": "tool_calls" if calls else "stop"}],
            "usage": {"prompt_tokens": answer.tokens, "completion_tokens": 7, "total_tokens": answer.tokens + 7},
        }

    def stream(self, answer):
        whole = self.whole(answer) | {"object": "chat.completion.chunk"}
        [choice], usage = whole.pop("choices"), whole.pop("usage")
        deltas = [{"role": "assistant", "reasoning_content": answer.thought}]
        deltas += [{"content": half} for half in halves(answer.text)]
        deltas += [{"tool_calls": [{"index": i} | c]} for i, c in enumerate(choice["message"].get("tool_calls", []))]
        finish = whole | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
        frames = [sse(whole | {"choices": [{"index": 0, "delta": delta}]}) for delta in deltas]
        return frames, [sse(finish), sse(whole | {"choices": [], "usage": usage}), b"data: [DONE]\n\n"]


VERTEX = "/{version:v1|v1beta1}/projects/{project}/locations/{location}/publishers"
ROUTES = {
    "/v1/messages": Anthropic(),
    "/v1/chat/completions": Chat(),
    "/v1beta/models/{action}": Gemini(),
    VERTEX + "/google/models/{action}": VertexGemini(),
    VERTEX + "/anthropic/models/{action}": VertexClaude(),
    "/model/{model}/{action:converse|converse-stream}": BedrockConverse(),
    "/model/{model}/{action:invoke|invoke-with-response-stream}": BedrockInvoke(),
}
DISCOVERY = ("/v1/models", "/props", "/api/v0/models", "/api/ps", "/model/info")


class Providers:
    def __init__(self):
        self.numbers = itertools.count(1)
        self.reset()

    @contextmanager
    def serving(self):
        loop = asyncio.new_event_loop()
        runner = web.AppRunner(self.app(), shutdown_timeout=0.1)
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        try:
            yield self
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.run_until_complete(runner.cleanup())
            loop.close()

    def reset(self):
        self.script = deque()
        """Replies and refusals, in order. When it is empty the model says "Noted."."""
        self.key = f"client-key-{next(self.numbers):010}"
        """What the test's client sends, which makes it a tenant of its own."""
        self.window = 1_000_000
        self.requests, self.refused = [], []
        self.strays = []
        """Requests for anything but a model or a token."""
        self.left = threading.Event()
        """The caller hung up on a stream."""

    def app(self):
        app = web.Application(client_max_size=2**26, middlewares=[self.note_strays])
        for path, provider in ROUTES.items():
            app.router.add_post(path, self.handler(provider))
        app.router.add_post("/token", self.token)
        return app

    @web.middleware
    async def note_strays(self, request, handler):
        if request.match_info.http_exception and request.path not in DISCOVERY:
            self.strays.append(f"{request.method} {request.raw_path}")
        return await handler(request)

    async def token(self, request):
        return web.json_response({"access_token": GOOGLE_TOKEN, "expires_in": 3600, "token_type": "Bearer"})

    def handler(self, provider):
        async def handle(request):
            body = await request.json()
            headers = {name.lower(): value for name, value in request.headers.items()}
            seen = Seen(request.path, headers, body, *provider.read(body))
            self.requests.append(seen)
            try:
                reply = self.reply(provider, seen)
            except Refusal as refusal:
                self.refused.append(refusal.message)
                return web.json_response(provider.error(refusal), status=refusal.status)
            thought = f"Thought {next(self.numbers)}." if seen.thinking else ""
            calls = [(f"{next(self.numbers):024}", *call) for call in reply.calls]
            signature = provider.signature(seen, len(seen.messages), thought)
            answer = Answer(reply.text, calls, thought, signature, seen.tokens)
            if provider.streams(seen):
                return await self.stream(request, provider, answer, reply.ending)
            return web.json_response(provider.whole(answer))

        return handle

    def reply(self, provider, seen):
        if not provider.authorised(seen.headers):
            raise Refusal(401, "The key is not valid.")
        if seen.tokens > self.window:
            raise Refusal(400, provider.overflow.format(tokens=seen.tokens, window=self.window))
        for before, message in itertools.pairwise(seen.messages):
            if len(before.calls) != len(message.results):
                raise Refusal(400, "Each tool call needs its result in the next message.")
        provider.check(seen)
        reply = self.script.popleft() if self.script else Reply("Noted.")
        if isinstance(reply, Refusal):
            raise reply
        return reply

    async def stream(self, request, provider, answer, ending):
        response = web.StreamResponse(headers={"content-type": provider.content_type})
        await response.prepare(request)
        frames, finish = provider.stream(answer)
        error = provider.error_event(Refusal(529 if type(provider) is Anthropic else 503, "Overloaded."))
        for frame in {"finish": frames + finish, "error": [*frames, error], "at once": [error]}.get(ending, frames):
            await response.write(frame)
        if ending == "hang":
            while request.transport:
                await asyncio.sleep(0.01)
            self.left.set()
        return response
