"""The words by which hidden text is traced to the client's messages, and how they are found and hidden."""

import re
from collections.abc import Iterator, Set

REMOVED = "[removed]"

_LONGEST_WORD = 64
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# Accents, and the vowel signs of Hebrew, Arabic and the Indian scripts, are not `\w`.
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u05b0-\u05bd\u064b-\u065f\u0900-\u0963\u0966-\u0dff])"
_RUN = re.compile(f"({_LETTER}++)")
_JOINED = re.compile(rf"(?<!{_LETTER})(?=({_LETTER}++[-_./:@]{_LETTER}++))")
_PAIR = re.compile(f"(?=([{_UNSPACED}]{{2}}))")
_GROUPED_DIGITS = re.compile(r"[0-9](?<![0-9]{2})[0-9]*+(?:[ -][0-9]++)++")
_IDENTIFIER = re.compile(r"[\d_./:@-]")
_COMMON = frozenset(
    re.findall(
        r"\w+",
        """
        about after again all also and any are back been before being both but can could did does doing done each every
        few first for from get got had has have her here him his how into its just last let like made make many may more
        most much must need new next not now off once one only other our out over own said same see she should since
        some still such than that the their them then there these they this those through too two under until use used
        user very want was way well were what when where which while who why will with would yet you your asked wants
        says because assistant tool removed
        """,
    )
)
_MONTH = "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
_MONTH += "|nov(?:ember)?|dec(?:ember)?"
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_DATE_OR_TIME = re.compile(
    "|".join(
        (
            r"\b\d{4}[-/.]\d\d?[-/.]\d\d?(?:T[\d:.]+(?:Z|[+-][\d:]+)?|\b)",
            r"\b\d\d?[-/.]\d\d?[-/.](?:\d\d){1,2}\b",
            r"\b\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?\b",
            rf"\b(?:\w+,? )?{_DAY} (?:de |of )?\w+,? (?:de )?(?:19|20)\d\d\b",
            rf"\b(?:{_DAY} (?:of )?)?(?:{_MONTH})\b\.?(?: {_DAY}\b)?(?:,? \d{{4}}\b)?",
            r"\b(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?\b",
            r"(?:\d{1,4} ?[年月日号時时点分년월일] ?)+|(?:星期|周)\w|\w曜日",
        )
    ),
    re.IGNORECASE,
)


def words_of(*texts: str) -> set[str]:
    """Words, numbers, pairs of them that punctuation joins, as in a key, and pairs of unspaced characters."""
    text = searchable("\n".join(texts))
    words = {word for word in (*_RUN.findall(text), *_JOINED.findall(text)) if len(word) + word.isdigit() > 2}
    return {word[:_LONGEST_WORD] for word in words - _COMMON}.union(_PAIR.findall(text))


def words_of_dates(*texts: str) -> set[str]:
    return words_of(*_DATE_OR_TIME.findall("\n".join(texts)))


def is_identifier(word: str) -> bool:
    return bool(_IDENTIFIER.search(word))


def searchable(text: str) -> str:
    """A card or telephone number is also added in one piece, since a model may group its digits in another way."""
    return "\n".join([text.lower(), *map(_in_one_piece, _GROUPED_DIGITS.findall(text))])


def find_word(text: str, word: str) -> int:
    """Where the word stands whole in a `searchable` text, or -1."""
    at = text.find(word)
    if _PAIR.match(word):
        return at
    may_go_on = len(word) == _LONGEST_WORD
    while at >= 0:
        stop = at + len(word)
        begins = not (at and _RUN.match(text, at - 1, at))
        if begins and (may_go_on or not _RUN.match(text, stop, stop + 1)):
            break
        at = text.find(word, stop)
    return at


def without_words(text: str, words: Set[str]) -> str:
    """The text with `[removed]` in place of each of these words. Those that touch or overlap share one."""
    parts: list[str] = []
    done = 0
    for start, stop in sorted(span for word, span in _spans(text) if word.lower()[:_LONGEST_WORD] in words):
        if start > done or not parts:
            parts += text[done:start], REMOVED
        done = max(done, stop)
    return "".join([*parts, text[done:]])


def _spans(text: str) -> Iterator[tuple[str, tuple[int, int]]]:
    for pattern in (_RUN, _JOINED, _PAIR):
        for found in pattern.finditer(text):
            yield found[1], found.span(1)
    for found in _GROUPED_DIGITS.finditer(text):
        yield _in_one_piece(found[0]), found.span()


def _in_one_piece(number: str) -> str:
    return number.replace(" ", "").replace("-", "")
