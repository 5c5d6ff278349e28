"""aider and mini-swe-agent both call LiteLLM, which finds each of these providers in `NAME_API_BASE`."""

from transom.launcher.providers import OPENROUTER

LITELLM_PROVIDERS = {
    "deepseek": "https://api.deepseek.com/beta",
    "groq": "https://api.groq.com/openai/v1",
    "openrouter": OPENROUTER,
}
