"""One conversation, window by window. Messages are named by their ids."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from msgspec import Struct

from transom.cost import tally_of
from transom.history.archive import Quote
from transom.history.items import Call
from transom.history.outline import StoredOutline
from transom.history.steps import Cut, Recalled, Step, Turn, Window, fold
from transom.overview.fates import runs_of, sent_by
from transom.window.prompts import escape, prompts
from transom.window.quoting import with_placeholders

_CAUSES = {
    "start": "The conversation began.",
    "limit": "The window before reached its limit.",
    "asked": "The model asked for a new window.",
    "client": "The client asked for a new window, with x-transom: rollover.",
    "overflow": "The upstream refused the window before as too large.",
    "max-tokens": "The window before left too little space for the model's thinking.",
    "reasoning": "The upstream refused earlier reasoning that the window before needed.",
    "compacted": "The client compacted its own history.",
    "idle": "A pause outlasted the upstream's cache, so a smaller window was cheaper to send.",
    "unknown": "Its cause is not recorded.",
}
_QUOTED = re.compile(r"^<(\w+)[^>\n]*>\n.*?\n</\1>$", re.DOTALL | re.MULTILINE)
_QUOTED_MESSAGE = re.compile(r'^<(\w+) id="(\d+)"[^>\n]*>\n(.*?)\n</\1>$', re.DOTALL | re.MULTILINE)
_HANDOFF = re.compile(r'^<handoff window="\d+">\n(.*?)\n</handoff>$', re.DOTALL | re.MULTILINE)


class RequestRow(Struct, frozen=True, gc=False):
    time: int
    """Milliseconds since 1970."""
    window: int
    used: int
    limit: int | None
    history: int
    """The tokens that sending everything would have taken."""
    events: tuple[str, ...]
    input: int
    """The input tokens of all its upstream calls."""
    cached: int | None
    """Those of them that came from the cache, or None if the upstream did not say."""


class Side(Struct, frozen=True):
    """A request that branched off the main line: for a title, or a reply that was then edited or asked for again."""

    time: int
    model: str
    after: int
    """The number of the main line's request that it branched off, or 0."""
    cost: int | None


class RecalledPassage(Struct, frozen=True):
    request: int
    message: int
    start: int
    stop: int
    text: str | None
    """None unless the archive or the running server has it."""
    conversation: str | None
    """This is set if it came from another conversation of the memory."""


class HiddenCall(Struct, frozen=True):
    request: int
    name: str
    arguments: str
    result: str


class Shortened(Struct, frozen=True):
    message: int
    kept: str


class Contents(Struct, frozen=True):
    opening: str | None
    """As the model got it."""
    handoff: str | None
    """As the model wrote it."""
    handoff_given: str | None
    """What the opening has of it."""
    left_out: list[tuple[int, int]]
    """The first and last message of each run that the opening leaves out."""
    tail: int | None
    """The message from which on the window holds the history as it is."""
    shortened: list[Shortened]
    dropped: list[tuple[int, int]]
    """The runs of messages that the client no longer sent at the window's newest request."""
    changed: list[tuple[int, int]]
    """Those that it sent then, but not as it had at first."""
    recalled: list[RecalledPassage]
    calls: list[HiddenCall]


class Summary(Struct, frozen=True):
    number: int
    cause: str
    explanation: str
    time: int
    first_request: int
    requests: int
    peak: int
    handoff: str | None
    """`whole`, `cut`, `older` if no new one was had, or `none`. None in the first window."""
    recalls: int
    untouched: int
    """The requests that went upstream as the client sent them."""
    untouched_because: str
    quiet_because: str


