"""Finding the step that a request continues."""

from itertools import islice
from typing import NamedTuple

from transom.history.history import History
from transom.history.items import Role
from transom.history.proofs import MAX_REPLIES_SEARCHED, Match, Sender, choose, keys_at, twin
from transom.history.steps import Lineage, Window
from transom.store.store import Store

# The newest reply nearly always decides. Each further batch is a pause in which other requests are served.
_BATCHES = (1, 7, 24, *[56] * ((MAX_REPLIES_SEARCHED - 32) // 56))


class Recognised(NamedTuple):
    match: Match | None = None
    window: Window | None = None
    twin: Lineage | None = None


async def recognise(store: Store, sender: Sender, history: History) -> Recognised:
    before = None
    replies = history.backwards(Role.ASSISTANT, len(history))
    for number in _BATCHES:
        batch = {index: keys_at(sender, history, index) for index in islice(replies, number)}
        if not batch:
            break
        wanted = [key for keys in batch.values() for key in keys.all()]
        if number == 1 and not store.shared:
            [(index, keys)] = batch.items()
            match = choose(sender, history, index, keys, store.remembered(wanted))
            window = await store.window_after(match.step) if match and match.exact else None
            # The store may know a rival for a weak proof, which matters only if there is something to inherit.
            if match and window and (match.distinct or not (window.turns or window.opening or window.notes)):
                return Recognised(match, window)
        found = await store.find(wanted)
        if number == 1:
            before = twin(batch[max(batch)], found)
        for index, keys in batch.items() if found else ():
            if (match := choose(sender, history, index, keys, found)) and (
                window := await store.window_after(match.step)
            ):
                return Recognised(match, window)
    return Recognised(twin=before)
