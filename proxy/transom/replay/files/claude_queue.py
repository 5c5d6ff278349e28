"""What a user of Claude Code typed while it was working.

Such a message waits in a queue. If it is handed to the model in the middle of a turn, some versions write it as an
attachment, and others only in the queue's own lines.
"""

from transom.replay.files.chat import Notes
from transom.wire.codec import Json, as_object, as_text
from transom.wire.content import parts_of

_HANDED_OVER = (None, "absorbed_mid_turn")


def with_queued(branch: list[Json], lines: list[Json], notes: Notes) -> list[Json]:
    """The branch, with each message that was handed over as an entry of the user's."""
    only_in_queue = _only_in_queue(lines)
    entries: list[Json] = []
    restored: list[str] = []
    for entry in branch:
        texts = only_in_queue.get(as_text(entry.get("uuid")), [])
        restored += texts
        entries += [_said(text) for text in texts]
        prompt = _attached(entry)
        entries.append(entry | _said(prompt) if prompt and not entry.get("rendered") else entry)
    written = "\n".join([*restored, *map(_typed, lines)])
    queued = [_text(line.get("content")) for line in lines if _operation(line) == "enqueue"]
    # A slash command is written in another form.
    missing = [text for text in queued if not text.startswith("/") and text not in written]
    if restored:
        notes.remarks.append(f"Messages found only in the queue's lines, put back: {len(restored)}.")
    if missing:
        notes.remarks.append(f"Queued messages that the file does not show as sent, left out: {len(missing)}.")
    return entries


def _only_in_queue(lines: list[Json]) -> dict[str, list[str]]:
    """The texts are under the id of the entry with which the next reply begins."""
    found = {}
    waiting: list[str] = []
    handed_over: list[str] = []
    written: list[str] = []
    reply = None
    for line in lines:
        operation = _operation(line)
        text = _text(line.get("content"))
        if operation == "enqueue":
            waiting.append(text)
        elif operation == "popAll":
            waiting.clear()
        elif operation in ("dequeue", "remove") and waiting:
            taken = waiting.pop(waiting.index(text) if text in waiting else 0)
            if operation == "remove" and line.get("reason") in _HANDED_OVER:
                handed_over.append(taken)
        elif line.get("type") != "assistant":
            written.append(_typed(line))
        elif not line.get("isSidechain") and _reply_id(line) != reply:
            found[as_text(line.get("uuid"))] = [text for text in handed_over if text and text not in written]
            reply = _reply_id(line)
            handed_over.clear()
            written.clear()
    return found


def _operation(line: Json) -> str:
    return as_text(line.get("operation")) if line.get("type") == "queue-operation" else ""


def _reply_id(line: Json) -> object:
    return as_object(line.get("message")).get("id") or line.get("uuid")


def _attached(line: Json) -> object:
    attachment = as_object(line.get("attachment"))
    return attachment.get("prompt") if attachment.get("type") == "queued_command" and line.get("uuid") else None


def _typed(line: Json) -> str:
    if line.get("type") == "user":
        return _text(as_object(line.get("message")).get("content"))
    return _text(_attached(line))


def _text(content: object) -> str:
    return "".join(as_text(part.get("text")) for part in parts_of(content))


def _said(content: object) -> Json:
    return {"type": "user", "message": {"role": "user", "content": content}}
