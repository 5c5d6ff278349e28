"""The commands that need no key and no model."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from transom.cli.options import ConfigFile, ContextWindow, WorkBudget, settings_from
from transom.errors import SetupError

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

    from transom.replay.costs import Comparison

Svg = Annotated[Path | None, Option(metavar="FILE", help="Draw tokens against turns into this file.")]

_DEMO_PAUSE_SECONDS = 0.04


def replay(
    file: Annotated[Path, Argument(metavar="FILE", help="A messages array, a request body, or JSON Lines.")],
    context_window: ContextWindow = None,
    work_budget: WorkBudget = None,
    config: ConfigFile = None,
    model: Annotated[str | None, Option(metavar="NAME", help="The model. Default: the one in the file.")] = None,
    show: Annotated[
        int | None, Option(metavar="TURN", min=1, help="Print only the request that the model sees in this turn.")
    ] = None,
    svg: Svg = None,
) -> None:
    """Run a saved conversation through Transom, with no key and no network, and compare its cost."""
    import asyncio

    from msgspec.json import format as indented
    from rich.console import Console

    from transom.replay import report
    from transom.replay.recording import read_recording
    from transom.replay.run import run_replay

    settings = settings_from(config, context_window=context_window, work_budget=work_budget)
    recording = read_recording(file, model)
    turns = show or len(recording.replies)
    if turns > len(recording.replies):
        raise SetupError(f"--show: {file} ends with turn {len(recording.replies)}.")
    with _progress(Console(stderr=True)) as progress:
        task = progress.add_task("Replaying", total=turns)
        comparison, request = asyncio.run(run_replay(recording, settings, turns, lambda: progress.advance(task)))
    if show:
        sys.stdout.buffer.write(indented(request) + b"\n")
    else:
        tables = report.windows_table(comparison), report.summary(comparison), report.costs_table(comparison)
        Console(highlight=False).print(*tables)
    _save(comparison, svg)


def demo(
    keep: Annotated[bool, Option("--keep", help="Stay up afterwards, so that you can open the dashboard.")] = False,
    port: Annotated[int, Option(min=0, max=65535, show_default=False, help="Default: any free port.")] = 0,
    svg: Svg = None,
) -> None:
    """Watch a long conversation cross several windows, through the real proxy and a scripted model."""
    import asyncio

    from rich.console import Console

    from transom.replay import report
    from transom.replay.demo import CONTEXT_WINDOW, Demo
    from transom.replay.story import QUESTION

    async def main() -> None:
        console, show = Console(highlight=False), Demo()
        async with show.serving(port):
            console.print(f"Transom is on {show.url}, before a scripted model with a {CONTEXT_WINDOW:,}-token window.")
            console.print(f"\n[bold]User:[/] {show.recording.messages[1]['content']}\n")
            with _progress(console) as progress:
                task, seen = progress.add_task("Talking", total=len(show.recording.replies)), 0
                async for turn in show.talk():
                    if "rollover" in turn.events:
                        who = "Transom asks for a handoff" if turn.heard[0].handoff else "the model hands off"
                        console.print(
                            f"  Message {turn.at:>3}: at {seen:,} tokens {who}. "
                            f"[blue]Window {turn.window}[/] opens at {turn.seen:,}."
                        )
                    seen = turn.seen
                    progress.advance(task)
                    await asyncio.sleep(_DEMO_PAUSE_SECONDS if console.is_terminal else 0)
            console.print(f"\n[bold]User:[/] {QUESTION}")
            console.print("[dim]  That left the window long ago, so the model searches with context_history.")
            console.print(f"[bold]Model:[/] {show.answer}\n")
            comparison = show.comparison()
            console.print(report.summary(comparison), report.costs_table(comparison))
            _save(comparison, svg)
            if keep:
                console.print(f"\nThe dashboard is at {show.url}/ui. Press Ctrl+C to stop.")
                await asyncio.Event().wait()
            console.print("\nTo see this in the dashboard, run: transom demo --keep")

    with suppress(KeyboardInterrupt):
        asyncio.run(main())


def _progress(console: "Console") -> "Progress":
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def _save(comparison: "Comparison", file: Path | None) -> None:
    from transom.replay.figure import draw

    try:
        if file:
            file.write_text(draw(comparison), encoding="utf-8")
    except OSError as error:
        raise SetupError(f"--svg: cannot write {file}: {error.strerror}.") from None
