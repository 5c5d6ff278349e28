"""Requests that Transom does not manage."""

import asyncio
import re
from contextlib import suppress

from transom.config.schema import DEFAULT_UPSTREAM, Config
from transom.engine.caller import Caller
from transom.errors import Problem
from transom.upstream.backend import Backend, Response, read_body
from transom.upstream.http import KEY_HEADERS
from transom.upstream.pool import Pool, Target
from transom.web.guards import Client
from transom.web.outgoing import Outgoing, relayed
from transom.wire.codec import Json, as_object, as_text, decode, encode, objects
from transom.wire.reader import split_fields
from transom.wire.request import join_fields

_LIST_SECONDS = 10
_FORM_MODEL = re.compile(rb'(; name="model"\r\n(?:[^\r]{1,200}\r\n){0,4}\r\n)([^\r]{1,512})(?=\r\n)')


async def relay(backend: Backend, method: str, path: str, caller: Caller, body: bytes, outgoing: Outgoing) -> None:
    await pass_on(await backend.send(method, path + caller.query, caller.headers, [body]), outgoing)


async def pass_on(response: Response, outgoing: Outgoing) -> None:
    await pass_body(response, outgoing, None)
    await outgoing.end(response.status, b"", response.streamed)


async def pass_body(response: Response, outgoing: Outgoing, tape: list[bytes] | None) -> None:
    try:
        outgoing.headers = lambda: relayed(response.headers)
        await outgoing.start(response.status, response.streamed)
        async for chunk in response.chunks():
            if tape is not None:
                tape.append(chunk)
            await outgoing.send(chunk)
    finally:
        response.close()


def aim(pool: Pool, client: Client, body: bytes, is_json: bool) -> tuple[Target, bytes]:
    """The upstream of the body's model, and the body with that model's name there."""
    fields = {}
    if is_json and body:
        with suppress(Problem):
            fields = {name: bytes(raw) for name, raw in split_fields(body).items()}
    model = client.check_models(fields) if body else ""
    if not is_json and (named := _FORM_MODEL.search(body)):
        target = pool.target(named[2].decode(errors="replace"))
        return target, b"".join((body[: named.end(1)], target.route.model.encode(), body[named.end(2) :]))
    target = pool.target(model)
    if model and target.route.model != model:
        fields["model"] = encode(target.route.model)
    # For a key with a list of models, writing the fields again leaves only the `model` that was checked.
    if fields and (target.route.model != model or client.key.models is not None):
        body = join_fields(fields)
    return target, body


async def merged_models(config: Config, pool: Pool, client: Client, caller: Caller) -> Json:
    """Each upstream's models that a request would be routed to, and the config's own names."""

    async def listed(name: str) -> list[Json] | Problem:
        # Only a request for one of its models may take the client's key to another upstream.
        headers = [header for header in caller.headers if name == DEFAULT_UPSTREAM or header[0] not in KEY_HEADERS]
        try:
            async with asyncio.timeout(_LIST_SECONDS):
                response = await pool.servers[name].send("GET", "/models", headers, [])
                try:
                    if response.status in (401, 403) and name == DEFAULT_UPSTREAM:
                        return Problem(response.status, "invalid_api_key", "The upstream refused the API key.")
                    entries = objects(as_object(decode(await read_body(response))).get("data"))
                finally:
                    response.close()
        except (Problem, TimeoutError, ValueError, RecursionError):
            return Problem(502, "upstream_unavailable", f"The upstream '{name}' did not list its models.")
        return [entry for entry in entries if pool.target(as_text(entry.get("id"))).route.upstream == name]

    lists = await asyncio.gather(*map(listed, config.listed_upstreams))
    models = {as_text(entry.get("id")): entry for entries in lists if isinstance(entries, list) for entry in entries}
    for name in config.models:
        if not set(name) & set("*?["):
            real = models.get(pool.target(name).route.model, {"object": "model", "created": 0, "owned_by": "transom"})
            models.setdefault(name, {**real, "id": name})
    for problem in lists:
        if isinstance(problem, Problem) and (problem.status != 502 or not models):
            raise problem
    return {"object": "list", "data": [entry for name, entry in models.items() if client.may_use(name)]}
