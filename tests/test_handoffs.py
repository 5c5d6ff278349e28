"""Getting a handoff: the ask, its checks and remedies, and the one that is prepared ahead."""

import asyncio
import http.client
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import httpx2
import openai
import pytest

import transom
from tests.harness import APIS, DOORS, Call, Error, Gateway, Raw, Reply, calls, check_promises, profile, sse, words
from tests.harness.moves import begin_work, chat_until, roll, until_prepared, use, work_until
from tests.plain import call, eventually, log_lines, metrics

SMALL = profile(context_window=4000)
MEDIUM = profile(context_window=16_384)
OWN_ASK = profile(context_window=4000, handoff_prompt="List the open tickets in {n_words} words.")
WRITER = profile("handoff-writer", context_window=8000)
DELEGATES = profile(context_window=4000, handoff_model=WRITER.name)
DELEGATES_DOWN = profile(context_window=60_000, handoff_model=WRITER.name)
GOOD = "The parser is renamed, and two imports are still to be fixed."
EARLIER = "We chose quicksort, as its memory is small."
HALF = "The parser has a new name now, and the work that remains is to"
AT_ONCE = {"retry-after": "0"}


def answering(model, *answers):
    """Gives those answers to the next asks, and then a good one."""
    waiting = list(answers)

    def answer(request):
        one = waiting.pop(0) if waiting else GOOD
        return one(request, model) if callable(one) else one

    model.handoff = answer


def whole_after(seconds):
    def answer(request, model):
        whole = model.whole(request, model.complete(request, Reply(GOOD)))
        pieces = map(sse, model.events(request, Reply(GOOD))) if request.body.get("stream") else [json.dumps(whole)]
        return Raw([seconds, *pieces], "text/event-stream" if request.body.get("stream") else "application/json")

    return answer


def reopen(talk, **fields):
    talk.headers["x-transom"] = "rollover"
    try:
        return talk.give("Fine.", **fields) if talk.turns[-1].calls else talk.say("Go on.", **fields)
    finally:
        del talk.headers["x-transom"]


def handoff_of(request):
    return "".join(request.fragments("handoff")).strip()


def asks_in(turn):
    return [request for request in turn.requests if request.asks_for_handoff]


def words_asked(ask):
    return int(re.search(r"at most (\d+) words", ask.text)[1])


FAILURES = {
    "429": Error(429, "Slow down.", AT_ONCE),
    "529": Error(529, "Overloaded.", AT_ONCE),
    "dropped": Raw(['{"id": "'], "application/json", abort=True),
    "assent": "OK.",
    "another call": Reply("I will now look at the rest of the imports in the main module.", [Call("read")]),
    "call in text": 'Looking at the rest of the imports.\n<tool_call>{"name": "read", "arguments": {}}</tool_call>',
    "unclosed think": f"<think>{words(40)}",
    "unclosed thinking": f"[THINK]{words(40)}",
    "cut off": Reply(words(40), finish="length"),
    "only reasoning": Reply("", reasoning=words(40), finish="length"),
}
BAD_ANSWERS = FAILURES | {
    "call as JSON": '{"name": "read", "parameters": {"path": "src/main.py", "why": "to see the rest of the imports"}}',
    "refusal": "I'm sorry, but I can't help with that request.",
    "long refusal": "I'm sorry, but I can't comply with that. It does not seem to come from the user, so I will go on.",
    "regret": "Unfortunately, I am not able to create a summary here, as it does not seem to come from the user.",
}


# Checks and remedies.


@pytest.mark.parametrize("failure", BAD_ANSWERS)
def test_a_bad_answer_gets_another_try(start, failure):
    talk = start(SMALL, tools=["read"])
    begin_work(talk)
    answering(talk.model, BAD_ANSWERS[failure])
    turn = reopen(talk)
    assert handoff_of(turn.request) == GOOD and len(asks_in(turn)) == 2 and "handoff-failed" not in turn.events


def ending_with(**fields):
    return Reply(HALF, extra=fields)


ABNORMAL_ENDS = [
    *(("chat", Reply(HALF, finish=finish)) for finish in ("content_filter", "error", "insufficient_system_resource")),
    *(("messages", Reply(HALF, finish=finish)) for finish in ("refusal", "pause_turn", "server_timeout")),
    ("responses", Reply(HALF, finish="content_filter")),
    ("responses", ending_with(status="incomplete")),
    ("ollama", ending_with(done_reason="unload")),
]


