"""Writes a Reply in each API's form: `WHOLE[api]` as one body, `EVENTS[api]` as a stream."""

import json


def sse(event):
    """One server-sent event. Those of Responses and Messages are named after their type."""
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def parse_sse(raw):
    """The data of each event: parsed JSON, or "[DONE]"."""
    lines = [line[5:].strip() for line in raw.decode().split("\n") if line.startswith("data:")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def json_line(event):
    return f"{json.dumps(event)}\n"


def parse_lines(raw):
    return [json.loads(line) for line in raw.splitlines()]


def error_body(api, message, code=None):
    if api == "ollama":
        return {"error": message}
    if api == "messages":
        return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}


def _pieces(text):
    size = max(3, min(len(text) // 3 + 1, 2000))
    return [text[at : at + size] for at in range(0, len(text), size)]


def _chat(request, reply, serial):
    message = {"role": "assistant", "content": reply.text or None}
    if reply.reasoning is not None:
        message["reasoning_content"] = reply.reasoning
    for call in reply.calls:
        entry = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.json}}
        if call.signature:
            entry["extra_content"] = {"google": {"thought_signature": call.signature}}
        message.setdefault("tool_calls", []).append(entry)
    prompt, completion = reply.usage
    finish = "tool_calls" if reply.finish == "calls" else reply.finish
    return {
        "id": f"chatcmpl-{serial}",
        "object": "chat.completion",
        "created": 1,
        "model": request.body["model"],
        "choices": [{"index": i, "message": message, "finish_reason": finish} for i in range(request.body.get("n", 1))],
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": reply.cached},
            "completion_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
        },
        **reply.extra,
    }


