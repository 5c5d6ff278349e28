"""Where `transom run` sends each client's providers. Only scripted upstreams get a request."""

import asyncio
import json
import os
import tomllib
import tracemalloc
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import pytest

from tests.harness import Server
from transom.cli.options import settings_from
from transom.cli.switch import switch
from transom.config.routes import route_for
from transom.config.schema import Config
from transom.config.sources import Settings
from transom.errors import SetupError
from transom.launcher.prepare import prepare
from transom.launcher.providers import Way
from transom.server.app import App
from transom.window.limits import limits_for

HERE, OWN, OTHER = "http://127.0.0.1:1", "https://own.test/v1", "https://other.test/v1"
NAMED = Config(upstream={"url": "https://named.test/v1"})


@pytest.fixture
def launch(tmp_path, monkeypatch):
    (tmp_path / "project/.git").mkdir(parents=True)
    (tmp_path / "project/inner").mkdir()
    (tmp_path / "scratch").mkdir()
    monkeypatch.chdir(tmp_path / "project")

    def launch(command, files=(), env=(), config=None):
        for name, content in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        environment = {"HOME": str(tmp_path), "PATH": "", **dict(env)}
        return prepare(command.split(), environment, config or Config(), HERE, tmp_path / "scratch")

    return launch


def leads_to(launched, url):
    """None for Transom's own upstream."""
    assert url.startswith(HERE)
    return launched.providers.ways.get(url.removeprefix(HERE), Way(None)).url


def after(launched, start):
    (found,) = [argument.removeprefix(start) for argument in launched.command if argument.startswith(start)]
    return found


def variable(name):
    return lambda launched: launched.variables[name]


def claude(launched):
    return json.loads(Path(launched.command[launched.command.index("--settings") + 1]).read_text())["env"]


def opencode(launched):
    providers = json.loads(launched.variables["OPENCODE_CONFIG_CONTENT"])["provider"]
    return {name: leads_to(launched, provider["options"]["baseURL"]) for name, provider in providers.items()}


def cline(launched):
    providers = json.loads(Path(launched.variables["CLINE_PROVIDER_SETTINGS_PATH"]).read_text())["providers"]
    (provider,) = providers.values()
    return provider["settings"]["baseUrl"]


def cline_file(chosen, **settings):
    providers = {"cline": {"settings": {"auth": {"refreshToken": "t"}}}, "openrouter": {"settings": {"apiKey": "k"}}}
    return {"lastUsedProvider": chosen, "providers": providers | {chosen: {"settings": {"apiKey": "k", **settings}}}}


def continue_config(launched):
    return json.loads(Path(launched.command[launched.command.index("--config") + 1]).read_text())


def base(url):
    return {"options": {"baseURL": url}}


