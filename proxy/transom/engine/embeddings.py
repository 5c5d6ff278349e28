"""Recall by meaning: the calls to `embedding_model`. No failure of theirs fails a request."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from transom.cost import Prices, Rates, tally_of_calls
from transom.engine.caller import Caller
from transom.engine.indexes import Indexes, Owner
from transom.engine.rollouts import Account, Rollouts
from transom.engine.trace import Purpose
from transom.errors import Problem
from transom.history.history import History
from transom.history.steps import Usage
from transom.search.meaning import Vector, Vectors
from transom.search.query import query_of
from transom.search.ranking import Scores
from transom.store.store import Store
from transom.threads import in_thread
from transom.upstream.backend import Target
from transom.upstream.embeddings import TextsRefused, embed
from transom.upstream.models import Models
from transom.window.recall import Question
from transom.wire.request import Request

log = logging.getLogger("transom")

_PATIENCE_SECONDS = 2
"""A request waits this long for its vectors. Their calls go on, so that a model that was loading serves the next."""
_CALL_SECONDS = 120
_PASSAGES_PER_CALL = 32
"""Some servers take no more in one call."""

_Call = Callable[[list[str]], Coroutine[Any, Any, Sequence[Vector]]]


class Embeddings:
    """Owns the work, which outlives its request."""

    def __init__(self, indexes: Indexes, store: Store, models: Models, rollouts: Rollouts) -> None:
        self.indexes, self.store, self.models, self.rollouts = indexes, store, models, rollouts
        self._tasks: set[asyncio.Task[Any]] = set()
        self._filling: dict[Vectors, Future[None]] = {}

    def start(self, work: Coroutine[Any, Any, Scores | None]) -> asyncio.Task[Scores | None]:
        task = asyncio.create_task(_or_none(work))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def fill(self, vectors: Vectors, call: _Call) -> None:
        """Embeds the passages that wait. Requests take turns at it, from any event loop, so none is embedded twice."""
        mine: Future[None] = Future()
        # A running future cannot be cancelled, so a waiter that leaves does not end it for the others.
        mine.set_running_or_notify_cancel()
        while (running := self._filling.setdefault(vectors, mine)) is not mine:
            await asyncio.wrap_future(running)
        try:
            await _embed_waiting(vectors, call)
        except Exception as error:
            # Those who wait give up too, or a server that hangs would gather a queue of requests.
            mine.set_exception(error)
            raise
        finally:
            del self._filling[vectors]
            if not mine.done():
                mine.set_result(None)

    async def cancel(self) -> None:
        tasks = tuple(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@dataclass
class Embedder:
    """One request's use of `embedding_model`."""

    shared: Embeddings
    target: Target
    request: Request
    caller: Caller
    owner: Owner
    conversation: str
    account: Account | None

    async def nearest(self, asked: Question, history: History) -> Scores | None:
        """The passages that are near to a brief question in meaning. None if the model failed or was too slow."""
        query = query_of(asked.text)
        if not (query and query.is_brief_question):
            return {}
        task = self.shared.start(self._nearest(query.text, history, asked.in_view.start))
        await asyncio.wait([task], timeout=_PATIENCE_SECONDS)
        return task.result() if task.done() and not task.cancelled() else None

    def catch_up(self, history: History) -> None:
        """Embeds what is new in the background, so that the next question does not wait for it."""
        self.shared.start(self._catch_up(history))

    async def _nearest(self, text: str, history: History, window_start: int) -> Scores:
        vectors = await self._vectors(history)
        if any(said.message < window_start for said in vectors.waiting(1)):
            await self.shared.fill(vectors, self._call)
        (vector,) = await self._call([text])
        return await in_thread(vectors.nearest, vector)

    async def _catch_up(self, history: History) -> None:
        await self.shared.fill(await self._vectors(history), self._call)

    async def _vectors(self, history: History) -> Vectors:
        indexes = self.shared.indexes
        model = f"{self.target.route.upstream} {self.target.route.model}"
        return await indexes.run(self.owner, history, partial(indexes.vectors, self.owner, history, model))

    async def _call(self, texts: list[str]) -> Sequence[Vector]:
        shared, caller, target = self.shared, self.caller, self.target
        if self.account:
            self.account.check()
        # Ollama's own API is at the root, and its embeddings in OpenAI's shape are under /v1.
        version = "/v1" if self.request.api.at_root else ""
        work = embed(target, caller.headers, f"{version}/embeddings{caller.query}", texts)
        traced = caller.trace.round(Purpose.EMBEDDINGS, target, self.request, work) if caller.trace else work
        async with asyncio.timeout(_CALL_SECONDS):
            embedded = await traced
        listed_as = shared.models.facts(caller.tenant, target).listed_as
        spent = tally_of_calls([Usage(embedded.tokens)], Prices(Rates(write=1)))
        shared.store.spend((self.conversation, *listed_as), spent)
        if self.account:
            await shared.rollouts.spend(self.account, embedded.tokens)
        return embedded.vectors


async def _embed_waiting(vectors: Vectors, call: _Call) -> None:
    """A refused batch is halved, until the server takes it or one passage is left to blame."""
    most = _PASSAGES_PER_CALL
    while batch := vectors.waiting(most):
        try:
            await in_thread(vectors.add, batch, await call([said.text for said in batch]))
        except TextsRefused:
            if len(batch) > 1:
                most = len(batch) // 2
                continue
            # A server that refuses even this has no fault to find with the passage.
            await call(["Hello"])
            vectors.skip(batch)
            most = _PASSAGES_PER_CALL


async def _or_none(work: Coroutine[Any, Any, Scores | None]) -> Scores | None:
    try:
        return await work
    except Exception as error:  # noqa: BLE001  Under `wrap` and the middleware, the host's code may raise anything.
        cause = str(error) if isinstance(error, Problem | ValueError) else type(error).__name__
        log.warning("embedding_model failed, so recall goes by words. %s", cause)
        return None
