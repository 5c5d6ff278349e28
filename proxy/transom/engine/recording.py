"""Storing the step of a reply that is about to be delivered."""

import time

from msgspec.structs import replace

from transom.engine.archive import left_archive
from transom.engine.pauses import Pauses
from transom.engine.situation import Situation
from transom.history.steps import Reading
from transom.store.tables import Entry
from transom.wire.joiner import Joiner
from transom.wire.responses.joiner import ResponsesJoiner


async def record_steps(
    situation: Situation, joiner: Joiner, reading: Reading, more_keys: list[int], pauses: Pauses | None
) -> None:
    """A reply with several choices has a step for each, since the client may go on from any of them."""
    store, state, request = situation.services.store, situation.state, situation.request
    tenant, numbered = situation.caller.tenant, situation.recognised.numbered
    origin = situation.origin()
    now = int(time.time())
    for echo in joiner.echoes():
        lineage, keys = situation.recognised.lineage(state.history, echo)
        keys += more_keys
        step, window = state.step(store.new_id(), situation.conversation, lineage, reading)
        archived = None
        if situation.archivist:
            step, window, archived = await situation.archivist.record(step, window, echo)
        elif state.parent and state.parent.archive:
            archived = left_archive(step)
        link = None
        if isinstance(joiner, ResponsesJoiner) and joiner.id and request.value("store", bool) is not False:
            chains = situation.services.chains
            link = await chains.link(request, tenant, state.match, step.id, joiner.id, joiner.as_history())
        if pauses:
            step = pauses.recording(step)
            keys += pauses.keys
        entry = Entry(step, numbered.stored, keys, tenant, request.api.name, now, link, origin, archived)
        await store.add(entry, window, numbered.outline)
        # Only the first step counts as a request.
        reading = replace(reading, calls=0)
    if not origin.departs:
        recalled = state.turn.recall.passages if state.turn.recall else ()
        store.excerpts.take(situation.conversation, state.history, recalled, numbered.past.trimmed)
