"""A day with Claude Code or Codex under `transom run`: long sessions, leaving them, and coming back."""

import json
import shlex

import pytest

from tests.cli import TRANSOM, wait_for
from tests.harness import Call, Raw, Reply, calls, check_fits, words

from .programs import CLAUDE, CODEX_OFF, NPM, ROOT, Scratch, check_provider_is_found
from .scenario import write_files
from .terminal import terminal_in
from .windows import rollovers, working

TASK, AGAIN = "Survey the files in order.", "Carry on with the survey."
OPUS, SONNET, HAIKU, SCRIPTED = "claude-opus-5-6", "claude-sonnet-4-6", "claude-haiku-4-5", "scripted-model"
WINDOWS = {OPUS: 1_000_000, SONNET: 1_000_000, HAIKU: 200_000, SCRIPTED: 1_000_000}
HEADLESS = {"claude": ["claude", "-p"], "codex": ["codex", "exec", "--skip-git-repo-check"]}
READY = {"claude": "❯", "codex": f"{SCRIPTED} default"}


@pytest.fixture
def model(server):
    server.listed = dict(WINDOWS)
    return server.model()


@pytest.fixture
def home(server, model, tmp_path):
    """Both clients are logged in, trust the project, and are on the path, as Transom is."""
    home = Scratch(tmp_path)
    (programs := tmp_path / "bin").mkdir()
    for program in (CLAUDE, NPM / ".bin/codex", TRANSOM):
        (programs / program.name).symlink_to(program)
    home.env |= {"PATH": f"{programs}:{home.env['PATH']}", "PYTHONPATH": str(ROOT / "proxy")}
    home.env |= {"ANTHROPIC_API_KEY": model.key, "ANTHROPIC_BASE_URL": server.url.removesuffix("/v1")}
    trusted = {str(home.project): {"hasTrustDialogAccepted": True}}
    approved = {"approved": [model.key[-20:]]}
    home.write(".claude.json", {"hasCompletedOnboarding": True, "customApiKeyResponses": approved, "projects": trusted})
    home.write(".claude/settings.json", {"permissions": {"allow": ["Bash"], "defaultMode": "default"}})
    config = [
        *(f"{name} = false" for name in CODEX_OFF),
        f'model = "{SCRIPTED}"',
        'model_provider = "mine"',
        "tool_output_token_limit = 10000",
        f'model_providers.mine = {{ name = "Mine", base_url = "{server.url}", env_key = "ANTHROPIC_API_KEY" }}',
        f'projects."{home.project}".trust_level = "trusted"',
    ]
    home.write(".codex/config.toml", "\n".join(config))
    for name in HEADLESS:
        check_provider_is_found(home, [programs / name], server.url)
    return home


class Reader:
    """A script that reads files of about 7,000 tokens, so many in each reply, and then says that it is done."""

    def __init__(self, home, *per_reply):
        write_files(home.project, 80_000)
        self.paths = (str(home.project / f"file{n}.txt") for n in range(80))
        self.per_reply = list(per_reply)
        self.summaries = 0

    def __call__(self, request):
        last = request.last.text
        if "<summary>" in last or "CONTEXT CHECKPOINT COMPACTION" in last:
            self.summaries += 1
            return "<summary>Some files are read.</summary>"
        if not (self.per_reply and request.tools):
            return "All done."
        return Reply(calls=[self.read(request, next(self.paths)) for _ in range(self.per_reply.pop(0))])

    def read(self, request, path):
        if request.api == "messages":
            return Call("Read", {"file_path": path})
        return Call("exec_command", {"cmd": f"cat {path}", "login": False, "max_output_tokens": 10_000})


def run(home, *command, flags=()):
    return home.run(["transom", "run", *flags, "--", *command])


def largest(model):
    return max(map(model.size, working(model)))


