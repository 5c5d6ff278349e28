"""Waits for the handoff that Transom prepares after a reply, so that no test depends on when its ask arrives.

A door that can be watched has `mark()`, `reports(mark)`, which gives (conversation, prepares a handoff) for each
request since then, and `has_prepared(mark, conversation)`.
"""

import time

WATCHED = {}  # by URL


def until(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"{what} never came"
        time.sleep(0.002)
    return found


class Watch:
    """Made before a request is sent. It does nothing for a door that cannot be watched, or has been killed since."""

    def __init__(self, door):
        self._door = door if hasattr(door, "reports") else None
        self._mark, self._process = self._door and door.mark(), getattr(door, "process", None)

    def settle(self, headers, wait=True, seconds=600):
        """Returns whether a handoff is prepared after the reply that has these headers."""
        door, mark, conversation = self._door, self._mark, headers.get("x-transom-conversation")

        def reported():
            return [prepares for whose, prepares in door.reports(mark) if whose == conversation]

        if not (door and conversation):
            return False
        until(lambda: reported() or self._killed(), "the request's report")
        if (prepares := any(reported())) and wait:
            until(lambda: door.has_prepared(mark, conversation) or self._killed(), "the prepared handoff", seconds)
        return prepares

    def _killed(self):
        return self._process and self._process.poll() is not None
