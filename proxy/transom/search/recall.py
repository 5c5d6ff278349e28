"""Which of the passages that have left the window go in front of a newly typed message.

A brief question may take the whole allowance. For any other message recall is a guess, so it gets a small one, and
only if what has left the window matches well against what is in view.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from transom.history.items import Role
from transom.search.index import Index, Passage
from transom.search.query import Query, own_words, query_of
from transom.search.ranking import CONTENDERS, Scores, best_first, in_context, rare_terms
from transom.search.words import Term

__all__ = ["InView", "own_words", "recall"]

_GOOD_SHARE = 0.25
"""A passage with less than this share of the best score is not worth its tokens."""
_PLAIN_BEST = 3
"""A brief question also gets this many by its words alone, so that a long message can still answer it."""
_GUESS_SHARE = 0.6
"""A guess may be this share of the message and a usual exchange, so that its cost stays in proportion to theirs."""
_MOST_GUESSED = 8
"""An agent's usual exchange is huge, and each passage is paid for again in every call of it."""
_GUESS_MARGIN = 0.67
"""A guess needs this share of the best score in view, where the reply that the user answers has a head start."""
_CONTEXT_WEIGHT = 0.7
"""The text around a question counts for less than the question, which may change the subject."""


class InView(NamedTuple):
    start: int
    """The model can see every message from this one on, the `quoted` ones whole, and the passages already `shown`."""
    quoted: Iterable[int] = ()
    shown: tuple[Passage, ...] = ()


def recall(
    index: Index,
    question: int,
    text: str,
    view: InView,
    most_tokens: int,
    tokens_of: Callable[[Passage], int],
    by_meaning: Scores | None = None,
) -> tuple[Passage, ...]:
    """The passages for the message at `question`, of which a person typed `text`, in time order.

    `by_meaning` holds an embedding model's scores, which count as much as those of the words.
    """
    if (query := query_of(text)) is None:
        return ()
    edge = index.firsts[min(view.start, question)]
    terms = rare_terms(index, query.text, index.firsts[question])
    by_words = index.best(terms, index.firsts[question], CONTENDERS)
    scores = _scores(index, question, edge, query, by_words, by_meaning or {})
    floor = _GOOD_SHARE * max(scores.values(), default=0)
    older = {number: score for number, score in scores.items() if number < edge}
    good = [number for number, score in best_first(index, older) if score >= floor]
    if not good:
        return ()

    seen = {*chain(*map(index.overlapping, view.shown), *map(index.passages, view.quoted))}
    later = [number for number in _later_words(index, good[0], terms, edge) if number < edge]
    if query.is_brief_question:
        wanted = _new([good[0], *later, *_plain_best(index, terms, by_words, edge), *good], seen)
    else:
        wanted = _new([*good, *later], seen)[: _guess_passages(index, question, scores, older.keys() - seen)]
        # In a small window, guesses of the whole allowance would double the number of rollovers.
        most_tokens //= 2
    return tuple(sorted(_within(map(index.passage, wanted), most_tokens, tokens_of)))


def _scores(index: Index, question: int, edge: int, query: Query, by_words: Scores, by_meaning: Scores) -> Scores:
    """The sum of what the query's words, its context and its meaning find before the message at `question`."""
    end = index.firsts[question]
    if query.is_very_short and query.is_brief_question:
        # That exchange is in view, and would match itself best.
        context, context_end = _exchange_before(index, question), edge
    else:
        context, context_end = query.surroundings, end
    context_terms = rare_terms(index, context, context_end)
    matches = Counter(_scaled(by_words, 1))
    matches.update(_scaled(index.best(context_terms, context_end, CONTENDERS), _CONTEXT_WEIGHT))
    matches.update(_scaled({number: score for number, score in by_meaning.items() if number < end}, 1))
    return in_context(index, dict(matches), end)


def _plain_best(index: Index, terms: list[Term], by_words: Scores, edge: int) -> list[int]:
    """The best passages before `edge` by their words alone. A second ranking is seldom needed."""
    older = [number for number in by_words if number < edge][:_PLAIN_BEST]
    return older if len(older) == _PLAIN_BEST else list(index.best(terms, edge, _PLAIN_BEST))


def _new(numbers: list[int], seen: set[int]) -> list[int]:
    return [number for number in dict.fromkeys(numbers) if number not in seen]


def _guess_passages(index: Index, question: int, scores: Scores, unseen: set[int]) -> int:
    """How many passages a message that is no brief question may have."""
    usual_exchange = index.firsts[question] / max(1, index.roles.count(Role.USER, 0, question))
    passages = min(_MOST_GUESSED, int(_GUESS_SHARE * (usual_exchange + len(index.passages(question)))))
    best_unseen = max((scores[number] for number in unseen), default=0)
    best_in_view = max((score for number, score in scores.items() if number not in unseen), default=0)
    # The heading costs about as much as one passage, so a smaller guess has to be surer.
    worth = best_unseen * passages / (passages + 1)
    return passages if worth > best_in_view * _GUESS_MARGIN else 0


def _scaled(scores: Scores, best: float) -> Scores:
    """Scores of different kinds can be added once the best of each is worth a known amount."""
    top = max(scores.values(), default=0)
    return {number: score * best / top for number, score in scores.items()}


def _exchange_before(index: Index, question: int) -> str:
    asked = index.roles.rfind(Role.USER, 0, question)
    replied = index.roles.rfind(Role.ASSISTANT, 0, question)
    return "\n".join(index.text(message) for message in (asked, replied) if message >= 0)


def _later_words(index: Index, best: int, terms: list[Term], edge: int) -> Iterator[int]:
    """What may have changed the answer: the newest passage with the rarest words, and what the user said next."""
    newest = (index.newest(rarest, edge) for rarest in (terms[:2], terms[:1]) if rarest)
    if (number := next((each for each in newest if each is not None), None)) is not None:
        yield number
    if (following := index.roles.find(Role.USER, index.messages[best] + 1)) >= 0:
        yield from index.passages(following)[:1]


def _within(passages: Iterable[Passage], tokens: int, tokens_of: Callable[[Passage], int]) -> Iterator[Passage]:
    for passage in passages:
        tokens -= tokens_of(passage)
        if tokens < 0:
            return
        yield passage
