"""mini-swe-agent. It never compacts."""

import shutil
from os.path import splitext
from pathlib import Path

from transom.launcher.clients.litellm_providers import LITELLM_PROVIDERS
from transom.launcher.documents import Document, first_file, merged, parse_assignment, read_dotenv, read_yaml, table
from transom.launcher.launch import Launch
from transom.launcher.providers import ANTHROPIC, OPENAI

_CONFIG = ("-c", "--config")


def redirect(launch: Launch) -> None:
    providers = launch.providers
    dotenv = _dotenv(launch)

    def variable(name: str) -> str | None:
        return launch.environment.get(name) or dotenv.get(name)

    # Any use of -c leaves the default config out, so that config is named before Transom adds a use of its own.
    default = first_file(launch.folders.path(variable("MSWEA_MINI_CONFIG_PATH")))
    if default and not launch.command.has(*_CONFIG):
        launch.command.add(*_CONFIG, value=str(default))
    config_folder = launch.folders.path(variable("MSWEA_CONFIG_DIR"))
    configs = [_config(launch, value, config_folder) for value in launch.command.values(*_CONFIG)]
    arguments = table(merged(*reversed(configs)), "model", "model_kwargs")
    for key in ("api_base", "base_url"):
        if url := providers.redirect("a provider", arguments.get(key)):
            launch.command.replace(*_CONFIG, key=f"model.model_kwargs.{key}", value=url)

    openai = variable("OPENAI_BASE_URL") or variable("OPENAI_API_BASE")
    launch.set_url(providers.redirect("openai", openai, OPENAI), "OPENAI_BASE_URL")
    anthropic = variable("ANTHROPIC_API_BASE") or variable("ANTHROPIC_BASE_URL")
    launch.set_url(providers.redirect("anthropic", anthropic, ANTHROPIC), "ANTHROPIC_API_BASE")
    for provider, usual in LITELLM_PROVIDERS.items():
        name = f"{provider.upper()}_API_BASE"
        launch.set_url(providers.redirect(provider, variable(name), usual), name)


def _config(launch: Launch, value: str, config_folder: Path | None) -> Document:
    """A value of -c is `key=value`, or the path of a file whose suffix is taken to be `.yaml`."""
    if "=" in value:
        return parse_assignment(value)
    name = f"{splitext(value)[0]}.yaml"
    return read_yaml(first_file(launch.folders.path(name), config_folder and config_folder / name))


def _dotenv(launch: Launch) -> Document:
    home = launch.folders.home
    if moved := launch.path_in("MSWEA_GLOBAL_CONFIG_DIR"):
        paths = [moved / ".env"]
    else:
        paths = [
            (launch.path_in("XDG_CONFIG_HOME") or home / ".config") / "mini-swe-agent/.env",
            home / "Library/Application Support/mini-swe-agent/.env",
        ]
        if windows := launch.path_in("LOCALAPPDATA"):
            paths.append(windows / "mini-swe-agent/mini-swe-agent/.env")
    # LiteLLM, on import, also reads the first .env above the place where it is installed.
    if program := shutil.which(launch.command[0], path=launch.environment.get("PATH")):
        paths += launch.folders.upward(".env", start=Path(program).resolve().parent)
    return read_dotenv(*paths)