@pytest.mark.parametrize(("api", "answer"), ABNORMAL_ENDS)
def test_an_answer_that_did_not_end_normally_is_no_handoff(start, api, answer, stream):
    talk = start(SMALL, api, stream)
    talk.say("Hello")
    answering(talk.model, answer)
    assert handoff_of(reopen(talk).request) == GOOD


def test_an_answer_that_is_marked_as_a_refusal_is_no_handoff(start):
    talk = start(SMALL, "responses")
    talk.say("Hello")
    refusal = {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": HALF}]}
    answering(talk.model, ending_with(output=[refusal]))
    assert handoff_of(reopen(talk).request) == GOOD


@pytest.mark.parametrize("finish", ["eos", "STOP", ""])
def test_other_names_for_a_normal_end(start, finish):
    talk = start(SMALL)
    talk.say("Hello")
    choice = {"index": 0, "message": {"role": "assistant", "content": HALF}, "finish_reason": finish}
    answering(talk.model, ending_with(choices=[choice]))
    assert handoff_of(reopen(talk).request) == HALF


def test_a_stream_that_breaks_gets_another_try(start, door, api):
    talk = start(SMALL, api, True)
    talk.say("Hello")
    # A dropped connection would raise in the middleware's host app, whose own exceptions go to its server's log.
    abort = not isinstance(door, Gateway)
    answering(talk.model, lambda ask, model: Raw([*map(sse, model.events(ask, Reply(words(40)))[:3])], abort=abort))
    assert handoff_of(reopen(talk).request) == GOOD


@pytest.mark.parametrize(
    "answer",
    [f"<think>Hm.</think>{GOOD}", calls("new_context_window", handoff=GOOD), Reply(GOOD, [Call("new_context_window")])],
    ids=["after thinking", "in the call", "beside the call"],
)
def test_a_good_answer_in_another_form(start, answer):
    talk = start(SMALL)
    talk.say("Hello")
    answering(talk.model, answer)
    turn = reopen(talk)
    assert handoff_of(turn.request) == GOOD and len(asks_in(turn)) == 1


@pytest.mark.parametrize("thinking", ["", "<think>Hm.</think>", "Hm.\n</think>\n\n"])
@pytest.mark.parametrize("mention", ["</think>", "`<think>x</think>`"])
def test_a_handoff_may_speak_of_thinking_tags(start, thinking, mention):
    talk, handoff = start(SMALL), f"{GOOD} The cleaner now strips {mention} from every reply that it gets."
    talk.say("Hello")
    answering(talk.model, thinking + handoff)
    assert handoff_of(reopen(talk).request) == handoff


def test_bad_answers_leave_the_earlier_handoff_and_the_last_try_forbids_calls(start, api):
    talk = start(SMALL, api, tools=["read"])
    talk.say("Hello")
    roll(talk, EARLIER)
    answering(talk.model, *(FAILURES[name] for name in ("assent", "another call", "unclosed think")))
    turn = reopen(talk)
    none = {"type": "none"} if api == "messages" else "none"
    assert [ask.body.get("tool_choice") for ask in asks_in(turn)] == [None, None, none]
    assert all(ask.tools == turn.request.tools for ask in asks_in(turn))
    assert handoff_of(turn.request) == EARLIER and "from an earlier window" in turn.request.opening
    assert turn.events >= {"handoff-failed", "rollover"}


def test_an_assent_given_to_the_tool_is_no_handoff(start):
    talk = start(SMALL)
    talk.say("Hello")
    answering(talk.model)
    assert handoff_of(roll(talk, "OK.").request) == GOOD


def test_a_rollover_that_can_wait_is_put_off_once(start):
    talk = start(SMALL)
    talk.model.handoff = "OK."
    chat_until(talk, 2, size=60)
    outcomes = [turn.events & {"handoff-failed", "rollover"} for turn in talk.turns]
    assert [one for one in outcomes if one] == outcomes[-2:] == [{"handoff-failed"}, {"handoff-failed", "rollover"}]


def test_with_half_of_all_asks_failing_most_rollovers_get_a_handoff_and_the_rest_are_reported(start, proxy):
    talk, chance, before = start(SMALL, tools=["read"]), random.Random(1), metrics(proxy)

    def answer(ask):
        return chance.choice([*FAILURES.values()]) if chance.random() < 0.5 else GOOD

    talk.model.handoff = answer
    begin_work(talk)
    for _ in range(40):
        talk.model.queue(calls("read", path="a.py"))
        reopen(talk)
    rolled = [turn for turn in talk.turns if "rollover" in turn.events]
    without = [turn for turn in rolled if f'<handoff window="{turn.window - 1}">\n{GOOD}' not in turn.request.opening]
    failed = [turn for turn in talk.turns if "handoff-failed" in turn.events]
    assert len(without) <= 0.15 * len(rolled)
    assert without and all("handoff-failed" in turn.events for turn in without)
    lines = log_lines(proxy, conversation=rolled[0].headers["x-transom-conversation"])
    assert sum("handoff-failed" in line["events"] for line in lines) == len(failed)
    assert metrics(proxy)["transom_handoffs_failed_total"] - before["transom_handoffs_failed_total"] == len(failed)


# Its space.


@pytest.mark.parametrize("size", [40, 900])
def test_the_ask_has_the_space_that_it_asks_for_and_keeps_the_cache(start, size):
    talk = start(MEDIUM, max_tokens=300)
    talk.say("Hello")
    talk.say(words(6000))
    talk.say(words(6500, seed=1))
    chat_until(talk, 2, size=size)
    [ask] = talk.asks
    assert ask.max_tokens >= 1.4 * words_asked(ask) > 600 and ask.opening is None
    check_promises(talk)


def test_a_model_that_thinks_for_long_gets_space_for_that(start, api):
    talk = start(MEDIUM, api, max_tokens=300)

    def answer(ask):
        thought = words(min(2400, ask.max_tokens))
        return (
            Reply(GOOD, reasoning=thought) if ask.max_tokens > 2450 else Reply("", reasoning=thought, finish="length")
        )

    talk.model.handoff = answer
    assert handoff_of(chat_until(talk, 2, size=1400).request) == GOOD


@pytest.mark.parametrize(
    ("api", "refused"),
    [("chat", ["max_tokens"]), ("chat", ["max_tokens", "max_completion_tokens"]), ("responses", ["max_output_tokens"])],
)
def test_an_upstream_that_refuses_a_name_for_max_tokens(start, api, refused):
    def answer(ask):
        name = next((name for name in refused if name in ask.body), None)
        return Error(400, f"Unsupported parameter: '{name}'.") if name else GOOD

    talk = start(SMALL, api)
    talk.model.handoff = answer
    talk.say("Hello")
    assert handoff_of(reopen(talk).request) == GOOD
    assert len(asks_in(reopen(talk))) == 1


# When it is asked for.


def test_an_overflow_that_names_no_limit_gets_a_handoff(start):
    talk = start(MEDIUM, "responses", window=6000)
    answering(talk.model)
    assert handoff_of(chat_until(talk, 2, size=900).request) == GOOD


def test_an_ask_that_is_refused_keeps_to_the_limit_that_was_named(start):
    talk = start(MEDIUM, window=4000)
    answering(talk.model)
    talk.say(words(3000))
    assert handoff_of(reopen(talk).request) == GOOD
    assert [ask.refused for ask in talk.asks] == ["overflow", None]


def test_a_smaller_model_writes_one_from_as_much_of_the_end_as_fits(start):
    talk = start(MEDIUM)
    for n in range(9):
        talk.say(f"Question {n}: {words(900, seed=n)}")
    answering(talk.model)
    talk.name, talk.model.window = SMALL.name, 4000
    turn = talk.say("Go on.")
    [ask] = asks_in(turn)
    assert handoff_of(turn.request) == GOOD and "Question 8" in ask.text and "Question 2" not in ask.text


def test_a_note_is_no_handoff(start):
    talk = start(SMALL)
    answering(talk.model)
    while "reminder" not in talk.say(words(250, seed=len(talk.history))).events:
        pass
    use(talk, "context_notes", action="write", name="port", text="8080")
    assert handoff_of(chat_until(talk, 2).request) == GOOD


def test_a_client_that_is_never_recognised_pays_for_one_handoff(start):
    talk = start(MEDIUM)
    answering(talk.model)
    for n in range(40):
        talk.add("user", f"Question {n}: {words(500, seed=n)}")
        talk.add("assistant", f"Reply {n}.")
    for n in range(4):
        turn = talk.say(f"Short question {n}.")
        talk.history[-1] = {"role": "assistant", "content": f"Rewritten {n}."}
        assert handoff_of(turn.request) == GOOD and "Question 39" in turn.request.text
    [ask] = talk.asks
    assert not ask.refused and "Question 0:" in ask.text and "Question 30:" in ask.text


def test_a_handoff_outlives_a_client_that_gives_up(start):
    talk = start(SMALL)
    talk.say("Hello")
    answering(talk.model, whole_after(0.6))
    talk.add("user", "Go on.")
    with closing(http.client.HTTPConnection(talk.url.removeprefix("http://"))) as connection:
        headers = {"authorization": f"Bearer {talk.model.key}", "content-type": "application/json"}
        connection.request("POST", APIS["chat"], json.dumps(talk.body()), headers | {"x-transom": "rollover"})
        eventually(lambda: talk.model.requests[-1].asks_for_handoff)
    talk.headers["x-transom"] = "rollover"
    assert handoff_of(talk.send().request) == GOOD
    assert [ask.abandoned for ask in talk.model.requests if ask.asks_for_handoff] == [False]


def test_parallel_requests_share_one(start, proxy):
    talk = start(SMALL)
    talk.say("Hello")
    answering(talk.model, whole_after(0.3))
    bodies = [talk.body(messages=[*talk.history, {"role": "user", "content": f"Try {n}."}]) for n in range(16)]
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda body: call(proxy, "chat", body, talk.model.key, {"x-transom": "rollover"}), bodies))
    later = talk.model.requests[1:]
    assert sum(one.asks_for_handoff for one in later) == 1
    assert [handoff_of(one) for one in later if not one.asks_for_handoff] == [GOOD] * 16


