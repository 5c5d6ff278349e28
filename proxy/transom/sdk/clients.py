"""`wrap`, and the HTTP client that it puts in front of a program's own."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar, Unpack, cast

from transom.config.keywords import Options
from transom.engine.transom import Transom, engine_for
from transom.sdk.calls import AsyncCall, Link, SyncCall
from transom.wire.apis import api_at

T = TypeVar("T")

_SDK_CLIENTS = {
    ("openai", "OpenAI"),
    ("openai", "AsyncOpenAI"),
    ("anthropic", "Anthropic"),
    ("anthropic", "AsyncAnthropic"),
    ("anthropic", "AnthropicBedrockMantle"),
    ("anthropic", "AsyncAnthropicBedrockMantle"),
}
_HTTP_CLIENTS = {(package, name) for package in ("httpx", "httpx2") for name in ("Client", "AsyncClient")}
_WEBSOCKET = "It uses a WebSocket, and Transom manages only HTTP."


def wrap(client: T, transom: Transom | None = None, **options: Unpack[Options]) -> T:
    """A copy of an OpenAI, Anthropic or httpx client whose conversations are endless. The two share their connections.

    It takes settings by name, or a shared `transom`.
    """
    if _base_among(_SDK_CLIENTS, client):
        return cast(T, _sdk_copy(client, engine_for(transom, dict(options))))
    if _base_among(_HTTP_CLIENTS, client):
        return cast(T, _in_front_of(client, engine_for(transom, dict(options))))
    raise TypeError(
        f"wrap takes an OpenAI, AsyncOpenAI, Anthropic, AsyncAnthropic or httpx client, not {type(client).__name__}. "
        "For a framework, wrap the client that you give it: see the recipes in docs/library.md. "
        "For any other, run `transom serve` and point the client's base URL at it."
    )


def _base_among(known: set[tuple[str, str]], client: object) -> Any:
    return next((kind for kind in type(client).__mro__ if (_package_of(kind), kind.__name__) in known), None)


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _sdk_copy(client: Any, transom: Transom, **changes: Any) -> Any:
    """Copies of the copy come through here too, since they may have other credentials or another HTTP client."""
    wrapper = _in_front_of(changes.pop("http_client", None) or client._client, transom)
    copy = type(client).copy(client, http_client=wrapper, **changes)
    wrapper.link = wrapper.link._replace(prepare=copy._prepare_request)
    copy.copy = copy.with_options = partial(_sdk_copy, copy, transom)
    copy._prepare_options = partial(_watching_for_websockets, copy._prepare_options, transom)
    return copy


def _watching_for_websockets(prepare_options: Callable[[Any], T], transom: Transom, options: Any) -> T:
    """A WebSocket does not go through the HTTP client, so this is the one place where it shows."""
    if options.url.startswith(("ws://", "wss://")):
        transom.unmanaged.announce(_WEBSOCKET)
    return prepare_options(options)


def _in_front_of(http: Any, transom: Transom) -> Any:
    http = http.link.http if isinstance(http, _Wrapper) else http
    base = _base_among(_HTTP_CLIENTS, http)
    return _wrapper_class(base)(Link(sys.modules[_package_of(base)], http, transom))


class _Wrapper:
    """It has no state of its own. Its settings and its connections are those of the client behind it."""

    call: Callable[..., AsyncCall | SyncCall]

    def __init__(self, link: Link) -> None:
        self.link = link
        # A subclass may have its own version of these.
        for name in ("build_request", "close", "aclose"):
            if hasattr(link.http, name):
                setattr(self, name, getattr(link.http, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "link").http, name)

    def __setattr__(self, name: str, value: object) -> None:
        object.__setattr__(self.link.http if name.startswith("_") else self, name, value)

    def send(self, request: Any, **options: Any) -> Any:
        place = api_at(request.url.raw_path.partition(b"?")[0].decode())
        # The SDKs do not speak Ollama's API, so for them a path that ends like it is the server's own.
        if place and place.api.at_root and self.link.prepare:
            return self.link.http.send(request, **options)
        return self.call(self.link, request, options).respond(place)


@cache
def _wrapper_class(base: Any) -> Any:
    """The SDKs run on httpx or on httpx2, and check that a client and its streams are from their own."""
    httpx: Any = sys.modules[_package_of(base)]
    bases = (AsyncCall, httpx.AsyncByteStream) if base is httpx.AsyncClient else (SyncCall, httpx.SyncByteStream)
    return type("Wrapper", (_Wrapper, base), {"call": type("Stream", bases, {})})
