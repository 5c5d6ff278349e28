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
_UNSPACED_RUN = re.compile(f"({_UNSPACED.pattern}+)")
_BEYOND_ASCII = re.compile("([^\0-\x7f][^A-Za-z]*)")
_CHINESE_MARKS = "，。、？！：“”《》"
_PLAIN_CHINESE = re.compile(f"[\u4e00-\u9fff{_CHINESE_MARKS}\0-/:-@]+")
_ASCII = bytes(ord(chr(byte).lower()) if chr(byte).isalnum() else 32 for byte in range(128)) + bytes(range(128, 256))
_INFLECTED = re.compile(rb"([a-z]{3,}?)(?:ing|ed|es|e|(?<!s)s)?")
_ENDINGS = (b"", b"s", b"e", b"es", b"ed", b"ing")
_CODE = re.compile(
    r"[a-z][A-Z]|[A-Z]{2}[a-z]{2}|\w_|_\w|[A-Za-z]\d|\d[A-Za-z]{3}|[A-Za-z]{2}(?:[./]|::)[A-Za-z]", re.ASCII
)
_GRAMMAR = b"""
    a about after again all also am an and any are as at be been before but by can could d did do does earlier for from
    had has have he her here his how i if in into is it its just ll m me my no not of on or our re s she should so some
    t than that the their them then there these they this those to us ve was we were what when where which who why will
    with would you your
"""
_CACHED_CHARACTERS = 50_000


def spaced(text: str) -> bytes:
    """The text's words, with only spaces between them."""
    return _translated(text, _run_as_words)


def aligned(text: str) -> str:
    """The text as its words are spelt, with every character where it was."""
    return _translated(text, lambda run: run.translate(_table(_as_character))).decode()


def spelling(phrase: Phrase) -> str:
    """How a phrase most likely stands in aligned text."""
    text = b" ".join(phrase).decode()
    return text.replace(" ", "") if _UNSPACED.search(text) else text


def phrases(query: str) -> dict[Phrase, bool]:
    """What a query asks for, and whether it looks like code.

    That is its words, its paths and identifiers whole, and its unspaced characters in pairs. The words that frame an
    English question are left out, as in a history of code they are rare enough to pass for its subject.
    """
    found: dict[Phrase, bool] = {}
    for chunk in _UNSPACED_RUN.split(query):
        if _UNSPACED.match(chunk):
            run = tuple(spaced(chunk).split())
            found |= dict.fromkeys([*zip(run), *pairwise(run)], False)
            continue
        for token in chunk.split():
            run = tuple(spaced(token).split())
            found = dict.fromkeys(zip(run), False) | found
            found[run] = found.get(run) or bool(_CODE.search(token))
    found.pop((), None)
    grammar = set(_GRAMMAR.split())
    return {phrase: code for phrase, code in found.items() if not grammar.issuperset(phrase)} or found


def inflections(word: bytes) -> list[bytes]:
    """The word's other regular English forms, real or not. An index of stems could not find parts of identifiers."""
    match = _INFLECTED.fullmatch(word)
    return [form for ending in _ENDINGS if (form := match[1] + ending) != word] if match else []


def _translated(text: str, convert: Callable[[str], str]) -> bytes:
    if not text.isascii():
        # str.translate is fifty times slower than bytes.translate, so it gets only the runs that need it.
        parts = _BEYOND_ASCII.split(text)
        parts[1::2] = map(convert, parts[1::2])
        text = "".join(parts)
    return text.encode().translate(_ASCII)


def _run_as_words(run: str) -> str:
    if not _PLAIN_CHINESE.fullmatch(run):
        return run.translate(_table(_as_words))
    # The same words as the table gives, in a fraction of the time.
    for mark in _CHINESE_MARKS:
        run = run.replace(mark, " ")
    return run.replace("", " ")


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
