"""How well each message answers a query's words: BM25, adapted to the way a conversation runs."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from heapq import nlargest

from transom.search.postings import Postings
from transom.search.terms import Phrase, inflections, phrases

Forms = dict[Phrase, float]
"""A phrase and its kin, with what a use of each counts."""

_SATURATION = 1.2
_LENGTH_PENALTY = 0.3
_MAX_TOPICALITY = 3
_CODE_WEIGHT = 4
_KIN_SHARE = 0.3
_NEIGHBOUR_SHARE = 0.3
_NEIGHBOURS = 3
_RECENT = 20
_DECAY = 0.25
_VISIBLE_WEIGHT = 0.5
_SPREAD = 12
_SPREAD_FLOOR = 0.2

_RARE = 2
_SHORT_QUERY = 8
_MAX_HOSTS = 8
_MAX_PHRASES = 32
_MAX_USES = 2500
"""The uses that one query may read. The commonest words cost most and say least, so they are left out."""
_CONTENDERS = 100


class Ranking:
    def __init__(self, postings: Postings, query: str) -> None:
        self.scores: dict[int, float] = defaultdict(float)
        """Each matching message's score, by its own words alone."""
        self.weights: dict[Phrase, float] = {}
        self._lengths = postings.lengths
        self._uses: dict[int, list[tuple[Phrase, float]]] = defaultdict(list)
        slope = _LENGTH_PENALTY * len(self._lengths) / max(1, sum(self._lengths))
        asked = phrases(query)
        for phrase, forms in _affordable(postings, asked):
            uses, weight = _weighed(postings, forms)
            weight *= _CODE_WEIGHT if asked[phrase] else 1
            self.weights = {form: weight * share for form, share in forms.items()} | self.weights | {phrase: weight}
            for message, count in uses.items():
                density = count / (1 - _LENGTH_PENALTY + slope * self._lengths[message])
                self._uses[message].append((phrase, density))
                self.scores[message] += weight * density / (density + _SATURATION)

    def exclude(self, message: int) -> None:
        self.scores.pop(message, None)
        self._uses.pop(message, None)

    def best(self, before: int) -> Iterator[int]:
        """Messages, best first. A topic spans several messages, so a hit lowers the standing of those near it."""
        contenders = nlargest(_CONTENDERS, zip(self.scores.values(), self.scores, strict=True))
        standing = {
            message: self._score_among_neighbours(message)
            * (_RECENT + len(self._lengths) - message) ** -_DECAY
            * (_VISIBLE_WEIGHT if message >= before else 1)
            for _, message in contenders
        }
        while standing:
            best = max(standing, key=standing.__getitem__)
            del standing[best]
            yield best
            for message in standing.keys() & range(best - _SPREAD, best + _SPREAD):
                standing[message] *= max(_SPREAD_FLOOR, abs(message - best) / _SPREAD)

    def _score_among_neighbours(self, message: int) -> float:
        """A reply often leaves its subject to the messages around it, so their words count in part as its own."""
        pooled: dict[Phrase, float] = defaultdict(float)
        for other in range(message - _NEIGHBOURS, message + _NEIGHBOURS + 1):
            share = 1 if other == message else _NEIGHBOUR_SHARE
            for phrase, density in self._uses.get(other, ()):
                pooled[phrase] += share * density
        return sum(self.weights[phrase] * density / (density + _SATURATION) for phrase, density in pooled.items())


def _weighed(postings: Postings, forms: Forms) -> tuple[dict[int, float], float]:
    """How often each message uses a phrase in any form, and how much the phrase says."""
    uses: dict[int, float] = defaultdict(float)
    total = 0
    for form, share in forms.items():
        for message, count in postings.uses(form).items():
            uses[message] += share * count
            total += count
    rarity = math.log((len(postings.lengths) + 1) / (len(uses) + 0.5))
    # A message repeats the words of its topic, and not its pleasantries. That holds in any language.
    topicality = min(_MAX_TOPICALITY, (total + 4) / (len(uses) + 2))
    return uses, rarity**2 * topicality


def _affordable(postings: Postings, asked: Collection[Phrase]) -> Iterator[tuple[Phrase, Forms]]:
    """The query's rarest phrases that the history may hold."""
    frequency = {word: postings.frequency(word) for word in {word for phrase in asked for word in phrase}}
    costs = {phrase: min(frequency[word] for word in phrase) for phrase in asked}
    spent = taken = 0
    for phrase in sorted(asked, key=lambda phrase: (costs[phrase], -len(phrase))):
        cost = costs[phrase]
        if taken >= _MAX_PHRASES or (spent and spent + cost > _MAX_USES):
            return
        forms = {phrase: 1.0} if cost else {}
        if len(phrase) == 1 and (len(asked) <= _SHORT_QUERY or not cost):
            for word in _kin(postings, phrase[0], cost):
                if 0 < (extra := postings.frequency(word)) <= _MAX_USES - spent - cost:
                    forms[word,] = _KIN_SHARE
                    cost += extra
        if forms:
            spent += cost
            taken += 1
            yield phrase, forms


def _kin(postings: Postings, word: bytes, frequency: int) -> list[bytes]:
    """A word's other forms and, if it is hardly used (perhaps only by the question), the identifiers that hold it."""
    kin = inflections(word)
    if frequency <= _RARE and len(word.decode()) >= 4:
        kin += [host for host in postings.hosts(word, _MAX_HOSTS) if host != word and host not in kin]
    return kin
