"""Clients that never send the same history twice, and set no session header."""

import re
from itertools import pairwise

import pytest

from tests.harness import calls, check_fits, profile, words
from tests.plain import asking, call, eventually, log_lines

SMALL = profile(context_window=4000)
TURNS = 200
FACT = "The ferry leaves at 06:40."


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def wraps_the_newest(past, question, turn):
    return [*past, user(f"<context>{words(60, seed=turn)}</context>\n{question}")]


def moves_a_note(past, question, turn):
    messages = [*past, user(question)]
    return [*messages[:-4], user("[Author's note: keep it light.]"), *messages[-4:]]


def puts_files_before_the_question(past, question, turn):
    """As aider does, whose map of the repository comes and goes."""
    example = [user("Change the greeting."), assistant(f"Here is the edit: {words(30)}")]
    outline = [user(f"The repository: {words(20, seed=turn)}"), assistant("Ok, I won't edit those.")] * (turn % 7 > 1)
    files = [user(f"The files: {words(60, seed=turn)}"), assistant("Ok.")]
    return [*example, *outline, *past, *files, user(question)]


def instructs_after_the_history(past, question, turn):
    return [*past, user(question), {"role": "system", "content": "Stay in character."}]


def sends_the_last_twenty(past, question, turn):
    return [*past[-40:], user(question)]


def keeps_a_greeting_trims_and_moves_a_note(past, question, turn):
    return [user("[Start]"), assistant("Welcome, traveller."), *moves_a_note(past[-40:], question, turn)]


def run(start, proxy, shape, size, turns=TURNS):
    """Returns each turn's headers with the request that was answered. Handoffs copy the fact."""
    model, past, seen = start(SMALL).model, [], []
    model.handoff = lambda request: f"The talk goes on, {words(40)}. {FACT if FACT in request.text else ''}"
    for turn in range(1, turns + 1):
        question, reply = f"Question {turn}: {words(size, seed=turn)}", f"Reply {turn}: {words(30, seed=-turn)}"
        reply += f" {FACT}" if turn == 5 else ""
        model.queue(*[calls("context_history", query=f"topic{turn}")] * (turn % 10 == 7), reply)
        messages = [{"role": "system", "content": "Be kind."}, *shape(past, question, turn)]
        answer = call(proxy, "chat", {"model": SMALL.name, "messages": messages}, model.key)
        assert answer.json()["choices"][0]["message"]["content"] == reply
        past += [user(question), assistant(reply)]
        seen.append((answer.headers, next(one for one in reversed(model.requests) if not one.asks_for_handoff)))
    check_fits(model.requests)
    return seen


def check_one_conversation(seen, most_windows):
    ids = [headers["x-transom-conversation"] for headers, _ in seen]
    assert ids.count(ids[-1]) >= 0.97 * len(seen)
    windows = [int(headers["x-transom-window"]) for headers, _ in seen]
    assert windows == sorted(windows) and 2 <= windows[-1] <= most_windows
    assert FACT in seen[-1][1].opening
    for (then, before), (now, request) in pairwise(seen[10:]):
        if then["x-transom-window"] == now["x-transom-window"]:
            check_window_kept(before, request)


def check_window_kept(before, request):
    """The tail loses at most what the client dropped, and each hidden round stays before its own reply."""
    turn = max(replies_in(request), default=0) + 1
    assert {n for n in replies_in(before) if n > turn - 20} <= replies_in(request)
    rounds = {n for n in searches_in(before) if n > turn - 20}
    assert rounds <= searches_in(request)
    for index, message in enumerate(request.messages[:-2]):
        if message.calls:
            assert request.messages[index + 2].text.startswith(
                f"Reply {re.search(r'[0-9]+', message.calls[0].json)[0]}:"
            )


def replies_in(request):
    said = (re.match(r"Reply (\d+):", message.text) for message in request.messages if message.role == "assistant")
    return {int(found[1]) for found in said if found}


def searches_in(request):
    return {int(re.search(r"\d+", message.calls[0].json)[0]) for message in request.messages if message.calls}


def warnings_about(proxy, text):
    return [line for line in log_lines(proxy, level="warning") if text in line["message"]]


@pytest.mark.parametrize(
    "shape",
    [
        wraps_the_newest,
        moves_a_note,
        pytest.param(puts_files_before_the_question, marks=pytest.mark.slow),
        pytest.param(instructs_after_the_history, marks=pytest.mark.slow),
    ],
)
def test_a_client_that_rewrites_its_messages_has_one_conversation(start, proxy, shape):
    seen = run(start, proxy, shape, 20)
    check_one_conversation(seen, most_windows=20)
    assert not warnings_about(proxy, seen[-1][0]["x-transom-conversation"])


@pytest.mark.parametrize(
    ("shape", "turns"),
    [pytest.param(sends_the_last_twenty, TURNS, marks=pytest.mark.slow), (keeps_a_greeting_trims_and_moves_a_note, 70)],
)
def test_a_client_that_sends_only_its_last_exchanges_has_one_conversation_and_one_warning(start, proxy, shape, turns):
    seen = run(start, proxy, shape, 130, turns)
    check_one_conversation(seen, most_windows=40)
    [warning] = warnings_about(proxy, seen[-1][0]["x-transom-conversation"])
    assert "can no longer be searched" in warning["message"]


def test_a_window_outlives_the_message_that_it_began_with(start, proxy):
    def sends_less_and_less(past, question, turn):
        """Its questions become short after the first rollover, and it drops two exchanges at a time down to six."""
        messages = [*past, user(question)]
        messages[30::2] = [user(f"Question {n}.") for n in range(16, turn + 1)]
        return messages[min(4 * max(0, turn - 16), max(0, len(past) - 12)) :]

    seen = run(start, proxy, sends_less_and_less, 200, turns=40)
    assert len({headers["x-transom-window"] for headers, _ in seen[17:]}) == 1
    assert FACT in seen[-1][1].opening and replies_in(seen[-1][1]) == set(range(34, 40))


def test_repeated_unknown_histories_log_one_warning_that_names_the_cure(launch, server):
    proxy, model = launch(), server.model()
    for n in range(20):
        body = asking(
            "chat", SMALL.name, messages=[user("Hi"), assistant(f"The client's own wording {n}."), user("Go")]
        )
        call(proxy, "chat", body, model.key)
        eventually(lambda n=n: len(log_lines(proxy, message="request")) > n)
        assert n >= 3 or not warnings_about(proxy, "session header")
    [warning] = warnings_about(proxy, "session header")
    assert "x-transom-session" in warning["message"]
