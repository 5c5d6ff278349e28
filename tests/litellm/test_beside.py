"""`transom serve` before and behind a LiteLLM proxy that has no Transom in it."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.cli import ROOT, wait_for
from tests.harness import Conversation, Proxy, free_port, profile, words
from tests.harness.moves import use

from .conftest import MASTER_KEY, OFFLINE, WINDOW, Gateway

BEFORE, BEHIND = profile("before", context_window=WINDOW), profile("behind", context_window=WINDOW, usage="billed")
SEARCHING = {
    (usage, stream): profile(f"{usage}-{'streamed' if stream else 'whole'}", context_window=WINDOW, usage=usage)
    for usage in ("billed", "last")
    for stream in (False, True)
}


@pytest.fixture(scope="module")
def plain(server, shared_proxy, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("plain"), free_port()
    gateway, routes = Gateway(f"http://127.0.0.1:{port}", folder, {}), []
    behind = {one.name: f"{shared_proxy.url}/v1" for one in (BEHIND, *SEARCHING.values())}
    for name, base in {BEFORE.name: server.url, **behind}.items():
        model = gateway.models[name] = server.model(WINDOW)
        route = {"model": f"openai/{name}", "api_base": base, "api_key": model.key}
        routes.append({"model_name": name, "litellm_params": route})
    config = {"model_list": routes, "general_settings": {"master_key": MASTER_KEY}}
    (folder / "litellm.yaml").write_text(json.dumps(config))
    (folder / "metered.jsonl").touch()
    env = {"HOME": str(folder), "PATH": os.defpath, "CONFIG_FILE_PATH": "litellm.yaml"} | OFFLINE
    command = [sys.executable, "-m", "uvicorn", "tests.litellm.app:app", "--app-dir", ROOT, "--port", str(port)]
    with subprocess.Popen(command, cwd=folder, env=env) as process:
        try:
            wait_for(lambda: process.poll() is not None or gateway.is_up(), 300)
            yield gateway
        finally:
            process.kill()


def talk_to(model, url, name, stream=False):
    behind_litellm = SimpleNamespace(key=MASTER_KEY, requests=model.requests, queue=model.queue)
    return Conversation(url, behind_litellm, name, "chat", stream)


def check_all_is_metered(gateway, url, name):
    model = gateway.models[name]
    talk = talk_to(model, url, name)
    talk.say("The parcel's code is QX-7141.")
    while not model.requests[-1].opening:
        talk.say(words(300, seed=len(model.requests)))
    assert "QX-7141" in use(talk, "context_history", query="parcel's code")

    billed = sum(request.answer.usage[0] for request in model.requests)
    wait_for(lambda: sum(prompt for prompt, _ in gateway.metered(name)) == billed)


def test_before_litellm_every_call_is_metered(plain, tmp_path):
    with Proxy(plain.url, tmp_path) as proxy:
        check_all_is_metered(plain, proxy.url, BEFORE.name)


def test_behind_litellm_billed_usage_has_every_call_metered(plain):
    check_all_is_metered(plain, plain.url, BEHIND.name)


@pytest.mark.usefixtures("litellms_usage_chunk")
@pytest.mark.parametrize(("usage", "stream"), SEARCHING)
def test_behind_litellm_a_search_every_fifth_turn_is_metered_only_with_billed_usage(plain, usage, stream):
    name = SEARCHING[usage, stream].name
    model = plain.models[name]
    talk = talk_to(model, plain.url, name, stream)
    for n in range(1, 21):
        if n % 5:
            talk.say(f"Parcel {n} has come.")
        else:
            use(talk, "context_history", query="parcel")

    wait_for(lambda: len(plain.metered(name)) == 20)
    hidden = [request for turn in talk.turns for request in turn.requests[:-1]]
    assert len(hidden) == 4
    missed = sum(request.answer.usage[0] for request in hidden) if usage == "last" else 0
    billed = sum(request.answer.usage[0] for request in model.requests)
    assert sum(prompt for prompt, _ in plain.metered(name)) == billed - missed
