"""Ollama's own clients, through Transom, to a real Ollama with a real model."""

import json
import os
import pty
import re
import select
import subprocess
import termios
from pathlib import Path

import httpx2
import pytest

from tests.cli import TRANSOM
from tests.clients.programs import ROOT
from tests.harness import Conversation, Model, Proxy, words
from transom.upstream.discovery import LocalServer, discover

from .server import MODEL, PERSONA, TOOLS_TEMPLATE, WINDOW, client_home, create_model

PYTHON = ROOT / ".cache/ollama/python/bin/python"
ESCAPES = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")


def type_into(command, home, converse):
    """Only on a terminal does Ollama's command line keep a history."""
    keyboard, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (50, 4000))

    def until_prompt():
        shown = b""
        while b"Send a message" not in shown:
            assert select.select([keyboard], [], [], 600)[0], shown[-500:]
            shown += os.read(keyboard, 65536)
        return ESCAPES.sub("", shown.decode(errors="replace"))

    def say(text):
        os.write(keyboard, text.encode() + b"\r")
        return until_prompt()

    with subprocess.Popen(command, env=home.env, stdin=terminal, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        try:
            until_prompt()
            converse(say)
            os.write(keyboard, b"/bye\r")
            process.wait(60)
        finally:
            process.kill()
            os.close(keyboard)


@pytest.mark.parametrize("rambles", [True])
def test_the_cli(chat):
    """A handoff that runs to its max tokens shows that those keep it inside the window."""
    command = [os.environ["OLLAMA_PROGRAM"], "run", MODEL]
    type_into(command, chat.home, lambda say: chat.check_three_rollovers(say, WINDOW))


def test_the_cli_under_transom_run_keeps_the_modelfiles_persona(chat, tmp_path):
    chat.home.env["OLLAMA_HOST"] = chat.tap.url.removesuffix("/v1")
    log = tmp_path / "run.log"
    command = [TRANSOM, "run", "--log", log, "--", os.environ["OLLAMA_PROGRAM"], "run", MODEL]
    type_into(command, chat.home, lambda say: say("Hello"))
    [request] = chat.answered()
    assert [(message.role, message.text) for message in request.messages] == [("user", "Hello")]
    assert "treated as small, since Ollama reports 0.1 billion parameters" in log.read_text()


@pytest.mark.parametrize(
    ("name", "options"),
    # A call that lacked either option would make Ollama load the model again.
    [("ollama", {"num_batch": 256}), ("langchain", {"num_ctx": 1792})],
)
def test_a_library(chat, name, options):
    def say(text):
        print(text, file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    command = [PYTHON, "-P", Path(__file__).with_name("libraries.py"), name, MODEL, json.dumps(options)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=chat.home.env, text=True, **pipes) as process:
        chat.check_three_rollovers(say, options.get("num_ctx", WINDOW))


def test_what_ollama_truncates_direct_is_refused_through_transom(chat):
    """It also shows that Ollama's log tells of truncations and loads, on which the other tests rely."""
    body = {"model": MODEL, "messages": [{"role": "user", "content": words(300)}], "options": {"num_ctx": 256}}
    with httpx2.Client(trust_env=False, timeout=600) as http:
        through = http.post(f"{chat.proxy.url}/api/chat", json=body)
        assert through.status_code == 400 and "exceed" in through.json()["error"]
        assert (chat.ollama.truncations(), chat.ollama.loads()) == ([], 1)
        http.post(f"{chat.ollama.url}/api/chat", json=body | {"options": {"num_ctx": 288}}).raise_for_status()
    assert chat.ollama.truncations() and chat.ollama.loads() == 2


def test_a_saved_chat_that_is_longer_than_the_window_goes_on(chat):
    saved = [{"role": "user", "content": words(300)}, {"role": "assistant", "content": "Noted."}]
    model = {"model": "saved", "from": MODEL, "messages": saved, "parameters": {"num_ctx": 256}}
    with httpx2.Client(base_url=chat.proxy.url, trust_env=False, timeout=600) as http:
        http.post("/api/create", json=model).raise_for_status()
        body = {"model": "saved", "messages": [{"role": "user", "content": "Hello"}], "stream": False}
        assert http.post("/api/chat", json=body).raise_for_status().json()["message"]["content"]
    assert "saved in the model" in chat.proxy.log


@pytest.mark.parametrize("config", [{"budget": {"tools": True}}])
@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls(chat, stream, tmp_path):
    """The model is too small to call a tool by choice, so a schema leaves it nothing else to write."""

    def calling(name):
        fields = {"name": {"enum": [name]}, "arguments": {"enum": [{}]}}
        return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}

    create_model(client_home(tmp_path / "tools", chat.ollama.url), TOOLS_TEMPLATE)
    options = {"num_ctx": 4096, "num_predict": 60}
    talk = Conversation(chat.proxy.url, Model(), MODEL, "ollama", stream, tools=["read"], options=options)
    first = talk.say("Read the file.", format=calling("read"))
    assert [call.name for call in first.calls] == ["read"]
    second = talk.give("It is empty.", format=calling("get_context_remaining"))
    assert second.calls == []
    assert second.headers["x-transom-conversation"] == first.headers["x-transom-conversation"]
    assert any(one.last.role == "tool" and "tokens left" in one.last.text for one in chat.answered())
    assert {visit.status for visit in chat.tap.visits if visit.path == "/api/chat"} == {200}
    assert chat.ollama.loads() == 1


def test_the_clis_other_commands(ollama, tmp_path):
    with Proxy(ollama.url, tmp_path) as proxy:
        home = client_home(tmp_path / "user", proxy.url)

        def run(*arguments):
            return home.run([os.environ["OLLAMA_PROGRAM"], *arguments])

        create_model(home)
        # Ollama has the weights now, and answers before it has read them.
        create_model(home)
        assert MODEL in run("list")
        assert PERSONA in run("show", MODEL)
        assert run("run", MODEL, "Hello.").strip()
        assert "/api/generate has no messages" in proxy.log
        assert MODEL in run("ps")
        run("rm", MODEL)
        assert MODEL not in run("list")


async def test_discovery(ollama, tmp_path):
    create_model(client_home(tmp_path / "user", ollama.url))
    async with httpx2.AsyncClient(trust_env=False, timeout=600) as http:

        async def fetch(method, url, body):
            return (await http.request(method, url, content=body)).raise_for_status().json()

        found = await discover(fetch, f"{ollama.url}/v1", MODEL)
    assert (found.tokens, found.server, found.system) == (WINDOW, LocalServer.OLLAMA, PERSONA)
    assert round(found.parameters / 10**6) == 135
