"""aider. Its `.env` files override the environment, and its `set-env` list overrides them, so Transom adds to that."""

import json

from transom.launcher.clients.litellm_providers import LITELLM_PROVIDERS
from transom.launcher.documents import Document, read_dotenv, read_yaml
from transom.launcher.launch import NEVER, Launch
from transom.launcher.providers import ANTHROPIC, OPENAI

_SHORTEST_SPELLINGS = {
    "--openai-api-base": "--openai-api-b",
    "--set-env": "--set",
    "--env-file": "--env",
    "--config": "--con",
}


def redirect(launch: Launch) -> None:
    command = launch.command
    config = _config(launch)
    dotenv = _dotenv(launch, config)
    _check_spellings(launch, config)
    flagged = command.values("--set-env")
    if dotenv.get("AIDER_SET_ENV") and not flagged:
        launch.refuse(
            "AIDER_SET_ENV in a .env file would replace Transom's list. Set those variables in that file directly."
        )
    # Of the flags, the variable and the config, only the first that has a list counts.
    listed = _listed(launch.environment.get("AIDER_SET_ENV") or config.get("set-env"))
    in_files = dotenv | _assigned(flagged or listed)

    for name, url in _redirect_providers(launch, config, dotenv, in_files).items():
        if url:
            launch.variables[name] = url
            listed.append(f"{name}={url}")
        if url and flagged:
            command.replace("--set-env", key=name, value=url)
    # The config's list may hold keys, so it is kept off the command line.
    launch.variables["AIDER_SET_ENV"] = json.dumps(listed)
    command.replace("--max-chat-history-tokens", value=str(NEVER))
    launch.changes.append("does not compact")


def _redirect_providers(
    launch: Launch, config: Document, dotenv: Document, in_files: Document
) -> dict[str, str | None]:
    def variable(name: str) -> object:
        return in_files.get(name) or launch.environment.get(name)

    openai = (
        variable("OPENAI_BASE_URL")
        or launch.command.value("--openai-api-base")
        or dotenv.get("AIDER_OPENAI_API_BASE")
        or launch.environment.get("AIDER_OPENAI_API_BASE")
        or config.get("openai-api-base")
        or variable("OPENAI_API_BASE")
    )
    anthropic = variable("ANTHROPIC_API_BASE") or variable("ANTHROPIC_BASE_URL")
    urls = {
        "OPENAI_BASE_URL": launch.providers.redirect("openai", openai, OPENAI),
        "ANTHROPIC_API_BASE": launch.providers.redirect("anthropic", anthropic, ANTHROPIC),
    }
    for provider, usual in LITELLM_PROVIDERS.items():
        name = f"{provider.upper()}_API_BASE"
        urls[name] = launch.providers.redirect(provider, variable(name), usual)
    return urls


def _config(launch: Launch) -> Document:
    folders = launch.folders
    flagged = folders.path(launch.command.value("--config", "-c"))
    name = ".aider.conf.yml"
    return read_yaml(flagged, folders.current / name, folders.in_repository(name), folders.home / name)


def _dotenv(launch: Launch, config: Document) -> Document:
    folders = launch.folders
    named = launch.command.value("--env-file") or launch.environment.get("AIDER_ENV_FILE") or config.get("env-file")
    usual = (folders.current / ".env", folders.in_repository(".env"), folders.home / ".env")
    return read_dotenv(folders.path(named), *usual, folders.home / ".aider/oauth-keys.env")


def _check_spellings(launch: Launch, config: Document) -> None:
    """aider also takes these spellings. Read as absent, they would send the user's key to OpenAI."""
    for flag, shortest in _SHORTEST_SPELLINGS.items():
        shortened = [flag[:length] for length in range(len(shortest), len(flag))]
        if launch.command.has(*shortened) or flag in config:
            launch.refuse(f"write its {flag} in full, and in its config without dashes.")


def _listed(value: object) -> list[str]:
    """A variable holds a list as JSON, as `[a, b]`, or as its one item."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        try:
            value = json.loads(value)
        except ValueError:
            value = [item.strip() for item in value[1:-1].split(",")]
    items = value if isinstance(value, list) else [value]
    return [str(item) for item in items if item]


def _assigned(items: list[str]) -> dict[str, str]:
    pairs = (item.partition("=") for item in items)
    return {name.strip(): value.strip() for name, _, value in pairs}
