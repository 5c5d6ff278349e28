"""The real engine, in this process, with a store that is thrown away."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import NamedTuple

from transom.config.routes import Route
from transom.config.schema import Config
from transom.cost import Prices
from transom.engine.caller import Caller
from transom.engine.report import Report
from transom.engine.transom import Transom, meter_for
from transom.errors import Problem
from transom.history.steps import Usage
from transom.replay.model import Counted, ScriptedModel, asks_for_handoff
from transom.replay.recording import Recording
from transom.upstream.backend import Target
from transom.wire.api import Api
from transom.wire.codec import Json, as_object, as_text, decode
from transom.wire.request import Request

HANDOFF_TOKENS = 1000
_HANDOFF_LINE = "- This line stands for one fact, one finished step or one next step of a handoff.\n"


class Played(NamedTuple):
    """One request of the client, and what came of it."""

    at: int
    """The length of its history."""
    window: int
    events: tuple[str, ...]
    counted: list[Counted]
    """Its upstream requests, and the asks for a handoff that was prepared after its reply, or in the pause after it."""

    @property
    def answered(self) -> Counted:
        """The request from which the model wrote its reply."""
        return next(one for one in reversed(self.counted) if not one.handoff)

    @property
    def seen(self) -> int:
        return self.answered.usage.prompt


class Player:
    def __init__(self, transom: Transom, route: Route, api: Api, kind: type[ScriptedModel] = ScriptedModel) -> None:
        self.meter = meter_for(route.settings.tokenizer)
        self.model = kind(api, self.meter)
        self.handoff_tokens = HANDOFF_TOKENS
        transom.services.handoffs.timers.clock = self.model.clock
        self._transom, self._target = transom, Target(route, self.model)

    async def preview(self, recording: Recording, reply: range) -> Report:
        """How the request before `reply` stands."""
        request = await self._transom.read(recording.api, recording.body(reply.start))
        return await self._transom.preview(request, self._target, Caller("replay", []))

    async def prices(self, recording: Recording) -> Prices:
        models = self._transom.services.models
        return await models.prices(models.facts("replay", self._target), recording.whole)

    async def play(self, recording: Recording, reply: range, report: Usage | None = None) -> Played:
        def script(request: Request) -> list[Json]:
            if asks_for_handoff(request):
                return [{"role": "assistant", "content": self._handoff(request.params.max_tokens)}]
            return [recording.whole.message(index) for index in reply] or [{"role": "assistant", "content": "Done."}]

        await self.model.clock.pass_until(recording.times.get(reply.start, 0), self._transom.services.handoffs.idle)
        self.model.cue(script, report)
        request = await self._transom.read(recording.api, recording.body(reply.start))
        outcome, body = await self._transom.collect(request, self._target, Caller("replay", []))
        if not outcome.delivered:
            raise Problem(outcome.status, "replay_failed", as_text(as_object(decode(body).get("error")).get("message")))
        return Played(reply.start, outcome.window, outcome.events, self.model.counted)

    async def finish(self) -> None:
        """The pause after the last turn never ends, so a handoff that is asked for in it is paid for in vain."""
        await self.model.clock.pass_until(math.inf, self._transom.services.handoffs.idle)

    def _handoff(self, allowed: int | None) -> str:
        """Transom allows a handoff about three times the length that it asks for."""
        return self.meter.front(_HANDOFF_LINE * self.handoff_tokens, min(self.handoff_tokens, (allowed or 2**30) // 3))


@contextmanager
def open_player(route: Route, api: Api, kind: type[ScriptedModel] = ScriptedModel) -> Iterator[Player]:
    with (
        TemporaryDirectory(prefix="transom-replay-") as folder,
        Transom(Config(), store=f"{folder}/replay.db") as transom,
    ):
        yield Player(transom, route, api, kind)
