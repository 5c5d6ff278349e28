"""A client's own compaction, which replaces its history with a summary. Such a request may echo no reply at all."""

from collections.abc import Iterable

from transom.history.canonical import digest
from transom.history.diff import Diff, Run
from transom.history.history import History
from transom.history.items import Role
from transom.history.kinds import summary_in
from transom.history.match import Match, Proof
from transom.history.outline import SYSTEM_PROMPT, Outline
from transom.history.steps import Step


def summary_of(history: History) -> int:
    """The digest of the provider's compaction block or a known client's summary, or 0 if the history has neither."""
    if (pinned := history.roles.rfind(Role.PINNED)) >= 0:
        return history.digests[pinned]
    first_reply = history.roles.find(Role.ASSISTANT)
    last = first_reply if first_reply >= 0 else len(history) - 1
    for position in range(last, history.head - 1, -1):
        item = history.peek(position)
        if item.compaction:
            return history.digests[position]
        if summary := summary_in(item):
            # Some clients begin with the same question every time, and give the summary as its answer.
            return digest(summary, history.digests[first_reply] if first_reply == position + 1 else 0)
    return 0


def compacted_step(session_steps: Iterable[Step], summary: int) -> Step | None:
    """The newest step without this summary in the session's longest conversation.

    A title or a summary is a short conversation of its own. After a rewind, the newest step is not the deepest.
    """
    before = [step for step in session_steps if step.lineage.past.summary != summary]
    if not before:
        return None
    longest = max(before, key=lambda step: (step.lineage.depth, step.id)).conversation
    return max((step for step in before if step.conversation == longest), key=lambda step: step.id)


def after_compaction(history: History, step: Step, outline: Outline) -> Match:
    """Only the system prompt is kept."""
    head = min(history.head, outline.digests.count(SYSTEM_PROMPT))
    changes = Diff([Run(0, 0, head)], [], [], list(range(head, len(outline))), [])
    return Match(history, step, range(head, head), outline, changes, exact=False, proof=Proof.COMPACTION)
