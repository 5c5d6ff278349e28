"""The store, on SQLite. `make test-postgres` runs `TestAnyDatabase` again on PostgreSQL."""

import asyncio
import json
import logging
import stat
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from tests.cli import ROOT, environment, transom
from tests.harness import Conversation, check_fits, free_port, profile, words
from tests.harness.moves import proceed, roll, use
from tests.plain import asking, call, eventually
from tests.stores import FORMATS, RECORDED_CONFIG, ask, contents, opened, restore
from transom.cli.main import make_app
from transom.cli.stored import describe_store
from transom.config import schema
from transom.cost import Tally
from transom.errors import SetupError
from transom.history.lineage import Lineage, Past
from transom.history.outline import Outline, StoredOutline
from transom.history.steps import Gauge, Note, Reading, Step, Turn, Usage, Window
from transom.overview import documents
from transom.overview.lines import lines_of
from transom.overview.search import search
from transom.store import database
from transom.store.forgetting import Selection, forget
from transom.store.rows import Incident, Origin, SessionPart
from transom.store.store import Store
from transom.store.tables import MOST_INCIDENTS, Entry, Link
from transom.wire.apis import CHAT
from transom.wire.reader import Reader

MODEL = profile(context_window=8000)
NO_OUTLINE = StoredOutline(0, [])
DAY = 86400
TABLES = ("conversations", "steps", "proofs", "responses")


@pytest.fixture
def url(tmp_path):
    return str(tmp_path / "state" / "store.db")


def entry(number, conversation="c", link=0, *, tenant="ann", time=1000, keys=None):
    """A step that writes the note `number`. Small numbers are ids from long ago."""
    step = Step(
        number,
        conversation,
        "m",
        Lineage(1, 1, 2**64 - 1, 2**64 - 1, 0, 0, 0, 0, 1, Past(1)),
        Gauge(),
        10,
        Reading(1, 100, None, 150, Usage(90, 40, 10), 1, "new", ()),
        link=link,
        window=None if link else Window("thread"),
        turn=Turn(1, notes=(Note(str(number), f"Written in {conversation}."),)),
    )
    return Entry(step, NO_OUTLINE, keys or [number], tenant, "chat", time, Link(f"r{number}", link, b"%d" % number))


async def counts(tables):
    return [(await tables.database.fetch(f"SELECT count(*) FROM {table}"))[0][0] for table in TABLES]


def rename(url, table, name):
    ask(url, lambda tables: tables.database.write([(f"ALTER TABLE {table} RENAME TO {name}", [()])]))


@asynccontextmanager
async def keeping(tables):
    store = Store(tables, asyncio.get_running_loop(), False, 30, 2**20)
    store.start(lambda: None, lambda: None)
    try:
        yield store
    finally:
        await store.close()


@asynccontextmanager
async def held_up(database):
    """People's queries take as long as this lasts."""
    if database.shared:
        pool = database._pools["people"]
        async with pool.acquire(), pool.acquire():
            yield
        return
    over = threading.Event()
    await database._browser.create_function("wait", 0, over.wait)
    held = asyncio.ensure_future(database.browse("SELECT wait()"))
    try:
        yield
    finally:
        over.set()
        await held


def restored(url, name):
    recording = json.loads((FORMATS / name).read_text())
    if "://" not in url:
        Path(url).parent.mkdir()
    asyncio.run(restore(url, recording))
    return recording


def command(url, *arguments):
    return CliRunner().invoke(make_app(), [*arguments, "--store", url], catch_exceptions=False).stdout


@pytest.fixture
def newer_release(tmp_path, monkeypatch):
    """This process has one more migration than any recording."""
    folder = tmp_path / "newer" / "migrations"
    folder.mkdir(parents=True)
    for script in (database.files("transom.store") / "migrations").iterdir():
        (folder / script.name).write_bytes(script.read_bytes())
    (folder / "999_later.sql").write_text("CREATE TABLE later (id BIGINT);")
    monkeypatch.setattr(database, "files", lambda _: folder.parent)


