"""Gives each of a client's providers an address at Transom.

Transom does not guess which provider a client will pick. Each gets an address of its own that leads only to where that
provider was, so no key can reach another. `--upstream` stands in for OpenAI and Anthropic, and for no other.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from pydantic import ValidationError

from transom.config.schema import Config, Upstream
from transom.launcher.documents import expanded

OPENAI = "https://api.openai.com/v1"
ANTHROPIC = "https://api.anthropic.com"
OPENROUTER = "https://openrouter.ai/api/v1"

_DEFAULT_PROVIDERS = ("openai", "anthropic")

HeaderRoutes = tuple[tuple[str, str], ...]


class Way(NamedTuple):
    """Where the requests under one `/via/` path go."""

    url: str | None
    """The client's base URL for the provider. None stands for Transom's own upstream."""
    by_header: HeaderRoutes = ()
    """Pairs of a header's name and the URL that a request with that header goes to instead."""


class Providers:
    def __init__(self, config: Config, address: str, environment: Mapping[str, str]) -> None:
        self.has_named_upstream = "url" in config.upstream.model_fields_set
        self.ways: dict[str, Way] = {}
        """Each is under the path that leads to it."""
        self.reached: list[str] = []
        """These are the providers that go through Transom, as the first line names them."""
        self.missed: list[str] = []
        """These are the providers whose address Transom cannot use."""
        self._config = config
        self._address = address
        self._environment = environment

    def redirect(self, name: str, given: object, usual: str = "", by_header: HeaderRoutes = ()) -> str | None:
        """The URL to hand to the client, or None if the provider has to stay where it is.

        `given` is the address in the user's settings, and `usual` is the one that the client takes without it.
        `by_header` says where the client sends some requests instead of the usual address.
        """
        address = self._expand(given) or usual
        is_default = bool(usual) and name in _DEFAULT_PROVIDERS
        own_upstream = self._address + urlsplit(usual).path
        if is_default and self.has_named_upstream:
            self._note(name, self._config.upstream.url)
            return own_upstream
        if is_default and address.rstrip("/") == usual:
            self._note(name, None)
            return self._open(Way(None, by_header), usual) if by_header and not given else own_upstream
        if address and not _is_url(address):
            self.missed.append(name)
        url = self.way_to(address)
        if url:
            self._note(name, address if given else None)
        return url

    def way_to(self, given: object) -> str | None:
        """A URL that leads to this address alone. Nothing is said of it in the first line."""
        address = self._expand(given)
        # With client keys, the key in a request is Transom's own, and no other provider may get it.
        if not _is_url(address) or self._config.has_client_keys:
            return None
        return self._open(Way(address), address)

    def _expand(self, given: object) -> str:
        return expanded(str(given), self._environment) if given else ""

    def _note(self, name: str, address: str | None) -> None:
        shown = f"{name} at {urlsplit(address).netloc}" if address else name
        if shown not in self.reached:
            self.reached.append(shown)

    def _open(self, way: Way, address: str) -> str:
        """The path ends as the provider's address does, since clients choose a dialect by what is in that."""
        if way not in self.ways.values():
            parts = urlsplit(address)
            ending = re.sub(r"[^\w./-]", "_", f"{parts.hostname}{parts.path.rstrip('/')}", flags=re.ASCII)
            self.ways[f"/via/{len(self.ways)}/{ending}"] = way
        return self._address + next(path for path, known in self.ways.items() if known == way)


def _is_url(address: str) -> bool:
    """An address that still holds a reference, such as `{file:url}`, does not count: only the client can resolve it."""
    try:
        Upstream(url=address)
    except ValidationError:
        return False
    return not set(address) & set("${")
