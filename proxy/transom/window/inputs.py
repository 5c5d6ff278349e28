"""What the core is told of a request, and of the upstream's answers to it, in no API's terms."""

import re
from collections.abc import Callable, Sequence
from enum import StrEnum, auto

from msgspec import Struct

from transom.history.history import History
from transom.history.items import Call, Item
from transom.history.outline import Outline
from transom.history.steps import Quirk, Usage
from transom.window.counting import Meter
from transom.window.limits import Limits, limits_for
from transom.window.settings import Budget

_MIN_MAX_TOKENS = 16
NO_TEXT = "(no text)"
"""Replaces the content of an empty reply that is sent back, which some servers refuse."""


class Params(Struct, frozen=True):
    """A request's parameters: all but its history."""

    model: str
    stream: bool
    max_tokens: int | None
    user: str
    system: str = ""
    """The system prompt, where the API keeps it outside the history."""
    tools: str = ""
    """The client's tools, and its response schema, as JSON."""
    tool_names: frozenset[str] = frozenset()
    takes_tools: bool = True
    steers_tools: bool = False
    """Its `tool_choice` is none, or names a tool."""
    forces_tool: bool = False
    requires_call: bool = False
    structured: bool = False
    thinking: int = 0
    """A thinking budget, which max tokens must stay above."""
    allows_developer: bool = True
    takes_unsigned: bool = False
    """The provider goes on with an open tool exchange whose signed reasoning has been dropped."""
    lacks_usage: bool = False
    """Its stream reports no usage unless Transom asks for that."""
    only_warms: bool = False
    """It asks for its prompt to be cached, and for no reply."""
    has_turn_token: bool = False
    """It has a token from an earlier answer, which holds only for the request that got that answer."""

    def may_lower_to(self, max_tokens: int) -> bool:
        return max(self.thinking + 1, _MIN_MAX_TOKENS) <= max_tokens < (self.max_tokens or 0)


class Inputs(Struct, frozen=True):
    """All that is fixed for the length of one request."""

    history: History
    outline: Outline
    params: Params
    budget: Budget
    meter: Meter
    model: str
    """The model's name at its upstream."""
    context_window: int | None
    tools_json: Callable[[tuple[str, ...]], bytes]
    """Writes Transom's tools of these names as this API does."""
    api: str = ""
    session: int = 0
    agent: str = ""
    window_is_guessed: bool = False
    """Neither the settings, nor the server, nor its own provider's table named the context window."""
    output_shares: bool = True
    """The context window is known to bound the prompt and max tokens together."""
    price_tier: int | None = None
    """A prompt size above which every token costs more."""
    quiet_because: str = ""
    """Why `tools = "auto"` gives the window no tools."""
    server_system: str | None = None
    """What a local server adds if a request has no system prompt, as far as it says. None for any other server."""
    saved_tokens: int = 0
    """The unscaled tokens of the messages that the server puts before those of every request."""
    rollover_wanted: bool = False
    system_changed: bool = False
    compacted: bool = False
    """The client has just replaced messages with a summary of its own."""
    archive_has_more: bool = False
    """The archive has messages that the client no longer sends."""
    reads_memory: bool = False
    follows_unknown: bool = False
    """The history is unknown, and so was the one that it extends."""
    known_quirks: tuple[Quirk, ...] = ()
    """The forms of request that the tenant's other conversations have found this model to need."""

    def limits(self, context_window: int | None, base: int) -> Limits | None:
        return limits_for(self.budget, context_window, base, self.params.max_tokens, self.price_tier)

    def client_base(self) -> int:
        head = self.meter.messages(self.history, range(self.history.head), ())
        system = self.server_system if self.uses_server_system else self.params.system
        return self.saved_tokens + head + self.meter.constant(self.params.tools) + self.meter.constant(system or "")

    @property
    def uses_server_system(self) -> bool:
        return self.server_system is not None and not (self.history.head or self.params.system)


class Reply(Struct, frozen=True):
    """One answer of the upstream, without the hidden calls that are not to be run."""

    messages: Sequence[object]
    """As JSON values, ready to be sent back."""
    items: tuple[Item, ...]
    calls: tuple[Call, ...]
    usage: Usage | None
    goes_on: bool
    """All its calls are Transom's, so another round follows."""
    measured: Usage | None
    """The usage of the window alone. After a provider's own tool loop, `usage` is the sum of its passes."""
    dropped: tuple[Call, ...] = ()
    cut_off: bool = False
    overflowed: bool = False
    """Its finish reason says that the context window was exceeded."""
    ended_normally: bool = True
    """The model finished what it meant to say. It was not cut off, filtered or paused, and it did not refuse."""

    def calls_tool(self, name: str) -> bool:
        return any(call.name == name for call in self.calls)

    def spells_out_a_call(self, tools: tuple[str, ...]) -> bool:
        """Under `tool_choice: none`, llama.cpp still shows the tools, and gives a call of one as text."""
        return any(re.search(rf'["=>]{name}\b|\b{name}[({{]', self.text) for name in tools)

    @property
    def text(self) -> str:
        return "".join(item.text for item in self.items).removesuffix(NO_TEXT)


class Cause(StrEnum):
    """Why an upstream refused a request."""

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
    MESSAGE_FIELD = auto()
    """A message has a field that the server does not take, though it may have written it."""
    TURN_TOKEN = auto()
    """A token from an earlier answer does not hold for this request."""
    SUBSCRIPTION = auto()
    """A subscription pays only for requests as the provider's own client sends them."""
    OTHER = auto()


class Refusal(Struct, frozen=True):
    cause: Cause
    limit: int | None = None
    prompt_tokens: int | None = None
    """The prompt's size, if the error gives it exactly."""
    output_counts: bool = False
    """The error blames prompt and max tokens together, and the prompt alone may fit."""
    wants_signature: bool = False
    """The reasoning that is missing is a signature, not a text."""
