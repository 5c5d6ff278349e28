"""The files of clients, as `transom replay` reads them."""

import gzip
import json
import struct
import zipfile
from datetime import UTC, datetime

import pytest
from typer.testing import CliRunner

from tests import saved
from tests.saved import lines, rollout, said, zipped
from tests.test_replay_command import no_settings_from_outside  # noqa: F401
from transom.cli.main import make_app
from transom.errors import SetupError
from transom.replay.files import disk

SESSIONS = {"claude_code": 4, "codex": 3, "pi": 2}


@pytest.fixture
def run(tmp_path):
    def run(content, *flags, name="saved"):
        (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        result = CliRunner().invoke(make_app(), ["replay", str(file), "--context-window", "64k", *map(str, flags)])
        assert result.exception is None or isinstance(result.exception, SetupError), repr(result.exception)
        return result

    return run


def sent(result):
    """Each message of the request that was shown, in short, without the text that Transom adds."""
    assert not result.exception
    body, found = json.loads(result.stdout), []
    for message in body.get("messages") or body["input"]:
        content = message.get("content") or []
        parts = [saved.text(content)] if isinstance(content, str) else content
        pieces = [part.get("text") or part.get("content") or part.get("id") or part["type"] for part in parts]
        pieces += [call["function"]["name"] for call in message.get("tool_calls", ())]
        pieces += [message[name] for name in ("call_id", "output") if name in message]
        pieces = [piece.split("<context_")[0].strip() for piece in pieces]
        if any(pieces):
            found.append(f"{message.get('role') or message['type']}: {' | '.join(filter(None, pieces))}")
    return found


def test_claude_code(run):
    result = run(lines(saved.claude_code()), "--show", 4)
    assert sent(result) == [
        "user: First",
        "system: Today",
        "assistant: Reading | a | b",
        "user: Text of a | Text of b",
        "assistant: c",
        "user: Interrupted. | Second",
        "assistant: Two",
        "user: Third",
    ]
    assert result.stderr.strip().splitlines()[:-1] == [
        "Read as a Claude Code session.",
        "Messages off the main branch, left out: 3.",
        "Compactions by the client, undone: 1.",
        "Failed or aborted replies, left out: 1.",
        "Calls with no result, answered as interrupted: 1.",
        "The file lacks the system prompt and the tool schemas, so real requests may have been larger.",
    ]
    assert "The provider counted 12,403 tokens in the first" in result.stderr


def test_claude_codes_snapshot_gives_the_system_prompt_and_the_tools(run):
    tools = [{"name": "Read", "schema": {"name": "Read", "input_schema": {"type": "object"}}}]
    snapshot = {"type": "prompt_snapshot", "systemPrompt": ["Be brief"], "tools": tools}
    entry = {"type": "attachment", "uuid": "19", "parentUuid": "18", "attachment": snapshot}
    result = run(lines([*saved.claude_code(), entry]), "--show", 1)
    body = json.loads(result.stdout)
    assert "Be brief" in str(body["system"]) and body["tools"][0] == tools[0]["schema"]
    assert "lacks" not in result.stderr


def test_a_rewind_with_nothing_typed_after_it(run):
    rewind = {"type": "last-prompt", "leafUuid": "11", "explicit": True}
    assert "Turns: 3." in run(lines([*saved.claude_code(), rewind])).stdout


def test_a_command_that_hangs_from_an_old_caveat_is_no_rewind(run):
    def entry(name, parent, role, words, **more):
        return {"uuid": name, "parentUuid": parent, "type": role, "message": {"role": role, "content": words}, **more}

    entries = [
        entry("a", None, "user", "Caveat: local", isMeta=True),
        entry("b", "a", "user", "<command-name>/clear"),
        entry("c", "b", "user", "First"),
        entry("d", "c", "assistant", "One"),
        entry("e", "a", "user", "<bash-input>ls"),
    ]
    assert sent(run(lines(entries), "--show", 2))[1:] == ["assistant: One", "user: <bash-input>ls"]


def queue(operation, content=None, **more):
    return {"type": "queue-operation", "operation": operation, "content": content, **more}


RULE = "Never push"
ATTACHED = {"uuid": "q", "parentUuid": "7", "attachment": {"type": "queued_command", "prompt": RULE}}
PUT_BACK = "Messages found only in the queue's lines, put back: 1."
LEFT_OUT = "Queued messages that the file does not show as sent, left out: 1."


@pytest.mark.parametrize(
    ("after_enqueue", "times_sent", "remarks"),
    [
        ([queue("remove")], 1, [PUT_BACK]),
        ([queue("remove", RULE, reason="absorbed_mid_turn")], 1, [PUT_BACK]),
        ([queue("enqueue", "/cost"), queue("remove", RULE), queue("dequeue")], 1, [PUT_BACK]),
        ([queue("remove"), ATTACHED], 1, []),
        ([queue("remove"), ATTACHED | {"rendered": [{"content": RULE}]}], 1, []),
        ([queue("popAll", RULE)], 0, [LEFT_OUT]),
        ([], 0, [LEFT_OUT]),
    ],
)
def test_a_message_that_was_typed_while_claude_code_worked(run, after_enqueue, times_sent, remarks):
    entries = saved.claude_code()
    if any("attachment" in line for line in after_enqueue):
        entries[8]["parentUuid"] = "q"
    # The queue's lines stand between the blocks of a reply and its results.
    queued = [queue("enqueue", "First"), queue("dequeue"), *entries[:5], queue("enqueue", RULE), *entries[5:8]]
    result = run(lines([*queued, *after_enqueue, *entries[8:]]), "--show", 4)
    assert sent(result)[3] == " | ".join(["user: Text of a", "Text of b", *[RULE] * times_sent])
    assert result.stdout.count(RULE) == times_sent
    assert [line for line in result.stderr.splitlines() if "ueue" in line] == remarks


def test_a_sub_agents_own_file(run):
    entries = [entry for entry in saved.claude_code() if entry.get("isSidechain")]
    assert sent(run(lines(entries), "--show", 1)) == ["user: Count them"]


def test_a_summary_that_nothing_precedes_is_kept(run):
    assert sent(run(lines(saved.claude_code()[14:]), "--show", 1))[0].startswith("user: A summary")


def test_codex(run):
    result = run(lines(saved.codex()), "--show", 3)
    assert sent(result) == [
        "developer: Be brief",
        "user: First",
        "function_call: a",
        "function_call: b",
        "function_call_output: b | Text of b",
        "function_call_output: a | Interrupted.",
        "user: Second",
        "assistant: Two",
        "user: Third",
    ]
    assert "lacks the tool schemas, so" in result.stderr and "counted 7,000 tokens" in result.stderr


def test_an_early_codex_wrote_bare_items(run):
    items = [said(role, words)[1] for role, words in (("user", "First"), ("assistant", "One"), ("user", "Second"))]
    content = lines(
        [{"id": "thread", "timestamp": "2025-08-08", "instructions": None}, {"record_type": "state"}, *items]
    )
    assert sent(run(content, "--show", 2)) == ["user: First", "assistant: One", "user: Second"]


def test_codex_goes_on_from_an_earlier_file(run):
    old = rollout(said("user", "First"), said("assistant", "One"), said("user", "Dropped"))
    new = rollout(said("user", "Second"), first=3, history_base={"thread_id": "thread", "end_ordinal_exclusive": 3})
    old_name, new_name = "archived_sessions/rollout-1-thread.jsonl.zst", "sessions/1/2/3/rollout-2-thread_b.jsonl"
    assert "goes on from rollout-*thread.jsonl, which is not found" in str(run(lines(new), name=new_name).exception)
    assert f"{new_name}.\n" in run(disk.zstd.compress(lines(old)), name=old_name).stdout
    assert sent(run(lines(new), "--show", 2, name=new_name))[1:] == ["user: First", "assistant: One", "user: Second"]
    assert "form a cycle" in str(run(lines(new), name=old_name).exception)


def test_pi(run):
    result = run(lines(saved.pi()), "--show", 2)
    assert sent(result) == [
        "user: First",
        "assistant: Reading | read | read",
        "tool: Text of a",
        "tool: Interrupted.",
        "user: Tried that",
        "user: $ ls\na b",
    ]
    assert "lacks the system prompt and the tool schemas" in result.stderr and "counted 1,300" in result.stderr
    unlinked = [{key: value for key, value in entry.items() if key != "parentId"} for entry in saved.pi()]
    assert "user: Dropped" in sent(run(lines(unlinked), "--show", 2))


def test_open_webui(run):
    chat = saved.open_webui()
    chat["chat"]["history"]["messages"]["5"] = {"parentId": "4", "role": "user", "content": "Third"}
    assert "Turns: 3." in run([chat]).stdout
    chat["chat"]["history"]["currentId"] = "5"
    result = run([chat], "--show", 4)
    assert sent(result) == [
        "system: Be brief",
        "user: First",
        "assistant: read",
        "tool: Text of a",
        "assistant: One",
        "user: Second",
        'assistant: "Noon"\nTwo',
        "user: Third",
    ]
    assert "what was attached" in result.stderr


def test_chatgpt(run):
    result = run([saved.chatgpt()], "--show", 3)
    assert sent(result) == [
        "system: Be brief",
        "user: First",
        "assistant: Running | python",
        "tool: 2",
        "assistant: One",
        "user: See | image_url",
    ]
    assert json.loads(result.stdout)["model"] == "gpt-4o"


def test_what_chatgpts_tools_add_takes_no_turn(run):
    chat = saved.chatgpt()
    for after, tool, words in ((3, "file_search", "Upload"), (4, "a8km123", "Hm"), (7, "python", "More")):
        message = {"author": {"role": "tool", "name": tool}, "content": {"content_type": "text", "parts": [words]}}
        chat["mapping"][tool] = {"message": message, "parent": f"n{after}"}
        chat["mapping"][f"n{after + 1}"]["parent"] = tool
    assert "Turns: 3." in run([chat]).stdout
    assert sent(run([chat], "--show", 2))[2:] == ["user: Upload", "assistant: Running | python", "tool: 2\nMore"]


@pytest.mark.parametrize("current", [None, "gone"])
def test_with_no_current_message_the_newest_branch_is_followed(run, current):
    chat = saved.chatgpt() | {"current_node": current}
    for name, time in (("edit", 1.5), ("n10", 2.5)):
        chat["mapping"][name]["message"]["create_time"] = time
    result = run([chat], "--show", 3)
    assert sent(result)[-1] == "user: See | image_url" and "its newest branch is followed" in result.stderr


@pytest.mark.parametrize("name", SESSIONS)
def test_a_session_that_is_still_being_written(run, name):
    entries = getattr(saved, name)()
    whole = run(lines(entries)).stdout
    assert f"Turns: {SESSIONS[name]}." in whole
    cut = run(b"\xef\xbb\xbf" + lines(entries).replace(b"\n", b"\r\n") + '{"type": "é'.encode()[:-1]).stdout
    assert cut.replace(f"Lines that are unfinished or damaged, left out: {len(entries) + 1}.\n", "") == whole != cut


@pytest.mark.parametrize(
    ("name", "field", "kind"),
    [
        ("claude_code", "type", "assistant"),
        ("codex", "role", "assistant"),
        ("codex", "type", "response_item"),
        ("codex", "type", "message"),
        ("pi", "type", "message"),
    ],
)
def test_a_message_of_an_unknown_kind_is_reported(run, name, field, kind):
    old, new = (f'"{field}": "{value}"'.encode() for value in (kind, "new"))
    content = lines(getattr(saved, name)()).replace(old, new, 1)
    assert "unknown kind, left out: 'new' (1)." in run(content).stdout


def test_a_line_lost_in_a_crash_does_not_lose_what_came_before(run):
    result = run(lines(saved.pi()[:2]) + b'{"type": "mess\n' + lines(saved.pi()[3:]), "--show", 1)
    assert sent(result) == ["user: First", "user: Tried that", "user: $ ls\na b"]
    assert "not in the file: 1." in result.stderr and "no call, left out: 1." in result.stderr


CHATS = [saved.chatgpt("Roses", "word " * 2000), saved.chatgpt("Roses\x1b[2J and\nbeds", "B"), saved.chatgpt("1", "C")]
EXPORTS = {
    "json": CHATS,
    "zip": zipped({"chat.html": b"<html>", "conversations.json": CHATS, "shared_conversations.json": [{"id": "1"}]}),
    "zip in parts": zipped({"a/conversations-001.json": CHATS[1:], "a/conversations-000.json": CHATS[:1]}),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_several_chats_are_listed_with_the_largest_last(run, name):
    result = run(EXPORTS[name])
    assert "holds 3 chats. Pick one with --chat" in str(result.exception)
    assert [line.split(maxsplit=4) for line in result.stdout.splitlines()[1:]] == [
        ["2", "7", "1", "2025-06-15", "Roses\\u001b[2J and beds"],
        ["3", "7", "1", "2025-06-15", "1"],
        ["1", "7", "11", "2025-06-15", "Roses"],
    ]
    assert sent(run(EXPORTS[name], "--chat", 2, "--show", 1))[1] == "user: B"


def test_picking(run):
    picked = {which: sent(run(CHATS, "--chat", which, "--show", 1))[1][:10] for which in ("1", "roses", "BEDS", "id-1")}
    assert picked == {"1": "user: word", "roses": "user: word", "BEDS": "user: B", "id-1": "user: C"}
    assert "holds 2 such chats" in str((several := run(CHATS, "--chat", "rose")).exception)
    assert len(several.stdout.splitlines()) == 3
    assert "none is '4'" in str(run(CHATS, "--chat", 4).exception)
    bodies = lines({"messages": [{"role": "user", "content": words}]} for words in ("Plan it", "Do it"))
    assert sent(run(bodies, "--chat", "do it", "--show", 1)) == ["user: Do it"]


def looped():
    chat = saved.chatgpt()
    chat["mapping"]["n0"]["parent"] = "n5"
    return chat


def test_a_damaged_chat_does_not_spoil_the_others(run):
    export = [looped(), saved.chatgpt(), None]
    assert run(export).stdout.count("unreadable") == 2
    assert "Chat 2 of 3: Garden" in run(export, "--chat", 2).stdout
    assert "chat 1: its parent links form a cycle" in str(run(export, "--chat", 1).exception)
    assert "Chat 2 of 2: Garden" in run([{}, saved.chatgpt()], "--chat", 2).stdout


def declaring(size):
    """A zip whose directory gives this size for a member of a megabyte."""
    packed = bytearray(zipped({"conversations.json": b" " * 2**20}))
    struct.pack_into("<I", packed, packed.index(b"PK\1\2") + 24, size)
    return bytes(packed)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (zipped({"Conversations.zip": b"PK"}), "the zip has no conversations.json"),
        (EXPORTS["zip"][:-200], "damaged or incomplete"),
        (zipped({"conversations.json": CHATS}, zipfile.ZIP_BZIP2), "a method other than deflate"),
        (zipped({"conversations.json": b"[{"}), "conversations.json: line 1, column 3 is not valid JSON"),
        (zipped({"conversations-0.json": [], "conversations-1.json": []}), "holds no chats"),
        (declaring(2**30 + 1), "more than 1,073,741,824 bytes"),
        (declaring(10), "damaged or incomplete"),
        (disk.zstd.compress(lines(saved.codex()))[:-9], "damaged or incomplete"),
        (gzip.compress(b"[]"), "packed with gzip"),
        (b"<!DOCTYPE html>", "the file to give is conversations.json"),
        (b"SQLite format 3\0", "it is a database"),
        (json.dumps(CHATS).encode()[:-40], "the file ends too soon"),
        (lines(saved.pi()).replace(b"Two", b"Tw\xf6"), "not UTF-8"),
        (lines(saved.codex()).replace(b'turns": 1', b'turns": "1"'), "num_turns of a rollback is '1'"),
        (lines(rollout(("response_item", {"role": "user", "type": "message", "content": 1}))), "1} is malformed: its"),
        (lines(saved.pi()[:1]), "no user message"),
        (lines([{"session_id": "1", "text": "Hi"}]), "its keys are session_id, text. Give a session of"),
        (lines([{"type": "summary", "summary": "Roses", "leafUuid": "a"}]), "it has no user message."),
        (lines([{"type": "file-history-snapshot", "isSnapshotUpdate": False}]), "it has no user message."),
        (lines([*saved.pi(), {"id": "x", "parentId": "y"}, {"id": "y", "parentId": "x"}]), "form a cycle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_names_the_cause(run, content, message):
    assert message in str(run(content).exception)


def test_unpacking_stops_at_the_limit(run, monkeypatch):
    monkeypatch.setattr(disk, "MAX_BYTES", 2**20)
    assert "more than 1,048,576 bytes" in str(run(disk.zstd.compress(b" " * 2**23)).exception)


def test_the_times_of_each_kind_of_file(run):
    def pauses(content):
        return " ".join(run(content).stdout.split()).partition("Pauses that are longer: ")[2][:1]

    def with_times(entries, write):
        """Each entry comes an hour after the one before."""
        for number, entry in enumerate(entries):
            write(entry, 1_800_000_000 + 3600 * number)
        return entries

    def as_text(entry, time):
        entry["timestamp"] = datetime.fromtimestamp(time, UTC).isoformat()

    def in_message(name, unit):
        return lambda entry, time: (entry.get("message") or {}).update({name: time * unit})

    assert pauses(lines(with_times(saved.claude_code(), as_text))) == "3"
    assert pauses(lines(with_times(saved.codex(), as_text))) == "2"
    assert pauses(lines(with_times(saved.pi(), in_message("timestamp", 1000)))) == "1"
    export = saved.chatgpt()
    with_times(export["mapping"].values(), in_message("create_time", 1))
    assert pauses([export]) not in ("", "0")
    export = saved.open_webui()
    with_times(export["chat"]["history"]["messages"].values(), lambda entry, time: entry.update(timestamp=time))
    assert pauses([export]) not in ("", "0")
    for bad in ("yesterday", -5, 1e300, [1]):
        assert "has no timestamps" in run(lines([entry | {"timestamp": bad} for entry in saved.claude_code()])).stdout
