"""Continuing a step that has no outline, because an older release stored it. The request supplies the outline."""

from transom.history.entries import entry_of
from transom.history.history import History
from transom.history.items import Role
from transom.history.keys import Sender
from transom.history.match import Match, Proof, compare, is_unedited
from transom.history.outline import Author, Outline, OutlineEntry, packed
from transom.history.proofs import proof_of
from transom.history.steps import Step


def match_without_outline(sender: Sender, history: History, step: Step, echo: range, by_call_id: bool) -> Match:
    """`by_call_id` says that the echo has a random call id of the step's reply."""
    line = step.lineage
    match = compare(history, step, _supplied_outline(history, step, echo), echo)
    if is_unedited(history, step, echo) and (proof := proof_of(sender, match)) is not Proof.UNKNOWN:
        return match.proved_by(proof)
    if line.tenant not in (0, sender.tenant) or line.session != sender.session:
        return match
    if sender.session:
        return match.proved_by(Proof.SESSION)
    return match.proved_by(Proof.CALL_ID) if by_call_id and line.system == sender.system else match


def _supplied_outline(history: History, step: Step, echo: range) -> Outline:
    """The step's ids are its positions. Whatever the client has dropped or added since is taken to be at the front."""
    shift = echo.start - step.lineage.at
    entries = []
    for message_id in range(step.lineage.at):
        position = message_id if message_id < history.head else message_id + shift
        if message_id >= history.head > position:
            entries.append(OutlineEntry(0, message_id, 0, 0, Role.ASIDE, Author.CLIENT, False))
        else:
            entries.append(entry_of(history, position, message_id, Author.MODEL))
    return Outline(packed(entries))
