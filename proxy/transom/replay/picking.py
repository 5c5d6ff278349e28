"""Choosing among the chats of one file."""

from datetime import UTC, datetime
from math import ceil

from transom.errors import Problem
from transom.replay.files.chat import Listed
from transom.wire.codec import encode

_LATEST_DATE = 2**35
_TITLE_CHARACTERS = 70


def matching(chats: list[Listed], wanted: str | None) -> dict[int, Listed]:
    """By their numbers. A number, an id or a whole title goes before a part of a title."""
    numbered = dict(enumerate(chats, 1))
    if wanted is None:
        return numbered
    wanted = wanted.strip().casefold()
    return (
        {number: chat for number, chat in numbered.items() if wanted in (str(number), chat.id.casefold() or None)}
        or {number: chat for number, chat in numbered.items() if wanted == chat.title.casefold()}
        or {number: chat for number, chat in numbered.items() if wanted in chat.title.casefold()}
    )


def listing(chats: dict[int, Listed]) -> list[str]:
    """The largest come last, next to the prompt. Thousands of rows are too slow as one of Rich's tables."""
    lines = [f"{'Chat':>6}  {'Messages':>8}  {'kB':>7}  {'Updated':10}  Title"]
    for (size, messages), number, chat in sorted((_size(chat), number, chat) for number, chat in chats.items()):
        day = datetime.fromtimestamp(chat.updated, UTC).date() if 0 < chat.updated < _LATEST_DATE else ""
        figures = f"{messages:>8,}  {ceil(size / 1000):>7,}" if messages else f"{'unreadable':>17}"
        lines.append(f"{number:>6}  {figures}  {day!s:10}  {title_of(chat)}".rstrip())
    return lines


def title_of(chat: Listed) -> str:
    return " ".join(chat.title[:_TITLE_CHARACTERS].split())


def _size(chat: Listed) -> tuple[int, int]:
    """The bytes and the messages of its main branch. Picking a chat that has none names the cause."""
    try:
        messages = chat.read().recording.messages
        return len(encode(messages)), len(messages)
    except (ValueError, RecursionError, Problem):
        return 0, 0