class Story:
    def __init__(self, head: int, steps: Sequence[Step]) -> None:
        by_id = {step.id: step for step in steps}
        step, line = by_id.get(head) or (steps[-1] if steps else None), []
        while step:
            line.append(by_id.pop(step.id))
            step = by_id.get(step.parent)
        self._line, self._sides = line[::-1], [step for step in by_id.values() if step.reading.calls]
        self._numbers = {step.id: number for number, step in enumerate(self._line, 1)}
        self._windows = {number: list(own) for number, own in groupby(self._line, lambda step: step.reading.window)}

    def requests(self) -> list[RequestRow]:
        return list(map(_request_row, self._line))

    def line_to(self, request: int) -> list[Step]:
        """The main line's steps up to the request with this number. There are none if it has no such request."""
        return self._line[:request] if 0 < request <= len(self._line) else []

    def turns_in(self, window: int) -> list[Turn]:
        return [step.turn for step in self._windows.get(window, ()) if step.turn]

    def sides(self) -> list[Side]:
        return [
            Side(time_of(step), step.model, self._numbers.get(step.parent, 0), tally.through_transom or None)
            for step in self._sides
            for tally in (tally_of(step.reading),)
        ]

    def notes(self) -> dict[str, str]:
        window = fold(self._windows[self._line[-1].reading.window]) if self._line else None
        return window.notes if window else {}

    def windows(self) -> list[Summary]:
        return [self._summary(number, steps) for number, steps in self._windows.items()]

    def contents(
        self, number: int, outlines: Mapping[int, StoredOutline], passages: Mapping[Recalled | Quote, str]
    ) -> Contents | None:
        if (steps := self._windows.get(number)) is None:
            return None
        opened, now = _opened(steps), fold(steps)
        opening = opened.opening if opened else None
        turns = [(self._numbers[step.id], step.turn) for step in steps if step.turn]
        sent = sent_by(self.line_to(self._numbers[steps[-1].id]), outlines)
        return Contents(
            opening=opening.text if opening else None,
            handoff=opened.handoff.text if opened and opening and opened.handoff else None,
            handoff_given=_handoff_in(opening.text) if opening else None,
            left_out=list(_gaps(opening.text)) if opening else [],
            tail=opened.start if opened and opening else None,
            shortened=[Shortened(cut.index, ", and ".join(what_stays(cut))) for cut in (now.cuts if now else ())],
            dropped=runs_of(sent.dropped()) if sent else [],
            changed=runs_of(sent.changed()) if sent else [],
            recalled=[
                RecalledPassage(request, message, one.start, one.stop, passages.get(one), conversation or None)
                for request, turn in turns
                for one, conversation, message in recalled_in(turn)
            ],
            calls=[
                HiddenCall(request, call.name, call.arguments, result)
                for request, turn in turns
                for call, result in hidden_calls(turn)
            ],
        )

    def _summary(self, number: int, steps: list[Step]) -> Summary:
        causes = [event.removeprefix("rollover:") for event in steps[0].reading.events if event.startswith("rollover:")]
        cause = causes[-1] if causes else "start" if number == 1 else "unknown"
        return Summary(
            number=number,
            cause=cause,
            explanation=_CAUSES.get(cause, cause),
            time=time_of(steps[0]),
            first_request=self._numbers[steps[0].id],
            requests=len(steps),
            peak=max(step.reading.used for step in steps),
            handoff=_handoff_state(_opened(steps)),
            recalls=sum("recall" in step.reading.events for step in steps),
            untouched=sum("untouched" in step.reading.events for step in steps),
            untouched_because=steps[-1].reading.untouched_because,
            quiet_because=steps[-1].reading.quiet_because,
        )


def hidden_calls(turn: Turn) -> Iterator[tuple[Call, str]]:
    """The calls of Transom's tools, with their results."""
    for answer in filter(None, (*turn.rounds, turn.reply)):
        for call, result in zip(answer.calls, with_placeholders(answer), strict=True):
            if result is not None:
                yield call, result


def recalled_in(turn: Turn) -> Iterator[tuple[Recalled | Quote, str, int]]:
    """Each passage, with its conversation if that is another, and its message's id."""
    if turn.recall:
        yield from ((one, "", one.at) for one in turn.recall.passages)
        yield from ((one, one.conversation, one.id) for one in turn.recall.quotes)


def quotes_in(opening: str) -> dict[int, list[str]]:
    """What an opening quotes of each message, by the message's id."""
    quotes: dict[int, list[str]] = {}
    for _, message_id, text in _QUOTED_MESSAGE.findall(opening):
        quotes.setdefault(int(message_id), []).append(text)
    return quotes


def what_stays(cut: Cut) -> list[str]:
    sizes = {"results": cut.results, "text": cut.text}
    kept = [f"{size:,} characters of its {part} are kept" for part, size in sizes.items() if size is not None]
    return kept if cut.media else [*kept, "its media is left out"]


def _opened(steps: list[Step]) -> Window | None:
    """The window as it opened, but with its newest opening if the client has since edited what that quotes."""
    windows = [step.window for step in steps if step.window]
    return next((window for window in windows if window.opening == windows[-1].opening), None)


def _handoff_state(window: Window | None) -> str | None:
    if window is None or window.opening is None:
        return None
    if window.handoff is None or (given := _handoff_in(window.opening.text)) is None:
        return "none"
    if window.handoff.window < window.number - 1:
        return "older"
    return "whole" if given == escape(window.handoff.text) else "cut"


def _handoff_in(opening: str) -> str | None:
    return found[1] if (found := _HANDOFF.search(opening)) else None


def _gaps(opening: str) -> Iterator[tuple[int, int]]:
    """A quoted message may hold such a mark too."""
    mark = re.escape(prompts().gap).replace(re.escape("{ids}"), r"#(\d+)(?: to #(\d+))?")
    for found in re.finditer(f"^{mark}$", _QUOTED.sub("", opening.partition("\n")[2]), re.MULTILINE):
        yield int(found[1]), int(found[2] or found[1])


def _request_row(step: Step) -> RequestRow:
    reading, baseline = step.reading, step.reading.baseline
    usage = baseline.spent if baseline else reading.billed
    has_cache_figures = baseline.has_cache_figures if baseline else usage.cached > 0
    return RequestRow(
        time=time_of(step),
        window=reading.window,
        used=reading.used,
        limit=reading.limit,
        history=baseline.whole.prompt if baseline else reading.received,
        events=reading.events,
        input=usage.prompt,
        cached=usage.cached if has_cache_figures else None,
    )


def time_of(step: Step) -> int:
    return (step.id >> 11) // 1000
