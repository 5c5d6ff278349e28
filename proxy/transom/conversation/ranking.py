"""How well each message answers a query's words: BM25, adapted to the way a conversation runs."""

import math
from collections import defaultdict
from collections.abc import Iterator
from heapq import nlargest

from transom.conversation.postings import Postings
from transom.conversation.terms import Phrase, inflections, phrases

_SATURATION = 1.2
_LENGTH_PENALTY = 0.3
_MAX_TOPICALITY = 3
_KIN_WEIGHT = 0.5
"""What a use of another form of a word counts, or of a longer word that holds it."""
_RARE = 2
_MAX_HOSTS = 8
_MAX_PHRASES = 48
_MAX_USES = 5000
"""The uses that one query may read. The commonest words cost most and say least, so they are left out."""
_CONTENDERS = 150
_NEIGHBOURS = (-3, -2, -1, 1, 2, 3)
_NEIGHBOUR_WEIGHT = 0.15
_OLDEST_WEIGHT = 0.5
_VISIBLE_WEIGHT = 0.5
_SPREAD = 12
_SPREAD_FLOOR = 0.4


def score(postings: Postings, query: str) -> tuple[dict[int, float], dict[Phrase, float]]:
    """The score of each message that matches, and the weight of each phrase that was found."""
    lengths = postings.lengths
    floor = _SATURATION * (1 - _LENGTH_PENALTY)
    slope = _SATURATION * _LENGTH_PENALTY * len(lengths) / max(1, sum(lengths))
    scores: dict[int, float] = defaultdict(float)
    weights: dict[Phrase, float] = {}
    for forms in _affordable(postings, query):
        counts: dict[int, float] = defaultdict(float)
        total = 0
        for form, share in forms.items():
            for message, count in postings.uses(form).items():
                counts[message] += share * count
                total += count
        if not counts:
            continue
        rarity = math.log(1 + (len(lengths) - len(counts) + 0.5) / (len(counts) + 0.5))
        # A message repeats the words of its topic, and not its pleasantries. That holds in any language.
        weight = rarity * min(_MAX_TOPICALITY, total / len(counts))
        weights |= {form: weight * share for form, share in forms.items()}
        for message, uses in counts.items():
            scores[message] += weight * uses / (uses + floor + slope * lengths[message])
    return scores, weights


def ranked(scores: dict[int, float], length: int, before: int) -> Iterator[int]:
    """Messages, best first. A topic spans several messages: they vouch for each other, and one stands for them all."""
    standing = {}
    for message in nlargest(_CONTENDERS, scores, key=lambda message: (scores[message], message)):
        support = sum(scores.get(message + step, 0) for step in _NEIGHBOURS)
        recency = _OLDEST_WEIGHT + (1 - _OLDEST_WEIGHT) * message / length
        visibility = _VISIBLE_WEIGHT if message >= before else 1
        standing[message] = (scores[message] + _NEIGHBOUR_WEIGHT * support) * recency * visibility
    while standing:
        best = max(standing, key=standing.__getitem__)
        del standing[best]
        yield best
        for message in standing.keys() & range(best - _SPREAD, best + _SPREAD):
            standing[message] *= max(_SPREAD_FLOOR, abs(message - best) / _SPREAD)


def _affordable(postings: Postings, query: str) -> Iterator[dict[Phrase, float]]:
    """The query's rarest phrases, each as its forms and what a use of them counts."""
    asked = phrases(query)
    frequency = {word: postings.frequency(word) for word in {word for phrase in asked for word in phrase}}
    costs = {phrase: min(frequency[word] for word in phrase) for phrase in asked}
    spent = taken = 0
    for phrase in sorted(asked, key=lambda phrase: (costs[phrase], -len(phrase))):
        cost = costs[phrase]
        if taken >= _MAX_PHRASES or (spent and spent + cost > _MAX_USES):
            return
        forms = {phrase: 1.0} if cost else {}
        for word in _kin(postings, phrase[0], cost) if len(phrase) == 1 else ():
            if 0 < (extra := postings.frequency(word)) <= _MAX_USES - spent - cost:
                forms.setdefault((word,), _KIN_WEIGHT)
                cost += extra
        spent += cost
        taken += bool(forms)
        yield forms


def _kin(postings: Postings, word: bytes, frequency: int) -> list[bytes]:
    kin = inflections(word)
    # A word that is hardly used may be part of an identifier. Its few uses may be the question's own.
    if frequency <= _RARE and len(word.decode()) >= 4:
        kin += [host for host in postings.hosts(word, _MAX_HOSTS) if host != word and host not in kin]
    return kin
