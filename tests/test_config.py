"""Settings: how they are read, merged, refused and printed."""

import re
import tomllib
from importlib.resources import files

import pytest

from tests.cli import ROOT, transom
from transom import Config
from transom.config import routes
from transom.config.routes import read_catalog, route_for
from transom.config.sources import load_settings
from transom.errors import SetupError
from transom.window.limits import limits_for

LAYERED = """
[upstream]
url = "http://127.0.0.1:1"
[upstreams."far away"]
url = "https://example.test/openai/deployments/x?api-version=1"
[budget]
work_budget = 9000
tail_max_tokens = 100
seed_message = "Line one.\\nA \\"quote\\", [bold]markup[/], \\u001b[2J and \\u202e."
[models."*"]
tail_max_tokens = 200
max_hidden_rounds = 3
[models."o1-*"]
tail_max_tokens = 300
context_window = 20000
[models.thinker]
model = "o3-pro"
upstream = "far away"
litellm_options = {aws_region_name = "eu-west-1", extra_body = {top_k = 2}}
[keys.ci]
key_env = "CI_KEY"
models = ["o1-*"]
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "transom.toml"


@pytest.fixture
def load(file):
    def load(text, flags=None, **environment):
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_settings(file, flags or {}, environment)

    return load


@pytest.mark.parametrize(
    ("text", "key", "fix"),
    [
        ("[budget]\ncontext_windw = 1", "budget.context_windw", "Did you mean context_window?"),
        ("[budget]\ncontext-window = 1", "budget.", "Did you mean context_window?"),
        ("context_window = 1", "context_window", "belongs under [budget]"),
        ("[budget]\nport = 1", "budget.port", "belongs under [server]"),
        ("[budget]\nreminder_threshold_tokens = 1", "budget.", "Codex's name. Use reminder_threshold."),
        ("[models.m]\nauto_compact_fallback_prompt = ''", "models.m.", "Codex's name. Use fallback_prompt."),
        ("model_context_window = 1", "model_context_window", "Use context_window, under [budget]"),
        ("[features.token_budget]\nenabled = true", "features", "is [budget] here"),
        ("[upstream]\napi_key_header = 'api-key: sk-secret'", "upstream.api_key_header", "only the name"),
        ("[budgets]", "budgets", "Did you mean budget?"),
        ("[budget]\ncontext_window = 32k", "line 2", '"32k"'),
        ("[budget]\ncontext_window = 'lots'", "budget.context_window", 'such as 32768 or "32k"'),
        ("[budget]\ncontext_window = '32.768'", "budget.context_window", "whole number"),
        ("[budget]\ncontext_window = true", "budget.context_window", "write a number"),
        ("[budget]\nreminder_threshold = 0", "budget.reminder_threshold", "greater than 0"),
        ("[budget]\nfallback_buffer = -5", "budget.fallback_buffer", "greater than 0"),
        ("[budget]\nreminder_template = ' '", "budget.reminder_template", "remove the key"),
        (f"[budget]\nseed_message = '{'é' * 1001}'", "budget.seed_message", "shorten it to 2,000"),
        ("[budget]\ncarrier = 'system'", "budget.carrier", "'auto', 'developer' or 'inline'"),
        ("[budget]\nmin_work_multiple = nan", "budget.min_work_multiple", "should be"),
        ("[models.gpt-4.1]\ntools = false", "models.", '[models."gpt-4.1"]'),
        ("[models.m]\nupstream = 'cloud'", 'models."m".upstream', "add an [upstreams.cloud] table"),
        ("[models.m]\nlitellm = 5", "models.m.litellm:", "true, or LiteLLM's name"),
        ("[models.m]\nlitellm = 'true'", "models.m.litellm:", "without quotes"),
        ("[[models]]\nname = 'm'", "models", "[models.NAME]"),
        ("upstream = 'http://127.0.0.1:1'", "upstream", "Write [upstream]"),
        ("[upstream]\nurl = 'localhost:8080'", "upstream.url", "begins with http://"),
        ("[upstream]\nurl = 'http://me:sk-secret@host'", "upstream.url", "use api_key_env"),
        ("[upstream]\napi_key_env = 'sk-secret'", "upstream.api_key_env", "not the key itself"),
        ("[upstream]\napi_key = 'sk-secret'", "upstream.api_key", "api_key_env"),
        ("[upstreams.cloud]", "upstreams.cloud.url", "missing. Add it"),
        ("[upstreams.default]\nurl = 'http://host'", "upstreams.default", "choose another"),
        ("[server]\nport = 70000", "server.port", "65535"),
        ("[server]\nport = true", "server.port", "write a number"),
        ("[server]\nhost = ''", "server.host", "127.0.0.1"),
        ("[server]\nhost = 'localhost:8787'", "server.host", "no port"),
        ("[server]\nallowed_origins = 'http://a'", "server.allowed_origins", "in square brackets"),
        ("[store]\nurl = 'mysql://me:sk-secret@host'", "store.url", "postgresql://"),
        ("[keys.ci]", "keys.ci", "transom key new"),
        ("[keys.ci]\nsha256 = 'sk-secret'", "keys.ci.sha256", "not the key itself"),
        ("catalog = 3", "catalog", "table"),
        ("[budget]".encode("utf-16"), "", "Save it as UTF-8"),
    ],
)
def test_a_bad_config_names_the_file_the_key_and_the_fix(load, file, text, key, fix):
    with pytest.raises(SetupError) as refusal:
        load(text)
    [message] = str(refusal.value).splitlines()
    assert message.startswith(f"{file}: ")
    assert key in message
    assert fix in message
    assert "sk-secret" not in message


def test_a_bad_flag_or_variable_is_named_and_not_the_file(load):
    with pytest.raises(SetupError, match=r"^TRANSOM_PORT: .*\n--context-window: "):
        load("", {"context_window": "big"}, TRANSOM_PORT="http")


def test_the_command_stops_on_a_bad_config_and_keeps_its_text_plain(file):
    assert "cannot read the config file" in transom("config", env={"TRANSOM_CONFIG": str(file)}, status=2).stderr
    file.write_text('[budget]\n"\\u001b[2J" = 1\nwork_budget = 0')
    lines = transom("config", "--config", file, status=2).stderr.splitlines()
    assert len(lines) == 2
    assert r'budget."\u001b[2J": unknown key' in "".join(lines)


def test_files_as_windows_saves_them(load):
    saved = LAYERED + '[models.m]\nguidance_message = """\none\ntwo"""\n'
    assert load("\ufeff" + saved.replace("\n", "\r\n")).config == load(saved).config


@pytest.mark.parametrize(
    ("written", "tokens"),
    [("32768", 32768), ("32_768", 32768), ("'32k'", 32768), ("' 32 K '", 32768), ("'32,768'", 32768), ("'1.5k'", 1536)],
)
def test_amounts(load, written, tokens):
    assert load(f"[budget]\ncontext_window = {written}").config.budget.context_window == tokens


@pytest.mark.parametrize(
    ("written", "base"),
    [
        *[(f"http://host:8080{end}", "http://host:8080/v1") for end in ("", "/", "/v1", "/v1/", "/V1", "/v1/models")],
        (" http://[::1]:8080/v1/chat/completions ", "http://[::1]:8080/v1"),
        ("https://host/api", "https://host/api/v1"),
        ("https://host/v1beta/openai/", "https://host/v1beta/openai"),
        ("https://host/openai/deployments/x?api-version=1", "https://host/openai/deployments/x"),
    ],
)
def test_urls(load, written, base):
    assert load(f"[upstream]\nurl = '{written}'").config.upstream.base_url == base


def test_each_layer_overrides_the_one_before_key_by_key(load):
    def window(text="", flags=None, **environment):
        route = route_for(load(text, flags, **environment), "O3-pro-2")
        return route.settings.output_reserve, route.sources["output_reserve"]

    assert window() == (32768, 'catalog "o[13]-pro*"')
    assert window(text := "[budget]\nwork_budget = 9000\n")[0] == 32768
    assert window(text := text + "output_reserve = 1\n") == (1, "[budget]")
    assert window(text := '[models."o3-*"]\noutput_reserve = 3\n' + text) == (3, '[models."o3-*"]')
    assert window(text := text + '[models."*"]\noutput_reserve = 2\n')[0] == 3
    assert window(text := "[models.o3-pro-2]\noutput_reserve = 4\n" + text)[0] == 4
    assert window(text, TRANSOM_OUTPUT_RESERVE="")[0] == 4
    assert window(text, TRANSOM_OUTPUT_RESERVE="5") == (5, "TRANSOM_OUTPUT_RESERVE")
    assert window(text, {"output_reserve": "6"}, TRANSOM_OUTPUT_RESERVE="5") == (6, "--output-reserve")
    assert route_for(load(text), "o3-pro-2").settings.work_budget == 9000
    assert route_for(load("catalog = false"), "o3-pro-2").settings.output_reserve is None


def test_variables(load):
    variables = {"TRANSOM_ALLOWED_HOSTS": "a, b", "TRANSOM_FALLBACK_PROMPT": "", "TRANSOM_TOOLS": "false"}
    config = load("", OPENAI_BASE_URL="http://127.0.0.1:8787/v1", **variables).config
    assert (config.server.allowed_hosts, config.budget.fallback_prompt, config.budget.tools) == (["a", "b"], "", False)
    assert config.upstream.url == "https://api.openai.com/v1"


def test_a_bad_catalog_entry_is_skipped_with_a_warning(caplog):
    assert list(read_catalog("odd = 3\n[bad]\nreminder_threshold = -1\n[good]\ntools = false")) == ["good"]
    assert [record.args[0] for record in caplog.records] == ["odd", "bad"]
    shipped = (files("transom") / "data/catalog.toml").read_text("utf-8")
    assert list(read_catalog(shipped)) == list(tomllib.loads(shipped))


@pytest.mark.parametrize("model", [None, "o1-mini", "thinker"])
def test_printed_settings_give_the_same_again_under_another_catalog(load, file, monkeypatch, model):
    variables = {"TRANSOM_MAX_HIDDEN_ROUNDS": "5", "TRANSOM_AGENT_NAME": "Zoë", "PYTHONIOENCODING": "ascii"}
    before = load(LAYERED, {"context_window": "32k"}, **variables)
    names = [model] if model else ["o1-mini", "thinker", "gpt-5-pro", "other"]
    expected = [dict(route_for(before, name).settings) for name in names]
    flags = "--config", file, "--context-window", "32k", *(["--model", model] if model else [])
    printed = transom("config", *flags, env=variables).stdout

    monkeypatch.setattr(routes, "_catalog", lambda: read_catalog('["*"]\ntools = false\noutput_reserve = 7'))
    after = load(printed)
    assert [dict(route_for(after, name).settings) for name in names] == expected
    tables = {"server", "store", "upstream", "upstreams", "keys", "rollout"}
    assert after.config.model_dump(include=tables) == before.config.model_dump(include=tables)
    sources = dict(re.findall(r"^(\w+) = .*  # (.*)$", printed, re.M))
    assert sources["context_window"] == "--context-window"
    assert sources["max_hidden_rounds"] == "TRANSOM_MAX_HIDDEN_ROUNDS"
    assert sources["port"] == "default"
    assert sources["key_env"] == str(file)
    assert model != "o1-mini" or (sources["tools"], sources["work_budget"]) == ('catalog "o1-mini*"', "[budget]")
    assert not re.search("[\x1b\u202e]", printed)


def test_printed_settings_hold_no_secret(load, file):
    load("""
        upstream = {url = "https://host/v1?api-version=1&key=hush", api_key_env = "UPSTREAM_KEY"}
        store = {url = "postgresql://me:hush@hush@db/transom?password=hush&sslmode=require"}
        [models.m.litellm_options]
        aws_secret_access_key = "hush"
        extra_headers = {x-team = "hush"}
        api_base = "https://me:hush@host"
        max_tokens = 5
    """)
    printed = transom("config", "--config", file, env={"UPSTREAM_KEY": "hush"}).stdout
    assert "hush" not in printed
    assert printed.count("a secret is left out") == 3
    config = load(printed).config
    assert config.store.url == "postgresql://me@db/transom?sslmode=require"
    assert config.models["m"].litellm_options == {"api_base": "https://me@host", "max_tokens": 5}


def test_the_example_loads_with_every_commented_setting_turned_on(load):
    example = (ROOT / "config/example.toml").read_text()
    assert not load(example).config.keys
    assert load(re.sub(r"(?m)^# (?=\[|\w+ = )", "", example)).config.models["smart"].upstream == "cloud"


def test_the_configs_in_the_docs_load(load):
    pages = [(ROOT / "docs" / name).read_text() for name in ("configuration.md", "deployment.md")]
    blocks = re.findall(r"```toml\n(.*?)```", "".join(pages), re.S)
    assert blocks
    for block in blocks:
        load(block)


def test_the_codex_preset(load):
    budget = route_for(load((ROOT / "config/codex.toml").read_text()), "gpt-5").settings
    limits = limits_for(budget, 272_000, 5000, 32_000)
    assert (limits.limit, limits.threshold, limits.buffer, budget.history_notes) == (244_800, 6144, 16_384, False)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"budget": {"work_budgt": 1}}, "Config: budget.work_budgt: unknown key. Did you mean work_budget?"),
        ({"modles": {}}, "Config: modles: unknown key. Did you mean models?"),
        ({"work_budget": 1}, "Config: work_budget: unknown key. It belongs under [budget]."),
        ({"store": "a.db"}, "Config: store: this must be a dict, with the keys of that table."),
        ({"keys": {"a": {"sha256": "sk-secret"}}}, "Config: keys.a.sha256: write the 64 hex digits"),
    ],
)
def test_a_fault_in_a_programs_config_names_its_fix(tables, message):
    with pytest.raises(SetupError, match=f"^{re.escape(message)}") as raised:
        Config(**tables)
    assert "sk-secret" not in str(raised.value)
