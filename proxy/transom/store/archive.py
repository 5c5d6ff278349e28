"""The archive's tables. `history/archive.py` says what they mean."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from transom.history.archive import ArchivedLine, Changes
from transom.store.database import Fetch, Statement, placeholders

_KEYS_AT_ONCE = 500
_ADD_HEAD = """
INSERT INTO archive_heads VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (conversation) DO UPDATE
SET step = excluded.step, memory = excluded.memory, session = excluded.session, claim = excluded.claim,
    bytes = archive_heads.bytes + excluded.bytes"""
# The second test lets both databases use the partial index.
_HEADS = "SELECT * FROM archive_heads WHERE memory = $1 AND memory <> '' ORDER BY step DESC LIMIT $2"
# A step is newer than its ancestors, so the steps after a known one are enough to go on from it.
_CHANGES = "SELECT step, base, changes FROM archive_steps WHERE conversation = $1 AND step > $2 AND step <= $3"
_decode_changes = msgspec.msgpack.Decoder(Changes).decode


class Head(NamedTuple):
    """A conversation's newest archived step that was no side request."""

    conversation: str
    step: int
    memory: str
    """A salted digest of the memory that the conversation is in. It is empty if there is none."""
    session: int
    """A digest of its session if that is random, or 0."""
    claim: int
    """Of the conversations in one session, the one with the highest claim is the main line."""
    size: int
    """The bytes of text that the conversation has archived. In a write, those that the step adds."""


class Addition(NamedTuple):
    """What one step writes to the archive."""

    conversation: str
    step: int
    base: int
    changes: Changes | None
    """None for the first step after the archive was turned off, which only takes the conversation out of its memory."""
    texts: dict[int, bytes]
    head: Head | None
    drops_text: bool = False

    @property
    def is_urgent(self) -> bool:
        """It cannot wait for a batch if a crash would lose the only copy of a text, or if a memory reads it."""
        changes_a_memory = self.head is not None and (self.changes is None or bool(self.head.memory))
        return self.drops_text or changes_a_memory


def archive_statements(additions: Sequence[Addition]) -> list[Statement]:
    texts = [(one.conversation, key, data) for one in additions for key, data in one.texts.items()]
    encode = msgspec.msgpack.encode
    steps = [(one.conversation, one.step, one.base, encode(one.changes)) for one in additions if one.changes]
    return [
        ("INSERT INTO archive_texts VALUES ($1, $2, $3) ON CONFLICT DO NOTHING", texts),
        ("INSERT INTO archive_steps VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING", steps),
        (_ADD_HEAD, [one.head for one in additions if one.head]),
    ]


async def read_line(
    fetch: Fetch, conversation: str, step: int, known: ArchivedLine | None = None
) -> ArchivedLine | None:
    """The archive after a step, or None if the step has none or a part of it is gone.

    `known` is any line of the same conversation. What it holds is not read again.
    """
    known = known or ArchivedLine()
    for since in dict.fromkeys((known.step, 0)):
        rows = {row[0]: row[1:] for row in await fetch(_CHANGES, conversation, since, step)}
        newest_first = []
        at = step
        while at in rows:
            at, changes = rows.pop(at)
            newest_first.append(_decode_changes(changes))
        if at in (0, known.step):
            start = known if at else known._replace(messages={}, notes=())
            return await _with_texts(fetch, conversation, start.after(step, newest_first[::-1]))
    return None


async def heads_in(fetch: Fetch, memory: str, most: int) -> list[Head]:
    """The conversations of a memory, newest first."""
    return list(map(Head._make, await fetch(_HEADS, memory, most)))


async def _with_texts(fetch: Fetch, conversation: str, line: ArchivedLine) -> ArchivedLine | None:
    keys = list(line.missing_keys())
    texts: list[tuple[int, bytes]] = []
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        some = keys[start : start + _KEYS_AT_ONCE]
        where = f"digest IN ({placeholders(len(some))}) AND conversation = ${len(some) + 1}"
        rows = await fetch(f"SELECT digest, data FROM archive_texts WHERE {where}", *some, conversation)
        texts += ((key, data) for key, data in rows)
    return line.with_texts(texts) if len(texts) == len(keys) else None
