"""How litellm reaches a provider, with whose key, and what the provider said when it refused."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from transom.errors import Problem
from transom.upstream.backend import Headers

CHAT_ONLY_PROVIDER = "hosted_vllm"

# What litellm wants at the end of a provider's URL, in place of the "/v1" that a user may have written.
URL_ENDINGS = {"anthropic": "", "bedrock": "", "vertex_ai": "", "gemini": "/v1beta", CHAT_ONLY_PROVIDER: "/v1"}
URL_VERSION = re.compile(r"/v\d\w*$")

CREDENTIAL = re.compile(r"(key|key_id|token|secret|password|credentials)$", re.IGNORECASE)

# litellm reads a key such as "os.environ/NAME" or "oidc/file/PATH" as the place where the real key is.
KEY_REFERENCES = ("os.environ/", "oidc/")


@dataclass(frozen=True)
class Route:
    model: str
    api_base: str | None
    api_key: str | None = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)
    timeout: float
    chat_only: bool

    def arguments(self, litellm: ModuleType, headers: Headers) -> dict[str, Any]:
        """litellm's own arguments. Of a request, only the client's key can get into them."""
        model = f"{CHAT_ONLY_PROVIDER}/{self.model}" if self.chat_only else self.model
        arguments = {"model": model, "timeout": self.timeout, "num_retries": 0, "max_retries": 0, "drop_params": True}
        if self.api_base:
            arguments["api_base"] = _api_base(self.api_base, model.partition("/")[0])
        if key := self.api_key or (self._takes_client_key(litellm) and _client_key(headers)):
            arguments["api_key"] = key
        return arguments | dict(self.options)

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


def read_failure(error: BaseException, arguments: Mapping[str, Any]) -> Problem:
    """The provider's own status and words, from under the layers in which litellm wraps them."""
    causes = list(_causes(error))
    if own := next((cause for cause in causes if isinstance(cause, Problem)), None):
        return own
    cause = next((cause for cause in reversed(causes) if hasattr(cause, "status_code")), error)
    status = getattr(cause, "status_code", None)
    code, message = _words(str(getattr(cause, "message", cause)))
    return Problem(status if status in range(400, 600) else 502, code, _without_keys(message, arguments))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _words(text: str) -> tuple[str, str]:
    try:
        body, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
    except ValueError:
        return "upstream_error", text
    match body.get("error", body):
        case {"message": str(message), "code": str(code)} | {"message": str(message), "type": str(code)}:
            return code, message
        case {"message": str(message)} | str(message):
            return "upstream_error", message
    return "upstream_error", text


def _without_keys(text: str, arguments: Mapping[str, Any]) -> str:
    for name, value in (*arguments.items(), *os.environ.items()):
        if CREDENTIAL.search(name) and isinstance(value, str) and len(value) >= 8:
            text = text.replace(value, "[key]")
    return text
