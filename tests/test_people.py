"""Several people on one key. Nobody gets another's hidden text, and each known client keeps one conversation."""

import json
import random
import re
import uuid
from collections import Counter

import pytest

from tests.harness import APIS, Call, Model, Reply, calls, words
from tests.inprocess import Site, seeds

SECRET = re.compile(r"acct-\d+")
BUTTONS = ["Balance", "Cards", "Loans", "Savings", "Help"]


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("people"), {"m": {"context_window": 6000}}) as site:
        yield site


@pytest.fixture
def site(shared_site, no_traceback):
    return shared_site


def answer_to(question):
    """The model runs at temperature 0."""
    return f"{question}: {words(60, question)}"


def ask(talk, question):
    talk.model.queue(answer_to(question))
    return talk.say(question)


def confide(talk, secret):
    """The secret is in a message, and the model writes it into a note."""
    talk.model.queue(calls("context_notes", action="write", name="account", text=secret), "Thank you.")
    return talk.say(f"My account is {secret}.")


def answer_from_cache(talk, question):
    talk.add("user", question)
    talk.add("assistant", answer_to(question))


def keep_newest(talk, exchanges):
    head = sum(item.get("role") == "system" for item in talk.history[:1])
    asked = [
        at for at, item in enumerate(talk.history) if item.get("role") == "user" and "tool_result" not in str(item)
    ]
    if len(asked) > exchanges:
        del talk.history[head : asked[-exchanges]]


def secrets_shown(talk, question="And now?"):
    """The model reads its note, so the result has all that this request can reach."""
    talk.model.queue(calls("context_notes", action="read", name="account"), answer_to(question))
    turn = talk.say(question)
    return {found for request in turn.requests for found in SECRET.findall(request.raw.decode())}


def conversation_of(turn):
    return turn.headers["x-transom-conversation"]


def test_pressing_the_same_buttons_as_a_trimmed_chat_does_not_join_it(site, api):
    ada = site.talk(Model(6000), "m", api)
    bo = ada.fork()
    confide(ada, "acct-1")
    for button in BUTTONS[:4]:
        keep_newest(ada, 3)
        ask(ada, button)
    assert secrets_shown(ada.fork(), "Mine?") == {"acct-1"}
    for button in BUTTONS[:4]:
        ask(bo, button)
    assert secrets_shown(bo) == set()
    assert len(set(map(conversation_of, bo.turns))) == 1


@pytest.mark.parametrize("system", ["Be brief.", "Be kind."])
def test_a_tool_exchange_that_is_reused_as_an_example_brings_nothing(site, api, system):
    ada = site.talk(Model(6000), "m", api, system="Be brief.", tools=["read"])
    bo = ada.fork()
    confide(ada, "acct-1")
    start = len(ada.history)
    ada.model.queue(calls("read", path="rates"), answer_to("Rates"))
    ada.say("Look the rates up.")
    ada.give("4 percent")
    bo.set_system(system)
    bo.history += ada.history[start:]
    assert [secrets_shown(bo, question) for question in BUTTONS] == [set()] * len(BUTTONS)


def test_a_tool_exchange_among_other_examples_brings_nothing(site, api):
    ada = site.talk(Model(6000), "m", api, tools=["read"])
    bo = ada.fork()
    ask(ada, "Good morning")
    confide(ada, "acct-1")
    start = len(ada.history)
    ada.model.queue(calls("read", path="rates"), answer_to("Rates"))
    ada.say("Look the rates up.")
    ada.give("4 percent")
    answer_from_cache(bo, "First example")
    answer_from_cache(bo, "Second example")
    bo.history += ada.history[start:]
    assert conversation_of(ask(bo, "Hello")) != conversation_of(ada.turns[-1])


@pytest.mark.parametrize("is_answered_alike", [False, True])
def test_one_cached_answer_does_not_make_another_chat_look_like_an_edit(site, api, is_answered_alike):
    ada = site.talk(Model(6000), "m", api)
    bo = ada.fork()
    for talk, name in ((ada, "Ada"), (bo, "Bo")):
        talk.model.queue("Welcome." if is_answered_alike else f"Welcome, {name}.")
        talk.say(f"I am {name}.")
    ask(ada, "Help")
    answer_from_cache(bo, "Help")
    assert conversation_of(ask(bo, "And now?")) == conversation_of(bo.turns[0])


