"""The two ways in which Transom itself says no."""


class Problem(Exception):
    """A request that cannot be served. The client gets it in its API's error shape."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param


class SetupError(Exception):
    """A command cannot start. The message names the cause and the fix."""


def invalid(message: str, param: str | None = None) -> Problem:
    return Problem(400, "invalid_request", message, param)
