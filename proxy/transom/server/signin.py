"""Who may see the dashboard, and how a browser signs in and out.

A browser's cookie holds neither a key nor the token. It names one visit, and is signed with the key or the token. So it
is worth nothing once the key has left the config, the visit has expired, or the person has signed out.
"""

import hashlib
import hmac
import logging
import secrets
import time
from base64 import b64encode
from contextlib import suppress
from html import escape
from importlib.resources import files
from urllib.parse import parse_qs

from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from transom.errors import Problem
from transom.server.guards import Guards, key_digest
from transom.server.token import dashboard_token
from transom.store.database import StoreFailure
from transom.store.sign_outs import add_sign_out, has_signed_out
from transom.store.store import Store
from transom.upstream.backend import offered_keys

log = logging.getLogger("transom")

_VISIT_SECONDS = 30 * 86400
_MOST_FORM_BYTES = 8192
_WITH_KEYS = "Admin key", "The dashboard shows every tenant's conversations, so it takes a key with admin = true."
_WITH_TOKEN = "Token", "Run `transom ui` on the server, and open the address that it prints. Or paste its token here."
_WHY_NOT = {
    "admin_only": "This key is valid, but it is not an admin key. `transom key new NAME --admin` makes one.",
    "invalid_api_key": "Transom does not know this key.",
    "token_needed": "This is not the token of this server's store.",
}


class SignIn:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._token = dashboard_token(store.tables)
        # A browser shares cookies between ports, so each store's has a name of its own.
        self._cookie = f"transom-{key_digest(self._token)[:8]}"

    async def check(self, request: Request) -> None:
        """Raises Problem or StoreFailure. A script may send the key or the token as a bearer token."""
        visit = self._visit_of(request)
        if visit and not await self._store.run(has_signed_out(self._store.tables.database, visit)):
            return
        guards, headers = _guards(request), request.state.headers
        if guards.has_keys:
            guards.check_admin(headers)
        else:
            self._check_token(request.query_params.get("token", ""), *offered_keys(headers))

    def from_address(self, request: Request, page: str) -> Response | None:
        """Takes a token out of the address bar, and gives a cookie for it."""
        given = request.query_params.get("token")
        if given is None or _guards(request).has_keys:
            return None
        return self._entered(request, given, page) if _among(self._token, given) else RedirectResponse(page, 303)

    async def submit(self, request: Request) -> Response:
        guards, body = _guards(request), b""
        with suppress(ClientDisconnect):
            async for chunk in request.stream():
                if len(body := body + chunk) > _MOST_FORM_BYTES:
                    raise Problem(413, "request_too_large", "That is too long for a key.")
        secret = parse_qs(body.decode(errors="replace")).get("key", [""])[0].strip()
        try:
            guards.check_admin({"x-api-key": secret}) if guards.has_keys else self._check_token(secret)
        except Problem as problem:
            return self.form(request, 403, _WHY_NOT.get(problem.code, problem.message))
        return self._entered(request, secret, "ui")

    async def leave(self, request: Request) -> Response:
        if visit := self._visit_of(request):
            try:
                await self._store.run(add_sign_out(self._store.tables.database, visit, int(time.time())))
            except StoreFailure as error:
                log.warning("A sign-out could not be stored, so copies of its cookie still work: %s", error)
        response = RedirectResponse("../ui", 303)
        response.delete_cookie(self._cookie)
        return response

    def form(self, request: Request, status: int, why_not: str = "") -> Response:
        label, hint = _WITH_KEYS if _guards(request).has_keys else _WITH_TOKEN
        page = (files("transom.server") / "signin.html").read_text("utf-8")
        for name, text in {"label": label, "hint": hint, "why_not": why_not}.items():
            parts = escape(text).split("`")
            page = page.replace(f"${name}", "".join(f"<code>{t}</code>" if n % 2 else t for n, t in enumerate(parts)))
        style = hashlib.sha256(page.partition("<style>")[2].partition("</style>")[0].encode()).digest()
        policy = f"default-src 'none'; style-src 'sha256-{b64encode(style).decode()}'; form-action 'self'"
        return HTMLResponse(page, status, {"content-security-policy": f"{policy}; frame-ancestors 'none'"})

    def _check_token(self, *given: str) -> None:
        if not _among(self._token, *given):
            message = "The dashboard needs its token. Run `transom ui`, and open what it prints."
            raise Problem(403, "token_needed", message)

    def _visit_of(self, request: Request) -> str | None:
        """The visit that the request's cookie names, if that is genuine and has not expired."""
        guards = _guards(request)
        visit, _, signature = request.cookies.get(self._cookie, "").partition(".")
        digests = guards.admin_digests() if guards.has_keys else [key_digest(self._token)]
        is_genuine = _among(signature, *(self._signature(visit, digest) for digest in digests))
        return visit if is_genuine and int(visit.partition("-")[0]) > time.time() else None

    def _signature(self, visit: str, digest: str) -> str:
        return hmac.new(self._token.encode(), f"{visit} {digest}".encode(errors="replace"), "sha256").hexdigest()

    def _entered(self, request: Request, secret: str, page: str) -> Response:
        visit = f"{int(time.time()) + _VISIT_SECONDS}-{secrets.token_hex(12)}"
        value = f"{visit}.{self._signature(visit, key_digest(secret))}"
        response = RedirectResponse(page, 303)
        secure = request.state.headers.get("origin", "").startswith("https:")
        response.set_cookie(self._cookie, value, httponly=True, samesite="lax", secure=secure)
        return response


def _guards(request: Request) -> Guards:
    guards: Guards = request.state.guards
    return guards


def _among(secret: str, *others: str) -> bool:
    return any(hmac.compare_digest(secret.encode(errors="replace"), one.encode(errors="replace")) for one in others)
