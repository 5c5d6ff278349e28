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
            help="Let a conversation recall the others of its end user, or of a tenant that is one person.",
        ),
    ] = None,
) -> None:
    """Run the proxy.

    It logs to stderr, and SIGHUP reloads the config file. SIGTERM or Ctrl-C lets open requests finish, and a second
    one does not.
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
