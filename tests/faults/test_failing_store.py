"""A full disk, and a store that is locked or corrupt. Requests are served, and the failure shows."""

import random
import resource
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from tests.harness import APIS, check_no_traceback, check_promises, profile
from tests.harness.background import WATCHED
from tests.harness.moves import chat_until, proceed, use
from tests.plain import call, eventually, metrics
from tests.test_chains import Chain

SMALL = profile(context_window=4000)
CONFIG = {"store": {"timeout": 1}}


@contextmanager
def full_disk(proxy):
    """No file of the process can be written to, its log included."""
    del WATCHED[proxy.url]
    limits = resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    yield
    resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, limits)


@contextmanager
def locked(proxy):
    with closing(sqlite3.connect(proxy.store)) as other:
        other.execute("BEGIN EXCLUSIVE")
        yield
    assert "The store has failed" in proxy.log


def stop(proxy):
    proxy.process.terminate()
    assert proxy.process.wait(30) == 0


@pytest.mark.parametrize("fault", [full_disk, locked])
def test_conversations_go_on_from_memory_and_are_stored_afterwards(launch, server, start, fault):
    proxy = launch(CONFIG | {"rollout": {"limit_tokens": 10**9}})
    talks, chain = [start(SMALL, api, proxy=proxy) for api in APIS], Chain(proxy, server.model(4000))
    for talk in talks:
        use(talk, "context_notes", action="write", name="plan", text="Before.")
    chain.go("First link.")

    def work(talk):
        use(talk, "context_notes", action="append", name="plan", text="During.")
        chat_until(talk, 2)

    with fault(proxy):
        with ThreadPoolExecutor() as pool:
            list(pool.map(work, talks))
        for text in ("Second link.", "Third link."):
            assert "First link." in chain.go(text).request.text
        assert (call(proxy, "/readyz").status, call(proxy, "/healthz").status) == (503, 200)
        assert metrics(proxy)["transom_store_failures_total"] >= 1
    eventually(lambda: call(proxy, "/readyz").status == 200)
    stop(proxy)
    proxy.start()
    for talk in talks:
        assert "Before.\nDuring." in use(talk, "context_notes", action="read", name="plan")
        check_promises(talk)
    assert "Second link." in chain.go("Fourth link.").request.text


def test_the_server_stops_cleanly_while_its_store_is_locked(launch, start):
    proxy = launch(CONFIG)
    with locked(proxy):
        start(SMALL, proxy=proxy).say("Hello")
        stop(proxy)


@pytest.mark.parametrize("tables", [["steps"], ["proofs", "conversations", "responses"]], ids="-".join)
def test_damaged_pages_cost_the_notes_and_no_answer(launch, start, tables):
    proxy = launch(CONFIG)
    talks = [start(SMALL, api, proxy=proxy) for api in APIS]
    for talk in talks:
        chat_until(talk, 2)
    stop(proxy)
    with closing(sqlite3.connect(proxy.store)) as store:
        [(size,)] = store.execute("PRAGMA page_size")
        pages = [page for name, page in store.execute("SELECT name, rootpage FROM sqlite_master") if name in tables]
    with proxy.store.open("r+b") as file:
        for page in pages:
            file.seek((page - 1) * size)
            file.write(random.Random(page).randbytes(size))
    proxy.start()
    for talk in talks:
        assert "Question 0" in proceed(talk).request.text
        use(talk, "context_notes", action="write", name="plan", text="In memory.")
        assert "In memory." in use(talk, "context_notes", action="read", name="plan")
        assert not any(request.refused for request in talk.model.requests)
    assert call(proxy, "/readyz").status == 503 and "malformed" in proxy.log
    check_no_traceback(proxy.log)


def test_a_store_without_its_header_stops_start_up_with_the_fix(launch):
    proxy = launch()
    stop(proxy)
    proxy.store.write_bytes(bytes(100) + proxy.store.read_bytes()[100:])
    with pytest.raises(RuntimeError, match=r"store\.db cannot be opened.*--store"):
        proxy.start()
    check_no_traceback(proxy.log)
