"""What each form of file is read into."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from transom.replay.recording import Recording

SYSTEM_PROMPT, TOOLS, REASONING = "the system prompt", "the tool schemas", "the text of reasoning"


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
