"""How well each passage answers a query: by the rare words that it holds, and by those of the messages around it."""

import math
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from itertools import compress, repeat
from operator import ge
from typing import NamedTuple

from Stemmer import Stemmer

from transom.search.index import Index
from transom.search.words import fold, is_unspaced, lists, words

_QUERY_END = 500
"""Of a long query, this many characters at each end count."""
_MAX_TERMS = 24
_MAX_USES = 3000
"""What one query may read. The commonest words cost most and say least, so they are left out."""
_LANGUAGE_MARKERS = 3

# The other forms of a word.
_MIN_STEM = 3
_MAX_KIN = 100
_MIN_PREFIX = 5
_MAX_COMPLETIONS = 8
_RARE_FORM = 2

# The weight of a term.
_RARITY_POWER = 1.5
_MAX_TOPICALITY = 3
_PRIOR_USES = 4
_PRIOR_MESSAGES = 2
_TOPIC_SAMPLE = 150
_CODE_WEIGHT = 4
_CODE = re.compile(r"\b(?=[\w.]*?(?:[a-z][A-Z]|\w_\w|[A-Za-z]{2}\.[a-z]))[A-Za-z0-9]\w*(?:\.\w+)*", re.ASCII)

# The score of a passage.
_CONTEXT = 2
"""The messages on each side that count toward it."""
_CONTEXT_WEIGHT = 3.0
_SATURATION = 1.2
_BYSTANDER = 0.75
_LENGTH_PENALTY = 0.3
_MAX_LENGTH = 12
_RECENT = 20
_DECAY = 0.1

# Among more than `_WORDY` passages, a hit lowers those within `_SPREAD` messages.
_WORDY = 4
_SPREAD = 12
_SPREAD_FLOOR = 0.2


class Term(NamedTuple):
    forms: list[str]
    passages: Set[int]
    """Those of the matching passages that hold it."""
    numbers: Sequence[int]
    """All that hold it, in order."""
    rarity: float
    weight: float


