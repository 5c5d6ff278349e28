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


@pytest.fixture(scope="module")
def plain(server, shared_proxy, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("plain"), free_port()
    gateway, routes = Gateway(f"http://127.0.0.1:{port}", folder, {}), []
    for name, base in (("before", server.url), ("behind", f"{shared_proxy.url}/v1")):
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


def check_all_is_metered(gateway, url, name):
    model = gateway.models[name]
    talk = Conversation(url, SimpleNamespace(key=MASTER_KEY, requests=model.requests, queue=model.queue), name, "chat")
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
