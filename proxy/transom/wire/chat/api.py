"""Requests to chat completions."""

from typing import Any

from transom.history.items import Call, Item, Result, Role
from transom.history.steps import Quirk
from transom.window.fragments import is_openai_hosted
from transom.window.inputs import Params
from transom.window.prompts import Schema
from transom.window.view import LengthField, View
from transom.wire import content
from transom.wire.api import DROP, MOST_CLIENT_TOOLS, Api, also_allowing, function_tool, in_call_order
from transom.wire.chat.calls import call_of, payload_of
from transom.wire.chat.joiner import ChatJoiner
from transom.wire.codec import Json, as_count, as_object, as_text, objects
from transom.wire.enclosed import with_parts
from transom.wire.request import Request

_ROLES = {
    "system": Role.SYSTEM,
    "developer": Role.SYSTEM,
    "assistant": Role.ASSISTANT,
    "tool": Role.TOOL,
    "function": Role.TOOL,
}
_MAX_TOKENS = ("max_completion_tokens", "max_tokens")
_GRAMMARS = (
    "grammar",
    "json_schema",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "structured_outputs",
)
_SHAPES_THE_ANSWER = (
    "response_format",
    "n",
    "logprobs",
    "top_logprobs",
    "stop",
    "prediction",
    "audio",
    "modalities",
    "web_search_options",
    *_GRAMMARS,
)
_REASONING = ("reasoning_content", "reasoning")
_ANY_REASONING = frozenset({*_REASONING, "thinking_blocks", "reasoning_details", "provider_specific_fields"})
_PLAIN = {"role", "content", "tool_calls", "function_call", "audio", *_ANY_REASONING} - {"provider_specific_fields"}
# Gemini's documented stand-in, for calls whose signature is lost.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class ChatApi(Api):
    name = "chat"
    path = "/chat/completions"

    def item(self, message: Json) -> Item:
        return with_parts(self._own_item(message), message.get("content"))

    def _own_item(self, message: Json) -> Item:
        name = message.get("role")
        if not isinstance(name, str):
            raise ValueError("its role must be a string")
        role = _ROLES.get(name, Role.USER)
        text, media = content.read(message.get("content"), "" if role == Role.ASSISTANT else "\n")
        if role == Role.TOOL:
            return Item(role, results=(Result(as_text(message.get("tool_call_id")), text),), media=media)
        speaker = as_text(message.get("name"))
        if role != Role.ASSISTANT:
            blocks = content.blocks(message.get("content"))
            return Item(role, text, media=media, blocks=blocks, name=speaker)
        if not isinstance(message.get("tool_calls") or [], list):
            raise ValueError("its tool_calls must be an array")
        calls = tuple(map(call_of, _calls(message)))
        if _ANY_REASONING.isdisjoint(message):
            return Item(role, text, calls, (), media, name=speaker)
        reasoning = as_text(message.get("reasoning_content") or message.get("reasoning"))
        return Item(role, text, calls, (), media, reasoning, _is_signed(message), name=speaker)

    def params(self, request: Request) -> Params:
        fields, tools = request.fields, request.tools()
        response_format = request.value("response_format", dict[str, Any]) or {}
        grammar = any(request.value(name, Any) for name in _GRAMMARS if name in fields)
        structured = grammar or response_format.get("type", "text") != "text"
        functions = request.value("functions", list[Any])
        several = (request.value("n", float) or 1) > 1
        bare = not tools.number and (structured or request.value("logprobs", Any) or request.value("audio", Any))
        choice = request.value("tool_choice", Any)
        mode = as_object(as_object(choice).get("allowed_tools")).get("mode")
        thinking = as_object(request.value("thinking", Any)).get("budget_tokens")
        stream = bool(request.value("stream", bool))
        return Params(
            model=request.value("model", str) or "",
            stream=stream,
            max_tokens=request.tokens(*_MAX_TOKENS),
            user=request.value("safety_identifier", str) or request.value("user", str) or "",
            tools=tools.text + as_text(functions) + as_text(response_format.get("json_schema")),
            tool_names=tools.names,
            takes_tools=not (several or functions or bare or tools.number > MOST_CLIENT_TOOLS),
            steers_tools=choice == "none" or (isinstance(choice, dict) and not mode),
            forces_tool=isinstance(choice, dict) and choice.get("type") != "allowed_tools",
            requires_call=(mode or choice) in ("required", "any"),
            structured=structured,
            thinking=as_count(thinking or as_object(request.value("reasoning", Any)).get("max_tokens")),
            lacks_usage=stream and as_object(request.value("stream_options", Any)).get("include_usage") is not True,
            only_warms=any(request.value(name, float) == 0 for name in _MAX_TOKENS),
        )

    def joiner(self, request: Request) -> ChatJoiner:
        return ChatJoiner(request)

    def tool(self, name: str, schema: Schema) -> Json:
        return function_tool(name, schema)

    def options(self, request: Request, view: View) -> Json:
        changes: Json = {}
        if request.params.lacks_usage and Quirk.NO_STREAM_USAGE not in view.quirks:
            changes["stream_options"] = {
                **(request.value("stream_options", dict[str, Any]) or {}),
                "include_usage": True,
            }
        names = _max_tokens_names(request) if view.max_tokens or view.handoff else []
        choice = as_object(request.value("tool_choice", Any))
        if allowed := as_object(choice.get("allowed_tools")):
            own = [{"type": "function", "function": {"name": name}} for name in view.tools]
            changes["tool_choice"] = {**choice, "allowed_tools": also_allowing(allowed, own, view)}
        if attempt := view.handoff:
            changes |= dict.fromkeys(_SHAPES_THE_ANSWER, DROP)
            if attempt.less_reasoning:
                changes |= _less_reasoning(request)
            if attempt.length is LengthField.OTHER:
                changes, names = changes | dict.fromkeys(names, DROP), [one for one in _MAX_TOKENS if one != names[0]]
            names = [] if attempt.length is LengthField.NONE else names
        if view.forbid_calls:
            changes["tool_choice"] = "none"
        if view.max_tokens and names:
            changes |= dict.fromkeys(names, view.max_tokens)
            if view.max_tokens <= request.params.thinking:
                changes |= dict.fromkeys(("thinking", "reasoning"), DROP)
        return changes

    def results(self, calls: tuple[Call, ...], results: tuple[str | None, ...], theirs: list[Json]) -> list[Json]:
        own = [
            None if text is None else {"role": "tool", "tool_call_id": call.id, "content": text}
            for call, text in zip(calls, results, strict=True)
        ]
        return in_call_order(calls, own, theirs, "tool_call_id")

    def rewrite(self, message: Json, old: Item, new: Item) -> None:
        if (old.text, old.results, old.media) != (new.text, new.results, new.media):
            text = new.results[0].text if new.results else new.text
            message["content"] = content.replaced(message.get("content"), text, bool(new.media))
        for entry, call in zip(_calls(message), new.calls, strict=False):
            payload, field = payload_of(entry)
            if call.arguments != as_text(payload.get(field)):
                payload[field] = call.arguments
        if old.reasoning != new.reasoning:
            message.update((name, new.reasoning) for name in _REASONING if message.get(name))

    def append(self, message: Json, suffix: str) -> None:
        message["content"] = content.appended(message.get("content"), suffix)

    def prepended(self, body: Any, text: str) -> Any:
        """It extends the first text, so that a client that flips between a string and parts sends the same tokens."""
        if isinstance(body, str):
            return f"{text}\n\n{body}"
        first, *rest = content.parts_of(body) or [{}]
        if content.kind_of(first) != "text":
            return super().prepended(body, text)
        return [{**first, "text": f"{text}\n\n{as_text(first.get('text'))}"}, *rest]

    def unsign(self, message: Json) -> None:
        for name in ("thinking_blocks", "reasoning_details", *(_REASONING if _is_signed(message) else ())):
            message.pop(name, None)
            as_object(message.get("provider_specific_fields")).pop(name, None)

    def plain(self, message: Json) -> Json:
        return {name: value for name, value in message.items() if name in _PLAIN}

    def fill_reasoning(self, message: Json, signature: bool) -> None:
        calls = objects(message.get("tool_calls"))
        if not signature:
            message["reasoning_content"] = message.get("reasoning_content") or ""
        elif calls and not any(call.get("extra_content") for call in calls):
            calls[0]["extra_content"] = _NO_SIGNATURE


