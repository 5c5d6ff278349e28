"""What real Claude Code sessions would have cost under `transom run`, against what the client recorded.

The sessions are those that the authors of https://github.com/entireio/cli publish on its branch
`entire/checkpoints/v1` (MIT licence, copyright 2026 Entire Inc.). They are read from a clone and never copied here.

The rule for choosing them was fixed before any was measured. Each session is taken at its largest checkpoint. It counts
if `transom replay` can read it, if it has at least 20 replies, each with a time and a usage, if its model has a listed
price, and if it does not begin with the same request as an earlier one. The first 40 are taken, in the order of their
random ids.
"""

import argparse
import asyncio
import json
import subprocess
from dataclasses import replace
from itertools import accumulate, islice, pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from bench.report import Table
from transom.config.routes import route_for
from transom.config.schema import Config
from transom.config.sources import Settings
from transom.engine.transom import meter_for
from transom.errors import SetupError
from transom.history.steps import Usage
from transom.launcher.prepare import prepare
from transom.replay.files.forms import chats_in, open_chat
from transom.replay.model import ScriptedModel, pieces_of
from transom.replay.player import open_player
from transom.upstream.table import listed_prices
from transom.wire.lifetime import asked_lifetime

COMMIT = "394f81fab87f71aa8938d91ff7a067c524ff344b"
_LEAST_REPLIES = 20
_HANDOFF_TOKENS = 2000


def checkpoints(repository):
    """Each session's id, and the contents of its largest transcript. A clone may lack its largest files."""

    def git(*arguments):
        return subprocess.run(["git", "-C", repository, *arguments], check=True, capture_output=True).stdout

    largest = {}
    for line in git("ls-tree", "-r", "-l", COMMIT).decode().splitlines():
        _, _, blob, size, path = line.split(maxsplit=4)
        if path.endswith("/full.jsonl") and size.isdigit():
            about = json.loads(git("show", f"{COMMIT}:{path.removesuffix('full.jsonl')}metadata.json"))
            # Early checkpoints put a date in front of the id.
            name = about.get("session_id", "")[-36:]
            largest[name] = max(largest.get(name, (0, "")), (int(size), blob))
    for name, (_, blob) in sorted(largest.items()):
        yield name, git("show", blob)


def chosen(repository, folder):
    beginnings = set()
    for name, text in checkpoints(repository):
        (file := folder / "session.jsonl").write_bytes(text)
        try:
            recording, notes = open_chat(chats_in(file)[0], name, None)
        except SetupError:
            continue
        stamps = [recording.stamps.get(reply.start) for reply in recording.replies if reply]
        if len(stamps) < _LEAST_REPLIES or not all(stamp and stamp.time and stamp.usage.prompt for stamp in stamps):
            continue
        if listed_prices(recording.whole.params.model, None).dollars and stamps[0] not in beginnings:
            beginnings.add(stamps[0])
            yield Session(name, recording, notes.compactions)


class Session:
    """A recording, with what its file lacks made up from the usage that the provider reported.

    A message counts as its share of the growth that the provider reported, and any other text as a multiple of
    tiktoken's count. Filler stands in for the system prompt and the tools.
    """

    def __init__(self, name, recording, compactions):
        self.name, self.compactions = name, compactions
        self.replies = [reply for reply in recording.replies if reply]
        self.recorded = [recording.stamps[reply.start].usage for reply in self.replies]
        self._messages = len(recording.messages)
        ours = self._sizes(pieces_of(recording.whole, meter_for(None)))
        counts = zip(ours, (usage.prompt for usage in self.recorded), strict=True)
        growth = [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(counts) if b[1] > a[1]]
        self.shrinks = any(later.prompt < earlier.prompt for earlier, later in pairwise(self.recorded))
        self.scale = sum(theirs for _, theirs in growth) / sum(own for own, _ in growth)
        missing = max(0, round(self.recorded[0].prompt / self.scale) - ours[0])
        system = recording.fields.get("system", "") + " filler" * missing
        self.recording = replace(recording, fields={**recording.fields, "system": system})
        self.base = round(missing * self.scale)
        self._tokens = self._share_out()
        self.prices = listed_prices(recording.whole.params.model, None)._replace(
            lifetime=asked_lifetime(recording.whole)
        )
        self.times = [recording.times[reply.start] for reply in self.replies]

    def pieces(self, request):
        own = pieces_of(request, meter_for(None))
        return [(digest, self._tokens.get(digest, round(tokens * self.scale))) for digest, tokens in own]

    def dollars(self, calls):
        return self.prices.dollars * sum(self.prices.of_input(call) + self.prices.of_output(call) for call in calls)

    def first_call(self, turn, usage, silence):
        """The usage of a turn's first call, `silence` seconds after the call before. It misses where the client did."""
        theirs, lifetime = self.recorded[turn], self.prices.lifetime
        before = self.recorded[turn - 1].prompt if turn else 0
        # Other sessions keep the start of the system prompt in the cache.
        shared = min(theirs.cached, self.base, usage.prompt)
        if theirs.prompt < 0.8 * before:
            # The client compacted its history, which is not replayed, so only a pause makes this call miss.
            lost = usage.prompt if silence > lifetime else 0
        elif turn and silence <= lifetime < self.times[turn] - self.times[turn - 1]:
            # An ask in the pause has renewed the cache.
            lost = 0
        else:
            lost = usage.prompt if theirs.cached < before / 2 else max(0, before - theirs.cached)
        return Usage(usage.prompt, max(shared, usage.cached - lost), usage.completion)

    def alone(self):
        """The client's own requests as this simulation counts them, which shows how far it can be trusted."""
        sizes = self._sizes(self.pieces(self.recording.whole))
        silences = [0, *(later - earlier for earlier, later in pairwise(self.times))]
        calls = (Usage(size, last) for last, size in pairwise([0, *sizes]))
        return [self.first_call(turn, call, silences[turn]) for turn, call in enumerate(calls)]

    def _sizes(self, pieces):
        before = list(accumulate((tokens for _, tokens in pieces), initial=0))[-self._messages - 1 :]
        return [before[reply.start] for reply in self.replies]

    def _share_out(self):
        """The provider's tokens for each message's digest. A turn in which the client dropped something gives none."""
        pieces = pieces_of(self.recording.whole, meter_for(None))[-self._messages :]
        shares = {}
        for (earlier, before), (later, now) in pairwise(zip(self.replies, self.recorded, strict=True)):
            added = pieces[earlier.start : later.start]
            ratio = (now.prompt - before.prompt) / sum(tokens for _, tokens in added)
            if ratio > 0:
                shares |= {digest: round(tokens * ratio) for digest, tokens in added}
        return shares