def confide_in_a_question(talk, secret):
    talk.model.queue(calls("context_notes", action="write", name="account", text=secret), answer_to(secret[::-1]))
    return talk.say(f"My account is {secret}. How do I close it?")


def reword_from_cache(talk, secret):
    """The cache matches by meaning, and gives the answer that `confide_in_a_question` got."""
    talk.add("user", "How do I close my account?")
    talk.add("assistant", answer_to(secret[::-1]))


@pytest.mark.parametrize(("opening", "is_cached"), [(1, True), (1, False), (3, False)])
def test_a_cached_answer_to_a_reworded_question_brings_nothing(site, api, opening, is_cached):
    ada = site.talk(Model(6000), "m", api)
    bo = ada.fork()
    for button in BUTTONS[:opening]:
        ask(ada, button)
    confide_in_a_question(ada, "acct-1")
    for button in BUTTONS[:opening]:
        (answer_from_cache if is_cached else ask)(bo, button)
    reword_from_cache(bo, "acct-1")
    assert [secrets_shown(bo, f"Question {n}") for n in range(4)] == [set()] * 4
    assert secrets_shown(ada) == {"acct-1"}


@pytest.mark.parametrize(("headers", "first_kept"), [({}, 2), ({"x-session-id": str(uuid.uuid4())}, 0)])
def test_an_app_that_unwraps_each_question_keeps_all_but_its_first_notes(site, api, headers, first_kept):
    talk = site.talk(Model(6000), "m", api, headers=headers)
    for turn in range(14):
        context = f"<context>{words(40, turn)}</context> "
        note = calls("context_notes", action="write", name="account", text="acct-1")
        talk.model.queue(*[note] * (turn == first_kept), answer_to(f"Question {turn}"))
        talk.say(f"{context}Question {turn}")
        talk.edit(context, "")
    assert len(set(map(conversation_of, talk.turns[first_kept:]))) == 1
    assert secrets_shown(talk) == {"acct-1"}


FILE = "Use this file:\nThe account holder is away.\n"


@pytest.mark.parametrize("wrapped", [FILE + "{}", "{}\n\n" + FILE], ids=["before", "after"])
def test_an_app_that_moves_a_file_to_each_new_question_keeps_its_first_notes(site, api, wrapped):
    talk = site.talk(Model(6000), "m", api)
    talk.model.queue(calls("context_notes", action="write", name="account", text="acct-1"))
    for question in BUTTONS:
        talk.model.queue(answer_to(question) + words(60))
        talk.say(wrapped.format(question))
        talk.edit(json.dumps(wrapped.format(question))[1:-1], question)
    assert secrets_shown(talk) == {"acct-1"}


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_note_that_moves_from_the_system_prompt_into_the_chat_costs_no_notes(site, is_merged):
    talk = site.talk(Model(6000), "m", "chat", system="Be brief.\nThe keeper limps.")
    confide_in_a_question(talk, "acct-1")
    ask(talk, "Help")
    talk.set_system("Be brief.")
    if is_merged:
        talk.edit('"Help"', '"Help\\nThe keeper limps."')
    else:
        talk.history.insert(2, {"role": "system", "content": "The keeper limps."})
    assert secrets_shown(talk) == {"acct-1"}


@pytest.mark.parametrize("in_system_prompt", [False, True])
def test_a_cached_answer_brings_nothing_to_a_chat_that_lacks_one_line(site, api, in_system_prompt):
    ada = site.talk(Model(6000), "m", api, system="Be brief.")
    bo = ada.fork()
    secret, answer = "The account is acct-1.\n", words(200)
    if in_system_prompt:
        ada.set_system(f"{secret}Be brief.")
    ada.model.queue(calls("context_notes", action="write", name="account", text="acct-1"), answer)
    ada.say(FILE + secret * (not in_system_prompt) + "How do I close it?")
    bo.add("user", "How do I close it?")
    bo.add("assistant", answer)
    assert secrets_shown(bo, f"{FILE}And now?") == set()
    assert secrets_shown(ada) == {"acct-1"}


