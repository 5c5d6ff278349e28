"""The archive's text for one request or one window. What a person has since edited or deleted is left out."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from transom.history.archive import Quote
from transom.history.items import Item
from transom.history.steps import Recalled, Step, Turn
from transom.overview.fates import Sent
from transom.search.memory import remembered
from transom.store.archive_queries import StoredArchive
from transom.store.rows import Conversation
from transom.store.tables import Tables


class Texts(NamedTuple):
    """What the archive has for one request."""

    items: Mapping[int, Item]
    """The key is a message's id."""
    digests: Mapping[int, int]
    """They tell whether a text is the one that the request had."""
    withdrawn: set[int]
    """The messages whose text has been edited or deleted."""
    passages: Mapping[Recalled | Quote, str]


async def texts_for(tables: Tables, conversation: Conversation, step: Step, sent: Sent, turns: Sequence[Turn]) -> Texts:
    archive = await StoredArchive.read(tables.database, conversation)
    messages = archive.line_at(step.id).messages
    if not messages:
        # The archive was turned on later, and has what the client still sent then.
        then = {(entry.id, entry.digest) for entry in sent.now}
        messages = {one.id: one for one in archive.newest.messages.values() if (one.id, one.digest) in then}
    stored = await archive.items(one.key for one in messages.values())
    standing = [one for one in messages.values() if one.key in stored]
    items = {one.id: stored[one.key] for one in standing}
    withdrawn = archive.ever_archived() - items.keys()
    passages = await _passages(tables, archive, turns)
    return Texts(items, {one.id: one.digest for one in standing}, withdrawn, passages)


async def passages_in(tables: Tables, conversation: Conversation, turns: Sequence[Turn]) -> dict[Recalled | Quote, str]:
    """The text of what was recalled in these turns."""
    if not any(turn.recall for turn in turns):
        return {}
    return await _passages(tables, await StoredArchive.read(tables.database, conversation), turns)


async def _passages(tables: Tables, archive: StoredArchive, turns: Sequence[Turn]) -> dict[Recalled | Quote, str]:
    recalls = [turn.recall for turn in turns if turn.recall]
    quotes = [quote for recall in recalls for quote in recall.quotes]
    # A stored round has no text of another conversation.
    rounds = (hidden for turn in turns for hidden in (*turn.rounds, turn.reply) if hidden)
    quotes += (quote for hidden in rounds for quote in hidden.quotes if quote.conversation)
    key_of = {one.digest: one.key for one in archive.newest.messages.values()}
    own: dict[Recalled | Quote, int] = {quote: quote.key for quote in quotes if not quote.conversation}
    own |= {one: key_of[one.digest] for recall in recalls for one in recall.passages if one.digest in key_of}
    passages = _cut_out(own.items(), await archive.items(own.values()))
    for other in await tables.queries.by_id(list({quote.conversation for quote in quotes} - {""})):
        theirs = [(quote, quote.key) for quote in quotes if quote.conversation == other.id]
        items = await (await StoredArchive.read(tables.database, other)).items(key for _, key in theirs)
        passages |= _cut_out(theirs, {key: remembered(item) for key, item in items.items()})
    return passages


def _cut_out(wanted: Iterable[tuple[Recalled | Quote, int]], items: Mapping[int, Item]) -> dict[Recalled | Quote, str]:
    return {one: items[key].transcript()[one.start : one.stop].strip() for one, key in wanted if key in items}
