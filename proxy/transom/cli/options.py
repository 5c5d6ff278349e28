"""The flags that several commands share."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from transom.config.sources import Settings, load_settings

ConfigFile = Annotated[Path | None, Option("--config", metavar="FILE", help="A TOML config file.")]
Upstream = Annotated[str | None, Option(metavar="URL", help="The model server. Default: OpenAI.")]
Store = Annotated[str | None, Option(metavar="PATH|URL", help="An SQLite file or a postgresql:// URL.")]
ContextWindow = Annotated[str | None, Option(metavar="N", help="The model's window in tokens, such as 32768 or 32k.")]
WorkBudget = Annotated[str | None, Option(metavar="N", help="Tokens that a window may hold beyond its base.")]


def settings_from(file: Path | None, **flags: Any) -> Settings:
    return load_settings(file, flags, os.environ)
