"""How a piece of an earlier message is shown by recall and by search: who said it, when, and what is missing."""

import json
from datetime import date

from transom.history.items import Item, Role
from transom.history.kinds import Kind, text_of
from transom.window.prompts import escape

_LONGEST_NAME = 64


def label(item: Item, start: int, stop: int, day: int, speaker: str = "") -> str:
    """Such as `user "Ann", 2027-01-02, image left out`, for a piece of the transcript. A `day` of 0 is not shown."""
    facts = [speaker or _named_speakers(item, start, stop)]
    if day:
        facts.append(date.fromordinal(day).isoformat())
    if item.attachments:
        facts.append(f"{' and '.join(item.attachments)} left out")
    return ", ".join(facts)


def marked(text: str, cut_before: bool, cut_after: bool) -> str:
    """A passage on one line, with an ellipsis at each end where its message goes on."""
    return "…" * cut_before + _one_line(text) + "…" * cut_after


def _one_line(text: str) -> str:
    """So that a passage cannot pass for the next one's label."""
    return escape(" ".join(text.split()))


def _named_speakers(item: Item, start: int, stop: int) -> str:
    speakers = " and ".join(_speakers(item, start, stop))
    if not item.name:
        return speakers
    # In quotes, a name cannot pass for another speaker or for the passage.
    return f"{speakers} {json.dumps(_one_line(item.name[:_LONGEST_NAME]), ensure_ascii=False)}"


def _speakers(item: Item, start: int, stop: int) -> list[str]:
    own = item.own_transcript()
    speakers = []
    if start < len(own) or not item.enclosed:
        speakers.append(_author(item, own[start:stop].strip()))
    if item.enclosed and stop > len(own) + 1:
        speakers.append("attachment" if item.role == Role.USER and not item.results else "tool")
    return list(dict.fromkeys(speakers))


def _author(item: Item, text: str) -> str:
    """A user message may also hold results and a program's text, which must not speak as the user."""
    if item.role == Role.USER and text in text_of(item, Kind.TYPED):
        return "user"
    if item.results:
        return "tool"
    return "client" if item.role == Role.USER else item.role.name.lower()
