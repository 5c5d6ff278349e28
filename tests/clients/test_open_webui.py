"""Real Open WebUI, through its API. With a file attached, it wraps the newest message and later resends it bare."""

import re
import subprocess
from contextlib import contextmanager

import httpx2
import pytest

from tests.cli import wait_for
from tests.harness import free_port, parse_sse, profile, words

from .programs import INSTALLED, RECIPE_URL, ROOT, Scratch
from .windows import check_new_windows, rollovers

MODEL = profile("scripted", context_window=8000)
TASK, RULE = "Help me plan the garden in this file.", "From now on, never suggest roses."
FILE = "The north bed is eleven metres long."
# With no embedding model here, the file is attached whole.
ISOLATED = {
    "OFFLINE_MODE": "true",
    "ANONYMIZED_TELEMETRY": "false",
    "SCARF_NO_ANALYTICS": "true",
    "ENABLE_OLLAMA_API": "false",
    "RAG_EMBEDDING_ENGINE": "openai",
    "BYPASS_EMBEDDING_AND_RETRIEVAL": "true",
    "ENABLE_RETRIEVAL_QUERY_GENERATION": "false",
}


@pytest.fixture
def model(server):
    return server.model(8000)


@pytest.fixture
def page(proxy, model, tmp_path):
    recipe = re.search(r"^(.*) open-webui serve$", (ROOT / "docs/clients.md").read_text(), re.M)[1]
    settings = dict(one.split("=") for one in recipe.replace(RECIPE_URL, proxy.url).replace("...", model.key).split())
    with open_webui(Scratch(tmp_path), settings) as page:
        yield page


@contextmanager
def open_webui(home, settings):
    """Gives a client that is signed in."""
    port = free_port()
    env = home.env | ISOLATED | settings | {"DATA_DIR": str(home.project)}
    command = [INSTALLED / "open-webui/bin/open-webui", "serve", "--host", "127.0.0.1", "--port", str(port)]
    with (
        subprocess.Popen(command, cwd=home.project, env=env) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as page,
    ):

        def is_up():
            assert process.poll() is None
            try:
                return page.get("/health").is_success
            except httpx2.TransportError:
                return False

        try:
            wait_for(is_up, 300)
            account = {"name": "Tester", "email": "tester@example.test", "password": "Only-for-this-test-1"}
            token = page.post("/api/v1/auths/signup", json=account).raise_for_status().json()["token"]
            page.headers["authorization"] = f"Bearer {token}"
            yield page
        finally:
            process.kill()


def reply_to(page, body):
    events = parse_sse(page.post("/api/chat/completions", json={**body, "stream": True}).raise_for_status().content)
    deltas = [choice["delta"] for event in events[:-1] for choice in event.get("choices", ())]
    return {"role": "assistant", "content": "".join(delta.get("content") or "" for delta in deltas)}


def test_three_rollovers_with_a_file_attached(page, model):
    model.script = lambda request: words(500, seed=len(model.requests))
    upload = page.post("/api/v1/files/?process_in_background=false", files={"file": ("garden.txt", FILE, "text/plain")})
    files, history = [{"type": "file", "id": upload.raise_for_status().json()["id"]}], []

    for prompt in (TASK, RULE, *(f"What goes in bed {n}?" for n in range(60))):
        history.append({"role": "user", "content": prompt})
        history.append(reply_to(page, {"model": MODEL.name, "messages": history, "files": files}))
        if rollovers(model) == 3:
            break

    later = check_new_windows(model, {"task": TASK, "rule": RULE, "file": FILE})
    assert all(FILE in request.last.text and "Progress as of" in request.opening for request in later)
    assert len({request.identity["Thread id"] for request in model.requests}) == 1