@pytest.mark.parametrize("compaction", [{}, {"DISABLE_AUTO_COMPACT": "1"}], ids=["compaction-on", "compaction-off"])
def test_parallel_reads_near_the_end_of_claude_codes_window_are_no_dead_end(home, model, compaction):
    home.env |= compaction
    model.window = WINDOWS[HAIKU]
    model.script = reader = Reader(home, 5, 5, 5, 1, 8)
    assert "All done." in run(home, "claude", "--model", HAIKU, "-p", TASK, flags=["--work-budget", "none"])
    assert largest(model) > 125_000
    assert reader.summaries == (0 if compaction else 1)
    assert "All done." in run(home, "claude", "--model", HAIKU, "-c", "-p", AGAIN)
    check_fits(model.requests)


def test_a_switch_to_a_smaller_model_is_no_dead_end(home, model):
    model.script = Reader(home, *[8] * 4)
    run(home, "claude", "--model", OPUS, "-p", TASK, flags=["--work-budget", "none"])
    assert largest(model) > WINDOWS[HAIKU]
    model.window = WINDOWS[HAIKU]
    assert "All done." in run(home, "claude", "--model", HAIKU, "-c", "-p", AGAIN)


def test_a_model_that_claude_code_takes_for_a_smaller_one_is_no_dead_end(home, model):
    model.script = reader = Reader(home, *[4] * 8)
    assert "All done." in run(home, "claude", "--model", SONNET, "-p", TASK, flags=["--work-budget", "none"])
    assert reader.summaries == 1


@pytest.mark.parametrize(
    ("command", "instructions", "most"),
    [
        (["claude", "--model", OPUS, "-p"], 0, 135_000),
        (["claude", "--model", SONNET, "--append-system-prompt-file", "rules.md", "-p"], 50_000, 167_000),
        (HEADLESS["codex"], 12_500, 140_000),
        (HEADLESS["codex"], 75_000, 244_800),
    ],
    ids=["claude", "claude-large-base", "codex", "codex-large-base"],
)
def test_the_default_budget_rolls_over_before_the_client_compacts(home, model, command, instructions, most):
    home.write("project/rules.md", words(instructions))
    config = (home.folder / ".codex/config.toml").read_text()
    home.write(".codex/config.toml", f'developer_instructions = "{words(instructions)}"\n{config}')
    model.script = reader = Reader(home, *[2] * 20)
    assert "All done." in run(home, *command, TASK)
    assert model.size(model.requests[0]) > instructions + 9000
    assert reader.summaries == 0
    assert rollovers(model) >= 1
    assert 100_000 < largest(model) < most
    assert f"has had {rollovers(model) + 1} context windows" in home.stderr.splitlines()[-1]


def resume_command(output):
    """It must be the last of the commands that are shown."""
    last = [line for line in output.splitlines() if "resume " in line][-1]
    assert last.startswith("transom: To resume through Transom: ")
    return last.partition("Transom: ")[2].strip()


def check_resumed(model, first):
    last = next(request for request in reversed(model.requests) if request.tools)
    assert AGAIN in last.text
    assert last.identity["Thread id"] == first.identity["Thread id"]


@pytest.mark.parametrize("name", HEADLESS)
def test_a_headless_session_that_has_outgrown_the_model_says_so_and_resumes(home, model, name):
    model.window = 60_000
    model.script = Reader(home, *[2] * 5)
    run(home, *HEADLESS[name], TASK, flags=["--context-window", "60000"])
    assert "and the model takes 60,000. Resume it only through Transom" in home.stderr
    model.script = "Resumed."
    with terminal_in(home) as terminal:
        terminal.start(resume_command(home.stderr))
        terminal.wait_for("All done.")
        terminal.type(AGAIN)
        terminal.wait_for("Resumed.")
    check_resumed(model, model.requests[0])
    check_fits(model.requests)


@pytest.mark.parametrize("name", HEADLESS)
def test_a_session_that_has_outgrown_the_model_says_so_in_a_terminal_and_goes_on_headless(home, model, name):
    model.window = 60_000
    model.script = Reader(home, *[2] * 5)
    flags = ["--context-window", "60000"]
    with terminal_in(home) as terminal:
        terminal.start(shlex.join(["transom", "run", *flags, "--", name]))
        terminal.wait_for(READY[name])
        terminal.type(TASK)
        terminal.wait_for("All done.")
        terminal.type("/exit")
        assert "and the model takes 60,000. Resume it only through Transom" in terminal.ended()
    model.script = "Resumed."
    latest = ["-c"] if name == "claude" else ["resume", "--last"]
    assert "Resumed." in run(home, *HEADLESS[name], *latest, AGAIN, flags=flags)
    check_resumed(model, next(request for request in model.requests if request.tools))
    check_fits(model.requests)


