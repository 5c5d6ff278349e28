"""Deciding what a fresh window holds. It leaves half of the room free, which is what prevents a rollover loop."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from transom.budget import opening as parts
from transom.budget.meter import level
from transom.budget.opening import Allowances, write_opening
from transom.budget.scene import Scene
from transom.budget.trail import Trail
from transom.conversation.items import Role
from transom.conversation.steps import Cut, Opening, Round, Turn, Window

_LEAST_PER_MESSAGE = 75


class Fresh(NamedTuple):
    start: int
    opening: Opening
    cuts: tuple[Cut, ...]
    turns: tuple[Turn, ...] = ()
    carried: Round | None = None


class _Purse:
    def __init__(self, tokens: int) -> None:
        self.left = max(0, tokens)

    def take(self, wanted: int) -> int:
        taken = max(0, min(wanted, self.left))
        self.left -= taken
        return taken


@dataclass(slots=True)
class Rollover:
    """Every size here is in unscaled tokens."""

    scene: Scene
    old: Window
    room: int
    trail_max: int
    tail_max: int
    seed: str

    def fresh(self, forced: bool, hidden: Round | None, said: list[str], quoted: bool) -> Fresh:
        """`hidden` is this request's last hidden round, and `said` the text of each of them.

        With `quoted`, the last exchange cannot stand as messages.
        """
        history = self.scene.history
        reply = history.reply_before(len(history))
        if reply and not quoted and (fresh := self._share(reply.start, forced, hidden, said)):
            return fresh
        fresh = self._share(len(history), False, hidden, said)
        assert fresh, "an empty tail always fits"
        return fresh

    def steady(self, most: int) -> Fresh | None:
        """For a history that no step leads to: a window of at most `most` that stays the same while the history grows.

        Tails begin on a grid laid over the weights of the history, which later messages do not move.
        """
        scene, history, room = self.scene, self.scene.history, self.room
        for start in self._grid():
            horizon = history.reply_from(start).stop
            allowances = Allowances(room // 4, room // 4, self.trail_max, room // 20, room // 6)
            trail = Trail(scene, start, horizon, allowances.leeway)
            if trail.size(trail.first) > allowances.first or trail.size(trail.open) > allowances.request:
                allowances = allowances._replace(first=room // 2, request=room // 2)
            record = self._record(room // 8, room // 10)
            opening = write_opening(scene, start, horizon, allowances, record, self.seed)
            cuts = tuple(filter(None, map(scene.capped, range(start, len(history)))))
            turns = self._turns(start, len(history))
            if scene.meter.opening(history, opening) + self._size(start, len(history), cuts, turns) <= most:
                return Fresh(start, opening, cuts, turns)
        return None

    def _grid(self) -> Iterator[int]:
        history = self.scene.history
        last = history.reply_before(len(history))
        if last is None:
            return
        # Three leading bits, so that a small change of the room does not move the grid.
        coarse = max(0, (self.room // 3).bit_length() - 3)
        pitch = max(8, self.room // 3 >> coarse << coarse)
        position, tried = history.weight(history.head, last.start), set()
        for step, back in ((pitch, 1), (pitch, 0), (pitch // 2, 0), (pitch // 4, 0)):
            line, start = (position // step - back) * step, last.start
            while (earlier := history.reply_before(start)) and history.weight(history.head, earlier.start) >= line:
                start = earlier.start
            if start not in tried:
                tried.add(start)
                yield start

    def _share(self, start: int, extend: bool, hidden: Round | None, said: list[str]) -> Fresh | None:
        scene, history, meter, room = self.scene, self.scene.history, self.scene.meter, self.room
        end = len(history)
        trail = Trail(scene, start, end, leeway := room // 6)
        asking = [index for index in range(start, end) if history.roles[index] == Role.USER]
        asked = trail.size(asking)
        request_wanted = trail.size(trail.open) + asked
        reserve = min(max(room // 7, 300), 2000, room // 3)
        request = request_wanted if request_wanted + reserve <= room * 9 // 10 else room // 3
        purse = _Purse(max(room // 2, request + reserve) - request - parts.frame_size(meter, self.seed))

        # Nothing may squeeze these out entirely: without them a model starts its work over.
        handoff_wanted = meter.count(parts.quote_handoff(meter, self.old.handoff, room // 4)) + 4
        ledger_wanted = meter.count(parts.ledger(scene, start, max(room // 20, 60))) + 8
        notes_wanted = meter.count(parts.quote_notes(meter, self.old.notes, room // 10))
        notes_wanted += 24 * bool(notes_wanted) + 4 * len(self.old.notes)
        floor = purse.left
        handoff = purse.take(min(handoff_wanted, floor // 3))
        ledger = purse.take(min(ledger_wanted, floor // 6))
        notes = purse.take(min(notes_wanted, floor // 12))

        cuts = tuple(filter(None, map(scene.capped, range(start, end))))
        turns = self._turns(start, end)
        if start < end:
            tail_wanted = max(0, self._size(start, end, cuts, turns) - asked)
        else:
            tail_wanted = sum(meter.constant(text) + 24 for text in parts.exchange_texts(history, end).values())
            tail_wanted = min(tail_wanted, room // 3)
        carried = purse.take(min(meter.round(hidden), purse.left // 3)) if hidden else 0
        # Many parallel calls need space for their markers alone, even at the cost of a fuller window.
        tail_least = min(tail_wanted, _LEAST_PER_MESSAGE * self._pieces(start))
        purse.left = max(purse.left, min(tail_least + 2 * _LEAST_PER_MESSAGE, purse.left + room // 5))
        first_most = max(purse.left - tail_wanted, min(purse.left // 2, purse.left - tail_least), _LEAST_PER_MESSAGE)
        first = purse.take(min(trail.size(trail.first), first_most))
        tail = purse.take(tail_wanted)
        request_level = level([trail.size([index]) for index in trail.open + asking], request)
        open_in_trail = sum(min(trail.size([index]), request_level) for index in trail.open)
        if start < end and (tail < tail_wanted or request < request_wanted):
            squeezed = self._squeeze(start, tail + request - open_in_trail, request_level)
            if squeezed is None:
                return None
            cuts, turns, extend = squeezed, (), False

        quoted_round = ""
        if hidden:
            carried += purse.take(meter.round(hidden) - carried)
            if hidden.signed or carried < min(meter.round(hidden), hidden.tokens + _LEAST_PER_MESSAGE):
                quoted_round, hidden = parts.quote_round(meter, hidden, carried), None
            elif carried < meter.round(hidden):
                most = (carried - hidden.tokens) // len(hidden.results) - parts.FENCE_OVERHEAD
                hidden = replace(hidden, results=tuple(meter.abridged(text or "", most) for text in hidden.results))
        told = "\n".join(filter(None, said[:-1] if hidden else said))
        quoted_text = (
            parts.quote_said(meter, told, purse.take(min(meter.count(told) + 30, purse.left // 2))) if told else ""
        )
        handoff += purse.take(handoff_wanted - handoff)
        ledger += purse.take(ledger_wanted - ledger)
        notes += purse.take(notes_wanted - notes)
        earlier = min(self.trail_max, purse.left)
        before, _ = trail.quote(first, open_in_trail, 0)
        after, _ = trail.quote(first, open_in_trail, earlier)
        purse.take(sum(map(meter.constant, after)) - sum(map(meter.constant, before)))

        spare = purse.take(self.tail_max - tail - asked) if extend else 0
        while spare > 0 and (reply := history.reply_before(start)) and reply.start >= self.old.start:
            more_cuts = tuple(filter(None, map(scene.capped, range(reply.start, start))))
            more_turns = self._turns(reply.start, start)
            if (spare := spare - self._size(reply.start, start, more_cuts, more_turns)) >= 0:
                start, cuts, turns = reply.start, more_cuts + cuts, more_turns + turns

        # What is whole now stays whole if the client edits it to be somewhat longer.
        first += leeway * (first >= trail.size(trail.first))
        open_in_trail += leeway * (open_in_trail >= trail.size(trail.open))
        allowances = Allowances(first, open_in_trail, earlier, ledger, leeway, tail if start == end else 0)
        record = "\n".join(filter(None, [self._record(handoff, notes), quoted_text, quoted_round]))
        return Fresh(start, write_opening(scene, start, end, allowances, record, self.seed), cuts, turns, hidden)

    def _pieces(self, start: int) -> int:
        history = self.scene.history
        return sum(
            max(1, len(history[index].results) + len(history[index].calls) // 3) for index in range(start, len(history))
        )

    def _record(self, handoff: int, notes: int) -> str:
        meter = self.scene.meter
        quoted = parts.quote_handoff(meter, self.old.handoff, handoff), parts.quote_notes(meter, self.old.notes, notes)
        return "\n".join(filter(None, quoted))

    def _turns(self, start: int, stop: int) -> tuple[Turn, ...]:
        """Without their fragments, which spoke of the old window, or the rounds in which the model said nothing."""
        turns = []
        for turn in self.old.turns:
            if start <= turn.at < stop and turn.reply:
                rounds = tuple(replace(hidden, fragments=()) for hidden in turn.rounds if hidden.spoke)
                turns.append(replace(turn, fragments=(), rounds=rounds))
        return tuple(turns)

    def _size(self, start: int, stop: int, cuts: tuple[Cut, ...], turns: tuple[Turn, ...]) -> int:
        meter = self.scene.meter
        return meter.messages(self.scene.history, range(start, stop), cuts) + sum(map(meter.turn, turns))

    def _squeeze(self, start: int, allowance: int, request_level: int) -> tuple[Cut, ...] | None:
        """Cuts the tail's largest texts until it fits. None if it has too many messages to fit at all."""
        scene, history = self.scene, self.scene.history
        most = min(allowance, scene.tool_output_max or allowance)
        while True:
            cuts = []
            for index in range(start, len(history)):
                item = history[index]
                own = request_level if item.role == Role.USER else most
                results = scene.keep_within([result.text for result in item.results], most)
                text = scene.keep_within([item.text, item.reasoning, *(call.arguments for call in item.calls)], own)
                media = sum(tokens for _, tokens in item.media) <= (most if item.results else own - (text or 0) // 4)
                if results is not None or text is not None or (item.media and not media):
                    cuts.append(Cut(index, history.digests[index], results, text, media, scene.reader))
            excess = self._size(start, len(history), tuple(cuts), ()) - allowance
            if excess <= 0:
                return tuple(cuts)
            if most <= 36:
                return None
            most = max(36, min(most * 9 // 10, max(most // 2, most - excess)))
