"""The settings for one model, merged key by key."""

import logging
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from typing import Any

from pydantic import ValidationError

from transom.config.schema import DEFAULT_UPSTREAM, Config, Model
from transom.config.sources import Settings
from transom.window.settings import Budget

log = logging.getLogger("transom")


@dataclass(frozen=True)
class Route:
    settings: Model
    model: str
    """As the upstream knows it."""
    upstream: str
    sources: Mapping[str, str]
    """Where each key that is not at its default was set."""


def matches(model: str, pattern: str) -> bool:
    return model == pattern or fnmatchcase(model.lower(), pattern.lower())


def route_for(settings: Settings, model: str) -> Route:
    config = settings.config
    tables = [(f'[models."{name}"]', config.models[name]) for name in _matching(model, config.models)]
    alias = next((table.model for _, table in reversed(tables) if table.model), model)
    catalog = catalog_of(config)
    layers: list[tuple[str, Budget]] = [(f'catalog "{name}"', catalog[name]) for name in _matching(alias, catalog)]
    values, sources = dict[str, Any](), dict[str, str]()
    for source, table in [*layers, ("[budget]", config.budget), *tables]:
        values |= {key: getattr(table, key) for key in table.model_fields_set}
        sources |= dict.fromkeys(table.model_fields_set, source)
    for (name, key), source in settings.overrides.items():
        if name == "budget":
            values[key], sources[key] = getattr(config.budget, key), source
    merged = Model.model_validate(values)
    return Route(merged, alias, merged.upstream or DEFAULT_UPSTREAM, sources)


def catalog_of(config: Config) -> dict[str, Budget]:
    return _catalog() if config.catalog is None else config.catalog


def read_catalog(text: str) -> dict[str, Budget]:
    catalog = {}
    for pattern, entry in tomllib.loads(text).items():
        try:
            catalog[pattern] = Budget.model_validate(entry)
        except ValidationError as error:
            log.warning("The catalog's entry for %s is skipped: %s", pattern, error.errors()[0]["msg"])
    return catalog


@cache
def _catalog() -> dict[str, Budget]:
    return read_catalog((files("transom") / "data/catalog.toml").read_text("utf-8"))


def _matching(model: str, patterns: Iterable[str]) -> list[str]:
    """The most specific last."""
    found = [pattern for pattern in patterns if matches(model, pattern)]
    return sorted(found, key=lambda pattern: (pattern.lower() == model.lower(), len(pattern.replace("*", ""))))