OPENAI, ANTHROPIC = variable("OPENAI_BASE_URL"), variable("ANTHROPIC_BASE_URL")
MINI = lambda launched: launched.command[-1].removeprefix("model.model_kwargs.api_base=")  # noqa: E731
FLOW = f"model: {{model_kwargs: {{drop_params: true, api_base: {OWN}}}}}"
CODEX = lambda launched: after(launched, "openai_base_url=")  # noqa: E731
CLINE_FILE = ".cline/data/settings/providers.json"
CONTINUE = lambda launched: continue_config(launched)["models"][0]["apiBase"].removesuffix("/")  # noqa: E731
MODELS = f"models:\n  - {{provider: openai, apiBase: {OWN}}}"
COPILOT = variable("COPILOT_PROVIDER_BASE_URL")
PLACES = [
    ("copilot", {}, {"COPILOT_PROVIDER_BASE_URL": OWN, "OPENAI_BASE_URL": OTHER}, COPILOT),
    ("copilot", {}, {"COPILOT_PROVIDER_BASE_URL": OWN, "COPILOT_PROVIDER_TYPE": "anthropic"}, COPILOT),
    ("cline", {CLINE_FILE: cline_file("openai-compatible", baseUrl=OWN)}, {"OPENAI_BASE_URL": OTHER}, cline),
    ("cline --config c", {"project/c/data/settings/providers.json": cline_file("anthropic", baseUrl=OWN)}, {}, cline),
    ("cline", {"d/settings/providers.json": cline_file("anthropic", baseUrl=OWN)}, {"CLINE_DATA_DIR": "../d"}, cline),
    ("cn", {".continue/config.yaml": MODELS}, {}, CONTINUE),
    ("cn --config ./my.yaml", {"project/my.yaml": MODELS}, {}, CONTINUE),
    ("agent", {}, {"OPENAI_API_BASE": OWN}, OPENAI),
    ("agent", {}, {"ANTHROPIC_BASE_URL": OWN}, ANTHROPIC),
    ("claude", {}, {"ANTHROPIC_BASE_URL": OWN}, ANTHROPIC),
    (
        "claude",
        {".claude/settings.json": {"env": {"ANTHROPIC_BASE_URL": OWN}}},
        {"ANTHROPIC_BASE_URL": OTHER},
        ANTHROPIC,
    ),
    ("claude", {"c/settings.json": {"env": {"ANTHROPIC_BASE_URL": OWN}}}, {"CLAUDE_CONFIG_DIR": "../c"}, ANTHROPIC),
    (f'claude --settings={{"env":{{"ANTHROPIC_BASE_URL":"{OWN}"}}}}', {}, {}, ANTHROPIC),
    ("codex", {".codex/config.toml": f'openai_base_url = "{OWN}"'}, {}, CODEX),
    ("codex -p work", {".codex/work.config.toml": f'openai_base_url = "{OWN}"'}, {}, CODEX),
    ("codex -pwork", {".codex/work.config.toml": f'openai_base_url = "{OWN}"'}, {}, CODEX),
    ("codex", {".codex/config.toml": f'\ufeff# ours\r\nopenai_base_url = "{OWN}"\r\n'}, {}, CODEX),
    ('claude --settings={"env":[]}', {}, {"ANTHROPIC_BASE_URL": OWN}, ANTHROPIC),
    (f"codex exec --config openai_base_url={OWN}", {".codex/config.toml": f'openai_base_url = "{OTHER}"'}, {}, CODEX),
    ("qwen", {"project/.qwen/.env": f"OPENAI_BASE_URL={OWN}", ".env": f"OPENAI_BASE_URL={OTHER}"}, {}, OPENAI),
    ("qwen", {".qwen/settings.json": {"security": {"auth": {"baseUrl": "${URL}"}}}}, {"URL": OWN}, OPENAI),
    (f"qwen --openai-base-url {OWN}", {}, {}, lambda launched: after(launched, HERE) and launched.command[-1]),
    ("aider", {"project/.env": f'export OPENAI_API_BASE="{OWN}" # ours'}, {"OPENAI_API_BASE": OTHER}, OPENAI),
    ("aider", {".aider.conf.yml": f"#openai-api-base: {OTHER}\nopenai-api-base: {OWN}\n"}, {}, OPENAI),
    ("aider", {".aider.conf.yml": f"set-env:\n  - OPENAI_API_BASE={OWN}\n"}, {}, OPENAI),
    ("aider -c my.conf", {"project/my.conf": f"{{openai-api-base: {OWN}}}", ".aider.conf.yml": "# none"}, {}, OPENAI),
    ("aider", {"project/.env": f"OPENAI_API_BASE={OTHER}"}, {"AIDER_SET_ENV": f"[A=b, OPENAI_API_BASE={OWN}]"}, OPENAI),
    ("aider --set-env A=b", {".aider.conf.yml": f"set-env: OPENAI_API_BASE={OTHER}"}, {"OPENAI_API_BASE": OWN}, OPENAI),
    ("aider", {"project/.env": "HOST=own.test\nOPENAI_API_BASE=https://${HOST}/${V}"}, {"V": "v1"}, OPENAI),
    ("aider", {"project/.env": f'OPENAI_API_BASE={OWN}\nNOTE="once OPENAI_API_BASE={OTHER}"'}, {}, OPENAI),
    ("qwen", {".qwen/.env": f"\ufeffOPENAI_BASE_URL={OWN}\r\n; OPENAI_BASE_URL={OTHER}\r\n"}, {}, OPENAI),
    ("aider --env-file keys", {"project/keys": f"OPENAI_API_BASE={OWN}"}, {}, OPENAI),
    (f"aider --openai-api-base={OWN}", {}, {}, OPENAI),
    (f"aider --set-env GROQ_API_BASE={OWN}", {}, {}, lambda launched: after(launched, "GROQ_API_BASE=")),
    ("mini", {".config/mini-swe-agent/.env": f"ANTHROPIC_BASE_URL='{OWN}'"}, {}, variable("ANTHROPIC_API_BASE")),
    ("mini -c my.yaml", {"project/my.yaml": f"model:\n  model_kwargs:\n    api_base: {OWN}\n"}, {}, MINI),
    ("mini -c my.yaml", {"project/my.yaml": f"\ufeff{FLOW}\r\nagent:\r\n  text: |\r\n    api_base: {OTHER}"}, {}, MINI),
    ("mini -c mini.yaml -c my", {"project/my.yaml": f"{{{FLOW}}}"}, {}, MINI),
    ("mini -c my.yaml", {"c/my.yaml": FLOW}, {"MSWEA_CONFIG_DIR": "../c"}, MINI),
    ("mini", {"my.yaml": FLOW}, {"MSWEA_MINI_CONFIG_PATH": "../my.yaml"}, MINI),
    (
        f"mini -c model.model_kwargs.base_url={OWN}",
        {},
        {},
        lambda launched: after(launched, "model.model_kwargs.base_url="),
    ),
]


