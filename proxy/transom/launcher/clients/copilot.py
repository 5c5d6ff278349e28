"""GitHub Copilot CLI, with a provider of the user's own. GitHub's own models cannot be given another address."""

from transom.launcher.launch import NEVER, Launch
from transom.launcher.providers import ANTHROPIC, OPENAI

_ADDRESS = "COPILOT_PROVIDER_BASE_URL"
_USUAL = {"openai": OPENAI, "anthropic": ANTHROPIC}


def redirect(launch: Launch) -> None:
    given = launch.environment.get(_ADDRESS)
    kind = (launch.environment.get("COPILOT_PROVIDER_TYPE") or "openai").lower()
    if not (given or launch.providers.has_named_upstream):
        launch.refuse(f"it would use GitHub's models, which Transom cannot reach. Name a provider in {_ADDRESS}.")
    if kind not in _USUAL:
        launch.refuse("Transom manages it only with a COPILOT_PROVIDER_TYPE of openai or anthropic.")
    launch.set_url(launch.providers.redirect(kind, given, _USUAL[kind]), _ADDRESS)
    launch.variables["COPILOT_PROVIDER_TRANSPORT"] = "http"
    launch.variables["COPILOT_PROVIDER_MAX_PROMPT_TOKENS"] = str(NEVER)
    launch.changes.append("does not compact")