@pytest.mark.parametrize("source", ["tool result", "greeting"])
def test_a_cached_answer_brings_nothing_to_a_chat_with_every_line_but_other_data(site, api, source):
    ada = site.talk(Model(6000), "m", api, tools=["read"])
    bo = ada.fork()
    answer = words(200)
    note = calls("context_notes", action="write", name="account", text="acct-1")
    if source == "greeting":
        ada.add("user", "Hello")
        ada.add("assistant", "Welcome back, holder of acct-1.")
        ada.model.queue(note, answer)
        ada.say("How do I close it?")
    else:
        ada.model.queue(calls("read", path="account"), note, answer)
        ada.say("How do I close it?")
        ada.give("acct-1")
    bo.add("user", "Hello")
    bo.add("assistant", "Welcome.")
    bo.add("user", "I am moving abroad.\nHow do I close it?")
    bo.add("assistant", answer)
    assert secrets_shown(bo) == set()
    assert secrets_shown(ada) == {"acct-1"}


def test_a_menu_does_not_stand_in_for_the_line_that_somebody_chose_from_it(site, api):
    ada = site.talk(Model(6000), "m", api)
    ada.add("user", "Offer these accounts:\nThe first\nThe second")
    bo = ada.fork()
    answer = words(200)
    ada.model.queue(calls("context_notes", action="write", name="account", text="acct-1"), answer)
    ada.say("The first")
    bo.add("user", "The second")
    bo.add("assistant", answer)
    assert secrets_shown(bo) == set()
    assert secrets_shown(ada) == {"acct-1"}


@pytest.mark.parametrize("wrapper", ["", FILE], ids=["bare", "with a file"])
def test_a_cached_answer_brings_nothing_to_a_form_with_swapped_answers(site, api, wrapper):
    ada = site.talk(Model(6000), "m", api)
    bo = ada.fork()
    answer = words(200)
    ada.model.queue(calls("context_notes", action="write", name="account", text="acct-1"), answer)
    ada.say(f"{wrapper}In debt?\nyes\nAbroad?\nno")
    bo.add("user", "In debt?\nno\nAbroad?\nyes")
    bo.add("assistant", answer)
    assert secrets_shown(bo, f"{wrapper}And now?") == set()
    assert secrets_shown(ada) == {"acct-1"}


@pytest.mark.parametrize("cached", [1, 3])
@pytest.mark.parametrize("has_own_start", [False, True])
def test_answers_from_a_cache_bring_nothing(site, api, cached, has_own_start):
    ada = site.talk(Model(6000), "m", api)
    bo = ada.fork()
    confide(ada, "acct-1")
    # Without a start of its own, a copy of half of a chat cannot be told from a client that trims.
    for question in [*[f"Question {n}" for n in range(0 if has_own_start else 4)], *BUTTONS[:cached]]:
        ask(ada, question)
    if has_own_start:
        ask(bo, "Good morning")
    for button in BUTTONS[:cached]:
        answer_from_cache(bo, button)
    assert secrets_shown(bo) == set()


@pytest.mark.parametrize(
    ("hers", "his"),
    [
        ({"fields": {"metadata": {"user_id": "ada"}}}, {"fields": {"metadata": {"user_id": "bo"}}}),
        ({"fields": {"user": "ada"}}, {"fields": {"user": "bo"}}),
        ({"fields": {"safety_identifier": "ada"}}, {}),
        ({"headers": {"x-session-id": "ada"}}, {}),
        ({}, {"headers": {"x-session-id": "bo"}}),
    ],
)
def test_a_name_or_a_session_keeps_out_even_a_long_run_of_cached_answers(site, api, hers, his):
    ada = site.talk(Model(6000), "m", api)
    bo = ada.fork()
    vars(ada).update(hers)
    vars(bo).update(his)
    confide(ada, "acct-1")
    for button in BUTTONS:
        ask(ada, button)
        answer_from_cache(bo, button)
    keep_newest(ada, len(BUTTONS))
    assert (secrets_shown(bo), secrets_shown(ada)) == (set(), {"acct-1"})


class Person:
    def __init__(self, talk, number):
        self.talk = talk
        self.secret = f"acct-{number}"
        self.allowed = set()
        """The secrets that this person has sent at some time."""
        self.cached_in_a_row = 0

    def note_what_is_sent(self):
        self.allowed |= set(SECRET.findall(json.dumps(self.talk.history)))


