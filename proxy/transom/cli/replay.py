"""The commands that need no key and no model."""

import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from transom.cli.options import ConfigFile, ContextWindow, WorkBudget, settings_from
from transom.cli.terminal import open_console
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

    from transom.replay import report
    from transom.replay.recording import read_recording
    from transom.replay.run import run_replay

    settings = settings_from(config, context_window=context_window, work_budget=work_budget)
    recording = read_recording(file, model)
    turns = show or len(recording.replies)
    if turns > len(recording.replies):
        raise SetupError(f"--show: {file} ends with turn {len(recording.replies)}.")
    with _progress(open_console(stderr=True)) as progress:
        task = progress.add_task("Replaying", total=turns)
        comparison, request = asyncio.run(run_replay(recording, settings, turns, lambda: progress.advance(task)))
    if show:
        sys.stdout.buffer.write(indented(request) + b"\n")
    else:
        open_console().print(report.windows(comparison), "", report.totals(comparison))
    _save(comparison, svg)


def demo(
    keep: Annotated[bool, Option("--keep", help="Stay up afterwards, so that you can open the dashboard.")] = False,
    port: Annotated[int, Option(min=0, max=65535, show_default=False, help="Default: any free port.")] = 0,
    svg: Svg = None,
) -> None:
    """Watch a long conversation cross several windows, through the real proxy and a scripted model."""
    import asyncio

    with suppress(KeyboardInterrupt):
        asyncio.run(_demo(keep, port, svg))


async def _demo(keep: bool, port: int, svg: Path | None) -> None:
    import asyncio

    from transom.replay import report
    from transom.replay.demo import CONTEXT_WINDOW, Demo

    console, run = open_console(), Demo()
    messages = run.recording.messages
    async with run.serving(port):
        console.print(f"Transom is on {run.url}. Its model is scripted, with a window of {CONTEXT_WINDOW:,} tokens.")
        console.print(f"\nUser: {messages[1]['content']}\n", style="bold")
        with _progress(console) as progress:
            task = progress.add_task("Talking", total=len(run.recording.replies))
            async for turn in run.talk():
                if "rollover" in turn.events:
                    console.print(f"  {run.describe_rollover()}", style="blue")
                progress.advance(task)
                await asyncio.sleep(_DEMO_PAUSE_SECONDS if console.is_terminal else 0)
        console.print(f"\nUser: {messages[-1]['content']}", style="bold")
        console.print("  That left the window long ago, so the model searches with context_history.", style="blue")
        console.print(f"Model: {run.answer}\n", style="bold")
        comparison = run.comparison()
        console.print(report.totals(comparison))
        _save(comparison, svg)
        if keep:
            stopped, loop = asyncio.Event(), asyncio.get_running_loop()
            signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(stopped.set))
            console.print(f"\nThe dashboard is at {run.dashboard}\nPress Ctrl+C to stop.", soft_wrap=True)
            await stopped.wait()
        else:
            console.print("\nTo see this in the dashboard, add --keep (make demo ARGS=--keep).")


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
