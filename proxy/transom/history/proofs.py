"""The rules by which a request may continue a step whose reply it echoes.

Hidden state goes to a request that shows everything it was made from. To one that shows less, it goes only on evidence
that the same person is asking. Each rule has a `Proof`. Strongest first, the request:

1. `RESPONSE_ID`: names the step in `previous_response_id`.
2. `SESSION`: has the step's session, and shares a user message with it unless the session is random.
3. `HISTORY`: holds every message that the line has had, under the line's only system prompt.
4. `CALL_ID` or `REPLIES`: holds less, but shares more with the step than two people do by chance. The proof is named
   by whether the echo has a random call id. Only replies that Transom delivered count, and all that applies must hold:
   - It shares a user message, and either a random call id or 400 characters of replies.
   - If user messages are gone or reworded, it shares three replies. Either three have a random call id, or the
     replies have 400 characters and the request has one of these: an end user, half of the step's messages, 200 typed
     characters.
   - If the system prompt differs, it has the line's first user message, and a random call id or 4,000 bytes of replies.
   - A step with under three replies knows the lines of its system and user messages. If all are still there, and so are
     its replies and tool results, the call id or 400 characters suffice. A system prompt in a field has no lines.

Two cases have tests of their own in place of rule 4: a session that differs (`_is_fork`), and a key that differs
(`_after_key_rotation`).
"""

from collections.abc import Iterable
from itertools import accumulate, islice

from transom.history.entries import first_user
from transom.history.keys import Sender, system_digest
from transom.history.kinds import Kind, text_of
from transom.history.lineage import REPLIES_AFTER_TRIMMING
from transom.history.match import Match, Proof, is_unedited

_RULE = {Proof.RESPONSE_ID: 1, Proof.SESSION: 2, Proof.HISTORY: 3, Proof.CALL_ID: 4, Proof.REPLIES: 4}
_REPLY_CHARACTERS = 400
# This is counted in bytes of UTF-8, because Chinese says as much in a third of the characters.
_REPLY_BYTES_UNDER_OTHER_SYSTEM = 4000
_TYPED_CHARACTERS = 200
# Reading every reply of a long chat that has no call ids would cost more than it could show.
_MOST_REPLIES_READ = 256


def proof_of(sender: Sender, match: Match) -> Proof:
    """It is `Proof.UNKNOWN` if no rule holds."""
    line = match.step.lineage
    if line.tenant not in (0, sender.tenant):
        return _after_key_rotation(sender, match)
    if match.step.id == sender.previous_step and is_unedited(match.history, match.step, match.echo):
        return Proof.RESPONSE_ID
    if line.session == sender.session != 0 and (sender.session_is_random or _shares_user_message(match)):
        return Proof.SESSION
    if holds_everything(sender, match):
        return Proof.HISTORY
    if line.session != sender.session:
        return Proof.CALL_ID if _is_fork(sender, match) else Proof.UNKNOWN
    if not _shares_enough(sender, match):
        return Proof.UNKNOWN
    return Proof.CALL_ID if next(match.shared_replies()).has_random_id else Proof.REPLIES


def holds_everything(sender: Sender, match: Match) -> bool:
    line = match.step.lineage
    return line.system == sender.system and not line.past.altered and not match.alters_messages()


def rule_of(match: Match) -> int:
    """The number of the rule that proved it."""
    return _RULE[match.proof]


def _shares_enough(sender: Sender, match: Match) -> bool:
    if not (_shares_user_message(match) or match.holds_every_line()):
        return False
    if not (_shares_characters(match) or _shares_random_ids(match, 1)):
        return False
    if match.lacks_user_messages() and not _looks_trimmed(sender, match):
        return False
    if match.step.lineage.system != sender.system and not _holds_system_prompt(match):
        sizes = (len(reply.text.encode(errors="replace")) for reply in match.shared_replies())
        is_telling = _reach(sizes, _REPLY_BYTES_UNDER_OTHER_SYSTEM) or _shares_random_ids(match, 1)
        return is_telling and _has_first_user(match)
    return True


def _holds_system_prompt(match: Match) -> bool:
    """A step knows the lines of its system prompt only if all of that stood in messages."""
    line = match.step.lineage
    return line.system == system_digest("", line.head) and match.holds_every_line()


def _looks_trimmed(sender: Sender, match: Match) -> bool:
    """A client trims a little at a time, while a copied example or a cached answer is a small part of its source."""
    if not _reach((1 for _ in match.shared_replies()), REPLIES_AFTER_TRIMMING):
        return False
    if _shares_characters(match):
        typed = (len(text_of(item, Kind.TYPED)) for item in match.shared_user_messages())
        if sender.names_end_user or match.holds_half() or _reach(typed, _TYPED_CHARACTERS):
            return True
    return _shares_random_ids(match, REPLIES_AFTER_TRIMMING)


def _is_fork(sender: Sender, match: Match) -> bool:
    """A client may give a resumed or branched conversation a new session."""
    return match.step.lineage.system == sender.system and _has_first_user(match) and _shares_random_ids(match, 1)


def _after_key_rotation(sender: Sender, match: Match) -> Proof:
    """Only the session or a cookie found this step, and that alone must not open another tenant's conversation."""
    line = match.step.lineage
    # A load balancer gives many people one random cookie, so the request must show all that the state was made from.
    if not (line.session == sender.session != 0 or holds_everything(sender, match)):
        return Proof.UNKNOWN
    is_same = holds_everything(sender, match) and line.depth >= REPLIES_AFTER_TRIMMING
    is_telling = _shares_user_message(match) and _shares_characters(match)
    if is_same or (is_telling and (not match.lacks_user_messages() or _looks_trimmed(sender, match))):
        return Proof.REPLIES
    return Proof.UNKNOWN


def _has_first_user(match: Match) -> bool:
    return first_user(match.history) == match.step.lineage.past.first_user != 0


def _shares_user_message(match: Match) -> bool:
    return next(match.shared_user_messages(), None) is not None


def _shares_characters(match: Match) -> bool:
    return _reach((len(reply.text) for reply in match.shared_replies()), _REPLY_CHARACTERS)


def _shares_random_ids(match: Match, replies: int) -> bool:
    return _reach((reply.has_random_id for reply in islice(match.shared_replies(), _MOST_REPLIES_READ)), replies)


def _reach(amounts: Iterable[int], total: int) -> bool:
    return any(so_far >= total for so_far in accumulate(amounts))
