"""What each form of file is read into."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from transom.replay.recording import Recording, Stamp
from transom.wire.api import Api
from transom.wire.codec import Json

SYSTEM_PROMPT, TOOLS, REASONING = "the system prompt", "the tool schemas", "the text of reasoning"
STAMP = "transom:stamp"
"""A reader keeps a reply's `Stamp` under this key of its message, while it drops and joins other messages."""
# A count of seconds reaches this in the year 5138, so a larger number is one of milliseconds.
_MOST_SECONDS = 10**11


def stamped(api: Api, fields: Json, messages: list[Json]) -> Recording:
    stamps = {index: message.pop(STAMP) for index, message in enumerate(messages) if STAMP in message}
    return Recording(api, fields, messages, {at: one for at, one in stamps.items() if isinstance(one, Stamp)})


def time_in(value: object) -> float | None:
    """Reads an ISO date, or seconds or milliseconds since 1970. Anything else counts as no time."""
    if isinstance(value, str):
        with suppress(ValueError, OverflowError, OSError):
            return datetime.fromisoformat(value).timestamp()
    elif isinstance(value, int | float) and 0 < value < 1000 * _MOST_SECONDS:
        return value if value < _MOST_SECONDS else value / 1000
    return None


@dataclass
class Notes:
    """How a recording differs from what its client sent."""

    form: str = ""
    lacks: list[str] = field(default_factory=list)
    picked: str = ""
    """Which chat it is, if the file has several."""
    first_prompt: int = 0
    """The tokens of the first request as the provider counted them, if the file says."""
    other_branches: int = 0
    compactions: int = 0
    failed_replies: int = 0
    unanswered_calls: int = 0
    stray_results: int = 0
    broken_links: int = 0
    unknown: Counter[str] = field(default_factory=Counter)
    damaged_lines: list[int] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def lack(self, *parts: str) -> None:
        self.lacks += [part for part in parts if part not in self.lacks]


class Chat(NamedTuple):
    recording: Recording
    notes: Notes


class Listed(NamedTuple):
    """One of a file's chats. An export holds thousands, so each is read only when asked for."""

    read: Callable[[], Chat]
    title: str = ""
    id: str = ""
    updated: int = 0
    """In seconds since 1970."""
