"""When a handoff is asked for ahead of its rollover, so that the rollover need not wait for it."""

from transom.history.steps import Prepared
from transom.window.form import Form
from transom.window.rollover.outlook import Outlook
from transom.window.rollover.required import quotes_open_exchange
from transom.window.rollover.sections import MOST_SINCE, percent
from transom.window.state import WindowState

_REQUESTS_BEFORE_PREPARING = 3
# Turns vary in size, so a handoff is prepared this many turns ahead.
_TURNS_AHEAD = 3
# All that follows a handoff stays in the next window and is paid for again, so this percentage of the room bounds it.
_MOST_AHEAD = 12


def count_at_rollover(state: WindowState) -> int | None:
    """The count that the next turn or two will reach, if that makes a rollover due and it has no usable handoff."""
    limits, carried = state.limits, state.carried
    if limits is None or not state.budget.ask_for_handoff or state.window.handoff_is_fresh:
        return None
    remaining = limits.remaining(state.used)
    if remaining > limits.threshold or state.progress.form is Form.AS_SENT:
        return None
    # A client that was recognised only by an older reply will not be recognised by this one either.
    if state.unseen or state.last_reply != state.history.reply_before(len(state.history)):
        return None
    is_full = state.parent is not None and remaining == 0
    if carried.requests + 1 < _REQUESTS_BEFORE_PREPARING and not is_full:
        return None
    if quotes_open_exchange(state):
        # A window that quotes the open exchange has no tail, so only the very next request can use a handoff.
        ahead = state.last_growth
    elif carried.prepared and not (is_full and _is_outgrown(state, carried.prepared, limits.room)):
        return None
    else:
        growth = min(state.largest_growth, percent(limits.room, MOST_SINCE))
        ahead = max(growth * 5 // 4, min(_TURNS_AHEAD * growth, percent(limits.room, _MOST_AHEAD)))
    count = state.used + ahead
    return count if limits.is_spent(count, buffered=bool(state.tools)) else None


def will_roll_over(state: WindowState, count: int, outlook: Outlook) -> bool:
    """A rollover that would do harm comes only when the model's window is full."""
    window = state.capacity.hard_window
    fills_window = window is not None and count + state.capacity.short_reply >= window
    return fills_window or not outlook.does_harm


def _is_outgrown(state: WindowState, prepared: Prepared, room: int) -> bool:
    """Whether what has come since the prepared handoff would not fit the next window's tail."""
    reply = state.history.position_of(prepared.at)
    if reply is None:
        return True
    since = range(reply + 1, len(state.history))
    return state.meter.messages(state.history, since, state.window.cuts) > percent(room, MOST_SINCE)
