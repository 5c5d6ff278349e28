"""A comparison as tables for a terminal."""

from collections import Counter
from itertools import groupby

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from transom.cost import CACHE_READ, CACHE_WRITE, cost
from transom.history.steps import Usage
from transom.replay.costs import Comparison
from transom.replay.player import Played


def windows(comparison: Comparison) -> Table:
    table = _table("Window", "Turns", "Opened at", "Peak", Column("Events, by turn"))
    for window, group in groupby(enumerate(comparison.turns, 1), lambda pair: pair[1].window):
        numbers, turns = zip(*group, strict=True)
        when: dict[str, list[int]] = {}
        for number, turn in zip(numbers, turns, strict=True):
            for event in turn.events:
                when.setdefault(event, []).append(number)
        events = ", ".join(f"{event} {at[0]}" + f" (+{len(at) - 1})" * (len(at) > 1) for event, at in when.items())
        peak = max(turn.seen for turn in turns)
        table.add_row(str(window), f"{numbers[0]}-{numbers[-1]}", f"{turns[0].seen:,}", f"{peak:,}", events)
    return table


def totals(comparison: Comparison) -> Group:
    methods = {
        "Send everything": comparison.everything,
        "Sliding window": comparison.sliding,
        "Transom": comparison.transom,
    }
    window, whole = comparison.context_window, cost(sum(comparison.everything, Usage()))
    table = _table(Column("Method", no_wrap=True), "Input", "Cached", "Cost", "Gain", "Largest", "Too large")
    for name, requests in methods.items():
        total = sum(requests, Usage())
        table.add_row(
            name,
            f"{total.prompt:,}",
            f"{total.cached / total.prompt:.1%}",
            f"{cost(total):,}",
            f"{whole / cost(total):.2f}x",
            f"{max(request.prompt for request in requests):,}",
            str(sum(request.prompt > window for request in requests)) if window else "?",
            style="bold" if name == "Transom" else "",
        )
    notes = [f"Cost counts an input token {CACHE_READ} when read from the cache, and {CACHE_WRITE} when written."]
    if handoffs := comparison.handoffs:
        total = sum(handoffs, Usage())
        notes.append(f"It includes {cost(total):,} for handoff rounds, which also wrote {total.completion:,} tokens.")
    notes.append("The model is scripted, so this leaves out whatever a live model would re-read.")
    return Group(_summary(comparison), "", table, "", Text("\n".join(notes), "dim"))


def rollover(turns: list[Played]) -> str:
    """How the last of these turns came to open its window."""
    turn = turns[-1]
    last, who = turn.counted[0], "Transom asks for a handoff"
    if last is turn.answered:
        last, who = next(one for old in turns[::-1] for one in old.counted[::-1] if one.handoff), f"{who} ahead of time"
    elif not last.handoff:
        who = "the model hands off"
    return f"At {last.usage.prompt:,} tokens {who}. Window {turn.window} opens at {turn.seen:,}."


def _summary(comparison: Comparison) -> str:
    turns, window = comparison.turns, comparison.context_window
    events = Counter(event for turn in turns for event in turn.events)
    events["handoff round"] = len(comparison.handoffs)
    return (
        f"Turns: {len(turns):,}. History: {comparison.everything[-1].prompt:,} tokens. "
        f"Context window: {f'{window:,}' if window else 'unknown'}. Limit: {comparison.limit:,}.\n"
        f"Windows: {turns[-1].window:,}. "
        f"Events: {', '.join(f'{event} {number:,}' for event, number in sorted(events.items()) if number) or 'none'}."
    )


def _table(*columns: str | Column) -> Table:
    numeric = (Column(one, justify="right", no_wrap=True) if isinstance(one, str) else one for one in columns)
    return Table(*numeric, box=None, pad_edge=False, header_style="dim")
