"""How litellm reaches a provider, and with whose key."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from transom.config.schema import CREDENTIAL
from transom.errors import Problem
from transom.upstream.backend import Headers

CHAT_ONLY_PROVIDER = "hosted_vllm"

# What litellm wants at the end of a provider's URL, in place of the "/v1" that a user may have written.
URL_ENDINGS = {"anthropic": "", "bedrock": "", "vertex_ai": "", "gemini": "/v1beta", CHAT_ONLY_PROVIDER: "/v1"}
URL_VERSION = re.compile(r"/v\d\w*$")

# litellm reads a key such as "os.environ/NAME" or "oidc/file/PATH" as the place where the real key is.
KEY_REFERENCES = ("os.environ/", "oidc/")

GOOGLE_CREDENTIALS = ("vertex_credentials", "VERTEXAI_CREDENTIALS", "GOOGLE_APPLICATION_CREDENTIALS")


@dataclass(frozen=True)
class LitellmRoute:
    model: str
    api_base: str | None
    api_key: str | None = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)
    timeout: float
    chat_only: bool

    def arguments(self, litellm: ModuleType, headers: Headers) -> dict[str, Any]:
        """litellm's own arguments. Of a request, only its key and its beta flags can get into them."""
        model = f"{CHAT_ONLY_PROVIDER}/{self.model}" if self.chat_only else self.model
        provider = model.partition("/")[0]
        if provider == "vertex_ai":
            self._require_google_credentials()
        arguments = {"model": model, "timeout": self.timeout, "num_retries": 0, "max_retries": 0, "drop_params": True}
        if self.chat_only:
            arguments["use_chat_completions_api"] = True
        elif "claude" in model and (flags := [value for name, value in headers if name == "anthropic-beta"]):
            arguments["extra_headers"] = {"anthropic-beta": ",".join(flags)}
        if self.api_base:
            arguments["api_base"] = _api_base(self.api_base, provider)
        if key := self.api_key or (self._takes_client_key(litellm) and _client_key(headers)):
            arguments["api_key"] = key
        return arguments | dict(self.options)

    def _require_google_credentials(self) -> None:
        # Without them litellm's native code asks the metadata server, whatever NO_GCE_CHECK says.
        named = any(self.options.get(name) or os.environ.get(name) for name in GOOGLE_CREDENTIALS)
        if not named and os.environ.get("NO_GCE_CHECK") == "true":
            raise Problem(
                401,
                "no_credentials",
                "Transom has no credentials for Vertex AI. Set vertex_credentials in litellm_options or "
                "GOOGLE_APPLICATION_CREDENTIALS, or NO_GCE_CHECK=false to use the machine's own identity.",
            )

    def _takes_client_key(self, litellm: ModuleType) -> bool:
        if any(map(CREDENTIAL.search, self.options)):
            return False
        if self.chat_only:
            return True
        missing = [name for name in litellm.validate_environment(self.model)["missing_keys"] if "_API_KEY" in name]
        return bool(missing) and not any(name in os.environ for name in missing)


def _api_base(url: str, provider: str) -> str:
    if provider not in URL_ENDINGS:
        return url
    url = url.removesuffix("/v1")
    return url if URL_VERSION.search(url) else url + URL_ENDINGS[provider]


def _client_key(headers: Headers) -> str | None:
    sent = dict(headers)
    key = sent.get("x-api-key") or sent.get("authorization", "").partition(" ")[2].strip()
    return None if key.startswith(KEY_REFERENCES) else key
