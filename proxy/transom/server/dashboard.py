"""The dashboard at `/ui`: a page from the package, and the JSON routes that it polls."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from importlib.resources import files
from typing import Any

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Route

from transom.errors import Problem, invalid
from transom.overview import documents
from transom.overview.lines import lines_of
from transom.overview.texts import search
from transom.server.signin import SignIn
from transom.server.token import store_mark
from transom.store.database import StoreFailure
from transom.store.rows import Conversation
from transom.store.store import Store
from transom.wire.apis import CHAT
from transom.wire.codec import encode

MOST_LISTED = 200
_MOST_WORDS, _LONGEST_QUERY = 8, 200

_SCRIPTS = ("app", "chart", "costs", "detail", "incidents", "list", "text", "windows")
_ASSETS = {
    "/ui/style.css": ("style.css", "text/css"),
    "/ui/icon.svg": ("icon.svg", "image/svg+xml"),
    **{f"/ui/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
}
# With Trusted Types and no policy, the browser itself refuses to read any string as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'self'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    # With no referrer at all, a form's Origin would be "null", and refused.
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}

_Page = Callable[[Request], Coroutine[Any, Any, Response]]


def dashboard_routes(store: Store) -> list[BaseRoute]:
    sign_in = SignIn(store.tables)

    async def guarded(page: _Page, request: Request) -> Response:
        try:
            sign_in.check(request)
        except Problem as problem:
            # A browser must not get the challenge that would make it put up a prompt of its own.
            if "text/html" in request.headers.get("accept", "") and request.scope["path"] == "/ui":
                return sign_in.form(request, problem.status)
            if "x-transom-page" in request.headers:
                return _json(CHAT.error(Problem(403, "signed_out", problem.message)), 403)
            raise
        try:
            await store.written()
            await store.attempt(store.write_reports)
            return await store.run(page(request))
        except StoreFailure as error:
            raise Problem(503, "store_failing", f"The store cannot be read ({error}).") from None

    async def front(request: Request) -> Response:
        return sign_in.from_address(request, "ui") or await _asset("index.html", "text/html", request)

    pages: dict[str, _Page] = {
        "/ui": front,
        **{path: partial(_asset, *asset) for path, asset in _ASSETS.items()},
        "/ui/api/totals": partial(_totals, store),
        "/ui/api/incidents": partial(_incidents, store),
        "/ui/api/conversations": partial(_listing, store),
        "/ui/api/conversations/{id}": partial(_detail, store),
        "/ui/api/conversations/{id}/windows/{number}": partial(_window, store),
    }
    return [
        *(_route(path, partial(guarded, page)) for path, page in pages.items()),
        _route("/ui/", _to_page),
        _route("/ui/store", partial(_which_store, store)),
        _route("/ui", sign_in.submit, "POST"),
        _route("/ui/sign-out", sign_in.leave, "POST"),
    ]


def _route(path: str, page: _Page, method: str = "GET") -> Route:
    async def endpoint(request: Request) -> Response:
        response = await page(request)
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    return Route(path, endpoint, methods=[method])


async def _asset(name: str, media_type: str, _: Request) -> Response:
    return Response((files("transom.server") / "ui" / name).read_bytes(), media_type=media_type)


async def _to_page(request: Request) -> Response:
    """Relative, like the page's own links, so that it works behind TLS and under a prefix."""
    query = request.scope["query_string"].decode("latin-1")
    return RedirectResponse(f"../ui?{query}" if query else "../ui")


async def _which_store(store: Store, _: Request) -> Response:
    return _json({"mark": store_mark(store.tables)})


async def _totals(store: Store, _: Request) -> Response:
    return _json(await documents.totals(store.tables))


async def _incidents(store: Store, _: Request) -> Response:
    return _json({"incidents": documents.incidents(await store.tables.queries.incidents())})


async def _listing(store: Store, request: Request) -> Response:
    tables, query, excerpts = store.tables, request.query_params.get("q", ""), store.excerpts.all()
    words = list(dict.fromkeys(query.replace("\0", " ").lower().split()))
    if len(query) > _LONGEST_QUERY or len(words) > _MOST_WORDS:
        raise invalid(f"A search may have {_MOST_WORDS} words and {_LONGEST_QUERY} characters at most.", "q")
    if words:
        found, unsearched = await search(tables, words, excerpts, MOST_LISTED + 1)
    else:
        found, unsearched = await tables.queries.conversations(MOST_LISTED + 1), False
    rows = await documents.listing(tables, await lines_of(tables.queries, found[:MOST_LISTED]), excerpts)
    return _json({"conversations": rows, "more": len(found) > MOST_LISTED, "unsearched": unsearched})


async def _detail(store: Store, request: Request) -> Response:
    """A page that already has the conversation's number of `requests` does not get its course again."""
    conversation = await _named(store, request)
    detail = await documents.heading(store.tables, conversation, store.excerpts.all())
    if request.query_params.get("requests") != str(conversation.requests):
        detail |= await asyncio.to_thread(documents.course, await documents.story_of(store.tables, conversation))
    return _json(detail)


async def _window(store: Store, request: Request) -> Response:
    conversation, number = await _named(store, request), request.path_params["number"]
    story, passages = await documents.story_of(store.tables, conversation), store.excerpts.get(conversation.id).passages
    if not (number.isdecimal() and len(number) < 10 and (contents := story.contents(int(number), passages))):
        raise Problem(404, "no_such_window", "The conversation's main line has no such window.")
    return _json(contents)


async def _named(store: Store, request: Request) -> Conversation:
    found = await store.tables.queries.conversations(2, prefix=request.path_params["id"].lower())
    if len(found) > 1:
        raise Problem(404, "no_such_conversation", "Several conversations have an id that begins so.")
    if not found:
        raise Problem(404, "no_such_conversation", "There is no such conversation. It may have expired.")
    return found[0]


def _json(value: object, status: int = 200) -> Response:
    return Response(encode(value), status, media_type="application/json")
