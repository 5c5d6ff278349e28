"""Archived text in a window. A window refers to it by `Quote`s, so a text that goes from the archive goes from it too.

The results of hidden rounds are stored as text. In those, a mark stands for each piece of another conversation.
"""

from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from transom.history.archive import Quote
from transom.history.archiving import FIRST_NOTE_ID
from transom.history.history import History
from transom.history.items import Item
from transom.history.steps import Round, Step, Turn, Window
from transom.window.labels import label, marked

_FIRST_MEMORY_ID = 10**8
_MEMORY_IDS = 8 * 10**8
_SHORT_ID = 8
_FIRST_MARK = 0x100000
"""Unicode's last plane is for private use."""

Quoted = Mapping[tuple[str, int], Item]
"""Archived messages, each under its `Quote.source`."""


def memory_id(conversation: str, message_id: int) -> int:
    """The id by which the rest of a memory knows a message. It needs no argument of its own in the history tool.

    A model has to copy it, so it has nine digits and no padding. Even in a memory of 100,000 messages, only about one
    in 8,000 shares its id, and then the newer conversation's message is read.
    """
    return _FIRST_MEMORY_ID + int(conversation, 16) % _MEMORY_IDS + message_id


def is_memory_id(message_id: int) -> bool:
    return message_id >= _FIRST_MEMORY_ID


def quote_of(whole: History, at: int, start: int, stop: int) -> Quote:
    """A piece of one of the line's own messages. Its key holds only if `whole` is the line's archive."""
    return Quote("", whole.id_of(at), whole.facts.fingerprints[at], start, stop, whole.earlier_day(at))


def heading_of(quote: Quote, item: Item) -> str:
    """The id, the speaker and the day, and the conversation if it is another."""
    if not quote.conversation:
        return f"#{quote.id} {label(item, quote.start, quote.stop, quote.day)}"
    is_note = quote.id >= FIRST_NOTE_ID
    about = label(item, quote.start, quote.stop, quote.day, f"assistant's {item.name}" if is_note else "")
    return f"#{memory_id(quote.conversation, quote.id)} {about}, conversation {quote.conversation[:_SHORT_ID]}"


def quote_line(quote: Quote, item: Item, after_heading: str = "") -> str:
    text, start, stop = item.transcript(), quote.start, quote.stop
    shown = marked(text[start:stop], cut_before=start > 0, cut_after=stop < len(text))
    return f"{heading_of(quote, item)}{after_heading}: {shown}"


def quote_tokens(count: Callable[[str], int], quote: Quote, item: Item) -> int:
    """With its heading and its line break."""
    return count(quote_line(quote, item)) + 1


def quotes_in(window: Window) -> list[Quote]:
    recalled = (quote for turn in window.turns if turn.recall for quote in turn.recall.quotes)
    return [*recalled, *(quote for turn in window.turns for quote in _in_rounds(turn))]


def without_lost_quotes(window: Window, history: History) -> Window:
    """Drops what the window took from an archived message that has since been edited, deleted or forgotten."""

    def stands(quote: Quote) -> bool:
        return quote.source in history.quoted

    def standing(turn: Turn) -> Turn:
        # A round cannot be changed, because a provider may have signed it.
        if not all(map(stands, _in_rounds(turn))):
            turn = replace(turn, rounds=(), reply=None)
        if turn.recall is None:
            return turn
        recall = replace(turn.recall, quotes=tuple(filter(stands, turn.recall.quotes)))
        return replace(turn, recall=recall if recall.passages or recall.quotes else None)

    if all(map(stands, quotes_in(window))):
        return window
    return replace(window, turns=tuple(map(standing, window.turns)))


def with_marks(window: Window, quoted: Quoted) -> Window:
    """The window as it is stored, with no text of another conversation."""
    return _in_window(window, partial(_round_with_marks, quoted))


def step_with_marks(step: Step, quoted: Quoted) -> Step:
    turn = step.turn and _in_turn(step.turn, partial(_round_with_marks, quoted))
    return replace(step, window=step.window and with_marks(step.window, quoted), turn=turn)


def without_marks(window: Window, quoted: Quoted) -> Window:
    """The reverse of `with_marks`. A mark stays if its message is lost, and `without_lost_quotes` drops its round."""

    def filled(hidden: Round) -> Round:
        pieces = _pieces(hidden, quoted)
        return replace(hidden, results=tuple(text and text.translate(pieces) for text in hidden.results))

    return _in_window(window, filled)


def with_placeholders(hidden: Round) -> tuple[str | None, ...]:
    """A stored round's results for people to read, with the name of a conversation for each piece of it."""
    names = {
        _FIRST_MARK + 2 * number + form: f"[text of conversation {quote.conversation[:_SHORT_ID]}]"
        for number, quote in enumerate(hidden.quotes)
        for form in (0, 1)
    }
    return tuple(text and text.translate(names) for text in hidden.results)


def _round_with_marks(quoted: Quoted, hidden: Round) -> Round:
    results = hidden.results
    for mark, piece in sorted(_pieces(hidden, quoted).items(), key=lambda pair: len(pair[1]), reverse=True):
        results = tuple(text and text.replace(piece, chr(mark)) for text in results)
    return replace(hidden, results=results)


def _pieces(hidden: Round, quoted: Quoted) -> dict[int, str]:
    """Each piece of another conversation under its mark: as a read shows it, and as a search does."""
    pieces: dict[int, str] = {}
    for number, quote in enumerate(hidden.quotes):
        if quote.conversation and (item := quoted.get(quote.source)):
            piece = item.transcript()[quote.start : quote.stop]
            pieces |= {_FIRST_MARK + 2 * number: piece, _FIRST_MARK + 2 * number + 1: marked(piece, False, False)}
    return {mark: piece for mark, piece in pieces.items() if piece}


def _in_window(window: Window, change: Callable[[Round], Round]) -> Window:
    turns = tuple(_in_turn(turn, change) for turn in window.turns)
    return window if turns == window.turns else replace(window, turns=turns)


def _in_turn(turn: Turn, change: Callable[[Round], Round]) -> Turn:
    if not _in_rounds(turn):
        return turn
    return replace(turn, rounds=tuple(map(change, turn.rounds)), reply=turn.reply and change(turn.reply))


def _in_rounds(turn: Turn) -> list[Quote]:
    return [quote for hidden in (*turn.rounds, turn.reply) if hidden for quote in hidden.quotes]
