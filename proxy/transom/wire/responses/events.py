"""A whole response, as the events that would have streamed it."""

from collections.abc import Iterator

from transom.wire.codec import Json, as_text, objects

# For each type of call, the field that streams and the name of its events.
_CALLS = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}
# For each list of an item, the name of its parts' events.
_LISTS = {"summary": "reasoning_summary_part", "content": "content_part"}
# For each type of part, the field that streams and the name of its events.
_PARTS = {
    "output_text": ("text", "output_text"),
    "refusal": ("refusal", "refusal"),
    "summary_text": ("text", "reasoning_summary_text"),
    "reasoning_text": ("text", "reasoning_text"),
}


def events_of(response: Json) -> Iterator[Json]:
    yield {"type": "response.created", "response": {**response, "status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(objects(response["output"])):
        yield from _item_events(item, index)
    ending = "incomplete" if response.get("status") == "incomplete" else "completed"
    yield {"type": f"response.{ending}", "response": response}


def _item_events(item: Json, index: int) -> Iterator[Json]:
    at, call = {"item_id": item.get("id"), "output_index": index}, _CALLS.get(as_text(item.get("type")))
    empty: Json = {call[0]: ""} if call else {name: [] for name in _LISTS if objects(item.get(name))}
    yield {"type": "response.output_item.added", "output_index": index, "item": item | empty}
    if call:
        yield from _text_events(item, *call, at)
    for name, event in _LISTS.items():
        for number, part in enumerate(objects(item.get(name))):
            where, text = {**at, f"{name}_index": number}, _PARTS.get(as_text(part.get("type")))
            yield {"type": f"response.{event}.added", **where, "part": part | {text[0]: ""} if text else part}
            if text:
                yield from _text_events(part, *text, {**where, "logprobs": []} if text[1] == "output_text" else where)
            yield {"type": f"response.{event}.done", **where, "part": part}
    yield {"type": "response.output_item.done", "output_index": index, "item": item}


def _text_events(holder: Json, field: str, event: str, where: Json) -> Iterator[Json]:
    yield {"type": f"response.{event}.delta", **where, "delta": as_text(holder.get(field))}
    yield {"type": f"response.{event}.done", **where, field: as_text(holder.get(field))}
