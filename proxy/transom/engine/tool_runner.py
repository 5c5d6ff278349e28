"""Anthropic's tool runner leaves its history to the provider in a `thread`, although it also holds that history itself.

Transom manages the request that would create the thread, which has the whole history, and does not create it. It tells
the request that would continue the thread that there is none. The runner then sends the whole history again, and after
the second time it stops asking for a thread.
"""

from typing import Any

from transom.engine.caller import Caller
from transom.wire.apis import MESSAGES
from transom.wire.codec import as_object, as_text
from transom.wire.reader import split_fields
from transom.wire.request import Request, join_fields

ASKED_AGAIN = "The tool runner sent only its new messages, and was asked for its whole history."
NO_SUCH_THREAD = {
    "type": "error",
    "error": {
        "type": "not_found_error",
        "message": "Transom creates no threads. Send the whole history.",
        "details": {"error_code": "thread_not_found"},
    },
}


def thread_wanted(request: Request, caller: Caller) -> str:
    """It is `create` or `continue`. It is empty for any other client, which may not hold the history."""
    if request.api is not MESSAGES or "thread" not in request.fields:
        return ""
    if "BetaToolRunner" not in dict(caller.headers).get("x-stainless-helper", ""):
        return ""
    return as_text(as_object(request.value("thread", Any)).get("type"))


def without_thread(request: Request) -> bytes:
    fields = split_fields(bytes(request.body))
    return join_fields({name: bytes(raw) for name, raw in fields.items() if name != "thread"})
