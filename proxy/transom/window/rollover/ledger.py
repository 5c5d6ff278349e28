"""The ledger: one line for each file or command that the tools touched, with its newest calls and their results."""

import re
from bisect import bisect_right

from transom.history.history import History
from transom.history.survey import Survey, Use
from transom.history.targets import TARGET_CHARACTERS, target_of
from transom.window.cutter import Cutter
from transom.window.prompts import escape, prompts, tagged
from transom.window.rollover.work import FENCE_OVERHEAD

_TOOLS_IN_A_LINE = 2
_CHANGES = re.compile("edit|write|patch|replace", re.IGNORECASE)


class Ledger:
    """It reads only the calls of the lines that it shows."""

    def __init__(self, cutter: Cutter, survey: Survey, stop: int) -> None:
        self._cutter = cutter
        self._traits = survey.traits
        self._by_rank = _by_rank(survey, stop)
        self._lines: list[str] = []
        """Those of the first ranks, as far as they have been needed."""
        self._totals = [0]
        """`_totals[n]` is the tokens of the first `n` lines."""

    def text(self, allowance: int) -> str:
        shown = self._fitting(allowance - 3 * FENCE_OVERHEAD)
        places = [(uses[0].at, uses[0].call.number) for uses in self._by_rank[:shown]]
        lines = [self._lines[rank] for rank in sorted(range(shown), key=places.__getitem__)]
        if (left_out := self._by_rank[shown:]) and allowance >= 3 * FENCE_OVERHEAD:
            last = self._cutter.history.id_of(max([uses[0].at for uses in left_out]))
            lines.insert(0, prompts().ledger_gap.format(n=len(left_out), last=last))
        return tagged("ledger", escape("\n".join(lines))) if lines else ""

    def _fitting(self, allowance: int) -> int:
        """How many lines have space."""
        lines, totals = self._lines, self._totals
        while totals[-1] <= allowance and len(lines) < len(self._by_rank):
            lines.append(self._line(self._by_rank[len(lines)]))
            totals.append(totals[-1] + self._cutter.meter.constant(lines[-1]) + 1)
        return max(0, bisect_right(totals, allowance) - 1)

    def _line(self, uses: list[Use]) -> str:
        newest_by_tool: dict[str, Use] = {}
        for use in uses:
            newest_by_tool.setdefault(use.call.name, use)
        calls = map(self._call, reversed(list(newest_by_tool.values())[:_TOOLS_IN_A_LINE]))
        targets = self._cutter.history.derived(_targets, uses[0].at, TARGET_CHARACTERS)
        return f"{', '.join(calls)}: {targets[uses[0].call.number]}"

    def _call(self, use: Use) -> str:
        id_of = self._cutter.history.id_of
        called = f"{' '.join(use.call.name.split())} #{id_of(use.at)}"
        if use.answered_at is None:
            return f"{called} (no result yet)"
        outcomes = self._traits[use.answered_at].outcomes
        outcome = outcomes and outcomes[use.call.id]
        return f"{called} → #{id_of(use.answered_at)}" + (f" ({outcome})" if outcome else "")


def _targets(history: History, at: int) -> list[str]:
    return [target_of(call) for call in history.peek(at).calls]


def _by_rank(survey: Survey, stop: int) -> list[list[Use]]:
    """The uses of each target before `stop`. A file that was changed outlasts those that were only read."""
    changing = set(filter(_CHANGES.search, survey.tools))
    by_target: dict[int, list[Use]] = {}
    changed: set[int] = set()
    for use in survey.uses:
        if use.at < stop:
            by_target.setdefault(use.call.target, []).append(use)
            if use.call.name in changing:
                changed.add(use.call.target)
    return [by_target[target] for target in sorted(by_target, key=changed.__contains__, reverse=True)]
