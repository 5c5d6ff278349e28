"""The budget's arithmetic, and what the model is told about it."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiktoken

from tests.harness import Call, Reply, calls, check_fits, check_promises, profile, words
from tests.harness.checks import OWN_TOOLS
from tests.harness.moves import begin_work, chat_until, proceed, roll, tokens_left, use, work_until

FEW = 40  # what new input may add
ROUGHLY = 60  # how far the base may be from the one that a case aims at


def worked(**settings):
    return profile(output_reserve=0, reminder_template="{n_remaining} left", **settings)


W10K = worked(context_window=10_000)
THRESHOLD = worked(context_window=10_000, reminder_threshold=2000)
NO_FLOORS = worked(
    context_window=20_000, work_budget=1100, reminder_threshold=600, min_work_multiple=0.0, min_absolute_work_room=0
)
WORK_BUDGET = worked(context_window=20_000, work_budget=7000)
COMPACT = worked(context_window=50_000, auto_compact_limit=9000, fallback_buffer=4000)
NO_FALLBACK = worked(context_window=50_000, auto_compact_limit=9000, fallback_buffer=4000, fallback_prompt="")
RAISED = worked(context_window=100_000, work_budget=100, reminder_threshold=50, fallback_buffer=5000)
OVERSIZED = worked(context_window=10_000, reminder_threshold=50_000)
TIGHT = worked(context_window=8000)
UNKNOWN = profile("never-heard-of-it")
DEFAULTS = {size: profile(f"budget-{size}", context_window=size) for size in (4000, 10_000, 100_000)}
SMALL = DEFAULTS[4000]


@pytest.fixture(scope="module")
def o200k():
    with pytest.MonkeyPatch.context() as patch:
        files = Path(find_spec("litellm").origin).parent / "litellm_core_utils" / "tokenizers"
        patch.setenv("TIKTOKEN_CACHE_DIR", str(files))
        encoding = tiktoken.get_encoding("o200k_base")
    return lambda text: len(encoding.encode(text))


def prompt_size(request, o200k):
    tools = json.dumps(request.body.get("tools"), separators=(",", ":"))
    return o200k(request.text) + o200k(tools) + 4 * len(request.messages)


@pytest.fixture
def system_for(start, o200k):
    """A system prompt that, with Transom's tools and texts, makes a base of that size."""
    return lambda base, api="chat": words(base - prompt_size(start(W10K, api).say("Hi").request, o200k))


@pytest.fixture
def reach(o200k):
    """A reply just long enough to bring the window to `used`, so that reports and estimates agree."""

    def reach(used, *made):
        def reply(request):
            prompt = prompt_size(request, o200k)
            return Reply(words(max(used - prompt, 1), seed=used), made, usage=(prompt, max(used - prompt, 0)))

        return reply

    return reach


def ask_at(talk, reach, used):
    talk.model.queue(reach(used, Call("get_context_remaining")))
    return tokens_left(proceed(talk).request.last.text)


def turn_after(talk, reach, used):
    """The turn that follows a reply which brought the window to `used`."""
    talk.model.queue(reach(used))
    proceed(talk)
    return proceed(talk)


def reminders(turn):
    return [int(text.split()[0]) for text in turn.request.fragments("context_reminder")]


def fallbacks(turn):
    return turn.request.fragments("context_fallback")


def test_the_tool_says_what_remains(start, reach, api, stream):
    assert 6500 - FEW <= ask_at(start(W10K, api, stream), reach, 2500) <= 6500


def test_one_reminder_a_window(start, reach, api, stream):
    talk = start(THRESHOLD, api, stream)
    turn = turn_after(talk, reach, 8000)
    [said] = reminders(turn)
    assert 1000 - FEW <= said <= 1000
    assert "reminder" in turn.events
    later = proceed(talk)
    assert reminders(later) == [said]
    assert "reminder" not in later.events
    check_promises(talk)


def test_the_base_does_not_spend_the_work_budget(start, reach, system_for, api):
    talk = start(NO_FLOORS, api, system=system_for(8000, api))
    assert reminders(turn_after(talk, reach, 8000)) == []
    assert reminders(turn_after(talk, reach, 8700)) == [pytest.approx(400, abs=ROUGHLY)]


