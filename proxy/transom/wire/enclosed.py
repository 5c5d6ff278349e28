"""What a message holds besides its own words: documents, files, and the work of a provider's own tools.

Providers keep adding types of block, so every string counts as text unless it is known not to be.
"""

import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from transom.history.items import Item, unescaped
from transom.wire import content
from transom.wire.codec import Json, as_object, as_text, objects

_REASONING = ("thinking", "redacted_thinking", "reasoning")
_NOT_TEXT = re.compile(
    r"type|status|signature|fingerprint|media_type|cache_control|citations|caller|(?:\w+_)?id|encrypted_\w+"
)
_ENCODED = re.compile(r"data:[^,\s]*,|[A-Za-z0-9+/]{200,}=*\Z")
_DEEPEST = 12


def with_parts(item: Item, body: Any) -> Item:
    """The item with what the parts of its content enclose."""
    if not item.media:
        return item
    parts = content.parts_of(body)
    results = [part for part in parts if content.kind_of(part) == "tool_result"]
    parts += [inner for result in results for inner in objects(result.get("content"))]
    return with_blocks(item, [part for part in parts if content.is_enclosure(part)])


def with_blocks(item: Item, blocks: list[Json]) -> Item:
    """The text of each block follows a line that names its type."""
    sections = []
    attachments: list[str] = []
    for block in blocks:
        attachments += filter(None, map(_attachment, content.media_within(block)))
        if text := "\n".join(_texts(block, _DEEPEST)):
            sections.append(f"[{content.kind_of(block)}]\n{text}")
    return replace(item, enclosed="\n".join(sections), attachments=tuple(dict.fromkeys(attachments)))


def _attachment(part: Json) -> str:
    """The kind of a part that cannot be read back as text."""
    is_text = content.kind_of(as_object(part.get("source"))) in ("text", "content")
    return "" if is_text else content.MEDIA_KINDS[content.kind_of(part)]


def _texts(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, str):
        if value.strip() and not _ENCODED.match(value):
            yield value
    elif isinstance(value, list) and depth:
        for inner in value:
            yield from _texts(inner, depth - 1)
    elif isinstance(value, dict) and depth:
        yield from _texts(_text_fields(value), depth - 1)


def _text_fields(block: Json) -> list[Any]:
    kind = content.kind_of(block)
    if kind in (*_REASONING, "base64") or content.MEDIA_KINDS.get(kind) in ("image", "audio"):
        return []
    return [
        unescaped(as_text(value)) if name in ("input", "arguments") else value
        for name, value in block.items()
        if not _NOT_TEXT.fullmatch(name)
    ]
