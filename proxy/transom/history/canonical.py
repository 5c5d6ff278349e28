"""The form in which messages are compared: blind to all that clients change in passing."""

import re

import msgspec
from xxhash import xxh3_64_intdigest

from transom.history.items import Item, Role

MESSAGE_OVERHEAD = 4
MAX_VALUES = 5_000_000
_THOUGHT = re.compile(rb"\A<think>.*?</think>", re.DOTALL)
_packed = msgspec.msgpack.Encoder().encode
_sorted = msgspec.json.Encoder(order="sorted").encode


def digest(*parts: object) -> int:
    """A hash of 63 bits, so that it fits a signed 64-bit column."""
    return xxh3_64_intdigest(_packed(parts)) >> 1


def extend(chain: int, item_digest: int) -> int:
    """The digest of a run of messages, with one more."""
    return xxh3_64_intdigest(item_digest.to_bytes(8), chain) if item_digest else chain


def measure(item: Item) -> tuple[int, int]:
    """A message's digest, and its weight: a rough count of tokens that needs no tokenizer."""
    if item.role == Role.ASIDE:
        return 0, 0
    text = item.text.strip().encode()
    length = len(text)
    if item.role == Role.ASSISTANT:
        # Clients join the parts of a reply in their own ways, and move reasoning into its text or out of it.
        text = (_THOUGHT.sub(b"", text) if text.startswith(b"<") else text).translate(None, b" \t\r\n")
    form = _packed(
        (
            item.role,
            text,
            [(call.id, call.name, canonical_arguments(call.arguments)) for call in item.calls] if item.calls else (),
            [(result.call_id, result.text.strip()) for result in item.results] if item.results else (),
            [media_digest for media_digest, _ in item.media] if item.media else (),
        )
    )
    weight = (len(form) - len(text) + length) // 4 + MESSAGE_OVERHEAD
    for _, tokens in item.media:
        weight += tokens
    return xxh3_64_intdigest(form) or 1, weight


def canonical_arguments(text: str) -> bytes:
    # The reader's bound on values does not look into strings, and each value would become an object.
    if len(text) > MAX_VALUES and sum(map(text.count, ",[{")) > MAX_VALUES:
        return text.strip().encode()
    try:
        return _sorted(_any_json.decode(text or "{}"))
    except (ValueError, OverflowError, RecursionError):
        return text.strip().encode()


def _number(literal: str) -> float:
    """JavaScript clients write 1.0 back as 1."""
    value = float(literal)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


_any_json = msgspec.json.Decoder(float_hook=_number)
