"""Ask a server how large a model's window is, and what else it knows of the model.

The model list comes first. It either holds the figure or shows which server this is, and only that server's own
routes are asked next. What counts is the size that a model is loaded with, never the size it was trained for.
"""

import json
import logging
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import replace

from transom.history.canonical import measure
from transom.history.items import Item, Role
from transom.history.steps import Usage
from transom.window.small import parameters_in
from transom.wire.api import Loading

Fetch = Callable[[str, str, bytes | None], Awaitable[Any]]
"""(method, url, body) to the parsed JSON of a 200, or None."""


class LocalServer(StrEnum):
    """The programs with which people run a model at home."""

    LLAMA_CPP = "llama.cpp"
    OLLAMA = "Ollama"
    LM_STUDIO = "LM Studio"


class Found(Struct, frozen=True):
    tokens: int
    source: str
    provisional: bool = False
    """A safe figure for now: ask again on the next request."""
    truncates: bool = False
    """The server cuts an overflow silently."""
    guessed: bool = False
    """It is the largest figure that any host gives the model's name."""
    price_tier: int | None = None
    """A prompt size above which every token costs more."""
    server: LocalServer | None = None
    parameters: int | None = None
    """The model's number of parameters, if the server reports it."""
    system: str = ""
    """The system prompt that the server adds to a request that does not begin with one."""
    saved_tokens: int = 0
    """Roughly, the messages that are saved in the model, which the server puts before those of every request."""


# Where an entry of the model list holds the window. Of several, the least counts.
_LISTED_FIELDS = (
    "meta.n_ctx",  # llama.cpp, for one slot
    "loaded_context_length",  # LM Studio's own list, which also has the trained size
    "max_model_len",  # vLLM, SGLang
    "context_length",  # OpenRouter, Together
    "context_window",  # Groq
    "max_context_length",  # Mistral
    "max_input_tokens",  # Anthropic, LiteLLM
    "capabilities.limits.max_prompt_tokens",  # GitHub Copilot
)
LEAST_PRICE_TIER = 100_000
"""Keeping under a lower one would cost more in rollovers than it saves."""
_ROUTING_SUFFIX = re.compile(r":(?:nitro|floor|online|exacto)$")  # OpenRouter's, which its list leaves out

# Ollama and LM Studio load a model with at least this much unless they are told otherwise.
_SMALLEST_DEFAULT = 4_096

_Row = dict[str, Any]


@dataclass(frozen=True)
class _Probe:
    fetch: Fetch
    root: str
    model: str
    entry: _Row
    """The model's entry in the model list; empty if it has none."""
    recognised: bool
    loading: Loading | None = None

    async def get(self, path: str) -> Any:
        return await self.fetch("GET", self.root + path, None)

    async def post(self, path: str, **fields: object) -> Any:
        return await self.fetch("POST", self.root + path, json.dumps({"model": self.model, **fields}).encode())

    @property
    def quoted_model(self) -> str:
        return quote(self.model, safe="", errors="replace")


async def discover(
    fetch: Fetch, base_url: str, model: str, loading: Loading | None = None, tries_each: bool = True
) -> Found | None:
    """The window that the server at `base_url` gives `model`, if it says. A server that loads on demand loads it.

    `loading` is that of a request in Ollama's own API. Without `tries_each`, a server that its model list does not
    identify is asked nothing more.
    """
    root = base_url.removesuffix("/v1")
    if loading and (found := await _ollama(_Probe(fetch, root, model, {}, bool(loading.window), loading))):
        return found
    listing = await fetch("GET", f"{base_url}/models", None)
    entries = _rows(listing, "data") or _rows(listing)
    if not entries:
        return None
    entry = _entry(entries, model)
    adapted = _entry(entries, str(entry["parent"])) if entry.get("parent") else {}  # the model under a LoRA adapter
    if found := _listed(entry) or _listed(adapted):
        return replace(found, server=_lister(entry), parameters=_tokens(entry, "meta.n_params"))
    asks = [ask for made_by_it, ask in _SERVERS if all(map(made_by_it, entries))]
    probe = _Probe(fetch, root, model, entry, recognised=bool(asks))
    # Plain HTTP means a self-hosted server, so where the list does not say which, each is tried. "system" is OpenAI.
    if tries_each and not asks and base_url.startswith("http://") and not any(map(_owned_by("system"), entries)):
        asks = [_llama_cpp, _ollama, _lm_studio, _litellm]
    for ask in asks:
        if found := await ask(probe):
            return found
    return None


