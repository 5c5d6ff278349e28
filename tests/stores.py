"""Looking into a store from outside, and the recorded stores that every later release must open.

`python -m tests.stores` records the current format. A recording is never changed once it has been released.
"""

import asyncio
import json
import sqlite3
import tempfile
from contextlib import asynccontextmanager, closing
from pathlib import Path

import asyncpg

from tests.harness import APIS, Call, Conversation, Proxy, Reply, Server, words
from tests.harness.moves import begin_work, roll, use
from transom.config.schema import Store
from transom.store import postgres, sqlite
from transom.store.database import META, pending_migrations
from transom.store.tables import open_tables

FORMATS = Path(__file__).with_name("store_formats")
RECORDED_CONFIG = {
    "models": {"recorded": {"context_window": 6000, "tool_output_max_tokens": 80}},
    "store": {"retention_days": 36500},
}


@asynccontextmanager
async def opened(url, **settings):
    tables = await open_tables(Store(url=url, **settings))
    try:
        yield tables
    finally:
        await tables.database.close()


def ask(url, question):
    """The result of `question(tables)`, as a command beside a running server would get it."""

    async def run():
        async with opened(url) as tables:
            return await question(tables)

    return asyncio.run(run())


async def restore(url, recording):
    """Fills an empty database with no help from today's migrations."""
    shared = "://" in url
    statements = [(statement, ()) for statement in recording["postgres" if shared else "sqlite"]]
    for table, rows in recording["rows"].items():
        for row in rows:
            values = [bytes.fromhex(value["hex"]) if isinstance(value, dict) else value for value in row]
            marks = ", ".join(f"{'$' if shared else '?'}{n + 1}" for n in range(len(row)))
            statements.append((f"INSERT INTO {table} VALUES ({marks}) ON CONFLICT DO NOTHING", values))
    if shared:
        connection = await asyncpg.connect(url)
        for sql, values in statements:
            await connection.execute(sql, *values)
        await connection.close()
    else:
        with closing(sqlite3.connect(url, isolation_level=None)) as connection:
            for statement in statements:
                connection.execute(*statement)


async def contents(url):
    """Reads the schema and every row, with no help from the store's own code."""
    if "://" in url:
        connection = await asyncpg.connect(url)
        columns = "SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = 'public'"
        schema = sorted(map(tuple, await connection.fetch(columns)))
        rows = {name: set(map(tuple, await connection.fetch(f"SELECT * FROM {name}"))) for name in dict(schema)}
        await connection.close()
        return schema, rows
    with closing(sqlite3.connect(url)) as connection:
        schema = connection.execute("SELECT type, name, sql FROM sqlite_master ORDER BY name").fetchall()
        names = [name for kind, name, _ in schema if kind == "table"]
        return schema, {name: set(connection.execute(f"SELECT * FROM {name}")) for name in names}


def _talk(proxy, server, api):
    """A window with an opening, notes, a hidden round, a cut and a mixed reply that is still open."""
    talk = Conversation(proxy.url, server.model(key=f"sk-{api}"), "recorded", api, tools=["read"])
    talk.say("Paint the shed.")
    use(talk, "context_notes", action="write", name="plan", text="Use red.")
    roll(talk)
    use(talk, "get_context_remaining")
    begin_work(talk)
    talk.model.queue(Reply(calls=[Call("get_context_remaining"), Call("read")]))
    assert "cut" in talk.give(words(150)).events
    talk.add_results("Done.")
    request = talk.turns[-1].request
    expected = {"opening": request.opening, "messages": [message.text for message in request.messages[1:]]}
    return {"api": api, "history": talk.history, "id": talk.turns[-1].body["id"], **expected}


def record():
    with tempfile.TemporaryDirectory() as folder, Server() as server:
        with Proxy(server.url, Path(folder), RECORDED_CONFIG) as proxy:
            talks = [_talk(proxy, server, api) for api in APIS]
        with closing(sqlite3.connect(proxy.store)) as store:
            names = [name for (name,) in store.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
            rows = {name: store.execute(f"SELECT * FROM {name}").fetchall() for name in names}
    schemas = {
        name: [META, *(" ".join(sql.split()) for sql in pending_migrations("", 0, module.DIALECT.__getitem__))]
        for name, module in (("sqlite", sqlite), ("postgres", postgres))
    }
    FORMATS.mkdir(exist_ok=True)
    text = json.dumps({**schemas, "rows": rows, "talks": talks}, default=lambda blob: {"hex": blob.hex()})
    (FORMATS / f"{dict(rows['meta'])['version']}.json").write_text(text + "\n")


if __name__ == "__main__":
    record()
