"""The line of `transom status`. It holds no text of a user's, and no control character."""

from collections.abc import Mapping

from transom.cost import Tally, total
from transom.overview.lines import lines_of, own_line, tallies_of
from transom.store.queries import Queries

NOTHING_YET = "Transom: no conversation yet"
_DEAR_OUTPUT = 8
"""What an output token may cost, in input tokens."""


async def status_line(queries: Queries, filters: Mapping[str, str]) -> str:
    found = await queries.conversations(1, words=(), **filters)
    if not found:
        return NOTHING_YET
    line = await own_line(queries, found[0]) if filters["prefix"] else (await lines_of(queries, found))[0]
    main = line.main
    used, limit = main.used, main.token_limit
    parts = [
        f"Transom: window {main.windows}",
        f"{_short(used)} of {_short(limit)} ({used / limit:.0%})" if limit else f"{_short(used)}, no known limit",
        verdict(total(list((await tallies_of(queries, [line]))[main.id].values()))),
    ]
    # Only what no reply has followed.
    recent = {row.incident.kind for row in await queries.incidents(main.id) if row.seen >= main.seen}
    parts += [text for kind, text in (("handoff", "handoff failed"), ("failed", "request failed")) if kind in recent]
    return " · ".join(parts)


def verdict(tally: Tally) -> str:
    """It has no prices, so it claims no saving that the output of handoffs and hidden rounds may have eaten."""
    if tally.saving is None:
        return "cost not recorded"
    percent = round(100 * tally.saving)
    if percent >= 0 and tally.sending_everything - tally.through_transom < _DEAR_OUTPUT * tally.written:
        return f"input {f'{percent}% less' if percent else 'the same'}, plus {_short(tally.written)} output"
    if percent <= -100:
        return f"cost {1 - tally.saving:.1f}x as much"
    return f"saved {percent}%" if percent > 0 else f"cost {-percent}% more" if percent else "same cost"


def _short(tokens: int) -> str:
    return f"{tokens / 1e6:.3g}M" if tokens >= 999_500 else f"{tokens / 1e3:.3g}k" if tokens >= 1000 else str(tokens)
