"""Setting the library up: its keywords, its errors and its store."""

import socket
import subprocess
import sys
from typing import get_type_hints

import httpx2
import openai
import pytest
from pydantic import TypeAdapter

from tests import cli
from tests.harness import Conversation, check_promises
from tests.harness.moves import chat_until, use
from transom import Config, SetupError, Transom, wrap
from transom.config import schema
from transom.config.keywords import Keywords, Options
from transom.window.settings import Budget

pytestmark = pytest.mark.usefixtures("no_traceback")


def talk_through(engine, server):
    url = server.url.removesuffix("/v1")
    return Conversation(url, server.model(4000), "any", "chat", wrap=lambda client: wrap(client, engine))


def test_the_typed_keywords_are_the_settings():
    typed = get_type_hints(Keywords)
    defaults = Budget().model_dump() | schema.Store().model_dump(include={"archive", "remember"})
    assert typed.keys() == defaults.keys(), "config/keywords.py must list each of these settings"
    for name, default in defaults.items():
        TypeAdapter(typed[name]).validate_python(default, strict=True)
    assert get_type_hints(Options).keys() - typed.keys() == {"store", "config"}
    Transom(Config(), store=":memory:", **defaults)


@pytest.mark.slow
def test_mypy_finds_a_mistaken_keyword(tmp_path):
    lines = [
        "import transom",
        "from starlette.applications import Starlette",
        "fine: object = transom.wrap(object(), work_budget='60k', tools='auto', store=':memory:', remember='user')",
        "error: type[ValueError] = transom.SetupError",
        "transom.wrap(object(), work_buget=1)",
        "transom.TransomMiddleware(Starlette(), recall='no')",
        "transom.Transom(engage='never')",
    ]
    (tmp_path / "program.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", tmp_path / "program.py"]
    found = subprocess.run(command, cwd=cli.ROOT, capture_output=True, text=True).stdout
    assert [line.split(":")[1] for line in found.splitlines() if ": error:" in line] == ["5", "6", "7"], found


def test_a_mistake_in_the_set_up_is_a_setup_error(tmp_path):
    for options in ({"work_buget": 1}, {"store": tmp_path}):
        with pytest.raises(SetupError):
            Transom(Config(), **options)


def test_a_store_in_memory_serves_a_conversation_and_leaves_no_file(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Transom(Config(), store=":memory:", context_window=4000) as engine:
        talk = talk_through(engine, server)
        use(talk, "context_notes", action="write", name="plan", text="Go north.")
        assert "Go north." in chat_until(talk, 2, size=700).request.opening
        check_promises(talk)
        assert len(engine.conversations.list()) == 1
        with Transom(Config(), store=":memory:") as other:
            assert other.conversations.list() == []
    assert list(tmp_path.iterdir()) == []


def test_wrapping_does_not_connect_to_postgresql():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        store = f"postgresql://transom@127.0.0.1:{listener.getsockname()[1]}/transom"
        wrap(openai.OpenAI(base_url="http://model.test", api_key="k"), config=Config(), store=store)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("kind", [httpx2.Client, httpx2.AsyncClient], ids=lambda kind: kind.__name__)
async def test_a_wrapped_http_client_has_the_settings_and_the_connections_of_its_original(kind):
    original = kind(base_url="http://model.test", headers={"x-team": "a"}, verify=False)
    http = wrap(original, Transom(Config(), store=":memory:"))
    http.timeout = 7
    assert isinstance(http, kind)
    assert (http.base_url, http.headers["x-team"], original.timeout.read) == ("http://model.test", "a", 7)
    if kind is httpx2.Client:
        with http as entered:
            assert entered is http
    else:
        async with http as entered:
            assert entered is http
    assert original.is_closed
