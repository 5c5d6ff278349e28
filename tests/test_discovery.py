"""A model's window is found from the server's own word, else from LiteLLM's table."""

import subprocess
import sys

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from transom.upstream.discovery import LocalServer, discover
from transom.upstream.table import listed_window, litellm_file
from transom.wire.api import Loading


async def ask(routes, model, loading=None):
    """Discover on a local server. `routes` maps "METHOD /path" to a reply, or to a function of the request's JSON."""
    seen = []

    async def answer(request):
        seen.append(route := f"{request.method} {request.raw_path}")
        reply = routes.get(route)
        if callable(reply):
            reply = reply(await request.json() if request.can_read_body else None)
        return web.json_response(reply, status=404 if reply is None else 200)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    async with TestServer(app) as server, aiohttp.ClientSession() as session:

        async def fetch(method, url, body):
            async with session.request(method, url, data=body) as response:
                return await response.json() if response.status == 200 else None

        return await discover(fetch, str(server.make_url("/v1")), model, loading), seen


def listing(*entries):
    return {"GET /v1/models": {"object": "list", "data": list(entries)}}


@pytest.mark.parametrize(
    ("entries", "model"),
    [
        ([{"id": "a.gguf", "owned_by": "llamacpp", "meta": {"n_ctx": 6000, "n_ctx_train": 8192}}], "any name"),
        ([{"id": "a", "max_model_len": 9000}, {"id": "b", "owned_by": "vllm", "max_model_len": 6000}], "b"),
        ([{"id": "a", "max_model_len": 6000}, {"id": "lora", "parent": "a", "max_model_len": None}], "lora"),
        ([{"id": "a", "owned_by": "sglang", "max_model_len": 6000}], "default"),
        ([{"id": "x/a", "context_length": 9000}, {"id": "x/a:free", "context_length": 6000}], "x/a:free"),
        ([{"id": "x/a", "context_length": 6000}], "x/a:nitro"),
        ([{"id": "a", "context_window": 6000}], "a"),
        ([{"id": "a", "max_context_length": 9000, "loaded_context_length": 6000}], "a"),
        ([{"id": "a-2508", "aliases": ["a-latest"], "max_context_length": 6000}], "a-latest"),
        ([{"id": "a", "type": "model", "max_input_tokens": 6000, "max_tokens": 1000}], "a"),
    ],
)
async def test_a_window_in_the_model_list_takes_one_request(entries, model):
    found, seen = await ask(listing(*entries), model)
    assert (found.tokens, found.provisional, found.truncates) == (6000, False, False)
    assert seen == ["GET /v1/models"]


async def test_another_models_window_is_not_taken():
    found, _ = await ask(listing({"id": "a", "owned_by": "vllm", "max_model_len": 6000}), "b")
    assert found is None


async def test_openai_gets_no_probe():
    old = {"id": "gpt-3.5-turbo", "owned_by": "openai", "created": 1677610602}
    assert await ask(listing(old, {"id": "gpt-4o", "owned_by": "system"}), "gpt-4o") == (None, ["GET /v1/models"])


async def test_an_unknown_hosted_api_gets_no_probe():
    seen = []

    async def fetch(method, url, body):
        seen.append(url)
        return {"data": [{"id": "a", "owned_by": "maker"}]}

    assert await discover(fetch, "https://api.example/v1", "a") is None
    assert seen == ["https://api.example/v1/models"]


async def test_an_unknown_local_server_is_only_read():
    found, seen = await ask(listing({"id": "a", "owned_by": "me"}), "a")
    assert found is None
    assert all(route.startswith("GET ") for route in seen)


@pytest.mark.parametrize("owner", ["llamacpp", "a fork"])
async def test_llama_cpp_props_beat_the_trained_size(owner):
    routes = listing({"id": "a.gguf", "owned_by": owner, "meta": {"n_ctx_train": 8192}})
    found, _ = await ask(routes | {"GET /props": {"default_generation_settings": {"n_ctx": 2048}}}, "any")
    assert found.tokens == 2048


async def test_a_llama_cpp_router_is_asked_about_the_model():
    routes = listing({"id": "x/a&b", "owned_by": "llamacpp", "status": {"value": "unloaded"}}) | {
        "GET /props": {"default_generation_settings": {"n_ctx": 0}},
        "GET /props?model=x/a%26b": {"default_generation_settings": {"n_ctx": 3072}},
    }
    assert (await ask(routes, "x/a&b"))[0].tokens == 3072
    assert (await ask(routes, "other"))[0] is None


def ollama(name="Qwen3:latest", owner="library", running=(), loads=True, runs_as=None, parameters="", trained=40960):
    details = {"parameter_size": "8.2B"}
    running = list(running)

    def load(body):
        assert not body.get("prompt") and "options" not in body
        running[:] = [row for row in running if row["name"] != name]
        running.append({"name": runs_as or name, "details": details, "context_length": 32768})
        return {"done_reason": "load"}

    facts = {"general.architecture": "qwen3", "qwen3.context_length": trained}
    return listing({"id": name, "owned_by": owner}) | {
        "GET /api/ps": lambda _: {"models": running},
        "POST /api/generate": load if loads else None,
        "POST /api/show": {"parameters": parameters, "details": details, "model_info": facts},
    }


