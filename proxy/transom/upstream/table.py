"""The windows in LiteLLM's model table, read from its wheel: importing litellm takes seconds and calls out."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import msgspec

_TABLE = "model_prices_and_context_window_backup.json"
_CONVERSING_MODES = (None, "chat", "responses", "completion")
_DATE = re.compile(r"[-@]20\d\d-?\d\d-?\d\d$")

# The table lists these makers' models under a prefix that their own APIs do not use.
_MAKERS = ("gemini", "mistral", "xai", "deepseek", "moonshot", "zai", "minimax", "dashscope")

# These OpenAI windows include 128,000 tokens that only output may use. The table gives the input limit for some
# models of the family and the whole window for others.
_SPLIT_WINDOW_FAMILY = re.compile(r"\bgpt-[5-9]")
_INPUT_SHARE = {400_000: 272_000, 1_050_000: 922_000}


class _Entry(msgspec.Struct):
    max_input_tokens: object = None
    mode: object = None


def litellm_file(relative: str) -> Path:
    """A file of the installed litellm package."""
    spec = find_spec("litellm")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("Transom needs the litellm package for its data files. Reinstall Transom.")
    return Path(spec.origin).parent / relative


def listed_window(model: str) -> int | None:
    """The most tokens that a prompt to `model` may hold, by the table. An input-only limit gets no output added."""
    name = model.lower()
    if name.startswith("ft:"):
        name = name.split(":")[1]
    windows = _windows()
    parts = name.rsplit("/", 6)
    names = ["/".join(parts[start:]) for start in range(len(parts))]
    return next((windows[n] for n in (*names, *(_DATE.sub("", n) for n in names)) if n in windows), None)


@cache
def _windows() -> dict[str, int]:
    """Each name's window: its own entry, else its maker's, else the smallest that any host gives it."""
    entries = msgspec.json.decode(litellm_file(_TABLE).read_bytes(), type=dict[str, _Entry])
    own: dict[str, int] = {}
    makers: dict[str, int] = {}
    hosted: dict[str, int] = {}
    for key, entry in entries.items():
        name, tokens = key.lower(), entry.max_input_tokens
        if not isinstance(tokens, int) or tokens <= 0 or entry.mode not in _CONVERSING_MODES:
            continue
        if _SPLIT_WINDOW_FAMILY.search(name):
            tokens = _INPUT_SHARE.get(tokens, tokens)
        own[name] = min(tokens, own.get(name, tokens))
        provider, _, rest = name.partition("/")
        if provider in _MAKERS:
            makers[rest] = min(tokens, makers.get(rest, tokens))
        bare = name.rpartition("/")[2]
        hosted[bare] = min(tokens, hosted.get(bare, tokens))
    return hosted | makers | own
