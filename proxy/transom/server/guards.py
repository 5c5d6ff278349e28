"""Who may ask, and for what."""

import hashlib
import hmac
from base64 import b64decode
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import parse_qsl, urlsplit

from transom.config.routes import matches
from transom.config.schema import CREDENTIAL, Config, Key
from transom.config.sources import read_secret
from transom.errors import Problem, SetupError
from transom.server.paths import Address
from transom.upstream.backend import key_headers, offered_keys
from transom.upstream.http import DEPLOYMENT, is_loopback
from transom.wire.request import Fields, model_in

_NAMES_A_MODEL = ("model", "models", "fallbacks")
MAX_MODEL_NAME = 512
_MAX_PATH = 4096
_MOST_REPEATS = 100
# Desktop apps and editors send these origins, and no web page can.
_APP_SCHEMES = ("app", "file", "tauri", "vscode-webview", "vscode-file")
# Nobody can register a name under these, so none leads to a web page on the internet.
_LOCAL_DOMAINS = (".localhost", ".local", ".internal")


@dataclass(frozen=True, slots=True)
class Client:
    tenant: str
    """The name of its key. Without `[keys]` it is empty, and the engine derives the tenant."""
    key: Key

    def may_use(self, model: str) -> bool:
        return self.key.models is None or any(matches(model, pattern) for pattern in self.key.models)

    def check_query(self, query: str) -> None:
        if self.key.models is not None and any(name.casefold() in _NAMES_A_MODEL for name, _ in parse_qsl(query)):
            raise Problem(403, "model_not_allowed", "This key may not name a model in the query.", "model")

    def check_models(self, fields: Fields, deployment: str = "") -> str:
        """Returns the request's model. Some servers read fields in any letter case, and some take fallbacks."""
        model = deployment or model_in(fields)
        if len(model) > MAX_MODEL_NAME:
            raise Problem(400, "invalid_request", f"Invalid 'model': it has over {MAX_MODEL_NAME} characters.", "model")
        if self.key.models is not None:
            others = [name for name in fields if name.casefold() in _NAMES_A_MODEL and name != "model"]
            if others or not self.may_use(model):
                what = f"set '{others[0]}'" if others else f"use the model '{model}'"
                raise Problem(403, "model_not_allowed", f"This key may not {what}.", "model")
        return model


_ANYONE = Client("", Key.model_construct())


def key_digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _holds_upstream_key(config: Config) -> bool:
    upstreams = [config.upstream, *config.upstreams.values()]
    return any(upstream.api_key_env or upstream.url_secrets for upstream in upstreams) or any(
        isinstance(model.litellm, str) or any(map(CREDENTIAL.search, model.litellm_options))
        for model in config.models.values()
    )


def _has_nothing_to_guard(config: Config) -> bool:
    """Whether a caller gains nothing from Transom that the upstream would not give it."""
    return not (config.keys or _holds_upstream_key(config) or config.store.remember != "off")


def check_exposure(config: Config) -> None:
    """Raises SetupError for an open relay, and for an upstream that is this server."""
    server, upstreams = config.server, [config.upstream, *config.upstreams.values()]
    if _holds_upstream_key(config) and not is_loopback(server.host) and not config.has_client_keys:
        fix = "Remove forward_keys" if config.keys else "Add a [keys] table (`transom key new NAME`)"
        raise SetupError(
            f"Transom holds an upstream key and would listen on {server.host}, so anyone could spend it. "
            f"{fix}, or listen on 127.0.0.1."
        )
    for parts in (urlsplit(upstream.url) for upstream in upstreams):
        here = parts.hostname == server.host or (parts.hostname == "localhost" and is_loopback(server.host))
        if parts.port == server.port and (here or (server.host == "0.0.0.0" and is_loopback(parts.hostname or ""))):
            raise SetupError("The upstream is Transom's own address. Set --upstream to the model server.")


