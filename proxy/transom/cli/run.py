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
    """Run a coding agent, or any other command, through Transom.

    For example: `transom run -- claude`. Transom starts a proxy on this machine for this run only, and passes the
    agent's requests on to its usual provider. After about 100,000 tokens, the conversation goes on in a fresh context
    window, with a summary that the model writes. At the end, Transom says how to resume and what it saved or lost.

    A command that Transom does not know gets the proxy's address in `OPENAI_BASE_URL`, `OPENAI_API_BASE` and
    `ANTHROPIC_BASE_URL`. With `--upstream`, requests that were meant for OpenAI or Anthropic go there instead. Signals
    are passed on to the command, and Transom exits with its status (128 + N after signal N).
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
    if remember:
        # People who share a store may have folders of the same name, but not the same home.
        settings = replace(settings, project=f"{Path.home()}\n{Path.cwd()}")
    flags["remember"] = remember or None

    from transom.cli.child import open_log, run_beside_proxy
    from transom.cli.summary import summarise

    with open_log(log) as file:
        start = file.tell()
        ending = run_beside_proxy(settings, command, dict(os.environ), file)
        file.seek(start)
        for line in summarise(file, settings.config.store, {"config": config, "log": log, **flags}, ending):
            open_console(stderr=True).print(f"transom: {plain(line)}", style="dim", soft_wrap=True)
    raise Exit(ending.status)


def _with_archive_of_run(settings: "Settings") -> "Settings":
    """An agent keeps the same text on the same disk, so the archive is on unless the store is elsewhere."""
    store = settings.config.store
    if "archive" not in store.model_fields_set and "://" not in store.url:
        store = store.model_copy(update={"archive": True})
    return replace(settings, config=settings.config.model_copy(update={"store": store}))