EMBEDDER = {"name": "embed:latest", "details": {"parameter_size": "137M"}, "context_length": 512}


@pytest.mark.parametrize(
    ("server", "model"),
    [
        ({}, "qwen3"),
        ({"name": "hf.co/maker/Qwen3:Q4", "owner": "maker"}, "hf.co/maker/Qwen3:Q4"),
        ({"running": [{"name": "Qwen3:latest", "context_length": 40000}]}, "qwen3:latest"),
        ({"runs_as": "original:latest", "running": [EMBEDDER]}, "qwen3"),
    ],
    ids=["not loaded", "namespace", "loaded larger by another client", "a copy"],
)
async def test_ollama_tells_the_size_that_requests_will_get(server, model):
    found, _ = await ask(ollama(**server), model)
    assert (found.tokens, found.provisional, found.truncates) == (32768, False, True)


@pytest.mark.parametrize(
    ("server", "tokens"),
    [
        ({}, 4096),
        ({"trained": 2048}, 2048),
        ({"parameters": 'stop      "x"\nnum_ctx       16384'}, 16384),
        ({"parameters": "num_ctx       999999"}, 40960),
    ],
)
async def test_ollama_that_does_not_load_gives_a_safe_figure_for_now(server, tokens):
    found, _ = await ask(ollama(loads=False, running=[EMBEDDER], **server), "qwen3")
    assert (found.tokens, found.provisional, found.truncates) == (tokens, True, True)


async def test_an_ollama_cloud_model_has_its_full_window():
    found, seen = await ask(ollama("qwen3:480b-cloud"), "qwen3:480b-cloud")
    assert found.tokens == 40960
    assert "POST /api/generate" not in seen


async def test_so_has_a_model_that_is_made_from_one():
    shown = {"remote_host": "https://cloud.test", "model_info": {"general.architecture": "a", "a.context_length": 9000}}
    found, seen = await ask(ollama("mine:latest", loads=False) | {"POST /api/show": shown}, "mine")
    assert (found.tokens, found.provisional) == (9000, False)
    assert "POST /api/generate" not in seen


@pytest.mark.parametrize(("num_ctx", "tokens"), [(2048, 2048), (10**6, 40960)])
async def test_a_requests_num_ctx_is_the_window_and_loads_nothing(num_ctx, tokens):
    found, seen = await ask(ollama(), "qwen3", Loading(num_ctx, {"options": {"num_ctx": num_ctx}}))
    assert (found.tokens, found.provisional, found.server) == (tokens, False, LocalServer.OLLAMA)
    assert seen == ["POST /api/show"]


async def test_a_server_that_only_speaks_ollamas_chat_is_asked_like_any_other():
    found, _ = await ask(listing({"id": "a", "context_length": 6000}), "a", Loading(None, {}))
    assert (found.tokens, found.server) == (6000, None)


@pytest.mark.parametrize("loading", [None, Loading(None, {}), Loading(2048, {})])
@pytest.mark.parametrize(
    ("shown", "parameters", "system"),
    [
        ({"model_info": {"general.parameter_count": 8_190_735_360}, "system": "Be a cat."}, 8_190_735_360, "Be a cat."),
        ({"details": {"parameter_size": "134.52M"}}, 134_520_000, ""),
        ({"details": {"parameter_size": ""}, "system": 7}, None, ""),
    ],
)
async def test_ollama_tells_the_models_size_and_system_prompt(loading, shown, parameters, system):
    found, _ = await ask(ollama() | {"POST /api/show": shown}, "qwen3", loading)
    assert (found.server, found.parameters, found.system) == (LocalServer.OLLAMA, parameters, system)


@pytest.mark.parametrize("meta", [{"n_ctx": 2048}, {}], ids=["in its list", "in its props"])
async def test_llama_cpp_tells_the_models_size(meta):
    routes = listing({"id": "a.gguf", "owned_by": "llamacpp", "meta": {"n_params": 134_515_008, **meta}})
    found, _ = await ask(routes | {"GET /props": {"default_generation_settings": {"n_ctx": 2048}}}, "any")
    assert (found.server, found.parameters, found.system) == (LocalServer.LLAMA_CPP, 134_515_008, "")


async def test_another_server_is_not_taken_for_a_local_one():
    found, _ = await ask(listing({"id": "a-8b", "owned_by": "vllm", "max_model_len": 6000}), "a-8b")
    assert (found.server, found.parameters) == (None, None)


def lm_studio(loaded, just_in_time=True):
    row = {"id": "a", "type": "llm", "state": "not-loaded", "max_context_length": 131072}
    embedder = {"id": "e", "type": "embeddings", "state": "loaded", "loaded_context_length": 512}

    def load(_):
        row.update(state="loaded", loaded_context_length=8192)
        return {"choices": []}

    if loaded:
        load(None)
    return listing({"id": "a", "owned_by": "organization_owner"}) | {
        "GET /api/v0/models": {"data": [row, embedder]},
        "POST /v1/chat/completions": load if just_in_time else None,
    }


