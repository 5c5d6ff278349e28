"""Attachments count as providers bill them, never as their base64."""

import base64
import io
import struct
import wave
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transom.wire.media import media_tokens


def encoded(content):
    return base64.b64encode(content).decode()


def png(width, height):
    return b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height) + b"\x08\x02\0\0\0"


def gif(width, height):
    return b"GIF89a" + struct.pack("<HH", width, height) + bytes(3)


def jpeg(width, height):
    thumbnail = b"\xff\xc0" + struct.pack(">HBHH", 17, 8, 16, 16)
    exif = b"\xff\xe1" + struct.pack(">H", 60_002) + thumbnail.ljust(60_000, b"\0")
    return b"\xff\xd8" + exif + b"\xff\xff\xc2" + struct.pack(">HBHH", 17, 8, height, width)


def webp_lossy(width, height):
    return b"RIFF\0\0\0\0WEBPVP8 " + bytes(7) + b"\x9d\x01\x2a" + struct.pack("<HH", width, height)


def webp_lossless(width, height):
    return b"RIFF\0\0\0\0WEBPVP8L\0\0\0\0\x2f" + struct.pack("<I", width - 1 | height - 1 << 14)


def webp_extended(width, height):
    return b"RIFF\0\0\0\0WEBPVP8X" + bytes(8) + (width - 1).to_bytes(3, "little") + (height - 1).to_bytes(3, "little")


@pytest.mark.parametrize("image", [png, gif, jpeg, webp_lossy, webp_lossless, webp_extended])
def test_an_image_counts_by_its_dimensions(image):
    small, padded = image(1400, 840), image(1400, 840) + bytes(2_000_000)
    forms = [
        encoded(small),
        encoded(small).rstrip("="),
        base64.urlsafe_b64encode(small).decode(),
        base64.encodebytes(padded).decode(),
        f"data:image/png;base64,{encoded(padded)}",
    ]
    assert {media_tokens(kind, form) for form in forms for kind in ("image", "file")} == {50 * 30}


@pytest.mark.parametrize(
    ("width", "height", "tokens"),
    [(1, 1, 85 + 170), (600, 600, 85 + 4 * 170), (1120, 1120, 40 * 40), (8000, 8000, 4784), (2**31, 1, 85 + 4 * 170)],
)
def test_an_image_costs_the_more_of_tiles_and_patches(width, height, tokens):
    assert media_tokens("image", encoded(png(width, height))) == tokens


def test_original_detail_is_not_scaled_down():
    assert media_tokens("image", encoded(png(3200, 3200)), "original") == 12_000
    assert media_tokens("image", encoded(png(30_000, 30_000)), "original") == 36_000


def test_low_detail_has_a_fixed_price():
    assert media_tokens("image", encoded(png(4000, 4000)), "low") == 85


@pytest.mark.parametrize("kind", ["image", "audio", "file"])
def test_what_cannot_be_seen_gets_a_default(kind):
    assert media_tokens(kind, "https://example.com/" + "a" * 50_000) == media_tokens(kind, None) >= 1000


def test_an_unreadable_image_is_not_counted_as_text():
    assert media_tokens("image", "data:image/png;base64," + "A" * 2_000_000) == media_tokens("image", None)


def pdf(pages, compressed=False):
    objects = b"<< /Type /Pages >>" + b"<< /Type/Page /Parent 1 0 R >>" * pages
    if compressed:
        objects = b"<< /Type /ObjStm /Filter /FlateDecode >>\nstream\r\n" + zlib.compress(objects) + b"\nendstream"
    return encoded(b"%PDF-1.7\n" + objects + bytes(500_000))


def test_a_pdf_counts_by_its_pages():
    page = media_tokens("file", pdf(1))
    assert 1500 <= page <= 3000
    assert media_tokens("file", pdf(7)) == media_tokens("file", pdf(7, compressed=True)) == 7 * page


def test_a_text_file_counts_by_its_text():
    assert media_tokens("file", "data:text/plain;base64," + encoded(b"word" * 1000)) == 1000
    assert media_tokens("file", "data:text/plain," + "word" * 1000) == 1000


def wav(seconds, rate):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((2, 2, rate, 0, "NONE", ""))
        writer.writeframes(bytes(4 * rate * seconds))
    return file.getvalue()


@pytest.mark.parametrize(
    "recording",
    [
        wav(10, 8_000),
        wav(10, 44_100),
        b"\xff\xfb\x50\0".ljust(80_000, b"\0"),
        b"ID3\x04\0\0\0\x04\0\0" + bytes(65_536) + b"\xff\xf3\x40\0".ljust(40_000, b"\0"),
        b"fLaC" + bytes(14) + (16_000 << 44 | 160_000).to_bytes(8) + bytes(9_000),
    ],
    ids=["wav 8 kHz", "wav 44 kHz", "mp3 64 kbit", "tagged mp3 32 kbit", "flac"],
)
def test_ten_seconds_of_audio_cost_the_same_in_any_format(recording):
    assert media_tokens("audio", encoded(recording)) == pytest.approx(320, abs=1)


HEADS = [b"", b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF0000WEBPVP8X", b"RIFF0000WAVEfmt ", b"fLaC", b"ID3"]
DAMAGED = st.builds(bytes.__add__, st.sampled_from([*HEADS, b"%PDF-/ObjStm stream"]), st.binary()).map(encoded)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    st.sampled_from(["image", "audio", "file"]), st.sampled_from(["", "data:", "data:;base64,"]), DAMAGED | st.text()
)
def test_garbage_gets_a_modest_figure(kind, prefix, data):
    assert 0 < media_tokens(kind, prefix + data) < 10_000
