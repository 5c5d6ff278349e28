"""Any other command gets the variables that the OpenAI and Anthropic SDKs read."""

from transom.launcher.launch import Launch
from transom.launcher.providers import ANTHROPIC, OPENAI

_OF_OPENAI = ("OPENAI_BASE_URL", "OPENAI_API_BASE")
_OF_ANTHROPIC = "ANTHROPIC_BASE_URL"


def redirect(launch: Launch) -> None:
    environment = launch.environment
    openai = environment.get("OPENAI_BASE_URL") or environment.get("OPENAI_API_BASE")
    launch.set_url(launch.providers.redirect("openai", openai, OPENAI), *_OF_OPENAI)
    launch.set_url(launch.providers.redirect("anthropic", environment.get(_OF_ANTHROPIC), ANTHROPIC), _OF_ANTHROPIC)


def first_line(launch: Launch) -> str:
    names = (*_OF_OPENAI, _OF_ANTHROPIC)
    changed = ", ".join(name for name in names if launch.variables.get(name) != launch.environment.get(name))
    providers = " and ".join(launch.providers.reached)
    return (
        f"Transom has put its address in {changed}, and passes requests on to {providers}. "
        f"It does not know whether {launch.name} reads those variables."
    )
