"""All that a plan is told of a request and of its replies, in no API's terms."""

import re
from collections.abc import Callable, Sequence

from msgspec import Struct

from transom.budget.limits import Limits, limits_for
from transom.budget.meter import Meter
from transom.budget.settings import Budget
from transom.conversation.history import History
from transom.conversation.items import Call, Item
from transom.conversation.steps import Quirk, Usage, Window

_MIN_MAX_TOKENS = 16
NO_TEXT = "(no text)"
"""Stands in a reply that is sent back empty, which some servers refuse."""


class Demand(Struct, frozen=True):
    """What a request asks for, besides its history."""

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
    structured: bool = False
    thinking: int = 0
    """A thinking budget, which max tokens must stay above."""
    allows_developer: bool = True

    def may_lower_to(self, max_tokens: int) -> bool:
        return max(self.thinking + 1, _MIN_MAX_TOKENS) <= max_tokens < (self.max_tokens or 0)


class Situation(Struct):
    history: History
    demand: Demand
    budget: Budget
    meter: Meter
    model: str
    """As the upstream knows it."""
    context_window: int | None
    tools_json: Callable[[tuple[str, ...]], bytes]
    """Transom's tools of these names, as this API writes them."""
    session: int = 0
    agent: str = ""
    seed_scale: float = 1.0
    known_quirks: tuple[Quirk, ...] = ()
    window_is_guessed: bool = False
    """Neither the settings nor the server named it."""
    rollout_left: int | None = None
    """Set once the rollout is near its limit."""

    def client_base(self) -> int:
        meter, history = self.meter, self.history
        head = sum(meter.message(history, index) for index in range(history.head))
        return head + meter.constant(self.demand.tools) + meter.constant(self.demand.system)

    def own_base(self, window: Window) -> int:
        return self.meter.constant(window.preamble) + self.meter.constant(self.tools_json(window.tools))

    def limits(self, context_window: int | None, base: int) -> Limits | None:
        return limits_for(self.budget, context_window, base, self.demand.max_tokens)


class Reply(Struct, frozen=True):
    """One answer of the upstream, without the hidden calls that are not to be run."""

    messages: Sequence[object]
    """As JSON values, ready to be sent back."""
    items: tuple[Item, ...]
    calls: tuple[Call, ...]
    usage: Usage | None
    goes_on: bool
    """All its calls are Transom's."""
    measured: Usage | None
    """Of the window alone. The usage of a provider's own tool loop is the sum of its passes."""
    dropped: tuple[Call, ...] = ()

    def spells_out_a_call(self, tools: tuple[str, ...]) -> bool:
        """Under `tool_choice: none`, llama.cpp still shows the tools, and gives a call of one as text."""
        return any(re.search(rf'["=>]{name}\b|\b{name}[({{]', self.text) for name in tools)

    @property
    def text(self) -> str:
        return "".join(item.text for item in self.items).removesuffix(NO_TEXT)
