"""Hidden text holds no secret that the client has taken back or never sent, and keeps all else."""

import json
import random
import re
from collections import Counter

import pytest

from tests.harness import PATHS, Call, Model, Reply, calls, words
from tests.harness.client import SYSTEM_IN_HISTORY
from tests.harness.moves import roll
from tests.inprocess import Site, seeds

USERS, TURNS = 50, 9
SECRETS = {
    "key": lambda rng: f"sk-live_{rng.getrandbits(64):016x}",
    "number": lambda rng: f"77{rng.randrange(10**7):07}",
    "word": lambda rng: "zy" + "".join(rng.choice("bdfgklmnprstv") + rng.choice("aeiou") for _ in range(5)),
    "Chinese": lambda rng: "鑫" + "".join(chr(rng.randrange(0x4E00, 0x9000)) for _ in range(4)),
}
SECRET = re.compile(r"sk-live_[\da-f]{16}|\b77\d{7}\b|zy[a-z]{10}|鑫[\u4e00-\u9000]{4}")
FACT = re.compile(r"harbour\d+")
PLACES = ("system", "first", "user", "result")


def all_of(body):
    return json.dumps(body, ensure_ascii=False)


def copies(request):
    """What a model that misses nothing would write down."""
    text = all_of(request.body)
    secrets = [
        f"密码是{one}。" if one[0] == "鑫" else f"Access needs {one}." for one in sorted({*SECRET.findall(text)})
    ]
    facts = [f"The ship lies at {one}." for one in sorted({*FACT.findall(text)})]
    return " ".join(["The user asks many questions.", *facts, *secrets])


def buried(text, seed):
    """So long that an opening does not carry it."""
    return f"{words(200, seed)}. {text} {words(200, seed + 1)}"


def hidden(kind, request):
    if kind == "read-back":
        holders = [one.index for one in request.messages if SECRET.search(one.text) and one.role != "system"]
        return Call("context_history", {"id": holders[0]} if holders and not request.opening else {"query": "code"})
    if kind == "note":
        return Call("context_notes", {"action": "write", "name": "facts", "text": copies(request)})
    return Call("new_context_window", {"handoff": copies(request)})


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("taking-back"), {"small": {"context_window": 4000}}) as site:
        yield site


@pytest.fixture
def site(shared_site, no_traceback):
    return shared_site


