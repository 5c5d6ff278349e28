"""Finding the step that a request continues."""

import secrets
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from transom.engine.caller import Caller
from transom.history.canonical import digest
from transom.history.history import History
from transom.history.items import Item, Role
from transom.history.lineage import Lineage
from transom.history.proofs import MAX_REPLIES_SEARCHED, Match, Sender, choose, keys_at, trace, twin
from transom.history.steps import Window
from transom.store.store import Store
from transom.wire.request import Request

# The newest reply nearly always decides. Each further batch is a pause in which other requests are served.
_BATCHES = (1, 7, 24, *[56] * ((MAX_REPLIES_SEARCHED - 32) // 56))


class Recognised(NamedTuple):
    sender: Sender
    conversation: str
    match: Match | None = None
    window: Window | None = None
    twin: Lineage | None = None

    def trace(self, history: History, reply: Sequence[Item]) -> tuple[Lineage, list[int]]:
        """The lineage of the step for this reply, and the keys under which it is found."""
        return trace(self.sender, history, reply, self.match.step.lineage if self.match else self.twin)


async def recognise(store: Store, request: Request, caller: Caller, continues: int) -> Recognised:
    """`continues` is the step that a `previous_response_id` names."""
    history, params = request.history, request.params
    session = digest(caller.session) if caller.session else 0
    system = digest(params.system.strip(), history.head_digest)
    sender = Sender(digest(caller.tenant, params.user), session, system, continues)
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
                return Recognised(sender, match.step.conversation, match, window)
        found = await store.find(wanted)
        if number == 1:
            before = twin(batch[max(batch)], found)
        for index, keys in batch.items() if found else ():
            if (match := choose(sender, history, index, keys, found)) and (
                window := await store.window_after(match.step)
            ):
                return Recognised(sender, match.step.conversation, match, window)
    return Recognised(sender, secrets.token_hex(8), twin=before)
