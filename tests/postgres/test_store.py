"""The store's tests again, and what only a database server can get wrong."""

import psutil
import pytest

from tests.harness import profile
from tests.harness.moves import use
from tests.plain import call, eventually
from tests.stores import opened
from tests.test_store import TestAnyDatabase, newer_release  # noqa: F401
from transom.errors import SetupError

MODEL = profile(context_window=8000)


@pytest.mark.parametrize("password", ["hunter2", "hunter2@x", "x/hunter2", "x?hunter2", "x#hunter2", "[hunter2"])
async def test_a_wrong_password_is_explained_and_not_shown(postgres, url, password):
    # In the query, odd characters cannot turn part of the password into the name of a host.
    wrong = [f"{url.replace(f':{postgres.password}', '')}?password={password}"]
    wrong += [url.replace(postgres.password, password)] * password.isalnum()
    for each in wrong:
        with pytest.raises(SetupError, match="cannot be opened") as refusal:
            await opened(each, timeout=5).__aenter__()
        assert "hunter2" not in str(refusal.value)


async def test_a_url_that_cannot_be_parsed_is_explained_and_not_shown():
    with pytest.raises(SetupError, match="its URL is not valid") as refusal:
        await opened("postgresql://transom:secret@127.0.0.1:hunter2?x@y").__aenter__()
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("outage", ["stopped", "frozen"])
def test_requests_are_served_through_an_outage_and_stored_after_it(postgres, url, launch, start, outage):
    proxy = launch({"store": {"timeout": 2}}, ["--store", url])
    talk = start(MODEL, proxy=proxy)
    use(talk, "context_notes", action="write", name="plan", text="Before.")
    main = psutil.Process(postgres.pid)
    processes = [main, *main.children()]
    postgres.stop() if outage == "stopped" else [process.suspend() for process in processes]
    try:
        use(talk, "context_notes", action="append", name="plan", text="During.")
        assert call(proxy, "/readyz").status == 503
    finally:
        postgres.start() if outage == "stopped" else [process.resume() for process in processes]
    eventually(lambda: call(proxy, "/readyz").status == 200)
    proxy.restart()
    assert "Before.\nDuring." in use(talk, "context_notes", action="read", name="plan")
    assert postgres.password not in proxy.log
