"""The index of a memory: the main lines of its conversations, searched in the same way as one history."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from msgspec.structs import replace

from transom.history.archive import Archived, ArchivedLine, Quote, item_from
from transom.history.items import Item, Role
from transom.history.kinds import Kind, blocks
from transom.search.hits import search
from transom.search.index import Index, Passage
from transom.search.recall import InView, recall


class Found(NamedTuple):
    quote: Quote
    item: Item


class _Place(NamedTuple):
    conversation: str
    message: Archived
    data: bytes


def remembered(item: Item) -> Item:
    """A message as other conversations read it. A client's rules files and settings are only for its own session."""
    if item.role not in (Role.USER, Role.SYSTEM, Role.STANDING):
        return item
    parts = [block for block in blocks(item) if not block.in_result]
    if typed := [block.text for block in parts if block.kind is Kind.TYPED]:
        return replace(item, text="\n".join(typed), blocks=())
    if item.role != Role.USER or any(block.kind is not Kind.PROGRAM for block in parts):
        return replace(item, text="", blocks=())
    return item


class MemoryIndex:
    """Any thread may use it, one at a time.

    The conversations of a memory share it, so it may hold the one that asks. Each query names those that are `hidden`.
    """

    def __init__(self) -> None:
        self._index = Index()
        self._lines: dict[str, ArchivedLine] = {}
        self._numbers: dict[str, dict[Archived, int]] = {}
        """Where each message of a conversation is in the index."""
        self._places: list[_Place | None] = []
        """What each message of the index is, or None once it has been removed."""
        self._removed = 0

    @property
    def conversations(self) -> list[str]:
        return list(self._lines)

    @property
    def is_worn(self) -> bool:
        """Most of its places are those of removed messages, so a new index would be smaller."""
        return 2 * self._removed > len(self._places)

    def follow(self, lines: Mapping[str, ArchivedLine], hidden: Set[str]) -> None:
        """Makes the index hold these lines and no others, except that the `hidden` ones are left as they are."""
        for conversation in self._lines.keys() - lines.keys() - hidden:
            self._remove_all_but(conversation, set())
            del self._lines[conversation], self._numbers[conversation]
        changed = [(name, line) for name, line in lines.items() if line is not self._lines.get(name)]
        new: list[_Place] = []
        for conversation, line in sorted(changed, key=lambda pair: pair[1].step):
            wanted = [*sorted(line.messages.values(), key=lambda one: one.id), *line.notes]
            self._remove_all_but(conversation, set(wanted))
            held = self._numbers[conversation]
            new += (_Place(conversation, one, line.texts[one.key]) for one in wanted if one not in held)
            self._lines[conversation] = line
        for number, place in enumerate(new, len(self._places)):
            self._numbers[place.conversation][place.message] = number
        self._places += new
        items = (remembered(item_from(place.data)) for place in new)
        self._index.extend((item.transcript(), item.role) for item in items)

    def search(self, query: str, limit: int, hidden: Set[str]) -> list[Found]:
        hits = search(self._index, query, limit, skipped=set(self._messages_of(hidden)))
        return list(filter(None, (self._found(Passage(hit.id, hit.offset, hit.stop)) for hit in hits)))

    def recall(
        self,
        exchange: Sequence[tuple[str, Role]],
        shown: Iterable[Quote],
        hidden: Set[str],
        most_tokens: int,
        tokens_of: Callable[[Found], int],
    ) -> list[Found]:
        """The passages for what a person has typed, oldest first.

        `exchange` ends with that text. Before it stand the messages in view that a passage has to compete with.
        """
        index, end = self._index, len(self._places)
        asked = exchange[-1][0]
        chosen: dict[Passage, Found] = {}
        texts = {asked.strip()}

        def tokens_unless_repeated(passage: Passage) -> int:
            # A resumed or retried conversation repeats the messages of the one that it began as.
            text = index.text(passage.index)[passage.start : passage.stop].strip()
            if text in texts or (found := self._found(passage)) is None:
                return 0
            texts.add(text)
            chosen[passage] = found
            return tokens_of(found)

        view = InView(end, self._messages_of(hidden), tuple(self._passages_of(shown)))
        index.extend(exchange)
        try:
            passages = recall(index, len(index) - 1, asked, view, most_tokens, tokens_unless_repeated)
        finally:
            index.truncate(end)
        return sorted((chosen[one] for one in passages if one in chosen), key=lambda one: one.quote.day)

    def _remove_all_but(self, conversation: str, wanted: Set[Archived]) -> None:
        held = self._numbers.setdefault(conversation, {})
        numbers = [held.pop(message) for message in held.keys() - wanted]
        self._index.blank(sorted(numbers))
        self._removed += len(numbers)
        for number in numbers:
            self._places[number] = None

    def _messages_of(self, conversations: Iterable[str]) -> list[int]:
        return [number for name in conversations for number in self._numbers.get(name, {}).values()]

    def _passages_of(self, quotes: Iterable[Quote]) -> Iterable[Passage]:
        for quote in quotes:
            line = self._lines.get(quote.conversation)
            if line and (message := line.find(quote.id, quote.key)):
                yield Passage(self._numbers[quote.conversation][message], quote.start, quote.stop)

    def _found(self, passage: Passage) -> Found | None:
        if (place := self._places[passage.index]) is None:
            return None
        message = place.message
        quote = Quote(place.conversation, message.id, message.key, passage.start, passage.stop, message.day)
        return Found(quote, remembered(item_from(place.data)))