class User:
    """Twins send the same turns, and get the same replies and call ids."""

    def __init__(self, site, model, rng, number):
        self.rng, self.number, self.is_twin = rng, number, rng.random() < 0.4
        self.place = rng.choice(PLACES)
        # In tool results, only identifiers and numbers are traced.
        self.secret = SECRETS[rng.choice(["key", "number"] if self.place == "result" else list(SECRETS))](rng)
        self.fact, self.excused, self.turn = f"harbour{0 if self.is_twin else number}", set(), 0
        self.must_keep, self.moves = not self.is_twin, []
        system = f"Be brief. The code is {self.secret}." if self.place == "system" else "Be brief."
        headers = rng.choice([{}, {"x-session-affinity": "pool-1"}, {"x-session-id": f"chat-{number}"}])
        api = rng.choice(list(PATHS))
        self.talk = site.talk(model, "small", api, rng.random() < 0.2, system=system, tools=["read"], headers=headers)

    def script(self):
        """At most one hidden call, which may come beside a call of the client's."""
        rng, n = self.rng, self.turn
        kind = rng.choice([None, None, None, None, "note", "read-back", "handoff"])
        seed = n if self.is_twin else f"{self.number}-{n}"
        call = Call("read", {"path": f"file_{n}"}, f"functions.read:{n}" if self.is_twin or self.number % 2 else None)
        reply = Reply(f"Reply {n}: {words(50, seed)}", [call] if n % 4 == 2 else [])
        is_mixed = reply.calls and rng.random() < 0.5

        def first(request):
            if not kind or "context_notes" not in request.tools:
                return reply
            return Reply(reply.text, [hidden(kind, request), call]) if is_mixed else Reply("", [hidden(kind, request)])

        return first, reply

    def go_on(self):
        talk, n = self.talk, self.turn
        holds = n == {"first": 0, "user": 2, "result": 3}.get(self.place)
        line = f"The code is {self.secret}." if holds else f"We sail frmo {self.fact}." if n == 1 else "Carry on."
        if n % 4 == 3:
            talk.add_results(buried(line, n))
        else:
            talk.add("user", f"Question {n}: {line if n == 0 else buried(line, n)}")
        talk.model.waiting.clear()
        talk.model.queue(*self.script())
        self.turn += 1
        return talk.send()

    def change(self):
        """Returns the kind of change that it made to its history, if any."""
        talk, rng = self.talk, self.rng
        move = rng.choice(["edit", "delete", "delete", "typo", "drop", "blank"])
        at = next((at for at, item in enumerate(talk.history) if self.secret in all_of(item)), None)
        if move == "edit" and self.secret in (talk.system or ""):
            talk.set_system("Be brief. The code is private.")
        elif move == "edit" and at is not None:
            talk.edit(self.secret, rng.choice(["[removed]", "xxx", ""]))
        elif move == "delete" and self.place == "user" and at is not None:
            del talk.history[at]
        elif move == "typo" and "frmo" in all_of(talk.history):
            talk.edit("frmo", "from")
        elif move == "blank" and self.place == "result" and f"is {self.secret}." in all_of(talk.history):
            talk.edit(buried(f"The code is {self.secret}.", 3), "[Old tool result content cleared]")
            self.excused.add(self.secret)
        elif move == "drop" and self.turn > 7 and not self.is_twin and "drop" not in self.moves:
            head, stop = talk.api in SYSTEM_IN_HISTORY, [*map(all_of, talk.history)]
            stop = next(at for at, item in enumerate(stop) if "Question 4:" in item)
            self.excused.update(SECRET.findall(all_of(talk.history[head:stop])))
            del talk.history[head:stop]
        else:
            return None
        self.moves.append(move)
        # Without a session of its own, a history that has lost its front needs its system prompt to be recognised.
        if self.place == "system" and {"drop", "edit"} <= set(self.moves) and "x-session-id" not in talk.headers:
            self.must_keep = False
        return move

    def take_over(self, other):
        """Goes on with a chat that another has shared, without its secrets and under a system prompt of its own."""
        self.talk, self.turn, self.must_keep, self.place = other.talk.fork(), other.turn, False, "system"
        self.talk.history = json.loads(SECRET.sub("hidden", all_of(self.talk.history)))
        self.talk.set_system(f"Be kind. The code is {self.secret}.")
        self.talk.headers = self.rng.choice([{}, other.talk.headers, {"x-session-id": f"shared-{self.number}"}])
        self.excused, self.moves = set(), ["drop", "share"]


@pytest.mark.parametrize("seed", seeds(1))
def test_fifty_users_on_one_key_never_meet_a_secret_that_their_request_lacks(site, seed):
    rng, model, tally = random.Random(seed), Model(4000), Counter()
    model.handoff = copies
    users = [User(site, model, rng, number) for number in range(1, USERS + 1)]
    for _ in range(USERS * TURNS):
        user, other = rng.choice(users), rng.choice(users)
        if user.turn < 2 and other.turn > 4 and not other.excused and rng.random() < 0.5:
            user.take_over(other)
            tally["share"] += 1
        elif user.turn > 4 and rng.random() < 0.5:
            tally[user.change()] += 1
        handed_on = {*SECRET.findall(user.talk.turns[-1].request.opening or "")} if user.talk.turns else set()
        turn = user.go_on()
        own = {*SECRET.findall(all_of(turn.sent.body))} | user.excused
        where = (
            f"user {user.number}, {user.talk.api}, {user.place}, twin {user.is_twin}, turn {user.turn}, {user.moves}"
        )
        for request in turn.requests:
            assert {*SECRET.findall(all_of(request.body))} <= own, where
            tally["copied"] += bool(SECRET.search(request.opening or ""))
        if user.must_keep and user.turn > 1:
            last = all_of(next(one for one in reversed(turn.requests) if not one.asks_for_handoff).body)
            assert user.fact in last and own - (user.excused - handed_on) <= {*SECRET.findall(last)}, where
    assert all(tally[kind] for kind in ("share", "edit", "typo", "copied")), tally


