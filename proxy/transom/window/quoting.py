"""Archived text in a window. The window stores only `Quote`s, so a text that goes from the archive goes from it too."""

from collections.abc import Callable

from msgspec.structs import replace

from transom.history.archive import Quote
from transom.history.archiving import FIRST_NOTE_ID
from transom.history.history import History
from transom.history.items import Item
from transom.history.steps import Turn, Window
from transom.window.labels import label, marked

_IDS_PER_CONVERSATION = 10**6
_FIRST_CONVERSATION, _CONVERSATIONS = 10**8, 8 * 10**8
_SHORT_ID = 8


def memory_id(conversation: str, message_id: int) -> int:
    """The id by which the rest of a memory knows a message. It needs no argument of its own in the history tool."""
    return (_FIRST_CONVERSATION + int(conversation, 16) % _CONVERSATIONS) * _IDS_PER_CONVERSATION + message_id


def is_memory_id(message_id: int) -> bool:
    return message_id >= _FIRST_CONVERSATION * _IDS_PER_CONVERSATION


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


def quote_line(quote: Quote, item: Item) -> str:
    text, start, stop = item.transcript(), quote.start, quote.stop
    return f"{heading_of(quote, item)}: {marked(text[start:stop], cut_before=start > 0, cut_after=stop < len(text))}"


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


def _in_rounds(turn: Turn) -> list[Quote]:
    return [quote for hidden in (*turn.rounds, turn.reply) if hidden for quote in hidden.quotes]
