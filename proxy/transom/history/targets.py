"""What a tool call touched: a file, an address or a command."""

import json
from typing import Any

from transom.history.items import Call

TARGET_CHARACTERS = 200
# These are the arguments that say what a call touched, best first.
_TARGETS = ("file_path", "filePath", "absolute_path", "path", "filename", "file", "url", "command", "cmd")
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
    named = next((given[name] for name in _TARGETS if given.get(name)), None)
    if named and isinstance(pattern := given.get("pattern") or given.get("query"), str):
        named = f"{pattern} in {named}"
    if isinstance(named, list):
        named = " ".join(map(str, named))
    text = named if isinstance(named, str) else call.arguments
    return one_short_line(text.encode(errors="replace").decode())


def one_short_line(text: str) -> str:
    """A command often begins with a `cd`, so its end says more than its middle."""
    half = TARGET_CHARACTERS // 2
    if len(text) > TARGET_CHARACTERS:
        text = f"{text[:half]} … {text[-half:]}"
    return " ".join(text.split())
