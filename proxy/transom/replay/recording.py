"""A saved conversation, in the form of one of the three APIs."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby

from transom.wire.api import Api
from transom.wire.apis import RESPONSES
from transom.wire.codec import Json, encode
from transom.wire.reader import Reader
from transom.wire.request import Request


@dataclass(frozen=True)
class Recording:
    api: Api
    fields: Json
    messages: list[Json]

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
    def _encoded(self) -> tuple[bytes, list[int]]:
        """The whole request without its closing brackets, and its length with each number of messages."""
        pieces = [encode({**self.fields, self.api.history_field: []}).removesuffix(b"]}")]
        pieces += [b"," * bool(index) + encode(message) for index, message in enumerate(self.messages)]
        return b"".join(pieces), list(accumulate(map(len, pieces)))
