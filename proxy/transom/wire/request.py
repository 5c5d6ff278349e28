"""A request body, with its history left as the bytes that the client sent."""

from array import array
from collections.abc import Callable, Hashable
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from transom.errors import Problem, invalid
from transom.history.history import History, HistoryFacts
from transom.history.items import Item
from transom.lru import Lru
from transom.window.inputs import Params
from transom.wire.api import Api
from transom.wire.codec import Json, as_object, as_text, decode, encode, objects
from transom.wire.rope import Rope

T = TypeVar("T")
Fields = dict[str, bytes]


class Parsed(Struct, frozen=True):
    """What can be used again for a later body that begins with the same bytes."""

    body: Rope
    before: Fields
    """The fields that precede the history."""
    starts: "array[int]"
    ends: "array[int]"
    facts: HistoryFacts


class Tools(NamedTuple):
    text: str
    names: frozenset[str]
    number: int


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    """Like most servers, it takes "100" for a number and 0 for false."""
    return msgspec.json.Decoder(kind | None if kind is not Any else Any, strict=False)


def field_value(fields: Fields, name: str, kind: Any) -> Any:
    """None if it is absent or null."""
    raw = fields.get(name)
    if raw is None:
        return None
    try:
        if kind is str and raw[:1].isdigit():
            return raw.decode()
        return decode(raw, _decoder(kind))
    except (ValueError, RecursionError) as error:
        raise invalid(f"Invalid '{name}': {error}.", name) from None


def model_in(fields: Fields) -> str:
    """Empty if they name none, or none that can be read."""
    try:
        return str(field_value(fields, "model", str) or "")
    except Problem:
        return ""


def join_fields(fields: Fields) -> bytes:
    return b"{%b}" % b",".join([b"%b:%b" % (encode(name), raw) for name, raw in fields.items()])


class Request:
    def __init__(
        self, api: Api, parsed: Parsed, fields: Fields, loaded: dict[int, Item], derived: Lru[Hashable, Any]
    ) -> None:
        self.api = api
        self.parsed = parsed
        self.body = parsed.body
        """As the client sent it. `parsed.body` may be another form of the same request."""
        self.fields = fields
        """All but the history, whose place an empty value holds."""
        self.derived = derived
        self.continues: str | None = None
        """The `previous_response_id` that Transom has resolved."""
        self.history = history_of(api, parsed, loaded, derived)
        self.unread: Problem | None = None
        """Why its history could not be read."""
        self._has_odd_field = False

    @cached_property
    def params(self) -> Params:
        fields, history = self.fields, self.history
        head = history.facts.fingerprints[: history.head]
        key = self.api, *fields, *map(xxh3_64_intdigest, fields.values()), *head
        try:
            return self.remembered(key, self._read_params, sum(map(len, fields.values())))
        except Problem:
            self._has_odd_field = True
            return Params(model_in(fields), False, None, "")

    @property
    def is_readable(self) -> bool:
        """Whether its history, and each field that Transom reads or edits, has a plain meaning."""
        return self.params is not None and not (self.unread or self._has_odd_field)

    def _read_params(self) -> Params:
        """It also tries the fields that are read only later, so that an odd one raises Problem now."""
        params = self.api.params(self)
        if params.stream:
            self.value("stream_options", dict[str, Any])
        if self.value("store", bool) is False:
            self.value("include", list[str])
        self.api.is_self_managed(self)
        return params

    def value(self, name: str, kind: Any) -> Any:
        return field_value(self.fields, name, kind)

    def tokens(self, *names: str) -> int | None:
        """The first of these fields that holds a number of tokens. Some servers take -1 for no bound."""
        return next((int(value) for name in names if (value := self.value(name, float)) and 1 <= value < 2**53), None)

    def constant(self, name: str, kind: Any, derive: Callable[[Any], T]) -> T:
        """Something worked out from a large field that comes again on every request."""
        raw = self.fields.get(name, b"")
        if len(raw) < 64:
            return derive(self.value(name, kind))
        return self.remembered((derive, xxh3_64_intdigest(raw)), lambda: derive(self.value(name, kind)), len(raw))

    def remembered(self, key: Hashable, make: Callable[[], T], size: int = 0) -> T:
        """`size` is that of its source, for a value that is not bytes."""
        known: T | None = self.derived.get(key)
        if known is None:
            known = make()
            self.derived.put(key, known, 300 + 2 * (len(known) if isinstance(known, bytes) else size))
        return known

    def tools_in(self, index: int) -> Tools:
        """Those that a system item declares, as Codex's do."""
        key = "tools", self.history.facts.fingerprints[index]
        size = len(self.span(index, index + 1))
        return self.remembered(key, lambda: _tools(objects(self.message(index).get("tools"))), size)

    def tools(self) -> Tools:
        return self.constant("tools", list[dict[str, Any]], _tools)

    def span(self, start: int, stop: int) -> bytes | memoryview:
        """Messages with the commas between them."""
        parsed = self.parsed
        return parsed.body.part(parsed.starts[start], parsed.ends[stop - 1]) if start < stop else b""

    def span_in_pieces(self, start: int, stop: int) -> list[memoryview]:
        parsed = self.parsed
        return parsed.body.views(parsed.starts[start], parsed.ends[stop - 1])

    def message(self, index: int) -> Json:
        message: Json = decode(self.span(index, index + 1))
        return message


def history_of(api: Api, parsed: Parsed, loaded: dict[int, Item], derived: Lru[Hashable, Any]) -> History:
    def load(index: int) -> Item:
        return api.item(decode(parsed.body.part(parsed.starts[index], parsed.ends[index])))

    return History(parsed.facts, load, loaded, derived)


def _tools(tools: list[Json] | None) -> Tools:
    named = [as_object(tool.get("function") or tool.get("custom")) or tool for tool in tools or ()]
    named += [inner for tool in named for inner in objects(tool.get("tools"))]
    # Deferred tools are not in the prompt until the model looks for them.
    loaded = [
        {k: v for k, v in tool.items() if k != "cache_control"} for tool in tools or () if not tool.get("defer_loading")
    ]
    return Tools(as_text(loaded or None), frozenset(as_text(tool.get("name")) for tool in named), len(tools or ()))
