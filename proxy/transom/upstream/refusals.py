"""Read an upstream's error by its meaning.

Each rule is a row: a cause, and the ideas that must all appear in the error's own words. The first row that holds
decides, so errors that only resemble a repairable one come first.
"""

import re

from transom.upstream.wording import own_words
from transom.window.inputs import Cause, Refusal

# Credentials, payment, time-outs and rate limits.
_NOT_THE_REQUEST = frozenset({401, 402, 403, 407, 408, 429})

_ACCOUNT = (
    r"rate.?limit|\bper.(?:second|min|hour|day|month)|\b[tr]p[mdh]\b|tokens/min|quota|throttl|too many requests"
    r"|please wait|\bcredits?\b|\bbalance\b|billing|\b(?:daily|weekly|monthly)\b|overloaded|budget has been|api.?key"
    r"|authenticat|(?:code|status)=(?:40[123]|429)\b|content.?(?:filter|policy)|moderation|resource.exhausted"
    r"|\b(?:bad|invalid|incorrect|wrong) key\b|unauthori[sz]ed"
)
# Anthropic's refusals of a subscription's request that is not in Claude Code's own form. They only sound like billing.
_NOT_THE_OWN_CLIENT = r"third-party apps|out of extra usage|only authorized for use with claude code"
_WINDOW = (
    r"(?<!`)\bcontext[ _-]?(?:length|window|size|limit)|\bn_ctx\b|\bnum_ctx\b|max_model_len|max_seq_len"
    r"|model(?:'s)? (?:max\w* )?length|sequence length|(?:prompt|input) (?:token )?(?:length|limit)"
    r"|(?:max\w*|available|model's|token) context\b"
)
_EXCEEDS = (
    r"exceed|overflow|too (?:long|large|big|many)|(?:longer|larger|greater|more|bigger) than|> ?\d|not (?:enough|fit)"
    r"|n't fit|beyond|\bover\b|surpass|must (?:be|have) (?:<|less|at most)"
)
_OUTGROWN = _EXCEEDS + r"|however|\bbut\b|reached|\bfull\b|reduce|too small|while limit|range of|you (?:sent|req)"
_PROMPT = r"\b(?:prompts?|inputs?|messages?|conversation|request|history|context|total)\b"
_PROMPT_UNNAMED = r"\A(?![\s\S]*(?:prompt|input(?! should)|messages))"
_OUTPUT = (
    r"max(?:imum)?[_ ]?(?:new|completion|output)?[_ ]?tokens|(?:output|completion) tokens|the (?:completion|output)"
)
_REFUSED = (
    r"(?:not|n't) (?:\w+ ){0,2}(?:support|allow|permit|enabl|availab|accept|implement|compatib|recogni[sz]|valid)"
    r"|unsupported|unknown|unrecogni[sz]ed|unexpected|unavailable|incompatible|forbidden|disabled|cannot|can't"
    r"|no support|no endpoints|不支持"
)
_INVALID = _REFUSED + r"|\binvalid\b|incorrect|illegal|must be|should be|not one of|\bonly\b|may not|非法"
_TOOLS = r"\b(?:tools|functions)\b|(?<![.`])\btool[ _-]?(?:us(?:e|age)|call)|function[ _-]?(?:call|declaration)|工具"
_REASONING = (
    r"reasoning[_ ](?:content|details|text)|thought.?signature|thinking`? (?:block|content)|thinking.signature"
    r"|`(?:redacted_)?thinking` or|content\[\]\.thinking"
)
_UNKNOWN_FIELD = r"property \S+ is unsupported|extra_forbidden|extra inputs are not|unknown (?:field|parameter|name)"
_ROLE = r"\broles?\b(?!:(?:user|assistant|tool))|`developer`|\bdeveloper is|角色"
_SYSTEM = r"\b(?:system|developer)`? (?:role|message|prompt|instruction)|role:? `?(?:system|developer)"
_UNEXPLAINED = r"(?m)^(?:request contains an invalid argument|input validation error)\.?$"

# Only a smaller request cures these: one above the account's tokens a minute, too many bytes, images or messages.
_ABOVE_THE_RATE = r"request (?:is )?too large[^\n]*(?:tokens per min|\btpm\b)"
_MEDIA = r"(?:media|image|document|pdf page|video|audio file)"
_TOO_MANY_MEDIA = (
    rf"too (?:much|many) (?:\w+ )?{_MEDIA}|(?:at most|max\w* of|more than|up to|limit of) \d+ {_MEDIA}"
    rf"|(?:\b\d+|number of|max\w*|total) (?:{_MEDIA}s|image size)[^\n]{{0,60}}exceed"
    rf"|\b{_MEDIA} count[^\n]{{0,60}}exceed"
    rf"|exceed\w* (?:the )?max\w* (?:number of )?images|many-image request|(?:图像|图片)(?:数量)?(?:过多|超过)"
)
_TOO_MANY_MESSAGES = (
    r"too many messages|(?:`(?:messages|input)`|\bmessages): (?:array too long|list should have at most)"
)
_TOO_MANY_BYTES = (
    r"request_too_large|(?:entity|payload|request|body|content) (?:is )?too large"
    r"|(?:request|body|payload)(?: \w+)? exceeds|total message size \d+ exceeds"
)

