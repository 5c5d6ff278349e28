"""Requests whose history Transom cannot read. They are passed through, and the upstream decides."""

from array import array

import msgspec

from transom.errors import Problem
from transom.history.history import HistoryFacts
from transom.lru import Lru
from transom.wire.api import Api
from transom.wire.codec import decode
from transom.wire.reader import MAX_FIELDS
from transom.wire.request import Parsed, Request
from transom.wire.rope import Rope

_object = msgspec.json.Decoder(dict[str, msgspec.Raw])


def unread_request(api: Api, body: Rope, problem: Problem) -> Request:
    """It has an empty history, and what fields can be told apart. Raises `problem` if that is of a limit on size."""
    if problem.status == 413:
        raise problem
    try:
        fields: dict[str, msgspec.Raw] = decode(bytes(body), _object)
    except (ValueError, RecursionError):
        fields = {}
    if len(fields) > MAX_FIELDS:
        raise problem
    kept = {name: b"" if name == api.history_field else bytes(raw) for name, raw in fields.items()}
    request = Request(api, Parsed(body, {}, array("Q"), array("Q"), HistoryFacts()), kept, {}, Lru(0))
    request.unread = problem
    return request
