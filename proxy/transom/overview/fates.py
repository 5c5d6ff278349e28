"""What became of each message at one request. It follows from the outlines and the window, and needs no text."""

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum, auto
from itertools import groupby
from typing import NamedTuple

from transom.history.items import Role
from transom.history.outline import SYSTEM_PROMPT, Outline, OutlineEntry, StoredOutline, rebuilt
from transom.history.steps import Step, Window

# The other roles are reasoning and a provider's state, which nobody has said.
_SPOKEN = (Role.SYSTEM, Role.USER, Role.TOOL, Role.ASSISTANT)


class Fate(StrEnum):
    IN_VIEW = auto()
    CUT = auto()
    """It is in the window, and Transom has shortened it."""
    CHANGED = auto()
    """It is in the window, and the client has changed it since it first sent it, for example to blank a result."""
    QUOTED = auto()
    """The opening has all or a part of it."""
    RECALLED = auto()
    LEFT_OUT = auto()
    """The client sent it, and Transom did not."""
    DROPPED = auto()
    """The client had sent it earlier, and no longer did."""


class Sent(NamedTuple):
    """The messages of a line, as far as one of its requests."""

    now: list[OutlineEntry]
    """Those of that request, in its order."""
    first: dict[int, OutlineEntry]
    """Every message that the line has had, by its id and as the client first sent it."""

    def compared_with(self, digests: Mapping[int, int]) -> "Sent":
        """Takes the versions with these digests for the first ones. A message then counts as changed from those."""
        first = {one: entry._replace(digest=digests.get(one, entry.digest)) for one, entry in self.first.items()}
        return Sent(self.now, first)

    def dropped(self) -> list[int]:
        return sorted(self.first.keys() - {entry.id for entry in self.now})

    def changed(self) -> list[int]:
        return sorted(entry.id for entry in self.now if entry.digest != self.first[entry.id].digest)


def sent_by(line: Sequence[Step], outlines: Mapping[int, StoredOutline]) -> Sent | None:
    """What the client had sent by the line's last step. None if that step is of a format without outlines."""
    outline = rebuilt(line[-1].id, outlines, lambda _: None)
    if outline is None:
        return None
    stored = (outlines[step.id] for step in reversed(line) if step.id in outlines)
    own = (Outline(piece) for one in stored for piece in one.pieces if isinstance(piece, bytes))
    return Sent(_spoken(outline), {entry.id: entry for piece in own for entry in _spoken(piece)})


def fates_of(sent: Sent, window: Window | None, recalled: Iterable[int]) -> dict[int, Fate]:
    """The fate of each message, by its id. With no window, the request went as the client sent it."""
    fates = dict.fromkeys(sent.dropped(), Fate.DROPPED)
    fates |= {entry.id: Fate.IN_VIEW for entry in sent.now}
    fates |= dict.fromkeys(sent.changed(), Fate.CHANGED)
    if window is None:
        return fates
    if opening := window.opening:
        carried, quoted = {*opening.before, *opening.after}, {*opening.quoted, *opening.whole}
        for entry in sent.now[: _tail(sent.now, window.start)]:
            if entry.digest != SYSTEM_PROMPT and entry.id not in carried:
                fates[entry.id] = Fate.LEFT_OUT
        fates |= {one: Fate.QUOTED for one in quoted if fates.get(one) in (Fate.LEFT_OUT, Fate.DROPPED)}
    fates |= {cut.index: Fate.CUT for cut in window.cuts if fates.get(cut.index) is Fate.IN_VIEW}
    return fates | {one: Fate.RECALLED for one in recalled if fates.get(one) in (Fate.LEFT_OUT, Fate.DROPPED)}


def runs_of(ids: Sequence[int]) -> list[tuple[int, int]]:
    """The first and the last of each run of consecutive ids."""
    runs = ([one for _, one in run] for _, run in groupby(enumerate(ids), lambda pair: pair[1] - pair[0]))
    return [(run[0], run[-1]) for run in runs]


def _spoken(outline: Outline) -> list[OutlineEntry]:
    entries = (outline[position] for position in range(len(outline)))
    return [entry for entry in entries if entry.role in _SPOKEN]


def _tail(entries: Sequence[OutlineEntry], start: int) -> int:
    """Where the tail begins. If its first message is gone, that is at the next real reply, as in `places.py`."""
    exact = (position for position, entry in enumerate(entries) if entry.id == start)
    later = (position for position, entry in enumerate(entries) if entry.is_real_reply and entry.id > start)
    return next(exact, next(later, len(entries)))
