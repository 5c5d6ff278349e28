"""Each coding agent, set up for the scripted upstream as a user would set it up, and started by `transom run`.

Those that can compact are set to do so early, so they would if the launcher did not stop them.
"""

import base64
import json
import re
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from tests.cli import TRANSOM
from tests.harness import Call, Reply, words

from .programs import AIDER, CLAUDE, CLINE, CODEX_OFF, INSTALLED, NPM, OPENCODE, ROOT, Scratch, check_provider_is_found
from .scenario import asks_for_title, write_files
from .windows import check_new_windows, rollovers

TASK, RULE, GO = "Survey the files in order.", "From now on, never push to the remote.", "Carry on with the survey."
MODEL = "scripted-model"
MINI = INSTALLED / "mini-swe-agent/bin/mini"


@dataclass(frozen=True)
class Agent:
    set_up: Callable  # from a Scratch, the upstream's URL and its key to the runs, each a command and what is typed
    window: int
    read: Callable | None
    reads_per_reply: int = 1


def one_run_each(start, resume):
    return [([*start, *(resume if n else ()), prompt], "") for n, prompt in enumerate((TASK, RULE, GO))]


def claude(home, url, key):
    home.write(".claude/settings.json", {"env": {"ANTHROPIC_BASE_URL": url.removesuffix("/v1")}})
    home.env |= {"ANTHROPIC_API_KEY": key, "CLAUDE_AUTOCOMPACT_PCT_OVERRIDE": "2"}
    return one_run_each([CLAUDE, "-p"], ["-c"])


def codex_config(home, *lines, flags=()):
    lines = [*(f"{name} = false" for name in CODEX_OFF), "model_auto_compact_token_limit = 15000", *lines]
    home.write(".codex/config.toml", "\n".join(lines))
    return one_run_each([NPM / ".bin/codex", "exec", "--skip-git-repo-check", *flags], ["resume", "--last"])


def codex(home, url, key):
    home.env |= {"MY_KEY": key}
    provider = f'model_providers.mine = {{ name = "Mine", base_url = "{url}", env_key = "MY_KEY" }}'
    return codex_config(home, f'model = "{MODEL}"', provider, flags=["-c", "model_provider=mine"])


def codex_login(home, url, key):
    account = {"chatgpt_account_id": "account-1", "chatgpt_plan_type": "plus"}
    claims = base64.urlsafe_b64encode(json.dumps({"https://api.openai.com/auth": account}).encode()).decode()
    tokens = {"id_token": f"e30.{claims.rstrip('=')}.e30", "access_token": key, "refresh_token": "none"}
    login = {"tokens": tokens | {"account_id": "account-1"}, "last_refresh": "2100-01-01T00:00:00Z"}
    home.write(".codex/auth.json", login | {"auth_mode": "chatgpt"})
    return codex_config(home, f'model = "{MODEL}"', f'openai_base_url = "{url}"')


def opencode(home, url, key):
    models = {MODEL: {"limit": {"context": 16_000, "output": 1000}}}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": url, "apiKey": key}, "models": models}
    # opencode itself adds a schema to a file that has none.
    config = {"$schema": "none", "model": f"mine/{MODEL}", "provider": {"mine": provider}}
    home.write(".config/opencode/opencode.json", config)
    return one_run_each([OPENCODE, "run"], ["-c"])


def pi(home, url, key):
    models = [{"id": MODEL, "contextWindow": 20_000, "maxTokens": 1000}]
    provider = {"api": "openai-completions", "baseUrl": url, "apiKey": key, "models": models}
    home.write(".pi/agent/models.json", {"providers": {"mine": provider}})
    home.write(".pi/agent/settings.json", {"compaction": {"keepRecentTokens": 1000}})
    return one_run_each([NPM / ".bin/pi", "-p"], ["-c"])


def qwen(home, url, key):
    home.env |= {"MY_KEY": key}
    entry = {"id": MODEL, "baseUrl": url, "envKey": "MY_KEY", "generationConfig": {"contextWindowSize": 40_000}}
    settings = {
        "$version": 4,
        "modelProviders": {"openai": [entry]},
        "model": {"name": MODEL, "baseUrl": url},
        "security": {"auth": {"selectedType": "openai"}},
        "context": {"clearContextOnIdle": {"toolResultsTotalCharsThreshold": 20_000}},
    }
    home.write(".qwen/settings.json", settings)
    return one_run_each([NPM / ".bin/qwen"], ["-c"])


def qwen_variables(home, url, key):
    home.write(".qwen/.env", f"OPENAI_BASE_URL={url}\nOPENAI_API_KEY={key}\nOPENAI_MODEL={MODEL}\n")
    home.write(".qwen/settings.json", {"$version": 4, "model": {"generationConfig": {"contextWindowSize": 40_000}}})
    return one_run_each([NPM / ".bin/qwen"], ["-c"])


