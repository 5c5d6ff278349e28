"""The back end for servers that speak the client's API."""

import os
import re
import ssl
from collections.abc import AsyncIterator, Iterable
from contextvars import ContextVar
from copy import copy
from functools import cache, lru_cache
from ipaddress import ip_address
from typing import Any, Self
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass
from weakref import WeakSet

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from aiohttp.connector import Connection
from yarl import URL

from transom.config.hosts import is_azure, joined, root_of
from transom.config.schema import Upstream
from transom.errors import Problem, SetupError
from transom.upstream.backend import KEY_HEADERS, Body, Headers, is_event_stream, offered_keys, read_body
from transom.upstream.defaults import Provider, check_keys
from transom.wire.apis import APIS

DEPLOYMENT = "\0"
"""In the path of a client's base URL, it stands for the model's name. No path that is let in holds it."""

Upload = AsyncIterator[bytes]
"""A body that is sent on as it arrives."""

# Clients would send cookies back, and an upstream's word on origins or protocols is not Transom's.
_NOT_RELAYED = ("set-cookie", "date", "server", "alt-svc", "strict-transport-security")
_ACCOUNT_HEADERS = ("openai-organization", "openai-project")
_ERROR = re.compile(rb'"error"\s*:\s*[{"]')
# A shorter key is a placeholder, and may be an ordinary word.
_SHORTEST_SECRET = 12
_WORTH_NOT_COPYING = 256 * 1024
_REDIRECTS = (301, 302, 307, 308)
_FAILURES = (aiohttp.ClientError, TimeoutError)
_DROPPED = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError)
_reused = ContextVar("reused", default=False)


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


@cache
def _tls() -> ssl.SSLContext:
    context = ssl.create_default_context()
    for variable in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        try:
            if bundle := os.environ.get(variable):
                context.load_verify_locations(bundle)
        except OSError as error:
            raise SetupError(f"{variable}: cannot load certificates from {bundle}: {error.strerror}.") from None
    return context


