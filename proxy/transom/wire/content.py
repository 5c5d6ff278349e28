"""A message's content, where it is a string or a list of typed parts."""

from collections.abc import Iterator
from typing import Any, Literal

from transom.history.canonical import digest
from transom.wire.codec import Json, as_object, as_text, encode, objects
from transom.wire.media import media_tokens

Media = tuple[tuple[int, int], ...]

_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_OF_THE_TEXT = ("annotations", "citations", "logprobs")
_STRUCTURE = ("tool_use", "tool_result", "thinking", "redacted_thinking")
MEDIA_KINDS: dict[str, Literal["image", "audio", "file"]] = {
    "image_url": "image",
    "input_image": "image",
    "image": "image",
    "computer_screenshot": "image",
    "video_url": "file",
    "input_audio": "audio",
    "audio_url": "audio",
    "file": "file",
    "input_file": "file",
    "document": "file",
}
_DEEPEST_MEDIA = 4
_DATA_FIELDS = ("url", "data", "file_data", "image_url", "file_url")


def is_from_program(call: Json) -> bool:
    """Messages and Responses both name a call's `caller`."""
    caller = call.get("caller")
    return isinstance(caller, dict) and caller.get("type", "direct") != "direct"


def kind_of(part: Json) -> str:
    return as_text(part.get("type"))


def read(content: Any, separator: str = "\n") -> tuple[str, Media]:
    """Raises ValueError if it has another type."""
    if content is None or isinstance(content, str):
        return content or "", ()
    if not isinstance(content, list | dict):
        raise ValueError("its content must be a string or a list of parts")
    texts, media = [], []
    for part in parts_of(content):
        kind = kind_of(part)
        if kind in _TEXT_FIELDS:
            texts.append(as_text(part.get(_TEXT_FIELDS[kind])))
        elif is_enclosure(part):
            media.append(_measure(part, kind))
    return separator.join(filter(None, texts)), tuple(media)


def is_enclosure(part: Json) -> bool:
    """Whether it is neither text, reasoning, a call nor a result."""
    kind = kind_of(part)
    return kind not in _TEXT_FIELDS and kind not in _STRUCTURE


def blocks(content: Any) -> tuple[str, ...]:
    """Its texts, if it has several."""
    if not isinstance(content, list) or len(content) < 2:
        return ()
    return tuple(as_text(part.get("text")) for part in parts_of(content) if _TEXT_FIELDS.get(kind_of(part)) == "text")


def parts_of(content: Any, text_type: str = "text") -> list[Json]:
    entries = content if isinstance(content, list) else [content] if content else []
    return [entry if isinstance(entry, dict) else {"type": text_type, "text": as_text(entry)} for entry in entries]


def media_parts(content: Any) -> list[Json]:
    return [_unmarked(part) for part in objects(content) if kind_of(part) in MEDIA_KINDS]


def replaced(content: Any, text: str, keep_media: bool, text_type: str = "text") -> Any:
    """With one text in place of all its texts."""
    if not isinstance(content, list | dict):
        return text if text or content is not None else None
    parts, placed = [], not text
    for part in parts_of(content):
        kind = kind_of(part)
        if kind in _TEXT_FIELDS and not placed:
            parts.append({**part, _TEXT_FIELDS[kind]: text, **{name: [] for name in _OF_THE_TEXT if part.get(name)}})
            placed = True
        elif kind in _STRUCTURE or (keep_media and kind not in _TEXT_FIELDS):
            parts.append(part)
    parts += [] if placed else [{"type": text_type, "text": text}]
    marker = marker_in(content)
    return marked(parts, marker) if marker and parts and not marker_in(parts) else parts


def with_block(content: Any, text: str, text_type: str = "text") -> list[Json]:
    return [*parts_of(content, text_type), {"type": text_type, "text": text}]


def appended(content: Any, suffix: str, text_type: str = "text") -> Any:
    """Extends the last text, so that a client that flips between a string and parts sends the same tokens."""
    if not isinstance(content, list | dict):
        return as_text(content) + suffix
    parts = parts_of(content, text_type)
    if parts and _TEXT_FIELDS.get(kind_of(parts[-1])) == "text":
        return [*parts[:-1], {**parts[-1], "text": as_text(parts[-1].get("text")) + suffix}]
    return [*parts, {"type": text_type, "text": suffix.lstrip()}]


def extended_prompt(content: Any, preamble: str, text_type: str = "text") -> Any:
    """A new part leaves the client's own cache marker good for its other conversations."""
    if isinstance(content, list) and content:
        return [*content, {"type": text_type, "text": preamble}]
    return f"{as_text(content)}\n\n{preamble}" if content else preamble


def marker_in(content: Any) -> Any:
    for part in reversed(content) if isinstance(content, list) else ():
        if isinstance(part, dict) and (marker := part.get("cache_control") or marker_in(part.get("content"))):
            return marker
    return None


def marked(content: Any, marker: Any) -> Any:
    parts = parts_of(content)
    if not parts or "thinking" in kind_of(parts[-1]):
        return content
    return [*parts[:-1], {**parts[-1], "cache_control": marker}]


def unmark(holder: Json) -> None:
    holder.pop("cache_control", None)
    for part in objects(holder.get("content")):
        unmark(part)


def _unmarked(part: Json) -> Json:
    return {key: value for key, value in part.items() if key != "cache_control"}


def media_within(value: Any, depth: int = 0) -> Iterator[Json]:
    """The result of a provider's own tool may hold a file, which is billed as a file and not as its base64."""
    if isinstance(value, dict) and kind_of(value) in MEDIA_KINDS:
        yield value
    elif isinstance(value, dict | list) and depth < _DEEPEST_MEDIA:
        for inner in value.values() if isinstance(value, dict) else value:
            yield from media_within(inner, depth + 1)


def _beyond_its_bytes(part: Json) -> int:
    return _measure(part, kind_of(part))[1] - len(encode(part)) // 4


def _measure(part: Json, kind: str) -> tuple[int, int]:
    if kind not in MEDIA_KINDS:
        return digest(kind), len(encode(part)) // 4 + sum(map(_beyond_its_bytes, media_within(part)))
    holder = as_object(part.get(kind) or part.get("source")) or part
    data = next((holder[name] for name in (*_DATA_FIELDS, kind) if isinstance(holder.get(name), str)), None)
    if holder.get("type") in ("text", "content"):
        text = as_text(data or holder.get("content"))
        return digest(text), len(text.encode()) // 4
    detail = holder.get("detail")
    return digest(data or as_text(holder.get("file_id"))), media_tokens(
        MEDIA_KINDS[kind], data, as_text(detail) or None
    )
