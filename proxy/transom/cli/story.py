"""A conversation's steps, as `transom show` tells them."""

import time
from collections.abc import Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from transom.cli.terminal import counted, plain, table
from transom.cost import total
from transom.history.steps import Cut, Quirk, Step, Turn, Window
from transom.overview.lines import Line
from transom.overview.status import verdict
from transom.overview.story import what_stays
from transom.store.queries import Tallies
from transom.store.rows import Conversation, Incidents

Addition = tuple[str, str]
"""What it is, and its text."""

_UNRECOGNISED = (
    "The proof `unknown` means that the history had replies, but too few that this tenant was given: the client "
    "began elsewhere, changed its key or rewrote the replies. A session header (x-transom-session) needs only one."
)


_MOST_INCIDENTS = 10
_KINDS = {"failed": "failed", "unmanaged": "unmanaged", "handoff": "handoff failed"}


def listing(lines: list[Line], tallies: dict[str, Tallies]) -> Table:
    columns = ["id", "tenant", "model", "last seen", "requests", "window", "used", "limit", "beside it", "cost"]
    return table(
        columns,
        [
            [
                *(one.id, one.tenant, one.model, _time(one.seen), one.requests, one.windows, one.used, one.token_limit),
                *(" ".join(side.id[:8] for side in sides[:3]) + " …" * (len(sides) > 3), _verdict(tallies[one.id])),
            ]
            for one, sides in lines
        ],
    )


def tell_incidents(console: Console, incidents: list[Incidents]) -> None:
    rows: list[list[str | int | None]] = [
        [_time(seen), times, _KINDS[one.kind], one.tenant, one.model, one.cause]
        for one, seen, times in incidents[:_MOST_INCIDENTS]
    ]
    if rows:
        console.print(f"\nFailed and unmanaged, the newest {len(rows)} of {len(incidents)}", style="bold")
        console.print(table(["last seen", "times", "what", "tenant", "model", "cause"], rows))


def tell(console: Console, conversation: Conversation, tallies: Tallies, steps: list[Step]) -> None:
    console.print(f"Conversation {conversation.id}", style="bold")
    console.print(plain(f"Tenant {conversation.tenant}, model {conversation.model}, {conversation.api} API"))
    span = f"{_time(conversation.started)} to {_time(conversation.seen)}"
    console.print(f"{counted(conversation.requests, 'request')}, {span}")
    tally = total(list(tallies.values()))
    cached = f"{conversation.cached:,} of those cached"
    cached = "cache figures not reported" if tally.requests and not tally.with_cache_figures else cached
    console.print(f"Tokens: {conversation.received:,} received, {conversation.forwarded:,} forwarded, {cached}")
    figures = (
        f"{tally.through_transom:,} against {tally.sending_everything:,} for sending everything ({verdict(tally)})"
    )
    part = f", over the last {counted(tally.requests, 'request')}" * (tally.requests < conversation.requests)
    console.print(f"Cache-weighted cost: {figures + part if tally.requests else 'not recorded'}")
    if any(step.reading.proof == "unknown" for step in steps):
        console.print(_UNRECOGNISED, style="yellow")
    numbers = {step.id: number for number, step in enumerate(steps, 1)}
    windows: dict[int, list[Step]] = {}
    for step in steps:
        windows.setdefault(step.reading.window, []).append(step)
    for number, own in sorted(windows.items()):
        console.print(f"\nWindow {number}", style="bold")
        columns = ["step", "after", "messages", "proof", "used", "limit", "calls", "events"]
        console.print(table(columns, [_row(step, numbers) for step in own]))
        for remark in _remarks(own, windows.get(number + 1, [])):
            console.print(plain(remark), style="yellow")
        standing: set[Addition] = set()
        for step in own:
            # A window that was written again repeats what it had.
            fresh = [addition for addition in _in_window(step.window) if addition not in standing]
            standing.update(fresh)
            for label, text in (*fresh, *_in_turn(step.turn)):
                console.print(f"\nStep {numbers[step.id]}: {plain(label)}", style="cyan")
                for line in plain(text, lines=True).splitlines():
                    console.print(Text.assemble(("  | ", "dim"), line), soft_wrap=True)


