"""Getting a handoff once: a retry, or a fork from the same reply, opens the same window."""

from transom.engine.calls import Calls
from transom.history.canonical import digest
from transom.lru import Lru
from transom.store.store import Store
from transom.window.rollover.handoff import handoff_view, read_handoff
from transom.window.state import WindowState


def handoff_key(state: WindowState, conversation: str) -> int:
    """Stands for all that the model will have seen. The step that opens the next window is stored under it too."""
    history, rounds = state.history, state.turn.rounds
    seen = history.chain[len(history) if rounds or not state.last_reply else state.last_reply.stop]
    return digest(conversation, state.window.number, state.parent and state.parent.id, seen, rounds)


class Handoffs:
    def __init__(self, store: Store, cache_bytes: int) -> None:
        self._store = store
        self._undelivered: Lru[int, str] = Lru(cache_bytes)
        """A request may fail after its handoff round, and then no step holds the answer."""

    def clear(self) -> None:
        self._undelivered.clear()

    async def get(self, key: int, state: WindowState, calls: Calls) -> str:
        if (handoff := self._undelivered.get(key)) is not None:
            return handoff
        for step in (await self._store.find([key])).get(key, ()):
            if step.window and step.window.handoff and step.window.handoff.window == state.window.number:
                return step.window.handoff.text
        view = handoff_view(state)
        if view is None or (reply := await calls.hidden_round(view)) is None:
            return ""
        handoff = read_handoff(state, reply)
        self._undelivered.put(key, handoff, 200 + len(handoff))
        return handoff
