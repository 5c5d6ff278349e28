"""How well each passage answers a query: its BM25 score, with a share of its neighbours' scores."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from transom.search.index import Index
from transom.search.words import Term, terms_of

Scores = dict[int, float]
"""By the number of each passage."""

_NEIGHBOUR_SHARE = 0.3
"""An answer often leaves its subject to the passage before or after it."""
_LENGTH_POWER = 0.4
"""A long message matches something by chance, so scores are divided by its number of passages to this power."""
_REPEAT_SHARE = 0.5
"""A long message repeats itself, so each passage that is taken from it lowers its others to this share."""

# These three only bound the work that a query can cause.
QUERY_END = 300
_MOST_TERMS = 24
CONTENDERS = 200


def ends_of(text: str) -> str:
    """The middle of a long text is usually pasted."""
    return text if len(text) <= 2 * QUERY_END else f"{text[:QUERY_END]}\n{text[-QUERY_END:]}"


def rare_terms(index: Index, text: str, stop: int) -> list[Term]:
    """The terms of a text that a passage before `stop` holds, rarest first."""
    return index.rarest_first(terms_of(ends_of(text)), stop)[:_MOST_TERMS]


def in_context(index: Index, matches: Scores, stop: int) -> Scores:
    """The scores of the matching passages and of their neighbours before `stop`."""
    totals: Scores = defaultdict(float)
    for number, score in matches.items():
        totals[number] += score
        totals[number - 1] += score * _NEIGHBOUR_SHARE
        totals[number + 1] += score * _NEIGHBOUR_SHARE
    return {
        number: total / len(index.passages(index.messages[number])) ** _LENGTH_POWER
        for number, total in totals.items()
        if 0 <= number < stop
    }


def best_first(index: Index, scores: Scores) -> Iterator[tuple[int, float]]:
    """Each passage with its score, once the better passages of its message have lowered it. The newer wins a tie."""
    taken: Counter[int] = Counter()
    lowered = []
    for number in sorted(scores, key=lambda number: (scores[number], number), reverse=True):
        message = index.messages[number]
        lowered.append((scores[number] * _REPEAT_SHARE ** taken[message], number))
        taken[message] += 1
    return ((number, score) for score, number in sorted(lowered, reverse=True))
