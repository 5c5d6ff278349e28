"""What one request and its reply change in the archive of their line."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from transom.history.archive import Archived, Changes, Extent, stored_text
from transom.history.canonical import measure
from transom.history.edits import left_to_save_space
from transom.history.history import History
from transom.history.items import Item, Role
from transom.history.kinds import is_summary_request, without_summary_request
from transom.history.match import Match
from transom.history.steps import Window

FIRST_NOTE_ID = 999_000
"""Notes and handoffs have the ids from this one on, by which another conversation of the memory reads them."""


class Plan(NamedTuple):
    """It follows from the diff alone, so no text is read to make it."""

    base: int
    """The step whose archive goes on, or 0 if the archive begins with this request."""
    extent: Extent
    positions: Sequence[int]
    """The messages of the history whose text is taken."""
    withdrawn: tuple[int, ...] = ()
    erased: tuple[int, ...] = ()
    drops_text: bool = False
    """The client has let go of messages with this request, so the archive now has their only copy."""


class Taken(NamedTuple):
    changes: Changes
    texts: dict[int, bytes]


def fresh_plan(history: History) -> Plan:
    return Plan(0, Extent.REQUEST, range(history.head, len(history)))


def plan_after(match: Match, compacted: bool) -> Plan:
    """For a request that continues an archived step."""
    history, outline, diff, echo, line = match.history, match.outline, match.diff, match.echo, match.step.lineage
    extent = match.step.archive
    positions = list(range(echo.stop, len(history)))
    withdrawn: list[int] = []
    # The reply was archived as it was delivered. If it has come back in another form, its ids may have shifted.
    if len(echo) != line.span or history.digest_of(echo) != line.reply_digest:
        withdrawn += range(line.past.next_id + (not echo), line.past.next_id + line.span)
        positions += echo
    if match.exact:
        return Plan(match.step.id, extent, positions, tuple(withdrawn))

    differing = {*diff.gone, *(pair.old for pair in diff.changed)}
    kept = differing if compacted or not echo else left_to_save_space(match)
    drops_text = any(outline[old].is_compared for old in kept)
    if drops_text:
        extent = Extent.MORE
    replaced = [outline[old] for old in sorted(differing - kept) if outline[old].is_compared]
    withdrawn += (entry.id for entry in replaced)
    # A message that has moved past the reply has a new id there.
    withdrawn += (outline[old].id for old, new in diff.moved if new >= echo.start)
    positions += (*diff.added, *(new for old, new in diff.changed if old not in kept))
    erased = {entry.digest for entry in replaced}.difference(history.digests)
    return Plan(match.step.id, extent, positions, tuple(withdrawn), tuple(sorted(erased)), drops_text)


def take_request(plan: Plan, history: History) -> Taken:
    """The system prompt is not archived."""
    texts: dict[int, bytes] = {}
    added = [
        _archived(
            without_summary_request(history.peek(at)), history.id_of(at), history.digests[at], _day(history, at), texts
        )
        for at in plan.positions
        if at >= history.head and history.roles[at] != Role.ASIDE
    ]
    return Taken(Changes(tuple(added), plan.withdrawn, plan.erased), texts)


def take_reply(request: Taken, history: History, reply: Sequence[Item], notes: Iterable[Item] | None) -> Taken:
    """Adds a reply to its request's changes, with the line's notes if they have changed."""
    changes, texts = request.changes, dict(request.texts)
    today = _day(history, len(history))
    if is_summary_request(history):
        # The summary is in view from the next request on, so recall must not bring it a second time.
        reply = ()
    said = enumerate((item for item in reply if item.role == Role.ASSISTANT), history.id_of(len(history)))
    added = (*changes.added, *(_archived(item, number, measure(item)[0], today, texts) for number, item in said))
    written = None
    if notes is not None:
        written = tuple(_archived(item, number, 0, today, texts) for number, item in enumerate(notes, FIRST_NOTE_ID))
    return Taken(Changes(added, changes.withdrawn, changes.erased, written), texts)


def notes_of(window: Window | None) -> list[Item]:
    """The window's notes and handoffs as messages, whose `name` says what they are."""
    if window is None:
        return []
    handoffs = filter(None, (*window.earlier_handoffs, window.handoff))
    return [
        *(Item(Role.ASSISTANT, f"{name}: {text}", name="note") for name, text in window.notes.items()),
        *(Item(Role.ASSISTANT, handoff.text, name="handoff") for handoff in handoffs),
    ]


def _archived(item: Item, message_id: int, digest: int, day: int, texts: dict[int, bytes]) -> Archived:
    key, data = stored_text(item)
    texts[key] = data
    return Archived(message_id, key, digest, day)


def _day(history: History, position: int) -> int:
    return history.earlier_day(position) or history.days[-1][1]
