"""`transom status` itself. A status bar runs it several times a second, so it loads no typer, settings or asyncio."""

import os
from contextlib import closing, suppress
from pathlib import Path
from threading import Thread

import msgspec

from transom.overview.status import NOTHING_YET, status_line
from transom.store.database import VERSION, StoreFailure, why_unreadable
from transom.store.location import default_store
from transom.store.queries import Queries
from transom.store.readonly import ReadOnly, finished

_STDIN_SECONDS = 0.5
_MOST_STDIN_BYTES = 1024**2


def print_status(
    conversation: str = "", session: str = "", tenant: str = "", user: str = "", config: str = "", store: str = ""
) -> None:
    prefix = conversation.strip().lower()
    if not (session or prefix):
        session = _session_on_stdin()
    filters = {"prefix": prefix, "tenant": tenant, "user": user, "session": session}
    url = store or os.environ.get("TRANSOM_STORE", "")
    if "://" in url or (not url and (config or os.environ.get("TRANSOM_CONFIG"))):
        from transom.config.sources import load_settings

        settings = load_settings(Path(config) if config else None, {"store": store or None}, os.environ).config.store
        url = settings.url
        if "://" in url:
            from transom.cli.stored import with_store

            return print(with_store(settings, lambda tables: status_line(tables.queries, filters)))
    path = Path(os.path.expanduser(url or default_store()))
    return print(finished(_from_file(path, filters)))


async def _from_file(path: Path, filters: dict[str, str]) -> str:
    if not path.exists():
        return NOTHING_YET
    try:
        with closing(ReadOnly(path)) as reader:
            version = next((int(row[0]) for row in await reader.fetch(VERSION)), 0)
            if reason := why_unreadable(version):
                return f"Transom: the store {reason}"
            return await status_line(await Queries.of(reader.fetch), filters)
    except StoreFailure as error:
        # A status bar shows stdout, and only of a command that succeeds.
        return f"Transom: the store cannot be read ({error})"


def _session_on_stdin() -> str:
    """A status bar may leave its stdin open and send nothing."""
    if os.isatty(0):
        return ""
    data = bytearray()

    def read() -> None:
        with suppress(OSError):
            while len(data) < _MOST_STDIN_BYTES and (piece := os.read(0, 65536)):
                data.extend(piece)

    reader = Thread(target=read, daemon=True)
    reader.start()
    reader.join(_STDIN_SECONDS)
    with suppress(ValueError, RecursionError):
        session = msgspec.json.decode(bytes(data).decode("utf-8-sig"), type=dict[str, object]).get("session_id")
        return session if isinstance(session, str) else ""
    return ""
