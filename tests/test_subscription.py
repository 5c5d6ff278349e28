"""A Claude subscription login gets quiet windows. tests/clients/test_login.py has the real Claude Code."""

import uuid

import anthropic
import pytest

from tests.cli import transom, wait_for
from tests.harness import Error, check_promises, profile, words
from tests.harness.moves import chat_until, proceed
from transom import Config
from transom.launcher.prepare import prepare

SMALL = profile(context_window=6000)
INSISTS = profile(context_window=6000, tools=True)
REFUSAL = Error(400, "This credential is only authorized for use with Claude Code.")


def oauth_token():
    return f"sk-ant-oat01-dummy-{uuid.uuid4().hex}"


@pytest.fixture
def subscriber(server):
    return server.model(6000, key=oauth_token())


def test_a_login_is_quiet_at_every_door_and_still_endless(start, door, subscriber):
    talk = start(SMALL, "messages", model=subscriber, system="You are a coding agent.", tools=["Read"])
    chat_until(talk, 3)
    assert all(turn.request.body == turn.sent.body for turn in talk.turns if turn.window == 1)
    first = talk.turns[0].sent.body
    for request in subscriber.requests:
        assert (request.body["system"], request.body["tools"]) == (first["system"], first["tools"])
        assert not any(word in request.text for word in ("new_context_window", "context_history", "context_reminder"))
    assert talk.turns[-1].request.fragments("handoff")
    check_promises(talk)


def test_the_log_and_show_give_the_reason_and_not_the_token(start, proxy, subscriber):
    turn = start(SMALL, "messages", model=subscriber).say("Hello")
    wait_for(lambda: '"quiet_because":"the request has Anthropic\'s OAuth token' in proxy.log)
    conversation = turn.response.headers["x-transom-conversation"]
    shown = transom("show", conversation, "--store", proxy.store)
    assert "the window is quiet, as the request has Anthropic's OAuth token" in " ".join(shown.stdout.split())
    assert subscriber.key not in proxy.log


def test_an_api_key_or_the_setting_brings_the_tools(start, server, subscriber):
    customer = server.model(key=f"sk-ant-api03-dummy-{uuid.uuid4().hex}")
    assert start(SMALL, "messages", model=customer).say("Hello").request.tools
    assert start(INSISTS, "messages", model=subscriber).say("Hello").request.tools


def test_a_token_that_transom_replaces_with_its_own_key_does_not_count(start, launch, server, subscriber):
    server.models["held-key"] = subscriber
    proxy = launch({"upstream": {"api_key_env": "HELD"}}, env={"HELD": "held-key"})
    request = start(SMALL, "messages", proxy=proxy, model=subscriber).say("Hello").request
    assert request.tools and request.headers["x-api-key"] == "held-key"


def test_a_later_window_that_is_refused_goes_as_the_client_sent_it(start, subscriber):
    subscriber.script = lambda request: REFUSAL if request.opening else "Fine."
    talk = start(SMALL, "messages", model=subscriber)
    turn = chat_until(talk, 2)
    assert turn.requests[-2].opening and turn.requests[-1].body == turn.sent.body
    assert turn.text == "Fine." and "untouched" in turn.events


@pytest.fixture
def refused(start, server):
    """A conversation whose second window was refused, far below the model's own window."""
    model = server.model(30_000, key=oauth_token())
    model.script = lambda request: REFUSAL if request.opening else "Fine."
    talk = start(SMALL, "messages", model=model)
    chat_until(talk, 2)
    return talk


def test_after_that_refusal_no_window_is_tried_and_no_handoff_is_asked_for(refused):
    before = len(refused.model.requests)
    turns = [refused.say(words(1500, number)) for number in range(8)]
    assert [request.body for request in refused.model.requests[before:]] == [turn.sent.body for turn in turns]
    assert all("untouched" in turn.events for turn in turns)


def test_a_window_is_tried_again_once_the_history_is_too_long_and_kept_if_it_is_taken(refused):
    refused.model.script = lambda request: "Fine."
    turns = [refused.say(words(1500, number)) for number in range(24)]
    assert not turns[0].request.opening
    assert all(request.opening for turn in turns[-3:] for request in turn.requests)


def test_if_that_is_too_long_the_client_hears_so_as_it_would_alone(start, subscriber):
    talk = start(SMALL, "messages", model=subscriber)
    chat_until(talk, 3)
    subscriber.script = lambda request: REFUSAL if request.opening else "Fine."
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        proceed(talk)
    assert subscriber.requests[-2].opening and subscriber.requests[-1].items == talk.history


@pytest.mark.parametrize(
    ("command", "budget", "says_so"), [("claude", {}, True), ("claude", {"tools": True}, False), ("codex", {}, False)]
)
def test_the_first_line_says_so_where_it_may_hold(tmp_path, command, budget, says_so):
    launch = prepare([command], {"HOME": str(tmp_path)}, Config(budget=budget), "http://127.0.0.1:1", tmp_path)
    assert ("On a Claude subscription login, Transom is quiet" in launch.first_line) == says_so
