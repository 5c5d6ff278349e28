"""What people come to the dashboard to find out."""

import re
from itertools import pairwise

import pytest
from playwright.sync_api import expect

from tests.browser.conftest import DESKTOP, FOLLOWING, PHONE
from tests.harness import Error, Proxy, Reply, words
from tests.harness.moves import chat_until, roll, use
from tests.plain import asking, call
from tests.test_dashboard import (
    KEYS,
    PRICED,
    SECRETS,
    SMALL,
    address,
    ask_for_title,
    fail,
    name_of,
    saving_less_than_its_output,
    without_cache_figures,
)

ADMIN, PLAIN = SECRETS["ADMIN_KEY"], SECRETS["PLAIN_KEY"]


@pytest.fixture(scope="module")
def crowded(server, tmp_path_factory):
    """A server with keys. Three conversations stand out, and 200 newer ones push them off the list."""
    with Proxy(server.url, tmp_path_factory.mktemp("crowded"), KEYS, env=SECRETS) as proxy:

        def begin(key, model, text):
            return call(proxy, "chat", asking("chat", model, text), key).headers["x-transom-conversation"]

        proxy.odd = {
            "harpsichord": begin(PLAIN, SMALL.name, "Tune the Harpsichord before the concert."),
            "sonnet": begin(PLAIN, PRICED.name, "Count the planks."),
            "operator": begin(ADMIN, SMALL.name, "Sweep the yard."),
        }
        for number in range(200):
            begin(PLAIN, SMALL.name, f"Task {number}: {words(12, number)}")
        yield proxy


def sign_in(page, key):
    page.get_by_label("Admin key").fill(key)
    page.get_by_role("button", name="Sign in").click()
    return page


def hand_off(talk, text):
    talk.model.handoff, talk.headers["x-transom"] = text, "rollover"
    assert "rollover" in talk.say("Go on.").events
    del talk.headers["x-transom"]


def test_failures_are_listed_with_their_causes(visit, launch, start, snap):
    proxy = launch()
    talk = start(SMALL, proxy=proxy)
    fail(talk, Error(400, "Invalid temperature."), Error(500, "Broken."))
    page = visit(address(proxy))
    rows = page.locator("#all-incidents li")
    expect(rows.filter(has_text="answered 400")).to_contain_text("Its error names temperature.")
    expect(rows.filter(has_text="answered 500")).to_be_visible()
    expect(page.locator("#empty")).to_be_hidden()

    talk.say("Paint the shed.")
    talk.model.handoff, talk.headers["x-transom"] = Error(403, "No."), "rollover"
    talk.say("Go on.")
    talk.headers["x-transom"] = "off"
    talk.say("Alone.")
    expect(page.locator("#to-incidents")).to_contain_text("2 failed1 unmanaged, 1 failed handoff")
    page.locator("#to-incidents").click()
    expect(rows.filter(has_text="Unmanaged")).to_contain_text("x-transom: off")
    expect(rows.filter(has_text="Handoff failed")).to_contain_text("answered 403")
    snap(page)
    rows.filter(has_text="Handoff failed").get_by_role("link").click()
    expect(page.locator("#own-incidents")).to_contain_text("answered 403")
    expect(page.locator("#windows summary").first).to_contain_text("no handoff")
    snap(page, "-detail")


def test_a_conversation_is_found_by_a_word_its_model_or_its_key(visit, crowded, snap):
    page = sign_in(visit(f"{crowded.url}/ui", color_scheme="dark"), ADMIN)
    expect(page.locator("#list a")).to_have_count(200)
    expect(page.locator("#list .title").first).to_contain_text("Task 199: ")
    snap(page)
    for word, name in crowded.odd.items():
        page.get_by_label("Find a conversation").fill(word)
        expect(page.locator("#list .id")).to_have_text([name[:8]])
    expect(page.locator("#list .title")).to_have_text("Sweep the yard.")


def test_a_loss_is_shown_as_a_loss(visit, launch, start, snap):
    proxy = launch()
    talk = start(PRICED, proxy=proxy, system=words(1100))
    model = talk.model

    def cached(request, earlier):
        """The longest earlier request that this one begins with."""
        return max((one.tokens for one in earlier if request.items[: len(one.items)] == one.items), default=0)

    def weighted(requests):
        return sum(1.25 * one.tokens - 1.15 * cached(one, requests[:at]) for at, one in enumerate(requests))

    def answer(request):
        text = f"Progress {len(model.requests)}: the work goes well, and the next step is clear."
        return Reply(text, cached=cached(request, model.requests[:-1]))

    model.script = model.handoff = answer
    for number in range(20):
        talk.say(words(270, number))
    direct = [turn.sent for turn in talk.turns]
    assert sum(one.tokens for one in model.requests) < sum(one.tokens for one in direct), "it must save tokens"
    paid, baseline = weighted(model.requests), weighted(direct)
    assert paid > 1.03 * baseline

    page = visit(address(proxy))
    for place in ("#totals", "#figures", "#list"):
        shown = page.locator(f"{place} .loss")
        expect(shown).to_have_text(re.compile(r"^\d+% more$"))
        assert int(shown.text_content().partition("%")[0]) == pytest.approx(100 * (paid / baseline - 1), abs=1.5)
    expect(page.locator("#totals")).to_contain_text(re.compile(r"about \$0\.\d+ lost"))
    snap(page)


