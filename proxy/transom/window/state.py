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
from transom.history.steps import (
    MIN_SCALE,
    Cut,
    Gauge,
    Prepared,
    Quirk,
    Reading,
    Recall,
    Recalled,
    Round,
    Source,
    Step,
    Turn,
    Usage,
    Window,
)
from transom.window import fragments
from transom.window.counting import Meter
from transom.window.cutter import Cutter
from transom.window.inputs import Inputs, Refusal, Reply
from transom.window.limits import MIN_ROOM, Limits, reply_space, short_reply, stretched
from transom.window.recall import Question, recall_tokens
from transom.window.start import ends_in_prefill, first_window, inherited_window, wants_developer
from transom.window.tools import Tool, ToolResults, remaining_text
from transom.window.view import Layout, View

ROOM_WHEN_UNKNOWN = 16_000
TOO_LARGE_WITH_ADDITIONS = "what the client sent fits the model's window only without Transom's additions"
# Below this many tokens, a report says more of the server's template than of its tokenizer.
TELLING_SIZE = 2000
_MOST_MISSED_REPLIES = 3
_COUNTED_AT_ONCE = 128
# The least part of its estimate that new text is taken to have. The benefit of the doubt can cost one refusal.
_LEAST_OF_ESTIMATE = 7 / 8
# Providers wrap tools in a prompt of their own, which can be as long as Transom's tools are.
_MOST_OF_TOOLS, _MOST_OF_TEXTS = 2, 9 / 8


class Event(StrEnum):
    """What `x-transom-events` reports."""

    REMINDER = auto()
    FALLBACK = auto()
    ROLLOVER = auto()
    RECALL = auto()
    CUT = auto()
    MAX_TOKENS = "max-tokens"
    UNTOUCHED = auto()
    HANDOFF_FAILED = "handoff-failed"


class RolloverCause(StrEnum):
    LIMIT = auto()
    ASKED = auto()
    """The model called `new_context_window`."""
    CLIENT = auto()
    """The request has `x-transom: rollover`."""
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
    as_sent: bool = False
    """Try this request with the client's whole history and max tokens, and nothing of Transom's."""
    disengage: str = ""
    """Take Transom's tools and fragments out of the window, for this reason."""
    drop_reasoning: bool = False
    ceiling: int | None = None
    bound: int | None = None
    """A size that this request is known not to fit in."""
    rollover: RolloverCause | None = None


