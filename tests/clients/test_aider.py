"""What the windows of real aider hold. It has no tools, and sends its files anew just before each question."""

from tests.harness import profile, words

from .programs import AIDER, Home
from .windows import check_new_windows

MODEL = profile(context_window=16_000)
CONVENTIONS = f"Indent with tabs.\n{words(600)}\nName no colour in a commit.\n"
TASK, RULE = "Count up in app.py, one step for each request.", "From now on, never touch the licence."
PLAN = "Here is the plan: first the counter, then the helpers, and the manual last."
HELPERS = "".join(f"def helper_{n}(value):\n    return value + {n}\n\n\n" for n in range(100))
STEPS = 16


def test_what_each_new_window_holds(server, proxy, tap, tmp_path):
    model = server.model(16_000)
    home = Home(tmp_path, tap.url, MODEL.name, model.key)
    home.write(".gitconfig", "[user]\nname = Tester\nemail = tester@example.test\n")
    files = {"CONVENTIONS.md": CONVENTIONS, "app.py": "step = 0\n", "helpers.py": HELPERS}
    for name, text in (files | {"other.py": "def far_away():\n    pass\n"}).items():
        home.write(f"project/{name}", text)
    for command in ("init -q", "add .", "commit -qm Start"):
        home.run(["git", *command.split()])
    steps = {}

    def script(request):
        if "commit message" in request.messages[0].text:
            return "Count up"
        if any(text in request.last.text[:200] for text in (TASK, RULE, PLAN)):
            return f"Understood: {words(60, seed=len(model.requests))}."
        n = steps[id(request)] = len(steps)
        edit = f"app.py\n```python\n<<<<<<< SEARCH\nstep = {n}\n=======\nstep = {n + 1}\n>>>>>>> REPLACE\n```"
        return f"{words(1700, seed=n)}\n\n{edit}"

    model.script = script
    flags = ["--model", f"openai/{MODEL.name}", "--edit-format", "diff", "--map-tokens", "500", "--yes-always"]
    flags += ["--no-show-model-warnings", "--no-auto-lint", "--max-chat-history-tokens", "1000000000"]
    typed = [TASK, RULE, PLAN, *(f"Take step {n + 1}." for n in range(STEPS))]
    home.run([AIDER, *flags, "--read", "CONVENTIONS.md", "app.py", "helpers.py"], "\n".join([*typed, ""]))

    assert (home.project / "app.py").read_text() == f"step = {STEPS}\n"
    wanted = {
        "project rules": CONVENTIONS,
        "environment": "- Platform: Linux",
        "repository map": "far_away",
        "task": TASK,
        "rule": RULE,
        "plan": PLAN,
        "unchanged file": HELPERS,
    }
    for request in check_new_windows(model, wanted):
        n = steps[id(request)]
        assert f"app.py\n```\nstep = {n}\n```" in request.text
        assert request.text.count(HELPERS) == 1
        assert f"Take step {n + 1}." in request.last.text
        quoted = [text.strip() for text in request.fragments("user_message")]
        assert quoted[:3] == [TASK, RULE, PLAN] and set(quoted) <= set(typed)
        assert not any("Understood:" in text for text in request.fragments("assistant_message"))
