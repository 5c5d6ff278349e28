"""Transom's four tools. Every result is bounded, so that reading something back never fills the window."""

import json
import re
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from transom.budget.meter import Meter
from transom.budget.prompts import Schema, escape, prompts
from transom.conversation.history import History
from transom.conversation.items import Call
from transom.conversation.search import Hit
from transom.conversation.steps import Handoff, Note, Turn, Window

MAX_NOTES = 100
_NOTE_NAME = re.compile(r'[^<>"\x00-\x1f]{1,80}')
_MIN_RESULT = 60

Search = Callable[[str], list[Hit]]


class BadArguments(Exception):
    """Its message tells the model what to fix."""


def tool_names(history_notes: bool, taken: Set[str]) -> tuple[str, ...]:
    names = []
    for name in list(prompts().tools)[: 4 if history_notes else 2]:
        while name in taken:
            name = f"transom_{name}"
        names.append(name)
    return tuple(names)


def reader_name(tools: tuple[str, ...]) -> str:
    return tools[3] if len(tools) > 3 else ""


def remaining_text(remaining: int | None) -> str:
    return prompts().results.remaining.format(n_remaining="unknown" if remaining is None else remaining)


def schemas(tools: tuple[str, ...]) -> list[tuple[str, Schema]]:
    return list(zip(tools, prompts().tools.values(), strict=False))


