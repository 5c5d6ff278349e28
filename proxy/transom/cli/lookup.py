"""Reads how the user has set a client up, in the notation of the client table's `run` tables.

A lookup is one or more of these, with `|` between them. The first that has a value counts.

    $NAME        a variable
    --flag       a flag's last value
    group:a.b    a key in a group of files. `*` is the provider in hand, and `?` any key
    @name        a fact, such as the root of the git repository, or else the first file of that group
    =text        that text

A group lists its sources, the strongest first:

    path         with {lookups} in it. `/.../` is every folder up to the repository's root. JSON stands for itself
    !path        the same, for a file that must be there if it is named
    -c --config  the values of that flag, each `key=value` or a path. After `as`, the paths that one may stand for
    =LOOKUP      a list of `key=value`
    @group       another group, which `unless LOOKUP` may follow
"""

import json
import re
import shutil
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from io import StringIO
from itertools import pairwise
from os.path import splitext
from pathlib import Path
from typing import Any

import msgspec
from dotenv import dotenv_values

from transom.errors import SetupError

Keys = tuple[str | int, ...]

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_VARIABLE = re.compile(r"\{env:(\w+)\}|\$\{(\w+)\}|\$(\w+)")
_STRING = r'("(?:[^"\\]++|\\.)*+")'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])")
_LINE = re.compile(r"\bline \d+")
_FORMATS = {".yaml": "YAML", ".toml": "TOML 1.0"}


class Setup:
    def __init__(
        self,
        groups: Mapping[str, Sequence[str]],
        yaml: Collection[str],
        command: Sequence[str],
        environment: Mapping[str, str],
        cwd: Path,
    ) -> None:
        self._yaml = yaml
        self._groups, self._command, self._environment, self._cwd = groups, command, environment, cwd
        self._home = Path(environment.get("HOME") or Path.home())
        self._read: dict[str, dict[str, Any]] = {}
        self._git = next((folder for folder in (cwd, *cwd.parents) if _exists(folder / ".git")), None)
        program = shutil.which(command[0], path=environment.get("PATH"))
        self.facts: dict[str, Any] = {
            "git": self._git,
            "home": cwd == self._home,
            "program": program and Path(program).resolve().parent,
        }

    def find(self, lookup: str, bound: Keys = ()) -> Any:
        found = (self._one(named(one.strip(), bound), bound) for one in lookup.split("|"))
        return next((value for value in found if value not in (None, "")), None)

    def holds(self, condition: str, bound: Keys = ()) -> bool:
        """A lookup that finds something, or with `!` before it one that does not."""
        value = self.find(condition.removeprefix("!"), bound)
        return (str(value).lower() in ("none", "0", "false")) == condition.startswith("!")

    def fill(self, template: Any, bound: Keys = ()) -> Any:
        """None if one of its {lookups} finds nothing."""
        if not isinstance(template, str):
            return template
        parts = _PLACEHOLDER.split(template)
        parts[1::2] = values = [self.find(lookup, bound) for lookup in parts[1::2]]
        if None in values:
            return None
        return deepcopy(values[0]) if parts[::2] == ["", ""] else "".join(map(str, parts))

    def expand(self, text: str) -> str:
        """Clients let a setting refer to a variable."""
        return _expanded(text, self._environment)

    def each(self, pattern: str) -> list[Keys]:
        """What the stars of `group:a.*` can stand for."""
        group, _, path = pattern.partition(":")
        return [bound for bound, _ in _walk(self.group(group), path.replace("*", "?").split("."))]

    def group(self, name: str) -> dict[str, Any]:
        if name not in self._read:
            merged: dict[str, Any] = {}
            for source in reversed(list(self._sources(name))):
                if isinstance(source, Path):
                    source = _load(source, ".yaml" if name in self._yaml else source.suffix)
                _merge(merged, source)
            self._read[name] = merged
        return self._read[name]

    def _one(self, lookup: str, bound: Keys) -> Any:
        match lookup[0]:
            case "$":
                return self._environment.get(lookup[1:])
            case "=":
                return lookup[1:]
            case "-":
                # A flag with an empty value has been given all the same.
                return next((value or " " for _, value in reversed(flag_values(self._command, lookup))), None)
            case "@" if lookup[1:] in self._groups:
                return next((one for one in self._sources(lookup[1:]) if isinstance(one, Path)), None)
            case "@":
                return self.facts[lookup[1:]]
        group, _, path = lookup.partition(":")
        return next((value for _, value in _walk(self.group(group), keys_of(path, bound))), None)

    def _sources(self, name: str) -> Iterator[Path | dict[str, Any]]:
        for entry in self._groups[name]:
            if entry.startswith("@"):
                other, _, unless = entry[1:].partition(" unless ")
                yield from () if unless and self.holds(unless) else self._sources(other)
            elif entry.startswith("-"):
                spellings, _, patterns = entry.partition(" as ")
                for _, given in reversed(flag_values(self._command, spellings)):
                    yield from [_assigned(given)] if "=" in given else self._meant(given, patterns)
            elif entry.startswith("="):
                yield from map(_assigned, reversed(listed(self.find(entry[1:]))))
            elif (text := str(self.fill(entry.removeprefix("!")) or "").strip()).startswith("{"):
                yield _parse(text, ".json", entry.strip("!{}"))
            elif text:
                if not (paths := self._paths(text)) and entry.startswith("!"):
                    raise SetupError(f"{entry.strip('!{}')}: {text} is not a file. Correct its path.")
                yield from paths

    def _meant(self, given: str, patterns: str) -> list[Path]:
        """The first that exists. In a pattern, `*` is the given path without its suffix."""
        filled = filter(None, map(self.fill, patterns.split()))
        names = [pattern.replace("*", splitext(given)[0]) for pattern in filled] or [given]
        return next(filter(None, map(self._paths, names)), [])

    def _paths(self, text: str) -> list[Path]:
        start, upward, name = text.partition("/.../")
        path = self._home / start[2:] if start == "~" or start.startswith("~/") else self._cwd / start
        folders = [path, *path.parents]
        folders = folders[: folders.index(self._git) + 1] if self._git in folders else folders
        return list(filter(_is_file, [folder / name for folder in folders] if upward else [path]))


