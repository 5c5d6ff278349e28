"""`transom run`, with real commands, signals and a terminal."""

import json
import os
import pty
import re
import shlex
import signal
import socket
import subprocess
import sys

import pytest

from tests.cli import TRANSOM, environment, is_up, transom
from tests.harness import Reply, words
from transom.cli.account import is_own_by_process, is_own_in_proc

CHAT = """
import json, os, sys, urllib.error, urllib.request

def chat(history, headers={}):
    request = urllib.request.Request(
        os.environ["OPENAI_BASE_URL"] + "/chat/completions",
        json.dumps({"model": "scripted", "messages": history}).encode(),
        {"authorization": "Bearer " + os.environ["KEY"], **headers},
    )
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]
"""
LISTENER = """
import signal, sys
heard = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
print("ready", flush=True)
while (number := signal.sigwait(heard)) != signal.SIGTERM:
    print(number.name, flush=True)
print("SIGTERM", flush=True)
sys.exit(9)
"""


@pytest.fixture
def run(server, tmp_path):
    return ["run", "--upstream", server.url, "--store", str(tmp_path / "store.db")]


def test_a_command_talks_past_its_window_and_keeps_its_terminal(run, server, tmp_path):
    model = server.model(4000)
    script = f"""{CHAT}
history = []
for n in range(12):
    history.append({{"role": "user", "content": f"Question {{n}}: {words(500)}"}})
    # Ending in a rollover leaves no prepared handoff that is yet to be billed.
    history.append(chat(history, {{"x-transom": "rollover"}} if n == 11 else {{}}))
print(json.dumps([dict(os.environ), sys.stdin.read(), sys.argv[1:]]))
print("its own stderr", file=sys.stderr)
sys.exit(7)
"""
    env = {"KEY": model.key, "http_proxy": server.url.removesuffix("/v1"), "NO_PROXY": "intranet"}
    flags = ["--context-window", "4000", "--log", tmp_path / "log"]
    done = transom(*run, *flags, "--", sys.executable, "-c", script, "--help", env=env, input="typed", status=7)

    seen, typed, arguments = json.loads(done.stdout)
    assert (typed, arguments) == ("typed", ["--help"])
    assert seen["OPENAI_BASE_URL"] == seen["OPENAI_API_BASE"] == seen["ANTHROPIC_BASE_URL"] + "/v1"
    assert seen["no_proxy"] == seen["NO_PROXY"] == "intranet,127.0.0.1,localhost"
    assert "TIKTOKEN_CACHE_DIR" not in seen
    assert not is_up(seen["ANTHROPIC_BASE_URL"])

    first, own, *summary = done.stderr.splitlines()
    assert "in OPENAI_BASE_URL, OPENAI_API_BASE, ANTHROPIC_BASE_URL, and passes requests on to openai at " in first
    assert server.url.split("/")[2] in first
    assert own == "its own stderr"
    assert all(line.startswith("transom: ") for line in summary)
    windows = len({request.window for request in model.requests})
    assert windows > 1
    assert "and the model takes 4,000. Resume it only through Transom" in summary[-2]
    assert summary[-1].startswith(f"transom: The session has had {windows} context windows. Its input cost ")
    assert summary[-1].endswith("so this comparison favours Transom.")
    conversation = re.search(r"transom show (\w+) --store \S+store.db", done.stderr)[1]
    assert (tmp_path / "log").read_text().count(f'"conversation":"{conversation}"') == 12


@pytest.mark.parametrize(("turns", "verb"), [(3, "lost"), (40, "saved")])
def test_the_last_line_has_the_main_lines_windows_and_the_saving_or_the_loss(run, server, turns, verb):
    model = server.model()
    script = f"""{CHAT.replace("scripted", "gpt-4o")}
history = []
for n in range({turns}):
    history.append({{"role": "user", "content": f"Question {{n}}: {words(2000)}"}})
    history.append(chat(history))
chat([{{"role": "user", "content": "Write a title."}}])
"""
    done = transom(*run, "--work-budget", "12k", sys.executable, "-c", script, env={"KEY": model.key})

    said = re.fullmatch(
        r"transom: The session has had (\d+) context windows?\. At list prices, Transom (\w+) .* "
        r"\((\d+)% of the input's cost\) against sending the whole history each time\.",
        done.stderr.splitlines()[-1],
    )
    assert (int(said[1]), said[2]) == (
        1 + len({request.opening for request in model.requests if request.opening}),
        verb,
    )
    whole = 2010 * turns * (turns + 1) / 2
    assert int(said[3]) == pytest.approx(100 * abs(1 - sum(map(model.size, model.requests)) / whole), abs=3)
    assert "Resume it only" not in done.stderr


def test_the_resume_command_repeats_transoms_flags_and_no_secret(run, tmp_path):
    (claude := tmp_path / "claude").write_text("#!/bin/sh\n")
    claude.chmod(0o700)
    command = [*run, "--work-budget", "none", "--", str(claude), "--settings"]
    done = transom(*command, '{"env": {"ANTHROPIC_API_KEY": "hush"}}', "-c", env={"HOME": str(tmp_path)}, cwd=tmp_path)
    shown = done.stderr.partition("To resume through Transom: ")[2]
    assert shlex.split(shown) == ["transom", *command, "AS_BEFORE", "--continue"]


def test_all_of_a_commands_conversations_are_one_rollout_and_the_next_run_is_another(run, server):
    model = server.model(script=Reply("Done.", usage=(600, 10)))
    script = f"""{CHAT}
for n in range(3):
    try:
        print(chat([{{"role": "user", "content": f"Task {{n}}"}}])["content"])
    except urllib.error.HTTPError as error:
        print(error.code)
"""
    for _ in range(2):
        flags = ["--rollout-limit-tokens", "1k", "--work-budget", "none"]
        done = transom(*run, *flags, sys.executable, "-c", script, env={"KEY": model.key})
        assert done.stdout.split() == ["Done.", "Done.", "429"]
        assert "1 request failed: 429 rollout_limit_exceeded" in done.stderr
        assert "No limit was known for scripted" in done.stderr


