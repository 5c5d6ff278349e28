"""How each client is started. `home/` has the config files that point the coding agents at `transom serve`."""

import json
import os
import platform
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.cli import TRANSOM
from tests.harness import Call, Profile, profile

ROOT = Path(__file__).parents[2]
INSTALLED = ROOT / ".cache/clients"
NPM = INSTALLED / "npm/node_modules"
MACHINE = {"x86_64": "x64", "aarch64": "arm64"}[platform.machine()]
# The launchers of these three are put in place by install scripts, and those are not run.
CLAUDE = NPM / f"@anthropic-ai/claude-code-linux-{MACHINE}/claude"
OPENCODE = NPM / f"opencode-linux-{MACHINE}/bin/opencode"
CLINE = NPM / f"@cline/cli-linux-{MACHINE}/bin/cline"
AIDER = INSTALLED / "aider/bin/aider"
CONFIGS = Path(__file__).with_name("home")
RECIPE_URL = "http://127.0.0.1:8787"

OPENCODE_OFF = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "CLAUDE_CODE", "EXTERNAL_SKILLS")
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "PI_OFFLINE": "1",
    "PI_TELEMETRY": "0",
    "PI_SKIP_VERSION_CHECK": "1",
    "OPENCODE_PURE": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "QWEN_USAGE_STATISTICS_ENABLED": "false",
    "QWEN_TELEMETRY_ENABLED": "false",
    "CLINE_TELEMETRY_DISABLED": "1",
    "CLINE_NO_AUTO_UPDATE": "1",
    "COPILOT_OFFLINE": "true",
    "COPILOT_AUTO_UPDATE": "false",
    "CONTINUE_METRICS_ENABLED": "0",
    "AIDER_ANALYTICS": "false",
    "AIDER_CHECK_UPDATE": "false",
    "AIDER_SHOW_RELEASE_NOTES": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "npm_config_offline": "true",
    **{f"OPENCODE_DISABLE_{name}": "1" for name in OPENCODE_OFF},
}
CODEX_OFF = (
    "analytics.enabled",
    "feedback.enabled",
    "check_for_update_on_startup",
    "features.plugins",
    "features.apps",
)

SMALL = profile(context_window=6000)
MEDIUM = profile(context_window=10_000)
LARGE = profile(context_window=24_000)
# For a model that it knows, Codex sends its tools as an input item, and they are called through JavaScript.
OPENAI = profile("gpt-6.2-sol", context_window=30_000)


@dataclass(frozen=True)
class Client:
    api: str
    profile: Profile
    commands: Callable  # from a Home and the prompts to command lines; all after the first resume
    read: Callable = lambda path: Call("read", {"path": path})
    streams: bool = True
    session_header: str | None = None
    tries_websocket: bool = False


def library(name):
    start = [INSTALLED / "python/bin/python", "-P", Path(__file__).with_name("libraries.py"), name]
    return lambda home, prompts: [[*start, home.model, *prompts]]


def pi(provider):
    start = [NPM / ".bin/pi", "--provider", provider]
    return lambda home, prompts: _one_run_each([*start, "--model", home.model, "-p"], ["-c"], prompts)


def opencode(home, prompts):
    return _one_run_each([OPENCODE, "run"], ["-c"], prompts)


def codex(builtin=False):
    def commands(home, prompts):
        provider = ["model_provider=openai", f"openai_base_url={home.url}/v1"] if builtin else []
        flags = [part for setting in (*(f"{name}=false" for name in CODEX_OFF), *provider) for part in ("-c", setting)]
        start = [NPM / ".bin/codex", *flags, "exec", "--skip-git-repo-check"]
        return _one_run_each(start, ["resume", "--last"], prompts)

    return commands


def _one_run_each(start, resume, prompts):
    return [[*start, *(resume if n else ()), prompt] for n, prompt in enumerate(prompts)]


def _opencode_read(path):
    return Call("read", {"filePath": path})


def _codex_read(path):
    return Call("exec_command", {"cmd": f"cat {path}", "login": False})


def _codex_script(path):
    return Call("exec", f"text((await tools.exec_command({_codex_read(path).json})).output)")


CLIENTS = {
    "openai-create": Client("chat", SMALL, library("openai_create"), streams=False),
    "openai-stream": Client("chat", SMALL, library("openai_stream")),
    "openai-parse": Client("chat", SMALL, library("openai_parse"), streams=False),
    "openai-responses": Client("responses", SMALL, library("openai_responses")),
    "anthropic": Client("messages", SMALL, library("anthropic_stream")),
    "agents-chat": Client("chat", SMALL, library("agents_chat")),
    "agents-default": Client("responses", SMALL, library("agents_default")),
    "pydantic-ai-chat": Client("chat", SMALL, library("pydantic_ai_chat")),
    "pydantic-ai-default": Client("responses", SMALL, library("pydantic_ai_default")),
    "langchain": Client("chat", SMALL, library("langchain")),
    "pi-chat": Client("chat", MEDIUM, pi("transom"), session_header="session_id"),
    "pi-responses": Client("responses", MEDIUM, pi("transom-responses"), session_header="session_id"),
    "pi-messages": Client("messages", MEDIUM, pi("transom-messages")),
    "opencode": Client("chat", LARGE, opencode, _opencode_read, session_header="x-session-id"),
    "codex": Client("responses", LARGE, codex(), _codex_read, session_header="thread-id"),
    "codex-openai": Client(
        "responses", OPENAI, codex(builtin=True), _codex_script, session_header="thread-id", tries_websocket=True
    ),
}


class Scratch:
    """A home with nothing in it, and an environment with no more than isolation needs. Clients work in `project`."""

    def __init__(self, folder):
        self.folder, self.project = folder, folder / "project"
        self.project.mkdir()
        self.env = OFFLINE | {"HOME": str(folder), "PATH": os.environ["PATH"]}

    def write(self, name, content):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(content if isinstance(content, str) else json.dumps(content))

    def run(self, command, typed="", status=0):
        done = subprocess.run(
            command, cwd=self.project, env=self.env, input=typed, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == status, f"{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
        self.stderr = done.stderr
        return done.stdout


class Home(Scratch):
    """A home whose clients talk to `url`."""

    def __init__(self, folder, url, model, key):
        super().__init__(folder)
        self.url, self.model = url, model
        for path in filter(Path.is_file, CONFIGS.rglob("*")):
            self.write(path.relative_to(CONFIGS), path.read_text().replace(RECIPE_URL, url).replace("MODEL", model))
        self.env |= {
            "OPENAI_BASE_URL": f"{url}/v1",
            "OPENAI_API_KEY": key,
            "CODEX_API_KEY": key,
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": key,
        }


def check_provider_is_found(home, command, url):
    """With a stand-in that sends nothing, since a launcher that missed the address would lead to a default upstream."""
    home.write(f"stand-in/{command[0].name}", "#!/bin/sh\n")
    (stand_in := home.folder / "stand-in" / command[0].name).chmod(0o700)
    home.run([TRANSOM, "run", "--store", home.folder / "stand-in/store.db", "--", stand_in, *command[1:]])
    assert f" at {url.split('/')[2]}" in home.stderr.splitlines()[0]
