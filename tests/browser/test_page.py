"""The dashboard, as a person uses it."""

import re
from contextlib import closing
from http.client import HTTPConnection
from json import dumps, loads

import pytest
from playwright.sync_api import expect

from tests.browser.conftest import DESKTOP, FOLLOWING, PHONE
from tests.harness import Reply, calls, profile, words
from tests.test_dashboard import KEYS, SECRETS, address, table_taken_away

SMALL = profile(context_window=6000)
MARKUP = '<img src=x onerror="alert(1)"><script>alert(2)</script><b>bold</b> &amp;'


def marks(page, event):
    return page.locator(f"#chart .{event}").get_attribute("d").count("M")


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize(("scheme", "is_light"), [("light", True), ("dark", False)], ids=["light", "dark"])
def test_a_conversation(visit, demo, snap, scheme, is_light):
    page = visit(demo.url, color_scheme=scheme)
    expect(page.locator("#notes")).to_contain_text("Store every timestamp in UTC.")
    [row] = page.request.get(f"{page.url}/api/conversations").json()["conversations"]
    requests = page.request.get(f"{page.url}/api/conversations/{row['id']}").json()["requests"]
    for event in ("reminder", "fallback", "rollover"):
        assert marks(page, event) == sum(event in request["events"] for request in requests) > 0
    expect(page.locator("#windows > details")).to_have_count(row["windows"])
    expect(page.locator("#windows pre").first).to_be_visible()
    red = int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
    assert (red > 128) == is_light
    snap(page)

    page.get_by_label("Show the whole history").check()
    assert marks(page, "received") == 1
    page.locator("#chart").press("ArrowLeft")
    expect(page.locator("#readout")).to_contain_text(f"Request {len(requests) - 1} ")
    page.locator("#chart").hover(position={"x": 10, "y": 100})
    expect(page.locator("#readout")).to_contain_text("Request 1 ")
    snap(page, "-whole")


def test_a_phone(visit, demo, snap):
    page = visit(demo.url, PHONE, has_touch=True)
    expect(page.locator("#list a")).to_have_count(1)
    expect(page.locator("#detail")).to_be_hidden()
    page.locator("#list a").tap()
    expect(page.locator("#chart .used")).to_be_visible()
    expect(page.locator("#list")).to_be_hidden()
    assert fits(page)
    snap(page)
    page.get_by_text("All conversations").tap()
    expect(page.locator("#list")).to_be_visible()


def test_it_starts_empty_and_follows_what_happens(visit, launch, start, snap):
    proxy = launch()
    page = visit(address(proxy).replace("/ui", "/ui/"))
    expect(page.locator("#empty")).to_contain_text(f"OPENAI_BASE_URL={proxy.url}/v1")
    snap(page)

    talk = start(SMALL, proxy=proxy)
    name = talk.say("Hello.").headers["x-transom-conversation"]
    expect(page.locator("#about")).to_contain_text(name)
    expect(page.locator("#empty")).to_be_hidden()
    snap(page, "-first")
    talk.model.queue(calls("context_notes", action="write", name="plan", text="First the roof."), Reply("Noted."))
    talk.say("Take a note.")
    other = start(SMALL, proxy=proxy).say("Someone else.").headers["x-transom-conversation"]
    expect(page.locator("#list a")).to_have_count(2)
    expect(page.locator("#notes")).to_contain_text("First the roof.")
    expect(page.locator("#readout")).to_contain_text("Request 2 ")

    page.get_by_label("Find a conversation").fill(other[:8])
    expect(page.locator("#list a")).to_have_count(1)
    page.locator("#list a").click()
    expect(page.locator("#about")).to_contain_text(other)
    expect(page.locator("#notes details")).to_have_count(0)
    page.goto(f"{proxy.url}/ui#0123456789")
    expect(page.locator("#gone")).to_contain_text("no such conversation")


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_markup_stays_text(visit, launch, start, snap, viewport):
    proxy = launch({"budget": {"context_window": 6000}})
    talk = start(SMALL, proxy=proxy)
    talk.name = f"{MARKUP}{'x' * 100}"
    talk.say(MARKUP)
    note = calls("context_notes", action="write", name="&lt;i&gt;", text=f"{MARKUP}{'y' * 300}")
    talk.model.queue(note, calls("new_context_window", handoff=MARKUP), Reply("Noted."))
    name = talk.say("Take a note.").headers["x-transom-conversation"]
    page = visit(f"{address(proxy)}#{name}", viewport)
    for place in ("#title", "#about", "#list .title", "#list .model", "#notes pre", "#windows pre"):
        expect(page.locator(place).first).to_contain_text(MARKUP)
    expect(page.locator("#notes summary")).to_have_text("&lt;i&gt;")
    expect(page.locator("main :is(img, script, i), main b:text('bold')")).to_have_count(0)
    assert fits(page)
    snap(page)


