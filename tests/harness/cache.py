"""Anthropic's prompt cache, by the rules of its documentation. Nothing expires."""

import hashlib
import json
from itertools import accumulate
from typing import NamedTuple

from .reading import IMAGE_TOKENS, IMAGES, count, without_markers

LOOK_BACK = 20  # blocks, the marked one included
SHORTEST = 1024  # tokens


class Use(NamedTuple):
    read: int
    written: int


class Block(NamedTuple):
    identity: object
    tokens: int
    marked: bool = False
    takes_marker: bool = True


class PromptCache:
    """Only a marker writes an entry, and only a marker finds one.

    Each of several parallel calls or results is a block of its own, though Anthropic's own host counts a run as one.
    """

    def __init__(self):
        self.entries = set()

    def use(self, body):
        blocks, hashed, prefixes = list(_blocks(body)), hashlib.blake2b(body["model"].encode()), []
        for block in blocks:
            hashed.update(json.dumps(block.identity).encode())
            prefixes.append(hashed.digest())
        sizes = list(accumulate(block.tokens for block in blocks))
        markers = [at for at, block in enumerate(blocks) if block.marked]
        if body.get("cache_control"):
            markers.append(max(at for at, block in enumerate(blocks) if block.takes_marker))
        markers = [at for at in markers if sizes[at] >= SHORTEST]
        in_reach = (at for marker in markers for at in range(max(0, marker - LOOK_BACK + 1), marker + 1))
        read = max((sizes[at] for at in in_reach if prefixes[at] in self.entries), default=0)
        self.entries.update(prefixes[at] for at in markers)
        return Use(read, max((sizes[at] for at in markers), default=0) - read)


def _json(value):
    return json.dumps(value, ensure_ascii=False) if value else ""


def _parts(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _blocks(body):
    for tool in body.get("tools") or []:
        yield Block(plain := without_markers(tool), count(_json(plain)), "cache_control" in tool)
    yield from (_block("system", part) for part in _parts(body.get("system")))
    parts = [(message["role"], part) for message in body["messages"] for part in _parts(message["content"])]
    has_images = any(one["type"] in IMAGES for _, part in parts for one in (part, *_inner(part)))
    # A change of these voids the messages, and leaves the tools and the system prompt cached.
    voiding = body.get("tool_choice", {"type": "auto"}), body.get("thinking"), has_images
    for at, (role, part) in enumerate(parts):
        yield _block(role if at else (role, voiding), part)


def _inner(part):
    return _parts(part.get("content")) if part["type"] == "tool_result" else []


def _block(role, part):
    both = part, *_inner(part)
    texts = [one.get("text") or one.get("thinking") or _json(one.get("input")) for one in both]
    tokens = sum(map(count, texts)) + IMAGE_TOKENS * sum(one["type"] in IMAGES for one in both)
    marked = any("cache_control" in one for one in both)
    return Block((role, without_markers(part)), tokens, marked, "thinking" not in part["type"])
