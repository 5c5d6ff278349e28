"""The cost of a stream's chunk, and many streams at once."""

import asyncio
import re
import time
from collections import defaultdict

from bench.contenders import PEERS
from bench.report import Table, at_most, spread
from bench.turns import conversations, warm

_STREAMS, _CHUNKS, _ROUNDS = 5, 60, 3
_OPEN_STREAMS = 1000
_STAMP = re.compile(rb"@(\d+)@")


async def _listen(contender, request, count):
    """The ms that each chunk took from the upstream to the client."""
    arrivals = []
    await contender.ask(request, lambda piece: arrivals.append((time.monotonic_ns() // 1000, piece)))
    delays = {}
    for arrived, piece in arrivals:
        for left in _STAMP.findall(piece):
            delays.setdefault(left, (arrived - int(left)) / 1000)
    if len(delays) != count:
        raise contender.invalid(f"relayed {len(delays)} of {count} chunks")
    return list(delays.values())


async def _paced(stage, label, contenders, api, count, rounds):
    delays, everyone = defaultdict(list), [stage.upstream, *contenders]
    async with stage.measuring(label, contenders) as cpu:
        for number in range(rounds):
            talks = conversations(f"{label}-{number}", "1k", api, _STREAMS, stream=True)
            requests = [talk.next(f"pace {count}") for talk in talks]
            for contender in everyone[number % len(everyone) :] + everyone[: number % len(everyone)]:
                for heard in await asyncio.gather(*(_listen(contender, request, count) for request in requests)):
                    delays[contender.name] += heard
    return cpu, delays


async def chunks(stage, options):
    contenders = await warm(stage, options, "passthrough", "Transom 128k", *PEERS)
    table = Table(
        "A stream chunk",
        f"CPU µs for each chunk: {_STREAMS} streams at once of {_CHUNKS} chunks, 10 ms apart, less streams of one.",
    )
    rounds, delays = _ROUNDS * options.times, {}
    for api in options.api:
        short, _ = await _paced(stage, f"chunk-{api}", contenders, api, 1, rounds)
        long, delays[api] = await _paced(stage, f"chunks-{api}", contenders, api, _CHUNKS, rounds)
        cpu = {name: (long[name] - short[name]) * 1e6 / (rounds * _STREAMS * (_CHUNKS - 1)) for name in long}
        table.row({"API": api} | cpu | {"Transom ÷ passthrough": at_most(cpu["Transom 128k"] / cpu["passthrough"], 2)})
    table = Table("A chunk's delay", "Median / p99 ms (chunks) from the upstream to the client.")
    for api, heard in delays.items():
        table.row({"API": api} | {name: spread(values) for name, values in heard.items()})


async def _hold_open(stage, contender, requests):
    """The MiB in use while every one of the streams has begun and none has ended."""
    begun = [asyncio.Event() for _ in requests]
    async with asyncio.TaskGroup() as group:
        for request, event in zip(requests, begun, strict=True):
            group.create_task(contender.ask(request, lambda _, event=event: event.set()))
        for event in begun:
            await event.wait()
        memory = contender.memory()
        async with stage.http.get(f"{stage.upstream.url}/release"):
            return memory


async def open_streams(stage, options):
    table = Table("Open streams", "Streams of 1k tokens, on the APIs in turn, held open together and then finished.")
    apis = options.api * _OPEN_STREAMS
    talks = [conversations(f"open-{n}", "1k", apis[n], 1, stream=True)[0] for n in range(_OPEN_STREAMS)]
    requests = [talk.next("hold") for talk in talks]
    for name in ("passthrough", "Transom 128k"):
        contender = await stage.fresh(name)
        rest = contender.memory()
        async with stage.measuring("streams", [contender]) as cpu:
            memory = await _hold_open(stage, contender, requests)
        cells = {"MiB at rest": rest, "MiB with all open": memory, "CPU ms each": cpu[name] * 1000 / len(requests)}
        table.row({"": name, "Served": f"{len(requests):,} (all: met)"} | cells)
        contender.stop()
