"""One request's part in `idle_rollover`: it ends the pause before it, and sets the timer for the pause after it.

`window/rollover/idle.py` has the rule. The handoff is asked for, stored and billed as any prepared handoff is. A timer
lives only in this process, so a restart drops it, while a handoff that was already written stays in the store.
"""

from functools import partial

from msgspec.structs import replace

from transom.cost import Prices
from transom.engine.background import is_long, maybe_in_thread
from transom.engine.caller import Caller
from transom.engine.calls import Calls
from transom.engine.handover import Handover
from transom.engine.services import Services
from transom.history.canonical import digest
from transom.history.kinds import is_side_request, is_summary_request
from transom.history.steps import Pause, Prepared, Step
from transom.threads import in_thread
from transom.window.inputs import Reply
from transom.window.rollover import idle
from transom.window.state import WindowState

# A waiting request holds its body, and the messages that were decoded from it.
_BYTES_PER_BODY_BYTE = 3
_BYTES_PER_REQUEST = 50_000


class Pauses:
    def __init__(
        self,
        services: Services,
        state: WindowState,
        handover: Handover,
        caller: Caller,
        conversation: str,
        prices: Prices,
    ) -> None:
        self._services = services
        self._timers = services.handoffs.timers
        self._state = state
        self._handover = handover
        self._caller = caller
        self._conversation = conversation
        self._prices = prices
        self._began = self._timers.clock.now()
        self._is_main = False
        self._ends_pause = False
        self._key = digest("main line", conversation)
        """The newest step under this key is where the conversation stands, whichever process recorded it."""
        self._step = 0
        self._planned: Pause | None = None

    @property
    def keys(self) -> list[int]:
        """Further keys for this request's step."""
        return [self._key] if self._ends_pause else []

    async def resume(self, departs: bool) -> None:
        """Opens a new window if the cache has expired. A request `departs` if it has another model or system prompt."""
        state, caller = self._state, self._caller
        is_sub_agent = bool(caller.parent_session or caller.sub_agent)
        self._is_main = not (departs or is_sub_agent or is_side_request(state.history))
        # The client's summary will replace the history, so no request could use a handoff of it.
        self._ends_pause = self._is_main or (not is_sub_agent and is_summary_request(state.history))
        if self._ends_pause:
            self._timers.drop([self._conversation])
        pause = state.carried.pause
        if pause is None or self._began < pause.lapses or not await self._handover.has(pause.prepared):
            return
        state.outlasted_cache()
        if self._began < pause.expires or state.carried.pending:
            return
        handoff = await self._handover.take(pause.prepared)
        if handoff is None:
            return
        build = partial(idle.window_after_pause, state, handoff, self._handover.sources)
        if fresh := await maybe_in_thread(is_long(state.history), build):
            state.roll_over(fresh)

    def wants_handoff(self, reply: Reply) -> bool:
        return self._is_main and idle.may_pause(self._state, reply)

    def plan(self, prepared: Prepared | None) -> None:
        """A handoff that is being prepared after this reply serves the pause too, and then no timer is needed."""
        if prepared:
            self._planned = idle.pause_after(self._state, prepared, self._prices, self._began, self._timers.clock.now())

    def recording(self, step: Step) -> Step:
        self._step = step.id
        return replace(step, pause=self._planned)

    def wait(self, delivered: Reply, body_bytes: int) -> None:
        if pause := self._planned:
            ask = partial(self._handover.prepare_in_pause, pause.prepared, delivered, self._is_still_wanted)
            self._timers.set(
                self._conversation, pause.asks, ask, _BYTES_PER_REQUEST + _BYTES_PER_BODY_BYTE * body_bytes
            )

    async def _is_still_wanted(self, calls: Calls) -> bool:
        """`calls` are those of the ask. They get the rollout's account as it stands now."""
        store, state = self._services.store, self._state
        await store.written()
        # Only the database knows of a deletion, or of a request that another process has answered.
        steps = await store.attempt(lambda: store.tables.find([self._key])) or ()
        if max((step.id for _, step in steps), default=0) != self._step:
            return False
        account = calls.account = await self._services.rollouts.account(self._caller, self._conversation)
        if account and account.spent + state.used >= account.limit:
            return False
        if not await in_thread(idle.is_worth_asking, state, self._prices):
            return False
        # The timer is late if the machine was asleep, and the ask would then pay for the whole window.
        return self._planned is not None and self._timers.clock.now() < self._planned.lapses
