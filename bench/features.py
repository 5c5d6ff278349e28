"""What each feature costs through each door, in a short history and a long one."""

import asyncio
from argparse import Namespace
from collections import defaultdict
from itertools import product
from statistics import median

from bench.cold import cost_of
from bench.report import Table, figure
from bench.traffic import Conversation
from bench.turns import warm

_DOORS = {
    "Server": "Transom 128k",
    "Middleware": "middleware 128k",
    "wrap, sync": "sync wrap 128k",
    "wrap, async": "async wrap 128k",
}
_SIZES = {"20k": 20_000, "700k": 700_000}


def _requests(talk):
    """Each feature's request, with the event that shows it, and those between them, which have no name."""

    def until(typed):
        while talk.types_next != typed:
            yield "", talk.next(), ""

    yield "An unknown history", talk.next(), ""
    yield from until(typed=False)
    yield "A rollover with its handoff", talk.next()._replace(command="rollover"), "rollover"
    yield from until(typed=False)
    yield "An ordinary request", talk.next(), ""
    yield from until(typed=True)
    yield "A typed message, with recall", talk.next(), ""
    yield "A search, in a hidden round", talk.next("search"), ""
    talk.edit_early()
    yield "An edit far back", talk.next(), ""


async def features(stage, options):
    api = options.api[-1]
    table = Table(
        "Features",
        f"Median CPU ms / ms waited, on {api}, streamed, in a 128k window. The CPU includes work in the background. "
        "Under `wrap`, both include the SDK's own work.",
    )
    contenders, costs = await warm(stage, Namespace(api=[api]), *_DOORS.values()), defaultdict(list)
    for (size, tokens), number in product(_SIZES.items(), range(3 * options.times)):
        for feature, request, event in _requests(Conversation(f"features-{size}-{number}", api, tokens, stream=True)):
            if not feature:
                await asyncio.gather(*(contender.ask(request) for contender in contenders))
                continue
            for contender in contenders:
                costs[feature, size, contender].append(await cost_of(stage, "features", contender, [request]))
                if event not in contender.events:
                    raise contender.invalid(f"reported no {event}")
    for feature, size in product(dict.fromkeys(key[0] for key in costs), _SIZES):
        medians = (map(median, zip(*costs[feature, size, contender], strict=True)) for contender in contenders)
        cells = {door: " / ".join(map(figure, pair)) for door, pair in zip(_DOORS, medians, strict=True)}
        table.row({"Feature": feature, "Tokens": size} | cells)
