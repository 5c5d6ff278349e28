"""How long a request asks its provider to keep it in the prompt cache."""

import re

from transom.wire.apis import MESSAGES
from transom.wire.request import Request

_MARKER_SECONDS = 300
_UNITS = {b"m": 60, b"h": 3600}
_SPAN = rb'"([1-9]\d{0,2})([mh])"'
# A text that only speaks of a marker does not match, since its quotes are escaped.
_MARKER_TTL = re.compile(rb'"cache_control"\s*:\s*\{[^{}]{0,200}?"ttl"\s*:\s*' + _SPAN)
_FIELD_TTL = re.compile(rb'"ttl"\s*:\s*' + _SPAN)
_RETENTION = re.compile(_SPAN)


def asked_lifetime(request: Request) -> int | None:
    """In seconds. It is 0 for a Messages request that marks no message, and None where the provider decides."""
    fields = request.fields
    if fields.get("cache_control", b"null") != b"null":
        return _seconds(_FIELD_TTL, fields["cache_control"]) or _MARKER_SECONDS
    newest = request.history.facts.marked.rfind(1, request.history.head)
    if newest >= 0:
        return _seconds(_MARKER_TTL, bytes(request.span(newest, newest + 1))) or _MARKER_SECONDS
    if request.api is MESSAGES:
        return 0
    return _seconds(_RETENTION, fields.get("prompt_cache_retention", b""))


def _seconds(pattern: re.Pattern[bytes], text: bytes) -> int | None:
    found = pattern.search(text)
    return int(found[1]) * _UNITS[found[2]] if found else None
