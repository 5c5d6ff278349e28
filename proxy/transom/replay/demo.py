"""The demo: a client, the real proxy and a scripted model, talking HTTP on loopback."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from aiohttp import ClientSession, web

from transom.config.sources import load_settings
from transom.engine.report import Report
from transom.engine.transom import meter_for
from transom.replay.costs import Comparison, compare
from transom.replay.model import ScriptedModel
from transom.replay.player import Played
from transom.replay.recording import Recording
from transom.replay.report import rollover
from transom.replay.story import TOOLS, DemoScript
from transom.server.process import address_of, listen, open_server
from transom.server.token import dashboard_token
from transom.store.tables import open_tables
from transom.window.limits import limits_for
from transom.window.settings import Budget
from transom.wire.apis import CHAT

CONTEXT_WINDOW = 16_384
_HOST = "127.0.0.1"


class Demo:
    def __init__(self) -> None:
        self.url = self.dashboard = ""
        self.answer = ""
        """The newest reply, as the client got it."""
        self._story, self._meter = DemoScript(), meter_for(None)
        self._model = ScriptedModel(CHAT, self._meter)
        self._turns: list[Played] = []
        self.recording = Recording(CHAT, {"model": "scripted-demo", "tools": TOOLS}, self._story.messages)

    @asynccontextmanager
    async def serving(self, port: int) -> AsyncIterator[None]:
        """The user's own settings and store play no part."""
        async with AsyncExitStack() as stack:
            front, back = stack.enter_context(listen(_HOST, port)), stack.enter_context(listen(_HOST, 0))
            upstream = web.ServerRunner(web.Server(self._answer, access_log=None))
            await upstream.setup()
            stack.push_async_callback(upstream.cleanup)
            await web.SockSite(upstream, back).start()
            store = Path(stack.enter_context(TemporaryDirectory(prefix="transom-demo-"))) / "demo.db"
            flags = {"upstream": address_of(back), "store": str(store), "context_window": CONTEXT_WINDOW}
            settings = load_settings(None, flags, {})
            tables = await open_tables(settings.config.store)
            await tables.database.close()
            self.dashboard = f"{address_of(front)}/ui?token={dashboard_token(tables)}"
            server = await stack.enter_async_context(open_server(settings))
            self._transom = server.app.transom
            self.url, running = address_of(front), asyncio.create_task(server.serve([front]))
            try:
                yield
            finally:
                server.stop()
                await running

    async def talk(self) -> AsyncIterator[Played]:
        """An ordinary client: it sends its whole history every time."""
        window, reports, observe = 1, asyncio.Queue[Report](), self._transom.on_report

        def on_report(report: Report) -> None:
            reports.put_nowait(report)
            if observe:
                observe(report)

        self._transom.on_report = on_report
        async with ClientSession(headers={"content-type": "application/json"}, raise_for_status=True) as client:
            for reply in self.recording.replies:
                self._model.cue(partial(self._story.reply, at=reply.start, window=window))
                body = memoryview(self.recording.body(reply.start))
                async with client.post(f"{self.url}/v1{CHAT.path}", data=body) as response:
                    self.answer = (await response.json())["choices"][0]["message"]["content"]
                report = await reports.get()
                # The script is for this turn, so a handoff that is prepared after it must be done before the next.
                await self._transom.services.handoffs.idle()
                window = report.window
                self._turns.append(Played(reply.start, window, report.events, self._model.counted))
                yield self._turns[-1]

    def describe_rollover(self) -> str:
        """Of the newest turn."""
        return rollover(self._turns)

    def comparison(self) -> Comparison:
        limits = limits_for(Budget(), CONTEXT_WINDOW, 0, None)
        assert limits
        return compare(self.recording, self._turns, self._meter, CONTEXT_WINDOW, limits.limit)

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        if request.path != f"/v1{CHAT.path}":
            raise web.HTTPNotFound
        return web.Response(body=self._model.answer(await request.read()), content_type="application/json")
