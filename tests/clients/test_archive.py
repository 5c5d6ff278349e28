"""Real Claude Code and Codex under `transom run`, which keeps an archive and, if asked, a memory of each folder."""

import re

from tests.cli import TRANSOM
from tests.harness import calls

from .programs import Scratch, check_provider_is_found
from .test_run import claude, codex

PORT = "48213"
TASK, QUESTION = "Check the deployment.", "What is the tunnel port?"


def model_that_looks_back(server, home, **rest):
    """It reads a file for the task. For the question it searches the history, and reads what it finds."""
    home.write("project/deploy.cfg", f"The tunnel port is {PORT}.\nThe relay is called Heron.\n")

    def script(request):
        if request.results:
            hit = re.search(rf"^#(\d+) tool.*offset \d+.*{PORT}", request.results[0].text, re.M)
            return calls("context_history", id=int(hit[1])) if hit else "That is done."
        typed = "\n".join(message.text for message in request.unanswered).rpartition("</context_recall>")[2]
        if QUESTION in typed:
            return calls("context_history", query="tunnel port")
        if TASK in typed and "Read" in request.tools:
            return calls("Read", file_path=str(home.project / "deploy.cfg"))
        return "We looked at some files."

    return server.model(script=script, **rest)


def run(home, server, command, *flags):
    """Returns the requests that the upstream got."""
    check_provider_is_found(home, command, server.url)
    before = {model: len(model.requests) for model in server.models.values()}
    home.run([TRANSOM, "run", "--store", home.folder / "store.db", *flags, "--", *command])
    requests = [request for model, seen in before.items() for request in model.requests[seen:]]
    assert requests and not [request.refused for request in requests if request.refused]
    return requests


def test_after_the_compact_command_the_model_reads_back_an_early_result(server, tmp_path):
    home = Scratch(tmp_path)
    model = model_that_looks_back(server, home, rules=["claude-adaptive"])
    start = claude(home, server.url, model.key)[0][0][:-1]
    run(home, server, [*start, TASK])
    # Claude Code reads the files that it has lately read again after it compacts.
    (home.project / "deploy.cfg").unlink()
    run(home, server, [*start, "-c", "/compact"])
    first, *_, last = run(home, server, [*start, "-c", QUESTION])
    assert "This session is being continued" in first.text
    assert PORT in first.text and PORT not in re.sub(r"(?s)<context_recall>.*?</context_recall>", "", first.text)
    assert "characters 0 to" in last.results[0].text and "The relay is called Heron." in last.results[0].text


def test_codex_finds_what_claude_code_did_in_the_same_folder_and_not_in_another(server, tmp_path):
    home = Scratch(tmp_path)
    start = claude(home, server.url, model_that_looks_back(server, home, rules=["claude-adaptive"]).key)[0][0][:-1]
    run(home, server, [*start, TASK], "--remember")

    start = codex(home, server.url, model_that_looks_back(server, home).key)[0][0][:-1]
    first, *_, last = run(home, server, [*start, QUESTION], "--remember")
    assert re.search(rf"#\d+ tool, [\d-]+, conversation \w+: .*{PORT}", first.text)
    assert "The relay is called Heron." in last.results[0].text
    assert "transom run --store" in home.stderr and "--remember" in home.stderr

    assert PORT not in "".join(request.text for request in run(home, server, [*start, QUESTION]))
    home.project = tmp_path / "another"
    home.project.mkdir()
    assert PORT not in "".join(request.text for request in run(home, server, [*start, QUESTION], "--remember"))
