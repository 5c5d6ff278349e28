"""Search of a history. Messages that hold the query as a string come first, then those that share its words."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from msgspec import Struct

from transom.search.passages import folded, lowered, passage, place_of_phrases, place_of_string
from transom.search.postings import Postings
from transom.search.ranking import Ranking

_MAX_QUERY = 1000
"""The characters of a query that are looked up. A match as a string is checked on all of them."""
_MAX_NEAR_MATCHES = 100
_QUOTES = "\"'`“”‘’「」"


class Hit(Struct, frozen=True):
    id: int
    passage: str
    """One line around the best match, verbatim except that each run of whitespace is one space."""
    offset: int
    """Where the passage starts in the message's text."""


class Index:
    """Keeps no text. Any thread may call it, one at a time."""

    def __init__(self) -> None:
        self._postings = Postings()

    def __len__(self) -> int:
        return len(self._postings.lengths)

    @property
    def size(self) -> int:
        """Roughly the bytes of memory it holds. Safe to read during another thread's call."""
        return self._postings.size

    def extend(self, texts: Iterable[str]) -> None:
        """Append messages. An id is a position, and an empty text is never found."""
        self._postings.extend(texts)

    def truncate(self, length: int) -> None:
        """Forget the messages from `length` on."""
        self._postings.truncate(length)

    def search(self, query: str, text_of: Callable[[int], str], limit: int = 5, before: int | None = None) -> list[Hit]:
        """The best hits. The model can mostly still see the messages from `before` on, so those give way."""
        query = query.strip()
        if not query or limit <= 0:
            return []
        self._shed_forgotten(text_of)
        before = len(self) if before is None else before
        lengths = self._postings.lengths
        ranking = Ranking(self._postings, query[:_MAX_QUERY])

        holders: list[int] = []
        for string in _readings(query):
            if holders := self._holders(string, text_of, ranking.scores, limit, before):
                break
        # A visible message that is little more than the query is the question, not its answer.
        echoes = [message for message in holders if message >= before and lengths[message] <= 2 * len(string)]
        for message in echoes:
            ranking.exclude(message)
        order = chain(
            (message for message in holders if message not in echoes),
            (message for message in ranking.best(before) if message not in holders),
        )

        hits = []
        for message in islice(chain(_older_first(order, limit, before, len(self) - 1), echoes), limit):
            text = text_of(message)
            at = place_of_string(text, string) if message in holders else place_of_phrases(text, ranking.weights)
            hits.append(Hit(message, *passage(text, at)))
        return hits

    def _holders(
        self, string: str, text_of: Callable[[int], str], scores: dict[int, float], limit: int, before: int
    ) -> list[int]:
        """The best messages that hold a string, in any case and spacing: older ones, then visible ones."""
        lower = folded(lowered(string))
        longest = max(lower.split(), key=len)
        grades: dict[int, tuple[bool, bool]] = {}
        seen: set[int] = set()
        exact = {False: 0, True: 0}
        for whole, lookup in (True, self._postings.with_words), (False, self._postings.with_fragment):
            if exact[False] >= limit:
                break
            candidates = {message for message in lookup(string[:_MAX_QUERY]) if self._postings.lengths[message]} - seen
            seen |= candidates
            near = 0
            for message in sorted(candidates, key=lambda m: (m < before, scores.get(m, 0), m), reverse=True):
                visible = message >= before
                if exact[visible] >= limit or near >= _MAX_NEAR_MATCHES:
                    continue
                text = text_of(message)
                if as_written := string in text:
                    exact[visible] += 1
                elif longest in (text := lowered(text)) and (lower in text or lower in folded(text)):
                    near += 1
                else:
                    continue
                # Capitals in a query are meant; without them, "Cat" answers "cat" better than "concatenate" does.
                grades[message] = (whole, as_written) if string.islower() else (as_written, whole)
        return sorted(grades, key=lambda message: (message < before, grades[message]), reverse=True)

    def _shed_forgotten(self, text_of: Callable[[int], str]) -> None:
        lengths = self._postings.lengths
        if self._postings.forgotten > sum(lengths):
            fresh = Postings()
            fresh.extend(text_of(message) if length else "" for message, length in enumerate(lengths))
            self._postings = fresh


def _readings(query: str) -> list[str]:
    """The strings that a query may mean: itself, what it quotes, and what its JSON escapes stand for."""
    bare = query.strip(_QUOTES).strip()
    unescaped = bare.replace("\\n", "\n").replace("\\t", "\t").replace('\\"', '"').strip()
    return [string for string in dict.fromkeys([query, bare, unescaped]) if string]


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
