"""Resolved settings as the lines of a config file that gives them again."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import tomli_w
from pydantic import BaseModel

from transom.config.routes import catalog_of, route_for
from transom.config.sources import Settings

_SECRET_NAME = re.compile(r"key|secret|token(?!s)|pass|pwd|credential|auth|headers|^sig|^code$", re.IGNORECASE)
_WHEN_UNSET = {"context_window": "found by itself; `transom doctor` shows it"}


class TomlLine(NamedTuple):
    code: str
    comment: str = ""


def export(settings: Settings, model: str | None) -> Iterator[TomlLine]:
    config, file = settings.config, str(settings.file)

    def table(path: tuple[str, ...], values: BaseModel, unpinned: Collection[str] = ()) -> Iterator[TomlLine]:
        sources = {key: settings.overrides.get((*path, key), file) for key in values.model_fields_set}
        return _table(path, dict(values), sources, unpinned)

    catalog = catalog_of(config) if model is None else {}
    if not catalog:
        yield TomlLine("catalog = false", "what it said is below" if model is not None else file)
    yield from table(("server",), config.server)
    yield from table(("store",), config.store)
    # An upstream that was never named is left out of the merged list of models.
    yield from table(("upstream",), config.upstream, unpinned={"url"})
    for name, upstream in config.upstreams.items():
        yield from table(("upstreams", name), upstream)
    yield from table(("rollout",), config.rollout)
    for name, key in config.keys.items():
        yield from table(("keys", name), key)
    if model is not None:
        route = route_for(settings, model)
        yield from _table(("models", model), dict(route.settings), route.sources)
        return
    # Written under [budget], a default would override the catalog.
    yield from table(("budget",), config.budget, {key for entry in catalog.values() for key in entry.model_fields_set})
    for name, entry in config.models.items():
        own = _set_keys(entry, lambda key: ("budget", key) not in settings.overrides)
        yield from _table(("models", name), own, dict.fromkeys(own, file))
    for name, listed in catalog.items():
        own = _set_keys(listed, lambda _: True)
        yield from _table(("catalog", name), own, dict.fromkeys(own, "catalog" if config.catalog is None else file))


def _set_keys(values: BaseModel, wanted: Callable[[str], bool]) -> dict[str, Any]:
    return {key: value for key, value in values if key in values.model_fields_set and wanted(key)}


def _table(
    path: tuple[str, ...], values: Mapping[str, Any], sources: Mapping[str, str], unpinned: Collection[str] = ()
) -> Iterator[TomlLine]:
    yield TomlLine("")
    yield TomlLine(f"[{'.'.join(map(_key, path))}]")
    for key, value in values.items():
        if value is None:
            yield TomlLine(f"# {key}", _WHEN_UNSET.get(key, "not set"))
            continue
        shown = _without_secrets(value) if key in ("url", "otlp_endpoint", "litellm_options") else value
        code = f"{'# ' if key in unpinned and key not in sources else ''}{key} = {toml_value(shown)}"
        yield TomlLine(code, sources.get(key, "default") + ("" if shown == value else "; a secret is left out"))


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_secrets(entry) for name, entry in value.items() if not _SECRET_NAME.search(name)}
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    if not isinstance(value, str) or "://" not in value:
        return value
    address, _, query = re.sub(r"(://[^:/@]*):.*@", r"\1@", value).partition("?")
    kept = [pair for pair in query.split("&") if pair and not _SECRET_NAME.search(pair.partition("=")[0])]
    return f"{address}?{'&'.join(kept)}" if kept else address


def toml_value(value: Any) -> str:
    """On one line, which tomli-w keeps only for plain values."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_key(name)} = {toml_value(entry)}" for name, entry in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml_value, value))}]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").removesuffix("\n")


def _key(name: str) -> str:
    return tomli_w.dumps({name: 0}).removesuffix(" = 0\n")
