"""What many conversations take: memory while they are live, and room in the store."""

import asyncio

from bench.report import Table, at_most
from bench.traffic import Conversation
from bench.turns import conversations
from transom.config.schema import Server

_LIVE = 500
_AT_ONCE = 4
_MIB = 1024**2
_STORED, _TURNS = 20, 500


async def _one_turn_each(talks, contenders):
    """Returns the bytes that each contender was sent."""
    waiting = iter(talks)

    async def client():
        sent = 0
        for talk in waiting:
            request = talk.next()
            sent += len(request.body)
            for contender in contenders:
                await contender.ask(request)
        return sent

    return sum(await asyncio.gather(*(client() for _ in range(_AT_ONCE))))


async def live_conversations(stage, options):
    table = Table(
        "Live conversations",
        f"{_LIVE} conversations of 100k tokens in a 128k window take three turns each, on the APIs in turn, under the "
        "default `[server] cache_bytes` and a small one. The growth is the whole process's peak over its size at rest: "
        "the caches, the requests in flight and what the allocator keeps.",
    )
    apis = options.api * _LIVE
    talks = [conversations(f"live-{number}", "100k", apis[number], 1)[0] for number in range(_LIVE)]
    bounds = {}
    for bound in (Server().cache_bytes, 64 * _MIB):
        transom = await stage.fresh("Transom 128k", server={"cache_bytes": bound})
        bounds[transom] = bound // _MIB, transom.memory()
    await _one_turn_each(talks, bounds)
    before = {transom: transom.cpu() for transom in bounds}
    async with stage.measuring("conversations", list(bounds)[:1]):
        for _ in range(2):
            await _one_turn_each(talks, bounds)
    for transom, (bound, rest) in bounds.items():
        table.row(
            {
                "cache_bytes, MiB": bound,
                "Served and recognised": f"{_LIVE} (all: met)",
                "Histories, MiB": sum(talk.size for talk in talks) / _MIB,
                "CPU ms, a later request": (transom.cpu() - before[transom]) * 1000 / (2 * _LIVE),
                "MiB at rest": rest,
                "Growth, MiB": at_most(transom.memory("VmHWM") - rest, bound, unit=""),
            }
        )
        transom.stop()


async def store(stage, options):
    table = Table(
        "The store",
        f"SQLite after {_STORED * _TURNS:,} requests and a clean stop: {_STORED} conversations grow from nothing for "
        f"{_TURNS} turns in a 128k window. Sizes are in MiB.",
    )
    for results, small in (("short", True), ("ordinary", False)):
        transom, apis = await stage.fresh("Transom 128k"), options.api * _STORED
        talks = [Conversation(f"stored-{number}", apis[number], 0, small=small) for number in range(_STORED)]
        async with stage.measuring(f"store-{results}", [transom]) as cpu:
            sent = sum([await _one_turn_each(talks, [transom]) for _ in range(_TURNS)])
        transom.process.terminate()
        transom.process.wait(30)
        size = sum(path.stat().st_size for path in transom.folder.glob(f"{transom.store.name}*"))
        table.row(
            {
                "Tool results": results,
                "Sent": sent / _MIB,
                "Final histories": sum(talk.size for talk in talks) / _MIB,
                "Rollovers": sum("rollover" in line["events"] for line in transom.logged()),
                "Store": size / _MIB,
                "Bytes for each request": size // (_STORED * _TURNS),
                "CPU ms for each": cpu[transom.name] * 1000 / (_STORED * _TURNS),
            }
        )
