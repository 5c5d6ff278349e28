"""Points a command at Transom, by the `run` table of its client.

Transom does not guess which provider a client will pick. Each gets an address of its own that leads only to where that
provider was, so no key can reach another. `--upstream` stands in for OpenAI and Anthropic, and for no other.
"""

import json
import re
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
from pydantic import ValidationError

from transom.cli.lookup import Keys, Setup, flag_values, keys_of, listed, named, put
from transom.cli.switch import Way
from transom.config.schema import Config, Upstream
from transom.errors import SetupError
from transom.history.clients import client_rows

_ANY_COMMAND = "transom"
_DEFAULT_PROVIDERS = ("openai", "anthropic")


class Step(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """With an `address`, it redirects a provider. Of two steps that set the same thing, the first counts."""

    set: dict[str, Any] = {}
    """From a target to its value. `{@address}` is where the provider is, and `{@url}` its address at Transom.

    A target is `$NAME`, `--flag`, `--flag:key` for `--flag key=value`, `--flag:` to add one more use of a flag, or
    `overlay:a.b`. `$NAME:key` and `$NAME:` add to a list in a variable. `unless LOOKUP` may follow a target.
    """
    when: tuple[str, ...] = ()
    """Conditions that must all hold."""
    refuse: str = ""
    """Why the client cannot be run."""
    providers: dict[str, str] = {}
    """It is done for each of these, which the client knows at these addresses."""
    each: str = ""
    """Or for each provider that the user has defined, except those in `skip`, whose APIs Transom does not manage."""
    skip: tuple[str, ...] = ()
    address: str = ""
    """The lookup for an address that the user has given."""
    needs_address: bool = False
    matching: str = ""
    """A pattern that the address must have."""
    by_header: dict[str, str] = {}
    """Where the client would send a request that has this header, if the user has given no address."""
    quiet: bool = False


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    steps: tuple[Step, ...]
    commands: tuple[str, ...] = ()
    files: dict[str, tuple[str, ...]] = {}
    yaml: tuple[str, ...] = ()
    """The groups whose files are YAML, whatever their names."""
    overlay: str = ""
    """The group that the overlay takes the place of, and so begins as. The overlay is JSON for this run only."""
    script: str = ""
    passed: dict[str, str] = {}
    """How the client is handed the overlay: as `{@json}`, as the file `{@overlay}`, or in the file `{@script}`."""
    says: str = ""
    work_budget: int | None = None
    """The default, for a client whose compaction cannot be turned off."""


def recipe_for(command: str) -> tuple[str, Recipe]:
    recipes = {name: msgspec.convert(row["run"], Recipe) for name, row in client_rows().items() if "run" in row}
    name = next((name for name, one in recipes.items() if Path(command).stem.lower() in one.commands), _ANY_COMMAND)
    return name, recipes[name]


class Launch:
    """The command as it is to be run. Files that it needs are written to `folder`."""

    def __init__(
        self, command: list[str], environment: Mapping[str, str], config: Config, address: str, folder: Path
    ) -> None:
        self.command, self.variables, self.config = list(command), dict(environment), config
        self.ways: dict[str, Way] = {}
        """By the path that leads to each."""
        self._address, self._is_named = address, "url" in config.upstream.model_fields_set
        self._client, recipe = recipe_for(command[0])
        self._setup = Setup(recipe.files, recipe.yaml, command, environment, Path.cwd())
        self._setup.facts["upstream"] = self._is_named
        self._overlay = deepcopy(self._setup.group(recipe.overlay)) if recipe.overlay else {}
        self._done: set[tuple[str, Keys]] = set()
        self._tables: dict[tuple[str, str], dict[str, Any]] = {}
        """By flag and first key, the values whose keys cannot be joined with dots, as one has a dot in it."""
        self._reached: list[str] = []
        self._missed: list[str] = []
        """The providers whose address Transom cannot use."""
        self._said = [recipe.says] if recipe.says else []

        for step in recipe.steps:
            known: list[Keys] = [(name,) for name in step.providers]
            for bound in self._setup.each(step.each) if step.each else known or [()]:
                self._take(step, bound)
        if self._missed and not self._reached:
            raise SetupError(f"Cannot run {self._client}: {self._why_missed}")
        if not self._reached:
            fix = "Give it a key or a base URL in its own config" if self._is_named else "Name it with --upstream"
            raise SetupError(f"Cannot tell which provider {self._client} would use. {fix}.")
        self._pass_tables()
        self._pass_overlay(recipe, folder)
        if recipe.work_budget and "work_budget" not in config.budget.model_fields_set:
            budget = config.budget.model_copy(update={"work_budget": recipe.work_budget})
            self.config = config.model_copy(update={"budget": budget})
            self._said.append(f"a work budget of {recipe.work_budget:,}")

    @property
    def line(self) -> str:
        who = "The command" if self._client == _ANY_COMMAND else self._client
        settings = f", with {', '.join(self._said)}" if self._said else ""
        missed = f" It goes past Transom where {self._why_missed}" if self._missed else ""
        return f"{who} reaches {', '.join(dict.fromkeys(self._reached))} through Transom{settings}.{missed}"

    @property
    def _why_missed(self) -> str:
        names = ", ".join(dict.fromkeys(self._missed))
        return f"the address of {names} is not a plain http(s) URL, free of passwords and references."

    def _take(self, step: Step, bound: Keys) -> None:
        setup = self._setup
        if set(bound) & set(step.skip) or not all(setup.holds(condition, bound) for condition in step.when):
            return
        if step.refuse:
            raise SetupError(f"Cannot run {self._client}: {step.refuse}")
        targets = {target: value for target, value in step.set.items() if (target, bound) not in self._done}
        if not targets or (step.address and not self._redirect(step, bound)):
            return
        for target, template in targets.items():
            self._done.add((target, bound))
            if (said := self._set(target, template, bound)) and not (step.address or step.quiet):
                self._said.append(said)

    def _redirect(self, step: Step, bound: Keys) -> bool:
        name = str(bound[0]) if bound else "a provider"
        given, usual = self._setup.find(step.address, bound), step.providers.get(name)
        address = self._setup.expand(str(given)) if given else usual
        is_default = usual is not None and name in _DEFAULT_PROVIDERS
        if usual and is_default and self._is_named:
            url, shown = self._address + urlsplit(usual).path, self.config.upstream.url
        elif not address or (step.needs_address and not given) or not re.search(step.matching, address):
            return False
        elif usual and is_default and address.rstrip("/") == usual:
            way = Way(None, () if given else tuple(step.by_header.items()))
            url, shown = self._open(way, usual) if way.by_header else self._address + urlsplit(usual).path, None
        elif not _is_url(address):
            self._missed += [] if step.quiet else [name]
            return False
        elif self.config.has_client_keys:
            return False
        else:
            url, shown = self._open(Way(address), address), address if given else None
        self._setup.facts |= {"address": given or usual, "url": url}
        if not step.quiet:
            self._reached.append(f"{name} at {urlsplit(shown).netloc}" if shown else name)
        return True

    def _open(self, way: Way, address: str) -> str:
        """The path ends as the provider's address does, since clients choose a dialect by what is in that."""
        if way not in self.ways.values():
            parts = urlsplit(address)
            ending = re.sub(r"[^\w./-]", "_", f"{parts.hostname}{parts.path.rstrip('/')}", flags=re.ASCII)
            self.ways[f"/via/{len(self.ways)}/{ending}"] = way
        return self._address + next(path for path, known in self.ways.items() if known == way)

    def _set(self, target: str, template: Any, bound: Keys) -> str | None:
        target, _, unless = named(target, bound).partition(" unless ")
        if (value := self._setup.fill(template, bound)) is None or (unless and self._setup.holds(unless)):
            return None
        where, keyed, path = target.partition(":")
        keys = keys_of(path, bound)
        if where == "overlay":
            put(self._overlay, keys, value)
        elif where.startswith("$") and keyed:
            items = listed(self.variables.get(where[1:])) + listed(f"{path}={value}" if path else value)
            self.variables[where[1:]] = json.dumps(items)
        elif where.startswith("$"):
            self.variables[where[1:]] = str(value)
        elif any("." in str(key) for key in keys):
            put(self._tables.setdefault((where, str(keys[0])), {}), keys[1:], value)
        else:
            self._set_flag(where, f"{'.'.join(map(str, keys))}=" if path else "", str(value), bool(keyed and not path))
        return f"{keys[-1] if path else where.lstrip('$')}={value}"

    def _set_flag(self, spellings: str, key: str, value: str, adds: bool) -> None:
        """It goes after the user's last use of the flag, which may belong to a subcommand, and replaces their value."""
        uses = flag_values(self.command, spellings)
        at = uses[-1][0].stop if uses else 1
        self.command[at:at] = [spellings.split()[0], key + value]
        for span, given in reversed(uses):
            if not adds and given.startswith(key):
                del self.command[span]

    def _pass_tables(self) -> None:
        """A table replaces what earlier flags have set in it, so it goes before those."""
        for (spellings, name), table in self._tables.items():
            uses = flag_values(self.command, spellings)
            at = next((span.start for span, given in uses if given.startswith(name)), uses[-1][0].stop if uses else 1)
            self.command[at:at] = [spellings.split()[0], f"{name}={_inline(table)}"]

    def _pass_overlay(self, recipe: Recipe, folder: Path) -> None:
        text, overlay, script = json.dumps(self._overlay, default=str), folder / "settings.json", folder / "transom.js"
        overlay.write_text(text, "utf-8")
        script.write_text(recipe.script.replace("{@json}", text), "utf-8")
        self._setup.facts |= {"json": text, "overlay": overlay, "script": script}
        for target, template in recipe.passed.items():
            self._set(target, template, ())


def _inline(value: Any) -> str:
    """As TOML writes it on one line."""
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    return "{" + ",".join(f"{_inline(key)}={_inline(inner)}" for key, inner in value.items()) + "}"


def _is_url(address: str) -> bool:
    """An address that still holds a reference, such as `{file:url}`, does not count: only the client can resolve it."""
    try:
        return bool(Upstream(url=address)) and not set(address) & set("${")
    except ValidationError:
        return False
