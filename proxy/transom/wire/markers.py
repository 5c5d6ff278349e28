"""Cache markers after hidden rounds.

A marker finds an earlier entry only within 20 blocks. The client puts its markers by its own history, so after a few
hidden rounds its next one would find nothing. Each round therefore writes an entry at its own end.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from transom.window.view import Answer, Edit, Keep, Part, Replay, Say
from transom.wire.request import Request

_MOST_MARKERS = 4
_MARKER = b'"cache_control"'
# A marker on one of this many newest messages moves on with each turn. An older one was put there to stay.
_MOVING = 4


def marked_at_end(request: Request, parts: list[Part]) -> list[Part]:
    """A client that marks no message has chosen not to pay for entries. Automatic caching marks the end anyway."""
    flags, last = request.history.facts.marked, parts[-1]
    newest = flags.rfind(1, request.history.head)
    if newest < 0 or "cache_control" in request.fields or not isinstance(last, Say | Answer) or last.marker is not None:
        return parts
    marked = [index for index, flag in enumerate(flags) if flag]
    texts = (*request.fields.values(), *(bytes(request.span(index, index + 1)) for index in marked))
    earlier = parts[:-1]
    if sum(text.count(_MARKER) for text in texts) >= _MOST_MARKERS:
        spare = flags.rfind(1, max(request.history.head, len(flags) - _MOVING), newest)
        earlier = [new for part in earlier for new in _unmarked(part, newest if spare < 0 else spare)]
        if earlier == parts[:-1]:
            return parts
    return [*earlier, replace(last, marker=newest)]


def _unmarked(part: Part, index: int) -> Iterator[Part]:
    match part:
        case Keep(start, stop) if start <= index < stop:
            yield from (Keep(start, index), Edit(index, unmarked=True), Keep(index + 1, stop))
        case Edit() if part.index == index:
            yield replace(part, unmarked=True)
        case Answer(theirs=theirs):
            yield replace(part, theirs=tuple(replace(edit, unmarked=edit.index == index) for edit in theirs))
        case Say(marker=marker) | Replay(marker=marker) if marker == index:
            yield replace(part, marker=None)
        case _:
            yield part