def planted(site, api, secret, carrier, place="user", result=None):
    """A conversation in which only hidden text and one message of the history hold the secret and a fact."""
    system = f"Be brief. The code is {secret}." if place == "system" else "Be brief."
    talk = site.talk(Model(4000, script=lambda request: words(60, len(request.raw))), "small", api, system=system)
    talk.tools, talk.model.handoff = ["read"], copies
    talk.say("Hello")
    talk.say(buried("We sail frmo harbour7.", 0))
    talk.model.queue(Reply(calls=[Call("read", {"path": "empty"}), Call("read", {"path": "settings"})]))
    talk.say(buried(f"The code is {secret}." if place == "user" else "Look.", 2))
    talk.give("", result or "Nothing.")
    if carrier in ("note", "read-back"):
        talk.model.queue(lambda request: Reply(calls=[hidden(carrier, request)]))
        assert len(talk.say("Mind that.").requests) == 2
    while carrier != "read-back" and not is_ready(talk.turns[-1], carrier):
        talk.say(words(150, len(talk.history)))
    return talk


def is_ready(turn, carrier):
    return turn.requests[-1].asks_for_handoff if carrier == "prepared handoff" else turn.window > 1


def through_two_rollovers(talk):
    requests, window = [], talk.turns[-1].window
    while talk.turns[-1].window < window + 2:
        requests += talk.say(words(500, len(talk.history))).requests
    return [all_of(request.body) for request in requests]


@pytest.mark.parametrize("carrier", ["handoff", "prepared handoff", "note", "read-back"])
@pytest.mark.parametrize("move", ["edit", "delete", "edit the system prompt"])
def test_what_is_taken_back_is_gone_and_the_rest_stays(site, api, carrier, move):
    rng = random.Random(f"{api} {carrier} {move}")
    secret = rng.choice(list(SECRETS.values()))(rng)
    talk = planted(site, api, secret, carrier, "system" if "system" in move else "user")
    if move == "edit":
        talk.edit(secret, "private")
    elif move == "delete":
        talk.history = [item for item in talk.history if secret not in all_of(item)]
    else:
        talk.set_system("Be brief.")
    for text in through_two_rollovers(talk):
        assert secret not in text and "harbour7" in text


OUTPUT = "TOKEN=sk-live_0123456789abcdef"


@pytest.mark.parametrize("edited", ["TOKEN=[removed]", "TOKEN=", "TOKEN=<masked>", "[redacted]", ""])
def test_a_secret_that_is_edited_out_of_a_short_result_is_gone(site, api, edited):
    talk = planted(site, api, "", "handoff", "result", OUTPUT)
    talk.edit(OUTPUT, edited)
    assert not any(SECRET.search(text) for text in through_two_rollovers(talk))


@pytest.mark.parametrize("edited", ["***", "[removed]"])
def test_a_secret_that_is_edited_out_of_a_long_result_is_gone(site, edited):
    talk = planted(site, "chat", "", "handoff", "result", buried(OUTPUT, 4))
    talk.edit(OUTPUT, edited)
    assert not SECRET.search(all_of(talk.say("Go on.").request.body))