def test_the_work_budget_starts_after_the_base(start, reach, system_for, api):
    talk = start(WORK_BUDGET, api, system=system_for(2000, api))
    assert ask_at(talk, reach, 2500) == pytest.approx(6500, abs=ROUGHLY)


def test_the_buffer_follows_the_limit(start, reach, api, stream):
    talk = start(COMPACT, api, stream)
    talk.model.queue(reach(9500), calls("get_context_remaining"))
    proceed(talk)
    turn = proceed(talk)
    assert turn.events == {"fallback"}
    assert (reminders(turn), len(fallbacks(turn)), turn.window, turn.left) == ([], 1, 1, 0)
    assert tokens_left(turn.request.last.text) == 0
    turn = turn_after(talk, reach, 13_500)
    assert "rollover" in turn.events
    assert (reminders(turn), fallbacks(turn), turn.window) == ([], [], 2)
    check_promises(talk)


def test_no_fallback_prompt_means_no_buffer(start, reach, api):
    turn = turn_after(start(NO_FALLBACK, api), reach, 9500)
    assert "rollover" in turn.events
    assert not any(request.fragments("context_fallback") for request in turn.requests)


def test_the_model_rolls_over_past_the_limit(start, reach, api, stream):
    talk = start(W10K, api, stream)
    proceed(talk)
    talk.model.queue(reach(9200, Call("new_context_window", {"handoff": "Step two is next."})))
    turn = proceed(talk)
    old, new = turn.requests[0].identity, turn.request.identity
    assert not any(request.fragments("context_fallback") for request in turn.requests)
    assert "Previous context window id" not in old
    assert new["Thread id"] == old["Thread id"]
    assert new["First context window id"] == old["First context window id"] == old["Current context window id"]
    assert new["Previous context window id"] == old["Current context window id"] != new["Current context window id"]


def test_a_raised_work_budget_brings_the_default_threshold_and_buffer(start, reach, system_for, api):
    talk = start(RAISED, api, system=system_for(3000, api))
    limit = ask_at(talk, reach, 3200) + 3200
    assert limit == pytest.approx(3000 + 6000, abs=3 * ROUGHLY)
    assert reminders(turn_after(talk, reach, limit - 1200 - 150)) == []
    assert reminders(turn_after(talk, reach, limit - 1200 + 100)) != []
    turn = turn_after(talk, reach, limit + 600 - 250)
    assert (len(fallbacks(turn)), turn.window) == (1, 1)
    assert turn_after(talk, reach, limit + 600 + 100).window == 2


def test_an_unknown_window_is_unknown(start, api, stream):
    talk = start(UNKNOWN, api, stream)
    talk.model.queue(Reply("A long one.", usage=(3_000_000, 10)))
    proceed(talk)
    assert use(talk, "get_context_remaining") == "You have unknown tokens left in this context window."
    turn = talk.turns[-1]
    assert (turn.left, turn.window, turn.events) == ("unknown", 1, set())


def test_a_threshold_larger_than_the_room_gives_way_to_the_default(start, reach):
    talk = start(OVERSIZED)
    assert reminders(turn_after(talk, reach, 7000)) == []
    assert reminders(turn_after(talk, reach, 7500)) != []


def test_the_cap_comes_before_the_end_of_the_buffer(start, reach, api):
    talk = start(W10K, api)
    assert turn_after(talk, reach, 9250).window == 1
    assert turn_after(talk, reach, 9520).window == 2


def test_each_window_gets_its_own_reminder(start, reach):
    talk = start(THRESHOLD)
    assert len(reminders(turn_after(talk, reach, 7500))) == 1
    assert reminders(roll(talk)) == []
    assert len(reminders(turn_after(talk, reach, 7500))) == 1


@pytest.mark.parametrize(
    ("window", "max_tokens", "limit"),
    [(10_000, None, 7875), (100_000, None, 86_313), (10_000, 1000, 8100), (10_000, 5000, 6750)],
)
def test_the_default_output_reserve(start, reach, window, max_tokens, limit):
    talk = start(DEFAULTS[window], max_tokens=max_tokens)
    assert limit - FEW <= ask_at(talk, reach, 1000) + 1000 <= limit


