"""Real Claude Code and Codex compact their histories, and keep their conversation and its notes."""

import pytest

from tests.harness import Raw, Reply, calls, profile, sse

from .programs import CLAUDE, CLIENTS, Home
from .tap import caused_by

MODEL = profile("claude-opus-5-7", context_window=200_000)
NOTE = "The ladder is behind the shed."
FIRST_ANSWER = "I have written that down."
SUMMARY = "The shed is half painted."
QUESTION = "Where is the ladder?"
COMPACT_AT = 15_000


def model_with_a_note(server, usage=None, **rest):
    def script(request):
        # Each summary differs from the last, as a real model's would.
        summary = f"{SUMMARY} That was at request {len(model.requests)}."
        if any(item.get("type") == "compaction_trigger" for item in request.items):
            return compaction_item(model, request, summary)
        if request.results:
            return Reply("Found it.")
        if any(QUESTION in message.text for message in request.unanswered):
            return calls("context_notes", action="read", name="ladder")
        return Reply(summary)

    model = server.model(script=script, **rest)
    model.queue(calls("context_notes", action="write", name="ladder", text=NOTE), Reply(FIRST_ANSWER, usage=usage))
    return model


def compaction_item(model, request, summary):
    item = {"type": "compaction", "id": "cmp_1", "encrypted_content": summary}
    created, *_, completed = model.events(request, Reply(summary))
    completed["response"]["output"] = [item]
    added = {"type": "response.output_item.added", "output_index": 0, "item": item}
    done = added | {"type": "response.output_item.done"}
    return Raw([sse(event) for event in (created, added, done, completed)])


def check_continued(tap, model, compactions):
    visits = [visit for visit in tap.visits if visit.api]
    assert len({visit.answer_headers["x-transom-conversation"] for visit in visits}) == 1
    assert not [request.refused for request in model.requests if request.refused]

    asked = [visit for visit in visits if any(QUESTION in message.text for message in visit.sent.unanswered)]
    assert len(asked) == compactions
    for window, visit in enumerate(asked, 2):
        assert SUMMARY.encode() in visit.body
        assert FIRST_ANSWER.encode() not in visit.body
        assert NOTE.encode() not in visit.body
        assert visit.answer_headers["x-transom-window"] == str(window)
        first, last = caused_by(visit, model)
        assert NOTE in first.opening
        assert first.raw.count(SUMMARY.encode()) == 1
        assert last.results[0].text == NOTE


def test_claude_code_keeps_its_notes_after_the_compact_command(server, tap, tmp_path):
    model = model_with_a_note(server, rules=["claude-adaptive"])
    home = Home(tmp_path, tap.url, MODEL.name, model.key)
    start = [CLAUDE, "--model", home.model, "-p"]
    home.run([*start, "Paint the shed."])
    for prompt in ("/compact", QUESTION, "/compact", QUESTION):
        home.run([*start, "-c", prompt])

    check_continued(tap, model, compactions=2)


# Before OpenAI, Codex asks for a compaction item. Before another provider, it asks the model for a summary.
@pytest.mark.parametrize("name", ["codex", "codex-openai"])
def test_codex_keeps_its_notes_when_it_compacts_by_itself(server, tap, tmp_path, name):
    client = CLIENTS[name]
    model = model_with_a_note(server, usage=(COMPACT_AT + 1000, 10))
    home = Home(tmp_path, tap.url, client.profile.name, model.key)
    for program, *rest in client.commands(home, ["Paint the shed.", QUESTION]):
        home.run([program, "-c", f"model_auto_compact_token_limit={COMPACT_AT}", *rest])

    check_continued(tap, model, compactions=1)