class _Pieces(aiohttp.Payload):
    _autoclose = True

    def __init__(self, pieces: Body, size: int) -> None:
        super().__init__(pieces)
        self._size = size

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return b"".join(self._value).decode(encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        small: list[bytes] = []
        for piece in self._value:
            if len(piece) < _WORTH_NOT_COPYING // 4:
                small.append(piece)
            else:
                if small:
                    await writer.write(b"".join(small))
                await writer.write(piece)
                small = []
        await writer.write(b"".join(small))


class _Request(aiohttp.ClientRequest):
    def update_auto_headers(self, skip_auto_headers: Iterable[str] | None) -> None:
        """The upstream sees the client's `User-Agent` and `Accept`, or none, and is asked for no compression."""


class _Connector(aiohttp.TCPConnector):
    """Tells the calling task, in `_reused`, whether its connection has carried a request before."""

    def __init__(self, tls: ssl.SSLContext | bool) -> None:
        super().__init__(limit=0, ssl=tls)
        self._used: WeakSet[Any] = WeakSet()

    async def connect(self, *arguments: Any, **options: Any) -> Connection:
        _reused.set(False)
        connection = await super().connect(*arguments, **options)
        if (protocol := connection.protocol) in self._used:
            _reused.set(True)
        else:
            self._used.add(protocol)
        return connection


class HttpResponse:
    def __init__(self, response: aiohttp.ClientResponse, origin: str, secrets: list[bytes]) -> None:
        self._secrets = secrets
        self._response = response
        self._origin = origin
        self.status = response.status
        self.headers: Headers = []
        for raw_name, value in response.raw_headers:
            name = raw_name.decode("latin-1").lower()
            if name not in _NOT_RELAYED and not name.startswith("access-control-"):
                self.headers.append((name, value.decode("latin-1")))
        self.streamed = is_event_stream(self.headers)

    async def chunks(self) -> AsyncIterator[bytes]:
        """Some servers quote the key in their errors, and it is the operator's. A reply that holds it is left alone."""
        secrets, self._secrets = self._secrets, []
        if secrets and self.status >= 400:
            yield _without(secrets, await read_body(self))
            return
        try:
            while chunk := await self._response.content.readany():
                yield _without(secrets, chunk) if secrets and _ERROR.search(chunk) else chunk
        except _FAILURES as error:
            raise _problem(error, self._origin, "broke off its answer") from None

    def close(self) -> None:
        # An answer that has arrived whole has given its connection back already.
        if not self._response.closed:
            self._response.close()


class Http:
    """With `key`, the client's own credentials are replaced. Redirects are never followed."""

    def __init__(self, upstream: Upstream, key: str | None) -> None:
        self.base_url = upstream.base_url
        self._upstream = upstream
        self.key = key
        parts = urlsplit(upstream.url)
        self._origin, self._query, self._secure = (
            f"{parts.scheme}://{parts.netloc}",
            parts.query,
            parts.scheme == "https",
        )
        self._secrets = [one.encode() for one in (key, *upstream.url_secrets) if one and len(one) >= _SHORTEST_SECRET]
        self._prefix = str(URL(self.base_url))
        self._is_azure = is_azure(parts.hostname or "") or "/deployments/" in self.base_url
        self._leaves_azure = False
        """The client speaks Azure's form, and the call goes to an API that has neither its version nor its header."""
        proxies = {} if is_loopback(parts.hostname or "") or proxy_bypass(parts.netloc) else getproxies()
        proxy = proxies.get(parts.scheme) or proxies.get("all")
        self._proxy = f"http://{proxy}" if proxy and "://" not in proxy else proxy
        self._ssl = _tls() if self._secure else True
        self._model_calls = {self._prefix + path for path in APIS}
        self._sessions: dict[bool, aiohttp.ClientSession] = {}
        """Model calls have their own: llama.cpp closes a stream's connection, and other calls get no second try."""

    def under(self, prefix: str, model: str) -> Self:
        """This server, with the same connections, for a client whose base URL has the path `prefix`."""
        other, in_azures_form = copy(self), DEPLOYMENT in prefix or prefix == "/openai"
        path = quote(model, safe="", errors="replace").join(
            quote(part, safe="/:@") for part in prefix.split(DEPLOYMENT)
        )
        if prefix.startswith("/v1/"):
            other._prefix += path.removeprefix("/v1")
        elif self._upstream.is_root:
            other._prefix, other._is_azure = self.native_url(path), self._is_azure or in_azures_form
        else:
            other._leaves_azure = in_azures_form
        other._model_calls = {other._prefix + path for path in APIS}
        return other

    def at_root(self, prefix: str) -> Self:
        """This server, with the same connections, for an API whose path follows its root and `prefix`."""
        other = copy(self)
        other._prefix = self.native_url(quote(prefix, safe="/:@"))
        other._model_calls = {other._prefix + path for path in APIS}
        return other

    def native_url(self, path: str) -> str:
        """Where a path leads that begins at the server's root."""
        base = URL(self._prefix, encoded=True)
        return f"{base.origin()}{joined(root_of(base.raw_path.rstrip('/')), path)}"

    async def send(self, method: str, path: str, headers: Headers, body: Body) -> HttpResponse:
        return await self.call(method, self._prefix + path, headers, body)

    async def call(self, method: str, url: str, headers: Headers, body: Body | Upload) -> HttpResponse:
        is_model_call = method == "POST" and url.partition("?")[0] in self._model_calls
        if self._query or self._leaves_azure:
            url = self._with_query(url)
        if self.key or self._leaves_azure or self._upstream.api_key_header:
            headers = self._with_key(url, headers)
        for may_retry in (is_model_call, False):
            data = _payload(body)
            try:
                session = self._sessions.get(is_model_call) or self._sessions.setdefault(is_model_call, self._open())
                response = await session.request(
                    method, URL(url, encoded=True), headers=headers, data=data, allow_redirects=False, proxy=self._proxy
                )
                if response.status in _REDIRECTS and method == "POST":
                    response.close()
                    # A client that followed it would reach the upstream around Transom.
                    raise Problem(
                        502,
                        "upstream_redirects",
                        f"The upstream at {self._origin} redirects. Give Transom its final URL.",
                    )
                return HttpResponse(response, self._origin, self._secrets)
            except _DROPPED as error:
                # Servers close an idle connection just as it is used again.
                began_to_answer = not isinstance(getattr(error, "message", ""), str)
                if not (may_retry and _reused.get()) or began_to_answer:
                    raise _problem(error, self._origin, "cannot be reached") from None
            except _FAILURES as error:
                raise _problem(error, self._origin, "gave no valid answer") from None
        raise AssertionError("the second try returns or raises")

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()

    def _with_query(self, url: str) -> str:
        url, _, query = url.partition("?")
        own = self._query.split("&")
        replaced = {pair.partition("=")[0] for pair in own}
        if self._leaves_azure and "/deployments/" not in url:
            replaced.add("api-version")
        pairs = [pair for pair in query.split("&") if pair.partition("=")[0] not in replaced]
        return f"{url}?{'&'.join(filter(None, (*pairs, *own)))}".removesuffix("?")

    def _with_key(self, url: str, headers: Headers) -> Headers:
        name, given = self._upstream.api_key_header, dict(headers)
        if not (key := self.key or next(iter(offered_keys(given)), "")) or (not self.key and name in given):
            return headers
        replaced = (*KEY_HEADERS, name, *(_ACCOUNT_HEADERS if self.key else ()))
        headers = [header for header in headers if header[0] not in replaced]
        if not name and ("/messages" in url or "anthropic-version" in given):
            headers.append(("x-api-key", key))
        # Azure takes an Entra token, which is a JWT, only as a bearer token.
        name = name or ("api-key" if self._is_azure and not key.startswith("eyJ") else "authorization")
        return [*headers, (name, f"Bearer {key}" if name == "authorization" else key)]

    def _open(self) -> aiohttp.ClientSession:
        upstream = self._upstream
        session = aiohttp.ClientSession(
            connector=_Connector(self._ssl),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(
                total=upstream.total_timeout, sock_connect=upstream.connect_timeout, sock_read=upstream.idle_timeout
            ),
            request_class=_Request,
            max_line_size=65536,
            max_field_size=65536,
        )
        # aiohttp would send a GET, PUT or DELETE again by itself, and has no public switch for that.
        session._retry_connection = False
        return session


class Default(Http):
    """A provider that nobody has named, and that therefore gets no other provider's key."""

    def __init__(self, upstream: Upstream, key: str | None, provider: Provider) -> None:
        super().__init__(upstream, key)
        self._provider = provider

    async def call(self, method: str, url: str, headers: Headers, body: Body | Upload) -> HttpResponse:
        if not self.key:
            check_keys(self._provider, headers)
        return await super().call(method, url, headers, body)


class Nowhere(Http):
    """Stands for `[upstream]` where only other upstreams are named, so that a stray request does not go to OpenAI."""

    async def call(self, method: str, url: str, headers: Headers, body: Body | Upload) -> HttpResponse:
        message = "No [models] table in Transom's config routes this request, and [upstream] has no url."
        raise Problem(404, "model_not_found", message, "model")


def _payload(body: Body | Upload) -> _Pieces | Upload | bytes | None:
    if isinstance(body, AsyncIterator):
        return body
    size = sum(map(len, body))
    if size >= _WORTH_NOT_COPYING:
        return _Pieces(body, size)
    return b"".join(body) or None


def _without(secrets: list[bytes], data: bytes) -> bytes:
    for secret in secrets:
        data = data.replace(secret, b"***")
    return data


def _problem(error: Exception, origin: str, what: str) -> Problem:
    """aiohttp's own texts may hold the request's headers or a proxy's password, so they are not quoted."""
    if isinstance(error, TimeoutError):
        return Problem(504, "upstream_timeout", f"The upstream at {origin} timed out.")
    cause = type(error).__name__
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = "its certificate is not trusted; set SSL_CERT_FILE"
    elif isinstance(error, aiohttp.ClientConnectorError) and error.os_error.errno:
        number = error.os_error.errno
        cause = os.strerror(number) if number > 1 else str(error.os_error.strerror)
    return Problem(502, "upstream_unavailable", f"The upstream at {origin} {what} ({cause}).")
