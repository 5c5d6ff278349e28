"""The `Config` that programs make."""

from typing import Any

from pydantic import ValidationError

from transom.config import schema
from transom.config.sources import explained


class Config(schema.Config):
    """The tables of the config file, as keywords. A fault raises a ValueError that names its fix."""

    def __init__(self, /, **tables: Any) -> None:
        try:
            super().__init__(**tables)
        except ValidationError as error:
            raise explained(error, None, {}) from None