_RULES: tuple[tuple[Cause, *tuple[str, ...]], ...] = (
    (Cause.OVERFLOW, r"(?<![`\w])(?:\w*context_?(?:length|window)?_?exceeded|exceed_context_size)"),
    (Cause.TURN_TOKEN, r"fallback.credit|credit.token|\bresumption|paused request"),
    (Cause.OTHER, _ACCOUNT),
    # Ollama drops the oldest messages to make room, and the template then misses the user's.
    (Cause.OVERFLOW, r"(?m)^no user query found in messages$", r"api_error|\Ano user"),
    # The server could not parse what the model wrote.
    (Cause.TOOLS, r"(?:fail\w*|error|unable|not) (?:to )?pars\w+ (?:\w+ ){0,2}(?:tool|function).call|tool_use_failed"),
    (Cause.TOOLS, r"(?m)failed to parse$|output that does not match the expected"),
    (Cause.STREAM_OPTIONS, r"stream[_ ]?options|include_usage"),
    (Cause.INCLUDE, r"reasoning\.encrypted_content|encrypted content is not supported", r"\binclude\b|support"),
    (Cause.INCLUDE, r"(?m)^include(?:\[\d+\])?$|`include`|(?:parameter|argument|field|supplied)\W+include\b|^include:"),
    (Cause.REASONING_INVALID, r"encrypted.content|\brs_\w|type `reasoning`|reasoning`? item"),
    (Cause.REASONING_INVALID, _REASONING, r"invalid\W+(?:\w+.)?signature|not valid|corrupt|modified|match|\bbound"),
    (Cause.REASONING_MISSING, _REASONING, r"missing|\bback\b|require|must (?:start|be (?:pr|incl|ret))|but found"),
    (Cause.REASONING_INVALID, _REASONING, _INVALID),
    (Cause.TOOLS, r"enable-auto-tool-choice|tool.call.parser|--jinja|support (?:tools|tool use|function call)"),
    (Cause.TOOLS, r"`tools`(?:, |\W+and )`tool_choice`|`tool_choice`(?:, |\W+and )`tools`|tool_choice, tools"),
    (Cause.TOOL_CHOICE, r"tool[_ ]?choice|forc\w+ (?:tool|function)", _INVALID),
    (Cause.TOOLS, r"too many (?:tools|functions)|\d (?:tools|functions|function decl)|number of (?:tools|functions)"),
    (Cause.TOOLS, r"(?m)`tools`|^tools\b", r"array too long|is too long|maximum number of items|at most \d+ items"),
    (Cause.MESSAGE_FIELD, r"\bmessages\b", _UNKNOWN_FIELD),
    # Limits on one field, on bytes or on the output.
    (Cause.OTHER, r"(?:string|array)(?: too long|_above_max)|\d ?(?:bytes|[kmg]i?b)\b|less than the `context_window`"),
    (Cause.OTHER, r"(?:max\w*|allowed|most|of) (?:\d+ )?(?:output|completion) (?:tokens|limit)", _PROMPT_UNNAMED),
    (Cause.OVERFLOW, _WINDOW, _OUTGROWN),
    (Cause.OVERFLOW, r"\b(?:prompt|input|conversation|messages|context|history) (?:is |are |was )?too (?:long|large)"),
    (Cause.OVERFLOW, r"reduce the length of (?:the|your) (?:messages|prompt|input)|prompt exceeds max|out of context"),
    (Cause.OVERFLOW, r"`inputs` (?:tokens|must have less)|(?:上下文|输入|prompt).{0,20}(?:超过|超出|超长|过长)"),
    (Cause.OVERFLOW, r"(?:prompt|input|message)s?[ _]token", _EXCEEDS),
    (Cause.OTHER, _OUTPUT, _PROMPT_UNNAMED),
    (Cause.OVERFLOW, r"\btokens?\b", _PROMPT, _EXCEEDS + r"|(?:limit|maximum) is \d"),
    (Cause.OVERFLOW, r"too many (?:\w+ )?tokens|token limit (?:\w+ ){0,2}exceeded|exceed\w* (?:\w+ ){0,2}token limit"),
    # A call without its result, or with a bad id: the history's fault, whatever role it names.
    (Cause.OTHER, r"call.id|tool_use.{1,2}id|tool_result|response to a prec|followed by tool|number of function"),
    (Cause.ROLE_ORDER, r"alternat|last role|turn comes|consecutive|successive|no user query|one user message"),
    (Cause.ROLE, _SYSTEM, _INVALID + r"|\bmust\b|beginning|\bfirst\b"),
    (Cause.ROLE_ORDER, r"after role|message_order|(?:first|last|final) (?:\S+ )?(?:message|turn) (?:must|should)"),
    (Cause.ROLE_ORDER, r"must (?:start|begin|end) with an? `?user|(?:message|turn) (?:\w+ ){1,2}follow"),
    (Cause.ROLE, _ROLE, _INVALID + r"|param error|expected tags"),
    (Cause.TOOLS, _TOOLS, _REFUSED + r"|not both|mutually exclusive|only (?:when|if|with)|(?:not|n't) work"),
    (Cause.TOOLS, r"schema is too complex|compiled grammar is too large"),
    # These say nothing of the cause, and tools are the likeliest one that Transom can remove.
    (Cause.TOOLS, _UNEXPLAINED),
)  # fmt: skip

