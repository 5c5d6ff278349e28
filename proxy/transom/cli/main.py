"""The commands. Each imports what it needs when it runs, so that all start quickly."""

import sys
from typing import Annotated

from typer import Option, Typer

from transom.cli.options import ConfigFile, ContextWindow, Store, Upstream, WorkBudget, settings_from
from transom.errors import SetupError

app = Typer(
    help="An OpenAI-compatible reverse proxy that gives any client an endless conversation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback()
def _commands() -> None:
    pass


@app.command()
def serve(
    upstream: Upstream = None,
    host: Annotated[str | None, Option(help="The address to listen on. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(help="The port to listen on. Default: 8787.")] = None,
    config: ConfigFile = None,
    store: Store = None,
    context_window: ContextWindow = None,
    work_budget: WorkBudget = None,
    workers: Annotated[int | None, Option(help="Server processes. Default: 1.")] = None,
) -> None:
    """Run the proxy."""
    from transom.web import server

    flags = {"upstream": upstream, "host": host, "port": port, "store": store, "workers": workers}
    server.serve(settings_from(config, context_window=context_window, work_budget=work_budget, **flags))


def main() -> None:
    try:
        app()
    except SetupError as error:
        print(f"transom: {error}", file=sys.stderr)
        sys.exit(2)
