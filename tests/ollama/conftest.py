from urllib.parse import urlsplit

import pytest

from tests.clients.conftest import only_loopback  # noqa: F401
from tests.clients.tap import Tap
from tests.harness import Proxy, check_no_traceback
from tests.llama.conftest import pytest_terminal_summary  # noqa: F401

from .chat import Chat
from .server import client_home, create_model, real_ollama


@pytest.fixture
def ollama(tmp_path):
    """It has no model yet."""
    with real_ollama(tmp_path) as ollama:
        yield ollama


@pytest.fixture
def config():
    return None


@pytest.fixture
def rambles():
    return False


@pytest.fixture
def chat(ollama, config, rambles, tmp_path, record_property):
    """Unless a test has a `config`, Transom is given nothing but an address, at which a relay keeps all the calls."""
    create_model(client_home(tmp_path / "maker", ollama.url), rambles=rambles)
    with Tap(urlsplit(ollama.url).port) as tap, Proxy(tap.url, tmp_path, config) as proxy:
        yield Chat(ollama, tap, proxy, client_home(tmp_path / "user", proxy.url), record_property)
    check_no_traceback(proxy.log)
