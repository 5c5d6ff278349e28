"""A real llama-server process, named by LLAMA_SERVER."""

import os
import re
import subprocess
import time
from contextlib import contextmanager

import httpx2

from tests.harness import free_port


@contextmanager
def llama_server(model, window, folder, template=None):
    """Yields its URL, without /v1. It has one slot, so that the whole window is one conversation's."""
    port, log = free_port(), folder / "llama.log"
    url = f"http://127.0.0.1:{port}"
    command = [os.environ["LLAMA_SERVER"], "-m", model, "-c", window, "-np", 1, "--host", "127.0.0.1", "--port", port]
    # Small models repeat themselves until they are cut off. This penalty is the one that Ollama applies by default.
    command += ["--repeat-penalty", 1.1]
    command += ["--metrics", *(["--chat-template-file", template] if template else [])]
    with log.open("w") as output, subprocess.Popen(list(map(str, command)), stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + 300
            while not _is_ready(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"llama-server did not start:\n{log.read_text()[-3000:]}")
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


def tokens_read(url):
    """The server's own count of the prompt tokens that it has had to compute."""
    metrics = httpx2.get(f"{url}/metrics", trust_env=False, timeout=60).text
    return int(float(re.search(r"^llamacpp:prompt_tokens_total (\S+)", metrics, re.MULTILINE)[1]))


def count_tokens(url, text):
    return len(httpx2.post(f"{url}/tokenize", json={"content": text}, trust_env=False, timeout=60).json()["tokens"])


def _is_ready(url):
    try:
        return httpx2.get(f"{url}/health", trust_env=False).is_success
    except httpx2.TransportError:
        return False
