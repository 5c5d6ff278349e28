"""The window state of one request, and every change of it.

The state has four parts, each in a file of its own:
- `draft` is the window itself, and what this request has added to it.
- `capacity` is what the model's window can take.
- `carried` is what else passes from step to step.
- `progress` is how far this request has come, and the `Form` in which it goes upstream.

`WindowState` joins them and keeps the count. Other modules read it and return a frozen value: `policy` an action,
`repairs` a remedy, `rollover` the next window, `tools` results. The exchange hands that value to a method here.
Nothing else changes the state or its parts.

Invariants:
- `size` is the unscaled estimate of all that follows the base in the next upstream request.
- `fit` follows from the window, the capacity and the form. Whatever changes one of those calls `_refit`.
"""

import msgspec
from msgspec.structs import replace

from transom.history.archive import Quote
from transom.history.entries import ends_in_prefill
from transom.history.items import Item, Role
from transom.history.lineage import Lineage
from transom.history.match import Match
from transom.history.places import by_ids, turn_by_ids
from transom.history.steps import (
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
from transom.window.actions import (
    REFUSED_WITH_ADDITIONS,
    TOO_LARGE_WITH_ADDITIONS,
    Event,
    NextWindow,
    Remedy,
    RolloverCause,
    Send,
    Stall,
)
from transom.window.capacity import Capacity, Fit
from transom.window.carried import Carried
from transom.window.counting import Meter
from transom.window.cutter import Cutter
from transom.window.draft import Draft
from transom.window.form import Form
from transom.window.inherit import inherited_window
from transom.window.inputs import Inputs, Refusal, Reply
from transom.window.limits import Limits
from transom.window.progress import Progress
from transom.window.recall import Question, recall_tokens
from transom.window.start import first_window
from transom.window.tools import Tool, ToolResults, remaining_text
from transom.window.view import Layout, View, after_first_message

# Below this many tokens, a report says more of the server's template than of its tokenizer.
TELLING_SIZE = 2000
_MOST_MISSED_REPLIES = 3
_COUNTED_AT_ONCE = 128
_UNREPORTED = Gauge(unreported=True)


class WindowState:
    draft: Draft
    fit: Fit
    size: int

    def __init__(self, inputs: Inputs, match: Match | None, stored: Window | None) -> None:
        self.inputs = inputs
        self.history = history = inputs.history
        self.params = inputs.params
        self.budget = inputs.budget
        self.meter = inputs.meter
        self.match = match
        self.parent = parent = match.step if match else None
        newest = history.reply_before(len(history))
        echo = match.echo if match else range(0)
        if newest and ends_in_prefill(history) and echo.stop != len(history):
            newest = history.reply_before(newest.start)
        missed = history.roles.count(Role.ASSISTANT, echo.stop, newest.stop) if echo and newest else 0
        self.unseen = newest is not None and (match is None or missed > _MOST_MISSED_REPLIES)
        """The model has not seen this history: no step leads to it, or only an old one does."""
        self.last_reply = history.reply_before(echo.stop) if echo and not self.unseen else newest
        """All that follows it is unanswered input."""

        self.carried = Carried.after(parent, inputs)
        self.progress = Progress(Form.AS_SENT if Quirk.NO_OPENING in self.carried.quirks else Form.USUAL)
        self.capacity = Capacity(inputs, self.carried, inputs.client_base())
        self.gauge = _UNREPORTED
        if parent and parent.model == inputs.model:
            self.capacity.ceiling = parent.ceiling
            self.capacity.accepted = parent.accepted
            if not parent.gauge.unreported:
                self.gauge = parent.gauge

        if match and stored:
            self._inherit(match, stored)
        else:
            self._open_first_window()
        if inputs.rollover_wanted and self.last_reply:
            self.carried.pending = self.carried.pending or RolloverCause.CLIENT
        if parent and parent.model != inputs.model:
            self._guide_new_model()

    # Queries.

    @property
    def window(self) -> Window:
        return self.draft.window

    @property
    def turn(self) -> Turn:
        return self.draft.turn

    @property
    def tools(self) -> tuple[str, ...]:
        """The names of Transom's tools in the next upstream request."""
        return self.fit.tools

    @property
    def base(self) -> int:
        return self.fit.base

    @property
    def client_base(self) -> int:
        return self.capacity.client_base

    @property
    def limits(self) -> Limits | None:
        return self.fit.limits

    @property
    def room(self) -> int:
        return self.fit.room(self.gauge)

    @property
    def used(self) -> int:
        return self.gauge.read(self.fit.base + self.size)

    @property
    def remaining(self) -> int | None:
        limits = self.fit.limits
        return limits.remaining(self.used) if limits else None

    @property
    def last_growth(self) -> int:
        """The tokens that this request has added to its window."""
        return self.used - self.parent.reading.used if self.parent and not self.progress.rollovers else 0

    @property
    def largest_growth(self) -> int:
        return max(self.last_growth, self.carried.growth * 9 // 10)

    @property
    def has_additions(self) -> bool:
        """The next upstream request would hold something of Transom's."""
        return bool(self.tools or self.window.opening or self._has_recall) and self.progress.form is not Form.AS_SENT

    @property
    def _has_recall(self) -> bool:
        """With the archive, recall may be all that a first window adds."""
        return not self.window.tools and any(turn.recall for turn in self.window.turns)

    @property
    def tools_are_new(self) -> bool:
        """The next upstream request has Transom's tools, and this model has not yet taken them in this window."""
        same_model = self.parent and self.parent.model == self.inputs.model
        return bool(self.tools) and not (self.progress.rounds or (same_model and not self.draft.rewritten))

    @property
    def takes_text(self) -> bool:
        """Whether the provider takes a fragment at the end of the next upstream request."""
        return not (self.progress.round_waits if self.turn.rounds else self.history.waits_at(len(self.history)))

    @property
    def sends_turn_token(self) -> bool:
        return self.params.has_turn_token and not (self.progress.rounds or self.progress.turn_token_refused)

    @property
    def bypasses_window(self) -> bool:
        """The whole history goes upstream, so what the upstream says of its size does not hold for the window."""
        return self.progress.form is Form.AS_SENT and self.window.opening is not None

    @property
    def is_last_round(self) -> bool:
        """Hidden calls that the model makes now are dropped."""
        return self.progress.form is Form.NO_CALLS or self.progress.rounds >= self.budget.max_hidden_rounds + 2

    @property
    def can_take_tools(self) -> bool:
        refused = self.progress.form.hides_tools or Quirk.NO_TOOLS in self.carried.quirks
        wanted = self.budget.tools and not self.inputs.quiet_because
        return bool(wanted) and self.params.takes_tools and not refused

    def fitted(self, empty: Window) -> tuple[Window, Fit]:
        """A new window gives up its tools for good if it has no room for them."""
        fit = self._fit_of(empty)
        if empty.tools and not fit.tools:
            empty = replace(empty, tools=(), preamble="", identity="", signed_from=0)
        return empty, fit

    def cutter(self, window: Window, fit: Fit, scale: float) -> Cutter:
        setting = self.budget.tool_output_max_tokens
        is_untouched = not fit.tools and window.number == 1
        most = None if setting is None or is_untouched or self.last_reply is None else int(setting / scale)
        return Cutter(self.history, self.meter, Tool.HISTORY.name_in(fit.tools), most)

    def layout(self, stop: int) -> Layout:
        window = self.window
        if self.bypasses_window:
            window = replace(window.without_turns(len(self.history)), start=0, opening=None, cuts=())
        elif (window.tools and not self.tools) or (self.progress.form is Form.AS_SENT and self._has_recall):
            window = window.without_turns(len(self.history))
        return Layout(self.history, window, stop, self.carried.developer)

    def view(self, layout: Layout, max_tokens: int | None) -> View:
        tools, quirks = self.tools, self.carried.quirks
        if self.progress.last_try:
            quirks += (Quirk.NO_STREAM_USAGE,)
        preamble, for_first_message = self._preamble() if tools else ("", "")
        return View(
            after_first_message(layout.parts, self.history, for_first_message) if for_first_message else layout.parts,
            preamble=preamble,
            developer=self.carried.developer,
            tools=tools,
            max_tokens=max_tokens,
            forbid_calls=self.is_last_round and bool(tools) and Quirk.NO_TOOL_CHOICE not in quirks,
            quirks=quirks,
            drops_turn_token=self.params.has_turn_token and not self.sends_turn_token,
            has_rounds=bool(self.window.tools and self.turn.rounds),
        )

    def step(self, step_id: int, conversation: str, lineage: Lineage, reading: Reading) -> tuple[Step, Window]:
        """The step that records this state, and the window after it. Both refer to messages by their ids."""
        parent, draft, carried = self.parent, self.draft, self.carried
        settled = by_ids(draft.settled, self.history)
        turn = None
        if draft.has_turn:
            turn = turn_by_ids(replace(draft.turn, span=lineage.span, echo=lineage.reply_digest), self.history)
        link = 0
        if parent and not draft.rewritten:
            link = parent.id if parent.holds_something else parent.link
        step = Step(
            id=step_id,
            conversation=conversation,
            model=self.inputs.model,
            lineage=lineage,
            gauge=self.gauge,
            size=self.size,
            reading=reading,
            parent=parent.id if parent else 0,
            link=link,
            window=settled if draft.rewritten else None,
            turn=turn,
            reasoning=self.progress.reasoning,
            developer=carried.developer,
            quirks=carried.quirks,
            ceiling=self.capacity.ceiling,
            accepted=self.capacity.accepted,
            api=self.inputs.api,
            requests=carried.requests + 1,
            growth=self.largest_growth,
            prepared=carried.prepared,
            rollover_put_off=carried.rollover_put_off or self.progress.handoff_failed,
            rollover_asked=carried.pending is RolloverCause.ASKED,
            rollout_warned=carried.rollout_warned,
        )
        return step, settled.after(turn) if turn else settled

    # Changes, in the order in which a request meets them.

    def outlasted_cache(self) -> None:
        self.progress.outlasted_cache = True

    def handoff_failed(self) -> None:
        self.progress.handoff_failed = True
        self.progress.note(Event.HANDOFF_FAILED)

    def embedding_failed(self) -> None:
        self.progress.note(Event.EMBEDDING_FAILED)

    def cut_results(self, cuts: tuple[Cut, ...]) -> None:
        """The results are new, so the prompt cache holds."""
        self.draft.extend(replace(self.turn, cuts=self.turn.cuts + cuts))
        self.size = self.meter.window(self.history, self.window)
        self.progress.fails_direct = True
        self.progress.note(Event.CUT)

    def roll_over(self, fresh: NextWindow) -> None:
        history, window = self.history, fresh.window
        self.progress.window_opened(fresh)
        self.carried.window_opened()
        self.gauge = self.gauge.for_new_window()
        self.draft = Draft.of(window, len(history), rewritten=True)
        self._refit()
        self.size = self.meter.window(history, window)
        if fresh.carried:
            self._repeat_round(fresh.carried)
        if window.cuts:
            self.progress.note(Event.CUT)

    def add_recall(self, question: Question, passages: tuple[Recalled, ...], quotes: tuple[Quote, ...] = ()) -> None:
        self.progress.searched = True
        if passages or quotes:
            tokens = recall_tokens(self.history, self.meter.constant, passages, quotes)
            recall = Recall(passages, len(self.history) - question.at, tokens, quotes)
            self.size += recall.tokens
            self.draft.extend(replace(self.turn, recall=recall))
            self.progress.note(Event.RECALL)

    def add_fragments(self, due: Send) -> None:
        if due.reminder:
            self.draft.extend(replace(self.turn, reminded=True))
            self._add_fragment(due.reminder)
            self.progress.note(Event.REMINDER)
        if due.fallback:
            self.draft.extend(replace(self.turn, reminded=True, fell_back=True))
            self._add_fragment(due.fallback)
            self.progress.note(Event.FALLBACK)
        if due.rollout_notice:
            self._add_fragment(due.rollout_notice)
            self.carried.rollout_warned = True

    def sending(self, view: View) -> None:
        self.progress.sent_max_tokens = view.max_tokens or self.params.max_tokens or 0
        if self.bypasses_window or not (self.has_additions or self.window.cuts):
            self.progress.note(Event.UNTOUCHED)
        if view.max_tokens:
            self.progress.note(Event.MAX_TOKENS)

    def overflowed(self, refusal: Refusal) -> None:
        """Takes in what an overflow error shows: what was too large, and any sizes that it names."""
        progress = self.progress
        progress.sent = self.used
        if not self.has_additions:
            progress.fails_direct = True
        if not self.bypasses_window:
            progress.window_refused = True
            self._count_refused(refusal)
        if refusal.limit:
            self.capacity.learn_limit(refusal.limit)
            if refusal.output_counts:
                self.carried.learn(Quirk.OUTPUT_SHARES)
        progress.form = progress.form.after_overflow()
        self._refit()

    def apply(self, remedy: Remedy) -> None:
        progress, carried = self.progress, self.carried
        if remedy.quirk:
            carried.learn(remedy.quirk)
        carried.pending = remedy.rollover or carried.pending
        progress.form = progress.form.after_remedy(remedy.form)
        progress.turn_token_refused |= remedy.drop_turn_token
        progress.last_try |= remedy.last_try
        progress.max_tokens = remedy.max_tokens or progress.max_tokens
        self.capacity.narrow(remedy.ceiling, remedy.bound)
        if remedy.disengage:
            self._disengage(remedy.disengage)
        if remedy.drop_reasoning:
            self.draft.rewrite(replace(self.draft.settled, reasoning_from=len(self.history)))
        self._refit()

    def count_reply(self, reply: Reply, stall: Stall | None) -> int:
        """Ties the count to the reply's usage. Returns the reply's own size, without its reasoning."""
        progress = self.progress
        usage = reply.measured or Usage()
        spoken = sum(map(self.meter.item, reply.items))
        progress.reasoning = reasoning_tokens(reply, self.meter)
        progress.sent = usage.prompt or self.used
        if not self.bypasses_window:
            self._take_in_usage(usage, spoken, stall, reply.overflowed)
            fitted_only_as_sent = progress.form is Form.AS_SENT and progress.window_refused
            if fitted_only_as_sent and (self.window.tools or self._has_recall) and not progress.rounds:
                # The history only grows, so the next request would be refused in the same way.
                self._disengage(TOO_LARGE_WITH_ADDITIONS)
        if progress.last_try:
            self._learn_from_last_try()
        elif self.window.opening and not self.bypasses_window:
            self.carried.unlearn(Quirk.NO_OPENING)
        self.size += spoken
        return spoken

    def add_round(self, reply: Reply, spoken: int, tools: ToolResults, sources: tuple[Source, ...]) -> None:
        """Keeps a reply that the client will not get as it came, with the results of its hidden calls."""
        said = reply.text.strip()
        waits = any(item.waits for item in reply.items)
        # The round goes back with its reasoning, so that is now part of the size.
        reasoning = int(self.progress.reasoning / self.gauge.scale)
        self.progress.reasoning = 0
        self.size += self.meter.fragments(tools.texts) + reasoning
        answered = Round(
            messages=tuple(map(msgspec.json.encode, reply.messages)),
            tokens=spoken + reasoning,
            calls=reply.calls,
            results=tools.texts,
            spoke=bool(said) or waits or self.progress.round_waits,
            signed=any(item.signed for item in reply.items),
            quotes=tools.quotes,
        )
        turn = replace(
            self.turn,
            notes=self.turn.notes + tools.notes,
            handoff=tools.handoff or self.turn.handoff,
            sources=self.turn.sources + sources,
        )
        if tools.rollover_asked:
            self.carried.pending = RolloverCause.ASKED
        if reply.goes_on:
            self.progress.round_answered(said, waits)
            self.draft.extend(replace(turn, rounds=(*turn.rounds, answered)))
        else:
            self.draft.extend(replace(turn, reply=answered))

    def preparing(self, prepared: Prepared) -> None:
        self.carried.prepared = prepared
        self.progress.prepares_handoff = True

    def _preamble(self) -> tuple[str, str]:
        """The text for the system prompt, and that for the first user message.

        A local server's template puts the tools after the system prompt, so ids there would keep them out of its
        cache. And it leaves its own system prompt out once a request has one.
        """
        guidance, identity = self.window.preamble, self.window.identity
        both = f"{guidance}\n{identity}".strip()
        if self.inputs.server_system is None or self.carried.developer or Role.USER not in self.history.roles:
            return both, ""
        if self.inputs.uses_server_system:
            return "", both
        return guidance, identity

    def _open_first_window(self) -> None:
        first = first_window(self.inputs, self.capacity.context_window, self.can_take_tools)
        window, fit = self.fitted(first.window)
        self.progress.note_untouched(fit.untouched_because or first.untouched_because)
        self.draft = Draft.of(window, len(self.history), rewritten=True)
        self._refit()
        self._take_in_new_messages(recount=True)

    def _inherit(self, match: Match, stored: Window) -> None:
        inherited = inherited_window(self.inputs, match, stored)
        if inherited.outdates_hidden_text:
            self.progress.note(Event.EDITED)
        if inherited.has_edits or self.inputs.compacted:
            # A handoff that was prepared before would repeat what the client has replaced.
            self.carried.prepared = None
            self.carried.pause = None
        if self.inputs.compacted and (stored.opening or stored.notes):
            self.carried.pending = RolloverCause.COMPACTED
        self.draft = Draft.of(inherited.window, len(self.history), inherited.rewritten)
        self._refit()
        self._take_in_new_messages(inherited.recount)

    def _take_in_new_messages(self, recount: bool) -> None:
        """Counts them, and cuts the tool results among them that are above `tool_output_max_tokens`."""
        history, match, window = self.history, self.match, self.window
        if match and not recount:
            size, start = match.step.size, match.echo.stop
            if match.step.reasoning and any(holds_reasoning(history[i]) for i in match.echo):
                size += int(match.step.reasoning / self.gauge.scale)
        else:
            size, start = self.meter.additions(history, window), window.start or history.head
        cutter = self.cutter(window, self.fit, self.gauge.scale)
        cuts: tuple[Cut, ...] = ()
        # Far past the model's window a rollover is certain, and the exact figure no longer matters.
        hard_window = self.capacity.hard_window
        enough = hard_window * 3 // 2 if hard_window and self.limits and self.last_reply else None
        for stop in range(len(history), start, -_COUNTED_AT_ONCE):
            span = range(max(start, stop - _COUNTED_AT_ONCE), stop)
            new = cutter.caps(span, window.cuts)
            size += cutter.size(span, window.cuts + new)
            cuts = new + cuts
            if enough and size > enough:
                break
        self.size = size
        if cuts:
            self.draft.extend(replace(self.turn, cuts=cuts))
            self.progress.note(Event.CUT)

    def _guide_new_model(self) -> None:
        """The preamble cannot change, so a model whose settings have other guidance gets that as a fragment."""
        text = self.budget.guidance_message
        if self.tools and text != self.window.guidance and self.takes_text:
            self.draft.extend(replace(self.turn, guidance=text))
            self._add_fragment(fragments.guidance(text, self.tools, self.limits.room if self.limits else None))

    def _repeat_round(self, hidden: Round) -> None:
        """Puts the closing window's last hidden round into the new one."""
        self.size += self.meter.round(hidden)
        # The old answer to `get_context_remaining` would be wrong in this window.
        name = Tool.REMAINING.name_in(self.tools)
        answer = remaining_text(self.remaining)
        pairs = zip(hidden.calls, hidden.results, strict=True)
        results = tuple(answer if call.name == name else text for call, text in pairs)
        self.draft.extend(replace(self.turn, rounds=(replace(hidden, results=results),)))

    def _count_refused(self, refusal: Refusal) -> None:
        """Ties the count to the size of the refused prompt, if the error shows it."""
        prompt = refusal.prompt_tokens
        expected = self.used + (self.params.max_tokens or 0)
        if not prompt and refusal.limit and not refusal.output_counts and expected < refusal.limit:
            # The count was too low, since the prompt has reached the limit.
            prompt = refusal.limit
        estimate = self.base + self.size
        if prompt and prompt * 2 >= estimate:
            scale = Gauge.of(prompt, estimate).scale
            self.gauge = Gauge(prompt, estimate, scale if self.gauge.unreported else max(self.gauge.scale, scale))

    def _take_in_usage(self, usage: Usage, spoken: int, stall: Stall | None, overflowed: bool) -> None:
        estimate = self.base + self.size
        # A lower report comes from a server that truncates, counts only uncached tokens, or does not count.
        is_credible = usage.prompt * 2 >= estimate
        if stall and stall.window:
            self.progress.seems_truncated = True
            self.apply(Remedy(Quirk.TRUNCATES, ceiling=stall.window))
            if self.used < stall.window:
                # The count rests on an earlier report that was truncated too. The request has filled the window.
                self.gauge = Gauge.of(stall.window, estimate)
        elif is_credible:
            self._calibrate(usage, spoken, stalled=stall is not None)
        elif usage.prompt >= TELLING_SIZE:
            self.progress.seems_truncated = True
        if self.progress.just_opened:
            opened_at = max(usage.prompt, self.gauge.read(estimate) - spoken)
            self.draft.annotate(replace(self.draft.settled, opened_at=opened_at))
            self._refit()
        if not (stall or overflowed):
            self.capacity.accept(usage.prompt if is_credible else estimate)

    def _calibrate(self, usage: Usage, spoken: int, stalled: bool) -> None:
        estimate = self.base + self.size
        completion = max(0, usage.completion - self.progress.reasoning) if usage.completion else spoken
        scale = Gauge.of(usage.prompt, estimate).scale
        stalls = 0 if usage.prompt > self.capacity.accepted else self.gauge.stalls + stalled
        self.gauge = Gauge(usage.prompt + completion, estimate + spoken, scale, stalls=stalls)
        if not self.window.measured and not self.progress.form.hides_tools:
            base = min(usage.prompt, self.gauge.overhead + int(self.base * scale))
            self.draft.annotate(replace(self.draft.settled, scale=base / max(1, self.base), measured=True))
            self._refit()

    def _add_fragment(self, text: str) -> None:
        if text:
            self.size += self.meter.fragments((text,))
            self.draft.add_fragment(text)

    def _learn_from_last_try(self) -> None:
        """The refusal may have been a passing one, so the next window has the tools again."""
        self.progress.note_untouched(REFUSED_WITH_ADDITIONS)
        if self.window.tools or (self._has_recall and not self.window.opening):
            self._disengage(REFUSED_WITH_ADDITIONS)
        elif self.params.lacks_usage and self.gauge.unreported:
            self.carried.learn(Quirk.NO_STREAM_USAGE)

    def _disengage(self, because: str) -> None:
        """Takes Transom's tools, fragments and hidden rounds out of the window for good."""
        draft = self.draft
        self.progress.note_untouched(because)
        self.size = max(0, self.size - sum(map(self.meter.turn, draft.window.turns)))
        draft.extend(replace(draft.turn, fragments=(), rounds=(), recall=None))
        bare = draft.settled.without_turns(len(self.history) if self.parent else 0)
        draft.rewrite(replace(bare, tools=(), preamble="", identity=""))
        self._refit()

    def _fit_of(self, window: Window) -> Fit:
        return self.capacity.fit(window, self.capacity.context_window, self.can_take_tools)

    def _refit(self) -> None:
        self.fit = self._fit_of(self.window)
        self.progress.note_untouched(self.fit.untouched_because)


def holds_reasoning(item: Item) -> bool:
    """Reasoning that is not shown comes back inside its signature."""
    return bool(item.reasoning) or item.signed or item.role == Role.ASIDE


def reasoning_tokens(reply: Reply, meter: Meter) -> int:
    reported = reply.measured.reasoning if reply.measured else 0
    return reported or sum(meter.count(item.reasoning) for item in reply.items)
