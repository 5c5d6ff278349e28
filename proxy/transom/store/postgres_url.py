"""Hosting providers write their URLs for libpq, which has options that asyncpg would send to the server as settings."""

import logging
from functools import cache
from urllib.parse import unquote

from transom.store.database import StoreFailure

log = logging.getLogger("transom")

_TUNING = frozenset(
    {"connect_timeout", "tcp_user_timeout", "keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"}
    | {"fallback_application_name", "load_balance_hosts", "sslcompression", "sslsni", "pgbouncer"}
)
"""The store works as well without these. `pgbouncer` is Prisma's option, which poolers' URLs often have."""
_PROTECTIONS = ("channel_binding", "gssencmode")
"""asyncpg offers neither. Only the value `require` promises anything."""


@cache
def for_asyncpg(url: str) -> tuple[str, int]:
    """The URL without those options, and its `connect_timeout` or 0. The cache keeps a warning from being repeated."""
    address, _, query = url.partition("?")
    options = {}
    kept = []
    for part in filter(None, query.split("&")):
        name, _, value = part.partition("=")
        options[name] = unquote(value)
        if name not in _TUNING and name not in _PROTECTIONS:
            kept.append(part)
    for name in _PROTECTIONS:
        if options.get(name) == "require" and options.get("sslmode") != "verify-full":
            log.warning(
                "The store's URL has %s=require, which Transom cannot honour. "
                "To be sure of the server's identity, use sslmode=verify-full.",
                name,
            )
    try:
        seconds = max(0, int(options.get("connect_timeout", 0)))
    except ValueError:
        raise StoreFailure("its connect_timeout is not a whole number of seconds") from None
    return f"{address}?{'&'.join(kept)}" if kept else address, seconds
