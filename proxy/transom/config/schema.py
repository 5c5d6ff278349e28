"""Every table of the config file but `[budget]`, which `window/settings.py` owns."""

import os
import re
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from transom.config.hosts import api_path, names_an_api
from transom.store.location import default_store
from transom.window.settings import Budget, Lower, Natural, Positive, Table

DEFAULT_UPSTREAM = "default"


def _http_url(value: str) -> str:
    value = value.strip()
    try:
        parts = urlsplit(value)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in value
    except ValueError:
        valid = False
    if not valid:
        raise ValueError("write a URL that begins with http:// or https://, such as http://127.0.0.1:8080/v1")
    if parts.username is not None:
        raise ValueError("take the user name and password out of the URL, and use api_key_env")
    return parts._replace(path=parts.path.rstrip("/"), fragment="").geturl()


def _variable_name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", value, re.ASCII):
        raise ValueError("write the name of the environment variable that holds the key, not the key itself")
    return value


def _header_name(value: str) -> str:
    if not re.fullmatch(r"[\w-]{1,64}", value.strip(), re.ASCII):
        raise ValueError("write only the name of the header, such as api-key")
    return value.strip().lower()


def _store_url(value: str) -> str:
    if re.match(r"postgres(ql)?://", value, re.IGNORECASE):
        return value
    if "://" in value or not value.strip():
        raise ValueError("write the path of an SQLite file, or a postgresql:// URL")
    return os.path.expanduser(value)


def _host(value: str) -> str:
    if not re.fullmatch(r"[\w.-]+|\[?[\da-fA-F]*:[\da-fA-F]*:[\w:.%]*\]?", value.strip()):
        raise ValueError("write an address with no port and no http://, such as 127.0.0.1, or 0.0.0.0 for all")
    return value.strip()


def _digest(value: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", value):
        raise ValueError("write the 64 hex digits that `transom key new` prints, not the key itself")
    return value


def _litellm_name(value: Any) -> Any:
    if not isinstance(value, bool | str) or (isinstance(value, str) and value.lower() in ("true", "false")):
        raise ValueError("write true, or LiteLLM's name for the model; true and false go without quotes")
    return value


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("write a number")
    return value


def _catalog_switch(value: Any) -> Any:
    return None if value is True else {} if value is False else value


Number = BeforeValidator(_not_a_switch)
CREDENTIAL = re.compile(r"(key|key_id|token|secret|password|credentials)$", re.IGNORECASE)
Seconds = Annotated[float, Field(gt=0, le=1e7), Number]
VariableName = Annotated[str, AfterValidator(_variable_name)]


class Server(Table):
    host: Annotated[str, AfterValidator(_host)] = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=0, le=65535), Number] = 8787
    """The port to listen on."""
    workers: Annotated[int, Field(ge=1, le=256), Number] = 1
    """The number of server processes. Each has caches of its own."""
    max_body_bytes: Positive = 128 * 1024**2
    """A request that is larger than this, before or after decompression, gets a 413."""
    max_open_bytes: Positive | None = None
    """How many bytes of large requests one process works on at once. A request is large if it has over 1 MiB. Default:
    1/38 of the process's RAM, at most 512 MiB."""
    queue_seconds: Seconds = 30
    """How long a large request waits for space under `max_open_bytes` before it gets a 503."""
    cache_bytes: Positive = 512 * 1024**2
    """How much RAM one process may use for its caches. If you do not set it, it is at most a quarter of the RAM."""
    allowed_origins: list[str] = []
    """Web pages that may call Transom, such as `http://localhost:3000`."""
    allowed_hosts: list[str] = []
    """Host names, besides localhost, that callers may use for a Transom that listens only on this machine."""
    passthrough_routes: list[str] = ["models", "embeddings"]
    """If clients use `[keys]`, these are the only routes under `/v1` that they may call besides the model APIs."""
    forward_keys: bool = False
    """Let clients use their own provider keys although there is a `[keys]` table. That table may then hold only admin
    and metrics keys."""
    single_tenant: bool = False
    """Without `[keys]`, treat all clients as one tenant. Use it if one person's key keeps changing."""
    session_headers: list[Annotated[str, Lower]] = []
    """Headers that name a client's conversation, besides those of the known clients."""
    hold_seconds: Seconds = 15
    """How long a stream's status 200 is held back until there is output. It is also the time between heartbeats."""
    client_timeout: Seconds = 120
    """Seconds for which a client may stall in sending its request or in reading the reply."""
    drain_seconds: Seconds = 120
    """How long open requests get to finish after SIGTERM."""
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Lower] = "info"
    """How much is logged. With `warning`, there is no line for each request."""
    otlp_endpoint: Annotated[str, AfterValidator(_http_url)] | None = None
    """An OTLP/HTTP collector for spans, such as `http://127.0.0.1:4318`. It needs `transom[otel]`."""


class Store(Table):
    url: Annotated[str, AfterValidator(_store_url)] = Field(default_factory=default_store)
    """An SQLite file or a `postgresql://` URL. Default: `transom.db` in the user's state folder."""
    retention_days: Annotated[float, Field(gt=0, le=36500), Number] = 30
    """A conversation is deleted after this many days without a request."""
    timeout: Seconds = 10
    """How many seconds a request waits for the store. After that, it is served without the store."""
    archive: bool = False
    """Store the text of every message, so that the model can find what the client drops. `transom run` turns this on if
    the store is an SQLite file."""
    remember: Annotated[Literal["off", "user", "tenant"], Lower] = "off"
    """Let a conversation recall the others of the same end `user`, or of the same `tenant`. Use `tenant` only if each
    key is one person's. Both turn `archive` on."""

    @property
    def archives(self) -> bool:
        return self.archive or self.remember != "off"

    @property
    def is_remote(self) -> bool:
        return "://" in self.url


