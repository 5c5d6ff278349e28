"""What the model's window can take, by the settings and by what the upstream has accepted and refused.

There are three sizes, and each may be unknown:
- `context_window` is the best figure, which may be a guess. It times reminders and rollovers.
- `hard_window` is certain. Only this one may cut anything.
- `shared_window` is known to bound the prompt and max tokens together. Only this one may lower max tokens.
"""

from msgspec import Struct

from transom.history.steps import Gauge, Quirk, Window
from transom.window.carried import Carried
from transom.window.inputs import Inputs
from transom.window.limits import MIN_QUIET_ROOM, MIN_ROOM, Limits, reply_space, short_reply, stretched

ROOM_WHEN_UNKNOWN = 16_000


class Fit(Struct, frozen=True):
    """What of a window one request can use. Without `limits`, nothing bounds the request."""

    tools: tuple[str, ...]
    base: int
    limits: Limits | None
    untouched_because: str

    def room(self, gauge: Gauge) -> int:
        """In unscaled tokens."""
        if self.limits is None:
            return ROOM_WHEN_UNKNOWN
        return max(MIN_QUIET_ROOM, int((self.limits.limit - gauge.overhead) / gauge.scale) - self.base)


class Capacity(Struct):
    inputs: Inputs
    carried: Carried
    """Two of its quirks say how this upstream treats its window."""
    client_base: int
    """The unscaled tokens of the client's system prompt and tools."""
    ceiling: int | None = None
    """The window that an overflow in this conversation has suggested. It passes to the next step."""
    accepted: int = 0
    """The largest prompt that the upstream has accepted in this conversation. It passes to the next step."""
    bound: int | None = None
    """A size that a refusal has shown this request not to fit in. It holds for this request alone."""

    @property
    def context_window(self) -> int | None:
        return self.window_under(self.ceiling)

    @property
    def hard_window(self) -> int | None:
        known = None if self.inputs.window_is_guessed else self.inputs.context_window
        truncates_at = self.ceiling if Quirk.TRUNCATES in self.carried.quirks else None
        return _least(_least(known, self.bound), truncates_at)

    @property
    def shared_window(self) -> int | None:
        if Quirk.OUTPUT_SHARES in self.carried.quirks:
            return self.context_window
        return self.hard_window if self.inputs.output_shares else None

    @property
    def short_reply(self) -> int:
        """The least space for its reply that a request needs in order to fit."""
        window, params = self.hard_window, self.inputs.params
        return short_reply(window, params.max_tokens, params.thinking) if window else 0

    @property
    def largest_prompt(self) -> int | None:
        """The most tokens that leave space for a short reply. None if that is not certain."""
        window = self.hard_window
        return None if window is None else window * 99 // 100 - self.short_reply

    def window_under(self, ceiling: int | None) -> int | None:
        """A guess gives way to what this conversation has shown, and is raised to any size that was accepted."""
        known = self.inputs.context_window
        if known and self.inputs.window_is_guessed:
            known = None if ceiling else max(known, self.accepted)
        if ceiling and self.accepted > ceiling and not self.bound:
            ceiling = self.accepted
        return _least(known, ceiling)

    def space_after_base(self, fit: Fit, gauge: Gauge) -> int | None:
        """The unscaled tokens after the base that the model's window has space for. None if that is not certain."""
        if (largest := self.largest_prompt) is None:
            return None
        return int((largest - gauge.overhead) / gauge.scale) - fit.base

    def reply_space(self, window: int, used: int) -> int:
        """What max tokens are lowered to. A window that is nearly full gives up most of its margin."""
        return max(reply_space(window, used), min(self.short_reply, window * 99 // 100 - used))

    def fit(self, window: Window, context_window: int | None, with_tools: bool) -> Fit:
        """A window whose tools leave too little room goes without them. If that is not enough, it has no limits."""
        meter = self.inputs.meter
        choices = (window.tools, ()) if window.tools and with_tools else ((),)
        because = ""
        for tools in choices:
            base = self.client_base
            if tools:
                base += meter.constant(window.preamble) + meter.constant(window.identity)
                base += meter.constant(self.inputs.tools_json(tools))
            least = MIN_ROOM if tools else MIN_QUIET_ROOM
            limits = self.inputs.limits(context_window, int(base * window.scale))
            if limits and limits.room < least:
                limits = self.inputs.limits(context_window, base)
            if limits is None or limits.room >= least:
                if limits and window.held:
                    limits = stretched(limits, window.held, self._most_stretched(limits, window.held))
                return Fit(tools, base, limits, because)
            because = f"a base of {limits.base} tokens leaves a room of {limits.room}, under {least}"
        return Fit((), base, None, because)

    def _most_stretched(self, limits: Limits, held: int) -> int | None:
        """A ceiling is not tested again in every window, unless the window would have no room to work under it."""
        if self.ceiling and limits.window and limits.window - limits.base - held >= limits.room // 4:
            return _least(self.largest_prompt, limits.window)
        return self.largest_prompt

    def accept(self, prompt: int) -> None:
        self.accepted = max(self.accepted, prompt)

    def learn_limit(self, limit: int) -> None:
        """Takes in a limit that an overflow error has named."""
        self.bound = min(limit, self.bound or limit)
        self.ceiling = self.bound
        self.accepted = min(self.accepted, limit)

    def narrow(self, ceiling: int | None, bound: int | None) -> None:
        """Takes in the sizes that a remedy has inferred."""
        if ceiling:
            self.ceiling = ceiling
            self.accepted = min(self.accepted, ceiling)
        if bound:
            self.bound = bound


def _least(one: int | None, other: int | None) -> int | None:
    """The smaller of two sizes, either of which may be unknown."""
    if one and other:
        return min(one, other)
    return one or other or None
