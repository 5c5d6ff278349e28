"""What Anthropic and OpenAI refuse in requests that use their newer features. These rules read the API's own JSON."""

from itertools import pairwise

from .script import Error


def _blocks(item):
    return item["content"] if isinstance(item["content"], list) else [{"type": "text"}]


def server_calls(request, model):
    """A server tool's call needs its result, and only results may come between the two."""
    waiting = set()
    for item in request.items if request.api == "messages" else ():
        for block in _blocks(item):
            if waiting and item["role"] == "user" and block["type"] != "tool_result":
                return Error(400, f"Only `tool_result` blocks may follow while {sorted(waiting)} have no result.")
            if block["type"] == "server_tool_use":
                waiting.add(block["id"])
            ended = block["tool_use_id"] if block["type"].endswith("_tool_result") else None
            if (needed := ended or (block.get("caller") or {}).get("tool_id")) and needed not in waiting:
                return Error(400, f"No `server_tool_use` block was found for {needed}.")
            waiting.discard(ended)
    return None


def programs(request, model):
    """OpenAI runs a program again from its code, so its calls and its output cannot come without it."""
    known = set()
    for item in request.items if request.api == "responses" and isinstance(request.items, list) else ():
        if item.get("type") == "program":
            known.add(item["call_id"])
        caller = (
            item["call_id"] if item.get("type") == "program_output" else (item.get("caller") or {}).get("caller_id")
        )
        if caller and caller not in known:
            return Error(400, f"No program was found with call_id {caller}.")
    return None


def configuration_updates(request, model):
    items = request.items if request.api == "responses" and isinstance(request.items, list) else ()
    if any(one.get("type") == other.get("type") == "configuration_update" for one, other in pairwise(items)):
        return Error(400, "Consecutive 'configuration_update' items are not allowed.")
    return None


def toolsets(request, model):
    named = {}
    for block in (block for item in request.items for block in _blocks(item)) if request.api == "messages" else ():
        if block["type"] == "tool_use":
            named[block["id"]] = block.get("toolset_name")
        elif block["type"] == "tool_result" and block.get("toolset_name") != named.get(block["tool_use_id"]):
            return Error(400, "A `tool_result` must have the `toolset_name` of its `tool_use`.")
    return None


def only_warms(request):
    """Whether it asks for the prompt to be cached, and for no reply."""
    return request.body.get("max_tokens") == 0 or (request.body.get("prompt_cache_options") or {}).get("prewarm")


FEATURES = [server_calls, programs, configuration_updates, toolsets]
