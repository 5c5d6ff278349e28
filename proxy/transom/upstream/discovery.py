"""Ask a server how large a model's window is.

The model list comes first. It either holds the figure or shows which server this is, and only that server's own
routes are asked next. What counts is the size that a model is loaded with, never the size it was trained for.
"""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct

Fetch = Callable[[str, str, bytes | None], Awaitable[Any]]
"""(method, url, body) to the parsed JSON of a 200, or None."""


class Found(Struct, frozen=True):
    tokens: int
    source: str
    provisional: bool = False
    """A safe figure for now: ask again on the next request."""
    truncates: bool = False
    """The server cuts an overflow silently."""


# Where an entry of the model list holds the window. Of several, the least counts.
_LISTED_FIELDS = (
    "meta.n_ctx",  # llama.cpp
    "max_model_len",  # vLLM, SGLang
    "context_length",  # OpenRouter, Together, Fireworks, Moonshot
    "top_provider.context_length",  # OpenRouter
    "context_window",  # Groq, Vercel
    "max_context_length",  # Mistral
    "max_input_tokens",  # Anthropic, LiteLLM
    "capabilities.limits.max_prompt_tokens",  # GitHub Copilot
)

# Ollama and LM Studio load a model with at least this much unless they are told otherwise.
_SMALLEST_DEFAULT = 4_096


@dataclass(frozen=True)
class _Probe:
    fetch: Fetch
    root: str
    model: str
    entry: Any
    """The model's entry in the model list, if it has one."""

    async def get(self, path: str) -> Any:
        return await self.fetch("GET", self.root + path, None)

    async def post(self, path: str, **fields: object) -> Any:
        return await self.fetch("POST", self.root + path, msgspec.json.encode({"model": self.model, **fields}))


async def discover(fetch: Fetch, base_url: str, model: str) -> Found | None:
    """The window that the server at `base_url` gives `model`, if it says."""
    listing = await fetch("GET", f"{base_url}/models", None)
    entries = _rows(listing, "data") or _rows(listing)
    entry = _entry(entries, model)
    server = next((server for server in _SERVERS if entries and server.recognises(entries)), None)
    listed = [(tokens, field) for field in _LISTED_FIELDS if (tokens := _tokens(entry, field))]
    if listed:
        tokens, field = min(listed)
        return Found(tokens, f"{field} in the upstream's /models")
    return await server.ask(_Probe(fetch, base_url.removesuffix("/v1"), model, entry)) if server else None


def _entry(entries: list[Any], model: str) -> Any:
    for name in (model, model.partition(":")[0]):
        for entry in entries:
            if entry.get("id") == name or name in _list(entry.get("aliases")):
                return entry
    answers_to_any_name = len(entries) == 1 and entries[0].get("owned_by") in ("llamacpp", "sglang")
    return entries[0] if answers_to_any_name else None


async def _llama_cpp(probe: _Probe) -> Found | None:
    routed = _at(probe.entry, "status") is not None
    props = await probe.get(f"/props?model={quote(probe.model, safe='')}" if routed else "/props")
    tokens = _tokens(props, "default_generation_settings.n_ctx")
    return Found(tokens, "llama.cpp /props") if tokens else None


async def _ollama(probe: _Probe) -> Found | None:
    running = await probe.get("/api/ps")
    if _at(running, "models") is None:
        return None
    name = probe.model.lower()
    if tokens := _ollama_loaded(running, name):
        return Found(tokens, "Ollama /api/ps", truncates=True)
    shown = await probe.post("/api/show")
    if shown is None:
        return Found(_SMALLEST_DEFAULT, "Ollama's smallest default", provisional=True, truncates=True)
    trained = _tokens(_at(shown, "model_info"), f"{_at(shown, 'model_info', 'general.architecture')}.context_length")
    await probe.post("/api/generate", stream=False)
    if tokens := _ollama_loaded(await probe.get("/api/ps"), name):
        return Found(tokens, "Ollama /api/ps", truncates=True)
    num_ctx = re.search(r"^num_ctx +([1-9]\d{0,8})$", str(_at(shown, "parameters")), re.MULTILINE)
    tokens = int(num_ctx[1]) if num_ctx else _SMALLEST_DEFAULT
    return Found(min(tokens, trained or tokens), "Ollama's smallest default", provisional=True, truncates=True)


def _ollama_loaded(running: Any, name: str) -> int | None:
    rows = (row for row in _rows(running, "models") if str(row.get("name")).lower() in (name, f"{name}:latest"))
    return _tokens(next(rows, None), "context_length")


async def _lm_studio(probe: _Probe) -> Found | None:
    rows = _rows(await probe.get("/api/v0/models"), "data")
    if tokens := _tokens(_entry(rows, probe.model), "loaded_context_length"):
        return Found(tokens, "LM Studio /api/v0/models", truncates=True)
    return Found(_SMALLEST_DEFAULT, "LM Studio's default", provisional=True, truncates=True) if rows else None


async def _litellm(probe: _Probe) -> Found | None:
    rows = [row for row in _rows(await probe.get("/model/info"), "data") if row.get("model_name") == probe.model]
    sizes = [tokens for row in rows if (tokens := _tokens(row, "model_info.max_input_tokens"))]
    return Found(min(sizes), "LiteLLM /model/info") if sizes else None


@dataclass(frozen=True)
class _Server:
    marks: dict[str, object]
    """What an entry of its model list holds."""
    ask: Callable[[_Probe], Awaitable[Found | None]]

    def recognises(self, entries: list[Any]) -> bool:
        return any(all(entry.get(key) == value for key, value in self.marks.items()) for entry in entries)


_SERVERS = (
    _Server({"owned_by": "llamacpp"}, _llama_cpp),
    _Server({"owned_by": "library"}, _ollama),
    _Server({"owned_by": "organization_owner"}, _lm_studio),
    _Server({"owned_by": "openai", "created": 1677610602}, _litellm),
)


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _rows(value: Any, *keys: str) -> list[dict[str, Any]]:
    return [row for row in _list(_at(value, *keys)) if isinstance(row, dict)]


def _tokens(value: Any, field: str) -> int | None:
    tokens = _at(value, field) or _at(value, *field.split("."))
    return tokens if type(tokens) is int and tokens > 0 else None
