"""Real SillyTavern, set up and typed into through its own page in Chromium, which is where it builds its prompts."""

import json
import os
import shutil
import subprocess

import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.cli import wait_for
from tests.harness import free_port, profile, words

from .programs import INSTALLED, RECIPE_URL, ROOT, Scratch
from .windows import check_new_windows, rollovers, working

MODEL = profile(context_window=8000)
TASK, RULE = "Guide me to the lighthouse.", "From now on, never mention the weather."
CARD = {
    "description": "The keeper has a brass key.",
    "personality": "Gruff and exact.",
    "scenario": "A causeway at low tide.",
    "post_history_instructions": "Stay in the present tense.",
}
NOTE, LORE = "The keeper limps.", "The ferry sank in spring."
ISOLATED = {
    "browserLaunch": {"enabled": False},
    "extensions": {"autoUpdate": False, "models": {"autoDownload": False}},
    "enableDownloadableTokenizers": False,
    "whitelistDockerHosts": False,
    "logging": {"minLogLevel": 2},
}


@pytest.fixture
def address(tmp_path):
    home, port = Scratch(tmp_path), free_port()
    home.write("config.yaml", ISOLATED)
    command = ["node", INSTALLED / "sillytavern/node_modules/sillytavern/server.js", "--port", str(port)]
    command += ["--configPath", tmp_path / "config.yaml", "--dataRoot", home.project]
    with subprocess.Popen(command, env=home.env) as process:

        def is_up():
            assert process.poll() is None
            try:
                return httpx2.get(f"http://127.0.0.1:{port}/version", trust_env=False).is_success
            except httpx2.TransportError:
                return False

        try:
            wait_for(is_up, 300)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture
def page(address, tmp_path):
    expect.set_options(timeout=120_000)
    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert program, "Install Chromium, or set CHROMIUM to it."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, env={"HOME": str(tmp_path), "PATH": os.defpath})
        page = browser.new_page(locale="en-GB", viewport={"width": 1600, "height": 1000}, reduced_motion="reduce")
        page.set_default_timeout(120_000)
        page.goto(address)
        page.locator("dialog[open] .popup-button-ok").click()
        yield page


def named(name):
    assert name in " ".join((ROOT / "docs/clients.md").read_text().split())
    return name


def field_under(page, heading):
    return page.get_by_text(named(heading)).filter(visible=True).locator("xpath=following::input").first


def chat_requests(tap):
    """It also asks for the list of models, at any time."""
    return sum(1 for visit in tap.visits if visit.api)


def toggle(page, drawer):
    page.get_by_title(drawer, exact=True).click()


def follow_the_recipe(page, url, key):
    toggle(page, named("API Connections"))
    page.select_option("#main_api", label=named("Chat Completion"))
    page.select_option("#chat_completion_source", label=named("Custom (OpenAI-compatible)"))
    field_under(page, "Custom Endpoint (Base URL)").fill(named(f"{RECIPE_URL}/v1").replace(RECIPE_URL, url))
    field_under(page, "Custom API Key").fill(key)
    field_under(page, "Enter a Model ID").fill(MODEL.name)
    page.get_by_text(named("Connect"), exact=True).filter(visible=True).click()
    expect(page.locator("#send_but")).to_be_visible()
    toggle(page, named("AI Response Configuration"))
    page.get_by_label(named("Unlocked Context Size")).check()
    field_under(page, "Context Size (tokens)").press("End")


def open_a_chat(page, path):
    """The note moves with the chat's end, and the lore is in the system prompt only while the ferry is spoken of."""
    lore = {"keys": ["ferry"], "content": LORE, "enabled": True, "insertion_order": 1, "extensions": {}}
    card = CARD | {
        "name": "Keeper",
        "first_mes": "Who goes there?",
        "mes_example": "<START>\n{{user}}: Is it far?\n{{char}}: Far enough.",
        "character_book": {"name": "Coast", "entries": [lore]},
        "extensions": {"world": "Coast", "depth_prompt": {"prompt": NOTE, "depth": 4, "role": "system"}},
    }
    path.write_text(json.dumps({"spec": "chara_card_v2", "spec_version": "2.0", "data": card}))
    toggle(page, "Character Management")
    page.set_input_files("#character_import_file", path)
    page.locator("#rm_print_characters_block .character_select", has_text="Keeper").click()
    page.locator("dialog[open] .popup-button-ok").click()
    expect(page.locator("#world_editor_select option:checked")).to_have_text("Coast")
    expect(page.locator("#chat")).to_contain_text("Who goes there?")


# For servers that need roles to alternate, it can merge the note and the last instruction into the user's messages.
@pytest.mark.parametrize("post_processing", ["", "strict"], ids=["plain", "strict"])
def test_three_rollovers(post_processing, page, server, tap, tmp_path):
    model = server.model(8000)
    model.script = lambda request: f"{words(250, seed=len(model.requests))} End {chat_requests(tap)}."
    follow_the_recipe(page, tap.url, model.key)
    toggle(page, "API Connections")
    page.select_option("#custom_prompt_post_processing", value=post_processing)
    open_a_chat(page, tmp_path / "keeper.json")

    def press(button):
        seen = chat_requests(tap)

        def has_sent():
            """The page ignores a click while it is saving the last reply."""
            if not page.locator("body[data-generating]").count() and chat_requests(tap) == seen:
                page.click(button)
                page.wait_for_timeout(500)
            return chat_requests(tap) > seen

        wait_for(has_sent)
        expect(page.locator("#chat .last_mes")).to_contain_text(f"End {seen + 1}.")
        expect(page.locator("#send_but")).to_be_visible()

    for n, prompt in enumerate((TASK, RULE, *(f"Step {n}: {words(350, seed=-n)}" for n in range(60)))):
        page.fill("#send_textarea", prompt + (" Where is the ferry?" if n % 5 == 4 else ""))
        press("#send_but")
        if n % 7 == 6:
            press("#chat .last_mes .swipe_right")
        if rollovers(model) == 3:
            break

    later = check_new_windows(model, {"task": TASK, "rule": RULE, "note": NOTE, **CARD})
    assert all("Progress as of" in request.opening for request in later)
    assert {LORE in request.text for request in later} == {True, False}
    assert all(LORE in request.text for request in working(model) if "the ferry?" in request.last.text)
    assert all(TASK in visit.sent.text for visit in tap.visits if visit.api)

    # With a small context size it drops old messages, as the recipe warns, and the conversation goes on.
    toggle(page, "AI Response Configuration")
    page.get_by_label("Unlocked Context Size").uncheck()
    page.fill("#openai_max_context_counter", "4095")
    page.press("#openai_max_context_counter", "Enter")
    page.fill("#send_textarea", "Go on.")
    press("#send_but")
    assert TASK not in tap.visits[-1].sent.text
    assert len({request.identity["Thread id"] for request in model.requests}) == 1
