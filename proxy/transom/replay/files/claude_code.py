"""Claude Code's sessions: a tree of entries, among lines of bookkeeping.

Each block of a reply is an entry. Each result hangs from its own call, so with parallel calls some blocks and results
lie beside the main branch.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from transom.history.steps import Usage
from transom.replay.files.branches import branch_of_log
from transom.replay.files.chat import REASONING, STAMP, SYSTEM_PROMPT, TOOLS, Chat, Notes, stamped, time_in
from transom.replay.files.claude_queue import with_queued
from transom.replay.files.pairing import paired
from transom.replay.recording import Stamp
from transom.wire.apis import MESSAGES
from transom.wire.codec import Json, as_count, as_object, as_text, objects
from transom.wire.content import parts_of

_SPEAKERS = ("user", "assistant")
_PROMPT_TOKENS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_OF_A_COMPACTION = ("<command-name>/compact<", "<local-command-")
_CAVEAT, _COMMANDS = "Caveat:", ("<command-", "<bash-input>")


def is_session(entries: list[Json]) -> bool:
    return any("parentUuid" in one or "leafUuid" in one or "isSnapshotUpdate" in one for one in entries)


def read(lines: list[Json]) -> Chat:
    notes = Notes("a Claude Code session")
    entries = [line for line in lines if line.get("uuid") and "parentUuid" in line]
    # A sub-agent's own file holds nothing but its side chain.
    own = [entry for entry in entries if not entry.get("isSidechain")] or entries
    branch = _with_siblings(branch_of_log(list(_links(own)), _leaf(lines, own), notes), own)
    notes.other_branches = len({_id(one) for one in entries if _speaks(one)} - set(map(_id, branch)))
    replies = [_message(entry) for entry in branch if entry.get("type") == "assistant" and not _failed(entry)]
    notes.failed_replies = sum(map(_failed, branch))
    notes.compactions = sum(entry.get("subtype") == "compact_boundary" for entry in branch)
    notes.unknown.update(as_text(entry.get("type")) for entry in branch if _message(entry) and not _speaks(entry))
    fields = _fields(lines, own, as_text(replies[-1].get("model")) if replies else "")
    notes.lack(*(part for name, part in (("system", SYSTEM_PROMPT), ("tools", TOOLS)) if name not in fields))
    if not any(entry.get("rendered") for entry in own):
        notes.lack("the reminders that Claude Code adds, such as CLAUDE.md")
    if any(block.get("thinking") == "" for reply in replies for block in objects(reply.get("content"))):
        notes.lack(REASONING)
    for reply in replies[:1]:
        notes.first_prompt = _usage(reply).prompt
    pieces = _pieces(_uncompacted(with_queued(branch, lines, notes)))
    messages = _joined(paired(MESSAGES, list(pieces), notes))
    return Chat(stamped(MESSAGES, fields | _cache_marker(replies), messages), notes)


def _links(entries: list[Json]) -> Iterator[tuple[str, str, Json]]:
    """Some versions write the caveat before a local command once, and hang all later commands from it."""
    caveats, last = set(), ""
    for entry in entries:
        parent = as_text(entry["parentUuid"] or entry.get("logicalParentUuid"))
        yield _id(entry), last if parent in caveats and _text(entry).startswith(_COMMANDS) else parent, entry
        last = _id(entry)
        if entry.get("isMeta") and _text(entry).startswith(_CAVEAT):
            caveats.add(last)


def _leaf(lines: list[Json], own: list[Json]) -> str:
    """The newest entry, or the one that a later rewind names."""
    names = set(map(_id, own))
    for line in reversed(lines):
        name = as_text(line.get("leafUuid")) if line.get("explicit") else _id(line)
        if name in names and (_speaks(line) or line.get("explicit") or line.get("rendered")):
            return name
    return ""


def _with_siblings(branch: list[Json], entries: list[Json]) -> list[Json]:
    """With all the blocks of each reply, and then all its results, where its first block is."""
    blocks, results = defaultdict[str, list[Json]](list), defaultdict[str, list[Json]](list)
    for entry in entries:
        if entry.get("type") == "assistant":
            blocks[_reply_id(entry)].append(entry)
        elif any(block.get("type") == "tool_result" for block in objects(_message(entry).get("content"))):
            results[as_text(entry["parentUuid"])].append(entry)
    whole: dict[str, Json] = {}
    for entry in branch:
        reply = blocks.pop(_reply_id(entry), []) if entry.get("type") == "assistant" else []
        for one in (*reply, *(result for block in reply for result in results[_id(block)]), entry):
            whole.setdefault(_id(one), one)
    return list(whole.values())


def _uncompacted(branch: list[Json]) -> Iterator[Json]:
    """Without each summary and what is attached again after it. One that nothing precedes is all there is."""
    attached, begun, restoring, restating = set(), False, False, False
    for entry in branch:
        rendered = as_text(entry.get("rendered"))
        if entry.get("isCompactSummary") and begun:
            restoring = restating = True
            continue
        if _speaks(entry):
            begun, restoring = True, restoring and _text(entry).startswith(_OF_A_COMPACTION)
            restating = restating and entry["type"] == "user"
        if not (restoring or (restating and rendered and rendered in attached)):
            attached.add(rendered)
            yield entry


def _pieces(entries: Iterator[Json]) -> Iterator[Json]:
    """A message for each reply, and for each block of what stands between replies."""
    said = (entry for entry in entries if (_speaks(entry) and not _failed(entry)) or entry.get("rendered"))
    time = 0.0
    for is_reply, group in groupby(said, lambda entry: entry.get("type") == "assistant"):
        run = list(group)
        if is_reply:
            blocks = [block for entry in run for block in parts_of(_message(entry).get("content"))]
            yield {"role": "assistant", "content": blocks, STAMP: Stamp(time or None, _usage(_message(run[0])))}
            continue
        for entry in run:
            # A request goes out as soon as the last of its entries has been written.
            time = max(time, time_in(entry.get("timestamp")) or 0)
            role = "system" if entry.get("renderedRole") == "system" else "user"
            for message in objects(entry.get("rendered")) or [_message(entry)]:
                yield from ({"role": role, "content": [block]} for block in parts_of(message.get("content")))


def _joined(pieces: list[Json]) -> list[Json]:
    """Between two replies Claude Code sends one user message, and then one system message."""
    messages = []
    for _, group in groupby(pieces, lambda piece: piece["role"] == "assistant"):
        run = list(group)
        for role in ("assistant", "user", "system"):
            if blocks := [block for piece in run if piece["role"] == role for block in piece["content"]]:
                messages.append({**run[0], "role": role, "content": blocks})
    return messages


def _usage(reply: Json) -> Usage:
    usage = as_object(reply.get("usage"))
    prompt = sum(as_count(usage.get(name)) for name in _PROMPT_TOKENS)
    return Usage(prompt, as_count(usage.get("cache_read_input_tokens")))


def _cache_marker(replies: list[Json]) -> Json:
    """The file has no cache markers, but its usage shows for how long most of the session was cached."""
    writes = [as_object(as_object(reply.get("usage")).get("cache_creation")) for reply in replies]
    written = {ttl: sum(as_count(one.get(f"ephemeral_{ttl}_input_tokens")) for one in writes) for ttl in ("5m", "1h")}
    return {"cache_control": {"type": "ephemeral", "ttl": max(written, key=written.__getitem__)}}


def _fields(lines: list[Json], entries: list[Json], model: str) -> Json:
    attachments = [as_object(entry.get("attachment")) for entry in entries]
    snapshots = [one for one in attachments if one.get("type") == "prompt_snapshot"]
    snapshot = next((one for one in (*(one for one in snapshots if one.get("tools")), *snapshots)), {})
    requests = (as_object(line.get("params")) for line in lines if line.get("type") == "api-request")
    params = next((one for one in requests if one.get("model") == model), {})
    fields = {
        "model": model,
        "system": "\n\n".join(as_text(part.get("text")) for part in parts_of(snapshot.get("systemPrompt"))),
        "tools": [as_object(tool.get("schema")) or tool for tool in objects(snapshot.get("tools"))],
        "max_tokens": params.get("max_tokens"),
        "thinking": params.get("thinking"),
    }
    return {name: value for name, value in fields.items() if value}


def _id(entry: Json) -> str:
    return as_text(entry.get("uuid"))


def _message(entry: Json) -> Json:
    return as_object(entry.get("message"))


def _text(entry: Json) -> str:
    return "".join(as_text(part.get("text")) for part in parts_of(_message(entry).get("content"))[:1])


def _reply_id(entry: Json) -> str:
    return as_text(_message(entry).get("id")) or _id(entry)


def _speaks(entry: Json) -> bool:
    return entry.get("type") in _SPEAKERS


def _failed(entry: Json) -> bool:
    """Claude Code writes its own errors as replies."""
    return bool(entry.get("isApiErrorMessage")) or _message(entry).get("model") == "<synthetic>"
