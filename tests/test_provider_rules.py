"""Providers' newer features, whose rules a rollover, a hidden round or an ask could break."""

import json

import anthropic
import pytest

from tests.harness import Call, Error, Raw, Reply, calls, check_fits, check_prefix, profile, words
from tests.harness.checks import OWN_TOOLS
from tests.harness.moves import chat_until
from tests.harness.rules import STAND_IN_SIGNATURE, digest

SMALL = profile(context_window=8000)
BUDGETED = profile(context_window=100_000, auto_compact_limit=6000)
UNKNOWN = profile("nobody-lists-this-one")
ROLLOVER = {"x-transom": "rollover"}


def changed(model, reply, change):
    """An answer whose list of blocks or items has been through `change`."""

    def answer(request):
        whole = model.whole(request, model.complete(request, reply))
        name = "content" if request.api == "messages" else "output"
        return Raw([json.dumps({**whole, name: change(whole[name])})], "application/json")

    return answer


def rolled(talk, send):
    talk.headers = dict(ROLLOVER)
    turn = send()
    talk.headers = {}
    assert "rollover" in turn.events
    return turn


# Programmatic tool calling

PROGRAMS = {
    "messages": (
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "code_execution", "input": {"code": "read_all()"}},
        {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"},
        {"type": "code_execution_tool_result", "tool_use_id": "srvtoolu_1", "content": {"stdout": "All read."}},
    ),
    "responses": (
        {"type": "program", "id": "prog_1", "call_id": "call_p", "code": "readAll()", "fingerprint": "f"},
        {"type": "program", "caller_id": "call_p"},
        {"type": "program_output", "id": "out_1", "call_id": "call_p", "result": "All read.", "status": "completed"},
    ),
}


class Program:
    """The model's code calls the client's tool again and again, one call to a reply."""

    def __init__(self, talk):
        self.talk = talk
        self.code, self.caller, self.output = PROGRAMS[talk.api]
        self._queue_call(self.code)
        talk.say("Read every file.")

    def step(self, size):
        self._queue_call()
        return self.talk.give(words(size, seed=len(self.talk.history)))

    def end(self):
        self.talk.model.queue(changed(self.talk.model, Reply("I have read them."), lambda said: [self.output, *said]))
        return self.talk.give("The last file.")

    def _queue_call(self, *before):
        reply, model = calls("read", path="a"), self.talk.model
        model.queue(changed(model, reply, lambda made: [*before, {**made[0], "caller": self.caller}]))


@pytest.mark.parametrize("api", PROGRAMS)
def test_a_running_program_gets_no_reminder_and_no_rollover(start, api):
    talk = start(BUDGETED, api, tools=["read"])
    talk.say(words(1500))
    talk.say(words(1500, seed=1))
    program = Program(talk)
    for turn in [*(program.step(600) for _ in range(6)), program.end()]:
        assert (turn.window, turn.request.last.role, turn.request.last.text) == (1, "tool", turn.sent.last.text)
    chat_until(talk, 2, size=600)
    check_fits(talk.model.requests)


@pytest.mark.parametrize("api", PROGRAMS)
def test_a_forced_rollover_keeps_all_of_a_running_program(start, api):
    talk = start(BUDGETED, api, tools=["read"])
    talk.say(words(2500))
    program = Program(talk)
    for _ in range(5):
        program.step(300)
    turn = rolled(talk, lambda: program.step(10))
    assert "handoff-failed" not in turn.events
    assert turn.request.items[-12:] == turn.sent.items[-12:]
    program.end()
    check_fits(talk.model.requests)


@pytest.mark.parametrize("later", [0, 1, 2])
@pytest.mark.parametrize("api", PROGRAMS)
def test_a_window_holds_a_finished_program_whole_or_not_at_all(start, api, later):
    talk = start(BUDGETED, api, tools=["read"])
    talk.say("Hello")
    program = Program(talk)
    for _ in range(4):
        program.step(250 * later + 5)
    program.end()
    for n in range(later):
        talk.say(f"Question {n}")
    rolled(talk, lambda: talk.say("Go on."))
    check_fits(talk.model.requests)


# Settings in mid-conversation


def test_configuration_updates_do_not_become_neighbours(start):
    talk = start(SMALL, "responses")
    updates = [
        {"type": "configuration_update", "reasoning": {"effort": "low"}},
        {"type": "configuration_update", "tools": {"add": [{"definition": {"type": "function", "name": "late_tool"}}]}},
        {"type": "configuration_update", "reasoning": {"effort": "high"}},
    ]
    for update in updates:
        talk.history.append(update)
        talk.say(words(600, seed=len(talk.history)))
    turn = chat_until(talk, 3, size=900)
    assert [item for item in turn.request.items if item.get("type") == "configuration_update"] == updates
    check_fits(talk.model.requests)