_NUMBER = r"(?<![\d.])(?<!\d,)(\d{1,3}(?:,\d{3}){1,2}|[1-9]\d{2,8})(?!\d|k\b| char)"
_EXCEEDING = r"(?: tokens)?\)? (?:exceed|is (?:\w+er than|over|above|too))"

# In each, # is the number. The first that matches counts.
_LIMITS = (
    r"n_ctx[=:] ?#",
    r"\d \+ \d+ > #",
    r"\d tokens > #",
    rf"(?:{_WINDOW}|token limit|tokens allowed)(?:[ :=(]++|is|of|only|for|this|the|model|limit)*+#(?!{_EXCEEDING})",
    # MiniMax ends its messages with an error code, 2013.
    r"\b(?:limit|maximum|max|allowed)(?! \(2013)(?:[ :=(]++|is|of|input|total|number|length|size|tokens)*+#",
    r"(?:<=|less than|at most|up to|\[1,|cannot exceed) ?#",
    r"#(?:[ -]tokens?)? (?:maximum|limit|context)",
)
_PROMPT_SIZES = (
    r"n_prompt_tokens[=:] ?#",
    r"resulted in #",
    r"#(?: tokens)? (?:in the messages|in your prompt|from the input|input tokens|prompt tokens|`inputs` tokens)",
    r"# of text input(?:\)|, \d+ in the output)",
    r"# \+ \d+ > \d",
    r"# tokens > \d",
    r"(?<!max )(?<!maximum )(?<!allowed )\b(?:input|request|prompt)"
    r"(?:[ :=(]++|tokens?|count|length|contains|has|is|of|was|too long)*+#",
    r"(?:current length is|you sent|given:) #",
)
_OF_ONE_CALL = r"\bpars(?:e|ed|ing)\b|tool_use_failed|does not match"
_REFUSED_INSIDE = r"(?:code|status)=4(?:00|22)\b|invalid_request"
_LOWER_BOUND = r"at least \d"


def read_refusal(status: int, body: bytes) -> Refusal:
    """Why the upstream refused. `body` is an HTTP error's body or, with status 200, the JSON of an error event."""
    words = own_words(body)
    if re.search(_ABOVE_THE_RATE, words):
        return Refusal(Cause.OVERFLOW, _number((r"limit:? #",), words))
    if re.search(_NOT_THE_OWN_CLIENT, words):
        return Refusal(Cause.SUBSCRIPTION)
    if status in _NOT_THE_REQUEST:
        return Refusal(Cause.OTHER)
    cause = next((cause for cause, *ideas in _RULES if all(re.search(idea, words) for idea in ideas)), Cause.OTHER)
    if cause is Cause.OVERFLOW:
        return _overflow(words)
    is_other = cause is Cause.OTHER and not re.search(_ACCOUNT, words)
    if is_other and (status == 413 or re.search(f"{_TOO_MANY_MEDIA}|{_TOO_MANY_MESSAGES}|{_TOO_MANY_BYTES}", words)):
        return Refusal(Cause.OVERFLOW)
    return Refusal(cause, wants_signature=cause is Cause.REASONING_MISSING and "signature" in words)


def refuses_any_tool(status: int, body: bytes) -> bool:
    """Whether tools as such are refused, and not one call that the model made."""
    in_doubt = re.search(_OF_ONE_CALL, words := own_words(body)) or re.search(_UNEXPLAINED, words)
    return read_refusal(status, body).cause is Cause.TOOLS and not in_doubt


def may_blame_additions(status: int, body: bytes, tools_are_new: bool) -> bool:
    """Whether the request might work without what Transom has added. `tools_are_new`: none has worked with them yet.

    A server's own failure is passed on, for the client to try again, unless new tools may have caused it.
    """
    words = own_words(body)
    if re.search(_ACCOUNT, words) or read_refusal(status, body).cause is Cause.OVERFLOW:
        return False
    is_refused = status in (400, 422) or (status == 200 and re.search(_REFUSED_INSIDE, words) is not None)
    return is_refused or (tools_are_new and status in (200, 500))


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
