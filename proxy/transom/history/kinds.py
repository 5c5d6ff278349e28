"""Who wrote each block of a message, as far as the rows of the known clients tell.

A *reminder* is text in one of a client's `program_tags`. A *notice* is a passage of a reminder or a system message
that a row knows to be typed or standing. The work is linear in a message's length, whatever the message holds.
"""

import re
from collections.abc import Iterator
from enum import IntEnum, StrEnum, auto
from functools import cache
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from transom.history.clients import all_clients, any_of
from transom.history.history import History
from transom.history.items import Item, Result, Role

# No client puts this many reminders or notices in one text. Any more are left together, as the program's.
_MOST_PARTS = 200
_FIELD = re.compile(r"(?:(?<=\n)[ \t]*+)?<(\w++)[^<>]*?(?:/>|>.*?(?:</\1>|\Z))", re.DOTALL)
_LINE_END = re.compile(r"[ \t\r]*+(?:\n|\Z)")


class Kind(IntEnum):
    TYPED = auto()
    PROGRAM = auto()
    STANDING = auto()
    """A program's, of which every window holds the newest on each subject."""
    SKILL = auto()


class Outcome(StrEnum):
    """How a call ended, in the ledger's words."""

    PLAIN = ""
    REFUSED = "refused"
    FAILED = "failed"
    BACKGROUND = "went on in the background"


class Block(NamedTuple):
    kind: Kind
    text: str
    """It stands in the message exactly like this."""
    subject: str = ""
    """What a standing block is about. A later block replaces an earlier one on the same subject."""
    in_result: bool = False
    """The client put it inside a tool result, where a fetched page could forge it."""


def blocks(item: Item) -> list[Block]:
    """Every part of a user message, but of a system message or a result only what is typed or standing."""
    if item.role not in (Role.USER, Role.TOOL, Role.SYSTEM):
        return []
    in_results = [block for result in item.results for block in _in_result(result.text)]
    return [block for block in (*in_results, *_in_text(item)) if block.text.strip()]


def text_of(item: Item, kind: Kind) -> str:
    """What came in a result is left out, so that it cannot help to recognise a conversation."""
    found = (block for block in _in_text(item) if block.kind is kind and not block.in_result)
    return "\n".join(block.text for block in found if block.text.strip())


def summary_in(item: Item) -> str:
    """The block in which a known client gives, or asks for, the summary of the history that it has compacted."""
    parts = _in_text(item) if item.role == Role.USER else ()
    marks = any_of("summaries", "summary_questions")
    return next((block.text for block in parts if marks.match(block.text.lstrip())), "")


def without_reminders(result: str) -> str:
    """The tool's own output. The reminders after it may have been replaced by later ones."""
    return _split_result(result)[0].rstrip()


def is_rejection(result: str) -> bool:
    """Whether a known client says in this result that the user rejected the call, and why."""
    return bool(any_of("rejections").match(result))


def outcome_of(result: Result) -> Outcome:
    """Only one API can mark a result as an error. On the others, a known client's wording is the only sign."""
    if any_of("refused_results").match(result.text):
        return Outcome.REFUSED
    if result.failed or any_of("failed_results").match(result.text):
        return Outcome.FAILED
    if any_of("background_results").match(result.text):
        return Outcome.BACKGROUND
    return Outcome.PLAIN


def is_blanked(result: str) -> bool:
    """Whether a known client has put this text in place of an old result."""
    return bool(any_of("blanked_results").match(result))


def is_side_request(history: History) -> bool:
    """Whether a known client has made this request for itself, such as for a title."""
    return _asks_with(history, any_of("side_requests", "summary_requests"))


def is_summary_request(history: History) -> bool:
    """Whether a known client has made this side request in order to compact its history."""
    return _asks_with(history, any_of("summary_requests"))


def without_summary_request(item: Item) -> Item:
    """The message without a known client's order to write a summary, which nobody must take for the user's later."""
    texts = item.blocks or (item.text,)
    kept = tuple(text for text in texts if not any_of("summary_requests").match(text.lstrip()))
    if item.role != Role.USER or len(kept) == len(texts):
        return item
    return replace(item, text="\n".join(kept), blocks=kept)