NUDGE = {"role": "system", "content": "Answer in one line.", "clear_at": "next_user_message"}
SYSTEM_MESSAGES = {"anthropic-beta": "mid-conversation-system-clear-at-2026-08-21"}


def is_in_force(request):
    last_user = max(at for at, item in enumerate(request.items) if item["role"] == "user")
    return any(NUDGE["content"] in json.dumps(item) for item in request.items[last_user:])


def test_an_instruction_for_one_turn_outlasts_its_hidden_rounds_and_no_more(start):
    talk = start(SMALL, "messages", headers=SYSTEM_MESSAGES)
    talk.add("user", "How much room is left?")
    talk.history.append(NUDGE)
    talk.model.queue(calls("get_context_remaining"), calls("context_notes", action="list"))
    assert [is_in_force(request) for request in talk.send().requests] == [True] * 3
    assert not is_in_force(talk.say("Go on.").request)
    check_fits(talk.model.requests)
    check_prefix(talk.model.requests)


def test_a_rollover_does_not_bring_a_lapsed_instruction_back(start):
    talk = start(SMALL, "messages", headers=SYSTEM_MESSAGES)
    talk.add("user", "Hello")
    talk.history.append(NUDGE)
    talk.send()
    assert NUDGE["content"] not in chat_until(talk, 2, size=900).request.text


# Toolsets


@pytest.mark.parametrize("toolset", ["computer", "browser"])
def test_the_ask_answers_a_toolsets_call_in_its_name(start, toolset):
    talk = start(SMALL, "messages", tools=[{"type": f"{toolset}_toolset_20260801"}])
    talk.model.script = changed(talk.model, calls("screenshot"), lambda made: [{**made[0], "toolset_name": toolset}])
    talk.say("Open the settings.")
    talk.add_results("The screen is blank.")
    talk.history[-1]["content"][0]["toolset_name"] = toolset
    assert "handoff-failed" not in rolled(talk, talk.send).events
    [ask] = talk.asks
    assert "tool_choice" not in ask.body


# Thinking that is not shown

OMITTED = {"max_tokens": 3000, "thinking": {"type": "adaptive", "display": "omitted"}}


def thinking(tokens, text):
    def answer(request):
        if request.max_tokens < tokens + 100:
            usage = request.tokens, request.max_tokens
            return Reply(reasoning="", finish="length", usage=usage, reasoning_tokens=request.max_tokens)
        return Reply(text, reasoning="", usage=(request.tokens, tokens + 10), reasoning_tokens=tokens)

    return answer


def test_the_ask_has_space_for_thinking_that_is_only_counted(start, stream):
    talk = start(BUDGETED, "messages", stream, **OMITTED)
    talk.model.script, talk.model.handoff = thinking(200, "Hello."), thinking(2000, "Half of the work is done.")
    talk.say("Hello")
    assert "handoff-failed" not in rolled(talk, lambda: talk.say("Go on.")).events
    assert len(talk.asks) == 1


def test_an_ask_that_was_cut_off_gets_more_space_before_its_thinking_changes(start):
    talk = start(BUDGETED, "messages", **OMITTED)
    talk.model.handoff = thinking(2000, "Half of the work is done.")
    talk.say("Hello")
    assert "handoff-failed" not in rolled(talk, lambda: talk.say("Go on.")).events
    assert [ask.body.get("thinking") for ask in talk.asks] == [OMITTED["thinking"]] * 2


def test_thinking_that_is_only_counted_takes_room_when_it_comes_back(start):
    talk = start(BUDGETED, "messages", True, **OMITTED)
    talk.model.queue(thinking(2000, "Hello."))
    before = talk.say("Hello").left  # A stream's headers have the count from before the reply.
    assert talk.say("Go on.").left < before - 1500


# Requests that only fill the prompt cache

WARMING = {
    "chat": {"max_tokens": 0},
    "messages": {"max_tokens": 0},
    "responses": {"prompt_cache_options": {"prewarm": True, "ttl": "30m"}},
}


def warm(talk):
    seen = len(talk.model.requests)
    path = {"chat": "/v1/chat/completions"}.get(talk.api, f"/v1/{talk.api}")
    talk.post(path, talk.body(**WARMING[talk.api]))
    return talk.model.requests[seen:]


def test_warming_the_cache_is_one_call_with_the_prompt_that_will_follow(start, api):
    talk = start(UNKNOWN, api)
    for n in range(4):
        talk.add("user", words(1200, seed=n))
        [warming] = warm(talk)
        turn = talk.send()
        assert (warming.messages, warming.tools, turn.window) == (turn.request.messages, OWN_TOOLS, 1)


def test_warming_at_a_rollover_gets_the_handoff_once(start, api):
    talk = start(BUDGETED, api)
    for n in range(3):
        talk.say(words(1300, seed=n))
    talk.add("user", words(3500, seed=3))
    warming = warm(talk)[-1]
    assert "<handoff" in warming.opening
    assert talk.send().request.messages == warming.messages
    assert len(talk.model.asks) == 1


