"""Real clients -> a real `transom serve` -> the scripted upstream."""

from itertools import pairwise, takewhile

import pytest

from tests.harness import check_fits, check_prefix, check_task, parse_sse
from tests.harness.checks import OWN_TEXT, OWN_TOOLS, STREAM_CHECKS

from .codex_calls import with_codex_calls
from .programs import CLIENTS, Home
from .scenario import ANSWERS, FACT, NOTE, PROMPTS, Scenario, asks_for_title, write_files
from .tap import caused_by


@pytest.mark.parametrize("name", CLIENTS)
def test_three_rollovers(name, server, proxy, tap, tmp_path):
    client = CLIENTS[name]
    scenario = Scenario(client.read)
    model = server.model(client.profile.settings["context_window"], ["claude"] if client.api == "messages" else [])
    model.script = with_codex_calls(model, scenario)
    home = Home(tmp_path, tap.url, client.profile.name, model.key)
    write_files(home.project, model.window)

    first, *resumes = client.commands(home, PROMPTS)
    printed = home.run(first)
    for command in resumes:
        proxy.restart()
        printed += home.run(command)

    check_fits(model.requests)
    assert {visit.status for visit in tap.visits if visit.api} == {200}
    assert {visit.status for visit in tap.visits if "upgrade" in visit.headers} == (
        {426} if client.tries_websocket else set()
    )
    visits = [visit for visit in tap.visits if visit.api and not asks_for_title(visit.sent)]
    assert {(visit.api, bool(visit.sent.body.get("stream"))) for visit in visits} == {(client.api, client.streams)}
    if client.session_header:
        assert len({visit.headers[client.session_header] for visit in visits}) == 1
    check_client_view(visits, scenario, printed)
    check_windows(visits, model)
    check_model_view(scenario)


def check_client_view(visits, scenario, printed):
    """The client got its own calls and the answers, and nothing of Transom's."""
    for text in (printed, *(part.decode() for visit in visits for part in (visit.body, visit.answer))):
        assert not OWN_TEXT.search(text)
        assert not [tool for tool in OWN_TOOLS if tool in text]
    for visit in visits:
        if visit.sent.body.get("stream"):
            STREAM_CHECKS[visit.api](parse_sse(visit.answer))
    history = visits[-1].sent.messages
    assert [call.name for message in history for call in message.calls] == [call.name for call in scenario.calls]
    for n, result in enumerate(message.text for message in history if message.role == "tool"):
        assert (f"File {n}." if n else FACT) in result
    assert [answer for answer in ANSWERS if answer in printed] == ANSWERS


def check_windows(visits, model):
    """One conversation outgrew the model's window. Each window had the base and the task, and only grew."""
    requests = [request for visit in visits for request in caused_by(visit, model)]
    assert visits[-1].sent.tokens > model.window
    assert len({visit.answer_headers["x-transom-conversation"] for visit in visits}) == 1
    assert visits[-1].answer_headers["x-transom-window"] == "4"
    assert len({request.window for request in requests}) == 4
    # Only the first window is closed by Transom. In the others a handoff may be prepared, and is then not needed.
    first, *later = [request.window for request in requests if request.asks_for_handoff]
    assert first == requests[0].window and len({first, *later}) == 1 + len(later)
    check_prefix(requests)
    for visit in visits:
        check_task(visit.sent, caused_by(visit, model))
        for request in caused_by(visit, model):
            check_base(visit.sent, request)


def check_base(sent, request):
    assert request.tools == [*sent.tools, *OWN_TOOLS]
    assert all(item in request.items for item in sent.items if item.get("type") == "additional_tools")
    for message in takewhile(lambda message: message.role in ("system", "developer"), sent.messages):
        assert any(kept.role == message.role and kept.text.startswith(message.text) for kept in request.messages)


def check_model_view(scenario):
    """The model found each reply as it wrote it, with all results in call order, and got back what had left."""
    for (before, reply), (request, _) in pairwise(scenario.replies):
        if request.window == before.window and reply.calls:
            echo = next(message for message in reversed(request.messages) if message.role == "assistant")
            assert [call.name for call in echo.calls] == [call.name for call in reply.calls]
            assert [result.call_id for result in request.results] == [call.id for call in echo.calls]
    for text in (NOTE, FACT):
        assert text in scenario.recalled[text]
