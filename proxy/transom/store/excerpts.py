"""Users' text that the dashboard shows and the store must not hold. It lives in one process's memory alone."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from transom.history.history import History
from transom.history.items import Role
from transom.history.kinds import Kind, text_of
from transom.history.steps import Recalled
from transom.lru import Lru

TASK_CHARACTERS = 1000
# Agents put their instructions and environment before the task, as user messages too.
_MOST_BEFORE_TASK = 8
_MOST_PASSAGES = 40


@dataclass(frozen=True, slots=True)
class Excerpt:
    task: str = ""
    """The start of the first message that the user typed."""
    at: int = 0
    digest: int = 0
    passages: dict[Recalled, str] = field(default_factory=dict)
    """These are the passages that were recalled most recently."""

    def size(self) -> int:
        return 400 + sum(100 + len(text.encode()) for text in (self.task, *self.passages.values()))


class Excerpts:
    def __init__(self, capacity: int) -> None:
        self._held = Lru[str, Excerpt](capacity)

    def get(self, conversation: str) -> Excerpt:
        return self._held.get(conversation) or _NONE

    def all(self) -> dict[str, Excerpt]:
        return self._held.snapshot()

    def held(self) -> Iterable[str]:
        return self.all()

    def drop(self, conversations: Iterable[str]) -> None:
        for name in conversations:
            self._held.pop(name)

    def take(self, conversation: str, history: History, recalled: Iterable[Recalled], trimmed: bool) -> None:
        """What the client has edited or removed goes. Only a client that drops its oldest messages keeps its task."""
        held = self.get(conversation)
        if held.digest and (trimmed or _is_at(history, held.at, held.digest)):
            task, at, digest = held.task, held.at, held.digest
        else:
            task, at, digest = _task(history)
        passages = {one: text for one, text in held.passages.items() if _is_at(history, one.at, one.digest)}
        for one in recalled:
            text = history[one.at].transcript()[one.start : one.stop].strip()
            passages = {replace(one, at=history.id_of(one.at)): text, **passages}
        if digest != held.digest or passages != held.passages:
            excerpt = Excerpt(task, at, digest, dict(islice(passages.items(), _MOST_PASSAGES)))
            self._held.put(conversation, excerpt, excerpt.size())


_NONE = Excerpt()


def _is_at(history: History, message_id: int, digest: int) -> bool:
    position = history.position_of(message_id)
    return position is not None and history.digests[position] == digest


def _task(history: History) -> tuple[str, int, int]:
    at = -1
    for _ in range(_MOST_BEFORE_TASK):
        at = history.roles.find(Role.USER, at + 1)
        if at < 0:
            return "", 0, 0
        if typed := text_of(history[at], Kind.TYPED).lstrip()[:TASK_CHARACTERS]:
            break
    return typed, history.id_of(at), history.digests[at]
