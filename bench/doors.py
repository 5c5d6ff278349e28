"""What each door adds to the same thing without Transom."""

from argparse import Namespace
from itertools import product

from bench.contenders import in_windows
from bench.report import Table, figure
from bench.turns import LOADS, conversations, multiplied, take_turns, warm

DOORS = {"passthrough": ("Transom", "middleware"), "sync SDK": ("sync wrap",), "async SDK": ("async wrap",)}
"""By what they are compared with. The middleware's inner app is the passthrough."""


async def doors(stage, options):
    api = options.api[0]
    table = Table("The doors", f"CPU ms for each request, on {api}. `With` is the dearer of Transom's two windows.")
    for bare, kinds in DOORS.items():
        names = [name for door in kinds for name in in_windows(door)]
        contenders = await warm(stage, Namespace(api=[api]), bare, *names)
        for size, stream in product(options.sizes, options.stream):
            label, load = f"doors-{size}-{stream}", multiplied(LOADS[size], size, options.times)
            talks = conversations(label, size, api, load.conversations, stream=stream == "yes")
            cpu, _ = await take_turns(stage, label, contenders, talks, load)
            for door in kinds:
                managed = max(cpu[name] for name in in_windows(door))
                case = {"Door": "server" if door == "Transom" else door, "Tokens": size, "Streamed": stream}
                cost = {"Without": cpu[bare], "With": managed, "Added": managed - cpu[bare]}
                table.row(case | cost | {"Ratio": f"{figure(managed / cpu[bare])}×"})
