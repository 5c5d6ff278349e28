"""A comparison as tables for a terminal."""

from collections import Counter
from collections.abc import Mapping
from itertools import groupby
from statistics import median_low

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from transom.history.steps import Usage
from transom.replay.costs import Comparison
from transom.replay.files.chat import Notes
from transom.replay.player import Played

_SCRIPTED = "The model is scripted, so this leaves out whatever a live model would re-read."
_FIGURES = "Input", "Cached", "Cost", "Gain", "Largest", "Too large"
_NAMED = 5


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
    table = _table(Column("Method", no_wrap=True), *_FIGURES)
    for name, requests in methods.items():
        table.add_row(
            name, *_figures(requests, comparison, name == "Transom"), style="bold" if name == "Transom" else ""
        )
    notes = _terms(comparison)
    if handoffs := comparison.handoffs:
        written = sum(handoffs, Usage()).completion
        notes.append(
            f"It includes {comparison.cost_of(handoffs):,} for the input of handoff rounds, and "
            f"{comparison.handoff_output:,} for the {written:,} tokens that they wrote."
        )
    if dollars := comparison.prices.dollars:
        notes.append(
            f"At list prices, that is ${dollars * comparison.transom_cost:,.2f} through Transom and "
            f"${dollars * comparison.cost_of(comparison.everything):,.2f} for sending everything."
        )
    notes.append(_SCRIPTED)
    return Group(_summary(comparison), "", table, "", Text("\n".join(notes), "dim"))


def budgets(comparisons: Mapping[str, Comparison]) -> Group:
    """A row for each work budget. It has only the columns that fit a terminal of 80."""
    first = next(iter(comparisons.values()))
    columns = "Limit", "Windows", "Turns", "Cut", "Cost", "Gain", "Too large"
    table = _table(Column("Work budget", no_wrap=True), *columns)
    _, _, price, gain, _, too_large = _figures(first.everything, first)
    table.add_row("Send everything", "", "", "", "", price, gain, too_large)
    for name, comparison in comparisons.items():
        turns = comparison.turns
        _, _, price, gain, _, too_large = _figures(comparison.transom, comparison, with_handoffs=True)
        each = median_low(Counter(turn.window for turn in turns).values())
        counts = comparison.limit, turns[-1].window, each, sum("cut" in turn.events for turn in turns)
        table.add_row(name, *(f"{count:,}" for count in counts), price, gain, too_large)
    terms = "Turns is the median in a window. Cut counts the turns with a cut."
    return Group(_conversation(first), "", table, "", Text("\n".join([terms, *_terms(first), _SCRIPTED]), "dim"))


def differences(notes: Notes, comparison: Comparison) -> list[str]:
    """How what was replayed differs from the file, and from what the client sent."""
    lines = [line for line in (notes.form and f"Read as {notes.form}.", notes.picked) if line]
    counts = {
        "Messages off the main branch, left out": notes.other_branches,
        "Compactions by the client, undone": notes.compactions,
        "Failed or aborted replies, left out": notes.failed_replies,
        "Calls with no result, answered as interrupted": notes.unanswered_calls,
        "Results with no call, left out": notes.stray_results,
        "Links to a message that is not in the file": notes.broken_links,
    }
    lines += [f"{what}: {count:,}." for what, count in counts.items() if count]
    if notes.unknown:
        kinds = [f"{kind!r:.40} ({count:,})" for kind, count in notes.unknown.items()]
        lines.append(f"Messages of an unknown kind, left out: {_some(kinds)}.")
    if notes.damaged_lines:
        lines.append(f"Lines that are unfinished or damaged, left out: {_some(list(map(str, notes.damaged_lines)))}.")
    if notes.lacks:
        lacks = " and ".join(filter(None, (", ".join(notes.lacks[:-1]), notes.lacks[-1])))
        lines.append(f"The file lacks {lacks}, so real requests may have been larger.")
        if notes.first_prompt > (ours := comparison.everything[0].prompt):
            lines.append(f"The provider counted {notes.first_prompt:,} tokens in the first, and this replay {ours:,}.")
    return lines + notes.remarks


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
    turns = comparison.turns
    events = Counter(event for turn in turns for event in turn.events)
    events["handoff round"] = len(comparison.handoffs)
    return (
        f"{_conversation(comparison)} Limit: {comparison.limit:,}.\n"
        f"Windows: {turns[-1].window:,}. "
        f"Events: {', '.join(f'{event} {number:,}' for event, number in sorted(events.items()) if number) or 'none'}."
    )


def _conversation(comparison: Comparison) -> str:
    window = comparison.context_window
    return (
        f"Turns: {len(comparison.turns):,}. History: {comparison.everything[-1].prompt:,} tokens. "
        f"Context window: {f'{window:,}' if window else 'unknown'}."
    )


def _terms(comparison: Comparison) -> list[str]:
    prices = comparison.prices
    source = "These are the model's list prices." if prices.dollars else "The model has no listed price."
    lines = [
        f"Cost counts an input token {prices.rates.read:g} when read from the cache and {prices.uncached(0):g} "
        f"otherwise, and an output token {prices.rates.output:g}. {source}"
    ]
    lines += [f"Prices rise above a prompt of {size:,} tokens." for size, _ in prices.rises[:1]]
    if comparison.pauses is None:
        return [*lines, "The conversation has no timestamps, so the cache never expires."]
    lasts = f"The cache lasts {comparison.cache_seconds:,.0f} seconds."
    return [*lines, f"{lasts} Pauses that are longer: {comparison.pauses:,}."]


def _figures(
    requests: list[Usage], comparison: Comparison, with_handoffs: bool = False
) -> tuple[str, str, str, str, str, str]:
    total, window = sum(requests, Usage()), comparison.context_window
    cost = comparison.transom_cost if with_handoffs else comparison.cost_of(requests)
    return (
        f"{total.prompt:,}",
        f"{total.cached / total.prompt:.1%}",
        f"{cost:,}",
        f"{comparison.cost_of(comparison.everything) / cost:.2f}x",
        f"{max(request.prompt for request in requests):,}",
        str(sum(request.prompt > window for request in requests)) if window else "?",
    )


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)


def _table(*columns: str | Column) -> Table:
    numeric = (Column(one, justify="right", no_wrap=True) if isinstance(one, str) else one for one in columns)
    return Table(*numeric, box=None, pad_edge=False, header_style="dim")