def _asks_with(history: History, marks: re.Pattern[str]) -> bool:
    newest = history.roles.rfind(Role.USER, history.roles.rfind(Role.ASSISTANT) + 1)
    first = history.roles.find(Role.USER) if Role.ASSISTANT not in history.roles else -1
    items = (history[at] for at in {newest, first} if at >= 0)
    return any(marks.match(text.lstrip()) for item in items for text in item.blocks or (item.text,))


def _in_text(item: Item) -> Iterator[Block]:
    for text in item.blocks or (item.text,):
        if item.role == Role.USER:
            yield from _in_user_block(text, is_one_of_several=bool(item.blocks or item.results))
        elif item.role == Role.SYSTEM:
            yield from (block for block in _notices(text) if block.kind is not Kind.PROGRAM)


def _in_result(result: str) -> Iterator[Block]:
    output, reminders = _split_result(result)
    yield from _typed_in("typed_results", output, in_result=True)
    for reminder in reminders:
        found = (block for block in _in_reminder(reminder) if block.kind is not Kind.PROGRAM)
        yield from (block._replace(in_result=True) for block in found if not any_of("removals").match(block.text))


def _split_result(result: str) -> tuple[str, list[str]]:
    """Clients put reminders only at a result's end, so tags further up are the tool's own output."""
    reminders: list[str] = []
    stop = len(result)
    while len(reminders) < _MOST_PARTS and (tag := _closing_tag(result, stop)):
        start = result.rfind(f"<{tag}>\n", 0, stop)
        if start < 0:
            break
        reminders.append(result[start:stop].rstrip())
        stop = start
    return result[:stop], reminders[::-1]


def _in_user_block(text: str, is_one_of_several: bool) -> Iterator[Block]:
    """Reminders may stand before and after the rest."""
    start = 0
    for count in range(1, _MOST_PARTS + 1):
        opened = _opening_tag().match(text, start)
        if not opened:
            break
        tag = opened[1]
        # A client that sends a reminder as a block of its own puts nothing else there, whatever tags a file has in it.
        fills_block = is_one_of_several and _closing_tag(text, len(text)) == tag
        stop = _reminder_stop(text, tag, opened.end(), to_last_tag=fills_block or count == _MOST_PARTS)
        if stop is None:
            break
        yield from _in_reminder(text[start:stop].lstrip())
        start = stop
    rest = text[start:].lstrip() if start else text
    last_tag = _closing_tag(rest, len(rest))
    if last_tag and (last := _reminders_start(rest, last_tag)) >= 0:
        yield from _outside_reminders(rest[:last].rstrip())
        yield from _in_reminder(rest[last:].rstrip())
    else:
        yield from _outside_reminders(rest)


def _reminders_start(text: str, tag: str) -> int:
    """A person may mention the tag within a line, so one that begins a line comes first."""
    newline = text.find(f"\n<{tag}>")
    return newline + 1 if newline >= 0 else text.find(f"<{tag}>")


def _reminder_stop(text: str, tag: str, start: int, to_last_tag: bool) -> int | None:
    closing = f"</{tag}>"
    first = text.find(closing, start)
    if first < 0:
        return None
    if to_last_tag:
        return text.rfind(closing) + len(closing)
    # If another closing tag ends a line before the next reminder opens, the first was part of a quoted file.
    following = text.find(f"<{tag}>", first)
    stop = text.rfind(closing, first, following if following >= 0 else len(text)) + len(closing)
    return stop if _LINE_END.match(text, stop) else first + len(closing)


def _closing_tag(text: str, stop: int) -> str:
    """The program's tag that closes just before `stop`, or nothing."""
    end = text[max(stop - 100, 0) : stop].rstrip()
    if not end.endswith(">"):
        return ""
    return next((tag for tag in all_clients().program_tags if end.endswith(f"</{tag}>")), "")


