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
    str | None,
    Option(metavar="URL", help="The server that runs the model. Default: OpenAI, or Anthropic for its Messages API."),
]
Host = Annotated[str | None, Option(metavar="ADDRESS", help="The address to listen on. Default: 127.0.0.1.")]
Port = Annotated[int | None, Option(metavar="N", help="The port to listen on. Default: 8787.")]
Store = Annotated[
    str | None,
    Option(metavar="PATH|URL", help="Where Transom keeps its records: an SQLite file or a postgresql:// URL."),
]
ContextWindow = Annotated[
    str | None, Option(metavar="N", help="The most tokens that the model can take, such as 32768 or 32k.")
]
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
Workers = Annotated[int | None, Option(metavar="N", help="The number of server processes. Default: 1.")]
Model = Annotated[str | None, Option(metavar="NAME", help="A model, by the name that a client would use.")]
ConversationId = Annotated[
    str | None, Argument(metavar="[ID]", help="A conversation's id, or the start of one. `transom show` lists them.")
]
Tenant = Annotated[
    str | None, Option(metavar="NAME", help="Only the conversations of this tenant, as `transom show` names it.")
]
User = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Only the conversations of this end user, as named in `user`, `safety_identifier` or `metadata.user_id`.",
    ),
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