@dataclass(slots=True)
class Toolbox:
    """Answers the hidden calls of one round, and collects what they change."""

    history: History
    meter: Meter
    window: Window
    search: Search
    remaining: int | None
    allowance: int
    """Unscaled tokens for all the results together."""
    rollover_refusal: str | None
    notes: list[Note] = field(default_factory=list)
    handoff: Handoff | None = None
    rollover_asked: bool = False

    def answer(self, calls: tuple[Call, ...]) -> tuple[str | None, ...]:
        """None for each call that is the client's."""
        handlers = dict(zip(self.window.tools, (self._remaining, self._roll, self._notes, self._history), strict=False))
        left = self.allowance
        reads = sum(call.name in self.window.tools[2:] for call in calls)
        results: list[str | None] = []
        for call in calls:
            if call.name not in handlers:
                results.append(None)
                continue
            try:
                result = handlers[call.name](call.arguments, left // max(1, reads))
            except BadArguments as error:
                result = f"Error: {error}"
            if call.name in self.window.tools[2:]:
                left, reads = left - self.meter.count(result), reads - 1
            results.append(result)
        return tuple(results)

    def _remaining(self, _arguments: str, _most: int) -> str:
        return remaining_text(self.remaining)

    def _roll(self, arguments: str, _most: int) -> str:
        handoff = _parse(arguments).get("handoff") or ""
        if self.rollover_asked:
            return prompts().results.rolled_already
        if self.rollover_refusal:
            return self.rollover_refusal
        text = handoff.strip() if isinstance(handoff, str) else json.dumps(handoff, ensure_ascii=False)
        self.handoff = Handoff(text, self.window.number) if text else None
        self.rollover_asked = True
        return prompts().results.rolled

    def _notes(self, arguments: str, most: int) -> str:
        given, notes = _parse(arguments), self.window.notes
        action, name = _string(given, "action").strip().lower(), _string(given, "name").strip()
        if action == "read":
            if most < _MIN_RESULT:
                return prompts().results.no_room
            listing = "\n".join(f"{name} ({len(text)} characters)" for name, text in notes.items())
            if name and name not in notes:
                return self.meter.front(f"There is no note of that name. Notes:\n{listing or 'none'}", most)
            return self.meter.abridged(notes[name] if name else listing or "There are no notes.", most)
        if action not in ("write", "append"):
            raise BadArguments('action must be "write", "append" or "read".')
        if not _NOTE_NAME.fullmatch(name):
            raise BadArguments('give the note a name of up to 80 characters, on one line, without <, > or ".')
        if given.get("text") is None:
            raise BadArguments("text is missing. Writing an empty text deletes the note.")
        if name not in notes and len(notes) >= MAX_NOTES:
            raise BadArguments(f"there are {MAX_NOTES} notes already. Delete one by writing an empty text to it.")
        note = Note(name, _string(given, "text"), action == "append")
        after = self.window.after(Turn(0, notes=(note,)))
        if self.meter.count(after.notes.get(name, "")) > self.allowance:
            raise BadArguments(f"a note holds up to {self.allowance} tokens. Shorten it, or split it across names.")
        self.window = after
        self.notes.append(note)
        return f"Saved {name}." if name in after.notes else f"Deleted {name}."

    def _history(self, arguments: str, most: int) -> str:
        given = _parse(arguments)
        query, index = _string(given, "query").strip(), _integer(given, "id")
        if most < _MIN_RESULT:
            return prompts().results.no_room
        # Some models fill in every argument, also those that they have no use for.
        if index is not None and not query:
            return self._read(index, _integer(given, "offset") or 0, most)
        return self._find(query, most) if query else self._windows(most)

    def _read(self, index: int, offset: int, most: int) -> str:
        if not 0 <= index < len(self.history):
            raise BadArguments(f"id must be from 0 to {len(self.history) - 1}.")
        item = self.history[index]
        text = item.transcript()
        if not 0 <= offset <= len(text):
            raise BadArguments(f"offset must be from 0 to {len(text)}.")
        page = self.meter.front(text[offset : offset + most * 8], most - 40) or text[offset : offset + 1]
        stop = offset + len(page)
        heading = f"#{index} {item.role.name.lower()}, characters {offset} to {stop} of {len(text)}"
        more = f"; for more, use offset={stop}" if stop < len(text) else ""
        return f"{heading}{more}{'; it also has an image or file' if item.media else ''}:\n{page}"

    def _find(self, query: str, most: int) -> str:
        hits = self.search(query)[: max(1, most // _MIN_RESULT)]
        if not hits:
            return "Nothing matches. Try other or fewer words."
        lines = []
        for hit in hits:
            passage, share = hit.passage, most // len(hits) - 14
            if excess := len(passage) - len(self.meter.front(passage, share)):
                # The match is in the middle.
                passage = passage[excess // 2 : len(passage) - excess + excess // 2]
            lines.append(f"#{hit.id} {self.history[hit.id].role.name.lower()}, offset {hit.offset}: {escape(passage)}")
        return "\n".join(lines)

    def _windows(self, most: int) -> str:
        starts = [*self.window.earlier_starts, self.window.start, len(self.history)][-(most // 20 + 1) :]
        first = self.window.number - len(starts) + 2
        lines = [
            f"Window {first + n}: "
            + (f"messages #{start} to #{stop - 1}" if start < stop else "no messages of its own")
            for n, (start, stop) in enumerate(pairwise(starts))
        ]
        return "\n".join(lines) + " (current)"


def _parse(arguments: str) -> dict[str, Any]:
    try:
        # The round trip through UTF-8 replaces halves of surrogate pairs, which nothing can store.
        given = json.loads(json.dumps(json.loads(arguments or "{}"), ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError):
        given = arguments
    if given is not None and not isinstance(given, dict):
        raise BadArguments("the arguments must be one valid JSON object.")
    return given or {}


def _string(given: dict[str, Any], name: str) -> str:
    value = given.get(name)
    if value is not None and not isinstance(value, str):
        raise BadArguments(f"{name} must be a string.")
    return value or ""


def _integer(given: dict[str, Any], name: str) -> int | None:
    value = given.get(name)
    if value is None or value == "":
        return None
    if not (match := re.fullmatch(r"#?(-?\d{1,12})(?:\.0)?", str(value).strip())):
        raise BadArguments(f"{name} must be a whole number.")
    return int(match[1])
