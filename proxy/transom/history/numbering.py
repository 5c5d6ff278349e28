"""A request's own outline, in which each message keeps the id that it had and a new one gets the next."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from transom.history.canonical import extend, measure
from transom.history.edits import trims_front
from transom.history.entries import entry_of, first_user, replies_are_examples
from transom.history.history import History
from transom.history.items import Item, Role
from transom.history.keys import Sender, is_random, keys_of, random_ids, session_key
from transom.history.lineage import REPLIES_AFTER_TRIMMING, Lineage, Past
from transom.history.lines import packed_lines
from transom.history.match import Match
from transom.history.outline import Author, Outline, OutlineEntry, Piece, StoredOutline, packed

# Reading an outline back walks through the steps since the last whole one, and writing one whole costs its length.
_FEWEST_STEPS_BETWEEN_WHOLES = 32
_MESSAGES_PER_STEP_BETWEEN_WHOLES = 4


class Numbered(Struct, frozen=True):
    outline: Outline
    stored: StoredOutline
    past: Past


def number_new(history: History, near_miss: Match | None) -> Numbered:
    """For a request that continues no step.

    `near_miss` is a step that it may continue but cannot prove to. The replies that the two share were delivered by
    Transom, so they count toward the proof of a later request.
    """
    delivered = _delivered(near_miss)
    others = Author.CLIENT if replies_are_examples(history) else Author.UNKNOWN
    entries = [entry_of(history, at, at, Author.MODEL if at in delivered else others) for at in range(len(history))]
    data = packed(entries)
    past = Past(len(history), first_user=first_user(history), second_exchange=_second_exchange(entries))
    if reply := history.reply_before(len(history)):
        past = replace(past, first_new_id=reply.stop)
    return Numbered(Outline(data), StoredOutline(0, [data]), past)


def number_next(sender: Sender, match: Match, near_miss: Match | None = None) -> Numbered:
    history, line = match.history, match.step.lineage
    before = line.past
    delivered = _delivered(near_miss).union(match.echo)

    # The reply comes first, because its step already refers to it by the next id. That id stays unused if it is gone.
    first_id = before.next_id + (not match.echo)
    fresh = [*range(match.echo.start, len(history)), *match.diff.added]
    entries = {
        at: entry_of(history, at, message_id, Author.MODEL if at in delivered else Author.CLIENT)
        for message_id, at in enumerate(fresh, first_id)
    }
    after_echo = list(entries.values())[: len(history) - match.echo.start]
    pieces = [*_pieces_before_echo(match, entries), packed(after_echo)]
    outline = match.outline.followed_by(pieces)

    steps = before.steps_since_whole + 1
    most_steps = max(_FEWEST_STEPS_BETWEEN_WHOLES, len(history) // _MESSAGES_PER_STEP_BETWEEN_WHOLES)
    is_whole = steps > most_steps or not line.has_outline
    changes = match.diff
    past = Past(
        next_id=first_id + len(fresh),
        first_new_id=first_id + len(match.echo),
        first_user=before.first_user or first_user(history),
        second_exchange=before.second_exchange or _second_exchange(after_echo),
        altered=before.altered or line.system != sender.system or match.alters_messages(),
        missing_user_digest=match.missing_user_digest(),
        trimmed=before.trimmed or trims_front(match),
        renumbered=before.renumbered or not match.echo or bool(changes.moved or changes.gone or changes.added),
        summary=before.summary,
        days=before.days,
        steps_since_whole=0 if is_whole else steps,
    )
    stored = StoredOutline(0, [outline.data]) if is_whole else StoredOutline(match.step.id, pieces)
    return Numbered(outline, stored, past)


def lineage_of(
    sender: Sender, history: History, reply: Sequence[Item], past: Past, depth: int, provisional: int | None = None
) -> tuple[Lineage, list[int]]:
    """The lineage of the step that records this reply, and the keys under which it is stored."""
    said = [item for item in reply if item.role == Role.ASSISTANT]
    with_reply = history.chain[-1]
    echo = last = 0
    ids = []
    of_calls: list[str] = []
    for item in said:
        last = measure(item)[0]
        with_reply = extend(with_reply, last)
        echo = extend(echo, last)
        of_calls = random_ids(item)
        ids += of_calls
        if item.id and is_random(item.id):
            ids.append(item.id)
    lineage = Lineage(
        at=len(history),
        span=len(said),
        reply_digest=echo,
        history_digest=with_reply,
        system=sender.system,
        head=history.head_digest,
        session=sender.session,
        tenant=sender.tenant,
        depth=depth,
        past=past,
        provisional=provisional,
        lines=packed_lines(history) if depth < REPLIES_AFTER_TRIMMING and not sender.session_is_random else b"",
    )
    keys = keys_of(sender, with_reply, said[-1], last, ids).stored(bool(of_calls)) if said else []
    if sender.session_is_random:
        keys.append(session_key(sender, is_first_step=depth == 1))
    return lineage, keys


def _pieces_before_echo(match: Match, fresh: dict[int, OutlineEntry]) -> list[Piece]:
    changes, outline = match.diff, match.outline
    if match.exact:
        return [(0, match.echo.start)]
    pieces: dict[int, Piece] = {run.new: (run.old, run.old + run.length) for run in changes.kept}
    for old, new in changes.moved:
        # A message that has moved past the reply is sent anew, like the input around it.
        if new < match.echo.start:
            pieces[new] = old, old + 1
    for old, new in changes.changed:
        was = outline[old]
        # A reply that the client has changed is no longer what Transom delivered.
        replier = Author.UNKNOWN if was.is_real_reply else Author.CLIENT
        pieces[new] = packed([entry_of(match.history, new, was.id, replier)])
    for new in changes.added:
        pieces[new] = packed([fresh[new]])
    return [pieces[position] for position in sorted(pieces)]


def _delivered(near_miss: Match | None) -> set[int]:
    if near_miss is None:
        return set()
    return {position for entry, position in near_miss.kept() if entry.author == Author.MODEL}.union(near_miss.echo)


def _second_exchange(entries: Sequence[OutlineEntry]) -> int:
    is_answered = False
    for entry in entries:
        if is_answered and entry.author == Author.PERSON:
            return entry.id
        is_answered = is_answered or entry.is_real_reply
    return 0
