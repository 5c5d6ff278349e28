"""The form in which messages are compared: blind to all that clients change in passing."""

import json
import re

import msgspec
from xxhash import xxh3_64_intdigest

from transom.conversation.items import Item, Role

MESSAGE_OVERHEAD = 4
_THOUGHT = re.compile(rb"\A<think>.*?</think>", re.DOTALL)
_sorted = msgspec.json.Encoder(order="sorted").encode


def digest(*parts: object) -> int:
    """Fits a signed 64-bit column."""
    return xxh3_64_intdigest(msgspec.msgpack.encode(parts)) >> 1


def extend(chain: int, item_digest: int) -> int:
    """The digest of a run of messages, with one more."""
    return xxh3_64_intdigest(item_digest.to_bytes(8), chain) if item_digest else chain


def measure(item: Item) -> tuple[int, int]:
    """Its digest, and its weight: a rough count of tokens that needs no tokenizer."""
    if item.role == Role.ASIDE:
        return 0, 0
    text = item.text.strip().encode()
    length = len(text)
    if item.role == Role.ASSISTANT:
        # Clients join the parts of a reply in their own ways, and move reasoning into its text or out of it.
        text = _THOUGHT.sub(b"", text).translate(None, b" \t\r\n")
    form = msgspec.msgpack.encode(
        (
            item.role,
            text,
            [(call.id, call.name, _arguments(call.arguments)) for call in item.calls],
            [(result.call_id, result.text.strip()) for result in item.results],
            [media_digest for media_digest, _ in item.media],
        )
    )
    return xxh3_64_intdigest(form) or 1, (len(form) - len(text) + length) // 4 + MESSAGE_OVERHEAD + sum(
        tokens for _, tokens in item.media
    )


def _arguments(text: str) -> bytes:
    try:
        return _sorted(json.loads(text or "{}", parse_float=_number))
    except (ValueError, OverflowError, RecursionError):
        return text.strip().encode()


def _number(literal: str) -> float:
    """JavaScript clients write 1.0 back as 1."""
    value = float(literal)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value
