"""Real Chromium, driven by Playwright."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

DESKTOP, PHONE = {"width": 1280, "height": 860}, {"width": 375, "height": 740}
# On a busy machine the page asks less often, and says so.
FOLLOWING = re.compile(r"^(Live|Updated every \d+ s)$")


@pytest.fixture(scope="session")
def browser():
    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    if not program:
        pytest.exit("Install Chromium (on Debian: apt install chromium), or set CHROMIUM to it.", 2)
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens a page, which must then raise no error, break no policy and ask no other origin for anything."""
    contexts, faults = [], []

    def visit(url, viewport=DESKTOP, **options):
        origin = "/".join(url.split("/")[:3]) + "/"
        contexts.append(browser.new_context(viewport=viewport, locale="en-GB", timezone_id="UTC", **options))
        page = contexts[-1].new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("request", lambda request: request.url.startswith(origin) or faults.append(request.url))
        page.on("console", lambda line: line.text.startswith("Failed to load resource") or faults.append(line.text))
        page.goto(url)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture
def snap(request, tmp_path):
    def snap(page, suffix=""):
        name = request.node.name.removeprefix("test_").translate(str.maketrans("[", "-", "]"))
        page.screenshot(path=Path(os.environ.get("SCREENSHOTS", tmp_path)) / f"{name}{suffix}.png")

    return snap


@pytest.fixture(scope="session")
def demo():
    """The dashboard's `url` once the demo's conversation is over, and what it has `printed`."""
    command, printed = [sys.executable, "-u", "-m", "transom", "demo", "--keep"], ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            while not (found := re.search(r"http://\S+/ui\S+", printed)):
                line = process.stdout.readline()
                assert line, printed
                printed += line
            yield SimpleNamespace(url=found[0], printed=printed)
        finally:
            process.terminate()
