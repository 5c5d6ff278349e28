"""The text that titles and searches find in steps, and how it is compared with a query."""

import re

from transom.history.steps import Step

_TERM = re.compile(r'["“„”]([^"“”]*)["“”]?|([^\s"“„”]+)')
_QUOTE = re.compile(r'^<user_message id="\d+"[^>\n]*>\n((?:[^<]++|<(?!/user_message>))*+)', re.MULTILINE)


def comparable(text: str) -> str:
    """Searches ignore letter case, and how words are spaced."""
    return " ".join(text.replace("\0", " ").lower().split())


def terms_of(query: str) -> list[str]:
    """A query's words and its phrases. A phrase stands in double quotes, and may lack the last while it is typed."""
    found = (comparable(phrase or word) for phrase, word in _TERM.findall(query.replace("\0", " ")))
    return list(dict.fromkeys(filter(None, found)))


def texts_in(step: Step) -> list[str]:
    """Users' words first. Transom's own wording is in every opening, and is left out."""
    texts: list[str] = _QUOTE.findall(step.opening.text) if step.opening else []
    texts += [part.handoff.text for part in (step.turn, step.window) if part and part.handoff]
    texts += [note.text for note in step.turn.notes] if step.turn else []
    return [*texts, *(step.window.notes.values() if step.window else ())]
