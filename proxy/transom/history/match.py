"""A step whose reply a request echoes, and what the request shares with that step's own."""

from collections.abc import Iterator
from enum import StrEnum
from itertools import groupby
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from transom.history.canonical import digest, extend
from transom.history.diff import Diff, all_kept, diff
from transom.history.history import History
from transom.history.items import Item, Role
from transom.history.keys import random_ids
from transom.history.kinds import Kind, text_of
from transom.history.lines import holds_lines
from transom.history.outline import Author, Outline, OutlineEntry
from transom.history.steps import Step


class Proof(StrEnum):
    """Why a request was taken to continue a step."""

    RESPONSE_ID = "response id"
    SESSION = "session"
    HISTORY = "history"
    CALL_ID = "call id"
    REPLIES = "replies"
    COMPACTION = "compaction"
    NEW = "new"
    """The history has no reply yet."""
    UNKNOWN = "unknown"
    """It has replies, and no proof holds."""


class SharedReply(NamedTuple):
    text: str
    """What it says, and the arguments of its calls."""
    has_random_id: bool


class Match(Struct, frozen=True):
    history: History
    step: Step
    echo: range
    """Where the step's reply stands in the history. It is empty if the client has compacted the reply away."""
    outline: Outline
    """The outline of the step's request."""
    diff: Diff
    exact: bool
    """The client has only appended to the step's request, though it may have changed the system prompt."""
    proof: Proof = Proof.UNKNOWN

    def proved_by(self, proof: Proof) -> "Match":
        return replace(self, proof=proof)

    def alters_messages(self) -> bool:
        changes = self.diff
        if self.exact:
            return False
        return bool(changes.moved or changes.changed) or any(self.outline[at].is_compared for at in changes.gone)

    def lacks_user_messages(self) -> bool:
        return self.missing_user_digest() != 0

    def missing_user_digest(self) -> int:
        """A digest of the user messages that the line has had and this request lacks, or 0 if there are none.

        A reworded message is lacking too, even if its reply stands: a cache may have given that to somebody else.
        """
        lost = self.step.lineage.past.missing_user_digest
        if self.exact or self.holds_every_line():
            return lost
        reworded = (old for old, new in self.diff.changed if self._is_reworded(old, new))
        for entry in map(self.outline.__getitem__, sorted([*self.diff.gone, *reworded])):
            if entry.author == Author.PERSON:
                lost = extend(lost, entry.digest)
        return lost

    def holds_every_line(self) -> bool:
        """Whether each line of the step's system and user messages is still there, in whichever of those messages.

        Notes are made from replies and tool results too, so none of those may have changed or gone.
        """
        lines = self.step.lineage.lines
        if not lines:
            return False
        lost = map(self.outline.__getitem__, [*self.diff.gone, *(old for old, _ in self.diff.changed)])
        if any(entry.is_tool_message or entry.role in (Role.ASSISTANT, Role.PINNED) for entry in lost):
            return False
        return holds_lines(self.history, lines)

    def _is_reworded(self, old: int, new: int) -> bool:
        """Whether a person's own words have changed."""
        entry = self.outline[old]
        return entry.author == Author.PERSON and entry.core != core_of(self.history[new])

    def adds_replies(self) -> bool:
        """Whether a reply that the step's request did not have stands before the echo."""
        return not self.exact and any(self.history.roles[at] == Role.ASSISTANT for at in self.diff.added)

    def holds_half(self) -> bool:
        """Whether the request still has half of the step's messages, the reply included."""
        head = self.history.head
        return 2 * (self.diff.kept_count - head + 1) >= len(self.outline) - head + 1

    def shared_user_messages(self) -> Iterator[Item]:
        """A message is still the same if only the blocks that the client adds to it have changed."""
        for entry, position in self.kept():
            if entry.author == Author.PERSON:
                yield self.history[position]
        for old, new in self.diff.changed:
            entry = self.outline[old]
            if entry.author == Author.PERSON and entry.core == core_of(self.history[new]):
                yield self.history[new]

    def shared_replies(self) -> Iterator[SharedReply]:
        """Only those that Transom delivered, newest first. Anybody's prompt may have the same examples."""
        yield _shared_reply([self.history[at] for at in self.echo])
        delivered = (position for entry, position in self.kept() if entry.author == Author.MODEL)
        for _, positions in groupby(delivered, lambda at: self.history.reply_before(at + 1)):
            yield _shared_reply([self.history[at] for at in positions])

    def kept(self) -> Iterator[tuple[OutlineEntry, int]]:
        """Each message that is kept, with its position in the history, newest first."""
        for run in reversed(self.diff.kept):
            for offset in reversed(range(run.length)):
                yield self.outline[run.old + offset], run.new + offset
        for old, new in self.diff.moved:
            yield self.outline[old], new


def compare(history: History, step: Step, outline: Outline, echo: range) -> Match:
    if is_exact(history, step, echo):
        return Match(history, step, echo, outline, all_kept(echo.start), exact=True)
    return Match(history, step, echo, outline, diff(outline, history, echo.start), exact=False)


def is_exact(history: History, step: Step, echo: range) -> bool:
    return echo.start == step.lineage.at and is_unedited(history, step, echo)


def is_unedited(history: History, step: Step, echo: range) -> bool:
    """Unlike `is_exact`, this allows for reasoning items and system messages that have come or gone."""
    return history.chain[echo.stop] == step.lineage.history_digest


def core_of(item: Item) -> int:
    """A short digest of a user message without the blocks that a known client adds."""
    typed = text_of(item, Kind.TYPED).strip()
    results = [result.text.strip() for result in item.results]
    return digest(typed, results, () if typed or results else item.media) & 0xFFFFFFFF


def _shared_reply(items: list[Item]) -> SharedReply:
    said = [item for item in items if item.role == Role.ASSISTANT]
    text = "".join(item.text + "".join(call.arguments for call in item.calls) for item in said)
    return SharedReply(text, any(map(random_ids, said)))
