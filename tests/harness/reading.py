"""Reads a request of any API as one list of messages, and counts its tokens."""

import json
import re
from dataclasses import dataclass, field
from functools import cache, cached_property

from .script import Call

APIS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
PATHS = {**APIS, "ollama": "/api/chat"}  # Only some tests run on Ollama's API too.
TOKEN = re.compile(r"[A-Za-z]{1,9}|\d{1,3}|[^\x00-\x7f]|[^\w\s]{1,3}|\s{2,16}")
IMAGES = {"image_url", "input_image", "image"}
IMAGE_TOKENS = 800


@cache
def count(text):
    """The upstream's own tokenizer: near to tiktoken's on prose, and sharing nothing with it."""
    return len(TOKEN.findall(text))


@dataclass
class Message:
    role: str  # system, developer, user, assistant or tool
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None
    reasoning: str | None = None
    signature: str | None = None
    images: int = 0
    index: int | None = field(default=None, compare=False)  # its history id, for user messages and results

    @property
    def tokens(self):
        in_calls = sum(4 + count(call.name) + count(call.json) for call in self.calls)
        return 4 + count(self.text) + count(self.reasoning or "") + in_calls + IMAGE_TOKENS * self.images


@dataclass
class Request:
    api: str
    body: dict
    messages: list[Message]  # with the system prompt first, wherever the API keeps it
    raw: bytes = b""
    headers: dict = field(default_factory=dict)  # lower-case names
    answer: object = None  # the Reply, Error or Raw that it got
    refused: str | None = None  # the rule that it broke
    truncated: bool = False  # Ollama dropped its oldest messages without a word
    abandoned: bool = False  # the caller left before the answer's end
    extends: "Request | None" = field(default=None, repr=False)  # of a prepared ask: the request that it follows

    @property
    def items(self):
        """The API's own list of messages."""
        return self.body["input" if self.api == "responses" else "messages"]

    @property
    def tools(self):
        return [tool.get("function", tool).get("name", tool.get("type")) for tool in self.body.get("tools") or []]

    @property
    def max_tokens(self):
        names = ("max_completion_tokens", "max_output_tokens", "max_tokens")
        return next((self.body[name] for name in names if self.body.get(name)), self.options.get("num_predict"))

    @property
    def options(self):
        return self.body.get("options") or {}

    @property
    def streams(self):
        return self.body.get("stream", self.api == "ollama")

    @property
    def last(self):
        return self.messages[-1]

    @cached_property
    def tokens(self):
        tools = count(json.dumps(self.body["tools"], ensure_ascii=False)) if self.body.get("tools") else 0
        return 3 + tools + sum(message.tokens for message in self.messages)

    @property
    def text(self):
        return "\n".join(message.text for message in self.messages)

    @property
    def unanswered(self):
        """All that follows the last reply. Only on chat may a fragment there be part of a result."""
        last_reply = max((i for i, m in enumerate(self.messages) if m.role == "assistant"), default=-1)
        return self.messages[last_reply + 1 :]

    @property
    def results(self):
        """The results of the last reply's calls."""
        return [message for message in self.unanswered if message.role == "tool"]

    @property
    def asks_for_handoff(self):
        return bool(self.messages) and "<handoff_request>" in self.last.text

    @property
    def opening(self):
        return next(
            (m.text for m in self.messages if m.role == "user" and m.text.startswith("<context_opening>")), None
        )

    @cached_property
    def identity(self):
        """Such as {"Thread id": ..., "Current context window id": ...}; empty without the fragment."""
        first = next((m.text for m in self.messages if m.role == "user"), "")
        front = "\n".join([*(m.text for m in self.messages if m.role in ("system", "developer")), first])
        found = re.search(r"<context_window>(.*?)</context_window>", front, re.S)
        return dict(re.findall(r"^(.+?): (.+)$", found[1], re.M)) if found else {}

    @property
    def window(self):
        """Equal for the requests of one window."""
        return self.identity.get("Current context window id") or self.opening

    def fragments(self, tag):
        """The text of each <tag> in the request."""
        return re.findall(rf"<{tag}(?: [^>]*)?>(.*?)</{tag}>", self.text, re.S)


