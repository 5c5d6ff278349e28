"""Digests of the lines of the system and user messages. They tell text that has moved from text that is gone.

Some apps put a file or an instruction into one message, and move it to another when they send the chat again. Such a
request still shows all that the earlier one did, which another person's request does not.
"""

import struct

from transom.history.canonical import digest
from transom.history.history import History
from transom.history.items import Role

_DIGEST = struct.Struct("<I")
_MOST_STORED = 200
_MOST_TOKENS_READ = 20_000


def packed_lines(history: History) -> bytes:
    """Empty if they are too many to store."""
    lines = _lines(history)
    return b"".join(sorted(map(_packed, lines))) if len(lines) <= _MOST_STORED else b""


def holds_lines(history: History, packed: bytes) -> bool:
    wanted = {packed[at : at + _DIGEST.size] for at in range(0, len(packed), _DIGEST.size)}
    return bool(wanted) and wanted.issubset(map(_packed, _lines(history)))


def _lines(history: History) -> set[object]:
    """An image or a file counts as a line. A long history is not read, and has none."""
    if history.weight(0, len(history)) > _MOST_TOKENS_READ:
        return set()
    lines: set[object] = set()
    for at, role in enumerate(history.roles):
        if role != Role.TOOL and not history.is_reply(at):
            item = history.peek(at)
            lines.update(map(str.strip, item.text.splitlines()), item.media)
    return lines - {""}


def _packed(line: object) -> bytes:
    return _DIGEST.pack(digest(line) & 0xFFFFFFFF)
