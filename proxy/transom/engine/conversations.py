"""The stored conversations as a program sees them: `Transom.conversations`."""

import asyncio
import builtins
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

from transom.engine.services import Services
from transom.history.clients import lasting_user
from transom.overview.documents import story_of
from transom.overview.lines import lines_of
from transom.overview.story import Story
from transom.store import rows
from transom.store.forgetting import Selection, one_named
from transom.store.store import Store

T = TypeVar("T")
_Work = Callable[[Store], Coroutine[Any, Any, T]]


@dataclass(frozen=True, slots=True)
class Conversation:
    id: str
    tenant: str
    model: str
    api: str
    started: datetime
    last_request: datetime
    requests: int
    windows: int
    side_of: str | None
    """For a side request or a sub-agent, the id of its main conversation."""


@dataclass(frozen=True, slots=True)
class Handoff:
    window: int
    """The number of the window at whose end the model wrote it."""
    text: str


@dataclass(frozen=True, slots=True)
class Contents:
    """What the model has written for itself on a conversation's main line."""

    conversation: Conversation
    notes: dict[str, str]
    """The text of each note as it is now, by its name."""
    handoffs: list[Handoff]
    """The oldest comes first."""


class Conversations:
    """Each method has an async twin whose name begins with `a`. All of them raise StoreFailure if the store fails."""

    def __init__(self, services: Callable[[], Services]) -> None:
        self._services = services

    def list(
        self, *, user: str | None = None, tenant: str | None = None, limit: int | None = None
    ) -> builtins.list[Conversation]:
        """The most recently used come first. With no `limit`, the list is complete."""
        return self._wait(lambda store: _list(store, user, tenant, limit))

    async def alist(
        self, *, user: str | None = None, tenant: str | None = None, limit: int | None = None
    ) -> builtins.list[Conversation]:
        return await self._await(lambda store: _list(store, user, tenant, limit))

    def read(self, id: str, *, user: str | None = None, tenant: str | None = None) -> Contents | None:
        """Takes an id or its start. None if there is no such conversation, or if it is not this user's or tenant's."""
        return self._wait(lambda store: _read(store, id, user, tenant))

    async def aread(self, id: str, *, user: str | None = None, tenant: str | None = None) -> Contents | None:
        return await self._await(lambda store: _read(store, id, user, tenant))

    def forget(
        self, id: str | None = None, *, user: str | None = None, tenant: str | None = None
    ) -> builtins.list[str]:
        """Deletes a conversation, or all of a user's or a tenant's, with their sides. Returns the deleted ids."""
        return self._wait(lambda store: store.forget(Selection(id, user, tenant)))

    async def aforget(
        self, id: str | None = None, *, user: str | None = None, tenant: str | None = None
    ) -> builtins.list[str]:
        return await self._await(lambda store: store.forget(Selection(id, user, tenant)))

    def _wait(self, work: _Work[T]) -> T:
        services = self._services()
        if services.background.is_current:
            raise RuntimeError("This would wait for ever on Transom's own event loop, as in on_report. Use a thread.")
        return _start(services, work).result()

    async def _await(self, work: _Work[T]) -> T:
        # The first use opens the store, which blocks.
        services = await asyncio.to_thread(self._services)
        return await asyncio.wrap_future(_start(services, work))


def _start(services: Services, work: _Work[T]) -> Future[T]:
    async def once_written() -> T:
        await services.store.written()
        return await work(services.store)

    return services.background.submit(once_written())


async def _list(store: Store, user: str | None, tenant: str | None, limit: int | None) -> list[Conversation]:
    _check_filters(user, tenant)
    if limit is not None and not (isinstance(limit, int) and limit > 0):
        raise ValueError("limit must be a whole number above 0, or None for all.")
    found = await store.tables.queries.conversations(limit, tenant=tenant or "", user=lasting_user(user or ""))
    return await _described(store, found, among_themselves=bool(user))


async def _read(store: Store, id: str, user: str | None, tenant: str | None) -> Contents | None:
    _check_filters(user, tenant)
    row = await one_named(store.tables.queries, id, user, tenant)
    if row is None:
        return None
    [conversation] = await _described(store, [row])
    story = await story_of(store.tables, row)
    return Contents(conversation, dict(story.notes()), await asyncio.to_thread(_handoffs, story))


def _handoffs(story: Story) -> list[Handoff]:
    """A window for which no new handoff was had opens with the one before, which is listed once."""
    opened = ((one.number, story.contents(one.number, {}, {})) for one in story.windows() if one.handoff != "older")
    return [Handoff(number - 1, contents.handoff) for number, contents in opened if contents and contents.handoff]


def _check_filters(*values: str | None) -> None:
    """An empty name, as from a field that was not filled in, must not show everybody's conversations."""
    if not all(value is None or (isinstance(value, str) and value) for value in values):
        raise ValueError("user and tenant must each be text that is not empty, or None.")


async def _described(
    store: Store, found: list[rows.Conversation], among_themselves: bool = False
) -> list[Conversation]:
    lines = await lines_of(store.tables.queries, found, among_themselves)
    main_of = {side.id: line.main.id for line in lines for side in line.sides}
    return [
        Conversation(
            id=one.id,
            tenant=one.tenant,
            model=one.model,
            api=one.api,
            started=datetime.fromtimestamp(one.started, UTC),
            last_request=datetime.fromtimestamp(one.seen, UTC),
            requests=one.requests,
            windows=one.windows,
            side_of=main_of.get(one.id),
        )
        for one in found
    ]
