"""Which conversation a request belongs to, and the ids of its messages."""

import logging
import secrets
import time
from collections.abc import Sequence
from datetime import date
from functools import lru_cache, partial

from msgspec import Struct
from msgspec.structs import replace

from transom.engine.background import HEAVY_TOKENS, maybe_in_thread
from transom.engine.caller import Caller
from transom.engine.sender import senders_of
from transom.engine.step_search import StepSearch
from transom.history.compaction import summary_of
from transom.history.days import with_day
from transom.history.history import History
from transom.history.items import Item
from transom.history.keys import Sender
from transom.history.lineage import Lineage
from transom.history.match import Match
from transom.history.numbering import Numbered, lineage_of, number_new, number_next
from transom.history.steps import Window
from transom.store.store import Store
from transom.wire.request import Request

log = logging.getLogger("transom")

_TRIMMED = (
    "The client of conversation %s has dropped its oldest messages, which can no longer be searched. "
    "Have it send its whole history, or turn the archive on."
)


class Recognised(Struct, frozen=True):
    sender: Sender
    conversation: str
    numbered: Numbered
    """This request's own outline."""
    match: Match | None = None
    window: Window | None = None
    """The window after the matched step, as it is stored."""
    provisional: int | None = None

    @property
    def compacted(self) -> bool:
        """The client has just replaced messages with a summary."""
        match = self.match
        return bool(match and match.diff.gone and self.numbered.past.summary != match.step.lineage.past.summary)

    def lineage(self, history: History, reply: Sequence[Item]) -> tuple[Lineage, list[int]]:
        """The lineage of the step that records this reply, and the keys under which it is stored."""
        depth = self.match.step.lineage.depth + 1 if self.match else 1
        return lineage_of(self.sender, history, reply, self.numbered.past, depth, self.provisional)


async def recognise(store: Store, request: Request, caller: Caller, previous_step: int) -> Recognised:
    """Also gives the history's messages their ids. `previous_step` is the one that a `previous_response_id` names."""
    history = request.history
    sender, former_sender = senders_of(request, caller, previous_step)
    search = StepSearch(store, sender, history)
    found = await search.in_memory() or await search.in_store()
    if found is None and former_sender:
        found = await StepSearch(store, former_sender, history, only_older_formats=True).in_store()

    summary = 0
    if not (found and found.match.exact and found.match.step.lineage.has_outline):
        summary = summary_of(history)
    if summary and sender.session_is_random and not (found and any(found.match.shared_user_messages())):
        found = await search.before_compaction(summary) or found

    match = found.match if found else None
    number = partial(number_next, sender, match) if match else partial(number_new, history)
    is_heavy = history.weight(match.echo.stop if match else 0, len(history)) > HEAVY_TOKENS
    numbered = await maybe_in_thread(is_heavy, partial(number, search.near_miss))
    if summary:
        numbered = replace(numbered, past=replace(numbered.past, summary=summary))
    days = match.step.lineage.past.days if match else ()
    history.days = with_day(days, numbered.past.first_new_id if match else 0, _day_in(int(time.time()) // 60))
    if history.days != numbered.past.days:
        numbered = replace(numbered, past=replace(numbered.past, days=history.days))
    if numbered.past.renumbered:
        history.renumber(numbered.outline.ids, numbered.past.next_id)
    if found is None:
        return Recognised(sender, secrets.token_hex(8), numbered, provisional=0 if search.store_failed else None)

    step = found.match.step
    if numbered.past.trimmed and not (step.lineage.past.trimmed or summary or step.archive):
        log.warning(_TRIMMED, step.conversation)
    taken = step.id if step.lineage.provisional is None else step.lineage.provisional
    return Recognised(sender, step.conversation, numbered, *found, taken if search.store_failed else None)


@lru_cache(1)
def _day_in(minute: int) -> int:
    """Asking for the local date reads the time zone's file, so it is done once a minute."""
    return date.fromtimestamp(60 * minute).toordinal()