def warn_of_shift(found: Found | None, usage: Usage | None) -> None:
    """Ollama lets a reply outgrow the window, and a request that forbade this would make it load the model again."""
    if not (found and usage and found.server is LocalServer.OLLAMA) or found.provisional:
        return
    if usage.prompt + usage.completion > found.tokens:
        logging.getLogger("transom").warning(
            "A reply outgrew the window of %d tokens, so Ollama dropped the start of the prompt to finish it. "
            "Raise num_ctx, or [budget] output_reserve.",
            found.tokens,
        )


def _entry(entries: list[_Row], model: str) -> _Row:
    for name in (model, _ROUTING_SUFFIX.sub("", model)):
        for entry in entries:
            if entry.get("id") == name or name in _list(entry.get("aliases")):
                return entry
    only, *others = entries
    answers_to_any_name = not others and only.get("owned_by") in ("llamacpp", "sglang") and "status" not in only
    return only if answers_to_any_name else {}


def _listed(entry: Any) -> Found | None:
    sizes = [(tokens, field) for field in _LISTED_FIELDS if (tokens := _tokens(entry, field))]
    tiers = (_tokens(row, "min_prompt_tokens") or 0 for row in _rows(entry, "pricing", "overrides"))  # OpenRouter
    tier = min((tier for tier in tiers if tier >= LEAST_PRICE_TIER), default=None)
    return Found(min(sizes)[0], f"{min(sizes)[1]} in the upstream's /models", price_tier=tier) if sizes else None


def _lister(entry: _Row) -> LocalServer | None:
    """The local server that wrote an entry which holds a window."""
    if entry.get("owned_by") == "llamacpp":
        return LocalServer.LLAMA_CPP
    return LocalServer.LM_STUDIO if "loaded_context_length" in entry else None


async def _llama_cpp(probe: _Probe) -> Found | None:
    path = "/props"
    if probe.recognised and "status" in probe.entry:
        # A router. This makes it load the model, and waits for that longer than a GET may.
        await probe.post("/tokenize", content="")
        path += f"?model={probe.quoted_model}"
    tokens = _tokens(await probe.get(path), "default_generation_settings.n_ctx")
    if not tokens:
        return None
    parameters = _tokens(probe.entry, "meta.n_params")
    return Found(tokens, "llama.cpp /props", server=LocalServer.LLAMA_CPP, parameters=parameters)


async def _ollama(probe: _Probe) -> Found | None:
    if not probe.recognised and not isinstance(_at(await probe.get("/api/ps"), "models"), list):
        return None
    shown = await probe.post("/api/show")
    if not (found := await _ollama_window(probe, shown)):
        return None
    counted = _tokens(_at(shown, "model_info"), "general.parameter_count")
    system = _at(shown, "system")
    saved = (Item(Role.USER, str(row.get("content"))) for row in _rows(shown, "messages"))
    return replace(
        found,
        server=LocalServer.OLLAMA,
        parameters=counted or _parameters(_at(shown, "details", "parameter_size")),
        system=system if isinstance(system, str) else "",
        saved_tokens=sum(weight for _, weight in map(measure, saved)),
    )


async def _ollama_window(probe: _Probe, shown: Any) -> Found | None:
    name = probe.model.lower()
    trained = _ollama_trained(shown)
    asked, fields = probe.loading or (None, {})
    if asked and trained and trained < asked:
        return Found(trained, "Ollama /api/show", truncates=True)
    if asked:
        return Found(asked, "num_ctx in the request", provisional=shown is None, truncates=True)
    # A model that is made from a cloud model may have any name.
    if name.endswith((":cloud", "-cloud")) or _at(shown, "remote_host"):
        return Found(trained, "Ollama /api/show") if trained else None
    # An empty prompt only loads. A running model needs it too: another client may have loaded it with a larger
    # num_ctx, which the next request without one would undo.
    loaded = await probe.post("/api/generate", stream=False, **fields)
    running = _rows(await probe.get("/api/ps"), "models")
    own = [row for row in running if str(row.get("name")).lower() in (name, f"{name}:latest")]
    if loaded and not own:
        # Models with the same weights share a runner, which keeps the name of the first.
        size = ("details", "parameter_size")
        own = [row for row in running if _at(row, *size) == _at(shown, *size)]
    if tokens := _least(own, "context_length"):
        return Found(tokens, "Ollama /api/ps", truncates=True)
    num_ctx = re.search(r"^num_ctx +([1-9]\d{0,8})$", str(_at(shown, "parameters")), re.MULTILINE)
    tokens, source = (
        (int(num_ctx[1]), "num_ctx in the Modelfile") if num_ctx else (_SMALLEST_DEFAULT, "smallest default")
    )
    return Found(min(tokens, trained or tokens), f"Ollama's {source}", provisional=True, truncates=True)


