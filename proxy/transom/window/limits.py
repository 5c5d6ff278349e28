"""The arithmetic of a window. All of it is on integers, rounded down."""

from msgspec import Struct

from transom.window.settings import Budget

MIN_ROOM = 1024


class Limits(Struct, frozen=True):
    window: int | None
    cap: int | None
    base: int
    limit: int
    threshold: int
    buffer: int

    @property
    def room(self) -> int:
        return self.limit - self.base

    def remaining(self, used: int) -> int:
        return max(0, self.limit - used)

    def is_spent(self, used: int, buffered: bool) -> bool:
        return used >= self.limit + (self.buffer if buffered else 0) or (self.cap is not None and used >= self.cap)


def limits_for(budget: Budget, window: int | None, base: int, max_tokens: int | None) -> Limits | None:
    """None when nothing bounds the conversation. The room may come out under `MIN_ROOM`."""
    bounds = [budget.auto_compact_limit] if budget.auto_compact_limit else []
    cap = None
    if window is not None:
        usable = window - _reserve(budget, window, max_tokens)
        cap = usable * 95 // 100
        bounds.append(usable * 90 // 100)
    raised = False
    if budget.work_budget:
        floor = max(int(budget.min_work_multiple * base), budget.min_absolute_work_room)
        raised = budget.work_budget < floor
        bounds.append(base + max(budget.work_budget, floor))
    if not bounds:
        return None
    limit = min(bounds)
    if limit - base < MIN_ROOM and cap is not None:
        limit = cap
    room = limit - base
    threshold, buffer = budget.reminder_threshold or room // 5, budget.fallback_buffer or room // 10
    if raised or max(threshold, buffer) > room:
        threshold, buffer = room // 5, room // 10
    return Limits(window, cap, base, limit, threshold, buffer if budget.fallback_prompt else 0)


def _reserve(budget: Budget, window: int, max_tokens: int | None) -> int:
    if budget.output_reserve is not None:
        return budget.output_reserve
    return min(max_tokens, window // 4) if max_tokens else min(4096, window // 8)


def reply_space(window: int, used: int) -> int:
    return window * 95 // 100 - used
