"""Reading request bodies, with work that follows what is new in them.

A request usually repeats an earlier one byte for byte up to the end of its history, or up to the newest few messages,
and then only the rest is parsed. Otherwise the body is split without being decoded, and only the messages that have not
been seen are read.
"""

import re
import secrets
from array import array
from collections.abc import Generator, Hashable, Iterator, Sized
from functools import cache
from itertools import compress, count, islice, repeat
from operator import not_
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from transom.errors import Problem, invalid
from transom.history.canonical import MAX_VALUES, measure
from transom.history.history import REFERS_BACK, SIGNED, HistoryFacts, MessageFacts, message_facts
from transom.history.items import Item, Role
from transom.lru import Lru, Memo
from transom.wire.api import Api
from transom.wire.codec import decode, encode
from transom.wire.request import Fields, Parsed, Request, join_fields
from transom.wire.rope import Rope

MAX_MESSAGES = 250_000
MAX_FIELDS = 1000
# A smaller body is split again more quickly than it is found.
_SMALLEST_CACHED = 8192
_PROBE = 128
_BUCKET = 8
_KEPT_ITEMS = 16
# Clients wrap their newest message, and move notes and files among this many.
_REWRITTEN = 16
_LONG_HISTORY, _LARGE_BODY = 64, 2**18
_SCANNED_AT_ONCE = 2**20
_SEARCHED_AT_ONCE, _OVERLAP = 2**16, 256
# A tool's schema may have a field that is named like the history.
_MOST_LOOKALIKES = 4
# In bytes to decode.
_WORK_OF_A_MESSAGE, _WORK_AT_ONCE = 4000, 160_000
_MESSAGES_AT_ONCE = 4000
_BYTES_PER_FACT = 400
_TYPICAL_BODY = 128 * 1024

_object = msgspec.json.Decoder(dict[str, Raw])

_STAND_IN = secrets.token_hex(8)
_OPENING = b'{"%b":[' % _STAND_IN.encode()
_Key = tuple[str, int, int]


class _Split(Struct, frozen=True):
    body: Rope
    base: Parsed
    """The part that has been read."""
    text: bytes
    """The end of the body, which has the other messages from `position` on."""
    position: int
    messages: list[Raw]


class Known(Struct, frozen=True):
    """As much of an earlier body's history as a new one repeats."""

    start: Parsed
    key: _Key
    """The earlier body is cached under it."""


def split_fields(body: bytes) -> dict[str, Raw]:
    _refuse_flood(body)
    try:
        fields: dict[str, Raw] = decode(body, _object)
    except msgspec.ValidationError:
        raise invalid("The request body must be a JSON object.") from None
    except RecursionError:
        raise invalid("The request body is nested too deeply.") from None
    except ValueError as error:
        raise invalid(f"The request body is not valid JSON: {error}.") from None
    _refuse_too_many(fields)
    return fields


