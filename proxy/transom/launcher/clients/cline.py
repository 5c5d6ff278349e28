"""Cline CLI. It takes an address only from `providers.json`, so it gets a copy of that file."""

import json
from pathlib import Path

from transom.launcher.documents import Document, dig, is_on, read_json, table
from transom.launcher.launch import Launch
from transom.launcher.providers import ANTHROPIC, OPENAI, OPENROUTER

_PATH = "CLINE_PROVIDER_SETTINGS_PATH"
# Each of Cline's ids has the provider's name at Transom, and its usual address. `openai-native` is not here, since it
# asks OpenAI to truncate the history, and Transom leaves such a request alone.
_MANAGED = {
    "anthropic": ("anthropic", f"{ANTHROPIC}/v1"),
    "openai-compatible": ("openai", OPENAI),
    "openrouter": ("openrouter", OPENROUTER),
}


def redirect(launch: Launch) -> None:
    _check_run_can_be_managed(launch)
    path = _providers_file(launch)
    document = read_json(path)
    models = read_json(path.with_name("models.json"))
    chosen = str(launch.command.value("--provider", "-P") or document.get("lastUsedProvider") or "cline")
    settings = table(document, "providers", chosen, "settings")
    if chosen not in _MANAGED or not settings or settings.get("auth"):
        launch.refuse(
            f"its provider, {chosen}, is not one that Transom can manage. "
            f"Use `cline auth` to give it a key for one of these: {', '.join(_MANAGED)}."
        )
    name, usual = _MANAGED[chosen]
    given = settings.get("baseUrl")
    elsewhere = launch.environment.get(f"{name.upper()}_BASE_URL") or dig(models, "providers", chosen, "provider")
    if elsewhere and not (given or launch.providers.has_named_upstream):
        launch.refuse(f"a variable or models.json may give {chosen} another address. Name it with `cline auth -b URL`.")
    settings["baseUrl"] = launch.providers.redirect(name, given, usual)

    # The other providers are left out: a login that it renewed in the copy would no longer work in the user's file.
    copy: Document = document | {"providers": {chosen: document["providers"][chosen]}}
    launch.variables[_PATH] = launch.write("providers.json", json.dumps(copy))
    if models:
        launch.write("models.json", json.dumps(models))
    # Its shared background hub has the user's own file, and would outlive the proxy.
    launch.variables["CLINE_SESSION_BACKEND_MODE"] = "local"
    launch.command.replace("--compaction", value="off")
    launch.changes += ["does not compact", "uses a temporary copy of its provider's settings"]


def _check_run_can_be_managed(launch: Launch) -> None:
    command = launch.command
    if command[1:2] == ["auth"]:
        launch.refuse("what `cline auth` saves would be lost. Run it without Transom.")
    if command.has("--zen", "-z"):
        launch.refuse("a session in the background would outlive the proxy. Point it at `transom serve` instead.")
    if command.has("--data-dir") or is_on(launch.environment.get("CLINE_SANDBOX")):
        launch.refuse("with --data-dir or CLINE_SANDBOX it ignores Transom's settings. Use CLINE_DATA_DIR instead.")


def _providers_file(launch: Launch) -> Path:
    folders = launch.folders
    root = folders.path(launch.command.value("--config")) or launch.path_in("CLINE_DIR") or folders.home / ".cline"
    data = launch.path_in("CLINE_DATA_DIR") or root / "data"
    return launch.path_in(_PATH) or data / "settings/providers.json"
