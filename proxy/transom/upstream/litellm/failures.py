"""Finds the provider's own status and words under the layers in which litellm wraps an error."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from transom.config.schema import CREDENTIAL
from transom.errors import Problem
from transom.wire.messages.api import ERROR_TYPES

WRAPPING = re.compile(r"^((litellm\.\w+|\w+Error): |\w+Exception (- )?)+")


class StreamError(Exception):
    """An `error` event in a stream."""

    def __init__(self, event: Mapping[str, Any]) -> None:
        error = event.get("error") or event
        statuses = {kind: status for status, kind in ERROR_TYPES.items()}
        super().__init__(statuses.get(str(error.get("type")), 502), str(error.get("message")))


def read_failure(error: BaseException, arguments: Mapping[str, Any]) -> Problem:
    """`arguments` are the call's, whose keys are kept out of the message."""
    if isinstance(error, Problem):
        return error
    status, text = next(filter(None, map(_answer, _innermost_first(error))), (502, str(error)))
    code, message = _words(text)
    for name, value in (*arguments.items(), *os.environ.items()):
        if CREDENTIAL.search(name) and isinstance(value, str) and len(value) >= 8:
            message = message.replace(value, "[key]")
    return Problem(status if 400 <= status < 600 else 502, code, message)


def _innermost_first(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[0].__cause__ or chain[0].__context__) and cause not in chain:
        chain.insert(0, cause)
    return chain


def _answer(error: object) -> tuple[int, str] | None:
    match error:
        case TimeoutError():
            return 504, "The upstream did not answer in time."
        case OSError(filename=None):
            return 502, f"The connection to the upstream failed: {error}"
        case Problem(status=status, message=text) | Exception(args=(int(status), str(text))):
            return status, text
        case object(status_code=int(status), message=text):
            return status, str(text)
    return None


def _words(text: str) -> tuple[str, str]:
    """The code and the message of a JSON error body, else the text itself."""
    text = WRAPPING.sub("", text).partition("\nTraceback (most recent call last)")[0]
    try:
        body, _ = json.JSONDecoder().raw_decode(text)
    except ValueError:
        return "upstream_error", text
    match body.get("error", body) if isinstance(body, dict) else None:
        case {"message": str(message), "code": str(code)} | {"message": str(message), "type": str(code)}:
            return code, message
        case {"message": str(message)} | str(message):
            return "upstream_error", message
    return "upstream_error", text
