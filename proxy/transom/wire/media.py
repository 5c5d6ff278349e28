"""What an image, a recording or a file costs in tokens, read from its own bytes. Nothing is fetched.

The figures are the same for every model and lean high; the usage that the upstream reports corrects them.
"""

import binascii
import re
import struct
import zlib
from collections.abc import Iterator
from math import ceil, sqrt
from typing import Literal

_UNKNOWN = {"image": 1_600, "audio": 1_000, "file": 3_000}

_LOW_DETAIL_TOKENS = 85
_TILE_TOKENS = 170
# From GPT-5.4 on, OpenAI bills 1.2 tokens for each square of 32 px. Only `original` can cost more than Claude does.
_ORIGINAL_MAX_SQUARES = 30_000
_TOKENS_PER_SQUARE = 1.2
_CLAUDE_MAX_TOKENS = 4_784
_CLAUDE_MAX_EDGE = 2_576

_PAGE_TOKENS = 2_000  # a page is billed as its text and as a picture
_PDF_BYTES_PER_PAGE = 50_000
_MAX_INFLATED_BYTES = 8 << 20
_TEXT_BYTES_PER_TOKEN = 4

_TOKENS_PER_SECOND = 32  # Gemini's rate; OpenAI's is about 10
_COMPRESSED_BYTES_PER_SECOND = 16_000
_MP3_KBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}

_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MAX_SEGMENTS = 1_000


class _Encoded:
    """Base64 text that is decoded only where it is read. What is missing or malformed reads as zeros."""

    def __init__(self, text: str, start: int) -> None:
        if "\n" in text[start : start + 200]:
            text, start = text[start:].replace("\r", "").replace("\n", ""), 0
        self._text, self._start = text, start
        self.size = (len(text) - start) * 3 // 4 - text[-2:].count("=")

    def read(self, offset: int, length: int) -> bytes:
        first, skip = divmod(offset, 3)
        begin = self._start + first * 4
        chunk = self._text[begin : begin + ceil((skip + length) / 3) * 4].encode("ascii", "ignore")
        try:
            decoded = binascii.a2b_base64(chunk.replace(b"-", b"+").replace(b"_", b"/") + b"==")
        except binascii.Error:
            decoded = b""
        return decoded[skip : skip + length].ljust(length, b"\0")

    def number(self, offset: int, length: int, order: Literal["big", "little"] = "big") -> int:
        return int.from_bytes(self.read(offset, length), order)


def media_tokens(kind: Literal["image", "audio", "file"], data: str | None, detail: str | None = None) -> int:
    """Tokens for one attachment. `data` is a data: URL, bare base64, any other URL, or None for a file id."""
    if kind == "image" and detail == "low":
        return _LOW_DETAIL_TOKENS
    if not data:
        return _UNKNOWN[kind]
    header = re.match(r"data:[^,]{0,500},", data, re.IGNORECASE)
    if header and not header[0].lower().endswith(";base64,"):
        return _text_tokens(len(data) - header.end()) if kind == "file" else _UNKNOWN[kind]
    if not header and ":" in data[:20]:
        return _UNKNOWN[kind]
    content = _Encoded(data, header.end() if header else 0)
    if header and header[0].lower().startswith("data:audio/"):
        kind = "audio"
    if kind == "image" and detail == "original":
        squares = min(_squares(*_dimensions(content), 1, 32), _ORIGINAL_MAX_SQUARES)
        return max(ceil(squares * _TOKENS_PER_SQUARE), _image_tokens(content)) or _UNKNOWN[kind]
    measure = {"image": _image_tokens, "audio": _audio_tokens, "file": _file_tokens}[kind]
    return max(measure(content), 0) or _UNKNOWN[kind]


def _image_tokens(image: _Encoded) -> int:
    width, height = _dimensions(image)
    if not width or not height:
        return 0
    long, short = max(width, height), min(width, height)
    scale = min(1, 2_048 / long, 768 / short)
    openai = _LOW_DETAIL_TOKENS + _TILE_TOKENS * _squares(long, short, scale, 512)
    scale = min(1, _CLAUDE_MAX_EDGE / long, 28 * sqrt(_CLAUDE_MAX_TOKENS / (long * short)))
    claude = min(_squares(long, short, scale, 28), _CLAUDE_MAX_TOKENS)
    return max(openai, claude)


