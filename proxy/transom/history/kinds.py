"""Who wrote each block of a user message, and what else about a message bears on keeping it."""

import re
import tomllib
from collections.abc import Iterator
from enum import Enum, IntEnum, auto
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from transom.history.clients import all_clients
from transom.history.history import History
from transom.history.items import Item, Role
from transom.lru import Memo

_ALIKE_CHARACTERS = 20
# Rules are looked for at the two ends of a long message: its middle is what was pasted.
_READ_AT_EACH_END = 1500
_KEEP = re.compile(r"<keep>((?:(?!<keep>).)*?)</keep>", re.DOTALL | re.IGNORECASE)
_SENTENCE = re.compile(r"(?:[^.!?\n。！？]|[.!?](?=\S))+[.!?。！？]*")
_CLAUSE_END = re.compile(r"[,;:，；：]\s*|\s[-–—]\s")


class Kind(Enum):
    TYPED = auto()
    PROGRAM = auto()
    STANDING = auto()
    """A program's, of which every window holds the newest."""
    SKILL = auto()


class Force(IntEnum):
    """How much a sentence reads like a standing instruction."""

    NONE = 0
    HINT = 1
    RULE = 2
    CORRECTION = 3


class Traits(NamedTuple):
    """What a rollover needs to know of every message. It holds no text."""

    typed: int = 0
    """The bytes that the user typed."""
    force: Force = Force.NONE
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


_known: Memo[int, Traits] = Memo(100_000)


def traits_of(history: History, stop: int) -> list[Traits]:
    """Those of the messages before `stop`. Each message is read once in the life of the process."""
    return [
        _known.get(fingerprint) or _known.keep(fingerprint, _traits(history.load(index)))
        for index, fingerprint in enumerate(history.outline.fingerprints[:stop])
    ]


def blocks(item: Item) -> list[tuple[Kind, str]]:
    found = (one for block in item.blocks or (item.text,) for one in _split(block))
    return [(kind, text) for kind, text in found if text.strip()]


def text_of(item: Item, kind: Kind) -> str:
    return "\n".join(text for its_kind, text in blocks(item) if its_kind is kind)


def kept_texts(text: str) -> list[str]:
    return [found[0] for found in _KEEP.finditer(text)]


def sentences(text: str) -> Iterator[tuple[Force, str]]:
    if len(text) > 2 * _READ_AT_EACH_END:
        text = f"{text[:_READ_AT_EACH_END]}\n{text[-_READ_AT_EACH_END:]}"
    for sentence in filter(None, map(str.strip, _SENTENCE.findall(text))):
        clauses = _CLAUSE_END.sub("\n", sentence.lstrip("-*#>0123456789.) "))
        force = next((force for force, pattern in _forces() if pattern.search(clauses)), Force.NONE)
        # "Do I always have to?" has the words of a rule, and is none.
        yield min(force, Force.HINT) if sentence.endswith(("?", "？")) else force, sentence


def _traits(item: Item) -> Traits:
    parts = blocks(item) if item.role == Role.USER else []
    typed = "\n".join(text for kind, text in parts if kind is Kind.TYPED)
    if item.role == Role.SYSTEM:
        # A countdown or a clock changes only its digits.
        beginning = re.sub(r"\d+", "0", item.text.lstrip()[: 4 * _ALIKE_CHARACTERS])[: 2 * _ALIKE_CHARACTERS]
    else:
        beginning = next((text for kind, text in parts if kind is Kind.STANDING), typed).lstrip()[:_ALIKE_CHARACTERS]
    return Traits(
        len(typed.encode()),
        max((force for force, _ in sentences(typed)), default=Force.NONE),
        hash(beginning),
        bool(kept_texts(item.text if item.role == Role.SYSTEM else typed)),
        _shared(frozenset(kind for kind, _ in parts)),
        bool(item.results),
        item.changes_tools,
        item.compaction,
        _shared(frozenset(item.running)),
        _shared(frozenset(result.call_id for result in item.results).difference(item.running)),
        _shared(frozenset(call.name for call in item.calls)),
    )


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


def _shared(values: frozenset[Any]) -> frozenset[Any]:
    """An empty set takes 200 bytes, and most of these are empty."""
    return values or _EMPTY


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


@cache
def _forces() -> list[tuple[Force, re.Pattern[str]]]:
    table = tomllib.loads((files("transom") / "data/rules.toml").read_text("utf-8"))
    names = {Force.CORRECTION: "corrections", Force.RULE: "rules", Force.HINT: "hints"}
    return [(force, re.compile("|".join(table[name]), re.IGNORECASE | re.MULTILINE)) for force, name in names.items()]