def test_claude_codes_resume_command_works_headless_too(home, model):
    run(home, *HEADLESS["claude"], TASK)
    home.run([*shlex.split(resume_command(home.stderr)), "-p", AGAIN])
    check_resumed(model, model.requests[0])
    assert "Resume it only" not in home.stderr


@pytest.mark.parametrize(("name", "in_settings"), [("claude", False), ("claude", True), ("codex", False)])
def test_the_resume_command_that_a_terminal_shows_last_works(home, model, name, in_settings):
    if in_settings:
        settings = json.loads((home.folder / ".claude/settings.json").read_text())
        address = {"ANTHROPIC_BASE_URL": home.env["ANTHROPIC_BASE_URL"]}
        home.write(".claude/settings.json", settings | {"env": address})
    model.script = lambda request: "Resumed." if AGAIN in request.text else "Surveyed."
    with terminal_in(home) as terminal:
        terminal.start(f"transom run -- {name}")
        terminal.wait_for(READY[name])
        terminal.type(TASK)
        terminal.wait_for("Surveyed.")
        terminal.type("/exit")
        screen = terminal.ended()
        assert "had 1 context window." in screen.partition("ended with")[0].strip().splitlines()[-1]
        # Claude Code's own command names no file of Transom's, unless the user's settings had to be overridden.
        assert ("--settings" in screen) == in_settings

        terminal.start(resume_command(screen))
        terminal.wait_for("Surveyed.")
        terminal.type(AGAIN)
        terminal.wait_for("Resumed.")
    check_resumed(model, next(request for request in model.requests if request.tools))


def test_claude_code_cannot_move_to_the_background_and_the_user_is_told(home, model):
    def script(request):
        is_first = request.tools and not any(message.calls for message in request.messages)
        return calls("Bash", command="sleep 120", run_in_background=True) if is_first else "It runs."

    model.script = script
    with terminal_in(home) as terminal:
        terminal.start("transom run -- claude")
        terminal.wait_for(READY["claude"])
        terminal.type(TASK)
        terminal.wait_for("It runs.")
        terminal.type("/exit")
        assert "Move to background" not in terminal.wait_for("Stay")
        terminal.tmux("send-keys", "Enter")
        assert "has no background sessions" in terminal.ended()

    home.run(["transom", "run", "--", "claude", "--bg", TASK], status=2)
    assert "would outlive the proxy" in home.stderr


def test_a_headless_claude_codes_background_agent_works_through_transom_to_its_end(home, model):
    errand, report = "Count the rakes.", "There are seven rakes."

    def script(request):
        has_called = any(message.calls for message in request.messages)
        if TASK not in request.text:
            return report if has_called else calls("Bash", command="sleep 3")
        if not has_called:
            return calls("Agent", description="Count", prompt=errand, run_in_background=True)
        return "It has reported." if report in request.text else "It runs."

    model.script = script
    assert "It has reported." in run(home, *HEADLESS["claude"], TASK)
    assert all(request.identity for request in model.requests)
    assert "failed" not in home.stderr


def test_codex_leaves_no_work_running_when_the_user_exits_in_the_middle_of_a_turn(home, model):
    model.script = lambda request: Raw([300.0]) if request.tools else "A survey"
    with terminal_in(home) as terminal:
        terminal.start("transom run -- codex")
        terminal.wait_for(READY["codex"])
        terminal.type(TASK)
        (waiting,) = wait_for(lambda: [request for request in model.requests if request.tools])
        terminal.type("/exit")
        screen = terminal.ended()
    assert waiting.identity and wait_for(lambda: waiting.abandoned)
    assert "work continues" not in screen and "failed" not in screen
