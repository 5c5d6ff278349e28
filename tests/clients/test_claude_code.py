"""What the windows of real Claude Code hold."""

import json
import re
import subprocess
import threading
from dataclasses import replace

from tests.harness import Reply, calls, check_prefix, profile, words

from .programs import CLAUDE, Home
from .scenario import write_files
from .windows import check_new_windows, rollovers

MODEL = profile("claude-opus-5-6", context_window=1_000_000, work_budget=16_000)
CONVENTIONS = f"Indent with tabs.\n{words(1500)}\nName no colour in a commit."
TASK, RULE = "Rename the gadget in app.py.", "From now on, never push to the remote."
PLAN = f"1. Rename it to widget.\n2. Survey the files.\n{words(200, seed=1)}"
SKILL = f"Survey from the lowest number up.\n{words(200, seed=2)}"
OPTIONS = [{"label": name, "description": f"Call it {name}."} for name in ("widget", "gizmo")]
QUESTION = {"question": "Which name?", "header": "Name", "options": OPTIONS, "multiSelect": False}


def test_what_each_new_window_holds(server, tap, tmp_path):
    model = server.model(rules=["claude-adaptive"])
    home = Home(tmp_path, tap.url, MODEL.name, model.key)
    home.env |= {"ENABLE_TOOL_SEARCH": "true", "CLAUDE_CODE_ENABLE_TODO_TOOLS": "1"}
    # So many small files are read that the ledger has no space for all of them.
    write_files(home.project, 12_000)
    home.write("project/CLAUDE.md", CONVENTIONS)
    home.write("project/.claude/skills/survey/SKILL.md", f"---\ndescription: How to survey.\n---\n{SKILL}")
    home.write("project/app.py", "gadget = 1\n")
    app = str(home.project / "app.py")

    def moves():
        yield calls("ToolSearch", query="select:ExitPlanMode,NotebookEdit,TaskCreate")
        yield calls("AskUserQuestion", questions=[QUESTION])
        yield calls("Write", file_path=re.search(r"/\S+/plans/\S+\.md", model.requests[-1].text)[0], content=PLAN)
        yield calls("ExitPlanMode")
        yield Reply("Planned.")
        yield Reply("Understood.")
        yield calls("TaskCreate", subject="Count the foxes", description="In every file.")
        yield calls("Skill", skill="survey")
        yield calls("Read", file_path=app)
        yield calls("Edit", file_path=app, old_string="gadget", new_string="widget")
        yield Reply("Renamed.")
        for n in range(80):
            if rollovers(model) < 3:
                yield calls("Read", file_path=str(home.project / f"file{n}.txt"))
                yield Reply(f"Read file {n}.")

    script = moves()
    model.script = lambda request: replace(next(script, Reply("Done.")), reasoning="One step at a time.")

    def prompts():
        yield from (TASK, RULE, "Carry out the plan.")
        while rollovers(model) < 3 and len(model.requests) < 250:
            yield "Next file."

    converse(home, prompts())

    assert (home.project / "app.py").read_text() == "widget = 1\n"
    wanted = {
        "project rules": CONVENTIONS,
        "environment": f"Primary working directory: {home.project}",
        "task": TASK,
        "rule": RULE,
        "answer": '"Which name?"="widget"',
        "plan": PLAN,
        "to-do list": "Count the foxes",
        "skill": SKILL,
    }
    later = check_new_windows(model, wanted)
    for request in later:
        assert "NotebookEdit" in loaded_tools(request)
        assert re.search(rf"Edit #\d+ → #\d+: {app}", request.opening)
        assert any("# Environment" in str(item["content"]) for item in request.items)
        typed = "\n".join(request.fragments("user_message"))
        assert RULE in typed
        assert not [mark for mark in ("system-reminder", "Tool loaded", "Base directory") if mark in typed]
    assert "older lines" in later[-1].opening
    check_prefix(later)
    assert len({visit.headers["x-claude-code-session-id"] for visit in tap.visits if visit.api}) == 1


def loaded_tools(request):
    blocks = [block for item in request.items if isinstance(item["content"], list) for block in item["content"]]
    inner = [part for block in blocks if isinstance(block.get("content"), list) for part in block["content"]]
    return [part["tool_name"] for part in inner if part["type"] == "tool_reference"]


def converse(home, prompts):
    """Plays the user, who takes the first option of each question and approves the plan."""
    command = [CLAUDE, "-p", "--model", home.model, "--permission-mode", "plan", "--permission-prompt-tool", "stdio"]
    command += ["--input-format", "stream-json", "--output-format", "stream-json", "--verbose"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=home.project, env=home.env, text=True, **pipes) as claude:

        def send(**message):
            print(json.dumps(message), file=claude.stdin, flush=True)

        (watchdog := threading.Timer(180, claude.kill)).start()
        try:
            for prompt in prompts:
                send(type="user", message={"role": "user", "content": prompt})
                while (event := json.loads(claude.stdout.readline()))["type"] != "result":
                    if event["type"] == "control_request":
                        given = event["request"]["input"]
                        if "questions" in given:
                            given["answers"] = {q["question"]: q["options"][0]["label"] for q in given["questions"]}
                        allowed = {"behavior": "allow", "updatedInput": given}
                        answer = {"subtype": "success", "request_id": event["request_id"], "response": allowed}
                        send(type="control_response", response=answer)
                assert not event["is_error"], event["result"]
        finally:
            watchdog.cancel()
