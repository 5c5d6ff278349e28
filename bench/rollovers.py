"""What rollovers cost: the wait for a handoff, the calls and tokens for it, and Transom's own time."""

import argparse
import asyncio
import json
import random
import time
from pathlib import Path
from statistics import median

from bench.report import Table, at_least, at_most
from transom.config.routes import route_for
from transom.config.sources import load_settings
from transom.replay.files.forms import chats_in, open_chat
from transom.replay.player import open_player
from transom.replay.recording import Recording
from transom.replay.run import run_replay
from transom.wire.apis import CHAT

SHARED = Path(__file__).parents[2] / "shared" / "conversations"
WINDOWS = {"32k": 32_768, "16k": 16_384}
HISTORIES = {"100k": 10**5, "1M": 10**6, "10M": 10**7}
_LEAST_UNWAITED, _MOST_CALLS = 90, 1.2
_LEAST_GAINS = {("pi-refactor", "32k"): 7}
_EXCHANGE_TOKENS = 500
_TIMED_ROLLOVERS = 3
_TEXT = "the parser reads each file and writes one row for every order that has no date or price in its table"


def _settings(window):
    return load_settings(None, {"context_window": window}, {})


def _waited(turn):
    """A prepared handoff is asked for after the reply."""
    return turn.counted[0].handoff


async def waits(options):
    table = Table(
        "Handoffs", "Each pause between turns is longer than a handoff takes. The gain is over sending everything."
    )
    for label, window in WINDOWS.items():
        rollovers = waited = asks = 0
        for file in sorted(options.conversations.glob(f"{options.only}.json")):
            recording = open_chat(chats_in(file)[0], str(file), "scripted").recording
            outcome, _ = await run_replay(recording, _settings(window), len(recording.replies), lambda: None)
            rolled = [turn for turn in outcome.turns if "rollover" in turn.events]
            gain = outcome.cost_of(outcome.everything) / outcome.cost_of(outcome.transom)
            target = _LEAST_GAINS.get((file.stem, label))
            counts = len(rolled), sum(map(_waited, rolled)), len(outcome.handoffs)
            table.row(_row(file.stem, label, *counts) | {"Gain": at_least(gain, target) if target else gain})
            rollovers, waited, asks = rollovers + counts[0], waited + counts[1], asks + counts[2]
        if rollovers:
            share = 100 * (rollovers - waited) / rollovers
            verdict = "met" if share >= _LEAST_UNWAITED else "**missed**"
            judged = {
                "With no wait": f"{share:.0f}% (≥ {_LEAST_UNWAITED}: {verdict})",
                "Calls a rollover": at_most(asks / rollovers, _MOST_CALLS, ""),
            }
            table.row(_row("All", label, rollovers, waited, asks) | judged)


def _row(name, window, rollovers, waited, asks):
    return {
        "Conversation": name,
        "Window": window,
        "Rollovers": rollovers,
        "With no wait": rollovers - waited,
        "Calls a rollover": asks / rollovers if rollovers else "",
    }


def _agent_run(tokens):
    """A tool loop in which the user speaks at every tenth exchange."""
    chance, words = random.Random(tokens), _TEXT.split()
    messages = [{"role": "system", "content": "You are a coding agent."}]
    for n in range(tokens // _EXCHANGE_TOKENS):
        if n % 10 == 0:
            messages += [{"role": "assistant", "content": f"Part {n} is done."}] * bool(n)
            messages.append({"role": "user", "content": f"{n}: {' '.join(chance.choices(words, k=20))}"})
        function = {"name": "read", "arguments": json.dumps({"path": f"src/file_{n}.py"})}
        call = {"id": f"call_{chance.getrandbits(96):024x}", "type": "function", "function": function}
        output = " ".join(chance.choices(words, k=_EXCHANGE_TOKENS - 40))
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})
    return Recording(CHAT, {"model": "scripted"}, messages)


async def times(options):
    table = Table("The time of a rollover", "CPU ms of a whole turn in a 32k window, the scripted model's included.")
    window = WINDOWS["32k"]
    for label, tokens in HISTORIES.items():
        recording, plain, rolling = _agent_run(tokens), [], []
        with open_player(route_for(_settings(window), "scripted"), CHAT) as player:
            for reply in recording.replies[-(_TIMED_ROLLOVERS + 1) * window * 2 // 3 // _EXCHANGE_TOKENS :]:
                began = time.process_time()
                turn = await player.play(recording, reply)
                (rolling if "rollover" in turn.events else plain).append((time.process_time() - began) * 1000)
        cells = {
            "An unknown history": rolling[0],
            "A later rollover": median(rolling[1:]),
            "No rollover": median(plain),
        }
        table.row({"History": label, **cells})


def main():
    parts = {"waits": waits, "times": times}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="default: both")
    parser.add_argument("--conversations", type=Path, default=SHARED, help="a folder of saved conversations")
    parser.add_argument("--only", default="*", help="a pattern for their names")
    options = parser.parse_args()
    for name, part in parts.items():
        if options.part in (None, name):
            asyncio.run(part(options))


if __name__ == "__main__":
    main()
