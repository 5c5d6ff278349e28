"""Text as the words that search knows.

A word is a run of letters and digits, without case or Latin accents. In a script that puts no spaces between its
words each character is a word, so that a phrase of them finds a word of any length.
"""

import re
import unicodedata
from collections.abc import Callable
from functools import cache
from itertools import pairwise

Phrase = tuple[bytes, ...]
"""Words that must be adjacent."""

_UNSPACED = re.compile(
    "[\u0e00-\u0fff"  # Thai, Lao, Tibetan
    "\u1000-\u109f\u1780-\u17ff"  # Myanmar, Khmer
    "\u3005-\u3007\u3040-\u31ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"  # Chinese, Japanese
    "\uac00-\ud7af]"  # Korean, which joins particles to its words
)
_BEYOND_ASCII = re.compile("([^\0-\x7f][^A-Za-z]*)")
_ASCII = bytes(ord(chr(byte).lower()) if chr(byte).isalnum() else 32 for byte in range(128)) + bytes(range(128, 256))
_INFLECTED = re.compile(rb"([a-z]{3,}?)(?:ing|ed|es|e|(?<!s)s)?")
_ENDINGS = (b"", b"s", b"e", b"es", b"ed", b"ing")
_CACHED_CHARACTERS = 50_000


def spaced(text: str) -> bytes:
    """The text's words, with only spaces between them."""
    return _translated(text, _table(_as_words))


def aligned(text: str) -> str:
    """The text as its words are spelt, with every character where it was."""
    return _translated(text, _table(_as_character)).decode()


def spelling(phrase: Phrase) -> str:
    """How a phrase most likely stands in aligned text."""
    text = b" ".join(phrase).decode()
    return text.replace(" ", "") if _UNSPACED.search(text) else text


def phrases(query: str) -> list[Phrase]:
    """What a query asks for: its words, its paths and identifiers whole, and its unspaced characters in pairs."""
    found: list[Phrase] = []
    for chunk in query.split():
        run = tuple(spaced(chunk).split())
        found += [(word,) for word in run]
        found += pairwise(run) if _UNSPACED.search(chunk) else [run]
    return [phrase for phrase in dict.fromkeys(found) if phrase]


def inflections(word: bytes) -> list[bytes]:
    """The word's other regular English forms, real or not. An index of stems could not find parts of identifiers."""
    match = _INFLECTED.fullmatch(word)
    return [form for ending in _ENDINGS if (form := match[1] + ending) != word] if match else []


def _translated(text: str, table: dict[int, str]) -> bytes:
    if not text.isascii():
        # str.translate is fifty times slower than bytes.translate, so it gets only the runs that need it.
        parts = _BEYOND_ASCII.split(text)
        parts[1::2] = [run.translate(table) for run in parts[1::2]]
        text = "".join(parts)
    return text.encode().translate(_ASCII)


class _Table(dict[int, str]):
    def __init__(self, convert: Callable[[str], str]) -> None:
        self._convert = convert

    def __missing__(self, code: int) -> str:
        converted = self._convert(chr(code))
        if len(self) < _CACHED_CHARACTERS:
            self[code] = converted
        return converted


@cache
def _table(convert: Callable[[str], str]) -> _Table:
    return _Table(convert)


def _as_character(char: str) -> str:
    return _as_words(char).strip()[:1] or " "


def _as_words(char: str) -> str:
    if unicodedata.category(char) == "So":
        # Emoji are words; box drawing and signs such as ™ are not.
        return f" {char} " if char >= "\u2600" else " "
    return "".join(map(_folded, unicodedata.normalize("NFKC", char).casefold()))


def _folded(char: str) -> str:
    if "\u0300" <= char <= "\u036f":  # An accent on its own.
        return ""
    if unicodedata.category(char)[0] not in "LMN" or "\ufe00" <= char <= "\ufe0f":
        return " "
    if _UNSPACED.match(char):
        return f" {char} "
    base = unicodedata.normalize("NFD", char)[0]
    return base if base.isascii() else char
