"""Listing, reading and deleting conversations from a program: in Python, and over HTTP."""

import asyncio
import gc
import sys
import types
from datetime import UTC, datetime, timedelta
from functools import partial

import openai
import pytest

import transom
from tests.harness import Conversation, Wrapped, calls, profile, words
from tests.harness.moves import begin_work, proceed, roll, use, work_until
from tests.plain import asking, call, eventually
from tests.stores import contents
from tests.test_forgetting import MODEL, SECRET, add, id_of, ids_in, noting, session, stored_bytes
from tests.test_store import entry
from transom.store.database import StoreFailure

ROUTE = "/v1/transom/conversations"
RECALLING = profile(context_window=4000)


@pytest.fixture
def library(server, tmp_path, no_traceback):
    with Wrapped(server.url, tmp_path) as wrapped:
        yield wrapped


@pytest.fixture(params=["sync", "async"])
def conversations(request, library):
    """`Transom.conversations`, or its async methods under the plain names."""
    own = library.transom.conversations
    if request.param == "sync":
        return own

    def waiting(method):
        return lambda *arguments, **options: asyncio.run(method(*arguments, **options))

    return types.SimpleNamespace(list=waiting(own.alist), read=waiting(own.aread), forget=waiting(own.aforget))


def test_a_program_lists_reads_and_forgets_a_users_conversations(conversations, library, start):
    own = session()
    hers = noting(start(MODEL, proxy=library, user="ann", headers=own), "Use red.")
    for handoff in ("The walls are done.", "The roof is done."):
        hers.say(words(2000))
        roll(hers, handoff)
    title = start(MODEL, proxy=library, model=hers.model, user="ann", headers=own)
    title.say("Write a title.")
    his = noting(start(MODEL, proxy=library, model=hers.model, user="bob"), "Use blue.")

    side, main = conversations.list(user="ann")
    assert (main.id, main.side_of, side.id, side.side_of) == (id_of(hers), None, id_of(title), main.id)
    assert isinstance(main, transom.Conversation) and (main.requests, main.windows) == (len(hers.turns), 3)
    assert timedelta(0) <= datetime.now(UTC) - main.started < timedelta(hours=1)
    assert [one.id for one in conversations.list(tenant=main.tenant, limit=1)] == [id_of(his)]
    handoffs = [transom.Handoff(1, "The walls are done."), transom.Handoff(2, "The roof is done.")]
    assert conversations.read(main.id[:8], user="ann") == transom.Contents(main, {"plan": "Use red."}, handoffs)

    assert conversations.read(main.id, user="bob") is None and conversations.forget(main.id, user="bob") == []
    for unsafe in (conversations.list, conversations.forget):
        with pytest.raises(ValueError, match="not empty"):
            unsafe(user="", tenant=main.tenant)
    assert sorted(conversations.forget(user="ann")) == sorted([main.id, side.id])
    assert b"The roof" not in stored_bytes(str(library.store)) and b"The roof" not in proceed(hers).request.raw
    assert conversations.read(main.id) is None and conversations.read(id_of(his)).notes == {"plan": "Use blue."}


def test_an_ambiguous_id_names_its_candidates(conversations, library):
    add(str(library.store), entry(1, "abc1"), entry(2, "abc2"))
    for method in (conversations.read, conversations.forget):
        with pytest.raises(transom.AmbiguousId) as refusal:
            method("abc")
        assert refusal.value.candidates == ["abc2", "abc1"]


def test_a_call_on_transoms_own_loop_is_refused_and_does_not_hang(library):
    async def from_on_report():
        return library.transom.conversations.list()

    with pytest.raises(RuntimeError, match="on_report"):
        library.transom.services.background.submit(from_on_report()).result(30)