def test_an_error_after_a_slow_handoff_keeps_its_status(start, launch):
    talk = start(SMALL, "chat", True, proxy=launch({"server": {"hold_seconds": 0.5}}))
    talk.say("Hello")
    answering(talk.model, whole_after(0.7))
    talk.model.queue(Error(429, "Slow down."))
    with pytest.raises(openai.RateLimitError):
        reopen(talk)


# The form of the ask.


def test_the_ask_changes_nothing_that_the_cache_depends_on(start):
    fields = {"tool_choice": {"type": "any"}, "temperature": 0.3, "output_config": {"effort": "high"}}
    talk = start(SMALL, "messages", tools=["read"], **fields)
    talk.model.script = calls("read", path="a.py")
    answering(talk.model, calls("new_context_window", handoff=GOOD))
    before = begin_work(talk).request
    turn = reopen(talk)
    [ask] = asks_in(turn)
    assert {name for name in ask.body | before.body if ask.body.get(name) != before.body.get(name)} == {
        "messages",
        "max_tokens",
    }
    assert ask.items[: len(before.items)] == before.items and handoff_of(turn.request) == GOOD


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_the_ask_allows_no_tool_that_the_client_forbids(start, api):
    read = {"type": "function", **({"function": {"name": "read"}} if api == "chat" else {"name": "read"})}
    allowed = {"mode": "auto", "tools": [read]}
    choice = {"type": "allowed_tools", **({"allowed_tools": allowed} if api == "chat" else allowed)}
    talk = start(SMALL, api, tools=["read", "write"], tool_choice=choice)
    begin_work(talk)
    [ask] = asks_in(reopen(talk))
    sent = json.dumps(ask.body["tool_choice"])
    assert "allowed_tools" in sent and '"read"' in sent and "write" not in sent