class Ranking:
    """Only the messages before `stop` count, in the statistics too."""

    def __init__(self, index: Index, query: str, stop: int, enough: int = _MAX_USES) -> None:
        """Once the rarest terms have found `enough` passages, the others count as common."""
        self._index, self._stop, self.end = index, stop, index.firsts[stop]
        if len(query) > 2 * _QUERY_END:
            query = f"{query[:_QUERY_END]} {query[-_QUERY_END:]}"
        self.words = list(dict.fromkeys(words(lists().unspaced.sub(" ", fold(query)))))
        language = self._language()
        self.plain = lists().small_talk.union(lists().grammar[language])
        self.subjects = [word for word in self.words if word not in self.plain]
        self.terms: list[Term] = []
        self.asked = 0.0
        """The rarity of all that the query asks for, whether or not the history has it."""
        self.own: dict[int, float] = {}
        """The weight of the terms that each passage holds."""
        spent, code = 0, {fold(name) for name in _CODE.findall(query)}
        for uses, forms in sorted(self._families(self.subjects or self.words, language)):
            self.asked += self.rarity(uses)
            spent += uses
            if uses and len(self.terms) < _MAX_TERMS and (spent <= _MAX_USES or not self.terms):
                self._add_term(forms, forms[0] in code, len(self.own) >= enough)

    def rarity(self, uses: int) -> float:
        return math.log((self.end + 1) / (min(uses, self.end) + 0.5))

    def share(self, numbers: Iterable[int]) -> float:
        """The most of the query, by rarity, that one of these passages holds."""
        held = (sum(term.rarity for term in self.terms if number in term.passages) for number in numbers)
        return max(held, default=0) / self.asked

    def holds_all_of(self, number: int, other: int) -> bool:
        """Whether a passage holds every term that another does."""
        return all(number in term.passages for term in self.terms if other in term.passages)

    def contenders(self, visible: Iterable[int], most: int) -> tuple[list[int], list[int]]:
        """The matching passages that are worth scoring: those that are not `visible`, and those that are."""
        older = self.own.copy()
        shown = {number: older.pop(number) for number in older.keys() & visible}
        return _heaviest(older, most), _heaviest(shown, most)

    def scores(self, numbers: Collection[int]) -> dict[int, float]:
        index = self._index
        contexts = {message: self._context(message) for message in {index.messages[number] for number in numbers}}
        scores = {}
        for number in sorted(numbers, reverse=True):
            message = index.messages[number]
            # A long message matches something by chance, and a short one is more often the statement of a fact.
            length = min(_MAX_LENGTH, index.firsts[message + 1] - index.firsts[message])
            prior = length**-_LENGTH_PENALTY * (_RECENT + self._stop - message) ** -_DECAY
            # Its context alone must not lift a passage above the one that has the words.
            own = self.own.get(number, 0)
            prior *= min(1, _BYSTANDER + own / (contexts[message] or 1))
            scores[number] = prior * (own + _CONTEXT_WEIGHT * contexts[message])
        return scores

    def best(self, scores: dict[int, float]) -> Iterator[int]:
        """Passages, best first. Wordy exchanges repeat themselves, so a hit in one lowers those near it."""
        index, standing = self._index, dict(scores)
        while standing:
            del standing[best := max(standing, key=standing.__getitem__)]
            yield best
            message = index.messages[best]
            if index.firsts[min(self._stop, message + 2)] - index.firsts[max(0, message - 1)] > _WORDY:
                for number in standing:
                    if (distance := abs(index.messages[number] - message)) < _SPREAD:
                        standing[number] *= _SPREAD_FLOOR + (1 - _SPREAD_FLOOR) * distance / _SPREAD

    def _context(self, message: int) -> float:
        """A message often leaves its subject to those around it."""
        total, firsts = 0.0, self._index.firsts
        first, stop = firsts[max(0, message - _CONTEXT)], firsts[min(self._stop, message + _CONTEXT + 1)]
        for _, _, numbers, _, weight in self.terms:
            if numbers[-1] >= first and numbers[at := bisect_left(numbers, first)] < stop:
                uses = bisect_left(numbers, stop, at) - at
                total += weight * uses / (uses + _SATURATION)
        return total

    def _add_term(self, forms: list[str], is_code: bool, is_common: bool) -> None:
        """A common term adds to the passages that rarer ones have found, and finds none."""
        index, own = self._index, self.own
        held = [numbers for form in forms if (numbers := index.holding(form, self.end))]
        numbers = held[0] if len(held) == 1 else sorted(set().union(*held))
        rarity, sample = self.rarity(len(numbers)), numbers[-_TOPIC_SAMPLE:]
        # A message repeats the words of its topic, and not its pleasantries. That holds in any language.
        messages = {index.messages[number] for number in sample}
        topicality = min(_MAX_TOPICALITY, (len(sample) + _PRIOR_USES) / (len(messages) + _PRIOR_MESSAGES))
        weight = rarity**_RARITY_POWER * topicality**2 * (_CODE_WEIGHT if is_code else 1)
        passages = own.keys() & numbers if is_common else set(numbers)
        self.terms.append(Term(forms, passages, numbers, rarity, weight))
        for number in passages:
            own[number] = own.get(number, 0) + weight

    def _language(self) -> str:
        """The language whose grammar the query uses most. The history's own language has a head start."""
        grammar, asked = lists().grammar, set(self.words)
        usual = max(grammar, key=lambda language: self._uses(grammar[language][:_LANGUAGE_MARKERS]))
        return max(
            [usual, *grammar], key=lambda language: len(asked.intersection(grammar[language])) + (language == usual)
        )

    def _families(self, asked: list[str], language: str) -> Iterator[tuple[int, list[str]]]:
        """Each word with its other forms, and their uses. The index holds no stems, so it needs no language."""
        seen: set[str] = set()
        for word in asked:
            if word in seen:
                continue
            forms = [word]
            if len(word) >= _MIN_STEM and not is_unspaced(word):
                script = unicodedata.name(word[0], "").partition(" ")[0]
                stemmer = Stemmer(lists().scripts.get(script, language), 0)
                # Endings that have lost their accents may take two passes to remove.
                stem = stemmer.stemWord(stemmer.stemWord(word))
                kin = [
                    each
                    for each in self._index.starting(stem[: max(_MIN_STEM, len(stem) - 1)], _MAX_KIN)
                    if each != word
                ]
                forms += [
                    each
                    for each, its in zip(kin, stemmer.stemWords(stemmer.stemWords(kin)), strict=True)
                    if its == stem
                ]
                if len(word) >= _MIN_PREFIX and not self._uses(forms):
                    forms += self._index.starting(word, _MAX_COMPLETIONS)
            seen.update(forms)
            yield (uses := self._uses(forms)), forms
            # A form that the history hardly uses is probably meant as it is written.
            if 0 < (exact := self._uses([word])) <= min(_RARE_FORM, uses - 1):
                yield exact, [word]

    def _uses(self, forms: list[str]) -> int:
        return sum(self._index.uses(forms, self.end))


def _heaviest(weights: dict[int, float], most: int) -> list[int]:
    """Here and elsewhere, the newer wins a tie."""
    least = min(sorted(weights.values())[-most:], default=0)
    numbers = compress(weights, map(ge, weights.values(), repeat(least)))
    return sorted(sorted(numbers, reverse=True), key=weights.__getitem__, reverse=True)[:most]