class TestAnyDatabase:
    def test_newer_commands_read_and_delete_without_migrating(self, url, newer_release):
        recording = restored(url, "2.json")
        first, *others = [row[0] for row in recording["rows"]["conversations"]]
        before = asyncio.run(contents(url))
        # PostgreSQL then refuses even a write that changes nothing.
        read_only = f"{url}?default_transaction_read_only=on" if "://" in url else url
        assert first in command(read_only, "show")
        assert "Use red." in command(read_only, "show", first)
        assert "Use red." in command(read_only, "show", first, "--json")
        assert "window 2" in command(read_only, "status", first)
        assert "?token=" in command(read_only, "ui", "--no-browser", "--no-serve")
        assert "can be read" in asyncio.run(describe_store(schema.Store(url=read_only)))
        assert asyncio.run(contents(url)) == before

        assert "Deleted 1 conversation" in command(url, "forget", first)
        tables, rows = asyncio.run(contents(url))
        assert tables == before[0] and ("version", "2") in rows["meta"]
        assert {row[1] for row in rows["steps"]} == set(others)

    def test_commands_leave_a_store_that_is_too_old_to_a_server(self, url):
        first = restored(url, "1.json")["rows"]["conversations"][0][0]
        before = asyncio.run(contents(url))
        for arguments in (["show"], ["ui", "--port", free_port()], ["forget", first]):
            assert "Start a server of this version once" in transom(*arguments, "--store", url, status=2).stderr
        assert asyncio.run(contents(url)) == before

    def test_commands_create_no_store_in_an_empty_database(self, url):
        if "://" not in url:
            Path(url).parent.mkdir()
            Path(url).touch()
        for arguments in (["show"], ["forget", "c"]):
            assert "There is no store at" in transom(*arguments, "--store", url, status=2).stderr
        assert "no store yet" in asyncio.run(describe_store(schema.Store(url=url)))
        assert asyncio.run(contents(url)) == ([], {})

    async def test_what_is_added_is_read_back_after_reopening(self, url):
        entries = [entry(1), entry(2, link=1), entry(3, link=1), entry(4, link=3, time=2000, keys=[4, 2**63 - 1])]
        async with opened(url) as tables:
            salt = tables.salt
            await tables.add(entries[:2])
            await tables.add([*entries[2:], entry(5, "other", time=1500)])
        async with opened(url) as tables:
            assert tables.salt == salt
            assert await tables.find([2**63 - 1, 99]) == [(2**63 - 1, entries[3].step)]
            assert [step.id for step in await tables.line(4)] == [1, 3, 4]
            assert [step.id for step in await tables.all_steps("c")] == [1, 2, 3, 4]
            assert (await tables.response("r4"), await tables.response("r9")) == (4, None)
            assert await tables.chain(4) == [b"1", b"3", b"4"]
            newest, other = await tables.queries.conversations(10)
            assert (newest.id, newest.started, newest.seen, newest.requests) == ("c", 1000, 2000, 4)
            assert (newest.received, newest.forwarded, newest.cached) == (600, 360, 160)
            assert [await tables.queries.conversations(10, prefix) for prefix in ("ot", "%", "' OR ''='")] == [
                [other],
                [],
                [],
            ]

    async def test_a_key_that_many_share_does_not_crowd_out_another(self, url):
        async with opened(url) as tables:
            await tables.add([entry(1, keys=[7, 8]), *(entry(n, f"c{n}", keys=[7]) for n in range(2, 300))])
            found = [(key, step.id) for key, step in await tables.find([7, 8, *range(1000, 5000)])]
            assert (8, 1) in found and (7, 299) in found and len(found) < 50

    async def test_a_damaged_step_costs_only_its_own_line(self, url):
        async with opened(url) as tables:
            await tables.add([entry(1), entry(2, link=1), entry(3, "other")])
            await tables.database.write([("UPDATE steps SET data = $1 WHERE id = 1", [(b"\xc1junk",)])])
            assert [key for key, _ in await tables.find([1, 3])] == [3]
            assert await tables.line(2) == []

    async def test_several_can_open_a_new_store_at_once(self, url):
        async def salt():
            async with opened(url) as tables:
                return tables.salt

        assert len(set(await asyncio.gather(*(salt() for _ in range(6))))) == 1

    async def test_a_later_migration_runs_once_and_whole_and_an_older_release_refuses(self, url, tmp_path, monkeypatch):
        async with opened(url) as tables:
            await tables.add([entry(1)])
        (tmp_path / "migrations").mkdir()
        for script in (database.files("transom.store") / "migrations").iterdir():
            (tmp_path / "migrations" / script.name).write_bytes(script.read_bytes())
        later, good = tmp_path / "migrations/999_later.sql", "ALTER TABLE steps ADD COLUMN extra {BYTES};"
        with monkeypatch.context() as patch:
            patch.setattr(database, "files", lambda _: tmp_path)
            later.write_text(good + "DROP TABLE missing;")
            with pytest.raises(SetupError, match="cannot be opened"):
                await opened(url).__aenter__()
            later.write_text(good)
            for _ in range(2):
                async with opened(url) as tables:
                    assert await tables.database.fetch("SELECT id, extra FROM steps") == [(1, None)]
        with pytest.raises(SetupError, match="from a newer Transom"):
            await opened(url).__aenter__()

    async def test_expiry_takes_idle_conversations_whole_and_no_step_of_a_live_one(self, url):
        async with opened(url) as tables:
            await tables.add([entry(n, f"idle{n}") for n in range(10, 260)])
            await tables.add([entry(1), entry(2, link=1), entry(3, link=2, time=5000)])
            await tables.spend("ann", "old", "old", 5, 1000)
            await tables.spend("ann", "new", "new", 5, 5000)
            assert await tables.expire(before=3000) == 250
            assert await counts(tables) == [1, 3, 3, 3]
            assert [(await tables.rollout("ann", name))[1] for name in ("old", "new")] == [0, 5]

    async def test_a_conversation_does_not_expire_under_a_request(self, url):
        now, old = int(time.time()), entry(1, time=int(time.time()) - 29 * DAY)
        async with opened(url) as tables, keeping(tables) as store:
            await tables.add([old, entry(2, "other", time=old.time)])
            window = await store.window_after(old.step)
            assert await tables.expire(before=now - 28 * DAY) == 1
            await store.add(entry(3, link=1, time=now), window, Outline())
            assert [step.id for step in await tables.line(3)] == [1, 3]

    async def test_a_running_server_expires_and_does_not_go_on_from_memory(self, url):
        async with opened(url) as tables:
            await tables.add([entry(1)])
            async with keeping(tables) as store, asyncio.timeout(30):
                while await counts(tables) != [0] * 4:
                    await asyncio.sleep(0.02)
                assert await store.window_after(entry(1).step) is None

    async def test_steps_that_hold_nothing_are_written_by_the_close(self, url):
        plain = Entry(replace(entry(2, link=1).step, turn=None), NO_OUTLINE, [2], "ann", "chat", int(time.time()))
        async with opened(url) as tables, keeping(tables) as store:
            await store.add(plain, Window("thread"), Outline())
        async with opened(url) as tables:
            assert await tables.find([2]) == [(2, plain.step)]

    async def test_forgetting_a_conversation_or_a_tenant(self, url):
        async with opened(url) as tables:
            await tables.add([entry(1, "a"), entry(2, "b"), entry(3, "c"), entry(4, "d", tenant="bob")])
            for tenant in ("ann", "bob"):
                await tables.spend(tenant, "root", "child", 5, 1000)
            assert [await forget(tables, Selection(name)) for name in ("a", "a", "%")] == [["a"], [], []]
            assert await forget(tables, Selection(tenant="ann")) == ["c", "b"]
            assert await counts(tables) == [1] * 4
            assert [await tables.rollout(tenant, "child") for tenant in ("ann", "bob")] == [("child", 0), ("root", 5)]

    async def test_incidents_are_bounded_by_kind_and_go_with_what_they_are_about(self, url):
        flood = {Incident("unmanaged", "Off.", 200, f"t{n}", "m\0"): 1 for n in range(2 * MOST_INCIDENTS)}
        failures = [Incident("failed", "No.", 500, *whose) for whose in (("ann", "m", "c"), ("bob", "m"), ("cy", "m"))]
        async with opened(url) as tables:
            await tables.add([entry(1)])
            for _ in range(2):
                spent = {(name, "m", ""): Tally(prompt=2**40) for name in ("c", "gone")}
                await tables.add_reports(dict.fromkeys(failures, 2), spent, 1000)
            await tables.add_reports(flood, {}, 2000)
            assert (await tables.queries.totals())[2] == {("m", ""): Tally(prompt=2**41)}
            assert [row.times for row in await tables.queries.incidents()] == [1] * MOST_INCIDENTS + [4] * 3
            await forget(tables, Selection("c"))
            await forget(tables, Selection(tenant="bob"))
            assert [row.incident for row in await tables.queries.incidents()][MOST_INCIDENTS:] == failures[2:]
            await tables.expire(before=3000)
            assert (await tables.queries.incidents(), await tables.queries.totals()) == ([], (0, 0, {}))

    async def test_a_session_is_found_with_what_is_folded_under_it(self, url):
        origins = (
            Origin("ann", "s", SessionPart.WITH_TOOLS),
            Origin("ann", "s", SessionPart.SUB_AGENT),
            Origin("bob", "t"),
        )
        async with opened(url) as tables:
            await tables.add([entry(n, f"c{n}")._replace(origin=one) for n, one in enumerate(origins, 1)])
            found = await tables.queries.conversations(1, tenant="ann", user="ann", session="s")
            [(main, sides)] = await lines_of(tables.queries, found)
            assert [one.id for one in (*found, main, *sides)] == ["c2", "c1", "c2"]

    async def test_a_keys_name_is_found_in_any_script_and_letter_case(self, url):
        async with opened(url) as tables:
            await tables.add([entry(1, "a", tenant="Équipe-МойКлюч"), entry(2, "b", tenant="équipe")])
            for query, ids in {"équipe": ["b", "a"], "мойключ m": ["a"], "quipe": ["b", "a"], "ключ zz": []}.items():
                assert [one.id for one in (await search(tables, query.split(), {}, 10))[0]] == ids, query

    async def test_requests_read_while_every_connection_for_people_is_held_up(self, url):
        async with opened(url) as tables, asyncio.timeout(30):
            await tables.add([entry(1)])
            async with held_up(tables.database):
                peoples = [tables.queries.totals(), tables.all_steps("c"), tables.texts(9, 1, bool)]
                peoples = list(map(asyncio.ensure_future, [*peoples, tables.newest_texts(["c"])]))
                await asyncio.sleep(0)
                assert await tables.find([1]) == [(1, entry(1).step)]
                assert not any(one.done() for one in peoples)
            assert all(await asyncio.gather(*peoples))

    async def test_excerpts_leave_memory_with_their_conversation(self, url):
        history = Reader(2**20).read(CHAT, json.dumps(asking("chat")).encode()).history
        async with opened(url) as tables:
            await tables.add([entry(1, "idle"), *(entry(n, f"c{n}", time=int(time.time())) for n in (2, 3))])
            async with keeping(tables) as store, asyncio.timeout(30):
                for name in ("idle", "c2", "c3"):
                    store.excerpts.take(name, history, (), False)
                while set(store.excerpts.all()) != {"c2", "c3"}:
                    await asyncio.sleep(0.02)
                await forget(tables, Selection("c2"))
                while set(store.excerpts.all()) != {"c3"}:
                    await asyncio.sleep(0.02)

    async def test_a_store_of_format_1_has_its_counts_and_titles_and_no_made_up_cost(self, url):
        recording = json.loads((FORMATS / "1.json").read_text())
        if "://" not in url:
            Path(url).parent.mkdir()
        await restore(url, recording)
        before = {row[0]: row for row in recording["rows"]["conversations"]}
        async with opened(url) as tables:
            requests = sum(row[6] for row in before.values())
            assert await documents.totals(tables) == {"conversations": 3, "requests": requests, "costs": None}
            found, _ = await search(tables, ["shed", "recorded"], {}, 10)
            assert {one.id for one in found} == set(before)
            for one in found:
                told = await documents.whole(tables, one)
                row = told["conversation"]
                assert (row["title"], row["costs"], row["forwarded"]) == ("Paint the shed.", None, before[one.id][11])
                assert [window["cause"] for window in told["windows"]] == ["start", "asked"]
                assert len(told["requests"]) == one.requests and told["notes"] == [("plan", "Use red.")]

    def test_forgetting_reaches_a_running_server(self, url, launch, start):
        proxy = launch(args=["--store", url])
        gone, kept = talks = [start(MODEL, "responses", proxy=proxy) for _ in range(2)]
        for talk in talks:
            use(talk, "context_notes", action="write", name="plan", text="Use red.")
        last = gone.turns[-1]
        assert ask(url, lambda tables: forget(tables, Selection(last.headers["x-transom-conversation"])))

        def forgotten():
            body = asking("responses", MODEL.name, previous_response_id=last.body["id"], store=False)
            return "x-transom-window" not in call(proxy, "responses", body, gone.model.key).headers

        eventually(forgotten)
        assert b"Use red." not in proceed(gone).request.raw
        assert "Use red." in use(kept, "context_notes", action="read", name="plan")

    @pytest.mark.parametrize("name", sorted(path.name for path in FORMATS.iterdir() if path.stem.isdigit()))
    def test_conversations_go_on_from_a_store_of_each_released_format(self, url, launch, server, name):
        recording = restored(url, name)
        proxy = launch(RECORDED_CONFIG, ["--store", url])
        for then in recording["talks"]:
            api = then["api"]
            talk = Conversation(proxy.url, server.model(key=f"sk-{api}"), "recorded", api, tools=["read"])
            talk.history = then["history"]
            turns = [talk.fork().send()]
            if api == "responses":
                turns.append(talk.fork().send(input=talk.history[-1:], previous_response_id=then["id"]))
            for turn in turns:
                texts = [message.text for message in turn.request.messages[1:]]
                assert turn.window == 2 and texts[: len(then["messages"])] == then["messages"]
                assert "tokens left" in turn.request.results[0].text
                check_fits(turn.requests)
            talk.send()
            assert "Use red." in use(talk, "context_notes", action="read", name="plan")
            talk.model.queue(words(120))
            proceed(talk)
            talk.edit("Paint the shed.", "Paint the barn.")
            assert "Half of the work is done." in proceed(talk).request.opening
        earlier = sum(row[6] for row in recording["rows"]["conversations"])
        costs = ask(url, documents.totals)["costs"]
        assert costs.requests and costs.not_recorded == (earlier if name == "1.json" else 0)

    def test_what_is_written_during_a_failure_does_not_hide_the_stored_line(self, url, launch, start):
        proxy = launch(args=["--store", url])
        stored, fresh = start(MODEL, proxy=proxy), start(MODEL, proxy=proxy)
        use(stored, "context_notes", action="write", name="plan", text="Use red.")
        roll(stored, "The shed is half painted.")
        proxy.restart()
        rename(url, "proofs", "elsewhere")
        for _ in range(3):
            assert "half painted" not in proceed(stored).request.text
            use(fresh, "context_notes", action="append", name="plan", text="Use blue.")
        rename(url, "elsewhere", "proofs")
        eventually(lambda: call(proxy, "/readyz").status == 200)
        for _ in range(2):
            assert "Use red." in use(stored, "context_notes", action="read", name="plan")
            assert "The shed is half painted." in stored.turns[-1].request.opening
            assert use(fresh, "context_notes", action="read", name="plan").count("Use blue.") == 3


