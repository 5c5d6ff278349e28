"""Saying that a request went past Transom: a header on each reply, and one warning for each cause."""

import logging

from transom.wire.request import Request

log = logging.getLogger("transom")

HEADER = "x-transom-unmanaged"
_INCOMPLETE = "It names no model, or has no history."


class Unmanaged:
    def __init__(self) -> None:
        self._warned_of: set[str] = set()

    def announce(self, cause: str) -> tuple[str, str]:
        """Returns the header for the reply. A cause is a fixed sentence, so it is safe there and there are few."""
        if cause not in self._warned_of:
            self._warned_of.add(cause)
            log.warning("A request was not managed. %s", cause)
        return HEADER, cause


def why_no_model_call(request: Request) -> str:
    """Empty if the body has nothing of a model call, as on another route that shares the end of its path."""
    return _INCOMPLETE if request.params.model or request.api.history_field in request.fields else ""
