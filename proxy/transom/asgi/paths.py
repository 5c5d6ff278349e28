"""The paths at which an app serves a model API."""

import re
from collections.abc import Sequence
from fnmatch import translate

from starlette.types import Scope

from transom.errors import SetupError
from transom.wire.apis import APIS, api_at

# Many apps have routes of their own that end in /messages, /responses or /api/chat, with bodies like a model's.
USUAL_PATHS = ("*/chat/completions", "*/v1/messages", "*/v1/responses", "*/openai/responses", "/responses")


class Paths:
    def __init__(self, patterns: Sequence[str]) -> None:
        if isinstance(patterns, str) or not patterns or not all(map(api_at, patterns)):
            raise SetupError(f"paths: give a list of whole paths, each of which ends in one of {', '.join(APIS)}.")
        self._pattern = re.compile("|".join(translate(pattern.rstrip("/")) for pattern in patterns))

    def __contains__(self, scope: Scope) -> bool:
        """A path counts as the client wrote it, and as an app that is mounted under a prefix sees it."""
        path = scope["path"].rstrip("/").removesuffix("/count_tokens")
        return bool(self._pattern.match(path) or self._pattern.match(path.removeprefix(scope.get("root_path", ""))))
