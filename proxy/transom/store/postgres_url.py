"""Hosting providers write their URLs for libpq, which has options that asyncpg would send to the server as settings."""

import os
from typing import NamedTuple
from urllib.parse import unquote

from transom.store.database import StoreFailure

_TUNING = frozenset(
    {"connect_timeout", "tcp_user_timeout", "keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"}
    | {"fallback_application_name", "load_balance_hosts", "sslcompression", "sslsni", "pgbouncer"}
)
"""The store works as well without these. `pgbouncer` is Prisma's option, which poolers' URLs often have."""
_PROTECTIONS = ("channel_binding", "gssencmode")
"""asyncpg offers neither. Both keep out a server that poses as the real one, and so does a check of its certificate."""
_DEFAULT_ROOTS = "~/.postgresql/root.crt"


class Connecting(NamedTuple):
    url: str
    seconds: int
    """The URL's `connect_timeout`, or 0."""
    ssl: bool | None
    """True makes asyncpg check the server against the system's certificates. None leaves TLS to the URL."""


def for_asyncpg(url: str) -> Connecting:
    address, _, query = url.partition("?")
    options = dict(part.partition("=")[::2] for part in query.split("&") if part)
    try:
        seconds = max(0, int(unquote(options.get("connect_timeout", "0"))))
    except ValueError:
        raise StoreFailure("its connect_timeout is not a whole number of seconds") from None
    roots = options.get("sslrootcert") or os.environ.get("PGSSLROOTCERT")
    if roots == "system" or any(options.get(name) == "require" for name in _PROTECTIONS):
        options["sslmode"] = "verify-full"
    has_own_roots = roots != "system" if roots else os.path.exists(os.path.expanduser(_DEFAULT_ROOTS))
    uses_system_roots = options.get("sslmode") == "verify-full" and not has_own_roots
    kept = [f"{name}={value}" for name, value in options.items() if name not in _TUNING and name not in _PROTECTIONS]
    return Connecting(f"{address}?{'&'.join(kept)}" if kept else address, seconds, uses_system_roots or None)
