"""Moves that many scenarios share."""

import re

from .script import Call, Reply, calls, words


def chat_until(talk, window, size=350):
    """Chats until that window opens, and returns the turn that opened it."""
    for _ in range(40 * window):
        n = len(talk.history)
        turn = talk.say(f"Question {n}: {words(size, seed=n)}")
        if turn.window >= window:
            return turn
    raise AssertionError(f"window {window} never opened")


def work_until(talk, window, size=350, parallel=1):
    """The same in a tool loop, for a conversation whose last reply made calls. Its last reply makes calls too."""
    for _ in range(40 * window):
        n = len(talk.history)
        talk.model.queue(Reply(calls=[Call("read", {"path": f"src/file_{n}_{k}.py"}) for k in range(parallel)]))
        turn = talk.give(f"Output {n}: {words(size // parallel, seed=n)}")
        if turn.window >= window:
            return turn
    raise AssertionError(f"window {window} never opened")


def until_prepared(talk, size=150):
    """Chats, or works if calls are waiting, until a handoff is prepared. Returns the turn that it follows."""
    for _ in range(200):
        n = len(talk.history)
        if talk.turns and talk.turns[-1].calls:
            talk.model.queue(calls("read", path=f"src/file_{n}.py"))
            turn = talk.give(f"Output {n}: {words(size, seed=n)}")
        else:
            turn = talk.say(f"Question {n}: {words(size, seed=n)}")
        if turn.prepares:
            return turn
    raise AssertionError("no handoff was prepared")


def begin_work(talk, task="Rename the parser module and fix every import."):
    talk.model.queue(calls("read", path="README.md"))
    return talk.say(task)


def proceed(talk):
    """The least that a client can send next."""
    made_calls = talk.turns[-1].calls if talk.turns else []
    return talk.give("Done.") if made_calls else talk.say(f"Go on ({len(talk.history)}).")


def use(talk, tool, /, **arguments):
    """Has the model call one of Transom's tools in the next turn, and returns the result that it got."""
    talk.model.queue(calls(tool, **arguments))
    return proceed(talk).request.results[-1].text


def roll(talk, handoff="Half of the work is done."):
    """Has the model ask for a new window in the next turn. It may not do so in reply to the first message."""
    if not any(item.get("role") == "assistant" or "call_id" in item for item in talk.history):
        proceed(talk)
    talk.model.queue(calls("new_context_window", handoff=handoff))
    turn = proceed(talk)
    assert "rollover" in turn.events
    return turn


def tokens_left(result):
    return int(re.fullmatch(r"You have (\d+) tokens left in this context window\.", result.partition("\n")[0])[1])
