"""Claude Code. Its own compaction stays on, since without it a prompt that is too long ends the session."""

import json
from collections.abc import Mapping

from transom.launcher.documents import Document, first_file, is_on, merged, parse_json, read_json, table
from transom.launcher.launch import NEVER, Launch
from transom.launcher.providers import ANTHROPIC

_ADDRESS = "ANTHROPIC_BASE_URL"
_CLOUDS = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY")
_KEPT_ON_RESUME = ("--settings", "--setting-sources", "--model")
# It compacts here for a model that it takes to have 200,000 tokens. No request says what it takes a model to have.
_COMPACTS_AT = 167_000
_VARIABLES = {
    # These two make it compact as late as it can, whatever the user has set.
    "CLAUDE_AUTOCOMPACT_PCT_OVERRIDE": "100",
    "CLAUDE_CODE_AUTO_COMPACT_WINDOW": "1000000",
    # If the user has turned compaction off, it would stop at "Prompt is too long" before Transom could roll over.
    "CLAUDE_CODE_BLOCKING_LIMIT_OVERRIDE": str(NEVER),
    # A session in the background would outlive the proxy, and retry for ever.
    "CLAUDE_CODE_DISABLE_AGENT_VIEW": "1",
}


def redirect(launch: Launch) -> None:
    flagged = _flagged_settings(launch)
    project = table(_project_settings(launch), "env")
    user = table(_user_settings(launch), "env")
    in_settings = merged(table(flagged, "env"), project, user)
    if any(is_on(in_settings.get(name) or launch.environment.get(name)) for name in _CLOUDS):
        launch.refuse(f"it is set to use Bedrock, Vertex or Foundry, which ignore {_ADDRESS}. Unset CLAUDE_CODE_USE_*.")
    if launch.command.has("--bg", "--background"):
        launch.refuse("a session in the background would outlive the proxy. Point it at `transom serve` instead.")
    if not (table(flagged, "env").get(_ADDRESS) or launch.providers.has_named_upstream):
        _check_address_applies(launch, project, user)

    given = in_settings.get(_ADDRESS) or launch.environment.get(_ADDRESS)
    url = launch.providers.redirect("anthropic", given, ANTHROPIC)
    if not url:
        return
    _follow_session(launch)
    variables = {_ADDRESS: url, **_VARIABLES}
    launch.variables |= variables
    # Settings override variables. The file is passed only then, as the resume command that it prints would name it.
    if in_settings.keys() & variables.keys():
        settings = json.dumps(merged({"env": variables}, flagged))
        launch.command.replace("--settings", value=launch.write("settings.json", settings))
    # Tool search is on before Anthropic, and any other address turns it off.
    if not (given or launch.providers.has_named_upstream):
        launch.variables["ENABLE_TOOL_SEARCH"] = launch.environment.get("ENABLE_TOOL_SEARCH") or "true"
    launch.compacts_at = _COMPACTS_AT
    launch.changes += ["compacts only as a last resort", "has no background sessions"]


def _flagged_settings(launch: Launch) -> Document:
    text = (launch.command.value("--settings") or "").strip()
    if text.startswith("{"):
        return parse_json(text, "--settings")
    path = launch.folders.path(text)
    if path and not first_file(path):
        launch.refuse(f"--settings: {text} is not a file. Correct its path, or leave the flag out.")
    return read_json(path)


def _project_settings(launch: Launch) -> Document:
    folders = launch.folders
    local = ".claude/settings.local.json"
    return read_json(folders.current / local, folders.in_repository(local), folders.current / ".claude/settings.json")


def _user_settings(launch: Launch) -> Document:
    moved = launch.path_in("CLAUDE_CONFIG_DIR")
    home = launch.folders.home
    return read_json((moved or home / ".claude") / "settings.json", (moved or home) / ".claude.json")


def _check_address_applies(launch: Launch, project: Document, user: Document) -> None:
    # Claude Code follows a project's settings only once the user trusts the folder, and Transom cannot tell if they do.
    if project.get(_ADDRESS) and launch.folders.in_project:
        launch.refuse("this project's settings name a provider. If it may have your key, name it with --upstream.")
    if user.get(_ADDRESS) and launch.command.has("--setting-sources"):
        launch.refuse(
            "your settings name a provider, and --setting-sources may leave them out. "
            "Name the provider with --upstream."
        )


def _follow_session(launch: Launch) -> None:
    command = launch.command
    if command.has("--no-session-persistence"):
        return
    start = command.keeping(*_KEPT_ON_RESUME)

    def on_request(headers: Mapping[str, str]) -> None:
        if session := headers.get("x-claude-code-session-id"):
            launch.resume = [*start, "--resume", session]

    launch.on_request = on_request
    # The user may leave a resumed session before it has made a request.
    resumed = command.value("--resume", "-r")
    if resumed and not resumed.startswith("-"):
        launch.resume = [*start, "--resume", resumed]
    elif command.has("--continue", "-c"):
        launch.resume = [*start, "--continue"]
