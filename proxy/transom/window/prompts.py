"""The texts of `data/prompts.toml`, and the tags that set them apart from a conversation's own."""

import re
import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec
from msgspec import Struct

_TAGS = "context_(?:opening|window|guidance|reminder|fallback|rollout)|(?:user|system)_message|handoff(?:_request)?"
_OWN_TAG = re.compile(rf"<(?=[\s/]{{0,16}}(?:{_TAGS}|notes?|ledger|last_exchange|already_told\w*)\b)", re.IGNORECASE)


class Results(Struct, frozen=True):
    remaining: str
    rolled: str
    rolled_already: str
    too_soon: str
    exhausted: str
    no_room: str


class Schema(Struct, frozen=True):
    description: str
    parameters: dict[str, Any]


class Prompts(Struct, frozen=True):
    guidance: str
    reminder: str
    fallback: str
    seed: str
    recall: str
    opening: str
    data_label: str
    handoff_request: str
    rollout: str
    cut: str
    cut_readable: str
    media_cut: str
    left_out: str
    some_cut: str
    results: Results
    tools: dict[str, Schema]


@cache
def prompts() -> Prompts:
    return msgspec.convert(tomllib.loads((files("transom") / "data/prompts.toml").read_text("utf-8")), Prompts)


def escape(text: str) -> str:
    """Quoted text must not be able to close a fence or open one of its own."""
    return _OWN_TAG.sub("&lt;", text)


def tagged(tag: str, text: str, attributes: str = "") -> str:
    return f"<{tag}{attributes}>\n{text}\n</{tag}>"