def _row(step: Step, numbers: dict[int, int]) -> list[str | int | None]:
    how = step.reading
    causes = any(event.startswith("rollover:") for event in how.events)
    events = ", ".join(event for event in how.events if event != "rollover" or not causes)
    after = str(numbers.get(step.parent, "-"))
    return [numbers[step.id], after, step.lineage.at, how.proof, how.used, how.limit, how.calls, events]


def _remarks(steps: list[Step], following: list[Step]) -> Iterator[str]:
    last = steps[-1]
    if last.quirks:
        yield f"The upstream refused a request, and these forms are used since: {', '.join(last.quirks)}."
    if last.ceiling:
        yield f"An overflow named no limit, so the model's window is taken to be {last.ceiling:,} tokens."
    if any("reminder" in step.reading.events for step in steps):
        return
    doctor = f"`transom doctor --model {last.model}`"
    engaged = any(step.window and step.window.tools for step in steps)
    opener = following[0].reading.events if following else ()
    cause = next((event.removeprefix("rollover:") for event in opener if event.startswith("rollover:")), None)
    if last.reading.quiet_because:
        yield f"No reminder: the window is quiet, as {last.reading.quiet_because}."
    elif last.reading.untouched_because and Quirk.NO_TOOLS not in last.quirks:
        yield f"No reminder: this window went untouched, as {last.reading.untouched_because}."
    elif last.reading.limit is None:
        yield (
            "No reminder: the limit is unknown, as no window is known for the model. "
            f"{doctor} says where it looked; --context-window sets one."
        )
    elif Quirk.NO_TOOLS in last.quirks:
        yield "No reminder: the upstream refused Transom's tools, and a window without tools has no fragments."
    elif not engaged or "untouched" in last.reading.events:
        yield (
            "No reminder: this window went untouched. That follows from tools = false, from engage = when_needed, "
            f"or from a request that cannot take tools. {doctor} checks the settings."
        )
    elif "reminder" in opener:
        yield "Its reminder came in the request that also opened the next window."
    elif cause == "limit":
        yield "No reminder: one exchange took the window from under the threshold to past its limit."
    elif cause:
        yield f"No reminder: the window closed before the threshold (rollover: {cause})."
    else:
        yield (
            f"No reminder yet: {max(0, last.reading.limit - last.reading.used):,} tokens remain, and no request has "
            f"begun under the threshold, which {doctor} shows."
        )


def _in_window(window: Window | None) -> Iterator[Addition]:
    if window is None:
        return
    if window.tools:
        yield "tools", ", ".join(window.tools)
    if window.tools:
        yield "guidance and identity", f"{window.preamble}\n{window.identity}".strip()
    if window.opening:
        yield f"opening, with the tail from message #{window.start}", window.opening.text
    yield from map(_cut, window.cuts)


def _in_turn(turn: Turn | None) -> Iterator[Addition]:
    if turn is None:
        return
    yield from map(_cut, turn.cuts)
    yield from (("fragment", text) for text in turn.fragments)
    for answer in filter(None, (*turn.rounds, turn.reply)):
        for call, result in zip(answer.calls, answer.results, strict=True):
            if result is not None:
                yield "hidden call", f"{call.name}({call.arguments})\n{result}"
        yield from (("fragment", text) for text in answer.fragments)
    yield from ((f"{'added to the ' if note.append else ''}note {note.name}", note.text) for note in turn.notes)
    if turn.handoff:
        yield "handoff", turn.handoff.text


def _cut(cut: Cut) -> Addition:
    return f"cut in message #{cut.index}", "\n".join(what_stays(cut))


def _verdict(tallies: Tallies) -> str:
    return verdict(total(list(tallies.values())))


def _time(seconds: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
