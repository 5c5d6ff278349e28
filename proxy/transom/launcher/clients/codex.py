"""Codex. With `-c` flags it leaves its shared background server alone, so no work outlives the proxy."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from transom.launcher.documents import Document, dig, merged, parse_assignment, read_toml, table
from transom.launcher.launch import NEVER, Launch
from transom.launcher.providers import OPENAI

_CONFIG = ("-c", "--config")
_KEPT_ON_RESUME = (*_CONFIG, "-p", "--profile", "-m", "--model")
_CHATGPT_LOGIN = (("chatgpt-account-id", "https://chatgpt.com/backend-api/codex"),)
_UNMANAGED = ("amazon-bedrock",)
# It compacts at 90% of the window that it assumes, whatever limit it is given. It assumes no model to have less.
_ASSUMED_WINDOW = 272_000
_THREAD_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_USERS_THREAD = re.compile(r'"thread_source":\s*"user"')


def redirect(launch: Launch) -> None:
    config = _config(launch)
    _follow_session(launch)
    if url := launch.providers.redirect("openai", config.get("openai_base_url"), OPENAI, _CHATGPT_LOGIN):
        launch.command.replace(*_CONFIG, key="openai_base_url", value=url)
    _redirect_own_providers(launch, table(config, "model_providers"))
    launch.command.replace(*_CONFIG, key="model_auto_compact_token_limit", value=str(NEVER))

    window = config.get("model_context_window")
    assumed = min(window, _ASSUMED_WINDOW) if isinstance(window, int) and window > 0 else _ASSUMED_WINDOW
    launch.compacts_at = assumed * 90 // 100
    launch.changes.append("compacts only as a last resort")


def _config(launch: Launch) -> Document:
    home = launch.path_in("CODEX_HOME") or launch.folders.home / ".codex"
    profile = launch.command.value("--profile", "-p")
    of_profile = home / f"{profile}.config.toml" if profile else None
    files = read_toml(of_profile, home / "config.toml", Path("/etc/codex/config.toml"))
    flags = [parse_assignment(value) for value in launch.command.values(*_CONFIG)]
    return merged(*reversed(flags), files)


def _redirect_own_providers(launch: Launch, providers: Document) -> None:
    dotted = []
    for name, provider in providers.items():
        if name in _UNMANAGED:
            continue
        url = launch.providers.redirect(name, dig(provider, "base_url"))
        if url and "." in name:
            dotted.append(f'{json.dumps(name, ensure_ascii=False)}={{base_url="{url}"}}')
        elif url:
            launch.command.replace(*_CONFIG, key=f"model_providers.{name}.base_url", value=url)
    # A name with a dot can be written only in a table, which replaces what earlier flags have set in it.
    if dotted:
        value = f"model_providers={{{','.join(dotted)}}}"
        launch.command.add_first(*_CONFIG, value=value, before="model_providers")


def _follow_session(launch: Launch) -> None:
    command = launch.command
    # With --oss it uses a built-in local provider, which Transom does not redirect.
    if command.has("--ephemeral", "--oss"):
        return
    start = [*command.keeping(*_KEPT_ON_RESUME), "resume"]

    def on_request(headers: Mapping[str, str]) -> None:
        # Titles and sub-agents have threads of their own.
        if "thread-id" in headers and _USERS_THREAD.search(headers.get("x-codex-turn-metadata", "")):
            launch.resume = [*start, headers["thread-id"]]

    launch.on_request = on_request
    # The user may leave a resumed session before it has made a request.
    if command.has("resume"):
        launch.resume = [*start, *(word for word in command if word == "--last" or _THREAD_ID.fullmatch(word))]
