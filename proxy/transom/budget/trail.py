"""The user's earlier messages, as an opening carries them."""

from collections.abc import Iterator
from heapq import merge
from itertools import islice

from transom.budget.meter import level
from transom.budget.prompts import escape, tagged
from transom.budget.scene import Scene
from transom.conversation.items import Role

ENTRY_OVERHEAD = 18
_MIN_ENTRY = 60
_FIRST_MESSAGES = 4
_OPEN_MESSAGES = 8


class Trail:
    """The messages before `start`, marked by what had become of them when the history was `horizon` long."""

    def __init__(self, scene: Scene, start: int, horizon: int) -> None:
        self._scene = scene
        self._start = start
        history = scene.history
        self._answered_before = self._last_answer(horizon)
        # Agents often send their environment first and the task second.
        first_reply = history.roles.find(Role.ASSISTANT, 0, start)
        first = sorted(history.backwards(Role.USER, start if first_reply < 0 else first_reply))[:_FIRST_MESSAGES]
        if not first and (index := history.roles.find(Role.USER, 0, start)) >= 0:
            first = [index]
        # Screenshots and tool errors also arrive as user messages, so the request itself may be the oldest open one.
        waiting = list(history.backwards(Role.USER, start, self._answered_before))
        last_reply = history.roles.rfind(Role.ASSISTANT)
        unseen = [index for index in waiting if index > last_reply]
        self.open = sorted({*waiting[:_OPEN_MESSAGES], *waiting[-1:], *unseen} | (set(first) & set(waiting)))
        self.first = [index for index in first if index not in self.open]

    def size(self, indexes: list[int]) -> int:
        return sum(self._text_size(index) + self._media_size(index) for index in indexes)

    def quote(self, first: int, request: int, rest: int) -> tuple[list[str], tuple[int, ...]]:
        """Its entries in time order, within three allowances, and the messages whose media come along."""
        entries: dict[int, str] = {}
        media = []
        for indexes, allowance in ((self.first, first), (self.open, request)):
            if len(indexes) > 2 and self.size(indexes) > allowance:
                newest = max(1, allowance // _MIN_ENTRY - 1)
                indexes = [indexes[0], *indexes[1:][-newest:]]
            sizes = [self._text_size(index) for index in indexes]
            most, spare = level(sizes, allowance), allowance - sum(sizes)
            for index in reversed(indexes):
                shown = 0 < self._media_size(index) <= spare
                if shown:
                    spare -= self._media_size(index)
                    media.append(index)
                entries[index] = self._entry(index, max(most, _MIN_ENTRY), shown)
        for index in self._newest():
            size = self._text_size(index)
            if index not in entries:
                if size <= rest or rest >= _MIN_ENTRY:
                    entries[index] = self._entry(index, rest, False)
                if (rest := rest - size) <= 0:
                    break
        return [entries[index] for index in sorted(entries)], tuple(sorted(media))

    def _newest(self) -> Iterator[int]:
        history = self._scene.history
        users = history.backwards(Role.USER, self._start)
        return merge(users, history.backwards(Role.SYSTEM, self._start, history.head), reverse=True)

    def _last_answer(self, horizon: int) -> int:
        """The newest reply that ends its turn, rather than calling a tool."""
        history = self._scene.history
        for stop in islice(merge([horizon], history.backwards(Role.USER, horizon), reverse=True), 2000):
            if (reply := history.reply_before(stop)) and not history.has_calls(reply):
                return reply.start
        return 0

    def _text_size(self, index: int) -> int:
        return ENTRY_OVERHEAD + self._scene.meter.constant(self._scene.history[index].text)

    def _media_size(self, index: int) -> int:
        item = self._scene.history[index]
        return 0 if item.results else sum(tokens for _, tokens in item.media)

    def _entry(self, index: int, most: int, with_media: bool) -> str:
        item = self._scene.history[index]
        text = item.text
        if self._text_size(index) > most:
            text = self._scene.meter.clip(text, most - ENTRY_OVERHEAD, index, self._scene.reader)
        attributes = f' id="{index}"'
        if item.role == Role.SYSTEM:
            return tagged("system_message", escape(text), attributes)
        attributes += f' status="{"answered" if index < self._answered_before else "open"}"'
        if self._media_size(index):
            attributes += f' attachments="{"below" if with_media else "left out"}"'
        return tagged("user_message", escape(text), attributes)
