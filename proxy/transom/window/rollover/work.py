"""What an opening says of the work so far: the working state, the notes and the ledger."""

import re
from collections.abc import Callable, Collection, Iterator
from itertools import islice, zip_longest
from typing import NamedTuple

from transom.history.clients import all_clients
from transom.history.history import History
from transom.history.items import Call, Result, unescaped
from transom.history.kinds import Kind, Traits, text_of
from transom.window.counting import Meter
from transom.window.cutter import Cutter
from transom.window.cutting import parse_arguments
from transom.window.prompts import escape, prompts, tagged

FENCE_OVERHEAD = 12
_MOST_CALLS_READ = 2000
_MOST_STATES_OF_A_TOOL = 40
_TARGET_CHARACTERS = 200
_IDS_IN_A_LINE = 2
_REJECTIONS = "rejections"
"""In place of a tool's name, so that all reasons for rejections take their turns as one tool."""
_CHANGES = re.compile("edit|write|patch|replace", re.IGNORECASE)
# The arguments that say what a call touched, best first.
_TARGETS = ("file_path", "filePath", "absolute_path", "path", "filename", "file", "url", "command", "cmd")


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


def exchanges(
    history: History, traits: list[Traits], stop: int, names: Collection[str] | None = None
) -> Iterator[CallAndResult]:
    """The calls before `stop`, newest first. `names` narrows them to those tools."""
    index, answered = stop, stop
    results: dict[str, int] = {}
    while (index := history.facts.calling.rfind(1, 0, index)) >= 0:
        if names is not None and traits[index].tools.isdisjoint(names):
            continue
        if index < answered and (reply := history.reply_before(index + 1)):
            answered, at, results = reply.start, reply.stop, {}
            while at < len(traits) and traits[at].has_results:
                results |= dict.fromkeys(traits[at].ended, at)
                at += 1
        for call in reversed(history[index].calls):
            if names is None or call.name in names:
                found = results.get(call.id)
                given = () if found is None or names is None else history[found].results
                result = next((one for one in given if one.call_id == call.id), Result(call.id, ""))
                yield CallAndResult(call, index, result.text, found, result.failed)


def working_state(cutter: Cutter, traits: list[Traits], stop: int, keep_tools: list[str] | None, allowance: int) -> str:
    """Each part whole while there is space, smallest first, and else as one line with its id."""
    history, meter, known = cutter.history, cutter.meter, all_clients()
    names = (*known.state_tools, *known.keep_tools) if keep_tools is None else keep_tools
    parts: dict[object, _State] = {}
    for call, at, result, answered_at, failed in islice(
        exchanges(history, traits, len(traits), names), _MOST_CALLS_READ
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
    for part in islice(_rejections(history, traits, names), _MOST_STATES_OF_A_TOOL):
        parts[part] = part
    for at in reversed([at for at, one in enumerate(traits) if Kind.SKILL in one.kinds]):
        skill = text_of(history[at], Kind.SKILL)
        title = " ".join(skill[:_TARGET_CHARACTERS].split("\n\n")[0].split())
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


def _rejections(history: History, traits: list[Traits], kept: Collection[str]) -> Iterator[_State]:
    """The reasons that the user gave, newest first. They came in a result, so they stay data."""
    for at in reversed([at for at, one in enumerate(traits) if one.rejected]):
        results = {one.call_id: one.text for one in history[at].results}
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


class Ledger:
    """One line for each file or command that the tools touched, with its newest calls and their results."""

    def __init__(self, cutter: Cutter, traits: list[Traits], stop: int) -> None:
        self._meter, touched = cutter.meter, dict[str, list[CallAndResult]]()
        for one in islice(exchanges(cutter.history, traits, stop), _MOST_CALLS_READ):
            touched.setdefault(_target(one.call), []).append(one)
        id_of = cutter.history.id_of
        lines = [(id_of(calls[0].called_at), _ledger_line(target, calls, id_of)) for target, calls in touched.items()]
        changed = [any(_CHANGES.search(one.call.name) for one in calls) for calls in touched.values()]
        # A file that was changed outlasts those that were only read.
        self._order = sorted(range(len(lines)), key=lambda at: not changed[at])
        self._newest, self._lines = [lines[at][0] for at in self._order], [lines[at][1] for at in self._order]

    def text(self, allowance: int) -> str:
        left, shown = allowance - 3 * FENCE_OVERHEAD, 0
        while shown < len(self._lines) and (left := left - self._meter.constant(self._lines[shown]) - 1) >= 0:
            shown += 1
        lines = [self._lines[n] for n in sorted(range(shown), key=self._order.__getitem__, reverse=True)]
        if shown < len(self._lines) and allowance >= 3 * FENCE_OVERHEAD:
            lines.insert(0, prompts().ledger_gap.format(n=len(self._lines) - shown, last=max(self._newest[shown:])))
        return tagged("ledger", escape("\n".join(lines))) if lines else ""


def _ledger_line(target: str, calls: list[CallAndResult], id_of: Callable[[int], int]) -> str:
    newest: dict[str, CallAndResult] = {}
    for one in calls:
        newest.setdefault(one.call.name, one)
    ids = []
    for name, one in reversed(list(newest.items())[:_IDS_IN_A_LINE]):
        result = "" if one.answered_at is None else f" → #{id_of(one.answered_at)}"
        ids.append(f"{' '.join(name.split())} #{id_of(one.called_at)}{result}")
    return f"{', '.join(ids)}: {target}"


def _target(call: Call) -> str:
    given = parse_arguments(call.arguments) or {}
    named = next((given[name] for name in _TARGETS if given.get(name)), None)
    if named and isinstance(pattern := given.get("pattern") or given.get("query"), str):
        named = f"{pattern} in {named}"
    text = " ".join(map(str, named)) if isinstance(named, list) else named if isinstance(named, str) else call.arguments
    return _shortened(text.encode(errors="replace").decode())


def _one_line(call: Call) -> str:
    return f"{' '.join(call.name.split())} {_shortened(call.arguments)}"


def _shortened(text: str) -> str:
    """A command often begins with a `cd`, so its end says more than its middle."""
    half = _TARGET_CHARACTERS // 2
    return " ".join((text if len(text) <= 2 * half else f"{text[:half]} … {text[-half:]}").split())
