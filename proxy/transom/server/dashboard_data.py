"""The JSON routes under `/ui/api`. They run on the store's loop, for a person who has signed in."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from transom.errors import Problem, invalid
from transom.overview import documents
from transom.overview.archived import passages_in, texts_for
from transom.overview.fates import sent_by
from transom.overview.lines import lines_of
from transom.overview.search import search
from transom.overview.sight import Wanted, sight_of, window_at
from transom.overview.texts import terms_of
from transom.overview.titles import Titles
from transom.store.archive_queries import count_unarchived
from transom.store.database import StoreFailure
from transom.store.forgetting import Selection
from transom.store.rows import Conversation
from transom.store.store import Store
from transom.wire.codec import Json, encode

MOST_LISTED = 200
_MOST_TERMS = 8
_LONGEST_QUERY = 200
_MOST_DIGITS = 10


class DashboardData:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._tables = store.tables
        self._titles = Titles(store.excerpts)
        store.holders.append(self._titles)

    async def deletion(self, _: Request) -> Response:
        """The value changes whenever anything is forgotten, so that an open page can drop what it holds."""
        return json_response({"deletion": await self._tables.last_deletion()})

    async def totals(self, _: Request) -> Response:
        return json_response(await documents.totals(self._tables))

    async def incidents(self, _: Request) -> Response:
        return json_response({"incidents": await self._incidents()})

    async def listing(self, request: Request) -> Response:
        tables = self._tables
        terms = terms_of(_query(request))
        if len(terms) > _MOST_TERMS:
            raise invalid(f"A search may have {_MOST_TERMS} words at most. Put a phrase in quotes.", "q")
        if terms:
            found, unsearched = await search(tables, terms, self._store.excerpts.all(), MOST_LISTED + 1)
        else:
            found, unsearched = await tables.queries.conversations(MOST_LISTED + 1), False
        rows = await documents.listing(tables, await lines_of(tables.queries, found[:MOST_LISTED]), self._titles)
        listing = {"conversations": rows, "more": len(found) > MOST_LISTED, "unsearched": unsearched}
        return json_response(listing | {"without_text": await count_unarchived(tables.database) if terms else None})

    async def detail(self, request: Request) -> Response:
        """A page that already has the conversation's number of `requests` does not get its course again."""
        conversation = await self._named(request)
        detail = await documents.heading(self._tables, conversation, self._titles)
        detail["incidents"] = await self._incidents(conversation.id)
        if request.query_params.get("requests") != str(conversation.requests):
            detail |= await asyncio.to_thread(documents.course, await documents.story_of(self._tables, conversation))
        return json_response(detail)

    async def window(self, request: Request) -> Response:
        conversation = await self._named(request)
        story = await documents.story_of(self._tables, conversation)
        outlines = await documents.outlines_of(self._tables, conversation)
        number = _number(request.path_params["number"]) or 0
        passages = await passages_in(self._tables, conversation, story.turns_in(number))
        passages.update(self._store.excerpts.get(conversation.id).passages.items())
        contents = await asyncio.to_thread(story.contents, number, outlines, passages)
        if contents is None:
            raise Problem(404, "no_such_window", "The conversation's main line has no such window.")
        return json_response(contents)

    async def request(self, request: Request) -> Response:
        given = request.query_params
        wanted = Wanted(_query(request), given.get("fate", ""), _number(given.get("before", "")))
        conversation = await self._named(request)
        story = await documents.story_of(self._tables, conversation)
        line = story.line_to(_number(request.path_params["number"]) or 0)
        if not line:
            raise Problem(404, "no_such_request", "The conversation's main line has no such request.")
        sent = await asyncio.to_thread(sent_by, line, await documents.outlines_of(self._tables, conversation))
        if sent is None:
            raise Problem(404, "not_recorded", "This request is from before Transom recorded which messages it had.")
        window = window_at(line)
        texts = await texts_for(self._tables, conversation, line[-1], sent, window.turns if window else ())
        return json_response(await asyncio.to_thread(sight_of, line, sent, window, texts, wanted))

    async def forget(self, request: Request) -> Response:
        """Another site cannot make a browser send a DELETE with its cookie, so this needs no token of its own."""
        conversation = await self._named(request)
        try:
            return json_response({"forgotten": await self._store.forget(Selection(conversation=conversation.id))})
        except StoreFailure as error:
            message = f"The store could not finish forgetting it: {error}. Try `transom forget {conversation.id[:8]}`."
            raise Problem(503, "store_failing", message) from None

    async def _incidents(self, conversation: str = "") -> list[Json]:
        rows = await self._tables.queries.incidents(conversation)
        messages = await self._store.error_messages.of(self._tables.database, [row.incident for row in rows])
        return [one | {"messages": said} for one, said in zip(documents.incidents(rows), messages, strict=True)]

    async def _named(self, request: Request) -> Conversation:
        found = await self._tables.queries.conversations(2, prefix=request.path_params["id"].lower())
        if len(found) > 1:
            raise Problem(404, "no_such_conversation", "Several conversations have an id that begins so.")
        if not found:
            message = "There is no such conversation. It may have expired, or been forgotten."
            raise Problem(404, "no_such_conversation", message)
        return found[0]


def json_response(value: object, status: int = 200) -> Response:
    return Response(encode(value), status, media_type="application/json")


def _query(request: Request) -> str:
    query = request.query_params.get("q", "")
    if len(query) > _LONGEST_QUERY:
        raise invalid(f"A search may have {_LONGEST_QUERY} characters at most.", "q")
    return query


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) <= _MOST_DIGITS else None