class Guards:
    def __init__(self, config: Config, environment: Mapping[str, str]) -> None:
        self._names_no_upstream = config.names_no_upstream
        self._routes = tuple(route.strip("/").removeprefix("v1/") + "/" for route in config.server.passthrough_routes)
        self._loopback = is_loopback(config.server.host)
        self._origins = {origin.lower().rstrip("/") for origin in config.server.allowed_origins}
        self._hosts = {_host_name(host) for host in config.server.allowed_hosts}
        self._admits_local_apps = _has_nothing_to_guard(config)
        self._keys: dict[str, Client] = {}
        for name, key in config.keys.items():
            secret = key.sha256 or key_digest(read_secret(key.key_env or "", f"keys.{name}.key_env", environment))
            if secret in self._keys:
                raise SetupError(
                    f"keys.{name}: it is the same key as keys.{self._keys[secret].tenant}. Make a new one."
                )
            self._keys[secret] = Client(name, key)
        self.has_keys = bool(self._keys)
        """Transom's own pages need an admin key."""
        self._has_client_keys, self._key_headers = config.has_client_keys, key_headers(config)

    def check_browser(self, headers: Mapping[str, str], goes_upstream: bool = False) -> str | None:
        """A web page must not reach a local daemon. Returns the origin if it is an allowed one.

        Apps on this machine may use a local model through Transom, as they may use Ollama.
        """
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        admits_local = goes_upstream and self._admits_local_apps
        name = _host_name(host)
        is_allowed = is_loopback(name) or name in self._hosts or (admits_local and _is_local_host(name))
        if self._loopback and not is_allowed:
            raise Problem(403, "host_not_allowed", "This Host is not allowed. List it under [server] allowed_hosts.")
        if origin and (origin in self._origins or (admits_local and _is_local_origin(origin))):
            return headers["origin"]
        # A page's plain GET carries no Origin, but browsers say where it is from.
        embedded = (
            headers.get("sec-fetch-site") in ("cross-site", "same-site") and headers.get("sec-fetch-dest") != "document"
        )
        if origin.partition("://")[2] != host if origin else embedded:
            raise Problem(
                403, "origin_not_allowed", "This Origin is not allowed. List it under [server] allowed_origins."
            )
        return None

    def identify(self, headers: Mapping[str, str], query: bytes) -> Client:
        """The client of a request that may go upstream."""
        if self._has_client_keys:
            client = self._owner(headers)
            if client.key.metrics:
                raise Problem(403, "metrics_only", "This key only reads /metrics.")
            return client
        if self._keys and not self._keys.keys().isdisjoint(map(key_digest, self._possible_keys(headers, query))):
            message = (
                "This is Transom's metrics key or admin key, which never goes upstream. Send your key for the upstream."
            )
            raise Problem(403, "admin_key_not_forwarded", message)
        return _ANYONE

    def _possible_keys(self, headers: Mapping[str, str], query: bytes) -> set[str]:
        """All that could take a key upstream. A browser that has logged in sends its password on any path."""
        found = {*headers.values(), *(value for _, value in parse_qsl(query.decode("latin-1")))}
        for name in headers.keys() & self._key_headers:
            for value in map(str.strip, headers[name].split(",", _MOST_REPEATS)):
                found |= {value, value.partition(" ")[2].strip(), *_login(value)}
        return found

    def _owner(self, headers: Mapping[str, str]) -> Client:
        offered = offered_keys(headers)
        client = None
        for given in map(key_digest, offered):
            for known, owner in self._keys.items():
                if hmac.compare_digest(given, known):
                    client = owner
        if client is None:
            raise Problem(
                401,
                "invalid_api_key",
                "Transom does not know this API key." if offered else "Transom needs an API key.",
            )
        return client

    def check_admin(self, headers: Mapping[str, str], or_metrics: bool = False) -> None:
        """For a config with `[keys]`."""
        # A login is for these pages only: a browser would send it along with any request.
        login = _login(headers.get("authorization", ""))
        key = self._owner({"x-api-key": login[1]} if login else headers).key
        if not (key.admin or (or_metrics and key.metrics)):
            kinds = "metrics = true or admin = true" if or_metrics else "admin = true"
            # Only a 401 makes a browser ask again.
            raise Problem(401 if login else 403, "admin_only", f"This needs a key with {kinds}.")

    def admin_digests(self) -> list[str]:
        return [digest for digest, client in self._keys.items() if client.key.admin]

    def check_path(self, path: str) -> None:
        if "%2" in path or ("." in path and {".", ".."} & set(path.replace("\\", "/").split("/"))):
            raise Problem(400, "invalid_request", "The path must not have dot segments, or be encoded twice.")
        if not path.startswith("/") or DEPLOYMENT in path or len(path) > _MAX_PATH:
            raise Problem(400, "invalid_request", "The path is too long, or is not a path.")

    def before_named_upstream(self) -> "Guards":
        other = copy(self)
        other._names_no_upstream = False
        return other

    def allowed_prefix(self, address: Address) -> str:
        """What of the client's base URL may go upstream. Any other could take a key past its lists."""
        prefix = address.prefix
        if self._names_no_upstream and (address.is_native or (prefix and not prefix.startswith("/v1/"))):
            message = (
                "Only /v1 has a default upstream. Start Transom with --upstream and the URL of this path's server."
            )
            raise Problem(404, "upstream_not_named", message)
        if not self._has_client_keys or prefix in ("/openai", "/openai/v1"):
            return prefix
        if prefix.startswith("/v1/"):
            self.check_route("POST", Address(prefix.removeprefix("/v1") + address.path))
            return prefix
        return f"/openai/deployments/{DEPLOYMENT}" if address.model else ""

    def check_route(self, method: str, address: Address) -> None:
        """Checks a route that is to be passed through."""
        path = address.path[1:]
        if self._has_client_keys and address.is_native:
            raise Problem(403, "route_not_allowed", "With its keys, Transom passes no route outside /v1 through.")
        if not self.passes(path):
            message = f"Transom does not pass /v1/{path} through for its keys ([server] passthrough_routes)."
            raise Problem(403, "route_not_allowed", message)
        if self._has_client_keys and path.startswith("models/") and method not in ("GET", "HEAD"):
            raise Problem(403, "route_not_allowed", "Transom's keys may read models, not change them.")

    def passes(self, path: str) -> bool:
        return not self._has_client_keys or f"{path}/".startswith(self._routes)


def _login(authorization: str) -> tuple[str, ...]:
    """The name and the password of Basic authentication, or nothing."""
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return b64decode(credentials).decode().partition(":")[::2]
    return ()


def _is_local_host(name: str) -> bool:
    try:
        return ip_address(name.strip("[]")).is_private
    except ValueError:
        return name.endswith(_LOCAL_DOMAINS)


def _is_local_origin(origin: str) -> bool:
    scheme, separator, host = origin.partition("://")
    if scheme in ("http", "https"):
        name = _host_name(host)
        return is_loopback(name) or name == "0.0.0.0"
    return bool(separator) and scheme in _APP_SCHEMES


@lru_cache(64)
def _host_name(host: str) -> str:
    return host.lower() if host.endswith("]") else host.lower().rsplit(":", 1)[0]
