"""Reading settings: flags override `TRANSOM_*` variables, which override the file."""

import os
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from transom.config import schema
from transom.config.schema import Config
from transom.errors import SetupError
from transom.store.location import IN_MEMORY
from transom.window.settings import Budget

Location = tuple[str, ...]

TABLES: dict[str, type[BaseModel]] = {
    "server": schema.Server,
    "store": schema.Store,
    "upstream": schema.Upstream,
    "upstreams": schema.NamedUpstream,
    "budget": Budget,
    "models": schema.Model,
    "rollout": schema.Rollout,
    "keys": schema.Key,
    "catalog": Budget,
}
_IN_CODE = "Config"
_NAMED_TABLES = ("upstreams", "models", "keys", "catalog")
_FIXES = {
    "missing": "it is missing. Add it",
    "list_type": 'write a list, in square brackets: ["one", "two"]',
    "string_type": "write text, in quotes",
    "bool_parsing": "write true or false",
    "bool_type": "write true or false",
    "int_parsing": "write a whole number",
    "float_parsing": "write a number, with no unit",
}
_CODEX_NAMES = {
    "model_context_window": "context_window",
    "model_auto_compact_token_limit": "auto_compact_limit",
    "model_auto_compact_token_limit_scope": "auto_compact_limit for its total, and work_budget for body_after_prefix",
    "reminder_threshold_tokens": "reminder_threshold",
    "reminder_message_template": "reminder_template",
    "auto_compact_fallback_prompt": "fallback_prompt",
    "auto_compact_fallback_buffer_tokens": "fallback_buffer",
    "tool_output_token_limit": "tool_output_max_tokens",
    "use_history_notes_extension": "history_notes",
}
_CODEX_TABLES = ("features", "token_budget")
_LISTS = ("allowed_origins", "allowed_hosts", "passthrough_routes", "session_headers", "keep_tools")
_STORE_KEYWORDS = ("archive", "remember")
_BLANK_IS_A_VALUE = ("guidance_message", "fallback_prompt", "seed_message")


def variables() -> dict[str, Location]:
    """The `TRANSOM_*` variables. A flag has the rest of the name, in lower case."""
    names: dict[str, Location] = {"upstream": ("upstream", "url"), "store": ("store", "url")}
    names |= {key: ("store", key) for key in _STORE_KEYWORDS}
    for table in ("server", "budget"):
        names |= {key: (table, key) for key in TABLES[table].model_fields}
    short = set(names.values())
    for table in ("upstream", "store", "rollout"):
        names |= {f"{table}_{key}": (table, key) for key in TABLES[table].model_fields if (table, key) not in short}
    return {f"TRANSOM_{name.upper()}": location for name, location in names.items()}


@dataclass(frozen=True)
class Settings:
    config: Config
    file: Path | None
    overrides: Mapping[Location, str]
    """The flag or variable behind each value that has one."""
    project: str = ""
    """`transom run --remember` names its folder here, which is then the memory of every key and end user."""


def library_settings(
    config: Config | Settings | str | os.PathLike[str] | None,
    store: str | os.PathLike[str] | None,
    budget: Mapping[str, Any],
    environment: Mapping[str, str],
) -> Settings:
    """Keywords stand where flags do. A `Config` is taken as it is, whatever the environment says."""
    if isinstance(config, Settings):
        return config
    for name in budget.keys() - {*Budget.model_fields, *_STORE_KEYWORDS}:
        raise SetupError(
            f"{name}: unknown setting. {_suggest(('budget', name), ['store', 'config', *_STORE_KEYWORDS])}"
        )
    keywords = {**budget, "store": store and os.fspath(store)}
    if isinstance(config, Config):
        return _settings(config.model_dump(exclude_unset=True, warnings=False), None, keywords, {}, str)
    if not isinstance(config, str | os.PathLike | None):
        raise SetupError("config: give the path of a TOML file, or a transom.Config(...).")
    return _with_file(Path(config) if config else None, keywords, environment, str)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def load_settings(file: Path | None, flags: Mapping[str, Any], environment: Mapping[str, str]) -> Settings:
    """For a command. Its workers, the dashboard's token and the other commands all need a store that they can share."""
    settings = _with_file(file, flags, environment, _flag)
    if settings.config.store.url == IN_MEMORY:
        where = settings.overrides.get(("store", "url")) or f"{settings.file}: store.url"
        raise SetupError(f"{where}: write the path of an SQLite file, or a postgresql:// URL.")
    return settings


def _with_file(
    file: Path | None, flags: Mapping[str, Any], environment: Mapping[str, str], spell: Callable[[str], str]
) -> Settings:
    if file is None and environment.get("TRANSOM_CONFIG"):
        file = Path(environment["TRANSOM_CONFIG"])
    return _settings(_read(Path(os.path.expanduser(file))) if file else {}, file, flags, environment, spell)