def test_a_saving_that_output_has_eaten_is_shown_as_a_loss(visit, proxy, start, snap):
    talk = saving_less_than_its_output(start(PRICED))
    page = visit(f"{address(proxy)}#{name_of(talk)}")
    expect(page.locator("#remarks")).to_contain_text("The input weighs less, but it is a loss in dollars")
    for place in ("#figures", "#list [aria-current]"):
        expect(page.locator(f"{place} .loss")).to_have_text(re.compile(r"^(\d+% more|[\d.]+. as much)$"))
    snap(page)


def test_the_labels_of_the_chart_do_not_overlap(visit, proxy, start):
    talk = start(SMALL)
    for _ in range(18):
        talk.say("Go on.")
    page = visit(f"{address(proxy)}#{name_of(talk)}")
    expect(page.locator("#readout")).to_contain_text("Request 18")
    boxes = [label.bounding_box() for label in page.locator("#chart text").all()]
    first = page.locator("#chart").get_by_text("request 1").bounding_box()
    row = sorted((box["x"], box["width"]) for box in boxes if box["y"] == first["y"])
    assert len(row) > 3 and all(x + width < following for (x, width), (following, _) in pairwise(row))


def test_the_totals_are_those_that_the_demo_prints(visit, demo):
    page = visit(demo.url)

    def printed(pattern):
        return int(re.search(pattern, demo.printed, re.M)[1].replace(",", ""))

    everything, transom = (printed(rf"^{row} +[\d,]+ +[\d.]+% +([\d,]+)") for row in ("Send everything", "Transom"))
    # The page's figure is for input alone.
    transom -= printed(r"([\d,]+) for the [\d,]+ tokens that they wrote")
    for name, cost in (("Sending everything", everything), ("Through Transom", transom)):
        expect(page.locator("#totals .figure", has=page.get_by_text(name, exact=True))).to_contain_text(f"{cost:,}")


def test_each_window_of_the_demo_shows_its_cause_and_its_opening(visit, demo):
    page = visit(demo.url)
    lines = re.findall(r"tokens (.*)\. Window (\d+) opens", demo.printed)
    assert len(lines) > 2
    for how, number in lines:
        window = page.locator("#windows > details", has=page.get_by_text(f"Window {number}", exact=True))
        expect(window.locator(".cause")).to_be_visible()
        expect(window.locator(".cause")).to_contain_text("The model asked" if "hands off" in how else "its limit")
        if window.get_attribute("open") is None:
            window.locator("summary").first.click()
        expect(window).to_contain_text(f"<context_opening>\nContext window {number}.")
        expect(window).to_contain_text(re.compile(r"Left out.*#2–#\d+", re.S))
    recalled = page.locator("#windows section", has=page.get_by_role("heading", name="Recalled"))
    expect(recalled.first).to_contain_text("snap-")


def test_a_cut_handoff_is_shown_as_the_model_got_it(visit, proxy, start, snap):
    talk, written = start(SMALL), f"First. {words(2500)} Last."
    talk.say("Paint the shed.")
    opening = roll(talk, written).request.opening
    page = visit(f"{address(proxy)}#{name_of(talk)}")
    expect(page.locator("#windows .badge")).to_have_text("handoff cut")
    expect(page.locator("#windows pre:visible")).to_have_count(2)
    handoff, shown = page.locator("#windows pre:visible").all_text_contents()
    assert shown in opening and handoff in shown and "[…]" in handoff
    snap(page)


