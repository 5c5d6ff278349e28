"""The window that a request inherits from the step that it continues, as it stands on today's history."""

from msgspec import Struct
from msgspec.structs import replace

from transom.history.edits import edited_messages
from transom.history.history import History
from transom.history.items import Role
from transom.history.match import Match
from transom.history.places import by_ids, by_positions, without_missing
from transom.history.sources import in_messages, words_in
from transom.history.steps import Opening, Window
from transom.history.survey import Survey
from transom.history.taking_back import after_edits, after_system_change
from transom.history.words import words_of
from transom.window.cutter import Cutter
from transom.window.inputs import Inputs
from transom.window.quoting import without_lost_quotes
from transom.window.rollover.kept import Kept
from transom.window.rollover.opening import Shape, Writer
from transom.window.tools import Tool, tool_names


class Inherited(Struct, frozen=True):
    window: Window
    rewritten: bool
    """It is not the stored window, so the next step must store it whole."""
    recount: bool
    """The parent step's size does not hold for it."""
    has_edits: bool
    """The client has edited or deleted a message."""
    outdates_hidden_text: bool
    """A handoff or a note was written before one of those edits, or has lost a word."""


def inherited_window(inputs: Inputs, match: Match, stored: Window) -> Inherited:
    history, system = inputs.history, inputs.params.system
    window = stored
    edited = [] if inputs.compacted else edited_messages(match)
    if inputs.compacted:
        window = _after_compaction(window)
    if not match.exact:
        window = without_missing(window, history, inputs.outline)
        window = after_edits(window, match, edited, system)
        window = _with_outdated_notes(window, stored)
        window = replace(window, seeded_replies=min(window.seeded_replies, inputs.outline.seeded_replies()))
    if inputs.system_changed:
        window = after_system_change(window, match, system)
    window = _with_sources_in_reply(window, match)
    if match.step.archive:
        window = without_lost_quotes(window, history)

    # So far the window has referred to ids. From here on it refers to positions.
    has_other_turns = _changes_a_turn(stored, window)
    window = by_positions(window, history, inputs.outline)
    if window.turns and match.step.api not in ("", inputs.api):
        # Hidden rounds are stored as their own API's JSON.
        window = window.without_turns(len(history))
        has_other_turns = True
    elif has_other_turns:
        window = replace(window.without_turns(len(history)), turns=window.turns)
    if not inputs.params.tool_names.isdisjoint(window.tools):
        names = tool_names(bool(Tool.HISTORY.name_in(window.tools)), inputs.params.tool_names)
        window = replace(window, tools=names)

    has_other_texts = (window.removed, window.edits) != (stored.removed, stored.edits)
    # An older store's window may begin inside a provider's own tool call, whose result is refused without it.
    splits_a_call = not match.step.lineage.has_outline and history.waits_at(window.start)
    if window.opening and (has_other_texts or splits_a_call or window.opening.basis != history.chain[window.start]):
        window = _with_new_opening(inputs, window, window.opening)
    return Inherited(
        window,
        rewritten=window is not stored and by_ids(window, history) != stored,
        recount=not match.exact or has_other_turns or has_other_texts or splits_a_call,
        has_edits=bool(edited),
        outdates_hidden_text=has_other_texts and _outdates(stored, window, {entry.id for entry in edited}),
    )


def _after_compaction(window: Window) -> Window:
    """The client's summary takes the place of the handoff, which the model can still search."""
    earlier = (*window.earlier_handoffs, window.handoff) if window.handoff else window.earlier_handoffs
    return replace(window, start=0, opening=None, handoff=None, earlier_handoffs=earlier, edits=(), seeded_replies=0)


def _with_outdated_notes(window: Window, stored: Window) -> Window:
    """A note outlives the handoff, so each new edit names the notes that may have been written from its message."""
    edits = list(window.edits)
    for number, edit in enumerate(edits):
        if edit not in stored.edits and edit.id <= (window.noted_at or edit.id):
            edits[number] = replace(edit, notes=tuple(window.notes))
    return replace(window, edits=tuple(edits))


def _with_sources_in_reply(window: Window, match: Match) -> Window:
    """What a turn wrote down may repeat its own reply, which was no part of the history yet."""
    turn = match.step.turn
    if turn is None or not (turn.notes or turn.handoff):
        return window
    words = words_of(*(note.text for note in turn.notes), turn.handoff.text if turn.handoff else "")
    found = in_messages(match.history, words - words_in(window.sources), match.echo)
    return replace(window, sources=window.sources + found) if found else window


def _changes_a_turn(stored: Window, window: Window) -> bool:
    """Whether a turn has lost a round or a passage. Signed reasoning that followed those is then void."""
    return window.turns is not stored.turns and any(turn not in stored.turns for turn in window.turns)


def _outdates(stored: Window, window: Window, edited_ids: set[int]) -> bool:
    has_lost_a_word = not set(window.removed) <= set(stored.removed)
    return has_lost_a_word or any(edit.id in edited_ids for edit in window.edits)


def _with_new_opening(inputs: Inputs, window: Window, old: Opening) -> Window:
    """The opening is written again in the same space, from the messages as they are now."""
    history = inputs.history
    start = _reply_start(history, window.start)
    window = replace(window, start=start)
    shape = Shape(*old.allowances)
    shape = shape._replace(exchange=min(shape.exchange, start - history.head))
    cutter = Cutter(history, inputs.meter, Tool.HISTORY.name_in(window.tools), None)
    survey = Survey(history, max(start, old.horizon))
    kept = Kept(cutter, survey, start - shape.exchange, window.seeded_replies, shape.room)
    opening, cuts = Writer(cutter, inputs.budget, window, kept, shape.room).write(shape, old.record)
    return replace(window, opening=opening, cuts=(*cuts, *(cut for cut in window.cuts if cut.index >= start)))


def _reply_start(history: History, position: int) -> int:
    """A tail begins where a reply does, or it might part a call from its result."""
    assistant = history.roles.find(Role.ASSISTANT, position)
    reply = history.unbroken_before(assistant + 1)
    return reply.start if reply else len(history)
