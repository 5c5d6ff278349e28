"""Fixtures over the harness; its docstring shows them in use."""

import gc
from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("tests.harness")

from tests.harness import APIS, DOORS, Conversation, Gateway, Proxy, Server, Wrapped, check_no_traceback  # noqa: E402


def pytest_collection_finish():
    """The SDKs' types are most of the heap, and the collector would walk them again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(params=APIS)
def api(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture(scope="session")
def server():
    with Server() as server:
        yield server


@pytest.fixture(scope="session")
def shared_proxy(server, tmp_path_factory):
    with Proxy(server.url, tmp_path_factory.mktemp("proxy")) as proxy:
        yield proxy


@pytest.fixture
def proxy(shared_proxy):
    """The process that tests share. It may be restarted. What it logs is shown with a failure, and is no traceback."""
    seen = len(shared_proxy.log)
    yield shared_proxy
    logged = shared_proxy.log[seen:]
    print(logged[-6000:])
    check_no_traceback(logged)


@pytest.fixture(scope="session")
def shared_middleware(server, tmp_path_factory):
    with Gateway(server.url, tmp_path_factory.mktemp("middleware")) as gateway:
        yield gateway


@pytest.fixture(scope="session")
def shared_wrap(server, tmp_path_factory):
    with Wrapped(server.url, tmp_path_factory.mktemp("wrap")) as wrapped:
        yield wrapped


@pytest.fixture
def no_traceback(caplog):
    """For a Transom in the tests' own process."""
    yield
    check_no_traceback("\n".join(map(caplog.handler.format, caplog.get_records("call"))))


@pytest.fixture(params=DOORS)
def door(request, no_traceback):
    return request.getfixturevalue("proxy" if request.param == "server" else f"shared_{request.param}")


@pytest.fixture
def launch(server, tmp_path_factory):
    """Starts a process for this test alone: launch(config=None, args=(), env=None)."""
    with ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(
            Proxy(server.url, tmp_path_factory.mktemp("proxy"), *args, **kwargs)
        )


@pytest.fixture
def start(request, server):
    """Starts a conversation as a new tenant, or as the tenant of `model`. The rest goes to Conversation.

    The scripted model enforces the profile's context window, unless `window` gives its real one.
    """

    def start(profile, api="chat", stream=False, *, proxy=None, model=None, window=None, rules=(), scale=1, **rest):
        proxy = proxy or request.getfixturevalue("door" if "door" in request.fixturenames else "proxy")
        model = model or server.model(window or profile.settings.get("context_window"), rules, scale=scale)
        return Conversation(proxy.url, model, profile.name, api, stream, wrap=getattr(proxy, "wrap", None), **rest)

    yield start
    server.models.clear()
