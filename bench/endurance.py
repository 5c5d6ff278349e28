"""Whether memory levels off while conversations, tenants and model names keep coming."""

import asyncio
import random
from itertools import count

from bench.report import Table, at_most
from bench.traffic import APIS, MODELS, Conversation

_ROWS, _AT_ONCE = 10, 4
_MOST_TURNS = 8


async def _converse(transom, number, api):
    """Returns the number of requests."""
    dice = random.Random(number)
    talk = Conversation(f"short-{number}", api, dice.choice((0, 0, 1000, 4000)), dice.random() < 0.5, small=True)
    model = b'"%b"' % MODELS[api].encode()
    name = b'"model-%d"' % number if dice.random() < 0.3 else model
    headers = transom.headers(api) | {"authorization": f"Bearer key-{number // 2}"}
    turns = dice.randint(1, _MOST_TURNS)
    for turn in range(turns):
        request = talk.next()
        command = {"x-transom": "rollover"} if turn == 2 and number % 5 == 0 else {}
        url, body = transom.url + APIS[api], request.body.replace(model, name, 1)
        async with transom.stage.http.post(url, data=body, headers=headers | command) as response:
            if request.mark not in await response.read():
                raise transom.invalid(f"did not relay the reply on {api}: {response.status}")
            transom.check(request, response.headers)
    return turns


async def endurance(stage, options):
    table = Table(
        "Memory over many requests",
        f"One process with the default settings. Conversations begin with up to 4k tokens and take 1 to {_MOST_TURNS} "
        "turns, on the APIs in turn. Every second one is a new tenant's, three in ten name a model that no other does, "
        "and every fifth rolls over if it has three turns.",
    )
    transom, numbers, sent, sizes = await stage.fresh("Transom 128k"), count(), 0, []

    async def client(until):
        nonlocal sent
        while sent < until:
            number = next(numbers)
            turns = await _converse(transom, number, options.api[number % len(options.api)])
            sent += turns

    for row in range(_ROWS + 1):
        await asyncio.gather(*(client(options.requests * row // _ROWS) for _ in range(_AT_ONCE)))
        sizes.append(transom.memory())
        cells = {"Requests": f"{sent:,}", "Resident MiB": sizes[-1], "Against half way": ""}
        table.row(cells | ({"Against half way": at_most(sizes[-1] / sizes[_ROWS // 2], 1.05)} if row == _ROWS else {}))
    transom.stop()
