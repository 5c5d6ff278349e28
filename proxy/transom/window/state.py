"""The window state of one request, and every change of it.

Other modules read a `WindowState` and return a frozen value: `policy` an action, `repairs` a remedy, `rollover` the
next window, `tools` results. The exchange hands that value to a method here. Nothing else assigns to the state.

Invariants:
- `window` is `settled` with `turn` added. `settled` differs from the parent step's window only if `rewritten` is set.
- `size` is the unscaled estimate of all that follows the base in the next upstream request.
- `_extend` changes only the end of what the model sees. `_rewrite` is the only other change, and costs the cache.
"""

from enum import StrEnum, auto

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from transom.history.items import Role
from transom.history.lineage import Lineage
from transom.history.proofs import Match
from transom.history.steps import MAX_SCALE, Gauge, Quirk, Reading, Round, Step, Turn, Usage, Window
from transom.window import fragments
from transom.window.counting import Meter
from transom.window.cutter import Cutter
from transom.window.inputs import Inputs, Refusal, Reply
from transom.window.limits import MIN_ROOM, Limits, limits_for
from transom.window.start import first_window, inherited_window, wants_developer
from transom.window.tools import Tool, ToolResults, remaining_text
from transom.window.view import Layout, View

ROOM_WHEN_UNKNOWN = 16_000
# Below this many tokens, a report says more of the server's template than of its tokenizer.
TELLING_SIZE = 2000
_MAX_SEED_SCALE = 2.0


class Event(StrEnum):
    """What `x-transom-events` reports."""

    REMINDER = auto()
    FALLBACK = auto()
    ROLLOVER = auto()
    CUT = auto()
    MAX_TOKENS = "max-tokens"
    UNTOUCHED = auto()


class RolloverCause(StrEnum):
    LIMIT = auto()
    ASKED = auto()
    """The model called `new_context_window`."""
    OVERFLOW = auto()
    """The upstream refused the request as too large."""
    MAX_TOKENS = "max-tokens"
    """The reply would have no more space than its thinking budget."""
    REASONING = auto()
    """The upstream refused signed reasoning that an open exchange needs."""
    COMPACTED = auto()
    """The client compacted its own history."""


class Send(Struct, frozen=True):
    """The action of calling the upstream, with the fragments that are due. An empty text is not due."""

    reminder: str = ""
    fallback: str = ""
    rollout_notice: str = ""


class Remedy(Struct, frozen=True):
    """What changes before a request is sent again."""

    quirk: Quirk | None = None
    max_tokens: int | None = None
    forbid_calls: bool = False
    hide_tools: bool = False
    """Leave Transom's tools out of this request alone."""
    disengage: str = ""
    """Take Transom's tools and fragments out of the window, for this reason."""
    drop_reasoning: bool = False
    ceiling: int | None = None
    rollover: RolloverCause | None = None