def test_a_failing_store_and_a_stopped_server(visit, launch, start, snap):
    proxy = launch()
    start(SMALL, proxy=proxy).say("Hello.")
    page = visit(address(proxy))
    expect(page.locator("#detail")).to_be_visible()
    with table_taken_away(proxy):
        expect(page.get_by_role("alert")).to_contain_text("The store cannot be read (no such table")
        expect(page.locator("#detail")).to_be_visible()
        snap(page)
    expect(page.get_by_role("status")).to_have_text(FOLLOWING)
    proxy.kill()
    expect(page.get_by_role("alert")).to_contain_text("Transom does not answer.")
    proxy.start()
    expect(page.get_by_role("alert")).to_be_hidden()


def test_thousands_of_requests(visit, launch, server, snap):
    proxy, model, messages = launch(), server.model(), []
    headers = {"authorization": f"Bearer {model.key}", "content-type": "application/json"}
    with closing(HTTPConnection("127.0.0.1", proxy.port)) as connection:
        for number in range(2500):
            messages.append(dumps({"role": "user", "content": words(10 + number % 90, number)}))
            body = f'{{"model": "{SMALL.name}", "messages": [{",".join(messages)}]}}'
            connection.request("POST", "/v1/chat/completions", body, headers)
            response = connection.getresponse()
            messages.append(dumps(loads(response.read())["choices"][0]["message"]))
    page = visit(address(proxy))
    expect(page.locator("#readout")).to_contain_text("Request 2,500 ")
    assert marks(page, "rollover") == int(response.headers["x-transom-window"]) - 1 > 20
    assert page.locator("#chart *").count() < 50
    expect(page.locator("#windows > details")).to_have_count(20)
    page.get_by_text("Show older windows").click()
    expect(page.locator("#windows > details")).to_have_count(min(40, marks(page, "rollover") + 1))
    snap(page)
    with page.expect_response(re.compile(r"requests=2500")) as later:
        pass
    assert "requests" not in later.value.json()


def test_a_pause_of_the_server_is_shown_and_then_forgotten(visit, launch, start):
    proxy = launch()
    start(SMALL, proxy=proxy).say("Hello.")
    page = visit(address(proxy))
    expect(page.locator("#list a")).to_have_count(1)

    held = []
    page.route("**/api/conversations?*", lambda route: held.append(route), times=1)
    expect(page.get_by_role("status")).to_have_text("Waiting for Transom")
    page.wait_for_timeout(3000)
    held[0].continue_()
    expect(page.get_by_role("status")).to_have_text(FOLLOWING)
    start(SMALL, proxy=proxy).say("Someone else.")
    expect(page.locator("#list a")).to_have_count(2)


def test_a_page_that_is_behind_does_not_call_itself_live(visit, proxy):
    page = visit(address(proxy))
    page.route("**/api/totals", lambda route: (page.wait_for_timeout(400), route.continue_()))
    expect(page.get_by_role("status")).to_have_text(re.compile(r"Updated every \d+ s"))
    page.unroute_all(behavior="wait")


@pytest.mark.parametrize("name", [".", "..", "%", "a/windows/1", "é"])
def test_an_address_that_names_no_conversation(visit, proxy, name):
    page = visit(f"{address(proxy)}#{name}")
    expect(page.locator("#gone")).to_contain_text("no such conversation")
    expect(page.get_by_role("alert")).to_be_hidden()


@pytest.mark.parametrize("with_keys", [False, True], ids=["token", "key"])
def test_a_cookie_that_was_copied_ends_with_signing_out(visit, launch, with_keys):
    proxy = launch(KEYS, env=SECRETS) if with_keys else launch()
    secret = SECRETS["ADMIN_KEY"] if with_keys else address(proxy).partition("=")[2]
    own, other = pages = [visit(f"{proxy.url}/ui") for _ in range(2)]
    for page in pages:
        page.locator("[name=key]").fill(secret)
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text(FOLLOWING)
    assert secret not in str(own.context.cookies())
    copy = visit(f"{proxy.url}/ui", storage_state=own.context.storage_state())
    expect(copy.get_by_role("status")).to_have_text(FOLLOWING)

    own.get_by_role("button", name="Sign out").click()
    expect(copy.locator("[name=key]")).to_be_visible()
    proxy.kill()
    proxy.start()
    assert [page.request.get(f"{proxy.url}/ui/api/totals").ok for page in (copy, other)] == [False, True]
