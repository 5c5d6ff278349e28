"""The window that follows the current one."""

from msgspec.structs import replace

from transom.history.steps import Handoff
from transom.window import fragments
from transom.window.limits import limits_for
from transom.window.policy import in_signed_exchange, is_unseen
from transom.window.rollover.shares import Rollover
from transom.window.rollover.steady import steady
from transom.window.start import empty_window
from transom.window.state import NextWindow, RolloverCause, WindowState

_WINDOWS_LISTED = 50
_MOST_TRAIL = 20_000


def next_window(state: WindowState, cause: RolloverCause, handoff: str) -> NextWindow:
    history, budget, gauge = state.history, state.budget, state.gauge.for_new_window()
    old = replace(state.window, handoff=Handoff(handoff, state.window.number)) if handoff else state.window
    compacted, asked = cause is RolloverCause.COMPACTED, cause is RolloverCause.ASKED
    # A client that trims its history on every request does not open a new window each time.
    again = compacted and state.parent is not None and f"rollover:{cause}" in state.parent.reading.events
    engaged = state.can_take_tools and bool(old.tools or not state.params.steers_tools)
    window, fit = state.fitted(empty_window(state.inputs, old.thread, old.number + (not again), engaged, gauge.scale))

    def rollover(room: int, scale: float) -> Rollover:
        trail, tail = budget.user_trail_max_tokens, budget.tail_max_tokens
        trail = min(room // 10, int(_MOST_TRAIL / scale)) if trail is None else int(trail / scale)
        tail = room * 15 // 100 if tail is None else int(tail / scale)
        return Rollover(
            state.cutter(window, fit, room, scale), old, room, trail, tail, fragments.seed(budget, fit.tools)
        )

    fresh, room, quoted = None, fit.room(gauge), in_signed_exchange(state)
    if (compacted or is_unseen(state)) and not quoted:
        # This works on unscaled figures, since the scale moves with every report.
        limits = limits_for(budget, state.context_window, fit.base, state.params.max_tokens)
        fresh = steady(rollover(limits.room if limits else room, 1.0), room * 8 // 10)
    if fresh is None:
        last = state.turn.rounds[-1] if state.turn.rounds else None
        hidden = replace(last, fragments=()) if last and (last.spoke or not asked) else None
        fresh = rollover(room, gauge.scale).fresh(not asked, hidden, list(state.said), quoted)
    unrestored = not fresh.turns and any(turn.reply and turn.at >= fresh.start for turn in old.turns)
    starts = old.earlier_starts if again else (*old.earlier_starts, min(old.start, fresh.start))
    window = replace(
        window,
        start=fresh.start,
        anchor=history.digests[fresh.start - 1],
        earlier_starts=starts[-_WINDOWS_LISTED:],
        opening=fresh.opening,
        signed_from=len(history),
        reasoning_from=len(history) if unrestored else old.reasoning_from,
        turns=fresh.turns,
        cuts=fresh.cuts,
        notes=old.notes,
        handoff=old.handoff,
    )
    return NextWindow(cause, window, fresh.carried, fit.untouched_because)
