"""What about a message bears on keeping it."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from transom.history.history import History
from transom.history.items import Item, Role
from transom.history.kinds import Block, Kind, blocks, is_rejection
from transom.history.targets import target_of
from transom.history.wording import Force, assents, sentences
from transom.lru import Memo

_ALIKE_CHARACTERS = 20
_KEEP = re.compile(r"<keep>((?:(?!<keep>).)*?)</keep>", re.DOTALL | re.IGNORECASE)
# Programs put a label, such as "Observation:" or a tag, before the output that they pass on.
_LABEL = re.compile(r"[^\W\d]+(?: [^\W\d]+){0,2}[:：]|<\w+>|\[[^\]\d\n]+\]")


class CallTraits(NamedTuple):
    id: str
    name: str
    target: int
    """Equal for calls that touched the same file, or ran the same command."""


class Traits(NamedTuple):
    """What a rollover needs to know of every message. It holds no text."""

    typed: int = 0
    """The bytes that the user typed."""
    force: Force = Force.NONE
    second_thought: bool = False
    assents: bool = False
    wording: int = 0
    """Equal for messages in which the same was typed."""
    beginning: int = 0
    """Equal for messages that begin alike."""
    keeps: bool = False
    kinds: frozenset[Kind] = frozenset()
    has_results: bool = False
    changes_tools: bool = False
    compaction: bool = False
    running: frozenset[str] = frozenset()
    ended: frozenset[str] = frozenset()
    """The ids of the calls that its results end."""
    tools: frozenset[str] = frozenset()
    calls: tuple[CallTraits, ...] = ()
    rejected: frozenset[str] = frozenset()
    """The ids of the calls that the user rejected with a reason."""


# It holds the longest history that is allowed, which one rollover reads several times.
_known: Memo[int, Traits] = Memo(300_000)
# Short histories are quickly read again, and must not fill that.
_known_of_short: Memo[int, Traits] = Memo(10_000)
_SHORT_HISTORY = 100


def traits_of(history: History, stop: int) -> list[Traits]:
    """Those of the messages before `stop`. Each message is read once while its cache lasts."""
    known = _known_for(history)
    return [
        known.get(fingerprint) or known.keep(fingerprint, _traits(history.load(index)))
        for index, fingerprint in enumerate(history.facts.fingerprints[:stop])
    ]


def _known_for(history: History) -> Memo[int, Traits]:
    return _known if len(history) > _SHORT_HISTORY else _known_of_short


def kept_texts(text: str) -> list[str]:
    return [found[0] for found in _KEEP.finditer(text)]


def without_kept(text: str) -> str:
    return _KEEP.sub("\n", text)


def _traits(item: Item) -> Traits:
    results, running = item.results, _shared(item.running)
    traits = Traits(
        assents=item.role == Role.ASSISTANT and assents(item.text),
        has_results=bool(results),
        changes_tools=item.changes_tools,
        compaction=item.compaction,
        running=running,
        ended=_shared([one.call_id for one in results if one.call_id not in running]),
        tools=_shared([call.name for call in item.calls]),
        calls=tuple([CallTraits(call.id, call.name, hash(target_of(call))) for call in item.calls]),
        rejected=_shared([one.call_id for one in results if one.failed and is_rejection(one.text)]),
    )
    if item.role != Role.SYSTEM and not (item.role == Role.USER and item.text):
        return traits
    parts = blocks(item) if item.role == Role.USER else []
    typed = "\n".join(block.text for block in parts if block.kind is Kind.TYPED)
    said = list(sentences(typed))
    return traits._replace(
        typed=len(typed.encode()),
        force=max((one.force for one in said), default=Force.NONE),
        second_thought=any(one.second_thought for one in said),
        wording=hash(typed),
        beginning=hash(_beginning(item, parts, typed)),
        keeps=bool(kept_texts(item.text if item.role == Role.SYSTEM else typed)),
        kinds=_shared([block.kind for block in parts]),
    )


def _beginning(item: Item, parts: list[Block], typed: str) -> str:
    if item.role == Role.SYSTEM:
        # A countdown or a clock changes only its digits.
        return re.sub(r"\d+", "0", item.text.lstrip()[: 4 * _ALIKE_CHARACTERS])[: 2 * _ALIKE_CHARACTERS]
    if standing := next((block.text for block in parts if block.kind is Kind.STANDING), ""):
        return standing.lstrip()[:_ALIKE_CHARACTERS]
    start = typed.lstrip()[:_ALIKE_CHARACTERS]
    start = label[0] if (label := _LABEL.match(start)) else start
    # A person begins many rules with "From now on".
    return typed if any(one.force >= Force.RULE for one in sentences(start)) else start


_EMPTY: frozenset[Any] = frozenset()


def _shared(values: Sequence[Any]) -> frozenset[Any]:
    """An empty set takes 200 bytes, and most of these are empty."""
    return frozenset(values) if values else _EMPTY
