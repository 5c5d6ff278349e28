"""Reads the files in which clients keep their settings.

Each reader takes paths, the strongest first, skips those that are not files, and merges the rest. A file that cannot be
read stops the run, because it may name the provider, and the user's key would then go to another.
"""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from io import StringIO
from pathlib import Path
from typing import Any

import msgspec
from dotenv import dotenv_values

from transom.errors import SetupError

Document = dict[str, Any]

_VARIABLE = re.compile(r"\{env:(\w+)\}|\$\{(\w+)\}|\$(\w+)")
_STRING = r'("(?:[^"\\]++|\\.)*+")'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])")
_LINE = re.compile(r"\bline \d+")


def read_json(*paths: Path | None) -> Document:
    """Comments and a last comma are allowed, as several clients allow them."""
    return _read(paths, _json, "JSON")


def read_toml(*paths: Path | None) -> Document:
    return _read(paths, tomllib.loads, "TOML 1.0")


def read_yaml(*paths: Path | None) -> Document:
    return _read(paths, _yaml, "YAML")


def read_dotenv(*paths: Path | None) -> Document:
    return _read(paths, _dotenv, "text")


def parse_json(text: str, origin: str) -> Document:
    return _parse(text, _json, "JSON", origin)


def parse_assignment(text: str) -> Document:
    """Reads `a.b=value`, where the value is TOML or else plain text."""
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(text)
    key, _, value = text.partition("=")
    document: Document = {}
    put(document, key.strip().split("."), value.strip())
    return document


def first_file(*paths: Path | None) -> Path | None:
    return next((path for path in paths if path and os.path.isfile(path)), None)


def merged(*documents: Mapping[str, Any]) -> Document:
    """The first document is the strongest. Tables are merged key by key, and any other value replaces the weaker."""
    result: Document = {}
    for document in reversed(documents):
        for key, value in document.items():
            if isinstance(value, dict) and isinstance(result.get(key), dict):
                result[key] = merged(value, result[key])
            else:
                result[key] = deepcopy(value)
    return result


def dig(document: Any, *keys: str) -> Any:
    """The value under these keys, or None if the document has another shape."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def table(document: Any, *keys: str) -> Document:
    value = dig(document, *keys)
    return value if isinstance(value, dict) else {}


def tables(document: Any, *keys: str) -> list[Document]:
    """The tables in the list under these keys."""
    value = dig(document, *keys)
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


def put(document: Document, keys: Sequence[str], value: Any) -> None:
    for key in keys[:-1]:
        if not isinstance(document.get(key), dict):
            document[key] = {}
        document = document[key]
    document[keys[-1]] = value


def is_on(value: Any) -> bool:
    return str(value).lower() not in ("", "none", "0", "false")


def expanded(text: str, variables: Mapping[str, str]) -> str:
    """Clients let a setting refer to a variable. A reference to one that is not set stays as it is."""
    return _VARIABLE.sub(lambda found: variables.get(found[found.lastindex or 0], found[0]), text)


def _read(paths: Iterable[Path | None], parser: Callable[[str], Any], form: str) -> Document:
    documents = []
    for path in paths:
        if path is None or not os.path.isfile(path):
            continue
        try:
            text = path.read_text("utf-8-sig", "replace")
        except OSError as error:
            raise SetupError(f"{path} may name the provider, and cannot be read: {error.strerror}.") from None
        documents.append(_parse(text, parser, form, str(path)))
    return merged(*documents)


def _parse(text: str, parser: Callable[[str], Any], form: str, origin: str) -> Document:
    if "\0" in text:
        raise SetupError(f"{origin} may name the provider, and is not UTF-8. Save it as UTF-8.")
    try:
        return dict(parser(text))
    except (ValueError, TypeError, RecursionError, msgspec.DecodeError) as error:
        # The rest of a parser's message may quote a key.
        line = _LINE.search(str(error))
        where = f" at {line[0]}" if line else ""
        raise SetupError(f"{origin} may name the provider, and is not valid {form}{where}. Correct it.") from None


def _json(text: str) -> Any:
    without_comments = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    return json.loads(_LAST_COMMA.sub(r"\1", without_comments).rstrip() or "{}")


def _yaml(text: str) -> Any:
    return msgspec.yaml.decode(text) or {}


def _dotenv(text: str) -> Document:
    # dotenv would blank a reference to another file's variable, and the key would then go to the wrong address.
    written = dotenv_values(stream=StringIO(text), interpolate=False)
    values = {name: value or "" for name, value in written.items()}
    return {name: expanded(value, values) for name, value in values.items()}
