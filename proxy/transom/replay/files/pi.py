"""pi's sessions: a header, then a tree of entries. A compaction is one more entry, and removes none."""

from typing import Any

from transom.replay.files.branches import branch_of_log
from transom.replay.files.chat import SYSTEM_PROMPT, TOOLS, Chat, time_in
from transom.replay.files.transcript import Transcript
from transom.wire.codec import Json, as_count, as_object, as_text, objects
from transom.wire.content import parts_of


def is_session(entries: list[Json]) -> bool:
    return entries[0].get("type") == "session"


def read(entries: list[Json]) -> Chat:
    transcript = Transcript("a pi session", SYSTEM_PROMPT, TOOLS)
    branch = entries = entries[1:]
    # In version 1 there are no links.
    if links := [(as_text(one.get("id")), as_text(one["parentId"]), one) for one in entries if "parentId" in one]:
        branch = branch_of_log(links, links[-1][0], transcript.notes)
    transcript.notes.other_branches = sum("message" in one for one in entries) - sum("message" in one for one in branch)
    for entry in branch:
        match entry.get("type"):
            case "message":
                _add(transcript, as_object(entry.get("message")))
            case "custom_message":
                transcript.user(*_parts(entry.get("content")))
            case "branch_summary":
                transcript.user(as_text(entry.get("summary")), [])
            case "compaction":
                transcript.notes.compactions += 1
            case kind if "message" in entry:
                transcript.notes.unknown[as_text(kind)] += 1
    return transcript.finish()


def _add(transcript: Transcript, message: Json) -> None:
    match as_text(message.get("role")):
        case "user" | "custom" | "hookMessage":
            transcript.user(*_parts(message.get("content")))
        case "toolResult":
            transcript.result(as_text(message.get("toolCallId")), *_parts(message.get("content")))
        case "bashExecution":
            if not message.get("excludeFromContext"):
                transcript.user(f"$ {as_text(message.get('command'))}\n{as_text(message.get('output'))}", [])
        case "assistant" if message.get("stopReason") in ("error", "aborted"):
            transcript.notes.failed_replies += 1
        case "assistant":
            _reply(transcript, message)
        case role:
            transcript.notes.unknown[role] += 1


def _reply(transcript: Transcript, message: Json) -> None:
    if not transcript.model:
        usage = as_object(message.get("usage"))
        transcript.notes.first_prompt = sum(as_count(usage.get(name)) for name in ("input", "cacheRead", "cacheWrite"))
    transcript.model = as_text(message.get("model"))
    transcript.time = time_in(message.get("timestamp"))
    for block in parts_of(message.get("content")):
        transcript.say(as_text(block.get("text")))
        transcript.say(as_text(block.get("thinking")), "reasoning_content")
        if block.get("type") == "toolCall":
            transcript.call(as_text(block.get("id")), as_text(block.get("name")), as_text(block.get("arguments")))


def _parts(content: Any) -> tuple[str, list[str]]:
    texts = [as_text(part.get("text")) for part in parts_of(content) if part.get("type") == "text"]
    images = [part for part in objects(content) if part.get("type") == "image"]
    return "\n".join(texts), [f"data:{image.get('mimeType')};base64,{image.get('data')}" for image in images]