def _squares(long: int, short: int, scale: float, side: int) -> int:
    return ceil(round(long * scale) / side) * ceil(max(round(short * scale), 1) / side)


def _dimensions(image: _Encoded) -> tuple[int, int]:
    head = image.read(0, 30)
    if head.startswith(b"\x89PNG"):
        return struct.unpack_from(">II", head, 16)
    if head.startswith(b"GIF8"):
        return struct.unpack_from("<HH", head, 6)
    if head.startswith(b"\xff\xd8"):
        return _jpeg_dimensions(image)
    match head[8:16]:
        case b"WEBPVP8 ":
            width, height = struct.unpack_from("<HH", head, 26)
            return width & 0x3FFF, height & 0x3FFF
        case b"WEBPVP8L":
            bits = image.number(21, 4, "little")
            return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        case b"WEBPVP8X":
            return image.number(24, 3, "little") + 1, image.number(27, 3, "little") + 1
    return 0, 0


def _jpeg_dimensions(image: _Encoded) -> tuple[int, int]:
    offset = 2
    for _ in range(_MAX_SEGMENTS):
        lead, marker, length, height, width = struct.unpack(">BBHxHH", image.read(offset, 9))
        if lead != 0xFF:
            break
        if marker in _JPEG_FRAMES:
            return width, height
        offset += 1 if marker == 0xFF else 2 + length
    return 0, 0


def _audio_tokens(audio: _Encoded) -> int:
    return ceil(_seconds(audio) * _TOKENS_PER_SECOND)


def _seconds(audio: _Encoded) -> float:
    head = audio.read(0, 256)
    if head[8:12] == b"WAVE" and (chunk := head.find(b"fmt ")) > 0:
        return audio.size / max(audio.number(chunk + 16, 4, "little"), 1_000)
    if head.startswith(b"fLaC") and (rate := audio.number(18, 3) >> 4):
        seconds = (audio.number(21, 5) & (1 << 36) - 1) / rate
        if 0 < seconds < audio.size:
            return seconds
    tag = 10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1])) if head.startswith(b"ID3") else 0
    frame = audio.read(tag, 3)
    is_mp3 = frame[0] == 0xFF and frame[1] & 0xE6 == 0xE2
    kbits = _MP3_KBITS[bool(frame[1] & 0x08)][frame[2] >> 4] if is_mp3 else 0
    return (audio.size - tag) / (kbits * 125 or _COMPRESSED_BYTES_PER_SECOND)


def _file_tokens(file: _Encoded) -> int:
    head = file.read(0, max(min(file.size, 1_024), 0))
    if head.lstrip().startswith(b"%PDF-"):
        return _PAGE_TOKENS * (_pages(file.read(0, file.size)) or ceil(file.size / _PDF_BYTES_PER_PAGE))
    if not re.search(rb"[\x00-\x08]", head):
        return _text_tokens(file.size)
    return _image_tokens(file)


def _text_tokens(size: int) -> int:
    return max(ceil(size / _TEXT_BYTES_PER_TOKEN), 1)


def _pages(pdf: bytes) -> int:
    return sum(len(re.findall(rb"/Type\s{0,8}/Page\b", part)) for part in (pdf, *_object_streams(pdf)))


def _object_streams(pdf: bytes) -> Iterator[bytes]:
    """Since PDF 1.5 the page objects may sit in compressed streams."""
    budget = _MAX_INFLATED_BYTES
    for part in pdf.split(b"/ObjStm", _MAX_SEGMENTS)[1:]:
        stream = part.partition(b"stream")[2].partition(b"endstream")[0].lstrip(b"\r\n")
        try:
            inflated = zlib.decompressobj().decompress(stream, budget)
        except zlib.error:
            continue
        yield inflated
        budget -= len(inflated)
        if not budget:
            return