class RecordedProvider(ScriptedModel):
    session = None
    turn = 0

    def pieces(self, request):
        return self.session.pieces(request)

    def billed(self, usage):
        return usage if self.counted else self.session.first_call(self.turn, usage, self.clock.now() - self.last_call)


async def through_transom(session, folder, idle_rollover):
    """Its dollars, its windows and its handoffs, with the settings that `transom run -- claude` would have."""
    config = Config(budget={"idle_rollover": idle_rollover})
    launch = prepare(["claude"], {"HOME": str(folder), "PATH": ""}, config, "http://127.0.0.1:1", folder)
    route = route_for(Settings(launch.config, None, {}), session.recording.whole.params.model)
    with open_player(route, session.recording.api, RecordedProvider) as player:
        player.model.session, player.handoff_tokens = session, _HANDOFF_TOKENS
        turns = []
        for turn, reply in enumerate(session.replies):
            player.model.turn = turn
            turns.append(await player.play(session.recording, reply))
        await player.finish()
    counted = [one for turn in turns for one in turn.counted]
    # Both sides pay the same for the replies, so only the output of handoffs counts.
    calls = [one.usage if one.handoff else Usage(one.usage.prompt, one.usage.cached) for one in counted]
    return session.dollars(calls), turns[-1].window, sum(one.handoff for one in counted)


def _change(new, old):
    return f"{new / old - 1:+.1%}"


def _summarise(table, label, results):
    if not results:
        return
    recorded = sum(result[1] for result in results)
    for setting, column in (("default", 2), ("--idle-rollover", 3)):
        ratios = sorted(result[column] / result[1] for result in results)
        total = sum(result[column] for result in results)
        table.row(
            {
                "Sessions": f"{label} ({len(results)})",
                "Recorded": f"${recorded:.2f}",
                "Setting": setting,
                "Transom": f"${total:.2f}",
                "Change": _change(total, recorded),
                "Median": _change(median(ratios), 1),
                "Best": _change(ratios[0], 1),
                "Worst": _change(ratios[-1], 1),
                "Dearer": sum(ratio > 1 for ratio in ratios),
            }
        )


async def main(options, folder):
    table = Table("Each session", "Dollars of input and of handoffs, at list prices. The model is scripted.")
    results = []
    for session in islice(chosen(options.repository, folder), options.sessions):
        recorded = session.dollars(session.recorded)
        plain, windows, asks = await through_transom(session, folder, False)
        idle, idle_windows, idle_asks = await through_transom(session, folder, True)
        results.append((session, recorded, plain, idle, windows))
        table.row(
            {
                "Session": session.name[:8],
                "Replies": len(session.replies),
                "Largest": max(usage.prompt for usage in session.recorded),
                "Compactions": session.compactions,
                "Cache": session.prices.lifetime,
                "Pauses": sum(b - a > session.prices.lifetime for a, b in pairwise(session.times)),
                "Scale": session.scale,
                "Recorded": recorded,
                "Default": f"{_change(plain, recorded)} ({windows} windows, {asks} asks)",
                "Idle": f"{_change(idle, recorded)} ({idle_windows}, {idle_asks})",
            }
        )
    table = Table("Together", "Dearer counts the sessions that cost more than the client recorded.")
    _summarise(table, "All", results)
    _summarise(table, "Reach the budget", [result for result in results if result[4] > 1])
    _summarise(table, "Stay under it", [result for result in results if result[4] == 1])
    ratios = [idle / plain for _, _, plain, idle, _ in results]
    print(
        f"\nAgainst the default, --idle-rollover is cheaper in {sum(ratio < 0.999 for ratio in ratios)} sessions and "
        f"dearer in {sum(ratio > 1.001 for ratio in ratios)}, "
        f"from {_change(min(ratios), 1)} to {_change(max(ratios), 1)}."
    )
    checks = [(one.dollars(one.alone()), recorded) for one, recorded, *_ in results if not one.shrinks]
    errors = sorted(simulated / recorded for simulated, recorded in checks)
    if errors:
        print(
            f"Without Transom, the simulation of the {len(errors)} sessions whose prompt never shrank is "
            f"{_change(*map(sum, zip(*checks, strict=True)))} off their recorded cost, "
            f"and from {_change(errors[0], 1)} to {_change(errors[-1], 1)} for one session."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repository", help="a clone of entireio/cli with all its branches")
    parser.add_argument("--sessions", type=int, default=40)
    with TemporaryDirectory(prefix="transom-sessions-") as scratch:
        asyncio.run(main(parser.parse_args(), Path(scratch)))
