"""When `tools = "auto"` makes a window quiet, so that it has no tools, guidance or reminder."""

from transom.engine.caller import Caller
from transom.upstream.backend import KEY_HEADERS, Target
from transom.upstream.models import ModelFacts

# Anthropic is reported to refuse such a token, or to bill it as extra usage, beside tools that are not Claude Code's.
_OAUTH_TOKEN = "sk-ant-oat"


def quiet_because(target: Target, known: ModelFacts, caller: Caller) -> str:
    """It is empty if the window may have the tools, or if the settings have decided."""
    if target.route.settings.tools != "auto":
        return ""
    for name, value in () if target.replaces_key else caller.headers:
        if name in KEY_HEADERS and _OAUTH_TOKEN in value:
            return "the request has Anthropic's OAuth token, which a Claude subscription logs in with"
    return known.small_because and f"the model is treated as small, since {known.small_because}"