def read(api, body, **known):
    return Request(api, body, list(READERS[api](body)), **known)


def _message(role, content, **fields):
    if not isinstance(content, list):
        return Message(role, content or "", **fields)
    text = "\n".join(part["text"] for part in content if "text" in part)
    return Message(role, text, images=sum(part["type"] in IMAGES for part in content), **fields)


def _chat_call(call):
    signature = (call.get("extra_content") or {}).get("google", {}).get("thought_signature")
    return Call(call["function"]["name"], call["function"]["arguments"], call["id"], signature)


def _chat(body):
    for index, item in enumerate(body["messages"]):
        yield _message(
            item["role"],
            item.get("content"),
            index=index,
            calls=[_chat_call(call) for call in item.get("tool_calls") or []],
            call_id=item.get("tool_call_id"),
            reasoning=item.get("reasoning_content"),
        )


def _responses(body):
    messages = [Message("system", body["instructions"])] if body.get("instructions") else []
    items = body["input"]
    for index, item in enumerate([{"role": "user", "content": items}] if isinstance(items, str) else items):
        kind = item.get("type", "message")
        if kind in ("function_call_output", "custom_tool_call_output"):
            messages.append(_message("tool", item["output"], call_id=item["call_id"], index=index))
        elif kind == "message" and item["role"] != "assistant":
            messages.append(_message(item["role"], item["content"], index=index))
        elif kind in ("message", "reasoning", "function_call", "custom_tool_call"):
            if not messages or messages[-1].role != "assistant":
                messages.append(Message("assistant"))
            reply = messages[-1]
            if kind == "message":
                reply.text += _message("assistant", item["content"]).text
            elif kind == "reasoning":
                reply.reasoning = "".join(part["text"] for part in item["summary"])
                reply.signature = item.get("encrypted_content")
            else:
                reply.calls.append(Call(item["name"], item.get("arguments", item.get("input")), item["call_id"]))
    return messages


def _messages(body):
    if body.get("system"):
        yield _message("system", body["system"])
    for index, item in enumerate(body["messages"]):
        blocks = item["content"]
        if isinstance(blocks, str):
            yield Message(item["role"], blocks, index=index)
            continue
        results = [block for block in blocks if block["type"] == "tool_result"]
        rest = [block for block in blocks if block["type"] != "tool_result"]
        for block in results:
            yield _message("tool", block.get("content"), call_id=block["tool_use_id"], index=index)
        if rest or not results:
            thinking = next((block for block in rest if block["type"] == "thinking"), {})
            yield _message(
                item["role"],
                rest,
                index=index,
                calls=[Call(b["name"], b["input"], b["id"]) for b in rest if b["type"] == "tool_use"],
                reasoning=thinking.get("thinking"),
                signature=thinking.get("signature"),
            )


def _ollama(body):
    """A result answers the call in its position, unless it names another call or tool."""
    waiting = []
    for index, item in enumerate(body["messages"]):
        message = _message(item["role"], item.get("content"), index=index, reasoning=item.get("thinking"))
        message.images = len(item.get("images") or [])
        for n, entry in enumerate(item.get("tool_calls") or []):
            message.calls.append(
                Call(entry["function"]["name"], entry["function"]["arguments"], entry.get("id", f"{n}"))
            )
        if item["role"] != "tool":
            waiting = list(message.calls)
        elif waiting:
            call = waiting.pop(0)
            message.call_id = (
                item.get("tool_call_id", call.id) if item.get("tool_name", call.name) == call.name else None
            )
        yield message


READERS = {"chat": _chat, "responses": _responses, "messages": _messages, "ollama": _ollama}


def without_markers(value):
    """The same JSON with no cache markers, and with a lone text block as its string."""
    if isinstance(value, dict):
        return {key: without_markers(inner) for key, inner in value.items() if key != "cache_control"}
    if not isinstance(value, list):
        return value
    match [without_markers(inner) for inner in value]:
        case [{"type": "text" | "input_text", "text": text}]:
            return text
        case plain:
            return plain