def aider(home, url, key):
    home.write("project/.env", f"OPENAI_API_BASE={url}\nOPENAI_API_KEY={key}\n")
    command = [AIDER, "--model", f"openai/{MODEL}", "--no-git", "--no-show-model-warnings", "--yes-always"]
    return [(command, "\n".join([TASK, RULE, *(f"Carry on, part {n}." for n in range(20)), ""]))]


def mini(home, url, key):
    settings = f"OPENAI_API_BASE={url}\nOPENAI_API_KEY={key}\nMSWEA_CONFIGURED=true\nMSWEA_COST_TRACKING=ignore_errors"
    home.write(".config/mini-swe-agent/.env", settings)
    command = [MINI, "--yolo", "--model", f"openai/{MODEL}", "--task", TASK]
    return [(command, f"{RULE}\n{GO}\n\n")]


def copilot(home, url, key):
    home.env |= {"COPILOT_PROVIDER_BASE_URL": url, "COPILOT_PROVIDER_API_KEY": key, "COPILOT_MODEL": MODEL}
    home.env["COPILOT_PROVIDER_MAX_PROMPT_TOKENS"] = "20000"
    start = [NPM / ".bin/copilot", "--allow-all"]
    return [([*start, "-p", TASK], ""), *(([*start, "--continue", "-p", prompt], "") for prompt in (RULE, GO))]


def continue_cli(home, url, key, provider="openai"):
    options = {"contextLength": 12_000, "maxTokens": 1000}
    entry = {"name": "Mine", "provider": provider, "model": MODEL, "apiKey": key, "defaultCompletionOptions": options}
    models = [entry | {"apiBase": url}]
    home.write(".continue/config.yaml", {"name": "Mine", "version": "1.0.0", "schema": "v1", "models": models})
    return one_run_each([NPM / ".bin/cn", "-p"], ["--resume"])


def cline(home, url, key, provider="openai-compatible"):
    settings = {"provider": provider, "apiKey": key, "model": MODEL, "baseUrl": url, "contextWindow": 16_000}
    entry = {"settings": settings, "updatedAt": "2026-01-01T00:00:00.000Z", "tokenSource": "manual"}
    document = {"version": 1, "lastUsedProvider": provider, "providers": {provider: entry}}
    home.write(".cline/data/settings/providers.json", document)
    # It resumes only in a terminal.
    return [([CLINE, "--act", f"{TASK} {RULE} {GO}"], "")]


def _cat(path):
    return Call("exec_command", {"cmd": f"cat {path}", "login": False})


AGENTS = {
    "claude": Agent(claude, 48_000, lambda path: Call("Read", {"file_path": path})),
    "codex": Agent(codex, 24_000, _cat),
    # Before a window this large, only the work budget keeps it from compacting.
    "codex-large": Agent(codex, 300_000, _cat, reads_per_reply=6),
    "codex-login": Agent(codex_login, 24_000, _cat),
    "opencode": Agent(opencode, 24_000, lambda path: Call("read", {"filePath": path})),
    "pi": Agent(pi, 16_000, lambda path: Call("read", {"path": path})),
    "qwen": Agent(qwen, 48_000, lambda path: Call("read_file", {"file_path": path})),
    "qwen-variables": Agent(qwen_variables, 48_000, lambda path: Call("read_file", {"file_path": path})),
    "copilot": Agent(copilot, 30_000, lambda path: Call("view", {"path": path})),
    "continue": Agent(continue_cli, 16_000, lambda path: Call("Read", {"filepath": path})),
    "cline": Agent(cline, 24_000, lambda path: Call("read_files", {"files": [{"path": path}]})),
    "aider": Agent(aider, 12_000, None),
    "mini": Agent(mini, 12_000, lambda path: Call("bash", {"command": f"cat {path}"})),
}
FINISH = Reply(calls=[Call("bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"})])


