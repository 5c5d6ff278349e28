"""The app inside the middleware, as an upstream."""

import asyncio
import logging
from collections.abc import Callable
from urllib.parse import quote, unquote

from starlette.types import ASGIApp, Message, Scope

from transom.asgi.piped import Piped
from transom.upstream.backend import Body, Headers, merged

log = logging.getLogger("transom")

Task = asyncio.Future[object]

_ORIGIN = "asgi://app"


class Detached:
    """Holds the app's work that no request waits for, such as a handoff or embeddings, until it has ended."""

    def __init__(self) -> None:
        self._tasks: set[Task] = set()

    def keep(self, task: Task) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._ended)

    def _ended(self, task: Task) -> None:
        self._tasks.discard(task)
        if error := None if task.cancelled() else task.exception():
            log.error("The app raised an exception in a call that Transom made by itself.", exc_info=error)


class Inner:
    """Each call is a request of its own, with the client's connection and credentials. `keep` gets the app's task."""

    def __init__(
        self, app: ASGIApp, scope: Scope, prefix: str, headers: Headers, linger: float, keep: Callable[[Task], None]
    ) -> None:
        self.base_url = _ORIGIN + quote(prefix)
        self._app = app
        self._scope = scope
        self._headers = headers
        self._linger = linger
        self._keep = keep

    async def send(self, method: str, path: str, headers: Headers, body: Body) -> Piped:
        response = self._open(method, self.base_url + path, headers, body)
        self._keep(response.task)
        return await response.opened()

    async def call(self, method: str, url: str, headers: Headers, body: Body) -> Piped:
        return await self._open(method, url, merged(self._headers, headers), body).opened()

    def _open(self, method: str, url: str, headers: Headers, body: Body) -> Piped:
        path, _, query = url.removeprefix(_ORIGIN).partition("?")
        data = b"".join(body)
        unread: list[Message] = [{"type": "http.request", "body": data, "more_body": False}]
        scope = {
            **self._scope,
            "method": method,
            "path": unquote(path),
            "raw_path": path.encode(),
            "query_string": query.encode("latin-1"),
            "headers": [
                (name.encode(), value.encode()) for name, value in (*headers, ("content-length", str(len(data))))
            ],
            "state": dict(self._scope.get("state", {})),
            "extensions": {name: value for name, value in self._scope.get("extensions", {}).items() if name == "tls"},
        }

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await response.finished.wait()
            return {"type": "http.disconnect"}

        response = Piped(lambda send: self._app(scope, receive, send), self._linger)
        return response