class Upstream(Table):
    url: Annotated[str, AfterValidator(_http_url)] = "https://api.openai.com/v1"
    """The model server's address. Transom adds `/v1` if the path has no version. If you name no upstream, requests on
    the Messages API go to Anthropic."""
    exact_url: bool = False
    """Use the URL exactly as it is written, without adding `/v1`."""
    api_key_env: VariableName | None = None
    """The environment variable that holds the upstream's key. Default: the client's own key is forwarded."""
    api_key_header: Annotated[str, AfterValidator(_header_name)] | None = None
    """The header that carries the key. Default: `api-key` for Azure, and otherwise a bearer token in
    `authorization`."""
    connect_timeout: Seconds = 10
    """How many seconds Transom waits for a connection."""
    idle_timeout: Seconds = 600
    """For how many seconds the upstream may send nothing."""
    total_timeout: Seconds = 3600
    """How many seconds one call may take in all."""

    @property
    def url_secrets(self) -> list[str]:
        return [value for name, value in parse_qsl(urlsplit(self.url).query) if CREDENTIAL.search(name)]

    @property
    def base_url(self) -> str:
        """What an API's path is added to. The query, which Azure needs, is left out."""
        parts = urlsplit(self.url)
        path = parts.path if self.exact_url else api_path(parts.hostname or "", self._path)
        return parts._replace(path=path, query="").geturl()

    @property
    def is_root(self) -> bool:
        """Its URL names a server and none of its APIs, so the client's own path says where a request goes."""
        return not (self.exact_url or names_an_api(self._path))

    @property
    def _path(self) -> str:
        path = re.sub(r"/(?:chat/completions|responses|messages|models)$", "", urlsplit(self.url).path)
        return re.sub(r"/V1$", "/v1", path)


class NamedUpstream(Upstream):
    url: Annotated[str, AfterValidator(_http_url)]
    """The model server."""


class Model(Budget):
    upstream: str | None = None
    """The name of the `[upstreams]` table that serves this model. Default: `[upstream]`."""
    model: str | None = None
    """The model's name at its upstream. If you set it, clients use this table's name as an alias."""
    litellm: Annotated[bool | str, BeforeValidator(_litellm_name)] = False
    """Call this model through LiteLLM. Give its name in LiteLLM, or true to translate every API to Chat Completions."""
    litellm_options: dict[str, Any] = {}
    """Further arguments for LiteLLM, such as a region."""


class Rollout(Table):
    limit_tokens: Natural | None = None
    """The most tokens that an agent and its sub-agents may spend together, as the upstream reports them."""
    id: str | None = None
    """If this is set, all requests count toward one limit, which has this name. `transom run` sets it."""


class Key(Table):
    key_env: VariableName | None = None
    """The environment variable that holds the key."""
    sha256: Annotated[str, AfterValidator(_digest), Lower] | None = None
    """The key's SHA-256 digest, in place of `key_env`. `transom key new` prints it."""
    models: list[str] | None = None
    """Patterns for the models that the key may use. Default: all models."""
    admin: bool = False
    """The key may also read `/metrics` and open the dashboard, which shows every tenant's text."""
    metrics: bool = False
    """The key may read `/metrics`, and do nothing else."""

    @model_validator(mode="after")
    def _one_source(self) -> "Key":
        if (self.key_env is None) == (self.sha256 is None):
            raise ValueError("set either key_env or sha256; `transom key new NAME` makes a key")
        if self.metrics and (self.admin or self.models is not None):
            raise ValueError("a key with metrics = true only reads /metrics; remove that, or admin and models")
        return self


class Config(Table):
    server: Server = Field(default_factory=Server)
    store: Store = Field(default_factory=Store)
    upstream: Upstream = Field(default_factory=Upstream)
    upstreams: dict[str, NamedUpstream] = {}
    budget: Budget = Field(default_factory=Budget)
    models: dict[str, Model] = {}
    rollout: Rollout = Field(default_factory=Rollout)
    keys: dict[str, Key] = {}
    catalog: Annotated[dict[str, Budget] | None, BeforeValidator(_catalog_switch)] = None
    """False ignores the catalog of models that Transom ships, and `[catalog."PATTERN"]` tables replace it."""

    @property
    def has_client_keys(self) -> bool:
        """Every request needs one of `[keys]`, and no client's key goes upstream."""
        return bool(self.keys) and not self.server.forward_keys

    @property
    def has_default_upstream(self) -> bool:
        """OpenAI and Anthropic are the defaults only while no other provider is named."""
        others = self.upstreams or any(isinstance(model.litellm, str) for model in self.models.values())
        return "url" in self.upstream.model_fields_set or not others

    @property
    def names_no_upstream(self) -> bool:
        return self.has_default_upstream and "url" not in self.upstream.model_fields_set

    @property
    def listed_upstreams(self) -> list[str]:
        return [*([DEFAULT_UPSTREAM] if self.has_default_upstream else []), *self.upstreams]
