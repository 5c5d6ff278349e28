"""Digests of the lines of the system and user messages. They tell text that has moved from text that is gone.

Some apps put a file or an instruction into one message, and move it to another when they send the chat again. Such a
request still shows all that the earlier one did, which another person's request does not.
"""

import struct
from collections import Counter
from itertools import chain, groupby, product

from transom.history.canonical import digest
from transom.history.history import History
from transom.history.items import Role

_DIGEST = struct.Struct("<I")
_END_OF_MESSAGE = 0
_MOST_STORED = 200
_MOST_COMPARED = 2000
_MOST_TOKENS_READ = 20_000

_Message = tuple[int, ...]
"""The digests of its lines."""


def packed_lines(history: History) -> bytes:
    """Empty if they are too many to store."""
    messages = _messages(history)
    if sum(map(len, messages)) > _MOST_STORED:
        return b""
    return b"".join(_DIGEST.pack(line) for message in messages for line in (*message, _END_OF_MESSAGE))


def holds_lines(history: History, packed: bytes) -> bool:
    """Each line must be there as often as it was, and lines that still share a message must be in the same order.

    Otherwise a menu would stand in for the line that somebody chose from it, and a form for one with swapped answers.
    """
    if not packed:
        return False
    stored = (line for (line,) in _DIGEST.iter_unpack(packed))
    runs = groupby(stored, lambda line: line == _END_OF_MESSAGE)
    before = Counter(tuple(lines) for is_end, lines in runs if not is_end)
    after = Counter(_messages(history))
    if sum(map(len, after)) > _MOST_COMPARED:
        return False
    gone, added = before - after, after - before
    if not Counter(chain(*gone.elements())) <= Counter(chain(*added.elements())):
        return False
    return all(_keeps_order(old, new) for old, new in product(gone, added))


def _keeps_order(old: _Message, new: _Message) -> bool:
    """Only the lines that both have count. One side may have more copies of a line than the other."""
    common = set(old).intersection(new)
    shorter, longer = sorted(([line for line in message if line in common] for message in (old, new)), key=len)
    rest = iter(longer)
    return all(line in rest for line in shorter)


def _messages(history: History) -> list[_Message]:
    """An image or a file counts as a line. A long history is not read, and has none."""
    if history.weight(0, len(history)) > _MOST_TOKENS_READ:
        return []
    messages = []
    for at, role in enumerate(history.roles):
        if role != Role.TOOL and not history.is_reply(at):
            item = history.peek(at)
            lines = [*filter(None, map(str.strip, item.text.splitlines())), *item.media]
            if lines:
                messages.append(tuple(digest(line) & 0xFFFFFFFF or 1 for line in lines))
    return messages