def test_the_last_lines_say_when_the_system_prompt_fills_the_models_window(run, server):
    model = server.model()
    script = f"""{CHAT}
chat([{{"role": "system", "content": "{words(5000)}"}}, {{"role": "user", "content": "Hello."}}])
"""
    done = transom(*run, "--context-window", "4000", sys.executable, "-c", script, env={"KEY": model.key})

    assert "scripted takes 4,000 tokens, and the system prompt and tools leave too few" in done.stderr
    for untrue in ("No limit was known", "Resume it only", "favours Transom"):
        assert untrue not in done.stderr


def test_a_command_that_is_missing_or_killed_has_the_status_that_a_shell_gives(run):
    assert "cannot run no-such-command" in transom(*run, "--", "no-such-command", status=127).stderr
    assert "No request came" in transom(*run, "--", "sh", "-c", "kill -9 $$", status=137).stderr


def test_signals_are_passed_on(run):
    command = [TRANSOM, *run, "--", sys.executable, "-c", LISTENER]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True, start_new_session=True) as it:
        assert it.stdout.readline() == "ready\n"
        for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGTERM):
            it.send_signal(number)
            assert it.stdout.readline() == f"{number.name}\n"
    assert it.returncode == 9


def test_a_terminals_ctrl_c_reaches_the_command_once(run):
    keyboard, terminal = pty.openpty()
    log_in = "import os, sys; out = os.dup(1); os.login_tty(0); os.dup2(out, 1); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", log_in, TRANSOM, *run, "--", sys.executable, "-c", LISTENER]
    with subprocess.Popen(command, env=environment(), stdin=terminal, stdout=subprocess.PIPE, text=True) as it:
        assert it.stdout.readline() == "ready\n"
        # Held back until the command has taken the terminal's, so that a second one could not merge with it.
        it.send_signal(signal.SIGSTOP)
        os.write(keyboard, b"\x03")
        first = it.stdout.readline()
        it.send_signal(signal.SIGCONT)
        it.send_signal(signal.SIGUSR1)
        second = it.stdout.readline()
        it.terminate()
        rest = it.stdout.read()
    os.close(keyboard)
    os.close(terminal)
    assert (first, second, rest, it.returncode) == ("SIGINT\n", "SIGUSR1\n", "SIGTERM\n", 9)


def say_in(folder, run, model, text, *flags):
    """Runs a command that says one thing. Returns what the model was shown."""
    script = f"{CHAT}\nchat([{{'role': 'user', 'content': {text!r}}}])"
    folder.mkdir(exist_ok=True)
    transom(*run, *flags, "--", sys.executable, "-c", script, cwd=folder, env={"KEY": model.key})
    return model.requests[-1].text


@pytest.mark.parametrize("flags", [[], ["--no-archive"]], ids=["default", "off"])
def test_the_archive_is_on_unless_it_is_turned_off(run, server, tmp_path, flags):
    say_in(tmp_path / "shed", run, server.model(), "The gate is Quillon.", *flags)
    assert (b"Quillon" in b"".join(file.read_bytes() for file in tmp_path.glob("store.db*"))) == (not flags)


@pytest.mark.slow
def test_a_memory_is_a_folders_whichever_key_is_used(run, server, tmp_path):
    say_in(tmp_path / "shed", run, server.model(), "The gate is Quillon.", "--remember")
    assert "Quillon" in say_in(tmp_path / "shed", run, server.model(), "What is the gate?", "--remember")
    assert "Quillon" not in say_in(tmp_path / "barn", run, server.model(), "What is the gate?", "--remember")


@pytest.mark.slow
def test_a_memory_in_the_settings_keeps_end_users_apart_under_run(run, server, tmp_path):
    model = server.model()
    script = """
import os, openai
client = openai.OpenAI(api_key=os.environ["KEY"])
for user, text in ("ann", "The gate is Quillon."), ("ann", "What is the gate?"), ("bob", "What is that gate?"):
    client.chat.completions.create(model="scripted", messages=[{"role": "user", "content": text}], user=user)
"""
    (config := tmp_path / "app.toml").write_text('[store]\nremember = "user"\n')
    transom(*run, "--config", config, "--", sys.executable, "-c", script, env={"KEY": model.key})
    assert ["Quillon" in request.text for request in model.requests] == [True, True, False]


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can act as another account.")
def test_another_account_is_refused_the_memory_although_it_has_the_address_and_the_key(run, server):
    model = server.model()
    script = f"""{CHAT}
chat([{{"role": "user", "content": "The gate is Quillon."}}])
chat([{{"role": "user", "content": "What is the gate?"}}])
os.setuid(65534)
try:
    chat([{{"role": "user", "content": "What is that gate?"}}])
except urllib.error.HTTPError as error:
    print(error.code, json.load(error)["error"]["code"])
"""
    done = transom(*run, "--remember", "--", sys.executable, "-c", script, env={"KEY": model.key})
    assert done.stdout == "403 other_account\n"
    assert ["Quillon" in request.text for request in model.requests] == [True, True]


@pytest.mark.parametrize("is_own", [is_own_by_process, *[is_own_in_proc] * (sys.platform == "linux")])
def test_only_an_open_connection_counts_as_the_accounts_own(is_own):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            accepted, client = listener.accept()
            assert is_own(client, listener.getsockname()) and not is_own(client, ("127.0.0.1", 1))
        with accepted:
            assert not is_own(client, listener.getsockname())
