"""`transom status`, and the JSON and filters of `transom show`."""

import asyncio
import json
import re
import sqlite3
import subprocess
from contextlib import closing

import pytest
from typer.testing import CliRunner

from tests.cli import TRANSOM, environment
from tests.harness import Conversation, Error, profile
from tests.harness.moves import roll
from tests.plain import eventually
from tests.stores import FORMATS, restore
from tests.test_dashboard import fail, name_of, saving_less_than_its_output
from transom.cli.main import make_app

SMALL = profile(context_window=6000)
SESSION, USER = "6f1c2a9e-status-session", "ann@example.test"
HOSTILE = "\x1b]0;title\x07 \x9b2J \u202e"


@pytest.fixture(scope="module")
def run(shared_proxy):
    def run(*arguments):
        done = CliRunner().invoke(make_app(), [*arguments, "--store", str(shared_proxy.store)], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout) if "--json" in arguments else done.stdout

    return run


@pytest.fixture(scope="module")
def talks(server, shared_proxy, run):
    """A main line in its second window, then its sub-agent, then another user's conversation under the same key."""
    model, session = server.model(), {"x-claude-code-session-id": SESSION}
    agents = {**session, "x-claude-code-agent-id": "a1"}
    talks = main, agent, other = [
        Conversation(shared_proxy.url, model, SMALL.name, "chat", headers=headers, user=user)
        for headers, user in ((session, USER), (agents, USER), ({}, "bob"))
    ]
    main.say("Paint the shed.")
    roll(main, f"Half done. {HOSTILE}")
    for talk in (agent, agent, other):
        talk.say("Count the planks.")
    fail(other, Error(500, "Broken."))
    eventually(lambda: "request failed" in run("status", name_of(other)))
    return talks


def test_status_is_about_the_main_line_of_the_session_on_stdin_and_loads_little(talks, shared_proxy):
    given = json.dumps({"session_id": SESSION, "cwd": "/", "model": {"id": "m"}})
    env = environment(TRANSOM_STORE=str(shared_proxy.store), PYTHONPROFILEIMPORTTIME="1")
    done = subprocess.run([TRANSOM, "status"], input=given, env=env, capture_output=True, text=True, check=True)
    found = re.fullmatch(r"Transom: window 2 · (\d+) of ([\d.]+)k \((\d+)%\) · cost [\d.]+x as much\n", done.stdout)
    assert float(found[2]) * 1000 - int(found[1]) == pytest.approx(talks[0].turns[-1].left, abs=5)
    assert not set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE)) & {"pydantic", "asyncio", "typer", "tiktoken"}


def test_status_takes_filters_and_never_falls_back_to_another_conversation(talks, run, tmp_path):
    assert "window 2" in run("status", "--user", USER, "--session", SESSION)
    assert "window 1" in run("status", name_of(talks[1])[:8])
    assert run("status", "--session", "another") == "Transom: no conversation yet\n"
    done = CliRunner().invoke(make_app(), ["status", "--session", "a", "--store", str(tmp_path / "none.db")])
    assert done.stdout == "Transom: no conversation yet\n" and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("version", "advice"), [(1, "Start a server of this version"), (99, "Upgrade")])
def test_status_names_another_format_and_leaves_the_store_as_it_is(tmp_path, version, advice):
    store = tmp_path / "store.db"
    asyncio.run(restore(str(store), json.loads((FORMATS / "1.json").read_text())))
    with closing(sqlite3.connect(store, isolation_level=None)) as connection:
        connection.execute("UPDATE meta SET value = ? WHERE name = 'version'", [version])
    before = store.read_bytes()
    done = CliRunner().invoke(make_app(), ["status", "--session", "a", "--store", str(store)], catch_exceptions=False)
    assert re.search(f"has format {version}, .* {advice}", done.stdout) and store.read_bytes() == before


def test_status_claims_no_saving_that_the_output_of_handoffs_has_eaten(run, start):
    talk = saving_less_than_its_output(start(SMALL))
    eventually(lambda: re.search(r"· input \d+% less, plus 20k output$", run("status", name_of(talk))))


def test_show_filters_by_tenant_and_by_a_user_that_is_not_stored(talks, run, shared_proxy):
    main, agent, other = map(name_of, talks)
    mine = run("show", "--json", "--user", USER)
    [row] = mine["conversations"]
    assert (row["id"], [side["id"] for side in row["sides"]], mine["incidents"]) == (main, [agent], [])
    tenants = run("show", "--json", "--tenant", row["tenant"])
    assert [one["id"] for one in tenants["conversations"]] == [other, main]
    assert [(one["conversation"], one["status"]) for one in tenants["incidents"]] == [(other, 500)]
    listed = run("show", "--tenant", row["tenant"], "--user", "bob")
    assert other in listed and main not in listed and "The upstream answered 500" in listed
    assert "No conversation matches" in run("show", "--tenant", "nobody", "--user", USER)
    stored = b"".join(file.read_bytes() for file in shared_proxy.store.parent.glob("store.db*"))
    assert USER.encode() not in stored and SESSION.encode() not in stored


def test_show_prints_a_whole_conversation_as_json_that_is_safe_in_a_terminal(talks, run, shared_proxy):
    told = run("show", name_of(talks[0]), "--json")
    assert told["conversation"]["title"] == "Paint the shed."
    contents = told["windows"][1]["contents"]
    assert contents["handoff"] == f"Half done. {HOSTILE}" and contents["opening"] in talks[0].turns[-1].request.opening
    costs = told["conversation"]["costs"]
    assert f"cost: {costs['transom']:,} against {costs['everything']:,}" in run("show", name_of(talks[0]))
    raw = CliRunner().invoke(make_app(), ["show", name_of(talks[0]), "--json", "--store", str(shared_proxy.store)])
    assert not re.search("[\x1b\x07\x9b\u202e]", raw.stdout)