@pytest.mark.parametrize(
    ("reply", "fields"),
    [
        (Reply(finish="content_filter", usage=(5000, 0)), {}),
        (Reply(finish="length", usage=(5000, 1)), {"max_tokens": 1}),
    ],
    ids=["filtered", "one token"],
)
def test_an_empty_reply_with_a_reason_of_its_own_is_no_overflow(start, reply, fields):
    talk = start(UNKNOWN, **fields)
    talk.say(words(2000))
    talk.model.queue(reply)
    assert len(talk.say(words(3000, seed=1)).requests) == 1


# Tokens that continue one request

TOKENS = {
    "resumption": lambda token: {"resumption": {"type": "enabled", "token": token}},
    "fallback credit": lambda token: {"fallback_credit_token": token},
}


def token_for(request, appended=0):
    return digest(request.body.get("system"), request.tools, request.items[: len(request.items) - appended])


def token_in(request):
    return request.body.get("fallback_credit_token") or request.body.get("resumption", {}).get("token")


def checking_tokens(answer):
    """A token holds for the body that it came from, with at most the partial reply added."""

    def checked(request):
        if token_in(request) in (None, token_for(request), token_for(request, appended=1)):
            return answer
        name = "resumption.token" if "resumption" in request.body else "fallback_credit_token"
        return Error(400, f"`{name}`: the request differs from the one that this token came from.")

    return checked


def errors(talk):
    return sum(isinstance(request.answer, Error) for request in talk.model.requests)


@pytest.mark.parametrize("kind", TOKENS)
def test_a_token_goes_with_the_first_call_alone(start, kind):
    talk = start(SMALL, "messages")
    talk.model.queue(Reply("It begins", finish="length"))
    token = token_for(talk.say("Write.").request)
    talk.model.queue(checking_tokens(calls("get_context_remaining")), checking_tokens("and ends."))
    assert list(map(token_in, talk.send(**TOKENS[kind](token)).requests)) == [token, None]


@pytest.mark.parametrize("kind", TOKENS)
def test_a_rollover_waits_for_a_turn_that_a_token_continues(start, kind):
    talk = start(BUDGETED, "messages")
    for n in range(4):
        talk.say(words(800, seed=n))
    talk.model.queue(Reply(words(4500), finish="length"))
    token = token_for(talk.say("Write.").request)
    talk.model.script = talk.model.handoff = checking_tokens("The work goes on as planned.")
    turn = talk.send(**TOKENS[kind](token))
    assert (turn.window, token_in(turn.request)) == (1, token)
    assert talk.say("Go on.").window == 2
    assert not errors(talk)


@pytest.mark.parametrize("kind", TOKENS)
def test_a_token_that_transoms_changes_have_voided_is_left_out(start, kind):
    talk = start(SMALL, "messages")
    talk.say("Hello")
    talk.model.queue(Reply("It begins", finish="length"))
    token = token_for(talk.say("Write.").request)
    talk.model.script = talk.model.handoff = checking_tokens("The work goes on as planned.")
    turn = rolled(talk, lambda: talk.send(**TOKENS[kind](token)))
    assert "handoff-failed" not in turn.events
    assert (turn.request.tools, errors(talk)) == (OWN_TOOLS, 1)
    assert "resumption" not in turn.request.body


def test_a_bad_token_in_an_untouched_request_is_the_clients_error(start):
    talk = start(SMALL, "messages", tools=["read"], tool_choice={"type": "none"})
    talk.model.script = checking_tokens("Hello.")
    with pytest.raises(anthropic.BadRequestError, match="differs"):
        talk.say("Hello", fallback_credit_token="stale")


# Gemini signs only the first call of a reply, and that one may be Transom's.

MIXED = Reply(calls=[Call("get_context_remaining"), Call("read")])


def test_a_mixed_reply_that_a_rollover_must_cut_gets_the_stand_in_signature(start):
    talk = start(SMALL, rules=["gemini"], tools=["read"])
    talk.say("Hello")
    talk.model.queue(Reply(words(4000), MIXED.calls))
    talk.say("Read the file.")
    request = rolled(talk, lambda: talk.give("Done.")).request
    assert (request.messages[-2].calls[0].signature, request.tools) == (STAND_IN_SIGNATURE, ["read", *OWN_TOOLS])


def test_a_mixed_reply_in_a_window_that_has_lost_its_tools_gets_the_stand_in_signature(start):
    talk = start(SMALL, rules=["gemini"], tools=["read"])
    talk.model.queue(MIXED, Error(400, "Too many tools."))
    talk.say("Read the file.")
    assert talk.give("Done.").request.messages[-2].calls[0].signature == STAND_IN_SIGNATURE
