"""Where one request's recall and searches look: in its history or its line's archive, and then in its memory."""

from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from transom.engine.archive import Archivist
from transom.engine.indexes import Indexes, Owner
from transom.history.archive import Quote
from transom.history.history import History
from transom.history.steps import Recalled
from transom.search.ranking import Scores
from transom.window.prompts import prompts
from transom.window.quoting import quote_of
from transom.window.recall import Question, as_recalled, in_whole, recall_tokens, view_in_whole
from transom.window.state import WindowState
from transom.window.tools import Beyond, Search

Nearest = Callable[[Question, History], Awaitable[Scores]]

_MEMORY_SHARE = 1 / 3
"""This much of recall's allowance is kept for a memory, which also gets what the conversation itself leaves."""


class Finder:
    def __init__(self, indexes: Indexes, owner: Owner, state: WindowState, archivist: Archivist | None) -> None:
        self._indexes = indexes
        self._owner = owner
        self._state = state
        self._archivist = archivist

    async def searched(self) -> History:
        """The history whose index serves this request."""
        return await self._whole() or self._state.history

    async def recall(self, asked: Question, nearest: Nearest) -> tuple[tuple[Recalled, ...], tuple[Quote, ...]]:
        """The passages of the request's own messages, and those of archived ones."""
        state, archivist = self._state, self._archivist
        if not (archivist and await archivist.memory()):
            return await self._from_line(asked, nearest)
        count = state.meter.constant
        most = asked.most_tokens
        passages, quotes = await self._from_line(replace(asked, most_tokens=int(most * (1 - _MEMORY_SHARE))), nearest)
        # The allowance has had one heading taken off already.
        most -= recall_tokens(state.history, count, passages, quotes) - recall_tokens(state.history, count, ())
        most -= count(prompts().remembered)
        return passages, quotes + await archivist.recall_from_memory(asked, state.window, most, count)

    async def for_tools(self, searches: bool) -> tuple[Search, Beyond]:
        """What the history tool reads. Nothing is fetched unless the model has called it."""
        history, window = self._state.history, self._state.window
        if not (searches and self._archivist):
            return partial(self._indexes.search, self._owner, history, window.start), Beyond()
        whole = await self._whole()
        start = view_in_whole(history, whole, window.start, ())[0] if whole else window.start
        search = partial(self._indexes.search, self._owner, whole or history, start)
        return search, Beyond(whole, await self._archivist.memory())

    async def _whole(self) -> History | None:
        return await self._archivist.whole() if self._archivist else None

    async def _from_line(self, asked: Question, nearest: Nearest) -> tuple[tuple[Recalled, ...], tuple[Quote, ...]]:
        state, indexes, owner = self._state, self._indexes, self._owner
        history, whole = state.history, await self._whole()
        if whole and (in_archive := in_whole(asked, history, whole, state.window)):
            asked = in_archive
        elif state.window.opening:
            whole = None
        else:
            return (), ()
        searched = whole or history
        work = partial(indexes.recall, owner, searched, asked, state.meter.constant, await nearest(asked, searched))
        found = await indexes.run(owner, searched, work)
        if whole is None:
            return tuple(as_recalled(history, passage) for passage in found), ()
        quotes = tuple(quote_of(whole, one.index, one.start, one.stop) for one in found)
        history.quoted.update((quote.source, whole[one.index]) for quote, one in zip(quotes, found, strict=True))
        return (), quotes
