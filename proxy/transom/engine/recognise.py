"""Finding the step that a request continues."""

from itertools import islice
from typing import NamedTuple

from transom.conversation.history import History
from transom.conversation.items import Role
from transom.conversation.proofs import MAX_REPLIES_SEARCHED, Claimant, Match, choose, forerunner, keys_at
from transom.conversation.steps import Lineage, Window
from transom.store.keeper import Keeper

# The newest reply nearly always decides. Each further batch is a pause in which other requests are served.
_BATCHES = (1, 7, 24, *[56] * ((MAX_REPLIES_SEARCHED - 32) // 56))


class Recognised(NamedTuple):
    match: Match | None = None
    window: Window | None = None
    forerunner: Lineage | None = None


async def recognise(keeper: Keeper, who: Claimant, history: History) -> Recognised:
    before = None
    replies = history.backwards(Role.ASSISTANT, len(history))
    for number in _BATCHES:
        batch = {index: keys_at(who, history, index) for index in islice(replies, number)}
        if not batch:
            break
        wanted = [key for keys in batch.values() for key in keys.all()]
        if number == 1 and not keeper.shared:
            [(index, keys)] = batch.items()
            match = choose(who, history, index, keys, keeper.remembered(wanted))
            window = await keeper.window_after(match.step) if match and match.exact else None
            # The store may know a rival for a weak proof, which matters only if there is something to inherit.
            if match and window and (match.distinct or not (window.turns or window.opening or window.notes)):
                return Recognised(match, window)
        found = await keeper.find(wanted)
        if number == 1:
            before = forerunner(batch[max(batch)], found)
        for index, keys in batch.items() if found else ():
            if (match := choose(who, history, index, keys, found)) and (
                window := await keeper.window_after(match.step)
            ):
                return Recognised(match, window)
    return Recognised(forerunner=before)