@pytest.mark.parametrize("name", AGENTS)
def test_three_rollovers(name, server, tmp_path):
    agent, home = AGENTS[name], Scratch(tmp_path)
    model = server.model(agent.window)
    server.listed = dict.fromkeys((MODEL, "claude-opus-5-6"), agent.window)
    write_files(home.project, 20_000)
    runs, read, sides = agent.set_up(home, server.url, model.key), [], []

    def script(request):
        if asks_for_title(request) or TASK not in request.text:
            sides.append(request)
            return "A survey"
        if agent.read is None:
            # aider summarises only after an edit.
            text = words(1500 if "Carry on" in request.last.text[:20] else 80, seed=len(model.requests))
            return f"{text}\n\nsurvey.txt\n```\nStep {len(model.requests)}\n```"
        # It reads two files for each of the first two prompts, so that there is something to compact between them.
        wanted = 80 if GO in request.text else 4 if RULE in request.text else 2
        if len(read) < wanted and rollovers(model) < 3:
            read.append(str(home.project / f"file{len(read)}.txt"))
            return Reply(calls=[agent.read(read[-1]) for _ in range(agent.reads_per_reply)])
        return FINISH if name == "mini" else f"Read {len(read)} files."

    model.script = script
    home.env["PYTHONPATH"] = str(ROOT / "proxy")
    check_provider_is_found(home, runs[0][0], server.url)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for command, typed in runs:
        home.run([TRANSOM, "run", "--log", tmp_path / "log", "--", *command], typed)

    check_new_windows(model, {"task": TASK, "rule": RULE})
    assert {path: path.read_bytes() for path in before} == before
    records = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    served = [record for record in records if record["message"] == "request" and record.get("calls")]
    sizes = [record["received"] for record in served if record["conversation"] == served[-1]["conversation"]]
    assert sizes == sorted(sizes) and sizes[-1] > agent.window
    assert all(asks_for_title(request) for request in sides)
    assert len(served) - len(sizes) <= len(sides), "it asked for something beside the conversation, such as a summary"
    assert not re.search("^transom: .*failed", home.stderr, re.MULTILINE)
    if name == "codex-login":
        assert {request.headers["chatgpt-account-id"] for request in model.requests} == {"account-1"}


@pytest.mark.parametrize("command", [[NPM / ".bin/pi", "-p"], [OPENCODE, "run"]], ids=["pi", "opencode"])
def test_a_named_upstream_stands_in_for_a_built_in_provider(command, server, tmp_path):
    model, home = server.model(script="Surveyed."), Scratch(tmp_path)
    home.env |= {"PYTHONPATH": str(ROOT / "proxy"), "ANTHROPIC_API_KEY": model.key}
    flags = ["--model", "anthropic/claude-sonnet-4-5", TASK]
    assert "Surveyed." in home.run([TRANSOM, "run", "--upstream", server.url, "--", *command, *flags])
    assert {(request.api, bool(request.identity)) for request in model.requests} == {("messages", True)}


@pytest.mark.parametrize(
    ("set_up", "provider", "api"),
    [
        (cline, "anthropic", "messages"),
        (cline, "openrouter", "chat"),
        (continue_cli, "anthropic", "messages"),
        (continue_cli, "openrouter", "chat"),
        (continue_cli, "ollama", "chat"),
    ],
)
def test_the_other_providers_of_cline_and_continue_lead_through_transom(set_up, provider, api, server, tmp_path):
    model, home = server.model(script="Surveyed."), Scratch(tmp_path)
    run_once(home, set_up(home, server.url, model.key, provider)[0][0], server)
    assert {(request.api, bool(request.identity)) for request in model.requests} == {(api, True)}


def test_copilot_reaches_anthropics_api_through_transom(server, tmp_path):
    model, home = server.model(script="Surveyed."), Scratch(tmp_path)
    home.env["COPILOT_PROVIDER_TYPE"] = "anthropic"
    run_once(home, copilot(home, server.url.removesuffix("/v1"), model.key)[0][0], server)
    assert {(request.api, bool(request.identity)) for request in model.requests} == {("messages", True)}


def test_an_address_in_aiders_list_of_variables_leads_through_transom(server, tmp_path):
    model, home = server.model(script="Surveyed."), Scratch(tmp_path)
    home.write(".aider.conf.yml", f"set-env:\n  - OPENAI_BASE_URL={server.url}\n  - OPENAI_API_KEY={model.key}\n")
    run_once(home, [AIDER, "--model", f"openai/{MODEL}", "--no-git", "--no-show-model-warnings", "-m", TASK], server)
    assert {bool(request.identity) for request in model.requests} == {True}


@pytest.mark.parametrize("key", ["api_base", "base_url"])
def test_an_address_in_minis_own_config_leads_through_transom(key, server, tmp_path):
    model, home = server.model(script=FINISH), Scratch(tmp_path)
    home.env |= {"OPENAI_API_KEY": model.key, "MSWEA_CONFIGURED": "true", "MSWEA_COST_TRACKING": "ignore_errors"}
    home.write("project/my.yaml", f"model: {{model_name: openai/{MODEL}, model_kwargs: {{{key}: {server.url}}}}}")
    run_once(home, [MINI, "-c", "mini", "-c", "my", "--yolo", "--exit-immediately", "--task", TASK], server)
    assert {bool(request.identity) for request in model.requests} == {True}


def run_once(home, command, server):
    # The server is shared, and an earlier test may have listed a window that this client's base would fill.
    server.listed = {}
    home.env["PYTHONPATH"] = str(ROOT / "proxy")
    check_provider_is_found(home, command, server.url)
    home.run([TRANSOM, "run", "--", *command])
