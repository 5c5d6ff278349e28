"""The commands, one to a file. Each imports what it needs when it runs, so that all start quickly."""

import sys
from io import TextIOWrapper
from typing import Annotated

from typer import Exit, Option, Typer

from transom.cli import config, doctor, forget, key, replay, run, serve, show, ui
from transom.cli.terminal import plain
from transom.errors import SetupError


def make_app() -> Typer:
    app = Typer(
        name="transom",
        help="An OpenAI-compatible reverse proxy that gives any client an endless conversation.",
        callback=_common,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
    )
    app.command()(serve.serve)
    app.command(context_settings={"allow_interspersed_args": False})(run.run)
    for command in (config.config, doctor.doctor, show.show, ui.ui, forget.forget, replay.replay, replay.demo):
        app.command()(command)
    keys = Typer(help="Make keys for clients.", no_args_is_help=True)
    keys.command()(key.new)
    app.add_typer(keys, name="key")
    return app


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        make_app()(prog_name="transom")
    except SetupError as error:
        print(f"transom: {plain(str(error), lines=True)}", file=sys.stderr)
        sys.exit(2)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"transom {version('transom')}")
        raise Exit


def _common(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass
