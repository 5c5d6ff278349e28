"""Read an upstream's error by its meaning.

Each rule is a row: a cause, and the ideas that must all appear in the error's own words. The first row that holds
decides, so errors that only resemble a repairable one come first.
"""

import re
from enum import StrEnum, auto

from msgspec import Struct

from transom.upstream.wording import own_words


class Cause(StrEnum):
    OVERFLOW = auto()
    TOOLS = auto()
    """Tools are refused, or there are too many, or the server cannot parse the model's call."""
    TOOL_CHOICE = auto()
    ROLE = auto()
    """A role is unknown, or a system message is not where it must be."""
    ROLE_ORDER = auto()
    REASONING_MISSING = auto()
    REASONING_INVALID = auto()
    STREAM_OPTIONS = auto()
    INCLUDE = auto()
    """The Responses API's `include: reasoning.encrypted_content` is refused."""
    OTHER = auto()


class Refusal(Struct, frozen=True):
    cause: Cause
    limit: int | None = None
    prompt_tokens: int | None = None
    """The prompt's size, if the error gives it exactly."""
    output_counts: bool = False
    """The error blames prompt and max tokens together, and the prompt alone may fit."""


# Credentials, payment, time-outs and rate limits.
_NOT_THE_REQUEST = frozenset({401, 402, 403, 407, 408, 429})

_RATE = (
    r"rate.?limit|\bper.(?:second|min|hour|day|month)|\b[tr]p[mdh]\b|quota|throttl|too many requests|please wait"
    r"|\bcredits?\b|\bbalance\b|billing|\b(?:daily|weekly|monthly)\b|overloaded|budget has been|api.?key"
)
_WINDOW = (
    r"\bcontext[ _-]?(?:length|window|size|limit)|\bn_ctx\b|\bnum_ctx\b|max_model_len|model(?:'s)? (?:max\w* )?len"
    r"|max_seq_len|sequence length|(?:prompt|input) (?:token )?(?:length|limit)|(?:max\w*|available|model's) context\b"
)
_EXCEEDS = (
    r"exceed|overflow|too (?:long|large|big|many|small)|(?:longer|larger|greater|more|bigger) than|>|however|\bbut\b"
    r"|not (?:enough|fit)|n't fit|beyond|\bover\b|surpass|reached|\bfull\b|reduce|must (?:be|have) (?:<|less|at most)"
)
_PROMPT = r"\b(?:prompts?|inputs?|messages|conversation|request|history|context)\b|(?:prompt|input)_tokens"
_OUTPUT = r"max_(?:new_|completion_|output_)?tokens|max(?:output)?tokens|output tokens|\bcompletion\b|in the output"
_REFUSED = (
    r"not (?:\w+ ){0,2}(?:support|allow|permit|enabl|availab|accept|implement|compatib|recogni[sz]|valid)|n't support"
    r"|unsupported|unknown|unrecogni[sz]ed|unexpected|incompatible|forbidden|disabled|cannot|can't|no support|不支持"
)
_INVALID = _REFUSED + r"|invalid|must be|should be|not one of"
_TOOLS = r"\btools\b|\btool[ _-]?(?:use|call(?:s|ing)?)\b|function[ _-]?(?:call|declaration)|\bfunctions\b|工具"
_REASONING = r"reasoning[_ ](?:content|details|text)|thought.?signature|thinking`? (?:block|content)|`thinking`"
_SYSTEM = r"\b(?:system|developer)`? (?:role|message|prompt|instruction)|role:? `?(?:system|developer)"

_RULES: tuple[tuple[Cause, *tuple[str, ...]], ...] = (
    (Cause.OTHER, _RATE),
    (Cause.OVERFLOW, r"(?<!`)\b(?:context_?(?:length|window)_?exceeded|exceed_context_size|\w*prompt_tokens_exceeded)"),
    # Ollama drops the oldest messages to make room, and the template then misses the user's.
    (Cause.OVERFLOW, r"(?m)^no user query found in messages$"),
    (Cause.TOOLS, r"(?:fail\w*|error|unable|not) (?:to )?pars\w+ (?:\w+ ){0,2}(?:tool|function).call|tool_use_failed"),
    (Cause.TOOLS, r"(?m)^failed to parse$|output that does not match the expected"),
    (Cause.STREAM_OPTIONS, r"stream_?options|include_usage"),
    (Cause.INCLUDE, r"reasoning\.encrypted_content|(?m:^include$)|`include`|(?:parameter|argument|field)\W+include\b"),
    (Cause.INCLUDE, r"encrypted content is not supported"),
    (Cause.REASONING_INVALID, r"encrypted.content|\brs_\w|type `reasoning`|`reasoning` item|reasoning item"),
    (Cause.REASONING_INVALID, _REASONING, r"invalid\W+(?:thought.)?signature|not valid|corrupt|modified|mismatch|bound"),
    (Cause.REASONING_MISSING, _REASONING, r"missing|passed back|required|must (?:start|be (?:\w+ed|sent))|but found"),
    (Cause.TOOLS, r"enable-auto-tool-choice|tool-call-parser|--jinja"),
    (Cause.TOOL_CHOICE, r"tool[_ ]?choice", _INVALID + r"|\bonly\b|no endpoints|may not"),
    # Limits on one field, on bytes or on the output.
    (Cause.TOOLS, r"`tools`: array too long|too many (?:tools|functions)|(?:most|of|than) \d+ (?:tools|functions)"),
    (Cause.OTHER, r"(?:string|array)(?: too long|_above_max)|\d ?(?:bytes|[kmg]i?b)\b|less than the `context_window`"),
    (Cause.OVERFLOW, _WINDOW, _EXCEEDS),
    (Cause.OVERFLOW, r"\b(?:prompt|input|conversation|messages?|context|history) (?:is |are |was )?too (?:long|large)"),
    (Cause.OVERFLOW, r"reduce the length of (?:the|your) (?:messages|prompt|input)|prompt exceeds max"),
    (Cause.OVERFLOW, r"`inputs` (?:tokens|must have less)|(?:上下文|输入|prompt).{0,20}(?:超过|超出|超长|过长)"),
    (Cause.OTHER, _OUTPUT),
    (Cause.OVERFLOW, r"\btokens?\b|_tokens\b", _PROMPT, r"exceed|too (?:long|large|many)|(?:longer|more) than|> ?\d"),
    (Cause.OVERFLOW, r"too many (?:\w+ )?tokens|token limit (?:\w+ )?exceeded"),
    # A call without its result, or with a bad id: the history's fault, whatever role it names.
    (Cause.OTHER, r"tool.?(?:call|use)[_ ]id|call_id|tool_result|response to a prec|must be followed by tool|number of function"),
    (Cause.ROLE, _SYSTEM, _INVALID + r"|\bmust\b|\bonly\b|beginning|\bfirst\b", r"\A(?![\s\S]*alternat)"),
    (Cause.ROLE_ORDER, r"alternat|after role|last role|message_order|turn comes|consecutive|successive|no user query"),
    (Cause.ROLE_ORDER, r"(?:first|last|final) (?:\S+ )?message (?:must|should)|must (?:start|begin|end) with an? `?user"),
    (Cause.ROLE, r"\broles?\b|`developer`", _INVALID + r"|\bonly\b|does not match"),
    (Cause.TOOLS, _TOOLS, _REFUSED + r"|no endpoints found"),
)  # fmt: skip

_NUMBER = r"(?<![\d.,])(\d{1,3}(?:,\d{3}){1,2}|\d{3,9})(?!\d)"

# In each, # is the number. The first that matches counts.
_LIMITS = (
    r"n_ctx[=:] ?#",
    r"\d \+ \d+ > #",
    r"\d tokens > #",
    rf"(?:{_WINDOW}|token limit|tokens allowed)\W{{0,3}}(?:(?:is|of|only|for|this|the|model) )*+\(?#",
    r"(?:limit|maximum|max|allowed)(?: (?:is|of|length|size|tokens))*+\W{1,3}#",
    r"(?:<=|less than|at most|\[1,) ?#",
    r"#(?:[ -]tokens?)? (?:maximum|limit|context)",
)
_PROMPT_SIZES = (
    r"n_prompt_tokens[=:] ?#",
    r"resulted in #",
    r"#(?: tokens)? (?:in the messages|in your prompt|of text input|from the input|input tokens|`inputs` tokens)",
    r"# \+ \d+ > \d",
    r"# tokens > \d",
    r"\b(?:input|request|prompt)(?: (?:token count|length|contains|has|is|of))*+ \(?#(?! char)",
)
_LOWER_BOUND = r"at least \d"


def read_refusal(status: int, body: bytes) -> Refusal:
    """Why the upstream refused. `body` is an HTTP error's body or, with status 200, the JSON of an error event."""
    if status in _NOT_THE_REQUEST:
        return Refusal(Cause.OTHER)
    words = own_words(body)
    cause = next((cause for cause, *ideas in _RULES if all(re.search(idea, words) for idea in ideas)), Cause.OTHER)
    return _overflow(words) if cause is Cause.OVERFLOW else Refusal(cause)


def _overflow(words: str) -> Refusal:
    limit = _number(_LIMITS, words)
    if re.search(_LOWER_BOUND, words):
        # vLLM stops counting one token past the limit, so its prompt always seems to fit with less output.
        return Refusal(Cause.OVERFLOW, limit)
    prompt = _number(_PROMPT_SIZES, words)
    too_large_alone = limit is not None and prompt is not None and prompt >= limit
    return Refusal(Cause.OVERFLOW, limit, prompt, not too_large_alone and re.search(_OUTPUT, words) is not None)


def _number(patterns: tuple[str, ...], words: str) -> int | None:
    matches = (re.search(pattern.replace("#", _NUMBER), words) for pattern in patterns)
    return next((int(match[1].replace(",", "")) for match in matches if match), None)
