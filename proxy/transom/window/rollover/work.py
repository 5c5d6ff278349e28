"""What an opening says of the work so far: the working state and the notes."""

from collections.abc import Collection, Iterator
from itertools import islice, zip_longest
from typing import NamedTuple

from transom.history.clients import all_clients
from transom.history.history import History
from transom.history.items import Call, Result, unescaped
from transom.history.kinds import Kind, text_of, without_reminders
from transom.history.survey import MOST_CALLS_READ, Survey
from transom.history.targets import TARGET_CHARACTERS, one_short_line
from transom.history.traits import Traits
from transom.window.counting import Meter
from transom.window.cutter import Cutter
from transom.window.prompts import escape, prompts, tagged

FENCE_OVERHEAD = 12
_MOST_STATES_OF_A_TOOL = 40
_REJECTIONS = "rejections"
"""In place of a tool's name, so that all reasons for rejections take their turns as one tool."""


class CallAndResult(NamedTuple):
    call: Call
    called_at: int
    result: str
    answered_at: int | None
    failed: bool


class _State(NamedTuple):
    """One part of the working state. A skill that came in a user message has no tool."""

    at: int
    title: str
    whole: str
    tool: str = ""


def exchanges(history: History, survey: Survey, stop: int, names: Collection[str]) -> Iterator[CallAndResult]:
    """The calls of these tools before `stop`, newest first."""
    traits, wanted = survey.traits, survey.tools.intersection(names)
    if not wanted:
        return
    for at in reversed([at for at, one in enumerate(traits[:stop]) if not wanted.isdisjoint(one.tools)]):
        answers = _answers_to(history, traits, at)
        for call in reversed(history[at].calls):
            if call.name in wanted:
                found = answers.get(call.id)
                given = () if found is None else history[found].results
                result = next((one for one in given if one.call_id == call.id), Result(call.id, ""))
                yield CallAndResult(call, at, without_reminders(result.text), found, result.failed)


def _answers_to(history: History, traits: list[Traits], position: int) -> dict[str, int]:
    """Where the result of each call of this message's reply stands."""
    answers: dict[str, int] = {}
    at = history.reply_from(position).stop
    while at < len(traits) and traits[at].has_results:
        answers |= dict.fromkeys(traits[at].ended, at)
        at += 1
    return answers


def working_state(cutter: Cutter, survey: Survey, stop: int, keep_tools: list[str] | None, allowance: int) -> str:
    """Each part whole while there is space, smallest first, and else as one line with its id."""
    history, meter, known = cutter.history, cutter.meter, all_clients()
    traits = survey.traits
    names = (*known.state_tools, *known.keep_tools) if keep_tools is None else keep_tools
    parts: dict[object, _State] = {}
    for call, at, result, answered_at, failed in islice(
        exchanges(history, survey, len(traits), names), MOST_CALLS_READ
    ):
        called = history.id_of(at)
        answered = None if answered_at is None else history.id_of(answered_at)
        title = f"#{called} {_one_line(call)}" + ("" if answered is None else f" → #{answered}")
        whole = f"#{called} {call.name}({unescaped(call.arguments)})\n→ #{answered}: {result}"
        # A plan that was rejected stands beside the one before it, until a newer one is taken.
        key = (call.name, failed) if call.name in known.state_tools else (call.name, call.arguments)
        if (call.name, False) in parts:
            continue
        if key not in parts:
            parts[key] = _State(at, title, whole, call.name)
        elif answered_at and call.id in traits[answered_at].rejected:
            parts[at, call.id] = _State(at, title, f"{title}: {result}", _REJECTIONS)
    for part in islice(_rejections(history, survey, names), _MOST_STATES_OF_A_TOOL):
        parts[part] = part
    for at in reversed([at for at in survey.unusual if Kind.SKILL in traits[at].kinds]):
        skill = text_of(history[at], Kind.SKILL)
        title = " ".join(skill[:TARGET_CHARACTERS].split("\n\n")[0].split())
        parts.setdefault(title, _State(at, f"#{history.id_of(at)} {title}", f"#{history.id_of(at)} {skill}"))
    lines, left = dict[_State, str](), allowance - FENCE_OVERHEAD
    for part in _in_turns([part for part in parts.values() if part.at < stop]):
        line = prompts().not_shown.format(what=part.title)
        # A short part takes hardly more space than the line that would stand for it.
        line = part.whole if len(part.whole) <= len(line) * 3 // 2 else line
        if (size := meter.count(line) + 1) <= left:
            lines[part], left = line, left - size
    for part in sorted(lines, key=lambda part: len(part.whole)):
        if (
            len(part.whole) <= (left + allowance) * 8
            and (more := meter.constant(part.whole) - meter.count(lines[part])) <= left
        ):
            lines[part], left = part.whole, left - more
    return tagged("working_state", escape("\n".join(lines[part] for part in sorted(lines)))) if lines else ""


def _rejections(history: History, survey: Survey, kept: Collection[str]) -> Iterator[_State]:
    """The reasons that the user gave, newest first. They came in a result, so they stay data."""
    traits = survey.traits
    for at in reversed([at for at in survey.unusual if traits[at].rejected]):
        results = {one.call_id: without_reminders(one.text) for one in history[at].results}
        for called_at in history.reply_before(at) or ():
            for call in history[called_at].calls:
                if call.id in traits[at].rejected and call.name not in kept:
                    title = f"#{history.id_of(called_at)} {_one_line(call)} → #{history.id_of(at)}"
                    yield _State(called_at, title, f"{title}: {results[call.id]}", _REJECTIONS)


def _in_turns(parts: list[_State]) -> list[_State]:
    """The newest of each tool, then the next of each, so that many updates of a list cannot crowd out the plan."""
    by_tool: dict[str, list[_State]] = {}
    for part in sorted(parts, reverse=True):
        by_tool.setdefault(part.tool, []).append(part)
    return [part for turn in islice(zip_longest(*by_tool.values()), _MOST_STATES_OF_A_TOOL) for part in turn if part]


def notes(meter: Meter, written: dict[str, str], allowance: int) -> str:
    """In full while they fit, smallest first, and the others by name."""
    if not written or allowance <= FENCE_OVERHEAD:
        return ""
    allowance -= FENCE_OVERHEAD
    spare, whole = allowance - meter.count(meter.front(", ".join(written), allowance)), {}
    for name in sorted(written, key=lambda name: len(written[name])):
        if (spare := spare - meter.constant(written[name]) - FENCE_OVERHEAD) >= 0:
            whole[name] = tagged("note", escape(written[name]), f' name="{name}"')
    lines = [whole[name] for name in written if name in whole]
    if rest := [name for name in written if name not in whole]:
        lines.append(prompts().not_shown.format(what=meter.front(", ".join(rest), allowance)))
    return tagged("notes", "\n".join(lines))


def _one_line(call: Call) -> str:
    return f"{' '.join(call.name.split())} {one_short_line(call.arguments)}"
