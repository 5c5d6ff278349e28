"""The ledger: one line for each file or command that the tools touched, with its newest calls and their results."""

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import islice
from typing import NamedTuple

from transom.history.clients import any_of
from transom.history.items import Result
from transom.history.targets import target_of
from transom.history.traits import CallTraits, Traits
from transom.lru import Memo
from transom.window.cutter import Cutter
from transom.window.prompts import escape, prompts, tagged
from transom.window.rollover.work import FENCE_OVERHEAD, MOST_CALLS_READ

_TOOLS_IN_A_LINE = 2
_CHANGES = re.compile("edit|write|patch|replace", re.IGNORECASE)


class _Use(NamedTuple):
    call: CallTraits
    at: int
    number: int
    """Its place among the calls of its message."""
    answered_at: int | None


# An edit far back rewrites the opening, and seldom touches a call.
_written: Memo[tuple[int, int], str] = Memo(32)


class Ledger:
    """It reads only the messages of the lines that it shows."""

    def __init__(self, cutter: Cutter, traits: list[Traits], stop: int, earlier: "Ledger | None" = None) -> None:
        """What an `earlier` ledger with a later `stop` has found and written is not worked out again."""
        self._cutter = cutter
        self._traits = traits
        self._stop = stop
        self._earlier = earlier
        self._lines: dict[tuple[_Use, _Use], str] = earlier._lines if earlier else {}
        history = cutter.history
        used = [at for at, one in enumerate(traits[:stop]) if one.calls or one.ended]
        fingerprints = map(history.facts.fingerprints.__getitem__, used)
        self._source = hash((cutter.meter, *fingerprints, *map(history.id_of, used)))

    def text(self, allowance: int) -> str:
        key = self._source, allowance
        return _written.get(key) or _written.keep(key, self._write(allowance))

    @cached_property
    def _uses(self) -> list[_Use]:
        if self._earlier:
            return [use for use in self._earlier._uses if use.at < self._stop]
        return list(islice(_uses(self._traits, self._stop), MOST_CALLS_READ))

    @cached_property
    def _by_rank(self) -> list[list[_Use]]:
        """The uses of each target. A file that was changed outlasts those that were only read."""
        by_target: dict[int, list[_Use]] = {}
        for use in self._uses:
            by_target.setdefault(use.call.target, []).append(use)
        changed = {use.call.target for use in self._uses if _changes(use.call.name)}
        return [by_target[target] for target in sorted(by_target, key=lambda target: target not in changed)]

    def _write(self, allowance: int) -> str:
        left = allowance - 3 * FENCE_OVERHEAD
        shown = 0
        while shown < len(self._by_rank) and (left := left - self._cutter.meter.constant(self._line(shown)) - 1) >= 0:
            shown += 1
        in_order = sorted(range(shown), key=lambda rank: (self._by_rank[rank][0].at, self._by_rank[rank][0].number))
        lines = [self._line(rank) for rank in in_order]
        if (left_out := self._by_rank[shown:]) and allowance >= 3 * FENCE_OVERHEAD:
            last = self._cutter.history.id_of(max(uses[0].at for uses in left_out))
            lines.insert(0, prompts().ledger_gap.format(n=len(left_out), last=last))
        return tagged("ledger", escape("\n".join(lines))) if lines else ""

    def _line(self, rank: int) -> str:
        uses = self._by_rank[rank]
        key = uses[0], uses[-1]
        if key not in self._lines:
            newest_by_tool: dict[str, _Use] = {}
            for use in uses:
                newest_by_tool.setdefault(use.call.name, use)
            calls = map(self._call, reversed(list(newest_by_tool.values())[:_TOOLS_IN_A_LINE]))
            target = target_of(self._cutter.history[uses[0].at].calls[uses[0].number])
            self._lines[key] = f"{', '.join(calls)}: {target}"
        return self._lines[key]

    def _call(self, use: _Use) -> str:
        history = self._cutter.history
        called = f"{' '.join(use.call.name.split())} #{history.id_of(use.at)}"
        if use.answered_at is None:
            return f"{called} (no result yet)"
        results = (result for result in history.peek(use.answered_at).results if result.call_id == use.call.id)
        return f"{called} → #{history.id_of(use.answered_at)}{_outcome(next(results))}"


def _outcome(result: Result) -> str:
    """Only one API can mark a result as an error. On the others, a known client's wording is the only sign."""
    if any_of("refused_results").match(result.text):
        return " (refused)"
    if result.failed or any_of("failed_results").match(result.text):
        return " (failed)"
    if any_of("background_results").match(result.text):
        return " (went on in the background)"
    return ""


def _uses(traits: list[Traits], stop: int) -> Iterator[_Use]:
    """The calls before `stop`, newest first. Some servers repeat an id, so each result answers one call."""
    results: dict[str, list[int]] = {}
    for at in reversed(range(stop)):
        one = traits[at]
        for call_id in one.ended:
            results.setdefault(call_id, []).append(at)
        calls = one.calls
        for number in range(len(calls) - 1, -1, -1):
            answers = results.get(calls[number].id)
            yield _Use(calls[number], at, number, answers.pop(0) if answers else None)


@lru_cache(1000)
def _changes(tool: str) -> bool:
    return bool(_CHANGES.search(tool))
