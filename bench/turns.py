"""The cost of a request, with several conversations taking turns."""

import secrets
from collections import defaultdict
from itertools import product
from statistics import median
from typing import NamedTuple

from bench.contenders import PEERS, WINDOWS
from bench.report import Table, at_least, at_most, spread
from bench.traffic import SIZES, Conversation


class Load(NamedTuple):
    conversations: int
    rounds: int
    turns: int
    """Of each conversation in a round."""
    peer_share: int
    """A peer, which keeps nothing between requests, is sent one in so many."""


LOADS = {"1k": Load(16, 4, 2, 3), "100k": Load(4, 4, 4, 4), "1M": Load(3, 3, 3, 3)}
OVER_PASSTHROUGH = {"1k": 3, "100k": 2.5, "1M": 1.5}
UNDER_PEER = {"LiteLLM": 10, "Portkey": 4}


def multiplied(load, size, times):
    # Short conversations get more requests from more of them, so that they stay short.
    grown = "conversations" if size == "1k" else "rounds"
    return load._replace(**{grown: getattr(load, grown) * times})


def conversations(label, size, api, count, **shape):
    # A short conversation grows by more than its length, so it starts below its size and ends above it.
    tokens = 300 if size == "1k" else SIZES[size]
    return [Conversation(f"{label}-{number}", api, tokens, small=size == "1k", **shape) for number in range(count)]


async def warm(stage, options, *names):
    """The shared contenders, once they have loaded and compiled what each API needs."""
    contenders = await stage.standing(*names)
    for api, stream in product(options.api, (False, True)):
        [talk] = conversations(f"warm-{secrets.token_hex(4)}", "1k", api, 1, stream=stream)
        for request in [talk.next() for _ in range(10)]:
            for contender in contenders:
                await contender.ask(request)
    return contenders


async def take_turns(stage, label, contenders, talks, load):
    """Returns each contender's CPU ms for a request, and the ms that it added to each one.

    In a round the same requests go straight to the upstream and then through each contender, in an order that rotates.
    A conversation's first request, whose history is new to everyone, is not measured.
    """
    for number, talk in enumerate(talks):
        request = talk.next()
        for contender in contenders:
            if not number or contender.name not in PEERS:
                await contender.ask(request)
    added = defaultdict(list)
    async with stage.measuring(label, contenders) as cpu:
        for number in range(load.rounds):
            requests = [talk.next() for _ in range(load.turns) for talk in talks]
            direct = [await stage.upstream.ask(request) for request in requests]
            first = number % len(contenders)
            for contender in contenders[first:] + contenders[:first]:
                share = load.peer_share if contender.name in PEERS else 1
                for index in range(len(requests) // share):
                    added[contender.name].append((await contender.ask(requests[index]) - direct[index]) * 1000)
    return {name: seconds * 1000 / len(added[name]) for name, seconds in cpu.items()}, added


def _dearer(cpu):
    return max(cpu[name] for name in WINDOWS)


def _verdicts(cpu, size):
    cells = {
        f"{name} ÷ passthrough": at_most(cpu[name] / cpu["passthrough"], OVER_PASSTHROUGH[size]) for name in WINDOWS
    }
    peers = (name for name in UNDER_PEER if name in cpu)
    return cells | {f"{name} ÷ Transom": at_least(cpu[name] / _dearer(cpu), UNDER_PEER[name]) for name in peers}


def _mean(rows):
    return {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}


async def requests(stage, options):
    contenders = await warm(stage, options, "passthrough", *WINDOWS, *PEERS)
    table = Table(
        "A request",
        "CPU ms for each request. Peers are set against the dearer of Transom's two windows.",
    )
    costs, delays = defaultdict(list), defaultdict(lambda: defaultdict(list))
    for size, api, stream, order in product(options.sizes, options.api, options.stream, options.order):
        label, load = f"{size}-{api}-{stream}-{order}", multiplied(LOADS[size], size, options.times)
        talks = conversations(label, size, api, load.conversations, stream=stream == "yes", order=order)
        cpu, added = await take_turns(stage, label, contenders, talks, load)
        table.row({"Tokens": size, "API": api, "Streamed": stream, "History": order} | cpu | _verdicts(cpu, size))
        costs[size, api].append(cpu)
        for name, values in added.items():
            delays[size][name] += values

    table = Table("A request, by API", "The means of the rows above.")
    for size in options.sizes:
        means = {api: _mean(costs[size, api]) for api in options.api}
        for api, cpu in (means | {"all": _mean(list(means.values()))}).items():
            beside = at_most(_dearer(cpu) / _dearer(means["chat"]), 1.5) if "chat" in means else ""
            versus = {"Transom ÷ its chat": "" if api in ("chat", "all") else beside}
            table.row({"Tokens": size, "API": api} | cpu | _verdicts(cpu, size) | versus)

    table = Table("Added latency", "Median / p99 ms (requests), over the same request sent straight to the upstream.")
    for size, added in delays.items():
        middle = {contender.name: median(added[contender.name]) for contender in contenders}
        cells = {name: spread(added[name]) for name in middle}
        table.row({"Tokens": size} | cells | _verdicts(middle, size))


async def restless(stage, options):
    contenders = await warm(stage, options, "passthrough", *WINDOWS, "LiteLLM")
    table = Table(
        "A client that rewrites its request",
        "CPU ms for each request of 1M tokens, streamed. The client changes its system prompt, or moves its cache "
        "markers, every time. Responses has no markers.",
    )
    for habit, api in product(("system", "markers"), options.api):
        if (habit, api) != ("markers", "responses"):
            label = f"{habit}-{api}"
            talks = conversations(label, "1M", api, 2, stream=True, habit=habit)
            cpu, _ = await take_turns(stage, label, contenders, talks, Load(2, 3 * options.times, 2, 2))
            verdict = {"LiteLLM ÷ Transom": at_least(cpu["LiteLLM"] / _dearer(cpu), 3)} if "LiteLLM" in cpu else {}
            table.row({"Changes": habit, "API": api} | cpu | verdict)
