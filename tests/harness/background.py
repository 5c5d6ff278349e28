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
    """Made before a request is sent."""

    def __init__(self, door):
        self._door, self._mark = door, door.mark()

    def prepares(self, conversation):
        def reported():
            return [prepares for whose, prepares in self._door.reports(self._mark) if whose == conversation]

        return any(until(reported, "the request's report"))

    def wait(self, conversation):
        until(lambda: self._door.has_prepared(self._mark, conversation), "the prepared handoff")
