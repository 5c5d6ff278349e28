"""Which of the passages that have left the window go in front of a newly typed message.

A message that asks for something which the history has may take the whole allowance. For any other, recall is a guess,
and gets a share of a usual exchange. That keeps its cost in proportion to the conversation's own.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import chain, islice
from typing import NamedTuple

from transom.history.items import Role
from transom.search.index import CORRECTION, Index, Passage
from transom.search.ranking import Ranking
from transom.search.words import fold, is_unspaced, lists, words

LABEL_TOKENS = 10

# How much of a message, by rarity, one passage must hold.
_ASKED = 0.2
_GUESSED = 0.12
_CLEAR = 0.5

# A request is brief, and a statement counts for less than a question. Unspaced scripts yield more words.
_MAX_ASKED_WORDS = 14
_STATEMENT_WEIGHT = 0.22
_UNSPACED_WORD = 0.3

_GUESS_RARITY = 1.8
"""The least that a guess must match unless it is clear, counted in words that occur once."""
_GUESS_EXCHANGES = 0.55
_GUESS_SHARE = 0.3
"""A guess may spend the lesser of these: a part of a usual exchange, and a part of the allowance."""
_MIN_GUESS = 80
_CLEAR_TOKENS = 110
"""A clear guess always has space for one passage."""
_GUESS_DISTANCE = 2
_BYTES_PER_TOKEN = 4

_FLOOR = 0.1
"""The share of the best score that a passage needs."""
_LEADING = 0.7
_VIEW_MARGIN = 0.3
"""Nothing is recalled below this share of the best score in view."""
_ENOUGH_FOUND = 300
_CONTENDERS = 32
_STRONGEST = 20
_LEADERS = 3
_MAX_PASSAGES = 24
_MAX_MISFITS = 3

_CORRECTED = 5
"""Corrections are sought for this many of the best passages."""
_SOON = 4
"""Within this many messages, a correction needs no word in common."""
_OPENING_CHARACTERS = 24
"""A message that follows soon and has its cue this early is a correction at any length."""
# A link is counted in shared words that occur once. A correction needs one for every `_LINK_BYTES` of it.
_LINK_BYTES = 120
_SOON_LINK = 2.0
_MIN_LINK = 0.3
_MAX_LINK_WORDS = 16
_MAX_LINK_USES = 100

_JUDGED_END = 1000
_LONGEST_QUESTION = 300
_TAG = r"</?[A-Za-z][\w-]{0,40}(?: [^<>\n]{0,200})?>"
_FENCE = re.compile(rf"^(?:```.*|{_TAG})|{_TAG}$", re.MULTILINE)
_SENTENCE = re.compile(r".+?(?:[.!?]+(?:\s|$)|[\n。！？؟]|$)", re.DOTALL)


class InView(NamedTuple):
    start: int
    """The model can see every message from this one on, the `quoted` ones whole, and the passages already `shown`."""
    quoted: Iterable[int] = ()
    shown: tuple[Passage, ...] = ()


def recall(
    index: Index, question: int, text: str, view: InView, most_tokens: int, tokens_of: Callable[[Passage], int]
) -> tuple[Passage, ...]:
    """The passages for the message at `question`, of which a person typed `text`, in time order."""
    ranking, asking = Ranking(index, text, question, _ENOUGH_FOUND), _asking_share(text)
    subjects = ranking.subjects
    # In a language that the lists lack, small talk is known by being one plain word that asks nothing.
    if not (subjects and ranking.own) or (not asking and len(subjects) == 1 and not any(map(str.isdigit, subjects[0]))):
        return ()
    edge, seen = index.firsts[min(view.start, question)], _seen(index, view)
    matches, visible = ranking.contenders(chain(range(edge, ranking.end), seen), _CONTENDERS)

    # An answer need not repeat the words of the passage beside it, and a question in view is no answer.
    beside = {*matches, *(number + step for number in matches[:_STRONGEST] for step in (-1, 1))}
    scores = ranking.scores([number for number in beside - seen if 0 <= number < edge])
    rivals = ranking.scores([number for number in visible[:_STRONGEST] if not _is_question(index, number)])

    brief = sum(_UNSPACED_WORD if is_unspaced(word) else 1 for word in subjects) <= _MAX_ASKED_WORDS
    force = brief * (_STATEMENT_WEIGHT + (1 - _STATEMENT_WEIGHT) * asking)
    share = ranking.share(matches[:_STRONGEST])
    # The answer that is in view may have been corrected by something that is not.
    order: Iterable[int] = islice(ranking.best(rivals), int(force * ranking.share(rivals) >= _ASKED))
    if _beats(index, ranking, scores, rivals):
        floor = _FLOOR * max(scores.values())
        best = ranking.best({number: score for number, score in scores.items() if score >= floor})
        if force * share >= _ASKED:
            order = chain(order, best)
        elif share >= _CLEAR or (share >= _GUESSED and share * ranking.asked >= _GUESS_RARITY * ranking.rarity(1)):
            exchange = index.offsets[ranking.end] / _BYTES_PER_TOKEN / max(1, index.roles.count(Role.USER, 0, question))
            guess = int(min(_GUESS_EXCHANGES * exchange, _GUESS_SHARE * most_tokens))
            most_tokens = min(most_tokens, max(guess * (guess >= _MIN_GUESS), _CLEAR_TOKENS * (share >= _CLEAR)))
            order = chain(order, _apart(index, best, view.shown))

    chosen: set[int] = set()
    marked, misfits = cache(lambda: set(index.holding(CORRECTION, ranking.end))), 0

    def cost(numbers: Iterable[int]) -> tuple[set[int], int]:
        """Those that are new, and their tokens. No word is less than a token, which spares counting what cannot fit."""
        group = {each for each in numbers if each < edge} - seen - chosen
        if (least := sum(index.spaces(each) + LABEL_TOKENS for each in group)) > most_tokens:
            return group, least
        return group, sum(tokens_of(index.passage(each)) + LABEL_TOKENS for each in group)

    for rank, number in enumerate(islice(order, _MAX_PASSAGES)):
        group, tokens = cost([number])
        if tokens <= most_tokens and rank < _CORRECTED:
            group, tokens = cost(_with_corrections(index, ranking, number, marked()))
        if tokens <= most_tokens:
            chosen, most_tokens = chosen | group, most_tokens - tokens
        elif (misfits := misfits + 1) == _MAX_MISFITS:
            break
    return tuple(map(index.passage, sorted(chosen)))


def own_words(blocks: list[str]) -> str:
    """The question among the files and instructions that a client has put around it, or else all of the text."""
    # One who writes and then pastes code is asking about that code.
    parts = (part for block in blocks for part in ([block] if block.find("```") > 0 else _FENCE.split(block)))
    asked = [part for part in parts if len(part) <= _LONGEST_QUESTION and _asking_share(part) > 1 / 2]
    return "\n".join(asked or blocks)


def _asking_share(text: str) -> float:
    """How much of a text is questions. Of a long text, the end is judged."""
    sentences = _SENTENCE.findall(text.strip()[-_JUDGED_END:])
    return sum(map(len, filter(_asks, sentences))) / max(1, sum(map(len, sentences)))


def _asks(sentence: str) -> bool:
    return sentence.rstrip().endswith(("?", "？", "؟")) or bool(lists().asking.search(fold(sentence)))


def _is_question(index: Index, number: int) -> bool:
    if index.roles[index.messages[number]] != Role.USER:
        return False
    return all(_asks(sentence[0]) for sentence in _SENTENCE.finditer(index.folded(number).strip()))


def _seen(index: Index, view: InView) -> set[int]:
    return set(index.overlapping(view.shown)).union(*map(index.passages, view.quoted))


def _beats(index: Index, ranking: Ranking, scores: dict[int, float], rivals: dict[int, float]) -> bool:
    """Whether a leading passage is one that no passage in view stands in for."""

    def stands_in(rival: int, number: int) -> bool:
        # A later passage on the same subject may have changed the answer, unless it has nothing new.
        return ranking.holds_all_of(rival, number) and (
            rival > number or ranking.plain.union(words(index.folded(rival))).issuperset(words(index.folded(number)))
        )

    best = max(scores.values(), default=0)
    if best <= _VIEW_MARGIN * max(rivals.values(), default=0):
        return False
    leaders = sorted(filter(ranking.own.__contains__, scores), key=scores.__getitem__, reverse=True)[:_LEADERS]
    return any(
        not any(stands_in(rival, number) for rival in rivals)
        for number in leaders
        if scores[number] >= _LEADING * scores[leaders[0]]
    )


def _apart(index: Index, order: Iterable[int], shown: tuple[Passage, ...]) -> Iterator[int]:
    """A guess is better spent on an exchange of which nothing has come back yet."""
    taken = {passage.index for passage in shown}
    for number in order:
        message = index.messages[number]
        if taken.isdisjoint(range(message - _GUESS_DISTANCE, message + _GUESS_DISTANCE + 1)):
            taken.add(message)
            yield number


def _with_corrections(index: Index, ranking: Ranking, number: int, marked: set[int]) -> list[int]:
    """A passage, the two that are likeliest to correct it, and the likeliest to correct the later of those."""
    found = _correcting(index, ranking, number, marked)[:2]
    return [number, *found, *(_correcting(index, ranking, max(found), marked)[:1] if found else ())]


def _correcting(index: Index, ranking: Ranking, number: int, marked: set[int]) -> list[int]:
    """A correction follows soon, or repeats rare words. A long one shares more of them by chance, so it needs more."""
    soon = range(number + 1, index.firsts[min(index.messages[number] + _SOON + 1, len(index))])
    links = {each: _SOON_LINK for each in marked.intersection(soon) if index.roles[index.messages[each]] == Role.USER}
    held = set(words(index.folded(number))) - ranking.plain
    counted = zip(index.uses(held, ranking.end), held, strict=True)
    for uses, word in sorted([each for each in counted if 1 < each[0] <= _MAX_LINK_USES])[:_MAX_LINK_WORDS]:
        link = ranking.rarity(uses) / ranking.rarity(1)
        for each in marked.intersection(index.holding(word, ranking.end)):
            links[each] = links.get(each, 0) + link
    strengths = (
        (link / max(_MIN_LINK, (index.offsets[each + 1] - index.offsets[each]) / _LINK_BYTES), each)
        for each, link in links.items()
        if each > number
    )
    found = [each for strength, each in sorted(strengths, reverse=True) if strength >= 1]
    at_once = [each for each in sorted(marked.intersection(soon)) if _opens_with_correction(index, each)][:1]
    return list(dict.fromkeys(at_once + found))


def _opens_with_correction(index: Index, number: int) -> bool:
    message = index.messages[number]
    opens = index.roles[message] == Role.USER and number == index.firsts[message]
    return opens and lists().corrections.search(index.folded(number)[:_OPENING_CHARACTERS]) is not None
