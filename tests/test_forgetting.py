"""Seeing and deleting what is stored. `make test-postgres` runs `TestAnyDatabase` again on PostgreSQL."""

import asyncio
import json
import re
import sqlite3
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from tests.cli import transom
from tests.harness import calls, profile
from tests.harness.moves import proceed, roll, until_prepared, use
from tests.plain import eventually
from tests.stores import ask, contents, opened
from tests.test_store import entry, keeping
from transom import Transom
from transom.cli.main import make_app
from transom.store.forgetting import Selection, forget
from transom.store.rows import Incident, Origin, SessionPart

MODEL = profile(context_window=8000)
REMEMBERING = {"store": {"remember": "user"}}
SECRET = "zanzibarquill"


@pytest.fixture
def url(tmp_path):
    return str(tmp_path / "state" / "store.db")


def command(url, *arguments, status=0):
    done = CliRunner().invoke(make_app(), [*arguments, "--store", url], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


def stored_bytes(url):
    """All of SQLite's files, or all of PostgreSQL's rows."""
    if "://" in url:
        return repr(asyncio.run(contents(url))).encode()
    return b"".join(path.read_bytes() for path in Path(url).parent.glob("*.db*"))


def ids_in(url):
    return {one.id for one in ask(url, lambda tables: tables.queries.conversations(None))}


def id_of(talk):
    return talk.turns[-1].headers["x-transom-conversation"]


def add(url, *entries):
    ask(url, lambda tables: tables.add([one._replace(time=int(time.time())) for one in entries]))


def noting(talk, text=SECRET):
    use(talk, "context_notes", action="write", name="plan", text=text)
    return talk


def session(name=None, parent=None):
    return {"x-transom-session": name or str(uuid.uuid4())} | ({"x-transom-parent-session": parent} if parent else {})


class TestAnyDatabase:
    def test_a_short_id_takes_side_requests_sub_agents_and_a_prepared_handoff_too(self, url, launch, start):
        proxy = launch(REMEMBERING, ["--store", url])
        own, childs = session(), session()["x-transom-session"]
        main = start(MODEL, "responses", proxy=proxy, headers=own, user="ann")

        def beside(headers, user="ann"):
            return start(MODEL, "responses", proxy=proxy, model=main.model, headers=headers, user=user)

        main.model.handoff = f"The word is {SECRET}."
        main.say(f"Keep {SECRET} in mind.")
        title, child, grandchild = (
            beside(own, None),
            beside(session(childs, *own.values())),
            beside(session(parent=childs)),
        )
        title.say(f"Write a title for: {SECRET}")
        for agent in (child, grandchild):
            agent.say(f"Look into {SECRET} for {id(agent)}.")
            noting(agent)
        until_prepared(main, 900)
        kept = [noting(beside(session()), "Use red."), noting(beside(own, "bob"), "Use blue.")]
        rows = asyncio.run(contents(url))[1]
        holding = {table for table in rows if SECRET in repr(rows[table])}
        assert holding == {"steps", "responses", "handoffs", "archive_texts"}

        def is_remembered():
            asker = beside(session())
            request = asker.say("What did I ask you to keep in mind?").request
            kept.append(asker)
            return SECRET.encode() in request.raw

        assert is_remembered()

        assert "Deleted 4 conversations." in command(url, "forget", id_of(main)[:8].upper())
        assert ids_in(url) == set(map(id_of, kept))
        assert not is_remembered() and SECRET.encode() not in stored_bytes(url)
        assert "Use red." in use(kept[0], "context_notes", action="read", name="plan")

    def test_a_side_goes_alone_and_an_older_main_line_takes_the_sides_of_its_session(self, url):
        def member(number, name, depth=1, part=SessionPart.PLAIN):
            one = entry(number, name)
            step = replace(one.step, lineage=replace(one.step.lineage, depth=depth))
            return one._replace(step=step, origin=Origin("ann", "s", part))

        agents = [member(4 + n, f"agent{n}", 3, SessionPart.SUB_AGENT) for n in range(2)]
        add(url, member(1, "older", 5), member(2, "title1"), member(3, "title2"), *agents, member(9, "newer", 2))
        deleted = [ask(url, lambda tables, name=name: forget(tables, Selection(name))) for name in ("title1", "agent0")]
        assert deleted == [["title1"], ["agent0"]]
        command(url, "forget", "older")
        assert ids_in(url) == {"newer"}

    def test_an_ambiguous_id_or_an_empty_name_deletes_nothing(self, url):
        add(url, entry(1, "abc1"), entry(2, "abc2", tenant="bob"), entry(3, "abd"))
        refusal = command(url, "forget", "abc", status=1)
        assert "Several ids begin with abc" in refusal and set(re.findall(r"ab[cd]\d?(?= )", refusal)) == {
            "abc1",
            "abc2",
        }
        assert "no conversation" in command(url, "forget", "abd", "--tenant", "bob", status=1)
        for wrong in ({"user": "", "tenant": "ann"}, {"conversation": "", "tenant": "ann"}, {}):
            with pytest.raises(ValueError):
                Selection(**wrong)
        assert ids_in(url) == {"abc1", "abc2", "abd"}
        assert "Deleted 1 conversation." in command(url, "forget", "abc", "--tenant", "bob")

    def test_all_of_an_end_users_are_listed_and_deleted(self, url):
        hers = [entry(n, f"c{n}", tenant=f"t{n % 2}")._replace(origin=Origin("ann", f"s{n}")) for n in range(1, 126)]
        title = entry(200, "title", tenant="t1")._replace(origin=Origin("", "s1"))
        add(url, *hers, title, entry(201, "bobs", tenant="t1")._replace(origin=Origin("bob", "s1")))
        whole, cut = (
            json.loads(command(url, "show", "--user", "ann", "--json", *more)) for more in ([], ["--limit", "9"])
        )
        assert [(len(one["conversations"]), one["more"]) for one in (whole, cut)] == [(125, False), (9, True)]
        assert "A larger --limit" in command(url, "show", "--user", "ann")

        assert "Deleted 1 conversation." in command(url, "forget", "c125", "--user", "ann")
        assert "no conversation of the end user nobody" in command(url, "forget", "--user", "nobody", status=1)
        assert "Deleted 125 conversations." in command(url, "forget", "--user", "ann")
        assert ids_in(url) == {"bobs"}

    @pytest.mark.parametrize("api", ["responses", pytest.param("chat", marks=pytest.mark.slow)])
    def test_a_request_under_way_does_not_bring_it_back_on_any_replica(self, url, launch, start, api):
        one, other = (launch({"store": {"archive": True}}, ["--store", url]) for _ in range(2))
        talk = start(MODEL, api, proxy=one)
        talk.say("Hello.")
        roll(talk, f"The word is {SECRET}.")
        talk.url = other.url
        name = proceed(talk).headers["x-transom-conversation"]

        def forget_meanwhile(_):
            # The upstream's own thread has an event loop already.
            with ThreadPoolExecutor() as pool:
                pool.submit(command, url, "forget", name).result()
            return calls("context_notes", action="write", name="plan", text=SECRET)

        talk.model.queue(forget_meanwhile)
        assert SECRET.encode() in proceed(talk).request.raw
        assert name not in ids_in(url) and SECRET.encode() not in stored_bytes(url)
        for proxy in (other, one):
            talk.url = proxy.url
            eventually(lambda: SECRET.encode() not in proceed(talk).request.raw)
        assert name not in ids_in(url) and SECRET.encode() not in stored_bytes(url)

    async def test_a_first_request_that_began_before_its_owner_was_forgotten_is_not_stored(self, url):
        def first(number, began, user, session="", tenant="ann"):
            return entry(number, f"c{number}", tenant=tenant)._replace(origin=Origin(user, session, began=began))

        async with opened(url) as tables:
            before = time.time_ns() // 10**6
            await tables.add([first(1, before, "cy", "s")])
            for selection in (Selection("c1"), Selection(user="di"), Selection(tenant="old")):
                await forget(tables, selection)
            after = time.time_ns() // 10**6 + 1
            late = [("cy", "s"), ("di",), ("ed", "", "old")]
            await tables.add([first(n, before, *whose) for n, whose in enumerate([*late, ("cy", "t"), ("",)], 2)])
            await tables.add([first(n, after, *whose) for n, whose in enumerate(late, 7)])
            # A later step of a forgotten conversation is never stored, whenever its request began.
            await tables.add([entry(10, "c1", link=1)._replace(origin=Origin(began=after))])
            await tables.add_reports({Incident("failed", "No.", 500, "ann", "m", "c1"): 1}, {}, 1000)
            assert sorted(one.id for one in await tables.queries.conversations(None)) == ["c5", "c6", "c7", "c8", "c9"]
            assert await tables.queries.incidents() == []


def test_show_lists_every_side_in_json(url):
    add(url, *(entry(n, f"c{n:02}")._replace(origin=Origin(session="s")) for n in range(1, 26)))
    [listed] = json.loads(command(url, "show", "--json"))["conversations"]
    assert len(listed["sides"]) == len(json.loads(command(url, "show", "c01", "--json"))["conversation"]["sides"]) == 24


def fill_with_traces(url):
    """SQLite now and then leaves a copy of a row that it moves between pages. Here every row has left one."""
    add(url, *(entry(n, f"c{n}") for n in range(1, 4)))
    with closing(sqlite3.connect(url)) as connection:
        connection.executescript(
            "PRAGMA secure_delete = OFF; CREATE TABLE copy AS SELECT * FROM steps; DROP TABLE copy"
        )


def named_in_the_files(url):
    return set(re.findall(rb"Written in (\w+)", stored_bytes(url)))


def test_nothing_forgotten_remains_in_the_files_of_an_open_store(url):
    fill_with_traces(url)
    with closing(sqlite3.connect(url)) as server:
        server.execute("UPDATE steps SET link = link + 1").connection.commit()
        command(url, "forget", "c2")
        assert named_in_the_files(url) == {b"c1", b"c3"}


def test_nothing_that_has_expired_remains_in_the_files(url):
    fill_with_traces(url)
    with closing(sqlite3.connect(url)) as connection:
        connection.execute("UPDATE conversations SET seen = 1000 WHERE id = 'c2'").connection.commit()
    with Transom(store=url) as engine:
        engine.conversations.list()
        eventually(lambda: named_in_the_files(url) == {b"c1", b"c3"})


async def test_a_store_that_is_closed_while_it_expires_is_scrubbed_all_the_same(url, monkeypatch):
    await asyncio.to_thread(fill_with_traces, url)
    has_deleted = asyncio.Event()
    async with opened(url) as tables:
        await tables.database.write([("UPDATE conversations SET seen = 1000 WHERE id = 'c2'", [()])])
        expire = tables.expire

        async def expire_and_hang(before):
            await expire(before)
            has_deleted.set()
            await asyncio.Event().wait()

        monkeypatch.setattr(tables, "expire", expire_and_hang)
        async with keeping(tables):
            await has_deleted.wait()
    assert named_in_the_files(url) == {b"c1", b"c3"}


def test_a_reader_that_keeps_text_in_the_log_is_reported_and_a_second_run_removes_it(url, tmp_path):
    config = tmp_path / "transom.toml"
    config.write_text("[store]\ntimeout = 0.2\n")
    add(url, entry(1, "other"))
    with closing(sqlite3.connect(url)) as backup:
        backup.execute("SELECT 1 FROM meta").fetchall()
        add(url, entry(2, "secret"))
        backup.execute("BEGIN")
        backup.execute("SELECT 1 FROM meta").fetchall()
        assert "another program" in transom("forget", "secret", "--store", url, "--config", config, status=2).stderr
        backup.rollback()
        command(url, "forget", "secret", status=1)
        assert b"Written in other." in stored_bytes(url) and b"Written in secret." not in stored_bytes(url)
