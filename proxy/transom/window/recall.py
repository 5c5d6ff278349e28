"""Recall: passages that have left the window, put in front of a newly typed message that asks about them."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice

from msgspec import Struct

from transom.history.archive import Quote
from transom.history.history import History
from transom.history.items import Role
from transom.history.kinds import Kind, blocks
from transom.history.steps import Recalled, Turn, Window
from transom.search.index import Passage
from transom.search.recall import InView, own_words
from transom.window.labels import label, marked
from transom.window.prompts import prompts, tagged
from transom.window.quoting import quote_line, quote_tokens

MOST_RECALL_TOKENS = 3000
# Clients put files before the question and instructions after it, as user messages too.
_MOST_QUESTIONS = 3


class Question(Struct, frozen=True):
    """The action of searching for what the user has just typed."""

    at: int
    text: str
    most_tokens: int
    in_view: InView


def question(history: History, window: Window, new_from: int, most_tokens: int) -> Question | None:
    """`new_from` is where the unanswered input begins."""
    start = max(new_from, window.start, _input_start(history, len(history)))
    new = islice(history.backwards(Role.USER, len(history), start), _MOST_QUESTIONS)
    typed = [(at, block.text) for at in sorted(new) for block in blocks(history[at]) if block.kind is Kind.TYPED]
    if not typed:
        return None
    # A system message is either still shown, or was replaced by a newer one of its kind.
    system = history.backwards(Role.SYSTEM, window.start, history.head)
    whole = (*opening.whole, *opening.before, *opening.after, *system) if (opening := window.opening) else ()
    recalls = (turn.recall.passages for turn in window.turns if turn.recall)
    shown = tuple([Passage(one.at, one.start, one.stop) for passages in recalls for one in passages])
    return Question(
        typed[0][0], own_words([text for _, text in typed]), most_tokens, InView(window.start, whole, shown)
    )


def in_whole(asked: Question, history: History, whole: History, window: Window) -> Question | None:
    """The same question, put to `whole`, which is the line's archive. None if that lacks the question's message."""
    at = whole.position_of(history.id_of(asked.at))
    if at is None:
        return None
    start, seen = view_in_whole(history, whole, window.start, asked.in_view.quoted)
    quotes = (one for turn in window.turns if turn.recall for one in turn.recall.quotes if not one.conversation)
    pieces = [(history.id_of(one.index), one.start, one.stop) for one in asked.in_view.shown]
    pieces += ((one.id, one.start, one.stop) for one in quotes)
    shown = (Passage(place, *span) for one, *span in pieces if (place := whole.position_of(one)) is not None)
    return Question(at, asked.text, asked.most_tokens, InView(start, seen, tuple(shown)))


def view_in_whole(history: History, whole: History, window_start: int, quoted: Iterable[int]) -> tuple[int, set[int]]:
    """The position in `whole` from which the model sees every message, and the earlier ones that it sees too."""
    seen = set()
    for at in chain(quoted, range(window_start, len(history))):
        place = whole.position_of(history.id_of(at))
        if place is not None and whole.digests[place] == history.digests[at]:
            seen.add(place)
    start = len(whole)
    while start - 1 in seen:
        start -= 1
        seen.remove(start)
    return start, seen


def place_of(history: History, turn: Turn) -> int:
    """The message that a turn's passages go in front of. The client may since have dropped others of that input."""
    wanted = turn.at - (turn.recall.behind if turn.recall else 0)
    return history.roles.find(Role.USER, max(wanted, _input_start(history, turn.at)), turn.at)


def as_recalled(history: History, passage: Passage) -> Recalled:
    at = passage.index
    return Recalled(at, passage.start, passage.stop, history.digests[at], history.earlier_day(at))


def recall_text(history: History, passages: Sequence[Recalled], quotes: Sequence[Quote] = ()) -> str:
    own = [_line(history, one) for one in passages]
    own += (quote_line(one, history.quoted[one.source]) for one in quotes if not one.conversation)
    others = [quote_line(one, history.quoted[one.source]) for one in quotes if one.conversation]
    lines = [prompts().remembered, *others] if others else []
    if own or not others:
        lines += prompts().recalled, *own
    return tagged("context_recall", "\n".join(lines))


def passage_tokens(history: History, count: Callable[[str], int], passage: Recalled) -> int:
    """With its label and its line break."""
    return count(_line(history, passage)) + 1


def recall_tokens(
    history: History, count: Callable[[str], int], passages: Sequence[Recalled], quotes: Sequence[Quote] = ()
) -> int:
    """Line by line, since each passage was counted when it was chosen."""
    tokens = count(recall_text(history, ())) + sum(passage_tokens(history, count, one) for one in passages)
    tokens += sum(quote_tokens(count, one, history.quoted[one.source]) for one in quotes)
    return tokens + (count(prompts().remembered) if any(one.conversation for one in quotes) else 0)


def _line(history: History, passage: Recalled) -> str:
    item, start, stop = history[passage.at], passage.start, passage.stop
    text = item.transcript()
    shown = marked(text[start:stop], cut_before=start > 0, cut_after=stop < len(text))
    return f"#{history.id_of(passage.at)} {label(item, start, stop, passage.day)}: {shown}"


def _input_start(history: History, stop: int) -> int:
    """Just after the reply that precedes the newest user message before `stop`."""
    return history.roles.rfind(Role.ASSISTANT, 0, max(0, history.roles.rfind(Role.USER, 0, stop))) + 1