def test_edited_chats_go_on_from_a_store_of_the_first_release(tmp_path, launch, server):
    recording, url = json.loads((FORMATS / "1-chats.json").read_text()), str(tmp_path / "store.db")
    asyncio.run(restore(url, recording))
    proxy = launch(RECORDED_CONFIG, ["--store", url])
    edited, trimmed = talks = [
        Conversation(proxy.url, server.model(key=then["key"]), "recorded", "chat", headers=then["headers"])
        for then in recording["talks"]
    ]
    edited.history, trimmed.history = recording["talks"][0]["history"], recording["talks"][1]["history"][2:]
    # With no session, it takes an unedited request to supply the outline.
    edited.say("Go on.")
    edited.edit("Question 1.", "Question one.")
    for talk in talks:
        for n in range(2):
            talk.edit("Question 2" + "." * n, "Question 2." + "." * n)
            assert "Use red." in use(talk, "context_notes", action="read", name="plan")
            assert "Half of the work is done." in talk.turns[-1].request.opening


def test_a_stored_window_that_begins_inside_a_server_tools_call_gets_the_call_back(tmp_path, launch, server):
    recording, url = json.loads((FORMATS / "2-server-tool.json").read_text()), str(tmp_path / "store.db")
    asyncio.run(restore(url, recording))
    proxy = launch(RECORDED_CONFIG, ["--store", url])
    talk = Conversation(proxy.url, server.model(key="sk-messages"), "recorded", "messages", tools=["read"])
    talk.history = recording["history"]
    for _ in range(2):
        [request] = talk.say("And then?").requests
        assert request.opening and b"server_tool_use" in request.raw
    check_fits(talk.model.requests)


