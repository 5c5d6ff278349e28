"""Sharing out a fresh window's tokens. It leaves half of the room free, which is what prevents a rollover loop."""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from transom.history.items import Role
from transom.history.steps import Cut, Opening, Round, Turn, Window
from transom.window.counting import level
from transom.window.cutter import Cutter
from transom.window.rollover import opening as parts
from transom.window.rollover.opening import Allowances, write_opening
from transom.window.rollover.trail import Trail

_LEAST_PER_MESSAGE = 75


class Fresh(NamedTuple):
    start: int
    opening: Opening
    cuts: tuple[Cut, ...]
    turns: tuple[Turn, ...] = ()
    carried: Round | None = None


@dataclass(slots=True)
class Rollover:
    """Every size here is in unscaled tokens."""

    cutter: Cutter
    old: Window
    room: int
    trail_max: int
    tail_max: int
    seed: str

    def fresh(self, forced: bool, hidden: Round | None, said: list[str], quoted: bool) -> Fresh:
        """`hidden` is this request's last hidden round, and `said` the text of each of them.

        With `quoted`, the last exchange cannot stand as messages.
        """
        history = self.cutter.history
        reply = history.reply_before(len(history))
        shares = _Shares(self, reply.start, hidden) if reply and not quoted else None
        if shares is None or not shares.fit_tail():
            shares, forced = _Shares(self, len(history), hidden), False
        shares.fit_round(said)
        shares.top_up()
        if forced:
            shares.extend_tail()
        return shares.fresh()

    def record(self, handoff: int, notes: int) -> str:
        meter = self.cutter.meter
        quoted = parts.quote_handoff(meter, self.old.handoff, handoff), parts.quote_notes(meter, self.old.notes, notes)
        return "\n".join(filter(None, quoted))

    def turns(self, start: int, stop: int) -> tuple[Turn, ...]:
        """Without their fragments, which spoke of the old window, or the rounds in which the model said nothing."""
        turns = []
        for turn in self.old.turns:
            if start <= turn.at < stop and turn.reply:
                rounds = tuple(replace(hidden, fragments=()) for hidden in turn.rounds if hidden.spoke)
                turns.append(replace(turn, fragments=(), rounds=rounds))
        return tuple(turns)


