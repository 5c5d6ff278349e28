"""The Python examples of the README and of the library's page, run before the scripted upstream."""

import os

import httpx2
import pytest

import transom
from tests.cli import ROOT, environment
from tests.harness.checks import OWN_TOOLS
from tests.manual import ANSWER, LIBRARY_PAGE, examples_in, section

# The recipes for frameworks are run by tests/litellm, where those are installed.
PAGES = {"README.md": (ROOT / "README.md").read_text(), "library": LIBRARY_PAGE.replace(section("## Frameworks"), "")}
EXAMPLES = {
    f"{name}-{number}": example for name, page in PAGES.items() for number, example in enumerate(examples_in(page), 1)
}


@pytest.fixture
def model(server, monkeypatch, tmp_path):
    model = server.model(script=ANSWER)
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


@pytest.fixture(autouse=True)
def async_clients_are_closed(monkeypatch):
    """An SDK closes a forgotten async client when it is collected, and that fails on the event loop of a later test."""
    clients, initialise = [], httpx2.AsyncClient.__init__

    def keep(client, **options):
        initialise(client, **options)
        clients.append(client)

    monkeypatch.setattr(httpx2.AsyncClient, "__init__", keep)
    yield
    assert [client for client in clients if not client.is_closed] == []


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_makes_a_managed_request_and_prints_what_the_page_shows(model, name, capsys, no_traceback):
    code, output = EXAMPLES[name]
    exec(compile(code, name, "exec"), {})
    if name.startswith("library"):
        assert capsys.readouterr().out == output
    assert {tuple(request.tools) for request in model.requests} == {tuple(OWN_TOOLS)}


def test_the_librarys_page_names_every_export_and_every_field_of_a_report():
    names = [*transom.__all__, *transom.Report.__struct_fields__]
    assert [name for name in names if f"`{name}`" not in LIBRARY_PAGE] == []
