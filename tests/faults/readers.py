"""What is fuzzed: each reader, inside a whole exchange. Anything but a result or a Problem raises.

An input is two bytes of choices and then text, in which NUL separates parts and `@` stands for 4 kB of prose.
"""

import json
from functools import cache
from unittest.mock import patch

from tests.harness import Model, Reply, read, sse, words
from transom.config.schema import Config
from transom.engine.caller import Caller
from transom.engine.downstream import Downstream
from transom.engine.transom import Transom
from transom.errors import Problem
from transom.store.tables import Tables
from transom.upstream.backend import Target
from transom.wire.apis import CHAT, MESSAGES, RESPONSES
from transom.wire.reader import Reader

APIS = (CHAT, RESPONSES, MESSAGES)
STATUSES = (400, 400, 404, 413, 422, 429, 500, 200)
PROSE = words(900).encode()


def request(data):
    """A body, then what follows its history in the next body, which is read with and without the prefix cache."""
    api, choice, (body, *endings) = _unpack(data)
    reader = Reader(2**24)
    first = _read(reader, api, body)
    if first and len(first.history) and endings:
        body = bytes(first.parsed.body)[: first.parsed.ends[-1]] + endings[0]
    again = _read(reader, api, body)
    assert _facts(again) == _facts(_read(Reader(2**24), api, body)), "the prefix cache changed what was read"
    refusals = [(400, b"The reasoning_content in the thinking mode must be passed back to the API.")] * (
        choice >> 2 & 1
    )
    refusals += [(400, b"context_length_exceeded")] * (choice >> 3 & 1)
    _serve([one for one in (first, again) if one and len(one.history)], choice, refusals)


def stream(data):
    """The upstream's answers to the rounds of one request. A stream reads the same wherever it is cut."""
    api, choice, answers = _unpack(data)
    ends = [
        _serve([_chat(api, not choice & 8)], choice, [(200, answer) for answer in answers], step)
        for step in (2**30, 5 + choice // 16 * 7)
    ]
    assert ends[0] == ends[1], "the cuts mattered"


def error(data):
    api, choice, bodies = _unpack(data)
    _serve([_chat(api, bool(choice & 8))], choice, [(STATUSES[choice >> 5], body) for body in bodies])


READERS = {"request": request, "stream": stream, "error": error}


def _unpack(data):
    api, choice = data[:2].ljust(2, b"\0")
    return APIS[api % 3], choice, data[2:].replace(b"@", PROSE, 6).split(b"\0")[:4]


def _read(reader, api, body):
    try:
        return reader.read(api, body)
    except Problem:
        return None


def _facts(request):
    if request is None:
        return None
    facts = request.history.facts
    messages = [request.message(index) for index in range(len(request.history))]
    # Half of a surrogate pair may or may not have been mended, which keeps its length.
    fields = {name: len(raw) if b"\\u" in raw else raw for name, raw in request.fields.items()}
    return fields, messages, facts.roles, facts.chain, facts.weights


@cache
def _chat(api, streamed):
    history = [{"role": role, "content": words(300)} for role in ("user", "assistant", "user")]
    body = {"model": "m", "stream": streamed, "max_tokens": 200, api.history_field: history}
    return Reader(2**20).read(api, json.dumps(body).encode())


@cache
def _transom(choice):
    budget = {"carrier": "developer" if choice & 1 else "inline", "context_window": 3000 if choice & 2 else 100_000}
    return Transom(Config(budget=budget))


async def _open_tables(_):
    return Tables(_Database(), "salt")


@patch("transom.engine.opener.open_tables", _open_tables)
def _serve(requests, choice, answers, step=2**30):
    """How the last request ended for the client."""

    async def serve(request):
        client = _Client(beats=choice & 4)
        upstream = _Upstream(request, list(answers), step, client.heartbeat)
        report = await transom.handle(request, Target(transom.route("m"), upstream), Caller("t", []), client)
        return report.error or client.size

    async def serve_all():
        return [await serve(request) for request in requests]

    with _transom(choice & 3) as transom:
        services = transom.services
        # On the store's own loop, where the order of events does not depend on threads.
        ends = services.background.submit(serve_all()).result()
    assert not services.store.failure, services.store.failure
    return ends


class _Client(Downstream):
    """Counts bytes, as ids that the upstream left out are made up at random."""

    def __init__(self, beats):
        super().__init__(self._count)
        self.beats, self.size = beats, 0

    async def heartbeat(self):
        if self.beats and self.joiner and self.joiner.request.params.stream and not self.started:
            await self.send(self.joiner.heartbeat())

    async def _count(self, message):
        self.size += len(message.get("body", b""))


class _Upstream:
    """It is its own response. After its answers it gives a plain reply."""

    headers = []

    def __init__(self, request, answers, step, before_answer):
        self.request, self.answers, self.step, self.before_answer = request, answers, step, before_answer

    async def send(self, method, path, headers, body):
        api, streamed = self.request.api, self.request.params.stream
        sent, given = (
            json.loads(raw.decode(errors="replace"), parse_int=len)[api.history_field]
            for raw in (b"".join(body), bytes(self.request.body))
        )
        # A history that Transom left alone is for the upstream to judge.
        assert sent == given or all(isinstance(message, dict) for message in sent)
        await self.before_answer()
        self.status, self.body = self.answers.pop(0) if self.answers else (200, _plain_reply(api.name, streamed))
        self.streamed = streamed and self.status == 200
        return self

    async def chunks(self):
        step = max(self.step, len(self.body) // 40)
        for at in range(0, len(self.body), step):
            yield self.body[at : at + step]

    def close(self):
        pass


@cache
def _plain_reply(api, streamed):
    model, asked = Model(key="k"), read(api, {"model": "m", "messages": [], "input": []})
    if streamed:
        return "".join(map(sse, model.events(asked, Reply("A")))).encode()
    return json.dumps(model.whole(asked, model.complete(asked, Reply("A")))).encode()


class _Database:
    """Keeps nothing, and refuses the values that a real one would."""

    shared = False

    async def browse(self, *_):
        return []

    async def fetch(self, sql, *values):
        return [(0,)] if "count(*)" in sql or "meta" in sql or "max(" in sql else []

    async def write(self, statements):
        for value in (value for _, rows in statements for row in rows for value in row):
            assert not isinstance(value, int) or abs(value) < 2**63, "a number is too large for the store"
            assert not isinstance(value, str) or b"\0" not in value.encode(), "PostgreSQL takes no NUL in text"

    async def close(self):
        pass
