"""The first four promises, as assertions."""

import re

from .reading import without_markers

OWN_TOOLS = ["get_context_remaining", "new_context_window", "context_notes", "context_history"]
OWN_TEXT = re.compile(r"<context_(?:window|guidance|reminder|fallback|opening)>|<handoff|tokens left in this context")


def check_promises(talk):
    """All four, for a conversation whose client only appended."""
    requests = [request for turn in talk.turns for request in turn.requests + turn.prepared]
    check_fits(requests)
    check_prefix(requests)
    for turn in talk.turns:
        check_invisible(turn)
        check_task(turn.sent, turn.requests)


def check_fits(requests):
    """Fits: the upstream refused nothing, and nothing ends with a reply."""
    for at, request in enumerate(requests):
        assert not request.refused, f"request {at} broke the rule {request.refused}: {request.answer}"
        assert not request.truncated, f"request {at} was truncated"
        assert request.last.role != "assistant", f"request {at} ends with an assistant message"


def check_invisible(turn):
    """Invisible: one ordinary reply, with nothing of Transom's in it."""
    received = turn.response.text
    assert not OWN_TEXT.search(received), OWN_TEXT.search(received)
    for name in OWN_TOOLS:
        assert f"transom_{name}" not in received
        assert name in turn.sent.tools or name not in received
    assert {call.name for call in turn.calls} <= set(turn.sent.tools)
    if turn.finish != "length":
        assert turn.finish == ("calls" if turn.calls else "stop")
    if turn.sent.streams:
        STREAM_CHECKS[turn.sent.api](turn.chunks)


def check_prefix(requests):
    """Append-only: within a window each request extends the one before.

    An ask for a handoff is a dead end, and extends an earlier request if the last one has no space for it.
    One to another model has no cache to keep. Where no request has space, it shows only the history's end.
    """
    before, closed = None, set()
    for at, request in enumerate(r for r in requests if not r.refused):
        earlier = request.extends or before
        if earlier and request.asks_for_handoff and request.body["model"] != earlier.body["model"]:
            continue
        if request.asks_for_handoff and "newest messages of this conversation fit here" in (request.opening or ""):
            continue
        if earlier and request.window == earlier.window:
            _check_extends(at, request, earlier)
        elif before and not request.extends:
            closed.add(before.window)
            assert request.window not in closed, f"request {at} went back to a closed window"
        if not request.asks_for_handoff:
            before = request


def _check_extends(at, request, before):
    # Ollama has no `tool_choice`, so an ask that must not call a tool goes without them.
    forbids_calls = request.api == "ollama" and request.asks_for_handoff and not request.tools
    for key in () if forbids_calls else ("tools", "system", "instructions"):
        assert _same(request.body.get(key), before.body.get(key)), f"request {at} changed {key}"
    kept = before.items
    if request.asks_for_handoff and not (request.extends and len(request.items) > len(kept)):
        kept = kept[: min(len(kept), len(request.items)) - 1]
    assert len(request.items) >= len(kept), f"request {at} is shorter than the one before"
    for index, (now, then) in enumerate(zip(request.items, kept, strict=False)):
        assert _same(now, then), f"request {at} changed item {index}:\n{then!s:.600}\n{now!s:.600}"


def check_task(sent, requests):
    """Task kept: the first and newest user message, and all unanswered input, are there whole or cut with an id."""
    users = [message for message in sent.messages if message.role == "user"]
    last_reply = max((at for at, m in enumerate(sent.messages) if m.role == "assistant"), default=-1)
    unanswered = [message for message in sent.messages[last_reply + 1 :] if message.role in ("user", "tool")]
    working = [request for request in requests if not request.refused and not request.asks_for_handoff]
    for at, request in enumerate(working):
        text = request.text
        # Once a round has replied to new input it counts as answered, and only the user's request must stay.
        for message in [users[0], users[-1], *(unanswered if at == 0 else [])]:
            wanted = message.text.strip()
            marker = rf"\[[^\[\]\n]*#{message.index}\b[^\[\]\n]*\]"
            assert wanted in text or re.search(marker, text), (
                f"round {at} lost the {message.role} message {wanted[:80]!r}"
            )


def _same(one, other):
    """A cache marker may come and go, and a string has to become a block to take one."""
    if one == other or "cache_control" not in f"{one}{other}":
        return one == other
    return without_markers(one) == without_markers(other)


def _chat_stream(chunks):
    assert chunks[-1] == "[DONE]" and chunks.count("[DONE]") == 1
    assert len({chunk["id"] for chunk in chunks[:-1] if chunk["id"]}) == 1
    choices = [choice for chunk in chunks[:-1] for choice in chunk["choices"] if choice["index"] == 0]
    assert [bool(choice.get("finish_reason")) for choice in choices] == [False] * (len(choices) - 1) + [True]
    indexes = [call["index"] for choice in choices for call in choice["delta"].get("tool_calls") or []]
    assert list(dict.fromkeys(indexes)) == list(range(len(set(indexes))))


def _responses_stream(events):
    kinds = [event["type"] for event in events]
    assert kinds[0] == "response.created" and kinds.count("response.created") == 1
    assert [kind for kind in kinds if kind in ("response.completed", "response.incomplete")] == kinds[-1:]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert len({event["response"]["id"] for event in events if "response" in event}) == 1
    output = events[-1]["response"]["output"]
    for kind in ("response.output_item.added", "response.output_item.done"):
        assert [event["output_index"] for event in events if event["type"] == kind] == list(range(len(output)))
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    assert all(output[event["output_index"]]["id"] == event["item_id"] for event in events if "item_id" in event)


def _messages_stream(events):
    events = [event for event in events if event["type"] != "ping"]
    outer = [event["type"] for event in events if "index" not in event]
    assert outer == ["message_start", "message_delta", "message_stop"]
    assert [events[0]["type"], events[-2]["type"], events[-1]["type"]] == outer
    edges = [(e["type"], e["index"]) for e in events if e["type"] in ("content_block_start", "content_block_stop")]
    assert edges == [(f"content_block_{edge}", n) for n in range(len(edges) // 2) for edge in ("start", "stop")]


def _ollama_stream(lines):
    assert [line["done"] for line in lines] == [False] * (len(lines) - 1) + [True]
    assert {line["message"]["role"] for line in lines} == {"assistant"}
    indexes = [call["function"]["index"] for line in lines for call in line["message"].get("tool_calls", [])]
    assert indexes == list(range(len(indexes)))


STREAM_CHECKS = {
    "chat": _chat_stream,
    "responses": _responses_stream,
    "messages": _messages_stream,
    "ollama": _ollama_stream,
}