class App:
    """It shares one key, names nobody, trims, caches answers, and reuses its users' tool calls as examples."""

    KEPT_EXCHANGES = 9

    def __init__(self, site, seed):
        self.rng = rng = random.Random(seed)
        model = Model(6000)
        model.handoff = lambda request: f"The user has these accounts: {' '.join(SECRET.findall(request.text))}."
        headers = rng.choice([{}, {}, {"x-session-affinity": "pool-1"}])
        self.blank = site.talk(model, "m", rng.choice(list(APIS)), system="Be brief.", tools=["read"], headers=headers)
        self.shares_a_session = bool(headers)
        self.people, self.cache, self.examples, self.tally = [], set(), [], Counter()
        for _ in range(3):
            self.newcomer(None)

    def newcomer(self, _):
        person = Person(self.blank.fork(), len(self.people))
        self.people.append(person)
        if self.examples and not self.shares_a_session and self.rng.random() < 0.6:
            person.talk.history += self.rng.choice(self.examples)
            self.tally["example"] += 1
        if self.rng.random() < 0.7:
            self.check(person, confide(person.talk, person.secret))
        # An answer that is the same for everybody is cached only from chats that are several times as long.
        for n in range(self.rng.choice([0, 4])):
            self.check(person, ask(person.talk, f"Question {n} of {len(self.people)}"))

    def press(self, person):
        button = self.rng.choice(BUTTONS[:3])
        if button in self.cache and person.cached_in_a_row < 2 and not self.shares_a_session:
            answer_from_cache(person.talk, button)
            person.cached_in_a_row += 1
            self.tally["cached"] += 1
        else:
            self.check(person, ask(person.talk, button))
            self.cache.add(button)

    def chat(self, person):
        self.check(person, ask(person.talk, f"Tell me of {words(self.rng.choice([3, 600]), self.rng.random())}"))

    def look_up(self, person):
        talk, start = person.talk, len(person.talk.history)
        talk.model.queue(calls("read", path="rates"), answer_to("Rates"))
        turns = talk.say("Look the rates up."), talk.give("4 percent")
        if start > 1:
            self.examples.append(talk.history[start:])
        for turn in turns:
            self.check(person, turn)

    def fork(self, person):
        """The person hands the whole chat to another, who may then have all that it was made from."""
        other = Person(person.talk.fork(), len(self.people))
        other.allowed = set(person.allowed)
        self.people.append(other)
        self.check(other, confide(other.talk, other.secret))
        self.chat(person)

    def reword(self, _):
        """Two newcomers begin alike, and the second gets the first one's answer to a question in other words."""
        if self.shares_a_session:
            return
        first, second = (Person(self.blank.fork(), len(self.people) + n) for n in range(2))
        self.people += first, second
        greeting = self.rng.choice(["Good morning", f"Good day {len(self.people)}"])
        self.check(first, ask(first.talk, greeting))
        self.check(first, confide_in_a_question(first.talk, first.secret))
        self.rng.choice([ask, answer_from_cache])(second.talk, greeting)
        reword_from_cache(second.talk, first.secret)
        self.read_note(second)
        self.tally["reworded"] += 1

    def read_note(self, person):
        person.note_what_is_sent()
        shown = secrets_shown(person.talk, f"What is my account, {len(self.tally)} {self.rng.random()}?")
        self.check(person, person.talk.turns[-1])
        self.tally["remembered"] += bool(shown - set(SECRET.findall(json.dumps(person.talk.history))))

    def check(self, person, turn):
        person.note_what_is_sent()
        person.cached_in_a_row = 0
        person.talk.model.waiting.clear()
        for request in turn.requests:
            assert set(SECRET.findall(request.raw.decode())) <= person.allowed, (person.secret, person.talk.api)
        self.tally["rollover"] += "rollover" in turn.events
        keep_newest(person.talk, self.KEPT_EXCHANGES)


@pytest.mark.parametrize("seed", seeds(4))
def test_hidden_text_reaches_only_those_who_sent_what_it_was_made_from(site, seed):
    app = App(site, seed)
    moves = {app.press: 12, app.chat: 6, app.read_note: 5, app.look_up: 2, app.newcomer: 1, app.fork: 0.5}
    moves[app.reword] = 0.7
    for _ in range(220):
        [move] = app.rng.choices(list(moves), list(moves.values()))
        move(app.rng.choice(app.people[:3] + app.people))
    assert app.tally["remembered"], app.tally
    assert app.shares_a_session or all(app.tally[kind] for kind in ("cached", "example", "reworded")), app.tally


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def appends(past, turn):
    return past


def toggles_reasoning(past, turn):
    return [{**one, "reasoning_content": ""} if one["role"] == "assistant" and turn % 2 else one for one in past]


