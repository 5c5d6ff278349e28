"""The arithmetic of a window. All of it is on integers, rounded down."""

from msgspec import Struct
from msgspec.structs import replace

from transom.window.settings import Budget

MIN_ROOM = 1024
MIN_QUIET_ROOM = 256
"""A window without Transom's tools holds no reminder and no hidden round, so it needs less."""


class Limits(Struct, frozen=True):
    window: int | None
    cap: int | None
    base: int
    limit: int
    threshold: int
    buffer: int
    room: int
    """The tokens from the base to the limit, before any stretch."""

    def remaining(self, used: int) -> int:
        return max(0, self.limit - used)

    def is_spent(self, used: int, buffered: bool) -> bool:
        return used >= self.limit + (self.buffer if buffered else 0) or (self.cap is not None and used >= self.cap)


def limits_for(
    budget: Budget, window: int | None, base: int, max_tokens: int | None, price_tier: int | None = None
) -> Limits | None:
    """None when nothing bounds the conversation. The room may come out under `MIN_ROOM`."""
    bounds = [budget.auto_compact_limit] if budget.auto_compact_limit else []
    if price_tier and budget.stays_under_price_rise:
        bounds.append(price_tier * 90 // 100)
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
    return Limits(window, cap, base, limit, threshold, buffer if budget.fallback_prompt else 0, room)


def stretched(limits: Limits, held: int, most: int | None) -> Limits:
    """With half a room free beyond the `held` tokens that a window opened with, as far as `most` allows."""
    if (more := held - limits.room // 2) <= 0:
        return limits
    cap = None if limits.cap is None else limits.cap + more
    if cap is not None and most is not None:
        cap = max(cap - more, min(cap, most))
    limit = limits.limit + more if cap is None else max(limits.limit, min(limits.limit + more, cap - limits.room // 20))
    return replace(limits, limit=limit, cap=cap)


def short_reply(window: int, max_tokens: int | None, thinking: int) -> int:
    """The space for its reply that a request needs in order to fit."""
    return min(max_tokens or window, min(4096, window // 8) + min(thinking, window // 2))


def _reserve(budget: Budget, window: int, max_tokens: int | None) -> int:
    if budget.output_reserve is not None:
        return budget.output_reserve
    return min(max_tokens, window // 4) if max_tokens else min(4096, window // 8)


def reply_space(window: int, used: int) -> int:
    return window * 95 // 100 - used
