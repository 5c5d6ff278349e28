"""The dashboard at `/ui`: a page from the package, and who may have it. Its JSON is in `dashboard_data.py`."""

from collections.abc import Callable, Coroutine
from functools import partial
from importlib.resources import files
from typing import Any

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Route

from transom.errors import Problem
from transom.server.dashboard_data import DashboardData, json_response
from transom.server.signin import SignIn
from transom.server.token import store_mark
from transom.store.database import StoreFailure
from transom.store.store import Store
from transom.wire.apis import CHAT

_SCRIPTS = ("app", "chart", "costs", "detail", "forget", "incidents", "list", "request", "server", "text", "windows")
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
    sign_in = SignIn(store)
    data = DashboardData(store)

    async def guarded(page: _Page, request: Request) -> Response:
        try:
            if refusal := await _refusal(sign_in, request):
                return refusal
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
        "/ui/api/deletion": data.deletion,
        "/ui/api/totals": data.totals,
        "/ui/api/incidents": data.incidents,
        "/ui/api/conversations": data.listing,
        "/ui/api/conversations/{id}": data.detail,
        "/ui/api/conversations/{id}/windows/{number}": data.window,
        "/ui/api/conversations/{id}/requests/{number}": data.request,
    }
    return [
        *(_route(path, partial(guarded, page)) for path, page in pages.items()),
        _route("/ui/api/conversations/{id}", partial(guarded, data.forget), "DELETE"),
        _route("/ui/", _to_page),
        _route("/ui/store", partial(_which_store, store)),
        _route("/ui", sign_in.submit, "POST"),
        _route("/ui/sign-out", sign_in.leave, "POST"),
    ]


async def _refusal(sign_in: SignIn, request: Request) -> Response | None:
    """A browser must not get the challenge that would make it put up a prompt of its own. A script does get it."""
    try:
        await sign_in.check(request)
    except Problem as problem:
        if "text/html" in request.headers.get("accept", "") and request.scope["path"] == "/ui":
            return sign_in.form(request, problem.status)
        if "x-transom-page" in request.headers:
            return json_response(CHAT.error(Problem(403, "signed_out", problem.message)), 403)
        raise
    return None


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
    return json_response({"mark": store_mark(store.tables)})