class Stall(Struct, frozen=True):
    """A report that did not grow with its request."""

    window: int | None
    """The size at which the server truncates, once that is clear."""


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
        history = self.history
        self.parent = parent = match.step if match else None
        self.client_base = inputs.client_base()
        newest = history.reply_before(len(history))
        if newest and ends_in_prefill(history) and not (match and match.echo.stop == len(history)):
            newest = history.reply_before(newest.start)
        missed = history.roles.count(Role.ASSISTANT, match.echo.stop, newest.stop) if match and newest else 0
        self.unseen = newest is not None and (match is None or missed > _MOST_MISSED_REPLIES)
        """The model has not seen this history: no step leads to it, or only an old one does."""
        self.last_reply = history.reply_before(match.echo.stop) if match and not self.unseen else newest
        """All that follows it is unanswered input."""

        # These pass from one step to the next.
        same_model = parent if parent and parent.model == inputs.model else None
        self.quirks = same_model.quirks if same_model else inputs.known_quirks
        self.ceiling = same_model.ceiling if same_model else None
        self.accepted = same_model.accepted if same_model else 0
        self.developer = same_model.developer if same_model else wants_developer(inputs)
        self.gauge = same_model.gauge if same_model and not same_model.gauge.unreported else Gauge(unreported=True)
        self.rollout_warned = bool(parent and parent.rollout_warned)
        self.pending = RolloverCause.ASKED if parent and parent.rollover_asked else None
        """A rollover that is due whatever the count."""
        self.requests, self.growth = (parent.requests, parent.growth) if parent else (0, 0)
        self.prepared = parent.prepared if parent else None
        self.rollover_put_off = bool(parent and parent.rollover_put_off)

        # These hold for this request alone.
        self.rounds = self.reasoning = self.sent = 0
        self.said: tuple[str, ...] = ()
        """The text of each hidden round of this window, which the client already has."""
        self.forbid_calls = self.hide_tools = self.just_opened = self.searched = self.prepared_now = self.waits = False
        self.max_tokens_bound: int | None = None
        self.bound: int | None = None
        """The context window by this request's own refusals."""
        self.fails_direct = False
        """It is known to be too large as the client sent it."""
        self.as_sent = self.window_refused = False
        self.sent_max_tokens = 0

        # These are only reported.
        self.events: tuple[Event, ...] = ()
        self.rollovers: tuple[RolloverCause, ...] = ()
        self.untouched_because = ""
        self.seems_truncated = self.compacted = False

        self.turn = self._no_turn = Turn(len(history))
        self._take_in_new_messages(recount=self._start(stored))
        if inputs.rollover_wanted and self.last_reply:
            self.pending = self.pending or RolloverCause.CLIENT
        if parent and not same_model and self.tools and (text := self.budget.guidance_message) != self.window.guidance:
            guidance = fragments.guidance(text, self.tools, self.limits.room if self.limits else None)
            self._add_fragment(guidance, replace(self.turn, guidance=text))

    # Queries.

    @property
    def used(self) -> int:
        return self.gauge.read(self.base + self.size)

    @property
    def remaining(self) -> int | None:
        return self.limits.remaining(self.used) if self.limits else None

    @property
    def context_window(self) -> int | None:
        """The size that the limits follow, certain or not."""
        return self.window_under(self.ceiling)

    @property
    def hard_window(self) -> int | None:
        """The size that this request is certain not to fit beyond. Only this may cut anything."""
        known = None if self.inputs.window_is_guessed else self.inputs.context_window
        return min(filter(None, (known, self.bound, Quirk.TRUNCATES in self.quirks and self.ceiling)), default=None)

    @property
    def shared_window(self) -> int | None:
        """The size that the prompt and max tokens are known to share."""
        if Quirk.OUTPUT_SHARES in self.quirks:
            return self.context_window
        return self.hard_window if self.inputs.output_shares else None

    @property
    def short_reply(self) -> int:
        window, params = self.hard_window, self.params
        return short_reply(window, params.max_tokens, params.thinking) if window else 0

    @property
    def may_work_direct(self) -> bool:
        window, max_tokens = self.hard_window, self.params.max_tokens if self.shared_window else None
        return not self.fails_direct and (window is None or self.may_fit_direct(window, max_tokens or 0))

    @property
    def has_additions(self) -> bool:
        """The next upstream request would hold something of Transom's."""
        return bool(self.tools or self.window.opening) and not self.as_sent

    @property
    def bypasses_window(self) -> bool:
        """The whole history goes upstream, so what the upstream says of its size does not hold for the window."""
        return self.as_sent and self.window.opening is not None

    @property
    def room(self) -> int:
        return self.fit.room(self.gauge)

    @property
    def last_growth(self) -> int:
        return self.used - self.parent.reading.used if self.parent and not self.rollovers else 0

    @property
    def largest_growth(self) -> int:
        return max(self.last_growth, self.growth * 9 // 10)

    @property
    def is_last_round(self) -> bool:
        """Hidden calls that the model makes now are dropped."""
        return self.forbid_calls or self.rounds >= self.budget.max_hidden_rounds + 2

    @property
    def can_take_tools(self) -> bool:
        refused = self.hide_tools or Quirk.NO_TOOLS in self.quirks
        return self.budget.tools and self.params.takes_tools and not refused

    def may_fit_direct(self, window: int, reply: int) -> bool:
        """By a low estimate of the request as the client sent it."""
        gauge, history, meter = self.gauge, self.history, self.meter
        left_behind = range(history.head, max(history.head, self.window.start))
        if self.fails_direct or history.weight(left_behind.start, left_behind.stop) > 2 * window:
            return False
        tools, texts = self.base - self.client_base, meter.additions(history, self.window)
        cuts = tuple(cut for cut in self.window.cuts if cut.index >= self.window.start and self.window.opening)
        shortened = [cut.index for cut in cuts]
        whole = self.base + self.size + meter.messages(history, left_behind, ())
        whole += meter.messages(history, shortened, ()) - meter.messages(history, shortened, cuts)
        least = min(gauge.scale, 1) * _LEAST_OF_ESTIMATE
        if gauge.unreported:
            return (whole - tools - texts) * (least if self.inputs.follows_unknown else MIN_SCALE) + reply <= window
        added = (tools * _MOST_OF_TOOLS + texts * _MOST_OF_TEXTS) * max(gauge.scale, 1)
        # A fresh window has no report yet, so nothing of Transom's is in what was counted.
        added = added if gauge.estimate else gauge.used + (tools + texts) * least
        new = whole - gauge.estimate
        return gauge.used + new * (least if new > 0 else gauge.scale) - added + reply <= window

    def reply_space(self, window: int) -> int:
        """What max tokens are lowered to. A window that is nearly full gives up most of its margin."""
        return max(reply_space(window, self.used), min(self.short_reply, window * 99 // 100 - self.used))

    def capacity(self, fit: Fit) -> int | None:
        """The unscaled tokens after the base that the model's window has space for. None if that is not certain."""
        if (window := self.hard_window) is None:
            return None
        gauge = self.gauge
        return int((window * 99 // 100 - self.short_reply - gauge.overhead) / gauge.scale) - fit.base

    def window_under(self, ceiling: int | None) -> int | None:
        """A guess gives way to what this conversation has shown, and is raised to any size that was accepted."""
        known = self.inputs.context_window
        if self.inputs.window_is_guessed:
            known = None if ceiling or known is None else max(known, self.accepted)
        if ceiling and self.accepted > ceiling and not self.bound:
            ceiling = self.accepted
        return min(filter(None, (known, ceiling)), default=None)

    def fit_of(self, window: Window, context_window: int | None) -> Fit:
        """A window whose tools leave too little room goes without them."""
        meter, because = self.meter, ""
        for tools in (window.tools, ()) if window.tools and self.can_take_tools else ((),):
            base = self.client_base
            if tools:
                base += meter.constant(window.preamble) + meter.constant(self.inputs.tools_json(tools))
            for scale in (window.scale, 1.0):
                limits = self.inputs.limits(context_window, int(base * scale))
                if limits is None or limits.room >= MIN_ROOM:
                    if limits and window.held:
                        limits = stretched(
                            limits, window.held, self.hard_window and self.hard_window * 99 // 100 - self.short_reply
                        )
                    return Fit(tools, base, limits, because)
                too_small = f"a base of {limits.base} tokens leaves a room of {limits.room}, under {MIN_ROOM}"
            because = too_small
        return Fit((), base, None, because)

    def fitted(self, empty: Window) -> tuple[Window, Fit]:
        """A new window gives up its tools for good if it has no room for them."""
        fit = self.fit_of(empty, self.context_window)
        return replace(empty, tools=(), preamble="", signed_from=0) if empty.tools and not fit.tools else empty, fit

    def cutter(self, window: Window, fit: Fit, scale: float) -> Cutter:
        most, untouched = self.budget.tool_output_max_tokens, not fit.tools and window.number == 1
        most = None if most is None or untouched or self.last_reply is None else int(most / scale)
        return Cutter(self.history, self.meter, Tool.HISTORY.name_in(fit.tools), most)

    def layout(self, stop: int) -> Layout:
        window = self.window.without_turns(len(self.history)) if self.window.tools and not self.tools else self.window
        if self.bypasses_window:
            window = replace(window.without_turns(len(self.history)), start=0, opening=None, cuts=())
        return Layout(self.history, window, stop, self.developer)

    def view(self, layout: Layout, max_tokens: int | None) -> View:
        preamble = self.window.preamble if self.tools else ""
        forbid = self.is_last_round and bool(self.tools) and Quirk.NO_TOOL_CHOICE not in self.quirks
        quirks, has_rounds = self.quirks, bool(self.window.tools and self.turn.rounds)
        return View(layout.parts, preamble, self.developer, self.tools, max_tokens, forbid, None, quirks, has_rounds)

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
            accepted=self.accepted,
            api=self.inputs.api,
            requests=self.requests + 1,
            growth=self.largest_growth,
            prepared=self.prepared,
            rollover_put_off=self.rollover_put_off,
            rollover_asked=self.pending is RolloverCause.ASKED,
            rollout_warned=self.rollout_warned,
        )
        return step, self.settled.after(turn) if turn else self.settled

    # Changes, in the order in which a request meets them.

    def handoff_failed(self, put_off: bool) -> None:
        self._note(Event.HANDOFF_FAILED)
        self.waits, self.rollover_put_off = put_off, self.rollover_put_off or put_off

    def roll_over(self, fresh: NextWindow) -> None:
        history, meter, window = self.history, self.meter, fresh.window
        # The closing window's reports say more of this than any later estimate.
        self.fails_direct, self.window_refused = not self.may_work_direct, False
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
        self.requests, self.prepared, self.rollover_put_off, self.waits = 0, None, False, False
        self.searched = False
        self.rollovers += (fresh.cause,)
        self._note(Event.ROLLOVER)
        if window.cuts:
            self._note(Event.CUT)

    def add_recall(self, question: Question, passages: tuple[Recalled, ...]) -> None:
        self.searched = True
        if passages:
            tokens = recall_tokens(self.history, self.meter.constant, passages)
            recall = Recall(passages, len(self.history) - question.at, tokens)
            self.size += recall.tokens
            self._extend(replace(self.turn, recall=recall))
            self._note(Event.RECALL)

    def add_fragments(self, due: Send) -> None:
        if due.reminder:
            self._add_fragment(due.reminder, replace(self.turn, reminded=True))
            self._note(Event.REMINDER)
        if due.fallback:
            self._add_fragment(due.fallback, replace(self.turn, reminded=True, fell_back=True))
            self._note(Event.FALLBACK)
        if due.rollout_notice:
            self._add_fragment(due.rollout_notice, self.turn)
            self.rollout_warned = True

    def sending(self, view: View) -> None:
        self.sent_max_tokens = view.max_tokens or self.params.max_tokens or 0
        if self.bypasses_window or not (self.has_additions or self.window.cuts):
            self._note(Event.UNTOUCHED)
        if view.max_tokens:
            self._note(Event.MAX_TOKENS)

    def overflowed(self, refusal: Refusal) -> None:
        """Takes in the sizes that an overflow error names."""
        limit, prompt, estimate = refusal.limit, refusal.prompt_tokens, self.base + self.size
        self.sent = self.used
        self.fails_direct |= not self.has_additions
        self.window_refused |= not self.bypasses_window
        if limit and not prompt and not refusal.output_counts and self.sent + (self.params.max_tokens or 0) < limit:
            prompt = limit
        if prompt and prompt * 2 >= estimate and not self.bypasses_window:
            scale = Gauge.of(prompt, estimate).scale
            self.gauge = Gauge(prompt, estimate, scale if self.gauge.unreported else max(self.gauge.scale, scale))
        if limit:
            self.ceiling = self.bound = min(limit, self.bound or limit)
            self.accepted = min(self.accepted, limit)
        if self.as_sent:
            # Going without them was no cure, so the handoff and the next window may as well have the tools.
            self.hide_tools = self.as_sent = False
        self.apply(Remedy(Quirk.OUTPUT_SHARES if limit and refusal.output_counts else None))

    def apply(self, remedy: Remedy) -> None:
        if remedy.quirk and remedy.quirk not in self.quirks:
            self.quirks += (remedy.quirk,)
        self.developer &= remedy.quirk is not Quirk.INLINE
        self.forbid_calls |= remedy.forbid_calls
        self.hide_tools |= remedy.hide_tools or remedy.as_sent
        self.as_sent |= remedy.as_sent
        self.max_tokens_bound = remedy.max_tokens or self.max_tokens_bound
        self.ceiling = remedy.ceiling or self.ceiling
        self.bound = remedy.bound or self.bound
        self.accepted = min(self.accepted, remedy.ceiling or self.accepted)
        self.pending = remedy.rollover or self.pending
        if remedy.disengage:
            self._disengage(remedy.disengage)
        if remedy.drop_reasoning:
            self._rewrite(replace(self.settled, reasoning_from=len(self.history)))
        self._refit()

    def count_reply(self, reply: Reply, stall: Stall | None) -> int:
        """Ties the count to the reply's usage. Returns the reply's own size, without its reasoning."""
        meter, usage, estimate = self.meter, reply.measured or Usage(), self.base + self.size
        self.reasoning = reasoning_tokens(reply, meter)
        spoken = sum(map(meter.item, reply.items))
        self.sent = usage.prompt or self.used
        if self.bypasses_window:
            self.size += spoken
            return spoken
        if stall and stall.window:
            self.seems_truncated = True
            self.apply(Remedy(Quirk.TRUNCATES, ceiling=stall.window))
        # A lower report comes from a server that truncates, counts only uncached tokens, or does not count.
        elif usage.prompt * 2 >= estimate:
            completion = max(0, usage.completion - self.reasoning) if usage.completion else spoken
            scale = Gauge.of(usage.prompt, estimate).scale
            stalls = 0 if usage.prompt > self.accepted else self.gauge.stalls + bool(stall)
            self.gauge = Gauge(usage.prompt + completion, estimate + spoken, scale, stalls=stalls)
            if not self.window.measured and not self.hide_tools:
                base = min(usage.prompt, self.gauge.overhead + int(self.base * scale))
                self._settle(replace(self.settled, scale=base / max(1, self.base), measured=True))
        elif usage.prompt >= TELLING_SIZE:
            self.seems_truncated = True
        if self.just_opened:
            self._settle(replace(self.settled, opened_at=max(usage.prompt, self.gauge.read(estimate) - spoken)))
        if not (stall or reply.overflowed):
            self.accepted = max(self.accepted, usage.prompt if usage.prompt * 2 >= estimate else estimate)
        if self.as_sent and self.window_refused and self.window.tools and not self.rounds:
            # The history only grows, so the next request would be refused in the same way.
            self._disengage(TOO_LARGE_WITH_ADDITIONS)
        self.size += spoken
        return spoken

    def add_round(self, reply: Reply, spoken: int, tools: ToolResults, sources: tuple[Source, ...]) -> None:
        """Keeps a reply that the client will not get as it came, with the results of its hidden calls."""
        turn, kept = self.turn, int(self.reasoning / self.gauge.scale)
        notes, handoff = turn.notes + tools.notes, tools.handoff or turn.handoff
        turn = replace(turn, notes=notes, handoff=handoff, sources=turn.sources + sources)
        self.pending = RolloverCause.ASKED if tools.rollover_asked else self.pending
        self.size, self.reasoning = self.size + self.meter.fragments(tools.texts) + kept, 0
        messages, said = tuple(map(msgspec.json.encode, reply.messages)), reply.text.strip()
        signed = any(item.signed for item in reply.items)
        answered = Round(messages, spoken + kept, reply.calls, tools.texts, (), bool(said), signed)
        if reply.goes_on:
            self.rounds, self.said = self.rounds + 1, (*self.said, said)
            self.just_opened, self.max_tokens_bound = False, None
        self._extend(replace(turn, rounds=(*turn.rounds, answered)) if reply.goes_on else replace(turn, reply=answered))

    def preparing(self, prepared: Prepared) -> None:
        self.prepared, self.prepared_now = prepared, True

    def _start(self, stored: Window | None) -> bool:
        """Returns whether the window must be counted anew."""
        if self.match and stored:
            start = inherited_window(self.inputs, self.match, stored)
            self.settled, self.compacted = start.window, start.compacted
            self.rewritten = self.settled is not stored and self.settled != stored
            if self.compacted and (stored.opening or stored.notes):
                self.pending = RolloverCause.COMPACTED
        else:
            start = first_window(self.inputs, self.context_window, self.can_take_tools)
            self.settled, fit = self.fitted(start.window)
            self.rewritten, self.untouched_because = True, fit.untouched_because or start.untouched_because
        self.window = self.settled
        self._refit()
        return start.recount

    def _take_in_new_messages(self, recount: bool) -> None:
        """Counts them, and cuts the tool results among them that are above `tool_output_max_tokens`."""
        history, match, window = self.history, self.match, self.window
        if match and not recount:
            size, start = match.step.size, match.echo.stop
            if match.step.reasoning and any(history[i].reasoning or history.roles[i] == Role.ASIDE for i in match.echo):
                size += int(match.step.reasoning / self.gauge.scale)
        else:
            size, start = self.meter.additions(history, window), window.start or history.head
        cutter, cut_before = self.cutter(window, self.fit, self.gauge.scale), {cut.index for cut in window.cuts}
        cuts: tuple[Cut, ...] = ()
        # Far past the model's window a rollover is certain, and the exact figure no longer matters.
        enough = self.hard_window * 3 // 2 if self.hard_window and self.limits and self.last_reply else None
        for stop in range(len(history), start, -_COUNTED_AT_ONCE):
            span = range(max(start, stop - _COUNTED_AT_ONCE), stop)
            new = tuple(cut for cut in cutter.caps(span) if cut.index not in cut_before)
            size, cuts = size + cutter.size(span, window.cuts + new), new + cuts
            if enough and size > enough:
                break
        self.size = size
        if cuts:
            self._extend(replace(self.turn, cuts=cuts))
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
        self.turn = replace(self.turn, fragments=(), rounds=(), recall=None)
        bare = self.settled.without_turns(len(self.history) if self.parent else 0)
        self._rewrite(replace(bare, tools=(), preamble=""))

    def _extend(self, turn: Turn) -> None:
        self.turn, self.window = turn, self.settled.after(turn)

    def _settle(self, settled: Window) -> None:
        """Changes what is stored of the window, and nothing that the model sees."""
        self.settled, self.rewritten = settled, True
        self._extend(self.turn)
        self._refit()

    def _rewrite(self, settled: Window) -> None:
        turn = self.turn
        self.settled, self.rewritten = settled.after(replace(turn, fragments=(), rounds=(), recall=None)), True
        self._extend(Turn(turn.at, fragments=turn.fragments, rounds=turn.rounds, recall=turn.recall))
        self._refit()

    def _refit(self) -> None:
        fit = self.fit_of(self.window, self.context_window)
        self.fit = fit
        self.tools, self.base, self.limits = fit.tools, fit.base, fit.limits
        self.untouched_because = fit.untouched_because or self.untouched_because

    def _note(self, event: Event) -> None:
        if event not in self.events:
            self.events += (event,)


def reasoning_tokens(reply: Reply, meter: Meter) -> int:
    reported = reply.measured.reasoning if reply.measured else 0
    return reported or sum(meter.count(item.reasoning) for item in reply.items)
