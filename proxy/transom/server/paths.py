"""What a request's path asks for."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from transom.upstream.http import DEPLOYMENT
from transom.wire.api import Api
from transom.wire.apis import APIS, api_at

_AZURE = re.compile(r"/openai(?:/v1)?(?=/)")
_AZURE_DEPLOYMENT = re.compile(r"(.*?)/openai/deployments/([^/]+)(?=/)")
# The first segments of OpenAI's and Anthropic's routes, by which a base URL with no `/v1` is known.
_ROUTES_UNDER_V1 = frozenset(
    {"assistants", "audio", "batches", "chat", "completions", "containers", "conversations", "embeddings", "evals"}
    | {"files", "fine_tuning", "images", "messages", "models", "moderations", "realtime", "responses", "skills"}
    | {"threads", "uploads", "vector_stores", "videos"}
)


class Address(NamedTuple):
    """A request's path, split where the client's base URL ends."""

    path: str
    """What follows the client's base URL."""
    prefix: str = ""
    """The path of that URL, with `DEPLOYMENT` in a deployment's place. It is empty for `/v1`."""
    model: str = ""
    """The deployment that the path names."""
    is_native: bool = False
    """It is a server's own route, such as Ollama's `/api/tags`, and `path` follows the server's root."""
    raw: bytes = b""
    """The whole path as the client escaped it."""

    @property
    def escaped(self) -> str:
        """`path` as it goes upstream. A `%2F` inside a segment, as in a model's name, stays one."""
        whole = quote(self.raw if self.is_native else self.raw.rstrip(b"/"), safe="/:@%")
        skipped = unquote(whole).count("/") - self.path.count("/")
        ending = "/" + whole.split("/", skipped + 1)[-1]
        return ending if unquote(ending) == self.path else quote(self.path, safe="/:@")


class ModelCall(NamedTuple):
    api: Api
    address: Address
    is_certain: bool = True
    """False where only the body tells a model call from a route that ends alike, like `/v1/threads/ID/messages`."""

    @property
    def route(self) -> str:
        """Its path, without the client's own prefix."""
        return self.address.path if self.api.at_root else f"/v1{self.address.path}"


_USUAL = {api.route: ModelCall(api, Address(path, is_native=api.at_root)) for path, api in APIS.items()}


def address_of(path: str) -> Address:
    if path.startswith("/v1/"):
        return Address(path.removeprefix("/v1").rstrip("/"))
    if named := _AZURE_DEPLOYMENT.match(path):
        return Address(path[named.end() :].rstrip("/"), f"{named[1]}/openai/deployments/{DEPLOYMENT}", named[2])
    if azure := _AZURE.match(path):
        return Address(path[azure.end() :].rstrip("/"), azure[0])
    if path[1:].partition("/")[0] in _ROUTES_UNDER_V1:
        return Address(path.rstrip("/"))
    return Address(path, is_native=True)


def model_call_at(path: str) -> ModelCall | None:
    if usual := _USUAL.get(path):
        return usual
    if not (place := api_at(path)):
        return None
    address, ending = address_of(path), path.rstrip("/").removeprefix(place.prefix)
    if place.api.at_root:
        return ModelCall(place.api, Address(ending, place.prefix, is_native=True), not place.prefix)
    if address.path == ending:
        return ModelCall(place.api, address)
    return ModelCall(place.api, Address(ending, place.prefix), is_certain=False)
