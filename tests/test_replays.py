"""Long conversations replayed through a real process that is killed now and then."""

import json
import random

import pytest

from tests.harness import Call, Reply, Request, check_fits, check_prefix, check_task, profile, read, words
from tests.plain import call

PROFILES = {size: profile(f"replay-{size}", context_window=size) for size in (8192, 32_768)}
KILLS = 3


def replay(name, conversation, settings, server, proxy):
    """Sends the history before each reply, has the upstream give that reply, and yields how far it has come."""
    messages, tools = conversation["messages"], conversation["tools"]
    model = server.model(settings.settings["context_window"])
    model.handoff = f"The work so far: {words(120)}"
    encoded = [json.dumps(message, ensure_ascii=False).encode() for message in messages]
    history = read("chat", conversation).messages
    stages = sorted(conversation.get("stages", []), key=lambda stage: stage["from_message"])
    offered, earlier, window = tools, [], 1
    for at, message in enumerate(history):
        if message.role != "assistant":
            continue
        changed = False
        while stages and stages[0]["from_message"] <= at:
            stage, changed, earlier = stages.pop(0), True, []
            encoded[0] = json.dumps({"role": "system", "content": stage["system"]}).encode()
            offered = [tool for tool in tools if tool["function"]["name"] in stage["tools"]]
        head = json.dumps({"model": settings.name, **({"tools": offered} if offered else {})})[:-1].encode()
        body = b"".join([head, b', "messages": [', b", ".join(encoded[:at]), b"]}"])
        model.queue(Reply(message.text, message.calls))
        response = call(proxy, "chat", body, model.key)
        requests, model.requests = model.requests, []
        answered = next((one for one in reversed(requests) if not one.asks_for_handoff), None)
        try:
            assert response.status == 200, response.body
            [reply] = read("chat", {"messages": [response.json()["choices"][0]["message"]]}).messages
            assert (reply.text, reply.calls) == (message.text, message.calls)
            check_fits(requests)
            check_prefix([*earlier, *requests])
            check_task(Request("chat", {}, history[:at]), requests)
            before, window = window, int(response.headers["x-transom-window"])
            if earlier and not changed:
                assert window == before + (answered.window != earlier[0].window)
        except AssertionError as error:
            error.add_note(f"in {name}, before message {at}")
            raise
        earlier = [answered]
        yield at / len(history)
    assert window > 1 or sum(message.tokens for message in history) < model.window, f"{name} never rolled over"


def run_together(replays, proxy):
    """Takes every replay a stretch further between kills, so that each start-up serves them all."""
    for kill in range(1, KILLS + 1):
        for each in replays:
            next(done for done in each if done >= kill / (KILLS + 1))
        proxy.restart()
    for each in replays:
        list(each)


def generated(seed):
    """A coding run: a few requests, long tool loops, parallel calls, now and then a huge result or huge arguments."""
    rng = random.Random(seed)
    messages = [{"role": "system", "content": words(600)}]
    for task in range(8):
        messages.append({"role": "user", "content": f"Task {task}: {words(rng.choice([3, 60, 900]), seed=task)}"})
        for _ in range(rng.randrange(15)):
            made = [
                Call(
                    "run",
                    {"script": words(rng.choice([5] * 15 + [9000]), rng.random())},
                    f"call_{rng.getrandbits(96):x}",
                )
                for _ in range(rng.choice([1, 1, 1, 2, 6]))
            ]
            entries = [
                {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.json}} for c in made
            ]
            messages.append({"role": "assistant", "content": rng.choice([None, "Running it."]), "tool_calls": entries})
            for one in made:
                output = words(rng.choice([0, 10, 200, 200, 1500] * 4 + [40_000]), rng.random())
                messages.append({"role": "tool", "tool_call_id": one.id, "content": output})
        messages.append({"role": "assistant", "content": f"Task {task} 完成了。"})
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": "run", "parameters": {}}}]}


@pytest.mark.slow
def test_generated_conversations(server, proxy):
    run_together([replay(f"seed {size}", generated(size), PROFILES[size], server, proxy) for size in PROFILES], proxy)
