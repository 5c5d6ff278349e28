"""What `transom doctor` checks before it turns to one model."""

from collections.abc import AsyncIterator, Iterator, Mapping
from difflib import get_close_matches
from urllib.parse import urlsplit

from transom.cli.stored import describe_store
from transom.cli.terminal import counted
from transom.cli.trial import KEY_FIX, Finding, try_model
from transom.config.routes import Route
from transom.config.schema import DEFAULT_UPSTREAM
from transom.config.sources import Settings, read_secret, variables
from transom.engine.transom import meter_for
from transom.errors import Problem, SetupError
from transom.server.guards import Guards, check_exposure
from transom.server.observer import open_tracing
from transom.upstream.backend import Headers, fetch_json
from transom.upstream.defaults import OPENAI, PROVIDERS, Provider, provider_for
from transom.upstream.http import Http, is_loopback
from transom.upstream.router import Router
from transom.wire.codec import as_object, as_text, objects

_LIST_SECONDS = 15
_MOST_NAMED = 8


async def examine(
    settings: Settings, environment: Mapping[str, str], model: str | None, api: str, key_env: str | None
) -> AsyncIterator[Finding]:
    for finding in _config(settings, environment):
        yield finding
    yield await _store(settings)
    try:
        router = Router(settings, environment)
        meter_for(router.target(model or "").route.settings.tokenizer)
        given = read_secret(key_env, "--key-env", environment) if key_env else None
    except SetupError as error:
        yield Finding("fail", "upstream", str(error))
        return

    is_translated = bool(model and router.target(model).route.settings.litellm)
    provider = OPENAI if is_translated else provider_for(f"/{api}", [])

    def headers(upstream: str) -> Headers:
        """A key goes only to the upstream that it is meant for."""
        host = urlsplit(router.server(upstream, provider).base_url).hostname
        usual = next((_own_key(one, environment) for one in PROVIDERS if urlsplit(one.url).hostname == host), None)
        meant = upstream == (router.target(model).route.upstream if model else DEFAULT_UPSTREAM)
        key = given if given and meant else usual
        if api == "messages":
            return [("anthropic-version", "2023-06-01"), *([("x-api-key", key)] if key else [])]
        return [("authorization", f"Bearer {key}")] if key else []

    try:
        listed: list[str] = []
        for name in _upstreams_to_ask(settings, router, model):
            finding, models = await _upstream(router.server(name, provider), headers(name))
            yield finding
            listed += models
            if finding.verdict == "fail" and model:
                return
        if model is None and len(listed) != 1:
            names = [*(name for name in settings.config.models if "*" not in name), *listed][:_MOST_NAMED]
            fix = f"Name one with --model{', such as ' + ', '.join(names) if names else ''}."
            yield Finding("warn", "model", "No model's window or tools were checked.", fix)
            return
        chosen = model or listed[0]
        target = router.target(chosen, provider)
        yield _model(target.route, listed)
        async for finding in try_model(settings.config, target, chosen, api, headers(target.route.upstream)):
            yield finding
    finally:
        await router.close()


def _own_key(provider: Provider, environment: Mapping[str, str]) -> str | None:
    """Beside a base URL of another server, the provider's usual variable holds that server's key."""
    base = urlsplit(environment.get(provider.key_env.replace("API_KEY", "BASE_URL")) or provider.url).hostname or ""
    is_its_own = base == urlsplit(provider.url).hostname or is_loopback(base)
    return environment.get(provider.key_env, "").strip() if is_its_own else None


def _config(settings: Settings, environment: Mapping[str, str]) -> Iterator[Finding]:
    try:
        check_exposure(settings.config)
        Guards(settings.config, environment)
        if tracing := open_tracing(settings.config):
            tracing.close()
    except SetupError as error:
        yield Finding("fail", "config", str(error))
    else:
        sources = [str(settings.file or "defaults"), *settings.overrides.values()]
        yield Finding("ok", "config", ", ".join(sources))
    known = ["TRANSOM_CONFIG", *variables()]
    for name in sorted(name for name in environment if name.startswith("TRANSOM_") and name not in known):
        if close := get_close_matches(name, known, 1, cutoff=0.8):
            yield Finding("warn", "config", f"{name} is not a setting, and is ignored.", f"Did you mean {close[0]}?")


async def _store(settings: Settings) -> Finding:
    try:
        return Finding("ok", "store", await describe_store(settings.config.store))
    except SetupError as error:
        return Finding("fail", "store", str(error))


def _upstreams_to_ask(settings: Settings, router: Router, model: str | None) -> list[str]:
    if model is None:
        return settings.config.listed_upstreams
    target = router.target(model)
    return [target.route.upstream] if target.server else []


async def _upstream(server: Http, headers: Headers) -> tuple[Finding, list[str]]:
    url, fix = server.base_url, "Check that the server runs, and that --upstream is its address."
    try:
        status, listing = await fetch_json(server.send("GET", "/models", headers, []), _LIST_SECONDS)
    except Problem as problem:
        return Finding("fail", "upstream", problem.message, fix), []
    except TimeoutError:
        return Finding("fail", "upstream", f"{url} did not answer in {_LIST_SECONDS} seconds.", fix), []
    if status == 401:
        return Finding("fail", "upstream", f"{url} wants a key, or refuses this one (401).", KEY_FIX), []
    models = [as_text(entry.get("id")) for entry in objects(as_object(listing).get("data"))]
    if not models:
        fix = "If requests fail too, check the URL's path, and that the server has a model."
        return Finding("warn", "upstream", f"{url}/models lists no model (status {status}).", fix), []
    return Finding("ok", "upstream", f"{url} lists {counted(len(models), 'model')}."), models


def _model(route: Route, listed: list[str]) -> Finding:
    # Ollama lists each name with its tag, which a request may leave out.
    if not listed or route.model in listed or f"{route.model}:latest" in listed:
        return Finding("ok", "model", route.model)
    names = get_close_matches(route.model, listed, _MOST_NAMED, cutoff=0)
    return Finding("warn", "model", f"The upstream does not list {route.model}.", f"It lists {', '.join(names)}.")