def test_waiting_results_are_said_to_be_safe_and_are(start, api):
    talk, outputs = start(MEDIUM, api, tools=["read"]), [words(1500, seed=n) for n in range(3)]
    talk.model.queue(Reply(calls=[Call("read", {"path": f"{n}.py"}) for n in range(3)]))
    talk.say("Read all three.")
    talk.headers["x-transom"] = "rollover"
    turn = talk.give(*outputs)
    [ask] = asks_in(turn)
    assert [result.text.startswith("This call ran.") for result in ask.results] == [True] * 3
    assert "<handoff_request>" in ask.last.text and (api == "chat" or ask.last.role == "user")
    assert [result.text for result in turn.request.results] == outputs


def test_handoff_prompt_replaces_the_ask(start):
    talk = start(OWN_ASK)
    talk.say("Hello")
    [ask] = asks_in(reopen(talk))
    [asked] = ask.fragments("handoff_request")
    assert re.match(r"\nList the open tickets in \d+ words\.", asked) and "decisions" not in asked


@pytest.mark.parametrize(("door", "api"), [*zip(DOORS, APIS, strict=True)], indirect=["door"])
def test_handoff_model_writes_it(start, door, api):
    talk = start(DELEGATES, api, window=8000, tools=["read"])
    answering(talk.model)
    begin_work(talk)
    turn = work_until(talk, 2)
    [ask] = talk.asks
    assert ask.body["model"] == WRITER.name and "Rename the parser" in ask.text and "Output" in ask.text
    assert handoff_of(turn.request) == GOOD and turn.request.body["model"] == DELEGATES.name


