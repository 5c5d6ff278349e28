"""What the page shows of people's text: with the archive, without it, and once that text is forgotten."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.conftest import DESKTOP, PHONE
from tests.browser.test_page import MARKUP, fits
from tests.harness import Error, Proxy, words
from tests.harness.moves import chat_until, use
from tests.test_cli_ui import viewing
from tests.test_dashboard import SMALL, address, fail, name_of

ARCHIVE = {"store": {"archive": True}}
CODE = "The gate's code is zebrafish 4417."
IN_VIEW, NOT_IN_VIEW = "The model had these words in view.", "The model did not have these words in view."


@pytest.fixture(scope="module")
def archiving(server, tmp_path_factory):
    with Proxy(server.url, tmp_path_factory.mktemp("archiving"), ARCHIVE) as proxy:
        yield proxy


def stop(proxy):
    """It writes what it holds first."""
    proxy.process.terminate()
    proxy.process.wait()


def ask_about(page, request, sentence):
    """Returns the page's verdict."""
    if page.locator("#request").get_attribute("open") is None:
        page.get_by_text("What the model had in view").click()
    with page.expect_response(lambda response: f"/requests/{request}?q={sentence.split()[0]}" in response.url):
        page.get_by_label("Find a sentence").fill(sentence)
        page.get_by_label("Request", exact=True).fill(str(request))
    expect(page.locator("#request-summary")).to_contain_text(f"Request {request} ")
    return page.locator("#request-verdict")


def trimming(talk, requests=16):
    """The client keeps its last ten messages."""
    talk.headers["x-transom-session"] = "trimming"
    talk.say("Paint the shed.")
    talk.say(CODE)
    while len(talk.turns) < requests:
        del talk.history[:-10]
        talk.say(words(20, len(talk.turns)))
    return talk


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_whether_a_sentence_was_in_view(visit, archiving, start, snap, viewport):
    talk = start(SMALL, proxy=archiving)
    talk.say("Paint the shed.")
    talk.model.queue(f"{CODE} {MARKUP} {words(60)}")
    talk.say("What opens the gate?")
    chat_until(talk, 3)
    talk.say("What was the zebrafish code of the gate?")
    had = ["zebrafish 4417" in str(turn.request.body) for turn in talk.turns]
    assert had[2] and not had[-2] and had[-1]

    page = visit(f"{address(archiving)}#{name_of(talk)}", viewport)
    for request, verdict, fate in (
        (3, IN_VIEW, "In view"),
        (len(had) - 1, NOT_IN_VIEW, "Left out by Transom"),
        (len(had), IN_VIEW, "Recalled"),
    ):
        expect(ask_about(page, request, "ZEBRAFISH  4417")).to_have_text(verdict)
        expect(page.locator("#request-messages li")).to_contain_text([f"{fate}#3 assistant"])
    expect(page.locator("#request-messages pre").last).to_contain_text(MARKUP)
    assert fits(page)
    page.locator("#request").scroll_into_view_if_needed()
    snap(page)
    expect(ask_about(page, 1, "zebrafish")).to_contain_text("No message up to this request has these words.")


def test_a_click_on_the_chart_opens_a_request_whose_older_messages_can_be_listed(visit, archiving, start, snap):
    talk = start(SMALL, proxy=archiving)
    for number in range(40):
        talk.say(words(150, number))
    page = visit(f"{address(archiving)}#{name_of(talk)}")
    expect(page.locator("#readout")).to_contain_text("Request 40 ")
    page.locator("#chart").click(position={"x": 10, "y": 100})
    expect(page.locator("#request-messages li")).to_have_count(1)
    page.get_by_label("Request", exact=True).fill("40")
    expect(page.locator("#request-messages li")).to_have_count(50)
    page.locator("#request").scroll_into_view_if_needed()
    snap(page)
    page.get_by_text("Show older messages").click()
    expect(page.locator("#request-messages b")).to_have_text([re.compile(f"^#{one} ") for one in range(78, -1, -1)])
    page.get_by_label("Which messages").select_option("Left out by Transom")
    expect(page.locator("#request-messages .badge.gain")).to_have_count(0)
    page.get_by_label("Request", exact=True).fill("41")
    expect(page.locator("#request-summary")).to_have_text("Choose a request from 1 to 40.")


