"""When a rollover waits.

A rollover that the model or the client asked for, or that a refusal forces, never waits. One that is due only by
Transom's count waits for any of these reasons:

1. `UNSEEN`: no step leads to this history, or only one that is several replies old. It is tried whole before any of it
   is summarised. That is done once: if the client's request before was unseen too, this reason does not hold.
2. `CUTS_INPUT`: the next window would have to cut what must be kept, such as unanswered input.
3. `FREES_LITTLE`: the next window would free less than a quarter of the room.
4. `DROPS_PASTE`: the next window would drop a document that the user has just pasted, and no budget is set.
5. `NO_HANDOFF`: the model has just failed to write a handoff, and the request and its reply still fit the model's
   window. This reason holds for only one request in each window. The next one asks again.
6. `MID_TURN`: the provider is in the middle of a turn, which a program of the model's or a token continues. The
   results of a program's calls take none of the model's window, and a token is void once the request changes.

All but the fifth say that rolling over would do harm. While one of them holds, the model gets no reminder or fallback.
The first four hold only while the request may work as the client sent it, since otherwise going direct would be no
better. To go *direct* is to send it in that form, and `window/direct.py` says when that may work.

Two other outcomes are no wait:
- If the request cannot work direct because of new tool results that no window can hold, they are cut in any case. So
  they are cut in this window, with no rollover, if it then has room left.
- If a rollover that could not wait would cut a request that may work direct, the policy first tries that request as
  the client sent it, and declines the model's call of `new_context_window`.

`weigh` builds the least that the next window could hold, which takes time in proportion to the history. So the
exchange calls it only when a decision needs it, once for that state of the request, and in a thread if need be.
"""

from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from transom.history.items import Role
from transom.history.steps import Cut
from transom.window.direct import may_work_direct
from transom.window.rollover.required import Required, required
from transom.window.rollover.sections import CUT_INPUT, LEAST_FREE, SCANT_OPTIONAL, percent
from transom.window.state import WindowState


class Wait(Enum):
    UNSEEN = auto()
    CUTS_INPUT = auto()
    FREES_LITTLE = auto()
    DROPS_PASTE = auto()
    NO_HANDOFF = auto()
    MID_TURN = auto()


class Outlook(Struct, frozen=True):
    """What rolling over now would mean. It holds until the state changes."""

    wait: Wait | None
    """Why a rollover that is due by the count waits. None if it does not."""
    would_cut_what_may_fit: bool = False
    """The next window would cut a request that may work direct. That matters to rollovers that never wait, too."""
    cuts_instead: tuple[Cut, ...] = ()
    """With these cuts, which the next window would make too, the request fits the current one."""

    @property
    def does_harm(self) -> bool:
        return self.wait not in (None, Wait.NO_HANDOFF)


def weigh(state: WindowState) -> Outlook:
    if _is_mid_turn(state):
        return Outlook(Wait.MID_TURN)
    for_handoff = Wait.NO_HANDOFF if _may_wait_for_handoff(state) else None
    if not may_work_direct(state):
        return Outlook(for_handoff, cuts_instead=_cuts_instead(state))
    least = least_window(state)
    return Outlook(_harm(state, least) or for_handoff, least.is_cut)


def least_window(state: WindowState) -> Required:
    cutter = state.cutter(state.window, state.fit, state.gauge.scale)
    return required(state, cutter, state.fit, _room(state), carried=0)


def _is_mid_turn(state: WindowState) -> bool:
    history = state.history
    is_continued = state.sends_turn_token and history.is_reply(len(history) - 1)
    return not state.progress.rounds and (is_continued or history.runs_program_at(len(history)))


def _harm(state: WindowState, least: Required) -> Wait | None:
    if state.unseen and not state.inputs.follows_unknown:
        return Wait.UNSEEN
    if least.is_cut:
        return Wait.CUTS_INPUT
    if _frees_little(state, least):
        return Wait.FREES_LITTLE
    if _drops_paste(state, least):
        return Wait.DROPS_PASTE
    return None


def _frees_little(state: WindowState, least: Required) -> bool:
    room = _room(state)
    held = state.size
    if state.limits:
        held = max(held, int((state.used - state.limits.base) / state.gauge.scale))
    freed = held - least.size - percent(room, SCANT_OPTIONAL)
    return freed < percent(room, LEAST_FREE)


def _drops_paste(state: WindowState, least: Required) -> bool:
    """The next question is often about a document that was just pasted. Only a budget is a reason to drop it early."""
    if state.budget.work_budget or state.budget.auto_compact_limit or state.capacity.hard_window is None:
        return False
    history = state.history
    pasted = history.roles.rfind(Role.USER, state.window.start, least.start)
    if pasted < 0 or pasted in least.kept.quotes or history[pasted].results:
        return False
    return state.meter.message(history, pasted) > _room(state) // 2


def _cuts_instead(state: WindowState) -> tuple[Cut, ...]:
    history, window, limits = state.history, state.window, state.limits
    if limits is None or state.last_reply is None or state.unseen or state.progress.rounds:
        return ()
    # Most rollovers have too little new input for a cut, and need not build the next window to learn that.
    unanswered = range(state.last_reply.stop, len(history))
    if state.meter.messages(history, unanswered, window.cuts) <= percent(state.room, CUT_INPUT):
        return ()
    cuts = tuple(cut for cut in least_window(state).cuts if cut not in window.cuts)
    if not cuts or not all(history[cut.index].results for cut in cuts):
        return ()
    size = state.meter.window(history, replace(window, cuts=window.cuts + cuts))
    return cuts if limits.remaining(state.gauge.read(state.base + size)) else ()


def _may_wait_for_handoff(state: WindowState) -> bool:
    if not state.progress.handoff_failed or state.carried.rollover_put_off:
        return False
    capacity = state.capacity
    window = capacity.hard_window or capacity.context_window
    reply = max(capacity.short_reply, state.params.max_tokens or 0)
    return window is None or state.used + reply <= window * 99 // 100


def _room(state: WindowState) -> int:
    return state.room if state.limits else state.size