def _ollama_trained(shown: Any) -> int | None:
    facts = _at(shown, "model_info")
    return _tokens(facts, f"{_at(facts, 'general.architecture')}.context_length")


async def _lm_studio(probe: _Probe) -> Found | None:
    async def candidates() -> list[_Row]:
        rows = [row for row in _rows(await probe.get("/api/v0/models"), "data") if "state" in row]
        # A name that it does not know is answered by a model that is loaded.
        return [row for row in rows if row.get("id") == probe.model] or [
            row for row in rows if row.get("type") != "embeddings"
        ]

    rows = await candidates()
    if not rows:
        return None
    if not any(row["state"] == "loaded" and row.get("id") == probe.model for row in rows):
        # Its own route for loading would pin the model in memory; a request loads it just in time.
        await probe.post("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=1)
        rows = await candidates()
    # This list is there from version 0.4 on.
    models = _rows(await probe.get("/api/v1/models"), "models")
    found = _lm_studio_window(probe, rows, models)
    names = [row.get("id") for row in rows if row["state"] == "loaded"] or [probe.model]
    sizes = (
        _parameters(row.get("params_string"))
        for row in models
        if row.get("key") in names or any(one.get("id") in names for one in _rows(row, "loaded_instances"))
    )
    return replace(found, server=LocalServer.LM_STUDIO, parameters=min(filter(None, sizes), default=None))


def _lm_studio_window(probe: _Probe, rows: list[_Row], models: list[_Row]) -> Found:
    """`rows` are from its old list of models, and `models` from its new one."""
    if tokens := _least(rows, "loaded_context_length"):
        return Found(tokens, "LM Studio /api/v0/models", truncates=True)
    # That field is not documented, and this one is.
    own = [
        one
        for row in models
        for one in _rows(row, "loaded_instances")
        if probe.model in (one.get("id"), row.get("key"))
    ]
    if tokens := _least(own, "config.context_length"):
        return Found(tokens, "LM Studio /api/v1/models", truncates=True)
    tokens = min(_SMALLEST_DEFAULT, _least(rows, "max_context_length") or _SMALLEST_DEFAULT)
    return Found(tokens, "LM Studio's default", provisional=True, truncates=True)


async def _litellm(probe: _Probe) -> Found | None:
    rows = [row for row in _rows(await probe.get("/model/info"), "data") if row.get("model_name") == probe.model]
    tokens = _least(rows, "model_info.max_input_tokens")
    return Found(tokens, "LiteLLM /model/info") if tokens else None


async def _anthropic(probe: _Probe) -> Found | None:
    """Its list comes in pages and has no aliases."""
    return None if probe.entry else _listed(await probe.get(f"/v1/models/{probe.quoted_model}"))


def _owned_by(owner: str) -> Callable[[_Row], bool]:
    return lambda entry: entry.get("owned_by") == owner


def _owned_by_namespace(entry: _Row) -> bool:
    *_, namespace, name = f"library/{entry.get('id')}".split("/")
    return ":" in name and entry.get("owned_by") == namespace


# What holds for every entry of a server's model list, and how to ask that server.
_SERVERS: tuple[tuple[Callable[[_Row], bool], Callable[[_Probe], Awaitable[Found | None]]], ...] = (
    (_owned_by("llamacpp"), _llama_cpp),
    (_owned_by_namespace, _ollama),
    (_owned_by("organization_owner"), _lm_studio),
    (lambda entry: entry.get("created") == 1677610602, _litellm),
    (lambda entry: entry.get("type") == "model" and "max_input_tokens" in entry, _anthropic),
)


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _rows(value: Any, *keys: str) -> list[_Row]:
    return [row for row in _list(_at(value, *keys)) if isinstance(row, dict)]


def _tokens(value: Any, field: str) -> int | None:
    tokens = _at(value, field) or _at(value, *field.split("."))
    return tokens if type(tokens) is int and tokens > 0 else None


def _parameters(label: Any) -> int | None:
    return parameters_in(label) if isinstance(label, str) else None


def _least(rows: list[_Row], field: str) -> int | None:
    return min((tokens for row in rows if (tokens := _tokens(row, field))), default=None)
