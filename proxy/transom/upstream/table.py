"""The windows in LiteLLM's model table, read from its wheel: importing litellm takes seconds and calls out."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import msgspec

from transom.upstream.discovery import Found

TABLE = "LiteLLM's model table"
_TABLE = "model_prices_and_context_window_backup.json"
_CONVERSING_MODES = (None, "chat", "responses", "completion")
_DATE = re.compile(r"[-@]20\d\d-?\d\d-?\d\d$")

PROVIDERS = {
    "api.openai.com": "openai",
    "api.anthropic.com": "anthropic",
    "generativelanguage.googleapis.com": "gemini",
    "api.mistral.ai": "mistral",
    "api.x.ai": "xai",
    "api.deepseek.com": "deepseek",
    "api.moonshot.ai": "moonshot",
    "api.z.ai": "zai",
    "api.minimax.io": "minimax",
    "api.deepinfra.com": "deepinfra",
    "api.fireworks.ai": "fireworks_ai",
    "api.cerebras.ai": "cerebras",
}
_INPUT_ONLY_FAMILY = re.compile(r"\bgpt-[5-9]|\bgemini", re.IGNORECASE)

# These OpenAI windows include 128,000 tokens that only output may use. The table gives the input limit for some
# models of the family and the whole window for others.
_SPLIT_WINDOW_FAMILY = re.compile(r"\bgpt-[5-9]")
_INPUT_SHARE = {400_000: 272_000, 1_050_000: 922_000}


class _Entry(msgspec.Struct):
    max_input_tokens: object = None
    mode: object = None
    litellm_provider: object = None


def litellm_file(relative: str) -> Path:
    """A file of the installed litellm package."""
    spec = find_spec("litellm")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("Transom needs the litellm package for its data files. Reinstall Transom.")
    return Path(spec.origin).parent / relative


def listed_window(model: str, provider: str | None = None) -> Found | None:
    """The most tokens that a prompt to `model` may hold. Only the figure of the provider that is called is certain."""
    name = model.lower()
    name = (name.split(":")[1] if name.startswith("ft:") else name).rpartition("/")[2]
    hosts = _windows().get(name) or _windows().get(_DATE.sub("", name))
    if not hosts:
        return None
    return Found(hosts[provider], TABLE) if provider in hosts else Found(max(hosts.values()), TABLE, guessed=True)


def bounds_output_too(found: Found | None, model: str) -> bool:
    """The table, and a list's `max_input_tokens`, give a limit on input alone for some models."""
    input_only = (
        found is None or found.source == TABLE or "max_input_tokens" in found.source or "LiteLLM" in found.source
    )
    return not (input_only or _INPUT_ONLY_FAMILY.search(model))


@cache
def _windows() -> dict[str, dict[object, int]]:
    """For each bare name, the largest window that each provider gives it."""
    windows: dict[str, dict[object, int]] = {}
    for key, entry in msgspec.json.decode(litellm_file(_TABLE).read_bytes(), type=dict[str, _Entry]).items():
        name, tokens = key.lower().rpartition("/")[2], entry.max_input_tokens
        if isinstance(tokens, int) and tokens > 0 and entry.mode in _CONVERSING_MODES:
            tokens = _INPUT_SHARE.get(tokens, tokens) if _SPLIT_WINDOW_FAMILY.search(name) else tokens
            hosts, provider = windows.setdefault(name, {}), str(entry.litellm_provider)
            hosts[provider] = max(tokens, hosts.get(provider, 0))
    return windows
