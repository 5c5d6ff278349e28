"""A wrapped async client, in programs that stop, close or block the loop on which a handoff is being prepared."""

import asyncio
from concurrent.futures import Future
from contextlib import ExitStack
from threading import Thread

import httpx2
import openai
import pytest

from tests.harness import words
from transom import Config, Transom, wrap


class Chat:
    """Each call has a client of its own, since connections cannot move from one loop to another."""

    def __init__(self, server, engine):
        self.server, self.engine, self.model = server, engine, server.model(4000)
        self.history, self.reports = [], []
        engine.on_report = self.reports.append

    def request(self, kind, http):
        self.history.append({"role": "user", "content": f"Question {len(self.history)}: {words(200)}"})
        http = http(verify=False, trust_env=False)
        client = wrap(kind(base_url=self.server.url, api_key=self.model.key, http_client=http), self.engine)
        return client.chat.completions.create(model="any", messages=self.history)

    async def say(self):
        reply = await self.request(openai.AsyncOpenAI, httpx2.AsyncClient)
        self.history.append(reply.choices[0].message.to_dict())

    def say_blocking(self):
        self.history.append(self.request(openai.OpenAI, httpx2.Client).choices[0].message.to_dict())

    def has(self, name):
        assert len(self.reports) < 60
        return any(getattr(report, name) for report in self.reports)


def ends(work):
    """A hang fails the test, and does not stop the suite."""

    def run():
        try:
            outcome.set_result(work())
        except BaseException as error:  # noqa: BLE001  The test's own thread raises it again.
            outcome.set_exception(error)

    outcome = Future()
    Thread(target=run, daemon=True).start()
    outcome.result(60)


@pytest.fixture
def chat(server):
    with Transom(Config(), store=":memory:", context_window=4000) as engine:
        chat = Chat(server, engine)
        yield chat
        assert chat.has("prepares_handoff")
        assert any("Progress as of ask" in (request.opening or "") for request in chat.model.requests)


@pytest.mark.parametrize("fate", ["cancelled", "stopped", "closed"])
def test_a_new_loop_for_each_call_gets_through_a_rollover(chat, fate):
    def talk():
        while not chat.has("rollovers"):
            runner = runners.enter_context(asyncio.Runner())
            runner.run(chat.say())
            if fate == "cancelled":
                runner.close()
            elif fate == "closed":
                runner.get_loop().close()
                runners.pop_all()

    with ExitStack() as runners:
        ends(talk)


def test_a_sync_client_does_not_wait_for_the_loop_that_it_blocks(chat, monkeypatch):
    async def talk():
        while not chat.has("prepares_handoff"):
            await chat.say()
        while not chat.has("rollovers"):
            chat.say_blocking()

    monkeypatch.setattr("transom.engine.loops._PATIENCE_SECONDS", 0.1)
    ends(lambda: asyncio.run(talk()))
