"""Which settings a running server may take over."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from pydantic import BaseModel

from transom.config.schema import Config
from transom.config.sources import Settings
from transom.engine.transom import load_tokenizers
from transom.errors import SetupError
from transom.server.guards import Guards, check_exposure
from transom.upstream.router import Router

log = logging.getLogger("transom")

_REFUSED = "The settings were not reloaded, and the old ones stay in force. %s"
_FIXED = {
    "server": ("host", "port", "workers", "cache_bytes", "client_timeout", "drain_seconds", "otlp_endpoint"),
    "store": ("url", "retention_days", "timeout", "archive", "remember"),
}


class Reload(NamedTuple):
    settings: Settings
    """With the running values of those that cannot change."""
    needing_restart: list[str]
    guards: Guards
    router: Router


def prepare_reload(running: Config, read: Callable[[], Settings], environment: Mapping[str, str]) -> Reload | None:
    """Does all that can fail, and changes nothing. It blocks. If it gives None, the log says why."""
    try:
        return _checked(running, read(), environment)
    except SetupError as error:
        log.error(_REFUSED, error)
    except Exception:
        log.exception(_REFUSED, "Reading them failed inside Transom.")
    return None


def announce(reload: Reload) -> None:
    config = reload.settings.config
    log.setLevel(config.server.log_level.upper())
    if reload.needing_restart:
        log.warning("These settings take a restart, and keep their old values: %s.", ", ".join(reload.needing_restart))
    log.info("Reloaded the settings. Keys in force: %d.", len(config.keys))


def _checked(running: Config, wanted: Settings, environment: Mapping[str, str]) -> Reload:
    tables: dict[str, BaseModel] = {}
    needing_restart = []
    for name, keys in _FIXED.items():
        old, new = getattr(running, name), getattr(wanted.config, name)
        kept = {key: getattr(old, key) for key in keys if getattr(old, key) != getattr(new, key)}
        tables[name] = new.model_copy(update=kept)
        needing_restart += [f"{name}.{key}" for key in kept]
    config = wanted.config.model_copy(update=tables)
    # Also on loopback, where a front may publish the server. A file that is half written has no keys either.
    if (running.keys and not config.keys) or (running.has_client_keys and not config.has_client_keys):
        raise SetupError(
            "They would let in requests that now need a key, which takes a restart. "
            "To revoke the last key, put a new one in its place (`transom key new NAME`)."
        )
    if config.names_no_upstream and not running.names_no_upstream:
        raise SetupError(
            "They name no upstream, so requests would go to OpenAI and Anthropic, which takes a restart. "
            "Is the file whole?"
        )
    check_exposure(config)
    load_tokenizers(config)
    settings = replace(wanted, config=config)
    return Reload(settings, needing_restart, Guards(config, environment), Router(settings, environment))
