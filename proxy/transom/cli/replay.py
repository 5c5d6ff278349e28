"""The commands that need no key and no model."""

import re
import signal
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from transom.cli.options import ConfigFile, ContextWindow, IdleRollover, settings_from
from transom.cli.terminal import counted, open_console, plain
from transom.errors import SetupError

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

    from transom.replay.costs import Comparison
    from transom.replay.files.chat import Chat

Svg = Annotated[Path | None, Option(metavar="FILE", help="Draw a chart of each turn's tokens into this file.")]

_DEMO_PAUSE_SECONDS = 0.04
# The comma in 32,000 is not one.
_BETWEEN_BUDGETS = re.compile(r"(?<!\d),|,(?!\d{3}(?:,|$))")


def replay(
    file: Annotated[
        Path,
        Argument(
            metavar="FILE", help="An agent's session, a chat app's export, or a JSON file of messages or requests."
        ),
    ],
    chat: Annotated[
        str | None,
        Option(
            metavar="WHICH",
            help="The chat to replay, by its number, id or title. Without it, a file's chats are listed.",
        ),
    ] = None,
    context_window: ContextWindow = None,
    work_budget: Annotated[
        list[str] | None, Option(metavar="N,...", help="One work budget, or several to compare: 16k,32k,none.")
    ] = None,
    idle_rollover: IdleRollover = None,
    config: ConfigFile = None,
    model: Annotated[str | None, Option(metavar="NAME", help="The model. Default: the one in the file.")] = None,
    show: Annotated[
        int | None, Option(metavar="TURN", min=1, help="Print only the request that the model sees in this turn.")
    ] = None,
    svg: Svg = None,
) -> None:
    """Show what a saved conversation would have cost with Transom. This needs no key and no network."""
    import asyncio

    from msgspec.json import format as indented

    from transom.replay import report
    from transom.replay.run import run_replay

    names = [name.strip() for value in work_budget or () for name in _BETWEEN_BUDGETS.split(value)]
    read = partial(settings_from, config, context_window=context_window, idle_rollover=idle_rollover)
    budgets = {name: read(work_budget=name) for name in names or [None]}
    if len(budgets) > 1 and (show or svg):
        raise SetupError(f"{'--show' if show else '--svg'}: give one work budget.")
    recording, notes = _pick(file, chat, model)
    turns = show or len(recording.replies)
    if turns > len(recording.replies):
        raise SetupError(f"--show: {file} ends with turn {len(recording.replies)}.")
    comparisons = {}
    with _progress(open_console(stderr=True)) as progress:
        task = progress.add_task("Replaying", total=turns * len(budgets))
        for name, settings in budgets.items():
            comparison, request = asyncio.run(run_replay(recording, settings, turns, lambda: progress.advance(task)))
            comparisons[name or ""] = comparison
    console = open_console(stderr=bool(show))
    if show:
        sys.stdout.buffer.write(indented(request) + b"\n")
    elif len(budgets) > 1:
        console.print(report.budgets(comparisons))
    else:
        console.print(report.windows(comparison), "", report.totals(comparison))
    if lines := report.differences(notes, comparison):
        console.print("", *map(plain, lines), sep="\n", soft_wrap=True)
    _save(comparison, svg)


def demo(
    keep: Annotated[bool, Option("--keep", help="Stay up afterwards, so that you can open the dashboard.")] = False,
    port: Annotated[
        int, Option(min=0, max=65535, show_default=False, help="The port to listen on. Default: any free port.")
    ] = 0,
    svg: Svg = None,
) -> None:
    """Watch a long conversation go through several windows. The model is scripted, so this needs no key."""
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


def _pick(file: Path, wanted: str | None, model: str | None) -> "Chat":
    from transom.replay.files.forms import chats_in, open_chat
    from transom.replay.picking import listing, matching, title_of

    chats = chats_in(file)
    found = matching(chats, wanted)
    if len(found) == 1:
        [(number, listed)] = found.items()
        if len(chats) == 1:
            return open_chat(listed, str(file), model)
        chat = open_chat(listed, f"{file}: chat {number}", model)
        chat.notes.picked = f"Chat {number} of {len(chats):,}: {title_of(listed)}"
        return chat
    if not found:
        raise SetupError(f"{file} holds {counted(len(chats), 'chat')}, and none is {wanted!r}. Leave out --chat.")
    print("\n".join(map(plain, listing(found))), flush=True)
    raise SetupError(f"{file} holds {len(found):,} {'such ' * bool(wanted)}chats. Pick one with --chat NUMBER.")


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
