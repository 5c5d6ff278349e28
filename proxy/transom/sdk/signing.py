"""AWS's Signature Version 4 covers the body, so each call that Transom makes needs a signature of its own."""

import re
from collections.abc import Mapping

from transom.upstream.backend import Headers

_SIGNATURE = re.compile(r"AWS4-[\w-]+ Credential=([^/]+)/")
_SIGNING_HEADERS = ("authorization", "x-amz-content-sha256", "x-amz-date", "x-amz-security-token")


def signer_of(headers: Mapping[str, str]) -> str:
    """The id of the key that signed a request, which stays the same from one signature to the next. Empty if none."""
    signature = _SIGNATURE.match(headers.get("authorization", ""))
    return signature[1] if signature else ""


def unsigned(headers: Headers) -> Headers:
    return [header for header in headers if header[0] not in _SIGNING_HEADERS]
