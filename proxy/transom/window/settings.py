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
    """False makes Transom a plain proxy."""
    context_window: Positive | None = None
    """The model's window. Default: what the upstream reports, else LiteLLM's model table, else unknown."""
    output_reserve: Natural | None = None
    """Kept free for the reply. Default: the request's max tokens up to W/4, or without them 4,096 up to W/8."""
    work_budget: Positive | None = None
    """Tokens that a window may hold beyond its base. Set it to work in less than the model allows."""
    auto_compact_limit: Positive | None = None
    """Tokens that a window may hold in all."""
    avoid_price_rise: bool | None = None
    """Stay under the prompt size at which the price rises. Default: unless you set one of the two keys above."""
    idle_rollover: bool = False
    """In a pause, pay for a handoff before the prompt cache expires, and open a smaller window after it has."""
    cache_seconds: Annotated[int, Field(ge=1, le=86_400)] = 300
    """How long the provider's prompt cache lasts, where the request's cache markers do not say."""
    reminder_threshold: Positive | None = None
    """The reminder comes when this many tokens remain. Default: 20% of the room."""
    fallback_buffer: Positive | None = None
    """Tokens past the limit in which the model may still hand off. Default: 10% of the room."""
    min_work_multiple: Annotated[float, Field(ge=0, le=1000)] = 2.0
    """A work budget is raised to at least this multiple of the base."""
    min_absolute_work_room: Natural = 4096
    """A work budget is raised to at least this."""
    user_trail_max_tokens: Natural | None = None
    """For the user's earlier messages in an opening. Default: 10% of the room, at most 20,000, and 20% for rules."""
    tail_max_tokens: Natural | None = None
    """For the newest exchanges after a forced rollover. Default: 15% of the room."""
    tool_output_max_tokens: Positive | None = None
    """A larger tool result is cut. Default: only one that no window can hold."""
    keep_tools: list[str] | None = None
    """Tools whose calls and results each new window carries. Default: the plans, lists and skills of known clients."""
    max_hidden_rounds: Annotated[int, Field(ge=0, le=100)] = 8
    """Hidden rounds in one request, after which Transom's tools only say that the limit is reached."""
    usage: Annotated[Literal["last", "billed"], Lower] = "last"
    """The tokens in a reply's `usage`: the last round's, or with `billed` the sum, for a gateway that bills."""
    ask_for_handoff: bool = True
    """Ask for a handoff at a rollover unless the model has given one."""
    tools: Annotated[bool | Literal["auto"], WrapValidator(_yes_no_or_auto), Lower] = "auto"
    """False: no tools, guidance or reminder. `auto` is false for a small model and a Claude subscription login."""
    history_notes: bool = True
    """False: only the two budget tools."""
    recall: bool = True
    """Put passages that have left the window in front of a message that asks about them."""
    engage: Annotated[Literal["always", "when_needed"], Lower] = "always"
    """`when_needed` leaves the whole first window untouched."""
    carrier: Annotated[Literal["auto", "developer", "inline"], Lower] = "auto"
    """How fragments travel. `auto` is `developer` for OpenAI's hosted models and `inline` for all others."""
    identity: Annotated[Literal["thread", "name"], Lower] = "thread"
    """`name` tells the model an agent name in place of a thread id."""
    agent_name: Text = ""
    """That name, unless the `x-transom-agent` header gives one."""
    tokenizer: str | None = None
    """The path of the model's Hugging Face `tokenizer.json`. Default: tiktoken's o200k."""
    guidance_message: Text = Field(default_factory=lambda: prompts().guidance)
    """Given once a window. `{window_size}` stands for a phrase that says how large it is. Blank: none."""
    reminder_template: Text = Field(default_factory=lambda: prompts().reminder)
    """The reminder. `{n_remaining}` stands for the tokens that remain."""
    fallback_prompt: Text = Field(default_factory=lambda: prompts().fallback)
    """Given when no tokens remain. Blank: none, and no buffer."""
    handoff_prompt: Text = Field(default_factory=lambda: prompts().handoff_request)
    """The ask for a handoff. `{n_words}` stands for its length, and `{topics}` for a list that suits a chat or work."""
    handoff_model: str | None = None
    """The model that writes handoffs, as clients name it. It gets no cache. Default: the conversation's own."""
    embedding_model: str | None = None
    """The embedding model with which recall also finds by meaning, as clients name it. Default: words alone."""
    seed_message: Text = Field(default_factory=lambda: prompts().seed)
    """Ends each opening."""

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
