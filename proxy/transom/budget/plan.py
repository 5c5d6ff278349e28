"""One request's decisions. Only a plan changes a window, and it does no I/O.

Invariants:
- `window` is `settled` with `turn` added. `settled` differs from the parent's window only if `rewritten` is set.
- `size` is the unscaled estimate of all that follows the base in the next upstream request.
- Between rollovers, everything that a plan adds goes at the end.
"""

from msgspec.structs import replace

from transom.budget import fragments
from transom.budget.limits import MIN_ROOM, Limits, limits_for, reply_space
from transom.budget.opening import Allowances, write_opening
from transom.budget.prompts import prompts
from transom.budget.rollover import Rollover
from transom.budget.scene import Scene
from transom.budget.situation import Reply, Situation
from transom.budget.tools import Search, Toolbox, reader_name, schema_text, tool_names
from transom.budget.view import Layout, View
from transom.conversation.items import Role
from transom.conversation.proofs import Match
from transom.conversation.realign import realign
from transom.conversation.steps import Gauge, Handoff, Quirk, Round, Turn, Usage, Window

MIN_SCALE, MAX_SCALE = 0.7, 4.0
_ROOM_WHEN_UNKNOWN = 16_000
_THREAD_CHARACTERS = 400
_TELLING_SIZE = 2000
_MAX_SEED = 2.0
_WINDOWS_LISTED = 50


