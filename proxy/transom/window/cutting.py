"""Taking the middle out of what is too long."""

import json
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from transom.history.items import Call, Item
from transom.history.steps import Cut
from transom.history.targets import parse_arguments
from transom.window.prompts import prompts

# About the length of a marker: a smaller cut would save nothing.
_WORTH_CUTTING = 100


def shorten(text: str, keep: int | None, message_id: int, reader: str, offset: int = 0) -> str:
    """`offset` is where the text begins in the message as the model reads it back."""
    if keep is None or len(text) <= keep + _WORTH_CUTTING:
        return text
    front = keep * 3 // 5
    template = prompts().cut_readable.replace("context_history", reader) if reader else prompts().cut
    marker = template.format(n_characters=len(text) - keep, id=message_id, offset=max(0, offset + front))
    return f"{text[:front]}\n{marker}\n{text[len(text) - (keep - front) :]}"


def cut_item(item: Item, cut: Cut, message_id: int) -> Item:
    results, offset = [], 0
    for position, result in enumerate(item.results):
        keep = None if position in cut.spared else cut.results
        results.append(replace(result, text=shorten(result.text, keep, message_id, cut.reader, offset)))
        offset += len(result.text) + 1 if result.text else 0
    text = shorten(item.text, cut.text, message_id, cut.reader, offset - item.thought_length)
    if item.media and not cut.media:
        marker = prompts().media_cut.format(id=message_id)
        if results and not text:
            results[-1] = replace(results[-1], text=f"{results[-1].text}\n{marker}".lstrip())
        else:
            text = f"{text}\n{marker}".lstrip()
    return replace(
        item,
        text=text,
        results=tuple(results),
        reasoning=item.reasoning if item.signed else shorten(item.reasoning, cut.text, message_id, ""),
        calls=tuple(
            Call(call.id, call.name, _shorten_arguments(call.arguments, cut, message_id)) for call in item.calls
        ),
        media=item.media if cut.media else (),
    )


def _shorten_arguments(arguments: str, cut: Cut, message_id: int) -> str:
    """The result is always a JSON object."""
    keep = cut.text
    if keep is None or len(arguments) <= keep + _WORTH_CUTTING:
        return arguments

    def walk(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: walk(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [walk(inner) for inner in value]
        return shorten(value, keep, message_id, "") if isinstance(value, str) else value

    if parsed := parse_arguments(arguments):
        with suppress(ValueError, RecursionError):
            shorter = json.dumps(walk(parsed), ensure_ascii=False, allow_nan=False).encode(errors="replace").decode()
            if len(shorter) <= 3 * keep + 4 * _WORTH_CUTTING:
                return shorter
    return json.dumps({"cut": shorten(arguments, keep, message_id, "")}, ensure_ascii=False)
