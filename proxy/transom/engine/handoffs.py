"""Getting a handoff once: a retry, or a fork from the same reply, opens the same window."""

from transom.budget.handoff import handoff_view, read_handoff
from transom.budget.plan import Plan
from transom.conversation.canonical import digest
from transom.engine.calls import Calls
from transom.lru import Lru
from transom.store.keeper import Keeper


def handoff_key(plan: Plan, conversation: str) -> int:
    """Stands for all that the model will have seen. The step that opens the next window is stored under it too."""
    history, rounds = plan.history, plan.turn.rounds
    seen = history.chain[len(history) if rounds or not plan.last_reply else plan.last_reply.stop]
    return digest(conversation, plan.window.number, plan.parent and plan.parent.id, seen, rounds)


class Handoffs:
    def __init__(self, keeper: Keeper, cache_bytes: int) -> None:
        self._keeper = keeper
        self._undelivered: Lru[int, str] = Lru(cache_bytes)
        """A request may fail after its handoff round, and then no step holds the answer."""

    def clear(self) -> None:
        self._undelivered.clear()

    async def get(self, key: int, plan: Plan, calls: Calls) -> str:
        if (handoff := self._undelivered.get(key)) is not None:
            return handoff
        for step in (await self._keeper.find([key])).get(key, ()):
            if step.window and step.window.handoff and step.window.handoff.window == plan.window.number:
                return step.window.handoff.text
        view = handoff_view(plan)
        if view is None or (reply := await calls.unheard(view)) is None:
            return ""
        handoff = read_handoff(plan, reply)
        self._undelivered.put(key, handoff, 200 + len(handoff))
        return handoff
