"""The Responses API's many types of item, each read as one of the core's few roles."""

from typing import Any

from transom.history.canonical import digest
from transom.history.items import Call, Item, Result, Role
from transom.wire import content
from transom.wire.codec import Json, as_text, objects, parse_object
from transom.wire.enclosed import with_blocks, with_parts

_ROLES = {"system": Role.SYSTEM, "developer": Role.SYSTEM, "assistant": Role.ASSISTANT}
_ARGUMENTS = ("arguments", "input", "action", "actions", "operation")
_ONLY_FROM_CLIENTS = ("function_call", "custom_tool_call", "computer_call", "local_shell_call", "apply_patch_call")
_TOKENS_OF_A_REFERENCE = 200
_TOKENS_OF_A_COMPACTION = 1000


def kind_of(message: Json) -> str:
    return as_text(message.get("type")) or ("message" if "role" in message or "id" not in message else "item_reference")


def read_item(message: Json) -> Item:
    item, kind = _own_item(message), kind_of(message)
    if kind in ("program", "program_output") or (item.role == Role.ASIDE and kind.endswith("_call")):
        return with_blocks(item, [message])
    return with_parts(item, message.get("content") or message.get("output"))


def _own_item(message: Json) -> Item:
    kind, name, call_id = kind_of(message), as_text(message.get("id")), as_text(message.get("call_id"))
    if kind == "message":
        return _message(message, name)
    if kind.endswith("_output"):
        output = message.get("output", message.get("tools"))
        text, media = content.read(output if _is_content(output) else as_text(output))
        hosted = (
            name and kind.removesuffix("_output") not in _ONLY_FROM_CLIENTS and message.get("execution") != "client"
        )
        role, results = Role.ASSISTANT if hosted else Role.TOOL, (Result(call_id or name, text),)
        return Item(role, results=results, media=media, changes_tools=kind == "tool_search_output")
    if call_id or kind in ("function_call", "mcp_approval_request"):
        arguments = next((as_text(message[field]) for field in _ARGUMENTS if message.get(field) is not None), "")
        call = Call(call_id or name, as_text(message.get("name")) or kind, arguments, kind.replace("function_call", ""))
        running = (call.id,) if message.get("async") else ()
        return Item(
            Role.ASSISTANT, calls=(call,), id=name, running=running, in_program=content.is_from_program(message)
        )
    if kind == "mcp_approval_response":
        return Item(Role.TOOL, results=(Result(as_text(message.get("approval_request_id")), ""),))
    if kind == "item_reference" and not name.startswith("rs_"):
        calls = (Call(name, kind, "", kind),) if name.startswith("fc_") else ()
        return Item(
            Role.ASSISTANT, calls=calls, media=((digest(name), _TOKENS_OF_A_REFERENCE),), id=name, is_reference=True
        )
    if kind == "compaction":
        return Item(Role.PINNED, media=((digest(as_text(message.get("encrypted_content"))), _TOKENS_OF_A_COMPACTION),))
    if kind == "agent_message" and not (read := content.read(message.get("content")))[1]:
        return Item(Role.USER, read[0])
    # An encrypted message from another of Codex's agents cannot be quoted, only kept.
    if kind in ("additional_tools", "configuration_update", "agent_message"):
        text = as_text({key: value for key, value in message.items() if key != "id"})
        return Item(Role.STANDING, text, stands_apart=kind == "configuration_update")
    unseen = "".join(as_text(part.get("text")) for part in objects(message.get("content")))
    # LiteLLM carries Claude's thinking blocks here, as JSON. OpenAI's own reasoning is not bound to a prefix.
    signed = as_text(message.get("encrypted_content")).startswith("[")
    return Item(Role.ASIDE, reasoning=unseen or as_text(message.get("output")), signed=signed)


def rewrite_item(message: Json, old: Item, new: Item) -> None:
    output = message.get("output")
    if new.results:
        if isinstance(output, str | list) and _is_content(output):
            message["output"] = content.replaced(output, new.results[0].text, bool(new.media), "input_text")
        elif kind_of(message) == "shell_call_output" and objects(output):
            message["output"] = [{**objects(output)[-1], "stdout": new.results[0].text, "stderr": ""}]
    elif new.calls:
        arguments, field = new.calls[0].arguments, next((name for name in _ARGUMENTS if message.get(name)), "")
        if isinstance(message.get(field), str):
            message[field] = arguments
        elif field and "cut" not in (shorter := parse_object(arguments) or {"cut": ""}):
            message[field] = shorter
    elif old.reasoning != new.reasoning:
        as_reasoning = [{"type": "reasoning_text", "text": new.reasoning}]
        message.update({"output": new.reasoning} if output else {"content": as_reasoning})
    elif "content" in message and new.role != Role.STANDING:
        text_type = "output_text" if new.role == Role.ASSISTANT else "input_text"
        message["content"] = content.replaced(message["content"], new.text, bool(new.media), text_type)


def as_input(item: Json) -> Json:
    """An output item without the fields that OpenAI refuses to take back."""
    if item.get("type") == "image_generation_call":
        return {name: item[name] for name in ("id", "type", "status", "result") if name in item}
    return {name: value for name, value in item.items() if name != "created_by"} if "created_by" in item else item


def _message(message: Json, name: str) -> Item:
    if not isinstance(message.get("role"), str):
        raise ValueError("its role must be a string")
    role = _ROLES.get(message["role"], Role.USER)
    text, media = content.read(message.get("content"), "" if role == Role.ASSISTANT else "\n")
    # Some clients send reasoning back as a message of its own.
    if role == Role.ASSISTANT and text.startswith("<think>") and text.rstrip().endswith("</think>"):
        return Item(Role.ASIDE, text)
    return Item(
        role, text, media=media, id=name, blocks=content.blocks(message.get("content")) if role == Role.USER else ()
    )


def _is_content(output: Any) -> bool:
    parts = output if isinstance(output, list) else [output]
    return isinstance(output, str) or all(isinstance(part, dict) and "type" in part for part in parts)
