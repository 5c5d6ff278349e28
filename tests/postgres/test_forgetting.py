"""The tests of deleting again, and a race that only a database server has."""

import asyncio

import asyncpg

from tests.stores import opened
from tests.test_forgetting import TestAnyDatabase  # noqa: F401
from tests.test_store import entry
from transom.store.forgetting import Selection, forget


async def test_a_write_that_waits_for_a_deletions_lock_does_not_bring_the_conversation_back(url):
    async with opened(url) as command, opened(url) as server, asyncio.timeout(60):
        await server.add([entry(1)])
        other = await asyncpg.connect(url)

        async def until_waiting(number):
            while await other.fetchval("SELECT count(*) FROM pg_locks WHERE NOT granted") < number:
                await asyncio.sleep(0.02)

        # The deletion stops at its last statement, with the conversation's row locked.
        await other.execute("BEGIN; SELECT 1 FROM meta WHERE name = 'deletion' FOR UPDATE")
        deleting = asyncio.ensure_future(forget(command, Selection("c")))
        await until_waiting(1)
        writing = asyncio.ensure_future(server.add([entry(2, link=1)]))
        await until_waiting(2)
        await other.close()
        assert await asyncio.gather(deleting, writing) == [["c"], None]
        assert await server.queries.conversations(None) == []
