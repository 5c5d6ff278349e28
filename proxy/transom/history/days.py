"""The day on which Transom first saw each message of a line. A day is a date's ordinal."""

from bisect import bisect_right
from operator import itemgetter

Days = tuple[tuple[int, int], ...]
"""The first message id of each day that had a request, and that day. The last is the day of the newest request."""


def with_day(days: Days, first_new_id: int, today: int) -> Days:
    if not days or today > days[-1][1]:
        return *days, (first_new_id, today)
    return days


def earlier_day(days: Days, message_id: int) -> int:
    """0 for a message of the newest day, and for one that came before days were recorded."""
    later = bisect_right(days, message_id, key=itemgetter(0))
    return days[later - 1][1] if 0 < later < len(days) else 0