@pytest.mark.parametrize(("command", "files", "env", "url_of"), PLACES)
def test_a_provider_stays_where_the_user_put_it(launch, command, files, env, url_of):
    launched = launch(command, files, env)
    assert leads_to(launched, url_of(launched)) == OWN
    assert "at own.test" in launched.first_line and "\n" not in launched.first_line


def test_a_named_upstream_stands_in_for_openai_and_anthropic_alone(launch):
    files = {".config/opencode/opencode.json": {"provider": {"openai": base(OTHER), "llama.cpp": base(OWN)}}}
    launched = launch("opencode", files, {"OPENROUTER_API_KEY": "key"}, NAMED)
    assert opencode(launched) == {"openai": None, "openrouter": "https://openrouter.ai/api/v1", "llama.cpp": OWN}


def test_opencode_is_read_as_it_reads_itself_and_keeps_its_inline_config(launch):
    os.chdir("inner")
    files = {
        "project/opencode.jsonc": '{ // ours\n "provider": {"a": {"options": {"baseURL": "{env:URL}",}}}}',
        "opencode.json": {"provider": {"outside": base(OTHER)}},
        ".config/opencode/opencode.json": {"provider": {"a": base(OTHER), "openai": base("{file:url}")}},
    }
    launched = launch("opencode", files, {"URL": OWN, "OPENCODE_CONFIG_CONTENT": '{"model": "a/b"}'})
    assert opencode(launched) == {"a": OWN}
    assert json.loads(launched.variables["OPENCODE_CONFIG_CONTENT"])["model"] == "a/b"


def test_claude_code_keeps_the_users_settings_and_its_tool_search(launch):
    files = {"project/my.json": {"env": {"MINE": "1", "CLAUDE_AUTOCOMPACT_PCT_OVERRIDE": "5"}}}
    launched = launch("claude --settings my.json -p hi", files)
    wanted = {"MINE": "1", "ANTHROPIC_BASE_URL": HERE, "CLAUDE_AUTOCOMPACT_PCT_OVERRIDE": "100"}
    assert claude(launched).items() >= wanted.items()
    assert launched.command.count("--settings") == 1 and launched.command[-2:] == ["-p", "hi"]
    assert launched.variables["ENABLE_TOOL_SEARCH"] == "true"
    assert "ENABLE_TOOL_SEARCH" not in launch("claude", config=NAMED).variables


