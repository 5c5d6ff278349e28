from enum import StrEnum
from typing import Annotated

from typer import Exit, Option

from transom.cli.options import ConfigFile, ContextWindow, Model, Store, Upstream, WorkBudget, settings_from
from transom.cli.terminal import open_console, plain

_STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red"}


class ApiName(StrEnum):
    CHAT = "chat"
    RESPONSES = "responses"
    MESSAGES = "messages"


def doctor(
    model: Model = None,
    api: Annotated[ApiName, Option(help="The API that your client speaks.")] = ApiName.CHAT,
    key_env: Annotated[
        str | None,
        Option(
            metavar="VARIABLE",
            help="The variable that holds the key which a client would send. Default: OPENAI_API_KEY if the "
            "upstream is OpenAI, and ANTHROPIC_API_KEY if it is Anthropic.",
        ),
    ] = None,
    upstream: Upstream = None,
    config: ConfigFile = None,
    store: Store = None,
    context_window: ContextWindow = None,
    work_budget: WorkBudget = None,
) -> None:
    """Check the config, the store, the upstream, and a model's context window and support for tools.

    This holds one short exchange with the model, of about a thousand tokens, and stores nothing of it. You can leave
    out `--model` if the upstream has only one. The exit status is 1 if a check fails.
    """
    flags = {"upstream": upstream, "store": store, "context_window": context_window, "work_budget": work_budget}
    settings = settings_from(config, **flags)

    import asyncio
    import os

    from rich.table import Table
    from rich.text import Text

    from transom.cli.checks import examine

    async def report() -> bool:
        console, failed = open_console(), False
        async for finding in examine(settings, dict(os.environ), model, api, key_env):
            text = Text(plain(finding.text))
            if finding.fix:
                text.append(f"\n{plain(finding.fix)}", "bold")
            row = Table.grid(padding=(0, 2))
            row.add_row(Text(f"{finding.verdict:4}", _STYLES[finding.verdict]), f"{finding.subject:8}", text)
            row.columns[2].overflow = "fold"
            console.print(row)
            failed |= finding.verdict == "fail"
        return failed

    raise Exit(asyncio.run(report()))
