"""Text as the words that search knows: runs of letters and digits, without case or Latin accents.

In a script that puts no spaces between its words, each character and each pair of characters is a word.
"""

import re
import tomllib
import unicodedata
from functools import cache, lru_cache
from importlib.resources import files
from operator import add
from typing import NamedTuple

_UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Myanmar, Khmer
    "\u3005-\u3007\u3041-\u30fa\u30fc-\u31ff\u3400-\u9fff\U00020000-\U000323af"  # Chinese, Japanese
    "\uac00-\ud7af"  # Korean, which joins particles to its words
)
_UNSPACED_RUN = re.compile(f"([{_UNSPACED}]+)")
_BEYOND_ASCII = re.compile("[^\0-\x7f\u4e00-\u9fff]+")
_SEPARATORS = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256))
_JOINED = re.compile(r"(?<![a-z0-9])[a-z0-9]++(?:[_.-][a-z0-9]++)+")
_CACHED_CHARACTERS = 20_000


class Lists(NamedTuple):
    small_talk: frozenset[str]
    unspaced: re.Pattern[str]
    asking: re.Pattern[str]
    corrections: re.Pattern[str]
    scripts: dict[str, str]
    grammar: dict[str, list[str]]


def fold(text: str) -> str:
    """The text without case or Latin accents, and with one space for each run of whitespace within or after it."""
    text = (
        text.lower()
        if text.isascii()
        else _BEYOND_ASCII.sub(lambda match: "".join(map(_folded, match[0])), text).lower()
    )
    return " ".join(text.split()) + " " * text[-1:].isspace()


def words(folded: str) -> list[str]:
    """An identifier or a file's name counts both whole and in its parts."""
    found = _JOINED.findall(folded)
    if not folded.isascii():
        parts = _UNSPACED_RUN.split(folded)
        for run in parts[1::2]:
            found += [*run, *map(add, run, run[1:])]
        folded = _BEYOND_ASCII.sub(lambda match: "".join(map(_spaced, match[0])), " ".join(parts[::2]))
    return found + folded.encode().translate(_SEPARATORS).decode().split()


def is_unspaced(word: str) -> bool:
    return bool(_UNSPACED_RUN.match(word))


@cache
def lists() -> Lists:
    data = tomllib.loads(files(__package__).joinpath("languages.toml").read_text(encoding="utf-8"))
    return Lists(
        frozenset(fold(data["small_talk"]).split()),
        re.compile("|".join(sorted(fold(data["unspaced"]).split(), key=len, reverse=True))),
        _any_of(data["asking"], r"^\W*"),
        _any_of(data["corrections"], r"\b"),
        data["scripts"],
        {language: fold(text).split() for language, text in data["grammar"].items()},
    )


def _any_of(listed: str, before: str) -> re.Pattern[str]:
    phrases = [fold(phrase) for phrase in re.split(r"[|\n]", listed.strip())]
    spaced = "|".join(phrase + r"\b" * phrase[-1].isalpha() for phrase in phrases if not is_unspaced(phrase))
    return re.compile("|".join([f"{before}(?:{spaced})", *filter(is_unspaced, phrases)]))


@lru_cache(_CACHED_CHARACTERS)
def _folded(char: str) -> str:
    if unicodedata.category(char) == "Cs":
        return "?"  # Half of a surrogate pair cannot be encoded.
    chars = unicodedata.normalize("NFKC", char).casefold().replace("ı", "i")
    bases = (unicodedata.normalize("NFD", each)[0] for each in chars)
    plain = (base if base.isascii() else each for base, each in zip(bases, chars, strict=True))
    return "".join(each for each in plain if not "\u0300" <= each <= "\u036f")


@lru_cache(_CACHED_CHARACTERS)
def _spaced(char: str) -> str:
    category = unicodedata.category(char)
    if category == "So" and char >= "\u2600":
        return f" {char} "  # Emoji are words, but box drawing is not.
    return char if category[0] in "LMN" and not "\ufe00" <= char <= "\ufe0f" else " "
