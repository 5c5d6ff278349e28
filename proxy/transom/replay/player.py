"""The real engine, in this process, with a store that is thrown away."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from transom.budget.meter import Meter
from transom.config.routes import Route
from transom.config.schema import Config, Store
from transom.conversation.steps import Usage
from transom.engine.caller import Caller
from transom.engine.services import Services
from transom.errors import Problem
from transom.exchange import Exchange
from transom.replay.model import Heard, ScriptedModel, asks_for_handoff
from transom.replay.recording import Recording
from transom.store.tables import open_tables
from transom.tokens import load_tokenizer
from transom.upstream.pool import Target
from transom.wire.api import Api
from transom.wire.codec import Json
from transom.wire.request import Request

HANDOFF_TOKENS = 1000
_HANDOFF_LINE = "- This line stands for one fact, one finished step or one next step of a handoff.\n"


class Played(NamedTuple):
    """One request of the client, and what came of it."""

    at: int
    """The length of its history."""
    window: int
    events: tuple[str, ...]
    heard: list[Heard]

    @property
    def seen(self) -> int:
        """The tokens from which the model wrote its reply."""
        return self.heard[-1].usage.prompt


class _Discard:
    started = False

    async def send(self, data: bytes) -> None:
        pass

    async def end(self, status: int, data: bytes, streamed: bool) -> None:
        if status != 200:
            raise Problem(status, "replay_failed", data.decode(errors="replace"))


class Player:
    def __init__(self, services: Services, route: Route, api: Api) -> None:
        self.meter = Meter(load_tokenizer(route.settings.tokenizer))
        self.model = ScriptedModel(api, self.meter)
        self._services = services
        self._target = Target(route, self.model, None, self.meter)

    async def prepare(self, recording: Recording, reply: range) -> Exchange:
        """The exchange for the history before `reply`, recognised and planned."""
        request = await self._services.read(recording.api, recording.body(reply.start))
        exchange = Exchange(self._services, self._target, request, Caller("replay", []))
        await exchange.prepare()
        return exchange

    async def play(self, recording: Recording, reply: range, report: Usage | None = None) -> Played:
        def script(request: Request) -> list[Json]:
            if asks_for_handoff(request):
                return [{"role": "assistant", "content": self._handoff(request.demand.max_tokens)}]
            return [recording.whole.message(index) for index in reply] or [{"role": "assistant", "content": "Done."}]

        self.model.cue(script, report)
        exchange = await self.prepare(recording, reply)
        await exchange.run(_Discard())
        return Played(reply.start, exchange.plan.window.number, tuple(exchange.plan.events), self.model.heard)

    def _handoff(self, allowed: int | None) -> str:
        """Transom allows a handoff about three times the length that it asks for."""
        return self.meter.front(_HANDOFF_LINE * HANDOFF_TOKENS, min(HANDOFF_TOKENS, (allowed or 2**30) // 3))


@asynccontextmanager
async def open_player(route: Route, api: Api) -> AsyncIterator[Player]:
    with TemporaryDirectory(prefix="transom-replay-") as folder:
        config = Config(store=Store(url=str(Path(folder) / "replay.db")))
        services = Services(config, await open_tables(config.store))
        services.keeper.start()
        try:
            yield Player(services, route, api)
        finally:
            await services.keeper.close()
