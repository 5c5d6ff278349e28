"""What Transom costs with nothing in its caches: on starting, after a restart, and for a history that is new to it."""

import asyncio
import time
from collections import defaultdict
from itertools import product
from statistics import median

from bench.contenders import SETTLE_SECONDS, WINDOWS
from bench.report import Table, at_least, at_most, figure, percentile, spread
from bench.turns import conversations, warm

_SMALL_GAP_SECONDS = 0.005
_SMALL_REQUESTS = range(100, 1000)


async def cost_of(stage, label, contender, requests):
    """CPU ms and wall ms, for each request."""
    async with stage.measuring(label, [contender]) as cpu:
        seconds = [await contender.ask(request) for request in requests]
    return cpu[contender.name] * 1000 / len(requests), median(seconds) * 1000


def _pair(values):
    return " / ".join(map(figure, values))


def _medians(rows):
    return [median(column) for column in zip(*rows, strict=True)]


async def restart(stage, options):
    peers = await warm(stage, options, "LiteLLM")
    table = Table(
        "The first request after a restart",
        "CPU ms / wall ms at 1M tokens, streamed, after kill -9. LiteLLM's is an ordinary request.",
    )
    transoms = [await stage.fresh(name) for name in WINDOWS]
    for api in options.api:
        [talk], runs = conversations(f"restart-{api}", "1M", api, 1, stream=True), defaultdict(list)
        for request, contender in product([talk.next(), talk.next()], transoms + peers):
            await contender.ask(request)
        for _ in range(2 * options.times):
            request = talk.next()
            await asyncio.sleep(SETTLE_SECONDS)
            for transom in transoms:
                transom.stop()
            await asyncio.gather(*(transom.start() for transom in transoms))
            for contender in transoms + peers:
                runs[contender.name].append(await cost_of(stage, f"restart-{api}", contender, [request]))
        costs = {name: _medians(rows) for name, rows in runs.items()}
        cells = {"API": api} | {name: _pair(cost) for name, cost in costs.items()}
        if peers:
            cells["Transom ÷ LiteLLM, CPU"] = at_most(max(costs[name][0] for name in WINDOWS) / costs["LiteLLM"][0], 1)
        table.row(cells)
    for transom in transoms:
        transom.stop()


async def _small_requests(contender, talks, large):
    """Their ms. They leave by the clock, so a stall delays every one that falls into it."""

    async def turn():
        due = time.perf_counter()
        talk = await talks.get()
        await contender.ask(talk.next())
        talks.put_nowait(talk)
        return (time.perf_counter() - due) * 1000

    other, asked = large and asyncio.ensure_future(contender.ask(large)), []
    while len(asked) < _SMALL_REQUESTS.start or (other and not other.done() and len(asked) < _SMALL_REQUESTS.stop):
        asked.append(asyncio.ensure_future(turn()))
        await asyncio.sleep(_SMALL_GAP_SECONDS)
    if other:
        await other
    return await asyncio.gather(*asked)


async def beside(stage, options):
    contenders = await warm(stage, options, "passthrough", *WINDOWS)
    table = Table(
        "Small requests beside a large one",
        "Median / p99 ms (requests) of 1k-token requests, one every 5 ms, alone and from the moment when a 1M-token "
        "history that was never seen is sent.",
    )
    alone, crowded, pools = defaultdict(list), defaultdict(list), {}
    for contender in contenders:
        pools[contender] = asyncio.Queue()
        for talk in conversations("small", "1k", options.api[0], 300):
            await contender.ask(talk.next())
            pools[contender].put_nowait(talk)
    async with stage.measuring("beside", contenders):
        for number, api in enumerate(options.api * 2 * options.times):
            large = conversations(f"large-{number}", "1M", api, 1)[0].next()
            for contender, talks in pools.items():
                alone[contender.name] += await _small_requests(contender, talks, None)
                crowded[contender.name] += await _small_requests(contender, talks, large)
    for name in alone:
        rise = percentile(crowded[name], 0.99) - percentile(alone[name], 0.99)
        verdict = at_most(rise, 20, unit="") if name in WINDOWS else rise
        table.row({"": name, "Alone": spread(alone[name]), "Beside": spread(crowded[name]), "Rise of p99": verdict})


async def scale(stage, options):
    table = Table(
        "10M tokens against 1M",
        "One conversation in a fresh process. Memory is the peak, less the process at rest.",
    )
    api, figures = options.api[0], defaultdict(dict)
    for size in ("1M", "10M"):
        [talk] = conversations(f"scale-{size}", size, api, 1)
        first, *later = (talk.next() for _ in range(5))
        for name in WINDOWS:
            transom = await stage.fresh(name)
            rest = transom.memory()
            figures[name, "never seen, CPU ms"][size], _ = await cost_of(stage, f"unseen-{size}", transom, [first])
            figures[name, "a later request, CPU ms"][size], _ = await cost_of(stage, f"later-{size}", transom, later)
            figures[name, "memory, MiB"][size] = transom.memory("VmHWM") - rest
            transom.stop()
    for (name, what), sizes in figures.items():
        table.row({"": name, "Figure": what} | sizes | {"10M ÷ 1M": at_most(sizes["10M"] / sizes["1M"], 12)})


async def startup(stage, options):
    table = Table(
        "Start-up and memory at rest",
        "Medians of three starts. The second time and the memory include a first request, since a server may put off "
        "its loading until then.",
    )
    runs = defaultdict(list)
    for _, name in product(range(3), ("passthrough", "Transom 128k", *stage.peers)):
        contender, request = stage.new(name), conversations("start", "1k", options.api[0], 1)[0].next()
        listening = await contender.start()
        answered = listening + await contender.ask(request)
        await asyncio.sleep(SETTLE_SECONDS)
        runs[name].append((listening, answered, contender.cpu(), contender.memory()))
        contender.stop()
    columns = {"Seconds to listen": 5, "Seconds to the first reply": 5, "CPU seconds": 5, "MiB at rest": 2}
    figures = {name: dict(zip(columns, _medians(rows), strict=True)) for name, rows in runs.items()}
    for name, cells in figures.items():
        table.row({"": name} | cells)
    if "LiteLLM" in figures:
        ratios = {column: figures["LiteLLM"][column] / figures["Transom 128k"][column] for column in columns}
        table.row({"": "LiteLLM ÷ Transom"} | {column: at_least(ratios[column], columns[column]) for column in columns})