def test_a_sentence_that_the_client_dropped(visit, archiving, start, snap):
    talk = trimming(start(SMALL, proxy=archiving))
    assert "zebrafish" not in str(talk.turns[-1].request.body)
    page = visit(f"{address(archiving)}#{name_of(talk)}")
    expect(page.locator("#windows")).to_contain_text("It no longer sent #0–#19.")
    expect(page.locator("#windows")).not_to_contain_text("Nothing is left out")
    expect(ask_about(page, 16, "zebrafish 4417")).to_have_text(NOT_IN_VIEW)
    expect(page.locator("#request-messages li")).to_contain_text([f"Left out by the client#2 user{CODE}"])
    expect(page.locator("#request-no-text")).to_be_hidden()
    page.locator("#request").scroll_into_view_if_needed()
    snap(page)


def test_without_the_archive_the_page_says_what_it_cannot_show(visit, launch, start, snap):
    proxy = launch()
    talk = trimming(start(SMALL, proxy=proxy))
    stop(proxy)
    proxy.start()
    page = visit(address(proxy))
    expect(page.locator("#windows")).to_contain_text("It no longer sent #0–#19.")
    expect(ask_about(page, 16, "zebrafish")).to_contain_text("Transom cannot tell")
    expect(page.locator("#request-summary")).to_contain_text("In view: 11 · Left out by the client: 20")
    page.get_by_label("Find a conversation").fill("zebrafish")
    expect(page.locator("#list-no-text")).to_contain_text("The messages of 1 conversation are not stored, so only")
    for place in ("#list-no-text", "#untitled", "#request-no-text"):
        expect(page.locator(place)).to_be_visible()
        expect(page.locator(place)).to_contain_text("--archive")
    expect(page.locator("#about")).to_contain_text(name_of(talk))
    snap(page)


def test_after_a_restart_each_conversation_has_a_title_and_is_found_by_any_word(visit, launch, start, snap):
    proxy = launch(ARCHIVE)
    first, second = start(SMALL, proxy=proxy), start(SMALL, proxy=proxy)
    for talk, task, later in (
        (first, "Paint the shed.", "red\nbarn door"),
        (second, "Mend it.", "door of the red barn"),
    ):
        talk.say(task)
        talk.say(f"Then the {later}.")
    first.model.queue("Use linseed oil.")
    first.say("With what?")
    stop(proxy)
    proxy.start()
    page = visit(address(proxy))
    titles, field = page.locator("#list .title"), page.get_by_label("Find a conversation")
    expect(titles).to_have_text(["Paint the shed.", "Mend it."])
    for query, found in (
        ('"red barn door"', ["Paint the shed."]),
        ("“of the red", ["Mend it."]),
        ("linseed SHED", ["Paint the shed."]),
        ("linseed mend", []),
        ("red barn door", ["Paint the shed.", "Mend it."]),
    ):
        field.fill(query)
        expect(titles).to_have_text(found)
    expect(page.locator("#list-no-text")).to_be_hidden()
    field.fill("a b c d e f g h i")
    expect(page.locator("#list-note")).to_contain_text("8 words at most")


def test_enter_opens_what_was_just_typed(visit, proxy, start):
    wanted, newer = start(SMALL), start(SMALL)
    wanted.say("Tune the clavichord.")
    newer.say("Something else.")
    page = visit(address(proxy))
    expect(page.locator("#title")).to_have_text("Something else.")
    page.get_by_label("Find a conversation").focus()
    page.keyboard.type("clavichord\n")
    expect(page).to_have_url(re.compile(f"#{name_of(wanted)}$"))


