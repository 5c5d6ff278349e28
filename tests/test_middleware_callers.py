"""Which of an app's requests the middleware takes for model calls, and whose they are."""

from contextlib import contextmanager

import httpx2
import pytest
from starlette.responses import JSONResponse
from starlette.routing import Route

from tests.harness import calls, model_app, serving, words
from transom import Config, SetupError, Transom, TransomMiddleware

NOTE = "The gate is on the north side."
ADA, BOB = "k3Jx9QvT27mWbZ5rLp08", "Yh61cNd4RuE8sA2fGt7o"
ADVICE = "Pass tenant= to TransomMiddleware"
BODY = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "input": "Hi"}

pytestmark = pytest.mark.usefixtures("no_traceback")


@pytest.fixture
def model(server):
    return server.model(4000)


@pytest.fixture
def reports():
    return []


@pytest.fixture
def site(server, model, reports):
    """An app that knows its users by their cookies, and holds the model's key itself."""

    async def create(request):
        return JSONResponse(await request.json(), 201)

    async def with_key(scope, receive, send):
        headers = [*scope.get("headers", ()), (b"x-api-key", model.key.encode())]
        await app({**scope, "headers": headers}, receive, send)

    @contextmanager
    def site(remember="off", **options):
        config = Config(store={"url": ":memory:", "remember": remember})
        with (
            Transom(config, context_window=4000, on_report=reports.append) as engine,
            serving(TransomMiddleware(with_key, engine, **options)) as url,
            httpx2.Client(base_url=url, verify=False, trust_env=False, timeout=30) as http,
        ):
            yield http

    app = model_app(server.url, routes=[Route("/api/{rest:path}", create, methods=["POST"])])
    return site


def say(http, history, cookie):
    history.append({"role": "user", "content": f"Question {len(history)}."})
    answer = http.post("/v1/chat/completions", json={"model": "any", "messages": history}, headers={"cookie": cookie})
    history.append(answer.json()["choices"][0]["message"])
    return answer.headers["x-transom-conversation"]


def finds_the_note(http, model, history, cookie):
    model.queue(calls("context_notes", action="read", name="plan"))
    say(http, history, cookie)
    return NOTE in model.requests[-1].last.text


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("/api/chats/7/messages", {}),
        ("/api/v1/chats/7/messages", {}),
        ("/api/forms/7/responses", {}),
        ("/api/v1/messages", {"paths": ["/v1/chat/completions"]}),
    ],
)
def test_an_apps_own_route_is_left_alone_whatever_its_body(site, reports, caplog, path, options):
    with site(**options) as http:
        answer = http.post(path, json=BODY)
        assert (answer.status_code, answer.json(), reports) == (201, BODY, [])
        assert not [name for name in answer.headers if name.startswith("x-transom")]
        assert "x-transom-window" in http.post("/v1/chat/completions", json=BODY).headers
    assert "not managed" not in caplog.text


@pytest.mark.parametrize("paths", ["/v1/messages", [], ["/v1/*"]])
def test_a_mistake_in_the_paths_names_its_fix(paths):
    with pytest.raises(SetupError, match="paths: give a list of whole paths"):
        TransomMiddleware(None, paths=paths)


@pytest.mark.parametrize("remember", ["off", "tenant"])
def test_other_cookies_get_nothing_even_for_the_whole_history(site, model, remember):
    """A shared chat gives away its whole history. Its notes may hold what the app told the model about its owner."""
    with site(remember) as http:
        history = []
        model.queue(calls("context_notes", action="write", name="plan", text=NOTE), words(100))
        for _ in range(3):
            say(http, history, "theme=dark; user=ada")
        assert not finds_the_note(http, model, list(history), "theme=dark; user=bob")
        assert finds_the_note(http, model, history, "theme=dark; user=ada")


