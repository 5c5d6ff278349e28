"""What a scripted model can answer, in no API's terms."""

import json
import random
from dataclasses import dataclass, field

VOCABULARY = (
    "the red fox ran over a green hill and old ships sail past tall stone walls while rain falls on small towns"
)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict | str = field(default_factory=dict)  # a string is sent as it is, valid or not
    id: str | None = None  # default: a fresh one in the upstream's style
    signature: str | None = None

    @property
    def json(self):
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments, ensure_ascii=False)


@dataclass(frozen=True)
class Reply:
    text: str = ""
    calls: tuple[Call, ...] | list[Call] = ()
    reasoning: str | None = None
    usage: tuple[int, int] | None = None  # (prompt, completion), in place of the true counts
    cached: int = 0  # the part of the prompt reported as read from the cache
    written: int | None = None  # the part reported as written to it, on Messages; default: half of the rest
    reasoning_tokens: int = 0  # the part of the completion reported as reasoning
    finish: str | None = None  # "length"; default: "calls" or "stop"
    extra: dict = field(default_factory=dict)  # further top-level fields of the response
    headers: dict = field(default_factory=dict)
    signature: str | None = None  # of the reasoning; the upstream fills it in


@dataclass(frozen=True)
class Error:
    """An HTTP error. A string body is wrapped in the API's own error shape."""

    status: int
    body: dict | str
    headers: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Raw:
    """A 200 written piece by piece. A number among the pieces is a pause in seconds."""

    pieces: list[str | bytes | float]
    content_type: str = "text/event-stream"
    abort: bool = False  # end by dropping the connection; with no pieces, before the headers


def calls(name, /, **arguments):
    """A reply that is one call."""
    return Reply(calls=[Call(name, arguments)])


def words(n, seed=0):
    """Text that common tokenizers, and the upstream's own counter, all take for `n` tokens."""
    return " ".join(random.Random(seed).choices(VOCABULARY.split(), k=n))
