"""Titles and word search, from the text that is stored anyway and the excerpts in memory."""

import re
from collections.abc import Mapping, Sequence

from transom.history.steps import Step
from transom.store.excerpts import Excerpt
from transom.store.rows import Conversation
from transom.store.tables import Tables

MOST_SEARCHED = 10_000
"""Steps with text, newest first."""

_AT_ONCE = 200
_TITLE_CHARACTERS = 140
_TERM = re.compile(r'["“„”]([^"“”]*)["“”]?|([^\s"“„”]+)')
_QUOTE = re.compile(r'^<user_message id="\d+"[^>\n]*>\n((?:[^<]++|<(?!/user_message>))*+)', re.MULTILINE)


def comparable(text: str) -> str:
    """Searches ignore letter case, and how words are spaced."""
    return " ".join(text.replace("\0", " ").lower().split())


def terms_of(query: str) -> list[str]:
    """A query's words and its phrases. A phrase stands in double quotes, and may lack the last while it is typed."""
    found = (comparable(phrase or word) for phrase, word in _TERM.findall(query.replace("\0", " ")))
    return list(dict.fromkeys(filter(None, found)))


async def titles_of(tables: Tables, ids: Sequence[str], excerpts: Mapping[str, Excerpt]) -> dict[str, str]:
    texts = {name: excerpts[name].task for name in ids if name in excerpts and excerpts[name].task}
    for step in await tables.newest_texts([name for name in ids if name not in texts]):
        texts[step.conversation] = next(filter(None, _texts_in(step)), "")
    return {name: _title(text) for name, text in texts.items()}


async def search(
    tables: Tables, words: Sequence[str], excerpts: Mapping[str, Excerpt], most: int
) -> tuple[list[Conversation], bool]:
    """The newest conversations that have every word, and whether older text was left unsearched.

    A word or phrase is `comparable`. It may begin the id, or be part of the model, the tenant or the text.
    """
    in_text: dict[str, set[str]] = {}

    def read(conversation: str, text: str) -> None:
        text = comparable(text)
        if found := {word for word in words if word in text}:
            in_text.setdefault(conversation, set()).update(found)

    for name, excerpt in excerpts.items():
        read(name, excerpt.task)
    needles = list(map(_needle, words))

    def may_match(data: bytes) -> bool:
        return any(map(data.lower().__contains__, needles))

    before, complete = 2**63 - 1, set[str]()
    for _ in range(MOST_SEARCHED // _AT_ONCE):
        steps, before = await tables.texts(before, _AT_ONCE, may_match)
        for step in steps:
            read(step.conversation, "\n".join(_texts_in(step)))
            if len(in_text.get(step.conversation, ())) == len(words):
                complete.add(step.conversation)
        if not before or len(complete) >= most:
            break
    rows = {one.id: one for one in await tables.queries.named(most, words)}
    for one in await tables.queries.by_id(list(in_text)):
        names = f"{one.model} {one.tenant}".lower()
        if all(word in in_text[one.id] or word in names or one.id.startswith(word) for word in words):
            rows[one.id] = one
    return sorted(rows.values(), key=lambda one: (one.seen, one.head), reverse=True)[:most], bool(before)


def _needle(word: str) -> bytes:
    """Its longest part that can be looked for in bytes, which know letter case only in ASCII."""
    parts = "".join(letter if letter.isascii() or letter == letter.upper() else " " for letter in word).split()
    return max(parts, key=len, default="").encode()


def _texts_in(step: Step) -> list[str]:
    """Users' words first. Transom's own wording is in every opening, and is left out."""
    texts: list[str] = _QUOTE.findall(step.opening.text) if step.opening else []
    texts += [part.handoff.text for part in (step.turn, step.window) if part and part.handoff]
    texts += [note.text for note in step.turn.notes] if step.turn else []
    return [*texts, *(step.window.notes.values() if step.window else ())]


def _title(text: str) -> str:
    text = " ".join(text[: 4 * _TITLE_CHARACTERS].split())
    return text if len(text) <= _TITLE_CHARACTERS else f"{text[:_TITLE_CHARACTERS].rstrip()}…"
