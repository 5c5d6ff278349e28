"""A coding agent's traffic, generated from a seed. Its text is cut from Python's own source and manual.

The newest message of each request ends in a cue, from which the scripted upstream works out its reply. So every
contender can be sent the same bytes, and the history echoes what each of them answered.
"""

import functools
import hashlib
import random
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

from msgspec.json import decode, encode

APIS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
MODELS = {"chat": "gpt-4.1", "responses": "gpt-4.1", "messages": "claude-sonnet-4-5"}
SIZES = {"1k": 1_000, "100k": 100_000, "1M": 1_000_000, "10M": 10_000_000}
BYTES_PER_TOKEN = 4.6
TOOLS = ["read_file", "run", "edit_file", "write_file", "search", "list_files", "fetch", "plan", "diff", "test"]
_TURNS_PER_TASK = 12
_MARKER = {"cache_control": {"type": "ephemeral"}}


@functools.cache
def _source():
    return "".join(path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-p]*.py")))


@functools.cache
def _prose():
    return " ".join(" ".join(topics.values()).split())


def _cut(text, dice, length):
    start = dice.randrange(len(text) - length)
    return text[start : start + length].strip()


class Reply(NamedTuple):
    mark: str
    """Occurs in no other reply."""
    text: str
    arguments: str | None
    """Of its one tool call. The last reply of a task has none."""
    tool: str = TOOLS[0]


def reply_to(name, turn):
    mark = hashlib.sha256(f"{name} {turn}".encode()).hexdigest()[:24]
    text = _cut(_prose(), random.Random(mark), 80)
    if turn % _TURNS_PER_TASK == _TURNS_PER_TASK - 1:
        return Reply(mark, f"{mark} is done. {text}", None)
    return Reply(mark, text, f'{{"path":"src/{mark[:6]}.py"}}')


def said(api, reply):
    """A reply as the items that the upstream gives and the client sends back."""
    mark, text, arguments, tool = reply
    if api == "chat":
        call = {"id": f"call_{mark}", "type": "function", "function": {"name": tool, "arguments": arguments}}
        return [{"role": "assistant", "content": text} | ({"tool_calls": [call]} if arguments else {})]
    if api == "messages":
        call = {"type": "tool_use", "id": f"toolu_{mark}", "name": tool, "input": decode(arguments or "{}")}
        return [{"role": "assistant", "content": [{"type": "text", "text": text}, *([call] if arguments else [])]}]
    part = {"type": "output_text", "text": text, "annotations": []}
    message = {"type": "message", "id": f"msg_{mark}", "status": "completed", "role": "assistant", "content": [part]}
    call = {"type": "function_call", "id": f"fc_{mark}", "call_id": f"call_{mark}", "name": tool}
    return [message, *([call | {"arguments": arguments, "status": "completed"}] if arguments else [])]


def _input(api, reply, text, marker):
    """The result of the reply's call, or else the user's next message."""
    is_result = reply and reply.arguments
    if api == "responses":
        if is_result:
            return {"type": "function_call_output", "call_id": f"call_{reply.mark}", "output": text}
        return {"role": "user", "content": [{"type": "input_text", "text": text}]}
    parts = [{"type": "text", "text": text} | marker]
    if api == "chat":
        role = {"role": "tool", "tool_call_id": f"call_{reply.mark}"} if is_result else {"role": "user"}
        return role | {"content": parts if marker else text}
    if is_result:
        parts = [{"type": "tool_result", "tool_use_id": f"toolu_{reply.mark}", "content": text} | marker]
    return {"role": "user", "content": parts}


def _tool(api, name, description):
    schema = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    tool = {"name": name, "description": description}
    if api == "messages":
        return tool | {"input_schema": schema}
    tool |= {"parameters": schema}
    return {"type": "function"} | ({"function": tool} if api == "chat" else tool)


class Request(NamedTuple):
    api: str
    conversation: str
    body: bytes
    stream: bool
    mark: bytes
    """What the reply must hold."""
    command: str = ""
    """Its `x-transom` header."""


class Conversation:
    """Starts with a history of about `tokens`, and grows by one reply and one input with each request.

    `order` is the history's place in the body. `habit` is "system" for a client that puts a counter into its system
    prompt, or "markers" for one that keeps cache markers on its two newest inputs.
    """

    def __init__(self, name, api, tokens, stream=False, order="last", habit=None, small=False):
        self.name, self.api, self.stream, self.order, self.habit = name, api, stream, order, habit
        self._dice, common = random.Random(name), random.Random(0)
        self._system = _cut(_prose(), common, 600 if small else 8000)
        names = TOOLS[:2] if small else TOOLS
        self._tools = encode([_tool(api, name, _cut(_prose(), common, 60 if small else 500)) for name in names])
        self._result_length = 100 if small else 1500
        self._items, self._marked, self._turn = [], {}, 0
        self.size = len(self._system) + len(self._tools)
        while self.size < tokens * BYTES_PER_TOKEN:
            self._grow("")

    def _grow(self, direction):
        reply = reply_to(self.name, self._turn - 1) if self._turn else None
        if reply and reply.arguments:
            length = min(int(self._dice.lognormvariate(-0.5, 1) * self._result_length), 20_000)
            text = _cut(_source(), self._dice, length)
        else:
            text = _cut(_prose(), self._dice, 300)
        text += f"\n[cue {self.name} {self._turn}{direction}]"
        new = [*(said(self.api, reply) if reply else ()), _input(self.api, reply, text, {})]
        self._items += map(encode, new)
        self.size += sum(map(len, self._items[-len(new) :]))
        if self.habit == "markers":
            marked = len(self._items) - 1, encode(_input(self.api, reply, text, _MARKER))
            self._marked = dict([*list(self._marked.items())[-1:], marked])
        self._turn += 1

    @property
    def types_next(self):
        """Whether the next input is the user's."""
        return not reply_to(self.name, self._turn - 1).arguments

    def edit_early(self):
        """Changes the user's second message."""
        cue = f"[cue {self.name} {_TURNS_PER_TASK}]".encode()
        self._items = [item.replace(cue, b"[edited]") for item in self._items]

    def next(self, direction=""):
        """`direction` is for the upstream: see `bench.upstream`."""
        self._grow(direction and f" {direction}")
        items, api = self._items.copy(), self.api
        for index, marked in self._marked.items():
            items[index] = marked
        system = f"Request {self._turn}. {self._system}" if self.habit == "system" else self._system
        fields = {"model": MODELS[api], "stream": self.stream}
        if api == "chat":
            items.insert(0, encode({"role": "system", "content": system}))
            fields |= {"stream_options": {"include_usage": True}} if self.stream else {}
        elif api == "messages":
            fields |= {"system": system, "max_tokens": 4096}
        else:
            fields |= {"instructions": system, "store": False}
        rest = b'%b,"tools":%b' % (encode(fields)[1:-1], self._tools)
        history = b'"%b":[%b]' % (b"input" if api == "responses" else b"messages", b",".join(items))
        body = b"{%b,%b}" % ((history, rest) if self.order == "first" else (rest, history))
        return Request(api, self.name, body, self.stream, reply_to(self.name, self._turn - 1).mark.encode())
