"""The upstreams of a config, and which of them serves a model."""

from collections.abc import Mapping
from functools import partial

from transom.config.routes import route_for
from transom.config.schema import DEFAULT_UPSTREAM, Upstream
from transom.config.sources import Settings, read_secret
from transom.lru import Memo
from transom.upstream.backend import Backend, Target
from transom.upstream.defaults import OPENAI, PROVIDERS, Checked, Provider, provider_of_held_key
from transom.upstream.http import Default, Http, Nowhere
from transom.upstream.litellm.backend import Translated
from transom.upstream.litellm.library import check_version


class Router:
    """`provider` is the one that a request would go to by default. It counts only if no upstream is named."""

    def __init__(self, settings: Settings, environment: Mapping[str, str]) -> None:
        config = settings.config
        self.config, self._settings = config, settings
        if translated := next((name for name, model in config.models.items() if model.litellm), None):
            check_version(translated)
        self.has_one_upstream = not (config.upstreams or translated)
        self._upstreams: dict[str, Upstream] = {DEFAULT_UPSTREAM: config.upstream, **config.upstreams}
        self._keys = {
            name: read_secret(upstream.api_key_env, f"{_table(name)}.api_key_env", environment)
            for name, upstream in self._upstreams.items()
            if upstream.api_key_env
        }
        self._servers = {name: Http(upstream, self._keys.get(name)) for name, upstream in self._upstreams.items()}
        if not config.has_default_upstream:
            self._servers[DEFAULT_UPSTREAM] = Nowhere(config.upstream, None)
        self._defaults = {provider: self._default(provider) for provider in PROVIDERS if config.names_no_upstream}
        self._targets: Memo[tuple[str, Provider, str, bool], Target] = Memo(1000)

    def server(self, name: str, provider: Provider) -> Http:
        return self._defaults.get(provider) or self._servers[name]

    def target(self, model: str, provider: Provider = OPENAI, prefix: str = "", at_root: bool = False) -> Target:
        """`prefix` is the path of the client's base URL, unless that is `/v1`. `at_root` is the API's."""
        if known := self._targets.get(key := (model, provider, prefix, at_root)):
            return known
        target = self._resolve(model, provider)
        if at_root and isinstance(target.backend, Http):
            target = target._replace(backend=target.backend.at_root(prefix))
        elif prefix and isinstance(target.backend, Http):
            server = target.backend.under(prefix, target.route.model)
            target = target._replace(backend=server, server=server)
        resolve = partial(self.target, provider=provider, prefix=prefix, at_root=at_root)
        return self._targets.keep(key, target._replace(resolve=resolve))

    async def close(self) -> None:
        for server in (*self._servers.values(), *self._defaults.values()):
            await server.close()

    def _default(self, provider: Provider) -> Http:
        upstream, key = self.config.upstream.model_copy(update={"url": provider.url}), self._keys.get(DEFAULT_UPSTREAM)
        if key and provider_of_held_key(upstream.api_key_env or "", key) is not provider:
            # With `[keys]` the client has no key of its own to send, so the prompt would go there for nothing.
            return Nowhere(upstream, None) if self.config.has_client_keys else Default(upstream, None, provider)
        return Default(upstream, key, provider)

    def _resolve(self, model: str, provider: Provider) -> Target:
        route = route_for(self._settings, model)
        settings, upstream = route.settings, self._upstreams[route.upstream]
        # Every API becomes chat completions, which is OpenAI's.
        server = self.server(route.upstream, OPENAI if settings.litellm else provider)
        if not settings.litellm or (settings.litellm is True and isinstance(server, Nowhere)):
            return Target(route, server, server, key_header=upstream.api_key_header, replaces_key=bool(server.key))
        options, timeout = settings.litellm_options, upstream.idle_timeout
        if settings.litellm is True:
            backend: Backend = Translated(route.model, server.base_url, server.key, options, timeout, True)
            return Target(route, Checked(OPENAI, backend) if self._defaults and not server.key else backend, server)
        # The default upstream's address and key are another provider's.
        url, key = (upstream.url, server.key) if settings.upstream else (None, None)
        return Target(route, Translated(settings.litellm, url, key, options, timeout, False), None)


def _table(name: str) -> str:
    return "upstream" if name == DEFAULT_UPSTREAM else f"upstreams.{name}"
