"""What real upstreams refuse. A rule takes the request and the model, and returns an answer if it is broken."""

import hashlib
import json
import re
from itertools import pairwise

from .features import FEATURES
from .rendering import error_body, sse
from .script import Error, Raw

STAND_IN_SIGNATURE = "skip_thought_signature_validator"  # Google documents it for calls whose signature is lost.


def ollama_window(request, model):
    return request.options.get("num_ctx") or model.window


def _ollama_overflow(request, model):
    """Only the prompt counts, and by default the oldest messages go until it fits."""
    limit = ollama_window(request, model)
    if limit is None or model.size(request) <= limit:
        return None
    if request.body.get("truncate") is False:
        return Error(400, "the input length exceeds the context length")
    request.truncated = True
    return None


def ollama_shape(request, model):
    for item in request.items if request.api == "ollama" else ():
        if not isinstance(item.get("content") or "", str):
            return Error(400, "json: cannot unmarshal array into Go struct field ChatRequest.messages.content")
        if not all(isinstance(image, str) for image in item.get("images") or []):
            return Error(400, "json: cannot unmarshal object into Go struct field ChatRequest.messages.images")
        if not all(isinstance(call["function"]["arguments"], dict) for call in item.get("tool_calls") or []):
            return Error(400, "Value looks like object, but can't find closing '}' symbol")
    return None


def overflow(request, model):
    if request.api == "ollama":
        return _ollama_overflow(request, model)
    limit, prompt, wanted = model.window, model.size(request), request.max_tokens or 0
    if limit is None or prompt + wanted <= limit:
        return None
    if request.api == "messages":
        if prompt > limit:
            return Error(400, f"prompt is too long: {prompt} tokens > {limit} maximum")
        return Error(400, f"input length and `max_tokens` exceed context limit: {prompt} + {wanted} > {limit}")
    if request.api == "chat":
        size = f"you requested {prompt + wanted} tokens ({prompt} in the messages, {wanted} in the completion)"
        size = size if wanted else f"your messages resulted in {prompt} tokens"
        message = f"This model's maximum context length is {limit} tokens. However, {size}."
        return Error(400, error_body("chat", message, "context_length_exceeded"))
    body = error_body("responses", "Your input exceeds the context window of this model.", "context_length_exceeded")
    if not request.body.get("stream"):
        return Error(400, body)
    response = {"id": "resp_overflow", "object": "response", "status": "in_progress", "output": []}
    events = [
        {"type": "response.created", "response": response},
        {"type": "error", **body},
        {"type": "response.failed", "response": {**response, "status": "failed", **body}},
    ]
    return Raw([sse({**event, "sequence_number": n}) for n, event in enumerate(events)])


def pairing(request, model):
    if request.body.get("previous_response_id"):
        return None
    waiting = []
    for message in request.messages:
        if message.role == "tool":
            if message.call_id not in waiting:
                return Error(400, f"No tool call found for the result with id {message.call_id}.")
            waiting.remove(message.call_id)
        elif waiting:
            break
        else:
            waiting = [call.id for call in message.calls]
    return Error(400, f"These tool calls did not have response messages: {waiting}") if waiting else None


def tool_list(request, model):
    if request.api == "chat" and request.body.get("tools") == []:
        return Error(400, "`tools` must not be an empty array.")
    if len(request.tools) > 128:
        return Error(400, "Invalid 'tools': array too long. Expected an array with maximum length 128.")
    if len(set(request.tools)) < len(request.tools):
        return Error(400, "Tool names must be unique.")
    if request.api != "responses" and "tool_choice" in request.body and not request.tools:
        return Error(400, "'tool_choice' is only allowed when 'tools' are specified.")
    return None


def cache_markers(request, model):
    found = request.raw.count(b'"cache_control"')
    return (
        Error(400, f"A maximum of 4 blocks with cache_control may be provided. Found {found}.") if found > 4 else None
    )


def messages_shape(request, model):
    if request.api != "messages":
        return None
    if "max_tokens" not in request.body:
        return Error(400, "max_tokens: Field required")
    if 0 < request.body["max_tokens"] <= (request.body.get("thinking") or {}).get("budget_tokens", 0):
        return Error(400, "`max_tokens` must be greater than `thinking.budget_tokens`.")
    for at, item in enumerate(request.items):
        blocks = _blocks(item["content"])
        is_result = [block["type"] == "tool_result" for block in blocks]
        takes_system = "mid-conversation-" in request.headers.get("anthropic-beta", "")
        if item["role"] not in ("user", "assistant") and not (item["role"] == "system" and takes_system):
            return Error(400, f'messages.{at}: Unexpected role "{item["role"]}".')
        # Claude Code changes its effort with a system message that has nothing else.
        is_empty = not blocks and not (item["role"] == "system" and "output_config" in item)
        if is_empty or any(block["type"] == "text" and not block["text"].strip() for block in blocks):
            return Error(400, f"messages.{at}: text content blocks must be non-empty")
        if is_result != sorted(is_result, reverse=True):
            return Error(400, f"messages.{at}: `tool_result` blocks must come first")
        if any(block["type"] == "tool_use" and not isinstance(block["input"], dict) for block in blocks):
            return Error(400, f"messages.{at}: tool_use.input: Input should be a valid dictionary")
    return None


