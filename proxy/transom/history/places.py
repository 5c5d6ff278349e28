"""A stored window refers to messages by their ids. During a request it refers to their positions in that history.

`window/inherit.py` converts a window to positions as a request begins, and `WindowState.step` converts it back.
The two are the same while a client only appends. `sources`, `edits` and `earlier_starts` always hold ids.
"""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from transom.history.history import History
from transom.history.outline import Outline
from transom.history.steps import Cut, Handoff, Opening, Recall, Turn, Window

Renumber = Callable[[int], int]


def by_ids(window: Window, history: History) -> Window:
    return _renumbered_window(window, history.id_of) if history.is_renumbered else window


def turn_by_ids(turn: Turn, history: History) -> Turn:
    return _renumbered_turn(turn, history.id_of) if history.is_renumbered else turn


def by_positions(window: Window, history: History, outline: Outline) -> Window:
    """`outline` is the history's own."""
    return _renumbered_window(window, partial(place_of, history, outline)) if history.is_renumbered else window


def place_of(history: History, outline: Outline, message_id: int) -> int:
    """The position of a message. If it is gone, that is the position of the first real reply that came after it."""
    if (position := history.position_of(message_id)) is not None:
        return position
    for position in range(len(outline)):
        entry = outline[position]
        if entry.is_real_reply and entry.id > message_id and (reply := history.reply_before(position + 1)):
            return reply.start
    return len(history)


def without_missing(window: Window, history: History, outline: Outline) -> Window:
    """Drops what belongs to messages that have changed or gone. The window still refers to ids afterwards."""

    def stands(message_id: int, digest: int) -> bool:
        position = history.position_of(message_id)
        return position is not None and history.digests[position] == digest

    def has_its_reply(turn: Turn) -> bool:
        position = place_of(history, outline, turn.at)
        if history.position_of(turn.at) is not None:
            return history.is_reply(position)
        # The client may have dropped only the reasoning item with which the reply began.
        return history.digest_of(history.echo_from(position, turn.span)) == turn.echo

    def with_standing_passages(turn: Turn) -> Turn:
        if turn.recall is None:
            return turn
        passages = tuple(one for one in turn.recall.passages if stands(one.at, one.digest))
        return replace(turn, recall=replace(turn.recall, passages=passages) if passages or turn.recall.quotes else None)

    turns = tuple(with_standing_passages(turn) for turn in window.turns if has_its_reply(turn))
    return replace(window, turns=turns, cuts=tuple(cut for cut in window.cuts if stands(cut.index, cut.digest)))


def _renumbered_window(window: Window, renumber: Renumber) -> Window:
    """In the fields that may be unset, 0 stays 0."""
    return replace(
        window,
        start=renumber(window.start) if window.opening else 0,
        opening=window.opening and _renumbered_opening(window.opening, renumber),
        signed_from=window.signed_from and renumber(window.signed_from),
        reasoning_from=window.reasoning_from and renumber(window.reasoning_from),
        noted_at=window.noted_at and renumber(window.noted_at),
        turns=tuple(_renumbered_turn(turn, renumber) for turn in window.turns),
        cuts=_renumbered_cuts(window.cuts, renumber),
        handoff=window.handoff and renumbered_handoff(window.handoff, renumber),
    )


def renumbered_handoff(handoff: Handoff, renumber: Renumber) -> Handoff:
    return replace(handoff, through=handoff.through and renumber(handoff.through))


def _renumbered_opening(opening: Opening, renumber: Renumber) -> Opening:
    return replace(
        opening,
        horizon=renumber(opening.horizon),
        media=tuple(map(renumber, opening.media)),
        before=tuple(map(renumber, opening.before)),
        after=tuple(map(renumber, opening.after)),
        whole=tuple(map(renumber, opening.whole)),
        quoted=tuple(map(renumber, opening.quoted)),
    )


def _renumbered_turn(turn: Turn, renumber: Renumber) -> Turn:
    return replace(
        turn,
        at=renumber(turn.at),
        cuts=_renumbered_cuts(turn.cuts, renumber),
        handoff=turn.handoff and renumbered_handoff(turn.handoff, renumber),
        recall=turn.recall and _renumbered_recall(turn.recall, renumber),
    )


def _renumbered_recall(recall: Recall, renumber: Renumber) -> Recall:
    return replace(recall, passages=tuple(replace(one, at=renumber(one.at)) for one in recall.passages))


def _renumbered_cuts(cuts: tuple[Cut, ...], renumber: Renumber) -> tuple[Cut, ...]:
    return tuple(replace(cut, index=renumber(cut.index)) for cut in cuts)
