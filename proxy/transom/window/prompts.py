"""The texts of `data/prompts.toml`, and the tags that set them apart from a conversation's own."""

import re
import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec
from msgspec import Struct

_TAGS = (
    "context_(?:opening|window|guidance|reminder|fallback|rollout|recall)|handoff(?:_request)?|notes?|ledger|working_state"
    "|(?:user|system|client|assistant)_message|user_answer|tool_output|already_told_the_user"
)
_OWN_TAG = re.compile(rf"<(?=[\s/]{{0,16}}(?:{_TAGS})\b)", re.IGNORECASE)


class OpeningTexts(Struct, frozen=True):
    begin: str
    client: str
    older: str
    handoff_is_newer: str
    latest: str
    data: str
    earlier_handoff: str
    edited: str
    deleted: str
    exchange: str
    newest_above: str
    newest_below: str
    after_all: str
    among_tail: str
    before_tail: str
    gap_after: str
    older_handoff: str
    files: str
    trimmed: str
    left_out: str


class Results(Struct, frozen=True):
    remaining: str
    rolled: str
    rolled_already: str
    too_soon: str
    exhausted: str
    no_room: str
    not_kept: str
    waiting: str


class Schema(Struct, frozen=True):
    description: str
    parameters: dict[str, Any]


class Prompts(Struct, frozen=True):
    guidance: str
    reminder: str
    fallback: str
    seed: str
    recall: str
    recalled: str
    remembered: str
    memory: str
    window_size: str
    no_window_size: str
    opening: OpeningTexts
    handoff_request: str
    notes_are_kept: str
    chat_topics: str
    work_topics: str
    handoff_form: str
    rollout: str
    cut: str
    cut_readable: str
    media_cut: str
    gap: str
    excerpt: str
    in_result: str
    not_shown: str
    ledger_gap: str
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
