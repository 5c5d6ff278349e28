"""The flags that several commands share."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from transom.config.sources import Settings

ConfigFile = Annotated[Path | None, Option("--config", metavar="FILE", help="A TOML config file.")]
Upstream = Annotated[
    str | None, Option(metavar="URL", help="The model server. Default: OpenAI, and Anthropic for Messages.")
]
Host = Annotated[str | None, Option(metavar="ADDRESS", help="The address to listen on. Default: 127.0.0.1.")]
Port = Annotated[int | None, Option(metavar="N", help="The port to listen on. Default: 8787.")]
Store = Annotated[str | None, Option(metavar="PATH|URL", help="An SQLite file or a postgresql:// URL.")]
ContextWindow = Annotated[str | None, Option(metavar="N", help="The model's window in tokens, such as 32768 or 32k.")]
WorkBudget = Annotated[
    str | None,
    Option(
        metavar="N",
        help="Start a fresh context window after this many tokens, not counting the system prompt and the tools. "
        "With `none`, use all that the model takes.",
    ),
]
Archive = Annotated[
    bool | None,
    Option(
        help="Store the text of messages, so that the model can find what the client drops. "
        "Default: on for `run` with an SQLite store, and otherwise off."
    ),
]
IdleRollover = Annotated[
    bool | None,
    Option(
        "--idle-rollover",
        help="While you are away, pay for a summary before the provider's cache expires, "
        "so that coming back costs less.",
    ),
]
Workers = Annotated[int | None, Option(metavar="N", help="Server processes. Default: 1.")]
Model = Annotated[str | None, Option(metavar="NAME", help="A model, as clients name it.")]
ConversationId = Annotated[
    str | None, Argument(metavar="[ID]", help="The `x-transom-conversation` header of a reply, or its start.")
]
Tenant = Annotated[str | None, Option(metavar="NAME", help="Only this tenant's.")]
User = Annotated[
    str | None, Option(metavar="NAME", help="Only this `safety_identifier`, `user` or `metadata.user_id`.")
]


def settings_from(file: Path | None, **flags: Any) -> "Settings":
    from transom.config.sources import load_settings

    if (flags.get("work_budget") or "").strip().lower() != "none":
        return load_settings(file, flags, os.environ)
    settings = load_settings(file, flags | {"work_budget": None}, os.environ)
    budget = settings.config.budget.model_copy(update={"work_budget": None})
    # As an override, it also turns off the work budgets of `[models]` tables.
    overrides = {**settings.overrides, ("budget", "work_budget"): "--work-budget"}
    return replace(settings, config=settings.config.model_copy(update={"budget": budget}), overrides=overrides)
