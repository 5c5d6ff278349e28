"""What input costs, in uncached tokens. `replay`, the dashboard and `transom status` all weigh it here."""

from transom.history.steps import Usage

CACHE_READ, CACHE_WRITE = 0.1, 1.25


def cost(usage: Usage) -> int:
    return round(CACHE_READ * usage.cached + CACHE_WRITE * (usage.prompt - usage.cached))


def sent_whole(size: int, unchanged: int) -> Usage:
    """A request of "Send everything". Its first `unchanged` tokens are the request before, which the cache holds."""
    return Usage(size, min(size, unchanged))