def test_a_title_request_leaves_the_main_line_as_it_was(visit, proxy, start, snap):
    talk = start(SMALL, headers={"x-transom-session": "titled"})
    talk.say("Paint the shed.")
    use(talk, "context_notes", action="write", name="plan", text="Use red.")
    chat_until(talk, 4)
    assert ask_for_title(talk, talk.turns[0]).window == 1
    start(PRICED, model=talk.model, headers=talk.headers).say("Suggest three follow-up questions.")
    page = visit(f"{address(proxy)}#{name_of(talk)}")
    expect(page.locator("#sides li")).to_have_count(2)
    expect(page.locator("#sides")).to_contain_text("Branched off after request 1")
    expect(page.locator("#list [aria-current]")).to_contain_text(re.compile(rf"{SMALL.name}.*Window 4 .*\+1 side"))
    expect(page.locator("#list")).not_to_contain_text("follow-up")
    expect(page.locator("#about")).to_contain_text(SMALL.name)
    expect(page.locator("#notes")).to_contain_text("Use red.")
    expect(page.locator("#readout")).to_contain_text("in window 4")
    snap(page)


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_reader_is_not_disturbed_by_a_rollover(visit, proxy, start, viewport):
    talk = start(SMALL)
    talk.say("Paint the shed.")
    for number in range(6):
        hand_off(talk, f"Handoff {number}: {words(60, number)}")
    page = visit(f"{address(proxy)}#{name_of(talk)}", viewport)
    text = page.locator("#windows pre").first
    expect(text).to_contain_text("Handoff 5")
    held = text.element_handle()
    held.evaluate(
        "node => { node.scrollIntoView({block: 'center'}); node.focus(); getSelection().selectAllChildren(node) }"
    )
    where = (
        "node => [Math.round(node.getBoundingClientRect().top), node === document.activeElement, `${getSelection()}`]"
    )
    before = held.evaluate(where)
    assert before[1] and before[2].startswith("Handoff 5")

    use(talk, "context_notes", action="write", name="plan", text="Use red.")
    hand_off(talk, f"Another: {words(60)}")
    expect(page.locator("#windows > details")).to_have_count(8)
    expect(page.locator("#windows")).to_contain_text("context_notes")
    after = held.evaluate(where)
    assert after[1:] == before[1:] and after[0] == pytest.approx(before[0], abs=1)


def test_the_focused_row_keeps_its_focus_when_it_moves_up(visit, proxy, start):
    first, second = start(SMALL), start(SMALL)
    for talk in (first, second):
        talk.say("Hello.")
    page = visit(address(proxy))
    row = page.locator("#list a", has_text=name_of(first)[:8])
    row.focus()
    first.say("Again.")
    expect(page.locator("#list .id").first).to_have_text(name_of(first)[:8])
    expect(row).to_be_focused()


@pytest.mark.parametrize("way", ["the browser", "the link"])
def test_back_on_a_phone_returns_to_the_place_in_the_list(visit, crowded, way):
    page = sign_in(visit(f"{crowded.url}/ui", PHONE, has_touch=True), ADMIN)
    row = page.locator("#list a").nth(120)
    row.scroll_into_view_if_needed()
    before = row.bounding_box()
    row.tap()
    expect(page.locator("#title")).to_contain_text("Task 79: ")
    page.go_back() if way == "the browser" else page.get_by_text("All conversations").tap()
    expect(row).to_be_focused()
    expect(row).to_be_in_viewport()
    assert row.bounding_box() == before


def test_missing_cache_figures_are_not_a_zero(visit, proxy, start):
    silent, zero = without_cache_figures(start(SMALL)), start(SMALL)
    for talk, shown in ((silent, "Not reported"), (zero, "0%")):
        talk.say("Hello.")
        page = visit(f"{address(proxy)}#{name_of(talk)}")
        expect(page.locator("#figures .figure", has_text="From the cache").locator(".value")).to_have_text(shown)


def test_signing_in_says_why_not_and_signing_out_ends_it(visit, crowded, snap):
    name = crowded.odd["sonnet"]
    page = visit(f"{crowded.url}/ui#{name}")
    expect(sign_in(page, PLAIN).get_by_role("alert")).to_contain_text("it is not an admin key")
    snap(page)
    expect(sign_in(page, "wrong").get_by_role("alert")).to_contain_text("does not know this key")
    expect(sign_in(page, ADMIN).locator("#about")).to_contain_text(name)
    other = page.context.new_page()
    other.goto(f"{crowded.url}/ui")
    expect(other.locator("#list a")).to_have_count(200)
    page.get_by_role("button", name="Sign out").click()
    for tab in (page, other):
        expect(tab.get_by_label("Admin key")).to_be_visible()


def test_without_its_token_the_page_says_where_to_get_it(visit, proxy):
    page = visit(f"{proxy.url}/ui")
    expect(page.locator("form")).to_contain_text("Run transom ui")
    page.get_by_label("Token").fill(address(proxy).partition("=")[2])
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text(FOLLOWING)


def test_a_short_id_opens_and_the_keyboard_reaches_the_detail_in_one_step(visit, crowded):
    page = sign_in(visit(f"{crowded.url}/ui"), ADMIN)
    short = page.locator("#list .id").nth(7).text_content()
    page.goto(f"{crowded.url}/ui#{short}")
    expect(page.locator("#about")).to_contain_text(short)
    page.reload()
    expect(page.locator("#title")).to_contain_text("Task 192: ")
    expect(page.locator("#list [aria-current]")).to_contain_text(short)

    page.get_by_label("Find a conversation").focus()
    for key in ("Tab", "Tab"):
        page.keyboard.press(key)
    expect(page.locator("#pane :focus")).to_have_count(1)
    for key in ("Shift+Tab", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#title")).to_contain_text("Task 191: ")
    expect(page.locator("#pane")).to_be_focused()
