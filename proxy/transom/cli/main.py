"""The commands, one to a file. Each imports what it needs when it runs, so that all start quickly."""

import gc
import logging
import sys
from io import TextIOWrapper
from typing import TYPE_CHECKING

from transom.cli.terminal import plain
from transom.errors import SetupError

if TYPE_CHECKING:
    from typer import Typer

_STATUS_OPTIONS = {"--session", "--tenant", "--user", "--config", "--store"}


def make_app() -> "Typer":
    from typer import Typer

    from transom.cli import config, doctor, forget, key, replay, run, serve, show, status, ui, version

    app = Typer(
        name="transom",
        help="Transom sits between your app and a model, and lets a conversation go on past the model's limit. "
        "Try `transom demo`.",
        callback=version.common,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
    )
    app.command()(serve.serve)
    app.command(context_settings={"allow_interspersed_args": False})(run.run)
    for command in (config.config, doctor.doctor, show.show, status.status, ui.ui, forget.forget):
        app.command()(command)
    for keyless in (replay.replay, replay.demo):
        app.command()(keyless)
    keys = Typer(help="Make keys for clients.", no_args_is_help=True)
    keys.command()(key.new)
    app.add_typer(keys, name="key")
    return app


def main() -> None:
    # Starting makes many objects and no garbage.
    gc.set_threshold(100_000)
    # A command that serves sets up its own log. The others say what they have to say in their output.
    logging.getLogger("transom").addHandler(logging.NullHandler())
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        _run(sys.argv[1:])
    except SetupError as error:
        print(f"transom: {plain(str(error), lines=True)}", file=sys.stderr)
        sys.exit(2)


def _run(arguments: list[str]) -> None:
    names, values = arguments[1::2], arguments[2::2]
    if arguments[:1] == ["status"] and len(names) == len(values) and _STATUS_OPTIONS.issuperset(names):
        # Typer takes longer to start than all of this command. It still reads any other form of it.
        from transom.cli.statusbar import print_status

        print_status(**{name.removeprefix("--"): value for name, value in zip(names, values, strict=True)})
    else:
        make_app()(prog_name="transom")
