"""Text as the words that search knows.

A word is a run of letters and digits, without case or Latin accents. In a script that puts no spaces between its
words each character is a word, and a phrase of them finds a word of any length.
"""

import re
import unicodedata
from functools import cache
from itertools import pairwise

Term = tuple[bytes, ...]
"""Words that must be adjacent."""

_UNSPACED = (
    "\u0e00-\u0fff"  # Thai, Lao, Tibetan
    "\u1000-\u109f\u1780-\u17ff"  # Myanmar, Khmer
    "\u3005-\u3007\u3040-\u31ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"  # Chinese, Japanese
    "\uac00-\ud7af"  # Korean, which joins particles to its words
)
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]")
_BEYOND_ASCII = re.compile(rb"([\x80-\xff][\x80-\xff]*)")
_ASCII = bytes(ord(chr(byte).lower()) if chr(byte).isalnum() else 32 for byte in range(128)) + bytes(range(128, 256))


class _Folding(dict[int, str]):
    def __missing__(self, code: int) -> str:
        self[code] = folded = "".join(map(_fold, unicodedata.normalize("NFKC", chr(code)).casefold()))
        return folded


def _fold(char: str) -> str:
    category = unicodedata.category(char)
    if category == "So" and char >= "\u2600":  # Emoji, but not box drawing.
        return f" {char} "
    if category[0] not in "LMN" or "\ufe00" <= char <= "\ufe0f":
        return " "
    if _IS_UNSPACED.match(char):
        return f" {char} "
    if "\u0300" <= char <= "\u036f":
        return ""
    base = unicodedata.normalize("NFD", char)[0]
    return base if base.isascii() else char


@cache
def _folding() -> _Folding:
    return _Folding()


def spaced(text: str) -> bytes:
    """The text's words, with only spaces between them."""
    if not text.isascii():
        text = text.translate(_folding())
    return text.encode().translate(_ASCII)


def words(text: str) -> Term:
    return tuple(spaced(text).split())


def terms(query: str) -> list[Term]:
    """What a query asks for: its words, its paths and identifiers whole, and its unspaced characters in pairs."""
    found: list[Term] = []
    for chunk in query.split():
        run = words(chunk)
        found += [(word,) for word in run]
        found += pairwise(run) if _IS_UNSPACED.search(chunk) else [run]
    return [term for term in dict.fromkeys(found) if term]
