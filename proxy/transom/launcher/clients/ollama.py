"""Ollama's command line. It never compacts."""

import re

from transom.launcher.launch import Launch

_HOST = "OLLAMA_HOST"
_ADDRESS = re.compile(r"(?P<scheme>\w+://)?(?P<host>\[.*\]|[^:/]*)(?P<port>:\d+)?(?P<path>.*)", re.DOTALL)
_USUAL_HOST = "127.0.0.1"
_USUAL_PORT = ":11434"


def redirect(launch: Launch) -> None:
    if list(launch.command)[1:2] in (["serve"], ["start"]):
        launch.refuse("Transom stands before Ollama's clients. Start its server without `transom run`.")
    if launch.providers.has_named_upstream:
        address = launch.config.upstream.url.removesuffix("/v1")
    else:
        address = _address(launch.environment.get(_HOST, ""))
    launch.set_url(launch.providers.redirect("the Ollama server", address), _HOST)


def _address(setting: str) -> str:
    """Any part may be left out. Ollama's own port applies only where the scheme is left out too."""
    parts = _ADDRESS.fullmatch(setting.strip().strip("\"'"))
    assert parts
    port = parts["port"] or ("" if parts["scheme"] else _USUAL_PORT)
    return f"{parts['scheme'] or 'http://'}{parts['host'] or _USUAL_HOST}{port}{parts['path']}"
