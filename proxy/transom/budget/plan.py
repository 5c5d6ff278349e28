"""One request's state. The functions of `rounds`, `turnover`, `handoff` and `repairs` decide with it, and do no I/O.

Invariants:
- `window` is `settled` with `turn` added. `settled` differs from the parent's window only if `rewritten` is set.
- `size` is the unscaled estimate of all that follows the base in the next upstream request.
- `add` and `add_fragment` only ever change the end of what the model sees. `rewrite` is the one other way to change it.
"""

from msgspec.structs import replace

from transom.budget import fragments, windows
from transom.budget.limits import MIN_ROOM
from transom.budget.scene import Scene
from transom.budget.situation import Situation
from transom.budget.tools import reader_name
from transom.budget.view import Layout, View
from transom.conversation.items import Role
from transom.conversation.proofs import Match
from transom.conversation.steps import Gauge, Quirk, Turn, Window

ROOM_WHEN_UNKNOWN = 16_000


class Plan:
    def __init__(self, situation: Situation, match: Match | None, window: Window | None) -> None:
        self.situation = situation
        self.history = history = situation.history
        self.budget = situation.budget
        self.meter = situation.meter
        self.match = match
        self.parent = parent = match.step if match else None
        self.last_reply = history.reply_before(len(history))
        same_model = parent if parent and parent.model == situation.model else None

        self.quirks = same_model.quirks if same_model else situation.known_quirks
        self.ceiling = same_model.ceiling if same_model else None
        self.developer = same_model.developer if same_model else windows.wants_developer(situation)
        self.gauge = parent.gauge if parent else Gauge(scale=situation.seed_scale)
        self.rollout_warned = bool(parent and parent.rollout_warned)
        self.pending = "asked" if parent and parent.rollover_asked else ""
        """The cause of a rollover that is due whatever the count."""
        self.events: list[str] = []
        self.rollovers: list[str] = []
        self.said: list[str] = []
        """The text of each hidden round of this window, which the client already has."""
        self.untouched_because = ""
        self.rounds = self.reasoning = self.sent = 0
        self.forbid_calls = self.hide_tools = self.just_opened = self.seems_truncated = self.compacted = False
        self.max_tokens_bound: int | None = None
        self.seed_scale: float | None = None
        """What this request has shown of the model's tokenizer."""

        self.client_base = situation.client_base()
        self.turn = self._no_turn = Turn(len(history))
        if match and window:
            self.settled, compacted = windows.inherit(situation, match, window)
            self.rewritten = self.settled is not window and self.settled != window
            self.compacted = compacted
            if compacted and (window.opening or window.notes):
                self.pending = "compacted"
            self.refresh()
        else:
            self.open(windows.first(situation, self.can_take_tools))
        self.size = self._take_in()
        if parent and not same_model and self.tools and (text := self.budget.guidance_message) != self.window.guidance:
            self.add_fragment(fragments.guidance(text, self.tools), guidance=text)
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
        known = self.situation.context_window
        return min(known, self.ceiling) if known and self.ceiling else known or self.ceiling

    @property
    def room(self) -> int:
        """Unscaled."""
        if self.limits is None:
            return ROOM_WHEN_UNKNOWN
        return max(MIN_ROOM // 3, int((self.limits.limit - self.gauge.overhead) / self.gauge.scale) - self.base)

    @property
    def last_round(self) -> bool:
        """Hidden calls that the model makes now are dropped."""
        return self.forbid_calls or self.rounds >= self.budget.max_hidden_rounds + 2

    @property
    def can_take_tools(self) -> bool:
        refused = self.hide_tools or Quirk.NO_TOOLS in self.quirks
        return self.budget.tools and self.situation.demand.takes_tools and not refused

    @property
    def has_turn(self) -> bool:
        return self.turn != self._no_turn

    def layout(self, stop: int) -> Layout:
        window = self.window
        if window.tools and not self.tools:
            window = window.without_turns(len(self.history))
        return Layout(self.history, window, stop, self.developer)

    def view(self, layout: Layout, max_tokens: int | None, forbid_calls: bool = False, handoff: bool = False) -> View:
        preamble = self.window.preamble if self.tools else ""
        forbid_calls = forbid_calls and bool(self.tools) and Quirk.NO_TOOL_CHOICE not in self.quirks
        return View(layout.parts, preamble, self.developer, self.tools, max_tokens, forbid_calls, handoff, self.quirks)

    def scene(self, room: int, scale: float) -> Scene:
        reader, most = reader_name(self.tools), self.budget.tool_output_max_tokens
        if most is not None:
            most = int(most / scale)
        elif reader and self.limits:
            most = room // 3
        untouched = not self.tools and self.window.number == 1
        return Scene(self.history, self.meter, reader, None if untouched or self.last_reply is None else most)

    def add(self, **changes: object) -> None:
        self.turn = replace(self.turn, **changes)
        self.window = self.settled.after(self.turn)

    def add_fragment(self, text: str, **changes: object) -> None:
        texts, rounds = (text,) if text else (), self.turn.rounds
        self.size += self.meter.fragments(texts)
        if rounds:
            self.add(rounds=(*rounds[:-1], replace(rounds[-1], fragments=rounds[-1].fragments + texts)), **changes)
        else:
            self.add(fragments=self.turn.fragments + texts, **changes)

    def open(self, window: Window) -> None:
        """Starts on an empty window, which gives up its tools if it has no room for them."""
        self.settled, self.turn, self.rewritten = window, self._no_turn, True
        self.refresh()
        if window.tools and not self.tools:
            self.rewrite(tools=(), preamble="", signed_from=0)

    def rewrite(self, **changes: object) -> None:
        """Changes the window other than at its end, which costs the upstream's cache."""
        turn = self.turn
        self.settled = replace(self.settled.after(replace(turn, fragments=(), rounds=())), **changes)
        self.turn = Turn(turn.at, fragments=turn.fragments, rounds=turn.rounds)
        self.rewritten = True
        self.refresh()

    def disengage(self, because: str) -> None:
        """Takes Transom's tools and fragments out of this window."""
        self.untouched_because = because
        self.size = max(0, self.size - sum(map(self.meter.turn, self.window.turns)))
        self.turn = replace(self.turn, fragments=(), rounds=())
        self.settled = self.settled.without_turns(len(self.history) if self.parent else 0)
        self.rewrite(tools=(), preamble="")

    def refresh(self) -> None:
        """Works out the tools, base and limits of this request, which may be unable to take the window's tools."""
        situation = self.situation
        self.window = window = self.settled.after(self.turn) if self.has_turn else self.settled
        for tools in (window.tools, ()) if window.tools and self.can_take_tools else ((),):
            self.tools = tools
            self.base = self.client_base + (situation.own_base(window) if tools else 0)
            for scale in (window.scale, 1.0):
                self.limits = limits = situation.limits(self.context_window, int(self.base * scale))
                if limits is None or limits.room >= MIN_ROOM:
                    return
                because = f"a base of {limits.base} tokens leaves a room of {limits.room}, under {MIN_ROOM}"
            self.untouched_because = because
        self.limits = None

    def adopt(self, quirk: Quirk) -> bool:
        """Whether it is new."""
        if quirk in self.quirks:
            return False
        self.quirks += (quirk,)
        return True

    def note(self, event: str) -> None:
        if event not in self.events:
            self.events.append(event)

    def _take_in(self) -> int:
        """Cuts the tool results that are new, and returns the size. Only what is new is counted."""
        history, match, window = self.history, self.match, self.window
        if match and match.exact:
            size, start = match.step.size, match.echo.stop
            if match.step.reasoning and any(history[i].reasoning or history.roles[i] == Role.ASIDE for i in match.echo):
                size += int(match.step.reasoning / self.gauge.scale)
        else:
            size, start = self.meter.additions(history, window), window.start or history.head
        scene, cuts, new = self.scene(self.room, self.gauge.scale), {cut.index: cut for cut in window.cuts}, []
        for index in reversed(range(start, len(history))):
            cut = cuts.get(index)
            if cut is None and (cut := scene.capped(index)):
                new.append(cut)
            size += self.meter.message(history, index, cut)
            # Once a rollover is certain, the exact figure no longer matters.
            if self.last_reply and self.limits and self.limits.is_spent(self.gauge.read(self.base + size), True):
                break
        if new:
            self.add(cuts=tuple(reversed(new)))
            self.note("cut")
        return size
