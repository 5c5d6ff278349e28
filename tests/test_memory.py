"""Notes, the ledger, and reading the history back."""

import re

from tests.harness import Call, Reply, calls, check_fits, check_promises, count, profile, words
from tests.harness.moves import begin_work, chat_until, proceed, roll, use, work_until

SMALL = profile(context_window=4000)
MEDIUM = profile(context_window=10_000, output_reserve=0)
BUDGET_ONLY = profile(context_window=4000, history_notes=False)
TASK = "Rename the parser module and fix every import."


def note(talk, action, name=None, text=None):
    arguments = {"action": action, "name": name, "text": text}
    return use(talk, "context_notes", **{key: value for key, value in arguments.items() if value is not None})


def hits(result):
    """The passage of each hit, by history id, best first."""
    return {int(at): line for at, line in re.findall(r"^#(\d+)\b(.*)", result, re.M)}


def ledger(request):
    return request.fragments("ledger")[0]


def test_notes_are_written_appended_listed_and_read(start, api):
    talk = start(MEDIUM, api)
    note(talk, "write", "plan", "First draft.")
    note(talk, "write", "plan", "Imports first.")
    note(talk, "append", "plan", "Then the docs.")
    note(talk, "append", "risks", "Nothing yet.")
    plan = note(talk, "read", "plan")
    assert re.search(r"Imports first\.\s*Then the docs\.", plan)
    assert "First draft." not in plan
    assert {"plan", "risks"} <= set(re.findall(r"\w+", note(talk, "read")))
    assert "Imports" not in note(talk, "read", "missing")
    check_promises(talk)


def test_notes_outlive_windows_and_a_kill(start, proxy):
    talks = [start(SMALL, api) for api in ("chat", "responses", "messages")]
    for talk in talks:
        note(talk, "write", "plan", "Imports first.")
        chat_until(talk, 2, size=700)
    proxy.restart()
    for talk in talks:
        assert "Imports first." in chat_until(talk, 3, size=700).request.fragments("notes")[0]
        assert "Imports first." in note(talk, "read", "plan")


def test_a_note_written_in_a_mixed_reply_is_kept_once(start, api):
    talk = start(MEDIUM, api, tools=["read"])
    write = Call("context_notes", {"action": "append", "name": "log", "text": "Opened a."})
    talk.model.queue(Reply(calls=[write, Call("read")]))
    talk.say(TASK)
    talk.give("The text of a.")
    talk.retry()
    assert note(talk, "read", "log").count("Opened a.") == 1


def test_notes_too_large_for_the_opening_are_named(start, api):
    talk = start(MEDIUM, api)
    note(talk, "write", "survey", f"{words(900)} PELICAN {words(200)}")
    notes = roll(talk).request.fragments("notes")[0]
    assert "survey" in notes
    assert count(notes) < 900
    assert "PELICAN" in note(talk, "read", "survey")


def test_a_fork_sees_the_notes_as_they_were_at_its_branch_point(start, api):
    talk = start(MEDIUM, api)
    note(talk, "write", "plan", "Before the branch.")
    branch = talk.turns[-1]
    note(talk, "write", "plan", "On the main line.")
    fork = talk.fork(after=branch)
    fork.say("Try another way.")
    assert "Before the branch." in note(fork, "read", "plan")
    note(fork, "append", "plan", "On the fork.")
    main = note(talk, "read", "plan")
    assert "On the main line." in main
    assert "fork" not in main


def test_the_ledger_lists_calls_with_their_history_ids(start, api):
    talk = start(MEDIUM, api, tools=["read"])
    begin_work(talk)
    turn = work_until(talk, 2, size=1500)
    lines = [line for line in ledger(turn.request).splitlines() if "README.md" in line]
    assert len(lines) == 1
    assert "read" in lines[0]
    assert re.search(r"#[12]\b", lines[0])  # the call, or its result


def test_the_ledger_keeps_the_newest_calls_within_its_share(start):
    talk = start(SMALL, tools=["read"])
    begin_work(talk)
    turn = work_until(talk, 3, size=200, parallel=4)
    listed = ledger(turn.request)
    before_tail = turn.sent.messages[: -len(turn.request.messages[2:])]
    newest = [call for message in before_tail for call in message.calls][-1]
    every_later_path = re.findall(r"src/\w+\.py", str(turn.sent.items[len(before_tail) :]))
    assert any(path in listed for path in [re.search(r"src/\w+\.py", newest.json)[0], *every_later_path])
    assert "README.md" not in listed
    assert count(listed) <= 2700 * 0.05 * 1.5  # the upstream's tokenizer is harder on paths


FINDINGS = {
    "identifier": ("def reconcile_ledger_v2(rows):", "reconcile_ledger_v2"),
    "path": ("wrote src/billing/tax-rules.yaml", "src/billing/tax-rules.yaml"),
    "error": ("KeyError: 'shipping_zone' at line 88", "KeyError: 'shipping_zone'"),
    "question": ("The staging database listens on port 6543.", "Which port does the staging database use?"),
    "chinese": ("我们决定下周去杭州开会，顺便拜访客户。", "杭州"),
    "japanese": ("来月の会議は京都で行います。", "京都"),
}


