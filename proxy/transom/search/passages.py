"""Where in a message a query matched, and the line that shows it."""

import re
from collections import Counter
from collections.abc import Iterator
from heapq import nlargest
from itertools import islice

from transom.search.terms import Phrase, aligned, spelling

_WIDTH = 280
_LEAD = 70
_SPAN = 180
_MAX_PHRASES = 16
_MAX_PLACES = 200
_GAP = re.compile(r"\s+")


def lowered(text: str) -> str:
    """Lower case of the same length: İ is the one letter that would grow."""
    return text.replace("İ", "i").lower()


def folded(text: str) -> str:
    return " ".join(text.split())


def place_of_string(text: str, string: str) -> int:
    """Where a string is, as written if it can be, else in any case and spacing."""
    if (at := text.find(string)) >= 0:
        return at
    match = re.search(r"\s+".join(map(re.escape, lowered(string[:_SPAN]).split())), lowered(text))
    return match.start() if match else 0


def place_of_phrases(text: str, weights: dict[Phrase, float]) -> int:
    """Where the span starts that holds the greatest weight of different phrases."""
    plain = aligned(text)
    heaviest = nlargest(_MAX_PHRASES, weights, key=weights.__getitem__)
    places = sorted((at, phrase) for phrase in heaviest for at in islice(_places(plain, spelling(phrase)), _MAX_PLACES))
    inside: Counter[Phrase] = Counter()
    best, best_weight, weight, first = 0, 0.0, 0.0, 0
    for at, phrase in places:
        weight += 0 if inside[phrase] else weights[phrase]
        inside[phrase] += 1
        while places[first][0] < at - _SPAN:
            left = places[first][1]
            inside[left] -= 1
            weight -= 0 if inside[left] else weights[left]
            first += 1
        if weight > best_weight + 1e-9:
            best, best_weight = places[first][0], weight
    return best


def passage(text: str, at: int) -> tuple[str, int]:
    """One line from a little before `at`, and its offset in the text."""
    start = max(0, min(at - _LEAD, len(text) - _WIDTH))
    gap = _GAP.search(text, start, min(at, start + _LEAD // 3))
    if gap and (start or gap.start() == 0):
        start = gap.end()
    raw = text[start : start + 8 * _WIDTH]
    return folded(raw)[:_WIDTH].rstrip(), start + len(raw) - len(raw.lstrip())


def _places(plain: str, spelt: str) -> Iterator[int]:
    """Where words start with `spelt`. Beyond ASCII a word may start anywhere."""
    at = plain.find(spelt)
    while at >= 0:
        joint = plain[max(0, at - 1) : at + 1]
        if not (at and joint.isascii() and joint.isalnum()):
            yield at
        at = plain.find(spelt, at + len(spelt))
