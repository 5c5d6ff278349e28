"""Asking for a handoff, and checking the answer. The ask extends a request that the provider still has cached."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from transom.history.items import Call, Role, open_calls
from transom.history.steps import Opening, Quirk, Window
from transom.history.survey import Survey
from transom.history.targets import parse_arguments
from transom.window import fragments
from transom.window.counting import CALL_OVERHEAD
from transom.window.inputs import Reply
from transom.window.prompts import escape, prompts, tagged
from transom.window.rollover.quotes import quotes_of, typed_in
from transom.window.rollover.sections import Section, most_for
from transom.window.state import WindowState
from transom.window.tools import Tool, says_nothing
from transom.window.view import Answer, Attempt, Layout, LengthField, Replay, Say, View

TRIES = 3
# A longer handoff keeps the user waiting, and some models refuse to write more.
_MOST_TOKENS_ASKED = 4000
# An ask leaves out the newest exchanges only to make space for this much, or for an eighth of the room.
_MOST_TOKENS_NEEDED = 2400
_LEAST_SPACE = 96
_REASONING_SPACE = 4096
_LEAST_MAX_TOKENS = 256
# The numbers of exchanges that an ask may leave out to make space for its answer. Short ones free little.
_STEPS_BACK = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_THINKING = r"think|thinking|reasoning|thought"
_THINKING_BEGINS = re.compile(rf"\s*[<\[](?:{_THINKING})[>\]]", re.IGNORECASE)
_THINKING_ENDS = re.compile(rf"[<\[]/(?:{_THINKING})[>\]]", re.IGNORECASE)
# A template may open the thinking in the prompt. A closing tag after a space or a quote is only spoken of.
_THINKING_DONE = re.compile(
    rf"(?:{_THINKING_BEGINS.pattern}.*?{_THINKING_ENDS.pattern})+"
    rf"|(?:(?![<\[](?:{_THINKING})[>\]]).)*?(?<![ `'\"]){_THINKING_ENDS.pattern}",
    re.IGNORECASE | re.DOTALL,
)
# A server that is told to allow no calls passes on, as text, one that the model makes even so.
_CALL_IN_TEXT = re.compile(
    r"^\s*(?:<tool_call>|<function[=_]|\[TOOL_CALLS\]|<[|｜][\w▁]*tool)"
    r'|\A\{\s*"name":\s*"[\w.-]+",\s*"(?:arguments|parameters)":',
    re.MULTILINE,
)
# The percentage of the window that a handoff may reach, since the upstream has counted nearly all of its request.
_FULLEST = 98
_MAX_TOKENS_NAMED = re.compile(r"max_?(?:completion_?|output_?)?tokens")


class Ask(NamedTuple):
    view: View
    through: int
    """The number of messages that it shows."""
    size: int


class _Place(NamedTuple):
    layout: Layout
    size: int
    through: int
    calls: tuple[Call, ...] | None = None
    """Those of the reply that it ends in. None if it ends in a request."""


class Asker:
    """Works out the asks of one rollover."""

    def __init__(
        self, state: WindowState, delivered: Reply | None = None, cut: int | None = None, window: int | None = None
    ) -> None:
        """`delivered` is a reply that the history does not have yet. A `cut` is the end of what the model is shown.

        `window` is that of `handoff_model`, which may be the smaller one.
        """
        self._state, self._delivered, self._cut = state, delivered, cut
        self._room = state.limits.room if state.limits else state.room
        if window:
            self._room = min(self._room, max(0, window - state.gauge.read(state.base)))
        self._asked = min(most_for(Section.HANDOFF, self._room), _MOST_TOKENS_ASKED)
        self._needed = min(self._room // 8, _MOST_TOKENS_NEEDED)

    def first_attempt(self, length: LengthField) -> Attempt:
        state, params = self._state, self._state.params
        # A choice that forces one of the client's tools leaves the model no way to answer.
        forced = params.forces_tool or (params.requires_call and not state.tools)
        reasons = bool(state.progress.reasoning or (state.parent and state.parent.reasoning))
        return Attempt(length=length, forbid_calls=forced, reasons=reasons)

    def ask(self, attempt: Attempt, window: int | None) -> Ask | None:
        """`window` is that of the model that is asked. None if it has no space for any ask."""
        thinking = self._state.params.thinking
        reasoning = thinking or attempt.reasons * min(_REASONING_SPACE, self._room // 3)
        # An answer that was cut off needs more space, even if the ask must then leave the newest exchanges out.
        needed = (self._asked if attempt.brief else self._needed) + reasoning
        if window and attempt.shrink:
            window = window * 3**attempt.shrink // 4**attempt.shrink
        place, space = self._best_place(window, needed)
        if place is None or space < _LEAST_SPACE:
            return None
        most = max(self._asked, 2 * self._needed, _LEAST_MAX_TOKENS)
        most += max(reasoning, attempt.less_reasoning * 2 * _REASONING_SPACE)
        # What a step back takes from the upstream's last count is only estimated too.
        doubt = max(0, self._state.gauge.estimate - self._state.base - place.size) // 8
        max_tokens = min(most, space, max(needed, space - doubt))
        asked = min(self._asked, max(max_tokens - reasoning, max_tokens // 2)) // (1 + attempt.brief)
        return Ask(
            self._view(place, attempt, max_tokens, asked),
            place.through,
            self._state.gauge.read(self._state.base + place.size),
        )

    def reach(self, window: int | None) -> int:
        """The number of messages that the first ask would show."""
        ask = self.ask(self.first_attempt(LengthField.USUAL), window)
        return ask.through if ask else 0

    def check(self, reply: Reply) -> str:
        """The handoff in a reply. It is empty if the reply is no good answer."""
        state = self._state
        ours = [call for call in reply.calls if call.name == Tool.NEW_WINDOW.name_in(state.tools)]
        thinking = _THINKING_DONE.match(reply.text)
        text = reply.text[thinking.end() if thinking else 0 :].strip()
        unfinished = reply.dropped or reply.cut_off or _THINKING_BEGINS.match(text)
        if unfinished or len(ours) < len(reply.calls) or _CALL_IN_TEXT.search(text):
            text = ""
        text = max([*(_handoff_argument(call.arguments) for call in ours), text], key=len)
        return "" if says_nothing(text, state.window.handoff) else text

    def _best_place(self, window: int | None, needed: int) -> tuple[_Place | None, int]:
        """The first place with space for most of what is needed, or else the one with the most. And that space."""
        cramped: list[tuple[_Place | None, int]] = [(None, 0)]
        for place in filter(self._takes_text, self._places() if self._cut is None else ()):
            if (space := self._space(place, window)) >= max(needed - self._needed // 2, _LEAST_SPACE):
                return place, space
            cramped.append((place, space))
        if trimmed := self._trimmed(window, needed):
            return trimmed, self._space(trimmed, window)
        return max(cramped, key=lambda pair: pair[1])

    def _view(self, place: _Place, attempt: Attempt, max_tokens: int, asked: int) -> View:
        state, layout = self._state, place.layout
        ask = self._request(asked)
        if place.calls:
            layout.parts.append(Answer(place.calls, (prompts().results.waiting,) * len(place.calls)))
        if place.calls == () or (place.calls and state.carried.developer):
            layout.parts.append(Say(ask))
        else:
            layout.append(ask)
        # A provider that needs markers reads its cache only from one, and the client's are on its newest messages.
        layout.mark_end()
        can_forbid = bool(state.tools or state.params.tool_names) and Quirk.NO_TOOL_CHOICE not in state.carried.quirks
        return replace(
            state.view(layout, max_tokens), forbid_calls=attempt.forbid_calls and can_forbid, handoff=attempt
        )

    def _request(self, tokens: int) -> str:
        state = self._state
        uses_tools = bool(state.params.tool_names) or any(state.history.facts.calling)
        return fragments.handoff_request(state.budget, state.tools, tokens, uses_tools)

    def _takes_text(self, place: _Place) -> bool:
        history = self._state.history
        if self._delivered and place.through > len(history):
            return not any(item.waits or item.in_program for item in self._delivered.items)
        return not history.waits_at(place.through)

    def _space(self, place: _Place, window: int | None) -> int:
        state, calls = self._state, place.calls or ()
        if not all(call.takes_text for call in calls):
            return 0
        if window is None:
            return self._room
        texts = (
            self._request(self._asked),
            *(prompts().results.waiting,) * len(calls),
        )
        shown = state.base + place.size
        # What the upstream has not counted, as after a crash, may be a good deal larger than it seems.
        doubt = max(0, shown - state.gauge.estimate) // 8
        return (
            window * _FULLEST // 100
            - state.gauge.read(shown + state.meter.fragments(texts) + len(calls) * CALL_OVERHEAD)
            - doubt
        )

    def _places(self) -> Iterator[_Place]:
        """Where the ask can go, best first: after the last reply, else at the end of an earlier request."""
        state = self._state
        history, meter, window, reply = state.history, state.meter, state.window, state.last_reply
        start, end = window.start or history.head, len(history)

        def size_at(stop: int) -> int:
            earlier = replace(window, turns=tuple(turn for turn in window.turns if turn.at <= stop))
            return meter.additions(history, earlier) + meter.messages(history, range(start, stop), window.cuts)

        if delivered := self._delivered:
            layout = state.layout(end)
            layout.parts.append(Replay(tuple(map(msgspec.json.encode, delivered.messages))))
            yield _Place(layout, state.size + state.progress.reasoning, end + 1, delivered.calls)
            yield _Place(state.layout(end), size_at(end), end)
        elif state.turn.rounds and state.tools:
            last, layout = state.turn.rounds[-1], state.layout(end)
            # Its results, and the fragments after them, were never sent.
            while not isinstance(layout.parts.pop(), Answer):
                pass
            yield _Place(layout, state.size - meter.fragments(last.results + last.fragments), end, last.calls)
        elif reply and reply.start >= start:
            layout, calls = state.layout(reply.stop), open_calls([history[index] for index in reply])
            if isinstance(restored := layout.parts[-1], Answer):
                calls = restored.calls
                layout.parts.pop()
            step = (
                state.match.step if state.match and state.match.exact and state.match.echo.stop == reply.stop else None
            )
            yield _Place(layout, step.size + step.reasoning if step else size_at(reply.stop), reply.stop, calls)
        # Another model has no cache to keep, and gets the end of the window rather than its start.
        same_model = state.parent is None or state.parent.model == state.inputs.model
        half = size_at(reply.start) // 2 if reply else 0
        for steps in range(1, _STEPS_BACK[-1] + 1 if same_model else 2):
            if reply is None or reply.start < start:
                return
            if steps in _STEPS_BACK:
                if (size := size_at(reply.start)) < half:
                    return
                yield _Place(state.layout(reply.start), size, reply.start)
            reply = history.reply_before(reply.start)

    def _trimmed(self, window: int | None, needed: int) -> _Place | None:
        """As much of the history's end as fits, behind the first request and the earlier handoff."""
        state, history, meter = self._state, self._state.history, self._state.meter
        stop = self._cut or (state.last_reply.start if state.last_reply else 0)
        stop = history.unbroken(range(stop, stop)).start
        cutter, room = state.cutter(state.window, state.fit, state.gauge.scale), min(self._room, state.room)
        first, old = history.roles.find(Role.USER, 0, stop), state.window.handoff
        if first < 0:
            return None
        requests = quotes_of(history, first)
        newest = max(Survey(history, stop).typed, default=first)
        if newest != first:
            requests += typed_in(history, newest)
        lines = [prompts().opening.trimmed]
        lines += (quote.clipped(cutter, room // 8).written(history) for quote in requests)
        lines += [tagged("handoff", escape(meter.abridged(old.text, most_for(Section.HANDOFF, room))))] if old else []
        opening = Opening(tagged("context_opening", "\n".join(lines)), 0, stop, ())
        size, start, cuts = meter.opening(history, opening), stop, tuple(cutter.cuts((), 0))
        while reply := history.unbroken_before(start):
            more_cuts = cutter.cuts(span := range(reply.start, start), room // 3)
            more = cutter.size(span, more_cuts)
            # The estimate of a history that the upstream has never counted gets a wide margin.
            if (
                size + more > room
                or self._space(_Place(state.layout(0), (size + more) * 9 // 8, stop), window) < needed
            ):
                break
            size, start, cuts = size + more, reply.start, more_cuts + cuts
        shown = Window(state.window.thread, start=start, opening=opening, cuts=cuts, signed_from=stop)
        return _Place(Layout(history, shown, stop, state.carried.developer), size, stop)


def after_bad_answer(attempt: Attempt, reply: Reply) -> Attempt | None:
    """None if another try would only cost as much again: the model has overrun more space and a shorter ask."""
    unclosed = _THINKING_BEGINS.match(reply.text) and not _THINKING_ENDS.search(reply.text)
    reasoned = any(item.reasoning for item in reply.items) or bool(reply.usage and reply.usage.reasoning)
    if unclosed or (reply.cut_off and (reasoned or not reply.text.strip())):
        return replace(attempt, reasons=True, less_reasoning=True)
    if reply.cut_off:
        return None if attempt.brief else replace(attempt, brief=True)
    return attempt


def after_refusal(attempt: Attempt, words: str, overflow: bool) -> Attempt:
    """`words` are the error's own."""
    if overflow:
        return replace(attempt, shrink=attempt.shrink + 1)
    if _MAX_TOKENS_NAMED.search(words):
        return replace(attempt, length=LengthField(min(attempt.length + 1, LengthField.NONE)))
    return replace(attempt, less_reasoning=False)


def _handoff_argument(arguments: str) -> str:
    text = (parse_arguments(arguments) or {}).get("handoff")
    return text.encode(errors="replace").decode().strip() if isinstance(text, str) else ""
