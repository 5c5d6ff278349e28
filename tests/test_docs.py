"""The Python examples of the README and of the library's page, run before the scripted upstream."""

import os
import re

import pytest

import transom
from tests.cli import ROOT, environment
from tests.harness import Conversation, serving
from tests.harness.checks import OWN_TOOLS

PAGES = {name: (ROOT / name).read_text() for name in ("README.md", "docs/library.md")}
EXAMPLES = {
    f"{name}-{number}": code
    for name, page in PAGES.items()
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL), 1)
}


@pytest.fixture
def model(server, monkeypatch, tmp_path):
    model = server.model()
    for name in os.environ.keys() - environment().keys():
        monkeypatch.delenv(name)
    for maker, url in (("OPENAI", server.url), ("ANTHROPIC", server.url.removesuffix("/v1"))):
        monkeypatch.setenv(f"{maker}_BASE_URL", url)
        monkeypatch.setenv(f"{maker}_API_KEY", model.key)
    monkeypatch.setenv("TRANSOM_STORE", str(tmp_path / "store.db"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transom.engine.transom._BY_SETTINGS", engines := {})
    yield model
    for engine in engines.values():
        engine.close()


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_makes_a_managed_request(model, name, no_traceback):
    exec(compile(EXAMPLES[name], name, "exec"), defined := {})
    if "app" in defined:
        with serving(defined["app"]) as url:
            assert Conversation(url, model, "gpt-5", "chat").say("Hi").text == "Answer 1."
    assert {tuple(request.tools) for request in model.requests} == {tuple(OWN_TOOLS)}


def test_the_librarys_page_names_every_export_and_every_field_of_a_report():
    names = [*transom.__all__, *transom.Report.__struct_fields__]
    assert [name for name in names if f"`{name}`" not in PAGES["docs/library.md"]] == []
