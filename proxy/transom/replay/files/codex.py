"""Codex's rollouts: the items of the Responses API as they were sent, among events.

A rewind or a fork begins a new file, which names the file and the line that it goes on from.
"""

import re

from transom.replay.files.chat import REASONING, STAMP, SYSTEM_PROMPT, TOOLS, Chat, Notes, stamped, time_in
from transom.replay.files.pairing import paired
from transom.replay.recording import Stamp
from transom.wire.apis import RESPONSES
from transom.wire.codec import Json, as_count, as_object, as_text, objects

_CONTEXT = re.compile(r"\s*(?:# AGENTS\.md instructions|<([\w ]{1,40})[^<>]*>.*</\1>\s*\Z)", re.DOTALL)
_ROLES = ("system", "developer", "user", "assistant")
_WITH_A_ROLE = ("message", "additional_tools")
_NEVER_SENT = ("ghost_snapshot", "other")


def is_session(entries: list[Json]) -> bool:
    return entries[0].get("type") == "session_meta" or _is_bare(entries)


def wrapped(lines: list[Json]) -> list[Json]:
    if not _is_bare(lines):
        return lines
    return [{"type": "session_meta"}, *({"type": "response_item", "payload": line} for line in lines if "type" in line)]


def thread_of(lines: list[Json]) -> str:
    return as_text(_payload(lines[0]).get("id"))


def base_of(lines: list[Json]) -> tuple[str, int] | None:
    """The id with which the earlier file's name ends, and the first of its ordinals that does not count."""
    base = as_object(_payload(lines[0]).get("history_base"))
    return (as_text(base.get("thread_id")), as_count(base.get("end_ordinal_exclusive"))) if base else None


def read(lines: list[Json]) -> Chat:
    notes, model, items = Notes("a Codex session"), "", list[Json]()
    time = None
    for line in lines:
        payload = _payload(line)
        match line.get("type"), payload.get("type"):
            case "response_item", _ if payload.get("role", "user") not in _ROLES:
                notes.unknown[as_text(payload["role"])] += 1
            case "response_item", kind if "role" in payload and kind not in _WITH_A_ROLE:
                notes.unknown[as_text(kind)] += 1
            case "response_item", kind:
                if kind not in _NEVER_SENT and not as_object(line.get("metadata")).get("compaction_output"):
                    items.append({name: value for name, value in payload.items() if not name.startswith("internal_")})
                    # A request goes out as soon as the item before its reply has been written.
                    items[-1][STAMP] = Stamp(time)
                    time = time_in(line.get("timestamp"))
            case "turn_context", _:
                model = as_text(payload.get("model")) or model
            case "compacted", _:
                notes.compactions += 1
                _drop_summary(items, as_text(payload.get("message")))
            case "event_msg", "thread_rolled_back":
                notes.other_branches += _roll_back(items, payload.get("num_turns"))
            case "event_msg", "token_count" if not notes.first_prompt:
                usage = as_object(as_object(payload.get("info")).get("last_token_usage"))
                notes.first_prompt = as_count(usage.get("input_tokens"))
            case kind, _ if kind != "event_msg" and "content" in payload:
                notes.unknown[as_text(kind)] += 1
    prompt = as_text(as_object(_payload(lines[0]).get("base_instructions")).get("text"))
    if not prompt:
        notes.lack(SYSTEM_PROMPT)
    elif not any(prompt in _texts(item) for item in items):
        items.insert(0, {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": prompt}]})
    if not any(item.get("type") == "additional_tools" for item in items):
        notes.lack(TOOLS)
    if any(item.get("encrypted_content") and not item.get("content") for item in items):
        notes.lack(REASONING)
    return Chat(stamped(RESPONSES, {"model": model}, paired(RESPONSES, items, notes)), notes)


def _drop_summary(items: list[Json], summary: str) -> None:
    """Not every version marks the reply in which the model wrote it."""
    if items and items[-1].get("role") == "assistant" and summary.endswith("".join(_texts(items[-1])) or "\0"):
        items.pop()
        while items and items[-1].get("type") == "reasoning":
            items.pop()


def _roll_back(items: list[Json], turns: object) -> int:
    """Returns how many items it took away. A turn begins with a message that the user typed."""
    if not isinstance(turns, int):
        raise ValueError(f"the num_turns of a rollback is {turns!r:.40}, which is no whole number.")
    before = keep = len(items)
    for index in reversed(range(before)):
        if turns <= 0:
            break
        if items[index].get("role") == "user" and not any(map(_CONTEXT.match, _texts(items[index]))):
            keep, turns = index, turns - 1
    del items[keep:]
    return before - keep


def _is_bare(lines: list[Json]) -> bool:
    """Early versions wrote a header with no type, and then the items themselves."""
    return "type" not in lines[0] and lines[0].keys() >= {"id", "timestamp", "instructions"}


def _payload(line: Json) -> Json:
    return as_object(line.get("payload"))


def _texts(item: Json) -> list[str]:
    return [as_text(part.get("text")) for part in objects(item.get("content"))]
