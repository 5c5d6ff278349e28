"""Upstream errors are read by their meaning. The wordings follow real servers'; some are paraphrases."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transom.engine.calls import Failure
from transom.engine.causes import of_upstream
from transom.upstream.refusals import read_refusal
from transom.window.inputs import Cause, Refusal

SAMPLES = Path(__file__).parents[2] / "shared" / "upstream_errors.json"


def envelope(message, **fields):
    return json.dumps({"error": {"message": message, "type": "invalid_request_error", **fields}}).encode()


def wrapped(message):
    """The message as servers and gateways deliver it."""
    inner = envelope(message)
    return [
        inner,
        message.encode(),
        json.dumps({"detail": message}).encode(),
        b"[" + inner + b"]",
        envelope("Provider returned error", metadata={"raw": inner.decode()}),
        envelope(f"litellm.BadRequestError: OpenAIException - Error code: 400 - {json.loads(inner)!r}"),
        envelope(f"upstream answered 400: {json.dumps(json.loads(inner), ensure_ascii=False)}"),
        json.dumps({"type": "response.failed", "response": {"error": {"message": message}}}).encode(),
    ]


# message, limit, prompt tokens
OVERFLOWS = [
    ("This model's maximum prompt length is 131072 but the request contains 140500 tokens.", 131072, 140500),
    ("Input length (9000) exceeds model's maximum context length (8192).", 8192, 9000),
    ("Input length 9000 exceeds the maximum allowed input length of 8192 tokens.", 8192, 9000),
    ("Input tokens exceed the configured limit of 272000 tokens. Your messages resulted in 280100 tokens.",
     272000, 280100),
    ("prompt token count of 70100 exceeds the limit of 64000", 64000, 70100),
    ("Prompt has 40,100 tokens, but the configured context size is 32,768 tokens", 32768, 40100),
    ("Prompt contains 40100 tokens and 0 draft tokens, too large for model with 32768 maximum context length",
     32768, 40100),
    ("Prompt tokens (9000) exceeds context size (8192)", 8192, 9000),
    ("The prompt is too long: 9000, model maximum context length: 8191", 8191, 9000),
    ("The decoder prompt (length 9000) is longer than the maximum model length of 8192.", 8192, 9000),
    ("Please reduce the length of the messages or completion. Current length is 9000 while limit is 8192", 8192, 9000),
    ("<400> InternalError.Algo.InvalidParameter: Range of input length should be [1, 30720]", 30720, None),
    ("Input validation error: `inputs` must have less than 4096 tokens. Given: 5000", 4096, 5000),
    ("too many tokens: total number of tokens in the prompt cannot exceed 4081 - received 5000.", 4081, None),
    ("The input token count exceeds the maximum number of tokens allowed 1048576.", 1048576, None),
    ("Context Window exceeded for given call. Model=gpt-4, Max Input Tokens=8192, Got=9000", 8192, None),
    ("The number of tokens to keep from the initial prompt is greater than the context length (n_keep: 5000 >= "
     "n_ctx: 4096).", 4096, None),
    ("Your conversation does not fit the 8192-token context of this deployment.", 8192, None),
    ("Context length 9000 exceeds the maximum of 8192", 8192, None),
    ("Request has 9000 tokens but the limit is 8192.", 8192, 9000),
    ("Context window is 8192 tokens; you sent 9000.", 8192, 9000),
    ("This endpoint's maximum context length is 8192 tokens. However, you requested about 9500 tokens (8000 of text "
     "input, 1500 of tool input).", 8192, None),
    ("prompt too long; exceeded max context length by 1200 tokens", None, None),
    ("Context window is 128k tokens, you requested 256k tokens", None, None),
    ("the input length exceeds the context length", None, None),
    ("Context size has been exceeded.", None, None),
    ("invalid params, context window exceeds limit (2013)", None, None),
    ("Total tokens of image and text exceed max message tokens.", None, None),
    ("Prompt exceeds max length", None, None),
    ("输入内容超过模型最大长度", None, None),
]  # fmt: skip

OVERFLOWS_WITH_OUTPUT = [
    ("This model's maximum context length is 8192 tokens. However, you requested 9000 tokens (5000 in the messages, "
     "4000 in the completion). Please reduce the length of the messages or completion.", 8192, 5000),
    ("'max_tokens' or 'max_completion_tokens' is too large: 8000. This model's maximum context length is 8192 tokens "
     "and your request has 500 input tokens (8000 > 8192 - 500).", 8192, 500),
    ("Requested token count exceeds the model's maximum context length of 8192 tokens. You requested a total of 9000 "
     "tokens: 5000 tokens from the input messages and 4000 tokens for the completion.", 8192, 5000),
    ("Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8193. Given: 5000 `inputs` tokens and "
     "4000 `max_new_tokens`", 8193, 5000),
    ("This endpoint's maximum context length is 8192 tokens. However, you requested about 9000 tokens (5000 of text "
     "input, 4000 in the output).", 8192, 5000),
    ("max_tokens=9000 cannot be greater than max_model_len=8192.", 8192, None),
]  # fmt: skip

WORDINGS = {
    Cause.TOOLS: [
        "This model doesn't support tool use in streaming mode.",
        "Tool calling is not supported for model: small-24b",
        "model features function calling not support",
        "Function calling is not enabled for models/gemma-3-27b-it",
        "Invalid request content: The model does not support tool use but tools or tool_choice have been specified.",
        "Unrecognized request argument supplied: tools",
        "Unsupported tool_call_parser: None",
        "openai does not support parameters: ['tools', 'tool_choice'], for model=o1-mini",
        "'tools' : maximum number of items is 128",
        "At most 512 function declarations can be specified.",
        "Failed to parse tool call arguments as JSON: [json.exception.parse_error.101] unexpected end of input",
        "Failed to parse input at pos 12: <tool_call>the prompt is too long",
        "The model produced output that does not match the expected peg-native format",
        "error parsing tool call: raw='rate limit', err=invalid character",
    ],
    Cause.TOOL_CHOICE: [
        "tool_choice 'required' is incompatible with thinking enabled",
        "Thinking may not be enabled when tool_choice forces tool use.",
        "No endpoints found that support the provided 'tool_choice' value.",
        "This model doesn't support the toolConfig.toolChoice.any field.",
        "Tool choice must be auto",
    ],
    Cause.ROLE: [
        "developer is not one of ['system', 'assistant', 'user', 'tool', 'function']",
        "[1214] Incorrect role information",
        "invalid role 'developer', must be one of: system, user, assistant, tool",
        "Unsupported value: 'messages[0].role' does not support 'system' with this model.",
        "Input tag 'developer' found using 'role' does not match any of the expected tags: 'system', 'user'",
        "System role not supported",
        "Developer instruction is not enabled for models/gemma-3-27b-it",
        "Unexpected role 'system' after role 'assistant'",
        "Only one system message is allowed",
        "\n------------\nWhile executing CallExpression at line 85, column 32 in source:\n...first %}↵ "
        "{{- raise_exception('System message must be at the beginnin...\n      ^\n"
        "Error: Jinja Exception: System message must be at the beginning.",
    ],
    Cause.ROLE_ORDER: [
        "After the optional system message, conversation roles must alternate user/assistant/user/assistant/...",
        "Expected last role User or Tool (or Assistant with prefix True) for serving but got assistant",
        "deepseek-reasoner does not support successive user or assistant messages",
        "A conversation must start with a user message.",
        'messages: first message must use the "user" role',
        "No user query found in messages.",
    ],
    Cause.REASONING_MISSING: [
        "Missing `reasoning_content` field in the assistant message at message index 2.",
        "messages.1.content.0.type: Expected `thinking` or `redacted_thinking`, but found `tool_use`.",
        "Gemini models require reasoning details to be preserved in each request.",
    ],
    Cause.REASONING_INVALID: [
        "The encrypted content gAAA...DQ== could not be verified.",
        "Corrupted thought signature.",
        "Unable to submit request because Thought signature is not valid.",
        "Item 'fc_1' of type 'function_call' was provided without its required 'reasoning' item: 'rs_1'.",
        "'messages.2' : for 'role:assistant' the following must be satisfied[('messages.2' : property "
        "'reasoning_content' is unsupported)]",
    ],
    Cause.STREAM_OPTIONS: [
        "Unknown parameter: 'stream_options'.",
        "Unrecognized request argument supplied: stream_options",
        'Invalid JSON payload received. Unknown name "stream_options": Cannot find field.',
    ],
    Cause.INCLUDE: [
        "Encrypted content is not supported with this model.",
        "Unknown parameter: 'include'.",
        "include value reasoning.encrypted_content is not supported",
    ],
    Cause.OTHER: [
        "Tokens per minute limit exceeded - too many tokens processed.",
        "Too many tokens, please wait before trying again.",
        "This request would exceed your organization's limit of 30,000 input tokens per minute. Reduce the prompt.",
        "This request requires more credits, or fewer max_tokens.",
        "You exceeded your current quota",
        "Invalid token: the request could not be authenticated",
        "max_tokens is too large: 32000. This model supports at most 16384 completion tokens, whereas you gave 32000.",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
        "Range of max_tokens should be [1, 8192]",
        "The maximum tokens you requested exceeds the model limit of 4096.",
        "`max_tokens` must be less than or equal to `8192`, the maximum value for `max_tokens` is less than the "
        "`context_window` for this model",
        "`max_tokens` must be greater than `thinking.budget_tokens`",
        "messages.0.content.1.image: image exceeds 5 MB maximum",
        "context deadline exceeded",
        "The model `gpt-9` does not exist or you do not have access to it.",
        "Unsupported parameter: 'parallel_tool_calls' is not supported with this model.",
        "Invalid schema for function 'search': 'q' is not of type 'object'.",
        "messages.2: `tool_use` ids were found without `tool_result` blocks immediately after: toolu_1.",
        "'messages.1' : for 'role:user' the following must be satisfied[('messages.1.content' : Value is not "
        "nullable)]",
        "Previous response with id 'resp_1' not found.",
        "Internal server error",
    ],
}


@pytest.mark.parametrize(
    ("message", "limit", "prompt", "output_counts"),
    [(*row, False) for row in OVERFLOWS] + [(*row, True) for row in OVERFLOWS_WITH_OUTPUT],
)
def test_an_overflow_gives_its_figures(message, limit, prompt, output_counts):
    assert {read_refusal(400, body) for body in wrapped(message)} == {
        Refusal(Cause.OVERFLOW, limit, prompt, output_counts)
    }


@pytest.mark.parametrize(
    "message", ["Request payload size exceeds the limit: 20971520 bytes.", "413 Request Entity Too Large"]
)
def test_too_many_bytes_are_an_overflow_that_names_no_limit(message):
    assert {read_refusal(400, body) for body in wrapped(message)} == {Refusal(Cause.OVERFLOW)}


@pytest.mark.parametrize(
    "message",
    [
        "Upstream request failed: [invalid_request_error] request contains 52 images, exceeding the maximum of 50 "
        "allowed per request",
        "too many URL images in request (max 20)",
        "Too many images in request: 11 images provided, but the model supports a maximum of 10 images.",
        "At most 5 image(s) may be provided in one request.",
        "请求中的图像过多",
    ],
)
def test_too_many_images_are_an_overflow_that_names_no_limit(message):
    assert {read_refusal(400, body) for body in wrapped(message)} == {Refusal(Cause.OVERFLOW)}


@pytest.mark.parametrize(("cause", "message"), [(cause, m) for cause, messages in WORDINGS.items() for m in messages])
def test_a_wording_is_read_by_its_meaning(cause, message):
    assert {read_refusal(400, body) for body in wrapped(message)} == {Refusal(cause)}


def test_a_lower_bound_is_not_the_prompts_size():
    message = (
        "This model's maximum context length is 8192 tokens. However, you requested 500 output tokens and your "
        "prompt contains at least 7693 input tokens, for a total of at least 8193 tokens."
    )
    assert read_refusal(400, envelope(message)) == Refusal(Cause.OVERFLOW, 8192)


def test_a_code_is_enough():
    assert read_refusal(400, envelope("Bad request", code="context_length_exceeded")) == Refusal(Cause.OVERFLOW)


def test_a_validation_error_is_read_by_its_location():
    detail = [{"loc": ["body", "messages", 0, "role"], "msg": "Input should be 'system' or 'user'", "input": "x"}]
    assert read_refusal(422, json.dumps({"detail": detail}).encode()).cause is Cause.ROLE


def test_a_rate_limit_is_known_by_its_status_inside_a_stream_too():
    assert read_refusal(400, envelope("Too many tokens")).cause is Cause.OVERFLOW
    assert read_refusal(429, envelope("Too many tokens")).cause is Cause.OTHER
    assert read_refusal(200, envelope("Too many tokens", code=429)).cause is Cause.OTHER


@pytest.mark.parametrize(
    "said",
    [
        "This model's maximum context length is 512 tokens. However, you requested 900 tokens.",
        "context_length_exceeded",
        "why do I get\nmodel does not support tools",
        "log " * 5_000 + "prompt is too long: 900 tokens > 512 maximum",
    ],
    ids=["overflow", "code", "two lines", "long"],
)
def test_echoed_text_decides_nothing(said):
    echoes = [
        envelope(f"Invalid value: '{said}'. Supported values are: 'text' and 'image_url'."),
        envelope(f"messages[0]: invalid type: string {json.dumps(said)}, expected a sequence"),
        envelope(str([{"type": "list_type", "msg": "Input should be a valid list", "input": said}])),
        envelope(f"Input should be a valid list [type=list_type, input_value={said!r}]"),
        envelope(f"Could not process content: {said}"),
        envelope("Your text was flagged", metadata={"flagged_input": said}),
        json.dumps({"detail": [{"msg": "Field required", "input": {"message": said}}]}).encode(),
        json.dumps({"response": {"instructions": said, "error": {"message": "Server error"}}}).encode(),
    ]
    assert [read_refusal(400, body) for body in echoes] == [Refusal(Cause.OTHER)] * len(echoes)


def test_an_echo_does_not_hide_the_error():
    body = envelope(f"Input '{'my rate limit is 100 ' * 1_000}' exceeds the context length of 8192 tokens")
    assert read_refusal(400, body) == Refusal(Cause.OVERFLOW, 8192)


@pytest.mark.parametrize("unit", [b"[", b"'", b" '", b"\\", b"9", b" ", b"\xff", b'{"error":', b"error: '", b"limit "])
def test_a_huge_odd_body_is_no_refusal(unit):
    assert read_refusal(400, unit * 200_000) == Refusal(Cause.OTHER)


@settings(derandomize=True, deadline=None, database=None)
@given(st.binary() | st.text().map(lambda text: envelope(f"prompt is too long {text}")))
def test_any_body_can_be_read(body):
    refusal = read_refusal(400, body)
    assert refusal.limit is None or refusal.limit > 0


CAUSES_OF_KINDS = {
    "tools_refused": Cause.TOOLS,
    "too_many_tools": Cause.TOOLS,
    "tool_choice_refused": Cause.TOOL_CHOICE,
    "role_refused": Cause.ROLE,
    "system_position": Cause.ROLE,
    "role_order": Cause.ROLE_ORDER,
    "thinking_prefix_mismatch": Cause.REASONING_INVALID,
    "stream_options_refused": Cause.STREAM_OPTIONS,
}


def expected_cause(sample):
    if sample["kind"].startswith("overflow") or sample["status"] == 413:
        return Cause.OVERFLOW
    if sample["kind"] == "reasoning_state":
        signed = sample["provider"] in ("anthropic", "openai-responses")
        return Cause.REASONING_INVALID if signed else Cause.REASONING_MISSING
    return CAUSES_OF_KINDS.get(sample["kind"], Cause.OTHER)


@pytest.mark.skipif(not SAMPLES.exists(), reason="the collected samples are not here")
def test_every_collected_sample():
    samples = [sample for sample in json.loads(SAMPLES.read_text()) if sample["body"] is not None]
    assert samples
    for sample in samples:
        body = sample["body"]
        lines = body.splitlines() if isinstance(body, str) else [f"data: {json.dumps(body)}"]
        errors = [line[6:] for line in lines if line.startswith("data: ") and "response.created" not in line]
        with_output = sample["kind"] == "overflow_with_output"
        signature = (sample["provider"], sample["kind"]) == ("gemini", "reasoning_state")
        expected = Refusal(expected_cause(sample), sample["limit"], sample["prompt_tokens"], with_output, signature)
        assert {read_refusal(sample["status"], error.encode()) for error in errors} == {expected}, body


@pytest.mark.parametrize(
    "message", [*(messages[0] for messages in WORDINGS.values()), "Invalid fallback_credit_token."]
)
def test_a_refusal_that_transom_understands_has_a_sentence_of_its_own(message):
    is_understood = read_refusal(400, envelope(message)).cause is not Cause.OTHER
    assert ("it refused the request" not in of_upstream(Failure(400, envelope(message)))) == is_understood
