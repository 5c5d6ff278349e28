"""A saved conversation, in the form of one of the three APIs."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

from transom.history.steps import Usage
from transom.wire.api import Api
from transom.wire.apis import RESPONSES
from transom.wire.codec import Json, encode
from transom.wire.reader import Reader
from transom.wire.request import Request


class Stamp(NamedTuple):
    """What a file says of the request that a reply answered."""

    time: float | None
    """In seconds since 1970."""
    usage: Usage = Usage()
    """Its prompt as the provider counted it, or zeros."""


@dataclass(frozen=True)
class Recording:
    api: Api
    fields: Json
    messages: list[Json]
    stamps: dict[int, Stamp] = field(default_factory=dict)
    """By the position of the reply's first message."""

    def body(self, stop: int) -> bytes:
        """The request that a client sends when its history ends before `stop`."""
        body, ends = self._encoded
        return b"".join((memoryview(body)[: ends[stop]], b"]}"))

    @cached_property
    def whole(self) -> Request:
        return Reader(0).read(self.api, self.body(len(self.messages)))

    @cached_property
    def replies(self) -> list[range]:
        """One for each turn. The last is empty if the recording ends with a request."""
        history, end = self.whole.history, len(self.messages)
        runs = [list(run) for is_reply, run in groupby(range(end), history.is_reply) if is_reply]
        if self.api is not RESPONSES:
            runs = [[index] for run in runs for index in run]
        replies = [range(run[0], run[-1] + 1) for run in runs if run[0] > history.head]
        return replies if history.is_reply(end - 1) or end == history.head else [*replies, range(end, end)]

    @cached_property
    def times(self) -> dict[int, float]:
        """The time of each turn, by the start of its reply. A missing or backward time means that none has passed."""
        known = [self.stamps.get(reply.start, Stamp(None)).time for reply in self.replies]
        first = next(filter(None, known), 0.0)
        times = accumulate((time or first for time in known), max)
        return {reply.start: time for reply, time in zip(self.replies, times, strict=True)}

    @cached_property
    def _encoded(self) -> tuple[bytes, list[int]]:
        """The whole request without its closing brackets, and its length with each number of messages."""
        pieces = [encode({**self.fields, self.api.history_field: []}).removesuffix(b"]}")]
        pieces += [b"," * bool(index) + encode(message) for index, message in enumerate(self.messages)]
        return b"".join(pieces), list(accumulate(map(len, pieces)))
