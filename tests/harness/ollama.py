"""Ollama's routes beside `/api/chat`, and its way of loading a model."""

import asyncio
import hashlib
import json

from aiohttp import web

from .upstream import Server

RUNNER_OPTIONS = ("num_ctx", "num_batch", "num_gpu", "main_gpu", "use_mmap", "num_thread")


class ScriptedOllama(Server):
    """It has one model, `name`. Requests that have no key reach `default`, as they do with Ollama's clients."""

    name = "tiny:latest"

    def __init__(self, window=4096, trained=32768):
        super().__init__()
        self.default.window = window
        self.trained = trained
        self.parameters = 70 * 10**9
        self.system = ""
        self.saved = []  # The model's own messages. A test gives its Model a `size` that counts them.
        self.loads = []  # The runner's options, each time that the model was loaded.
        self.pull_may_end = asyncio.Event()

    @property
    def root(self):
        return self.url.removesuffix("/v1")

    def end_pull(self):
        self._loop.call_soon_threadsafe(self.pull_may_end.set)

    async def _handle(self, http):
        if http.path.startswith("/api/blobs/") and http.method == "POST":
            return await _take_blob(http)
        if http.path == "/api/pull":
            return await self._pull(http)
        if http.path in ("/api/chat", "/api/generate"):
            body = await http.json()
            if body["model"] not in (self.name, self.name.removesuffix(":latest")):
                return web.json_response({"error": f"model '{body['model']}' not found"}, status=404)
            self._load(body)
            if http.path == "/api/chat" and not body.get("messages"):
                return web.json_response({"message": {"role": "assistant"}, "done": True, "done_reason": "load"})
        return await super()._handle(http)

    def _load(self, body):
        options = {name: value for name, value in (body.get("options") or {}).items() if name in RUNNER_OPTIONS}
        wanted = {"num_ctx": self.default.window, **options, "shift": body.get("shift", True)}
        if self.loads[-1:] != [wanted]:
            self.loads.append(wanted)

    async def _pull(self, http):
        response = web.StreamResponse(headers={"content-type": "application/x-ndjson"})
        await response.prepare(http)
        await response.write(b'{"status":"pulling manifest"}\n')
        await self.pull_may_end.wait()
        await response.write(b'{"status":"success"}\n')
        return response

    def _other(self, http, raw, model):
        if http.path == "/":
            return web.Response(text="Ollama is running")
        facts = {"general.architecture": "llama", "llama.context_length": self.trained}
        facts["general.parameter_count"] = self.parameters
        running = [{"name": self.name, "context_length": load["num_ctx"]} for load in self.loads[-1:]]
        answers = {
            "/v1/models": {"data": [{"id": self.name, "owned_by": "library"}]},
            "/api/tags": {"models": [{"name": self.name}]},
            "/api/show": {"model_info": facts, "system": self.system, "messages": self.saved},
            "/api/ps": {"models": running},
            "/api/generate": {"response": "Written.", "done": True},
        }
        if http.path not in answers:
            return web.Response(text="404 page not found", status=404)
        return web.Response(text=json.dumps(answers[http.path]), content_type="application/json")


async def _take_blob(http):
    digest = hashlib.sha256()
    async for piece in http.content.iter_any():
        digest.update(piece)
    is_whole = http.path.endswith(f"sha256:{digest.hexdigest()}")
    return web.Response(status=201) if is_whole else web.json_response({"error": "digest mismatch"}, status=400)
