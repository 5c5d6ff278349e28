"""A line's archive as a history, so that search, recall and the tools read it as they read a request."""

from bisect import bisect_left
from operator import attrgetter

from transom.history.archive import Archived, ArchivedLine, item_from
from transom.history.history import History, HistoryFacts, MessageFacts, message_facts
from transom.lru import Lru

_BYTES_PER_TOKEN = 4


class Whole:
    """It keeps the facts of the last history that it made, so that only new messages are decoded."""

    def __init__(self) -> None:
        self._last: tuple[list[Archived], HistoryFacts] = [], HistoryFacts()

    def history(self, line: ArchivedLine, request: History) -> History:
        """The messages in the order of their ids. The fingerprint of each is the key of its text."""
        messages = sorted(line.messages.values(), key=attrgetter("id"))
        before, facts = self._last
        same = len(before)
        if messages[:same] != before:
            same = bisect_left(range(same), True, key=lambda last: messages[: last + 1] != before[: last + 1])
        facts = facts.before(same).plus([_facts(one, line.texts[one.key]) for one in messages[same:]])
        self._last = messages, facts
        history = History(facts, lambda at: item_from(line.texts[messages[at].key]), {}, Lru(0))
        history.renumber(list(map(attrgetter("id"), messages)), request.id_of(len(request)))
        history.days = request.days
        return history


def _facts(message: Archived, data: bytes) -> MessageFacts:
    item = item_from(data)
    weight = len(data) // _BYTES_PER_TOKEN
    return message_facts(item.role, message.digest, weight, message.key, bool(item.calls))
