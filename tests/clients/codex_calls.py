"""The two forms of call that Codex needs and the harness does not write: freeform, and in a namespace."""

from tests.harness import Raw, sse


def with_codex_calls(model, script):
    """`script`, with `exec` as a custom tool call and a name such as `space.tool` split in two."""

    def answer(request):
        reply = script(request)
        if not any(call.name == "exec" or "." in call.name for call in reply.calls):
            return reply
        events = model.events(request, reply)
        freeform = {item["id"] for item in events[-1]["response"]["output"] if item.get("name") == "exec"}
        for event in events:
            if "item" in event:
                event["item"] = _item(event["item"])
            if event.get("item_id") in freeform:
                event["type"] = event["type"].replace("function_call_arguments", "custom_tool_call_input")
                if "arguments" in event:
                    event["input"] = event.pop("arguments")
        events[-1]["response"]["output"] = [_item(item) for item in events[-1]["response"]["output"]]
        return Raw([sse(event) for event in events])

    return answer


def _item(item):
    name = item.get("name", "")
    if name == "exec":
        rest = {key: value for key, value in item.items() if key != "arguments"}
        return rest | {"type": "custom_tool_call", "input": item["arguments"]}
    namespace, _, tool = name.rpartition(".")
    return item | {"namespace": namespace, "name": tool} if namespace else item
