"""The real agents write session files. `transom replay` must find in them what they sent to the model."""

import json
import subprocess

import pytest

from tests.cli import transom
from tests.harness import Call, Reply, calls, read

from .programs import CLAUDE, CLIENTS, NPM, Home
from .scenario import write_files
from .test_shapes import INTERJECTION, converse

PROMPTS = FIRST, DROPPED, SECOND, THIRD = "Read three files.", "Forget this.", "Say more.", "Finish."
SUMMARY = "In short, files were read."


@pytest.fixture
def model(server):
    model = server.model()
    model.script = lambda request: Reply(f"Answer {len(model.requests)}.", reasoning="Let me see.")
    return model


def start(server, model, folder, name, read_file):
    home = Home(folder, server.url.removesuffix("/v1"), name, model.key)
    write_files(home.project, 6000)
    files = [read_file(str(home.project / f"file{n}.txt")) for n in range(3)]
    model.queue(Reply("Reading.", files, reasoning="All at once."))
    return home


def check(file, api, before_compaction, turns=4):
    """Returns the output. The last turn must hold the last request before the compaction, with its reply."""
    flags = "replay", file, "--context-window", "200k"
    output = transom(*flags).stdout
    assert f"Turns: {turns}." in output and "Compactions by the client, undone: 1." in output
    last = read(api, json.loads(transom(*flags, "--show", turns).stdout))
    assert [prompt in last.text for prompt in (*PROMPTS, SUMMARY)] == [True, False, True, True, False]
    assert results(last) == results(before_compaction) and len(results(last)) == 3
    assert replies(last)[:-1] == replies(before_compaction)
    return output


def results(request):
    return sorted(message.text for message in request.messages if message.role == "tool")


def replies(request):
    return [message.text for message in request.messages if message.role == "assistant" and message.text]


def first_request(file, api):
    return read(api, json.loads(transom("replay", file, "--context-window", "200k", "--show", 1).stdout))


def test_claude_code(server, model, tmp_path):
    home = start(server, model, tmp_path, "claude-opus-5-6", lambda path: Call("Read", {"file_path": path}))
    claude = [CLAUDE, "-p", "--model", home.model]
    home.run([*claude, FIRST])
    [file] = tmp_path.glob(".claude/projects/*/*.jsonl")
    kept = [entry for entry in map(json.loads, file.read_text().splitlines()) if entry["type"] == "assistant"][-1]
    home.run([*claude, "-c", DROPPED])
    home.run([*claude, "--resume", file.stem, "--resume-session-at", kept["uuid"], SECOND])
    whole = model.requests[-1]
    model.queue(Reply(f"<summary>{SUMMARY}</summary>"))
    home.run([*claude, "-c", "/compact"])
    home.run([*claude, "-c", THIRD])

    assert "lacks" not in check(file, "messages", whole)
    assert first_request(file, "messages").tokens == pytest.approx(model.requests[0].tokens, rel=0.1)


def test_a_message_typed_while_claude_code_worked_is_replayed_once(server, model, tmp_path):
    home = Home(tmp_path, server.url.removesuffix("/v1"), "claude-opus-5-6", model.key)
    model.queue(calls("Bash", command="touch swept"))
    converse(home, [FIRST], "--permission-mode", "default")
    [file] = tmp_path.glob(".claude/projects/*/*.jsonl")
    assert "queue-operation" in file.read_text()
    replayed = read("messages", json.loads(transom("replay", file, "--context-window", "200k", "--show", 2).stdout))
    assert replayed.text.count(INTERJECTION) == model.requests[-1].text.count(INTERJECTION) == 1


def test_codex(server, model, tmp_path):
    client = CLIENTS["codex"]
    home = start(server, model, tmp_path, client.profile.name, client.read)
    [command] = client.commands(home, [FIRST])
    with Dialogue(home, [*command[: command.index("exec")], "app-server"]) as codex:

        def ask(method, **params):
            return codex.ask({"id": 1, "method": method, "params": params}, id=1)["result"]

        def turn(method, **params):
            ask(method, threadId=thread, **params)
            return codex.wait_for(method="turn/completed")["params"]["turn"]["id"]

        def say(text):
            return turn("turn/start", input=[{"type": "text", "text": text}])

        ask("initialize", clientInfo={"name": "test", "version": "1"}, capabilities={"experimentalApi": True})
        thread = ask("thread/start")["thread"]["id"]
        say(FIRST)
        ask("thread/revert", threadId=thread, beforeTurnId=say(DROPPED))
        say(SECOND)
        whole = model.requests[-1]
        model.queue(Reply(SUMMARY, reasoning="Summing up."))
        turn("thread/compact/start")
        thread = (fork := ask("thread/fork", threadId=thread)["thread"])["id"]
        say(THIRD)

    assert len(list(tmp_path.glob(".codex/sessions/**/*.jsonl"))) == 3
    assert "lacks the tool schemas" in check(fork["path"], "responses", whole)
    # Codex saves its instructions whole, and sends them without the parts on tools that are off.
    theirs, ours = model.requests[0].messages[0].text, first_request(fork["path"], "responses").messages[0].text
    assert set(theirs.splitlines()) <= set(ours.splitlines())


def test_pi(server, model, tmp_path):
    client = CLIENTS["pi-chat"]
    home = start(server, model, tmp_path, client.profile.name, client.read)
    with Dialogue(home, [NPM / ".bin/pi", "--provider", "transom", "--model", home.model, "--mode", "rpc"]) as pi:

        def ask(kind, **fields):
            answer = pi.ask({"type": kind, **fields}, command=kind)
            assert answer["success"], answer
            return answer.get("data")

        def say(text):
            ask("prompt", message=text)
            pi.wait_for(type="agent_end")

        say(FIRST)
        say(DROPPED)
        ask("fork", entryId=ask("get_fork_messages")["messages"][-1]["entryId"])
        say(SECOND)
        whole = model.requests[-1]
        model.queue(Reply(SUMMARY))
        ask("compact")
        say(THIRD)
        file = ask("get_state")["sessionFile"]

    assert "lacks the system prompt and the tool schemas" in check(file, "chat", whole)


class Dialogue(subprocess.Popen):
    """A program that reads and writes JSON Lines, and ends with its input."""

    def __init__(self, home, command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        super().__init__(["timeout", "120", *command], cwd=home.project, env=home.env, text=True, **pipes)

    def ask(self, message, **wanted):
        print(json.dumps(message), file=self.stdin, flush=True)
        return self.wait_for(**wanted)

    def wait_for(self, **wanted):
        return next(event for event in map(json.loads, self.stdout) if wanted.items() <= event.items())
