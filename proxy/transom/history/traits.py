"""What about a message bears on keeping it."""

import re
from array import array
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import compress, count
from operator import not_
from typing import Any

import msgspec
from msgspec.structs import replace

from transom.history.history import History
from transom.history.items import Item, Role
from transom.history.kinds import Kind, Outcome, blocks, is_rejection, outcome_of
from transom.history.targets import target_of
from transom.history.wording import Force, force_of, outer_sentences, pins, topic_of
from transom.lru import Memo

_BEGINNING_CHARACTERS = 40


class CallTraits(msgspec.Struct, frozen=True, gc=False):
    id: str
    name: str
    number: int
    """Its place among the calls of its message."""
    target: int
    """Equal for calls that touched the same file, or ran the same command."""


class Traits(msgspec.Struct, frozen=True, gc=False):
    """What a rollover needs to know of every message. It holds no text."""

    length: int = 0
    """The characters of its text, without the white space at its ends."""
    has_attachments: bool = False
    typed: int = 0
    """The bytes that the user typed."""
    typed_in_result: bool = False
    """All of them came inside a tool result."""
    wording: int = 0
    """Equal for messages in which the same was typed."""
    topic: Sequence[int] = ()
    """The hashes of the words that were typed."""
    force: Force = Force.NONE
    rule_topic: Sequence[int] = ()
    """The same, for the sentences that are explicit rules."""
    has_pins: bool = False
    subjects: frozenset[str] = frozenset()
    """Those of its standing blocks."""
    beginning: int = 0
    """Equal for system messages that begin with the same words."""
    kinds: frozenset[Kind] = frozenset()
    has_results: bool = False
    changes_tools: bool = False
    compaction: bool = False
    running: frozenset[str] = frozenset()
    ended: tuple[str, ...] = ()
    """The ids of the calls that its results end."""
    outcomes: Mapping[str, Outcome] | None = None
    """By the same ids, unless all are plain."""
    tools: frozenset[str] = frozenset()
    calls: tuple[CallTraits, ...] = ()
    rejected: frozenset[str] = frozenset()
    """The ids of the calls that the user rejected with a reason."""
    is_unusual: bool = False
    """It is more than a plain request, reply, call or result, as most of a long history is."""


# It holds the longest history that is allowed, which one rollover reads several times.
_known: Memo[int, Traits] = Memo(300_000)
# Short histories are quickly read again, and must not fill that.
_known_of_short: Memo[int, Traits] = Memo(10_000)
_SHORT_HISTORY = 100


def traits_of(history: History, stop: int) -> list[Traits]:
    """Those of the messages before `stop`. Each message is read once while its cache lasts."""
    known = _known_for(history)
    fingerprints = history.facts.fingerprints[:stop]
    traits: list[Any] = list(map(known.get, fingerprints))
    for index in compress(count(), map(not_, traits)):
        fingerprint = fingerprints[index]
        # A message may repeat one that this loop has read.
        traits[index] = known.get(fingerprint) or known.keep(fingerprint, _traits(history.load(index)))
    return traits


def clear_traits() -> None:
    """A subject may be the path of a user's file, so these go when a conversation is forgotten."""
    _known.clear()
    _known_of_short.clear()


def _known_for(history: History) -> Memo[int, Traits]:
    return _known if len(history) > _SHORT_HISTORY else _known_of_short


def _traits(item: Item) -> Traits:
    results, running = item.results, _shared(item.running)
    ended: dict[str, Outcome] = {}
    for result in results:
        if result.call_id not in running:
            ended.setdefault(result.call_id, outcome_of(result))
    traits = Traits(
        length=len(item.text.strip()),
        has_attachments=item.role == Role.USER and bool(item.media) and not results,
        has_results=bool(results),
        changes_tools=item.changes_tools,
        compaction=item.compaction,
        running=running,
        ended=tuple(ended),
        outcomes=ended if any(ended.values()) else None,
        tools=_common(*[call.name for call in item.calls]),
        calls=tuple([CallTraits(call.id, call.name, n, hash(target_of(call))) for n, call in enumerate(item.calls)]),
        rejected=_shared([one.call_id for one in results if one.failed and is_rejection(one.text)]),
    )
    if item.role == Role.SYSTEM:
        traits = replace(traits, beginning=hash(_beginning(item.text)), has_pins=bool(pins(item.text)))
    if item.role in (Role.USER, Role.TOOL, Role.SYSTEM):
        traits = _with_blocks(traits, item)
    is_unusual = traits.kinds - {Kind.TYPED} or running or item.changes_tools or item.compaction or traits.rejected
    return replace(traits, is_unusual=True) if is_unusual else traits


def _with_blocks(traits: Traits, item: Item) -> Traits:
    parts = blocks(item)
    if not parts:
        return traits
    typed = [block for block in parts if block.kind is Kind.TYPED]
    text = "\n".join(block.text for block in typed)
    forces = {text[start:stop]: force_of(text[start:stop]) for start, stop in outer_sentences(text)}
    rules = [sentence for sentence, force in forces.items() if force]
    return replace(
        traits,
        typed=len(text.encode()),
        typed_in_result=all(block.in_result for block in typed),
        wording=hash(text),
        topic=array("q", topic_of(*forces)),
        force=max(forces.values(), default=Force.NONE),
        rule_topic=tuple(topic_of(*rules)),
        has_pins=traits.has_pins or any(pins(block.text) for block in typed if not block.in_result),
        subjects=_shared([block.subject for block in parts if block.kind is Kind.STANDING]),
        kinds=_common(*{block.kind for block in parts}),
    )


def _beginning(text: str) -> str:
    """A countdown or a clock changes only its digits."""
    return re.sub(r"\d+", "0", text.lstrip()[: 2 * _BEGINNING_CHARACTERS])[:_BEGINNING_CHARACTERS]


_EMPTY: frozenset[Any] = frozenset()


def _shared(values: Sequence[Any]) -> frozenset[Any]:
    """An empty set takes 200 bytes, and most of these are empty."""
    return frozenset(values) if values else _EMPTY


@lru_cache(1000)
def _common(*values: Any) -> frozenset[Any]:
    """Few sets of tools or of kinds occur, so messages share them."""
    return frozenset(values)
