"""Markdown tables, with each target beside its figure."""

import math
from statistics import median


def percentile(values, share):
    return sorted(values)[math.ceil(len(values) * share) - 1]


def figure(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def spread(values):
    return f"{figure(median(values))} / {figure(percentile(values, 0.99))} ({len(values):,})"


def at_most(value, target, unit="×"):
    return f"{figure(value)}{unit} (≤ {target:g}: {'met' if value <= target else '**missed**'})"


def at_least(value, target):
    return f"{figure(value)}× (≥ {target:g}: {'met' if value >= target else '**missed**'})"


class Table:
    """Prints each row as it comes. The first row's keys are the columns."""

    def __init__(self, title, caption):
        print(f"\n## {title}\n\n{caption}\n", flush=True)
        self._columns = None

    def row(self, cells):
        if not self._columns:
            self._columns = list(cells)
            print(f"| {' | '.join(cells)} |\n|{'---|' * len(cells)}")
        values = (cells.get(column, "") for column in self._columns)
        print(f"| {' | '.join(figure(v) if isinstance(v, float) else str(v) for v in values)} |", flush=True)
