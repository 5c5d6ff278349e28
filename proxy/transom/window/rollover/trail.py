"""The user's earlier messages, as an opening carries them."""

from collections import defaultdict
from collections.abc import Iterator
from heapq import merge
from itertools import chain, islice

from transom.history.items import Role
from transom.window.counting import level
from transom.window.cutter import Cutter
from transom.window.prompts import escape, prompts, tagged

ENTRY_OVERHEAD = 18
_MIN_ENTRY = 60
_FIRST_MESSAGES = 4
_OPEN_MESSAGES = 8
_SCANNED = 2000
_LOOKED_PAST = 20
_KIND_CHARACTERS = 20


class Trail:
    """The messages before `start`, marked by what had become of them when the history was `horizon` long.

    The oldest and the newest open message are the open request. So are those between them, up to `leeway` tokens.
    """

    def __init__(self, cutter: Cutter, start: int, horizon: int, leeway: int) -> None:
        self._scene = cutter
        self._start = start
        history = cutter.history
        if horizon == len(history) and history.is_reply(horizon - 1) and (prefill := history.reply_before(horizon)):
            horizon = prefill.start
        self._answered_before = self._last_answer(horizon)
        # Agents often send their environment first and the task second.
        first_reply = history.roles.find(Role.ASSISTANT, 0, start)
        first = sorted(history.backwards(Role.USER, start if first_reply < 0 else first_reply))[:_FIRST_MESSAGES]
        if not first and (index := history.roles.find(Role.USER, 0, start)) >= 0:
            first = [index]
        waiting = list(history.backwards(Role.USER, start, self._answered_before))
        last_reply = history.roles.rfind(Role.ASSISTANT, 0, horizon)
        unseen = [index for index in waiting if index > last_reply]
        self._stale = self._repeats(waiting[:_SCANNED]) - {*unseen, *first}
        waiting = [index for index in waiting if index not in self._stale]
        request = {*waiting[:1], *waiting[-1:], *unseen} | (set(first) & set(waiting))
        for index in waiting[:_OPEN_MESSAGES]:
            if index not in request and (size := self.size([index])) <= leeway:
                request.add(index)
                leeway -= size
        self.open = sorted(request)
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
                if left_out := indexes[1:-newest]:
                    entries[left_out[0]] = prompts().left_out.format(first=left_out[0], last=left_out[-1])
                    entries |= dict.fromkeys(left_out[1:], "")
                indexes = [indexes[0], *indexes[1:][-newest:]]
            sizes = [self._text_size(index) for index in indexes]
            most, spare = level(sizes, allowance), allowance - sum(sizes)
            for index in reversed(indexes):
                shown = 0 < self._media_size(index) <= spare
                if shown:
                    spare -= self._media_size(index)
                    media.append(index)
                entries[index] = self._entry(index, max(most, _MIN_ENTRY), shown)
        overlong, spare, patience = None, 0, _LOOKED_PAST
        for index in islice(self._newest(), _SCANNED + rest // ENTRY_OVERHEAD):
            if index in entries:
                continue
            size = self._text_size(index)
            if overlong is None and size > rest:
                # One long message, cut, must not crowd out all the short ones before it.
                overlong, spare = index, rest // 2
            elif overlong is None or size <= spare:
                entries[index] = self._entry(index, size, False)
                rest, spare = rest - size, spare - size
            elif (patience := patience - 1) <= 0 or spare <= ENTRY_OVERHEAD:
                break
        if overlong is not None and rest >= _MIN_ENTRY:
            entries[overlong] = self._entry(overlong, rest, False)
        return [entries[index] for index in sorted(entries) if entries[index]], tuple(sorted(media))

    def _newest(self) -> Iterator[int]:
        history = self._scene.history

        def between(start: int, stop: int) -> Iterator[int]:
            start, stop = max(start, history.head), min(stop, self._start)
            return merge(*(history.backwards(role, stop, start) for role in (Role.USER, Role.SYSTEM)), reverse=True)

        waiting = islice(between(self._answered_before, self._start), _SCANNED)
        return chain(sorted(waiting, key=self._stale.__contains__), between(0, self._answered_before))

    def _repeats(self, newest_first: list[int]) -> set[int]:
        """Agents send screenshots and reports on their environment as user messages. All but the newest can wait."""
        history, kinds = self._scene.history, defaultdict[str, list[int]](list)
        for index in newest_first:
            if history[index].results or history.roles[index - 1] == Role.TOOL:
                kinds[history[index].text.lstrip()[:_KIND_CHARACTERS]].append(index)
        return {index for indexes in kinds.values() if len(indexes) >= 3 for index in indexes[1:]}

    def _last_answer(self, horizon: int) -> int:
        """The newest reply that ends its turn, rather than calling a tool."""
        history = self._scene.history
        for stop in islice(merge([horizon], history.backwards(Role.USER, horizon), reverse=True), _SCANNED):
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
