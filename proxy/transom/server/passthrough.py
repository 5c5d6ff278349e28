"""The routes that are not a model API."""

import asyncio
import re
from contextlib import suppress

from transom.config.schema import DEFAULT_UPSTREAM
from transom.engine.caller import Caller
from transom.engine.downstream import Downstream
from transom.engine.passthrough import with_model
from transom.errors import Problem
from transom.server.guards import Client
from transom.server.paths import Address
from transom.upstream.backend import Target, fetch_json, key_headers
from transom.upstream.defaults import OPENAI, Provider, provider_for
from transom.upstream.http import Upload
from transom.upstream.router import Router
from transom.wire.codec import Json, as_object, as_text, objects
from transom.wire.reader import split_fields
from transom.wire.request import field_value, model_in

UNMANAGED_GENERATE = (
    "Ollama's /api/generate has no messages, so Transom passes it through, and Ollama cuts a prompt that is too long. "
    "Use /api/chat for a conversation."
)

_LIST_SECONDS = 10
_FORM_MODEL = re.compile(rb'(; name="model"\r\n(?:[^\r]{1,200}\r\n){0,4}\r\n)([^\r]{1,512})(?=\r\n)')


async def pass_other_route(
    router: Router, client: Client, caller: Caller, method: str, address: Address, body: bytes, downstream: Downstream
) -> None:
    path = address.path
    config, model = router.config, path.removeprefix("/models/") if path.startswith("/models/") else ""
    provider = provider_for(path, caller.headers)
    is_routed = config.upstreams or any(table.model or table.litellm for table in config.models.values())
    if method == "GET" and (model or path == "/models") and (is_routed or caller.checked_model):
        listing = await _merged_models(router, client, caller, provider)
        answer = next((entry for entry in listing["data"] if entry["id"] == model), None) if model else listing
        if answer is None:
            raise Problem(404, "model_not_found", "There is no such model for this key.", "model")
        return await downstream.answer(200, answer)
    is_json = "multipart" not in dict(caller.headers).get("content-type", "").lower()
    target, body = _aim(router, client, body, is_json, address.model)
    server, path = router.server(target.route.upstream, provider), address.escaped + caller.query
    if not target.server:
        response = await caller.traced(target.backend).send(method, path, caller.headers, [body])
    elif address.is_native:
        response = await caller.traced(server).call(method, server.native_url(path), caller.headers, [body])
    else:
        server = server.under(address.prefix, target.route.model) if address.prefix else server
        response = await caller.traced(server).send(method, path, caller.headers, [body])
    return await downstream.pass_on(response)


def is_upload(method: str, path: str) -> bool:
    """`ollama create` sends a model's weights, which are far too large to hold in memory."""
    return method == "POST" and path.startswith("/api/blobs/")


async def pass_upload(router: Router, caller: Caller, address: Address, body: Upload, downstream: Downstream) -> None:
    server = router.server(DEFAULT_UPSTREAM, OPENAI)
    url = server.native_url(address.escaped + caller.query)
    await downstream.pass_on(await caller.traced(server).call("POST", url, caller.headers, body))


def generating_model(address: Address, body: bytes) -> str:
    """The model that a request to Ollama's `/api/generate` has write something. With no prompt, it only loads it."""
    if address.is_native and address.path == "/api/generate":
        with suppress(Problem):
            fields = {name: bytes(raw) for name, raw in split_fields(body).items()}
            if field_value(fields, "prompt", str):
                return model_in(fields)
    return ""


def _aim(router: Router, client: Client, body: bytes, is_json: bool, deployment: str) -> tuple[Target, bytes]:
    """The upstream of the request's model, and the body with that model's name there."""
    fields = {}
    if is_json and body:
        with suppress(Problem):
            fields = {name: bytes(raw) for name, raw in split_fields(body).items()}
    # A body that is not JSON may name a second model where Transom cannot check it.
    model = client.check_models(fields, deployment if fields or not body else "") if body or deployment else ""
    model = deployment or model
    if not is_json and (named := _FORM_MODEL.search(body)):
        target = router.target(deployment or named[2].decode(errors="replace"))
        return target, b"".join((body[: named.end(1)], target.route.model.encode(), body[named.end(2) :]))
    target = router.target(model)
    if fields and (target.route.model != model_in(fields) or client.key.models is not None):
        body = with_model(body, target.route.model if model else "")
    return target, body


async def _merged_models(router: Router, client: Client, caller: Caller, provider: Provider) -> Json:
    """Each upstream's models that a request would be routed to, and the config's own names."""

    async def listed(name: str) -> list[Json] | Problem:
        # Only a request for one of its models may take the client's key to another upstream.
        withheld = () if name == DEFAULT_UPSTREAM else key_headers(router.config)
        headers = [header for header in caller.headers if header[0] not in withheld]
        try:
            asking = caller.traced(router.server(name, provider)).send("GET", "/models", headers, [])
            status, listing = await fetch_json(asking, _LIST_SECONDS)
        except (Problem, TimeoutError) as error:
            if isinstance(error, Problem) and error.code == "upstream_not_named":
                return error
            status, listing = 502, None
        if status in (401, 403) and name == DEFAULT_UPSTREAM:
            return Problem(status, "invalid_api_key", "The upstream refused the API key.")
        if listing is None:
            return Problem(502, "upstream_unavailable", f"The upstream '{name}' did not list its models.")
        entries = objects(as_object(listing).get("data"))
        return [entry for entry in entries if router.target(as_text(entry.get("id"))).route.upstream == name]

    lists = await asyncio.gather(*map(listed, router.config.listed_upstreams))
    models = {as_text(entry.get("id")): entry for entries in lists if isinstance(entries, list) for entry in entries}
    for name in router.config.models:
        if not set(name) & set("*?["):
            real = models.get(router.target(name).route.model, {"object": "model", "created": 0, "owned_by": "transom"})
            models.setdefault(name, {**real, "id": name})
    for problem in lists:
        if isinstance(problem, Problem) and (problem.status != 502 or not models):
            raise problem
    return {"object": "list", "data": [entry for name, entry in models.items() if client.may_use(name)]}
