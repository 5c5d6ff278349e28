"""A back end for upstreams that do not speak the client's API. The litellm library translates each call."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from typing import Any

from transom.errors import Problem, invalid
from transom.upstream import litellm_library
from transom.upstream.backend import Body, Headers, Response
from transom.upstream.litellm_apis import APIS, CHAT, MESSAGES, Api, Json, encode, event
from transom.upstream.litellm_providers import Route, read_failure


class Translated:
    def __init__(
        self,
        model: str,
        api_base: str | None,
        api_key: str | None,
        options: Mapping[str, Any],
        timeout: float,
        chat_only: bool,
    ) -> None:
        self._route = Route(model, api_base, api_key, options, timeout, chat_only)

    async def send(self, method: str, path: str, headers: Headers, body: Body) -> Response:
        path = path.partition("?")[0]
        if method != "POST" or path not in APIS:
            problem = Problem(404, "not_found", f"A translated route does not serve {method} /v1{path}.")
            return Whole(404, (MESSAGES if path.startswith("/messages") else CHAT).error(problem))
        api = APIS[path]
        litellm = await asyncio.to_thread(litellm_library.load)
        arguments: Json = {}
        try:
            arguments = api.arguments(_parse(body)) | self._route.arguments(litellm, headers)
            answer = await getattr(litellm, api.function)(**arguments)
            if not arguments.get("stream"):
                return Whole(200, answer)
            return Stream(api, answer, arguments)
        except Exception as error:  # noqa: BLE001  litellm's errors have no common base
            problem = read_failure(error, arguments)
            return Whole(problem.status, api.error(problem))


def _parse(body: Body) -> Json:
    try:
        request = json.loads(b"".join(body))
    except ValueError:
        request = None
    if not isinstance(request, dict):
        raise invalid("The body must be a JSON object.")
    return request


class Whole:
    streamed = False

    def __init__(self, status: int, value: Any) -> None:
        self.status = status
        self.headers: Headers = [("content-type", "application/json")]
        self._body = encode(value)

    async def chunks(self) -> AsyncIterator[bytes]:
        yield self._body

    def close(self) -> None:
        pass


class Stream:
    streamed = True
    status = 200

    def __init__(self, api: Api, source: Any, arguments: Json) -> None:
        self.headers: Headers = [("content-type", "text/event-stream")]
        self._api, self._source, self._arguments = api, source, arguments

    async def chunks(self) -> AsyncIterator[bytes]:
        try:
            async for value in self._source:
                yield event(value)
            yield self._api.end
        except Exception as error:  # noqa: BLE001
            yield event(self._api.error_event(read_failure(error, self._arguments)))

    def close(self) -> None:
        self._closing = asyncio.ensure_future(self._source.aclose())
