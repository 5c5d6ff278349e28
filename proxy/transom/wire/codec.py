"""JSON."""

import re
from typing import Any

import msgspec

Json = dict[str, Any]

encode = msgspec.json.encode
_any = msgspec.json.Decoder()
_NUMBERS = (int, float)
# A comprehension would cost a call in Python for each of the many short lists that a request has.
_is_object = dict.__instancecheck__
_ESCAPES = re.compile(rb"\\(?:\\|u(?i:d[89ab][\da-f]{2})\\u(?i:d[c-f][\da-f]{2})|(u(?i:d[89a-f][\da-f]{2})))")


def decode(data: bytes | memoryview | msgspec.Raw, decoder: msgspec.json.Decoder[Any] = _any) -> Any:
    """Raises ValueError or RecursionError."""
    try:
        return decoder.decode(data)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        return decoder.decode(mend(bytes(data)))


def mend(data: bytes) -> bytes:
    """Replaces the halves of surrogate pairs that JavaScript clients send after slicing a string.

    The escape of U+FFFD is as long, so positions in the mended text hold for the original.
    """
    return _ESCAPES.sub(lambda match: rb"\ufffd" if match[1] else match[0], data)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else encode(value).decode()


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def as_count(value: Any) -> int:
    return int(value) if isinstance(value, _NUMBERS) and 0 < value < 2**40 else 0


def objects(value: Any) -> list[Json]:
    return list(filter(_is_object, value)) if isinstance(value, list) else []


def parse_object(text: str) -> Json | None:
    try:
        value = decode(text.encode())
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