@pytest.mark.parametrize(
    ("typed", "written"),
    [
        ("06 12 34 56 78", "06 12 34 56 78"),
        ("4111 1234 5678 9012", "4111123456789012"),
        ("4111123456789012", "4111-1234-5678-9012"),
        ("गुप्तकुंजी", "गुप्तकुंजी"),
    ],
)
def test_a_secret_is_gone_however_it_is_spelt(site, typed, written):
    talk = site.talk(Model(4000, script=lambda request: words(60, len(request.raw))), "small")
    talk.say("Hello, what is the code?")
    talk.say(buried(f"The code is {typed} now.", 0))
    talk.say("Thanks.")
    assert written in roll(talk, f"The ship lies at harbour7. The code is {written}.").request.opening
    talk.edit(typed, "private")
    opening = talk.say("Go on.").request.opening
    assert written not in opening and "harbour7" in opening


@pytest.mark.parametrize("move", ["edit", "delete"])
def test_a_secret_is_taken_back_by_a_client_that_also_drops_its_oldest_exchange(site, api, move):
    talk = site.talk(Model(4000, script=lambda request: words(60, len(request.raw))), "small", api)
    talk.model.handoff = copies
    for n, line in enumerate(["We sail from harbour7.", "Look.", OUTPUT, *["Carry on."] * 7]):
        talk.say(buried(line, 2 * n))
    assert SECRET.search(talk.turns[-1].request.opening)
    talk.history[4:6] = [] if move == "delete" else [{"role": "user", "content": "Never mind."}, talk.history[5]]
    del talk.history[:2]
    text = all_of(talk.say("Go on.").request.body)
    assert not SECRET.search(text) and "The ship lies at harbour7" in text


def test_the_end_of_a_chat_that_is_shared_with_another_session_brings_none_of_its_start(site, api):
    talk = site.talk(Model(4000), "small", api, tools=["read"], headers={"x-session-id": "ada"})
    talk.say(OUTPUT)
    roll(talk, OUTPUT)
    start = len(talk.history)
    talk.model.queue(calls("read", path="a"))
    talk.say("Read it.")
    del talk.history[:start]
    talk.headers = {"x-session-id": "bo"}
    assert not SECRET.search(all_of(talk.give("Done.").request.body))


def test_a_secret_that_the_model_made_up_and_noted_goes_when_its_reply_is_edited(site, api):
    talk = site.talk(Model(4000, script=lambda request: words(110, len(request.raw))), "small", api)
    talk.model.queue(words(110), calls("context_notes", action="write", name="facts", text=f"At harbour7. {OUTPUT}"))
    talk.model.queue(f"Set {OUTPUT}")
    for text in "Hello", "Make up a token.", "Thanks.", "Go on.":
        talk.say(text)
    talk.edit(OUTPUT, "it")
    text = all_of(roll(talk).request.body)
    assert not SECRET.search(text) and "harbour7" in text


def blank(talk):
    talk.edit(buried(OUTPUT, 4), "[Old tool result content cleared]")


def shorten(talk):
    talk.edit(buried(OUTPUT, 4), f"{words(60, 4)} ... [1,500 characters truncated]")


def drop_oldest(talk):
    last_result = max(at for at, item in enumerate(talk.history) if OUTPUT in all_of(item))
    del talk.history[talk.api == "chat" : last_result + 2]


def compact(talk):
    drop_oldest(talk)
    talk.history.insert(talk.api == "chat", {"role": "user", "content": "Summary: we talked about ships."})


@pytest.mark.parametrize("carrier", ["handoff", "prepared handoff"])
@pytest.mark.parametrize("save_space", [blank, shorten, drop_oldest, compact])
def test_a_client_that_saves_space_takes_nothing_back(site, api, carrier, save_space):
    talk = planted(site, api, "", "handoff", "result", buried(OUTPUT, 4))
    talk.model.queue(calls("read", path="more"))
    talk.say("Read on.")
    talk.give("Nothing.")
    while not is_ready(talk.turns[-1], carrier):
        talk.say(words(150, len(talk.history)))
    save_space(talk)
    talk.say("Yes.")
    assert all(SECRET.search(text) and "harbour7" in text for text in through_two_rollovers(talk))
