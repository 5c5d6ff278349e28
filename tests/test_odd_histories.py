"""Unusual but legal conversations."""

import re

from tests.harness import Call, Reply, calls, check_fits, profile, words
from tests.harness.moves import begin_work, chat_until, work_until

TINY = profile(context_window=2048)
SMALL = profile(context_window=4000)
MEDIUM = profile(context_window=8000)
NO_TOOLS = profile(context_window=8000, tools=False)
UNKNOWN = profile("unlisted-model")
HUGE = profile(context_window=200_000)


def test_a_system_prompt_that_changes_from_the_first_request_is_recognised_once_long(start):
    talk = start(MEDIUM, system="The time is 0.")
    talk.model.script = lambda request: words(400, seed=len(request.messages))
    for n in range(1, 8):
        talk.set_system(f"The time is {n}.")
        talk.say(f"Question {n}")
    before, last = (turn.headers["x-transom-conversation"] for turn in talk.turns[-2:])
    assert before == last


def test_a_history_with_no_user_message_rolls_over(start):
    talk = start(SMALL, system="Watch the queue and work on each job.", tools=["read"])
    talk.model.script = lambda request: calls("read", path="queue")
    talk.send()
    for n in range(15):
        talk.give(words(400, seed=n))
    check_fits(talk.model.requests)


def test_a_change_to_a_model_with_tools_off(start):
    talk = start(MEDIUM)
    talk.say("Hello")
    talk.name = NO_TOOLS.name
    assert not talk.say("And now you").request.tools


def test_a_change_to_a_thriftier_tokenizer_is_not_taken_for_truncation(start):
    talk = start(HUGE, scale=1.3)
    talk.say(words(12_500))
    talk.name, talk.model.scale = UNKNOWN.name, 1
    talk.say("Go on")
    assert talk.say("And on").left == "unknown"


def test_hidden_thinking_that_the_server_drops_is_not_taken_for_truncation(start):
    talk = start(UNKNOWN, "messages")
    talk.model.script = lambda request: Reply("Noted.", reasoning="", usage=(3700 + 10 * len(request.messages), 2000))
    talk.say(words(3000))
    assert [talk.say("Go on").left for _ in range(3)] == ["unknown"] * 3


def test_a_prefill_does_not_answer_the_request(start):
    talk = start(MEDIUM)
    while talk.say(f"Question {len(talk.history)}: {words(400, seed=len(talk.history))}").left > 1000:
        pass
    request = f"Translate this: {words(1800, seed=99)}"
    talk.add("user", request)
    talk.add("assistant", "Here is the translation:")
    turn = talk.send()
    assert "rollover" in turn.events
    assert request in turn.request.text
    assert "The user's newest message is below." in turn.request.opening


def test_the_second_task_of_an_agent_that_ends_with_a_tool_is_kept(start):
    talk = start(MEDIUM, tools=["read", "finish"])
    talk.model.script = lambda request: calls("read", path="a.py")
    talk.model.queue(calls("finish"))
    talk.say("Task one: rename the parser.")
    talk.add_results("Finished.")
    talk.say("Task two: delete the old tests.")
    for n in range(25):
        talk.add_results(words(200, seed=n))
        turn = talk.say(f"<environment_details>{words(120, seed=n)}</environment_details>")
        assert "Task two" in turn.request.text, turn.request.opening


def test_a_long_run_of_assistant_messages_keeps_its_newest(start):
    talk = start(SMALL)
    talk.model.script = lambda request: f"Part {len(talk.history)}: {words(150, seed=len(talk.history))}"
    talk.say("Write a long story.")
    for _ in range(45):
        newest = talk.history[-1]["content"]
        turn = talk.send()
        assert newest in turn.request.text, [t.window for t in talk.turns]


def test_what_the_model_said_before_asking_for_a_window_is_not_forgotten(start):
    talk = start(MEDIUM)
    talk.say("Hello")
    talk.model.queue(Reply("The password hint is PELICAN.", [Call("new_context_window", {"handoff": "Chatting."})]), "")
    turn = talk.say("Invent a password hint.")
    assert "PELICAN" in turn.text
    assert "PELICAN" in talk.say("Spell it backwards.").request.text


def test_a_client_that_trims_its_oldest_messages_does_not_roll_over_each_time(start):
    talk = start(MEDIUM, system="Be brief.", headers={"x-session-id": "trimming"})
    for n in range(12):
        del talk.history[1:-8]
        turn = talk.say(f"Question {n}")
    assert turn.window <= 2


