"""The dashboard's routes. tests/browser has the page itself."""

import re
import sqlite3
import time
from contextlib import closing, contextmanager
from importlib.resources import files

import httpx2
import pytest

from tests.cli import transom
from tests.harness import Reply, calls, profile

SMALL = profile(context_window=6000)
KEYS = {"keys": {"operator": {"key_env": "ADMIN_KEY", "admin": True}, "ci": {"key_env": "PLAIN_KEY"}}}
SECRETS = {"ADMIN_KEY": "key-of-the-operator", "PLAIN_KEY": "key-of-the-build"}
ASSETS = [
    "/ui",
    *(f"/ui/{file.name}" for file in (files("transom.server") / "ui").iterdir() if file.name != "index.html"),
]


def address(proxy):
    return transom("ui", "--store", proxy.store, "--port", proxy.port).stdout.strip()


@pytest.fixture(scope="module")
def signed(shared_proxy):
    return address(shared_proxy)


@pytest.fixture(scope="module")
def http(signed):
    with httpx2.Client(verify=False, trust_env=False) as client:
        client.get(signed)
        yield client


def test_without_keys_it_takes_the_token_of_the_store(proxy, signed, launch):
    token = signed.partition("?token=")[2]
    with httpx2.Client(verify=False, trust_env=False) as http:
        for path in [*ASSETS, "/ui/", "/ui/api/conversations", "/ui/api/conversations/a"]:
            for wrong in ({}, {"params": {"token": ""}}, {"params": {"token": f"{token[1:]}é"}}, {"auth": ("", "")}):
                refused = http.get(proxy.url + path, **wrong)
                assert refused.status_code == 403 and "transom ui" in refused.text
        assert http.get(f"{launch().url}/ui", params={"token": token}).status_code == 403
        listing = f"{proxy.url}/ui/api/conversations"
        assert http.get(listing, headers={"authorization": f"Bearer {token}"}).status_code == 200

        page = http.get(signed, follow_redirects=True)
        assert (page.status_code, page.url) == (200, f"{proxy.url}/ui")
        assert "HttpOnly" in page.history[0].headers["set-cookie"]
        assert http.get(listing).status_code == 200
    assert token not in proxy.log


def test_the_metrics_need_no_token_and_name_nobody(proxy, start):
    name = start(SMALL).say("Hello.").headers["x-transom-conversation"]
    shown = httpx2.get(f"{proxy.url}/metrics", verify=False, trust_env=False).text
    assert set(re.findall(r'(\w+)="', shown)) - {"cause"} == {"api", "status", "le"} and name not in shown


@contextmanager
def table_taken_away(proxy):
    with closing(sqlite3.connect(proxy.store, timeout=30, isolation_level=None)) as store:
        store.execute("ALTER TABLE conversations RENAME TO elsewhere")
        try:
            yield
        finally:
            store.execute("ALTER TABLE elsewhere RENAME TO conversations")


def test_the_page_needs_nothing_from_elsewhere(http, proxy):
    for path in ASSETS:
        response = http.get(proxy.url + path)
        assert response.status_code == 200
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        assert set(re.findall(r"https?://[^\s\"]+", response.text)) <= {"http://www.w3.org/2000/svg"}
    assert http.get(f"{proxy.url}/ui/", follow_redirects=True).url.path == "/ui"


def test_a_conversation_and_what_is_new_in_it(http, proxy, start):
    talk = start(SMALL)
    talk.model.queue(calls("context_notes", action="write", name="plan", text="<b>Roof</b>"), Reply("Noted."))
    name = talk.say("Hello.").headers["x-transom-conversation"]
    url = f"{proxy.url}/ui/api/conversations"
    first = http.get(f"{url}/{name}").json()
    assert (first["notes"], first["handoffs"]) == ([["plan", "<b>Roof</b>"]], [])
    assert abs(first["requests"][0]["time"] / 1000 - time.time()) < 600
    assert http.get(f"{url}/{name}", params={"after": first["after"]}).json()["requests"] == []

    talk.model.queue(calls("new_context_window", handoff="Walls next."), Reply("Fresh.", cached=100))
    talk.say("Go on.")
    news = http.get(f"{url}/{name}", params={"after": first["after"]}).json()
    [request] = news["requests"]
    assert request["window"] == 2 and "rollover:asked" in request["events"]
    assert (news["notes"], news["handoffs"]) == (first["notes"], [{"text": "Walls next.", "window": 1, "through": 3}])
    [row] = http.get(url, params={"prefix": name[:10]}).json()["conversations"]
    assert row == news["conversation"]
    assert (row["requests"], row["windows"], row["cached"]) == (2, 2, 100)
    assert row["forwarded"] == sum(request.tokens for request in talk.model.requests)
    assert http.get(f"{url}/{name[:10]}").status_code == 404


@pytest.mark.parametrize(
    ("path", "status"),
    [("/nothing", 404), ("/%00", 404), ("?prefix=%00'", 200), ("/a?after=x", 400), (f"/a?after={2**63}", 400)],
)
def test_bad_queries(http, proxy, path, status):
    assert http.get(f"{proxy.url}/ui/api/conversations{path}").status_code == status


def test_only_an_admin_key_gets_anything_and_a_failing_store_is_named(http, launch):
    proxy = launch(KEYS, env=SECRETS)
    for path in [*ASSETS, "/ui/", "/ui/api/conversations", "/ui/api/conversations/a"]:
        refused = http.get(proxy.url + path)
        assert refused.status_code == 401 and refused.headers["www-authenticate"].startswith("Basic")
        assert http.get(proxy.url + path, auth=("", "wrong")).status_code == 401
        assert http.get(proxy.url + path, auth=("", SECRETS["PLAIN_KEY"])).status_code == 401
        assert http.get(proxy.url + path, auth=("", SECRETS["ADMIN_KEY"])).status_code in (200, 307, 404)
    with table_taken_away(proxy):
        failed = http.get(f"{proxy.url}/ui/api/conversations", auth=("", SECRETS["ADMIN_KEY"]))
    assert (failed.status_code, failed.json()["error"]["code"]) == (503, "store_failing")
