"""The middleware around a scripted model, with no socket and no SDK, for tests that send thousands of requests."""

import asyncio
import json
import os
from dataclasses import dataclass

import transom
from tests.harness import PATHS, Conversation, Error, Reply, Turn, json_line, parse_lines, parse_sse, read, sse
from tests.harness.client import FINISHES, ollama_reply
from tests.harness.rendering import EVENTS, error_body


def seeds(usual):
    """TEST_SEEDS is a number of seeds, or a range such as 100-200."""
    first, _, last = os.environ.get("TEST_SEEDS", str(usual)).rpartition("-")
    return range(int(first or 0), int(last))


class Refused(Exception):
    def __init__(self, status, content, requests):
        super().__init__(status, content[-400:])
        self.status, self.requests = status, requests


@dataclass
class Answer:
    status: int
    headers: dict
    content: bytes

    @property
    def text(self):
        return self.content.decode()


class Site:
    """`models` is the [models] table, and `listed` the windows that GET /v1/models tells."""

    def __init__(self, folder, models=None, listed=None, **settings):
        self.transom = transom.Transom(transom.Config(models=models or {}), store=folder / "store.db", **settings)
        self._app = transom.TransomMiddleware(self._upstream, self.transom, paths=list(PATHS.values()))
        self._listed = listed or {}
        self._runner, self._model = asyncio.Runner(), None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.transom.close()
        self._runner.close()

    def talk(self, model, name, api="chat", stream=False, **rest):
        return Talk(self, model, name, api, stream, **rest)

    def post(self, model, api, body, headers):
        """Returns once any handoff that the request prepares has been written."""
        self._model = model
        return self._runner.run(self._post(PATHS[api], json.dumps(body).encode(), {"x-api-key": model.key, **headers}))

    async def _post(self, path, body, headers):
        unread, sent = [{"type": "http.request", "body": body}], []

        async def receive():
            return unread.pop() if unread else await asyncio.Future()

        async def send(message):
            sent.append(message)

        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": pairs}
        await self._app(scope, receive, send)
        await self.transom.services.handoffs.idle()
        given = {name.decode(): value.decode() for name, value in sent[0]["headers"]}
        return Answer(sent[0]["status"], given, b"".join(message["body"] for message in sent[1:]))

    async def _upstream(self, scope, receive, send):
        api = next((api for api, path in PATHS.items() if path == scope["path"]), None)
        status, kind, text = self._answer(api, (await receive())["body"]) if api else self._other(scope["path"])
        await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", kind.encode())]})
        await send({"type": "http.response.body", "body": text.encode()})

    def _other(self, path):
        data = [{"id": name, "object": "model", "max_model_len": size} for name, size in self._listed.items()]
        return 200 if path == "/v1/models" else 404, "application/json", json.dumps({"object": "list", "data": data})

    def _answer(self, api, raw):
        request = read(api, json.loads(raw), raw=raw)
        request.answer = answer = self._model.answer(request)
        if isinstance(answer, Error):
            body = error_body(api, answer.body) if isinstance(answer.body, str) else answer.body
            return answer.status, "application/json", json.dumps(body)
        if not isinstance(answer, Reply):
            return 200, answer.content_type, "".join(answer.pieces)
        whole = self._model.whole(request, answer)
        if request.streams and api == "ollama":
            return 200, "application/x-ndjson", "".join(map(json_line, EVENTS[api](request, whole)))
        if request.streams:
            return 200, "text/event-stream", "".join(map(sse, EVENTS[api](request, whole)))
        return 200, "application/json", json.dumps(whole)


class Talk(Conversation):
    """Its `url` is a Site."""

    def send(self, **fields):
        """Raises Refused when the reply is an error."""
        body, seen = self.body(**({"stream": True} if self.stream else {}) | fields), len(self.model.requests)
        answer = self.url.post(self.model, self.api, body, self.headers)
        requests = self.model.requests[seen:]
        parse = parse_lines if self.api == "ollama" else parse_sse
        events = parse(answer.content) if self.stream else None
        if answer.status != 200 or any(event != "[DONE]" and event.get("error") for event in events or ()):
            raise Refused(answer.status, answer.content, requests)
        items, finish = _REPLIES[self.api](events, None if self.stream else json.loads(answer.content))
        said = read(self.api, {"messages": items, "input": items}).messages
        text, made = "".join(one.text for one in said), [call for one in said for call in one.calls]
        finish = FINISHES.get(finish, finish)
        self.turns.append(Turn(read(self.api, body), requests, answer, {}, items, text, made, None, finish))
        self.history += items
        return self.turns[-1]


def _chat(events, whole):
    if whole:
        return [whole["choices"][0]["message"]], whole["choices"][0]["finish_reason"]
    choices = [choice for event in events[:-1] for choice in event["choices"]]
    message = {"role": "assistant", "content": "".join(one["delta"].get("content") or "" for one in choices) or None}
    for call in (call for one in choices for call in one["delta"].get("tool_calls") or ()):
        if call.get("id"):
            made = {"id": call["id"], "type": "function", "function": {**call["function"], "arguments": ""}}
            message.setdefault("tool_calls", []).append(made)
        message["tool_calls"][call["index"]]["function"]["arguments"] += call["function"].get("arguments", "")
    return [message], choices[-1]["finish_reason"]


def _responses(events, whole):
    output = (whole or events[-1]["response"])["output"]
    return output, "calls" if any(item["type"] == "function_call" for item in output) else "stop"


def _messages(events, whole):
    if whole:
        return [{"role": "assistant", "content": whole["content"]}], whole["stop_reason"]
    blocks = [event["content_block"] for event in events if event["type"] == "content_block_start"]
    for at, block in enumerate(blocks):
        deltas = [event["delta"] for event in events if event["type"] == "content_block_delta" and event["index"] == at]
        text = "".join(delta.get("text") or delta.get("partial_json", "") for delta in deltas)
        block.update({"text": text} if block["type"] == "text" else {"input": json.loads(text or "{}")})
    return [{"role": "assistant", "content": blocks}], events[-2]["delta"]["stop_reason"]


def _ollama(events, whole):
    return ollama_reply(events or [whole])


_REPLIES = {"chat": _chat, "responses": _responses, "messages": _messages, "ollama": _ollama}
