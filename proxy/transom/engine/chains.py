"""Chains of responses by `previous_response_id`, whose items the client does not send again."""

import re

from transom.errors import Problem
from transom.history.canonical import digest
from transom.history.items import Role
from transom.history.match import Match
from transom.lru import Lru
from transom.store.database import StoreFailure
from transom.store.store import Store
from transom.store.tables import Link
from transom.wire.codec import Json, encode
from transom.wire.request import Request, join_fields

_ONE_RESPONSE = re.compile(r"/responses/([^/]+)/?\Z")


def deleted_response(method: str, path: str) -> str:
    """The id of the response that a request deletes, or nothing if it is another request."""
    found = _ONE_RESPONSE.search(path) if method == "DELETE" else None
    return found[1] if found else ""


class Chains:
    def __init__(self, store: Store, cache_bytes: int) -> None:
        self._store = store
        self._items: Lru[str, tuple[int, tuple[bytes, ...]]] = Lru(cache_bytes)
        self._linked: Lru[int, bool] = Lru(20_000)

    def clear(self) -> None:
        self._items.clear()
        self._linked.clear()

    async def forget(self, tenant: str, response: str) -> bool:
        """Returns whether the tenant had such a response. Raises Problem if a copy may have stayed."""
        try:
            return await self._store.forget_response(_name(tenant, response))
        except StoreFailure:
            raise Problem(
                503, "store_failing", "Transom's store has failed, so nothing was deleted. Ask again."
            ) from None

    async def resolve(self, request: Request, tenant: str, previous: str) -> tuple[int, bytes] | None:
        """The step of that response, and the request with its whole history. None if the id is not Transom's."""
        name, tables = _name(tenant, previous), self._store.tables
        known = self._items.get(name)
        if known is None:
            step = await self._store.attempt(lambda: tables.response(name)) or 0
            pieces = await self._store.attempt(lambda: tables.chain(step)) if step else None
            if not (step and pieces):
                return None
            self._items.put(name, known := (step, tuple(pieces)), sum(map(len, pieces)))
        step, earlier = known
        if not await self._store.hold(step):
            return None
        items = _joined(*earlier, request.span(0, len(request.history)))
        others = {key: raw for key, raw in request.fields.items() if key not in ("input", "previous_response_id")}
        return step, join_fields({"input": b"[%b]" % items, **others})

    async def link(
        self, request: Request, tenant: str, match: Match | None, step: int, response: str, output: list[Json]
    ) -> Link:
        """The record of a response: its whole history, or only the new items if it continues a stored response."""
        history, parent, start = request.history, 0, 0
        if match and match.exact and await self._continues(request, match):
            parent, start = match.step.id, match.echo.stop
        added = encode(output)[1:-1]
        items = _joined(request.span(start, len(history)), added)
        name = _name(tenant, response)
        self._linked.put(step, True)
        earlier = self._items.pop(_name(tenant, request.continues)) if request.continues else None
        if earlier and earlier[0] == parent:
            self._items.put(name, (step, (*earlier[1], items)), sum(map(len, earlier[1])) + len(items))
        elif not parent or self._store.failure:
            whole = _joined(request.span(0, len(history)), added) if parent else items
            self._items.put(name, (step, (whole,)), len(whole))
        return Link(name, parent, items)

    async def _continues(self, request: Request, match: Match) -> bool:
        step, history = match.step, request.history
        if history.head_digest != step.lineage.head:
            return False
        # An aside after the reply may be the client's, or one that the stored response has already.
        if history.roles[match.echo.stop : match.echo.stop + 1] == bytes([Role.ASIDE]):
            return False
        return bool(
            self._linked.get(step.id) or await self._store.attempt(lambda: self._store.tables.has_response(step.id))
        )


def _joined(*pieces: bytes | memoryview) -> bytes:
    return b",".join(filter(None, pieces))


def _name(tenant: str, response: str) -> str:
    return f"{digest(tenant, response):016x}{digest(response, tenant):016x}"
