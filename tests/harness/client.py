"""A conversation held through the official SDKs, with its history kept as real clients keep it."""

import copy
import json
from contextlib import contextmanager
from dataclasses import dataclass, field

import anthropic
import httpx2
import openai

from .background import WATCHED, Watch, until
from .reading import read
from .rendering import parse_lines, parse_sse
from .script import Call

FINISHES = {"tool_calls": "calls", "tool_use": "calls", "end_turn": "stop", "max_tokens": "length"}
SYSTEM_IN_HISTORY = ("chat", "ollama")
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


def ollama_reply(lines):
    """The items and the finish of a reply. Like Ollama's Python package, it keeps no ids and no empty fields."""
    pieces = [line["message"] for line in lines]
    texts = {name: "".join(piece.get(name, "") for piece in pieces) for name in ("content", "thinking")}
    made = [call["function"] for piece in pieces for call in piece.get("tool_calls", [])]
    made = [{"function": {"name": call["name"], "arguments": call["arguments"]}} for call in made]
    message = {name: value for name, value in {"role": "assistant", **texts, "tool_calls": made}.items() if value}
    finish = lines[-1]["done_reason"]
    return [message], "calls" if made and finish == "stop" else finish


@dataclass
class Turn:
    """One request by the client, and all that came of it."""

    sent: object  # the client's own Request
    requests: list  # what the upstream got for it, up to the reply
    response: httpx2.Response
    body: dict  # the reply, as the SDK assembled it
    items: list  # what it adds to the history
    text: str
    calls: list[Call]
    reasoning: str | None
    finish: str  # stop, calls or length
    prepares: bool = False  # Transom began to prepare a handoff after the reply
    prepared: list = field(default_factory=list)  # the asks for that handoff

    @property
    def headers(self):
        return self.response.headers

    @property
    def events(self):
        return set(self.headers.get("x-transom-events", "").replace(",", " ").split())

    @property
    def window(self):
        return int(self.headers["x-transom-window"])

    @property
    def left(self):
        left = self.headers["x-transom-tokens-left"]
        return left if left == "unknown" else int(left)

    @property
    def request(self):
        """The upstream request that was answered last."""
        return self.requests[-1]

    @property
    def prompt_tokens(self):
        names = ("prompt_tokens", "input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
        return self.body.get("prompt_eval_count") or sum(self.body["usage"].get(name) or 0 for name in names)

    @property
    def chunks(self):
        return (parse_lines if self.sent.api == "ollama" else parse_sse)(self.response.content)


class Conversation:
    """`history` is in the API's own form. `tools` are names, or whole definitions. `fields` join every body.

    A turn ends when the handoff that it prepares is done. With `waits` off it ends once the first ask has arrived.
    """

    waits = True

    def __init__(self, url, model, name, api, stream=False, system=None, tools=(), headers=None, wrap=None, **fields):
        self.url, self.model, self.name, self.api, self.stream = url, model, name, api, stream
        self.system, self.tools, self.headers, self.fields = system, list(tools), headers or {}, fields
        self.history = [{"role": "system", "content": system}] if system and api in SYSTEM_IN_HISTORY else []
        self.turns, self.wrap = [], wrap

    @property
    def asks(self):
        """Every ask for a handoff that these turns caused, prepared or not."""
        return [one for turn in self.turns for one in turn.requests + turn.prepared if one.asks_for_handoff]

    def say(self, content, **fields):
        self.add("user", content)
        return self.send(**fields)

    def give(self, *outputs, **fields):
        """Answers the last reply's calls. A single output serves them all."""
        self.add_results(*outputs)
        return self.send(**fields)

    def add(self, role, content):
        self.history.append({"role": role, "content": content})

    def add_results(self, *outputs):
        made = read(self.api, self.body()).last.calls
        pairs = list(zip(made, outputs * len(made) if len(outputs) == 1 else outputs, strict=True))
        assert pairs, "the last reply made no call"
        if self.api == "chat":
            self.history += [{"role": "tool", "tool_call_id": call.id, "content": out} for call, out in pairs]
        elif self.api == "ollama":
            self.history += [{"role": "tool", "tool_name": call.name, "content": out} for call, out in pairs]
        elif self.api == "responses":
            self.history += [{"type": "function_call_output", "call_id": call.id, "output": out} for call, out in pairs]
        else:
            self.add("user", [{"type": "tool_result", "tool_use_id": call.id, "content": out} for call, out in pairs])

    def retry(self):
        """Throws the last reply away and sends its request again."""
        del self.history[len(self.turns[-1].sent.items) :]
        return self.send()

    def fork(self, after=None):
        """An independent copy, as things stood after that turn (default: now). It shares the model and the key."""
        other = copy.copy(self)
        other.history = copy.deepcopy(self.history if after is None else after.sent.items + after.items)
        other.turns, other.headers, other.fields = [], dict(self.headers), dict(self.fields)
        return other

    def edit(self, old, new):
        """Replaces a piece of plain text wherever the history has it."""
        before = json.dumps(self.history, ensure_ascii=False)
        assert old in before
        self.history = json.loads(before.replace(old, new))

    def set_system(self, system):
        self.system = system
        if self.api in SYSTEM_IN_HISTORY:
            self.history[0] = {"role": "system", "content": system}

    def body(self, **fields):
        """The next request's body, for a test that sends it by other means."""
        body = {"model": self.name, "input" if self.api == "responses" else "messages": list(self.history)}
        if self.system and self.api not in SYSTEM_IN_HISTORY:
            body["instructions" if self.api == "responses" else "system"] = self.system
        if self.tools:
            body["tools"] = [self._tool(tool) if isinstance(tool, str) else tool for tool in self.tools]
        if self.api == "messages":
            body["max_tokens"] = 200
        if self.api == "chat" and self.stream:
            body["stream_options"] = {"include_usage": True}
        body |= self.fields | fields
        if self.api == "responses" and "max_tokens" in body:
            body["max_output_tokens"] = body.pop("max_tokens")
        if self.api == "ollama":
            # A request streams unless it says otherwise.
            body.setdefault("stream", None if self.stream else False)
            if max_tokens := body.pop("max_tokens", None):
                body["options"] = {**body.get("options", {}), "num_predict": max_tokens}
        return {key: value for key, value in body.items() if value is not None}

    def send(self, **fields):
        """Raises the SDK's own error when the reply is one. A field set to None is left out."""
        body, seen, responses = self.body(**fields), len(self.model.requests), []
        watch = Watch(getattr(self.wrap, "__self__", None) if self.wrap else WATCHED.get(self.url))
        with self._client(responses) as client:
            reply, items, finish = getattr(self, f"_{self.api}")(client, body)
            # A wrapped client makes the ask itself, so it must stay open.
            prepares = watch.settle(responses[0].headers, self.waits)
        said = read(self.api, {"messages": items, "input": items}).messages
        turn = Turn(
            sent=read(self.api, json.loads(responses[0].request.content), raw=responses[0].request.content),
            requests=self.model.requests[seen:],
            response=responses[0],
            body=reply,
            items=items,
            text="".join(message.text for message in said),
            calls=[call for message in said for call in message.calls],
            reasoning=said[0].reasoning if said else None,
            finish=FINISHES.get(finish, finish),
            prepares=prepares,
        )
        self._set_asks_apart(turn, seen)
        self.history += copy.deepcopy(items)
        self.turns.append(turn)
        return turn

    def _set_asks_apart(self, turn, seen):
        """An ask that follows the request which was answered last is a prepared one."""
        while turn.requests[1:] and turn.requests[-1].asks_for_handoff:
            turn.requests.pop()

        def later():
            return [one for one in self.model.requests[seen + len(turn.requests) :] if one.asks_for_handoff]

        if turn.prepares:
            turn.prepared = later() if self.waits else until(later, "the ask")
        for ask in turn.prepared:
            ask.extends = turn.request

    def post(self, path, body):
        """Sends a body that the SDK's own methods would not, and returns the response. `path` begins with /v1."""
        with self._client([]) as client:
            options = {"headers": {"content-type": "application/json"}}
            return client.post(
                self.url + path, content=json.dumps(body).encode(), cast_to=httpx2.Response, options=options
            )

    @contextmanager
    def _client(self, responses):
        """`responses` gets what the SDK is given. An event hook would see a wrapped client's upstream calls instead."""

        def keep(request, **options):
            responses.append(response := send(request, **options))
            response.read()
            return response

        kind, url = (anthropic.Anthropic, self.url) if self.api == "messages" else (openai.OpenAI, f"{self.url}/v1")
        options = {"api_key": self.model.key, "max_retries": 0, "timeout": 60, "default_headers": self.headers}
        with httpx2.Client(verify=False, trust_env=False) as http:
            client = kind(base_url=url, http_client=http, **options)
            client = self.wrap(client) if self.wrap else client
            send, client._client.send = client._client.send, keep
            yield client

    def _tool(self, name):
        if self.api == "messages":
            return {"name": name, "input_schema": SCHEMA}
        function = {"name": name, "parameters": SCHEMA}
        return {"type": "function", **(function if self.api == "responses" else {"function": function})}

    # The body goes as `extra_body`: the SDKs' own walk over a long history would take most of a test's time.

    def _chat(self, client, body):
        completions = client.chat.completions
        if self.stream:
            with completions.stream(model=self.name, messages=[], extra_body=body) as stream:
                reply = stream.until_done().current_completion_snapshot.to_dict(warnings=False)
        else:
            reply = completions.create(model=self.name, messages=[], extra_body=body).to_dict()
        return reply, [reply["choices"][0]["message"]], reply["choices"][0]["finish_reason"]

    def _responses(self, client, body):
        responses = client.responses
        if self.stream:
            with responses.stream(model=self.name, input=[], extra_body=body) as stream:
                reply = list(stream)[-1].response.to_dict(warnings=False)
        else:
            reply = responses.create(model=self.name, input=[], extra_body=body).to_dict()
        done = "calls" if any(item["type"] == "function_call" for item in reply["output"]) else "stop"
        return reply, reply["output"], {"completed": done, "incomplete": "length"}.get(reply["status"], reply["status"])

    def _ollama(self, client, body):
        """OpenAI's SDK carries the request."""
        options = {"headers": {"content-type": "application/json"}}
        content = json.dumps(body).encode()
        response = client.post(f"{self.url}/api/chat", content=content, cast_to=httpx2.Response, options=options)
        assert response.headers["content-type"].startswith(
            "application/x-ndjson" if self.stream else "application/json"
        )
        lines = parse_lines(response.content)
        if "error" in lines[-1]:
            raise openai.APIError(lines[-1]["error"], response.request, body=lines[-1])
        return lines[-1], *ollama_reply(lines)

    def _messages(self, client, body):
        messages = client.messages
        if self.stream:
            with messages.stream(model=self.name, messages=[], max_tokens=1, extra_body=body) as stream:
                reply = stream.get_final_message().to_dict(warnings=False)
        else:
            reply = messages.create(model=self.name, messages=[], max_tokens=1, extra_body=body).to_dict()
        return reply, [{"role": "assistant", "content": reply["content"]}], reply["stop_reason"]
