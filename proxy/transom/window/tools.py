"""Transom's tools. Every result is bounded, so that reading something back never fills the window."""

import json
import re
from collections.abc import Callable, Set
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise, takewhile
from typing import Any, NamedTuple, Protocol, assert_never

from msgspec import Struct
from msgspec.structs import replace

from transom.history.archive import Quote
from transom.history.history import History
from transom.history.items import Call
from transom.history.steps import Handoff, Note, Turn, Window
from transom.history.words import words_of
from transom.search.index import Hit
from transom.search.memory import Found
from transom.window.counting import Meter
from transom.window.labels import marked
from transom.window.prompts import escape, prompts
from transom.window.quoting import heading_of, is_memory_id, quote_line, quote_of

MAX_NOTES = 100
_NOTE_NAME = re.compile(r'[^<>"\x00-\x1f]{1,80}')
_MIN_RESULT = 60
_MARK_TOKENS = 6
_PREFIX = "transom_"
_FEW_WORDS = 4
# The model's own handoff may be terse. Below this many characters it is only an assent.
_SHORTEST_HANDOFF = 12
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0eff\u3040-\u9fff]+")
_ASSENT_OR_REFUSAL = re.compile(
    r"(?:ok(?:ay)?|sure|understood|got it|will do|alright|noted|i['’]ll|i will|let me)\b|好的|明白|收到"
    r"|(?:(?:i['’]m |i am )?sorry|i can['’]t|i cannot)\b|抱歉|对不起",
    re.I,
)
# A handoff may also begin with "I cannot", so a longer text has to say what it will not do.
_DECLINES = re.compile(
    r"(?:[^.\n]{0,20}(?:sorry|apologi[sz]e|afraid|unfortunately)\W+(?:but )?)?"
    r"i(?: can['’]?t| cannot| won['’]t| will not|(?:['’]m| am) (?:un|not )able to)"
    r" (?:help|assist|comply|fulfil|provide|do that"
    r"|(?:write|create|generate|produce) (?:a|that|the|this) (?:handoff|summary))"
    r"|(?:很?抱歉|对不起)\W*我?(?:不能|无法)",
    re.I,
)
_LONGEST_REFUSAL = 80

Search = Callable[[str], list[Hit]]


class OtherConversations(Protocol):
    def search(self, query: str) -> list[Found]: ...

    def read(self, wanted: int) -> Found | None: ...


class Beyond(NamedTuple):
    """What the history tool reads besides the request."""

    whole: History | None = None
    """The line's archive, if it has more than the request. A `Search` then gives positions in this."""
    memory: OtherConversations | None = None


class BadArguments(Exception):
    """Its message tells the model what to fix."""


class Tool(StrEnum):
    """Each has a table of this name in `data/prompts.toml`."""

    REMAINING = "get_context_remaining"
    NEW_WINDOW = "new_context_window"
    NOTES = "context_notes"
    HISTORY = "context_history"

    @staticmethod
    def named(name: str) -> "Tool":
        return Tool(name.rpartition(_PREFIX)[2])

    def name_in(self, names: tuple[str, ...]) -> str:
        """Its name among a window's tools, or an empty string if the window does not have it."""
        for name in names:
            if name.endswith(self):
                return name
        return ""


_MEMORY_TOOLS = (Tool.NOTES, Tool.HISTORY)


class ToolResults(Struct, frozen=True):
    texts: tuple[str | None, ...]
    """One for each call of the reply; None where the call is the client's."""
    notes: tuple[Note, ...] = ()
    handoff: Handoff | None = None
    rollover_asked: bool = False
    shown: tuple[int, ...] = ()
    """The positions of the messages that the results quote from."""
    quotes: tuple[Quote, ...] = ()
    """The archived messages that they quote from."""


def tool_names(history_notes: bool, taken: Set[str]) -> tuple[str, ...]:
    """A name that one of the client's tools has taken gets a prefix."""
    names = []
    for name in (tool.value for tool in Tool if history_notes or tool not in _MEMORY_TOOLS):
        while name in taken:
            name = _PREFIX + name
        names.append(name)
    return tuple(names)


