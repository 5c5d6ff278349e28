"""Moving what a window holds to where its messages stand after the client has edited its history."""

from collections.abc import Callable
from itertools import chain

from msgspec.structs import replace

from transom.history.history import History
from transom.history.items import Role
from transom.history.proofs import Match
from transom.history.steps import Cut, Turn, Window

_REACH = 256
_NEARBY = (1, -1, 2, -2, 3, -3, 4, -4)
_AN_EXCHANGE = 2


def realign(window: Window, history: History, match: Match) -> tuple[Window, bool]:
    """The window on this history, and whether the client has compacted it.

    A client that drops a few old messages has not: its window goes on, over what is left.
    """
    moves = _Moves(history, match)
    start = moves.start_of(window) if window.start else 0
    halved = -moves.shift > max(_AN_EXCHANGE, match.step.lineage.at // 2)
    compacted = halved and (match.trimmed or start is None)
    if start is None and not compacted:
        start = moves.reply_near(window.start)
        compacted = start is None
    start = 0 if compacted or start is None else start
    turns = {
        at: replace(turn, at=at) for turn in window.turns if (at := moves.place_of(turn)) is not None and at >= start
    }
    moved = replace(
        window,
        start=start,
        anchor=history.digests[start - 1] if start else 0,
        earlier_starts=tuple(max(0, at + start - window.start) if at else 0 for at in window.earlier_starts),
        opening=None if compacted else window.opening,
        turns=tuple(turns[at] for at in sorted(turns)),
        cuts=tuple(replace(cut, index=at) for cut in window.cuts if (at := moves.index_of(cut)) is not None),
        signed_from=max(0, moves.expected(window.signed_from)) if window.signed_from else 0,
        reasoning_from=max(0, moves.expected(window.reasoning_from)) if window.reasoning_from else 0,
    )
    return moved, compacted


class _Moves:
    """Finds old places in a new history. Clients leave the replies alone, so all else is placed by the next reply."""

    def __init__(self, history: History, match: Match) -> None:
        self._history, self._at, self._echo = history, match.step.lineage.at, match.echo
        self.shift = match.echo.start - self._at
        found = match.echoes.found if match.echoes else []
        self._shifts = [(then.at, now.at - then.at) for then, now in reversed(found)]

    def expected(self, index: int) -> int:
        return index + next((shift for at, shift in self._shifts if at >= index), self.shift)

    def start_of(self, window: Window) -> int | None:
        history, start, expected = self._history, window.start, self.expected(window.start)
        if window.opening and self._begins(start) and history.chain[start] == window.opening.basis:
            return start
        # Among the listed replies the anchor would mislead, as it may be a note that moves with the conversation.
        is_listed = start >= self._at or bool(self._shifts and start >= self._shifts[0][0])
        if not (is_listed and self._begins(expected)):
            at = self._locate(
                start, lambda at: at > 0 and history.is_reply(at) and history.digests[at - 1] == window.anchor
            )
            if at is not None:
                return at
        return expected if expected > history.head and self._begins(expected) else None

    def reply_near(self, index: int) -> int | None:
        """The start of the last reply at or before an old place, or else of the first that follows a request."""
        history = self._history
        reply = history.reply_before(max(0, min(self.expected(index), self._echo.start) + 1))
        if reply is None or reply.start <= history.head:
            first = history.roles.find(Role.ASSISTANT, reply.stop if reply else 0, self._echo.stop)
            reply = history.reply_before(first + 1)
        return reply.start if reply and reply.start > history.head else None

    def place_of(self, turn: Turn) -> int | None:
        history = self._history
        if turn.at == self._at:
            return self._echo.start

        def is_there(at: int) -> bool:
            return self._begins(at) and history.digest_of(history.echo_from(at, turn.span)) == turn.echo

        at = self._locate(turn.at, is_there)
        # If nothing has moved, only the reply was edited.
        unmoved = not self.shift and self.expected(turn.at) == turn.at and self._begins(turn.at)
        return turn.at if at is None and unmoved else at

    def index_of(self, cut: Cut) -> int | None:
        return self._locate(cut.index, lambda at: self._history.digests[at] == cut.digest)

    def _locate(self, index: int, is_there: Callable[[int], bool]) -> int | None:
        expected = self.expected(index)
        low, high = sorted((index, expected))
        nearby = chain((expected, index), range(low, min(high, low + _REACH)), (expected + step for step in _NEARBY))
        return next((at for at in nearby if 0 <= at <= self._echo.start and is_there(at)), None)

    def _begins(self, at: int) -> bool:
        return self._history.is_reply(at) and not self._history.is_reply(at - 1)
