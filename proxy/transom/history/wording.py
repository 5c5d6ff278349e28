"""A text's sentences, its pins, and whether it has one of the phrases for a rule in `data/rules.toml`."""

import re
import tomllib
from enum import IntEnum
from functools import cache
from importlib.resources import files

from transom.history.words import words_of

Span = tuple[int, int]

# Rules are looked for at the two ends of a long message, since its middle is what was pasted.
_READ_AT_EACH_END = 1500
# Text without punctuation is taken in pieces, so that a part of it can be quoted.
_SENTENCE = re.compile(r"(?=\S)(?:[^.!?\n。！？؟]|[.!?](?=\S)){1,300}\w{0,30}[.!?。！？؟]*")
_CLAUSE_BEGINS = r"(?:^[\W\d]{0,8}|[,;:，；：—] ?| [-–] )"
_EDGE = r"\b"
_PIN = re.compile(r"<keep>((?:(?!<keep>).)*?)</keep>", re.DOTALL | re.IGNORECASE)


class Force(IntEnum):
    NONE = 0
    PROHIBITION = 1
    LASTING = 2


def pins(text: str) -> list[Span]:
    """Where text stands in `<keep>` tags."""
    return [found.span() for found in _PIN.finditer(text)]


def sentences(text: str) -> list[Span]:
    return [found.span() for found in _SENTENCE.finditer(text)]


def outer_sentences(text: str) -> list[Span]:
    """Those of a text's two ends."""
    if len(text) <= 2 * _READ_AT_EACH_END:
        return sentences(text)
    first = _SENTENCE.finditer(text, 0, _READ_AT_EACH_END)
    last = _SENTENCE.finditer(text, len(text) - _READ_AT_EACH_END)
    return [found.span() for found in (*first, *last)]


def ends_in_question_mark(sentence: str) -> bool:
    return sentence.endswith(("?", "？", "؟"))


def force_of(sentence: str) -> Force:
    if ends_in_question_mark(sentence) and not _makes_a_request().search(sentence):
        return Force.NONE
    return next((force for force, phrases in _phrases().items() if phrases.search(sentence)), Force.NONE)


def topic_of(*texts: str) -> set[int]:
    """The hashes of the words that say what these texts are about. A rule's phrase is none of them."""
    text = "\n".join(texts)
    for phrases in _phrases().values():
        text = phrases.sub(" ", text)
    return {hash(word.removesuffix("s")) for word in words_of(text)}


@cache
def _phrases() -> dict[Force, re.Pattern[str]]:
    """The strongest comes first."""
    clause = rf"{_CLAUSE_BEGINS}(?:(?:{_row('before')}) ?){{0,4}}"
    flags = re.IGNORECASE | re.MULTILINE
    return {
        Force.LASTING: re.compile(f"{_row('anywhere')}|{clause}(?:{_row('lasting')})", flags),
        Force.PROHIBITION: re.compile(f"{clause}(?:{_row('prohibitions')})", flags),
    }


@cache
def _makes_a_request() -> re.Pattern[str]:
    return re.compile(f"{_row('anywhere')}|{_row('requests')}", re.IGNORECASE)


def _row(name: str) -> str:
    """The phrases of every language, as one pattern."""
    languages = tomllib.loads((files("transom") / "data/rules.toml").read_text("utf-8")).values()
    phrases = [phrase for language in languages for phrase in language.get(name, ())]
    # With one test for the edge of a word, these are not tried one by one at every character.
    at_edge = "|".join(phrase.removeprefix(_EDGE) for phrase in phrases if phrase.startswith(_EDGE))
    others = [phrase for phrase in phrases if not phrase.startswith(_EDGE)]
    return "|".join([f"{_EDGE}(?:{at_edge})", *others] if at_edge else others)
