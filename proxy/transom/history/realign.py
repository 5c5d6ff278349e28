"""Moving what a window holds to where its messages stand after the client has edited its history."""

from collections.abc import Callable
from itertools import chain

from msgspec.structs import replace

from transom.history.history import History
from transom.history.proofs import Match, first_digest
from transom.history.steps import Turn, Window

_REACH = 256


def realign(window: Window, history: History, match: Match) -> tuple[Window, bool]:
    """The window on this history, and whether the client has compacted it."""
    old = match.step.lineage
    shift = match.echo.start - old.at

    def locate(index: int, is_there: Callable[[int], bool]) -> int | None:
        low, high = sorted((index, index + shift))
        nearby = chain((index + shift, index), range(low, min(high, low + _REACH)))
        return next((at for at in nearby if 0 <= at <= match.echo.start and is_there(at)), None)

    def place(turn: Turn) -> int | None:
        if turn.at == old.at:
            return match.echo.start
        at = locate(turn.at, lambda at: begins(at) and history.digest_of(history.echo_from(at, turn.span)) == turn.echo)
        return turn.at if at is None and not shift and begins(turn.at) else at

    def begins(at: int) -> bool:
        return history.is_reply(at) and not history.is_reply(at - 1)

    def find_start() -> int | None:
        at = locate(window.start, lambda at: history.is_reply(at) and history.digests[at - 1] == window.anchor)
        if at is not None:
            return at
        # Only the message before it was edited, if as much still follows it.
        return window.start + shift if window.start + shift > 0 and begins(window.start + shift) else None

    start = find_start() if window.start else 0
    compacted = start is None or (shift < 0 and first_digest(history) != old.first)
    start = 0 if compacted or start is None else start
    turns = {at: replace(turn, at=at) for turn in window.turns if (at := place(turn)) is not None and at >= start}
    cuts = []
    for cut in window.cuts:
        at = locate(cut.index, lambda at, cut=cut: history.digests[at] == cut.digest)  # type: ignore[misc]
        if at is not None:
            cuts.append(replace(cut, index=at))
    moved = replace(
        window,
        start=start,
        anchor=history.digests[start - 1] if start else 0,
        opening=None if compacted else window.opening,
        turns=tuple(turns[at] for at in sorted(turns)),
        cuts=tuple(cuts),
        signed_from=max(0, window.signed_from + shift) if window.signed_from else 0,
        reasoning_from=max(0, window.reasoning_from + shift) if window.reasoning_from else 0,
    )
    return moved, compacted
