"""qwen-code. Its system settings override all others, so it gets a copy of those with Transom's in it."""

import json
import re
from pathlib import Path

from transom.launcher.documents import (
    Document,
    dig,
    first_file,
    is_on,
    merged,
    put,
    read_dotenv,
    read_json,
    table,
    tables,
)
from transom.launcher.launch import NEVER, Launch
from transom.launcher.providers import ANTHROPIC, OPENAI

_SYSTEM = "QWEN_CODE_SYSTEM_SETTINGS_PATH"
_DEFAULTS = "QWEN_CODE_SYSTEM_DEFAULTS_PATH"
_UNMANAGED = ("gemini", "vertex-ai")
_ALIBABA = re.compile(r"//[^/]*\.aliyuncs\.com/")
_NO_COMPACTION = {
    "$version": 4,
    "model": {"generationConfig": {"contextWindowSize": NEVER}},
    "context": {"clearContextOnIdle": {"toolResultsThresholdMinutes": -1, "toolResultsTotalCharsThreshold": -1}},
}


def redirect(launch: Launch) -> None:
    folders = launch.folders
    home = launch.path_in("QWEN_HOME") or folders.home / ".qwen"
    system = read_json(launch.path_in(_SYSTEM) or first_file(*_installed(launch, "settings.json")))
    defaults = first_file(launch.path_in(_DEFAULTS), *_installed(launch, "system-defaults.json"))
    user = read_json(home / "settings.json", defaults)
    project = read_json(folders.current / ".qwen/settings.json")
    project_dotenv = read_dotenv(*folders.upward(".qwen/.env"), *folders.upward(".env"))
    if is_on(dig(merged(system, user), "security", "folderTrust", "enabled")) and folders.in_project:
        _check_project_names_no_provider(launch, project, project_dotenv)
    settings = merged(system, project, user)
    dotenv = merged(project_dotenv, read_dotenv(home / ".env", folders.home / ".env"))

    overlay = merged(_NO_COMPACTION, system)
    addresses = _redirect_models(launch, settings, overlay)
    addresses = [_redirect_variables(launch, settings, dotenv), *addresses]
    # It knows Alibaba by the host, and otherwise sends no cache markers.
    first = next(filter(None, addresses), "")
    if _ALIBABA.search(str(first)):
        launch.set_url(launch.providers.way_to(first), "DASHSCOPE_PROXY_BASE_URL")

    launch.variables[_SYSTEM] = launch.write("settings.json", json.dumps(overlay))
    # It looks for the defaults beside the system settings.
    if defaults:
        launch.variables[_DEFAULTS] = str(defaults)
    launch.variables["QWEN_COMPACT_SCREENSHOT_TRIGGER"] = "0"
    launch.changes.append("does not compact")


def _installed(launch: Launch, name: str) -> list[Path]:
    folders = [Path("/etc/qwen-code"), Path("/Library/Application Support/QwenCode")]
    if windows := launch.path_in("PROGRAMDATA"):
        folders.append(windows / "qwen-code")
    return [folder / name for folder in folders]


def _check_project_names_no_provider(launch: Launch, project: Document, dotenv: Document) -> None:
    in_settings = project.keys() & {"modelProviders", "env"} or dig(project, "security", "auth", "baseUrl")
    if in_settings or dotenv.get("OPENAI_BASE_URL") or dotenv.get("ANTHROPIC_BASE_URL"):
        launch.refuse(
            "this project names a provider, and Transom cannot tell if you trust the folder. Use `transom serve`."
        )


def _redirect_models(launch: Launch, settings: Document, overlay: Document) -> list[object]:
    """Returns the addresses that the user gave, with that of the chosen model first."""
    chosen = dig(settings, "model", "baseUrl")
    addresses = [chosen]
    # The lists of models replace each other whole, so the overlay needs a copy.
    lists = merged(table(settings, "modelProviders"))
    for kind in lists:
        if kind in _UNMANAGED:
            continue
        for model in tables(lists, kind):
            addresses.append(model.get("baseUrl"))
            if url := launch.providers.redirect(kind, model.get("baseUrl")):
                model["baseUrl"] = url
                put(model, ["generationConfig", "contextWindowSize"], NEVER)
    if lists:
        overlay["modelProviders"] = lists
    if url := launch.providers.way_to(chosen):
        put(overlay, ["model", "baseUrl"], url)
    return addresses


def _redirect_variables(launch: Launch, settings: Document, dotenv: Document) -> object:
    """Returns the address that the user gave for OpenAI's API in the flag or a variable."""
    providers = launch.providers

    def variable(name: str) -> object:
        return launch.environment.get(name) or dotenv.get(name) or dig(settings, "env", name)

    flagged = launch.command.value("--openai-base-url")
    direct = flagged or variable("OPENAI_BASE_URL")
    openai = direct or dig(settings, "security", "auth", "baseUrl")
    # Without an address of its own, qwen-code may mean Alibaba and not OpenAI.
    if openai or providers.has_named_upstream:
        url = providers.redirect("openai", openai, OPENAI)
        launch.set_url(url, "OPENAI_BASE_URL")
        if url and flagged:
            launch.command.replace("--openai-base-url", value=url)
    anthropic = variable("ANTHROPIC_BASE_URL")
    if anthropic or providers.has_named_upstream:
        launch.set_url(providers.redirect("anthropic", anthropic, ANTHROPIC), "ANTHROPIC_BASE_URL")
    return direct
