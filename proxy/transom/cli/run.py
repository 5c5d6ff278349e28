import os
import secrets
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from transom.cli.options import (
    Archive,
    ConfigFile,
    ContextWindow,
    IdleRollover,
    Store,
    Upstream,
    WorkBudget,
    settings_from,
)
from transom.cli.terminal import open_console, plain

if TYPE_CHECKING:
    from transom.config.sources import Settings


def run(
    command: Annotated[list[str], Argument(metavar="COMMAND", help="The command and its arguments, after `--`.")],
    upstream: Upstream = None,
    config: ConfigFile = None,
    store: Store = None,
    context_window: ContextWindow = None,
    work_budget: WorkBudget = None,
    idle_rollover: IdleRollover = None,
    archive: Archive = None,
    remember: Annotated[
        bool, Option("--remember", help="Let the model recall earlier sessions in this folder, of any agent.")
    ] = False,
    rollout_limit_tokens: Annotated[
        str | None, Option(metavar="N", help="Tokens that the command and its sub-agents may spend together.")
    ] = None,
    log: Annotated[Path | None, Option(metavar="FILE", help="Append the proxy's log to this file.")] = None,
) -> None:
    """Run a command with a proxy of its own.

    The proxy takes a free port on loopback, before the providers that the command would have used. A coding agent
    that Transom knows is pointed at it, for this run only. Any other command gets its address in `OPENAI_BASE_URL`,
    `OPENAI_API_BASE` and `ANTHROPIC_BASE_URL`. `--upstream` stands in for OpenAI and Anthropic. The work budget is
    100,000 tokens unless you set one. All the command's requests are one rollout. Signals are passed on, and its exit
    status is Transom's (128 + N after signal N). A summary follows on stderr.
    """
    flags = {
        "upstream": upstream,
        "store": store,
        "context_window": context_window,
        "work_budget": work_budget,
        "idle_rollover": idle_rollover,
        "archive": archive,
        "rollout_limit_tokens": rollout_limit_tokens,
    }
    own = {"host": "127.0.0.1", "port": 0, "workers": 1, "log_level": "info", "drain_seconds": 2}
    rollout = f"run-{secrets.token_hex(8)}"
    settings = settings_from(config, rollout_id=rollout, remember="tenant" if remember else None, **flags, **own)
    settings = _with_archive_of_run(settings)
    flags["remember"] = remember or None

    from transom.cli.child import open_log, run_beside_proxy
    from transom.cli.summary import summarise

    with open_log(log) as file:
        start = file.tell()
        ending = run_beside_proxy(settings, command, dict(os.environ), file)
        file.seek(start)
        for line in summarise(file, settings.config.store, {"config": config, "log": log, **flags}, ending.resume):
            open_console(stderr=True).print(f"transom: {plain(line)}", style="dim", soft_wrap=True)
    raise Exit(ending.status)


def _with_archive_of_run(settings: "Settings") -> "Settings":
    """An agent keeps the same text on the same disk, so the archive is on unless the store is elsewhere."""
    store = settings.config.store
    if "archive" not in store.model_fields_set and "://" not in store.url:
        store = store.model_copy(update={"archive": True})
    # People who share a store may have folders of the same name, but not the same home.
    project = f"{Path.home()}\n{Path.cwd()}" if store.remember != "off" else ""
    return replace(settings, config=settings.config.model_copy(update={"store": store}), project=project)
