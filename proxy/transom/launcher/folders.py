"""The folders in which clients look for their settings."""

import os
from pathlib import Path


class Folders:
    def __init__(self, home: Path, current: Path) -> None:
        self.home = home
        self.current = current
        repositories = (folder for folder in (current, *current.parents) if os.path.exists(folder / ".git"))
        self.repository = next(repositories, None)

    @property
    def in_project(self) -> bool:
        """In the home folder, the project's settings are the user's own."""
        return self.current != self.home

    def path(self, text: object) -> Path | None:
        """A path as a user writes it in a flag, a variable or a setting."""
        if not text or not isinstance(text, str):
            return None
        if text == "~" or text.startswith("~/"):
            return self.home / text[2:]
        return self.current / text

    def in_repository(self, name: str) -> Path | None:
        return self.repository / name if self.repository else None

    def upward(self, name: str, start: Path | None = None) -> list[Path]:
        """The file of that name in each folder up to the repository's root, the nearest first."""
        start = start or self.current
        folders = [start, *start.parents]
        if self.repository in folders:
            folders = folders[: folders.index(self.repository) + 1]
        return [folder / name for folder in folders]
