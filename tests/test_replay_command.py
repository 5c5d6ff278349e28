"""`transom replay` and `transom demo`."""

import json
import os
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from tests.harness import Call, Reply, profile, read, words
from transom.cli.main import make_app
from transom.errors import SetupError

PI_REFACTOR = Path(__file__).parents[2] / "shared" / "conversations" / "pi-refactor.json"
SMALL, ROOMY = profile(context_window=6000), profile(context_window=100_000)
WINDOW = ("--context-window", "6000")


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TRANSOM_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def replay(tmp_path):
    def replay(content, *flags):
        file = tmp_path / "saved.json"
        file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return transom("replay", file, *flags)

    return replay


def transom(*arguments):
    result = CliRunner().invoke(make_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def figures(output, method):
    row = re.search(rf"^ *{method}  +(.*)", output, re.MULTILINE)[1]
    numbers = [float(re.sub("[,%x]", "", cell)) for cell in row.split()]
    return dict(zip(("input", "cached", "cost", "gain", "largest", "too large"), numbers, strict=True))


def windows(output):
    return int(re.search(r"Windows: (\d+)", output)[1])


def handoff_rounds(output):
    return int(re.search(r"handoff round (\d+)", output)[1])


def chat(turns, size=400):
    pairs = (
        (("user", f"{turn}" + " word" * (size - 1)), ("assistant", f"{turn}" + " reply" * 95)) for turn in range(turns)
    )
    return [{"role": role, "content": text} for pair in pairs for role, text in pair]


def lines(values, end="\n"):
    return "".join(json.dumps(value) + end for value in values).encode()


def test_the_costs_of_the_other_methods(replay):
    # With 4 tokens for each message, a question is 900 and an answer 100. The limit, 4,725, holds five questions.
    output = replay(chat(8, 896), *WINDOW)
    sizes = [900 + 1000 * turn for turn in range(8)]
    everything, sliding = figures(output, "Send everything"), figures(output, "Sliding window")
    assert (everything["input"], everything["largest"], everything["too large"]) == (sum(sizes), 7900, 2)
    assert everything["cost"] == 1.25 * 7900 + 0.1 * sum(sizes[:-1])
    assert (sliding["largest"], sliding["too large"]) == (4000, 0)
    assert sliding["cost"] == 1.25 * 3900 + 0.1 * sum(sizes[:3]) + 1.25 * 4 * 4000
    assert "re-read" in output


def test_handoff_rounds_are_paid_for(replay, tmp_path):
    # The chat ends early in a window, before the next handoff is prepared.
    output = replay(chat(28), *WINDOW)
    assert handoff_rounds(output) == windows(output) - 1 > 2
    assert figures(output, "Transom")["too large"] == 0
    (config := tmp_path / "transom.toml").write_text("[budget]\nask_for_handoff = false\ncontext_window = 6000")
    without = replay(chat(28), "--config", config)
    assert "handoff" not in without
    assert figures(without, "Transom")["input"] < figures(output, "Transom")["input"]


def test_a_work_budget_and_a_listed_model(replay):
    body = {"model": "gpt-4o", "messages": chat(30)}
    assert "Context window: 131,072" in (output := replay(body)) and windows(output) == 1
    assert windows(replay(body, "--work-budget", "5k")) > 2


def test_several_work_budgets_make_one_table(replay, tmp_path):
    (config := tmp_path / "transom.toml").write_text("[budget]\ncontext_window = 50000\nwork_budget = 7000")
    output = replay(chat(24), "--config", config, "--work-budget", "5k,9,000", "--work-budget", "None")
    rows = {line.split()[0]: line.split()[1:] for line in output.splitlines() if line}
    for name, flags in {"5k": ("--work-budget", "5k"), "9,000": ("--work-budget", "9000"), "None": ()}.items():
        alone = replay(chat(24), "--context-window", "50000", *flags)
        limit, count, _, _, cost, gain, _ = rows[name]
        assert f"Limit: {limit}.\nWindows: {count}." in alone
        assert re.search(rf"Transom .* {cost} +{gain} ", alone)
    assert [rows[name][1] for name in ("5k", "9,000", "None")] == ["3", "2", "1"]
    assert rows["None"][2] == "24"


def test_show_prints_what_the_real_proxy_sends(replay, start):
    talk = start(SMALL, system="Be brief.", tools=["read"])
    talk.model.queue(Reply("One."))
    talk.say("Première question")
    turn = talk.say("第二个问题")
    assert json.loads(replay(turn.sent.body, *WINDOW, "--show", 2)) == turn.request.body


def test_a_later_window_holds_a_handoff_of_realistic_size(replay):
    opening = read("chat", json.loads(replay(chat(30), *WINDOW, "--show", 30))).messages[1].text
    assert 150 < len(re.search(r"<handoff .*</handoff>", opening, re.DOTALL)[0].split()) < 500


def test_each_api(replay, start, api):
    talk = start(ROOMY, api, system="Be brief.", tools=["read"], max_tokens=1000)
    talk.model.script = lambda request: Reply("Reading.", [Call("read", {"path": "a"})])
    talk.say("Read it all.")
    for number in range(12):
        talk.give(words(700, number))
    output = replay(talk.body(), *WINDOW)
    assert "Turns: 13." in output and f"handoff round {windows(output) - 1}," in output
    assert figures(output, "Transom")["too large"] == 0 < figures(output, "Send everything")["too large"]


def test_every_form_of_file_gives_the_same_result(replay):
    messages = [*chat(3), {"role": "user", "content": "Half a pair: \ud83d, and a separator: \u2028"}]
    forms = [
        {"messages": messages, "stream": True, "title": "Saved"},
        b"\xef\xbb\xbf" + json.dumps(messages, indent=2).encode(),
        lines(messages),
        lines(messages, "\r\n\r\n").replace(b"\\u2028", "\u2028".encode()),
        lines({"messages": messages[:stop]} for stop in (1, 3, 5, 7)),
    ]
    expected = replay(messages, *WINDOW)
    assert "Turns: 4." in expected
    assert [replay(form, *WINDOW) for form in forms] == [expected] * len(forms)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"", WINDOW, "no user message"),
        ([{"role": "assistant", "content": "Hi"}], WINDOW, "no user message"),
        (lines(chat(1)) + b'{"role": ', WINDOW, "line 3, column 10 is not valid JSON"),
        (json.dumps(chat(1)).encode("utf-16"), WINDOW, "not UTF-8"),
        ({"messages": chat(1), "max_tokens": float("nan")}, WINDOW, "NaN is not valid JSON"),
        (b"[" * 100_000, WINDOW, "nested too deeply"),
        ([*chat(1), "Hello"], WINDOW, "entry 3 is not a message"),
        ([{"role": "human", "content": "Hi"}], WINDOW, "message 1 has the role 'human'"),
        ([{"role": "user", "parts": ["Hi"]}], WINDOW, 'message 1 has no "content"'),
        (lines([{"messages": chat(1, 5)}, {"messages": chat(1, 6)}]), WINDOW, "holds 2 chats. Pick one"),
        ({"messages": chat(1), "tools": "all"}, WINDOW, "Invalid 'tools'"),
        (chat(1), (), "Set --context-window"),
        (chat(1), ("--context-window", "250"), "leaves a room of"),
        (chat(2), (*WINDOW, "--show", 3), "ends with turn 2"),
        (chat(2), (*WINDOW, "--show", 1, "--work-budget", "5k,6k"), "--show: give one work budget"),
        (chat(2), (*WINDOW, "--work-budget", "5k,much"), "--work-budget"),
        (chat(1), (*WINDOW, "--svg", "."), "--svg: cannot write"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_a_clear_error(replay, content, flags, message):
    with pytest.raises(SetupError, match=message):
        replay(content, *flags)


@pytest.mark.parametrize("turns", [1, 30])
def test_the_figure_has_a_point_for_each_turn(replay, tmp_path, turns):
    replay(chat(turns), *WINDOW, "--svg", tmp_path / "figure.svg")
    drawn = ElementTree.parse(tmp_path / "figure.svg").findall("{*}polyline")
    assert [len(line.get("points").split()) for line in drawn] == [turns, turns]


def test_the_demo_crosses_windows_and_finds_what_left_them():
    output = transom("demo")
    assert windows(output) >= 4
    assert "the model hands off" in output and "Transom asks for a handoff ahead of time" in output
    assert output.count("opens at") == windows(output) - 1
    assert re.search(r"Model: It was snap-\w{8}\.", output)
    assert figures(output, "Transom")["too large"] == 0 < figures(output, "Send everything")["too large"]


@pytest.mark.slow
def test_the_demo_is_the_same_each_time():
    # Only the first line names the port.
    assert transom("demo").partition("\n\n")[2] == transom("demo").partition("\n\n")[2]


@pytest.mark.skipif(not PI_REFACTOR.is_file(), reason="../shared/conversations is absent")
def test_the_input_of_a_real_coding_run_costs_a_seventh_of_sending_everything():
    output = transom("replay", PI_REFACTOR, "--context-window", "32k")
    ours = figures(output, "Transom")
    of_output = int(re.search(r"([\d,]+)\s+for\s+the\s+[\d,]+\s+tokens", output)[1].replace(",", ""))
    assert 7 * (ours["cost"] - of_output) <= figures(output, "Send everything")["cost"]
    assert ours["too large"] == 0
    # A prepared handoff is asked for again if more came after it than the tail can hold.
    assert windows(output) - 1 <= handoff_rounds(output) <= (windows(output) - 1) * 1.25
