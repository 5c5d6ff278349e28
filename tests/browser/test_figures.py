"""The page's figures, and what it says of requests that went wrong, must not mislead."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.conftest import PHONE
from tests.harness import Error, Reply, words
from tests.plain import asking, call
from tests.test_dashboard import KEYS, PRICED, SECRETS, SMALL, address, fail, name_of


def figure(page, place, name):
    return page.locator(f"{place} .figure", has=page.get_by_text(re.compile(f"^{name}")))


def test_one_priced_request_does_not_decide_the_headline(visit, launch, start, snap):
    proxy = launch()
    talk = start(SMALL, proxy=proxy)
    for number in range(40):
        talk.say(words(500, number))
    page = visit(address(proxy))
    cost = figure(page, "#totals", "Cost")
    expect(cost.locator(".value")).to_have_text(re.compile(r"^\d+% less$"))
    before = int(cost.locator(".value").text_content().partition("%")[0])

    start(PRICED, proxy=proxy).say("Hello.")
    expect(cost).to_contain_text("lost on 1 priced request")
    expect(cost.locator(".value")).to_have_text(re.compile(f"^({before}|{before - 1})% less$"))
    snap(page)


def test_a_cache_that_has_stopped_is_shown(visit, launch, start, snap):
    proxy = launch()
    talk = start(SMALL, proxy=proxy)
    talk.model.script = lambda request: Reply("Fine.", cached=request.tokens * 9 // 10 if len(talk.turns) < 19 else 0)
    for number in range(31):
        talk.say(words(40, number))
    page = visit(address(proxy))
    share = round(
        100 * sum(one.answer.cached for one in talk.model.requests) / sum(one.tokens for one in talk.model.requests)
    )
    expect(figure(page, "#totals", "From the cache").locator(".value")).to_have_text(f"{share}%")
    expect(figure(page, "#figures", "From the cache")).to_contain_text("nothing in the last 12 requests")
    expect(page.locator("#readout")).to_contain_text("· 0% from the cache")
    heights = re.findall(r"L[\d.]+ ([\d.]+)", page.locator("#chart .cached").get_attribute("d"))
    assert [height == heights[-1] for height in heights] == [False] * 19 + [True] * 12
    for _ in range(12):
        page.locator("#chart").press("ArrowLeft")
    expect(page.locator("#readout")).to_contain_text(re.compile("Request 19 .* 90% from the cache"))
    snap(page)


def test_the_cost_of_a_main_line_includes_its_sub_agent(visit, launch, start, snap):
    proxy, session = launch(), {"x-claude-code-session-id": "with-an-agent"}
    main = start(SMALL, proxy=proxy, headers=session)
    agent = start(SMALL, proxy=proxy, model=main.model, headers={**session, "x-claude-code-agent-id": "a1"})
    for talk, requests in ((main, 2), (agent, 26)):
        for number in range(requests):
            talk.say(words(30, requests + number))
    page = visit(f"{address(proxy)}#{name_of(main)}")
    expect(figure(page, "#figures", "Cost")).to_contain_text("Cost, with 1 side conversation")
    paid = [1.25 * request.tokens for request in main.model.requests]
    for place, expected in (("#remarks", sum(paid)), ("#sides li .quiet", sum(paid[2:]))):
        shown = re.search(r"([\d,]+) (?:against|weighted)", page.locator(place).text_content())[1]
        assert int(shown.replace(",", "")) == pytest.approx(expected, abs=1)
    snap(page)


def test_the_upstreams_errors_are_told_apart(visit, launch, start, snap):
    proxy = launch()
    talk = start(SMALL, proxy=proxy)
    errors = {
        "no credit": Error(400, "Your credit balance is too low to access the API."),
        "schema": Error(400, "Invalid schema for function 'paint': 'colour' is not of type 'array'."),
        "out of memory": Error(500, "CUDA out of memory. Tried to allocate 2.00 GiB."),
    }
    for error in errors.values():
        talk.model.script = lambda request, error=error: error
        fail(talk, error)
    page = visit(address(proxy))
    expect(page.locator("#all-incidents li")).to_have_count(3)
    for cause in errors:
        expect(page.locator("#all-incidents p", has_text=cause)).to_have_count(1)
    snap(page)


def test_what_transom_itself_refuses_is_listed(visit, launch, snap):
    proxy, body = launch(KEYS, env=SECRETS), asking("chat", SMALL.name, "Hello.")
    key = SECRETS["PLAIN_KEY"]
    for header in ({"origin": "https://app.example"}, {"host": "transom.example"}):
        assert call(proxy, "chat", body, key, header).status == 403
    page = visit(f"{proxy.url}/ui", extra_http_headers={"authorization": f"Bearer {SECRETS['ADMIN_KEY']}"})
    assert page.request.get(f"{proxy.url}/v1/files").status == 403
    for cause in ("allowed_origins", "allowed_hosts", "may not use this route"):
        expect(page.locator("#all-incidents li", has_text=cause)).to_contain_text("status 403")
    snap(page)


def test_a_request_that_goes_untouched_is_marked(visit, launch, start, snap):
    proxy = launch({"budget": {"tools": False}})
    talk = start(SMALL, proxy=proxy)
    while len(talk.turns) < 2 or talk.turns[-2].window < 2:
        talk.say(words(500, len(talk.turns)))
    untouched = sum("untouched" in turn.events for turn in talk.turns)
    page = visit(address(proxy))
    expect(page.locator("#windows summary .badge", has_text="untouched")).to_have_text(f"{untouched} untouched")
    assert 0 < page.locator("#chart .untouched").get_attribute("d").count("M") == untouched < len(talk.turns)
    snap(page)


def test_a_phone_begins_with_conversations_and_not_with_small_print(visit, demo, snap):
    page = visit(demo.url, PHONE, has_touch=True)
    expect(page.locator("#list a")).to_be_visible()
    assert page.locator("#list a").bounding_box()["y"] < PHONE["height"] * 0.4
    snap(page)
    expect(page.locator("#total-remarks")).to_be_hidden()
    page.locator("#totals").get_by_text("How this is counted").tap()
    expect(page.locator("#total-remarks")).to_be_visible()
    page.locator("#list a").tap()
    expect(page.locator("#chart")).to_be_in_viewport()
    expect(page.locator("#remarks")).to_be_hidden()
