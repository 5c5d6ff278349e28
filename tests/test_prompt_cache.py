"""Under Anthropic's rules for its prompt cache, a request inside a window writes only what is new."""

import json
import random
from pathlib import Path

import pytest

from tests.harness import Call, Reply, calls, check_fits, check_prefix, profile, read, words
from tests.harness.cache import PromptCache
from tests.plain import call

SHARED = Path(__file__).parents[2] / "shared" / "conversations"
MODEL, SMALL = profile(context_window=32_768), profile(context_window=12_000)
MARKER = {"cache_control": {"type": "ephemeral"}}
SYSTEM = words(1200)
# Where clients put their markers: on how many blocks of the system prompt, and on which of the newest messages.
STYLES = {
    "the last message": (2, [-1]),
    "the last two": (2, [-2, -1]),
    "all four taken": (3, [-1]),
    "the last reply": (1, [-2]),
    "automatic": (1, []),
}


def text(value, **more):
    return {"type": "text", "text": value, **more}


def marked(body, style):
    in_system, newest = STYLES[style]
    messages = list(body["messages"])
    for at in (at for at in newest if -at <= len(messages)):
        blocks = messages[at]["content"]
        *earlier, last = [text(blocks)] if isinstance(blocks, str) else blocks
        messages[at] = {**messages[at], "content": [*earlier, last | MARKER]}
    system = [text(body["system"], **MARKER), *(text(f"Rule {n}.", **MARKER) for n in range(1, in_system))]
    return {**body, "system": system, "messages": messages, **({} if newest else MARKER)}


def check_only_the_new_is_written(requests):
    """An ask for a handoff is a dead end, and may extend an earlier request than the last."""
    line = []
    for at, request in enumerate(requests):
        line = [earlier for earlier in line if earlier.window == request.window]
        if extended := [earlier.answer for earlier in line if len(earlier.items) <= len(request.items)]:
            assert request.answer.cached >= extended[-1].cached + extended[-1].written, f"request {at} missed the cache"
        line += [] if request.asks_for_handoff else [request]


def test_the_scripted_cache_has_anthropics_rules():
    def use(blocks, **fields):
        content = [text(f"Block {n}.") for n in range(blocks)]
        body = {"model": "m", "system": SYSTEM, "messages": [{"role": "user", "content": content}], **fields}
        return cache.use(marked(body, "the last message"))

    cache = PromptCache()
    first = use(1)
    assert first.read == 0 and first.written > 1200
    assert use(20).read == first.written
    system = use(40).read
    assert 1200 < system < first.written, "the last entry is 20 blocks back"
    assert use(40, tool_choice={"type": "any"}).read == use(40, thinking={"type": "adaptive"}).read == system
    assert use(40, tools=[{"name": "read"}]).read == use(40, model="other").read == 0
    assert use(40).written == 0


@pytest.mark.parametrize("style", STYLES)
def test_hidden_rounds_and_handoffs_keep_the_cache(start, server, style):
    model = server.model(12_000, ["claude"], caches=True)
    talk = start(SMALL, "messages", model=model, system=SYSTEM, tools=["read"])
    body = talk.body
    talk.body = lambda **fields: marked(body(**fields), style)
    model.queue(calls("read", path="a"))
    talk.say("Rename the parser.")
    while talk.turns[-1].window < 2:
        n = len(talk.history)
        looks = [Reply(f"Look {k}.", [Call("get_context_remaining")]) for k in range(5 * (n % 3 == 2))]
        model.queue(
            *looks, Reply(calls=[Call("read", {"path": f"{n}"}), *[Call("get_context_remaining")] * (n % 5 == 0)])
        )
        talk.give(words(900, seed=n))
    assert any(request.asks_for_handoff for request in model.requests)
    assert max(len(turn.requests) for turn in talk.turns) >= 6
    check_fits(model.requests)
    check_prefix(model.requests)
    check_only_the_new_is_written(model.requests)


def test_a_client_that_marks_no_message_gets_no_marker(start):
    talk = start(SMALL, "messages", system=[text(SYSTEM, **MARKER)])
    talk.model.queue(calls("get_context_remaining"))
    assert [request.raw.count(b"cache_control") for request in talk.say("Hi").requests] == [1, 1]


def through_messages(name, server, proxy):
    """Plays a recorded run as Claude Code would send it, with hidden rounds before every tenth reply."""
    run, rng = json.loads((SHARED / f"{name}.json").read_text()), random.Random(name)
    model = server.model(32_768, caches=True)
    model.handoff = f"The work so far: {words(400)}"
    history = read("chat", run).messages
    system = history.pop(0).text if history[0].role == "system" else "You are a coding agent."
    functions = [tool["function"] for tool in run["tools"] or []]
    tools = [
        {"name": f["name"], "description": f.get("description", ""), "input_schema": f.get("parameters", {})}
        for f in functions
    ]
    body = {"model": MODEL.name, "max_tokens": 2048, "system": system, "tools": tools, "messages": []}
    messages, replies = body["messages"], 0
    for message in history:
        if message.role != "assistant":
            result = {"type": "tool_result", "tool_use_id": message.call_id, "content": message.text}
            if not messages or messages[-1]["role"] != "user":
                messages.append({"role": "user", "content": []})
            messages[-1]["content"].append(result if message.role == "tool" else text(message.text or "."))
        elif messages[-1]["role"] == "user":
            replies += 1
            for _ in range(rng.randint(1, 5) * (replies % 10 == 0)):
                query = " ".join(rng.choice(history).text.split()[:4]) or "task"
                model.queue(Reply("Let me look back.", [Call("context_history", {"query": query})]))
            model.queue(Reply(message.text.strip() or ("" if message.calls else "Done."), message.calls))
            answer = call(proxy, "messages", marked(body, "the last message"), model.key)
            assert answer.status == 200, answer.body
            messages.append({"role": "assistant", "content": answer.json()["content"]})
    return model.requests


@pytest.mark.skipif(not SHARED.exists(), reason="the shared conversations are not here")
def test_a_recorded_run_writes_only_what_is_new(server, proxy):
    """`python -m bench.cache` plays them all."""
    requests = through_messages("cc-sound-recorder", server, proxy)
    assert len({request.window for request in requests}) > 1
    check_fits(requests)
    check_only_the_new_is_written(requests)