class _Shares:
    """Hands out the tokens of a window whose tail begins at `start`, to its parts in the order of their claims."""

    def __init__(self, rollover: Rollover, start: int, hidden: Round | None) -> None:
        self.rollover, self.start, self.hidden = rollover, start, hidden
        self.cutter = cutter = rollover.cutter
        history, meter, room = cutter.history, cutter.meter, rollover.room
        self.end = len(history)
        self.leeway = room // 6
        self.trail = trail = Trail(cutter, start, self.end, self.leeway)
        self.cuts, self.turns = cutter.caps(start, self.end), rollover.turns(start, self.end)
        self.quoted: list[str] = []
        self.earlier, self.squeezed = 0, False

        # The open request may take more than half of the room, as long as it leaves room to work.
        asking = [index for index in range(start, self.end) if history.roles[index] == Role.USER]
        self.asked = trail.size(asking)
        self.request_wanted = trail.size(trail.open) + self.asked
        reserve = min(max(room // 7, 300), 2000, room // 3)
        self.request = self.request_wanted if self.request_wanted + reserve <= room * 9 // 10 else room // 3
        self.request_level = level([trail.size([index]) for index in trail.open + asking], self.request)
        self.open_in_trail = sum(min(trail.size([index]), self.request_level) for index in trail.open)
        self.left = max(
            0, max(room // 2, self.request + reserve) - self.request - parts.frame_size(meter, rollover.seed)
        )

        # Nothing may squeeze these out entirely: without them a model starts its work over.
        self.wanted = self._record_wanted()
        left = self.left
        self.record = [
            self._take(min(wanted, left // part)) for wanted, part in zip(self.wanted, (3, 6, 12), strict=True)
        ]
        self.carried = self._take(min(meter.round(hidden), self.left // 3)) if hidden else 0

        # Many parallel calls need space for their markers alone, even at the cost of a fuller window.
        self.tail_wanted = self._tail_wanted()
        pieces = sum(max(1, len(history[at].results) + len(history[at].calls) // 3) for at in range(start, self.end))
        tail_least = min(self.tail_wanted, _LEAST_PER_MESSAGE * pieces)
        self.left = left = max(self.left, min(tail_least + 2 * _LEAST_PER_MESSAGE, self.left + room // 5))
        first_most = max(left - self.tail_wanted, min(left // 2, left - tail_least), _LEAST_PER_MESSAGE)
        self.first = self._take(min(trail.size(trail.first), first_most))
        self.tail = self._take(self.tail_wanted)

    def fit_tail(self) -> bool:
        if self.tail < self.tail_wanted or self.request < self.request_wanted:
            cuts = self.cutter.squeeze(self.start, self.tail + self.request - self.open_in_trail, self.request_level)
            if cuts is None:
                return False
            self.cuts, self.turns, self.squeezed = cuts, (), True
        return True

    def fit_round(self, said: list[str]) -> None:
        """The last hidden round stands as messages if it can. What else the model has told the user is quoted."""
        meter = self.cutter.meter
        if hidden := self.hidden:
            size = meter.round(hidden)
            carried = self.carried + self._take(size - self.carried)
            if hidden.signed or carried < min(size, hidden.tokens + _LEAST_PER_MESSAGE):
                self.quoted, self.hidden = [parts.quote_round(meter, hidden, carried)], None
            elif carried < size:
                most = (carried - hidden.tokens) // len(hidden.results) - parts.FENCE_OVERHEAD
                results = tuple(meter.abridged(text or "", most) for text in hidden.results)
                self.hidden = replace(hidden, results=results)
        if told := "\n".join(filter(None, said[:-1] if self.hidden else said)):
            self.quoted.insert(
                0, parts.quote_said(meter, told, self._take(min(meter.count(told) + 30, self.left // 2)))
            )

    def top_up(self) -> None:
        self.record = [has + self._take(wanted - has) for wanted, has in zip(self.wanted, self.record, strict=True)]
        self.earlier = min(self.rollover.trail_max, self.left)
        without, with_trail = (self.trail.quote(self.first, self.open_in_trail, rest)[0] for rest in (0, self.earlier))
        self._take(sum(map(self.cutter.meter.constant, with_trail)) - sum(map(self.cutter.meter.constant, without)))

    def extend_tail(self) -> None:
        cutter, rollover = self.cutter, self.rollover
        spare = 0 if self.squeezed else self._take(rollover.tail_max - self.tail - self.asked)
        while spare > 0 and (reply := cutter.history.reply_before(self.start)) and reply.start >= rollover.old.start:
            cuts, turns = cutter.caps(reply.start, self.start), rollover.turns(reply.start, self.start)
            if (spare := spare - cutter.size(reply.start, self.start, cuts, turns)) >= 0:
                self.start, self.cuts, self.turns = reply.start, cuts + self.cuts, turns + self.turns

    def fresh(self) -> Fresh:
        trail, (handoff, ledger, notes) = self.trail, self.record
        # What is whole now stays whole if the client edits it to be somewhat longer.
        first = self.first + self.leeway * (self.first >= trail.size(trail.first))
        request = self.open_in_trail + self.leeway * (self.open_in_trail >= trail.size(trail.open))
        exchange = self.tail if self.start == self.end else 0
        allowances = Allowances(first, request, self.earlier, ledger, self.leeway, exchange)
        record = "\n".join(filter(None, [self.rollover.record(handoff, notes), *self.quoted]))
        opening = write_opening(self.cutter, self.start, self.end, allowances, record, self.rollover.seed)
        return Fresh(self.start, opening, self.cuts, self.turns, self.hidden)

    def _take(self, wanted: int) -> int:
        taken = max(0, min(wanted, self.left))
        self.left -= taken
        return taken

    def _record_wanted(self) -> tuple[int, int, int]:
        """For the handoff, the ledger and the notes."""
        meter, old, room = self.cutter.meter, self.rollover.old, self.rollover.room
        notes = meter.count(parts.quote_notes(meter, old.notes, room // 10))
        return (
            meter.count(parts.quote_handoff(meter, old.handoff, room // 4)) + 4,
            meter.count(parts.ledger(self.cutter, self.start, max(room // 20, 60))) + 8,
            notes + 24 * bool(notes) + 4 * len(old.notes),
        )

    def _tail_wanted(self) -> int:
        """Apart from the user's messages in it. An empty tail stands for the last exchange, quoted."""
        if self.start < self.end:
            return max(0, self.cutter.size(self.start, self.end, self.cuts, self.turns) - self.asked)
        texts = parts.exchange_texts(self.cutter.history, self.end).values()
        return min(sum(self.cutter.meter.constant(text) + 24 for text in texts), self.rollover.room // 3)