def test_a_cookie_that_changes_beside_a_login_does_not_end_the_conversation(site, model):
    with site() as http:
        history = []
        model.queue(calls("context_notes", action="write", name="plan", text=NOTE), words(100))
        conversations = {say(http, history, f"csrf={turn}{BOB}; login={ADA}") for turn in range(4)}
        assert len(conversations) == 1
        assert not finds_the_note(http, model, list(history), f"csrf=new; login={BOB}")
        assert finds_the_note(http, model, history, f"csrf=new; login={ADA}")


def test_cookies_that_come_in_several_headers_stay_apart(site, model):
    """HTTP/2 lets a browser send each cookie in a header of its own."""
    with site() as http:
        history, conversations = [], set()
        model.queue(words(100))
        for turn in range(3):
            history.append({"role": "user", "content": f"Question {turn}."})
            cookies = [("cookie", f"csrf={turn}"), ("cookie", f"login={ADA}")]
            answer = http.post("/v1/chat/completions", json={"model": "any", "messages": history}, headers=cookies)
            history.append(answer.json()["choices"][0]["message"])
            conversations.add(answer.headers["x-transom-conversation"])
    assert len(conversations) == 1


@pytest.mark.parametrize("session", [{}, {"x-transom-session": BOB}], ids=["no session", "another session"])
def test_a_random_cookie_that_people_share_opens_nothing_without_the_whole_history(site, model, session):
    """A load balancer sets such a cookie."""
    with site() as http:
        history = []
        model.queue(calls("context_notes", action="write", name="plan", text=NOTE), *[words(100)] * 6)
        for _ in range(6):
            say(http, history, f"route={ADA}; user=ada")
        http.headers.update(session)
        assert not finds_the_note(http, model, history[2:], f"route={ADA}; user=bob")
        other_prompt = {"role": "system", "content": "Serve Max."}
        assert not finds_the_note(http, model, [other_prompt, *history], f"route={ADA}; user=max")


def test_a_tenant_function_keeps_a_shared_chats_notes_from_people_with_a_cookie_in_common(site, model):
    with site(tenant=lambda request: request.cookies["user"]) as http:
        history = []
        model.queue(calls("context_notes", action="write", name="plan", text=NOTE), words(100))
        for _ in range(3):
            say(http, history, f"route={ADA}; user=ada")
        assert not finds_the_note(http, model, list(history), f"route={ADA}; user=bob")
        assert finds_the_note(http, model, history, f"route={ADA}; user=ada")


def test_with_a_memory_a_changed_cookie_always_makes_another_tenant(site, model):
    with site("tenant") as http:
        history = []
        model.queue(words(100))
        assert len({say(http, history, f"csrf={turn}; login={ADA}") for turn in range(3)}) == 3


@pytest.mark.parametrize("options", [{}, {"tenant": lambda request: None}], ids=["no function", "no name"])
def test_an_app_whose_users_have_only_cookies_is_told_once_what_to_do(site, caplog, options):
    with site(**options) as http:
        for headers in {}, {"cookie": "visit=0", "authorization": "Bearer own"}:
            http.post("/v1/chat/completions", json=BODY, headers=headers)
        assert ADVICE not in caplog.text
        history = []
        for turn in range(3):
            say(http, history, f"user=ada; visit={turn}")
    assert caplog.text.count(ADVICE) == 1
    assert "a shared chat may give away its notes" in caplog.text


@pytest.mark.parametrize("remember", ["off", "tenant"])
def test_an_app_that_names_its_tenants_keeps_them_whole_and_apart(site, model, reports, caplog, remember):
    with site(remember, tenant=lambda request: request.cookies.get("user")) as http:
        history = []
        model.queue(calls("context_notes", action="write", name="plan", text=NOTE), "Hello.", words(100))
        for turn in range(5):
            say(http, history, f"user=ada; csrf={turn}")
        assert not finds_the_note(http, model, list(history), "user=bob; csrf=2")
        assert finds_the_note(http, model, history[2:], "user=ada; csrf=last")
    assert [report.tenant for report in reports] == [*["ada"] * 5, "bob", "ada"]
    assert ADVICE not in caplog.text