def _max_tokens_names(request: Request) -> list[str]:
    """Those that the client has used, or else the one that its model is likely to take."""
    names = [name for name in _MAX_TOKENS if request.tokens(name) or request.value(name, float) == 0]
    return names or [_MAX_TOKENS[0 if is_openai_hosted(request.params.model) else 1]]


def _less_reasoning(request: Request) -> Json:
    """In the terms that the client used, as a server may refuse any others."""
    if request.value("reasoning", Any):
        return {"reasoning": {"effort": "low"}}
    if template := as_object(request.value("chat_template_kwargs", Any)):
        return {"chat_template_kwargs": {**template, "enable_thinking": False}}
    return {"thinking": {"type": "disabled"}} if request.value("thinking", Any) else {"reasoning_effort": "low"}


def _calls(message: Json) -> list[Json]:
    legacy = message.get("function_call")
    return objects(message.get("tool_calls")) or ([{"function": legacy}] if isinstance(legacy, dict) else [])


def _is_signed(message: Json) -> bool:
    blocks = message.get("thinking_blocks") or as_object(message.get("provider_specific_fields")).get("thinking_blocks")
    if any(block.get("signature") or block.get("data") for block in objects(blocks)):
        return True
    return any("anthropic" in as_text(detail.get("format")) for detail in objects(message.get("reasoning_details")))
