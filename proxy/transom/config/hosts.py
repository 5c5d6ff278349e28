"""What the URL of an upstream says of its server."""

import re

_VERSION = re.compile(r"/(?:v\d\w*|deployments)(?:/|$)|/backend-api/codex$")
_AZURE_HOSTS = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com", ".openai.azure.us")


def is_azure(host: str) -> bool:
    return host.endswith(_AZURE_HOSTS)


def names_an_api(path: str) -> bool:
    """Whether an API's own paths follow it, as they follow `/v1`."""
    return bool(_VERSION.search(path))


def api_path(host: str, path: str) -> str:
    if names_an_api(path):
        return path
    return "/openai/v1" if is_azure(host) and path in ("", "/openai") else f"{path}/v1"


def root_of(path: str) -> str:
    """What comes before the API's version."""
    found = _VERSION.search(path)
    return path[: found.start()] if found else path


def joined(root: str, path: str) -> str:
    """Segments that end the root and also begin the path are meant once, as in `/openai` and `/openai/v1`."""
    for slash in re.finditer("/", root):
        if f"{path}/".startswith(f"{root[slash.start() :]}/"):
            return root[: slash.start()] + path
    return root + path
