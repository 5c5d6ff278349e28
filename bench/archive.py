"""What the archive costs in CPU and in the store, and how a large memory answers."""

import random
import sqlite3
from contextlib import closing
from statistics import median

from msgspec.json import decode, encode

from bench.report import Table, at_most, spread
from bench.traffic import APIS, BYTES_PER_TOKEN, MODELS, Conversation, Request, reply_to
from bench.turns import LOADS, conversations, multiplied, take_turns
from transom.config.schema import Server

_MIB = 1024**2
_STORED, _TURNS = 6, 200
_CONVERSATIONS, _TOKENS_EACH = 1000, 10_000
_QUESTIONS = 100
_SUBJECTS = ["file", "value", "module", "socket", "class", "error", "string", "header", "frame", "method", "encoding"]


def _store_bytes(transom):
    transom.process.terminate()
    transom.process.wait(30)
    return sum(path.stat().st_size for path in transom.folder.glob(f"{transom.store.name}*"))


def _text_bytes(value):
    """The text in a history: what was said, called and returned."""
    if isinstance(value, list):
        return sum(map(_text_bytes, value))
    if isinstance(value, dict):
        return sum(_text_bytes(value.get(name)) for name in ("content", "tool_calls", "function", "arguments"))
    return len(value.encode()) if isinstance(value, str) else 0


async def _pair(stage):
    without, archiving = await stage.fresh("Transom 128k"), await stage.fresh("Transom 128k", store={"archive": True})
    archiving.name += ", archive"
    return without, archiving


async def archive(stage, options):
    table = Table("The archive: CPU", "CPU ms for each request, streamed, without the archive and with it.")
    pair = await _pair(stage)
    for size in (size for size in ("1k", "100k") if size in options.sizes):
        for api in options.api:
            load = multiplied(LOADS[size], size, 2 * options.times)
            talks = conversations(f"archive-{size}-{api}", size, api, load.conversations, stream=True)
            cpu, _ = await take_turns(stage, f"archive-{size}-{api}", list(pair), talks, load)
            without, archiving = cpu.values()
            table.row({"Tokens": size, "API": api} | cpu | {"Ratio": at_most(archiving / without, 1.3)})

    table = Table("The archive: the store", f"Bytes for each request, as {_STORED} chats grow for {_TURNS} turns.")
    for results, small in (("short", True), ("ordinary", False)):
        pair, text = await _pair(stage), 0
        for number in range(_STORED):
            talk = Conversation(f"archived-{number}", "chat", 0, small=small)
            for request in (talk.next() for _ in range(_TURNS)):
                for transom in pair:
                    await transom.ask(request)
            text += _text_bytes(decode(request.body)["messages"][1:])
        without, archiving, text = (total // (_STORED * _TURNS) for total in (*map(_store_bytes, pair), text))
        cells = {"New text": text, "Without": without, "With": archiving, "Beyond the text": archiving - without - text}
        table.row({"Tool results": results} | cells)


def _question(number):
    first, second = random.Random(number).sample(_SUBJECTS, 2)
    name = f"q{number}"
    message = {"role": "user", "content": f"Why did the {first} need a different {second}?\n[cue {name} 0]"}
    body = encode({"model": MODELS["chat"], "messages": [message]})
    return Request("chat", name, body, False, reply_to(name, 0).mark.encode())


async def memory(stage, options):
    table = Table(
        "A large memory",
        f"{_CONVERSATIONS:,} conversations of an agent, each of {_TOKENS_EACH:,} tokens, and a restart. Then each of "
        f"{_QUESTIONS} new conversations begins with a question of common words. Times are for the whole request, and "
        "the growth is the whole process's peak over its size at rest.",
    )
    transom = await stage.fresh("Transom 128k", store={"remember": "tenant"}, budget={"recall": False})
    base = Conversation("", "chat", 0).size / BYTES_PER_TOKEN
    for number in range(_CONVERSATIONS):
        await transom.ask(Conversation(f"kept-{number}", list(APIS)[number % 2], base + _TOKENS_EACH).next())
    stored = _store_bytes(transom)
    with closing(sqlite3.connect(transom.store)) as store:
        [[size]] = store.execute("SELECT sum(bytes) FROM archive_heads")
    del transom.config["budget"]
    await transom.start()
    rest, cpu, waits = transom.memory(), [], []
    for number in range(_QUESTIONS + 1):
        before = transom.cpu()
        waits.append(1000 * await transom.ask(_question(number)))
        cpu.append(1000 * (transom.cpu() - before))
        if "recall" not in transom.events:
            raise transom.invalid("recalled nothing")
    table.row(
        {
            "Toward the limit of 58 MiB": size / _MIB,
            "Store, MiB": stored / _MIB,
            "First question, CPU s": cpu[0] / 1000,
            "Later ones, CPU ms": at_most(median(cpu[1:]), 50, unit=""),
            "Waited, median / p99 ms": spread(waits[1:]),
            "Growth, MiB": at_most(transom.memory("VmHWM") - rest, Server().cache_bytes // _MIB, unit=""),
        }
    )
