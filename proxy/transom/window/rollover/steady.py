"""The window of a history that no step leads to, which stays the same while the history grows.

Its tail begins on a grid laid over the weights of the history, which later messages do not move.
"""

from collections.abc import Iterator

from transom.history.history import History
from transom.window.rollover.opening import Allowances, write_opening
from transom.window.rollover.shares import Fresh, Rollover
from transom.window.rollover.trail import Trail


def steady(rollover: Rollover, most: int) -> Fresh | None:
    """One of at most `most` tokens, if there is one."""
    cutter, history, room = rollover.cutter, rollover.cutter.history, rollover.room
    for start in _grid(history, room):
        horizon = history.reply_from(start).stop
        allowances = Allowances(room // 4, room // 4, rollover.trail_max, room // 20, room // 6)
        trail = Trail(cutter, start, horizon, allowances.leeway)
        if trail.size(trail.first) > allowances.first or trail.size(trail.open) > allowances.request:
            allowances = allowances._replace(first=room // 2, request=room // 2)
        record = rollover.record(room // 8, room // 10)
        opening = write_opening(cutter, start, horizon, allowances, record, rollover.seed)
        cuts = cutter.caps(start, len(history))
        turns = rollover.turns(start, len(history))
        if cutter.meter.opening(history, opening) + cutter.size(start, len(history), cuts, turns) <= most:
            return Fresh(start, opening, cuts, turns)
    return None


def _grid(history: History, room: int) -> Iterator[int]:
    last = history.reply_before(len(history))
    if last is None:
        return
    # Three leading bits, so that a small change of the room does not move the grid.
    coarse = max(0, (room // 3).bit_length() - 3)
    pitch = max(8, room // 3 >> coarse << coarse)
    position, tried = history.weight(history.head, last.start), set()
    for step, back in ((pitch, 1), (pitch, 0), (pitch // 2, 0), (pitch // 4, 0)):
        line, start = (position // step - back) * step, last.start
        while (earlier := history.reply_before(start)) and history.weight(history.head, earlier.start) >= line:
            start = earlier.start
        if start not in tried:
            tried.add(start)
            yield start
