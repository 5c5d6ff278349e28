"""Made-up conversations, in the forms in which clients save them. tests/clients checks the real programs' files."""

import io
import json
import zipfile


def lines(values):
    return "".join(json.dumps(value) + "\n" for value in values).encode()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content if isinstance(content, bytes) else json.dumps(content))
    return packed.getvalue()


def text(words, kind="text"):
    return {"type": kind, "text": words}


def claude_code():
    def entry(name, parent, kind, **rest):
        return {"parentUuid": parent, "isSidechain": False, "type": kind, "uuid": name, **rest}

    def user(name, parent, content, **rest):
        return entry(name, parent, "user", message={"role": "user", "content": content}, **rest)

    def block(name, parent, reply, content, model="claude-opus-5-6", **rest):
        usage = {"input_tokens": 3, "cache_read_input_tokens": 12_000, "cache_creation_input_tokens": 400}
        message = {"id": reply, "role": "assistant", "model": model, "content": [content], "usage": usage}
        return entry(name, parent, "assistant", message=message, **rest)

    def call(name):
        return {"type": "tool_use", "id": name, "name": "Read", "input": {"file_path": name}}

    def result(name):
        return [{"type": "tool_result", "tool_use_id": name, "content": f"Text of {name}"}]

    def attached(name, parent, words):
        return entry(name, parent, "attachment", rendered=[{"content": words}], renderedRole="system")

    return [
        {"type": "file-history-snapshot", "messageId": "1"},
        user("1", None, "First"),
        attached("2", "1", "Today"),
        block("3", "2", "m1", text("Reading")),
        block("4", "3", "m1", call("a")),
        block("5", "4", "m1", call("b")),
        user("6", "5", result("b")),
        user("7", "4", result("a")),
        block("8", "7", "m2", call("c")),
        user("side", None, "Count them", isSidechain=True),
        user("9", "8", "Second"),
        block("10", "9", "m3", text("API Error"), "<synthetic>", isApiErrorMessage=True),
        block("11", "10", "m4", text("Two")),
        user("dropped", "11", "Dropped"),
        entry("12", None, "system", subtype="compact_boundary", logicalParentUuid="11"),
        user("13", "12", "A summary", isCompactSummary=True),
        user("14", "13", "<command-name>/compact</command-name>"),
        attached("15", "14", "A file, attached again"),
        user("16", "15", "Third"),
        attached("17", "16", "Today"),
        block("18", "17", "m5", text("Three")),
        block("side 2", "side", "m6", text("Many"), isSidechain=True),
    ]


def rollout(*entries, first=0, **meta):
    meta = {"id": "thread", "base_instructions": {"text": "Be brief"}, **meta}
    return [
        {"ordinal": ordinal, "type": kind, "payload": payload}
        for ordinal, (kind, payload) in enumerate([("session_meta", meta), *entries], first)
    ]


def said(role, words):
    content = [text(words, "output_text" if role == "assistant" else "input_text")]
    return "response_item", {"type": "message", "role": role, "content": content}


def codex():
    def call(name):
        return "response_item", {"type": "function_call", "call_id": name, "name": "read", "arguments": "{}"}

    return rollout(
        ("turn_context", {"model": "gpt-4o"}),
        said("user", "First"),
        ("event_msg", {"type": "user_message", "message": "First"}),
        call("a"),
        call("b"),
        ("response_item", {"type": "function_call_output", "call_id": "b", "output": "Text of b"}),
        ("event_msg", {"type": "token_count", "info": {"last_token_usage": {"input_tokens": 7000}}}),
        said("user", "Second"),
        said("assistant", "Two"),
        said("user", "Dropped"),
        said("user", "<turn_aborted>\nThe user stopped it.\n</turn_aborted>"),
        ("event_msg", {"type": "thread_rolled_back", "num_turns": 1}),
        said("assistant", "A summary"),
        ("compacted", {"message": "So far:\nA summary", "replacement_history": [said("user", "First")[1]]}),
        said("user", "Third"),
        said("assistant", "Three"),
    )