def test_claude_code_gets_a_file_only_if_its_settings_would_override_the_variables(launch):
    assert launch("claude --settings my.json", {"project/my.json": {}}).command == ["claude", "--settings", "my.json"]
    launched = launch("claude", {".claude/settings.json": {"env": {"ANTHROPIC_BASE_URL": OWN}}})
    assert leads_to(launched, claude(launched)["ANTHROPIC_BASE_URL"]) == OWN


def test_codex_has_a_way_for_a_chatgpt_login_unless_an_upstream_is_named(launch):
    login = Way(None, (("chatgpt-account-id", "https://chatgpt.com/backend-api/codex"),))
    assert [*launch("codex").providers.ways.values()] == [login]
    assert launch("codex", config=NAMED).providers.ways == {}


@pytest.mark.parametrize("command", ["claude", "codex", "aider", "agent"])
def test_the_default_work_budget_is_100000_tokens_unless_the_user_chose(launch, command):
    assert limits_for(launch(command).config.budget, 1_000_000, 22_000, None).limit == 122_000
    chosen = launch(command, config=Config(budget={"work_budget": 400_000}))
    assert limits_for(chosen.config.budget, 1_000_000, 22_000, None).limit == 422_000


@pytest.mark.parametrize(
    ("command", "compacts_at", "bases"),
    [
        ("claude", 167_000, (2000, 22_000, 60_000, 120_000)),
        ("codex", 244_800, (2000, 22_000, 90_000, 180_000)),
        ("codex -c model_context_window=100000", 90_000, (2000, 22_000, 60_000)),
    ],
)
def test_a_default_window_and_its_buffer_end_before_the_client_compacts(launch, command, compacts_at, bases):
    for base in bases:
        limits = limits_for(launch(command).config.budget, 1_000_000, base, None)
        assert base < limits.limit < limits.limit + limits.buffer < compacts_at * 0.95


def test_a_work_budget_of_none_turns_off_the_default_and_the_configs(launch, tmp_path):
    (tmp_path / "transom.toml").write_text('budget.work_budget = "9k"\nmodels.m.work_budget = "8k"')
    settings = settings_from(tmp_path / "transom.toml", work_budget="None")
    assert route_for(settings, "m").settings.work_budget is None
    launched = launch("claude", config=settings_from(None, work_budget="none").config)
    assert limits_for(launched.config.budget, None, 22_000, None) is None
    assert "no work budget" in launched.first_line


def test_the_first_line_says_where_requests_go_and_what_will_happen(launch):
    assert launch("ollama run m").first_line == (
        "ollama runs through Transom, which passes its requests on to the Ollama server at 127.0.0.1:11434. "
        "After about 100,000 tokens, or sooner if space runs out, the conversation goes on in a fresh context window, "
        "with a summary."
    )
    assert "For this run, codex compacts only as a last resort." in launch("codex").first_line


def test_the_first_line_says_that_a_small_budget_is_raised(launch):
    config = settings_from(None, work_budget="100").config
    least = limits_for(config.budget, None, 0, None).room
    line = launch("claude", config=config).first_line
    assert f"After about {least:,} tokens" in line
    assert "The budget is at least 2 times the size of the system prompt and tools." in line


THREAD = "01a2d741-e586-7e83-9595-effa1492db69"
USERS = {"thread-id": THREAD, "x-codex-turn-metadata": '{"thread_source":"user"}'}
TITLE = {"thread-id": "title", "x-codex-turn-metadata": '{"thread_source":"thread_title"}'}
SESSIONS = [{"x-claude-code-session-id": "cleared"}, {"x-claude-code-session-id": "last"}, {}]


