"""The dashboard at `/ui`: a page from the package, and the two JSON routes that it polls."""

import hmac
from collections.abc import Callable, Coroutine
from functools import partial
from importlib.resources import files
from typing import Any

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Route

from transom.errors import Problem, invalid
from transom.history.steps import Step, fold
from transom.server.guards import Guards, key_digest
from transom.server.token import dashboard_token
from transom.store.database import StoreFailure
from transom.store.store import Store
from transom.store.tables import Conversation, Tables
from transom.upstream.backend import offered_keys
from transom.wire.codec import Json, encode

MOST_LISTED = 200

_ASSETS = {
    "/ui": ("index.html", "text/html"),
    "/ui/style.css": ("style.css", "text/css"),
    "/ui/icon.svg": ("icon.svg", "image/svg+xml"),
    **{f"/ui/{name}.js": (f"{name}.js", "text/javascript") for name in ("app", "chart", "detail", "list", "text")},
}
# With Trusted Types and no policy, the browser itself refuses to read any string as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}

_Page = Callable[[Request], Coroutine[Any, Any, Response]]


def dashboard_routes(store: Store) -> list[BaseRoute]:
    token = dashboard_token(store.tables)
    # A browser shares cookies between ports, so each store's has a name of its own.
    cookie = f"transom-{key_digest(token)[:8]}"

    def guarded(page: _Page) -> _Page:
        async def endpoint(request: Request) -> Response:
            guards: Guards = request.state.guards
            if guards.has_keys:
                guards.check_admin(request.state.headers)
            else:
                _check_token(request, token, cookie)
                if "token" in request.query_params and request.scope["path"] in ("/ui", "/ui/"):
                    return _signed_in(request, token, cookie)
            try:
                response = await store.run(page(request))
            except StoreFailure as error:
                raise Problem(503, "store_failing", f"The store cannot be read ({error}).") from None
            response.headers.update(_HEADERS)
            return response

        return endpoint

    pages: dict[str, _Page] = {
        **{path: partial(_asset, *asset) for path, asset in _ASSETS.items()},
        "/ui/": _to_page,
        "/ui/api/conversations": partial(_listing, store.tables),
        "/ui/api/conversations/{id}": partial(_detail, store.tables),
    }
    return [Route(path, guarded(page)) for path, page in pages.items()]


def _check_token(request: Request, token: str, cookie: str) -> None:
    given = request.query_params.get("token", ""), request.cookies.get(cookie, ""), *offered_keys(request.state.headers)
    if not any(hmac.compare_digest(one.encode(errors="replace"), token.encode()) for one in given):
        raise Problem(403, "token_needed", "The dashboard needs its token. Run `transom ui`, and open what it prints.")


def _signed_in(request: Request, token: str, cookie: str) -> Response:
    """Moves the token from the address bar into a cookie."""
    response = RedirectResponse("../ui" if request.scope["path"].endswith("/") else "ui", headers=_HEADERS)
    response.set_cookie(cookie, token, httponly=True, samesite="lax")
    return response


async def _asset(name: str, media_type: str, _: Request) -> Response:
    return Response((files("transom.server") / "ui" / name).read_bytes(), media_type=media_type)


async def _to_page(_: Request) -> Response:
    """Relative, like the page's own links, so that it works behind TLS and under a prefix."""
    return RedirectResponse("../ui")


async def _listing(tables: Tables, request: Request) -> Response:
    rows = await _beginning_with(tables, request.query_params.get("prefix", ""), MOST_LISTED + 1)
    return _json({"conversations": rows[:MOST_LISTED], "more": len(rows) > MOST_LISTED})


async def _detail(tables: Tables, request: Request) -> Response:
    """What has been added since the step `after`. Notes are those of the newest step, and null if there is none."""
    name, after = request.path_params["id"], request.query_params.get("after", "0")
    if not (after.isdecimal() and len(after) < 20 and int(after) < 2**63):
        raise invalid("Invalid 'after': it must be the id of a step.", "after")
    rows = await _beginning_with(tables, name, 1)
    if not rows or rows[0].id != name:
        raise Problem(404, "no_such_conversation", "There is no such conversation. It may have expired.")
    steps = await tables.steps(name, int(after))
    window = fold(await tables.line(steps[-1].id)) if steps else None
    handoffs = (part.handoff for step in steps for part in (step.window, step.turn) if part and part.handoff)
    return _json(
        {
            "conversation": rows[0],
            # A string, as it is too large for JavaScript's numbers.
            "after": str(steps[-1].id) if steps else after,
            "requests": [_request(step) for step in steps if step.reading.calls],
            "handoffs": list(dict.fromkeys(handoffs)),
            "notes": list(window.notes.items()) if window else None,
        }
    )


async def _beginning_with(tables: Tables, prefix: str, most: int) -> list[Conversation]:
    return await tables.conversations(most, prefix) if prefix.isprintable() else []


def _request(step: Step) -> Json:
    how = step.reading
    return {
        "time": (step.id >> 11) // 1000,
        "window": how.window,
        "used": how.used,
        "limit": how.limit,
        "received": how.received,
        "events": how.events,
    }


def _json(value: Json) -> Response:
    return Response(encode(value), media_type="application/json")