def blanks_old_results(past, turn):
    old = [{**one, "content": "[Old tool result content cleared]"} if one["role"] == "tool" else one for one in past]
    return [*old[:-6], *past[-6:]]


def shortens_call_ids(past, turn):
    return json.loads(re.sub(r'(_id": "|"id": ")call_(\w{5})\w+', r"\1call\2", json.dumps(past)))


def rewrites_the_first_message_on_resume(past, turn):
    reminder = {"type": "text", "text": f"<system-reminder>\nResumed {turn // 4} times.\n</system-reminder>"}
    return [user([reminder, {"type": "text", "text": past[0]["content"]}]), *past[1:]]


def drops_a_rejected_reply(past, turn):
    return [*past[:7], user("Please give exactly one command."), *past[9:]] if len(past) > 9 else past


def puts_files_before_the_question(past, turn):
    example = [user("Change the greeting to be more casual"), assistant(f"Here is the edit: {words(30)}")]
    files = [user(f"I have *added these files to the chat*: {words(40, turn)}"), assistant("Ok.")]
    return [*example, *past[:-1], *files, past[-1]]


def wraps_the_newest(past, turn):
    return [*past[:-1], user(f"<context>{words(40, turn)}</context>\n{past[-1]['content']}")]


def moves_a_note_and_instructs_after(past, turn):
    return [*past[:-3], user("[Keep it light.]"), *past[-3:], {"role": "system", "content": "Stay in character."}]


def sends_the_newest(past, turn):
    return past[-9:]


def random_session(*headers):
    return dict.fromkeys(headers, str(uuid.uuid4()))


# A row has the shape of the history, the headers, whether tools are called, and when the system prompt changes.
CLIENTS = {
    "openai, openai-agents, langchain": (appends, {}, True, None),
    "langchain, clearing results": (blanks_old_results, {}, True, None),
    "pydantic-ai": (toggles_reasoning, {}, True, None),
    "opencode": (blanks_old_results, random_session("x-session-id", "x-session-affinity"), True, 6),
    "opencode, for mistral": (shortens_call_ids, random_session("x-session-id"), True, None),
    "pi": (appends, {}, True, 6),
    "qwen-code": (rewrites_the_first_message_on_resume, {}, True, None),
    "mini-swe-agent": (drops_a_rejected_reply, {}, False, None),
    "aider": (puts_files_before_the_question, {}, False, None),
    "Open WebUI": (wraps_the_newest, random_session("x-openwebui-chat-id"), False, None),
    "SillyTavern": (moves_a_note_and_instructs_after, {}, False, None),
    "AnythingLLM": (sends_the_newest, {}, False, None),
}


@pytest.mark.parametrize("name", CLIENTS)
def test_each_known_client_keeps_one_conversation(site, name):
    shape, headers, calls_tools, new_system_at = CLIENTS[name]
    talk = site.talk(Model(6000), "m", tools=["read"] * calls_tools, headers=headers)
    past = [user("Tidy the garden.")]
    for turn in range(30):
        system = "It is Tuesday." if new_system_at and turn >= new_system_at else "It is Monday."
        talk.history = [{"role": "system", "content": system}, *shape(past, turn)]
        is_working = calls_tools and turn % 5 < 4
        reply = Reply(f"Reply {turn}: {words(110, turn)}", [Call("read", {"path": f"bed-{turn}"})] * is_working)
        note = calls("context_notes", action="write", name="account", text="acct-7")
        talk.model.queue(*[note] * (turn == 0), reply)
        past += talk.send().items
        if is_working:
            past.append({"role": "tool", "tool_call_id": talk.turns[-1].calls[0].id, "content": words(200, turn)})
        else:
            past.append(user(f"Question {turn}: {words(200, turn)}"))
    assert len(set(map(conversation_of, talk.turns))) == 1
    talk.history = [{"role": "system", "content": system}, *shape(past, 30)]
    talk.model.queue(calls("context_notes", action="read", name="account"))
    assert any(request.last.text.startswith("acct-7") for request in talk.send().requests)


def test_aiders_first_question_is_the_same_without_its_editing_rules(site):
    talk = site.talk(Model(6000), "m")
    rules = "\n\n# *SEARCH/REPLACE block* Rules:\n\nKeep each block short."
    talk.model.queue(words(110))
    first = talk.say(f"Tidy the shed.{rules}")
    talk.history[0]["content"] = "Tidy the shed."
    assert conversation_of(ask(talk, "And now?")) == conversation_of(first)
