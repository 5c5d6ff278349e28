"""Which of a diff's differences are edits, and which only save space.

These only save space, and cost no hidden state:
- a gap that only the first exchange and the client's examples precede, which is how clients trim;
- tool messages that are left out, blanked, or long and cut to under half;
- a message that has moved;
- a block or a message that the client's program wrote;
- any change at a message's first resend, which is how clients unwrap a question.

Every other message that has changed or gone was edited.
"""

from itertools import groupby

from transom.history.items import Role
from transom.history.kinds import is_blanked
from transom.history.match import Match, core_of
from transom.history.outline import Author, OutlineEntry, size_of

_SHORT_CHARACTERS = 100
"""Cutting a message this short saves no space, so somebody has taken its text back."""


def edited_messages(match: Match) -> list[OutlineEntry]:
    """The entries that those messages had before."""
    if match.exact or not match.echo:
        return []
    outline, trimmed = match.outline, _front_gap(match)
    edited = [old for old, new in match.diff.changed if not _change_saves_space(match, outline[old], new)]
    deleted = [old for old in match.diff.gone if _is_somebodys_words(outline[old])]
    entries = (outline[old] for old in sorted({*edited, *deleted} - trimmed))
    return [entry for entry in entries if entry.id < match.step.lineage.past.first_new_id]


def left_to_save_space(match: Match) -> set[int]:
    """The old positions whose text the archive keeps, although the request has dropped or shortened it.

    Where Transom cannot tell, it keeps the newer text. So a change at a first resend or to the oldest message is left
    out, and so are the tool messages of an exchange that a person has deleted.
    """
    outline = match.outline
    kept = _front_gap(match).intersection(match.diff.gone)
    for _, run in groupby(enumerate(sorted(set(match.diff.gone) - kept)), lambda pair: pair[1] - pair[0]):
        olds = [old for _, old in run]
        if not any(_is_somebodys_words(outline[old]) for old in olds):
            kept.update(old for old in olds if outline[old].is_tool_message)
    changed = (pair for pair in match.diff.changed if _is_shortened(match, outline[pair.old], pair.new))
    return kept.union(pair.old for pair in changed)


def trims_front(match: Match) -> bool:
    return bool(match.diff.gone) and any(match.outline[old].is_real_reply for old in _front_gap(match))


def _front_gap(match: Match) -> set[int]:
    """The old positions that trimming explains: those gone before the first real reply that the client has kept.

    The replies of the first exchange do not end the gap, since some clients keep that exchange when they trim.
    """
    outline = match.outline
    gone = set(match.diff.gone)
    changed = {pair.old for pair in match.diff.changed}
    gap: set[int] = set()
    if not gone:
        return gap
    for old in range(len(outline)):
        # The diff may take a summary that stands in place of the gap for the gap's last message, changed.
        is_summary = old in changed and old - 1 in gap and outline[old - 1].is_compared
        if old in gone or is_summary:
            gap.add(old)
        elif outline[old].is_real_reply and not _is_in_first_exchange(match, outline[old]):
            break
    return gap


def _is_in_first_exchange(match: Match, entry: OutlineEntry) -> bool:
    second_exchange = match.step.lineage.past.second_exchange
    return not second_exchange or entry.id < second_exchange


def _is_somebodys_words(entry: OutlineEntry) -> bool:
    if entry.author == Author.PERSON:
        return True
    is_later_system_message = entry.role == Role.SYSTEM and entry.is_compared
    return is_later_system_message or (entry.is_real_reply and not entry.is_tool_message)


def _change_saves_space(match: Match, was: OutlineEntry, position: int) -> bool:
    if was.role == Role.USER and was.core == core_of(match.history[position]):
        return True
    if not was.is_tool_message:
        return not _is_somebodys_words(was)
    return _is_shortened(match, was, position)


def _is_shortened(match: Match, was: OutlineEntry, position: int) -> bool:
    """Whether a tool message has lost its calls or results, or most of them."""
    if not was.is_tool_message:
        return False
    item = match.history[position]
    is_left_out = not (item.calls or item.results)
    is_halved = was.size > _SHORT_CHARACTERS and 2 * size_of(item) < was.size
    return is_left_out or is_halved or any(is_blanked(result.text) for result in item.results)