def _chat_deltas(message):
    yield {"role": "assistant", "content": ""}
    if "reasoning_content" in message:
        yield from ({"reasoning_content": piece} for piece in _pieces(message["reasoning_content"]) or [""])
    yield from ({"content": piece} for piece in _pieces(message["content"] or ""))
    for index, call in enumerate(message.get("tool_calls", [])):
        yield {"tool_calls": [{**call, "index": index, "function": {**call["function"], "arguments": ""}}]}
        for piece in _pieces(call["function"]["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}


def _chat_events(request, whole):
    head = {key: value for key, value in whole.items() if key != "usage"} | {"object": "chat.completion.chunk"}
    for choice in whole["choices"]:
        index = choice["index"]
        for delta in _chat_deltas(choice["message"]):
            yield {**head, "choices": [{"index": index, "delta": delta, "finish_reason": None}]}
        yield {**head, "choices": [{"index": index, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if (request.body.get("stream_options") or {}).get("include_usage"):
        yield {**head, "choices": [], "usage": whole["usage"]}
    yield "[DONE]"


def _responses(request, reply, serial):
    output = []
    if reply.reasoning is not None:
        item = {
            "type": "reasoning",
            "id": f"rs_{serial}",
            "summary": [{"type": "summary_text", "text": reply.reasoning}],
        }
        if "reasoning.encrypted_content" in (request.body.get("include") or []):
            item["encrypted_content"] = reply.signature
        output.append(item)
    if reply.text:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        output.append(
            {"type": "message", "id": f"msg_{serial}", "role": "assistant", "status": "completed", "content": content}
        )
    for index, call in enumerate(reply.calls):
        fields = {"call_id": call.id, "name": call.name, "arguments": call.json, "status": "completed"}
        output.append({"type": "function_call", "id": f"fc_{serial}{index}", **fields})
    prompt, completion = reply.usage
    cut_short = {"length": "max_output_tokens", "content_filter": "content_filter"}.get(reply.finish)
    if cut_short and reply.calls:
        output[-1]["status"] = "incomplete"
    return {
        "id": f"resp_{serial}",
        "object": "response",
        "created_at": 1,
        "model": request.body["model"],
        "status": "incomplete" if cut_short else "completed",
        "error": None,
        "incomplete_details": {"reason": cut_short} if cut_short else None,
        "instructions": request.body.get("instructions"),
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": request.body.get("tool_choice", "auto"),
        "tools": request.body.get("tools", []),
        "usage": {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": reply.cached, "cache_write_tokens": 0},
            "output_tokens": completion,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": prompt + completion,
        },
        **reply.extra,
    }


def _item_events(item, index):
    at = {"item_id": item["id"], "output_index": index}
    empty = {"message": {"content": []}, "reasoning": {"summary": []}, "function_call": {"arguments": ""}}[item["type"]]
    unfinished = {"status": "in_progress"} if "status" in item else {}
    yield "output_item.added", {"output_index": index, "item": item | empty | unfinished}
    if item["type"] == "function_call":
        yield from (("function_call_arguments.delta", {**at, "delta": piece}) for piece in _pieces(item["arguments"]))
        yield "function_call_arguments.done", {**at, "name": item["name"], "arguments": item["arguments"]}
    else:
        if item["type"] == "message":
            part, part_name, text_name = item["content"][0], "content_part", "output_text"
            at, more = {**at, "content_index": 0}, {"logprobs": []}
        else:
            part, part_name, text_name = item["summary"][0], "reasoning_summary_part", "reasoning_summary_text"
            at, more = {**at, "summary_index": 0}, {}
        yield f"{part_name}.added", {**at, "part": {**part, "text": ""}}
        yield from ((f"{text_name}.delta", {**at, **more, "delta": piece}) for piece in _pieces(part["text"]))
        yield f"{text_name}.done", {**at, **more, "text": part["text"]}
        yield f"{part_name}.done", {**at, "part": part}
    yield "output_item.done", {"output_index": index, "item": item}


def _responses_events(request, whole):
    begun = {**whole, "status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    events = [("created", {"response": begun}), ("in_progress", {"response": begun})]
    for index, item in enumerate(whole["output"]):
        events += _item_events(item, index)
    events.append((whole["status"], {"response": whole}))
    return [{"type": f"response.{name}", "sequence_number": n, **fields} for n, (name, fields) in enumerate(events)]


def _messages(request, reply, serial):
    content = []
    if reply.reasoning is not None:
        content.append({"type": "thinking", "thinking": reply.reasoning, "signature": reply.signature})
    if reply.text:
        content.append({"type": "text", "text": reply.text})
    for call in reply.calls:
        arguments = {} if reply.finish == "length" else json.loads(call.json)
        content.append({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments})
    prompt, completion = reply.usage
    written = reply.cached and (prompt - reply.cached) // 2 if reply.written is None else reply.written
    return {
        "id": f"msg_{serial}",
        "type": "message",
        "role": "assistant",
        "model": request.body["model"],
        "content": content,
        "stop_reason": {"stop": "end_turn", "calls": "tool_use", "length": "max_tokens"}.get(
            reply.finish, reply.finish
        ),
        "stop_sequence": None,
        "usage": {
            "input_tokens": prompt - reply.cached - written,
            "cache_creation_input_tokens": written,
            "cache_read_input_tokens": reply.cached,
            "output_tokens": completion,
            "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
        },
        **reply.extra,
    }


def _block_deltas(block, cut_short):
    if block["type"] == "text":
        return {"text": ""}, [{"type": "text_delta", "text": piece} for piece in _pieces(block["text"])]
    if block["type"] == "tool_use":
        pieces = ["{"] if cut_short else _pieces(json.dumps(block["input"])) if block["input"] else [""]
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
    deltas = [{"type": "thinking_delta", "thinking": piece} for piece in _pieces(block["thinking"])]
    return {"thinking": "", "signature": ""}, [*deltas, {"type": "signature_delta", "signature": block["signature"]}]


def _messages_events(request, whole):
    output = {name: value for name, value in whole["usage"].items() if name.startswith("output_")}
    at_first = {**whole["usage"], "output_tokens": 1, "output_tokens_details": None}
    begun = {**whole, "content": [], "stop_reason": None, "usage": at_first}
    yield {"type": "message_start", "message": begun}
    yield {"type": "ping"}
    for index, block in enumerate(whole["content"]):
        empty, deltas = _block_deltas(block, whole["stop_reason"] == "max_tokens")
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    delta = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": delta, "usage": output}
    yield {"type": "message_stop"}


def _ollama(request, reply, serial):
    message = {"role": "assistant", "content": reply.text}
    if reply.reasoning:
        message["thinking"] = reply.reasoning
    # Ollama gives a call only once it has parsed the whole of it.
    for index, call in enumerate(reply.calls[:-1] if reply.finish == "length" else reply.calls):
        function = {"index": index, "name": call.name, "arguments": json.loads(call.json or "{}")}
        message.setdefault("tool_calls", []).append({"id": call.id, "function": function})
    prompt, completion = reply.usage
    return {
        "model": request.body["model"],
        "created_at": "2026-01-01T00:00:00Z",
        "message": message,
        "done": True,
        "done_reason": "length" if reply.finish == "length" else "stop",
        "total_duration": 1000,
        "prompt_eval_count": prompt,
        "eval_count": completion,
        **reply.extra,
    }


def _ollama_events(request, whole):
    """The last of several calls comes on the last line, as it does from Ollama's parsers for some models."""
    message, empty = whole["message"], {"role": "assistant", "content": ""}
    made = [{"tool_calls": [call]} for call in message.get("tool_calls", [])]
    last = made.pop() if len(made) > 1 else {}
    pieces = [{name: piece} for name in ("thinking", "content") for piece in _pieces(message.get(name, ""))]
    for piece in pieces + made:
        yield {"model": whole["model"], "created_at": whole["created_at"], "message": empty | piece, "done": False}
    yield {**whole, "message": empty | last}


WHOLE = {"chat": _chat, "responses": _responses, "messages": _messages, "ollama": _ollama}
EVENTS = {"chat": _chat_events, "responses": _responses_events, "messages": _messages_events, "ollama": _ollama_events}