@pytest.mark.parametrize(
    ("command", "requests", "resume"),
    [
        ("claude --model m --settings={} -p hi", SESSIONS, "claude --model m --settings={} --resume last"),
        ("claude -r named", [], "claude --resume named"),
        ("claude -c", [], "claude --continue"),
        ("claude -p --no-session-persistence hi", SESSIONS, ""),
        ("claude", [], ""),
        ("codex exec -c model_provider=a -mb hi", [USERS, TITLE], f"codex -c model_provider=a -mb resume {THREAD}"),
        (f"codex resume {THREAD}", [], f"codex resume {THREAD}"),
        ("codex exec --ephemeral hi", [USERS], ""),
    ],
)
def test_the_resume_command_has_the_last_session_and_the_flags_that_choose_a_provider(
    launch, command, requests, resume
):
    launched = launch(command)
    for headers in requests:
        launched.on_request(headers)
    assert (launched.resume or []) == resume.split()


def test_of_an_unknown_command_the_line_says_only_which_variables_are_set(launch):
    assert launch("agent").first_line == (
        "Transom has put its address in OPENAI_BASE_URL, OPENAI_API_BASE, ANTHROPIC_BASE_URL, and passes requests on "
        "to openai and anthropic. It does not know whether agent reads those variables."
    )
    assert "does not know whether gemini.py" in launch("./gemini.py").first_line
    assert "ANTHROPIC" not in launch("agent", env={"ANTHROPIC_BASE_URL": "${ELSEWHERE}"}).first_line


def test_cline_gets_only_the_provider_that_it_was_told_to_use_and_no_login(launch):
    launched = launch("cline -P openrouter", {CLINE_FILE: cline_file("anthropic", baseUrl=OWN)}, config=NAMED)
    assert leads_to(launched, cline(launched)) == "https://openrouter.ai/api/v1"


def test_a_named_upstream_gets_no_key_of_a_continue_model_that_has_its_own_address(launch):
    launched = launch("cn", {".continue/config.yaml": f"{MODELS}\n  - {{provider: openai}}"}, config=NAMED)
    urls = [model["apiBase"].removesuffix("/") for model in continue_config(launched)["models"]]
    assert [leads_to(launched, url) for url in urls] == [OWN, None]


def test_continue_keeps_its_other_models_and_finds_its_blocks(launch, tmp_path):
    config = f"{MODELS}\n  - {{provider: gemini, apiBase: {OTHER}}}\nrules: [{{uses: ./rule.yaml}}, {{uses: a/b}}]"
    copy = continue_config(launch("cn", {".continue/config.yaml": config, ".continue/rule.yaml": ""}))
    assert copy["models"][1] == {"provider": "gemini", "apiBase": OTHER}
    assert copy["rules"] == [{"uses": str(tmp_path / ".continue/rule.yaml")}, {"uses": "a/b"}]


def test_codex_gets_providers_with_a_dot_in_their_names_as_a_table(launch):
    urls = {"plain": OWN, "llama.cpp": OWN, "z.ai": OTHER}
    config = "".join(f'[model_providers."{name}"]\nbase_url = "{url}"\n' for name, url in urls.items())
    launched = launch("codex", {".codex/config.toml": config})
    table, plain = (tomllib.loads(one) if "{" in one else one for one in launched.command if "model_providers" in one)
    assert {name: leads_to(launched, one["base_url"]) for name, one in table["model_providers"].items()} == {
        "llama.cpp": OWN,
        "z.ai": OTHER,
    }
    assert plain.startswith("model_providers.plain.base_url=")


def test_a_pasted_image_in_claude_codes_file_takes_little_memory(launch):
    tracemalloc.start()
    try:
        launch("claude", {".claude.json": {"pasted": "A" * 1_000_000}})
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


