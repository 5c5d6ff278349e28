"""A conversation's title is the start of the first thing that its user typed."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from transom.history.items import Role
from transom.history.kinds import Kind, text_of
from transom.lru import Lru
from transom.overview.texts import texts_in
from transom.store.archive_queries import StoredArchive, archived_among
from transom.store.excerpts import Excerpts
from transom.store.rows import Conversation
from transom.store.tables import Tables

_CHARACTERS = 140
# Agents put their instructions and environment before the task, as messages too.
_MESSAGES_READ = 16
_MOST_HELD = 5000


class Title(NamedTuple):
    text: str
    """It is empty if Transom has none of the conversation's text."""
    is_archived: bool


class Titles:
    """They come from the archive, or else from the excerpts in memory, or else from openings and notes."""

    def __init__(self, excerpts: Excerpts | None = None) -> None:
        self._excerpts = excerpts or Excerpts(0)
        self._from_archive = Lru[str, tuple[int, str]](_MOST_HELD)
        """Each title is kept with the head at which it was read, since a later request may edit it."""

    def held(self) -> Iterable[str]:
        return self._from_archive.snapshot()

    def drop(self, conversations: Iterable[str]) -> None:
        for name in conversations:
            self._from_archive.pop(name)

    async def of(self, tables: Tables, conversations: Sequence[Conversation]) -> dict[str, Title]:
        archived = await archived_among(tables.database, [one.id for one in conversations])
        texts = {}
        for one in conversations:
            texts[one.id] = await self._read(tables, one) if one.id in archived else self._excerpts.get(one.id).task
        for step in await tables.newest_texts([name for name, text in texts.items() if not text]):
            texts[step.conversation] = next(filter(None, texts_in(step)), "")
        return {name: Title(_shortened(text), name in archived) for name, text in texts.items()}

    async def _read(self, tables: Tables, conversation: Conversation) -> str:
        held = self._from_archive.get(conversation.id)
        if held is None or held[0] != conversation.head:
            archive = await StoredArchive.read(tables.database, conversation)
            held = conversation.head, _shortened(await _first_words(archive))
            self._from_archive.put(conversation.id, held)
        return held[1]


async def _first_words(archive: StoredArchive) -> str:
    """If the user has typed nothing, as with a picture alone, any message's text will do."""
    messages = archive.newest.messages
    keys = [messages[one].key for one in sorted(messages)[:_MESSAGES_READ]]
    stored = await archive.items(keys)
    items = [stored[key] for key in keys if key in stored]
    texts = [text_of(item, Kind.TYPED) for item in items if item.role == Role.USER]
    texts += [item.transcript() for item in items]
    return next(filter(None, map(str.strip, texts)), "")


def _shortened(text: str) -> str:
    text = " ".join(text[: 4 * _CHARACTERS].split())
    return text if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS].rstrip()}…"