class Reader:
    def __init__(self, cache_bytes: int) -> None:
        self._bodies: Lru[_Key, tuple[Parsed, ...]] = Lru(cache_bytes * 8 // 10, _TYPICAL_BODY)
        self._facts: Memo[int, MessageFacts] = Memo(cache_bytes // 10 // _BYTES_PER_FACT + 1)
        self._derived: Lru[Hashable, Any] = Lru(cache_bytes // 10)

    def clear(self) -> None:
        for held in (self._bodies, self._facts, self._derived):
            held.clear()

    def known_start(self, api: Api, body: Rope) -> Known | None:
        others = []
        for position in _grid(len(body)):
            key = _key(api, body, position)
            for parsed in self._bodies.get(key) or ():
                end = parsed.ends[-1]
                if body.agrees(parsed.body, end - _PROBE, end) and body.agrees(parsed.body, 0, end):
                    return Known(parsed, key)
                others.append((parsed, key))
        for parsed, key in others:
            if start := _shared_start(parsed, body):
                return Known(start, key)
        return None

    def read(self, api: Api, body: bytes) -> Request:
        return next(filter(None, self.reading(api, Rope([body]))))

    def reading(self, api: Api, body: Rope) -> Iterator[Request | None]:
        """Yields None after each fraction of a millisecond of work, and then the request."""
        known = self.known_start(api, body)
        split = _split_rest(api, body, known.start, known.start.ends[-1]) if known else None
        if split is None:
            known = None
            split = _split_whole(api, body)
        total = len(split.base.starts) + len(split.messages)
        if total > MAX_MESSAGES:
            message = f"A history may have at most {MAX_MESSAGES:,} messages."
            raise Problem(413, "too_many_messages", message, api.history_field)
        loaded: dict[int, Item] = {}
        while len(split.messages) > _MESSAGES_AT_ONCE:
            split = yield from self._add_slice(api, split, loaded, total)
        parsed = yield from self._add(api, split, loaded, total)
        if parsed.ends and parsed.ends[-1] >= _SMALLEST_CACHED:
            self._remember(api, parsed, known)
        fields = {**parsed.before, api.history_field: b"", **_fields_after(split, parsed)}
        _refuse_too_many(fields)
        request = Request(api, parsed, fields, loaded, self._derived)
        request.body = body
        yield request

    def _add_slice(self, api: Api, split: _Split, loaded: dict[int, Item], total: int) -> Generator[None, None, _Split]:
        """Returns what is left. Even messages that have been seen before take too long together."""
        first, others = split.messages[:_MESSAGES_AT_ONCE], split.messages[_MESSAGES_AT_ONCE:]
        parsed = yield from self._add(api, replace(split, messages=first), loaded, total)
        yield
        position = parsed.ends[-1] - (len(split.body) - len(split.text))
        return replace(split, base=parsed, position=position, messages=others)

    def _add(self, api: Api, split: _Split, loaded: dict[int, Item], total: int) -> Generator[None, None, Parsed]:
        base, messages = split.base, split.messages
        # Messages that have been seen before are looked up with no Python code for each.
        fingerprints = list(map(xxh3_64_intdigest, messages, repeat(len(api.name))))
        facts = list(map(self._facts.get, fingerprints))
        work = 0
        for number in compress(count(), map(not_, facts)):
            index, fingerprint = len(base.starts) + number, fingerprints[number]
            # A message may repeat one that this loop has read.
            if (known := self._facts.get(fingerprint)) is None:
                item, known = _read_message(api, messages[number], index, fingerprint)
                self._facts.keep(fingerprint, known)
                if index >= total - _KEPT_ITEMS:
                    loaded[index] = item
            facts[number] = known
            work += _WORK_OF_A_MESSAGE + len(messages[number])
            if work > _WORK_AT_ONCE:
                work = 0
                yield
        starts, ends = _places(split)
        return Parsed(split.body, base.before, starts, ends, base.facts.plus(list(filter(None, facts))))

    def _remember(self, api: Api, parsed: Parsed, known: Known | None) -> None:
        """The new body takes the place of the one that it began with."""
        key = _key(api, parsed.body, _indexed_at(parsed))
        if known and known.key != key:
            self._put(known.key, self._others_under(known.key, known))
        self._put(key, [parsed, *self._others_under(key, known)])

    def _others_under(self, key: _Key, known: Known | None) -> list[Parsed]:
        replaced = known and known.start.body
        return [parsed for parsed in self._bodies.get(key) or () if parsed.body is not replaced]

    def _put(self, key: _Key, bucket: list[Parsed]) -> None:
        self._bodies.put_bucket(key, bucket[:_BUCKET], lambda one: len(one.body) + 64 * len(one.ends) + 3000)


def _split_rest(api: Api, body: Rope, base: Parsed, position: int) -> _Split | None:
    """The messages from `position` on. None if what stands there is not plainly the rest of a request."""
    # The history gets another name, so that a second one shows. An empty object stands for the known messages.
    opening = _OPENING + b"{}" if base.ends else _OPENING
    text = b"".join([opening, *body.views(position, len(body))])
    _refuse_flood(text)
    try:
        rest = decode(text, _rest_decoder(api.history_field))
    except (ValueError, RecursionError):
        return None
    if rest.second_history:
        return None
    return _Split(body, base, text, len(opening), rest.history[1:] if base.ends else rest.history)


def _split_whole(api: Api, body: Rope) -> _Split:
    """The history's start is found by a search, so that a long history is parsed only once."""
    for name_at, position in islice(_history_starts(api, body), _MOST_LOOKALIKES):
        # The name is the request's own if the body, cut off there and closed, has a field in its place.
        try:
            before = split_fields(b'%b"%b":0}' % (bytes(body.part(0, name_at)), _STAND_IN.encode()))
        except Problem:
            continue
        if before.pop(_STAND_IN, None) is None or api.history_field in before:
            continue
        base = Parsed(body, _copied(before), array("Q"), array("Q"), HistoryFacts())
        if split := _split_rest(api, body, base, position):
            return split
        break
    return _split_whole(api, Rope([join_fields(_plain_fields(api, bytes(body)))]))


def _history_starts(api: Api, body: Rope) -> Iterator[tuple[int, int]]:
    """Where the history's name may stand, and where its first message would begin."""
    pattern = _name_pattern(api.history_field)
    for start in range(0, len(body), _SEARCHED_AT_ONCE):
        for found in pattern.finditer(body.part(start, start + _SEARCHED_AT_ONCE + _OVERLAP)):
            yield start + found.start(), start + found.end()


@cache
def _name_pattern(name: str) -> re.Pattern[bytes]:
    return re.compile(rb'"%b"[ \t\r\n]*:[ \t\r\n]*\[' % name.encode())


@cache
def _rest_decoder(name: str) -> msgspec.json.Decoder[Any]:
    class Rest(Struct, rename={"history": _STAND_IN, "second_history": name}):
        history: list[Raw]
        second_history: Raw = Raw()

    return msgspec.json.Decoder(Rest)


def _plain_fields(api: Api, body: bytes) -> Fields:
    """The same request with one history, which is an array. Raises Problem if there is no such request."""
    name, fields = api.history_field, _copied(split_fields(body))
    if name not in fields:
        if not api.takes_plain_text:
            raise invalid(f"Missing required parameter: '{name}'.", name)
        return {name: b"[]", **fields}
    if api.takes_plain_text and fields[name].startswith(b'"'):
        return {**fields, name: b'[{"role":"user","content":%b}]' % fields[name]}
    if not fields[name].startswith(b"["):
        raise invalid(f"Invalid '{name}': it must be an array.", name)
    # The history came twice, or too much looks like it. In first place, nothing can be taken for it.
    return {name: b"", **fields}


def _fields_after(split: _Split, parsed: Parsed) -> Fields:
    """Where the history ends is known only once its messages have their places."""
    end = parsed.ends[-1] - (len(split.body) - len(split.text)) if split.messages else split.position
    after = split_fields(_OPENING + split.text[end:])
    del after[_STAND_IN]
    return _copied(after)


def _places(split: _Split) -> tuple["array[int]", "array[int]"]:
    """Where in the body each message starts, and where it ends."""
    starts, ends = split.base.starts[:], split.base.ends[:]
    text, position = split.text, split.position
    offset = len(split.body) - len(text)
    for length in map(len, split.messages):
        position = text.index(b"{", position) + length
        starts.append(offset + position - length)
        ends.append(offset + position)
    return starts, ends


def _refuse_too_many(fields: Sized) -> None:
    if len(fields) > MAX_FIELDS:
        raise invalid(f"The request has more than {MAX_FIELDS:,} fields.")


def _refuse_flood(body: bytes) -> None:
    if _is_a_flood(body):
        raise Problem(413, "too_many_values", f"A request may have at most {MAX_VALUES:,} JSON values.")


def _is_a_flood(body: bytes) -> bool:
    """Whether it has too many values to parse: each becomes an object many times its size."""
    if len(body) <= MAX_VALUES or _separators(body) <= MAX_VALUES:
        return False
    values = quotes = 0
    escape = b""
    for start in range(0, len(body), _SCANNED_AT_ONCE):
        text = (escape + body[start : start + _SCANNED_AT_ONCE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        pieces = text.split(b'"')
        values += _separators(b"".join(pieces[quotes % 2 :: 2]))
        quotes += len(pieces) - 1
        # A value has at most four quotes with its name, which bounds the work on a body that is not JSON.
        if max(values, quotes // 4) > MAX_VALUES:
            return True
    return False


def _separators(text: bytes) -> int:
    return sum(map(text.count, (b",", b"[", b"{")))


def _shared_start(parsed: Parsed, body: Rope) -> Parsed | None:
    """The part of a history that a body repeats, if only its newest messages differ."""
    old, ends = parsed.body, parsed.ends
    # Strangers share a system prompt, and must not take each other's place.
    first_reply = parsed.facts.roles.find(Role.ASSISTANT)
    stop = max(len(ends) - _REWRITTEN, len(ends) // 2, first_reply + 1)
    if first_reply < 0 or not body.agrees(old, 0, ends[stop - 1]):
        return None
    while stop < len(ends) and body.agrees(old, ends[stop - 1], ends[stop]):
        stop += 1
    return Parsed(parsed.body, parsed.before, parsed.starts[:stop], ends[:stop], parsed.facts.before(stop))


def _indexed_at(parsed: Parsed) -> int:
    """A long history is indexed before the messages that may be rewritten. A short one differs only near its end."""
    ends = parsed.ends
    end = ends[-1]
    if len(ends) >= _LONG_HISTORY or end >= _LARGE_BODY:
        end = max(ends[max(0, len(ends) - 1 - _REWRITTEN)], end * 3 // 4, _SMALLEST_CACHED)
    return next(_grid(end))


def _grid(length: int) -> Iterator[int]:
    """The offsets at which bodies are indexed, from `length` down to an eighth of it: eight to each doubling."""
    position, least = length, max(_SMALLEST_CACHED, length // 8)
    while position >= least:
        coarse = position.bit_length() - 4
        position = position >> coarse << coarse
        yield position
        position -= 1


def _key(api: Api, body: Rope, position: int) -> _Key:
    return api.name, position, xxh3_64_intdigest(body.part(position - 4 * _PROBE, position))


def _copied(fields: dict[str, Raw]) -> Fields:
    return dict(zip(fields, map(bytes, fields.values()), strict=True))


def _read_message(api: Api, raw: Raw, index: int, fingerprint: int) -> tuple[Item, MessageFacts]:
    try:
        message = decode(raw)
        if not isinstance(message, dict):
            raise ValueError(f"it must be an object, not {encode(message)[:40].decode(errors='replace')}")
        item, marked = api.item(message), bool(api.marker(message))
    except (ValueError, RecursionError) as error:
        param = f"{api.history_field}[{index}]"
        raise invalid(f"Invalid '{param}': {error}.", param) from None
    signed = SIGNED if item.signed else REFERS_BACK if item.refers_back else 0
    return item, message_facts(item.role, *measure(item), fingerprint, bool(item.calls), signed, marked)
