"""The JSON values of a file, left undecoded so that an export is never held as objects all at once."""

import codecs
import re
from contextlib import suppress
from typing import NamedTuple

from msgspec import DecodeError, Raw
from msgspec.json import Decoder

from transom.wire.codec import mend

_value, _array = Decoder(Raw), Decoder(list[Raw])
_LINE = re.compile(rb"[^\n]*\n?")
_CONSTANT = re.compile(rb"-?(?:NaN|Infinity)")
_POSITION = re.compile(r"(?:JSON is malformed: )?(.*) \(byte (\d+)\)")
_SNIFFED = 4096
_OTHER_FORMATS = {
    b"\x1f\x8b": "it is packed with gzip. Unpack it first.",
    b"SQLite format": "it is a database. Export the chats as JSON.",
    b"%PDF": "it is a PDF. Export the chats as JSON.",
    b"<": "it is HTML or XML. In ChatGPT's export, the file to give is conversations.json.",
}


class Values(NamedTuple):
    """Those of an array, or those that follow each other, as in JSON Lines."""

    values: list[Raw]
    fault: str = ""
    """Why the file as a whole is not JSON. The values are then its sound lines."""
    damaged_lines: tuple[int, ...] = ()


def split(data: bytearray) -> Values:
    if data.startswith(codecs.BOM_UTF8):
        del data[: len(codecs.BOM_UTF8)]
    for start, what in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise ValueError(what)
    # Otherwise UTF-16 would be reported as bad JSON.
    codecs.utf_8_decode(data[:_SNIFFED], "strict", False)
    with suppress(DecodeError):
        return _whole(data)
    mended = mend(bytes(data))
    try:
        return _whole(mended)
    except DecodeError as error:
        return _by_line(mended, _explain(mended, error))


def _whole(data: bytes | bytearray) -> Values:
    values = _value.decode_lines(data)
    is_array = len(values) == 1 and memoryview(values[0])[0] == ord("[")
    return Values(_array.decode(values[0]) if is_array else values)


def _by_line(data: bytes, fault: str) -> Values:
    values, damaged, view = [], [], memoryview(data)
    for number, line in enumerate(_LINE.finditer(data), 1):
        try:
            values += _value.decode_lines(view[line.start() : line.end()])
        except DecodeError:
            damaged.append(number)
            # Only a session is worth reading in part, and its first line is whole.
            if not values:
                break
    return Values(values, fault, tuple(damaged))


def _explain(data: bytes, error: DecodeError) -> str:
    found = _POSITION.match(str(error))
    what, at = (found[1], int(found[2])) if found else ("the file ends too soon", len(data))
    if constant := _CONSTANT.match(data, at):
        return f"{constant[0].decode()} is not valid JSON. Write null, or a number."
    line, column = data.count(b"\n", 0, at) + 1, at - data.rfind(b"\n", 0, at)
    return f"line {line}, column {column} is not valid JSON: {what}."
