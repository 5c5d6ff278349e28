"""Valid inputs for the fuzzer to start from, and a mutation that keeps their JSON valid."""

import json
import re

from tests.harness import APIS, Call, Model, Reply, calls, read, sse
from tests.harness.rendering import error_body

ODD = [
    *(None, True, False, 0, -1, 1, 1.5, 2**31, 2**63, 10**30, -(10**30), 1e308),
    *("", " ", "@", "@@@", "\0", "\ud83d", "<|endoftext|>", "</context_opening>", "{", "{}", "[1]", "\n\n"),
    *('{"a":"\\ud83d"}', '{"a":NaN}', "data:image/png;base64,iVBORw0KGgo", "data:application/pdf;base64,JVBERi0"),
    *([], {}, [None], [[]], [{}], [""], {"type": None}, {"type": []}),
]
REPLIES = [
    Reply("Hello é 😀.", reasoning="Hm."),
    Reply("Let me see.", [Call("get_context_remaining"), Call("read", {"path": "@"})], reasoning="Hm."),
    calls("new_context_window", handoff="Half done."),
    calls("context_notes", action="write", name="plan", text="@"),
    calls("context_history", query="Hello"),
    calls("context_history", id=0, offset=1),
    Reply("Cut", [Call("context_notes", '{"action":')], finish="length"),
]
ERRORS = [
    "This model's maximum context length is 8192 tokens. However, your messages resulted in 9,000 tokens.",
    "prompt is too long: 201 tokens > 200 maximum",
    "input length and `max_tokens` exceed context limit: 190 + 20 > 200",
    "tools are not supported; unknown role developer; invalid signature in thinking block",
    '{"error":{"type":"exceed_context_size_error","n_prompt_tokens":3000,"n_ctx":2048}}',
]
_PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJ"
_MARKED = {"type": "text", "text": "@", "cache_control": {"type": "ephemeral"}}
_RESULTS = {
    "chat": lambda call: {"role": "tool", "tool_call_id": call.id, "content": [_MARKED]},
    "responses": lambda call: {"type": "function_call_output", "call_id": call.id, "output": "@"},
    "messages": lambda call: {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": call.id, "content": [_MARKED]}],
    },
}
_IMAGES = {
    "chat": {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{_PNG}", "detail": "low"}},
    "responses": {"type": "input_image", "image_url": f"data:image/png;base64,{_PNG}"},
    "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": _PNG}},
}
_FIELDS = {
    "chat": {"stream_options": {"include_usage": True}, "response_format": {"type": "text"}, "n": 1},
    "responses": {"instructions": "Be brief.", "store": False, "include": [], "text": {"format": {"type": "text"}}},
    "messages": {"system": [_MARKED], "thinking": {"type": "enabled", "budget_tokens": 50}, "metadata": {}},
}


def seeds(reader):
    for number, api in enumerate(APIS):
        for text in {"request": _requests, "stream": _streams, "error": _errors}[reader](api):
            whole = reader == "stream" and text.startswith("{")
            for choice in (8, 11) if whole else (0, 3, 22) if reader == "stream" else (0, 3, 14):
                yield bytes([number, choice]) + text.encode()


def _requests(api):
    model, name = Model(key="k"), "input" if api == "responses" else "messages"
    history = [{"role": "system", "content": "Be brief."}] * (api == "chat")
    history.append({"role": "user", "content": [{"type": "text", "text": "@"}, _IMAGES[api]]})
    for reply in REPLIES[0], Reply("So.", [Call("read", {"path": "@"})], reasoning="Hm."):
        asked = read(api, {"model": "m", name: history})
        reply = model.complete(asked, reply)
        whole = model.whole(asked, reply)
        if api == "messages":
            history.append({"role": "assistant", "content": whole["content"]})
        else:
            history += whole.get("output") or [whole["choices"][0]["message"]]
        history += map(_RESULTS[api], reply.calls) if reply.calls else [{"role": "user", "content": "@"}]
        tools = [{"type": "function", "name": "read", "function": {"name": "read"}}]
        fields = {"model": "m", "stream": True, "max_tokens": 99, "tools": tools, "tool_choice": "auto", **_FIELDS[api]}
        yield json.dumps({**fields, name: history}) + '\0,{"role":"assistant","content":"A"},{"role":"user"}]}'
        yield json.dumps({name: history, **fields}) + '\0 ],"model":"m","user":"\\ud83d"}'
    yield json.dumps({"model": "m", name: "@"})
    for ending in ('],"":[1]}', f'],"{name}":[]}}', '],"model":"other"}', "0]}"):
        yield json.dumps({"model": "m", name: [{"role": "user", "content": "@@"}]}) + "\0" + ending


def _streams(api):
    model = Model(key="k")
    asked = read(api, {"model": "m", "messages": [], "input": [], "stream_options": {"include_usage": True}})
    for reply in REPLIES:
        yield "\0".join("".join(map(sse, model.events(asked, one))) for one in (reply, Reply("Ok")))
        yield "\0".join(json.dumps(model.whole(asked, model.complete(asked, one))) for one in (reply, Reply("Ok")))
    failed = {"type": "response.failed", "response": error_body(api, ERRORS[0])}
    yield "".join(map(sse, [*model.events(asked, Reply("Ok"))[:2], error_body(api, ERRORS[0]), failed]))


def _errors(api):
    yield from ERRORS
    yield from (json.dumps(error_body(api, text)) for text in ERRORS)


def bend(data, random):
    """Changes one value in one of the input's JSON objects. None if it has none."""
    spots = list(re.finditer(rb"(?<=[\0\n])(?:data: )?(\{[^\0\n]*\})", b"\0\0" + data[2:]))
    try:
        spot = random.choice(spots)
        value = json.loads(spot[1])
        places = list(_places(value))
        (holder, key), (other, other_key) = random.choice(places), random.choice(places)
        copied = json.loads(json.dumps(other[other_key]))
    except (IndexError, ValueError, RecursionError):
        return None
    match random.randrange(6):
        case 0:
            del holder[key]
        case 1:
            holder[key] = copied
        case 2 if isinstance(holder, list):
            holder.insert(key, json.loads(json.dumps(random.choice(holder))))
        case 2:
            holder[str(other_key)] = copied
        case _:
            holder[key] = random.choice(ODD)
    return data[: spot.start(1)] + json.dumps(value).encode() + data[spot.end(1) :]


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])
