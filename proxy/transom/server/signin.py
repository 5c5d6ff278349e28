"""Who may see the dashboard, and how a browser signs in and out.

A browser's cookie never holds a key: it holds a digest that is worth nothing once the key has left the config.
"""

import hashlib
import hmac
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
from transom.store.tables import Tables
from transom.upstream.backend import offered_keys

_MOST_FORM_BYTES = 8192
_WITH_KEYS = "Admin key", "The dashboard shows every tenant's conversations, so it takes a key with admin = true."
_WITH_TOKEN = "Token", "Run `transom ui` on the server, and open the address that it prints. Or paste its token here."
_WHY_NOT = {
    "admin_only": "This key is valid, but it is not an admin key. `transom key new NAME --admin` makes one.",
    "invalid_api_key": "Transom does not know this key.",
    "token_needed": "This is not the token of this server's store.",
}


class SignIn:
    def __init__(self, tables: Tables) -> None:
        self._token = dashboard_token(tables)
        # A browser shares cookies between ports, so each store's has a name of its own.
        self._cookie = f"transom-{key_digest(self._token)[:8]}"

    def check(self, request: Request) -> None:
        """Raises Problem. A script may send the key or the token as a bearer token."""
        guards, cookie, headers = _guards(request), request.cookies.get(self._cookie, ""), request.state.headers
        if not guards.has_keys:
            self._check_token(cookie, request.query_params.get("token", ""), *offered_keys(headers))
        elif not _among(cookie, *map(self._pass_for, guards.admin_digests())):
            guards.check_admin(headers)

    def from_address(self, request: Request, page: str) -> Response | None:
        """Moves a token that has been checked from the address bar into a cookie."""
        is_given = "token" in request.query_params and not _guards(request).has_keys
        return self._entered(request, self._token, page) if is_given else None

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
        return self._entered(request, self._pass_for(key_digest(secret)) if guards.has_keys else self._token, "ui")

    async def leave(self, _: Request) -> Response:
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

    def _pass_for(self, digest: str) -> str:
        return hmac.new(self._token.encode(), digest.encode(), "sha256").hexdigest()

    def _entered(self, request: Request, value: str, page: str) -> Response:
        response = RedirectResponse(page, 303)
        secure = request.state.headers.get("origin", "").startswith("https:")
        response.set_cookie(self._cookie, value, httponly=True, samesite="lax", secure=secure)
        return response


def _guards(request: Request) -> Guards:
    guards: Guards = request.state.guards
    return guards


def _among(secret: str, *others: str) -> bool:
    return any(hmac.compare_digest(secret.encode(errors="replace"), one.encode(errors="replace")) for one in others)