def named(text: str, bound: Keys) -> str:
    return text.replace("{NAME}", str(bound[0]).upper()) if bound else text


def keys_of(path: str, bound: Keys) -> Keys:
    rest = iter(bound)
    return tuple(next(rest) if key == "*" else key for key in path.split("."))


def flag_values(command: Sequence[str], spellings: str) -> list[tuple[slice, str]]:
    """Each use of a flag: the arguments that it takes up, and its value."""
    found = []
    for at, argument in enumerate(command[: command.index("--")] if "--" in command else command):
        flag, joined, value = argument.partition("=")
        if flag in spellings.split() and (joined or at + 1 < len(command)):
            found.append((slice(at, at + 1), value) if joined else (slice(at, at + 2), command[at + 1]))
        elif argument[:2] in spellings.split() and argument[2:]:
            found.append((slice(at, at + 1), argument[2:]))
    return found


def listed(value: Any) -> list[str]:
    """A variable holds a list as JSON, as `[a, b]`, or as its one item."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        try:
            value = json.loads(value)
        except ValueError:
            value = [item.strip() for item in value[1:-1].split(",")]
    return [str(item) for item in (value if isinstance(value, list) else [value]) if item]


def put(document: Any, keys: Keys, value: Any) -> None:
    for key, inner in pairwise(keys):
        if isinstance(document, dict) and not isinstance(document.get(key), list if isinstance(inner, int) else dict):
            document[key] = {}
        document = document[key]
    document[keys[-1]] = value


def _walk(value: Any, keys: Sequence[str | int], bound: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if not keys:
        yield bound, value
        return
    entries = value if isinstance(value, dict) else dict(enumerate(value)) if isinstance(value, list) else {}
    for key, inner in entries.items():
        if keys[0] in ("?", key):
            yield from _walk(inner, keys[1:], (*bound, key) if keys[0] == "?" else bound)


def _merge(base: dict[str, Any], stronger: Mapping[str, Any]) -> None:
    for key, value in stronger.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            _merge(base[key], value)
        else:
            base[key] = value


def _assigned(text: str) -> dict[str, Any]:
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(text)
    key, _, value = text.partition("=")
    put(document := dict[str, Any](), tuple(key.strip().split(".")), value.strip())
    return document


def _load(path: Path, suffix: str) -> dict[str, Any]:
    try:
        return _parse(path.read_text("utf-8-sig", "replace"), suffix, str(path))
    except OSError as error:
        raise SetupError(f"{path} may name the provider, and cannot be read: {error.strerror}.") from None


def _parse(text: str, suffix: str, origin: str) -> dict[str, Any]:
    if "\0" in text:
        raise SetupError(f"{origin} may name the provider, and is not UTF-8. Save it as UTF-8.")
    try:
        if suffix == ".yaml":
            return dict(msgspec.yaml.decode(text) or {})
        if suffix == ".toml":
            return tomllib.loads(text)
        if suffix in (".json", ".jsonc") or text.lstrip().startswith("{"):
            return dict(json.loads(_LAST_COMMA.sub(r"\1", _COMMENT.sub(_uncommented, text)).rstrip() or "{}"))
    except (ValueError, TypeError, RecursionError, msgspec.DecodeError) as error:
        # The rest of a parser's message may quote a key.
        where = "".join(f" at {line}" for line in _LINE.findall(str(error))[:1])
        form = _FORMATS.get(suffix, "JSON")
        raise SetupError(f"{origin} may name the provider, and is not valid {form}{where}. Correct it.") from None
    # dotenv would blank a reference to another file's variable, and the key would then go to the wrong address.
    values = {name: value or "" for name, value in dotenv_values(stream=StringIO(text), interpolate=False).items()}
    return {name: _expanded(value, values) for name, value in values.items()}


def _expanded(text: str, variables: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda found: variables.get(found[found.lastindex or 0], found[0]), text)


def _uncommented(found: re.Match[str]) -> str:
    return found[1] or "\n" * found[0].count("\n")


def _exists(path: Path) -> bool:
    with suppress(OSError):
        return path.exists()
    return False


def _is_file(path: Path) -> bool:
    return _exists(path) and path.is_file()