def test_aider_keeps_a_configured_list_of_variables_and_transoms_address_comes_after_it(launch):
    own = ["KEY=secret, with a comma", f"OPENAI_BASE_URL={OWN}"]
    launched = launch("aider", {".aider.conf.yml": f"set-env:\n  - {own[0]}\n  - {own[1]}\n"})
    assert json.loads(launched.variables["AIDER_SET_ENV"])[:3] == [*own, f"OPENAI_BASE_URL={OPENAI(launched)}"]
    assert leads_to(launched, OPENAI(launched)) == OWN
    assert "--set-env" not in launched.command and "secret" not in f"{launched.command} {launched.first_line}"


def test_mini_keeps_the_default_config_that_the_user_chose(launch, tmp_path):
    launched = launch("mini", {"my.yaml": FLOW}, {"MSWEA_MINI_CONFIG_PATH": str(tmp_path / "my.yaml")})
    assert launched.command[1:4] == ["-c", str(tmp_path / "my.yaml"), "-c"]
    assert launch("mini").command == ["mini"]


@pytest.mark.parametrize(
    ("command", "files", "env", "reason"),
    [
        ("claude", {"project/.claude/settings.json": {"env": {"ANTHROPIC_BASE_URL": OTHER}}}, {}, "--upstream"),
        ("gemini", {}, {}, "Google's own API, which Transom does not manage"),
        ("copilot", {}, {"OPENAI_BASE_URL": OWN}, "GitHub's models"),
        ("copilot", {}, {"COPILOT_PROVIDER_BASE_URL": OWN, "COPILOT_PROVIDER_TYPE": "azure"}, "openai or anthropic"),
        ("cline", {}, {}, "its provider, cline, is not one"),
        ("cline", {CLINE_FILE: cline_file("gemini", baseUrl=OWN)}, {}, "its provider, gemini, is not one"),
        ("cline", {CLINE_FILE: cline_file("anthropic")}, {"ANTHROPIC_BASE_URL": OWN}, "another address"),
        ("cline --data-dir d", {CLINE_FILE: cline_file("anthropic")}, {}, "CLINE_DATA_DIR"),
        ("cline --zen hi", {CLINE_FILE: cline_file("anthropic")}, {}, "background"),
        ("cline auth", {CLINE_FILE: cline_file("anthropic")}, {}, "would be lost"),
        ("cn", {".continue/config.yaml": "models: [{provider: OpenAI}]"}, {}, "one of these providers: anthropic, "),
        ("cn --config team/agent", {}, {}, "local config"),
        ("cn", {".continue/config.yaml": "models: [{provider: openai, apiBase: '${{ secrets.URL }}'}]"}, {}, "plain"),
        ("claude --bg hi", {}, {}, "background"),
        ("claude", {}, {"CLAUDE_CODE_USE_BEDROCK": "1"}, "Bedrock"),
        ("claude", {".claude/settings.json": '{"env": '}, {}, "settings.json may name the provider"),
        ("claude", {}, {"CLAUDE_CODE_USE_BEDROCK": "0", "CLAUDE_CODE_USE_VERTEX": "1"}, "Vertex"),
        ("claude", {}, {"ANTHROPIC_BASE_URL": "localhost:4000"}, "the address of anthropic is not a plain"),
        ("claude", {".claude/settings.json": "\n/* a\nb */{\nenv}"}, {}, "not valid JSON at line 4"),
        ("codex", {".codex/config.toml": "a = 1\nb = {\n}"}, {}, r"not valid TOML 1\.0 at line 2"),
        ("mini -c my", {"project/my.yaml": "a: 1\nb: c: secret"}, {}, r"not valid YAML at line 2\. Correct it\.$"),
        ("aider", {"project/.env": "A=b".encode("utf-16-le").decode()}, {}, "not UTF-8"),
        ("claude --settings typo.json", {}, {}, "--settings: typo.json is not a file"),
        ("claude --setting-sources=", {".claude/settings.json": {"env": {"ANTHROPIC_BASE_URL": OWN}}}, {}, "leave"),
        ("aider", {".aider.conf.yml": "set-env: [A=b"}, {}, "conf.yml may name the provider"),
        ("aider", {"project/.env": "AIDER_SET_ENV=A=b"}, {}, "AIDER_SET_ENV"),
        (f"aider --openai-api-b {OWN}", {}, {}, "in full"),
        ("aider", {".aider.conf.yml": f"--openai-api-base: {OWN}"}, {}, "without dashes"),
        ("qwen", {}, {"OPENAI_API_KEY": "key"}, "Cannot tell"),
        (
            "qwen",
            {
                ".qwen/settings.json": {"security": {"folderTrust": {"enabled": True}}},
                "project/.env": f"OPENAI_BASE_URL={OTHER}",
            },
            {},
            "trust",
        ),
        (
            "opencode",
            {".local/share/opencode/auth.json": {"https://firm.test": {"type": "wellknown", "token": "t"}}},
            {"ANTHROPIC_API_KEY": "key"},
            "Cannot tell",
        ),
    ],
)
def test_it_refuses_to_guess(launch, command, files, env, reason):
    with pytest.raises(SetupError, match=reason):
        launch(command, files, env)


