"""Where hidden text took its words from.

Transom keeps no copy of a message, so after an edit it could not tell which words have left. Therefore each word of a
handoff, a note or a hidden round is traced when it is written: a `Source` names one message that holds it.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence, Set
from itertools import accumulate

from msgspec.structs import replace

from transom.history.history import History
from transom.history.items import Item, Role
from transom.history.steps import Source
from transom.history.words import find_word, is_identifier, searchable

SYSTEM = -1
"""Stands for the system prompt in a `Source`."""

_MESSAGES_AT_ONCE = 200


def trace(history: History, system: str, words: Set[str], seen: Sequence[int]) -> tuple[Source, ...]:
    """The sources of new hidden text, among the system prompt and the positions of the messages that the model saw.

    Tool results are most of an agent's history, so only identifiers and numbers are looked for in them.
    """
    sources = in_system_prompt(history, system, words)
    said = [at for at in seen if history.roles[at] != Role.TOOL]
    sources += _find(history, words - words_in(sources), said, _without_results)
    identifiers = set(filter(is_identifier, words - words_in(sources)))
    return sources + _find(history, identifiers, seen, _results)


def in_system_prompt(history: History, system: str, words: Set[str]) -> tuple[Source, ...]:
    if not words:
        return ()
    text = searchable("\n".join([system, *(history[at].text for at in range(history.head))]))
    found = sorted(word for word in words if find_word(text, word) >= 0)
    return (Source(" ".join(found), SYSTEM),) if found else ()


def in_messages(history: History, words: Set[str], positions: Sequence[int]) -> tuple[Source, ...]:
    return _find(history, words, positions, Item.transcript)


def words_in(sources: Iterable[Source]) -> set[str]:
    return {word for source in sources for word in source.words.split()}


def narrowed(sources: Iterable[Source], words: Set[str]) -> tuple[Source, ...]:
    """With each of these words once, and no others."""
    left, kept = set(words), []
    for source in sources:
        if held := left.intersection(source.words.split()):
            kept.append(replace(source, words=" ".join(sorted(held))))
            left -= held
    return tuple(kept)


def _find(
    history: History, words: Set[str], positions: Sequence[int], text_of: Callable[[Item], str]
) -> tuple[Source, ...]:
    """Each word gets the oldest message that holds it, because clients rewrite their newest messages most."""
    left = set(words)
    found: dict[int, list[str]] = {}
    for start in range(0, len(positions), _MESSAGES_AT_ONCE):
        if not left:
            break
        batch = positions[start : start + _MESSAGES_AT_ONCE]
        texts = [searchable(text_of(history.peek(at))) for at in batch]
        ends = list(accumulate(len(text) + 1 for text in texts))
        joined = "\n".join(texts)
        for word in sorted(left):
            if (offset := find_word(joined, word)) >= 0:
                found.setdefault(batch[bisect_right(ends, offset)], []).append(word)
                left.remove(word)
    return tuple(Source(" ".join(held), history.id_of(at)) for at, held in sorted(found.items()))


def _without_results(item: Item) -> str:
    return (replace(item, results=()) if item.results else item).own_transcript()


def _results(item: Item) -> str:
    return "\n".join([*(result.text for result in item.results), item.enclosed])
