"""The commands that look into things, as real processes."""

import re
import runpy
import subprocess
import sys
import tomllib
from importlib.metadata import version

import httpx2
import pytest

from tests.cli import ROOT, transom, wait_for
from tests.harness import Error, Server, calls, free_port, profile, words
from tests.harness.moves import begin_work, chat_until, roll, use

SMALL = profile(context_window=4000)
CAPPED = profile(context_window=4000, tool_output_max_tokens=900)
UNSIZED = profile("a-model-of-no-known-size")
TOOLLESS = profile(context_window=4000, tools=False)
HOSTILE = "[bold red]x[/] [/oops] :smile: \x1b]0;title\x07 \x9b2J \u202e\r"
HARMLESS = r"[bold red]x[/] [/oops] :smile: \u001b]0;title\u0007 \u009b2J \u202e\u000d"


def conversation(talk):
    return talk.turns[0].headers["x-transom-conversation"]


def test_the_version_needs_no_heavy_import():
    done = transom("--version", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.stdout == f"transom {version('transom')}\n"
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert "typer" in imported
    assert not imported & {"pydantic", "aiohttp", "tiktoken", "litellm", "uvicorn"}


def test_the_generated_references_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]():
        assert path.read_text("utf-8") == text, f"{path.name} is stale: run `make docs`"


def test_show_tells_each_step_and_all_that_was_added(start, proxy):
    talk = start(CAPPED, tools=["read"])
    begin_work(talk)
    talk.give(words(3000))
    use(talk, "context_notes", action="write", name="plan", text=f"Keep {HOSTILE} in mind.")
    chat_until(talk, 2, size=150)
    talk.say(words(400))
    roll(talk, "The parser is renamed.")

    shown = transom("show", conversation(talk)[:10].upper(), "--store", proxy.store).stdout
    rows = re.findall(r"^ *\d+ +[-\d]+ +\d+ +(new|history|call id) +([\d,]+) +([\d,]+) +\d+ *(.*)$", shown, re.M)
    assert [row[0] for row in rows] == ["new", *["history"] * (len(talk.turns) - 1)]
    for (_, used, limit, events), turn in zip(rows, talk.turns, strict=True):
        assert max(0, int(limit.replace(",", "")) - int(used.replace(",", ""))) == turn.left
        assert set(re.findall(r"(?<!:)\b[a-z-]+", events)) == turn.events
    assert re.findall(r"^Window (\d)", shown, re.M) == ["1", "2", "3"]
    assert "\nStep 2: cut in message #2\n" in shown
    assert f"Keep {HARMLESS} in mind." in shown
    assert not re.search("[\x1b\x07\x9b\u202e]", shown)
    assert "No reminder: the window closed before the threshold (rollover: asked)" in shown
    assert "No reminder yet" in shown
    assert talk.model.key not in shown

    quoted = "\n".join(re.findall(r"^  \| ?(.*)$", shown, re.M))
    sent = "\n".join(message.text for turn in talk.turns for message in turn.request.messages)
    added = set(re.findall(r"<(context_(?:guidance|window|reminder|fallback))>(.*?)</\1>", sent, re.S))
    assert {tag for tag, _ in added} >= {"context_guidance", "context_window", "context_reminder"}
    assert all(text in quoted for _, text in added)
    assert quoted.count("The parser is renamed.") == 1


@pytest.mark.parametrize(
    ("settings", "rules", "why"),
    [
        (UNSIZED, (), "the limit is unknown"),
        (TOOLLESS, (), "this window went untouched"),
        (SMALL, ("no-tools",), "the upstream refused Transom's tools"),
    ],
)
def test_show_says_why_no_reminder_came_and_why_a_history_was_unknown(start, proxy, settings, rules, why):
    talk = start(settings, rules=rules)
    talk.add("user", "Hello.")
    talk.add("assistant", "A reply from elsewhere.")
    talk.say("Go on.")
    shown = transom("show", conversation(talk), "--store", proxy.store).stdout
    assert f"No reminder: {why}" in shown
    assert "The proof `unknown` means" in shown


def test_forget_deletes_one_conversation_or_a_tenants_also_from_a_running_server(start, proxy):
    first, kept = start(SMALL), start(profile(f"odd {HOSTILE}"))
    second = start(SMALL, model=first.model)
    for number, talk in enumerate((first, second, kept)):
        talk.say(f"Hello {number}.")
    use(first, "context_notes", action="write", name="secret", text="The cake is in the attic.")
    store = "--store", proxy.store

    listed = transom("show", *store, "--limit", 10**6).stdout
    assert f"odd {HARMLESS}" in listed
    tenant = re.search(rf"{conversation(second)} +(\w+)", listed)[1]
    assert "Deleted 1 conversation." in transom("forget", conversation(first), *store).stdout
    assert "No conversation's id" in transom("show", conversation(first), *store, status=1).stderr
    assert "Deleted 1 conversation." in transom("forget", "--tenant", tenant, *store).stdout
    assert "no conversation" in transom("forget", conversation(first)[:8], *store, status=1).stderr
    listed = transom("show", *store, "--limit", 10**6).stdout
    assert (conversation(kept) in listed, tenant in listed) == (True, False)
    wait_for(lambda: "attic" not in first.fork().say("And now?").request.raw.decode())


