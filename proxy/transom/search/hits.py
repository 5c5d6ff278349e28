"""What the history tool finds. Messages that hold the query as a string come first, then those that share its words."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from msgspec.structs import astuple

from transom.search.index import Hit, Index
from transom.search.ranking import Ranking
from transom.search.words import fold

_MAX_HOLDERS = 1000
"""How many messages that hold a string in another case are read in search of one that holds it as written."""
_CONTENDERS = 60
_PROBE = 64
"""A backward scan is slow for a long string that repeats itself, so it looks for this many bytes of it."""
_QUOTES = "\"'`“”‘’「」"
_VISIBLE_WEIGHT = 0.5
_WIDTH, _LEAD, _SPAN = 280, 70, 180
_GAP = re.compile(r"\s+")


def search(
    index: Index, query: str, text_of: Callable[[int], str], limit: int = 5, before: int | None = None
) -> list[Hit]:
    """The best hits, one to a message. The model can mostly still see those from `before` on, so they give way."""
    if not (query := query.strip()):
        return []
    before = len(index) if before is None else min(before, len(index))
    ranking = Ranking(index, query, len(index))
    older, visible = ranking.contenders(range(index.firsts[before], ranking.end), _CONTENDERS)
    scores = ranking.scores(older + visible)
    for number in visible:
        scores[number] *= _VISIBLE_WEIGHT

    # A query may also mean what it quotes, or what its JSON escapes stand for.
    bare = query.strip(_QUOTES).strip()
    unescaped = bare.replace("\\n", "\n").replace("\\t", "\t").replace('\\"', '"').strip()
    holders: dict[int, int] = {}
    for string in dict.fromkeys([query, bare, unescaped]):
        if holders := _holders(index, string, scores, text_of, limit, before):
            break

    numbers: dict[int, int] = {}
    sharers = (index.messages[n] for n in ranking.best(scores) if numbers.setdefault(index.messages[n], n) == n)
    # A visible message that is little more than the query is the question, not its answer.
    echo = 2 * len(fold(string).encode())
    answers = (message for message in holders if message < before or len(index.span(message)) > echo)
    order = chain(answers, (message for message in sharers if message not in holders))
    hits = []
    for message in islice(_older_first(order, limit, before, len(index) - 1), limit):
        at = holders[message] if message in holders else _densest(index, ranking, numbers[message])
        hits.append(_hit(index, at, text_of(message), string))
    return hits


def _holders(
    index: Index, string: str, scores: dict[int, float], text_of: Callable[[int], str], limit: int, before: int
) -> dict[int, int]:
    """The best messages that hold a string in any case and spacing, older ones first, and where each holds it."""
    needle = fold(string).strip().encode()
    likely = [index.messages[number] for number in sorted(scores, key=scores.__getitem__, reverse=True)]
    places, grades = {}, {}
    for messages in (range(before), range(before, len(index))) if needle else ():
        exact = found = 0
        for message in chain(filter(messages.__contains__, likely), _scan(index, needle[:_PROBE], messages)):
            span = index.span(message)
            if message in places or (at := index.text.find(needle, span.start, span.stop)) < 0:
                continue
            end = at + len(needle)
            edges = index.text[max(span.start, at - 1) : at] + index.text[end : min(span.stop, end + 1)]
            whole, as_written = not any(chr(byte).isalnum() for byte in edges if byte < 128), string in text_of(message)
            # Capitals in a query are meant; without them, "Cat" answers "cat" better than "concatenate" does.
            grade = (whole, as_written) if string.islower() else (as_written, whole)
            places[message], grades[message] = at, (message < before, grade)
            exact, found = exact + as_written, found + 1
            if exact >= limit or found >= _MAX_HOLDERS:
                break
    return {message: places[message] for message in sorted(grades, key=grades.__getitem__, reverse=True)}


def _scan(index: Index, probe: bytes, messages: range) -> Iterator[int]:
    """The messages that may hold some bytes, newest first."""
    start, stop = (index.offsets[index.firsts[message]] for message in (messages.start, messages.stop))
    while (at := index.text.rfind(probe, start, stop)) >= 0:
        yield (message := index.messages[index.number_at(at + len(probe) - 1)])
        stop = index.span(message).start


def _densest(index: Index, ranking: Ranking, number: int) -> int:
    """Where in a passage a line would show the greatest weight of terms."""
    start, stop = index.offsets[number : number + 2]
    found = ((index.text.find(form.encode(), start, stop), term) for term in ranking.terms for form in term.forms)
    places = sorted((at, term.weight) for at, term in found if at >= 0 and number in term.passages)
    shown = {first: sum(weight for at, weight in places if 0 <= at - first < _SPAN) for first, _ in places}
    return max(shown, key=shown.__getitem__, default=start)


def _hit(index: Index, place: int, text: str, string: str) -> Hit:
    """One line from a little before the string as written, or else before a place in the index's text."""
    number = index.number_at(place)
    message, first, stop = astuple(index.passage(number))
    if (at := text.find(string)) < 0:
        lead = place - index.offsets[number]
        at = first + bisect_right(range(first, stop), lead, key=lambda end: len(fold(text[first : end + 1]).encode()))
    start = max(0, min(at - _LEAD, len(text) - _WIDTH))
    if start and (gap := _GAP.search(text, start, min(at, start + _LEAD // 3))):
        start = gap.end()
    raw = text[start : start + 8 * _WIDTH]
    return Hit(message, " ".join(raw.split())[:_WIDTH].rstrip(), start + len(raw) - len(raw.lstrip()))


def _older_first(order: Iterable[int], limit: int, before: int, newest: int) -> Iterator[int]:
    """The same messages, but visible ones get neither the top hit nor most hits while there are older ones."""
    waiting: list[int] = []
    places = limit // 2
    started = False
    for message in order:
        if message >= before:
            waiting.append(message)
        else:
            started = True
            yield message
        while started and waiting and places:
            places -= 1
            yield waiting.pop(0)
    # The newest message is most likely the one that asked.
    if not started and waiting[:1] == [newest]:
        waiting[:2] = reversed(waiting[:2])
    yield from waiting
