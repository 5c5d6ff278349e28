"""A real Ollama, named by OLLAMA_PROGRAM."""

import os
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2

from tests.cli import wait_for
from tests.clients.programs import Scratch
from tests.harness import free_port

MODEL = "smol"
WINDOW = 2048
PERSONA = "You are a gardener."
TEMPLATE = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
TOOLS_TEMPLATE = (
    "{{ range .Tools }}{{ .Function.Name }} {{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}"
    '{{ if .ToolCalls }}{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}'
    "{{ end }}{{ end }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)
PARAMETERS = {"num_thread": 1, "num_predict": 16, "temperature": 0, "stop": "<|im_end|>"}


@dataclass
class RealOllama:
    url: str
    log: Path

    def loads(self):
        """How often it has loaded a model, by its own log."""
        return self.log.read_text().count('msg="loading model"')

    def truncations(self):
        """It logs each of these at its debug level: dropping messages, dropping tokens, and shifting in a reply."""
        signs = ("truncating input messages", "truncating input prompt", "context limit hit")
        return [line for line in self.log.read_text().splitlines() if any(sign in line for sign in signs)]


@contextmanager
def real_ollama(folder):
    home, log = Scratch(folder), folder / "ollama.log"
    url = f"http://127.0.0.1:{free_port()}"
    settings = {"OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1", "OLLAMA_DEBUG": "1", "OLLAMA_CONTEXT_LENGTH": str(WINDOW)}
    command = [os.environ["OLLAMA_PROGRAM"], "serve"]
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=home.env | settings, stdout=output, stderr=output) as process,
    ):
        try:
            wait_for(lambda: _is_up(url, process), 120)
            yield RealOllama(url, log)
        finally:
            # Only on this signal does it end its runner too.
            process.terminate()


def client_home(folder, url):
    """A home whose clients talk to `url`."""
    folder.mkdir()
    home = Scratch(folder)
    home.env["OLLAMA_HOST"] = url
    return home


def create_model(home, template=TEMPLATE, rambles=False):
    """Unless it `rambles`, each answer ends at its first full stop. A handoff would otherwise run to its max tokens."""
    lines = [f"FROM {os.environ['OLLAMA_GGUF']}", f'TEMPLATE """{template}"""', f"SYSTEM {PERSONA}"]
    lines += [f"PARAMETER {name} {value}" for name, value in PARAMETERS.items()]
    lines += [] if rambles else ["PARAMETER stop ."]
    home.write("project/Modelfile", "\n".join(lines))
    home.run([os.environ["OLLAMA_PROGRAM"], "create", MODEL])


def _is_up(url, process):
    assert process.poll() is None, "Ollama has ended"
    try:
        return httpx2.get(url, trust_env=False).is_success
    except httpx2.TransportError:
        return False
