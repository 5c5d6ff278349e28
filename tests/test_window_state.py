"""The window state and the policy on their own: this arrives, expect that."""

import ast
import json
import re
from pathlib import Path

import pytest

import transom.window
from tests.harness import words
from transom.engine.transom import meter_for
from transom.history.items import Call, Item, Role
from transom.history.keys import Sender
from transom.history.match import compare
from transom.history.numbering import lineage_of, number_new, number_next
from transom.history.steps import Handoff, Quirk, Reading, Usage
from transom.window import policy
from transom.window.actions import Event, Remedy, RollOver, RolloverCause, Send
from transom.window.inputs import Cause, Inputs, Refusal, Reply
from transom.window.repairs import remedy_for
from transom.window.rollover.handoff import Asker
from transom.window.rollover.next_window import next_window
from transom.window.rollover.outlook import Wait, weigh
from transom.window.settings import Budget
from transom.window.state import WindowState
from transom.window.tools import Beyond, Tool
from transom.window.view import Attempt
from transom.wire.apis import CHAT
from transom.wire.reader import Reader

SENDER = Sender(1, 0, 0)
METER = meter_for(None)


class Script:
    """A conversation in a window whose limit is 9,000 and whose cap is 9,500."""

    def __init__(self, tools=(), **settings):
        self.budget = Budget(output_reserve=0, **settings)
        self.fields = {"model": "m", "tools": [{"type": "function", "function": {"name": name}} for name in tools]}
        self.messages, self.step, self.window = [], None, None

    def arrives(self, size=5):
        self.messages.append({"role": "user", "content": words(size, len(self.messages))})
        request = Reader(0).read(CHAT, json.dumps({**self.fields, "messages": self.messages}).encode())
        history, step, match = request.history, self.step, None
        if step:
            match = compare(history, step, self.numbered.outline, history.reply_from(step.lineage.at))
        self.numbered = number_next(SENDER, match) if match else number_new(history, None)
        outline = self.numbered.outline
        inputs = Inputs(history, outline, request.params, self.budget, METER, "m", 10_000, lambda names: b"tools")
        self.state = WindowState(inputs, match, self.window)
        return self.state

    def answered(self, size=5):
        state, at = self.state, len(self.messages)
        item = Item(Role.ASSISTANT, words(size, at))
        state.count_reply(reply(state, item), None)
        self.messages.append({"role": "assistant", "content": item.text})
        lineage, _ = lineage_of(SENDER, state.history, [item], self.numbered.past, depth=at // 2 + 1)
        self.step, self.window = state.step(at, "c", lineage, Reading(1, state.used, None, 0, Usage(), 1, "", ()))

    def reaches(self, used):
        """The state of a request that begins with about so many tokens used."""
        self.answered(used - self.arrives().used - 13)
        return self.arrives()


def next_action(state, rollout_left=None):
    action = policy.next_action(state, rollout_left)
    return policy.next_action(state, rollout_left, weigh(state)) if action == policy.Weigh() else action


def reply(state, item):
    usage = Usage(state.base + state.size, 0, METER.item(item))
    return Reply([{}], (item,), item.calls, usage, bool(item.calls), usage)


def call(state, name, /, **arguments):
    made = reply(state, Item(Role.ASSISTANT, calls=(Call("1", name, json.dumps(arguments)),)))
    spoken = state.count_reply(made, None)
    state.add_round(made, spoken, results := policy.answer_calls(state, made, lambda query: [], Beyond()), ())
    return results.texts[0]


def test_nothing_is_due_in_an_empty_window():
    assert policy.next_action(Script().arrives()) == Send()


def test_the_reminder_is_due_until_it_is_added_and_then_never_again_in_that_window():
    script = Script()
    state = script.reaches(8000)
    due = next_action(state)
    assert due.reminder.startswith("<context_reminder>") and str(state.remaining) in due.reminder
    assert next_action(state) == due
    state.add_fragments(due)
    assert (next_action(state), state.progress.events) == (Send(), (Event.REMINDER,))
    script.answered()
    assert next_action(script.arrives()) == Send()


def test_the_fallback_is_due_past_the_limit_and_a_rollover_past_the_cap():
    assert next_action(Script().reaches(9200)).fallback
    assert next_action(Script().reaches(9600)) == RollOver(RolloverCause.LIMIT, ask_for_handoff=True)


def test_a_rollover_frees_the_room_and_is_not_due_again():
    state = Script().reaches(9600)
    state.roll_over(next_window(state, RolloverCause.LIMIT, Handoff("Half done.", 1)))
    state.add_recall(next_action(state), ())
    assert (state.window.number, state.progress.rollovers, next_action(state)) == (2, (RolloverCause.LIMIT,), Send())
    assert "Half done." in state.window.opening.text
    assert state.remaining >= state.limits.room // 2


def test_a_rollover_waits_for_a_handoff_once_in_a_window():
    script = Script(auto_compact_limit=5000)
    state = script.reaches(6000)
    assert next_action(state) == RollOver(RolloverCause.LIMIT, ask_for_handoff=True)
    state.handoff_failed()
    assert weigh(state).wait is Wait.NO_HANDOFF
    due = next_action(state)
    assert due.fallback
    script.answered()
    state = script.arrives()
    assert next_action(state) == RollOver(RolloverCause.LIMIT, ask_for_handoff=True)
    state.handoff_failed()
    assert next_action(state) == RollOver(RolloverCause.LIMIT, ask_for_handoff=False)


def test_a_rollover_that_would_free_little_waits_and_the_model_is_not_warned():
    script = Script(auto_compact_limit=5000)
    script.arrives()
    script.answered()
    state = script.arrives(6000)
    assert policy.rollover_due(state) is RolloverCause.LIMIT
    assert weigh(state).wait is Wait.FREES_LITTLE
    assert next_action(state) == Send()


def test_a_model_that_gives_its_handoff_is_not_asked_for_one():
    state = Script().reaches(3000)
    call(state, "new_context_window", handoff="Half done.")
    assert next_action(state) == RollOver(RolloverCause.ASKED, ask_for_handoff=False)


def test_a_tool_is_known_by_its_name_whatever_the_client_has_taken():
    state = Script(tools=["get_context_remaining", "transom_get_context_remaining"]).arrives()
    name = Tool.REMAINING.name_in(state.tools)
    assert name == "transom_transom_get_context_remaining"
    assert "tokens left" in call(state, name)
    assert Tool.HISTORY.name_in(Script(history_notes=False).arrives().tools) == ""


@pytest.mark.parametrize("cause", [Cause.ROLE, Cause.ROLE_ORDER])
def test_remedies_come_mildest_first_and_then_run_out(cause):
    state, tried = Script(carrier="developer").arrives(), []
    while remedy := remedy_for(state, Refusal(cause)):
        state.apply(remedy)
        tried.append(remedy.quirk)
    assert (tried, state.tools, state.carried.developer) == ([Quirk.INLINE, Quirk.NO_TOOLS], (), False)


def test_an_overflow_lowers_the_window_to_the_limit_that_it_names():
    state, refusal = Script().reaches(6000), Refusal(Cause.OVERFLOW, limit=5000)
    state.overflowed(refusal)
    assert (state.capacity.context_window, remedy_for(state, refusal)) == (
        5000,
        Remedy(rollover=RolloverCause.OVERFLOW),
    )


@pytest.mark.parametrize("used", [1000, 8000, 9200, 9600])
def test_asking_changes_nothing(used):
    state = Script().reaches(used)
    call(state, "context_notes", action="write", name="plan", text="Use red.")
    note = reply(
        state, Item(Role.ASSISTANT, calls=(Call("1", "context_notes", '{"action":"write","name":"a","text":"b"}'),))
    )
    before = repr(vars(state))
    next_action(state, rollout_left=5)
    policy.next_view(state)
    policy.spoilt_by_tools(state, note)
    policy.answer_calls(state, note, lambda query: [], Beyond())
    Asker(state).ask(Attempt(), 10_000)
    next_window(state, RolloverCause.LIMIT, Handoff("Half done.", 1))
    for cause in Cause:
        remedy_for(state, Refusal(cause))
    assert repr(vars(state)) == before


def assignments_to_state(source):
    return [
        ast.unparse(node)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and re.search(r"state(\.(draft|capacity|carried|progress))?$", ast.unparse(node.value))
    ]


def test_no_other_module_assigns_to_the_state():
    assert assignments_to_state("state.a, b = 1, 2\nself._state.draft.c += 1") == ["self._state.draft.c", "state.a"]
    files = list(Path(transom.window.__file__).parents[1].rglob("*.py"))
    assert len(files) > 50
    assert [found for file in files for found in assignments_to_state(file.read_text("utf-8"))] == []
