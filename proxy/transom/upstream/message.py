"""An error's own short message, for a person to read. It may quote the request, so it is treated as a user's text."""

import json
import re
from collections.abc import Iterable
from urllib.parse import parse_qsl

from transom.upstream.backend import Headers

_LONGEST = 300
_MOST_READ = 20_000
_MOST_NESTED = 8
# A gateway such as OpenRouter puts the provider's error under `metadata`, and a general sentence in its own `message`.
_FIELDS = ("error", "response", "metadata", "raw", "message", "detail", "msg", "base_resp", "status_msg")
# These are the well-known prefixes, also of a key that is partly masked, and any long run of letters with digits.
_LIKE_A_KEY = re.compile(r"\b(?:sk-|gsk_|xai-|hf_|AIza|Bearer )[\w.*-]{8,}|\b(?=[A-Za-z]*\d)[A-Za-z0-9]{24,}", re.ASCII)
_NAMES_A_KEY = re.compile(r"auth|key|token|secret|password|cookie", re.IGNORECASE)


def keys_in(headers: Headers, query: str) -> list[str]:
    """Whatever in a request may be a key. A scheme such as Bearer is no part of it."""
    fields = [*headers, *parse_qsl(query.removeprefix("?"))]
    return [value.strip().rpartition(" ")[2] for name, value in fields if _NAMES_A_KEY.search(name)]


def short_message(body: bytes, keys: Iterable[str]) -> str:
    """One line, with neither these keys nor anything that looks like one. It is empty if the error says nothing."""
    text = _message_in(body.decode(errors="replace"), 0)[:_MOST_READ]
    for key in sorted(filter(None, keys), key=len, reverse=True):
        # A placeholder such as "x" must not be taken out of other words.
        text = re.sub(rf"(?<![^\W_]){re.escape(key)}(?![^\W_])" if len(key) < 8 else re.escape(key), "[key]", text)
    text = _LIKE_A_KEY.sub("[key]", text)
    line = " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())
    return line if len(line) <= _LONGEST else f"{line[:_LONGEST]}…"


def _message_in(value: object, depth: int) -> str:
    if depth > _MOST_NESTED:
        return ""
    match value:
        case str():
            try:
                return _message_in(json.loads(value), depth + 1)
            except (ValueError, RecursionError):
                return value
        case [first, *_]:
            return _message_in(first, depth + 1)
        case dict():
            return next(filter(None, (_message_in(value.get(name), depth + 1) for name in _FIELDS)), "")
    return ""
