"""The window that a request starts from: a new one, or its parent's as it stands on today's history."""

from typing import NamedTuple

from msgspec.structs import replace

from transom.history.history import SIGNED, History
from transom.history.items import Role
from transom.history.lineage import LONGEST_SEEDED, length_of
from transom.history.proofs import Match
from transom.history.realign import realign
from transom.history.sources import (
    after_trimming,
    find_sources,
    follow_sources,
    hidden_texts,
    taken_back,
    with_reply_sources,
    words_of,
)
from transom.history.steps import Opening, Quirk, Window
from transom.window import fragments
from transom.window.cutter import Cutter
from transom.window.inputs import Inputs
from transom.window.recall import relocated
from transom.window.rollover.kept import Kept
from transom.window.rollover.opening import Shape, Writer
from transom.window.tools import Tool, tool_names

_THREAD_CHARACTERS = 400
# Examples are few and short. More than this in a first request is a conversation that began elsewhere.
_MOST_SEEDED_REPLIES, _MOST_SEEDED_TOKENS = 16, 4000


class Start(NamedTuple):
    window: Window
    compacted: bool = False
    recount: bool = True
    """The parent step's size does not hold for this window."""
    untouched_because: str = ""


def wants_developer(inputs: Inputs) -> bool:
    carrier = inputs.budget.carrier
    wanted = fragments.is_openai_hosted(inputs.model) if carrier == "auto" else carrier == "developer"
    return wanted and inputs.params.allows_developer and Quirk.INLINE not in inputs.known_quirks


def ends_in_prefill(history: History) -> bool:
    """An assistant message that no user message precedes is a summary that the client has compacted to."""
    return history.is_reply(len(history) - 1) and Role.USER in history.roles


def empty_window(inputs: Inputs, size: int | None, thread: str, number: int, engaged: bool, scale: float) -> Window:
    """`size` is the model's context window."""
    window, budget = Window(thread, number, scale=scale, traced=True), inputs.budget
    if not engaged:
        return window
    tools = tool_names(budget.history_notes, inputs.params.tool_names)
    limits = inputs.limits(size, inputs.client_base())
    preamble = fragments.preamble(budget, tools, limits.room if limits else None, thread, number, inputs.agent)
    return replace(window, preamble=preamble, guidance=budget.guidance_message, tools=tools)


def first_window(inputs: Inputs, size: int | None, can_take_tools: bool) -> Start:
    history, params = inputs.history, inputs.params
    start = params.system[:_THREAD_CHARACTERS]
    if not inputs.session:
        for index in range(min(len(history), history.head + 1)):
            start += history[index].text[: _THREAD_CHARACTERS - len(start)]
    reply, signed, because = history.reply_before(len(history)), SIGNED in history.facts.signed, ""
    if ends_in_prefill(history):
        because = "its first request ends in a prefill"
    elif signed and reply and history.has_calls(reply):
        because = "its first request has signed reasoning that a new prefix would void"
    engaged = can_take_tools and inputs.budget.engage == "always" and not params.steers_tools and not because
    window = empty_window(inputs, size, fragments.label(inputs.session or start), 1, engaged, 1.0)
    window = replace(window, signed_from=len(history) if engaged and signed else 0, seeded_replies=_seeded(history))
    return Start(window, untouched_because=because)


