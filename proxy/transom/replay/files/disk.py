"""A file's bytes, unpacked within a limit."""

import io
import re
import sys
import zlib
from pathlib import Path
from typing import IO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_BYTES = 1024**3

_CHUNK = 1024**2
_CONVERSATIONS = re.compile(r"(?:^|[/\\])conversations(?:-\d+)?\.json\Z", re.IGNORECASE)
_ZIP, _ZSTD = b"PK", b"\x28\xb5\x2f\xfd"
_CODEX_FOLDERS = ("sessions", "archived_sessions")


def contents(file: Path) -> dict[str, bytearray]:
    """By their names in a zip. Anything else has one, with no name."""
    with file.open("rb") as stream:
        start = stream.peek(4)
        try:
            if start.startswith(_ZIP):
                return _unzipped(stream if stream.seekable() else io.BytesIO(_read(stream)))
            if start.startswith(_ZSTD):
                return {"": _read(zstd.ZstdFile(stream))}
        except (BadZipFile, EOFError, NotImplementedError, zlib.error, zstd.ZstdError) as error:
            raise ValueError(f"the archive is damaged or incomplete ({error}). Copy or download it again.") from None
        _check(file.stat().st_size)
        return {"": _read(stream)}


def rollouts_near(file: Path) -> list[Path]:
    """Codex's files in the same folder, and in the same Codex home."""
    file = file.resolve()
    homes = [folder.parent for folder in file.parents[:4] if folder.name in _CODEX_FOLDERS]
    others = (one for home in homes[:1] for name in _CODEX_FOLDERS for one in (home / name).rglob("rollout-*.jsonl*"))
    return sorted({*file.parent.glob("rollout-*.jsonl*"), *others}, key=lambda one: one.name)


def _unzipped(stream: IO[bytes]) -> dict[str, bytearray]:
    """Pictures and recordings, which are most of an export, are never unpacked."""
    with ZipFile(stream) as archive:
        members = [member for member in archive.infolist() if _CONVERSATIONS.search(member.filename)]
        if not members:
            raise ValueError("the zip has no conversations.json. Unpack it, and give the file or the zip inside.")
        # Unpacking stops at the size that a member declares. Only with these two methods does it go a piece at a time.
        _check(sum(member.file_size for member in members))
        if any(member.flag_bits & 1 or member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for member in members):
            raise ValueError("the zip has a password, or a method other than deflate. Unpack it first.")
        return {one.filename: _read(archive.open(one)) for one in sorted(members, key=lambda one: one.filename)}


def _read(stream: IO[bytes] | io.BufferedIOBase) -> bytearray:
    data = bytearray()
    while chunk := stream.read(_CHUNK):
        data += chunk
        _check(len(data))
    return data


def _check(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it holds more than {MAX_BYTES:,} bytes of JSON, which is the limit.")