class Plan:
    def __init__(self, situation: Situation, match: Match | None, window: Window | None) -> None:
        self.situation = situation
        self.history = history = situation.history
        self.budget = situation.budget
        self.meter = meter = situation.meter
        self.match = match
        self.parent = parent = match.step if match else None
        same_model = parent if parent and parent.model == situation.model else None

        self.quirks = same_model.quirks if same_model else situation.known_quirks
        self.ceiling = same_model.ceiling if same_model else None
        self.developer = same_model.developer if same_model else self._wants_developer()
        self.gauge = parent.gauge if parent else Gauge(scale=situation.seed_scale)
        self.rollout_warned = bool(parent and parent.rollout_warned)
        self.pending = "asked" if parent and parent.rollover_asked else ""
        """The cause of a rollover that is due whatever the count."""
        self.events: list[str] = []
        self.rollovers: list[str] = []
        self.untouched_because = ""
        self.rounds = 0
        self.reasoning = 0
        self.seed_scale: float | None = None
        """What this request has shown of the model's tokenizer."""
        self.seems_truncated = False
        self.forbid_calls = False
        self.just_opened = False
        self.max_tokens_bound: int | None = None
        self.turn = Turn(len(history))
        self.last_reply = history.reply_before(len(history))

        demand = situation.demand
        self.client_base = meter.constant(demand.tools) + meter.constant(demand.system)
        self.client_base += sum(meter.message(history, index) for index in range(history.head))
        self.rewritten = window is None
        self.settled = self._inherit(match, window) if match and window else self._first_window()
        self._refresh()
        self.size = self._take_in()
        if parent and not same_model and self.tools and self.budget.guidance_message != self.window.guidance:
            text = self.budget.guidance_message
            self._add_fragment(fragments.guidance(text, self.tools), guidance=text)
        if self.last_reply is None and self.limits and self.limits.is_spent(self.base + self.size, bool(self.tools)):
            self.disengage("a first request is never cut, and this one seems too large")

    @property
    def used(self) -> int:
        return self.gauge.read(self.base + self.size)

    @property
    def remaining(self) -> int | None:
        return self.limits.remaining(self.used) if self.limits else None

    @property
    def context_window(self) -> int | None:
        return min(filter(None, (self.situation.context_window, self.ceiling)), default=None)

    @property
    def room(self) -> int:
        """Unscaled."""
        if self.limits is None:
            return _ROOM_WHEN_UNKNOWN
        return max(MIN_ROOM // 3, int(self.limits.limit / self.gauge.scale) - self.base)

    @property
    def last_round(self) -> bool:
        """Hidden calls that the model makes now are dropped."""
        return self.forbid_calls or self.rounds >= self.budget.max_hidden_rounds + 2

    @property
    def can_roll_over(self) -> bool:
        return bool(self.last_reply or self.turn.rounds) and Role.USER in self.history.roles

    def rollover_due(self) -> str:
        if self.pending or self.just_opened or self.limits is None or not self.can_roll_over:
            return self.pending
        if self.limits.is_spent(self.used, buffered=bool(self.tools and (self.parent or self.rounds))):
            return "limit"
        demand, window = self.situation.demand, self.limits.window
        if (
            window
            and 0 < demand.thinking < (demand.max_tokens or 0)
            and reply_space(window, self.used) <= demand.thinking
        ):
            fresh_space = reply_space(window, self.limits.base + self.limits.room * 6 // 10)
            return "max-tokens" if fresh_space > demand.thinking else ""
        return ""

    def roll_over(self, cause: str, handoff: str) -> None:
        history, budget = self.history, self.budget
        old = replace(self.window, handoff=Handoff(handoff, self.window.number)) if handoff else self.window
        hidden = replace(self.turn.rounds[-1], fragments=()) if self.turn.rounds and cause != "asked" else None
        adrift = cause == "compacted" or self.is_adrift
        quoted = self.in_signed_exchange
        scale = self.gauge.scale

        self.turn = Turn(len(history))
        self.settled = self._new_window(old.thread, old.number + 1, self._can_take_tools(), scale)
        self.gauge = Gauge(scale=scale)
        self._refresh()
        room = self.room
        trail_max = min(room // 10, int(20_000 / scale))
        rollover = Rollover(
            self._scene(),
            old,
            room,
            trail_max if budget.user_trail_max_tokens is None else int(budget.user_trail_max_tokens / scale),
            room * 15 // 100 if budget.tail_max_tokens is None else int(budget.tail_max_tokens / scale),
            fragments.seed(budget, self.tools),
        )
        fresh = rollover.steady(room * 8 // 10) if adrift and not quoted else None
        fresh = fresh or rollover.fresh(cause != "asked", hidden, quoted)
        self.settled = replace(
            self.settled,
            start=fresh.start,
            anchor=history.digests[fresh.start - 1],
            earlier_starts=(*old.earlier_starts, min(old.start, fresh.start))[-_WINDOWS_LISTED:],
            opening=fresh.opening,
            signed_from=len(history),
            turns=fresh.turns,
            cuts=fresh.cuts,
            notes=old.notes,
            handoff=old.handoff,
        )
        self.turn = Turn(len(history), rounds=(fresh.carried,) if fresh.carried else ())
        self._refresh()
        self.size = self.meter.messages(history, range(fresh.start, len(history)), fresh.cuts) + self._additions()
        self.rewritten = self.just_opened = True
        self.pending, self.max_tokens_bound = "", None
        self.rollovers.append(cause)
        self.note("rollover")
        if fresh.cuts:
            self.note("cut")

    @property
    def is_adrift(self) -> bool:
        """The model has not seen this window up to its last reply: no step leads here, or only an old one."""
        if self.rounds or self.last_reply is None:
            return False
        if self.match is None:
            return True
        unseen = self.history.weight(min(self.match.echo.stop, self.last_reply.stop), self.last_reply.stop)
        return unseen > self.room

    @property
    def in_signed_exchange(self) -> bool:
        """A tool exchange is open, and rests on signed reasoning that a change of prefix would void."""
        history, reply = self.history, self.last_reply
        if reply is None or not history.has_calls(reply):
            return False
        hidden = (one for turn in self.settled.turns for one in (*turn.rounds, turn.reply))
        return history.outline.signed.find(1, self.window.start) >= 0 or any(one and one.signed for one in hidden)

    def next_view(self) -> View:
        if self.tools and not self.history.is_reply(len(self.history) - 1):
            self._nudge()
        if not self.tools and not self.window.opening and not self.window.cuts:
            self.note("untouched")
        return self.view(self.layout(len(self.history)), max_tokens=self._max_tokens(), forbid_calls=self.last_round)

    def layout(self, stop: int) -> Layout:
        window = self.window
        if window.tools and not self.tools:
            window = replace(window, turns=(), signed_from=len(self.history))
        return Layout(self.history, window, stop, self.developer)

    def view(self, layout: Layout, max_tokens: int | None, forbid_calls: bool = False, handoff: bool = False) -> View:
        preamble = self.window.preamble if self.tools else ""
        forbid_calls = forbid_calls and bool(self.tools) and Quirk.NO_TOOL_CHOICE not in self.quirks
        return View(layout.parts, preamble, self.developer, self.tools, max_tokens, forbid_calls, handoff, self.quirks)

    def observe(self, reply: Reply, search: Search) -> None:
        """Takes in the upstream's answer, and runs the hidden calls in it."""
        spoken = sum(map(self.meter.item, reply.items))
        usage = reply.usage or Usage()
        self.reasoning = usage.reasoning or sum(self.meter.count(item.reasoning) for item in reply.items)
        self._anchor(usage, spoken)
        self.size += spoken
        results: tuple[str | None, ...] = (None,) * len(reply.calls)
        hidden = any(call.name in self.tools for call in reply.calls)
        if hidden:
            results = self._run(reply, search)
            self.size += self.meter.fragments(results)
        if not hidden and not self.rounds:
            return
        kept = int(self.reasoning / self.gauge.scale)
        signed = any(item.signed for item in reply.items)
        answered = Round(reply.messages, spoken + kept, reply.calls, results, (), bool(reply.text.strip()), signed)
        self.size, self.reasoning = self.size + kept, 0
        if reply.goes_on:
            self.rounds += 1
            self.just_opened, self.max_tokens_bound = False, None
            self._change(rounds=(*self.turn.rounds, answered))
        else:
            self._change(reply=answered)

    def disengage(self, because: str) -> None:
        """Takes Transom's tools and fragments out of this window."""
        self.untouched_because = because
        self.size = max(0, self.size - self._additions(with_opening=False))
        self.turn = replace(self.turn, fragments=(), rounds=())
        self.rewrite(tools=(), preamble="", turns=(), signed_from=len(self.history) if self.parent else 0)

    def rewrite(self, **changes: object) -> None:
        """Changes the window other than at its end, which costs the upstream's cache."""
        rounds, self.turn = self.turn, replace(self.turn, fragments=(), rounds=())
        self.settled = replace(self.settled.after(self.turn), **changes)
        self.turn = Turn(rounds.at, fragments=rounds.fragments, rounds=rounds.rounds)
        self.rewritten = True
        self._refresh()

    def learn_window(self, tokens: int | None = None) -> None:
        self.situation.context_window = tokens or self.situation.context_window
        self._refresh()

    def note(self, event: str) -> None:
        if event not in self.events:
            self.events.append(event)

    def _wants_developer(self) -> bool:
        carrier, situation = self.budget.carrier, self.situation
        wanted = fragments.is_openai_hosted(situation.model) if carrier == "auto" else carrier == "developer"
        return wanted and situation.demand.allows_developer and Quirk.INLINE not in self.quirks

    def _can_take_tools(self) -> bool:
        return self.budget.tools and self.situation.demand.takes_tools and Quirk.NO_TOOLS not in self.quirks

    def _first_window(self) -> Window:
        history, demand = self.history, self.situation.demand
        start = demand.system[:_THREAD_CHARACTERS]
        if not self.situation.session:
            for index in range(min(len(history), history.head + 1)):
                start += history[index].text[: _THREAD_CHARACTERS - len(start)]
        thread = fragments.label(self.situation.session or start)
        engaged = self._can_take_tools() and self.budget.engage == "always" and not demand.steers_tools
        # A prefill must stay last, and signed reasoning that an open exchange needs would not survive a new prefix.
        signed_exchange = self.last_reply and history.has_calls(self.last_reply) and 1 in history.outline.signed
        engaged = engaged and not history.is_reply(len(history) - 1) and not signed_exchange
        window = self._new_window(thread, 1, engaged, 1.0)
        return replace(window, signed_from=len(history)) if window.tools and 1 in history.outline.signed else window

    def _new_window(self, thread: str, number: int, engaged: bool, scale: float) -> Window:
        if engaged:
            tools = tool_names(self.budget.history_notes, self.situation.demand.tool_names)
            preamble = fragments.preamble(self.budget, tools, thread, number, self.situation.agent)
            guidance = self.budget.guidance_message
            window = Window(thread, number, preamble=preamble, guidance=guidance, tools=tools, scale=scale)
            limits = self._limits(self._base(window), 1.0)
            if limits is None or limits.room >= MIN_ROOM:
                return window
            self.untouched_because = _cramped(limits)
        return Window(thread, number, scale=scale)

    def _inherit(self, match: Match, inherited: Window) -> Window:
        window, history, taken = inherited, self.history, self.situation.demand.tool_names
        if not match.exact:
            window, compacted = realign(window, history, match)
            if compacted:
                self.pending = "compacted"
            elif (opening := window.opening) and (opening.basis, window.start) != (
                history.chain[window.start],
                inherited.start,
            ):
                scene = Scene(history, self.meter, reader_name(window.tools), None)
                horizon = min(len(history), opening.horizon + window.start - inherited.start)
                seed = fragments.seed(self.budget, window.tools)
                allowances = Allowances(*opening.allowances)
                window = replace(
                    window, opening=write_opening(scene, window.start, horizon, allowances, opening.record, seed)
                )
        if not taken.isdisjoint(window.tools):
            window = replace(window, tools=tool_names(len(window.tools) > 2, taken))
        self.rewritten = window is not inherited and window != inherited
        return window

    def _base(self, window: Window) -> int:
        return self.client_base + self.meter.constant(window.preamble) + self.meter.constant(schema_text(window.tools))

    def _limits(self, base: int, scale: float) -> Limits | None:
        return limits_for(self.budget, self.context_window, int(base * scale), self.situation.demand.max_tokens)

    def _refresh(self) -> None:
        """Works out the tools, base and limits of this request, which may be unable to take the window's tools."""
        self.window = window = self.settled if self.turn == Turn(self.turn.at) else self.settled.after(self.turn)
        for tools in (window.tools, ()) if window.tools and self.situation.demand.takes_tools else ((),):
            self.tools = tools
            self.base = self._base(window) if tools else self.client_base
            for scale in (window.scale, 1.0):
                self.limits = self._limits(self.base, scale)
                if self.limits is None or self.limits.room >= MIN_ROOM:
                    return
            assert self.limits
            self.untouched_because = _cramped(self.limits)
        self.limits = None

    def _scene(self) -> Scene:
        reader, most = reader_name(self.tools), self.budget.tool_output_max_tokens
        if most is not None:
            most = int(most / self.gauge.scale)
        elif reader and self.limits:
            most = self.room // 3
        untouched = not self.tools and self.window.number == 1
        return Scene(self.history, self.meter, reader, None if untouched or self.last_reply is None else most)

    def _take_in(self) -> int:
        """Cuts the tool results that are new, and returns the size. Only what is new is counted."""
        history, match, window = self.history, self.match, self.window
        size, start = 0, window.start or history.head
        if match and match.exact:
            size, start = match.step.size, match.echo.stop
            if match.step.reasoning and any(history[i].reasoning or history.roles[i] == Role.ASIDE for i in match.echo):
                size += int(match.step.reasoning / self.gauge.scale)
        else:
            size = self._additions()
        scene, cuts, new = self._scene(), {cut.index: cut for cut in window.cuts}, []
        # Far past the limit, the exact figure no longer matters.
        enough = 4 * self.limits.limit if self.limits else None
        for index in reversed(range(start, len(history))):
            cut = cuts.get(index)
            if cut is None and (cut := scene.capped(index)):
                new.append(cut)
            size += self.meter.message(history, index, cut)
            if enough and size > enough:
                break
        if new:
            self._change(cuts=tuple(reversed(new)))
            self.note("cut")
        return size

    def _additions(self, with_opening: bool = True) -> int:
        opening = self.window.opening if with_opening else None
        return sum(map(self.meter.turn, self.window.turns)) + (
            self.meter.opening(self.history, opening) if opening else 0
        )

    def _change(self, **changes: object) -> None:
        self.turn = replace(self.turn, **changes)
        self.window = self.settled.after(self.turn)

    def _add_fragment(self, text: str, **changes: object) -> None:
        texts, rounds = (text,) if text else (), self.turn.rounds
        self.size += self.meter.fragments(texts)
        if rounds:
            self._change(rounds=(*rounds[:-1], replace(rounds[-1], fragments=rounds[-1].fragments + texts)), **changes)
        else:
            self._change(fragments=self.turn.fragments + texts, **changes)

    def _nudge(self) -> None:
        remaining = self.remaining
        if self.limits and remaining is not None:
            if remaining <= self.limits.threshold and not self.window.reminded:
                self._add_fragment(fragments.reminder(self.budget, self.tools, remaining), reminded=True)
                self.note("reminder")
            if remaining == 0 and self.budget.fallback_prompt and not self.window.fell_back:
                self._add_fragment(fragments.fallback(self.budget, self.tools), fell_back=True)
                self.note("fallback")
        if self.situation.rollout_left is not None and not self.rollout_warned:
            self._add_fragment(fragments.rollout_notice(self.situation.rollout_left))
            self.rollout_warned = True

    def _max_tokens(self) -> int | None:
        demand, window = self.situation.demand, self.context_window
        if not demand.max_tokens or window is None:
            return None
        most = self.max_tokens_bound or reply_space(window, self.used)
        works_as_it_is = not self.tools and not self.max_tokens_bound and self.used + demand.max_tokens <= window
        if works_as_it_is or not max(demand.thinking, 15) < most < demand.max_tokens:
            return None
        self.note("max-tokens")
        return most

    def _anchor(self, usage: Usage, spoken: int) -> None:
        estimate = self.base + self.size
        # A report this low comes from a server that truncates, counts only uncached tokens, or does not count.
        if usage.prompt * 2 >= estimate:
            completion = max(0, usage.completion - self.reasoning) if usage.completion else spoken
            scale = min(max(round(usage.prompt / estimate, 3), MIN_SCALE), MAX_SCALE)
            self.gauge = Gauge(usage.prompt + completion, estimate + spoken, scale)
            if estimate >= _TELLING_SIZE and scale < MAX_SCALE:
                self.seed_scale = min(scale, _MAX_SEED)
        elif usage.prompt >= _TELLING_SIZE:
            self.seems_truncated = True
        if self.just_opened:
            self.settled = replace(self.settled, opened_at=max(usage.prompt, self.gauge.read(estimate) - spoken))
            self._change()

    def _has_nothing_to_drop(self, room: int) -> bool:
        return Role.USER not in self.history.roles or (self.last_reply is None and self.size > room * 6 // 10)

    def _run(self, reply: Reply, search: Search) -> tuple[str | None, ...]:
        results = prompts().results
        if self.rounds >= self.budget.max_hidden_rounds:
            return tuple(results.exhausted if call.name in self.tools else None for call in reply.calls)
        refusal, window = None, self.window
        room = self.limits.room if self.limits else _ROOM_WHEN_UNKNOWN
        if "asked" in self.rollovers:
            refusal = results.rolled_already
        elif (window.number > 1 and self.used - window.opened_at < room // 10) or self._has_nothing_to_drop(room):
            refusal = results.too_soon
        toolbox = Toolbox(
            self.history, self.meter, window, search, self.remaining, min(self.room // 5, 20_000), refusal
        )
        answers = toolbox.answer(reply.calls)
        if toolbox.rollover_asked:
            self.pending = "asked"
        self._change(
            notes=(*self.turn.notes, *toolbox.notes),
            handoff=toolbox.handoff or self.turn.handoff,
            saved=self.turn.saved or bool(toolbox.handoff or (toolbox.notes and window.reminded)),
        )
        return answers


def _cramped(limits: Limits) -> str:
    return f"a base of {limits.base} tokens leaves a room of {limits.room}, and a window needs {MIN_ROOM}"