@pytest.mark.parametrize("is_archived", [False, True], ids=["plain", "archive"])
def test_the_upstreams_own_message_is_shown_less_its_key(visit, launch, start, snap, is_archived):
    proxy = launch(ARCHIVE if is_archived else None)
    talk = start(SMALL, proxy=proxy)
    fail(talk, Error(400, f"The sprocket of {talk.model.key} is loose."), Error(400, MARKUP))
    page = visit(address(proxy))
    said = [MARKUP, "The sprocket of [key] is loose."]
    expect(page.locator("#all-incidents blockquote")).to_have_text(said)
    snap(page)
    stop(proxy)
    stored = b"".join(file.read_bytes() for file in proxy.store.parent.glob("store.db*"))
    assert (b"sprocket" in stored) == is_archived and talk.model.key.encode() not in stored
    proxy.start()
    page.reload()
    expect(page.locator("#all-incidents li")).to_contain_text("2 times")
    expect(page.locator("#all-incidents blockquote")).to_have_text(said * is_archived)


def forget(page):
    page.get_by_role("button", name="Forget…").click()
    page.get_by_role("button", name="Forget it").click()


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_forgotten_conversation_leaves_every_open_tab(visit, launch, start, snap, viewport):
    proxy, session = launch(ARCHIVE), {"x-claude-code-session-id": "to-forget"}
    start(SMALL, proxy=proxy).say("Keep this one.")
    talk = start(SMALL, proxy=proxy, headers=session)
    talk.say(CODE)
    use(talk, "context_notes", action="write", name="zebrafish", text=CODE)
    fail(talk, Error(400, f"Cannot read: {CODE}"))
    chat_until(talk, 2)
    start(SMALL, proxy=proxy, model=talk.model, headers={**session, "x-claude-code-agent-id": "a1"}).say(CODE)
    page, other = tabs = [visit(f"{address(proxy)}#{name_of(talk)}", size) for size in (viewport, DESKTOP)]
    expect(ask_about(other, 2, "zebrafish")).to_have_text(IN_VIEW)
    for place in ("#title", "#list", "#notes", "#windows", "#sides", "#own-incidents"):
        expect(other.locator(place)).to_contain_text("zebrafish")

    page.get_by_role("button", name="Forget…").click()
    expect(page.locator("#forget-what")).to_contain_text("and 1 side conversation")
    snap(page)
    page.get_by_role("button", name="Keep it").click()
    assert page.request.get(f"{proxy.url}/ui/api/totals").json()["conversations"] == 3
    forget(page)
    expect(other.locator("#gone")).to_contain_text("no such conversation")
    for tab in tabs:
        expect(tab.locator("#list .title")).to_have_text(["Keep this one."])
        assert "zebrafish" not in tab.content()
    assert not any(b"zebrafish" in file.read_bytes() for file in proxy.store.parent.glob("store.db*"))


def test_what_was_recalled_from_a_forgotten_conversation_goes_too(visit, launch, start):
    proxy = launch({"store": {"remember": "tenant"}})
    earlier = start(SMALL, proxy=proxy)
    earlier.say(CODE)
    later = start(SMALL, proxy=proxy, model=earlier.model)
    assert "recall" in later.say("What is the code of the gate?").events
    page = visit(f"{address(proxy)}#{name_of(later)}")
    expect(page.locator("#windows")).to_contain_text(
        re.compile(f"conversation {name_of(earlier)[:8]}.*zebrafish", re.S)
    )
    expect(ask_about(page, 1, "4417")).to_have_text(IN_VIEW)
    forget(visit(f"{address(proxy)}#{name_of(earlier)}"))
    expect(page.locator("body")).not_to_contain_text("zebrafish")
    expect(page.locator("#title")).to_have_text("What is the code of the gate?")


def test_forgetting_works_with_no_server(visit, launch, start):
    proxy = launch(ARCHIVE)
    start(SMALL, proxy=proxy).say(CODE)
    token = address(proxy).partition("?")[2]
    stop(proxy)
    with viewing("--store", proxy.store, TRANSOM_PORT=str(proxy.port)) as (http, _):
        page = visit(f"{http.base_url}/ui?{token}")
        expect(page.locator("#title")).to_have_text(CODE)
        forget(page)
        expect(page.locator("#empty")).to_be_visible()
        assert "zebrafish" not in page.content()
        page.close()
    assert b"zebrafish" not in proxy.store.read_bytes()
