"""Who wrote each block of a user message, and what else about a message bears on keeping it."""

import re
from collections.abc import Iterator, Sequence
from enum import IntEnum, auto
from functools import cache
from typing import Any, NamedTuple

from transom.history.clients import all_clients
from transom.history.history import History
from transom.history.items import Item, Role
from transom.history.targets import target_of
from transom.history.wording import Force, assents, sentences
from transom.lru import Memo

_ALIKE_CHARACTERS = 20
_KEEP = re.compile(r"<keep>((?:(?!<keep>).)*?)</keep>", re.DOTALL | re.IGNORECASE)
# Programs put a label, such as "Observation:" or a tag, before the output that they pass on.
_LABEL = re.compile(r"[^\W\d]+(?: [^\W\d]+){0,2}[:：]|<\w+>|\[[^\]\d\n]+\]")


class Kind(IntEnum):
    TYPED = auto()
    PROGRAM = auto()
    STANDING = auto()
    """A program's, of which every window holds the newest."""
    SKILL = auto()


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


def blocks(item: Item) -> list[tuple[Kind, str]]:
    found = (one for block in item.blocks or (item.text,) for one in _split(block))
    return [(kind, text) for kind, text in found if text.strip()]


def text_of(item: Item, kind: Kind) -> str:
    return "\n".join(text for its_kind, text in blocks(item) if its_kind is kind)


def summary_in(item: Item) -> str:
    """The block in which a known client gives the summary of the history that it has compacted."""
    parts = blocks(item) if item.role == Role.USER else []
    return next((text for _, text in parts if _any_of("summaries").match(text.lstrip())), "")


def is_blanked(result: str) -> bool:
    """Whether a known client has put this text in place of an old result."""
    return bool(_any_of("blanked_results").match(result))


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
        rejected=_shared([one.call_id for one in results if one.failed and _any_of("rejections").match(one.text)]),
    )
    if item.role != Role.SYSTEM and not (item.role == Role.USER and item.text):
        return traits
    parts = blocks(item) if item.role == Role.USER else []
    typed = "\n".join(text for kind, text in parts if kind is Kind.TYPED)
    said = list(sentences(typed))
    return traits._replace(
        typed=len(typed.encode()),
        force=max((one.force for one in said), default=Force.NONE),
        second_thought=any(one.second_thought for one in said),
        wording=hash(typed),
        beginning=hash(_beginning(item, parts, typed)),
        keeps=bool(kept_texts(item.text if item.role == Role.SYSTEM else typed)),
        kinds=_shared([kind for kind, _ in parts]),
    )


def _beginning(item: Item, parts: list[tuple[Kind, str]], typed: str) -> str:
    if item.role == Role.SYSTEM:
        # A countdown or a clock changes only its digits.
        return re.sub(r"\d+", "0", item.text.lstrip()[: 4 * _ALIKE_CHARACTERS])[: 2 * _ALIKE_CHARACTERS]
    if standing := next((text for kind, text in parts if kind is Kind.STANDING), ""):
        return standing.lstrip()[:_ALIKE_CHARACTERS]
    start = typed.lstrip()[:_ALIKE_CHARACTERS]
    start = label[0] if (label := _LABEL.match(start)) else start
    # A person begins many rules with "From now on".
    return typed if any(one.force >= Force.RULE for one in sentences(start)) else start


def _split(block: str) -> Iterator[tuple[Kind, str]]:
    tags, patterns = _marks()
    rest = block
    while opened := tags.match(rest):
        inside, closing, after = rest.partition(f"</{opened[1]}>")
        yield Kind.PROGRAM, inside + closing
        rest = after.lstrip()
    last = ""
    if (tag := rest.rstrip().rpartition("</")[2].removesuffix(">")) in all_clients().program_tags:
        before, opening, inside = rest.partition(f"<{tag}>")
        rest, last = before.rstrip() if opening else rest, opening + inside
    yield next((kind for kind, pattern in patterns if pattern.match(rest)), Kind.TYPED), rest
    yield Kind.PROGRAM, last


_EMPTY: frozenset[Any] = frozenset()


def _shared(values: Sequence[Any]) -> frozenset[Any]:
    """An empty set takes 200 bytes, and most of these are empty."""
    return frozenset(values) if values else _EMPTY


@cache
def _any_of(row: str) -> re.Pattern[str]:
    return re.compile("|".join(getattr(all_clients(), row)))


@cache
def _marks() -> tuple[re.Pattern[str], list[tuple[Kind, re.Pattern[str]]]]:
    known = all_clients()
    rows = (
        (Kind.SKILL, known.skill_blocks),
        (Kind.STANDING, known.standing_blocks),
        (Kind.PROGRAM, known.program_blocks),
    )
    tags = re.compile(rf"\s*<({'|'.join(known.program_tags)})>")
    return tags, [(kind, re.compile(rf"\s*(?:{'|'.join(patterns)})")) for kind, patterns in rows]