def _settings(
    data: dict[str, Any],
    file: Path | None,
    flags: Mapping[str, Any],
    environment: Mapping[str, str],
    spell: Callable[[str], str],
) -> Settings:
    for theirs, ours in _CODEX_NAMES.items():
        if (variable := f"TRANSOM_{theirs.upper()}") in environment:
            raise SetupError(f"{variable}: that is Codex's name. Use TRANSOM_{ours.split()[0].upper()}.")
    overrides: dict[Location, str] = {}
    for variable, (table, key) in variables().items():
        name = variable.removeprefix("TRANSOM_").lower()
        source, value = spell(name), flags.get(name)
        if value is None:
            source, value = variable, environment.get(variable)
            if value is None or not (value or key in _BLANK_IS_A_VALUE):
                continue
            value = [entry.strip() for entry in value.split(",")] if key in _LISTS else value
        if isinstance(data.setdefault(table, {}), dict):
            data[table][key] = value
            overrides[table, key] = source
    try:
        config = Config.model_validate(data)
    except ValidationError as error:
        raise explained(error, file, overrides) from None
    if ("store", "archive") in overrides and config.store.archives and not config.store.archive:
        raise SetupError(f"{overrides['store', 'archive']}: remember needs the archive. Turn remember off too.")
    origin = file or _IN_CODE
    for name, model in config.models.items():
        if model.upstream not in (None, schema.DEFAULT_UPSTREAM, *config.upstreams):
            raise SetupError(
                f'{origin}: models."{name}".upstream: add an [upstreams.{model.upstream}] table with its url.'
            )
    if schema.DEFAULT_UPSTREAM in config.upstreams:
        raise SetupError(f"{origin}: upstreams.default: that name stands for [upstream]; choose another.")
    for name, entry in config.keys.items():
        if config.server.forward_keys and not (entry.admin or entry.metrics):
            raise SetupError(
                f"{origin}: keys.{name}: with forward_keys, anyone is let in, and only admin keys and metrics keys "
                "have a use. Remove this key, or forward_keys."
            )
    return Settings(config, file, overrides)


def read_secret(variable: str, key: str, environment: Mapping[str, str]) -> str:
    secret = environment.get(variable, "").strip()
    if not secret:
        raise SetupError(f"{key}: the variable that it names is not set. Export it, or remove the setting.")
    if not (secret.isascii() and secret.isprintable()):
        raise SetupError(f"{key}: {variable} holds a character that cannot go into a header. Set it to the key alone.")
    return secret


def _read(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SetupError(f"{file}: cannot read the config file: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"{file}: the file is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        usual = 'Text, such as "32k", needs straight quotes, and pasted lines may hold no-break spaces.'
        raise SetupError(f"{file}: not valid TOML: {error}. {usual}") from None


def explained(error: ValidationError, file: Path | None, overrides: Mapping[Location, str]) -> SetupError:
    return SetupError("\n".join(_explain(fault, file, overrides) for fault in error.errors()))


def _explain(fault: ErrorDetails, file: Path | None, overrides: Mapping[Location, str]) -> str:
    """Never with the value, which may be a key in the wrong place."""
    location = tuple(map(str, fault["loc"]))
    path = ".".join(part if part.replace("_", "").isalnum() else f'"{part}"' for part in location)
    where = overrides.get(location[:2]) or f"{file or _IN_CODE}: {path}"
    if fault["type"] == "extra_forbidden":
        return f"{where}: unknown key. {_suggest(location)}"
    if fault["type"] in ("model_type", "dict_type"):
        if file is None:
            return f"{where}: this must be a dict, with the keys of that table."
        heading = _heading(path) if len(location) == 1 else f"[{path}]"
        return f"{where}: this must be a table. Write {heading} on a line of its own, with its keys below."
    fix = _FIXES.get(fault["type"]) or fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{where}: {fix.rstrip('.')}."


def _heading(table: str) -> str:
    return f"[{table}.NAME]" if table in _NAMED_TABLES else f"[{table}]"


def _suggest(location: Location, also: Sequence[str] = ()) -> str:
    key = location[-1].lower().replace("-", "_")
    if key in _CODEX_NAMES:
        is_in_place = len(location) > 1 and issubclass(TABLES[location[0]], Budget)
        return f"That is Codex's name. Use {_CODEX_NAMES[key]}{'' if is_in_place else ', under [budget]'}."
    if key in _CODEX_TABLES:
        return "Codex's [features.token_budget] is [budget] here."
    known = [*(TABLES[location[0]] if len(location) > 1 else Config).model_fields, *also]
    if key not in known and (home := next((name for name, table in TABLES.items() if key in table.model_fields), None)):
        return f"It belongs under {_heading(home)}{' in the config' if also else ''}."
    close = get_close_matches(key, known, 1)
    if close:
        return f"Did you mean {close[0]}?"
    dotted = ' Quote a model name that has a dot: [models."gpt-4.1"].' if location[0] == "models" else ""
    return f"Remove it, or use one of: {', '.join(known)}.{dotted}"
