"""Where the store is by default. It is apart from the settings, which `transom status` has no time to load."""

from platformdirs import user_state_path

IN_MEMORY = ":memory:"
"""The name of a store that lasts only until it is closed."""


def default_store() -> str:
    return str(user_state_path("transom") / "transom.db")