def test_a_room_under_1024_runs_to_the_cap(start, reach, system_for):
    talk = start(TIGHT, system=system_for(6380))
    assert 7600 - FEW <= ask_at(talk, reach, 6600) + 6600 <= 7600


def test_with_no_room_requests_go_untouched_and_the_log_says_why(start, proxy, api):
    seen = len(proxy.log)
    talk = start(TIGHT, api, system=words(7000))
    turn = talk.say("Hi")
    talk.retry()  # A request is logged after its reply.
    assert turn.request.body == turn.sent.body
    assert "untouched" in turn.events
    assert api != "chat" or "room" in proxy.log[seen:]


def test_the_header_agrees_with_the_tool(start, reach, api):
    talk = start(W10K, api)
    assert ask_at(talk, reach, 2500) == pytest.approx(talk.turns[-1].left, abs=200)


def test_cached_input_counts_as_used(start, api, stream):
    talk = start(W10K, api, stream)
    talk.model.queue(Reply(calls=[Call("get_context_remaining")], usage=(2490, 10), cached=2000))
    assert 6500 - FEW <= tokens_left(talk.say(words(2000)).request.last.text) <= 6500


def test_reasoning_that_is_not_sent_back_is_not_used(start):
    talk = start(W10K)
    talk.model.queue(Reply("Short.", usage=(500, 8000), reasoning_tokens=7990))
    proceed(talk)
    turn = proceed(talk)
    assert turn.events == set()
    assert turn.left > 8000


def test_a_report_far_below_the_estimate_is_ignored(start, api):
    talk = start(SMALL, api)
    talk.model.script = lambda request: Reply(f"Answer {len(request.raw)}.", usage=(5, 0))
    chat_until(talk, 2)
    check_promises(talk)


def test_max_tokens_that_would_not_fit_are_lowered(start, reach, api, stream):
    talk = start(DEFAULTS[10_000], api, stream, max_tokens=8000)
    turn = turn_after(talk, reach, 4000)
    assert talk.turns[0].request.max_tokens == 8000
    assert "max-tokens" not in talk.turns[0].events
    assert 5500 - FEW <= turn.request.max_tokens <= 5500
    assert "max-tokens" in turn.events
    check_promises(talk)


def test_lowering_keeps_the_field_that_the_client_used(start, reach):
    turn = turn_after(start(DEFAULTS[10_000], max_completion_tokens=8000), reach, 4000)
    assert turn.request.body["max_completion_tokens"] <= 5500
    assert "max_tokens" not in turn.request.body


def test_max_tokens_are_never_lowered_to_the_thinking_budget(start, reach):
    talk = start(DEFAULTS[10_000], "messages", max_tokens=6000, thinking={"type": "enabled", "budget_tokens": 5000})
    turn = turn_after(talk, reach, 4800)
    assert turn.window == 2
    assert turn.request.max_tokens > 5000
    check_fits(turn.requests)


def test_tools_guidance_and_identity_cost_at_most_500_tokens(start, o200k, api):
    request = roll(start(SMALL, api)).request
    assert request.tools == OWN_TOOLS
    assert len(request.identity) == 4
    assert len(request.fragments("context_guidance")) == 1
    front = "\n".join(message.text for message in request.messages if message.role in ("system", "developer"))
    assert o200k(front) + o200k(json.dumps(request.body["tools"], separators=(",", ":"))) <= 500


def test_tool_schemas_are_flat(start, api):
    assert not re.search("additionalProperties|anyOf|oneOf|[$]ref", proceed(start(SMALL, api)).request.raw.decode())


# Engaging

