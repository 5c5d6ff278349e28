"""What an edit does to hidden text. The windows here refer to message ids.

A word that hidden text took from an edited message, and that the history no longer has anywhere, is shown as
`[removed]`. The text as it was written is kept beside it, so undoing the edit restores the word.
"""

import re
from collections.abc import Sequence, Set

from msgspec.structs import replace

from transom.history.match import Match
from transom.history.outline import OutlineEntry
from transom.history.sources import SYSTEM, in_messages, in_system_prompt, words_in
from transom.history.steps import Edited, Handoff, Round, Source, Turn, Window
from transom.history.words import without_words, words_of, words_of_dates

_MOST_EDITS_SHOWN = 20
_JSON_ESCAPE = re.compile(r"\\+(?:u([\da-fA-F]{4})|[nrt])")


def after_edits(window: Window, match: Match, edited: Sequence[OutlineEntry], system: str) -> Window:
    """`edited` are the old entries of the messages that the client has edited or deleted."""
    history, changes = match.history, match.diff
    differing = [*changes.gone, *(pair.old for pair in (*changes.changed, *changes.moved))]
    stale_ids = {match.outline[old].id for old in differing}
    edited_ids = {entry.id for entry in edited}
    stale = [source for source in window.sources if source.at in stale_ids]
    standing = [source for source in window.sources if source.at not in stale_ids]

    elsewhere = _anywhere(match, system, words_in(stale))
    lost = words_in(source for source in stale if source.at in edited_ids) - words_in(elsewhere)
    written_anew = sorted([*changes.added, *(pair.new for pair in changes.changed)])
    returned = in_messages(history, set(window.removed), written_anew)
    window = replace(window, sources=(*standing, *elsewhere, *returned), edits=_edits_to_show(window, match, edited))
    return _with_removed(window, set(window.removed) - words_in(returned) | lost)


def after_system_change(window: Window, match: Match, system: str) -> Window:
    """A date or a time is never removed, because many system prompts tell the current one."""
    words = words_in(source for source in window.sources if source.at == SYSTEM)
    standing = [source for source in window.sources if source.at != SYSTEM]
    still_there = in_system_prompt(match.history, system, words.union(window.removed))
    missing = words - words_in(still_there)
    if missing:
        missing -= words_of_dates(*hidden_texts(window))
    elsewhere = in_messages(match.history, missing, range(match.history.head, len(match.history)))
    window = replace(window, sources=(*standing, *still_there, *elsewhere))
    return _with_removed(window, missing.union(window.removed) - words_in((*still_there, *elsewhere)))


def hidden_texts(window: Window) -> list[str]:
    handoffs = (handoff.text for handoff in (*window.earlier_handoffs, window.handoff) if handoff)
    rounds = (text for turn in window.turns for text in _turn_texts(turn))
    return [*handoffs, *window.notes, *window.notes.values(), *rounds]


def round_texts(hidden: Round) -> list[str]:
    """A round's messages are JSON in its API's form, which is read here only as text."""
    messages = [_JSON_ESCAPE.sub(_unescaped, raw.decode()) for raw in hidden.messages]
    return [*messages, *filter(None, hidden.results)]


def _anywhere(match: Match, system: str, words: Set[str]) -> tuple[Source, ...]:
    history = match.history
    found = in_system_prompt(history, system, words)
    return found + in_messages(history, words - words_in(found), range(history.head, len(history)))


def _edits_to_show(window: Window, match: Match, edited: Sequence[OutlineEntry]) -> tuple[Edited, ...]:
    """Those of messages that a handoff or a note may have been written from, unless undone or trimmed away."""
    written_until = window.handoff.through if window.handoff else 0
    if window.notes:
        # An older release did not record when it wrote a note.
        written_until = max(written_until, (window.noted_at or match.step.lineage.past.next_id) + 1)
    known = {edit.id for edit in window.edits}
    new = [Edited(one.id, one.digest) for one in edited if one.id < written_until and one.id not in known]
    trimmed = {match.outline[old].id for old in match.diff.gone} - {one.id for one in edited}
    standing = [edit for edit in window.edits if edit.id not in trimmed and not _is_undone(edit, match)]
    return (*standing, *new)[-_MOST_EDITS_SHOWN:]


def _is_undone(edit: Edited, match: Match) -> bool:
    digests, changes = match.history.digests, match.diff
    return any(digests[at] == edit.digest for at in (*changes.added, *(pair.new for pair in changes.changed)))


def _with_removed(window: Window, removed: Set[str]) -> Window:
    if removed == set(window.removed):
        return window
    as_written: dict[str, str] = {}

    def shown(text: str) -> str:
        written = window.as_written.get(text, text)
        if (now := without_words(written, removed)) != written:
            as_written[now] = written
        return now

    def shown_handoff(handoff: Handoff) -> Handoff:
        return replace(handoff, text=shown(handoff.text))

    notes: dict[str, str] = {}
    for name, text in window.notes.items():
        # Two names may differ only in a word that is removed.
        name = shown(name)
        notes[f"{name} {len(notes) + 1}" if name in notes else name] = shown(text)
    return replace(
        window,
        notes=notes,
        handoff=window.handoff and shown_handoff(window.handoff),
        earlier_handoffs=tuple(map(shown_handoff, window.earlier_handoffs)),
        turns=tuple(_without_rounds_that_hold(turn, removed) for turn in window.turns),
        removed=tuple(sorted(removed)),
        as_written=as_written,
    )


def _without_rounds_that_hold(turn: Turn, words: Set[str]) -> Turn:
    """A round cannot be changed, because a provider may have signed it."""
    return turn if words.isdisjoint(words_of(*_turn_texts(turn))) else replace(turn, rounds=(), reply=None)


def _turn_texts(turn: Turn) -> list[str]:
    return [text for hidden in (*turn.rounds, turn.reply) if hidden for text in round_texts(hidden)]


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 16)) if escape[1] else " "