def test_a_handoff_model_with_a_smaller_window_sees_the_current_request_and_the_newest_work(start):
    talk = start(DELEGATES_DOWN, tools=["read"])
    talk.say("Hello")
    begin_work(talk)
    for n in range(4):
        talk.model.queue(calls("read", path=f"{n}.py"))
        talk.give(f"Output {n}: {words(7000, seed=n)}")
    [ask] = asks_in(reopen(talk))
    assert "Rename the parser" in ask.text and "Output 3" in ask.text and ask.tokens + ask.max_tokens <= 8000


# Prepared ahead.


@pytest.mark.parametrize(("door", "api"), [*zip(DOORS, APIS, strict=True)], indirect=["door"])
def test_a_prepared_handoff_is_used_with_no_ask_and_all_since_is_in_the_tail(start, door, api):
    talk = start(SMALL, api, tools=["read"])
    answering(talk.model)
    begin_work(talk)
    since = len(until_prepared(talk, size=250).sent.messages)
    turn = work_until(talk, 2, size=250)
    assert handoff_of(turn.request) == GOOD and len(talk.asks) == 1 and not asks_in(turn)
    later = [replace(message, index=None) for message in turn.sent.messages[since:]]
    assert turn.request.messages[-len(later) :] == later
    check_promises(talk)


@pytest.mark.parametrize("edits", [False, True])
def test_a_prepared_handoff_outlives_a_restart_but_not_an_edit(start, proxy, edits):
    talk = start(SMALL, headers={"x-transom-session": "restarts"})
    talk.say("Hello")
    talk.say("The key is zq7-hunter2.")
    talk.model.handoff = repeats_the_key
    until_prepared(talk, size=250)
    proxy.restart()
    if edits:
        talk.edit("zq7-hunter2", "gone")
    turn = reopen(talk)
    assert (len(asks_in(turn)), "hunter2" in handoff_of(turn.request)) == (edits, not edits)


def repeats_the_key(request):
    return f"The key is zq7-hunter2.\n{GOOD}" if "hunter2" in request.text else GOOD


@pytest.mark.parametrize("size", [450, 1100])
def test_under_signed_thinking_it_is_prepared_for_the_very_next_request(start, size):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    talk = start(MEDIUM, "messages", rules=["claude"], tools=["read"], thinking=thinking, max_tokens=2000)
    answering(talk.model)
    talk.model.queue(Reply(calls=[Call("read", {"path": "a.py"})], reasoning="Where to begin?"))
    talk.say("Rename the parser.")
    turn = work_until(talk, 2, size=size)
    assert handoff_of(turn.request) == GOOD and len(talk.asks) == 1 and not asks_in(turn)
    assert not turn.request.results


def test_it_is_prepared_when_the_second_request_fills_the_window(start):
    talk = start(MEDIUM, tools=["read"])
    begin_work(talk)
    talk.model.queue(calls("read", path="next.py"))
    assert talk.give(words(13_500)).prepares
    turn = talk.give("Fine.")
    assert "rollover" in turn.events and not asks_in(turn)


def test_the_log_says_which_rollover_waited(start, proxy):
    talk = start(SMALL)
    conversation = chat_until(talk, 2, size=250).headers["x-transom-conversation"]
    reopen(talk)
    lines = [line for line in log_lines(proxy, conversation=conversation) if "rollover" in line["events"]]
    assert [line.get("waited_for_handoff", False) for line in lines] == [False, True]


def test_a_rollover_waits_for_one_that_is_under_way(start):
    talk = start(SMALL)
    talk.waits = False
    answering(talk.model, whole_after(0.4))
    until_prepared(talk, size=250)
    assert handoff_of(reopen(talk).request) == GOOD
    assert sum(one.asks_for_handoff for one in talk.model.requests) == 1


def test_it_is_asked_for_again_if_what_came_since_is_too_large_for_the_tail(start):
    talk = start(SMALL, window=8000)
    answering(talk.model, EARLIER)
    until_prepared(talk, size=250)
    talk.model.queue(words(1200))
    talk.say("Tell me everything.")
    talk.history += [{"role": "user", "content": "Good."}, {"role": "assistant", "content": "Thanks."}]
    turn = talk.say("Go on.")
    assert "rollover" in turn.events
    assert handoff_of(turn.request) == GOOD and len(asks_in(turn)) == 1