def reasoning_items(request, model):
    if request.api != "responses" or isinstance(request.items, str):
        return None
    for item, following in pairwise([*request.items, {}]):
        if item.get("type") != "reasoning":
            continue
        if request.body.get("store") is False and not item.get("encrypted_content"):
            return Error(404, f"Item with id '{item['id']}' not found. Items are not persisted when `store` is false.")
        if item["id"].removeprefix("rs_") not in (following.get("id") or ""):
            return Error(
                400, f"Item '{item['id']}' of type 'reasoning' was provided without its required following item."
            )
    return None


def no_developer(request, model):
    if any(message.role == "developer" for message in request.messages):
        return Error(
            400, "messages[0].role: unknown variant `developer`, expected one of `system`, `user`, `assistant`"
        )
    return None


def no_tools(request, model):
    return Error(400, f"{request.body['model']} does not support tools") if request.tools else None


def no_stream_options(request, model):
    detail = [{"type": "extra_forbidden", "loc": ["body", "stream_options"], "msg": "Extra inputs are not permitted"}]
    return Error(422, {"object": "error", "message": {"detail": detail}}) if "stream_options" in request.body else None


def alternation(request, model):
    roles = [message.role for message in request.messages]
    roles = roles[1:] if roles[0] in ("system", "developer") else roles
    if any(role != ("user", "assistant")[at % 2] for at, role in enumerate(roles)):
        return Error(400, "Conversation roles must alternate user/assistant/user/assistant/...")
    return None


def system_first(request, model):
    if any(message.role in ("system", "developer") for message in request.messages[1:]):
        return Error(400, "System message must be at the beginning.")
    if not any(message.role == "user" for message in request.messages):
        return Error(400, "No user query found in messages.")
    return None


def mistral_order(request, model):
    for before, after in pairwise(message.role for message in request.messages):
        if (before, after) in {("assistant", "system"), ("tool", "system"), ("tool", "user")}:
            return Error(400, f"Unexpected role '{after}' after role '{before}'")
    for call in (call for message in request.messages for call in message.calls):
        if not re.fullmatch("[A-Za-z0-9]{9}", call.id):
            return Error(400, f"Tool call id was {call.id} but must be a-z, A-Z, 0-9, with a length of 9.")
    return None


def thought_signatures(request, model):
    for before, message in pairwise(request.messages):
        if message.calls and before.role not in ("user", "tool"):
            return Error(400, "Please ensure that function call turn comes immediately after a user turn.")
    for message in reversed(request.messages):
        if message.role == "user":
            break
        if message.calls and message.calls[0].signature not in (digest(message.calls[0].id), STAND_IN_SIGNATURE):
            return Error(400, "Function call is missing a thought_signature in functionCall parts.")
    return None


def reasoning_content(request, model):
    if request.tools and any(m.role == "assistant" and m.reasoning is None for m in request.messages):
        return Error(400, "The reasoning_content in the thinking mode must be passed back to the API.")
    if request.body.get("tool_choice", "auto") not in ("auto", "none"):
        return Error(400, "Thinking mode does not support this tool_choice")
    return None


def digest(*values):
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _prefixes(request):
    """The digest of all that precedes each message, reasoning aside; one more for the reply."""
    # A deferred tool enters the prompt where it is referenced.
    loaded = [tool for tool in request.body.get("tools") or [] if not tool.get("defer_loading")]
    tools = [{key: tool[key] for key in tool if key != "cache_control"} for tool in loaded]
    prefixes = [digest(tools)]
    for m in request.messages:
        made = [(call.id, call.name, call.arguments) for call in m.calls]
        prefixes.append(digest(prefixes[-1], m.role, m.text, m.call_id, made))
    return prefixes


def sign_thinking(request, thinking):
    """Binds a block to its prefix, and names the block before it so that a gap in the middle shows."""
    earlier = [message.signature for message in request.messages if message.signature]
    return f"{digest(_prefixes(request)[-1], thinking)}.{earlier[-1].partition('.')[0] if earlier else ''}"


def signatures(request, model):
    previous = None
    for at, (message, prefix) in enumerate(zip(request.messages, _prefixes(request), strict=False)):
        if not message.signature:
            continue
        own, _, follows = message.signature.partition(".")
        if own != digest(prefix, message.reasoning) or previous not in (None, follows):
            return Error(
                400,
                f"messages.{at}.content.0: Invalid `signature` in `thinking` block. "
                "The block is bound to a different conversation.",
            )
        previous = own
    return None


def bound_thinking(request, model):
    if refusal := signatures(request, model):
        return refusal
    if request.results and not next(m for m in reversed(request.messages) if m.role == "assistant").signature:
        return Error(400, "Expected `thinking` or `redacted_thinking`, but found `tool_use`.")
    return None


ALWAYS = [pairing, tool_list, cache_markers, messages_shape, reasoning_items, ollama_shape, *FEATURES]
RULES = {
    "gemma": [no_tools, alternation],
    "qwen": [system_first],
    "mistral": [no_developer, no_stream_options, mistral_order],
    "gemini": [thought_signatures],
    "deepseek": [no_developer, reasoning_content],
    "claude": [bound_thinking],  # on Messages
    "claude-adaptive": [signatures],  # a turn need not begin with thinking
    "no-tools": [no_tools],
    "no-developer": [no_developer],
    "no-stream-options": [no_stream_options],
}