async def test_lm_studio_tells_the_loaded_size():
    found, seen = await ask(lm_studio(loaded=True), "a")
    assert (found.tokens, found.provisional, found.truncates) == (8192, False, True)
    assert seen == ["GET /v1/models", "GET /api/v0/models", "GET /api/v1/models"]
    assert (await ask(lm_studio(loaded=True), "unlisted"))[0] == found
    assert (await ask(lm_studio(loaded=False), "a"))[0] == found


@pytest.mark.parametrize(
    ("size", "parameters"),
    [("270M", 270 * 10**6), ("1.7B", 1700 * 10**6), ("26B-A4B", 26 * 10**9), ("8x7B", 56 * 10**9), (None, None)],
)
async def test_lm_studio_tells_the_size_of_the_model_that_answers(size, parameters):
    models = [{"key": "other", "params_string": "1M"}, {"key": "a", "params_string": size}]
    for name in ("a", "unlisted"):
        found, _ = await ask(lm_studio(loaded=True) | {"GET /api/v1/models": {"models": models}}, name)
        assert (found.server, found.parameters) == (LocalServer.LM_STUDIO, parameters)


async def test_lm_studios_documented_field_is_read_where_the_other_is_missing():
    instance = {"id": "a", "config": {"context_length": 6000}}
    routes = {
        **listing({"id": "a", "owned_by": "organization_owner"}),
        "GET /api/v0/models": {"data": [{"id": "a", "state": "loaded", "max_context_length": 32768}]},
        "GET /api/v1/models": {"models": [{"key": "a", "loaded_instances": [instance], "max_context_length": 32768}]},
    }
    found, _ = await ask(routes, "a")
    assert (found.tokens, found.provisional) == (6000, False)


async def test_lm_studio_that_does_not_load_gives_a_safe_figure_for_now():
    found, _ = await ask(lm_studio(loaded=False, just_in_time=False), "a")
    assert (found.tokens, found.provisional) == (4096, True)


async def test_a_litellm_group_has_its_smallest_deployments_window():
    sizes = [("a", 9000), ("a", 6000), ("a", None), ("b", 1000)]
    rows = [{"model_name": name, "model_info": {"max_input_tokens": size}} for name, size in sizes]
    routes = listing({"id": "a", "owned_by": "openai", "created": 1677610602}) | {"GET /model/info": {"data": rows}}
    found, seen = await ask(routes, "a")
    assert (found.tokens, len(seen)) == (6000, 2)


async def test_an_anthropic_alias_is_looked_up():
    entry = {"id": "a-20260101", "type": "model", "max_input_tokens": 200000}
    found, _ = await ask(listing(entry) | {"GET /v1/models/a": entry}, "a")
    assert found.tokens == 200000


@pytest.mark.parametrize("odd", [None, "text", 7, [], {"data": [None, 1]}, {"models": 1, "data": {}}])
async def test_odd_answers_give_no_window(odd):
    assert (await ask({"GET /v1/models": odd}, "a"))[0] is None
    others = dict.fromkeys(["GET /props", "GET /api/ps", "GET /api/v0/models", "GET /model/info"], odd)
    entry = {"id": "a", "meta": odd, "max_model_len": True, "context_length": -1, "aliases": odd, "owned_by": odd}
    assert (await ask(listing(entry) | others, "a\ud83d"))[0] is None
    assert (await ask(listing(entry) | others, "a"))[0] is None


@pytest.mark.parametrize(
    ("model", "provider", "tokens"),
    [
        ("gpt-4o", "openai", 128_000),
        ("OpenAI/GPT-4o", "openai", 128_000),
        ("gpt-4o-2031-01-01", "openai", 128_000),
        ("ft:gpt-4o-mini-2024-07-18:acme::x1", "openai", 128_000),
        ("gpt-4", "openai", 8_192),
        ("github_copilot/gpt-4o", "github_copilot", 64_000),
        ("anthropic/claude-haiku-4-5", "anthropic", 200_000),
        ("openai/gpt-oss-120b", "scaleway", 128_000),
        ("gpt-5", "openai", 272_000),
        ("gpt-5.1-codex", "openai", 272_000),
    ],
)
def test_the_table_is_certain_for_the_providers_own_host(model, provider, tokens):
    found = listed_window(model, provider)
    assert (found.tokens, found.guessed) == (tokens, False)


@pytest.mark.parametrize("model", ["gpt-4o-tiny", "text-embedding-3-small", "sample_spec", "ft:", ""])
def test_what_the_table_does_not_list(model):
    assert listed_window(model, "openai") is None


@pytest.mark.parametrize("provider", [None, "anthropic"])
def test_elsewhere_the_largest_figure_is_a_guess(provider):
    found = listed_window("gpt-4", provider)
    assert (found.tokens, found.guessed) == (32_768, True)


def test_litellm_is_read_but_not_imported():
    code = "import sys, transom.upstream.table as t\n"
    code += "print(t.listed_window('gpt-4', 'openai').tokens, 'litellm' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["8192", "False"]
    assert litellm_file("litellm_core_utils/tokenizers").is_dir()
