"""For each API: what of a request litellm may see, and how its answers go on the wire."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from transom.errors import Problem, invalid
from transom.upstream.litellm import answers
from transom.upstream.litellm.answers import Json
from transom.wire import apis

# litellm runs these tools itself, on hosts and models that the tool's own fields name.
TOOLS_RUN_BY_LITELLM = ("advisor", "file_search", "mcp")


@dataclass(frozen=True)
class LitellmApi:
    function: str
    parameters: str
    """All that is passed on. Any other name could be one of litellm's own arguments."""
    required: tuple[str, ...]
    error: Callable[[Problem], Json]
    error_event: Callable[[Problem], Json]
    whole: Callable[[Json], Json] = dict
    stream: Callable[[AsyncIterator[Json]], AsyncIterator[Json]] = aiter
    end: bytes = b""

    def arguments(self, request: Json) -> Json:
        arguments = {name: request[name] for name in self.parameters.split() if request.get(name) is not None}
        for name in self.required:
            if name not in arguments:
                raise invalid(f"The request has no `{name}`.", name)
        for name in ("messages", "input", "tools"):
            value = arguments.get(name, [])
            listed = isinstance(value, list) and all(isinstance(each, dict) for each in value)
            if not listed and not (name == "input" and isinstance(value, str)):
                raise invalid(f"`{name}` must be a list of objects.", name)
        for tool in arguments.get("tools", []):
            if str(tool.get("type")).startswith(TOOLS_RUN_BY_LITELLM):
                raise invalid(f"A translated route cannot run a hosted `{tool['type']}`.", "tools")
        return arguments


def _openai_error(problem: Problem) -> Json:
    kind = "invalid_request_error" if problem.status < 500 else "server_error"
    return {"error": {"message": problem.message, "type": kind, "param": problem.param, "code": problem.code}}


def _responses_error_event(problem: Problem) -> Json:
    error = _openai_error(problem)
    return {**error, **error["error"], "type": "error"}


CHAT = LitellmApi(
    "acompletion",
    "messages stream stream_options tools tool_choice parallel_tool_calls functions function_call max_tokens "
    "max_completion_tokens temperature top_p top_k n stop seed frequency_penalty presence_penalty logit_bias logprobs "
    "top_logprobs response_format reasoning_effort thinking verbosity modalities audio prediction web_search_options "
    "service_tier store user safety_identifier prompt_cache_key prompt_cache_retention",
    ("messages",),
    _openai_error,
    _openai_error,
    whole=answers.completion,
    stream=answers.completion_chunks,
    end=b"data: [DONE]\n\n",
)
RESPONSES = LitellmApi(
    "aresponses",
    "input instructions stream tools tool_choice parallel_tool_calls max_output_tokens max_tool_calls temperature "
    "top_p top_logprobs text reasoning include truncation previous_response_id context_management service_tier store "
    "user safety_identifier prompt_cache_key prompt_cache_retention",
    ("input",),
    _openai_error,
    _responses_error_event,
    whole=answers.response,
    stream=answers.response_events,
)
MESSAGES = LitellmApi(
    "anthropic_messages",
    "messages system stream tools tool_choice max_tokens temperature top_p top_k stop_sequences thinking "
    "output_config output_format cache_control context_management service_tier",
    ("messages", "max_tokens"),
    apis.MESSAGES.error,
    apis.MESSAGES.error,
    whole=answers.message,
)

APIS = {"/chat/completions": CHAT, "/responses": RESPONSES, "/messages": MESSAGES}
