"""An error's own words, without the parts of the request that it quotes.

Servers echo what they refuse. Were the echo read too, a user who pastes an error message into the chat would
decide what Transom makes of the next refusal.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice

_MAX_READ = 100_000
_MAX_KEPT = 4_000
_MAX_FIELDS = 100
_MAX_DEPTH = 8

# The fields in which an error speaks. Others, such as `input` and `failed_generation`, quote.
_SPEAKING = (
    *("error", "errors", "response", "detail", "details", "metadata", "raw", "innererror", "base_resp"),
    *("code", "type", "error_type", "param", "loc", "message", "msg", "status_msg", "error_message", "title"),
)
_NUMERIC = ("n_ctx", "n_prompt_tokens", "code", "status", "status_code")

# The template's source that llama.cpp shows, and all that follows the start of an echo.
_NOT_OWN = re.compile(
    r"""in source:\n[^\n]{0,200}\n *\^|(?:['"](?:input|failed_generation)\\*['"]: |\binput_value=|\braw=|; last read:"""
    r"|\breceived messages\b|\brequest body:|\bmessages: `?\[|(?<=failed to parse) input at pos"
    r"|(?<!request )\b(?:content|text|got|received|near|value): (?=[a-z])).*",
    re.DOTALL,
)
# A gateway quotes the error that it got, after a field's name or as Python's bytes. Those quotes speak.
_FIELD = r"""['"](?:{0})['"]: ?|\b(?:{0})=|(?:error|exception)[-: (]{{1,3}}|\bb(?=')""".format("|".join(_SPEAKING))
_QUOTE = re.compile(
    rf"""(?:(?P<field>{_FIELD})|(?<!\w))(?P<mark>['"`])"""
    r"(?P<text>(?:\\.?|(?<=\w)'(?=\w)|(?!(?P=mark))[^\\])*+)(?:(?P=mark)|\Z)",
    re.DOTALL,
)


def own_words(body: bytes) -> str:
    """The error in lower case, a line for each field. Quoted names stand in backticks; quoted prose is gone."""
    lines, room = [], _MAX_READ
    for field in islice(_fields(body.decode(errors="replace"), 0), _MAX_FIELDS):
        lines.append(_unquoted(_NOT_OWN.sub("", field[:room].lower()), 0))
        room = max(room - len(field), 0)
    return "\n".join(lines)[:_MAX_KEPT]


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
        for item in value[:_MAX_FIELDS]:
            yield from _fields(item, depth + 1)
    elif isinstance(value, dict):
        fields = {key.lower(): item for key, item in value.items()}
        yield from (f"{key}={fields[key]}" for key in _NUMERIC if str(fields.get(key)).isdigit())
        for key in _SPEAKING:
            yield from _fields(fields.get(key), depth + 1)


def _unquoted(text: str, depth: int) -> str:
    def reduced(quote: re.Match[str]) -> str:
        if quote["field"] and depth < _MAX_DEPTH:
            inner = re.sub(r"""\\(['"\\])""", r"\1", quote["text"])
            return f"\n{_unquoted(inner, depth + 1)}\n"
        return f"`{quote['text']}`" if re.fullmatch(r"[!-~]{1,80}", quote["text"]) else "``"

    return _QUOTE.sub(reduced, text)