def in_memory(engine, text):
    """Whether the text can be reached from the engine, or from a variable of any module of the package."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("transom.")]
    waiting = [engine.services, *(value for module in modules for value in vars(module).values())]
    seen = set()
    while waiting:
        one = waiting.pop()
        if id(one) in seen or isinstance(one, types.ModuleType | type | types.FunctionType | types.FrameType):
            continue
        seen.add(id(one))
        if isinstance(one, str | bytes) and (text if isinstance(one, str) else text.encode()) in one:
            return True
        if isinstance(one, list | tuple | set | frozenset | dict) or type(one).__module__.startswith(_LOOKED_INTO):
            waiting += gc.get_referents(one)
            waiting += one.keys() if isinstance(one, dict) else ()
    return False


_LOOKED_INTO = ("transom.", "collections", "functools", "concurrent.")


@pytest.mark.parametrize("under_way", [False, True], ids=["idle", "under a request"])
def test_no_copy_stays_in_memory_and_other_conversations_keep_their_indexes(library, start, under_way):
    engine, secret = library.transom, f"{SECRET}{int(under_way)}"
    talks = [start(RECALLING, "responses", proxy=library, tools=["read"]) for _ in range(2)]
    for talk, word in zip(talks, (secret, "harmless"), strict=True):
        talk.model.handoff = f"The word is {word}."
        begin_work(talk, f"Keep {word} in mind.")
        talk.model.queue(calls("read", path=f"{word}.txt"))
        talk.give("Read.")
        work_until(talk, 2)
        noting(talk, word)
        use(talk, "context_history", action="search", query=word)
    gone, kept = talks
    assert in_memory(engine, secret)

    def forget(_=None):
        assert engine.conversations.forget(id_of(gone))
        return calls("context_history", action="search", query=secret)

    if under_way:
        gone.model.queue(forget)
        proceed(gone)
    else:
        forget()
    eventually(lambda: not in_memory(engine, secret) and engine.services.indexes.held() == {id_of(kept)}, 10)
    assert secret.encode() not in stored_bytes(str(library.store))


def test_no_copy_stays_in_memory_once_it_has_expired(server, tmp_path):
    config = transom.Config(store={"retention_days": 4 / 86400, "archive": True})
    with transom.Transom(config, store=tmp_path / "store.db", context_window=8000) as engine:
        talk_through(engine, server).say(f"Keep {SECRET}2 in mind.")
        assert in_memory(engine, f"{SECRET}2")
        eventually(lambda: not in_memory(engine, f"{SECRET}2"))
    assert SECRET.encode() not in stored_bytes(str(tmp_path / "store.db"))


def test_no_copy_stays_in_the_memory_of_another_engine(server, tmp_path):
    config, model = transom.Config(store={"remember": "tenant"}), server.model()
    one, other = (transom.Transom(config, store=tmp_path / "store.db", context_window=8000) for _ in range(2))
    with one, other:
        told = talk_through(one, server, model)
        told.say(f"Our beagle is called {SECRET}3.")
        assert SECRET.encode() in talk_through(other, server, model).say("What is our beagle called?").request.raw
        assert in_memory(other, f"{SECRET}3")
        one.conversations.forget(id_of(told))
        eventually(lambda: not in_memory(other, f"{SECRET}3"))


def talk_through(engine, server, model=None):
    url = server.url.removesuffix("/v1")
    return Conversation(
        url, model or server.model(), "scripted", "responses", wrap=partial(transom.wrap, transom=engine)
    )


def delete(proxy, path, talk=None):
    return call(proxy, path, key=talk and talk.model.key, method="DELETE")


def test_a_tenant_deletes_over_http_only_what_is_its_own(launch, start, server):
    proxy = launch()
    first = noting(start(MODEL, proxy=proxy, user="ann"))
    second, third = (noting(start(MODEL, proxy=proxy, model=first.model, user=name)) for name in ("a/b c", "bob"))
    other = noting(start(MODEL, proxy=proxy, user="a/b c"), "Use red.")
    passed = len(server.other_requests)

    assert "no such conversation" in delete(proxy, f"{ROUTE}/{id_of(first)}", other).error()
    wrong = [ROUTE, f"{ROUTE}?user=", f"{ROUTE}?all=false", f"{ROUTE}?usr=ann", f"{ROUTE}?user=ann&all=true"]
    wrong += [f"{ROUTE}/{id_of(first)[:8]}", f"{ROUTE}/{id_of(first)}?all=true"]
    assert {delete(proxy, path, first).status for path in wrong} == {400}
    assert (call(proxy, ROUTE, key=first.model.key).status, delete(proxy, f"{ROUTE}/", first).status) == (405, 404)
    assert len(ids_in(str(proxy.store))) == 4

    for path, talk in {f"/{id_of(first)}": first, "?user=a%2Fb+c": second, "?all=true": third}.items():
        assert delete(proxy, ROUTE + path, first).json() == {"deleted": [id_of(talk)]}
    assert delete(proxy, f"{ROUTE}?user=ann", first).json() == {"deleted": []}
    assert ids_in(str(proxy.store)) == {id_of(other)} and server.other_requests[passed:] == []
    assert SECRET.encode() not in proceed(first).request.raw
    eventually(lambda: SECRET.encode() not in stored_bytes(str(proxy.store)))


@pytest.mark.parametrize("single_tenant", [False, True])
def test_a_tenant_that_anyone_can_be_deletes_only_by_id(launch, single_tenant):
    proxy = launch({"server": {"single_tenant": single_tenant}})
    key = "sk-anything" if single_tenant else None
    name = call(proxy, "chat", asking("chat", MODEL.name, user="ann"), key).headers["x-transom-conversation"]
    for query in ("?user=ann", "?all=true"):
        assert call(proxy, ROUTE + query, key=key, method="DELETE").status == 403
    assert call(proxy, f"{ROUTE}/{name}", key=key, method="DELETE").json() == {"deleted": [name]}


def test_deleting_a_response_deletes_its_copy_and_the_last_takes_the_conversation(door, start, server):
    talk, stranger = (start(MODEL, "responses") for _ in range(2))
    talk.say("Hello.")
    noting(talk, "Use red.")
    talk.say(f"Keep {SECRET} in mind.")
    url, name = str(door.store), id_of(talk)
    *earlier, last = (turn.body["id"] for turn in talk.turns)

    def delete_response(response, asker=talk):
        # The scripted upstream stores no responses.
        with asker._client([]) as client, pytest.raises(openai.NotFoundError):
            client.responses.delete(response)
        assert server.other_requests[-1][:2] == ("DELETE", f"/v1/responses/{response}")

    def copies():
        rows = asyncio.run(contents(url))[1]["responses"]
        return sum(SECRET.encode() in row[-1] for row in rows)

    delete_response(last, stranger)
    assert copies() == 1
    delete_response(last)
    assert copies() == 0
    assert "x-transom-window" not in talk.fork().send(input="And?", previous_response_id=last).headers
    delete_response(earlier[0])
    assert name in ids_in(url)
    delete_response(earlier[1])
    assert name not in ids_in(url)


async def test_an_async_client_deletes_a_response_and_is_told_if_the_copy_stays(library, server, monkeypatch):
    async def failing(*_):
        raise StoreFailure("The disk is full.")

    own = openai.AsyncOpenAI(base_url=server.url, api_key=server.model().key, max_retries=0)
    async with library.wrap(own) as client:
        response = await client.responses.create(model=MODEL.name, input=SECRET)
        passed = len(server.other_requests)
        with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError, match="nothing was deleted"):
            patch.setattr("transom.store.forgetting.forget_response", failing)
            await client.responses.delete(response.id)
        assert await library.transom.conversations.alist() and server.other_requests[passed:] == []
        with pytest.raises(openai.NotFoundError):
            await client.responses.delete(response.id)
    assert not await library.transom.conversations.alist()


def test_with_client_keys_only_its_owner_deletes_a_response(launch, server):
    proxy = launch({"keys": {name: {"key_env": name.upper()} for name in ("ann", "bob")}}, env={"ANN": "a", "BOB": "b"})
    response = call(proxy, "responses", asking("responses", MODEL.name, SECRET), "a").json()["id"]
    passed = len(server.other_requests)
    assert call(proxy, f"/v1/responses/{response}", key="b", method="DELETE").status == 403
    assert call(proxy, f"{ROUTE}?all=true", key="b", method="DELETE").json() == {"deleted": []}
    assert call(proxy, f"{ROUTE}?all=true", method="DELETE").status == 401
    assert ids_in(str(proxy.store)) and server.other_requests[passed:] == []
    call(proxy, f"/v1/responses/{response}", key="a", method="DELETE")
    assert [one[:2] for one in server.other_requests[passed:]] == [("DELETE", f"/v1/responses/{response}")]
    eventually(lambda: SECRET.encode() not in stored_bytes(str(proxy.store)))