def test_a_mistyped_command_deletes_and_creates_nothing(tmp_path):
    assert "either" in transom("forget", "--store", tmp_path / "none.db", status=2).stderr
    assert "no store at" in transom("show", "--store", tmp_path / "none.db", status=2).stderr
    assert not list(tmp_path.iterdir())


def test_a_new_key_opens_the_proxy_for_its_models(launch, server):
    made = transom("key", "new", "ci.eu", "--model", "small*", "--admin")
    key = re.search(r"sk-transom-\S{40,}", made.stderr)[0]
    assert key not in made.stdout
    proxy = launch(tomllib.loads(made.stdout))
    with httpx2.Client(base_url=proxy.url, trust_env=False, verify=False) as http:

        def status(key, model):
            body = {"model": model, "messages": [{"role": "user", "content": "Hi"}]}
            return http.post("/v1/chat/completions", json=body, headers={"authorization": f"Bearer {key}"}).status_code

        assert [status(key, "small-1"), status(key, "large"), status(key + "x", "small-1")] == [200, 403, 401]
        assert http.get("/metrics", headers={"authorization": f"Bearer {key}"}).status_code == 200
    assert "name is up to 64" in transom("key", "new", "a]\n[b", status=2).stderr


@pytest.fixture
def doctor(tmp_path):
    """Returns the findings by subject. Its upstream is its own, since the list of models matters."""
    with Server() as server:

        def doctor(model, *flags, status=0, env=None, url=server.url):
            flags = "--upstream", url, "--store", tmp_path / "store.db", "--key-env", "KEY", *flags
            done = transom("doctor", *flags, env={"KEY": model.key, **(env or {})}, status=status)
            assert model.key not in done.stdout + done.stderr
            found = re.findall(r"^(ok|warn|fail) +(\w+) +(.*(?:\n .*)*)", done.stdout, re.M)
            return {subject: " ".join([verdict, *text.split()]) for verdict, subject, text in found}

        doctor.server = server
        yield doctor


def test_doctor_finds_the_window_its_source_and_working_tools(doctor, api):
    doctor.server.listed["big"] = 20_000
    model = doctor.server.model()
    model.queue(calls("get_context_remaining"))
    found = doctor(model, "--model", "big", "--api", api, env={"TRANSOM_OUTPUT_RESERVE": "0"})
    assert list(found) == ["config", "store", "upstream", "model", "window", "budget", "reply", "tools"]
    assert all(finding.startswith("ok ") for finding in found.values()), found
    assert "20,000 tokens, from max_model_len" in found["window"]
    assert "the limit at 18,000 and the rollover at 19,000" in found["budget"]
    assert {request.api for request in model.requests} == {api}


def test_doctor_says_why_the_window_is_unknown_and_that_tools_are_refused(doctor):
    found = doctor(doctor.server.model(rules=["no-tools"]), env={"TRANSOM_CONTEXT_WINDOWS": "8k"})
    assert found["model"] == "ok scripted"
    assert re.match("warn unknown: .*--context-window", found["window"])
    assert "no reminder comes" in found["budget"]
    assert re.match("warn The upstream refuses tools.*--jinja", found["tools"])
    assert "Did you mean TRANSOM_CONTEXT_WINDOW?" in found["config"]


def test_doctor_fails_on_a_refused_key_and_names_a_window_with_no_room(doctor):
    model = doctor.server.model()
    model.queue(Error(401, f"Incorrect API key: {model.key}"))
    found = doctor(model, "--context-window", "1000", status=1)
    assert re.match("fail .*refuses the key.*api_key_env", found["reply"])
    assert "leaves a room of" in found["budget"]


def test_doctor_reports_a_dead_upstream_and_a_broken_store_together(doctor, tmp_path):
    (tmp_path / "store.db").write_text("This is not a database, though it is long enough to be taken for one.")
    found = doctor(doctor.server.model(), "--model", "m", url=f"http://127.0.0.1:{free_port()}", status=1)
    assert re.match("fail .*not a database.*set another store", found["store"])
    assert re.match("fail .*Connection refused.*--upstream", found["upstream"])


def test_the_package_runs_as_a_module():
    done = subprocess.run([sys.executable, "-m", "transom", "key", "--help"], capture_output=True, text=True)
    assert "transom key" in done.stdout
