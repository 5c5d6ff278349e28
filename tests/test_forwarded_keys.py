"""With `forward_keys`, clients use their own keys, and an admin key opens Transom's pages and nothing else."""

from base64 import b64encode

import pytest

from tests.embedded import embedded
from tests.harness import free_port, profile
from tests.plain import asking, call
from transom import Config, Transom
from transom.errors import SetupError
from transom.server.guards import check_exposure

SMALL = profile(context_window=4000)
ADMIN = f"tk-admin-{'5e1f' * 8}"
UNUSED = f"http://127.0.0.1:{free_port()}"
TABLES = {
    "server": {"forward_keys": True},
    "keys": {"ops": {"key_env": "ADMIN", "admin": True}},
    "upstreams": {"odd": {"url": UNUSED, "api_key_header": "x-odd-key"}},
}


@pytest.fixture(scope="module")
def mixed(server, tmp_path_factory):
    with embedded(server, tmp_path_factory.mktemp("mixed"), {"ADMIN": ADMIN}, **TABLES) as proxy:
        yield proxy


def test_clients_are_served_as_without_keys(mixed, server, start, api):
    talks = [start(SMALL, api, proxy=mixed) for _ in range(2)]
    turns = [talk.say("Hello") for talk in talks]
    assert all(talk.model.key in str(turn.request.headers) for talk, turn in zip(talks, turns, strict=True))
    assert len({turn.headers["x-transom-conversation"] for turn in turns}) == 2
    call(mixed, "/v1/files", key=talks[0].model.key)
    _, path, headers, _ = server.other_requests[-1]
    assert (path, headers["authorization"]) == ("/v1/files", f"Bearer {talks[0].model.key}")


@pytest.mark.parametrize("path", ["/metrics", "/ui/api/conversations"])
def test_only_the_admin_key_opens_the_pages(mixed, server, path):
    assert [call(mixed, path, key=key).status for key in (None, server.model().key, ADMIN)] == [401, 401, 200]


def test_the_admin_key_never_goes_upstream(mixed, server):
    own, before = server.model(), (len(server.other_requests), len(server.default.requests))
    logins = [b64encode(text.encode()).decode() for text in (f"anyone:{ADMIN}", f"{ADMIN}:")]
    values = [ADMIN, f"Bearer {ADMIN}", f"bearer  {ADMIN}", f"Bearer {own.key}, Bearer {ADMIN}"]
    offers = [{"authorization": value} for value in (*values, *(f"Basic {login}" for login in logins))]
    offers += [{name: ADMIN} for name in ("x-api-key", "api-key", "x-goog-api-key", "x-odd-key", "x-anything")]
    for path, body in (
        ("/v1/chat/completions", asking("chat", SMALL.name)),
        ("/v1/models", None),
        ("/favicon.ico", None),
    ):
        answers = [call(mixed, path, body, own.key, headers) for headers in offers]
        for answer in (*answers, call(mixed, f"{path}?key={ADMIN}", body, own.key)):
            assert answer.status == 403 and "admin key" in answer.error()
    assert not own.requests and (len(server.other_requests), len(server.default.requests)) == before


def test_it_makes_no_open_relay_and_takes_no_client_keys(tmp_path):
    held = {"upstream": {"url": UNUSED, "api_key_env": "HELD"}, "keys": TABLES["keys"]}
    with pytest.raises(SetupError, match=r"anyone could spend it\. Remove forward_keys"):
        check_exposure(Config(server={"forward_keys": True, "host": "0.0.0.0"}, **held))
    with pytest.raises(SetupError, match=r"keys\.ci: with forward_keys"):
        Transom(Config(server={"forward_keys": True}, keys={"ci": {"key_env": "CI"}}), store=tmp_path / "db")
