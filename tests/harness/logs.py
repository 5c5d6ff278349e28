"""What a log must not hold."""

import re

_TRACEBACK = re.compile(r'Traceback \(most recent call last\)|"traceback":')


def check_no_traceback(logged):
    """Neither Python's own form, nor the field of the server's JSON lines."""
    found = _TRACEBACK.search(logged)
    assert not found, f"a traceback was logged:\n{logged[max(0, found.start() - 300) :][:4000]}"
