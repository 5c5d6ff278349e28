"""Claude Code on a made-up subscription login. The scripted upstream refuses what Anthropic is reported to refuse."""

import uuid

import pytest

from tests.cli import TRANSOM
from tests.harness import Call, Error, Reply, profile

from .programs import CLAUDE, ROOT, Scratch, check_provider_is_found
from .scenario import write_files
from .windows import rollovers

TASK = "Survey the files in order."
MODEL = profile("claude-opus-5-6", context_window=1_000_000, work_budget=16_000)
COMMAND = [CLAUDE, "--model", MODEL.name, "-p", TASK]
REFUSAL = Error(400, "Third-party apps now draw from your extra usage, not your plan limits.")


@pytest.fixture
def model(server):
    server.listed = {}
    return server.model(key=f"sk-ant-oat01-dummy-{uuid.uuid4().hex}")


@pytest.fixture
def home(server, model, tmp_path):
    home = Scratch(tmp_path)
    home.env |= {"PYTHONPATH": str(ROOT / "proxy"), "ANTHROPIC_BASE_URL": server.url.removesuffix("/v1")}
    login = {"accessToken": model.key, "refreshToken": "none", "expiresAt": 4_102_444_800_000}
    plan = {"scopes": ["user:inference", "user:profile"], "subscriptionType": "max"}
    home.write(".claude/.credentials.json", {"claudeAiOauth": login | plan})
    write_files(home.project, 40_000)
    check_provider_is_found(home, COMMAND, server.url)
    return home


def surveying(home, is_refused, files=24):
    paths = (str(home.project / f"file{n}.txt") for n in range(files))

    def script(request):
        if is_refused(request):
            return REFUSAL
        path = next(paths, None)
        return Reply(calls=[Call("Read", {"file_path": path})]) if path else "All done."

    return script


def has_other_tools(request):
    return any("context_" in tool["name"] for tool in request.body.get("tools", ()))


def refused(model):
    return [request for request in model.requests if request.answer is REFUSAL]


def run(home, *flags, **options):
    return home.run([TRANSOM, "run", "--work-budget", "16k", *flags, "--", *COMMAND], **options)


def check_is_quiet_and_rolls_over(model):
    assert rollovers(model) >= 2 and not refused(model)
    first = model.requests[0]
    assert first.headers["authorization"] == f"Bearer {model.key}"
    for request in model.requests:
        assert (request.body["system"], request.body["tools"]) == (first.body["system"], first.body["tools"])
        assert "context_guidance" not in str(request.body) and TASK in request.text
    assert model.requests[-1].fragments("handoff")


def test_under_run_a_login_is_quiet_and_the_first_line_says_so(home, model):
    model.script = surveying(home, has_other_tools)
    assert "All done." in run(home)
    check_is_quiet_and_rolls_over(model)
    assert "On a Claude subscription login, Transom is quiet" in home.stderr.splitlines()[0]
    assert "refused" not in home.stderr


def test_under_serve_a_token_in_the_environment_is_quiet_and_its_headers_pass_unchanged(home, model, tap):
    (home.folder / ".claude/.credentials.json").unlink()
    home.env |= {"ANTHROPIC_BASE_URL": tap.url, "CLAUDE_CODE_OAUTH_TOKEN": model.key}
    model.script = surveying(home, has_other_tools)
    assert "All done." in home.run(COMMAND)
    check_is_quiet_and_rolls_over(model)
    sent = next(visit.headers for visit in tap.visits if visit.api)
    assert "oauth" in sent["anthropic-beta"]
    for name in ("anthropic-beta", "user-agent", "x-app"):
        assert {request.headers[name] for request in model.requests} == {sent[name]}


def test_if_a_window_is_refused_all_the_same_the_work_goes_on_and_the_user_is_told(home, model):
    model.script = surveying(home, lambda request: request.opening)
    model.handoff = REFUSAL
    assert "All done." in run(home)
    resent = [request for request in refused(model) if not request.asks_for_handoff]
    assert len(resent) == 1 and "refused 1 request with Transom's additions" in home.stderr
    assert model.requests.index(resent[0]) == max(map(model.requests.index, refused(model)))
    assert "your subscription does not cover" in home.stderr
    last = model.requests[-1]
    assert "<context_" not in str(last.body) and sum(len(message.calls) for message in last.messages) == 24


def test_if_the_whole_history_is_too_long_as_well_claude_code_compacts_as_it_would_alone(home, model):
    model.window = 50_000
    survey = surveying(home, lambda request: request.opening)

    def script(request):
        wants_summary = "<summary>" in request.last.text and not request.opening
        return "<summary>Some files are read.</summary>" if wants_summary else survey(request)

    model.script = script
    assert "All done." in run(home, "--context-window", "50000")
    assert refused(model) and "Some files are read." in model.requests[-1].text
    assert "your subscription does not cover" in home.stderr