def pi():
    def entry(name, parent, role, **message):
        return {"type": "message", "id": name, "parentId": parent, "message": {"role": role, **message}}

    def reply(name, parent, *content, stop="stop"):
        usage = {"input": 100, "cacheRead": 1200}
        return entry(name, parent, "assistant", content=content, model="gpt-4o", stopReason=stop, usage=usage)

    calls = [{"type": "toolCall", "id": name, "name": "read", "arguments": {"path": name}} for name in "ab"]
    return [
        {"type": "session", "version": 3, "id": "session"},
        entry("1", None, "user", content="First"),
        reply("2", "1", text("Reading"), *calls),
        entry("3", "2", "toolResult", toolCallId="a", content=[text("Text of a")]),
        reply("4", "3", text("Half a"), stop="aborted"),
        entry("dropped", "4", "user", content="Dropped"),
        {"type": "branch_summary", "id": "5", "parentId": "4", "summary": "Tried that"},
        {"type": "compaction", "id": "6", "parentId": "5", "summary": "A summary", "firstKeptEntryId": "5"},
        entry("7", "6", "bashExecution", command="ls", output="a b"),
        entry("8", "7", "bashExecution", command="env", output="Private", excludeFromContext=True),
        reply("9", "8", text("Two")),
    ]


def open_webui(title="Garden"):
    folded = (
        '<details type="reasoning" done="true">\n<summary>Thought</summary>\n> Hm\n</details>\n'
        '<details type="tool_calls" name="clock" result="&quot;Noon&quot;">\n<summary>Run</summary>\n</details>\nTwo'
    )
    output = [
        {"type": "reasoning", "content": [text("Hm", "output_text")]},
        {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [text("Text of a", "input_text")]},
        {"type": "message", "content": [text("One", "output_text")]},
    ]
    messages = {
        "1": {"parentId": None, "role": "user", "content": "First", "files": [{"type": "file", "id": "plan"}]},
        "2": {"parentId": "1", "role": "assistant", "content": "One", "output": output, "model": "gpt-4o"},
        "3": {"parentId": "2", "role": "user", "content": "Second"},
        "4": {"parentId": "3", "role": "assistant", "content": folded, "model": "gpt-4o"},
        "again": {"parentId": "3", "role": "assistant", "content": "Dropped", "model": "gpt-4o"},
    }
    body = {"params": {"system": "Be brief"}, "history": {"messages": messages, "currentId": "4"}, "messages": []}
    return {"id": f"id-{title}", "title": title, "chat": body, "updated_at": 1_750_000_000}


def chatgpt(title="Garden", first="First"):
    def message(role, kind="text", to="all", **content):
        author, about = {"role": role}, {"model_slug": "gpt-4o"} if role == "assistant" else {}
        return {"author": author, "content": {"content_type": kind, **content}, "recipient": to, "metadata": about}

    branch = [
        None,
        message("system", parts=[""]),
        message("user", "user_editable_context", user_instructions="Be brief"),
        message("user", parts=[first]),
        message("assistant", "thoughts", thoughts=[{"content": "Hm"}]),
        message("assistant", parts=["Running"]),
        message("assistant", "code", "python", text="1 + 1"),
        message("tool", "execution_output", text="2"),
        message("assistant", parts=["One"]),
        message(
            "user", "multimodal_text", parts=[{"content_type": "image_asset_pointer", "asset_pointer": "x:"}, "See"]
        ),
        message("assistant", parts=["Two"]),
    ]
    mapping = {f"n{n}": {"message": one, "parent": f"n{n - 1}" if n else None} for n, one in enumerate(branch)}
    mapping["edit"] = {"message": message("user", parts=["Dropped"]), "parent": "n8"}
    return {
        "title": title,
        "update_time": 1_750_000_000.5,
        "mapping": mapping,
        "current_node": "n10",
        "id": f"id-{title}",
    }
