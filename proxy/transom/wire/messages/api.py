"""Requests to the Messages API."""

import re
from typing import Any

from transom.errors import Problem, invalid
from transom.history.items import Call, Item, Result, Role
from transom.window.inputs import NO_TEXT, Params
from transom.window.prompts import Schema
from transom.window.view import View
from transom.wire import content
from transom.wire.api import DROP, Api, in_call_order
from transom.wire.codec import Json, as_count, as_object, as_text, objects, parse_object
from transom.wire.enclosed import with_parts
from transom.wire.messages.joiner import THINKING, MessagesJoiner
from transom.wire.request import Request

_MIN_THINKING = 1024
_PLAIN = frozenset({"text", "tool_use"})
ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class Messages(Api):
    name = "messages"
    path = "/messages"
    error_routes = re.compile(r"(?!.*/threads/).*/messages(?:/.*)?")
    client_tool_types = re.compile(r"custom|(?:bash|computer|\w+_toolset|memory|text_editor)_\d+")
    hosting_fields = ("mcp_servers",)

    def item(self, message: Json) -> Item:
        return with_parts(self._own_item(message), message.get("content"))

    def _own_item(self, message: Json) -> Item:
        name, body = message.get("role"), message.get("content")
        if not isinstance(name, str):
            raise ValueError("its role must be a string")
        text, media = content.read(body, "" if name == "assistant" else "\n")
        blocks, of = objects(body), dict[str, list[Json]]()
        for block in blocks:
            of.setdefault(content.kind_of(block), []).append(block)
        if name == "assistant":
            return _reply(text, media, blocks, of)
        results, running, changes_tools = [], [], "tool_addition" in of or "tool_removal" in of
        for block in of.get("tool_result", ()):
            result, more_media = content.read(inner := block.get("content"))
            results.append(Result(as_text(block.get("tool_use_id")), result, block.get("is_error") is True))
            media += more_media
            running += [results[-1].call_id] if block.get("status") == "running" else []
            changes_tools |= isinstance(inner, list) and bool(_blocks(inner, "tool_reference"))
        role = Role.SYSTEM if name == "system" else Role.TOOL if results and not text else Role.USER
        return Item(
            role,
            text,
            (),
            tuple(results),
            media,
            blocks=content.blocks(body),
            changes_tools=changes_tools,
            running=tuple(running),
            lapses=message.get("clear_at") == "next_user_message",
        )

    def params(self, request: Request) -> Params:
        tools = request.tools()
        output = request.value("output_config", dict[str, Any]) or {}
        schema = output.get("format") or request.value("output_format", Any)
        model, thinking = request.value("model", str) or "", request.value("thinking", dict[str, Any]) or {}
        return Params(
            model=model,
            stream=bool(request.value("stream", bool)),
            max_tokens=request.tokens("max_tokens"),
            user=as_text((request.value("metadata", dict[str, Any]) or {}).get("user_id")),
            system=request.constant("system", Any, _system_text),
            tools=tools.text + as_text(schema),
            tool_names=tools.names,
            takes_tools=bool(tools.number or not schema),
            steers_tools=_choice(request) in ("none", "tool"),
            forces_tool=_choice(request) == "tool",
            requires_call=_choice(request) == "any",
            structured=bool(schema),
            thinking=as_count(thinking.get("budget_tokens")),
            allows_developer=False,
            takes_unsigned="claude" in model.lower() and thinking.get("type") != "enabled",
            only_warms=request.value("max_tokens", float) == 0,
            has_turn_token=bool(_resumption(request).get("token") or request.value("fallback_credit_token", Any)),
        )

    def has_hosted_tools(self, request: Request) -> bool:
        """A system message may define one that `tools` does not have."""
        messages = map(request.message, request.history.backwards(Role.SYSTEM, len(request.history)))
        additions = [block for message in messages for block in _blocks(message.get("content"), "tool_addition")]
        added = [as_object(as_object(block.get("tool")).get("definition")) for block in additions]
        return any(map(self.is_hosted, added)) or super().has_hosted_tools(request)

    def is_self_managed(self, request: Request) -> bool:
        """Clearing old thinking, which Claude Code asks for on every request, bounds nothing."""
        edits = objects(as_object(request.value("context_management", Any)).get("edits"))
        return bool(request.value("compaction", Any)) or any(
            not as_text(edit.get("type")).startswith("clear_thinking") for edit in edits
        )

    def reaches_stored(self, request: Request) -> bool:
        return bool(request.value("thread", Any))

    def joiner(self, request: Request) -> MessagesJoiner:
        return MessagesJoiner(request)

    def tool(self, name: str, schema: Schema) -> Json:
        return {"name": name, "description": schema.description, "input_schema": schema.parameters}

    def preamble_field(self, request: Request) -> str:
        return "system"

    def options(self, request: Request, view: View) -> Json:
        changes: Json = {}
        if view.drops_turn_token or view.handoff:
            # Without its token, a paused turn can be continued only with `resumption` off.
            stays_on = view.has_rounds and not view.handoff and _resumption(request).get("type") == "enabled"
            changes |= {"fallback_credit_token": DROP, "resumption": {"type": "enabled"} if stays_on else DROP}
        if attempt := view.handoff:
            changes |= dict.fromkeys(("output_format", "stop_sequences"), DROP)
            if (output := request.value("output_config", dict[str, Any])) and output.pop("format", None):
                changes["output_config"] = output or DROP
            # Other thinking settings void the cached messages, so they wait for a try whose `tool_choice` does too.
            if attempt.less_reasoning and attempt.forbid_calls:
                changes |= {"thinking": DROP, "context_management": DROP}
        if view.forbid_calls:
            changes["tool_choice"] = {"type": "none"}
        if view.max_tokens and not (view.handoff and view.handoff.length):
            changes["max_tokens"] = view.max_tokens
            if view.max_tokens <= request.params.thinking and "thinking" not in changes:
                half = {**request.value("thinking", Any), "budget_tokens": view.max_tokens // 2}
                fits = view.max_tokens >= 2 * _MIN_THINKING
                changes |= {"thinking": half} if fits else {"thinking": DROP, "context_management": DROP}
        return changes

    def results(self, calls: tuple[Call, ...], results: tuple[str | None, ...], theirs: list[Json]) -> list[Json]:
        own = [None if text is None else _result(call, text) for call, text in zip(calls, results, strict=True)]
        blocks = [block for message in theirs for block in content.parts_of(message.get("content"))]
        return [{"role": "user", "content": in_call_order(calls, own, blocks, "tool_use_id")}]

    def rewrite(self, message: Json, old: Item, new: Item) -> None:
        body, lost_media = message.get("content"), old.media != new.media
        for block, before, after in zip(_blocks(body, "tool_result"), old.results, new.results, strict=False):
            if (before != after or lost_media) and not _blocks(block.get("content"), "tool_reference"):
                block["content"] = content.replaced(block.get("content"), after.text, not lost_media) or after.text
        for block, was, call in zip(_blocks(body, "tool_use"), old.calls, new.calls, strict=False):
            if was != call:
                block["input"] = parse_object(call.arguments) or {}
        if old.reasoning != new.reasoning:
            self.unsign(message)
        if old.text != new.text or lost_media:
            message["content"] = content.replaced(message.get("content"), new.text, not lost_media)

    def append(self, message: Json, suffix: str) -> None:
        message["content"] = content.with_block(message.get("content"), suffix.lstrip())

    def unsign(self, message: Json) -> None:
        blocks = [block for block in content.parts_of(message.get("content")) if content.kind_of(block) not in THINKING]
        for block in blocks:
            block.pop("citations", None)
        message["content"] = blocks or [{"type": "text", "text": NO_TEXT}]

    def error(self, problem: Problem) -> Json:
        kind = ERROR_TYPES.get(problem.status, "invalid_request_error" if problem.status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": problem.message}}


def _blocks(body: Any, *kinds: str) -> list[Json]:
    return [block for block in objects(body) if block.get("type") in kinds]


def _reply(text: str, media: content.Media, blocks: list[Json], of: dict[str, list[Json]]) -> Item:
    """`of` has the blocks by their types."""
    uses = of.get("tool_use", ())
    calls, in_program = tuple(map(_call, uses)), any(map(content.is_from_program, uses))
    cites = any(block.get("citations") for block in blocks)
    if of.keys() <= _PLAIN and not cites:
        return Item(Role.ASSISTANT, text, calls, (), media, in_program=in_program)
    thoughts, answered = _blocks(blocks, *THINKING), {as_text(block.get("tool_use_id")) for block in blocks}
    return Item(
        Role.ASSISTANT, text, calls, (), media,
        reasoning="".join(as_text(block.get("thinking")) for block in thoughts),
        signed=any(block.get("signature") or block.get("data") for block in thoughts),
        refers_back=cites,
        in_program=in_program,
        changes_tools="tool_search_tool_result" in of,
        waits=any(as_text(one.get("id")) not in answered for one in _blocks(blocks, "server_tool_use", "mcp_tool_use")),
        compaction=any(block.get("content") for block in of.get("compaction", ())),
    )  # fmt: skip


def _call(use: Json) -> Call:
    toolset = as_text(use.get("toolset_name"))
    return Call(as_text(use.get("id")), as_text(use.get("name")), as_text(use.get("input")), toolset=toolset)


def _result(call: Call, text: str) -> Json:
    result = {"type": "tool_result", "tool_use_id": call.id, "content": text}
    return {**result, "toolset_name": call.toolset} if call.toolset else result


def _resumption(request: Request) -> Json:
    return as_object(request.value("resumption", Any))


def _choice(request: Request) -> Any:
    return (request.value("tool_choice", dict[str, Any]) or {}).get("type")


def _system_text(system: Any) -> str:
    try:
        return content.read(system)[0]
    except ValueError:
        raise invalid("Invalid 'system': it must be a string or a list of blocks.", "system") from None
