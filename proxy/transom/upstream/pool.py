"""The upstreams of a config, and which of them serves a model."""

from collections.abc import Mapping

from transom.config.routes import route_for
from transom.config.schema import DEFAULT_UPSTREAM, Upstream
from transom.config.sources import Settings, read_secret
from transom.lru import Memo
from transom.upstream.backend import Target
from transom.upstream.http import Http, Nowhere
from transom.upstream.litellm.backend import Translated


class Pool:
    def __init__(self, settings: Settings, environment: Mapping[str, str]) -> None:
        config = settings.config
        self.config, self._settings = config, settings
        self._upstreams: dict[str, Upstream] = {DEFAULT_UPSTREAM: config.upstream, **config.upstreams}
        self.keys = {
            name: read_secret(upstream.api_key_env, f"{_table(name)}.api_key_env", environment)
            for name, upstream in self._upstreams.items()
            if upstream.api_key_env
        }
        self.servers = {name: Http(upstream, self.keys.get(name)) for name, upstream in self._upstreams.items()}
        if not config.has_default_upstream:
            self.servers[DEFAULT_UPSTREAM] = Nowhere(config.upstream, None)
        self._targets: Memo[str, Target] = Memo(1000)

    def target(self, model: str) -> Target:
        return self._targets.get(model) or self._targets.keep(model, self._resolve(model))

    async def close(self) -> None:
        for server in self.servers.values():
            await server.close()

    def _resolve(self, model: str) -> Target:
        route = route_for(self._settings, model)
        settings, server, upstream = route.settings, self.servers[route.upstream], self._upstreams[route.upstream]
        key = self.keys.get(route.upstream)
        if not settings.litellm or (settings.litellm is True and isinstance(server, Nowhere)):
            return Target(route, server, server)
        options, timeout = settings.litellm_options, upstream.idle_timeout
        if settings.litellm is True:
            return Target(route, Translated(route.model, server.base_url, key, options, timeout, True), server)
        # The default upstream's address and key are another provider's.
        url, key = (upstream.url, key) if settings.upstream else (None, None)
        return Target(route, Translated(settings.litellm, url, key, options, timeout, False), None)


def _table(name: str) -> str:
    return "upstream" if name == DEFAULT_UPSTREAM else f"upstreams.{name}"
