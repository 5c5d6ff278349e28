"""The window that follows the current one."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from transom.history.history import History
from transom.history.sources import narrowed, trace, words_in
from transom.history.steps import Handoff, Round, Source, Window
from transom.history.survey import Survey
from transom.history.taking_back import hidden_texts, round_texts
from transom.history.words import words_of
from transom.window.actions import NextWindow, RolloverCause
from transom.window.direct import may_work_direct
from transom.window.prompts import escape, prompts, tagged
from transom.window.rollover.kept import Kept
from transom.window.rollover.opening import Shape, Writer
from transom.window.rollover.required import Required, carried_turns, required
from transom.window.rollover.sections import (
    FREE,
    LEAST_FREE,
    LEAST_OPTIONAL,
    MOST_SINCE,
    SCANT_OPTIONAL,
    Section,
    most_for,
    percent,
    share_out,
)
from transom.window.start import empty_window
from transom.window.state import WindowState
from transom.window.view import in_view

_WINDOWS_LISTED = 50
_HANDOFFS_SEARCHED = 8
# The percentages of the room for the sections, and for all, in the window of a history that the model has not seen.
_STEADY_SECTIONS, _STEADY_MOST = 30, 80


def next_window(
    state: WindowState, cause: RolloverCause, handoff: Handoff | None, sources: tuple[Source, ...] | None = None
) -> NextWindow:
    """`sources` are those of the handoff, if they have been looked for."""
    return _Rollover(state, cause, handoff).next_window(sources)


def steady_start(state: WindowState) -> int | None:
    """Where the tail of a history that the model has not seen begins, at a cut that stays put as the history grows."""
    window = _Rollover(state, RolloverCause.LIMIT, None).steady()
    return window.start if window else None


def can_carry_since(state: WindowState, through: int) -> bool:
    """Whether the next window has space for every exchange after the first `through` messages."""
    return _Rollover(state, RolloverCause.LIMIT, None).since(through).is_whole


class _Since(NamedTuple):
    """The tokens that the tail needs, beyond its least, for the messages that a handoff does not cover."""

    last_reply: int
    earlier_exchanges: int
    is_whole: bool
    """There is space for all of them."""


class _Rollover:
    """Every size here is in unscaled tokens."""

    def __init__(self, state: WindowState, cause: RolloverCause, handoff: Handoff | None) -> None:
        self.state = state
        self.cause = cause
        self.history = state.history
        old = state.window
        gauge = state.gauge.for_new_window()
        self.again = state.progress.just_opened
        """A second try at one rollover does not count as one more window."""
        engaged = state.can_take_tools and bool(old.tools or not state.params.steers_tools)
        empty = empty_window(
            state.inputs, state.capacity.context_window, old.thread, old.number + (not self.again), engaged, gauge.scale
        )
        window, self.fit = state.fitted(empty)
        self.is_fresh = handoff is not None or self.again
        earlier = (*old.earlier_handoffs, old.handoff) if handoff and old.handoff else old.earlier_handoffs
        edits = old.edits
        if handoff or state.turn.handoff:
            # The model has just written its handoff with the edits in view, so only notes can be older than they are.
            edits = tuple(edit for edit in edits if edit.notes)
        self.window = replace(
            window,
            notes=old.notes,
            noted_at=old.noted_at,
            handoff=handoff or old.handoff,
            earlier_handoffs=earlier[-_HANDOFFS_SEARCHED:],
            seeded_replies=old.seeded_replies,
            edits=edits,
            removed=old.removed,
            as_written=old.as_written,
        )
        self.room, self.scale = self.fit.room(gauge), gauge.scale
        self.capacity = state.capacity.space_after_base(self.fit, state.gauge)
        self.cutter = state.cutter(window, self.fit, gauge.scale)
        self.hidden, self.extra = self._hidden_round()
        carried = state.meter.fragments(self.extra) + (state.meter.round(self.hidden) if self.hidden else 0)
        self.least = required(state, self.cutter, self.fit, self.room, carried)

    def next_window(self, handoff_sources: tuple[Source, ...] | None) -> NextWindow:
        state, history, old = self.state, self.history, self.state.window
        unseen = self.cause is RolloverCause.COMPACTED or (state.unseen and not state.progress.rounds)
        steady = self.steady() if unseen and self.cause is not RolloverCause.CLIENT else None
        window = steady or self._fresh()
        unrestored = not window.turns and any(turn.reply and turn.at >= window.start for turn in old.turns)
        starts = (
            old.earlier_starts if self.again else (*old.earlier_starts, history.id_of(min(old.start, window.start)))
        )
        window = replace(
            window,
            earlier_starts=starts[-_WINDOWS_LISTED:],
            signed_from=len(history),
            reasoning_from=len(history) if unrestored else old.reasoning_from,
            sources=self._sources(window, handoff_sources),
        )
        # The closing window's reports say more about going direct than any later estimate will.
        fails_direct = not may_work_direct(state)
        return NextWindow(self.cause, window, self.hidden, self.fit.untouched_because, fails_direct)

    def steady(self) -> Window | None:
        state, history, cutter = self.state, self.history, self.state.cutter(self.window, self.fit, 1.0)
        if self.least.is_cut or self.least.start == len(history):
            return None
        # The scale moves with every report, so the room is taken without it.
        limits = state.inputs.limits(state.capacity.context_window, self.fit.base)
        room = limits.room if limits else self.room
        for start in _grid(history, self.least.start, room):
            tail = range(start, len(history))
            cuts, turns = cutter.caps(tail), carried_turns(state.window.turns, start, len(history))
            survey = Survey(history, history.reply_from(start).stop)
            kept = Kept(cutter, survey, start, self.window.seeded_replies, room)
            shape = Shape(room, percent(room, _STEADY_SECTIONS))
            if cutter.size(tail, cuts, turns) + sum(kept.sizes()) + shape.space <= percent(self.room, _STEADY_MOST):
                opening, _ = Writer(cutter, state.budget, self.window, kept, room).write(shape, self._timing(start))
                return replace(self.window, start=start, opening=opening, cuts=cuts, turns=turns)
        return None

    def since(self, through: int) -> _Since:
        least = self.least
        allowance = percent(self.room, MOST_SINCE)
        capacity = self.capacity
        if capacity is not None:
            allowance = min(allowance, capacity - least.size - percent(self.room, LEAST_FREE + LEAST_OPTIONAL))
        reply = self._rest_of_reply() if through <= least.reply.start else 0
        if reply > max(0, allowance):
            return _Since(0, 0, is_whole=False)
        start, size = self._earlier_exchanges(least.start, allowance - reply, through)
        return _Since(reply, size, is_whole=min(start, least.kept.start) <= through)

    def _sources(self, window: Window, of_handoff: tuple[Source, ...] | None) -> tuple[Source, ...]:
        """A word that no message has costs a scan of the whole window, so none is looked for twice."""
        state, old = self.state, self.state.window
        words = words_of(*hidden_texts(window), *self.extra, *(round_texts(self.hidden) if self.hidden else ()))
        known = narrowed((*old.sources, *(of_handoff or ())), words)
        traced = (*old.earlier_handoffs, old.handoff, None if of_handoff is None else window.handoff)
        words -= words_in(known) | words_of(*old.notes, *old.notes.values(), *(one.text for one in traced if one))
        return known + trace(self.history, state.params.system, words, in_view(self.history, old))

    def _rest_of_reply(self) -> int:
        """What the last reply needs, beyond its least, to stand uncut."""
        turns = carried_turns(self.state.window.turns, self.least.start, len(self.history))
        return self.cutter.size(self.least.reply, (), turns) - self.least.reply_size

    def _fresh(self) -> Window:
        state, history, cutter, room, least = self.state, self.history, self.cutter, self.room, self.least
        start, cuts, kept = least.start, least.cuts, least.kept
        turns, handoff = carried_turns(state.window.turns, start, len(history)), self.window.handoff
        since = self.since(handoff.through if self.is_fresh and handoff else len(history))
        uncovered, writer = since.last_reply + since.earlier_exchanges, self._writer(kept)
        wanted = writer.wanted() | {
            Section.LAST_REPLY: self._rest_of_reply() - since.last_reply,
            Section.EARLIER_EXCHANGES: (
                self._tail_most() - cutter.size(range(start, len(history)), cuts, turns) - since.earlier_exchanges
            ),
        }
        floor = percent(room, LEAST_OPTIONAL) + wanted[Section.TEXT_BEFORE_REQUEST]
        space = self._space(least, floor)
        given = share_out(wanted, max(space - uncovered, min(space, floor)), room)
        if given[Section.LAST_REPLY] < wanted[Section.LAST_REPLY] or least.is_cut:
            allowance = least.reply_size + since.last_reply + given[Section.LAST_REPLY]
            cuts, turns = (cutter.squeeze(least.reply, allowance, allowance) or ()) + cuts, ()
        earlier, _ = self._earlier_exchanges(start, since.earlier_exchanges + given[Section.EARLIER_EXCHANGES], 0)
        if earlier < start:
            cuts = cutter.caps(range(earlier, start)) + cuts
            turns = carried_turns(state.window.turns, earlier, start) + turns
            start, kept = earlier, Kept(cutter, kept.survey, earlier, self.window.seeded_replies, room)
            writer = self._writer(kept)
        for_sections = sum(given.values()) - given[Section.LAST_REPLY] - given[Section.EARLIER_EXCHANGES]
        shape = Shape(room, for_sections, least.kept_level, start - kept.start, least.exchange_level)
        opening, kept_cuts = writer.write(shape, self._timing(start), self.extra)
        held = int((least.size + uncovered + sum(given.values())) * self.scale)
        return replace(self.window, start=start, opening=opening, cuts=kept_cuts + cuts, turns=turns, held=held)

    def _writer(self, kept: Kept) -> Writer:
        return Writer(self.cutter, self.state.budget, self.window, kept, self.room)

    def _space(self, least: Required, floor: int) -> int:
        """The tokens for all that the window holds by choice. Only the model's window takes them below `floor`."""
        room, capacity = self.room, self.capacity
        space = max(percent(room, FREE) - least.size, floor)
        if capacity is None:
            return space
        left = capacity - least.size
        return max(0, min(space, max(left - percent(room, LEAST_FREE), min(left // 2, percent(room, SCANT_OPTIONAL)))))

    def _tail_most(self) -> int:
        setting = self.state.budget.tail_max_tokens
        if self.cause is RolloverCause.ASKED:
            return 0
        return most_for(Section.EARLIER_EXCHANGES, self.room) if setting is None else int(setting / self.scale)

    def _earlier_exchanges(self, start: int, allowance: int, until: int) -> tuple[int, int]:
        """How far back, to `until` at most, whole exchanges fit before `start`, and their size."""
        history, old, size = self.history, self.state.window, 0
        while (
            start < len(history)
            and start > until
            and (reply := history.unbroken_before(start))
            and reply.start >= old.start
        ):
            span = range(reply.start, start)
            more = self.cutter.size(span, self.cutter.caps(span), carried_turns(old.turns, reply.start, start))
            if size + more > allowance:
                break
            start, size = reply.start, size + more
        return start, size

    def _hidden_round(self) -> tuple[Round | None, tuple[str, ...]]:
        """The last hidden round stands as messages if it can. What else the model has told the user is quoted."""
        state, meter, said, extra = self.state, self.state.meter, self.state.progress.said, list[str]()
        last, most = state.turn.rounds[-1] if state.turn.rounds else None, percent(self.room, LEAST_FREE)
        hidden = replace(last, fragments=()) if last and (last.spoke or self.cause is not RolloverCause.ASKED) else None
        if hidden and (hidden.signed or meter.round(hidden) > most):
            # An opening is never changed, so it could not give up the text of a conversation that is forgotten.
            is_borrowed = any(quote.conversation for quote in hidden.quotes)
            results = [prompts().results.not_kept] * len(hidden.calls) if is_borrowed else hidden.results
            pairs = zip(hidden.calls, results, strict=True)
            lines = "\n".join(f"{call.name}({call.arguments[:200]}) returned:\n{result}" for call, result in pairs)
            hidden, extra = None, [tagged("tool_output", escape(meter.abridged(lines, most)))]
        if told := "\n".join(filter(None, said[:-1] if hidden else said)):
            extra.insert(0, tagged("already_told_the_user", escape(meter.abridged(told, most // 2))))
        return hidden, tuple(extra)

    def _timing(self, start: int) -> str:
        """Whether the tail came before or after the handoff."""
        handoff, history, texts = self.window.handoff, self.history, prompts().opening
        if handoff is None:
            return ""
        if handoff.window < self.window.number - 1:
            return texts.older_handoff
        if handoff.through < start:
            return texts.gap_after.format(id=history.id_of(handoff.through))
        if handoff.through == start < len(history):
            return texts.before_tail
        if handoff.through >= len(history):
            return texts.after_all
        return texts.among_tail


def _grid(history: History, last: int, room: int) -> Iterator[int]:
    """Starts of replies up to `last`, on a grid laid over the history's weights, which later messages do not move."""
    # Three leading bits, so that a small change of the room does not move the grid.
    coarse = max(0, (room // 4).bit_length() - 3)
    pitch = max(8, room // 4 >> coarse << coarse)
    position, tried = history.weight(history.head, last), set()
    for step in (pitch, pitch // 2, pitch // 4):
        line, start = position // step * step, last
        while (earlier := history.unbroken_before(start)) and history.weight(history.head, earlier.start) >= line:
            start = earlier.start
        if start not in tried:
            tried.add(start)
            yield start