@pytest.mark.parametrize("address", ["https://me:secret@own.test/v1", "${SET_ELSEWHERE}"])
def test_the_line_says_which_provider_goes_past_transom(launch, address):
    line = launch("aider", {"project/.env": f"OPENAI_API_BASE={address}"}).first_line
    assert "past Transom where the address of openai is" in line and "secret" not in line
    assert "past Transom" not in launch("mini").first_line


def test_it_does_not_ask_for_an_upstream_that_was_named(launch):
    with pytest.raises(SetupError, match="a key or a base URL"):
        launch("opencode", config=NAMED)


def test_each_way_gets_its_own_requests_and_never_the_key_that_transom_holds(server, tmp_path):
    @asynccontextmanager
    async def client(ways):
        config = Config(upstream={"url": server.url, "api_key_env": "HELD"}, store={"url": str(tmp_path / "db")})
        app = App(settings := Settings(config, None, {}), {"HELD": held.key})
        async with app.opened(), switch(settings, ways, lambda headers: None, app) as front:
            yield httpx2.AsyncClient(transport=httpx2.ASGITransport(front), base_url=HERE)

    async def main():
        ways = {
            "/via/0/a/v1": Way(other.url),
            "/via/1/a": Way(other.url.removesuffix("/v1")),
            "/via/2/b/v1": Way(None, (("x-login", other.url),)),
        }
        async with client(ways) as http:
            for path, headers in [
                ("/via/0/a/v1/chat/completions", {}),
                ("/via/1/a/v1/messages", {}),
                ("/via/2/b/v1/chat/completions", {"x-login": "1"}),
                ("/via/2/b/v1/chat/completions", {}),
            ]:
                body = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
                answer = await http.post(path, json=body, headers={"authorization": f"Bearer {own.key}", **headers})
                assert answer.headers["x-transom-window"] == "1"

    with Server() as other:
        held, own = server.model(), other.model()
        asyncio.run(main())
    assert [request.api for request in own.requests] == ["chat", "messages", "chat"]
    assert len(held.requests) == 1
    assert held.key not in str([request.headers for request in own.requests] + other.other_requests)


@pytest.mark.parametrize(
    ("setting", "address"),
    [
        ("", "http://127.0.0.1:11434"),
        (":8000", "http://127.0.0.1:8000"),
        ('"box.test"', "http://box.test:11434"),
        ("[::1]", "http://[::1]:11434"),
        ("https://box.test/ollama", "https://box.test/ollama"),
    ],
)
def test_ollama_reaches_the_host_that_it_would_have(launch, setting, address):
    launched = launch("ollama run tiny", env={"OLLAMA_HOST": setting})
    assert leads_to(launched, launched.variables["OLLAMA_HOST"]) == address


def test_ollamas_server_is_not_a_client(launch):
    with pytest.raises(SetupError, match="Start its server without"):
        launch("ollama serve")
