"""Recall: passages that have left the window, put in front of a newly typed message that asks about them."""

from collections.abc import Callable, Sequence
from itertools import islice

from msgspec import Struct

from transom.history.history import History
from transom.history.items import Role
from transom.history.kinds import Kind, blocks
from transom.history.steps import Recalled, Turn, Window
from transom.search.index import Passage
from transom.search.recall import InView, own_words
from transom.window.labels import label, marked
from transom.window.prompts import prompts, tagged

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
    if not (typed and window.opening):
        return None
    # A system message is either still shown, or was replaced by a newer one of its kind.
    system = history.backwards(Role.SYSTEM, window.start, history.head)
    whole = *window.opening.whole, *window.opening.before, *window.opening.after, *system
    recalls = (turn.recall.passages for turn in window.turns if turn.recall)
    shown = tuple([Passage(one.at, one.start, one.stop) for passages in recalls for one in passages])
    return Question(
        typed[0][0], own_words([text for _, text in typed]), most_tokens, InView(window.start, whole, shown)
    )


def place_of(history: History, turn: Turn) -> int:
    """The message that a turn's passages go in front of. The client may since have dropped others of that input."""
    wanted = turn.at - (turn.recall.behind if turn.recall else 0)
    return history.roles.find(Role.USER, max(wanted, _input_start(history, turn.at)), turn.at)


def as_recalled(history: History, passage: Passage) -> Recalled:
    at = passage.index
    return Recalled(at, passage.start, passage.stop, history.digests[at], history.earlier_day(at))


def recall_text(history: History, passages: Sequence[Recalled]) -> str:
    return tagged("context_recall", "\n".join([prompts().recalled, *(_line(history, one) for one in passages)]))


def passage_tokens(history: History, count: Callable[[str], int], passage: Recalled) -> int:
    """With its label and its line break."""
    return count(_line(history, passage)) + 1


def recall_tokens(history: History, count: Callable[[str], int], passages: Sequence[Recalled]) -> int:
    """Line by line, since each passage was counted when it was chosen."""
    return count(recall_text(history, ())) + sum(passage_tokens(history, count, one) for one in passages)


def _line(history: History, passage: Recalled) -> str:
    item, start, stop = history[passage.at], passage.start, passage.stop
    text = item.transcript()
    shown = marked(text[start:stop], cut_before=start > 0, cut_after=stop < len(text))
    return f"#{history.id_of(passage.at)} {label(item, start, stop, passage.day)}: {shown}"


def _input_start(history: History, stop: int) -> int:
    """Just after the reply that precedes the newest user message before `stop`."""
    return history.roles.rfind(Role.ASSISTANT, 0, max(0, history.roles.rfind(Role.USER, 0, stop))) + 1
