"""The providers that serve a config with no upstream, and whose keys each of them may get."""

import re
from typing import NamedTuple

from transom.errors import Problem, SetupError
from transom.upstream.backend import Backend, Body, Headers, Response, offered_keys


class Provider(NamedTuple):
    name: str
    url: str
    key_env: str


OPENAI = Provider("OpenAI", "https://api.openai.com/v1", "OPENAI_API_KEY")
ANTHROPIC = Provider("Anthropic", "https://api.anthropic.com/v1", "ANTHROPIC_API_KEY")
PROVIDERS = (OPENAI, ANTHROPIC)

_KEY_FORMS = {
    ANTHROPIC.name: r"sk-ant-",
    OPENAI.name: r"sk-(?:proj|svcacct|admin|None)-|sk-.*T3BlbkFJ",
    "OpenRouter": r"sk-or-",
    "Google": r"AIza|ya29\.",
    "Groq": r"gsk_",
    "xAI": r"xai-",
    "Hugging Face": r"hf_",
    "GitHub": r"gh[pousr]_|github_pat_",
    "Perplexity": r"pplx-",
    "NVIDIA": r"nvapi-",
    "Cerebras": r"csk-",
    "Fireworks": r"fw_",
    "Together": r"tgp_",
    "Amazon Bedrock": r"ABSK|bedrock-api-key-",
    "DeepSeek or Alibaba": r"sk-[0-9a-f]{32}$",
}


def provider_for(path: str, headers: Headers) -> Provider:
    """`path` follows `/v1`. On the routes that both have, only Anthropic's clients send its version header."""
    if path in ("/chat/completions", "/responses"):
        return OPENAI
    return ANTHROPIC if path.startswith("/messages") or "anthropic-version" in dict(headers) else OPENAI


def provider_of_held_key(variable: str, key: str) -> Provider:
    """Its form tells, or else the name of its variable."""
    issuer = _issuer(key)
    for provider in PROVIDERS:
        if issuer == provider.name if issuer else variable == provider.key_env:
            return provider
    raise SetupError(
        f"upstream.api_key_env: {variable} is not known to hold a key of OpenAI or Anthropic. "
        "Name the server that it is for: url under [upstream], or --upstream."
    )


def check_keys(provider: Provider, headers: Headers) -> None:
    for issuer in map(_issuer, offered_keys(dict(headers))):
        if issuer not in (None, provider.name):
            message = (
                f"This looks like a key of {issuer}, and with no upstream named the request would go to "
                f"{provider.name}. Start Transom with --upstream and the URL of the key's provider."
            )
            raise Problem(400, "upstream_not_named", message)


class Checked(NamedTuple):
    """A back end that leads to a default provider."""

    provider: Provider
    backend: Backend

    async def send(self, method: str, path: str, headers: Headers, body: Body) -> Response:
        check_keys(self.provider, headers)
        return await self.backend.send(method, path, headers, body)


def _issuer(key: str) -> str | None:
    return next((name for name, form in _KEY_FORMS.items() if re.match(form, key)), None)