def test_the_current_format_is_recorded():
    assert (FORMATS / f"{len(list((database.files('transom.store') / 'migrations').iterdir()))}.json").exists()


async def test_only_its_owner_can_read_the_store(url):
    for _ in range(2):
        async with opened(url) as tables:
            await tables.add([entry(1)])
            modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in Path(url).parent.iterdir()}
        assert modes == dict.fromkeys(("store.db", "store.db-wal", "store.db-shm"), 0o600)
        Path(url).chmod(0o644)
    assert stat.S_IMODE(Path(url).parent.stat().st_mode) == 0o700


async def test_a_write_that_has_begun_outlives_its_caller_and_the_close_waits_for_it(url):
    async with opened(url) as tables:
        caller = asyncio.create_task(tables.add([entry(1)]))
        await asyncio.sleep(0)
        caller.cancel()
    assert caller.cancelled()
    async with opened(url) as tables:
        assert await counts(tables) == [1] * 4


async def test_a_hosts_debug_log_gets_no_stored_text_and_no_salt(url, caplog):
    with caplog.at_level(logging.DEBUG):
        async with opened(url) as tables:
            await tables.add([entry(1)])
    assert "transact" in caplog.text
    assert "Written in" not in caplog.text and tables.salt not in caplog.text


HOST = """
import asyncio, gc, os, sys, time
from msgspec.structs import replace
from tests.test_store import NO_OUTLINE, Entry, Incident, Outline, Window, entry
from transom import Transom
from transom.store import store

def add(number):
    plain = Entry(replace(entry(number, link=1).step, turn=None), NO_OUTLINE, [number], "ann", "chat", int(time.time()))
    asyncio.run(engine.services.store.add(plain, Window("thread"), Outline()))

store._WRITE_DELAY = 3600
engine = Transom(store=sys.argv[1])
add(2)
# A fork must not catch SQLite inside a transaction. Incidents are the last thing that the store writes.
engine.services.store.note(Incident("failed", "No.", 500, "ann", "m"))
while not asyncio.run(engine.services.store.run(engine.services.store.tables.queries.incidents())):
    time.sleep(0.01)
if not (child := os.fork()):
    add(3)
    gc.collect()
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
add(4)
"""


def test_a_host_that_forks_and_never_closes_ends_with_its_steps_written(url):
    script = [sys.executable, "-W", "error::ResourceWarning", "-c", HOST, url]
    ran = subprocess.run(script, env=environment(), cwd=ROOT, capture_output=True, text=True, timeout=90)
    assert ran.returncode == 0 and "ResourceWarning" not in ran.stderr, ran.stderr
    assert {row[0] for row in asyncio.run(contents(url))[1]["steps"]} == {2, 3, 4}


async def test_a_path_that_is_no_store_is_explained(tmp_path):
    (tmp_path / "text").write_text("Not a database. " * 100)
    for path in (tmp_path / "text", tmp_path, tmp_path / "text" / "store.db"):
        with pytest.raises(SetupError, match=f"{path} cannot be opened.*set another store"):
            await opened(str(path)).__aenter__()
    assert (tmp_path / "text").read_text() == "Not a database. " * 100
