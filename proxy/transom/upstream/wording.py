"""An error's own words, without the parts of the request that it quotes.

Servers echo what they refuse. Were the echo read too, a user who pastes an error message into the chat would
decide what Transom makes of the next refusal.
"""

import json
import re
from collections.abc import Iterator

_MAX_CHARACTERS = 4_000
_MAX_DEPTH = 8

# The fields in which an error speaks. Others, such as `input` and `failed_generation`, quote.
_SPEAKING = (
    *("error", "errors", "response", "detail", "details", "metadata", "raw", "innererror", "base_resp"),
    *("code", "type", "error_type", "param", "loc", "message", "msg", "status_msg", "error_message", "title"),
)
_COUNTS = ("n_ctx", "n_prompt_tokens")

# All that follows one of these is an echo.
_ECHO = re.compile(
    r"""['"](?:input|failed_generation)['"]: |\binput_value=|\breceived messages\b|\brequest body:|\braw=|"""
    r"\bmessages: `?\[|(?<=failed to parse) input at pos|; last read:"
)
_QUOTED = re.compile(
    r"""(?P<field>\b(?:{})['"]?[:=] ?|\bb(?=')|exception\()?(?<![ac-z0-9])(?P<mark>['"`])"""
    r"(?P<text>(?:\\.|(?<=\w)'(?=\w)|(?!(?P=mark))[^\\\n])*+)(?P=mark)".format("|".join(_SPEAKING))
)


def own_words(body: bytes) -> str:
    """The error in lower case, a line for each field. Quoted names stand in backticks; quoted prose is gone."""
    text = body.decode(errors="replace")
    lines, room = [], _MAX_CHARACTERS
    for field in _fields(text, 0):
        lines.append(field[:room])
        room -= len(field) + 1
        if room <= 0:
            break
    return "\n".join(_unquoted(_ECHO.split(line.lower(), 1)[0]) for line in lines)


def _fields(value: object, depth: int) -> Iterator[str]:
    if depth > _MAX_DEPTH:
        return
    if isinstance(value, str):
        try:
            inner = json.loads(value)
        except (ValueError, RecursionError):
            yield value
        else:
            yield from _fields(inner, depth + 1)
    elif isinstance(value, list):
        for item in value[:20]:
            yield from _fields(item, depth + 1)
    elif isinstance(value, dict):
        fields = {key.lower(): item for key, item in value.items()}
        yield from (f"{key}={fields[key]}" for key in _COUNTS if isinstance(fields.get(key), int))
        for key in _SPEAKING:
            yield from _fields(fields.get(key), depth + 1)


def _unquoted(text: str) -> str:
    return _QUOTED.sub(_reduced, text)


def _reduced(quote: re.Match[str]) -> str:
    text = quote["text"]
    if quote["field"]:
        return quote["field"] + " " + _unquoted(re.sub(r"""\\(['"\\])""", r"\1", text))
    return "``" if " " in text else f"`{text}`"
