"""Text as the index reads it, and the terms that a query asks it for.

SQLite splits text into words and knows the forms of English ones. For other languages, a query asks for every word
that begins with a stem. In a script that puts no spaces between its words, each character is indexed as a word, and a
query asks for characters and for pairs of them.
"""

import re
import tomllib
import unicodedata
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from itertools import pairwise
from typing import NamedTuple

from Stemmer import Stemmer

_UNSPACED_RUN = re.compile(
    "["
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Myanmar, Khmer
    "\u3005-\u3007\u3041-\u30fa\u30fc-\u31ff\u3400-\u9fff\U00020000-\U000323af"  # Chinese, Japanese
    "\uac00-\ud7af"  # Korean, which joins particles to its words
    "]+"
)
_ACCENTS = re.compile("[\u0300-\u036f\ufe00-\ufe0f]")
# SQLite takes newer emoji for letters, and half of a surrogate pair cannot be encoded.
_NOT_LETTERS = re.compile("[\U0001f000-\U0001faff\ud800-\udfff]")
# Python does not count the vowel signs of Hebrew, Arabic and the Indian scripts as letters.
_WORD = re.compile(r"(?:[^\W_]|[\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff])+")
_JOINED_NAME = re.compile(r"(?<![a-z0-9])[a-z0-9]++(?:[_.-][a-z0-9]++)+")

_SHORTEST_STEM = 3
"""A shorter stem begins too many other words."""
_LONG_WORD = 12
"""A word of this length is specific enough to match the identifiers and compounds that begin with it."""


class Term(NamedTuple):
    text: str
    """One word, or several that must stand together."""
    is_prefix: bool = False


class Languages(NamedTuple):
    small_talk: frozenset[str]
    unspaced: re.Pattern[str]
    asking: re.Pattern[str]
    scripts: dict[str, str]
    grammar: dict[str, frozenset[str]]


def fold(text: str) -> str:
    """The text without case or accents."""
    if text.isascii():
        return text.lower()
    decomposed = unicodedata.normalize("NFKD", _NOT_LETTERS.sub(" ", text)).casefold()
    return unicodedata.normalize("NFC", _ACCENTS.sub("", decomposed)).replace("ı", "i")


def indexable(text: str) -> str:
    """SQLite folds ASCII itself, and takes a NUL for the end of the text."""
    text = text.replace("\0", " ")
    return text if text.isascii() else _UNSPACED_RUN.sub(lambda run: f" {' '.join(run[0])} ", fold(text))


def terms_of(text: str) -> list[Term]:
    """What a text is about. Grammar and small talk are left out, and a name counts both whole and in its parts."""
    known = languages()
    text = known.unspaced.sub(" ", unicodedata.normalize("NFKC", text).lower())
    words = {fold(word): word for word in _WORD.findall(_UNSPACED_RUN.sub(" ", text))}
    language = max(known.grammar, key=lambda name: len(known.grammar[name].intersection(words)))
    plain = known.small_talk | known.grammar[language]
    terms = [_any_form_of(word, language) for folded, word in words.items() if folded not in plain]
    terms += map(Term, _JOINED_NAME.findall(text))
    terms += map(Term, _characters_and_pairs(text))
    return list(dict.fromkeys(terms))


@cache
def languages() -> Languages:
    data = tomllib.loads(files(__package__).joinpath("languages.toml").read_text(encoding="utf-8"))
    return Languages(
        frozenset(fold(data["small_talk"]).split()),
        re.compile("|".join(sorted(data["unspaced"].split(), key=len, reverse=True))),
        _opening_with(re.split(r"[|\n]", fold(data["asking"]).strip())),
        data["scripts"],
        {language: frozenset(fold(text).split()) for language, text in data["grammar"].items()},
    )


def _any_form_of(word: str, language: str) -> Term:
    script = unicodedata.name(word[0], "").partition(" ")[0]
    language = languages().scripts.get(script, language)
    if language == "english":
        return Term(word, is_prefix=len(word) >= _LONG_WORD)
    stem = Stemmer(language, 0).stemWord(word)
    return Term(stem, is_prefix=True) if len(stem) >= _SHORTEST_STEM else Term(word)


def _characters_and_pairs(text: str) -> Iterator[str]:
    for run in _UNSPACED_RUN.findall(text):
        yield from run
        yield from map("".join, pairwise(run))


def _opening_with(phrases: list[str]) -> re.Pattern[str]:
    """A phrase in an unspaced script may stand anywhere."""
    unspaced = [phrase for phrase in phrases if _UNSPACED_RUN.match(phrase)]
    spaced = "|".join(phrase for phrase in phrases if phrase not in unspaced)
    return re.compile("|".join([rf"^\W*(?:{spaced})\b", *unspaced]))
