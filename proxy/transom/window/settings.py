"""The `[budget]` table."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    field_validator,
)

from transom.window.prompts import prompts

_SUFFIXES = {"": 1, "k": 1024, "m": 1024**2, "g": 1024**3}
_AMOUNT = re.compile(r"(\d+(?:\.\d+)?)\s*([kmg]?)(?:i?b)?|(\d{1,3}(?:[,_]\d{3})+)")


def _amount(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError('write a number, such as 32768 or "32k"')
    if not isinstance(value, str):
        return value
    match = _AMOUNT.fullmatch(value.strip().lower())
    if not match or ("." in value and not match[2]):
        raise ValueError('write a whole number, such as 32768 or "32k"')
    return int(re.sub("[,_]", "", match[3])) if match[3] else int(float(match[1]) * _SUFFIXES[match[2]])


def _short_text(value: str) -> str:
    if (size := len(value.encode())) > 2000:
        raise ValueError(f"it has {size:,} bytes; shorten it to 2,000")
    return value.strip()


def _yes_no_or_auto(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError('write true, false or "auto"') from None


Positive = Annotated[int, Field(gt=0, lt=2**53), BeforeValidator(_amount)]
Natural = Annotated[int, Field(ge=0, lt=2**53), BeforeValidator(_amount)]
Text = Annotated[str, AfterValidator(_short_text)]
Lower = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)


class Budget(Table):
    enabled: bool = True
    """With false, Transom passes every request on unchanged."""
    context_window: Positive | None = None
    """The most tokens that the model can take. Default: what the upstream reports, or else LiteLLM's table."""
    output_reserve: Natural | None = None
    """Tokens to keep free for the reply. Default: the request's max tokens, up to a quarter of the context window. If
    the request sets none, the default is 4,096 or an eighth of the context window, whichever is less."""
    work_budget: Positive | None = None
    """The tokens that a window may hold on top of the system prompt and the tools. Smaller windows cost less."""
    auto_compact_limit: Positive | None = None
    """The tokens that a window may hold in all, including the system prompt and the tools."""
    avoid_price_rise: bool | None = None
    """Keep a window under the prompt size at which the model's price rises. Default: true, unless you set `work_budget`
    or `auto_compact_limit`."""
    idle_rollover: bool = False
    """In a pause, pay for a handoff before the prompt cache expires, so that coming back costs less."""
    cache_seconds: Annotated[int, Field(ge=1, le=86_400)] = 300
    """How long the provider's prompt cache lasts, unless the request's cache markers say so themselves."""
    reminder_threshold: Positive | None = None
    """Remind the model to roll over when this many tokens are left. Default: 20% of the room."""
    fallback_buffer: Positive | None = None
    """How far a window may go past its limit before Transom forces a rollover. Default: 10% of the room."""
    min_work_multiple: Annotated[float, Field(ge=0, le=1000)] = 2.0
    """Transom raises a work budget to at least this many times the size of the system prompt and the tools."""
    min_absolute_work_room: Natural = 4096
    """Transom raises a work budget to at least this many tokens."""
    user_trail_max_tokens: Natural | None = None
    """The tokens that a new window may spend on the user's earlier messages. Default: 10% of the room, up to 20,000
    tokens. Messages that state a rule may then take a further 20% of the room."""
    tail_max_tokens: Natural | None = None
    """The tokens that a new window may spend on the newest exchanges, after a rollover that the model did not ask for.
    Default: 15% of the room."""
    tool_output_max_tokens: Positive | None = None
    """Cut any tool result that is larger than this. Default: cut a result only if no window can hold it."""
    keep_tools: list[str] | None = None
    """The tools whose calls and results go into each new window. Default: the tools that known agents use for plans,
    to-do lists and skills."""
    max_hidden_rounds: Annotated[int, Field(ge=0, le=100)] = 8
    """How often the model may use Transom's tools in one request. After that, they say that the limit is reached."""
    usage: Annotated[Literal["last", "billed"], Lower] = "last"
    """Which tokens a reply's `usage` reports: those of the last call to the model, or with `billed` those of all calls.
    Use `billed` if a gateway bills by `usage`."""
    ask_for_handoff: bool = True
    """At a rollover, ask the model for a handoff if it has not given one."""
    tools: Annotated[bool | Literal["auto"], WrapValidator(_yes_no_or_auto), Lower] = "auto"
    """Whether the model gets Transom's tools, guidance and reminder. With `auto` it does, unless it is a small model or
    the request uses a Claude subscription login."""
    history_notes: bool = True
    """With false, the model does not get the tools `context_notes` and `context_history`."""
    recall: bool = True
    """Search what has left the window, and put matching passages in front of the user's new message."""
    engage: Annotated[Literal["always", "when_needed"], Lower] = "always"
    """When Transom begins to add its tools and texts. With `when_needed`, it adds nothing to the first window."""
    carrier: Annotated[Literal["auto", "developer", "inline"], Lower] = "auto"
    """How Transom sends its own texts: as `developer` messages, or `inline` in the client's messages. With `auto`,
    OpenAI's hosted models get the first, and all others the second."""
    identity: Annotated[Literal["thread", "name"], Lower] = "thread"
    """Each window begins by telling the model which conversation it is in. With `thread` that text gives an id, and
    with `name` it gives `agent_name`."""
    agent_name: Text = ""
    """The name for `identity = "name"`. The request header `x-transom-agent` overrides it."""
    tokenizer: str | None = None
    """The path of the model's Hugging Face `tokenizer.json`, for counting tokens. Default: tiktoken's o200k."""
    guidance_message: Text = Field(default_factory=lambda: prompts().guidance)
    """The text that explains Transom to the model, at the start of each window. `{window_size}` stands for a phrase
    that says how large the window is. Leave it blank to send none."""
    reminder_template: Text = Field(default_factory=lambda: prompts().reminder)
    """The text of the reminder. `{n_remaining}` stands for the number of tokens that are left."""
    fallback_prompt: Text = Field(default_factory=lambda: prompts().fallback)
    """The last warning, which the model gets at the limit. If you leave it blank, Transom rolls over at the limit, with
    no warning and no `fallback_buffer`."""
    handoff_prompt: Text = Field(default_factory=lambda: prompts().handoff_request)
    """The text that asks for a handoff. `{n_words}` stands for the handoff's length, and `{topics}` for a list of
    headings that suits a chat or a task."""
    handoff_model: str | None = None
    """Another model to write the handoffs, by the name that a client would use. It cannot use the conversation's prompt
    cache. Default: the conversation's own model."""
    embedding_model: str | None = None
    """An embedding model, by the name that a client would use. With it, recall also finds passages that use other
    words. Default: recall goes by words alone."""
    seed_message: Text = Field(default_factory=lambda: prompts().seed)
    """The text that ends the opening of each new window."""

    @property
    def stays_under_price_rise(self) -> bool:
        if self.avoid_price_rise is None:
            return not (self.auto_compact_limit or self.work_budget)
        return self.avoid_price_rise

    @field_validator("reminder_template", "handoff_prompt")
    @classmethod
    def _not_blank(cls, value: str) -> str:
        if not value:
            raise ValueError("it is blank; write a text, or remove the key to get the default")
        return value
