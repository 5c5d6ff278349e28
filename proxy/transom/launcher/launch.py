"""A command on its way to being run. Its client's function reads the user's settings from it, and changes it."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn

from transom.config.schema import Config
from transom.errors import SetupError
from transom.launcher.command import Command
from transom.launcher.folders import Folders
from transom.launcher.providers import Providers

NEVER = 1_000_000_000
"""No history reaches this many tokens, so a client with this limit does not compact."""
_PROGRAM_SUFFIX = re.compile(r"\.(exe|cmd|bat|ps1|js)$")


class Launch:
    def __init__(
        self, command: list[str], environment: Mapping[str, str], config: Config, address: str, scratch: Path
    ) -> None:
        self.name = _PROGRAM_SUFFIX.sub("", Path(command[0]).name.lower())
        self.command = Command(command)
        self.environment = environment
        """These are the user's variables."""
        self.variables = dict(environment)
        """These are the variables that the command gets."""
        self.config = config
        self.folders = Folders(Path(environment.get("HOME") or Path.home()), Path.cwd())
        self.providers = Providers(config, address, environment)
        self.changes: list[str] = []
        """The first line lists these after the client's name, so each begins with a verb."""
        self.first_line = ""
        self.compacts_at: int | None = None
        """The client may compact a prompt of this many tokens, whatever it is told."""
        self.resume: list[str] | None = None
        """This command resumes the session that the user was in last."""
        self.on_request: Callable[[Mapping[str, str]], None] = lambda headers: None
        self._scratch = scratch

    def path_in(self, variable: str) -> Path | None:
        return self.folders.path(self.environment.get(variable))

    def set_url(self, url: str | None, *variables: str) -> None:
        if url:
            self.variables |= dict.fromkeys(variables, url)

    def write(self, name: str, text: str) -> str:
        """Returns the path of a file that only this user can read, and that lasts as long as the run."""
        path = self._scratch / name
        path.write_text(text, "utf-8")
        return str(path)

    def refuse(self, reason: str) -> NoReturn:
        raise SetupError(f"Cannot run {self.name}: {reason}")