def _outside_reminders(text: str) -> list[Block]:
    stripped = text.lstrip()
    if not _any_known_start().match(stripped):
        if ending := any_of("program_endings").search(text):
            return [Block(Kind.TYPED, text[: ending.start()]), Block(Kind.PROGRAM, text[ending.start() :].lstrip())]
        return [Block(Kind.TYPED, text)]
    if any_of("skill_blocks").match(stripped):
        return [Block(Kind.SKILL, text)]
    for row in all_clients().standing_blocks:
        if re.match(row.pattern, stripped):
            return _fields(text, row.subject) if row.by_field else [Block(Kind.STANDING, text, row.subject)]
    if any_of("program_blocks", "summaries").match(stripped):
        # Some clients send a tool's result as a user message.
        return [Block(Kind.PROGRAM, text), *_typed_in("typed_results", stripped, in_result=True)]
    typed = _typed_in("typed_notices", stripped) or _typed_in("typed_results", stripped)
    return typed or [Block(Kind.TYPED, text)]


def _typed_in(row: str, text: str, in_result: bool = False) -> list[Block]:
    found = any_of(row).match(text)
    return [Block(Kind.TYPED, found[found.lastindex or 0].strip(), in_result=in_result)] if found else []


def _fields(text: str, subject: str) -> list[Block]:
    """Each field of an XML element is a subject of its own, since a later element may have only those that changed."""
    inside = text.find(">") + 1
    fields = list(islice(_FIELD.finditer(text, inside), _MOST_PARTS))
    if not fields:
        return [Block(Kind.STANDING, text, subject)]
    standing = [Block(Kind.STANDING, field[0], f"{subject}: {field[1]}") for field in fields]
    before = text[: fields[0].start()].strip()
    after = text[fields[-1].end() :].strip()
    return [Block(Kind.PROGRAM, before), *standing, Block(Kind.PROGRAM, after)]


def _in_reminder(reminder: str) -> list[Block]:
    start = reminder.index(">") + 1
    stop = reminder.rindex("</")
    inside = [block for block in _notices(reminder[start:stop]) if block.text]
    if all(block.kind is Kind.PROGRAM for block in inside):
        return [Block(Kind.PROGRAM, reminder)]
    # The tags alone would be left as an empty pair once their notices were replaced.
    if all(block.kind is not Kind.PROGRAM for block in inside):
        return inside
    return [Block(Kind.PROGRAM, reminder[:start]), *inside, Block(Kind.PROGRAM, reminder[stop:])]


def _notices(text: str) -> Iterator[Block]:
    """The notices in a program's text, and the text between them."""
    start = 0
    for found in islice(_any_notice().finditer(text), _MOST_PARTS):
        yield Block(Kind.PROGRAM, text[start : found.start()].strip())
        yield from _typed_in("typed_notices", found[0]) or _standing_notice(found[0])
        start = found.end()
    yield Block(Kind.PROGRAM, text[start:].strip())


def _standing_notice(notice: str) -> list[Block]:
    for row in all_clients().standing_notices:
        if found := re.match(row.pattern, notice, re.DOTALL):
            return [Block(Kind.STANDING, notice.strip(), row.subject.format(*found.groups()))]
    return [Block(Kind.PROGRAM, notice)]


@cache
def _opening_tag() -> re.Pattern[str]:
    return re.compile(rf"\s*<({'|'.join(all_clients().program_tags)})>")


@cache
def _any_known_start() -> re.Pattern[str]:
    """Nearly all text is typed, and one match shows that."""
    rows = any_of("skill_blocks", "program_blocks", "summaries", "typed_notices", "typed_results")
    return re.compile("|".join([rows.pattern, *(row.pattern for row in all_clients().standing_blocks)]), re.DOTALL)


@cache
def _any_notice() -> re.Pattern[str]:
    known = all_clients()
    patterns = [*known.typed_notices, *(row.pattern for row in known.standing_notices)]
    return re.compile(f"^(?:{'|'.join(patterns)})", re.DOTALL | re.MULTILINE)