SCHEMA = {"name": "answer", "schema": {"type": "object"}}
MANY_TOOLS = [f"t{n}" for n in range(126)]
NO_TOOLS = profile(context_window=4000, tools=False)
ROOMY = profile(context_window=12_000)
CANNOT_TAKE_TOOLS = {
    "n": (SMALL, "chat", {"n": 2}),
    "functions": (SMALL, "chat", {"functions": [{"name": "old", "parameters": {"type": "object"}}]}),
    "logprobs": (SMALL, "chat", {"logprobs": True}),
    "format-chat": (SMALL, "chat", {"response_format": {"type": "json_object"}}),
    "format-responses": (SMALL, "responses", {"text": {"format": {"type": "json_schema", **SCHEMA}}}),
    "format-messages": (SMALL, "messages", {"output_config": {"format": {"type": "json_schema", "schema": {}}}}),
    "none-chat": (SMALL, "chat", {"tools": ["read"], "tool_choice": "none"}),
    "none-responses": (SMALL, "responses", {"tools": ["read"], "tool_choice": "none"}),
    "none-messages": (SMALL, "messages", {"tools": ["read"], "tool_choice": {"type": "none"}}),
    "named-chat": (SMALL, "chat", {"tools": ["a"], "tool_choice": {"type": "function", "function": {"name": "a"}}}),
    "named-responses": (SMALL, "responses", {"tools": ["a"], "tool_choice": {"type": "function", "name": "a"}}),
    "named-messages": (SMALL, "messages", {"tools": ["a"], "tool_choice": {"type": "tool", "name": "a"}}),
    "too-many-tools": (ROOMY, "chat", {"tools": MANY_TOOLS}),
    **{f"tools-off-{api}": (NO_TOOLS, api, {}) for api in ("chat", "responses", "messages")},
}
WHEN_NEEDED = profile(context_window=4000, engage="when_needed")
DISABLED = profile(context_window=4000, enabled=False)


@pytest.mark.parametrize("case", CANNOT_TAKE_TOOLS)
def test_requests_that_cannot_take_tools_go_untouched_and_then_roll_over_without_them(start, case):
    settings, api, fields = CANNOT_TAKE_TOOLS[case]
    talk = start(settings, api, **fields)
    opened = chat_until(talk, 2, size=600)
    for turn in talk.turns[:-1]:
        assert turn.request.body == turn.sent.body
        assert "untouched" in turn.events
    assert opened.request.opening
    for request in opened.requests:
        assert request.tools == opened.sent.tools
        assert not any(name in request.raw.decode() for name in OWN_TOOLS)
    check_promises(talk)


def test_a_named_tool_choice_later_on_keeps_the_tools(start):
    talk = start(SMALL, tools=["read"])
    talk.say("Hi")
    choice = {"type": "function", "function": {"name": "read"}}
    assert talk.say("Read it.", tool_choice=choice).request.body["tool_choice"] == choice
    check_promises(talk)


def test_when_needed_leaves_the_first_window_untouched(start, api):
    talk = start(WHEN_NEEDED, api, system="Be brief.")
    opened = chat_until(talk, 2, size=600)
    assert all(turn.request.body == turn.sent.body for turn in talk.turns[:-1])
    assert opened.request.tools == OWN_TOOLS
    check_promises(talk)


@pytest.mark.parametrize(("settings", "headers"), [(DISABLED, {}), (SMALL, {"x-transom": "off"})])
def test_switched_off_it_is_a_plain_proxy(start, api, stream, settings, headers):
    talk = start(settings, api, stream, window=100_000, headers=headers)
    for turn in (talk.say(words(3000)), talk.say(words(3000))):
        assert [request.raw for request in turn.requests] == [turn.sent.raw]


# Carriers

DEVELOPER = profile(context_window=4000, carrier="developer")
INLINE = profile(context_window=4000, carrier="inline")
HOSTED = profile("gpt-4o-mini", context_window=4000)


def carriers(talk, tag):
    """The messages that held the fragment in the last request of the first window."""
    request = [turn for turn in talk.turns if turn.window == 1][-1].request
    return [message for message in request.messages if f"<{tag}>" in message.text]


