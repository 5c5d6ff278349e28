"""How far Transom's `used` is from the prompt tokens that real providers reported: `python -m bench.estimates`.

Each conversation goes through the real engine, untouched, and the scripted model reports the recorded usage. Before
each request but the first, `used` is set against the recorded prompt tokens, and so is a plain tiktoken count.

The recordings have gaps, which their `notes` name:
- Where the system prompt was not logged, a stand-in makes up the first request's size. That favours plain tiktoken.
- Where the completion tokens are unreliable, none are reported.
- Where the client compacted its history, the file no longer shows what was sent, so the comparison stops there.
"""

import asyncio
import json
import statistics
import sys
from itertools import pairwise
from pathlib import Path

from transom.config.routes import route_for
from transom.config.sources import load_settings
from transom.history.steps import Usage
from transom.replay.model import pieces_of
from transom.replay.player import open_player
from transom.replay.recording import Recording
from transom.wire.apis import CHAT

CONVERSATIONS = Path(__file__).resolve().parents[2] / "shared" / "conversations"
UNTOUCHED = {"tools": False, "context_window": "10m"}


def as_sent(saved, at, stand_in):
    """The request before message `at`, with its reply."""
    messages, tools = saved["messages"][: at + 1], saved["tools"]
    if stages := [stage for stage in saved.get("stages", []) if stage["from_message"] <= at]:
        messages[0] = {"role": "system", "content": stages[-1]["system"]}
        tools = [tool for tool in tools if tool["function"]["name"] in stages[-1]["tools"]]
    return Recording(CHAT, {"model": saved["model"], "tools": tools}, [*stand_in, *messages])


async def errors(saved):
    """For each request, the relative errors of Transom and of tiktoken."""
    reports = saved["usage"]
    falls = (n for n, (a, b) in enumerate(pairwise(reports), 1) if b["prompt_tokens"] < a["prompt_tokens"] / 2)
    trusts_completions = "completion_tokens in these logs is unreliable" not in saved["notes"]
    found, stand_in = [], []
    with open_player(route_for(load_settings(None, UNTOUCHED, {}), saved["model"]), CHAT) as player:
        if saved["messages"][0]["role"] != "system":
            first = pieces_of(as_sent(saved, reports[0]["message"] - 1, []).whole, player.meter)
            missing = reports[0]["prompt_tokens"] - sum(tokens for _, tokens in first)
            stand_in = [{"role": "system", "content": " word" * missing}]
        for report in reports[: next(falls, None)]:
            recording, true = as_sent(saved, report["message"], stand_in), report["prompt_tokens"]
            reply = recording.replies[-1]
            used = (await player.preview(recording, reply)).used
            completion = report["completion_tokens"] if trusts_completions else 0
            played = await player.play(recording, reply, Usage(true, report["cached_tokens"], completion))
            assert played.events == ("untouched",)
            found.append((used / true - 1, played.seen / true - 1))
    return found[1:]


def row(name, model, found):
    cells = []
    for signed in zip(*found, strict=True):
        sizes = [abs(error) for error in signed]
        p95 = statistics.quantiles(sizes, n=20, method="inclusive")[-1]
        cells += [f"{statistics.median(sizes):.2%}", f"{p95:.2%}", f"{max(signed, key=abs):+.1%}"]
    return f"| {' | '.join([name, model, str(len(found)), *cells])} |"


def main():
    if not CONVERSATIONS.is_dir():
        sys.exit("This needs the public conversations in ../shared/conversations.")
    print("| Conversation | Model | Requests | Transom: median | p95 | worst | tiktoken: median | p95 | worst |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    together = []
    for file in sorted(CONVERSATIONS.glob("*.json")):
        if "usage" in (saved := json.loads(file.read_bytes())):
            together += (found := asyncio.run(errors(saved)))
            print(row(file.stem, saved["model"], found))
    print(row("all", "", together))


if __name__ == "__main__":
    main()
