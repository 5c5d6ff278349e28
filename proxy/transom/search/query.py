"""What is searched for when a person has typed a message."""

from typing import NamedTuple

from transom.history.wording import ends_in_question_mark, sentences
from transom.search.index import encode
from transom.search.ranking import ends_of
from transom.search.words import fold, languages, terms_of

_BRIEF_BYTES = 180
"""A longer message brings its own material, and seldom hangs on an old fact."""
_VERY_SHORT_BYTES = 26
"""A message this short leaves its subject to the exchange before it, as "Where does she live?" does."""


class Query(NamedTuple):
    text: str
    surroundings: str
    """The text in which the question stands, if that is more. It says what "What is next?" is about."""
    is_brief_question: bool
    is_very_short: bool


def query_of(typed: str) -> Query | None:
    """The questions near the start or the end of a message, or else all that is there.

    It is None for small talk, and for a long text that asks nothing, which was usually pasted.
    """
    ends = ends_of(typed.strip())
    questions = " ".join(filter(_asks, (ends[start:stop].strip() for start, stop in sentences(ends))))
    text = next(filter(terms_of, (questions, ends)), None)
    if text is None or (not questions and len(ends) < len(typed.strip())):
        return None
    surroundings = "" if text == ends else ends
    size = len(encode(ends))
    is_mostly_question = 2 * len(questions) > len(ends)
    is_brief_question = is_mostly_question and size <= _BRIEF_BYTES
    return Query(text, surroundings, is_brief_question, size <= _VERY_SHORT_BYTES)


def own_words(blocks: list[str]) -> str:
    """Clients put files before a question and instructions after it, so a block that is a brief question wins."""
    asking = [block for block in blocks if (query := query_of(block)) and query.is_brief_question]
    return "\n".join(asking or blocks)


def _asks(sentence: str) -> bool:
    return ends_in_question_mark(sentence) or bool(languages().asking.search(fold(sentence)))
