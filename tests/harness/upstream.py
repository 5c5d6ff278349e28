"""The scripted upstream: one loopback server, and behind each API key a model with its own script and record."""

import asyncio
import json
import threading
import uuid
from collections import deque
from dataclasses import replace

from aiohttp import web

from .cache import PromptCache
from .features import only_warms
from .reading import APIS, PATHS, Message, read
from .rendering import EVENTS, WHOLE, error_body, json_line, sse
from .rules import ALWAYS, RULES, digest, ollama_window, overflow, sign_thinking
from .script import Error, Raw, Reply

HANDOFF = "Progress as of ask {}: the work goes well, and the next step is clear."


class Model:
    """Answers from `queue()`, then from `script`; an ask for a handoff is answered from `handoff` alone.

    An answer is a Reply, Error or Raw, a string, or a function from the Request to one of those.
    `rules` names entries of rules.RULES. `scale` multiplies its token counts. With `caches`, its usage on Messages
    follows Anthropic's prompt cache.
    """

    def __init__(self, window=None, rules=(), script=None, scale=1, key=None, caches=False):
        self.cache = PromptCache() if caches else None
        self.key = key or f"sk-test-{uuid.uuid4().hex}"
        self.window, self.rules, self.scale = window, list(rules), scale
        self.script = script or (lambda request: f"Answer {self._number(request)}.")
        self.handoff = lambda request: HANDOFF.format(self._number(request))
        self.requests = []
        self.waiting = deque()

    @property
    def asks(self):
        return [request for request in self.requests if request.asks_for_handoff]

    def queue(self, *answers):
        self.waiting.extend(answers)

    def size(self, request):
        return int(request.tokens * self.scale)

    def answer(self, request):
        self.requests.append(request)
        for rule in [*ALWAYS, *(rule for name in self.rules for rule in RULES[name]), overflow]:
            if refusal := rule(request, self):
                request.refused = rule.__name__
                return refusal
        if only_warms(request):
            return self.complete(request, Reply(finish="length", usage=(self.size(request), 0)))
        answer = self.handoff if request.asks_for_handoff else self.waiting.popleft() if self.waiting else self.script
        answer = answer(request) if callable(answer) else answer
        answer = Reply(answer) if isinstance(answer, str) else answer
        return self.complete(request, answer) if isinstance(answer, Reply) else answer

    def complete(self, request, reply):
        """Fills in what the script left open: ids, signatures, finish and usage."""
        made = [
            replace(call, id=self._call_id(request, n) if call.id is None else call.id)
            for n, call in enumerate(reply.calls)
        ]
        if made and "gemini" in self.rules:
            made[0] = replace(made[0], signature=digest(made[0].id))
        if self.cache and request.api == "messages":
            read, written = self.cache.use(request.body)
            reply = replace(reply, cached=read, written=written)
        reasoning = reply.reasoning
        if reasoning is None and {"claude", "deepseek"} & {*self.rules}:
            reasoning = f"Thought {self._number(request)}."
        written = int(Message("assistant", reply.text, made, reasoning=reasoning).tokens * self.scale)
        prompt = ollama_window(request, self) if request.truncated else self.size(request)
        return replace(
            reply,
            calls=made,
            reasoning=reasoning,
            signature=None if reasoning is None else sign_thinking(request, reasoning),
            finish=reply.finish or ("calls" if made else "stop"),
            usage=reply.usage or (prompt, written),
        )

    def events(self, request, reply):
        """The events that `reply` would stream as, for a script to bend into a Raw."""
        return list(EVENTS[request.api](request, self.whole(request, self.complete(request, reply))))

    def whole(self, request, reply):
        return WHOLE[request.api](request, reply, digest(self.key, request.asks_for_handoff, self._number(request)))

    def _number(self, request):
        """Asks are counted apart from other requests."""
        return len(self.asks) if request.asks_for_handoff else len(self.requests) - len(self.asks)

    def _call_id(self, request, n):
        unique = digest(self.key, request.asks_for_handoff, self._number(request), n)
        if "mistral" in self.rules:
            return unique[:9]
        return f"toolu_{unique}" if request.api == "messages" else f"call_{unique}"


class Server:
    """`url` ends in /v1. An unknown key reaches `default`. GET /v1/models tells only the windows put in `listed`."""

    def __init__(self):
        self.default = Model()
        self.models = {}
        self.listed = {}
        self.other_requests = []  # (method, path, headers, body) of all but the model APIs
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def model(self, *args, **kwargs):
        model = Model(*args, **kwargs)
        self.models[model.key] = model
        return model

    def __enter__(self):
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self):
        app = web.Application(client_max_size=2**28)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    async def _handle(self, http):
        raw = await http.read()
        headers = {name.lower(): value for name, value in http.headers.items()}
        key = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
        model = self.models.get(key, self.default)
        served = {**APIS, "ollama": PATHS["ollama"]}  # Some tests empty APIS, to have bodies kept unread.
        api = next((api for api, path in served.items() if path == http.path and http.method == "POST"), None)
        if api is None:
            self.other_requests.append((http.method, http.path_qs, headers, raw))
            return self._other(http, raw, model)
        request = read(api, json.loads(raw), raw=raw, headers=headers)
        request.answer = model.answer(request)
        try:
            return await _deliver(http, request, model)
        except (asyncio.CancelledError, ConnectionError):
            request.abandoned = True
            raise

    def _other(self, http, raw, model):
        if http.path == "/v1/models":
            data = [{"id": name, "object": "model", "max_model_len": size} for name, size in self.listed.items()]
            return web.json_response({"object": "list", "data": [{"id": "scripted", "object": "model"}, *data]})
        if http.path == "/v1/messages/count_tokens":
            return web.json_response({"input_tokens": model.size(read("messages", json.loads(raw)))})
        return web.json_response(error_body("chat", f"No route {http.path}"), status=404)


async def _deliver(http, request, model):
    answer, headers = request.answer, {}
    if isinstance(answer, Error):
        body = error_body(request.api, answer.body) if isinstance(answer.body, str) else answer.body
        return web.json_response(body, status=answer.status, headers=answer.headers)
    if isinstance(answer, Reply):
        whole, headers = model.whole(request, answer), answer.headers
        if not request.streams:
            return web.json_response(whole, headers=headers)
        events = EVENTS[request.api](request, whole)
        if request.api == "ollama":
            answer = Raw(list(map(json_line, events)), "application/x-ndjson")
        else:
            answer = Raw(list(map(sse, events)))
    response = web.StreamResponse(headers={"content-type": answer.content_type, **headers})
    for piece in answer.pieces:
        if isinstance(piece, int | float):
            await asyncio.sleep(piece)
        else:
            await response.prepare(http)
            await response.write(piece.encode() if isinstance(piece, str) else piece)
    if answer.abort:
        http.transport.close()
    return response