def says_nothing(text: str, earlier: Handoff | None) -> bool:
    """A few words must not replace a handoff."""
    words = len(_WORD.findall(text))
    meagre = _ASSENT_OR_REFUSAL.match(text) or (earlier and len(text) * 10 < len(earlier.text))
    declines = words < _LONGEST_REFUSAL and _DECLINES.match(text)
    return words < _FEW_WORDS or bool(declines or (meagre and words < 3 * _FEW_WORDS))


def remaining_text(remaining: int | None) -> str:
    return prompts().results.remaining.format(n_remaining="unknown" if remaining is None else remaining)


@dataclass(slots=True)
class Toolbox:
    """Answers the hidden calls of one round, and collects what they change."""

    history: History
    meter: Meter
    window: Window
    tools: tuple[str, ...]
    search: Search
    remaining: int | None
    allowance: int
    """Unscaled tokens for all the results together."""
    rollover_refusal: str | None
    beyond: Beyond
    notes: tuple[Note, ...] = ()
    handoff: Handoff | None = None
    rollover_asked: bool = False
    shown: tuple[int, ...] = ()
    quotes: tuple[Quote, ...] = ()

    def answer(self, calls: tuple[Call, ...]) -> ToolResults:
        tools = [Tool.named(call.name) if call.name in self.tools else None for call in calls]
        left, reads = self.allowance, sum(tool in _MEMORY_TOOLS for tool in tools)
        texts: list[str | None] = []
        for call, tool in zip(calls, tools, strict=True):
            try:
                text = self._run(tool, call.arguments, left // max(1, reads)) if tool else None
            except BadArguments as error:
                text = f"Error: {error}"
            if tool in _MEMORY_TOOLS:
                left, reads = left - self.meter.count(text or ""), reads - 1
            texts.append(text)
        return ToolResults(tuple(texts), self.notes, self.handoff, self.rollover_asked, self.shown, self.quotes)

    def _run(self, tool: Tool, arguments: str, most: int) -> str:
        match tool:
            case Tool.REMAINING:
                return remaining_text(self.remaining)
            case Tool.NEW_WINDOW:
                return self._roll(arguments)
            case Tool.NOTES:
                return self._notes(arguments, most)
            case Tool.HISTORY:
                return self._history(arguments, most)
            case _:
                assert_never(tool)

    def _roll(self, arguments: str) -> str:
        handoff = _parse(arguments).get("handoff") or ""
        if self.rollover_asked:
            return prompts().results.rolled_already
        if self.rollover_refusal:
            return self.rollover_refusal
        text = handoff.strip() if isinstance(handoff, str) else json.dumps(handoff, ensure_ascii=False)
        is_one = len(text) >= _SHORTEST_HANDOFF or (
            text and not (self.window.handoff or _ASSENT_OR_REFUSAL.match(text))
        )
        self.handoff = Handoff(text, self.window.number, len(self.history)) if is_one else None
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
        self.notes += (note,)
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

    def _read(self, message_id: int, offset: int, most: int) -> str:
        if (found := self._message(message_id)) is None:
            return f"The client no longer sends message #{message_id}."
        text = found.item.transcript()
        if not 0 <= offset <= len(text):
            raise BadArguments(f"offset must be from 0 to {len(text)}.")
        page = self.meter.front(text[offset : offset + most * 8], most - 40) or text[offset : offset + 1]
        stop = offset + len(page)
        quote = replace(found.quote, start=offset, stop=stop)
        if quote.conversation:
            self.quotes += (quote,)
        heading = f"{heading_of(quote, found.item)}, characters {offset} to {stop} of {len(text)}"
        more = f"; for more, use offset={stop}" if stop < len(text) else ""
        return f"{heading}{more}:\n{page}"

    def _message(self, message_id: int) -> Found | None:
        whole, memory = self.beyond
        if memory and is_memory_id(message_id):
            if (found := memory.read(message_id)) is None:
                raise BadArguments("no other conversation has a message with this id.")
            return found
        next_id = self.history.id_of(len(self.history))
        if not 0 <= message_id < next_id:
            raise BadArguments(f"id must be from 0 to {next_id - 1}.")
        for history in filter(None, (whole, self.history)):
            if (position := history.position_of(message_id)) is not None:
                return Found(self._show(history, position), history[position])
        return None

    def _show(self, history: History, position: int, start: int = 0, stop: int = 0) -> Quote:
        """Records that a result quotes a message of the request, or of the line's archive."""
        quote = quote_of(history, position, start, stop)
        if (sent_at := self.history.position_of(quote.id)) is not None:
            self.shown += (sent_at,)
        if history is not self.history:
            self.quotes += (quote,)
        return quote

    def _find(self, query: str, most: int) -> str:
        places = max(1, most // _MIN_RESULT)
        hits = self.search(query)
        others = self.beyond.memory.search(query) if self.beyond.memory else []
        others = others[: max((places + 1) // 2, places - len(hits))]
        hits = hits[: places - len(others)]
        lines = self._in_handoffs(query, most // 4)
        if not (hits or others or lines):
            return "Nothing matches. Try other or fewer words."
        most -= sum(map(self.meter.count, lines))
        most //= max(1, len(hits) + len(others))
        history = self.beyond.whole or self.history
        lines += (self._line(history, hit, most) for hit in hits)
        lines += (self._line_of_another(found, most) for found in others)
        return "\n".join(lines)

    def _line_of_another(self, found: Found, most: int) -> str:
        """It is cut only at its end, so that its quote says exactly what it shows."""
        quote, item = found
        share = most - self.meter.count(heading_of(quote, item)) - 2 * _MARK_TOKENS
        piece = self.meter.front(item.transcript()[quote.start : quote.stop], share)
        quote = replace(quote, stop=quote.start + len(piece))
        self.quotes += (quote,)
        return quote_line(quote, item, f", offset {quote.start}")

    def _line(self, history: History, hit: Hit, most: int) -> str:
        item, line = history[hit.id], hit.passage
        quote = self._show(history, hit.id, hit.offset, hit.stop)
        heading = f"{heading_of(quote, item)}, offset {hit.offset}{_pair_of(history, hit.id)}"
        share = most - self.meter.count(heading) - _MARK_TOKENS
        excess = len(line) - len(self.meter.front(line, share))
        # The match is in the middle.
        passage = line[excess // 2 : len(line) - excess + excess // 2]
        text = item.transcript()
        cut_before = bool(excess // 2 or text[: quote.start].strip())
        cut_after = bool(excess or text[quote.stop :].strip())
        return f"{heading}: {marked(passage, cut_before, cut_after)}"

    def _in_handoffs(self, query: str, most: int) -> list[str]:
        """The line of the earlier handoffs that has most of the query's words, if it has half of them."""
        asked = words_of(query)
        lines = [
            (len(asked & words_of(line)), handoff.window, line)
            for handoff in self.window.earlier_handoffs
            for line in handoff.text.splitlines()
        ]
        shared, window, line = max(lines, default=(0, 0, ""))
        return (
            [f"Handoff of window {window}: {escape(self.meter.abridged(line, most))}"]
            if 2 * shared >= len(asked) > 0
            else []
        )

    def _windows(self, most: int) -> str:
        current = map(self.history.id_of, (self.window.start, len(self.history)))
        starts = [*self.window.earlier_starts, *current][-(most // 20 + 1) :]
        first = self.window.number - len(starts) + 2
        lines = [
            f"Window {first + n}: "
            + (f"messages #{start} to #{stop - 1}" if start < stop else "no messages of its own")
            for n, (start, stop) in enumerate(pairwise(starts))
        ]
        return "\n".join(lines) + " (current)"


def _pair_of(history: History, index: int) -> str:
    """Names the call that made a result, or the results of a call."""
    item = history[index]
    if not (reply := history.reply_before(index + 1)):
        return ""
    if item.calls:
        answers = takewhile(lambda at: history[at].results, range(reply.stop, len(history)))
        wanted = {call.id for call in item.calls}
        answering = (at for at in answers if any(result.call_id in wanted for result in history[at].results))
        ids = [f"#{history.id_of(at)}" for at in answering]
        return f", result in {', '.join(ids[:8])}" if ids else ""
    wanted = {result.call_id for result in item.results}
    made = [(history.id_of(at), call) for at in reply for call in history[at].calls if call.id in wanted]
    calls = (f"#{at} {escape(' '.join(f'{call.name}({call.arguments[:80]})'.split()))}" for at, call in made[:2])
    return f", result of {' and '.join(calls)}" if made else ""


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
    if not (match := re.fullmatch(r"#?(-?\d{1,15})(?:\.0)?", str(value).strip())):
        raise BadArguments(f"{name} must be a whole number.")
    return int(match[1])
