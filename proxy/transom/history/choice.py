"""Choosing among steps that a request is proved to continue."""

from collections.abc import Sequence

from transom.history.keys import Sender
from transom.history.match import Match, Proof
from transom.history.proofs import holds_everything, rule_of
from transom.history.steps import Step


def best_of(sender: Sender, proved: Sequence[Match]) -> Match | None:
    """The one to continue among steps that gave the same reply. None if they may be different people's."""

    def rank(match: Match) -> tuple[int, bool, bool]:
        has_other_key = match.step.lineage.tenant != sender.tenant
        return rule_of(match), has_other_key, not holds_everything(sender, match)

    lowest = min(map(rank, proved))
    rivals = [match for match in proved if rank(match) == lowest]
    best = max(rivals, key=lambda match: (match.diff.kept_count, -len(match.diff.gone), match.step.id))
    client_vouches = best.proof in (Proof.RESPONSE_ID, Proof.SESSION)
    for rival in rivals:
        if rival.step.conversation != best.step.conversation and not client_vouches:
            return None
        # Two forks look alike once the client has trimmed away the messages in which they differed.
        if rival.diff.kept_count == best.diff.kept_count and rival.missing_user_digest() != best.missing_user_digest():
            return None
    return best


def is_doubtful(sender: Sender, match: Match) -> bool:
    """Whether the step of an earlier reply may be the better one, although the latest echo usually wins.

    The echo may be the client's own "Ok.", which the model once said too. Then replies stand before it that its step
    never saw. Or it may be an answer from a cache that somebody else's chat has filled.
    """
    return match.adds_replies() or (_may_be_cached(match) and not sender.names_end_user)


def beats_doubtful(rival: Match, doubtful: Match) -> bool:
    """`rival` gave a reply that stands earlier in the history."""
    if _may_be_cached(doubtful) and rule_of(rival) < rule_of(doubtful):
        return rival.step.conversation != doubtful.step.conversation
    return rival.diff.kept_count > doubtful.diff.kept_count


def beats_provisional(rival: Step, provisional: Step) -> bool:
    """A step is provisional if it was made while the store was down. `rival` may be the parent that it missed."""
    taken_parent = provisional.lineage.provisional or 0
    is_better = rival.conversation != provisional.conversation or rival.id > taken_parent
    return is_better and rival.lineage.provisional is None


def _may_be_cached(match: Match) -> bool:
    """A cache repeats a reply's text. Only a copied example repeats its random call id, and rule 4 allows for that."""
    return match.proof is Proof.REPLIES and match.lacks_user_messages()
