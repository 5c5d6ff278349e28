import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import httpx2
import psutil
import pytest

from tests.cli import ROOT, wait_for
from tests.harness import APIS, free_port
from tests.harness.checks import STREAM_CHECKS

MASTER_KEY = "sk-test-master"
WINDOW = 4000
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",  # any other mode reads .env files
    "LITELLM_TELEMETRY_DISABLED": "true",
}


@dataclass
class Gateway:
    url: str
    folder: Path
    models: dict  # the scripted model behind each of its names

    def is_up(self):
        try:
            return httpx2.get(f"{self.url}/health/liveliness", trust_env=False, verify=False).status_code == 200
        except httpx2.TransportError:
            return False

    def metered(self, name):
        """(prompt, completion) tokens of each call, as LiteLLM's logging callback got them."""
        lines = (self.folder / "metered.jsonl").read_text().split("\n")[:-1]
        return [tuple(tokens) for group, *tokens in map(json.loads, lines) if group == name]


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
        pytest.fail("LiteLLM runs only where it can reach no other host: use `make test-litellm`.")


@pytest.fixture(scope="session")
def running_gateway(server, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("litellm"), free_port()
    gateway, routes = Gateway(f"http://127.0.0.1:{port}", folder, {}), []
    for api in APIS:
        provider, base = ("anthropic", server.url.removesuffix("/v1")) if api == "messages" else ("openai", server.url)
        for name in (f"{api}-whole", f"{api}-streamed"):
            # The scale sets the upstream's counts apart from any that LiteLLM could make by itself.
            model = gateway.models[name] = server.model(WINDOW, scale=1.1)
            route = {"model": f"{provider}/scripted", "api_base": base, "api_key": model.key}
            routes.append({"model_name": name, "litellm_params": route})
    config = {"model_list": routes, "general_settings": {"master_key": MASTER_KEY}}
    (folder / "litellm.yaml").write_text(json.dumps(config))
    (folder / "metered.jsonl").touch()

    env = {"HOME": str(folder), "PATH": os.defpath, "CONFIG_FILE_PATH": "litellm.yaml", "CONTEXT_WINDOW": str(WINDOW)}
    command = [sys.executable, "-m", "uvicorn", "tests.litellm.app:app", "--app-dir", ROOT, "--port", str(port)]
    log = folder / "litellm.log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, env=env | OFFLINE, stdout=output, stderr=output) as process,
    ):
        try:
            wait_for(lambda: process.poll() is not None or gateway.is_up(), 180)
            assert process.poll() is None, log.read_text()[-6000:]
            yield gateway
            process.terminate()
            process.wait(30)
        finally:
            process.kill()
    assert "Application shutdown complete" in log.read_text()


@pytest.fixture
def litellms_usage_chunk(monkeypatch):
    """LiteLLM's own streams end with a usage chunk that has one empty choice, where OpenAI's has none."""
    strict = STREAM_CHECKS["chat"]

    def check(chunks):
        *rest, usage, done = chunks
        assert [(choice["delta"], choice.get("finish_reason")) for choice in usage["choices"]] == [({}, None)]
        strict([*rest, {**usage, "choices": []}, done])

    monkeypatch.setitem(STREAM_CHECKS, "chat", check)


@pytest.fixture
def gateway(running_gateway):
    """The process that tests share. What it logs is shown with a failure."""
    log = running_gateway.folder / "litellm.log"
    seen = len(log.read_text())
    yield running_gateway
    print(log.read_text()[seen:][-6000:])