def test_a_client_that_stops_being_recognised_pays_for_few_handoffs(start):
    talk = start(MEDIUM)
    for n in range(10):
        talk.say(f"Question {n}: {words(450, seed=n)}")
    for n in range(10, 28):
        question = f"Question {n}: {words(300, seed=n)}"
        talk.say(f"Use these search results: {words(50, seed=n)}\n{question}")
        talk.history[-2]["content"] = question
    assert sum(request.asks_for_handoff for request in talk.model.requests) <= 3


def test_one_dense_result_does_not_cut_its_neighbour(start):
    talk = start(MEDIUM, "messages", tools=["read"])
    talk.model.queue(Reply(calls=[Call("read", {"path": "a"}), Call("read", {"path": "b"})]))
    talk.say("Compare a and b.")
    prose = words(1500)
    assert prose in talk.give(" ".join(map(str, range(5000))), prose).request.text


def test_a_long_handoff_keeps_its_next_step(start):
    talk = start(MEDIUM, tools=["read"])
    begin_work(talk)
    talk.model.queue(calls("new_context_window", handoff=f"Done: {words(1700)}\nNext: run the migration."))
    assert "run the migration" in talk.give("Read.").request.opening


def test_a_fresh_window_is_not_told_that_it_is_full(start):
    talk = start(SMALL)
    talk.say("Hello")
    talk.model.queue(Reply(calls=[Call("get_context_remaining")], usage=(3500, 10)))
    turn = talk.say("How are you?")
    assert "rollover" in turn.events
    assert "You have 0 tokens left" not in turn.request.text


def test_user_messages_inside_a_tool_loop_do_not_fill_each_fresh_window(start):
    talk = start(MEDIUM, tools=["read"])
    talk.model.script = lambda request: calls("read", path="screen")
    talk.say("Book the cheapest flight.")
    for n in range(24):
        talk.add_results("Clicked.")
        talk.say(f"Page {n}: {words(450, seed=n)}")
    assert min(turn.left for turn in talk.turns if "rollover" in turn.events) >= talk.turns[0].left * 45 // 100


def test_a_task_that_is_edited_to_be_longer_is_not_cut_to_its_old_size(start):
    talk = start(MEDIUM, tools=["read"])
    begin_work(talk, "Rename the parser.")
    work_until(talk, 2)
    task = f"Rename the lexer, as follows: {words(150)}"
    talk.edit("Rename the parser.", task)
    turn = talk.give("Done.")
    assert task in turn.request.text, turn.request.opening


def test_unanswered_messages_that_are_left_out_leave_their_ids(start):
    talk = start(MEDIUM)
    talk.say("You sit in a group chat.")
    for n in range(150):
        talk.add("user", f"Speaker {n}: {words(40, seed=n)}")
    turn = talk.send()
    assert "Speaker 1:" in turn.request.text or re.search(r"#3\b", turn.request.opening), turn.request.opening[:900]


def test_the_handoff_round_fits_after_an_edit_and_a_huge_paste(start):
    talk = start(MEDIUM, headers={"x-session-id": "paste"})
    for n in range(13):
        talk.say(f"Question {n}: {words(420, seed=n)}")
    talk.edit("Question 3:", f"Question 3: {words(1200)}")
    turn = talk.say(words(20_000))
    assert "rollover" in turn.events
    check_fits(turn.requests)


def test_a_retry_of_a_rollover_after_a_restart_sends_the_same_bytes(start, launch):
    proxy = launch()
    talk = start(SMALL, proxy=proxy)
    turn = chat_until(talk, 2)
    proxy.restart()
    assert talk.retry().request.raw == turn.request.raw


def test_instructions_that_a_client_wraps_alike_are_all_kept(start):
    talk = start(MEDIUM, tools=["read"])
    begin_work(talk)
    orders = ["Never touch the vendor folder.", "Use tabs.", "Skip the docs."]
    for order in orders:
        talk.add_results("Interrupted.")
        talk.model.queue(calls("read", path="a.py"))
        talk.say(f"[Request interrupted by user for tool use]\n{order}")
    opening = work_until(talk, 2).request.opening
    assert [order for order in orders if order in opening] == orders


def test_a_small_window_with_small_max_tokens_still_gets_its_handoffs(start, api):
    talk = start(TINY, api, **{"max_output_tokens" if api == "responses" else "max_tokens": 48})
    for n in range(40):
        turn = talk.say(f"Question {n}: {words(140, seed=n)}")
    # A handoff that is prepared for the next window would be one too many.
    while "rollover" not in turn.events:
        turn = talk.say(words(140, seed=len(talk.turns)))
    assert sum(request.asks_for_handoff for request in talk.model.requests) == turn.window - 1 >= 3
    check_fits(talk.model.requests)