def inherited_window(inputs: Inputs, match: Match, stored: Window) -> Start:
    history, system, window, compacted, gone = inputs.history, inputs.params.system, stored, False, set[str]()
    if not match.exact:
        window, compacted = realign(window, history, match)
        window = relocated(window, history, window.start - stored.start)
    if window.seeded_replies and match.echoes and match.echoes.origin_at is None:
        old = match.step.lineage
        sources = after_trimming(window.sources, history, system, old.origin_at, match.echo.start - old.at)
        window = replace(window, sources=sources)
    if window.seeded_replies and (seeded := _before_real_reply(history, match)) < window.seeded_replies:
        window = replace(window, seeded_replies=seeded)
    if not window.traced:
        sources = find_sources(history, system, words_of(*hidden_texts(window)))
        window = replace(window, sources=sources, traced=True)
    elif window.sources and (inputs.system_changed or not match.exact):
        shift = match.echo.start - match.step.lineage.at
        sources, gone = follow_sources(window.sources, history, system, shift, inputs.system_changed)
        window = replace(taken_back(window, gone, len(history)) if gone else window, sources=sources)
    if (turn := match.step.turn) and (turn.notes or turn.handoff):
        window = with_reply_sources(window, turn, history, system, match.echo.start)
    # Hidden rounds are stored as their own API's JSON.
    other_api = bool(window.turns) and (match.step.api or _api_of(window)) not in ("", inputs.api)
    if other_api:
        window = window.without_turns(len(history))
    if not (taken := inputs.params.tool_names).isdisjoint(window.tools):
        window = replace(window, tools=tool_names(bool(Tool.HISTORY.name_in(window.tools)), taken))
    opening, moved = window.opening, window.start - stored.start
    if opening and (gone or moved or opening.basis != history.chain[window.start]):
        window = _written_again(inputs, window, opening, min(len(history), max(window.start, opening.horizon + moved)))
    return Start(window, compacted, not match.exact or bool(gone) or other_api)


def _written_again(inputs: Inputs, window: Window, old: Opening, horizon: int) -> Window:
    if len(old.allowances) == len(Shape._fields):
        shape, timing = Shape(*old.allowances), old.record
    else:
        # Store format 1 has the tokens of six parts, of which the fifth is a sixth of the room.
        shape, timing = Shape(old.allowances[4] * 6, old.allowances[4] * 2, old.allowances[4] * 3), ""
    cutter = Cutter(inputs.history, inputs.meter, Tool.HISTORY.name_in(window.tools), None)
    shape = shape._replace(exchange=min(shape.exchange, window.start - inputs.history.head))
    kept = Kept(cutter, window.start - shape.exchange, horizon, window.seeded_replies, shape.room)
    opening, cuts = Writer(cutter, inputs.budget, window, kept, shape.room).write(shape, timing)
    return replace(window, opening=opening, cuts=(*cuts, *(cut for cut in window.cuts if cut.index >= window.start)))


def _seeded(history: History) -> int:
    """The number of assistant messages that came with the first request as examples."""
    stop = len(history) - ends_in_prefill(history)
    if 1 in history.facts.calling or history.roles.count(Role.ASSISTANT, 0, stop) > _MOST_SEEDED_REPLIES:
        return 0
    replies = list(history.backwards(Role.ASSISTANT, stop))
    return len(replies) if sum(history.weight(at, at + 1) for at in replies) <= _MOST_SEEDED_TOKENS else 0


def _before_real_reply(history: History, match: Match) -> int:
    """The most assistant messages that can be examples, since none stands after a reply that the model gave.

    A first request may have had more: the client has moved some since, or they were replies too short to be a proof.
    """
    old = match.step.lineage
    origin_at = match.echoes.origin_at if match.echoes else old.origin_at if old.origin else None
    known = [at for at in (origin_at, match.echo.start) if at is not None and at < len(history)]
    real = [at for at in known if length_of([history[at]]) > LONGEST_SEEDED]
    return history.roles.count(Role.ASSISTANT, 0, min(real, default=len(history)))


def _api_of(window: Window) -> str:
    """A step of store format 1 does not name its API, which shows in how its hidden calls are written."""
    rounds = b"".join(raw for turn in window.turns for one in (*turn.rounds, turn.reply) if one for raw in one.messages)
    marks = {"chat": b'"tool_calls":', "responses": b'"call_id":', "messages": b'"type":"tool_use"'}
    return next((name for name, mark in marks.items() if mark in rounds), "")
