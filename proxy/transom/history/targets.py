"""What a tool call touched: a file, an address or a command."""

import json
import re
from collections.abc import Iterable
from typing import Any

from transom.history.items import Call, unescaped

TARGET_CHARACTERS = 200
# These are the arguments that say what a call touched, best first.
_PLACES = ("file_path", "filePath", "absolute_path", "path", "filename", "file", "url")
_COMMANDS = ("command", "cmd")
_MOST_NAMED = 12
# A patch may stand in a script's string, where each line ends in an escape.
_PATCHED_FILE = re.compile(r"\*\*\* (?:(?:Add|Update|Delete) File|Move to): ((?:\\\\|(?!\\n)[^\n\"`]){1,500})")
_SCRIPT_COMMAND = re.compile(r"""\bcmd["']?: ?(["'`])((?:\\.|(?!\1)[^\\])*+)""", re.DOTALL)
# No model writes this many values in one reply. Each would become an object many times its size.
_MOST_VALUES = 200_000


def parse_arguments(arguments: str) -> dict[str, Any] | None:
    """None if they are no JSON object, or one too deep or with too many values to parse."""
    if len(arguments) > _MOST_VALUES and sum(map(arguments.count, ",[{")) > _MOST_VALUES:
        return None
    try:
        parsed = json.loads(arguments)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def target_of(call: Call) -> str:
    given = parse_arguments(call.arguments) or {}
    place = _first_of(given, _PLACES)
    named = place or _first_of(given, _COMMANDS)
    if named and isinstance(pattern := given.get("pattern") or given.get("query"), str):
        named = f"{pattern} in {named}"
    targets = [] if place else _patched_files(call.arguments)
    if not given:
        targets += _script_commands(call.arguments)
    return _listed(targets or [named or call.arguments])


def _first_of(given: dict[str, Any], names: Iterable[str]) -> str:
    value = next((given[name] for name in names if given.get(name)), None)
    if isinstance(value, list):
        return " ".join(map(str, value))
    return value if isinstance(value, str) else ""


def _patched_files(arguments: str) -> list[str]:
    """Codex's patches come as a call's whole input, in a shell command or in a script."""
    if "*** Begin Patch" not in arguments:
        return []
    return [_unquoted(path) for path in _PATCHED_FILE.findall(arguments)]


def _script_commands(script: str) -> list[str]:
    """For some models, Codex's tools are called from JavaScript."""
    if "tools.exec_command" not in script:
        return []
    return [_unquoted(command) for _, command in _SCRIPT_COMMAND.findall(script) if "*** Begin Patch" not in command]


def _unquoted(literal: str) -> str:
    return unescaped(f"{{{literal}}}")[1:-1]


def _listed(targets: list[str]) -> str:
    distinct = list(dict.fromkeys(targets))
    # An escape in the arguments may be half of a surrogate pair.
    lines = [one_short_line(target).encode(errors="replace").decode() for target in distinct[:_MOST_NAMED]]
    if len(distinct) > _MOST_NAMED:
        lines.append(f"and {len(distinct) - _MOST_NAMED} more")
    return ", ".join(lines)


def one_short_line(text: str) -> str:
    """A command often begins with a `cd`, so its end says more than its middle."""
    half = TARGET_CHARACTERS // 2
    if len(text) > TARGET_CHARACTERS:
        text = f"{text[:half]} … {text[-half:]}"
    return " ".join(text.split())
