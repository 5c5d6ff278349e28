"""Recall: passages that have left the window, put in front of a newly typed message that asks about them."""

from collections.abc import Callable, Sequence
from itertools import islice

from msgspec import Struct

from transom.history.history import History
from transom.history.items import Item, Role
from transom.history.kinds import Kind, blocks, text_of
from transom.history.steps import Recalled, Turn, Window
from transom.search.index import Passage
from transom.search.recall import InView, own_words
from transom.window.prompts import escape, prompts, tagged

MOST_RECALL_TOKENS = 3000
# Clients put files before the question and instructions after it, as user messages too.
_MOST_QUESTIONS = 3
_LABEL_TOKENS = 6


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


def recall_text(history: History, passages: Sequence[Recalled]) -> str:
    lines = [prompts().recalled]
    for one in passages:
        text = history[one.at].transcript()[one.start : one.stop].strip()
        lines.append(f"#{history.id_of(one.at)} {_speaker(history[one.at], text)}: {_one_line(text)}")
    return tagged("context_recall", "\n".join(lines))


def passage_tokens(history: History, count: Callable[[str], int], at: int, start: int, stop: int) -> int:
    return count(_one_line(history[at].transcript()[start:stop]))


def recall_tokens(history: History, count: Callable[[str], int], passages: Sequence[Recalled]) -> int:
    """Line by line, since each passage was counted when it was chosen."""
    lines = (_LABEL_TOKENS + passage_tokens(history, count, one.at, one.start, one.stop) for one in passages)
    return count(recall_text(history, ())) + sum(lines)


def _one_line(text: str) -> str:
    """So that a passage cannot pass for the next one's label."""
    return escape(" ".join(text.split()))


def _speaker(item: Item, text: str) -> str:
    """A user message may also hold results and a program's text, which must not speak as the user."""
    if item.role == Role.USER and text in text_of(item, Kind.TYPED):
        return "user"
    if item.results:
        return "tool"
    return "client" if item.role == Role.USER else item.role.name.lower()


def _input_start(history: History, stop: int) -> int:
    """Just after the reply that precedes the newest user message before `stop`."""
    return history.roles.rfind(Role.ASSISTANT, 0, max(0, history.roles.rfind(Role.USER, 0, stop))) + 1
