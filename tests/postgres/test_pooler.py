"""What hosted databases put in front of PostgreSQL: PgBouncer, and URLs that are written for libpq."""

import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import check_promises, free_port, profile
from tests.harness.moves import chat_until, use
from tests.plain import call, eventually
from tests.stores import opened
from transom.errors import SetupError

MODEL = profile(context_window=4000)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def pooled(postgres, url):
    """The URL of PgBouncer in transaction mode. Its two server connections take turns."""
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    assert program, "PgBouncer was not found. Install it."
    port = free_port()
    (postgres.folder / "users.txt").write_text(f'"transom" "{postgres.password}"\n')
    (postgres.folder / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = scram-sha-256\nauth_file = users.txt\n"
        "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
    )
    with subprocess.Popen([program, "-q", "pgbouncer.ini"], cwd=postgres.folder, user=postgres.user, env={}) as process:
        try:
            eventually(lambda: is_listening(port))
            yield url.replace(f":{postgres.port}/", f":{port}/")
        finally:
            process.kill()


def test_conversations_are_stored_through_pgbouncer_in_transaction_mode(pooled, launch, start):
    proxy = launch(args=["--store", pooled])
    talks = [start(MODEL, proxy=proxy) for _ in range(4)]

    def work(talk):
        use(talk, "context_notes", action="write", name="plan", text=talk.model.key)
        chat_until(talk, 2, size=700)

    with ThreadPoolExecutor(len(talks)) as threads:
        list(threads.map(work, talks))
    assert call(proxy, "/readyz").status == 200
    proxy.restart()
    for talk in talks:
        assert talk.model.key in use(talk, "context_notes", action="read", name="plan")
        check_promises(talk)
    assert "store has failed" not in proxy.log


@pytest.mark.parametrize("options", ["connect_timeout=10", "channel_binding=prefer&keepalives=1&pgbouncer=true"])
async def test_a_url_may_have_libpqs_own_options(url, options):
    async with opened(f"{url}?{options}&application_name=kept%20too") as tables:
        assert await tables.database.fetch("SHOW application_name") == [("kept too",)]


async def test_a_connect_timeout_that_is_no_number_is_explained(url):
    with pytest.raises(SetupError, match="connect_timeout is not a whole number"):
        await opened(f"{url}?connect_timeout=soon").__aenter__()
