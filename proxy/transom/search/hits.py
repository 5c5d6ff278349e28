"""What the history tool finds. Messages that hold the query as a string come first, then those that share its words."""

import re
from collections.abc import Iterable, Iterator, Set
from itertools import chain, islice

from transom.search.index import Hit, Index, Passage, encode
from transom.search.ranking import CONTENDERS, QUERY_END, best_first, in_context, rare_terms
from transom.search.words import Term

_QUOTES = "\"'`“”‘’「」"
_QUOTED = re.compile(r'"([^"]+)"|“([^”]+)”|`([^`]+)`|「([^」]+)」')
_WIDTH, _LEAD = 280, 70
_GAP = re.compile(r"\s+")


def search(
    index: Index, query: str, limit: int = 5, before: int | None = None, skipped: Set[int] = frozenset()
) -> list[Hit]:
    """The best hits, one to a message. The model can mostly still see those from `before` on, so they give way."""
    if not (query := query.strip()):
        return []
    before = len(index) if before is None else min(before, len(index))
    end = len(index.messages)
    terms = rare_terms(index, query, end)
    sharers = _best_passages(index, terms or [Term(query[:QUERY_END])], before)

    for string in _readings(query):
        if holders := [at for at in _holders(index, string, list(sharers)) if at not in skipped]:
            break
    # A visible message that is little more than the query is the question, not its answer.
    echoes = {at for at in holders if at >= before and len(index.encoded[at]) <= 2 * len(encode(string))}
    order = (at for at in dict.fromkeys(chain(holders, sharers)) if at not in echoes and at not in skipped)

    hits = []
    for message in islice(_older_first(order, limit, before, len(index) - 1), limit):
        text = index.text(message)
        at = _place_of(string, text) if message in holders else _place_in(sharers[message], terms, text)
        hits.append(_hit(message, text, at))
    return hits


def _best_passages(index: Index, terms: list[Term], before: int) -> dict[int, Passage]:
    """The messages that hold any of the terms, best first, each with its best passage."""
    end = len(index.messages)
    # The older messages are also ranked alone, so that visible ones cannot crowd them out.
    matches = index.best(terms, end, CONTENDERS) | index.best(terms, index.firsts[before], CONTENDERS)
    best: dict[int, Passage] = {}
    for number, _ in best_first(index, in_context(index, matches, end)):
        if number in matches:
            best.setdefault(index.messages[number], index.passage(number))
    return best


def _readings(query: str) -> list[str]:
    """A query may also mean what it quotes, or what its JSON escapes stand for."""
    bare = query.strip(_QUOTES)
    unescaped = bare.replace("\\n", "\n").replace("\\t", "\t").replace('\\"', '"')
    quoted = max(map("".join, _QUOTED.findall(query[:QUERY_END])), key=len, default="")
    return list(dict.fromkeys(filter(None, map(str.strip, (query, bare, unescaped, quoted)))))


def _holders(index: Index, string: str, ranked: list[int]) -> list[int]:
    """The messages that hold a string, with its ASCII letters in any case. The most exact come first."""
    written = encode(string)
    lowered = written.lower()
    grades = {}
    for message in dict.fromkeys(chain(ranked, reversed(range(len(index))))):
        text = index.encoded[message]
        if (at := text.lower().find(lowered)) >= 0:
            is_whole = not (text[at - 1 : at].isalnum() or text[at + len(written) : at + len(written) + 1].isalnum())
            # Capitals in a query are meant. Without them, "Cat" answers "cat" better than "concatenate" does.
            grades[message] = (is_whole, written in text) if string.islower() else (written in text, is_whole)
    return sorted(grades, key=grades.__getitem__, reverse=True)


def _place_of(string: str, text: str) -> int:
    if (at := text.find(string)) >= 0:
        return at
    encoded = encode(text)
    return len(encoded[: encoded.lower().find(encode(string).lower())].decode(errors="surrogatepass"))


def _place_in(passage: Passage, terms: list[Term], text: str) -> int:
    """Where the rarest term stands, or else a place from which a line shows the whole passage."""
    for term in terms:
        if found := re.compile(re.escape(term.text), re.IGNORECASE).search(text, passage.start, passage.stop):
            return found.start()
    return min(passage.start + _LEAD, passage.stop)


def _hit(message: int, text: str, at: int) -> Hit:
    """One line, from a little before a place in the text."""
    start = max(0, min(at - _LEAD, len(text) - _WIDTH))
    if start and (gap := _GAP.search(text, start, min(at, start + _LEAD // 3))):
        start = gap.end()
    raw = text[start : start + 8 * _WIDTH]
    line = " ".join(raw.split())[:_WIDTH].rstrip()
    stop = start
    for word in line.split():
        stop = text.index(word, stop) + len(word)
    return Hit(message, line, start + len(raw) - len(raw.lstrip()), stop)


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
