from functools import partial
from typing import Annotated

from typer import Option

from transom.cli.options import (
    Archive,
    ConfigFile,
    ContextWindow,
    Host,
    IdleRollover,
    Port,
    Store,
    Upstream,
    WorkBudget,
    Workers,
    settings_from,
)


def serve(
    upstream: Upstream = None,
    host: Host = None,
    port: Port = None,
    config: ConfigFile = None,
    store: Store = None,
    context_window: ContextWindow = None,
    work_budget: WorkBudget = None,
    idle_rollover: IdleRollover = None,
    workers: Workers = None,
    archive: Archive = None,
    remember: Annotated[
        str | None,
        Option(
            metavar="user|tenant|off",
            help="Let a conversation recall the others of the same end user, or of the same key (`tenant`). Use "
            "`tenant` only if each key is one person's.",
        ),
    ] = None,
) -> None:
    """Run Transom as a server, for any client whose base URL you can set.

    Give your client http://127.0.0.1:8787/v1, or the same without /v1 for Anthropic's clients. The log goes to stderr.
    SIGHUP reloads the config file. Ctrl-C or SIGTERM stops the server once open requests have finished, and a second
    one stops it at once.
    """
    flags: dict[str, object] = {"upstream": upstream, "host": host, "port": port, "store": store, "workers": workers}
    flags |= {"archive": archive, "remember": remember}
    read = partial(
        settings_from,
        config,
        context_window=context_window,
        work_budget=work_budget,
        idle_rollover=idle_rollover,
        **flags,
    )

    from transom.server import process

    process.serve(read)
