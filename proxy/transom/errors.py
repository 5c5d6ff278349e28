"""The ways in which Transom itself says no."""

from collections.abc import Iterator
from contextlib import contextmanager


class Problem(Exception):
    """A request that cannot be served. The client gets it in its API's error shape."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param


class EmptyAnswer(Problem):
    """A 200 with no reply in it, which is how some servers refuse a request that is too large."""

    def __init__(self) -> None:
        super().__init__(502, "bad_upstream_response", "The upstream's answer is empty.")


class OutOfMemory(Problem):
    def __init__(self) -> None:
        super().__init__(503, "out_of_memory", "Transom is out of memory. Try again shortly.")


class HostError(Problem):
    """Carries an exception of the host's own app or HTTP client through the engine. The door raises its cause again."""

    def __init__(self) -> None:
        super().__init__(502, "upstream_unavailable", "The call of the model failed.")


class SetupError(ValueError):
    """A command or an engine cannot start. The message names the cause and the fix."""


@contextmanager
def host_errors() -> Iterator[None]:
    try:
        yield
    except HostError as carrier:
        error = carrier.__cause__ or carrier
        raise error from error.__cause__


def invalid(message: str, param: str | None = None) -> Problem:
    return Problem(400, "invalid_request", message, param)
