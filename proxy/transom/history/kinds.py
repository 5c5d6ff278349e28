"""Who wrote each block of a user message."""

import re
from collections.abc import Iterator
from enum import IntEnum, auto
from functools import cache
from typing import NamedTuple

from transom.history.clients import all_clients
from transom.history.items import Item, Role


class Kind(IntEnum):
    TYPED = auto()
    PROGRAM = auto()
    STANDING = auto()
    """A program's, of which every window holds the newest."""
    SKILL = auto()


class Block(NamedTuple):
    kind: Kind
    text: str
    subject: str = ""
    """What a standing block is about. A later block replaces an earlier one on the same subject."""
    in_result: bool = False
    """The client put it inside a tool result, where a fetched page could forge it."""


def blocks(item: Item) -> list[Block]:
    found = (one for block in item.blocks or (item.text,) for one in _split(block))
    return [Block(kind, text) for kind, text in found if text.strip()]


def text_of(item: Item, kind: Kind) -> str:
    return "\n".join(block.text for block in blocks(item) if block.kind is kind)


def summary_in(item: Item) -> str:
    """The block in which a known client gives the summary of the history that it has compacted."""
    parts = blocks(item) if item.role == Role.USER else []
    return next((block.text for block in parts if _any_of("summaries").match(block.text.lstrip())), "")


def is_rejection(result: str) -> bool:
    """Whether a known client says in this result that the user rejected the call, and why."""
    return bool(_any_of("rejections").match(result))


def is_blanked(result: str) -> bool:
    """Whether a known client has put this text in place of an old result."""
    return bool(_any_of("blanked_results").match(result))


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
