"""The APIs that Transom manages, and their paths."""

from collections.abc import Mapping
from typing import NamedTuple

from transom.wire.api import Api
from transom.wire.chat.api import ChatApi
from transom.wire.messages.api import Messages
from transom.wire.ollama.api import Ollama
from transom.wire.request import Request
from transom.wire.responses.api import Responses

CHAT = ChatApi()
RESPONSES = Responses()
MESSAGES = Messages()
APIS: dict[str, Api] = {api.path: api for api in (CHAT, RESPONSES, MESSAGES, Ollama())}
COUNT_TOKENS = "/messages/count_tokens"


class Place(NamedTuple):
    api: Api
    prefix: str
    count_only: bool


def api_at(path: str) -> Place | None:
    """The API that a path ends in, under any prefix."""
    path = path.rstrip("/")
    for ending, api in (*APIS.items(), (COUNT_TOKENS, MESSAGES)):
        if path.endswith(ending):
            return Place(api, path.removesuffix(ending), ending == COUNT_TOKENS)
    return None


def api_of_errors(path: str, headers: Mapping[str, str]) -> Api:
    """The API whose shape a client expects of an error, on a route that is not known to be a model call."""
    if "anthropic-version" in headers:
        return MESSAGES
    return next((api for api in APIS.values() if api.error_routes and api.error_routes.fullmatch(path)), CHAT)


def is_model_call(request: Request) -> bool:
    """Apps and providers have other routes whose paths end in `/messages` or `/responses`."""
    return request.api is CHAT or (bool(request.params.model) and request.api.history_field in request.fields)
