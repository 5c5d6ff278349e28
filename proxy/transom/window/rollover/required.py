"""The least that the next window can hold, and how that is cut if the model's window is smaller still."""

from dataclasses import dataclass

from msgspec.structs import replace

from transom.history.history import SIGNED
from transom.history.steps import Cut, Quirk, Turn
from transom.history.survey import Survey
from transom.window.capacity import Fit
from transom.window.counting import level
from transom.window.cutter import Cutter
from transom.window.limits import MIN_ROOM
from transom.window.rollover.kept import Kept
from transom.window.rollover.opening import frame_size
from transom.window.rollover.quotes import LEAST_QUOTE, exchange_quotes
from transom.window.rollover.sections import CUT_INPUT, FREE, LEAST_FREE, LEAST_REPLY, percent
from transom.window.state import WindowState


@dataclass(frozen=True)
class Required:
    """Every size is in unscaled tokens."""

    start: int
    """Where the tail begins. It is the end of the history if the last exchange is quoted."""
    kept: Kept
    size: int
    reply: range = range(0)
    reply_size: int = 0
    """The part of `size` that is the last reply's."""
    cuts: tuple[Cut, ...] = ()
    kept_level: int = 0
    exchange_level: int = 0
    is_cut: bool = False


def in_signed_exchange(state: WindowState) -> bool:
    """A tool exchange is open, and rests on signed reasoning that a change of prefix would void."""
    history, reply = state.history, state.history.reply_before(len(state.history))
    if reply is None or not history.has_calls(reply):
        return False
    hidden = (one for turn in state.draft.settled.turns for one in (*turn.rounds, turn.reply))
    return history.facts.signed.find(SIGNED, state.window.start) >= 0 or any(one and one.signed for one in hidden)


def quotes_open_exchange(state: WindowState) -> bool:
    return in_signed_exchange(state) and (
        not state.params.takes_unsigned or Quirk.QUOTE_EXCHANGE in state.carried.quirks
    )


def required(state: WindowState, cutter: Cutter, fit: Fit, room: int, carried: int) -> Required:
    """`carried` is the size of what this request's hidden rounds bring along."""
    history, reply = state.history, state.last_reply
    capacity = state.capacity.space_after_base(fit, state.gauge)
    room = room if capacity is None else min(room, max(capacity, MIN_ROOM // 3))
    frame = frame_size(cutter, state.budget, fit.tools) + carried
    frame += sum(
        state.meter.message(history, at) for at in history.pinned_before(reply.start if reply else len(history))
    )
    if reply is None:
        return _fitted(state, cutter, room, capacity, frame, range(len(history), len(history)), quoted=True)
    reply, quoted = history.unbroken(reply), quotes_open_exchange(state)
    whole = _fitted(state, cutter, room, capacity, frame, reply, quoted)
    # Assistant messages after the last one that Transom delivered are input only while all of it fits.
    newest = history.unbroken_before(len(history) - history.is_reply(len(history) - 1))
    if whole.is_cut and newest and newest.start > reply.start:
        return _fitted(state, cutter, room, capacity, frame, newest, quoted)
    return whole


def carried_turns(turns: tuple[Turn, ...], start: int, stop: int) -> tuple[Turn, ...]:
    """Without their fragments, which spoke of the old window, or the rounds in which the model said nothing."""
    return tuple(
        Turn(
            turn.at,
            turn.span,
            turn.echo,
            (),
            tuple(replace(one, fragments=()) for one in turn.rounds if one.spoke),
            turn.reply,
        )
        for turn in turns
        if start <= turn.at < stop and turn.reply
    )


def _fitted(
    state: WindowState, cutter: Cutter, room: int, capacity: int | None, frame: int, reply: range, quoted: bool
) -> Required:
    history, meter, end = state.history, state.meter, len(state.history)
    kept = Kept(cutter, Survey(history, end), reply.start, state.window.seeded_replies, room)
    sizes, third, quarter = kept.sizes(), percent(room, CUT_INPUT), percent(room, LEAST_FREE)
    # A reply that ends the history is a prefill, and a program that still runs may read all its results again.
    answered = range(0) if quoted or reply.stop == end or history.runs_program_at(end) else reply
    unanswered = range(answered.stop or reply.start, end)
    pieces = sum(max(1, len(history[at].calls)) for at in answered)
    reply_size = min(cutter.size(answered, ()), max(percent(room, LEAST_REPLY), LEAST_QUOTE * pieces))
    if quoted:
        texts = [one.size(meter) for one in exchange_quotes(history, reply.start, end)]
        cuts, new = tuple[Cut, ...](), sum(texts)
    else:
        cuts = cutter.caps(unanswered)
        new = cutter.size(unanswered, cuts)
    fixed, exchange_level, kept_level = frame + reply_size, 0, 0
    too_large = capacity is not None and fixed + new + sum(min(size, LEAST_QUOTE) for size in sizes) > capacity
    if too_large:
        allowance = max(third, (capacity or 0) - percent(room, FREE) - fixed - sum(sizes))
        if quoted:
            exchange_level = max(LEAST_QUOTE, min(third, level(texts, allowance)))
            new = min(sum(min(size, exchange_level) for size in texts), allowance + LEAST_QUOTE)
        elif (squeezed := cutter.squeeze(unanswered, allowance, third)) is None:
            return _fitted(state, cutter, room, capacity, frame, reply, quoted=True)
        else:
            cuts, new = squeezed, cutter.size(unanswered, squeezed)
    if capacity is not None:
        # Unanswered input leaves at the next rollover, so a little of what is answered need not make way for it.
        left = capacity - fixed - new
        allowance = max(left - quarter, min(left, quarter))
        kept_level = max(LEAST_QUOTE, level(sizes, allowance)) if sum(sizes) > allowance else 0
    size = fixed + new + sum(min(size, kept_level or size) for size in sizes)
    is_cut = too_large or max(sizes, default=0) > kept_level > 0
    return Required(
        end if quoted else reply.start, kept, size, answered, reply_size, cuts, kept_level, exchange_level, is_cut
    )
