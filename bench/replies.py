"""A reply in each API's own form, whole or as events."""

from msgspec.json import encode

from bench.traffic import MODELS, said


def whole(api, reply, prompt):
    items, written = said(api, reply), len(reply.text) // 4 + 20
    head = {"id": f"reply_{reply.mark[:12]}", "model": MODELS[api]}
    if api == "chat":
        choice = {"index": 0, "message": items[0], "finish_reason": "tool_calls" if reply.arguments else "stop"}
        usage = {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
        return head | {"object": "chat.completion", "created": 1, "choices": [choice], "usage": usage}
    usage = {"input_tokens": prompt, "output_tokens": written}
    if api == "messages":
        stop = {"stop_reason": "tool_use" if reply.arguments else "end_turn", "stop_sequence": None}
        return head | {"type": "message", **items[0], **stop, "usage": usage}
    usage |= {"total_tokens": prompt + written, "input_tokens_details": {"cached_tokens": 0}}
    usage |= {"output_tokens_details": {"reasoning_tokens": 0}}
    head |= {"object": "response", "created_at": 1, "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    return head | {"status": "completed", "output": items, "usage": usage}


def events(api, answer, pieces):
    """Yields the opening events, then one event for each piece of text, then the closing ones."""
    return {"chat": _chat, "responses": _responses, "messages": _messages}[api](answer, pieces)


def _named(kind, **fields):
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))


def _chat(answer, pieces):
    head = {"id": answer["id"], "object": "chat.completion.chunk", "created": 1, "model": answer["model"]}

    def chunk(delta, finish=None):
        return b"data: %b\n\n" % encode(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})

    [choice] = answer["choices"]
    yield chunk({"role": "assistant", "content": ""})
    for piece in pieces:
        yield chunk({"content": piece})
    end = []
    for call in choice["message"].get("tool_calls", ()):
        end.append(chunk({"tool_calls": [{"index": 0, **call, "function": call["function"] | {"arguments": ""}}]}))
        end.append(chunk({"tool_calls": [{"index": 0, "function": {"arguments": call["function"]["arguments"]}}]}))
    usage = encode(head | {"choices": [], "usage": answer["usage"]})
    yield b"".join(end) + chunk({}, choice["finish_reason"]) + b"data: %b\n\ndata: [DONE]\n\n" % usage


def _messages(answer, pieces):
    start = _named("message_start", message=answer | {"content": [], "stop_reason": None})
    yield start + _named("content_block_start", index=0, content_block={"type": "text", "text": ""})
    for piece in pieces:
        yield _named("content_block_delta", index=0, delta={"type": "text_delta", "text": piece})
    end = _named("content_block_stop", index=0)
    for call in answer["content"][1:]:
        delta = {"type": "input_json_delta", "partial_json": encode(call["input"]).decode()}
        end += _named("content_block_start", index=1, content_block=call | {"input": {}})
        end += _named("content_block_delta", index=1, delta=delta) + _named("content_block_stop", index=1)
    stop = {"stop_reason": answer["stop_reason"], "stop_sequence": None}
    yield end + _named("message_delta", delta=stop, usage=answer["usage"]) + _named("message_stop")


def _responses(answer, pieces):
    numbers = iter(range(10**6))

    def event(kind, **fields):
        return _named(f"response.{kind}", sequence_number=next(numbers), **fields)

    message, *calls = answer["output"]
    part, place = message["content"][0], {"item_id": message["id"], "output_index": 0, "content_index": 0}
    start = event("created", response=answer | {"status": "in_progress", "output": [], "usage": None})
    start += event("output_item.added", output_index=0, item=message | {"status": "in_progress", "content": []})
    yield start + event("content_part.added", **place, part=part | {"text": ""})
    text = []
    for piece in pieces:
        text.append(piece)
        yield event("output_text.delta", **place, delta=piece, logprobs=[])
    part["text"] = "".join(text)
    end = event("output_text.done", **place, text=part["text"], logprobs=[])
    end += event("content_part.done", **place, part=part) + event("output_item.done", output_index=0, item=message)
    for call in calls:
        place = {"item_id": call["id"], "output_index": 1}
        end += event("output_item.added", output_index=1, item=call | {"status": "in_progress", "arguments": ""})
        end += event("function_call_arguments.delta", **place, delta=call["arguments"])
        end += event("function_call_arguments.done", **place, arguments=call["arguments"])
        end += event("output_item.done", output_index=1, item=call)
    yield end + event("completed", response=answer)