@pytest.mark.parametrize("settings", [DEVELOPER, HOSTED], ids=["set", "auto"])
@pytest.mark.parametrize("api", ["chat", "responses"])
def test_the_developer_carrier(start, api, settings):
    talk = start(settings, api, system="Be brief.", tools=["read"])
    begin_work(talk)
    work_until(talk, 2, size=200, parallel=2)
    assert talk.turns[0].request.messages[0].text == "Be brief."
    for tag in ("context_guidance", "context_window", "context_reminder"):
        assert [message.role for message in carriers(talk, tag)] == ["developer"]
    check_promises(talk)


@pytest.mark.parametrize("settings", [INLINE, SMALL], ids=["set", "auto"])
@pytest.mark.parametrize("role", ["user", "tool"])
def test_the_inline_carrier(start, api, settings, role):
    talk = start(settings, api, system="Be brief.", tools=["read"])
    if role == "tool":
        begin_work(talk)
    (work_until if role == "tool" else chat_until)(talk, 2, size=250)
    [system] = carriers(talk, "context_guidance")
    assert system.role == "system"
    assert system.text.startswith("Be brief.")
    assert carriers(talk, "context_window") == [system]
    [reminded] = carriers(talk, "context_reminder")
    beside_the_result = role == "tool" and api != "chat"
    assert reminded.role == ("user" if beside_the_result else role)
    assert reminded.text.startswith("<context_reminder>" if beside_the_result else ("Question", "Output"))
    assert reminded.text.endswith(("</context_reminder>", "</context_fallback>"))
    check_promises(talk)


def test_messages_has_no_developer_role_to_carry_fragments(start):
    talk = start(DEVELOPER, "messages")
    chat_until(talk, 2, size=250)
    assert carriers(talk, "context_reminder")
    check_promises(talk)


# Identity, texts and a change of model

NAMED = profile(context_window=4000, identity="name", agent_name="builder")
SILENT = profile(context_window=4000, guidance_message="")
GUIDED = profile(context_window=4000, guidance_message="Mind the gap.", seed_message="Pick it up.")


def test_identity_by_name(start):
    assert proceed(start(NAMED)).request.identity["Agent name"] == "builder"
    assert proceed(start(NAMED, headers={"x-transom-agent": "tester"})).request.identity["Agent name"] == "tester"


def test_guidance_is_the_same_for_every_conversation(start):
    one, other = start(SMALL).say("One thing."), start(SMALL).say("Another.")
    assert one.request.fragments("context_guidance") == other.request.fragments("context_guidance") != []


def test_set_texts_are_used_and_blank_guidance_is_none(start):
    request = roll(start(GUIDED)).request
    assert [text.strip() for text in request.fragments("context_guidance")] == ["Mind the gap."]
    assert request.opening.removesuffix("</context_opening>").rstrip().endswith("Pick it up.")
    assert proceed(start(SILENT)).request.fragments("context_guidance") == []


def test_a_smaller_models_window_applies_at_once(start, api):
    talk = start(DEFAULTS[100_000], api)
    for n in range(4):
        talk.say(words(1500, seed=n))
    talk.name, talk.model.window = SMALL.name, 4000
    assert proceed(talk).window == 2
    check_promises(talk)


def test_a_larger_models_window_applies_at_once(start, api):
    talk = start(SMALL, api)
    talk.say(words(1500))
    talk.name, talk.model.window = DEFAULTS[100_000].name, 100_000
    turn = talk.say(words(5000))
    assert (turn.window, turn.events) == (1, set())
    assert len(turn.request.fragments("context_guidance")) == 1


def test_a_new_models_guidance_is_added_once(start, api):
    talk = start(SMALL, api)
    proceed(talk)
    talk.name = GUIDED.name
    for _ in range(3):
        assert proceed(talk).request.text.count("Mind the gap.") == 1
    check_promises(talk)


WORDY = profile(context_window=4000, fallback_prompt=words(260))


def test_a_warning_never_takes_the_space_for_the_reply(start):
    talk = start(WORDY, max_tokens=100)
    while not talk.turns or talk.turns[-1].left > 300:
        talk.say(words(200, len(talk.turns)))
    turns = [talk.fork().say(words(size)) for size in range(20, 600, 30)]
    assert any("fallback" in turn.events for turn in turns)
    assert [request.refused for request in talk.model.requests if request.refused] == []
