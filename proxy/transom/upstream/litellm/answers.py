"""Turns what litellm returns into plain JSON, and mends where that departs from the API."""

import itertools
import json
from collections.abc import AsyncIterator
from typing import Any

from transom.upstream.litellm.failures import StreamError

Json = dict[str, Any]

LAST_RESPONSE_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def plain(value: Any) -> Json:
    if isinstance(value, dict):
        return value
    return dict(value.model_dump(mode="json", exclude_none=True, by_alias=True, warnings=False))


async def events(source: AsyncIterator[Any]) -> AsyncIterator[Json]:
    """litellm's streams hold objects or, for Messages, the bytes of server-sent events."""
    rest = b""
    async for piece in source:
        if isinstance(piece, bytes):
            *lines, rest = (rest + piece).split(b"\n")
            values = [json.loads(line[5:]) for line in lines if line.startswith(b"data:")]
        else:
            values = [plain(piece)]
        for value in values:
            if value.get("type") == "error":
                raise StreamError(value)
            yield value


def completion(value: Json) -> Json:
    for choice in value["choices"]:
        choice.setdefault("finish_reason", None)
        choice.get("message", {}).setdefault("content", None)
    return value


async def completion_chunks(chunks: AsyncIterator[Json]) -> AsyncIterator[Json]:
    async for chunk in chunks:
        yield completion(chunk)


def message(value: Json) -> Json:
    """litellm gives a reply that has only calls an empty text block, which Anthropic refuses in a history."""
    return value | {"content": [block for block in value["content"] if block.get("text") != ""]}


def response(value: Json) -> Json:
    return value | {"output": [_item(item) for item in value.get("output", [])]}


def _item(item: Json) -> Json:
    """litellm writes reasoning as if it were a message, though it streams it as a summary."""
    if item.get("type") != "reasoning" or "summary" in item:
        return item
    summary = [{"type": "summary_text", "text": part["text"]} for part in item.get("content", []) if part.get("text")]
    return {name: value for name, value in item.items() if name not in ("role", "content")} | {"summary": summary}


async def response_events(source: AsyncIterator[Json]) -> AsyncIterator[Json]:
    """Items are done at the end, in order and as the final output has them.

    Some clients build their history from those events. litellm's own lack the signed reasoning, and put a
    reply's calls before its text.
    """
    done: list[Json] = []
    summaries: set[tuple[str, int]] = set()
    numbers = itertools.count()
    async for event in source:
        before = []
        if event["type"] == "response.output_item.done":
            done.append(event)
            continue
        if event["type"] == "response.output_item.added":
            event["item"] = _item(event["item"])
        elif event["type"].startswith("response.reasoning_summary_"):
            part = (event["item_id"], event["summary_index"])
            if part not in summaries and event["type"].endswith(".delta"):
                before = [_summary_added(event)]
            summaries.add(part)
        elif event["type"] in LAST_RESPONSE_EVENTS:
            event["response"] = response(event["response"])
            final = {item.get("id"): item for item in event["response"]["output"]}
            done.sort(key=lambda each: each["output_index"])
            before = [each | {"item": final.get(each["item"].get("id"), each["item"])} for each in done]
        for each in (*before, event):
            yield each | {"sequence_number": next(numbers)}


def _summary_added(delta: Json) -> Json:
    place = {name: delta[name] for name in ("item_id", "output_index", "summary_index")}
    return {"type": "response.reasoning_summary_part.added", **place, "part": {"type": "summary_text", "text": ""}}