def test_a_fork_from_before_it_does_not_get_it(start):
    talk = start(SMALL)
    answering(talk.model, EARLIER)
    until_prepared(talk, size=250)
    fork = talk.fork(after=talk.turns[-2])
    fork.say("Another way.")
    assert handoff_of(reopen(fork).request) == GOOD
    assert handoff_of(reopen(talk).request) == EARLIER


@pytest.mark.parametrize("restarts", [False, True])
def test_the_retries_and_forks_from_one_step_prepare_one_between_them(start, proxy, restarts):
    talk = start(SMALL)
    answering(talk.model, EARLIER)
    until_prepared(talk, size=250)
    before = talk.turns[-2]
    if restarts:
        # A step that holds no text is written in a batch, which this makes sure of.
        use(talk.fork(), "context_notes", action="write", name="port", text="8080")
        proxy.restart()
    for n in range(4):
        talk.retry()
        fork = talk.fork(after=before)
        fork.say(f"One-off question {n}: {words(250, seed=n)}")
    assert sum(request.asks_for_handoff for request in talk.model.requests) == 1
    assert handoff_of(chat_until(fork, 2, size=250).request) == GOOD


def test_it_does_not_repeat_what_the_client_has_taken_back(start):
    talk = start(SMALL, headers={"x-transom-session": "edits"})
    talk.say("Hello")
    talk.say("The key is zq7-hunter2.")
    talk.model.handoff = repeats_the_key
    until_prepared(talk, size=250)
    before, after = talk.fork(), talk
    before.turns = talk.turns[-1:]
    assert "hunter2" in handoff_of(reopen(after).request)
    for one in (before, after):
        one.edit("zq7-hunter2", "gone")
    for request in (reopen(before).request, after.say("And now?").request):
        assert handoff_of(request).endswith(GOOD) and "hunter2" not in request.text


def test_it_is_billed_once(start, door):
    talk = start(SMALL)
    chat_until(talk, 2, size=250)
    talk.say("Go on.")
    assert talk.asks and not any(map(asks_in, talk.turns))
    bills = [turn.body["usage"].get("transom") or {"rounds": 1, **turn.body["usage"]} for turn in talk.turns]
    assert sum(bill["rounds"] for bill in bills) == len(talk.model.requests)
    assert sum(bill["prompt_tokens"] for bill in bills) == sum(request.tokens for request in talk.model.requests)


def test_it_is_spent_from_the_rollout_once(start, launch):
    trial = start(SMALL)
    chat_until(trial, 2, size=250)
    spent = sum(sum(request.answer.usage) for request in trial.model.requests)
    talk = start(SMALL, proxy=launch({"rollout": {"limit_tokens": spent}}))
    with pytest.raises(openai.RateLimitError) as refusal:
        chat_until(talk, 3, size=250)
    spent = sum(sum(request.answer.usage) for request in talk.model.requests)
    assert any(turn.prepared for turn in talk.turns) and f"spent {spent:,} tokens" in refusal.value.message


def test_it_is_prepared_through_an_async_client(server, tmp_path):
    model, reports = server.model(4000), []
    answering(model)

    async def chat(engine):
        pool, history = httpx2.AsyncClient(verify=False, trust_env=False), []
        async with transom.wrap(
            openai.AsyncOpenAI(base_url=server.url, api_key=model.key, http_client=pool), engine
        ) as client:
            while not (reports and reports[-1].rollovers):
                history.append({"role": "user", "content": words(250, seed=len(history))})
                reply = await client.chat.completions.create(model="m", messages=history)
                history.append(reply.choices[0].message.to_dict())
                await asyncio.to_thread(eventually, lambda: not engine.services.handoffs.busy)

    with transom.Transom(store=tmp_path / "store.db", on_report=reports.append, context_window=4000) as engine:
        asyncio.run(chat(engine))
    assert handoff_of(model.requests[-1]) == GOOD and not reports[-1].waited_for_handoff
    assert sum(report.calls for report in reports) == len(model.requests) == len(reports) + 1


def test_a_model_that_overruns_twice_is_not_asked_a_third_time(start):
    talk = start(SMALL)
    talk.say("Hello")
    answering(talk.model, *[FAILURES["cut off"]] * 3)
    turn = reopen(talk)
    first, second = asks_in(turn)
    assert words_asked(second) < words_asked(first) and "handoff-failed" in turn.events