def test_search_finds_what_left_the_window(start, api):
    talk = start(SMALL, api, tools=["read"])
    talk.say(TASK)
    talk.model.queue(calls("read", path="vendor/quokka_shim.c"))
    talk.say("Begin.")
    call_at, found_at = len(talk.history) - 1, {}
    for n, (text, _) in enumerate(FINDINGS.values()):
        found_at[text] = len(talk.history)
        talk.model.queue(calls("read", path=f"{n}"))
        talk.give(f"{words(200, seed=n)}\n{text}\n{words(200, seed=-n)}")
    work_until(talk, talk.turns[-1].window + 1, size=600)
    for text, query in FINDINGS.values():
        found = hits(use(talk, "context_history", query=query))
        assert found_at[text] in list(found)[:3], query
        assert text[4:-2] in found[found_at[text]]
    assert call_at in hits(use(talk, "context_history", query="quokka_shim"))
    check_promises(talk)


def test_any_query_is_safe(start):
    talk = start(MEDIUM)
    talk.say('The flag is called NOT "near" (really).')
    queries = ['"', "NOT", "a AND (", "near*", "col:umn", "'; DROP TABLE steps; --", "\0", "^", "-", " ", words(600)]
    talk.model.queue(Reply(calls=[Call("context_history", {"query": query}) for query in queries]))
    results = proceed(talk).request.results
    assert len(results) == len(queries)
    assert all(result.text for result in results)
    assert 0 in hits(results[1].text)


def test_search_sees_only_what_this_client_sent(start):
    talk = start(MEDIUM)
    talk.say("Hi")
    fork = talk.fork()
    fork.say("The password is swordfish.")
    assert hits(use(fork, "context_history", query="swordfish"))
    talk.say("Nothing of the kind.")
    assert not hits(use(talk, "context_history", query="swordfish"))
    fork.edit("swordfish", "redacted")
    assert not hits(use(fork, "context_history", query="swordfish"))


def test_a_cut_result_reads_back_verbatim_page_by_page(start, api):
    text = "".join(f"{n:04}\t<row> é & {words(8, seed=n)}\n" for n in range(400))
    talk = start(SMALL, api, tools=["read"])
    begin_work(talk)
    at = int(re.search(r"#(\d+)", talk.give(text).request.last.text)[1])
    offset, pages = 0, 0
    while offset < len(text):
        page = use(talk, "context_history", id=at, offset=offset)
        following = [int(n) for n in re.findall(r"offset\D{1,3}(\d+)", page) if int(n) > offset]
        end = following[-1] if following else len(text)
        assert text[offset:end].strip() in page
        offset, pages = end, pages + 1
    assert 2 < pages < 40
    check_promises(talk)


def test_every_result_of_a_parallel_group_reads_back(start, api):
    talk = start(MEDIUM, api, tools=["read"])
    talk.model.queue(Reply(calls=[Call("read", {"path": "a"}), Call("read", {"path": "b"})]))
    talk.say(TASK)
    talk.give("An aardvark.", "A barracuda.")
    roll(talk)
    for word in ("aardvark", "barracuda"):
        at = next(iter(hits(use(talk, "context_history", query=word))))
        assert word in use(talk, "context_history", id=at)


def test_reading_back_a_message_larger_than_the_room_ends(start, api):
    talk = start(SMALL, api, tools=["read"])
    begin_work(talk, TASK)
    talk.give(words(20_000))
    talk.model.script = Reply("Reading.", [Call("context_history", {"id": 2})])
    turn = talk.say("Read that again.")
    assert len(turn.requests) <= 20
    assert all(message.tokens < 1350 for request in turn.requests for message in request.results)
    check_promises(talk)


def test_many_reads_in_one_reply_do_not_overflow(start, api):
    talk = start(SMALL, api, tools=["read"])
    begin_work(talk, TASK)
    talk.give(words(20_000))
    talk.model.queue(Reply(calls=[Call("context_history", {"id": 2, "offset": 5000 * n}) for n in range(10)]))
    check_fits(proceed(talk).requests)
    check_fits(proceed(talk).requests)


def test_with_no_arguments_the_history_tool_lists_the_windows(start):
    talk = start(SMALL)
    chat_until(talk, 3, size=700)
    assert re.findall(r"(?i)window (\d)", use(talk, "context_history"))[:3] == ["1", "2", "3"]


def test_twenty_results_larger_than_the_window_lose_neither_task_nor_ledger(start, api):
    talk = start(SMALL, api, tools=["read"])
    begin_work(talk, TASK)
    for n in range(20):
        talk.model.queue(calls("read", path=f"part{n}.log"))
        turn = talk.give(words(5000, seed=n))
        assert len(turn.requests) <= 2
        assert TASK in turn.request.text
        # In a new window the newest call stands in the tail, and the one before it is the ledger's last line.
        earlier = f"part{n - 2}.log" if n > 1 else "README.md"
        if "rollover" in turn.events:
            assert ledger(turn.request).rstrip().endswith(earlier)
        assert earlier.encode() in turn.request.raw
    assert 7 <= turn.window <= 11
    check_promises(talk)


def test_without_history_and_notes_neither_is_offered_or_mentioned(start, api):
    talk = start(BUDGET_ONLY, api, tools=["read"])
    begin_work(talk)
    talk.model.queue(calls("read"))
    talk.give(words(6000))
    work_until(talk, 3, size=200)
    for request in talk.model.requests:
        assert request.tools == ["read", "get_context_remaining", "new_context_window"]
        assert not re.search(b"context_notes|context_history", request.raw)
    check_promises(talk)
