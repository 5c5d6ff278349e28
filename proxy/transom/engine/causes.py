"""Why a request failed or went unmanaged, for people.

Errors quote messages and keys, so a cause is made only of the words in this file.
"""

import re

from transom.engine.calls import Failure
from transom.upstream.refusals import read_refusal
from transom.upstream.wording import own_words
from transom.window.inputs import Cause
from transom.wire.request import Request

CLIENT_LEFT = "The client left before the reply had ended."
STORED_UPSTREAM = "Its history is held by the provider, where Transom cannot see it."
NO_MESSAGES = "It has no messages."
SAVED_IN_MODEL = "Messages that are saved in the model take over half of its window, and Transom cannot shorten them."
NO_USABLE_HANDOFF = "The model's answers were no usable handoff, or the ask did not fit its window."

_BY_STATUS = {
    200: "it sent an error inside its reply",
    400: "it refused the request",
    401: "it refused the key",
    402: "the account has no credit",
    403: "the key may not do this",
    404: "it has no such model or route",
    408: "it timed out",
    413: "the request is too large",
    422: "it refused the request",
    429: "a rate limit or a quota was reached",
    502: "it could not be reached, or its answer was broken",
    503: "it is unavailable",
    504: "it timed out",
    529: "it is overloaded",
}
_BY_REFUSAL = {
    Cause.OVERFLOW: "the request is too large for the model",
    Cause.TOOLS: "it refused the tools, or could not read a call",
    Cause.TOOL_CHOICE: "it refused the tool choice",
    Cause.ROLE: "it refused a message's role",
    Cause.ROLE_ORDER: "it refused the order of the messages",
    Cause.REASONING_MISSING: "it wants earlier reasoning back",
    Cause.REASONING_INVALID: "it refused earlier reasoning",
    Cause.MESSAGE_FIELD: "it refused a field of a message",
    Cause.STREAM_OPTIONS: "it refused to report usage in a stream",
    Cause.INCLUDE: "it refused to include encrypted reasoning",
    Cause.TURN_TOKEN: "it refused a resumption token or a fallback credit token",
    Cause.SUBSCRIPTION: "the subscription does not cover this request",
}
# These are the usual wordings of troubles that a status does not tell apart.
_BY_WORDING = {
    r"credit balance|insufficient (?:credit|balance|funds)": "the account has no credit",
    r"invalid (?:json )?schema|schema is invalid": "it found a JSON schema invalid",
    r"out of memory|failed to allocate|requires more system memory": "it is out of memory",
}
_TELLING = re.compile(
    r"\b(?:temperature|top_[pk]|max_(?:completion_|output_)?tokens|reasoning_effort|budget_tokens|response_format"
    r"|(?:frequency|presence)_penalty|logprobs|logit_bias|stream_options|service_tier|cache_control|image_url"
    r"|tool_call_id|tool_use_id|parallel_tool_calls|insufficient_quota|rate_limit_e(?:xceeded|rror)|overloaded_error"
    r"|model_not_found|content_filter|content_policy_violation|invalid_api_key|unsupported_(?:parameter|value))\b"
)
_OWN = {
    "upstream_unavailable": "The upstream could not be reached, or broke off.",
    "upstream_timeout": "The upstream timed out.",
    "bad_upstream_response": "The upstream's answer was empty, too large, or not in the API's format.",
    "upstream_not_named": "No upstream is named for this request. Set --upstream.",
    "rollout_limit_exceeded": "Its rollout has spent its token limit.",
    "previous_response_not_found": "Its previous_response_id is unknown or has expired.",
    "invalid_request": "Transom found the request invalid. The client was told why.",
    "invalid_api_key": "Its API key is missing or was refused.",
    "model_not_allowed": "Its key may not use this model.",
    "model_not_found": "There is no such model.",
    "origin_not_allowed": "It came from a web page whose Origin is not under [server] allowed_origins.",
    "host_not_allowed": "Its Host is not under [server] allowed_hosts.",
    "route_not_allowed": "Its key may not use this route, or what the provider stores.",
    "request_too_large": "Its body is over [server] max_body_bytes.",
    "too_many_messages": "Its history has too many messages.",
    "too_many_values": "Its body has too many JSON values.",
    "admin_key_not_forwarded": "It was sent with Transom's metrics key or admin key, which never goes upstream.",
    "metrics_only": "It was sent with a key that only reads metrics.",
    "overloaded": "Too many large requests were open ([server] max_open_bytes).",
    "out_of_memory": "Transom was out of memory.",
    "request_timeout": "Its body stopped arriving.",
    "unsupported_encoding": "Its Content-Encoding is not one that Transom reads.",
    "websocket_not_supported": "It asked for a WebSocket, which Transom does not take.",
    "internal_error": "It failed inside Transom, or in the app around it. The log has the details.",
}


def of_upstream(failure: Failure) -> str:
    status, body = failure
    words = own_words(body)
    what = next((meaning for wording, meaning in _BY_WORDING.items() if re.search(wording, words)), None)
    if body and not what:
        what = _BY_REFUSAL.get(read_refusal(status, body).cause)
    named = sorted(set(_TELLING.findall(words)))
    return (
        f"The upstream answered {status}: {what or _meaning(status)}."
        + f" Its error names {', '.join(named)}." * bool(named)
    )


def of_problem(status: int, code: str) -> str:
    """A translated route's codes are the provider's own, so one that is not listed is not repeated."""
    return _OWN.get(code) or f"It ended with status {status}: {_meaning(status)}."


def why_unmanaged(request: Request, enabled: bool, command: str) -> str:
    """Empty for a request that Transom manages."""
    if not enabled:
        return "Its model has enabled = false."
    if command == "off":
        return "It has the header x-transom: off."
    if not request.is_readable:
        return "Transom could not read its history or one of its fields, and left it for the upstream to judge."
    if request.api.is_self_managed(request):
        return "It asks the provider to truncate, compact or edit its context."
    return ""


def _meaning(status: int) -> str:
    return _BY_STATUS.get(status) or ("it failed" if status >= 500 else "it refused the request")