class NextWindow(Struct, frozen=True):
    cause: RolloverCause
    window: Window
    carried: Round | None
    """This request's last hidden round, if it is sent again in the new window."""
    untouched_because: str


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
        return max(MIN_ROOM // 3, int((self.limits.limit - gauge.overhead) / gauge.scale) - self.base)


class WindowState:
    settled: Window
    window: Window
    size: int

    def __init__(self, inputs: Inputs, match: Match | None, stored: Window | None) -> None:
        self.inputs, self.match = inputs, match
        self.history, self.params, self.budget, self.meter = inputs.history, inputs.params, inputs.budget, inputs.meter
        history, meter = self.history, self.meter
        self.parent = parent = match.step if match else None
        self.last_reply = history.reply_before(len(history))
        head = sum(meter.message(history, index) for index in range(history.head))
        self.client_base = head + meter.constant(self.params.tools) + meter.constant(self.params.system)

        # These pass from one step to the next.
        same_model = parent if parent and parent.model == inputs.model else None
        self.quirks = same_model.quirks if same_model else inputs.known_quirks
        self.ceiling = same_model.ceiling if same_model else None
        self.developer = same_model.developer if same_model else wants_developer(inputs)
        self.gauge = parent.gauge if parent else Gauge(scale=inputs.seed_scale)
        self.rollout_warned = bool(parent and parent.rollout_warned)
        self.pending = RolloverCause.ASKED if parent and parent.rollover_asked else None
        """A rollover that is due whatever the count."""

        # These hold for this request alone.
        self.rounds = self.reasoning = self.sent = 0
        self.said: tuple[str, ...] = ()
        """The text of each hidden round of this window, which the client already has."""
        self.forbid_calls = self.hide_tools = self.just_opened = False
        self.max_tokens_bound: int | None = None
        self.named_limit: int | None = None

        # These are only reported.
        self.events: tuple[Event, ...] = ()
        self.rollovers: tuple[RolloverCause, ...] = ()
        self.untouched_because = ""
        self.seems_truncated = self.compacted = False
        self.seed_scale: float | None = None

        self.turn = self._no_turn = Turn(len(history))
        self._start(stored)
        self._take_in_new_messages()
        if parent and not same_model and self.tools and (text := self.budget.guidance_message) != self.window.guidance:
            self._add_fragment(fragments.guidance(text, self.tools), replace(self.turn, guidance=text))
        if self.last_reply is None and self.limits and self.limits.is_spent(self.base + self.size, bool(self.tools)):
            self._disengage("a first request is never cut, and this one seems too large")

    # Queries.

    @property
    def used(self) -> int:
        return self.gauge.read(self.base + self.size)

    @property
    def remaining(self) -> int | None:
        return self.limits.remaining(self.used) if self.limits else None

    @property
    def context_window(self) -> int | None:
        return self.window_under(self.ceiling)

    @property
    def room(self) -> int:
        return self.fit.room(self.gauge)

    @property
    def is_last_round(self) -> bool:
        """Hidden calls that the model makes now are dropped."""
        return self.forbid_calls or self.rounds >= self.budget.max_hidden_rounds + 2

    @property
    def can_take_tools(self) -> bool:
        refused = self.hide_tools or Quirk.NO_TOOLS in self.quirks
        return self.budget.tools and self.params.takes_tools and not refused

    def window_under(self, ceiling: int | None) -> int | None:
        return min(filter(None, (self.inputs.context_window, self.named_limit, ceiling)), default=None)

    def fit_of(self, window: Window, context_window: int | None) -> Fit:
        """A window whose tools leave too little room goes without them."""
        meter, because = self.meter, ""
        for tools in (window.tools, ()) if window.tools and self.can_take_tools else ((),):
            base = self.client_base
            if tools:
                base += meter.constant(window.preamble) + meter.constant(self.inputs.tools_json(tools))
            for scale in (window.scale, 1.0):
                limits = limits_for(self.budget, context_window, int(base * scale), self.params.max_tokens)
                if limits is None or limits.room >= MIN_ROOM:
                    return Fit(tools, base, limits, because)
                too_small = f"a base of {limits.base} tokens leaves a room of {limits.room}, under {MIN_ROOM}"
            because = too_small
        return Fit((), base, None, because)

    def fitted(self, empty: Window) -> tuple[Window, Fit]:
        """A new window gives up its tools for good if it has no room for them."""
        fit = self.fit_of(empty, self.context_window)
        return replace(empty, tools=(), preamble="", signed_from=0) if empty.tools and not fit.tools else empty, fit

    def cutter(self, window: Window, fit: Fit, room: int, scale: float) -> Cutter:
        reader, most = Tool.HISTORY.name_in(fit.tools), self.budget.tool_output_max_tokens
        if most is not None:
            most = int(most / scale)
        elif reader and fit.limits:
            most = room // 3
        untouched = not fit.tools and window.number == 1
        return Cutter(self.history, self.meter, reader, None if untouched or self.last_reply is None else most)

    def layout(self, stop: int) -> Layout:
        window = self.window.without_turns(len(self.history)) if self.window.tools and not self.tools else self.window
        return Layout(self.history, window, stop, self.developer)

    def view(self, layout: Layout, max_tokens: int | None, handoff: bool = False) -> View:
        preamble = self.window.preamble if self.tools else ""
        forbid = self.is_last_round and not handoff and bool(self.tools) and Quirk.NO_TOOL_CHOICE not in self.quirks
        return View(layout.parts, preamble, self.developer, self.tools, max_tokens, forbid, handoff, self.quirks)

    def step(self, step_id: int, conversation: str, lineage: Lineage, reading: Reading) -> tuple[Step, Window]:
        """The step that records this state, and the window after it."""
        parent = self.parent
        turn = replace(self.turn, span=lineage.span, echo=lineage.echo) if self.turn != self._no_turn else None
        step = Step(
            id=step_id,
            conversation=conversation,
            model=self.inputs.model,
            lineage=lineage,
            gauge=self.gauge,
            size=self.size,
            reading=reading,
            parent=parent.id if parent else 0,
            link=0 if self.rewritten or not parent else parent.id if parent.holds_something else parent.link,
            window=self.settled if self.rewritten else None,
            turn=turn,
            reasoning=self.reasoning,
            developer=self.developer,
            quirks=self.quirks,
            ceiling=self.ceiling,
            rollover_asked=self.pending is RolloverCause.ASKED,
            rollout_warned=self.rollout_warned,
        )
        return step, self.settled.after(turn) if turn else self.settled

    # Changes, in the order in which a request meets them.

    def roll_over(self, fresh: NextWindow) -> None:
        history, meter, window = self.history, self.meter, fresh.window
        self.gauge, self.turn = self.gauge.for_new_window(), self._no_turn
        self.untouched_because = fresh.untouched_because or self.untouched_because
        self._rewrite(window)
        self.size = meter.messages(history, range(window.start, len(history)), window.cuts)
        self.size += meter.additions(history, window)
        self.said = self.said[-1:] if fresh.carried else ()
        if carried := fresh.carried:
            self.size += meter.round(carried)
            # The old answer to `get_context_remaining` would be wrong in this window.
            asker, left = Tool.REMAINING.name_in(self.tools), remaining_text(self.remaining)
            pairs = zip(carried.calls, carried.results, strict=True)
            results = tuple(left if call.name == asker else text for call, text in pairs)
            self._extend(replace(self.turn, rounds=(replace(carried, results=results),)))
        self.just_opened, self.pending, self.max_tokens_bound = True, None, None
        self.rollovers += (fresh.cause,)
        self._note(Event.ROLLOVER)
        if window.cuts:
            self._note(Event.CUT)

    def add_fragments(self, due: Send) -> None:
        if due.reminder:
            self._add_fragment(due.reminder, replace(self.turn, reminded=True))
            self._note(Event.REMINDER)
        if due.fallback:
            self._add_fragment(due.fallback, replace(self.turn, fell_back=True))
            self._note(Event.FALLBACK)
        if due.rollout_notice:
            self._add_fragment(due.rollout_notice, self.turn)
            self.rollout_warned = True

    def sending(self, view: View) -> None:
        if not self.tools and not self.window.opening and not self.window.cuts:
            self._note(Event.UNTOUCHED)
        if view.max_tokens:
            self._note(Event.MAX_TOKENS)

    def overflowed(self, refusal: Refusal) -> None:
        """Takes in the sizes that an overflow error names."""
        limit, prompt, estimate = refusal.limit, refusal.prompt_tokens, self.base + self.size
        self.sent = self.used
        if limit and not prompt and not refusal.output_counts and self.sent + (self.params.max_tokens or 0) < limit:
            prompt = limit
        if prompt and prompt * 2 >= estimate:
            self.gauge = Gauge(prompt, estimate, max(self.gauge.scale, Gauge.of(prompt, estimate).scale))
        if limit:
            self.named_limit = min(limit, self.named_limit or limit)
            self._refit()

    def apply(self, remedy: Remedy) -> None:
        if remedy.quirk and remedy.quirk not in self.quirks:
            self.quirks += (remedy.quirk,)
        self.developer &= remedy.quirk is not Quirk.INLINE
        self.forbid_calls |= remedy.forbid_calls
        self.hide_tools |= remedy.hide_tools
        self.max_tokens_bound = remedy.max_tokens or self.max_tokens_bound
        self.ceiling = remedy.ceiling or self.ceiling
        self.pending = remedy.rollover or self.pending
        if remedy.disengage:
            self._disengage(remedy.disengage)
        if remedy.drop_reasoning:
            self._rewrite(replace(self.settled, reasoning_from=len(self.history)))
        self._refit()

    def count_reply(self, reply: Reply, truncated_at: int | None) -> int:
        """Ties the count to the reply's usage. Returns the reply's own size, without its reasoning."""
        meter, usage, estimate = self.meter, reply.measured or Usage(), self.base + self.size
        self.reasoning = reasoning_tokens(reply, meter)
        spoken = sum(map(meter.item, reply.items))
        self.sent = usage.prompt or self.used
        if truncated_at:
            self.ceiling, self.seems_truncated = truncated_at, True
            self._refit()
        # A lower report comes from a server that truncates, counts only uncached tokens, or does not count.
        elif usage.prompt * 2 >= estimate:
            completion = max(0, usage.completion - self.reasoning) if usage.completion else spoken
            scale = Gauge.of(usage.prompt, estimate).scale
            self.gauge = Gauge(usage.prompt + completion, estimate + spoken, scale)
            if estimate >= TELLING_SIZE and scale < MAX_SCALE:
                self.seed_scale = min(scale, _MAX_SEED_SCALE)
        elif usage.prompt >= TELLING_SIZE:
            self.seems_truncated = True
        if self.just_opened:
            self.settled = replace(self.settled, opened_at=max(usage.prompt, self.gauge.read(estimate) - spoken))
            self._extend(self.turn)
        self.size += spoken
        return spoken

    def add_round(self, reply: Reply, spoken: int, tools: ToolResults) -> None:
        """Keeps a reply that the client will not get as it came, with the results of its hidden calls."""
        turn, kept = self.turn, int(self.reasoning / self.gauge.scale)
        saved = turn.saved or bool(tools.handoff or (tools.notes and self.window.reminded))
        turn = replace(turn, notes=turn.notes + tools.notes, handoff=tools.handoff or turn.handoff, saved=saved)
        self.pending = RolloverCause.ASKED if tools.rollover_asked else self.pending
        self.size, self.reasoning = self.size + self.meter.fragments(tools.texts) + kept, 0
        messages, said = tuple(map(msgspec.json.encode, reply.messages)), reply.text.strip()
        signed = any(item.signed for item in reply.items)
        answered = Round(messages, spoken + kept, reply.calls, tools.texts, (), bool(said), signed)
        if reply.goes_on:
            self.rounds, self.said = self.rounds + 1, (*self.said, said)
            self.just_opened, self.max_tokens_bound = False, None
        self._extend(replace(turn, rounds=(*turn.rounds, answered)) if reply.goes_on else replace(turn, reply=answered))

    def _start(self, stored: Window | None) -> None:
        if self.match and stored:
            self.settled, self.compacted = inherited_window(self.inputs, self.match, stored)
            self.rewritten = self.settled is not stored and self.settled != stored
            if self.compacted and (stored.opening or stored.notes):
                self.pending = RolloverCause.COMPACTED
        else:
            self.settled, fit = self.fitted(first_window(self.inputs, self.can_take_tools))
            self.rewritten, self.untouched_because = True, fit.untouched_because
        self.window = self.settled
        self._refit()

    def _take_in_new_messages(self) -> None:
        """Counts them, and cuts the tool results among them that are too large."""
        history, match, window = self.history, self.match, self.window
        if match and match.exact:
            size, start = match.step.size, match.echo.stop
            if match.step.reasoning and any(history[i].reasoning or history.roles[i] == Role.ASIDE for i in match.echo):
                size += int(match.step.reasoning / self.gauge.scale)
        else:
            size, start = self.meter.additions(history, window), window.start or history.head
        cutter = self.cutter(window, self.fit, self.room, self.gauge.scale)
        cuts, new = {cut.index: cut for cut in window.cuts}, []
        for index in reversed(range(start, len(history))):
            cut = cuts.get(index)
            if cut is None and (cut := cutter.capped(index)):
                new.append(cut)
            size += self.meter.message(history, index, cut)
            # Once a rollover is certain, the exact figure no longer matters.
            if self.last_reply and self.limits and self.limits.is_spent(self.gauge.read(self.base + size), True):
                break
        self.size = size
        if new:
            self._extend(replace(self.turn, cuts=tuple(reversed(new))))
            self._note(Event.CUT)

    def _add_fragment(self, text: str, turn: Turn) -> None:
        """`turn` has the flag that says that this fragment was given."""
        texts, rounds = (text,) if text else (), turn.rounds
        self.size += self.meter.fragments(texts)
        if rounds:
            last = replace(rounds[-1], fragments=rounds[-1].fragments + texts)
            self._extend(replace(turn, rounds=(*rounds[:-1], last)))
        else:
            self._extend(replace(turn, fragments=turn.fragments + texts))

    def _disengage(self, because: str) -> None:
        self.untouched_because = because
        self.size = max(0, self.size - sum(map(self.meter.turn, self.window.turns)))
        self.turn = replace(self.turn, fragments=(), rounds=())
        bare = self.settled.without_turns(len(self.history) if self.parent else 0)
        self._rewrite(replace(bare, tools=(), preamble=""))

    def _extend(self, turn: Turn) -> None:
        self.turn, self.window = turn, self.settled.after(turn)

    def _rewrite(self, settled: Window) -> None:
        turn = self.turn
        self.settled, self.rewritten = settled.after(replace(turn, fragments=(), rounds=())), True
        self._extend(Turn(turn.at, fragments=turn.fragments, rounds=turn.rounds))
        self._refit()

    def _refit(self) -> None:
        self.fit = fit = self.fit_of(self.window, self.context_window)
        self.tools, self.base, self.limits = fit.tools, fit.base, fit.limits
        self.untouched_because = fit.untouched_because or self.untouched_because

    def _note(self, event: Event) -> None:
        if event not in self.events:
            self.events += (event,)


def reasoning_tokens(reply: Reply, meter: Meter) -> int:
    reported = reply.measured.reasoning if reply.measured else 0
    return reported or sum(meter.count(item.reasoning) for item in reply.items)
