"""The library, in an app that starts while PostgreSQL is down."""

import pytest

from tests.harness.moves import chat_until, use
from tests.plain import eventually
from tests.test_library_setup import talk_through
from transom import Config, SetupError, Transom
from transom.store.database import StoreFailure


def test_an_app_is_served_from_memory_until_the_store_opens(postgres, url, server, caplog, no_traceback):
    postgres.stop()
    try:
        engine = Transom(Config(store={"url": url, "timeout": 1}), context_window=4000)
        talk = talk_through(engine, server)
        use(talk, "context_notes", action="write", name="plan", text="Go north.")
        assert "Go north." in chat_until(talk, 2, size=700).request.opening
        with pytest.raises(SetupError, match="cannot be opened"):
            engine.open()
        with pytest.raises(StoreFailure):
            engine.conversations.forget(user="anyone")
    finally:
        postgres.start()
    with engine:
        eventually(lambda: "The store has opened." in caplog.text)
        engine.open()
        use(talk, "context_notes", action="write", name="later", text="Go south.")
        engine.close()
        assert "Go south." in use(talk, "context_notes", action="read", name="later")
        assert len(engine.conversations.list()) == 1
    assert caplog.text.count("kept in memory only") == 1
    assert postgres.password not in caplog.text


def test_the_first_request_waits_for_a_store_that_is_up(url, server, caplog):
    with Transom(Config(), store=url, context_window=4000) as engine:
        talk = talk_through(engine, server)
        use(talk, "context_notes", action="write", name="plan", text="Go north.")
        engine.close()
        assert "Go north." in use(talk, "context_notes", action="read", name="plan")
    assert [record for record in caplog.records if record.name == "transom"] == []
